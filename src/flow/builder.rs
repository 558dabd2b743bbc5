//! What stages use to add their operations to a plan.

use crate::Result;
use crate::cache::{KvShape, StateShape};
use crate::error::{bail, ensure};
use crate::plan::{Buffer, BufferId, Epilogue, Linear, Matrix, MatrixId, Norm, Op, Plan, Rotary, Rounding, Vector};
use crate::weights::{Tensor, WeightLoader, linear_weight};

/// A matrix of the plan, with its bias.
#[derive(Debug, Clone)]
pub(crate) struct Projection {
    pub matrix: MatrixId,
    pub bias: Option<Vector>,
}

pub(crate) struct PlanBuilder<'a> {
    weights: &'a mut dyn WeightLoader,
    plan: Plan,
    has_output: bool,
    sums: Vec<BufferId>,
}

impl<'a> PlanBuilder<'a> {
    /// The residual stream.
    pub const HIDDEN: BufferId = BufferId(0);

    pub(super) fn new(weights: &'a mut dyn WeightLoader, hidden_size: usize) -> Self {
        let plan = Plan {
            buffers: vec![Buffer { name: "hidden", width: hidden_size }],
            matrices: Vec::new(),
            ops: Vec::new(),
            kv: KvShape::default(),
            state: StateShape::default(),
            rotary: Rotary::default(),
            output: Self::HIDDEN,
        };
        Self { weights, plan, has_output: false, sums: vec![Self::HIDDEN] }
    }

    /// Layers that ask for the same name and width share a buffer.
    pub fn buffer(&mut self, name: &'static str, width: usize) -> BufferId {
        let wanted = Buffer { name, width };
        BufferId(self.plan.buffers.iter().position(|buffer| *buffer == wanted).unwrap_or_else(|| {
            self.plan.buffers.push(wanted);
            self.plan.buffers.len() - 1
        }))
    }

    /// The residual sums so far: the hidden state, then each that [`Self::start_sum`] began.
    pub fn sums(&self) -> &[BufferId] {
        &self.sums
    }

    pub fn start_sum(&mut self) {
        self.sums.push(BufferId(self.plan.buffers.len()));
        self.plan.buffers.push(Buffer { name: "sum", width: self.width(Self::HIDDEN) });
    }

    pub fn width(&self, buffer: BufferId) -> usize {
        self.plan.width(buffer)
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.weights.contains(name)
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.floats(name)?.with_shape(shape)
    }

    /// An unquantised tensor of any shape.
    pub fn floats(&mut self, name: &str) -> Result<Tensor> {
        self.weights.tensor(name)?.of_floats()
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        Ok(self.tensor(name, shape)?.to_f32()?.into())
    }

    /// The matrix of the linear layer `{stem}{ending}`, in any format.
    pub fn weight(&mut self, stem: &str, ending: &str, shape: [usize; 2]) -> Result<Tensor> {
        linear_weight(self.weights, &format!("{stem}{ending}"), shape)
    }

    pub fn weights(&mut self) -> &mut dyn WeightLoader {
        self.weights
    }

    pub fn norm(&mut self, module: &str, width: usize, epsilon: f32) -> Result<Norm> {
        Ok(Norm { gain: self.vector(&format!("{module}.weight"), &[width])?, epsilon })
    }

    /// Asking twice for the same tensors gives the same matrix, which is how weights are tied.
    pub fn matrix(&mut self, parts: Vec<Tensor>) -> MatrixId {
        let same = |matrix: &Matrix| matrix.parts.iter().map(Tensor::name).eq(parts.iter().map(Tensor::name));
        self.plan.matrices.iter().position(same).map_or_else(|| self.new_matrix(parts, Rounding::Any), MatrixId)
    }

    pub fn new_matrix(&mut self, parts: Vec<Tensor>, rounding: Rounding) -> MatrixId {
        self.plan.matrices.push(Matrix { parts, rounding });
        MatrixId(self.plan.matrices.len() - 1)
    }

    /// Stores `parts · norm(input)` in the buffer called `name`.
    pub fn project(
        &mut self,
        input: BufferId,
        norm: Option<&Norm>,
        parts: Vec<Tensor>,
        rounding: Rounding,
        name: &'static str,
    ) -> BufferId {
        let matrix = self.new_matrix(parts, rounding);
        let output = self.buffer(name, self.plan.matrices[matrix.0].rows());
        self.linear(input, norm.cloned(), Projection { matrix, bias: None }, Epilogue::Store, output);
        output
    }

    /// Stacks the linear layers `{prefix}.{name}`, each given with its number of outputs.
    pub fn projection(
        &mut self,
        prefix: &str,
        layers: &[(&str, usize)],
        inputs: usize,
        biased: bool,
    ) -> Result<Projection> {
        let (mut parts, mut bias) = (Vec::new(), Vec::new());
        for &(name, outputs) in layers {
            parts.push(self.weight(prefix, &format!(".{name}"), [outputs, inputs])?);
            if biased {
                bias.extend(self.tensor(&format!("{prefix}.{name}.bias"), &[outputs])?.to_f32()?);
            }
        }
        Ok(Projection { matrix: self.matrix(parts), bias: biased.then(|| bias.into()) })
    }

    pub fn linear(
        &mut self,
        input: BufferId,
        norm: Option<Norm>,
        Projection { matrix, bias }: Projection,
        epilogue: Epilogue,
        output: BufferId,
    ) {
        self.push(Op::Linear(Linear { input, norm, matrix, bias, epilogue, output }));
    }

    /// Adds a layer to the cache. All layers of a model have the same heads and rotation.
    pub fn cache_layer(&mut self, kv_heads: usize, head_dim: usize, rotary: &Rotary) -> Result<usize> {
        let layer = self.plan.kv.layers;
        let alike = self.plan.kv == KvShape { layers: layer, kv_heads, head_dim } && self.plan.rotary == *rotary;
        ensure!(layer == 0 || alike, Unsupported, "attention layers of one flow differ in their heads or rotation");
        self.plan.kv = KvShape { layers: layer + 1, kv_heads, head_dim };
        self.plan.rotary = rotary.clone();
        Ok(layer)
    }

    /// Where layers make room for what they keep, other than keys and values.
    pub fn state(&mut self) -> &mut StateShape {
        &mut self.plan.state
    }

    pub fn set_rotary(&mut self, rotary: &Rotary) {
        self.plan.rotary = rotary.clone();
    }

    pub fn push(&mut self, op: Op) {
        self.plan.ops.push(op);
    }

    pub fn set_output(&mut self, buffer: BufferId) {
        (self.plan.output, self.has_output) = (buffer, true);
    }

    pub(super) fn finish(mut self) -> Result<Plan> {
        let Some(Op::Embed { .. }) = self.plan.ops.first() else {
            bail!(InvalidArgument, "a flow must start with its embedding");
        };
        ensure!(self.has_output, InvalidArgument, "a flow must have a head");
        let last_mixer = self.plan.ops.iter().rposition(Op::mixes_tokens).unwrap_or(0);
        self.plan.ops.insert(last_mixer + 1, Op::KeepOutputRows);
        Ok(self.plan)
    }
}
