//! The Kimi delta attention (KDA) block.

use super::Site;
use crate::Result;
use crate::error::ensure;
use crate::flow::PlanBuilder;
use crate::models::limits::{MAX_HEADS, check_positive, check_sizes};
use crate::plan::{BufferId, DeltaAttention, Op, Rounding, Vector};

const MAX_TAPS: usize = 64;

#[derive(Debug, Clone)]
pub(in crate::models) struct Delta {
    pub heads: usize,
    pub head_dim: usize,
    pub taps: usize,
    pub lower_bound: Option<f64>,
    /// Whether the output gate is one matrix, rather than two of low rank.
    pub full_rank_gate: bool,
}

impl Delta {
    pub(super) fn check(&self) -> Result<()> {
        check_sizes(&[
            ("the linear attention's num_heads", self.heads, MAX_HEADS),
            ("the linear attention's head_dim", self.head_dim, MAX_HEADS),
            ("short_conv_kernel_size", self.taps, MAX_TAPS),
        ])?;
        check_positive(&[("minus gate_lower_bound", self.lower_bound.map_or(1.0, |bound| -bound))])
    }

    pub(super) fn add(&self, b: &mut PlanBuilder, prefix: &str, site: &Site) -> Result<()> {
        let (d, wide) = (b.width(site.input), self.heads * self.head_dim);
        let (mut projections, mut convolution) = (Vec::new(), Vec::new());
        for part in ["q", "k", "v"] {
            projections.push(b.weight(prefix, &format!(".{part}_proj"), [wide, d])?);
            convolution.extend(b.vector(&format!("{prefix}.{part}_conv1d.weight"), &[wide, 1, self.taps])?.iter());
        }
        let qkv = site.project(b, "qkv", projections, Rounding::Any);
        let decay = self.low_rank(b, &format!("{prefix}.f"), site, "decay")?;
        let strength = b.weight(prefix, ".b_proj", [self.heads, d])?;
        let strength = site.project(b, "strength", vec![strength], Rounding::Stored);
        let gate = if self.full_rank_gate {
            let gate = b.weight(prefix, ".g_proj", [wide, d])?;
            site.project(b, "gate", vec![gate], Rounding::Stored)
        } else {
            self.low_rank(b, &format!("{prefix}.g"), site, "gate")?
        };
        let output = b.buffer("attended", wide);
        let op = DeltaAttention {
            qkv,
            convolution: convolution.into(),
            taps: self.taps,
            decay,
            decay_bias: b.vector(&format!("{prefix}.dt_bias"), &[wide])?,
            rates: self.rates(b, &format!("{prefix}.A_log"))?,
            lower_bound: self.lower_bound.map(|bound| bound as f32),
            strength,
            norm: b.norm(&format!("{prefix}.o_norm"), self.head_dim, site.norm.epsilon)?,
            gate,
            state: 0..self.heads * DeltaAttention::head_floats(self.head_dim, self.taps),
            output,
        };
        b.push(Op::DeltaAttention(op));
        let o_proj = b.weight(prefix, ".o_proj", [d, wide])?;
        site.finish(b, output, None, o_proj);
        Ok(())
    }

    /// `{stem}_b_proj · {stem}_a_proj · x`
    fn low_rank(&self, b: &mut PlanBuilder, stem: &str, site: &Site, name: &'static str) -> Result<BufferId> {
        let down = b.weight(stem, "_a_proj", [self.head_dim, b.width(site.input)])?;
        let up = b.weight(stem, "_b_proj", [self.heads * self.head_dim, self.head_dim])?;
        let narrow = site.project(b, "narrow", vec![down], Rounding::Stored);
        Ok(b.project(narrow, None, vec![up], Rounding::Stored, name))
    }

    /// Checkpoints give the tensor several shapes, and Kimi K3 pads it with zeros.
    fn rates(&self, b: &mut PlanBuilder, name: &str) -> Result<Vector> {
        let (tensor, heads) = (b.floats(name)?, self.heads);
        let fits = (heads..=MAX_HEADS).contains(&tensor.shape().iter().product());
        let logs = if fits { tensor.to_f32()? } else { Vec::new() };
        let is_per_head = fits && logs[heads..].iter().all(|&log| log == 0.0);
        ensure!(is_per_head, InvalidModel, "tensor {tensor:?} does not hold one value for each of {heads} heads");
        Ok(logs[..heads].iter().map(|&log| f64::from(log).exp() as f32).collect())
    }
}
