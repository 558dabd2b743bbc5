//! Operations beyond products and grouped attention: experts, latent and delta attention, and residual paths.

mod delta;
mod experts;
mod grouped;
mod indexer;
mod lanes;
mod latent;
mod latent_softmax;
mod residual;
mod rowwise;
mod streams;

use delta::PackedDelta;
use experts::{ExpertWork, PackedExperts};
use grouped::Products;
use latent::{LatentWork, PackedLatent};
use parking_lot::Mutex;
use streams::Streams;

use super::expert_cache::ExpertCache;
use super::linear::PackedLinear;
use super::matrix::Matrices;
use super::pool::Pool;
use super::rows::Rows;
use super::simd::Simd;
use crate::Result;
use crate::backend::{Exchange, Span};
use crate::cache::{KvDtype, StateShape};
use crate::plan::{
    BufferId, DeltaAttention, Experts, Indexer, LatentAttention, Linear, Normalize, Op, Placement, Plan, Residual,
    Vector,
};

/// An operation with its weights laid out.
pub(super) enum Layer {
    Latent(PackedLatent),
    Indexer(Indexer),
    Delta(PackedDelta),
    Experts(PackedExperts),
    Residual(Residual),
    Normalize(Normalize),
    Add { input: BufferId, output: BufferId },
    AddVector { vector: Vector, output: BufferId },
}

/// What these operations write during a step, apart from buffers and caches.
pub(super) struct LayerWork {
    products: Products,
    experts: ExpertWork,
    latent: LatentWork,
}

impl LayerWork {
    pub fn new(plan: &Plan, matrices: &Matrices) -> Result<Self> {
        Ok(Self {
            products: Products::new(plan, matrices)?,
            experts: ExpertWork::new(plan)?,
            latent: LatentWork::new(plan)?,
        })
    }
}

/// The scratch memory that a thread needs for the plan's operations of these kinds.
pub(super) fn scratch_bytes(plan: &Plan) -> usize {
    let floats = |op: &Op| match op {
        Op::LatentAttention(op) => latent::scratch_floats(op),
        Op::Indexer(op) => indexer::scratch_floats(op, plan.width(op.weights)),
        Op::DeltaAttention(op) => delta::scratch_floats(op),
        Op::Experts(op) => op.router.scratch_floats(),
        Op::Residual(Residual::Blend { sources, .. }) => sources.len(),
        _ => 0,
    };
    // A row of any product's input can be copied, which covers hyper-connections' streams.
    let rows = plan.matrices.iter().map(|matrix| matrix.columns());
    // Each piece that is carved off may be rounded up to a vector.
    4 * plan.ops.iter().map(floats).chain(rows).max().unwrap_or(0) + 4096
}

/// What every operation of a step is given.
pub(super) struct Step<'a, S> {
    pub s: S,
    pub pool: &'a mut Pool,
    pub exchange: &'a mut Exchange,
    pub matrices: &'a Matrices,
    pub cache: Option<&'a Mutex<ExpertCache>>,
    pub buffers: &'a mut [Rows],
    /// Rows of the buffers that are in use.
    pub rows: usize,
    /// Each row's rotation.
    pub turns: &'a Rows,
    pub shape: StateShape,
    pub dtype: KvDtype,
}

impl Layer {
    /// The matrices of `op` must have been packed.
    pub fn latent(op: &LatentAttention, matrices: &Matrices) -> Self {
        Self::Latent(PackedLatent::new(op, matrices))
    }

    /// The matrices of `op` must have been packed.
    pub fn experts(op: &Experts, matrices: &Matrices, placement: &Placement) -> Self {
        Self::Experts(PackedExperts::new(op, matrices, placement))
    }

    pub fn delta(op: &DeltaAttention) -> Self {
        Self::Delta(PackedDelta::new(op))
    }

    pub fn run<S: Simd>(&self, step: &mut Step<S>, work: &mut LayerWork, spans: &mut [Span]) -> Result<()> {
        let (shape, dtype) = (step.shape, step.dtype);
        match self {
            Self::Latent(op) => op.run(step, &Streams::new(spans, shape, dtype), &mut work.latent, &mut work.products),
            Self::Indexer(op) => indexer::run(op, step, &Streams::new(spans, shape, dtype)),
            Self::Delta(op) => op.run(step, &Streams::new(spans, shape, dtype)),
            Self::Experts(op) => op.run(step, &mut work.experts, &mut work.products),
            Self::Residual(op) => residual::run(op, step),
            Self::Normalize(op) => rowwise::normalize(op, step),
            &Self::Add { input, output } => rowwise::add(input, output, step),
            Self::AddVector { vector, output } => rowwise::add_vector(vector, *output, step),
        }
    }
}

/// All buffers but the one that is being written.
struct Sources<'a> {
    before: &'a [Rows],
    after: &'a [Rows],
}

impl<'a> Sources<'a> {
    fn beside(buffers: &'a mut [Rows], output: BufferId) -> (Self, &'a mut Rows) {
        let (before, rest) = buffers.split_at_mut(output.0);
        let (output, after) = rest.split_first_mut().expect("the buffer is the plan's");
        (Self { before, after }, output)
    }

    #[inline(always)]
    fn get(&self, buffer: BufferId) -> &'a Rows {
        self.before.get(buffer.0).unwrap_or_else(|| &self.after[buffer.0 - self.before.len() - 1])
    }
}

/// Is given the other buffers, a token, its values in the buffer to write, and scratch memory.
type Work<'a> = dyn Fn(&Sources, usize, &mut [f32], &mut [u8]) + Sync + 'a;

fn for_each_token<S>(step: &mut Step<S>, output: BufferId, work: &Work) -> Result<()> {
    let (sources, output) = Sources::beside(step.buffers, output);
    let (width, output) = (output.width, output.share());
    step.pool.for_each(step.rows, |token, scratch| {
        // SAFETY: each task has its own row.
        work(&sources, token, unsafe { output.columns(token, 0, width) }, scratch);
        Ok(())
    })
}

/// One of the many products of an operation, which reads and writes rows of the operation's own.
fn member(matrices: &Matrices, linear: Linear) -> PackedLinear {
    PackedLinear::new(&linear, matrices.get(linear.matrix))
}
