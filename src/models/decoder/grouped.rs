//! Rotary attention with grouped queries.

use super::Site;
use crate::Result;
use crate::flow::PlanBuilder;
use crate::plan::{Attention, Epilogue, Norm, Normalize, Op, Rotary};

#[derive(Debug, Clone)]
pub(in crate::models) struct Grouped {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub input_bias: bool,
    pub output_bias: bool,
    /// Whether each query and key is normed before it is turned.
    pub norms_heads: bool,
    pub rotary: Rotary,
}

impl Grouped {
    /// `o_proj · attention(q_proj · x, k_proj · x, v_proj · x)`
    pub(super) fn add(&self, b: &mut PlanBuilder, prefix: &str, site: &Site) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let (d, q, kv) = (b.width(site.input), heads * head_dim, kv_heads * head_dim);
        let qkv_proj = b.projection(prefix, &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)], d, self.input_bias)?;
        let o_proj = b.projection(prefix, &[("o_proj", d)], q, self.output_bias)?;
        let (qkv, attended) = (b.buffer("qkv", q + 2 * kv), b.buffer("attended", q));
        b.set_heads(kv_heads, head_dim, &self.rotary)?;

        b.linear(site.input, Some(site.norm.clone()), qkv_proj, Epilogue::Store, qkv);
        if self.norms_heads {
            let mut gains = |name, count| Ok(b.vector(&format!("{prefix}.{name}.weight"), &[head_dim])?.repeat(count));
            let gain: Result<Vec<_>> = [gains("q_norm", heads), gains("k_norm", kv_heads)].into_iter().collect();
            let norm = Norm { gain: gain?.concat().into(), epsilon: site.norm.epsilon };
            b.push(Op::Normalize(Normalize { input: qkv, norm, group: head_dim, output: qkv }));
        }
        let scale = 1.0 / (head_dim as f32).sqrt();
        b.push(Op::Attention(Attention { qkv, heads, cache_layer: 0, scale, output: attended }));
        b.linear(attended, None, o_proj, site.epilogue, site.output);
        Ok(())
    }
}
