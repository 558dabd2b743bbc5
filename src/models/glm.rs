//! GLM-5-Next, in both the released spelling of its config and the one that transformers saves.

use serde::Deserialize;
use serde_json::Value;

use super::decoder::{Decoder, Delta, Dense, FeedForward, Latent, Mixer, Naming, PooledIndex, Sizes, Stream};
use super::deepseek::mixture;
use super::limits::{check_positive, check_settings};
use crate::error::{bail, ensure};
use crate::flow::ModelConfig;
use crate::plan::Epilogue;
use crate::{Result, files};

const NAMING: Naming = Naming {
    root: "model.language_model",
    embedding: "model.language_model.embed_tokens.weight",
    head: "lm_head.weight",
};
const USUAL_LOWER_BOUND: f64 = -5.0;

#[derive(Deserialize, Default)]
struct SavedDelta {
    num_heads: Option<usize>,
    head_dim: Option<usize>,
    short_conv_kernel_size: Option<usize>,
    gate_lower_bound: Option<f64>,
    safe_gate: Option<bool>,
}

#[derive(Deserialize)]
struct Saved {
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f64>,
    layer_types: Option<Vec<String>>,
    mlp_layer_types: Option<Vec<String>>,
    indexer_types: Option<Vec<String>>,
    linear_attn_config: Option<SavedDelta>,
    linear_num_heads: Option<usize>,
    linear_head_dim: Option<usize>,
    linear_conv_kernel_dim: Option<usize>,
    linear_lower_bound: Option<f64>,
    index_n_heads: Option<usize>,
    index_head_dim: Option<usize>,
    index_topk: Option<usize>,
    index_kpool: Option<usize>,
    hc_mult: Option<usize>,
    hc_sinkhorn_iters: Option<usize>,
    hc_eps: Option<f64>,
    intermediate_size: usize,
    swiglu_limit: Option<f64>,
}

impl Saved {
    /// A nested key wins over its flat twin. An absent bound is the usual one, which a null one is not always.
    fn delta(&self, config: &Value) -> Delta {
        let absent = SavedDelta::default();
        let nested = self.linear_attn_config.as_ref().unwrap_or(&absent);
        let flat_bound = config.get("linear_lower_bound").map_or(Some(USUAL_LOWER_BOUND), |_| self.linear_lower_bound);
        let bound =
            config["linear_attn_config"].get("gate_lower_bound").map_or(flat_bound, |_| nested.gate_lower_bound);
        let is_safe = self.linear_attn_config.is_some() && nested.safe_gate != Some(false);
        Delta {
            heads: nested.num_heads.or(self.linear_num_heads).unwrap_or(64),
            head_dim: nested.head_dim.or(self.linear_head_dim).unwrap_or(128),
            taps: nested.short_conv_kernel_size.or(self.linear_conv_kernel_dim).unwrap_or(4),
            lower_bound: bound.or(is_safe.then_some(USUAL_LOWER_BOUND)),
            full_rank_gate: false,
        }
    }
}

pub(super) fn config(config: &Value) -> Result<ModelConfig> {
    let always = ["mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"];
    check_settings(config, &always.map(|key| (key, true.into())))?;
    check_settings(config, &[("qk_rope_head_dim", 0.into())])?;
    let (saved, sizes): (Saved, Sizes) = (files::settings(config)?, files::settings(config)?);
    for (key, list) in [("layer_types", &saved.layer_types), ("mlp_layer_types", &saved.mlp_layer_types)] {
        let is_whole = list.as_ref().is_none_or(|list| list.len() == sizes.num_hidden_layers);
        ensure!(is_whole, InvalidModel, "{key} does not have num_hidden_layers entries");
    }
    if let Some(other) = saved.indexer_types.iter().flatten().find(|kind| *kind != "full") {
        bail!(Unsupported, "indexer_types \"{other}\" is not supported");
    }
    let (epsilon, limit) = (saved.rms_norm_eps.unwrap_or(1e-5), saved.swiglu_limit.unwrap_or(10.0));
    check_positive(&[("swiglu_limit", limit)])?;

    let (delta, mut latent) = (saved.delta(config), Latent::from_json(config)?);
    ensure!(latent.config().q_lora_rank.is_some(), InvalidModel, "q_lora_rank is missing");
    latent.epsilon = epsilon as f32;
    latent.index = Some(PooledIndex {
        heads: saved.index_n_heads.unwrap_or(32),
        head_dim: saved.index_head_dim.unwrap_or(128),
        pool_tokens: saved.index_kpool.unwrap_or(16),
        chosen_tokens: saved.index_topk.unwrap_or(2048),
    });
    let gate = Epilogue::ClampedSwiGlu { limit: limit as f32 };
    let (dense, experts) = (Dense::new(saved.intermediate_size, gate), mixture(config, gate)?);

    let decoder = Decoder {
        naming: NAMING,
        foreign: &["model.visual."],
        sizes,
        context_length: saved.max_position_embeddings.unwrap_or(1 << 20),
        epsilon,
        stream: Stream::Hyper {
            streams: saved.hc_mult.unwrap_or(4),
            sinkhorn_rounds: saved.hc_sinkhorn_iters.unwrap_or(20),
            epsilon: saved.hc_eps.unwrap_or(1e-6),
        },
    };
    decoder.assemble(|index| {
        let usual = if index % 4 == 3 { "indexed_attention" } else { "linear_attention" };
        let mixer = match saved.layer_types.as_ref().map_or(usual, |kinds| &kinds[index]) {
            "linear_attention" => Mixer::Delta(delta.clone()),
            "deepseek_sparse_attention" | "indexed_attention" | "full_attention" => Mixer::Latent(latent.clone()),
            other => bail!(Unsupported, "layer_types \"{other}\" is not supported"),
        };
        let usual = if index < 3 { "dense" } else { "sparse" };
        match saved.mlp_layer_types.as_ref().map_or(usual, |kinds| &kinds[index]) {
            "dense" => Ok((mixer, FeedForward::Dense(dense))),
            "sparse" => Ok((mixer, FeedForward::Mixture(experts))),
            other => bail!(Unsupported, "mlp_layer_types \"{other}\" is not supported"),
        }
    })
}
