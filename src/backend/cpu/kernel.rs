//! Packing and unpacking a matrix, written once for every format and instruction set. Each block has BF16 scales.

use std::marker::PhantomData;
use std::ops::Range;

use super::formats::Format;
use super::layout::{self, Group, Inputs, Layout};
use super::operands::Cursor;
use super::product::{BLOCK, Product};
use super::rotation::rotate;
use super::simd::math::transpose;
use super::simd::{HalfVector, LANES, Simd, read};
use crate::weights::CodedRow;

/// Packs up to 16 rows of `width` codes into a zeroed panel of `columns`.
pub(super) type PackCodes = fn(rows: &[CodedRow], width: usize, columns: usize, panel: &mut [u8]);

/// A [`Kernel`] without its types. All widths are whole numbers of grains.
pub(super) trait MatrixKernel: Send + Sync {
    fn is_rotated(&self) -> bool;

    fn panel_bytes(&self, columns: usize) -> usize;

    fn record_bytes(&self) -> usize;

    /// What takes the place of [`Self::pack`] for a matrix that the checkpoint has quantised.
    fn code_packer(&self) -> Option<PackCodes> {
        None
    }

    /// Packs 16 rows of `columns`, which it uses as scratch.
    fn pack(&self, rows: &mut [f32], columns: usize, panel: &mut [u8]);

    /// The values that row `lane` of a panel stands for.
    fn unpack_row(&self, panel: &[u8], lane: usize, row: &mut [f32]);

    /// Encodes one block of `values * scale ⊙ factors`.
    fn encode_input(&self, values: &[f32], scale: f32, factors: &[f32], record: &mut [u8]);

    /// Writes 64 sums for each of `tokens`.
    fn multiply(&self, group: Group, inputs: Inputs, tokens: Range<usize>, sums: &mut [f32], scratch: &mut [u8]);
}

pub(super) struct Kernel<S, F>(S, PhantomData<fn() -> F>);

impl<S: Simd, F: Format> Kernel<S, F> {
    pub fn boxed(s: S) -> Box<dyn MatrixKernel> {
        Box::new(Self(s, PhantomData))
    }

    #[inline(always)]
    fn scale(s: S, panel: &[u8], block: usize) -> S::V {
        Self::widen_scales(s, read(&panel[block * Self::SCALE_BYTES..]))
    }

    #[inline(always)]
    fn pack_block(s: S, rows: &mut [f32], columns: usize, block: usize, panel: &mut [u8]) {
        let (start, width) = (block * BLOCK, BLOCK.min(columns - block * BLOCK));
        if F::ROTATED {
            for row in rows.chunks_exact_mut(columns) {
                rotate(s, &mut row[start..][..width]);
            }
        }
        let mut transposed = [s.zero(); BLOCK];
        let transposed = &mut transposed[..width];
        for (index, square) in transposed.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            for (row, v) in square.iter_mut().enumerate() {
                *v = s.load(&rows[row * columns + start + index * LANES..]);
            }
            transpose(s, square);
        }
        let rounded_up = s.shr_i32(s.add_i32(F::scale(s, transposed), s.splat_i32(0xffff)), 16);
        s.store(s.narrow_i32_to_i16(rounded_up), &mut panel[block * Self::SCALE_BYTES..]);
        let inverse = s.div(s.splat(1.0), Self::scale(s, panel, block));
        for column in transposed.iter_mut() {
            *column = s.mul(*column, inverse);
        }
        let units = panel[Self::span_offset(columns, block)..].chunks_exact_mut(F::UNIT_BYTES);
        for (columns, unit) in transposed.chunks_exact(F::UNIT_INPUTS).zip(units) {
            F::encode(s, columns, unit);
        }
    }
}

impl<S: Simd, F: Format> Layout<S> for Kernel<S, F> {
    type Packed = F;
    type Wide = F::Wide;
    type Scales = HalfVector;
    const SPAN: usize = BLOCK;
    // Large tiles hide their decoding, and Q8 and Q4 need little. Two tiles then keep the bus more evenly busy than
    // widening does.
    const DIRECT_TILES: usize = if S::MANY_REGISTERS || F::ROTATED { 2 } else { 1 };

    #[inline(always)]
    fn widen_scales(s: S, stored: HalfVector) -> S::V {
        s.shl_i32(s.widen_u16_to_i32(stored), 16)
    }

    #[inline(always)]
    unsafe fn widen_unit(s: S, unit: Cursor, wide: &mut [u8]) {
        // SAFETY: the caller's promise.
        unsafe { F::widen(s, unit, wide) }
    }
}

impl<S: Simd, F: Format> MatrixKernel for Kernel<S, F> {
    fn is_rotated(&self) -> bool {
        F::ROTATED
    }

    fn panel_bytes(&self, columns: usize) -> usize {
        Self::padded_bytes(columns)
    }

    fn record_bytes(&self) -> usize {
        Self::block_record_bytes()
    }

    fn pack(&self, rows: &mut [f32], columns: usize, panel: &mut [u8]) {
        let s = self.0;
        s.enable(
            #[inline(always)]
            || {
                for block in 0..columns.div_ceil(BLOCK) {
                    Self::pack_block(s, rows, columns, block, panel);
                }
            },
        );
    }

    fn unpack_row(&self, panel: &[u8], lane: usize, row: &mut [f32]) {
        let (s, columns) = (self.0, row.len());
        s.enable(
            #[inline(always)]
            || {
                for (block, values) in row.chunks_mut(BLOCK).enumerate() {
                    let scale = Self::scale(s, panel, block);
                    let units = panel[Self::span_offset(columns, block)..].chunks_exact(F::UNIT_BYTES);
                    for (unit, values) in units.zip(values.chunks_exact_mut(F::UNIT_INPUTS)) {
                        for (index, value) in values.iter_mut().enumerate() {
                            // SAFETY: the slice is a whole unit, and there is a value for each of its inputs.
                            let column = s.mul(unsafe { F::column(s, Cursor::new(unit), index) }, scale);
                            *value = bytemuck::cast::<_, [f32; LANES]>(column)[lane];
                        }
                    }
                    if F::ROTATED {
                        rotate(s, values);
                    }
                }
            },
        );
    }

    fn encode_input(&self, values: &[f32], scale: f32, factors: &[f32], record: &mut [u8]) {
        if F::ROTATED {
            encode_input::<S, F::Product, true>(self.0, values, scale, factors, record);
        } else {
            encode_input::<S, F::Product, false>(self.0, values, scale, factors, record);
        }
    }

    fn multiply(&self, group: Group, inputs: Inputs, tokens: Range<usize>, sums: &mut [f32], scratch: &mut [u8]) {
        layout::multiply::<S, Self>(self.0, (group, inputs), tokens, sums, scratch);
    }
}

pub(super) fn encode_input<S: Simd, P: Product, const ROTATED: bool>(
    s: S,
    values: &[f32],
    scale: f32,
    factors: &[f32],
    record: &mut [u8],
) {
    s.enable(
        #[inline(always)]
        || {
            let mut block = [s.zero(); BLOCK / LANES];
            for ((v, values), factors) in
                block.iter_mut().zip(values.as_chunks::<LANES>().0).zip(factors.as_chunks::<LANES>().0)
            {
                *v = s.mul(s.mul(s.load(values), s.splat(scale)), s.load(factors));
            }
            let block = &mut bytemuck::cast_slice_mut(&mut block)[..values.len()];
            if ROTATED {
                rotate(s, block);
            }
            P::encode(s, block, record);
        },
    );
}
