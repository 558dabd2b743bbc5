//! Checkpoints, and the tensors that flows take from them.

mod checkpoint;
mod coded;
mod header;
mod scheme;
mod tensor;

pub use checkpoint::Checkpoint;
pub(crate) use coded::{CodedRow, linear_weight, unread_linear_weight};
pub use tensor::{Dtype, Tensor};

use std::collections::HashMap;

use crate::Result;
use crate::error::error;

/// Where a flow finds its weights, by their Hugging Face names.
pub trait WeightLoader {
    /// Whether there is a tensor of this name.
    fn contains(&self, name: &str) -> bool;

    /// The tensor of this name. Its values are read later, when a back end packs it.
    fn tensor(&mut self, name: &str) -> Result<Tensor>;

    /// The rows and columns that share a scale in block-FP8 matrices. The columns must be a multiple of 128.
    fn fp8_block(&self) -> [usize; 2] {
        scheme::USUAL_FP8_BLOCK
    }
}

impl WeightLoader for HashMap<String, Tensor> {
    fn contains(&self, name: &str) -> bool {
        self.contains_key(name)
    }

    fn tensor(&mut self, name: &str) -> Result<Tensor> {
        self.get(name).cloned().ok_or_else(|| error!(InvalidModel, "there is no tensor {name}"))
    }
}
