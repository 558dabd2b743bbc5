//! The builder that users chain modifiers on.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::stage::Step;
use super::{BuiltModel, CompileProfile, FlowConfig, FlowOutput, FlowShape, FlowStage, ModelFlow};
use crate::Result;
use crate::weights::WeightLoader;

/// What [`Flow::layer`] is told about a layer.
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerContext<'a, C> {
    /// From zero.
    pub index: usize,
    /// What the flow was started from.
    pub config: &'a C,
    stage: FlowStage,
}

impl<C> LayerContext<'_, C> {
    /// The stage that would be used otherwise: the model's own layer, or what an earlier hook made of it.
    pub fn default_stage(&self) -> FlowStage {
        self.stage.clone()
    }
}

type LayerHook<C> = dyn Fn(&LayerContext<'_, C>) -> FlowStage + Send + Sync;
type Patch = dyn Fn(ModelFlow) -> ModelFlow + Send + Sync;

struct Hook<F: ?Sized>(Arc<F>);

impl<F: ?Sized> Clone for Hook<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> fmt::Debug for Hook<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("hook")
    }
}

#[derive(Debug, Clone)]
enum Profile {
    OfMode,
    Given(CompileProfile),
    Near(PathBuf),
}

/// Builds a model from settings of type `C` and chained modifiers. Of two that contradict each other, the later counts.
///
/// ```no_run
/// use tenon::{Checkpoint, Engine, FlowStage, Input, Llama32Config, Llama32Flow};
///
/// # fn main() -> tenon::Result<()> {
/// let folder = "SmolLM2-135M-Instruct";
/// let flow = Llama32Flow::new(&Llama32Config::from_folder(folder)?)
///     .last_token_logits()
///     .layer(|layer| match layer.index {
///         12 => layer.default_stage().then(FlowStage::capture("middle")),
///         _ => layer.default_stage(),
///     });
/// let built = flow.build(&mut Checkpoint::open(folder)?)?;
/// let model = Engine::new(Default::default())?.load_built(built, Default::default())?;
/// let outputs = model.sequence(Default::default())?.forward(Input::tokens(&[1, 2, 3]))?;
/// assert_eq!(outputs.capture("middle").map(|rows| rows.len()), Some(3));
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Flow<C> {
    config: C,
    shape: FlowShape,
    output: Option<FlowOutput>,
    export_kv: bool,
    custom_mask: bool,
    profile: Profile,
    before: Vec<FlowStage>,
    after: Vec<FlowStage>,
    layer_hooks: Vec<Hook<LayerHook<C>>>,
    patches: Vec<Hook<Patch>>,
}

impl<C: FlowConfig> Flow<C> {
    /// A prefill flow for any sizes, which gives hidden states.
    pub fn new(config: &C) -> Self {
        Self {
            config: config.clone(),
            shape: FlowShape::default(),
            output: None,
            export_kv: false,
            custom_mask: false,
            profile: Profile::OfMode,
            before: Vec::new(),
            after: Vec::new(),
            layer_hooks: Vec::new(),
            patches: Vec::new(),
        }
    }

    /// A prefill flow for up to `batch` sequences of `seq` tokens.
    pub fn for_prefill(config: &C, batch: usize, seq: usize) -> Self {
        Self::new(config).batch(batch).seq(seq)
    }

    /// A decode flow, with the head, for up to `batch` sequences that hold `past` tokens.
    pub fn for_decode(config: &C, batch: usize, past: usize) -> Self {
        Self::new(config).decode().batch(batch).past(past).lm_head()
    }

    /// A call appends a run of tokens to each sequence.
    pub fn prefill(mut self) -> Self {
        self.shape.decodes = false;
        self
    }

    /// A call appends one token to each sequence. The output is logits, unless another is chosen.
    pub fn decode(mut self) -> Self {
        self.shape.decodes = true;
        self
    }

    /// The most sequences in a call.
    pub fn batch(mut self, sequences: usize) -> Self {
        self.shape.batch = Some(sequences);
        self
    }

    /// The tokens that a prefill appends to each sequence. Ignored in decode.
    pub fn seq(mut self, tokens: usize) -> Self {
        self.shape.seq = Some(tokens);
        self
    }

    /// The tokens that each sequence holds before a decode. Ignored in prefill.
    pub fn past(mut self, tokens: usize) -> Self {
        self.shape.past = Some(tokens);
        self
    }

    /// Takes other lengths than [`Self::seq`] too. Longer ones run in steps of the planned size.
    pub fn dynamic_seq(mut self) -> Self {
        self.shape.dynamic_seq = true;
        self
    }

