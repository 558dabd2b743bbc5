//! The Llama family: Llama 2, 3, 3.1 and 3.2, and SmolLM2.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::RopeConfig;
use super::blocks::{GroupedAttention, Mlp, Vocabulary};
use super::limits::{MAX_CONTEXT, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, check_positive, check_sizes};
use crate::error::ensure;
use crate::flow::{BuiltModel, FlowStage, ModelFlow, PlanBuilder};
use crate::weights::WeightLoader;
use crate::{Result, files};

/// A Llama model's settings, named as in `config.json`.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub struct Llama32Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope: RopeConfig,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,
}

/// The keys as they are saved: most may be absent or null.
#[derive(Deserialize)]
struct Saved {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f64>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    is_causal: Option<bool>,
}

impl Llama32Config {
    /// Reads `config.json` in a model folder.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        super::read_config(folder.as_ref(), Self::from_json)
    }

    /// Takes the settings from a parsed `config.json`, with transformers' defaults for those that it lacks.
    pub fn from_json(config: &Value) -> Result<Self> {
        let saved: Saved = files::settings(config)?;
        let activation = saved.hidden_act.as_deref().unwrap_or("silu");
        ensure!(matches!(activation, "silu" | "swish"), Unsupported, "hidden_act \"{activation}\" is not supported");
        ensure!(saved.is_causal != Some(false), Unsupported, "is_causal false is not supported");
        let max_position_embeddings = saved.max_position_embeddings.unwrap_or(2048);
        Ok(Self {
            vocab_size: saved.vocab_size,
            hidden_size: saved.hidden_size,
            intermediate_size: saved.intermediate_size,
            num_hidden_layers: saved.num_hidden_layers,
            num_attention_heads: saved.num_attention_heads,
            num_key_value_heads: saved.num_key_value_heads.unwrap_or(saved.num_attention_heads),
            head_dim: saved.head_dim.unwrap_or(saved.hidden_size / saved.num_attention_heads.max(1)),
            max_position_embeddings,
            rms_norm_eps: saved.rms_norm_eps.unwrap_or(1e-6),
            rope: RopeConfig::from_json(config, max_position_embeddings)?,
            attention_bias: saved.attention_bias.unwrap_or(false),
            mlp_bias: saved.mlp_bias.unwrap_or(false),
            tie_word_embeddings: saved.tie_word_embeddings.unwrap_or(false),
        })
    }

    fn check(&self) -> Result<()> {
        let (heads, kv_heads) = (self.num_attention_heads, self.num_key_value_heads);
        check_sizes(&[
            ("vocab_size", self.vocab_size, MAX_VOCAB),
            ("hidden_size", self.hidden_size, MAX_WIDTH),
            ("intermediate_size", self.intermediate_size, MAX_WIDTH),
            ("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS),
            ("num_attention_heads", heads, MAX_HEADS),
            ("num_key_value_heads", kv_heads, MAX_HEADS),
            ("head_dim", self.head_dim, MAX_HEADS),
            ("max_position_embeddings", self.max_position_embeddings, MAX_CONTEXT),
        ])?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            InvalidModel,
            "num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})"
        );
        check_positive(&[("rms_norm_eps", self.rms_norm_eps)])
    }
}

/// Builds a Llama model.
#[derive(Debug, Clone)]
pub struct Llama32Flow {
    config: Llama32Config,
}

impl Llama32Flow {
    /// The stock flow of `config`.
    pub fn new(config: &Llama32Config) -> Self {
        Self { config: config.clone() }
    }

    /// Lowers the model to a plan over the tensors of `weights`.
    pub fn build(&self, weights: &mut dyn WeightLoader) -> Result<BuiltModel> {
        self.assemble()?.build(weights)
    }

    /// The model as a list of stages.
    pub fn assemble(&self) -> Result<ModelFlow> {
        let c = &self.config;
        c.check()?;
        let (d, epsilon) = (c.hidden_size, c.rms_norm_eps as f32);
        let vocabulary = Vocabulary {
            embedding: "model.embed_tokens.weight",
            head: "lm_head.weight",
            size: c.vocab_size,
            tied: c.tie_word_embeddings,
        };
        let attention = GroupedAttention {
            heads: c.num_attention_heads,
            kv_heads: c.num_key_value_heads,
            head_dim: c.head_dim,
            biased: c.attention_bias,
            rotary: c.rope.rotary(c.head_dim)?,
        };
        let mlp = Mlp { width: c.intermediate_size, biased: c.mlp_bias };

        let table = vocabulary.clone();
        let mut stages = vec![FlowStage::new("embedding", move |b| table.embed(b))];
        stages.extend((0..c.num_hidden_layers).map(|index| {
            let (attention, mlp, layer) = (attention.clone(), mlp.clone(), format!("model.layers.{index}"));
            FlowStage::new(format!("layer {index}"), move |b| {
                let norm = b.norm(&format!("{layer}.input_layernorm"), d, epsilon)?;
                attention.add(b, &format!("{layer}.self_attn"), norm)?;
                let norm = b.norm(&format!("{layer}.post_attention_layernorm"), d, epsilon)?;
                mlp.add(b, &format!("{layer}.mlp"), norm)
            })
        }));
        stages.push(FlowStage::new("head", move |b| {
            let norm = b.norm("model.norm", d, epsilon)?;
            vocabulary.logits(b, PlanBuilder::HIDDEN, norm)
        }));
        let context_length = c.rope.context_length(c.max_position_embeddings);
        Ok(ModelFlow { stages, hidden_size: d, context_length, unused: Vec::new() })
    }
}
