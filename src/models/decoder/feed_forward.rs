//! Feed-forward blocks: dense, and mixtures of experts.

use super::Site;
use crate::Result;
use crate::error::ensure;
use crate::flow::{PlanBuilder, Projection};
use crate::models::limits::{MAX_HEADS, MAX_WIDTH, check_positive, check_sizes};
use crate::plan::{BufferId, Epilogue, Expert, Experts, MAX_CHOSEN, Op, Rounding, Router, Scoring};
use crate::weights::{Tensor, WeightLoader, unread_linear_weight};

/// One expert, whole. Each projection is in the format in which it is stored; in NVFP4, each has its own
/// [`Tensor::global_scale`].
#[derive(Debug, Clone)]
pub struct ExpertWeights {
    /// The input to the gate.
    pub gate_proj: Tensor,
    /// The input to what the gate lets through.
    pub up_proj: Tensor,
    /// Their product to the output.
    pub down_proj: Tensor,
}

impl ExpertWeights {
    /// Finds the tensors under `prefix`, such as `model.layers.3.mlp.experts.0`, and checks their shapes. They may
    /// also be called `w1`, `w3` and `w2`.
    pub fn load(weights: &mut dyn WeightLoader, prefix: &str, inputs: usize, width: usize) -> Result<Self> {
        let found = Self::find(weights, prefix, inputs, width)?;
        [&found.gate_proj, &found.up_proj, &found.down_proj].into_iter().try_for_each(Tensor::check_global_scale)?;
        Ok(found)
    }