    /// Takes other lengths than [`Self::past`] too.
    pub fn dynamic_past(mut self) -> Self {
        self.shape.dynamic_past = true;
        self
    }

    /// Chooses what a call gives.
    pub fn output(self, output: FlowOutput) -> Self {
        Self { output: Some(output), ..self }
    }

    /// Gives each token's hidden state after the final norm. The head's weights are not needed.
    pub fn hidden_only(self) -> Self {
        self.output(FlowOutput::Hidden)
    }

    /// Gives the logits after each token.
    pub fn lm_head(self) -> Self {
        self.output(FlowOutput::Logits)
    }

    /// Gives the logits after the last token.
    pub fn last_token_logits(self) -> Self {
        self.output(FlowOutput::LastLogits)
    }

    /// Gives each layer's keys and values too, which [`Sequence::seed`](crate::Sequence::seed) takes.
    pub fn export_kv(self) -> Self {
        Self { export_kv: true, ..self }
    }

    /// Lets a call bring a [mask](crate::Input::mask) in place of the causal one.
    pub fn custom_mask(self) -> Self {
        Self { custom_mask: true, ..self }
    }

    /// Replaces the mode's preset.
    pub fn profile(self, profile: CompileProfile) -> Self {
        Self { profile: Profile::Given(profile), ..self }
    }

    /// [`CompileProfile::PREFILL`], whatever the mode.
    pub fn profile_prefill(self) -> Self {
        self.profile(CompileProfile::PREFILL)
    }

    /// [`CompileProfile::DECODE`], whatever the mode.
    pub fn profile_decode(self) -> Self {
        self.profile(CompileProfile::DECODE)
    }

    /// Takes the profile from `tenon.toml` in the folder `weights`, or beside the file `weights`. Without that file,
    /// it is the mode's preset. The file is read when the flow is built, and a broken one is an error.
    pub fn profile_near(self, weights: impl Into<PathBuf>) -> Self {
        Self { profile: Profile::Near(weights.into()), ..self }
    }

    /// Adds stages between the embedding and the first layer.
    pub fn before_layers(mut self, stages: impl IntoIterator<Item = FlowStage>) -> Self {
        self.before.extend(stages);
        self
    }

    /// Adds stages between the last layer and the final norm.
    pub fn after_layers(mut self, stages: impl IntoIterator<Item = FlowStage>) -> Self {
        self.after.extend(stages);
        self
    }

    /// Lets `hook` choose the stage of each layer. Several hooks apply in turn.
    pub fn layer(mut self, hook: impl Fn(&LayerContext<'_, C>) -> FlowStage + Send + Sync + 'static) -> Self {
        self.layer_hooks.push(Hook(Arc::new(hook)));
        self
    }

    /// Lets `patch` rewrite the whole flow, after all other modifiers. Several patches apply in turn.
    pub fn patch_flow(mut self, patch: impl Fn(ModelFlow) -> ModelFlow + Send + Sync + 'static) -> Self {
        self.patches.push(Hook(Arc::new(patch)));
        self
    }

    /// The flow as a list of stages, which [`Model::with_flow`](crate::Model::with_flow) runs on loaded weights.
    pub fn assemble(&self) -> Result<ModelFlow> {
        let (config, shape) = (self.config.model_config()?, self.shape);
        let layers = (0..config.layers).map(|index| {
            let hooked =
                |stage, hook: &Hook<LayerHook<C>>| hook.0(&LayerContext { index, config: &self.config, stage });
            self.layer_hooks.iter().fold(FlowStage::layer(index), hooked)
        });
        let mut stages = vec![FlowStage(vec![Step::Embedding])];
        stages.extend(self.before.iter().cloned().chain(layers).chain(self.after.iter().cloned()));
        stages.push(FlowStage(vec![Step::Head]));
        let flow = ModelFlow {
            stages,
            shape,
            output: self.output.unwrap_or(if shape.decodes { FlowOutput::Logits } else { FlowOutput::Hidden }),
            export_kv: self.export_kv,
            custom_mask: self.custom_mask,
            profile: match &self.profile {
                Profile::OfMode => CompileProfile::preset(shape.decodes),
                Profile::Given(profile) => *profile,
                Profile::Near(weights) => CompileProfile::near(weights, shape.decodes)?,
            },
            config,
        };
        Ok(self.patches.iter().fold(flow, |flow, patch| patch.0(flow)))
    }

    /// Finds the weights, checks their shapes, and lowers the flow to a plan.
    pub fn build(&self, weights: &mut dyn WeightLoader) -> Result<BuiltModel> {
        self.assemble()?.build(weights)
    }
}
