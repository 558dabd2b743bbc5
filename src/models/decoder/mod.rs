//! The stack that all families share. Each family is a choice of its blocks.

mod delta;
mod feed_forward;
mod grouped;
mod latent;
mod stream;
mod vocabulary;

use std::sync::Arc;

pub(super) use delta::Delta;
pub use feed_forward::ExpertWeights;
pub(super) use feed_forward::{Dense, LatentSpace, Mixture};
pub(super) use grouped::Grouped;
pub(super) use latent::{Latent, PooledIndex};
pub use latent::{MlaConfig, MlaWeights};
pub(super) use stream::Stream;
use stream::{Place, Site};
use vocabulary::Vocabulary;

use super::limits::{MAX_CONTEXT, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, check_positive, check_sizes};
use crate::Result;
use crate::flow::{Architecture, ModelConfig, PlanBuilder, Projection};
use crate::plan::{BufferId, Norm};

/// Where tokens meet.
#[derive(Debug, Clone)]
pub(super) enum Mixer {
    Grouped(Grouped),
    Latent(Latent),
    Delta(Delta),
}

#[derive(Debug, Clone, Copy)]
pub(super) enum FeedForward {
    Dense(Dense),
    Mixture(Mixture),
}

/// How a checkpoint names its tensors.
#[derive(Debug, Clone, Copy)]
pub(super) struct Naming {
    /// What stands before `.layers` and `.norm`.
    pub root: &'static str,
    pub embedding: &'static str,
    pub head: &'static str,
}

impl Naming {
    pub const PLAIN: Self = Self { root: "model", embedding: "model.embed_tokens.weight", head: "lm_head.weight" };

    /// A text model that was saved on its own has the plain names.
    fn as_saved(self, b: &PlanBuilder) -> Self {
        if !b.has_tensor(self.embedding) && b.has_tensor(Self::PLAIN.embedding) { Self::PLAIN } else { self }
    }
}

/// The config keys that all families spell alike.
#[derive(Debug, Clone, Copy, serde::Deserialize)]
pub(super) struct Sizes {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_nextn_predict_layers: Option<usize>,
    pub tie_word_embeddings: Option<bool>,
}

#[derive(Debug, Clone)]
pub(super) struct Decoder {
    pub naming: Naming,
    /// Prefixes of tensors that are no part of the text model.
    pub foreign: &'static [&'static str],
    pub sizes: Sizes,
    pub context_length: usize,
    pub epsilon: f64,
    pub stream: Stream,
}

impl Decoder {
    /// The model whose layer at each index has the blocks that `layer` gives.
    pub fn assemble(self, layer: impl Fn(usize) -> Result<(Mixer, FeedForward)>) -> Result<ModelConfig> {
        let (Sizes { vocab_size, hidden_size, num_hidden_layers: layers, .. }, context_length) =
            (self.sizes, self.context_length);
        check_sizes(&[
            ("vocab_size", vocab_size, MAX_VOCAB),
            ("hidden_size", hidden_size, MAX_WIDTH),
            ("num_hidden_layers", layers, MAX_LAYERS),
            ("max_position_embeddings", context_length, MAX_CONTEXT),
        ])?;
        check_positive(&[("rms_norm_eps", self.epsilon)])?;
        self.stream.check()?;
        let blocks: Vec<_> = (0..layers).map(layer).collect::<Result<_>>()?;
        for (mixer, feed_forward) in &blocks {
            match mixer {
                Mixer::Grouped(_) => {}
                Mixer::Latent(block) => block.check()?,
                Mixer::Delta(block) => block.check()?,
            }
            match feed_forward {
                FeedForward::Dense(block) => block.check()?,
                FeedForward::Mixture(block) => block.check()?,
            }
        }
        let architecture = Arc::new(Stack { decoder: self, blocks });
        Ok(ModelConfig { architecture, layers, hidden_size, vocab_size, context_length })
    }

    fn vocabulary(&self, b: &PlanBuilder) -> Vocabulary {
        let Naming { embedding, head, .. } = self.naming.as_saved(b);
        Vocabulary { embedding, head, size: self.sizes.vocab_size, tied: self.sizes.tie_word_embeddings == Some(true) }
    }
}

struct Stack {
    decoder: Decoder,
    blocks: Vec<(Mixer, FeedForward)>,
}

impl Architecture for Stack {
    fn embedding(&self, b: &mut PlanBuilder) -> Result<BufferId> {
        self.decoder.vocabulary(b).embed(b)?;
        Ok(self.decoder.stream.start(b))
    }

    fn layer(&self, b: &mut PlanBuilder, index: usize) -> Result<()> {
        let (Decoder { naming, stream, epsilon, .. }, (mixer, feed_forward)) = (&self.decoder, &self.blocks[index]);
        let layer = format!("{}.layers.{index}", naming.as_saved(b).root);
        let attention = format!("{layer}.self_attn");
        stream.around(b, &layer, Place::Mixer { index }, *epsilon as f32, |b, site| match mixer {
            Mixer::Grouped(block) => block.add(b, &attention, site),
            Mixer::Latent(block) => block.add(b, &attention, site),
            Mixer::Delta(block) => block.add(b, &attention, site),
        })?;
        stream.around(b, &layer, Place::FeedForward, *epsilon as f32, |b, site| match feed_forward {
            FeedForward::Dense(block) => block.add(b, &format!("{layer}.mlp"), site),
            FeedForward::Mixture(block) => block.add(b, &layer, site),
        })
    }

    fn ending(&self, b: &mut PlanBuilder) -> Result<(Norm, BufferId)> {
        let (root, epsilon) = (self.decoder.naming.as_saved(b).root, self.decoder.epsilon as f32);
        let input = self.decoder.stream.finish(b, root, epsilon)?;
        Ok((b.norm(&format!("{root}.norm"), self.decoder.sizes.hidden_size, epsilon)?, input))
    }

    fn head(&self, b: &mut PlanBuilder) -> Result<Projection> {
        self.decoder.vocabulary(b).head(b)
    }

    fn is_foreign(&self, tensor: &str) -> bool {
        let Decoder { naming, foreign, sizes, .. } = &self.decoder;
        // Layers that only draft tokens follow the model's own.
        let is_drafting = |root: &str| {
            let (index, _) = tensor.strip_prefix(root)?.strip_prefix(".layers.")?.split_once('.')?;
            let extra = index.parse::<usize>().ok()?.checked_sub(sizes.num_hidden_layers)?;
            Some(extra < sizes.num_nextn_predict_layers?)
        };
        foreign.iter().any(|prefix| tensor.starts_with(prefix))
            || [naming.root, Naming::PLAIN.root].into_iter().any(|root| is_drafting(root) == Some(true))
    }
}
