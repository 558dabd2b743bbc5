//! Back ends: each runs a plan, and none knows a model family.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod reference;
mod span;

pub(crate) use span::{EMBEDDED, Extras, Mask, Source, Span, check_cancelled, ensure_outside_step, output_rows};

use crate::cache::KvDtype;
use crate::error::error;
use crate::memory::Allocator;
use crate::plan::{Expert, Experts, Plan};
use crate::{ModelOptions, Result};

/// The most tokens in one step, unless a program takes more. Longer inputs are cut, which bounds the buffers.
pub(crate) const MAX_STEP_TOKENS: usize = 256;

/// Is told the share of a load that is done, from 0 to 1, on the loading thread. An error from it ends the load.
pub type Progress<'a> = &'a mut dyn FnMut(f32) -> Result<()>;

/// A device that can run plans.
pub(crate) trait Backend: Send + Sync {
    /// What it is, for people.
    fn description(&self) -> String;

    fn allocator(&self) -> &dyn Allocator;

    /// What [`Program::weight_bytes`] and [`Program::kv_dtype`] would give, without reading a weight.
    fn measure(&self, _: &Plan, _: ModelOptions) -> Result<(WeightBytes, KvDtype)> {
        Err(error!(Unsupported, "the device ({}) cannot measure a model without loading it", self.description()))
    }

    /// Reads and packs the plan's weights.
    fn compile(&self, plan: &Plan, options: ModelOptions, progress: Progress<'_>) -> Result<Box<dyn Program>>;
}

/// A plan with its weights, ready to run.
pub(crate) trait Program: Send + Sync {
    fn kv_dtype(&self) -> KvDtype;

    /// Bytes of packed weights: in all, and those that one step reads.
    fn weight_bytes(&self) -> WeightBytes;

    /// At least [`MAX_STEP_TOKENS`].
    fn max_step_tokens(&self) -> usize {
        MAX_STEP_TOKENS
    }

    /// A program for another plan over the same matrices, which it shares. They can no longer be read from `plan`.
    fn derive(&self, _plan: &Plan) -> Result<Box<dyn Program>> {
        Err(error!(Unsupported, "this device cannot run a second flow over loaded weights"))
    }

    /// Whether [`Self::run`] honours embeddings, masks and positions.
    fn takes_extras(&self) -> bool {
        false
    }

    /// One pass over the weights for all spans, which hold at most [`Self::max_step_tokens`] tokens together.
    fn run(&self, spans: &mut [Span<'_>]) -> Result<()>;
}

/// The size of a model's packed weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WeightBytes {
    /// All of them.
    pub total: usize,
    /// Those that a decode step reads: all but unchosen experts, and an embedding table that is not also the head.
    pub per_step: usize,
}

impl WeightBytes {
    /// Adds up `bytes`, which gives the size of a matrix by its index in the plan.
    pub(crate) fn of(plan: &Plan, bytes: impl Fn(usize) -> usize) -> Self {
        let heads = plan.latent_attentions().flat_map(|op| op.keys.iter().chain(&op.values));
        let always: usize = plan.linears().map(|linear| &linear.matrix).chain(heads).map(|id| bytes(id.0)).sum();
        let expert = |expert: &Expert| bytes(expert.gate_up.0) + bytes(expert.down.0);
        let chosen = |op: &Experts| op.experts.iter().map(expert).sum::<usize>() / op.experts.len() * op.router.chosen;
        let per_step = always + plan.mixtures().map(chosen).sum::<usize>();
        Self { total: (0..plan.matrices.len()).map(bytes).sum(), per_step }
    }
}
