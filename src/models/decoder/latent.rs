//! The multi-head latent attention (MLA) block, and its indexer.

use serde::Deserialize;

use super::Site;
use crate::Result;
use crate::cache::History;
use crate::error::ensure;
use crate::flow::PlanBuilder;
use crate::models::limits::{MAX_HEADS, MAX_WIDTH, check_sizes};
use crate::plan::{BufferId, Indexer, LatentAttention, Norm, Op, Pairing, Rotary, Rounding, Selection};
use crate::weights::{Tensor, WeightLoader, linear_weight};

/// The sizes of latent attention, named as in `config.json`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[allow(missing_docs)]
pub struct MlaConfig {
    pub hidden_size: usize,
    pub num_attention_heads: usize,
    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    pub mla_use_output_gate: Option<bool>,
}

impl MlaConfig {
    fn check(&self) -> Result<()> {
        check_sizes(&[
            ("num_attention_heads", self.num_attention_heads, MAX_HEADS),
            ("q_lora_rank", self.q_lora_rank.unwrap_or(1), MAX_WIDTH),
            ("kv_lora_rank", self.kv_lora_rank, MAX_HEADS),
            ("qk_nope_head_dim", self.qk_nope_head_dim, MAX_HEADS),
            ("qk_rope_head_dim", self.qk_rope_head_dim.max(1), MAX_HEADS),
            ("v_head_dim", self.v_head_dim, MAX_HEADS),
        ])
    }
}

/// One layer's latent attention weights, each in the format in which it is stored.
#[derive(Debug, Clone)]
pub struct MlaWeights {
    /// The input to the query's latent. `None` where queries are projected directly.
    pub q_a: Option<Tensor>,
    /// The gain of that latent's norm.
    pub q_a_ln: Option<Tensor>,
    /// That latent, or else the input, to all heads' queries.
    pub q_b: Tensor,
    /// The input to the cached latent, and the key part that all heads share.
    pub kv_a: Tensor,
    /// The gain of the cached latent's norm.
    pub kv_a_ln: Tensor,
    /// The cached latent to each head's key and value.
    pub kv_b: Tensor,
    /// The input to the output gate, if there is one.
    pub g_proj: Option<Tensor>,
    /// All heads' outputs to the hidden state.
    pub o_proj: Tensor,
}

impl MlaWeights {
    /// Finds the tensors under `prefix`, such as `model.layers.3.self_attn`, and checks their shapes.
    pub fn load(weights: &mut dyn WeightLoader, prefix: &str, config: &MlaConfig) -> Result<Self> {
        config.check()?;
        let MlaConfig { hidden_size: d, num_attention_heads: heads, kv_lora_rank: rank, q_lora_rank, .. } = *config;
        let (own, shared, value) = (config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim);
        let mut gain =
            |name, width| weights.tensor(&format!("{prefix}.{name}.weight"))?.of_floats()?.with_shape(&[width]);
        let q_a_ln = q_lora_rank.map(|rank| gain("q_a_layernorm", rank)).transpose()?;
        let kv_a_ln = gain("kv_a_layernorm", rank)?;
        let mut matrix = |name, shape| linear_weight(weights, &format!("{prefix}.{name}"), shape);
        let q_b = if q_lora_rank.is_some() { "q_b_proj" } else { "q_proj" };
        let is_gated = config.mla_use_output_gate == Some(true);
        Ok(Self {
            q_a: q_lora_rank.map(|rank| matrix("q_a_proj", [rank, d])).transpose()?,
            q_a_ln,
            q_b: matrix(q_b, [heads * (own + shared), q_lora_rank.unwrap_or(d)])?,
            kv_a: matrix("kv_a_proj_with_mqa", [rank + shared, d])?,
            kv_a_ln,
            kv_b: matrix("kv_b_proj", [heads * (own + value), rank])?,
            g_proj: is_gated.then(|| matrix("g_proj", [heads * value, d])).transpose()?,
            o_proj: matrix("o_proj", [d, heads * value])?,
        })
    }
}

#[derive(Debug, Clone)]
pub(in crate::models) struct Latent {
    config: MlaConfig,
    /// Of the two latents' norms.
    pub epsilon: f32,
    pub scale: f32,
    pub rotary: Option<(Rotary, Pairing)>,
    pub index: Option<PooledIndex>,
}

impl Latent {
    /// Dense attention without positions.
    pub fn from_json(config: &serde_json::Value) -> Result<Self> {
        let sizes: MlaConfig = crate::files::settings(config)?;
        sizes.check()?;
        let kv_heads = &config["num_key_value_heads"];
        let has_all_heads = kv_heads.is_null() || *kv_heads == sizes.num_attention_heads;
        ensure!(has_all_heads, Unsupported, "num_key_value_heads ({kv_heads}) differs from num_attention_heads");
        ensure!(config["attention_bias"] != true, Unsupported, "attention_bias is not supported");
        let scale = 1.0 / ((sizes.qk_nope_head_dim + sizes.qk_rope_head_dim) as f32).sqrt();
        Ok(Self { config: sizes, epsilon: 1e-6, scale, rotary: None, index: None })
    }

