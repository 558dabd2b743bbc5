//! Q8 in seven bits a weight, for the matrices that mind it least.
//!
//! Of eight vectors of bytes, seven are stored, and are used as they lie. The eighth is their sum in 16-bit lanes,
//! doubled after each. Rounding a stored byte to an odd or an even value thus sets one bit of it.

use std::marker::PhantomData;

use super::q8::ByteFormat;
use super::{Format, join, peak_scale};
use crate::backend::cpu::operands::{Cursor, Operands, Place};
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES, unrolled};

const STORED: usize = 7;

pub(super) struct Folded<F>(PhantomData<F>);

impl<F: ByteFormat> Operands for Folded<F> {
    type Product = F::Product;
    const VECTORS: usize = (STORED + 1) * F::VECTORS;
    const UNIT_BYTES: usize = STORED * VECTOR_BYTES;
    const TILE_TOKENS: [usize; 2] = [4, 4];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        let mut bytes = s.zero();
        // SAFETY: the caller's promise.
        let stored = |number: usize| unsafe { unit.read(number * VECTOR_BYTES) };
        if index / F::VECTORS < STORED {
            bytes = stored(index / F::VECTORS);
        } else {
            unrolled!(number < 7, {
                bytes = gather(s, bytes, stored(number));
            });
        }
        F::operand(s, bytes, index % F::VECTORS)
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(s: S, sums: &mut [[S::V; P]; T], at: Place<P, T>) {
        let mut eighths = [s.zero(); P];
        unrolled!(number < 8, {
            let mut bytes = eighths;
            for p in (0..P).filter(|_| number < STORED) {
                at.fetch_line(p, number);
                // SAFETY: the caller's promise.
                bytes[p] = unsafe { at.units[p].read(number * VECTOR_BYTES) };
                eighths[p] = gather(s, eighths[p], bytes[p]);
            }
            unrolled!(index < F::VECTORS, 2, {
                for t in 0..T {
                    for p in 0..P {
                        let (weights, index) = (F::operand(s, bytes[p], index), number * F::VECTORS + index);
                        // SAFETY: the caller's promise.
                        sums[t][p] = unsafe { at.add_product::<S, Self>(s, sums[t][p], weights, t, index) };
                    }
                }
            });
        });
    }
}

impl<F: ByteFormat> Format for Folded<F> {
    type Wide = F::Wide;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        peak_scale(s, columns, 126.0 * F::STEP)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        let mut stored = [[s.zero(); 4]; STORED];
        unrolled!(pair < 2, {
            let mut sum = s.zero();
            unrolled!(within < 2, {
                let (byte, lowest) = (2 * pair + within, 8 * within);
                let column = |number: usize| columns[4 * number + F::INPUTS[byte]];
                // No stored byte can change the lowest bit.
                let eighth = nearest::<S, F>(s, column(STORED), sum, s.shr_i32(sum, lowest));
                for bit in 0..STORED {
                    let (number, shift) = (STORED - 1 - bit, lowest + bit + 1);
                    let parity = s.add_i32(s.shr_i32(eighth, bit + 1), s.shr_i32(sum, shift));
                    stored[number][byte] = nearest::<S, F>(s, column(number), stored[number][2 * pair], parity);
                    sum = s.add_i32(sum, s.shl_i32(s.and(stored[number][byte], s.splat_i32(0xff)), shift));
                }
            });
        });
        for (number, bytes) in stored.into_iter().enumerate() {
            s.store(join(s, bytes), &mut unit[number * VECTOR_BYTES..]);
        }
    }
}

/// Takes the next stored vector into the eighth.
#[inline(always)]
fn gather<S: Simd>(s: S, eighth: S::V, stored: S::V) -> S::V {
    s.shl_i16(s.add_i16(eighth, stored), 1)
}

/// The best byte that has the same lowest bit as the integer `parity`.
#[inline(always)]
fn nearest<S: Simd, F: ByteFormat>(s: S, weights: S::V, first: S::V, parity: S::V) -> S::V {
    let parity = s.and(parity, s.splat_i32(1));
    let half = s.mul(s.sub(F::ideal_byte(s, weights, first), s.i32_to_f32(parity)), s.splat(0.5));
    s.add_i32(s.or(s.shl_i32(s.round_to_i32(half), 1), parity), s.splat_i32(F::OFFSET))
}
