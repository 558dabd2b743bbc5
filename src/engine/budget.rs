//! Fits a model's weights into the memory budget, by leaving its routed experts on the disk if it must.

use super::Engine;
use crate::backend::MAX_STEP_TOKENS;
use crate::error::error;
use crate::plan::{CacheSize, MatrixId, Placement, Plan};
use crate::spare_memory::spare_memory;
use crate::{Error, ModelOptions, Result, Tensor, Weights};

/// The host's memory that one rank's packed weights need.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// With all of its experts in memory.
    whole: usize,
    /// With none.
    rest: usize,
    largest_expert: usize,
}

impl Needs {
    /// With a cache of one expert.
    pub fn least(self) -> usize {
        self.rest + self.largest_expert
    }
}

/// Bytes for the weights.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// Experts get no more than this leaves them.
    pub wanted: usize,
    /// A model that needs more is refused.
    pub limit: usize,
}

/// An estimate of the buffers that a full step touches.
fn step_bytes(plan: &Plan) -> usize {
    let buffers: usize = plan.buffers.iter().map(|buffer| buffer.width).sum();
    let pairs = plan.mixtures().map(|op| {
        let down = &plan.matrices[op.experts[0].down.0];
        2 * op.router.chosen * (down.rows() + down.columns())
    });
    4 * MAX_STEP_TOKENS * (buffers + pairs.max().unwrap_or(0))
}

fn in_words(bytes: usize) -> String {
    let (unit, name) = if bytes < 1 << 30 { (1 << 20, "MiB") } else { (1 << 30, "GiB") };
    format!("{bytes} bytes ({:.1} {name})", bytes as f64 / f64::from(unit))
}

impl Engine {
    /// `plan` has this rank's experts in memory. `None` for a device with memory of its own.
    pub(super) fn needs(&self, plan: &Plan, options: ModelOptions) -> Option<Needs> {
        let mut sizes = vec![0; plan.matrices.len()];
        for id in plan.resident_matrices() {
            sizes[id.0] = self.backend.host_bytes(&plan.matrices[id.0], options)?;
        }
        let whole = sizes.iter().sum();
        let mut take = |id: MatrixId| std::mem::take(&mut sizes[id.0]);
        let largest_expert = plan.own_experts().map(|expert| take(expert.gate_up) + take(expert.down)).max();
        Some(Needs { whole, rest: sizes.iter().sum(), largest_expert: largest_expert.unwrap_or(0) })
    }

    /// By default, an eighth of what is free is left for sequences and the host.
    pub(super) fn budget(&self, plan: &Plan) -> Budget {
        if self.memory_bytes > 0 {
            return Budget { wanted: self.memory_bytes, limit: self.memory_bytes };
        }
        let limit = spare_memory().unwrap_or(usize::MAX);
        Budget { wanted: (limit - limit / 8).saturating_sub(step_bytes(plan)), limit }
    }

    /// Leaves the other ranks' experts to them, and checks the global scales of the rest.
    pub(super) fn take_share(&self, plan: &mut Plan) -> Result<()> {
        plan.placement = Placement::new(plan, &self.ranks, None);
        plan.resident_matrices().flat_map(|id| &plan.matrices[id.0].parts).try_for_each(Tensor::check_global_scale)
    }

    /// Decides where each of the plan's matrices is kept.
    pub(super) fn place(&self, plan: &mut Plan, options: ModelOptions) -> Result<()> {
        self.take_share(plan)?;
        let Some(needs) = self.needs(plan, options) else { return Ok(()) };
        let budget = self.budget(plan);
        if needs.least() > budget.limit {
            return Err(self.refusal(plan, options, needs, budget));
        }
        if needs.whole > budget.wanted.max(needs.least()) {
            let slots = (budget.wanted.saturating_sub(needs.rest) / needs.largest_expert).max(1);
            let cache = CacheSize { slots, slot_bytes: needs.largest_expert };
            plan.placement = Placement::new(plan, &self.ranks, Some(cache));
        }
        Ok(())
    }

    fn refusal(&self, plan: &Plan, options: ModelOptions, needs: Needs, Budget { limit, .. }: Budget) -> Error {
        let mut remedies = Vec::new();
        for weights in [Weights::Stored, Weights::Q8, Weights::Q4] {
            let least = self.needs(plan, ModelOptions { weights, ..options }).map_or(usize::MAX, Needs::least);
            if least < needs.least() {
                let verdict = if least <= limit { "which fits" } else { "still too much" };
                remedies.push(format!("With `weights` {weights:?} they need {}, {verdict}.", in_words(least)));
            }
        }
        let (needed, limit) = (in_words(needs.least()), in_words(limit));
        let experts = if needs.largest_expert > 0 { " even with the routed experts left on the disk" } else { "" };
        let (source, raise) = match self.memory_bytes {
            0 => {
                ("the machine and the process's limits leave", "Free some memory, or set `memory_bytes` to try anyway.")
            }
            _ => ("the memory budget is", "Raise the engine's `memory_bytes`."),
        };
        remedies.push(raise.into());
        error!(OutOfMemory, "the weights need {needed}{experts}, but {source} {limit}. {}", remedies.join(" "))
    }
}