    pub fn config(&self) -> &MlaConfig {
        &self.config
    }

    pub(super) fn check(&self) -> Result<()> {
        self.index.as_ref().map_or(Ok(()), PooledIndex::check)
    }

    pub(super) fn add(&self, b: &mut PlanBuilder, prefix: &str, site: &Site) -> Result<()> {
        let MlaConfig { num_attention_heads: heads, qk_nope_head_dim: own, v_head_dim: value, .. } = self.config;
        let w = MlaWeights::load(b.weights(), prefix, &self.config)?;
        let norm = |gain: &Tensor| gain.to_f32().map(|gain| Norm { gain: gain.into(), epsilon: self.epsilon });

        let (source, source_norm) = match w.q_a.zip(w.q_a_ln) {
            Some((q_a, gain)) => (site.project(b, "query latent", vec![q_a], Rounding::Any), norm(&gain)?),
            None => (site.input, site.norm.clone()),
        };
        let queries = b.project(source, Some(&source_norm), vec![w.q_b], Rounding::Any, "queries");
        let latent = site.project(b, "latent", vec![w.kv_a], Rounding::Any);
        let gate = w.g_proj.map(|g_proj| site.project(b, "gate", vec![g_proj], Rounding::Stored));
        let index = |index: &PooledIndex| index.add(b, &format!("{prefix}.indexer"), site, source, &source_norm);
        let selection = self.index.as_ref().map(index).transpose()?;

        let starts = (0..heads).map(|head| head * (own + value));
        let mut matrix = |tensor| b.new_matrix(vec![tensor], Rounding::Any);
        let keys = starts.clone().map(|at| matrix(w.kv_b.rows(at..at + own).transposed())).collect();
        let values = starts.map(|at| matrix(w.kv_b.rows(at + own..at + own + value))).collect();
        if let Some((rotary, _)) = &self.rotary {
            b.set_rotary(rotary);
        }
        let (width, output) = (b.width(latent), b.buffer("attended", heads * value));
        let op = LatentAttention {
            queries,
            latent,
            latent_norm: norm(&w.kv_a_ln)?,
            keys,
            values,
            rotation: self.rotary.as_ref().map(|&(_, pairing)| pairing),
            scale: self.scale,
            selection,
            gate,
            history: History::new(width, 1),
            output,
        };
        b.push(Op::LatentAttention(op));
        site.finish(b, output, None, w.o_proj);
        Ok(())
    }
}

/// An indexer that scores pools of tokens.
#[derive(Debug, Clone, Copy)]
pub(in crate::models) struct PooledIndex {
    pub heads: usize,
    pub head_dim: usize,
    pub pool_tokens: usize,
    pub chosen_tokens: usize,
}

impl PooledIndex {
    const KEY_EPSILON: f32 = 1e-6;

    fn check(&self) -> Result<()> {
        let Self { heads, head_dim, pool_tokens: pool, chosen_tokens: chosen } = *self;
        check_sizes(&[
            ("index_n_heads", heads, MAX_HEADS),
            ("index_head_dim", head_dim, MAX_HEADS),
            ("index_kpool", pool, MAX_HEADS),
            ("index_topk", chosen, MAX_WIDTH),
        ])?;
        ensure!(chosen % pool == 0, InvalidModel, "index_topk ({chosen}) is not a multiple of index_kpool ({pool})");
        Ok(())
    }

    /// Its queries come from `norm(source)`, as the attention's do.
    fn add(&self, b: &mut PlanBuilder, prefix: &str, site: &Site, source: BufferId, norm: &Norm) -> Result<Selection> {
        let Self { heads, head_dim: dim, pool_tokens, .. } = *self;
        let (d, most_pools) = (b.width(site.input), self.chosen_tokens / pool_tokens);
        let key = b.weight(prefix, ".wk", [dim, d])?;
        let gate = b.tensor(&format!("{prefix}.index_kpool_compress_gate"), &[dim, d])?;
        let queries = b.weight(prefix, ".wq_b", [heads * dim, b.width(source)])?;
        let weights = b.weight(prefix, ".weights_proj", [heads, d])?;
        let selection = Selection { pools: b.buffer("pools", most_pools), pool_tokens, most_pools };
        let op = Indexer {
            key_gate: site.project(b, "index key", vec![key, gate], Rounding::None),
            key_norm: b.norm(&format!("{prefix}.k_norm"), dim, Self::KEY_EPSILON)?,
            key_bias: b.vector(&format!("{prefix}.k_norm.bias"), &[dim])?,
            places: b.vector(&format!("{prefix}.index_kpool_compress_ape"), &[pool_tokens, dim])?,
            queries: b.project(source, Some(norm), vec![queries], Rounding::Stored, "index queries"),
            weights: site.project(b, "index weights", vec![weights], Rounding::None),
            history: History::new(dim, pool_tokens),
            unfinished: 0..pool_tokens * 2 * dim,
            selection,
        };
        b.push(Op::Indexer(op));
        Ok(selection)
    }
}
