//! A loaded model.

use std::sync::Arc;

use super::{Engine, Sequence};
use crate::backend::{Program, Progress, WeightBytes};
use crate::cache::StateShape;
use crate::error::error;
use crate::generation::GenerationConfig;
use crate::{BuiltModel, KvShape, ModelOptions, Result, Sampling, SequenceOptions, Tokenizer};

pub(super) struct Loaded {
    pub engine: Engine,
    pub program: Box<dyn Program>,
    pub kv: KvShape,
    pub state: StateShape,
    vocab_size: usize,
    context_length: usize,
    tokenizer: Option<Tokenizer>,
    generation: GenerationConfig,
}

/// Packed weights, ready to run. Clones share them, as do all of its sequences.
#[derive(Clone)]
pub struct Model(pub(super) Arc<Loaded>);

impl Model {
    pub(super) fn new(
        engine: &Engine,
        BuiltModel { plan, context_length }: BuiltModel,
        options: ModelOptions,
        tokenizer: Option<Tokenizer>,
        generation: GenerationConfig,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let (program, engine) = (engine.backend.compile(&plan, options, progress)?, engine.clone());
        let vocab_size = plan.vocab_size();
        Ok(Self(Arc::new(Loaded {
            engine,
            program,
            kv: plan.kv,
            state: plan.state,
            vocab_size,
            context_length,
            tokenizer,
            generation,
        })))
    }

    /// Starts an empty sequence.
    pub fn sequence(&self, options: SequenceOptions) -> Result<Sequence> {
        Sequence::new(self, options)
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// The number of token ids, and of logits.
    pub fn vocab_size(&self) -> usize {
        self.0.vocab_size
    }

    /// The most tokens that a sequence may be made for.
    pub fn context_length(&self) -> usize {
        self.0.context_length
    }

    /// The size of its weights in memory.
    pub fn weight_bytes(&self) -> WeightBytes {
        self.0.program.weight_bytes()
    }

    /// Fails if the folder had no tokenizer.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0
            .tokenizer
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "the model was loaded without a tokenizer.json or tiktoken.model"))
    }

    /// Whether the config, the generation config or the tokenizer config ends a text or a turn with `token`.
    pub fn is_end_token(&self, token: u32) -> bool {
        self.generation_config().end_tokens.contains(&token)
    }

    /// The sampling that `generation_config.json` asks for: greedy if it does not say.
    pub fn default_sampling(&self) -> Sampling {
        self.0.generation.sampling()
    }

    pub(crate) fn generation_config(&self) -> &GenerationConfig {
        &self.0.generation
    }

    pub(super) fn same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