    /// Reads nothing, since a routed expert may be another rank's.
    fn find(weights: &mut dyn WeightLoader, prefix: &str, inputs: usize, width: usize) -> Result<Self> {
        let is_numbered = ["w1", "w2", "w3"].iter().any(|name| {
            ["weight", "weight_packed"].iter().any(|leaf| weights.contains(&format!("{prefix}.{name}.{leaf}")))
        });
        let [gate, up, down] = if is_numbered { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        let mut matrix = |name, shape| unread_linear_weight(weights, &format!("{prefix}.{name}"), shape);
        Ok(Self {
            gate_proj: matrix(gate, [width, inputs])?,
            up_proj: matrix(up, [width, inputs])?,
            down_proj: matrix(down, [inputs, width])?,
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub(in crate::models) struct Dense {
    pub width: usize,
    /// A gated epilogue.
    pub gate: Epilogue,
    pub biased: bool,
}

impl Dense {
    pub fn new(width: usize, gate: Epilogue) -> Self {
        Self { width, gate, biased: false }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_sizes(&[("intermediate_size", self.width, MAX_WIDTH)])
    }

    pub(super) fn add(&self, b: &mut PlanBuilder, prefix: &str, site: &Site) -> Result<()> {
        let (gated, down) = self.widen(b, prefix, site)?;
        b.linear(gated, None, down, site.epilogue, site.output);
        Ok(())
    }

    /// Adds the first half of the block. Gives its result, and the projection of the second half.
    fn widen(&self, b: &mut PlanBuilder, prefix: &str, site: &Site) -> Result<(BufferId, Projection)> {
        let d = b.width(site.input);
        let w = ExpertWeights::load(b.weights(), prefix, d, self.width)?;
        let gate_up = b.stack(vec![w.gate_proj, w.up_proj], self.biased)?;
        let down = b.stack(vec![w.down_proj], self.biased)?;
        let ([gate_up, down], gated) = ([gate_up, down].map(|each| b.forgiving(each)), b.buffer("gated", self.width));
        b.linear(site.input, Some(site.norm.clone()), gate_up, self.gate, gated);
        Ok((gated, down))
    }
}

/// A narrower space in which the routed experts work.
#[derive(Debug, Clone, Copy)]
pub(in crate::models) struct LatentSpace {
    pub width: usize,
    /// Whether their sum is normed on its way out.
    pub normed: bool,
}

#[derive(Debug, Clone, Copy)]
pub(in crate::models) struct Mixture {
    /// What the block is called within its layer.
    pub module: &'static str,
    pub expert: Dense,
    pub routed: usize,
    /// Stored as one wide expert, which every token uses.
    pub shared: usize,
    pub scoring: Scoring,
    pub chosen: usize,
    pub groups: usize,
    pub kept_groups: usize,
    pub normalize: bool,
    pub scale: f64,
    pub latent: Option<LatentSpace>,
}

impl Mixture {
    pub(super) fn check(&self) -> Result<()> {
        let Self { routed, groups, kept_groups, .. } = *self;
        check_sizes(&[
            ("moe_intermediate_size", self.expert.width, MAX_WIDTH),
            ("routed_expert_hidden_size", self.latent.map_or(1, |latent| latent.width), MAX_WIDTH),
            ("the number of routed experts", routed, MAX_HEADS),
            ("the number of shared experts", self.shared.max(1), MAX_CHOSEN),
            ("the number of expert groups", groups, (routed / 2).max(1)),
            ("topk_group", kept_groups, groups),
        ])?;
        ensure!(routed % groups == 0, InvalidModel, "{routed} experts do not make {groups} equal groups");
        check_sizes(&[(
            "the number of experts per token",
            self.chosen,
            MAX_CHOSEN.min(routed / groups * kept_groups),
        )])?;
        check_positive(&[("routed_scaling_factor", self.scale)])
    }

    /// The site's output may be its input, so everything reads before anything writes.
    pub(super) fn add(&self, b: &mut PlanBuilder, layer: &str, site: &Site) -> Result<()> {
        let (prefix, d) = (&format!("{layer}.{}", self.module), b.width(site.input));
        let router = b.weight(prefix, ".gate", [self.routed, d])?;
        let logits = site.project(b, "router", vec![router], Rounding::None);
        let shared = Dense { width: self.shared * self.expert.width, ..self.expert };
        let shared =
            (self.shared > 0).then(|| shared.widen(b, &format!("{prefix}.shared_experts"), site)).transpose()?;

        let Self { scoring, chosen, groups, kept_groups, normalize, .. } = *self;
        let bias = match scoring {
            Scoring::Sigmoid => b.vector(&format!("{prefix}.gate.e_score_correction_bias"), &[self.routed])?,
            Scoring::Softmax => vec![0.0; self.routed].into(),
        };
        let router = Router { scoring, bias, chosen, groups, kept_groups, normalize, scale: self.scale as f32 };
        let inputs = self.latent.map_or(d, |latent| latent.width);
        let expert = |index| {
            let w = ExpertWeights::find(b.weights(), &format!("{prefix}.experts.{index}"), inputs, self.expert.width)?;
            let gate_up = b.new_matrix(vec![w.gate_proj, w.up_proj], Rounding::Any);
            Ok(Expert { gate_up, down: b.new_matrix(vec![w.down_proj], Rounding::Any) })
        };
        let experts = (0..self.routed).map(expert).collect::<Result<_>>()?;
        let Site { input, epilogue, output, .. } = *site;
        let (norm, gate) = (Some(site.norm.clone()), self.expert.gate);
        let op = Experts { input, norm, logits, router, experts, gate, epilogue, output };

        if let Some(LatentSpace { width, normed }) = self.latent {
            let down = b.weight(prefix, ".routed_expert_down_proj", [width, d])?;
            let up = b.weight(prefix, ".routed_expert_up_proj", [d, width])?;
            let norm = normed.then(|| b.norm(&format!("{prefix}.routed_expert_norm"), width, site.norm.epsilon));
            let (input, output) = (site.project(b, "narrowed", vec![down], Rounding::Any), b.buffer("routed", width));
            b.push(Op::Experts(Experts { input, norm: None, epilogue: Epilogue::Store, output, ..op }));
            site.finish(b, output, norm.transpose()?, up);
        } else {
            b.push(Op::Experts(op));
        }
        if let Some((gated, down)) = shared {
            b.linear(gated, None, down, Epilogue::Add, site.output);
        }
        Ok(())
    }
}
