//! A plan that is ready to run on packed weights.

use std::sync::Arc;

use parking_lot::Mutex;

use super::loading;
use super::machine::{Instruction, Machine, PackedWeights, Workspace};
use super::matrix::Matrices;
use super::pool::Pool;
use super::simd::Simd;
use crate::backend::{Exchange, ExpertCacheUse, Program, Progress, Span, WeightBytes};
use crate::memory::Pages;
use crate::plan::{MatrixId, Plan};
use crate::{KvCache, KvDtype, ModelOptions, Precision, Result};

pub(super) struct CpuProgram<S> {
    machine: Machine<S>,
    instructions: Vec<Instruction>,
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
        Ok(Self {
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
        let pool = &mut *self.pool.lock();
        self.machine.start(work, spans, pool)?;
        for instruction in &self.instructions {
            exchange.check_cancelled(spans)?;
            self.machine.execute(instruction, work, spans, pool, exchange)?;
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

    fn takes_extras(&self) -> bool {
        true
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        let (work, exchange) = &mut *self.workspace.lock();
        exchange.run(spans, |exchange, spans| self.step(work, exchange, spans))
    }
}
