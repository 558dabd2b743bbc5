//! The one multiplication kernel: a group of 64 outputs by a few tokens, over one block of inputs.
//!
//! Matrices of every format use it, for one token or many, and so does attention.

use std::mem::offset_of;
use std::sync::atomic::{Ordering, compiler_fence};

use super::operands::{Cursor, Operands, Place, STREAMING_TOKENS, decodes_early};
use super::prefetch::fetch;
use super::product::{Header, Product};
use super::simd::{LANES, Simd, VECTOR_BYTES, unrolled};

/// A *panel* is 16 rows side by side, one to a lane. A *group* is four panels.
pub(super) const GROUP_PANELS: usize = 4;
pub(super) const GROUP_ROWS: usize = GROUP_PANELS * LANES;

/// The inner loop takes at least this much of each panel at a time.
const RUN_BYTES: usize = 4 * VECTOR_BYTES;

pub(super) const fn tile_tokens<S: Simd, O: Operands>() -> usize {
    let most = O::TILE_TOKENS[S::MANY_REGISTERS as usize];
    if most < S::MOST_TOKENS { most } else { S::MOST_TOKENS }
}

/// Whether cutting several tokens evenly can give a tile of `tokens`. Only tiles of two leave a single one over.
const fn is_tile_size<S: Simd, O: Operands>(tokens: usize) -> bool {
    tokens <= tile_tokens::<S, O>() && (tokens > 1 || tile_tokens::<S, O>() <= 2)
}

/// As many panels as leave all their sums in registers, for a tile of `tokens`.
const fn pass_panels<S: Simd, O: Operands>(tokens: usize) -> usize {
    if tokens == 1 || S::MANY_REGISTERS && (O::VECTORS == 1 || tokens <= STREAMING_TOKENS) {
        GROUP_PANELS
    } else if S::MANY_REGISTERS || tokens == 2 {
        2
    } else {
        1
    }
}

/// Four panels, `stride` bytes apart, of `units` units each.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
    pub units: usize,
    pub scales: &'a [f32; GROUP_ROWS],
}

/// A record for each of `count` tokens, `stride` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Records<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
    pub count: usize,
}

/// 64 sums for each token, `stride` floats apart.
pub(super) struct Sums<'a> {
    pub floats: &'a mut [f32],
    pub stride: usize,
    /// Whether products are added to them, or replace them.
    pub add: bool,
}

/// Memory to fetch while multiplying: from `start` and each of the next three `stride`s, `pace` bytes for each unit.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub start: *const u8,
    pub stride: usize,
    pub pace: usize,
}

impl Ahead {
    /// Four panels that lie one after the other, in the order of their addresses, while `tokens` are multiplied. They
    /// are too short for the processor to follow as streams of their own.
    pub fn in_order<S: Simd, O: Operands>(start: *const u8, panel_bytes: usize, tokens: usize) -> Self {
        if pass_panels::<S, O>(tokens) == GROUP_PANELS {
            Self { start, stride: RUN_BYTES, pace: GROUP_PANELS * O::UNIT_BYTES }
        } else {
            Self { start, stride: panel_bytes, pace: O::UNIT_BYTES }
        }
    }
}

/// `sums[token][row] (+)= scales[row] * record scale * Σ weight * activation`
///
/// One record is multiplied in line: between its blocks, even a call would let the memory bus run dry.
#[inline(always)]
pub(super) fn multiply<S: Simd, O: Operands>(s: S, panels: Panels, records: Records, sums: Sums, ahead: Ahead) {
    let Some(last) = records.count.checked_sub(1) else { return };
    assert!(panels.bytes.len() >= (GROUP_PANELS - 1) * panels.stride + panels.units * O::UNIT_BYTES);
    assert!(records.bytes.len() >= last * records.stride + O::Product::record_bytes(panels.units * O::UNIT_INPUTS));
    assert!(O::VECTORS == 1 || panels.units.is_multiple_of(RUN_BYTES.div_ceil(O::UNIT_BYTES)));
    assert!(sums.floats.len() >= last * sums.stride + GROUP_ROWS);
    let tile = Tile {
        panels,
        records: Cursor::new(records.bytes),
        record_stride: records.stride,
        sums: sums.floats.as_mut_ptr(),
        sum_stride: sums.stride,
        add: sums.add,
        ahead,
    };
    // SAFETY: the bounds were checked above.
    unsafe {
        if const { tile_tokens::<S, O>() > 0 } && records.count == 1 {
            tile.run_panels::<S, O, GROUP_PANELS, 1>(s, 0);
        } else {
            tile.run_all::<S, O>(s, records.count);
        }
    }
}

