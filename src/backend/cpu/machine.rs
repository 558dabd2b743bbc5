//! Runs a plan's operations, one after the other, each on all threads.

use std::marker::PhantomData;
use std::sync::Arc;

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::attention::{self, Attend, Stream, Worklists};
use super::cached::{Cached, Narrow};
use super::expert_cache::ExpertCache;
use super::layers::{self, Layer, LayerWork, Step};
use super::layout::Inputs;
use super::linear::{self, PackedLinear};
use super::matrix::Matrices;
use super::operands::Plain;
use super::pool::Pool;
use super::product::{Floats, Halves};
use super::rows::Rows;
use super::shared::Shared;
use super::simd::Simd;
use crate::Result;
use crate::backend::{Exchange, MAX_STEP_TOKENS, Source, Span, output_rows};
use crate::cache::{KvDtype, KvLayout, StateShape};
use crate::memory::Pages;
use crate::plan::{Attention, BufferId, MatrixId, Op, Placement, Plan, Rotary, Visit};

pub(super) enum Instruction {
    Embed { table: MatrixId, output: BufferId },
    Linear(PackedLinear),
    Attention(Attention),
    Layer(Box<Layer>),
    Visit(Visit),
    KeepOutputRows,
}

impl Instruction {
    /// The matrices of `op` must have been packed.
    pub fn new(op: &Op, matrices: &Matrices, placement: &Placement) -> Self {
        let layer = match op {
            &Op::Embed { table, output } => return Self::Embed { table, output },
            Op::Linear(op) => return Self::Linear(PackedLinear::new(op, matrices.get(op.matrix))),
            Op::Attention(op) => return Self::Attention(op.clone()),
            Op::Visit(op) => return Self::Visit(op.clone()),
            Op::KeepOutputRows => return Self::KeepOutputRows,
            Op::Normalize(op) => Layer::Normalize(op.clone()),
            &Op::Add { input, output } => Layer::Add { input, output },
            Op::AddVector { vector, output } => Layer::AddVector { vector: vector.clone(), output: *output },
            Op::LatentAttention(op) => Layer::latent(op, matrices),
            Op::Experts(op) => Layer::experts(op, matrices, placement),
            Op::Indexer(op) => Layer::Indexer(op.clone()),
            Op::DeltaAttention(op) => Layer::delta(op),
            Op::Residual(op) => Layer::Residual(op.clone()),
        };
        Self::Layer(layer.into())
    }
}

/// Everything that a step writes, apart from the caches. It is allocated at load.
pub(super) struct Workspace {
    pub buffers: Vec<Rows>,
    /// Rows of the buffers that are in use.
    pub rows: usize,
    encoded: Pages,
    /// The rows that the host is shown.
    visited: Pages,
    /// Each row's output of [`Rotary::turns`].
    turns: Rows,
    attention: Worklists,
    layers: LayerWork,
}

impl Workspace {
    pub fn new(plan: &Plan, matrices: &Matrices) -> Result<Self> {
        let visited = plan.ops.iter().map(|op| if let Op::Visit(op) = op { op.columns.len() } else { 0 });
        let encoded = plan.linears().map(|op| PackedLinear::encoded_bytes(matrices.get(op.matrix), MAX_STEP_TOKENS));
        Ok(Self {
            buffers: plan.buffers.iter().map(|buffer| Rows::new(buffer.width)).collect::<Result<_>>()?,
            rows: 0,
            encoded: Pages::new(encoded.max().unwrap_or(0))?,
            visited: Pages::new(4 * MAX_STEP_TOKENS * visited.max().unwrap_or(0))?,
            turns: Rows::new(2 * plan.rotary.frequencies.len())?,
            attention: Worklists::default(),
            layers: LayerWork::new(plan, matrices)?,
        })
    }

    fn visit(&mut self, op: &Visit, spans: &mut [Span]) -> Result<()> {
        let (buffer, width, mut rows) = (&mut self.buffers[op.buffer.0], op.columns.len(), 0..0);
        for span in spans {
            rows = rows.end..rows.end + span.tokens.len();
            if !span.heeds(op) {
                continue;
            }
            let copy = &mut self.visited.as_floats_mut()[..rows.len() * width];
            for (row, copy) in rows.clone().zip(copy.chunks_exact_mut(width)) {
                copy.copy_from_slice(&buffer.row(row)[op.columns.clone()]);
            }
            span.visit(op, copy)?;
            for (row, copy) in rows.clone().zip(copy.chunks_exact(width)).filter(|_| op.writes()) {
                buffer.row_mut(row)[op.columns.clone()].copy_from_slice(copy);
            }
        }
        Ok(())
    }
}

