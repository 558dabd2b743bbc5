//! FP8. A unit is one vector, with four inputs in each lane.

use std::ops::Range;

use crate::backend::cpu::coded::Code;
use crate::backend::cpu::operands::{Cursor, Operands};
use crate::backend::cpu::product::{Floats, Halves};
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES};
use crate::weights::CodedRow;

/// The narrowest block that has a scale of its own in a checkpoint.
const SPAN: usize = 128;
/// The byte of a lane that holds each of its inputs.
const BYTE_OF: [usize; 4] = [0, 2, 1, 3];

/// Stores what `recode` makes of each code, and gives the stored scale.
fn pack(row: &CodedRow, columns: Range<usize>, lane: usize, units: &mut [u8], recode: impl Fn(u8) -> u8) -> f32 {
    for (index, &code) in row.codes[columns.clone()].iter().enumerate() {
        units[index / 4 * VECTOR_BYTES + 4 * lane + BYTE_OF[index % 4]] = recode(code);
    }
    row.scales[columns.start / row.group]
}

/// The value of the lowest seven bits of each lane, as an 8-bit float.
#[inline(always)]
pub(super) fn magnitude<S: Simd>(s: S, codes: S::V) -> S::V {
    let codes = s.and(codes, s.splat_i32(0x7f));
    let (whole, normal) = (s.i32_to_f32(codes), s.add_i32(s.shl_i32(codes, 20), s.splat_i32(120 << 23)));
    s.select_less(whole, s.splat(8.0), s.mul(whole, s.splat(1.0 / 512.0)), normal)
}

/// For 16-bit products. A byte is `number << 3 | shift`, with a signed number of five bits. That is exact for a row's
/// eight largest binades within a span, or seven if the largest is crowded. Smaller weights are rounded.
pub(super) struct Fp8;

const POWERS: [[u8; 8]; 8] = [[1, 2, 4, 8, 16, 32, 64, 128]; 8];
/// With more weights than this at the largest shift, a span's sum could overflow.
const MOST_AT_THE_TOP: usize = 48;

impl Operands for Fp8 {
    type Product = Halves;
    const VECTORS: usize = 2;
    const UNIT_BYTES: usize = VECTOR_BYTES;
    const TILE_TOKENS: [usize; 2] = [3, 3];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let bytes = unsafe { unit.read(0) };
        let powers = s.look_up_bytes(s.load(&POWERS), s.and(bytes, s.splat_i16(0x0707)));
        // Eight times one number of each pair, with a zero in place of the other.
        s.dot_byte_pairs(None, powers, s.and(bytes, s.splat_i16(0xf8 << (8 * index))))
    }
}

impl Code for Fp8 {
    const SPAN: usize = SPAN;

    fn pack(row: &CodedRow, columns: Range<usize>, lane: usize, units: &mut [u8]) -> f32 {
        // A code stands for `significand * 2^(exponent - 10)`.
        let exponent = |code: u8| i32::from(code >> 3 & 15).max(1);
        let exponents = row.codes[columns.clone()].iter().map(|&code| exponent(code));
        let top = exponents.clone().fold(1, i32::max);
        let top = top + i32::from(exponents.filter(|&exponent| exponent == top).count() > MOST_AT_THE_TOP);
        let recode = |code: u8| {
            let significand = i32::from(code & 7) + if code & 0x78 == 0 { 0 } else { 8 };
            let shift = exponent(code) + 7 - top;
            let number = ((significand << 1 >> (-shift).max(0)) + 1) >> 1;
            ((if code & 0x80 == 0 { number } else { -number }) << 3 | shift.max(0)) as u8
        };
        pack(row, columns, lane, units, recode) * 2f32.powi(top - 20)
    }
}

/// For `f32` products, with the codes as they are stored.
pub(super) struct ExactFp8;

impl Operands for ExactFp8 {
    type Product = Floats;
    const VECTORS: usize = 4;
    const UNIT_BYTES: usize = VECTOR_BYTES;
    const TILE_TOKENS: [usize; 2] = [0, 0];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let codes = s.shr_i32(unsafe { unit.read(0) }, 8 * BYTE_OF[index]);
        s.or(magnitude(s, codes), s.and(s.shl_i32(codes, 24), s.splat_i32(i32::MIN)))
    }
}

impl Code for ExactFp8 {
    const SPAN: usize = SPAN;

    fn pack(row: &CodedRow, columns: Range<usize>, lane: usize, units: &mut [u8]) -> f32 {
        pack(row, columns, lane, units, |code| code)
    }
}
