//! What a checkpoint is, and the memory that it would need, found without loading its weights.

use std::path::Path;

use super::Engine;
use super::model::check_options;
use crate::cache::BLOCK_TOKENS;
use crate::{Dtype, ModelOptions, Result, WeightBytes, models};

/// How many of a checkpoint's matrix weights are stored in one format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FormatUse {
    /// The format.
    pub dtype: Dtype,
    /// The number of weights.
    pub weights: usize,
}

/// The result of [`Engine::inspect`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// The `model_type` of its config.
    pub family: String,
    /// The formats of the text model's matrices, the most used first.
    pub formats: Vec<FormatUse>,
    /// The number of token ids.
    pub vocab_size: usize,
    /// The most tokens that a sequence may be made for.
    pub context_length: usize,
    /// What [`Model::weight_bytes`](crate::Model::weight_bytes) would give, with all of this rank's experts in memory.
    pub weight_bytes: WeightBytes,
    /// The smallest memory budget with which it loads. With less than the total, experts are read from the disk.
    pub least_weight_bytes: usize,
    /// The engine's memory budget, or what the default comes to now. `None` for a device with memory of its own.
    pub memory_budget: Option<usize>,
    /// What each token adds to a sequence.
    pub cache_bytes_per_token: usize,
    /// The recurrent state of a sequence with its snapshots, whatever its length.
    pub state_bytes: usize,
}

impl Engine {
    /// Checks a model folder's config, tensor names and shapes as [`Self::load`] does, and measures the model for this
    /// device and rank, without a collective. Of the tensors, only vectors and single numbers are read.
    pub fn inspect(&self, folder: impl AsRef<Path>, options: ModelOptions) -> Result<Inspection> {
        let mut built = models::build(folder.as_ref())?;
        self.take_share(&mut built.lowered.plan)?;
        let plan = built.plan();
        check_options(options, plan)?;
        let (weight_bytes, dtype) = self.backend.measure(plan, options)?;
        let needs = self.needs(plan, options);
        let mut formats: Vec<FormatUse> = Vec::new();
        for part in plan.matrices.iter().flat_map(|matrix| &matrix.parts) {
            let (dtype, weights) = (part.stored_dtype(), part.shape().iter().product());
            match formats.iter_mut().find(|format| format.dtype == dtype) {
                Some(format) => format.weights += weights,
                None => formats.push(FormatUse { dtype, weights }),
            }
        }
        formats.sort_by_key(|format| std::cmp::Reverse(format.weights));
        let block_bytes = plan.block_bytes(dtype);
        Ok(Inspection {
            family: models::family(folder.as_ref())?,
            formats,
            vocab_size: plan.vocab_size(),
            context_length: built.parts.config.context_length,
            weight_bytes,
            least_weight_bytes: needs.map_or(weight_bytes.total, |needs| needs.least()),
            memory_budget: needs.map(|needs| {
                let budget = self.budget(plan);
                budget.wanted.max(needs.least()).min(budget.limit)
            }),
            cache_bytes_per_token: block_bytes.div_ceil(BLOCK_TOKENS),
            state_bytes: plan.state.recurrent_bytes(),
        })
    }
}
