//! What families use to find their weights and lay out their operations.

use crate::Result;
use crate::cache::{KvShape, StateShape};
use crate::error::ensure;
use crate::plan::{
    Buffer, BufferId, Epilogue, Linear, Matrix, MatrixId, Norm, Op, Placement, Plan, Rotary, Rounding, Vector,
};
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
}

impl<'a> PlanBuilder<'a> {
    /// The residual stream.
    pub const HIDDEN: BufferId = BufferId(0);
    /// The latest residual sum, whichever that is in the finished flow. A product that stores to it starts a new one.
    pub const SUM: BufferId = BufferId(usize::MAX);

    pub(super) fn new(weights: &'a mut dyn WeightLoader, hidden_size: usize) -> Self {
        let plan = Plan {
            buffers: vec![Buffer { name: "hidden", width: hidden_size }],
            matrices: Vec::new(),
            ops: Vec::new(),
            kv: KvShape::default(),
            state: StateShape::default(),
            rotary: Rotary::default(),
            output: Self::HIDDEN,
            placement: Placement::default(),
        };
        Self { weights, plan }
    }

    /// Layers that ask for the same name and width share a buffer.
    pub fn buffer(&mut self, name: &'static str, width: usize) -> BufferId {
        self.plan.buffer(name, width)
    }

    pub fn width(&self, buffer: BufferId) -> usize {
        self.plan.width(if buffer == Self::SUM { Self::HIDDEN } else { buffer })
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
        self.plan.matrices.push(Matrix::new(parts, rounding));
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
        let weight = |&(name, outputs): &(&str, usize)| self.weight(prefix, &format!(".{name}"), [outputs, inputs]);
        let parts = layers.iter().map(weight).collect::<Result<_>>()?;
        self.stack(parts, biased)
    }

    /// Stacks the matrices of linear layers and, if they are `biased`, their biases.
    pub fn stack(&mut self, parts: Vec<Tensor>, biased: bool) -> Result<Projection> {
        let mut bias = Vec::new();
        for part in parts.iter().filter(|_| biased) {
            let name = format!("{}bias", part.name().trim_end_matches("weight"));
            bias.extend(self.tensor(&name, &part.shape()[..1])?.to_f32()?);
        }
        Ok(Projection { matrix: self.new_matrix(parts, Rounding::Any), bias: biased.then(|| bias.into()) })
    }

    /// Lets a back end round it more coarsely than the others.
    pub fn forgiving(&mut self, projection: Projection) -> Projection {
        self.plan.matrices[projection.matrix.0].is_forgiving = true;
        projection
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

    /// All attention layers of a model have the same heads and rotation.
    pub fn set_heads(&mut self, kv_heads: usize, head_dim: usize, rotary: &Rotary) -> Result<()> {
        let (earlier, shape) = (self.plan.kv, KvShape { layers: 0, kv_heads, head_dim });
        let alike = earlier == KvShape::default() || earlier == shape && self.plan.rotary == *rotary;
        ensure!(alike, Unsupported, "attention layers of one model differ in their heads or rotation");
        self.plan.kv = shape;
        self.set_rotary(rotary);
        Ok(())
    }

    pub fn set_rotary(&mut self, rotary: &Rotary) {
        self.plan.rotary = rotary.clone();
    }

    pub fn push(&mut self, op: Op) {
        self.plan.ops.push(op);
    }

    pub(super) fn take_ops(&mut self) -> Vec<Op> {
        std::mem::take(&mut self.plan.ops)
    }

    pub(super) fn finish(self) -> Plan {
        self.plan
    }
}