/// What all programs over one checkpoint share.
#[derive(Clone)]
pub(super) struct PackedWeights {
    pub matrices: Arc<Matrices>,
    pub cache: Option<Arc<Mutex<ExpertCache>>>,
}

/// The part of a program that steps only read, apart from the cache of experts.
pub(super) struct Machine<S> {
    pub s: S,
    pub matrices: Arc<Matrices>,
    pub cache: Option<Arc<Mutex<ExpertCache>>>,
    pub kv_dtype: KvDtype,
    kv_layout: KvLayout,
    state: StateShape,
    rotary: Rotary,
    pub output: BufferId,
}

impl<S: Simd> Machine<S> {
    pub fn new(s: S, weights: PackedWeights, plan: &Plan, kv_dtype: KvDtype, pool: &Mutex<Pool>) -> Result<Self> {
        let scratch = linear::SCRATCH_BYTES.max(attention::scratch_bytes(plan.kv.head_dim));
        pool.lock().reserve_scratch(scratch.max(layers::scratch_bytes(plan)))?;
        let (kv_layout, rotary) = (KvLayout::new(plan.kv, kv_dtype), plan.rotary.clone());
        let PackedWeights { matrices, cache } = weights;
        Ok(Self { s, matrices, cache, kv_dtype, kv_layout, state: plan.state, rotary, output: plan.output })
    }

    pub fn weights(&self) -> PackedWeights {
        PackedWeights { matrices: self.matrices.clone(), cache: self.cache.clone() }
    }

    /// Readies the workspace for a step.
    pub fn start(&self, work: &mut Workspace, spans: &[Span], pool: &mut Pool) -> Result<()> {
        let positions: ArrayVec<usize, MAX_STEP_TOKENS> =
            spans.iter().flat_map(|span| (0..span.tokens.len()).map(|index| span.turn_position(index))).collect();
        work.rows = positions.len();
        work.turns.for_each_row(pool, positions.len(), |row, turns| self.rotary.turns(positions[row], turns))
    }

    pub fn execute(
        &self,
        instruction: &Instruction,
        work: &mut Workspace,
        spans: &mut [Span],
        pool: &mut Pool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        match instruction {
            &Instruction::Embed { table, output } => {
                let table = self.matrices.get(table);
                let sources: ArrayVec<_, MAX_STEP_TOKENS> =
                    spans.iter().flat_map(|span| span.sources(table.width)).collect();
                work.buffers[output.0].for_each_row(pool, sources.len(), |row, out| match sources[row] {
                    Source::Id(id) => self.matrices.unpack_row(table, id as usize, out),
                    Source::Row(values) => out[..values.len()].copy_from_slice(values),
                })
            }
            Instruction::Linear(op) => {
                op.encode(self.s, &self.matrices, pool, &work.buffers[op.input.0], work.rows, &mut work.encoded)?;
                let inputs = Inputs { bytes: &work.encoded, tokens: work.rows };
                op.multiply(self.s, &self.matrices, pool, inputs, &mut work.buffers[op.output.0])
            }
            Instruction::Attention(op) => match self.kv_dtype {
                KvDtype::F32 => self.attend::<Plain<Floats>>(op, work, spans, pool),
                KvDtype::I8 => self.attend::<Narrow>(op, work, spans, pool),
                _ => self.attend::<Plain<Halves>>(op, work, spans, pool),
            },
            Instruction::Layer(layer) => {
                let (s, matrices, shape, dtype) = (self.s, &*self.matrices, self.state, self.kv_dtype);
                let (buffers, rows, turns) = (&mut work.buffers[..], work.rows, &work.turns);
                let cache = self.cache.as_deref();
                let step = &mut Step { s, pool, exchange, matrices, cache, buffers, rows, turns, shape, dtype };
                layer.run(step, &mut work.layers, spans)
            }
            Instruction::Visit(op) => work.visit(op, spans),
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

    fn attend<C: Cached>(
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
                mask: span.extras.mask,
            });
        }
        let [qkv, output] = work.buffers.get_disjoint_mut([op.qkv.0, op.output.0]).expect("distinct buffers");
        let (s, layout, turns) = (self.s, self.kv_layout, &work.turns);
        let attend = Attend::<S, C> { s, cached: PhantomData, op, layout, streams: &streams, qkv, turns };
        attend.run(pool, &mut work.attention, output)
    }
}
