//! Runs steps of a lowered plan.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::device::{Command, Device};
use super::extras::ExtrasMemory;
use super::graphs::{Graphs, MAX_GRAPHS};
use super::lowering::{self, Instruction, Lowering};
use super::memory::Gpu;
use super::step::{Operation, STEP_TOKENS, Shape, Tiling};
use super::weights::DeviceWeights;
use super::workspace::Workspace;
use crate::Result;
use crate::backend::{Program, Span, WeightBytes, check_cancelled};
use crate::cache::KvDtype;
use crate::error::ensure;
use crate::plan::{BufferId, MatrixId, Plan};

/// A step in more stretches than this would push its own graphs out, so it gets none.
const MAX_CAPTURED_STRETCHES: usize = MAX_GRAPHS / 4;

/// The instructions between two visits of the host, in a step of some shape.
#[derive(Clone, PartialEq)]
struct Stretch(Shape, Range<usize>);

/// Holding this also makes the workspace a step's own.
struct Turn {
    graphs: Graphs<Stretch>,
    extras: ExtrasMemory,
}

pub(super) struct CudaProgram {
    instructions: Vec<Instruction>,
    /// The instructions point into these two.
    work: Workspace,
    weights: Arc<DeviceWeights>,
    weight_bytes: WeightBytes,
    tiling: Tiling,
    output_width: usize,
    turn: Mutex<Turn>,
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
            weights,
            tiling,
            output_width: plan.width(plan.output),
            turn: Mutex::new(Turn { graphs: Graphs::new(), extras: ExtrasMemory::new(plan.width(BufferId(0))) }),
        })
    }

    /// Visits come before rows are dropped, so every stretch starts with all of them.
    fn record(&self, Stretch(mut shape, range): Stretch) -> Vec<Command> {
        let mut commands = Vec::new();
        for instruction in &self.instructions[range] {
            match instruction {
                Instruction::Run(operation) => operation.record(shape, &mut commands),
                Instruction::Keep(_) if shape.kept == 0 => break,
                Instruction::Keep(keep) => {
                    keep.record(shape, &mut commands);
                    shape.rows = shape.kept;
                }
                Instruction::Visit(_) => {}
            }
        }
        commands
    }

    /// # Safety
    /// `step` must describe a step of the stretch's shape whose memory is live and large enough, and must itself live
    /// until the queue has been waited for.
    unsafe fn enqueue(
        &self,
        device: &mut dyn Device,
        graphs: Option<&mut Graphs<Stretch>>,
        stretch: Stretch,
        step: &[u8],
    ) -> Result<()> {
        // SAFETY: the caller's promise. All other addresses are of memory that this program owns, sized at load for
        // the largest step. Earlier stretches have been waited for.
        unsafe {
            if stretch.1.start == 0 {
                device.upload(step, self.work.step)?;
            }
            match graphs.filter(|_| !stretch.1.is_empty()) {
                Some(graphs) => graphs.run(device, stretch.clone(), || self.record(stretch.clone())),
                None => device.submit(&self.record(stretch)),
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

    fn derive(&self, plan: &Plan) -> Result<Box<dyn Program>> {
        lowering::check_supported(plan, self.kv_dtype())?;
        Ok(Box::new(Self::new(&self.work.gpu, plan, self.weights.clone(), self.kv_dtype())?))
    }

    fn takes_extras(&self) -> bool {
        true
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        let (gpu, Turn { graphs, extras }) = (&self.work.gpu, &mut *self.turn.lock());
        let (shape, step) = self.tiling.describe(spans, &extras.upload(gpu, spans)?, self.output_width)?;
        ensure!(shape.rows <= STEP_TOKENS, Internal, "a step of {} tokens is too large", shape.rows);
        let heeded = self.instructions.iter().enumerate().filter_map(|(index, instruction)| match instruction {
            Instruction::Visit(visit) if visit.is_heeded(spans) => Some((index, Some(visit))),
            _ => None,
        });
        let stops: Vec<_> = heeded.chain([(self.instructions.len(), None)]).collect();
        let (is_captured, mut start) = (shape.rows == shape.spans && stops.len() <= MAX_CAPTURED_STRETCHES, 0);
        for (end, visit) in stops {
            check_cancelled(spans)?;
            {
                let (device, graphs) = (&mut **gpu.device.lock(), is_captured.then_some(&mut *graphs));
                // SAFETY: the spans hold their memory until this returns, and the engine has checked tokens and room.
                let enqueued = unsafe { self.enqueue(device, graphs, Stretch(shape, start..end), &step) };
                // Even after a failure, nothing may be left running on memory that the caller is free to drop.
                enqueued.and(device.finish())?;
            }
            visit.map_or(Ok(()), |visit| visit.run(gpu, spans))?;
            start = end + 1;
        }
        Ok(())
    }
}

impl Drop for CudaProgram {
    fn drop(&mut self) {
        self.turn.get_mut().graphs.clear(&mut **self.work.gpu.device.lock());
    }
}
