//! Q8: a byte for each weight, and a scale for each row and block.

use super::{Format, join, peak_scale};
use crate::backend::cpu::operands::{Cursor, Operands, Plain};
use crate::backend::cpu::product::{Bytes, ShortHalves};
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES, unrolled};

/// A format whose unit is one vector: a byte for each of four inputs.
pub(super) trait ByteFormat: Format {
    /// The input that each byte of a lane belongs to.
    const INPUTS: [usize; 4];
    /// What a byte's lowest bit is worth.
    const STEP: f32;
    /// What is added to a byte once it is rounded. It is even.
    const OFFSET: i32;

    /// The byte that would be exactly right, but for the offset. A pair's second is chosen after its `first`.
    fn ideal_byte<S: Simd>(s: S, weights: S::V, first: S::V) -> S::V;

    fn operand<S: Simd>(s: S, bytes: S::V, index: usize) -> S::V;
}

#[inline(always)]
fn encode<S: Simd, F: ByteFormat>(s: S, columns: &[S::V], unit: &mut [u8]) {
    let mut bytes = [s.zero(); 4];
    unrolled!(byte < 4, {
        let first = if byte % 2 == 0 { s.zero() } else { bytes[byte & 2] };
        let ideal = F::ideal_byte(s, columns[F::INPUTS[byte]], first);
        bytes[byte] = s.add_i32(s.round_to_i32(ideal), s.splat_i32(F::OFFSET));
    });
    s.store(join(s, bytes), unit);
}

/// For byte products.
impl Format for Plain<Bytes> {
    type Wide = Self;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        peak_scale(s, columns, 127.0)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        encode::<S, Self>(s, columns, unit);
    }
}

impl ByteFormat for Plain<Bytes> {
    const INPUTS: [usize; 4] = [0, 1, 2, 3];
    const STEP: f32 = 1.0;
    const OFFSET: i32 = 128;

    #[inline(always)]
    fn ideal_byte<S: Simd>(_: S, weights: S::V, _: S::V) -> S::V {
        weights
    }

    #[inline(always)]
    fn operand<S: Simd>(_: S, bytes: S::V, _: usize) -> S::V {
        bytes
    }
}

/// For 16-bit products. A pair of bytes, as it lies, is the second one's weight: the first only moves the grid that it
/// is rounded to. One shift gives the first one's.
pub(super) struct Overlaid;

impl Operands for Overlaid {
    type Product = ShortHalves;
    const VECTORS: usize = 2;
    const UNIT_BYTES: usize = VECTOR_BYTES;
    const TILE_TOKENS: [usize; 2] = [4, 4];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        Self::operand(s, unsafe { unit.read(0) }, index)
    }
}

impl Format for Overlaid {
    type Wide = Plain<ShortHalves>;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        peak_scale(s, columns, 127.0 * Self::STEP)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        encode::<S, Self>(s, columns, unit);
    }
}

impl ByteFormat for Overlaid {
    const INPUTS: [usize; 4] = [0, 2, 1, 3];
    const STEP: f32 = 256.0;
    const OFFSET: i32 = 0;

    #[inline(always)]
    fn ideal_byte<S: Simd>(s: S, weights: S::V, first: S::V) -> S::V {
        s.mul(s.sub(weights, s.i32_to_f32(s.and(first, s.splat_i32(0xff)))), s.splat(1.0 / Self::STEP))
    }

    #[inline(always)]
    fn operand<S: Simd>(s: S, bytes: S::V, index: usize) -> S::V {
        s.shl_i16(bytes, 8 - 8 * index)
    }
}
