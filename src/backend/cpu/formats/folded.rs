//! Q8 in seven bits a weight, for the matrices that mind it least.
//!
//! Of eight vectors of bytes, seven are stored, and are used as they lie. The eighth is their sum in 16-bit lanes,
//! doubled after each. Rounding a stored byte to an odd or an even value thus sets one bit of it.

use super::{Format, join, peak_scale};
use crate::backend::cpu::operands::{Cursor, Operands, Place, Plain};
use crate::backend::cpu::product::Bytes;
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES, unrolled};

const STORED: usize = 7;

pub(super) struct Folded;

impl Folded {
    /// Vector `index` of a unit that is read in order. `eighth` starts as zeros.
    ///
    /// # Safety
    /// As for [`Operands::vector`].
    #[inline(always)]
    pub unsafe fn next<S: Simd>(s: S, unit: Cursor, index: usize, eighth: &mut S::V) -> S::V {
        if index == STORED {
            return *eighth;
        }
        // SAFETY: the caller's promise.
        let stored = unsafe { unit.read(index * VECTOR_BYTES) };
        *eighth = s.shl_i16(s.add_i16(*eighth, stored), 1);
        stored
    }
}

impl Operands for Folded {
    type Product = Bytes;
    const VECTORS: usize = STORED + 1;
    const UNIT_BYTES: usize = STORED * VECTOR_BYTES;
    const TILE_TOKENS: [usize; 2] = [4, 4];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        let mut eighth = s.zero();
        // SAFETY: the caller's promise.
        unsafe {
            if index == STORED {
                unrolled!(earlier < 7, {
                    Self::next(s, unit, earlier, &mut eighth);
                });
            }
            Self::next(s, unit, index, &mut eighth)
        }
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(s: S, sums: &mut [[S::V; P]; T], at: Place<P, T>) {
        let mut eighths = [s.zero(); P];
        unrolled!(index < 8, {
            let mut weights = [s.zero(); P];
            for p in 0..P {
                at.fetch::<Self>(p, index);
                // SAFETY: the caller's promise.
                weights[p] = unsafe { Self::next(s, at.units[p], index, &mut eighths[p]) };
            }
            for t in 0..T {
                for p in 0..P {
                    // SAFETY: the caller's promise.
                    sums[t][p] = unsafe { at.add_product::<S, Self>(s, sums[t][p], weights[p], t, index) };
                }
            }
        });
    }
}

impl Format for Folded {
    type Wide = Plain<Bytes>;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        peak_scale(s, columns, 126.0)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        let mut stored = [[s.zero(); 4]; STORED];
        unrolled!(pair < 2, {
            let mut sum = s.zero();
            for within in 0..2 {
                let (byte, lowest) = (2 * pair + within, 8 * within);
                // No stored byte can change the lowest bit.
                let eighth = nearest(s, columns[4 * STORED + byte], s.shr_i32(sum, lowest));
                for bit in 1..=STORED {
                    let parity = s.add_i32(s.shr_i32(eighth, bit), s.shr_i32(sum, lowest + bit));
                    let chosen = nearest(s, columns[4 * (STORED - bit) + byte], parity);
                    (stored[STORED - bit][byte], sum) = (chosen, s.add_i32(sum, s.shl_i32(chosen, lowest + bit)));
                }
            }
        });
        for (index, bytes) in stored.into_iter().enumerate() {
            s.store(join(s, bytes), &mut unit[index * VECTOR_BYTES..]);
        }
    }
}

/// The best byte that has the same lowest bit as the integer `parity`.
#[inline(always)]
fn nearest<S: Simd>(s: S, weights: S::V, parity: S::V) -> S::V {
    let parity = s.and(parity, s.splat_i32(1));
    let half = s.round_to_i32(s.mul(s.sub(weights, s.i32_to_f32(parity)), s.splat(0.5)));
    s.add_i32(s.or(s.shl_i32(half, 1), parity), s.splat_i32(128))
}
