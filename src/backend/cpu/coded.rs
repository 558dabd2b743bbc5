//! The kernel for matrices that the checkpoint has quantised. They keep their width, and multiply straight from it.

use std::marker::PhantomData;
use std::ops::Range;

use super::kernel::{MatrixKernel, PackCodes, encode_input};
use super::layout::{self, Group, Inputs, Layout};
use super::operands::{Cursor, Operands, Plain, write_vectors};
use super::simd::Simd;
use crate::weights::CodedRow;

/// Operands that stored codes can be packed into.
pub(super) trait Code: Operands {
    /// Inputs that share a scale: a block, or a whole part of one.
    const SPAN: usize;

    /// Writes `columns` of `row` to one lane of zeroed `units`, and gives their scale.
    fn pack(row: &CodedRow, columns: Range<usize>, lane: usize, units: &mut [u8]) -> f32;
}

pub(super) struct CodedKernel<S, C>(S, PhantomData<fn() -> C>);

impl<S: Simd, C: Code> CodedKernel<S, C> {
    pub fn boxed(s: S) -> Box<dyn MatrixKernel> {
        Box::new(Self(s, PhantomData))
    }

    fn pack_codes(rows: &[CodedRow], width: usize, columns: usize, panel: &mut [u8]) {
        for (span, start) in (0..width).step_by(C::SPAN).enumerate() {
            for (lane, row) in rows.iter().enumerate() {
                let units = &mut panel[Self::span_offset(columns, span)..];
                let scale = C::pack(row, start..width.min(start + C::SPAN), lane, units);
                panel[span * Self::SCALE_BYTES + 4 * lane..][..4].copy_from_slice(&scale.to_ne_bytes());
            }
        }
    }
}

impl<S: Simd, C: Code> Layout<S> for CodedKernel<S, C> {
    type Packed = C;
    type Wide = Plain<C::Product>;
    type Scales = S::V;
    const SPAN: usize = C::SPAN;
    const DIRECT_TILES: usize = 1;

    #[inline(always)]
    fn widen_scales(_: S, stored: S::V) -> S::V {
        stored
    }

    #[inline(always)]
    unsafe fn widen_unit(s: S, unit: Cursor, wide: &mut [u8]) {
        // SAFETY: the caller's promise.
        unsafe { write_vectors::<S, C>(s, unit, wide) }
    }
}

impl<S: Simd, C: Code> MatrixKernel for CodedKernel<S, C> {
    fn is_rotated(&self) -> bool {
        false
    }

    fn panel_bytes(&self, columns: usize) -> usize {
        Self::padded_bytes(columns)
    }

    fn record_bytes(&self) -> usize {
        Self::block_record_bytes()
    }

    fn code_packer(&self) -> Option<PackCodes> {
        Some(Self::pack_codes)
    }

    fn pack(&self, _: &mut [f32], _: usize, _: &mut [u8]) {
        unreachable!("a quantised matrix is packed from its codes");
    }

    fn unpack_row(&self, _: &[u8], _: usize, _: &mut [f32]) {
        unreachable!("flows take only unquantised tables");
    }

    fn encode_input(&self, values: &[f32], scale: f32, factors: &[f32], record: &mut [u8]) {
        let records = record.chunks_exact_mut(Self::span_record_bytes());
        for ((values, factors), record) in values.chunks(C::SPAN).zip(factors.chunks(C::SPAN)).zip(records) {
            encode_input::<S, C::Product, false>(self.0, values, scale, factors, record);
        }
    }

    fn multiply(&self, group: Group, inputs: Inputs, tokens: Range<usize>, sums: &mut [f32], scratch: &mut [u8]) {
        layout::multiply::<S, Self>(self.0, (group, inputs), tokens, sums, scratch);
    }
}