#[derive(Clone, Copy)]
struct Tile<'a> {
    panels: Panels<'a>,
    records: Cursor,
    record_stride: usize,
    sums: *mut f32,
    sum_stride: usize,
    add: bool,
    ahead: Ahead,
}

impl Tile<'_> {
    /// Cuts `tokens` into tiles of nearly equal size: a small last one would leave the multipliers idle.
    ///
    /// # Safety
    /// The panels, and a record and a row of sums for each of two or more tokens, must be in bounds.
    #[inline(never)]
    unsafe fn run_all<S: Simd, O: Operands>(mut self, s: S, tokens: usize) {
        let tiles = tokens.div_ceil(tile_tokens::<S, O>());
        let (size, larger) = (tokens / tiles, tokens % tiles);
        // Each tile fetches its share, so that memory and multipliers are busy together.
        self.ahead.pace = self.ahead.pace.div_ceil(tiles);
        for index in 0..tiles {
            let tokens = size + usize::from(index < larger);
            seq_macro::seq!(T in 1..=8 {
                if const { is_tile_size::<S, O>(T) } && tokens == T {
                    // SAFETY: the caller's promise.
                    unsafe { self.run::<S, O, T>(s) };
                }
            });
            self.records = self.records.at(tokens * self.record_stride);
            self.sums = self.sums.wrapping_add(tokens * self.sum_stride);
            self.ahead.start = self.ahead.start.wrapping_add(self.panels.units * self.ahead.pace);
        }
    }

    /// Takes `T` tokens through the four panels, in one pass or several.
    ///
    /// # Safety
    /// The panels, `T` records and `T` rows of sums must be in bounds.
    #[inline(always)]
    unsafe fn run<S: Simd, O: Operands, const T: usize>(&self, s: S) {
        s.enable(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                if const { pass_panels::<S, O>(T) == GROUP_PANELS } {
                    self.run_panels::<S, O, GROUP_PANELS, T>(s, 0);
                } else if const { pass_panels::<S, O>(T) == 2 } {
                    for pair in 0..GROUP_PANELS / 2 {
                        self.run_panels::<S, O, 2, T>(s, 2 * pair);
                    }
                } else {
                    for panel in 0..GROUP_PANELS {
                        self.run_panels::<S, O, 1, T>(s, panel);
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn run_panels<S: Simd, O: Operands, const P: usize, const T: usize>(self, s: S, first_panel: usize) {
        let Panels { bytes, stride, units, scales } = self.panels;
        let panels: [Cursor; P] = std::array::from_fn(|p| Cursor::new(bytes).at((first_panel + p) * stride));
        let records: [Cursor; T] = std::array::from_fn(|t| self.records.at(t * self.record_stride));
        // Or the compiler derives each pointer from the one before, in the inner loop.
        let records = if const { T > STREAMING_TOKENS } { std::hint::black_box(records) } else { records };
        let ahead = Ahead { start: self.ahead.start.wrapping_add(first_panel * self.ahead.stride), ..self.ahead };
        // SAFETY: the caller's promise.
        let sums = unsafe { products::<S, O, P, T>(s, panels, records, units, ahead) };
        for t in 0..T {
            for (p, &sum) in sums[t].iter().enumerate() {
                let column = (first_panel + p) * LANES;
                // SAFETY: the caller's promise; the pointer comes from a mutable borrow of all the sums.
                unsafe {
                    let out = self.sums.add(t * self.sum_stride + column).cast::<S::V>();
                    let earlier = if self.add { out.read_unaligned() } else { s.zero() };
                    out.write_unaligned(add_scaled::<S, O>(s, earlier, sum, s.load(&scales[column..]), records[t]));
                }
            }
        }
    }
}

/// Adds a block's sums to those of the earlier blocks.
///
/// # Safety
/// `record` must point to a header.
#[inline(always)]
pub(super) unsafe fn add_scaled<S: Simd, O: Operands>(
    s: S,
    earlier: S::V,
    sums: S::V,
    scales: S::V,
    record: Cursor,
) -> S::V {
    // SAFETY: the caller's promise.
    let token_scale = s.splat(unsafe { record.read(offset_of!(Header, scale)) });
    s.mul_add(O::Product::sum_to_f32(s, sums), s.mul(scales, token_scale), earlier)
}

/// The sums of `P` panels with `T` records over one block, before any scale.
///
/// # Safety
/// The panels and the records must hold `units` units, which are whole runs unless they are single vectors.
#[inline(always)]
pub(super) unsafe fn products<S: Simd, O: Operands, const P: usize, const T: usize>(
    s: S,
    panels: [Cursor; P],
    records: [Cursor; T],
    units: usize,
    ahead: Ahead,
) -> [[S::V; P]; T] {
    let mut sums = [[s.zero(); P]; T];
    if O::Product::HAS_START {
        for t in 0..T {
            // SAFETY: a record starts with its header.
            sums[t] = [s.splat_i32(unsafe { records[t].read(offset_of!(Header, start)) }); P];
        }
    }
    let Ahead { start, stride: ahead_stride, pace } = ahead;
    let mut ahead = Cursor(start);
    // Among the products of a large tile, fetches would make the compiler spill its sums.
    let is_spread = const { T <= STREAMING_TOKENS || decodes_early::<S, O>(T) };
    let place = |ahead: Cursor, first: usize, index: usize| Place {
        units: std::array::from_fn(|p| panels[p].at((first + index) * O::UNIT_BYTES)),
        number: first + index,
        records,
        ahead: is_spread.then(|| std::array::from_fn(|p| ahead.at(p * ahead_stride + index * O::UNIT_BYTES))),
    };
    let run = const { RUN_BYTES.div_ceil(O::UNIT_BYTES) };
    for first in (0..units / run).map(|index| index * run) {
        if const { T <= STREAMING_TOKENS } {
            // Few tokens wait on memory, which is fastest when each stream is read several lines at a time.
            unrolled!(p < P, 4, {
                let mut panel_sums = [[s.zero()]; T];
                for t in 0..T {
                    panel_sums[t][0] = sums[t][p];
                }
                unrolled!(index < RUN_BYTES.div_ceil(O::UNIT_BYTES), 8, {
                    // SAFETY: the caller's promise.
                    unsafe { O::accumulate(s, &mut panel_sums, place(ahead, first, index).panel(p)) };
                });
                for t in 0..T {
                    sums[t][p] = panel_sums[t][0];
                }
                // Or the compiler keeps the words for the next panel, in more registers than there are.
                compiler_fence(Ordering::SeqCst);
            });
        } else {
            for p in (0..P).filter(|_| !is_spread) {
                fetch(ahead.at(p * ahead_stride).0, 1);
            }
            // Where many tiles share the fetching, that line was enough.
            if !is_spread && run * pace > VECTOR_BYTES {
                // Large tiles have time for more than their share, which saves counting it.
                let share = if S::MANY_REGISTERS { O::UNIT_BYTES } else { pace.min(O::UNIT_BYTES) };
                for p in 0..P {
                    fetch(ahead.at(p * ahead_stride + VECTOR_BYTES).0, run * share - VECTOR_BYTES);
                }
            }
            unrolled!(index < RUN_BYTES.div_ceil(O::UNIT_BYTES), 8, {
                // SAFETY: the caller's promise.
                unsafe { O::accumulate(s, &mut sums, place(ahead, first, index)) };
            });
        }
        ahead = ahead.at(run * pace);
    }
    // Only attention's panels can end within a run.
    if const { O::VECTORS == 1 } {
        for unit in units - units % run..units {
            // SAFETY: the caller's promise.
            unsafe { O::accumulate(s, &mut sums, place(ahead, unit, 0)) };
        }
    }
    sums
}
