//! Runs a plan's operations, one after the other, each on all threads.

use std::marker::PhantomData;
use std::sync::Arc;

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::attention::{self, Attend, Stream, Worklists};
use super::calibration;
use super::kernel::Inputs;
use super::layers::{self, Layer, LayerWork, Step};
use super::linear::{self, PackedLinear};
use super::matrix::Matrices;
use super::pool::Pool;
use super::product::{Floats, Halves, Product};
use super::rows::Rows;
use super::shared::Shared;
use super::simd::Simd;
use crate::backend::{MAX_STEP_TOKENS, Program, Progress, Span, WeightBytes, output_rows};
use crate::cache::{KvDtype, KvLayout, LayerState, PreAllocKvCache, StateShape};
use crate::memory::{Host, Pages};
use crate::plan::{Attention, BufferId, MatrixId, Op, Plan, Rotary};
use crate::{ModelOptions, Precision, Result, Weights};

enum Instruction {
    Embed { table: MatrixId, output: BufferId },
    Linear(PackedLinear),
    Attention(Attention),
    Layer(Box<Layer>),
    KeepOutputRows,
}

/// Everything that a step writes, apart from the caches. It is allocated at load.
struct Workspace {
    buffers: Vec<Rows>,
    /// Rows of the buffers that are in use.
    rows: usize,
    encoded: Pages,
    /// Each row's output of [`Rotary::turns`].
    turns: Rows,
    attention: Worklists,
    layers: LayerWork,
}

impl Workspace {
    fn new(plan: &Plan, matrices: &Matrices) -> Result<Self> {
        let encoded = plan.linears().map(|op| PackedLinear::encoded_bytes(matrices.get(op.matrix), MAX_STEP_TOKENS));
        Ok(Self {
            buffers: plan.buffers.iter().map(|buffer| Rows::new(buffer.width)).collect::<Result<_>>()?,
            rows: 0,
            encoded: Pages::new(encoded.max().unwrap_or(0))?,
            turns: Rows::new(2 * plan.rotary.frequencies.len())?,
            attention: Worklists::default(),
            layers: LayerWork::new(plan, matrices)?,
        })
    }
}

/// The part of a program that steps only read.
struct Machine<S> {
    s: S,
    matrices: Matrices,
    kv_dtype: KvDtype,
    kv_layout: KvLayout,
    state: StateShape,
    rotary: Rotary,
    output: BufferId,
}

pub(super) struct CpuProgram<S> {
    machine: Machine<S>,
    instructions: Vec<Instruction>,
    weight_bytes: WeightBytes,
    pool: Arc<Mutex<Pool>>,
    workspace: Mutex<Workspace>,
}

pub(super) fn kv_dtype(options: ModelOptions) -> KvDtype {
    if options.precision == Precision::Exact { KvDtype::F32 } else { KvDtype::I16 }
}

impl<S: Simd> CpuProgram<S> {
    pub fn new(s: S, pool: Arc<Mutex<Pool>>, plan: &Plan, options: ModelOptions, progress: Progress) -> Result<Self> {
        let kv_dtype = kv_dtype(options);
        let (matrices, kv_layout) = (Matrices::allocate(s, plan, options)?, KvLayout::new(plan.kv, kv_dtype));
        let weight_bytes = WeightBytes::of(plan, |index| matrices.get(MatrixId(index)).bytes.len());
        let mut machine = Machine {
            s,
            matrices,
            kv_dtype,
            kv_layout,
            state: plan.state,
            rotary: plan.rotary.clone(),
            output: plan.output,
        };
        pool.lock().reserve_scratch(linear::SCRATCH_BYTES.max(attention::scratch_bytes(plan.kv.head_dim)))?;
        pool.lock().reserve_scratch(layers::scratch_bytes(plan))?;
        let instructions = machine.pack(plan, options.weights != Weights::Stored, &pool, progress)?;
        let workspace = Mutex::new(Workspace::new(plan, &machine.matrices)?);
        Ok(Self { machine, instructions, weight_bytes, pool, workspace })
    }

    pub fn into_matrices(self) -> Matrices {
        self.machine.matrices
    }
}

