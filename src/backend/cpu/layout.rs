//! Takes a group of a matrix through the tile kernel, a span at a time.
//!
//! A *span* is the inputs that share a scale: a block, or a whole part of one. A panel holds a scale for each of its
//! rows and spans, then its units. A token's record for a block holds one for each span.

use std::any::TypeId;
use std::ops::Range;

use super::operands::{Cursor, Operands, STREAMING_TOKENS};
use super::prefetch::fetch;
use super::product::{BLOCK, GRAIN, Product};
use super::shared::carve;
use super::simd::{LANES, Simd, VECTOR_BYTES, read};
use super::tile::{self, Ahead, GROUP_PANELS, GROUP_ROWS, Panels, Records, Sums, add_scaled, products, tile_tokens};

/// Room for one block of a group in its widest form, `f32`.
pub(super) const WIDE_BYTES: usize = 4 * BLOCK * GROUP_ROWS;

/// How far ahead of itself each stream is fetched for a few tokens. Further, and requests are dropped.
pub(super) const FETCH_DISTANCE: usize = 1536;

/// Four panels, `stride` bytes apart, of `columns` inputs.
#[derive(Clone, Copy)]
pub(super) struct Group<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
    pub columns: usize,
}

/// Encoded activations, as `[block][token]` records.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub bytes: &'a [u8],
    pub tokens: usize,
}

/// What a panel's scales take, before its units.
pub(super) fn scales_bytes(spans: usize, span_bytes: usize) -> usize {
    (spans * span_bytes).next_multiple_of(VECTOR_BYTES)
}

pub(super) trait Layout<S: Simd> {
    type Packed: Operands;
    /// What a span is decoded into, once, for more tokens than [`Self::DIRECT_TILES`] take.
    type Wide: Operands<Product = <Self::Packed as Operands>::Product>;
    /// Those of a panel's span, as they are stored.
    type Scales: bytemuck::Pod;
    const SPAN: usize;
    const DIRECT_TILES: usize;

    const SCALE_BYTES: usize = size_of::<Self::Scales>();
    const SPAN_BYTES: usize = Self::SPAN / Self::Packed::UNIT_INPUTS * Self::Packed::UNIT_BYTES;
    const WIDE_SPAN_BYTES: usize = Self::SPAN / Self::Wide::UNIT_INPUTS * Self::Wide::UNIT_BYTES;

    fn widen_scales(s: S, stored: Self::Scales) -> S::V;

    /// # Safety
    /// `unit` must point to a whole unit.
    unsafe fn widen_unit(s: S, unit: Cursor, wide: &mut [u8]);

    /// Where a span's units start in a panel of `columns`.
    #[inline(always)]
    fn span_offset(columns: usize, span: usize) -> usize {
        scales_bytes(columns.div_ceil(Self::SPAN), Self::SCALE_BYTES) + span * Self::SPAN_BYTES
    }

    #[inline(always)]
    fn used_bytes(columns: usize) -> usize {
        Self::span_offset(columns, 0) + columns / Self::Packed::UNIT_INPUTS * Self::Packed::UNIT_BYTES
    }

    fn padded_bytes(columns: usize) -> usize {
        Self::used_bytes(columns).next_multiple_of(VECTOR_BYTES)
    }

    #[inline(always)]
    fn span_record_bytes() -> usize {
        <Self::Packed as Operands>::Product::record_bytes(Self::SPAN)
    }

    #[inline(always)]
    fn block_record_bytes() -> usize {
        BLOCK / Self::SPAN * Self::span_record_bytes()
    }

    #[inline(always)]
    fn record_offset(inputs: Inputs, span: usize, token: usize) -> usize {
        let (block, within) = (span / (BLOCK / Self::SPAN), span % (BLOCK / Self::SPAN));
        (block * inputs.tokens + token) * Self::block_record_bytes() + within * Self::span_record_bytes()
    }
}

/// Writes 64 sums for each of `tokens`.
pub(super) fn multiply<S: Simd, L: Layout<S>>(
    s: S,
    (group, inputs): (Group, Inputs),
    tokens: Range<usize>,
    sums: &mut [f32],
    scratch: &mut [u8],
) {
    if const { tile_tokens::<S, L::Packed>() > 0 } && tokens.len() == 1 {
        s.enable(
            #[inline(always)]
            || multiply_one::<S, L>(s, group, inputs, tokens.start, sums),
        );
    } else {
        s.enable(
            #[inline(always)]
            || multiply_many::<S, L>(s, (group, inputs), tokens, sums, scratch),
        );
    }
}

