//! A plan that is ready to run on packed weights.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::loading;
use super::machine::{Instruction, Machine, PackedWeights, Workspace};
use super::matrix::Matrices;
use super::pool::{Pool, Upcoming};
use super::simd::Simd;
use crate::backend::{Exchange, ExpertCacheUse, Program, Progress, Span, Tally, WeightBytes};
use crate::memory::Pages;
use crate::plan::{MatrixId, Op, Plan};
use crate::{KvCache, KvDtype, ModelOptions, Precision, Result};

/// Steps of more tokens wait on arithmetic, and would only lose cached inputs to weights that are fetched early.
const MEMORY_BOUND_ROWS: usize = 16;

pub(super) struct CpuProgram<S> {
    machine: Machine<S>,
    instructions: Vec<Instruction>,
    /// For each instruction, the weights of the next product after it.
    upcoming: Vec<Upcoming>,
    tallies: Mutex<Vec<Tally>>,
    weight_bytes: WeightBytes,
    pool: Arc<Mutex<Pool>>,
    workspace: Mutex<(Workspace, Exchange)>,
}

pub(super) fn kv_dtype(options: ModelOptions) -> KvDtype {
    match (options.precision, options.kv_cache) {
        (Precision::Exact, _) => KvDtype::F32,
        (Precision::Fast, KvCache::Full) => KvDtype::I16,
        (Precision::Fast, KvCache::Q8) => KvDtype::I8,
    }
}

impl<S: Simd> CpuProgram<S> {
    pub fn new(s: S, pool: Arc<Mutex<Pool>>, plan: &Plan, options: ModelOptions, progress: Progress) -> Result<Self> {
        let weights = loading::pack(s, &pool, plan, (options, kv_dtype(options)), progress)?;
        Self::over(s, pool, weights, plan, kv_dtype(options))
    }

    fn over(s: S, pool: Arc<Mutex<Pool>>, weights: PackedWeights, plan: &Plan, kv_dtype: KvDtype) -> Result<Self> {
        let matrices = &*weights.matrices;
        let mut upcoming = vec![Upcoming::default(); plan.ops.len()];
        for (index, op) in plan.ops.iter().enumerate().skip(1).rev() {
            upcoming[index - 1] = if let Op::Linear(op) = op { matrices.upcoming(op.matrix) } else { upcoming[index] };
        }
        Ok(Self {
            upcoming,
            tallies: Mutex::default(),
            instructions: plan.ops.iter().map(|op| Instruction::new(op, matrices, &plan.placement)).collect(),
            weight_bytes: WeightBytes::of(plan, |index| matrices.get(MatrixId(index)).size()),
            workspace: Mutex::new((Workspace::new(plan, matrices)?, Exchange::new(plan)?)),
            machine: Machine::new(s, weights, plan, kv_dtype, &pool)?,
            pool,
        })
    }

    pub fn into_matrices(self) -> Matrices {
        Arc::into_inner(self.machine.matrices).expect("no program was derived")
    }

    fn step(&self, work: &mut Workspace, exchange: &mut Exchange, spans: &mut [Span]) -> Result<()> {
        let (pool, tallies) = (&mut *self.pool.lock(), &mut *self.tallies.lock());
        self.machine.start(work, spans, pool)?;
        for (index, (instruction, &upcoming)) in self.instructions.iter().zip(&self.upcoming).enumerate() {
            exchange.check_cancelled(spans)?;
            pool.upcoming = if work.rows <= MEMORY_BOUND_ROWS { upcoming } else { Upcoming::default() };
            let timed = tallies.get_mut(index).map(|tally| (tally, Instant::now()));
            self.machine.execute(instruction, work, spans, pool, exchange)?;
            if let Some((tally, start)) = timed {
                (tally.time, tally.rows) = (tally.time + start.elapsed(), tally.rows + work.rows);
                if let Instruction::Linear(op) = instruction {
                    tally.bytes += self.machine.matrices.get(op.matrix).size();
                }
            }
            if work.rows == 0 {
                return Ok(());
            }
        }
        let result = &work.buffers[self.machine.output.0];
        let mut rows = (0..work.rows).map(|row| result.values(row));
        for span in spans {
            let output = Pages::of(span.output).as_floats_mut().chunks_exact_mut(result.width);
            output.take(span.outputs).zip(&mut rows).for_each(|(output, row)| output.copy_from_slice(row));
        }
        Ok(())
    }
}

impl<S: Simd> Program for CpuProgram<S> {
    fn kv_dtype(&self) -> KvDtype {
        self.machine.kv_dtype
    }

    fn weight_bytes(&self) -> WeightBytes {
        self.weight_bytes
    }

    fn expert_cache(&self) -> Option<ExpertCacheUse> {
        self.machine.cache.as_ref().map(|cache| cache.lock().report())
    }

    fn derive(&self, plan: &Plan) -> Result<Box<dyn Program>> {
        let Machine { s, kv_dtype, .. } = self.machine;
        Ok(Box::new(Self::over(s, self.pool.clone(), self.machine.weights(), plan, kv_dtype)?))
    }

    fn swap_tallies(&self, tallies: Vec<Tally>) -> Result<Vec<Tally>> {
        Ok(std::mem::replace(&mut self.tallies.lock(), tallies))
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        let (work, exchange) = &mut *self.workspace.lock();
        exchange.run(spans, |exchange, spans| self.step(work, exchange, spans))
    }
}