impl<S: Simd> Machine<S> {
    /// Packs each operation's weights in turn. To `calibrate`, it also runs each on made-up tokens, so that the next
    /// can see its inputs. The pool is taken for one operation at a time, so that other models keep running.
    fn pack(
        &mut self,
        plan: &Plan,
        calibrate: bool,
        pool: &Mutex<Pool>,
        progress: Progress,
    ) -> Result<Vec<Instruction>> {
        let mut work = Workspace::new(plan, &self.matrices)?;
        let tokens = if calibrate { calibration::tokens(plan.vocab_size()) } else { Vec::new() };
        let mut cache = PreAllocKvCache::new(plan.kv, tokens.len(), self.kv_dtype, &Host)?;
        let mut state = LayerState::new(plan.state, tokens.len(), self.kv_dtype, &Host)?;
        let spans = &mut [Span {
            tokens: &tokens,
            position: 0,
            kv: cache.memory_mut(),
            state: state.as_mut().map(|state| state.step(false)),
            outputs: 0,
            output: &mut Pages::new(0)?,
        }];
        self.start(&mut work, spans, &mut pool.lock())?;

        let total = WeightBytes::of(plan, |index| self.matrices.get(MatrixId(index)).bytes.len()).total;
        let (mut instructions, mut is_packed, mut done) = (Vec::new(), vec![false; plan.matrices.len()], 0);
        let mut pack = |matrices: &mut Matrices, id: MatrixId, factors: &dyn Fn(usize) -> Result<Vec<f32>>| {
            if !std::mem::replace(&mut is_packed[id.0], true) {
                let packed = matrices.get(id);
                done += packed.bytes.len();
                let factors = packed.kernel.is_rotated().then(|| factors(packed.columns)).transpose()?;
                matrices.pack(&mut pool.lock(), id, &plan.matrices[id.0], factors)?;
                progress(done as f32 / total as f32)?;
            }
            Ok(())
        };
        let neutral = |columns| Ok(calibration::neutral_factors(columns));
        for op in &plan.ops {
            let instruction = match op {
                &Op::Embed { table, output } => {
                    // The table is packed last, when a head that is tied to it has seen its inputs.
                    for (row, &token) in tokens.iter().enumerate() {
                        let token = token as usize;
                        plan.matrices[table.0].read_rows(token..token + 1, work.buffers[output.0].row_mut(row))?;
                    }
                    Instruction::Embed { table, output }
                }
                Op::Linear(op) => {
                    let (matrix, input) = (&plan.matrices[op.matrix.0], &work.buffers[op.input.0]);
                    let factors =
                        |columns| calibration::factors(matrix, columns, input, tokens.len(), op.norm.as_ref());
                    pack(&mut self.matrices, op.matrix, &factors)?;
                    Instruction::Linear(PackedLinear::new(op, self.matrices.get(op.matrix)))
                }
                Op::Attention(attention) => Instruction::Attention(attention.clone()),
                Op::LatentAttention(op) => {
                    op.keys.iter().chain(&op.values).try_for_each(|&id| pack(&mut self.matrices, id, &neutral))?;
                    Instruction::Layer(Layer::latent(op, &self.matrices).into())
                }
                Op::Experts(op) => {
                    for expert in &op.experts {
                        let (matrix, input) = (&plan.matrices[expert.gate_up.0], &work.buffers[op.input.0]);
                        let factors =
                            |columns| calibration::factors(matrix, columns, input, tokens.len(), op.norm.as_ref());
                        pack(&mut self.matrices, expert.gate_up, &factors)?;
                        pack(&mut self.matrices, expert.down, &neutral)?;
                    }
                    Instruction::Layer(Layer::experts(op, &self.matrices).into())
                }
                Op::Indexer(op) => Instruction::Layer(Layer::Indexer(op.clone()).into()),
                Op::DeltaAttention(op) => Instruction::Layer(Layer::delta(op).into()),
                Op::Residual(op) => Instruction::Layer(Layer::Residual(op.clone()).into()),
                Op::KeepOutputRows => Instruction::KeepOutputRows,
            };
            let feeds_later = match op {
                Op::Embed { .. } | Op::KeepOutputRows => false,
                Op::Linear(op) => op.output != plan.output,
                _ => true,
            };
            if calibrate && feeds_later {
                self.execute(&instruction, &mut work, spans, &mut pool.lock())?;
            }
            instructions.push(instruction);
        }
        for table in (0..plan.matrices.len()).map(MatrixId) {
            pack(&mut self.matrices, table, &neutral)?;
        }
        Ok(instructions)
    }

