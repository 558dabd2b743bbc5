//! The Llama family: Llama 2, 3, 3.1 and 3.2, and SmolLM2.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::RopeConfig;
use super::decoder::{Decoder, Dense, FeedForward, Grouped, Mixer, Naming, Sizes, Stream};
use super::limits::{MAX_CONTEXT, MAX_HEADS, MAX_WIDTH, check_sizes};
use crate::error::ensure;
use crate::flow::{Flow, FlowConfig, ModelConfig};
use crate::plan::Epilogue;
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

    /// The stack, and the two blocks of every layer.
    pub(super) fn blocks(&self) -> Result<(Decoder, Grouped, Dense)> {
        let Self { num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, .. } = *self;
        check_sizes(&[
            ("hidden_size", self.hidden_size, MAX_WIDTH),
            ("num_attention_heads", heads, MAX_HEADS),
            ("num_key_value_heads", kv_heads, MAX_HEADS),
            ("head_dim", head_dim, MAX_HEADS),
            ("max_position_embeddings", self.max_position_embeddings, MAX_CONTEXT),
        ])?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            InvalidModel,
            "num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})"
        );
        let decoder = Decoder {
            naming: Naming::PLAIN,
            foreign: &[],
            sizes: Sizes {
                vocab_size: self.vocab_size,
                hidden_size: self.hidden_size,
                num_hidden_layers: self.num_hidden_layers,
                num_nextn_predict_layers: None,
                tie_word_embeddings: Some(self.tie_word_embeddings),
            },
            context_length: self.rope.context_length(self.max_position_embeddings),
            epsilon: self.rms_norm_eps,
            stream: Stream::Plain,
        };
        let (input_bias, output_bias, rotary) = (self.attention_bias, self.attention_bias, self.rope.rotary(head_dim)?);
        let attention = Grouped { heads, kv_heads, head_dim, input_bias, output_bias, norms_heads: false, rotary };
        Ok((decoder, attention, Dense { width: self.intermediate_size, gate: Epilogue::SwiGlu, biased: self.mlp_bias }))
    }
}

impl FlowConfig for Llama32Config {
    fn model_config(&self) -> Result<ModelConfig> {
        let (decoder, attention, dense) = self.blocks()?;
        decoder.assemble(|_| Ok((Mixer::Grouped(attention.clone()), FeedForward::Dense(dense))))
    }
}

/// Builds a Llama model.
pub type Llama32Flow = Flow<Llama32Config>;
