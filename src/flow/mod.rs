//! Flows: a model as a list of stages, and its lowering to a plan.
//!
//! A family lowers each of its stock stages once, against the weights, into [`Parts`]. Any number of flows are then
//! assembled from those parts and the user's stages.

mod assembly;
mod builder;
mod chain;
mod config;
mod parts;
mod profile;
mod settings;
mod stage;

pub(crate) use assembly::{Lowered, Tap};
pub(crate) use builder::{PlanBuilder, Projection};
pub use chain::{Flow, LayerContext};
pub(crate) use config::Architecture;
pub use config::{FlowConfig, ModelConfig};
pub(crate) use parts::{Identity, Parts};
pub use profile::CompileProfile;
pub use settings::{FlowOutput, FlowShape};
pub use stage::FlowStage;
use stage::Step;

use crate::Result;
use crate::error::{bail, ensure};
use crate::plan::Plan;
use crate::weights::WeightLoader;

/// Far more than any model has layers.
const MAX_STEPS: usize = 1 << 14;

/// A whole model, as stages and settings.
#[derive(Debug, Clone)]
pub struct ModelFlow {
    /// In the order in which they run. The embedding is the first, and the head the last.
    pub stages: Vec<FlowStage>,
    /// The calls that it takes.
    pub shape: FlowShape,
    /// What a call gives.
    pub output: FlowOutput,
    /// Whether keys and values are outputs too.
    pub export_kv: bool,
    /// Whether a call may bring a mask.
    pub custom_mask: bool,
    /// How it is lowered.
    pub profile: CompileProfile,
    config: ModelConfig,
}

impl ModelFlow {
    /// The model as its makers run it, giving the logits after the last token.
    pub fn stock(config: &ModelConfig) -> Result<Self> {
        Flow::new(config).last_token_logits().assemble()
    }

    /// The model that it was made for.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Finds the weights of the stages in use, checks their shapes, and lowers the flow to a plan.
    pub fn build(&self, weights: &mut dyn WeightLoader) -> Result<BuiltModel> {
        let parts = Parts::bind(self, weights)?;
        Ok(BuiltModel { lowered: Lowered::new(self, &parts)?, parts })
    }

    /// What lies between the embedding and the head.
    fn body(&self) -> Result<Vec<&Step>> {
        let steps: Vec<&Step> = self.stages.iter().flat_map(|stage| &stage.0).collect();
        ensure!(steps.len() <= MAX_STEPS, InvalidArgument, "a flow has at most {MAX_STEPS} stages");
        let [Step::Embedding, body @ .., Step::Head] = &steps[..] else {
            bail!(InvalidArgument, "a flow starts with its embedding and ends with its head");
        };
        let layers = self.config.layers;
        for step in body {
            match step {
                Step::Embedding | Step::Head => bail!(InvalidArgument, "a flow has only one {step}"),
                Step::Layer(index) if *index >= layers => bail!(InvalidArgument, "there is no {step} among {layers}"),
                _ => {}
            }
        }
        Ok(body.to_vec())
    }
}

/// A flow with its weights found, which any back end can run: see [`Engine::load_built`](crate::Engine::load_built).
#[derive(Debug, Clone)]
pub struct BuiltModel {
    pub(crate) parts: Parts,
    pub(crate) lowered: Lowered,
}

impl BuiltModel {
    /// The operations that it runs.
    pub fn plan(&self) -> &Plan {
        &self.lowered.plan
    }
}
