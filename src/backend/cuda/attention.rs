//! Launches attention. The product before it has already turned the queries and keys, and filled the cache.

use bytemuck::{Pod, Zeroable};

use super::device::{Address, Command, Kernel};
use super::kernels::Variant;
use super::rows::{Rows, Workspace};
use super::step::{Shape, Tiling};
use crate::cache::{KvDtype, KvLayout};
use crate::error::ensure;
use crate::plan::{Attention, Op, Plan};
use crate::{KvShape, Result};

/// Of a thread block.
const WARPS: usize = 4;
/// Contexts are split until each multiprocessor has this many warps.
const WARPS_PER_MULTIPROCESSOR: usize = 16;
const MAX_SPLITS: usize = 64;
/// Heads are padded to a multiple of this.
const HEAD_GRAIN: usize = 32;

/// Where one layer lies in every sequence's cache.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct CacheLayer {
    keys: u64,
    values: u64,
    block_bytes: u64,
    head_bytes: u32,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    padded_dim: u32,
    is_f32: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    queries: Rows,
    output: Rows,
    tokens: Address,
    tiles: Address,
    partials: Address,
    cache: CacheLayer,
    tile_count: u32,
    splits: u32,
    scale: f32,
    unused: u32,
}

/// How a plan's queries are cut.
pub(super) fn tiling(plan: &Plan, dtype: KvDtype) -> Result<Tiling> {
    let heads = plan.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(op.heads) } else { None });
    let (least, most) = (heads.clone().min().unwrap_or(0), heads.max().unwrap_or(0));
    ensure!(least == most, Unsupported, "on CUDA all layers have as many heads, not {least} and {most}");
    ensure!(plan.kv.head_dim.is_multiple_of(2), Unsupported, "on CUDA a head has an even number of components");
    Ok(Tiling { group: most / plan.kv.kv_heads.max(1), tile_queries: if dtype == KvDtype::F32 { 1 } else { 16 } })
}

/// The kernels for a head size, and how many slices of the values they need.
fn variant(head_dim: usize, dtype: KvDtype) -> (Variant, usize) {
    let head = head_dim.next_multiple_of(HEAD_GRAIN);
    let slice = [128, 96, 64].into_iter().find(|&slice| head.is_multiple_of(slice)).unwrap_or(HEAD_GRAIN);
    (
        if dtype == KvDtype::F32 { Variant::AttendF32 { slice } } else { Variant::AttendBf16 { head, slice } },
        head / slice,
    )
}

/// What all of a program's attention layers share.
#[derive(Clone, Copy)]
pub(super) struct Attender {
    attend: Kernel,
    merge: Kernel,
    slices: usize,
    wanted_warps: usize,
    layout: KvLayout,
    arguments: Arguments,
}

impl Attender {
    pub fn new(work: &mut Workspace, shape: KvShape, dtype: KvDtype, tiling: Tiling) -> Result<Self> {
        let KvShape { kv_heads, head_dim, .. } = shape;
        let (layout, (variant, slices)) = (KvLayout::new(shape, dtype), variant(head_dim, dtype));
        let (heads, padded_dim) = (tiling.group * kv_heads, head_dim.next_multiple_of(HEAD_GRAIN));
        let wanted_warps = WARPS_PER_MULTIPROCESSOR * work.gpu.card.multiprocessors / slices.max(1);
        let cache = CacheLayer {
            keys: layout.keys as u64,
            values: layout.values as u64,
            block_bytes: layout.head_offset(1, 0, 0) as u64,
            head_bytes: layout.head_bytes as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            padded_dim: padded_dim as u32,
            is_f32: (dtype == KvDtype::F32).into(),
        };
        let queries = work.rows(heads * padded_dim)?;
        let partials = work.zeroed(4 * wanted_warps * tiling.tile_queries * (padded_dim + 2))?;
        let arguments = Arguments { queries, tokens: work.step, partials, cache, ..Arguments::zeroed() };
        let (attend, merge) = (work.gpu.kernel(variant)?, work.gpu.kernel(Variant::Merge)?);
        Ok(Self { attend, merge, slices, wanted_warps, layout, arguments })
    }

    /// The same, for one layer.
    pub fn for_layer(mut self, op: &Attention, output: Rows) -> Self {
        let offset = self.layout.head_offset(0, op.cache_layer, 0) as u64;
        self.arguments.cache.keys += offset;
        self.arguments.cache.values += offset;
        (self.arguments.output, self.arguments.scale) = (output, op.scale);
        self
    }

    /// Where it expects its queries, and its keys and values.
    pub fn inputs(&self) -> (Rows, CacheLayer) {
        (self.arguments.queries, self.arguments.cache)
    }

    pub fn record(&self, shape: Shape, commands: &mut Vec<Command>) {
        let (tiles, kv_heads) = (shape.query_tiles, self.layout.shape.kv_heads);
        let splits = (self.wanted_warps / (tiles * kv_heads)).clamp(1, MAX_SPLITS);
        let arguments = Arguments {
            tiles: self.arguments.tokens + shape.tiles_offset(),
            tile_count: tiles as u32,
            splits: splits as u32,
            ..self.arguments
        };
        let threads = 32 * WARPS as u32;
        commands.push(self.attend.launch(
            [(tiles * splits).div_ceil(WARPS), kv_heads, self.slices],
            threads,
            &arguments,
        ));
        if splits > 1 {
            commands.push(self.merge.launch([arguments.cache.heads as usize, shape.rows, 1], threads, &arguments));
        }
    }
}
