//! Flows: a model as a list of stages, and its lowering to a plan.

mod builder;

use std::fmt;
use std::sync::Arc;

pub(crate) use builder::{PlanBuilder, Projection};

use crate::Result;
use crate::plan::Plan;
use crate::weights::WeightLoader;

type Lowering = dyn Fn(&mut PlanBuilder<'_>) -> Result<()> + Send + Sync;

/// One step of a model, such as the embedding or a layer. It reads and updates the hidden state.
#[derive(Clone)]
pub struct FlowStage {
    name: String,
    lower: Arc<Lowering>,
}

impl FlowStage {
    pub(crate) fn new(
        name: impl Into<String>,
        lower: impl Fn(&mut PlanBuilder<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), lower: Arc::new(lower) }
    }

    /// What the stage is called, such as `layer 3`.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Debug for FlowStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// A whole model, before it has met its weights.
#[derive(Debug, Clone)]
pub struct ModelFlow {
    /// The stages, in the order in which they run.
    pub stages: Vec<FlowStage>,
    pub(crate) hidden_size: usize,
    pub(crate) context_length: usize,
    /// Prefixes of the tensors that a checkpoint may hold for other purposes.
    pub(crate) unused: Vec<String>,
}

impl ModelFlow {
    /// Finds each stage's weights, checks their shapes, and lowers the stages to a plan.
    pub fn build(&self, weights: &mut dyn WeightLoader) -> Result<BuiltModel> {
        let mut builder = PlanBuilder::new(weights, self.hidden_size);
        for stage in &self.stages {
            (stage.lower)(&mut builder)?;
        }
        Ok(BuiltModel { plan: builder.finish()?, context_length: self.context_length })
    }
}

/// A model that any back end can run: see [`Engine::load_built`](crate::Engine::load_built).
#[derive(Debug, Clone)]
pub struct BuiltModel {
    pub(crate) plan: Plan,
    pub(crate) context_length: usize,
}

impl BuiltModel {
    /// The operations that it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }
}
