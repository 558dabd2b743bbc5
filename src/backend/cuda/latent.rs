//! Launches latent attention, always in absorbed form.

use bytemuck::{Pod, Zeroable};

use super::device::{Address, Command, Kernel};
use super::grouped::{GroupedProduct, Source, Target};
use super::history::{HistoryArguments, SelectionArguments};
use super::kernels::{GRAIN, LATENT_F32_HEADS, LATENT_F32_SLICE, Variant};
use super::partials::{Merger, Partials};
use super::step::{Operation, Shape};
use super::weights::DeviceWeights;
use super::workspace::{PerRow, Rows, Workspace};
use crate::plan::{LatentAttention, MatrixId, Pairing, Plan};
use crate::{KvDtype, Result};

/// The widest rows of which shared memory holds two chunks. It is that of the published models.
const MAX_TENSOR_WIDTH: usize = 576;
const ROTARY_THREADS: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RotaryArguments {
    latent: Rows,
    queries: Rows,
    absorbed: Rows,
    turns: Rows,
    gain: Address,
    tokens: Address,
    history: HistoryArguments,
    rank: u32,
    heads: u32,
    epsilon: f32,
    pairing: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AttentionArguments {
    queries: Rows,
    tokens: Address,
    history: HistoryArguments,
    selection: SelectionArguments,
    partials: Partials,
    tiles: u32,
    scale: f32,
}

/// How an attention kernel shares out its work.
#[derive(Clone, Copy)]
struct Cut {
    variant: Variant,
    threads: u32,
    tile_heads: usize,
    chunk: usize,
    slices: usize,
    /// Thread blocks that fill a multiprocessor.
    resident_blocks: usize,
}

impl Cut {
    fn new(width: usize, rank: usize, dtype: KvDtype) -> Self {
        if dtype == KvDtype::F32 || width > MAX_TENSOR_WIDTH {
            let (tile_heads, slices) = (LATENT_F32_HEADS, rank.div_ceil(LATENT_F32_SLICE));
            return Self {
                variant: Variant::LatentF32,
                threads: 32,
                tile_heads,
                chunk: 32,
                slices,
                resident_blocks: 12,
            };
        }
        let variant = Variant::LatentBf16 { width: width.next_multiple_of(GRAIN), rank: rank.next_multiple_of(GRAIN) };
        Self { variant, threads: 256, tile_heads: 32, chunk: 16, slices: 1, resident_blocks: 2 }
    }
}

/// The pair of kernels at the heart of latent attention. Prefill runs the same pair over more rows.
struct MlaDecodeKernels {
    /// Turns the shared parts, unless the model has no rotation, and appends to the cache.
    rotary: PerRow<RotaryArguments>,
    /// Reads each cached row once for all heads of a tile.
    attention: Kernel,
    cut: Cut,
    arguments: AttentionArguments,
    merger: Merger,
}

impl MlaDecodeKernels {
    /// They complete the queries in `absorbed`, and leave each head's weighted mean of the latents in `means`.
    fn new(work: &mut Workspace, plan: &Plan, op: &LatentAttention, absorbed: Rows, means: Rows) -> Result<Self> {
        let (heads, rank, width) = (op.keys.len(), op.rank(), op.history.width);
        let history = HistoryArguments::new(plan.state, op.history, 1, work.kv_dtype);
        let rotary = RotaryArguments {
            latent: work.buffer(op.latent)?,
            queries: work.buffer(op.queries)?,
            absorbed,
            turns: work.turns,
            gain: work.holding(&op.latent_norm.gain)?,
            tokens: work.step,
            history,
            rank: rank as u32,
            heads: heads as u32,
            epsilon: op.latent_norm.epsilon,
            pairing: op.rotation.map_or(0, |pairing| if pairing == Pairing::Halves { 1 } else { 2 }),
        };
        let (blocks, cut) =
            (1 + (heads * (width - rank)).div_ceil(ROTARY_THREADS), Cut::new(width, rank, work.kv_dtype));
        let arguments = AttentionArguments {
            queries: absorbed,
            tokens: work.step,
            history,
            selection: op.selection.map_or(Ok(Zeroable::zeroed()), |chosen| SelectionArguments::new(work, chosen))?,
            partials: Partials::zeroed(),
            tiles: heads.div_ceil(cut.tile_heads) as u32,
            scale: op.scale,
        };
        let wanted_blocks = cut.resident_blocks * work.gpu.card.multiprocessors / cut.slices;
        Ok(Self {
            rotary: work.per_row(Variant::LatentRotary, blocks, ROTARY_THREADS as u32, rotary)?,
            attention: work.gpu.kernel(cut.variant)?,
            cut,
            arguments,
            merger: Merger::new(work, means, heads, cut.chunk, (wanted_blocks, cut.tile_heads))?,
        })
    }

    fn record(&self, shape: Shape, commands: &mut Vec<Command>) {
        self.rotary.record(shape, commands);
        let tiles = self.arguments.tiles as usize;
        self.merger.record(shape.rows, shape.rows * tiles, commands, |partials, splits| {
            let grid = [tiles * splits, shape.rows, self.cut.slices];
            self.attention.launch(grid, self.cut.threads, &AttentionArguments { partials, ..self.arguments })
        });
    }
}

/// A [`LatentAttention`] on the device.
pub(super) struct Latent {
    keys: GroupedProduct,
    kernels: MlaDecodeKernels,
    values: GroupedProduct,
}

impl Latent {
    pub fn new(work: &mut Workspace, plan: &Plan, weights: &DeviceWeights, op: &LatentAttention) -> Result<Self> {
        let (heads, rank, own) = (op.keys.len(), op.rank(), plan.matrices[op.keys[0].0].columns());
        let matrices = |ids: &[MatrixId]| ids.iter().map(|&id| &weights[id]).collect::<Vec<_>>();
        let absorbed = work.scratch_rows("first parts", heads * op.history.width)?;
        let means = work.scratch_rows("second parts", heads * rank)?;

        let source = Source::side_by_side(work.buffer(op.queries)?, heads, own);
        let target = Target { width: rank, ..Target::new(absorbed, heads) };
        let keys = GroupedProduct::new(work, &matrices(&op.keys), source, target)?;
        let openings = op.gate.map(|gate| work.buffer(gate)).transpose()?;
        let target = Target { openings, ..Target::new(work.buffer(op.output)?, heads) };
        let values =
            GroupedProduct::new(work, &matrices(&op.values), Source::side_by_side(means, heads, rank), target)?;
        Ok(Self { keys, kernels: MlaDecodeKernels::new(work, plan, op, absorbed, means)?, values })
    }
}

impl Operation for Latent {
    fn record(&self, shape: Shape, commands: &mut Vec<Command>) {
        self.keys.record_heads(shape.rows, commands);
        self.kernels.record(shape, commands);
        self.values.record_heads(shape.rows, commands);
    }
}