    /// Readies the workspace for a step.
    fn start(&self, work: &mut Workspace, spans: &[Span], pool: &mut Pool) -> Result<()> {
        let positions: ArrayVec<usize, MAX_STEP_TOKENS> =
            spans.iter().flat_map(|span| span.position..span.position + span.tokens.len()).collect();
        work.rows = positions.len();
        work.turns.for_each_row(pool, positions.len(), |row, turns| self.rotary.turns(positions[row], turns))
    }

    fn execute(
        &self,
        instruction: &Instruction,
        work: &mut Workspace,
        spans: &mut [Span],
        pool: &mut Pool,
    ) -> Result<()> {
        match instruction {
            &Instruction::Embed { table, output } => {
                let tokens: ArrayVec<u32, MAX_STEP_TOKENS> =
                    spans.iter().flat_map(|span| span.tokens).copied().collect();
                let table = self.matrices.get(table);
                let look_up = |row: usize, out: &mut [f32]| self.matrices.unpack_row(table, tokens[row] as usize, out);
                work.buffers[output.0].for_each_row(pool, tokens.len(), look_up)
            }
            Instruction::Linear(op) => {
                op.encode(self.s, &self.matrices, pool, &work.buffers[op.input.0], work.rows, &mut work.encoded)?;
                let inputs = Inputs { bytes: &work.encoded, tokens: work.rows };
                op.multiply(self.s, &self.matrices, pool, inputs, &mut work.buffers[op.output.0])
            }
            Instruction::Attention(op) => match self.kv_dtype {
                KvDtype::F32 => self.attend::<Floats>(op, work, spans, pool),
                _ => self.attend::<Halves>(op, work, spans, pool),
            },
            Instruction::Layer(layer) => {
                let (s, matrices, shape, dtype) = (self.s, &self.matrices, self.state, self.kv_dtype);
                let (buffers, rows, turns) = (&mut work.buffers[..], work.rows, &work.turns);
                layer.run(&mut Step { s, pool, matrices, buffers, rows, turns, shape, dtype }, &mut work.layers, spans)
            }
            Instruction::KeepOutputRows => {
                for (to, from) in output_rows(spans).enumerate().filter(|(to, from)| to != from) {
                    let inputs = work.buffers.iter_mut().enumerate().filter(|(index, _)| *index != self.output.0);
                    inputs.for_each(|(_, buffer)| buffer.copy_row(from, to));
                }
                work.rows = output_rows(spans).count();
                Ok(())
            }
        }
    }

    fn attend<P: Product>(
        &self,
        op: &Attention,
        work: &mut Workspace,
        spans: &mut [Span],
        pool: &mut Pool,
    ) -> Result<()> {
        let mut rows = 0..0;
        let mut streams = ArrayVec::<Stream, MAX_STEP_TOKENS>::new();
        for span in spans {
            rows = rows.end..rows.end + span.tokens.len();
            streams.push(Stream {
                cache: Shared::new(Pages::of(span.kv)),
                position: span.position,
                rows: rows.clone(),
            });
        }
        let [qkv, output] = work.buffers.get_disjoint_mut([op.qkv.0, op.output.0]).expect("distinct buffers");
        let (s, layout, turns) = (self.s, self.kv_layout, &work.turns);
        let attend = Attend::<S, P> { s, product: PhantomData, op, layout, streams: &streams, qkv, turns };
        attend.run(pool, &mut work.attention, output)
    }
}

impl<S: Simd> Program for CpuProgram<S> {
    fn kv_dtype(&self) -> KvDtype {
        self.machine.kv_dtype
    }

    fn weight_bytes(&self) -> WeightBytes {
        self.weight_bytes
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        let (work, pool) = (&mut *self.workspace.lock(), &mut *self.pool.lock());
        self.machine.start(work, spans, pool)?;
        for instruction in &self.instructions {
            self.machine.execute(instruction, work, spans, pool)?;
            if work.rows == 0 {
                return Ok(());
            }
        }
        let result = &work.buffers[self.machine.output.0];
        let mut rows = (0..work.rows).map(|row| &result.row(row)[..result.width]);
        for span in spans {
            let output = Pages::of(span.output).as_floats_mut().chunks_exact_mut(result.width);
            output.take(span.outputs).zip(&mut rows).for_each(|(output, row)| output.copy_from_slice(row));
        }
        Ok(())
    }
}
