//! Back ends: each runs a plan, and none knows a model family.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod reference;

use crate::cache::{KvDtype, StepState};
use crate::error::error;
use crate::memory::{Allocator, Memory};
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

/// Consecutive tokens of one sequence. The engine has checked the tokens, and that the cache has room.
pub(crate) struct Span<'a> {
    pub tokens: &'a [u32],
    /// The position of the first token. The cache holds all earlier ones.
    pub position: usize,
    /// The memory of the sequence's [`PreAllocKvCache`](crate::PreAllocKvCache).
    pub kv: &'a mut dyn Memory,
    /// What else the sequence keeps, if its plan has any [`StateShape`](crate::cache::StateShape).
    pub state: Option<StepState<'a>>,
    /// For how many of the last tokens the plan's output is wanted.
    pub outputs: usize,
    /// Receives those rows, one after the other.
    pub output: &'a mut dyn Memory,
}

/// The rows of a step whose output is wanted, in order.
pub(crate) fn output_rows<'a>(spans: &'a [Span<'_>]) -> impl Iterator<Item = usize> + 'a {
    let ranges = spans.iter().scan(0, |end, span| {
        *end += span.tokens.len();
        Some(*end - span.outputs..*end)
    });
    ranges.flatten()
}