/// Its sums stay in registers and bounds are checked once: any work between two spans lets the memory bus run dry.
#[inline(always)]
fn multiply_one<S: Simd, L: Layout<S>>(s: S, group: Group, inputs: Inputs, token: usize, sums: &mut [f32]) {
    let (spans, units) = (group.columns.div_ceil(L::SPAN), group.columns / L::Packed::UNIT_INPUTS);
    let span_units = L::SPAN / L::Packed::UNIT_INPUTS;
    assert!(group.columns.is_multiple_of(GRAIN));
    assert!(group.bytes.len() >= (GROUP_PANELS - 1) * group.stride + L::used_bytes(group.columns));
    assert!(inputs.bytes.len() >= L::record_offset(inputs, spans - 1, token) + L::span_record_bytes());
    let panels: [Cursor; GROUP_PANELS] = std::array::from_fn(|p| Cursor::new(group.bytes).at(p * group.stride));
    let mut totals = [s.zero(); GROUP_PANELS];
    for span in 0..spans {
        let at = L::span_offset(group.columns, span);
        let record = Cursor::new(inputs.bytes).at(L::record_offset(inputs, span, token));
        let start = panels[0].at(at + FETCH_DISTANCE).0;
        let ahead = Ahead { start, stride: group.stride, pace: L::Packed::UNIT_BYTES };
        let units = span_units.min(units - span * span_units);
        // SAFETY: the bounds were checked above, and a grain is a whole number of runs.
        unsafe {
            let [products] =
                products::<S, L::Packed, GROUP_PANELS, 1>(s, panels.map(|panel| panel.at(at)), [record], units, ahead);
            for p in 0..GROUP_PANELS {
                let scales = L::widen_scales(s, panels[p].read(span * L::SCALE_BYTES));
                totals[p] = add_scaled::<S, L::Packed>(s, totals[p], products[p], scales, record);
                // The stream has left the scales behind, and has displaced them.
                fetch(panels[p].at((span + 1) * L::SCALE_BYTES).0, 1);
            }
        }
    }
    s.store(totals, sums);
}

#[inline(always)]
fn multiply_many<S: Simd, L: Layout<S>>(
    s: S,
    (group, inputs): (Group, Inputs),
    tokens: Range<usize>,
    sums: &mut [f32],
    mut scratch: &mut [u8],
) {
    let wide: &mut [u8] = carve(&mut scratch, GROUP_PANELS * L::WIDE_SPAN_BYTES);
    let is_direct = tokens.len() <= L::DIRECT_TILES * tile_tokens::<S, L::Packed>()
        || TypeId::of::<L::Packed>() == TypeId::of::<L::Wide>();
    for span in 0..group.columns.div_ceil(L::SPAN) {
        let mut scales = [0.0; GROUP_ROWS];
        for panel in 0..GROUP_PANELS {
            let stored = &group.bytes[panel * group.stride + span * L::SCALE_BYTES..];
            s.store(L::widen_scales(s, read(stored)), &mut scales[panel * LANES..]);
            fetch(stored.as_ptr().wrapping_add(L::SCALE_BYTES), 1);
        }
        let width = L::SPAN.min(group.columns - span * L::SPAN);
        let bytes = &group.bytes[L::span_offset(group.columns, span)..];
        let panels = Panels { bytes, stride: group.stride, units: width / L::Packed::UNIT_INPUTS, scales: &scales };
        let records = &inputs.bytes[L::record_offset(inputs, span, tokens.start)..];
        let records = Records { bytes: records, stride: L::block_record_bytes(), count: tokens.len() };
        let sums = Sums { floats: sums, stride: GROUP_ROWS, add: span > 0 };
        // A panel is followed in memory by that of the next group, so this also runs on into the next task.
        let distance = if tokens.len() <= STREAMING_TOKENS { FETCH_DISTANCE } else { L::SPAN_BYTES };
        let start = bytes.as_ptr().wrapping_add(distance);
        let ahead = Ahead { start, stride: group.stride, pace: L::Packed::UNIT_BYTES };
        if is_direct {
            tile::multiply::<S, L::Packed>(s, panels, records, sums, ahead);
        } else {
            widen::<S, L>(s, panels, wide);
            let (stride, units) = (L::WIDE_SPAN_BYTES, width / L::Wide::UNIT_INPUTS);
            let ahead = Ahead { pace: L::SPAN_BYTES.div_ceil(L::SPAN / L::Wide::UNIT_INPUTS), ..ahead };
            tile::multiply::<S, L::Wide>(s, Panels { bytes: wide, stride, units, ..panels }, records, sums, ahead);
        }
    }
}

#[inline(always)]
fn widen<S: Simd, L: Layout<S>>(s: S, panels: Panels, wide: &mut [u8]) {
    let (unit_bytes, wide_unit_bytes) = (L::Packed::UNIT_BYTES, L::WIDE_SPAN_BYTES * L::Packed::UNIT_INPUTS / L::SPAN);
    for (panel, wide) in wide.chunks_exact_mut(L::WIDE_SPAN_BYTES).enumerate() {
        let units = panels.bytes[panel * panels.stride..][..panels.units * unit_bytes].chunks_exact(unit_bytes);
        for (unit, wide) in units.zip(wide.chunks_exact_mut(wide_unit_bytes)) {
            // SAFETY: the slice is a whole unit.
            unsafe { L::widen_unit(s, Cursor::new(unit), wide) };
        }
    }
}
