//! Stored weights as 16-bit integers, with a scale for each row and block.

use super::{Format, join, length, peak_scale};
use crate::backend::cpu::operands::{Cursor, Operands, Plain};
use crate::backend::cpu::product::{Halves, TINY};
use crate::backend::cpu::simd::math::abs;
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES, unrolled};

/// The most that a row of weights may measure within a block.
const WEIGHT_LENGTH: f32 = 32_000.0;

/// The least power of two that is at least `floor`, and keeps each row's length within bounds. Dividing by it is exact,
/// so all but the smallest weights keep every bit.
#[inline(always)]
fn length_scale<S: Simd>(s: S, columns: &[S::V], floor: S::V) -> S::V {
    const FRACTION: i32 = (1 << 23) - 1;
    let least = s.max(floor, s.mul(s.max(s.splat(TINY), length(s, columns)), s.splat(1.0 / WEIGHT_LENGTH)));
    s.and(s.add_i32(least, s.splat_i32(FRACTION)), s.splat_i32(!FRACTION))
}

/// F16 weights as 16-bit integers.
impl Format for Plain<Halves> {
    type Wide = Self;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        length_scale(s, columns, s.zero())
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        s.store(join(s, [s.round_to_i32(columns[0]), s.round_to_i32(columns[1])]), unit);
    }
}

/// BF16 weights as 16-bit integers, which are kept without loss in 12 bits.
///
/// Such an integer has at most eight significant bits, so it is a byte times one of [`POWERS`]. A unit is a vector of
/// 4-bit indices, and then the two vectors of bytes that its low and its high nibbles belong to.
pub(super) struct Bf12;

const POWERS: [[i8; 16]; 4] = [[0, 1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64]; 4];

impl Bf12 {
    const LARGEST: f32 = 255.0 * 64.0;

    /// The byte, and the index of its power.
    #[inline(always)]
    fn split<S: Simd>(s: S, column: S::V) -> (S::V, S::V) {
        let magnitude = s.i32_to_f32(s.round_to_i32(abs(s, column)));
        let shift = s.max_i32(s.add_i32(s.shr_i32(magnitude, 23), s.splat_i32(-127 - 7)), s.zero());
        // The exponent field of 2^-shift is 127 - shift.
        let inverse_power = s.shl_i32(s.add_i32(s.mul_i32(shift, s.splat_i32(-1)), s.splat_i32(127)), 23);
        let sign = s.and(s.shr_i32(column, 31), s.splat_i32(8));
        (s.round_to_i32(s.mul(magnitude, inverse_power)), s.or(sign, s.add_i32(shift, s.splat_i32(1))))
    }
}

impl Operands for Bf12 {
    type Product = Halves;
    const VECTORS: usize = 4;
    const UNIT_BYTES: usize = 3 * VECTOR_BYTES;
    const TILE_TOKENS: [usize; 2] = [4, 8];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let (indices, bytes) = unsafe { (unit.read(0), unit.read((1 + index / 2) * VECTOR_BYTES)) };
        // With a zero beside it, a power picks one byte of each pair, widens it and multiplies it, all at once.
        let indices = s.and(s.shr_i16(indices, index / 2 * 4), s.splat_i16(0xf << (index % 2 * 8)));
        s.dot_byte_pairs(None, bytes, s.look_up_bytes(s.load(&POWERS), indices))
    }
}

impl Format for Bf12 {
    type Wide = Plain<Halves>;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        length_scale(s, columns, peak_scale(s, columns, Self::LARGEST))
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        let mut indices = [s.zero(); 8];
        unrolled!(part < 2, {
            let mut bytes = [s.zero(); 4];
            unrolled!(byte < 4, {
                (bytes[byte], indices[2 * byte + part]) = Self::split(s, columns[4 * part + [0, 2, 1, 3][byte]]);
            });
            s.store(join(s, bytes), &mut unit[(1 + part) * VECTOR_BYTES..]);
        });
        s.store(join(s, indices), unit);
    }
}
