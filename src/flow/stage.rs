//! The stages that flows are made of.

use std::fmt;
use std::sync::Arc;

use crate::Result;
use crate::plan::{Activations, Function, Vector};

#[derive(Clone)]
pub(super) enum Step {
    Embedding,
    Layer(usize),
    /// The final norm, and whatever the flow's output needs after it.
    Head,
    AddVector(Vector),
    Capture(String),
    Call(String, Arc<Function>),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedding => f.write_str("embedding"),
            Self::Layer(index) => write!(f, "layer {index}"),
            Self::Head => f.write_str("head"),
            Self::AddVector(_) => f.write_str("add vector"),
            Self::Capture(name) => write!(f, "capture {name}"),
            Self::Call(name, _) => write!(f, "call {name}"),
        }
    }
}

/// A part of a flow, which reads and updates each token's hidden state.
///
/// Between layers, that state is one row of the model's hidden size. With hyper-connections it is all streams side by
/// side; with attention residuals, the sum of the block in progress.
#[derive(Clone)]
pub struct FlowStage(pub(super) Vec<Step>);

impl FlowStage {
    /// The model's own layer at `index`. Each use of it has a cache of its own.
    pub fn layer(index: usize) -> Self {
        Self(vec![Step::Layer(index)])
    }

    /// Does nothing. In place of a layer, it saves that layer's time and cache.
    pub fn skip() -> Self {
        Self(Vec::new())
    }

    /// Adds `vector`, of the model's hidden size, to the hidden state: to each stream, if there are several.
    pub fn add_vector(vector: impl Into<Vec<f32>>) -> Self {
        Self(vec![Step::AddVector(vector.into().into())])
    }

    /// Keeps the hidden states, which [`Outputs::capture`](crate::Outputs::capture) then gives by `name`.
    pub fn capture(name: impl Into<String>) -> Self {
        Self(vec![Step::Capture(name.into())])
    }

    /// Calls `function`, on the calling thread, for each sequence of each step. Its error fails the call.
    ///
    /// It cannot itself use an engine. Rewinding runs tokens again, so it should depend on its argument alone.
    /// A saved state knows it by `name`.
    pub fn call(
        name: impl Into<String>,
        function: impl Fn(Activations<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self(vec![Step::Call(name.into(), Arc::new(function))])
    }

    /// This stage and then `next`, as one.
    pub fn then(mut self, next: Self) -> Self {
        self.0.extend(next.0);
        self
    }

    /// What it does, such as `layer 3, add vector`.
    pub fn name(&self) -> String {
        let names: Vec<_> = self.0.iter().map(Step::to_string).collect();
        if names.is_empty() { "skip".into() } else { names.join(", ") }
    }
}

impl fmt::Debug for FlowStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
