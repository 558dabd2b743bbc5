//! Runs steps of a lowered plan.

use std::sync::Arc;

use parking_lot::Mutex;

use super::device::{Command, Device};
use super::graphs::Graphs;
use super::lowering::{self, Instruction, Lowering};
use super::memory::Gpu;
use super::step::{Operation, STEP_TOKENS, Shape, Tiling};
use super::weights::DeviceWeights;
use super::workspace::Workspace;
use crate::Result;
use crate::backend::{Program, Span, WeightBytes};
use crate::cache::KvDtype;
use crate::error::ensure;
use crate::plan::{MatrixId, Plan};

pub(super) struct CudaProgram {
    instructions: Vec<Instruction>,
    /// The instructions point into these two.
    work: Workspace,
    _weights: Arc<DeviceWeights>,
    weight_bytes: WeightBytes,
    tiling: Tiling,
    output_width: usize,
    graphs: Mutex<Graphs<Shape>>,
}

impl CudaProgram {
    pub fn new(gpu: &Arc<Gpu>, plan: &Plan, weights: Arc<DeviceWeights>, kv_dtype: KvDtype) -> Result<Self> {
        let tiling = lowering::tiling(plan, &gpu.card, kv_dtype)?;
        let mut work = Workspace::new(gpu, plan, kv_dtype, tiling.step_bytes())?;
        let instructions =
            Lowering { plan, weights: &weights, tiling, work: &mut work, instructions: vec![] }.lower()?;
        gpu.device.lock().finish()?;
        Ok(Self {
            instructions,
            work,
            weight_bytes: WeightBytes::of(plan, |index| weights[MatrixId(index)].bytes()),
            _weights: weights,
            tiling,
            output_width: plan.width(plan.output),
            graphs: Mutex::new(Graphs::new()),
        })
    }

    fn record(&self, mut shape: Shape) -> Vec<Command> {
        let mut commands = Vec::new();
        for instruction in &self.instructions {
            match instruction {
                Instruction::Run(operation) => operation.record(shape, &mut commands),
                Instruction::Keep(_) if shape.kept == 0 => break,
                Instruction::Keep(keep) => {
                    keep.record(shape, &mut commands);
                    shape.rows = shape.kept;
                }
            }
        }
        commands
    }

    /// # Safety
    /// `step` must describe a step of this shape whose caches and outputs are live and large enough, and must
    /// itself live until the queue has been waited for.
    unsafe fn enqueue(&self, device: &mut dyn Device, shape: Shape, step: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise. All other addresses are of memory that this program owns, sized at load for
        // the largest step. Earlier steps have been waited for.
        unsafe {
            device.upload(step, self.work.step)?;
            if shape.rows == shape.spans {
                self.graphs.lock().run(device, shape, || self.record(shape))
            } else {
                device.submit(&self.record(shape))
            }
        }
    }
}

impl Program for CudaProgram {
    fn kv_dtype(&self) -> KvDtype {
        self.work.kv_dtype
    }

    fn weight_bytes(&self) -> WeightBytes {
        self.weight_bytes
    }

    fn max_step_tokens(&self) -> usize {
        STEP_TOKENS
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        let (shape, step) = self.tiling.describe(spans, self.output_width)?;
        ensure!(shape.rows <= STEP_TOKENS, Internal, "a step of {} tokens is too large", shape.rows);
        // The lock also makes the workspace this step's own.
        let device = &mut **self.work.gpu.device.lock();
        // SAFETY: the spans hold their memory until this returns, and the engine has checked tokens and room.
        let enqueued = unsafe { self.enqueue(device, shape, &step) };
        // Even after a failure, nothing may be left running on memory that the caller is free to drop.
        enqueued.and(device.finish())
    }
}

impl Drop for CudaProgram {
    fn drop(&mut self) {
        self.graphs.get_mut().clear(&mut **self.work.gpu.device.lock());
    }
}
