//! A model of any family, before it has met its weights.

use std::fmt;
use std::sync::Arc;

use super::{PlanBuilder, Projection};
use crate::Result;
use crate::plan::{BufferId, Norm};

/// What a family says about each of its stock stages.
pub(crate) trait Architecture: Send + Sync {
    /// Gives the buffer that carries a token from layer to layer.
    fn embedding(&self, b: &mut PlanBuilder) -> Result<BufferId>;

    fn layer(&self, b: &mut PlanBuilder, index: usize) -> Result<()>;

    /// Gives the final norm, and the buffer that it reads.
    fn ending(&self, b: &mut PlanBuilder) -> Result<(Norm, BufferId)>;

    fn head(&self, b: &mut PlanBuilder) -> Result<Projection>;

    /// Whether a checkpoint may hold this tensor for other purposes.
    fn is_foreign(&self, tensor: &str) -> bool;
}

/// The checked settings of a model of any family. Clones are cheap.
#[derive(Clone)]
pub struct ModelConfig {
    pub(crate) architecture: Arc<dyn Architecture>,
    pub(crate) layers: usize,
    pub(crate) hidden_size: usize,
    pub(crate) vocab_size: usize,
    pub(crate) context_length: usize,
}

impl ModelConfig {
    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// The width of an embedding, and of the hidden state after the final norm.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The most tokens that a sequence may be made for.
    pub fn context_length(&self) -> usize {
        self.context_length
    }
}

impl fmt::Debug for ModelConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} layers of width {}", self.layers, self.hidden_size)
    }
}

/// Settings that a [`Flow`](super::Flow) can start from.
pub trait FlowConfig: Clone + fmt::Debug {
    /// Checks them.
    fn model_config(&self) -> Result<ModelConfig>;
}

impl FlowConfig for ModelConfig {
    fn model_config(&self) -> Result<ModelConfig> {
        Ok(self.clone())
    }
}
