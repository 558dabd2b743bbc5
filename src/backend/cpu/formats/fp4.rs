//! NVFP4 and MXFP4. Twice a 4-bit float is an integer from -12 to 12.
//!
//! A unit is 32 inputs: four vectors with eight codes in each lane, then a scale byte for each row and 16 inputs.

use std::ops::Range;

use crate::backend::cpu::coded::Code;
use crate::backend::cpu::operands::{Cursor, Operands};
use crate::backend::cpu::product::{BLOCK, Floats, Halves};
use crate::backend::cpu::simd::{LANES, Simd, VECTOR_BYTES};
use crate::weights::CodedRow;

const GROUP: usize = 16;
const CODE_BYTES: usize = 4 * VECTOR_BYTES;
const UNIT_BYTES: usize = CODE_BYTES + 2 * LANES;
const DOUBLED: [[i8; 16]; 4] = [[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]; 4];

/// Copies the codes, and stores what `scale_byte` makes of each group's scale.
fn pack(row: &CodedRow, columns: Range<usize>, lane: usize, units: &mut [u8], scale_byte: impl Fn(f32) -> u8) {
    let (words, _) = row.codes[columns.start / 2..columns.end / 2].as_chunks();
    for (index, &word) in words.iter().enumerate() {
        // Swaps codes 1 and 3 with 4 and 6, which is the order that `doubled` gives.
        let word = u32::from_le_bytes(word);
        let difference = (word ^ word >> 12) & 0xf0f0;
        let at = index / 4 * UNIT_BYTES + index % 4 * VECTOR_BYTES + 4 * lane;
        units[at..][..4].copy_from_slice(&(word ^ difference ^ difference << 12).to_le_bytes());
    }
    for (index, column) in columns.step_by(GROUP).enumerate() {
        units[index / 2 * UNIT_BYTES + CODE_BYTES + 2 * lane + index % 2] = scale_byte(row.scales[column / row.group]);
    }
}

/// For the four inputs from `4 * quad` on: twice their values, as the signed bytes 0, 2, 1 and 3 of each lane; and
/// the lane's scale byte.
///
/// # Safety
/// `unit` must point to a whole unit, and `quad` be below 8.
#[inline(always)]
unsafe fn doubled<S: Simd>(s: S, unit: Cursor, quad: usize) -> (S::V, S::V) {
    // SAFETY: the caller's promise.
    let (codes, scales) = unsafe { (unit.read(quad / 2 * VECTOR_BYTES), s.widen_u16_to_i32(unit.read(CODE_BYTES))) };
    let nibbles = s.and(s.shr_i16(codes, quad % 2 * 4), s.splat_i16(0x0f0f));
    (s.look_up_bytes(s.load(&DOUBLED), nibbles), s.and(s.shr_i32(scales, quad / 4 * 8), s.splat_i32(0xff)))
}

/// For 16-bit products. A scale byte is a whole multiple of the span's scale, the largest from 128 to 240. That is
/// exact for NVFP4 scales down to a sixteenth of the largest, and for MXFP4 down to a 128th; smaller ones are rounded.
pub(super) struct Fp4;

impl Operands for Fp4 {
    type Product = Halves;
    const VECTORS: usize = 16;
    const UNIT_BYTES: usize = UNIT_BYTES;
    const TILE_TOKENS: [usize; 2] = [3, 3];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let (values, scale) = unsafe { doubled(s, unit, index / 2) };
        // With a zero beside it, the scale picks one byte of each pair, widens it and multiplies it, all at once.
        s.dot_byte_pairs(None, s.shl_i16(s.or(scale, s.shl_i32(scale, 16)), index % 2 * 8), values)
    }
}

impl Code for Fp4 {
    const SPAN: usize = BLOCK;

    fn pack(row: &CodedRow, columns: Range<usize>, lane: usize, units: &mut [u8]) -> f32 {
        let scales = &row.scales[columns.start / row.group..columns.end / row.group];
        let peak = scales.iter().fold(f32::MIN_POSITIVE, |peak, &scale| peak.max(scale));
        let power = f32::from_bits(peak.to_bits() & 0x7f80_0000);
        pack(row, columns, lane, units, |scale| (scale / power * 128.0 + 0.5) as u8);
        power / 256.0 * row.global
    }
}

/// For `f32` products, with the scale bytes as they are stored: powers of two, or 8-bit floats.
pub(super) struct ExactFp4<const POWERS: bool>;

impl<const POWERS: bool> Operands for ExactFp4<POWERS> {
    type Product = Floats;
    const VECTORS: usize = 32;
    const UNIT_BYTES: usize = UNIT_BYTES;
    const TILE_TOKENS: [usize; 2] = [0, 0];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let (values, scale) = unsafe { doubled(s, unit, index / 4) };
        let value = s.i32_to_f32(s.shr_i32(s.shl_i32(values, [24, 8, 16, 0][index % 4]), 24));
        s.mul(value, if POWERS { s.shl_i32(scale, 23) } else { super::fp8::magnitude(s, scale) })
    }
}

impl<const POWERS: bool> Code for ExactFp4<POWERS> {
    const SPAN: usize = BLOCK;

    fn pack(row: &CodedRow, columns: Range<usize>, lane: usize, units: &mut [u8]) -> f32 {
        // An 8-bit float over 256 has the bits of half precision, subnormal numbers included.
        let as_float = |scale: f32| (half::f16::from_f32(scale / 256.0).to_bits() >> 7) as u8;
        pack(row, columns, lane, units, |scale| if POWERS { (scale.to_bits() >> 23) as u8 } else { as_float(scale) });
        row.global / 2.0
    }
}
