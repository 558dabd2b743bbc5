//! DeepSeek-V3, whose architecture Kimi K2 and Moonlight share.

use serde::Deserialize;
use serde_json::Value;

use super::RopeConfig;
use super::decoder::{Decoder, Dense, FeedForward, Latent, Mixer, Mixture, Naming, Stream};
use super::limits::{MAX_CONTEXT, check_positive, check_settings, check_sizes};
use crate::flow::ModelConfig;
use crate::plan::{Epilogue, Pairing, Scoring};
use crate::{Result, files};

#[derive(Deserialize)]
struct Saved {
    intermediate_size: usize,
    first_k_dense_replace: usize,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f64>,
    rope_interleave: Option<bool>,
}

#[derive(Deserialize)]
struct SavedMixture {
    moe_intermediate_size: usize,
    n_routed_experts: usize,
    n_shared_experts: Option<usize>,
    num_experts_per_tok: usize,
    n_group: usize,
    topk_group: usize,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: Option<f64>,
}

/// Experts in DeepSeek's spelling, which other families have taken up.
pub(super) fn mixture(config: &Value, gate: Epilogue) -> Result<Mixture> {
    check_settings(
        config,
        &[
            ("hidden_act", "silu".into()),
            ("scoring_func", "sigmoid".into()),
            ("topk_method", "noaux_tc".into()),
            ("moe_layer_freq", 1.into()),
        ],
    )?;
    let saved: SavedMixture = files::settings(config)?;
    Ok(Mixture {
        module: "mlp",
        expert: Dense::new(saved.moe_intermediate_size, gate),
        routed: saved.n_routed_experts,
        shared: saved.n_shared_experts.unwrap_or(1),
        scoring: Scoring::Sigmoid,
        chosen: saved.num_experts_per_tok,
        groups: saved.n_group,
        kept_groups: saved.topk_group,
        normalize: saved.norm_topk_prob.unwrap_or(true),
        scale: saved.routed_scaling_factor.unwrap_or(2.5),
        latent: None,
    })
}

pub(super) fn config(config: &Value) -> Result<ModelConfig> {
    let saved: Saved = files::settings(config)?;
    let max_positions = saved.max_position_embeddings.unwrap_or(4096);
    check_sizes(&[("max_position_embeddings", max_positions, MAX_CONTEXT)])?;
    let rope = RopeConfig::from_json(config, max_positions)?;
    let pairing = if saved.rope_interleave == Some(false) { Pairing::Halves } else { Pairing::Neighbours };
    let mut latent = Latent::from_json(config)?;
    latent.rotary = Some((rope.rotary(latent.config().qk_rope_head_dim)?, pairing));
    latent.scale *= rope.score_factor(config)? as f32;
    check_positive(&[("the scale that mscale_all_dim gives", latent.scale.into())])?;
    let dense = FeedForward::Dense(Dense::new(saved.intermediate_size, Epilogue::SwiGlu));
    let experts = FeedForward::Mixture(mixture(config, Epilogue::SwiGlu)?);

    let decoder = Decoder {
        naming: Naming::PLAIN,
        foreign: &[],
        sizes: files::settings(config)?,
        context_length: rope.context_length(max_positions),
        epsilon: saved.rms_norm_eps.unwrap_or(1e-6),
        stream: Stream::Plain,
    };
    decoder.assemble(|index| {
        Ok((Mixer::Latent(latent.clone()), if index < saved.first_k_dense_replace { dense } else { experts }))
    })
}
