//! Packs a plan's weights, an operation at a time.

use std::sync::Arc;

use parking_lot::Mutex;

use super::calibration;
use super::machine::{Instruction, Machine, Workspace};
use super::matrix::Matrices;
use super::pool::Pool;
use super::simd::Simd;
use crate::backend::{Extras, Progress, Span, WeightBytes};
use crate::cache::{LayerState, PreAllocKvCache};
use crate::memory::{Host, Pages};
use crate::plan::{BufferId, MatrixId, Norm, Op, Plan};
use crate::{KvDtype, ModelOptions, Result, Weights};

/// To quantise, each operation is also run on made-up tokens, so that the next can see its inputs. The pool is taken
/// for one matrix at a time, so that other models keep running.
pub(super) fn pack<S: Simd>(
    s: S,
    pool: &Mutex<Pool>,
    plan: &Plan,
    (options, kv_dtype): (ModelOptions, KvDtype),
    progress: Progress,
) -> Result<Matrices> {
    let mut machine = Machine::new(s, Arc::new(Matrices::allocate(s, plan, options)?), plan, kv_dtype, pool)?;
    let mut work = Workspace::new(plan, &machine.matrices)?;
    let calibrates = options.weights != Weights::Stored;
    let tokens = if calibrates { calibration::tokens(plan.vocab_size()) } else { Vec::new() };
    let mut cache = PreAllocKvCache::new(plan.kv, tokens.len(), kv_dtype, &Host)?;
    let mut state = LayerState::new(plan.state, tokens.len(), kv_dtype, &Host)?;
    let spans = &mut [Span {
        tokens: &tokens,
        position: 0,
        kv: cache.memory_mut(),
        state: state.as_mut().map(|state| state.step(0, true, 0)).transpose()?,
        outputs: 0,
        output: &mut Pages::new(0)?,
        extras: Extras::default(),
    }];
    machine.start(&mut work, spans, &mut pool.lock())?;

    let total = WeightBytes::of(plan, |index| machine.matrices.get(MatrixId(index)).bytes.len()).total;
    let (mut is_packed, mut done) = (vec![false; plan.matrices.len()], 0);
    let mut pack =
        |machine: &mut Machine<S>, work: &Workspace, id: MatrixId, input: Option<(BufferId, &Option<Norm>)>| {
            if std::mem::replace(&mut is_packed[id.0], true) {
                return Ok(());
            }
            let (matrices, matrix) =
                (Arc::get_mut(&mut machine.matrices).expect("not yet shared"), &plan.matrices[id.0]);
            let packed = matrices.get(id);
            let factors = packed.kernel.is_rotated().then(|| match input {
                Some((input, norm)) => {
                    calibration::factors(matrix, packed.columns, &work.buffers[input.0], tokens.len(), norm.as_ref())
                }
                None => Ok(calibration::neutral_factors(packed.columns)),
            });
            done += packed.bytes.len();
            matrices.pack(&mut pool.lock(), id, matrix, factors.transpose()?)?;
            progress(done as f32 / total as f32)
        };
    for op in &plan.ops {
        match op {
            // The table is packed last, when a head that is tied to it has seen its inputs.
            &Op::Embed { table, output } => {
                for (row, token) in tokens.iter().map(|&token| token as usize).enumerate() {
                    plan.matrices[table.0].read_rows(token..token + 1, work.buffers[output.0].row_mut(row))?;
                }
            }
            Op::Linear(op) => pack(&mut machine, &work, op.matrix, Some((op.input, &op.norm)))?,
            Op::LatentAttention(op) => {
                op.keys.iter().chain(&op.values).try_for_each(|&id| pack(&mut machine, &work, id, None))?;
            }
            Op::Experts(op) => {
                for expert in &op.experts {
                    pack(&mut machine, &work, expert.gate_up, Some((op.input, &op.norm)))?;
                    pack(&mut machine, &work, expert.down, None)?;
                }
            }
            _ => {}
        }
        // The host's stages have no part in it: all flows over a checkpoint get the same weights for what they share.
        let feeds_later = match op {
            Op::Embed { .. } | Op::AddVector { .. } | Op::Visit(_) | Op::KeepOutputRows => false,
            Op::Linear(op) => op.output != plan.output,
            _ => true,
        };
        if calibrates && feeds_later {
            machine.execute(&Instruction::new(op, &machine.matrices), &mut work, spans, &mut pool.lock())?;
        }
    }
    (0..plan.matrices.len()).try_for_each(|table| pack(&mut machine, &work, MatrixId(table), None))?;
    Ok(Arc::into_inner(machine.matrices).expect("not yet shared"))
}
