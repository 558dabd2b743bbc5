//! Q4 for processors that multiply bytes only into 16 bits.
//!
//! The unit is Q4's, in the order of [`PairedBytes`], so each half of a lane sums one group. A single multiplication
//! then applies both steps, widens the sums and adds them.

use super::Format;
use super::q4::{self, WORDS};
use crate::backend::cpu::operands::{Cursor, Operands, Place};
use crate::backend::cpu::product::PairedBytes;
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES, unrolled};

/// Unless `IS_PACKED`, a unit is a vector for each word's codes, one for the steps and one for the floors.
pub(super) struct Paired<const IS_PACKED: bool = true>;

impl<const IS_PACKED: bool> Paired<IS_PACKED> {
    /// # Safety
    /// As for [`q4::codes`].
    #[inline(always)]
    unsafe fn codes<S: Simd>(s: S, unit: Cursor, word: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { if IS_PACKED { q4::codes(s, unit, word) } else { unit.read(word * VECTOR_BYTES) } }
    }

    /// # Safety
    /// As for [`q4::grids`].
    #[inline(always)]
    unsafe fn grids<S: Simd>(s: S, unit: Cursor) -> [S::V; 2] {
        // SAFETY: the caller's promise.
        unsafe { if IS_PACKED { q4::grids(s, unit) } else { unit.read(WORDS * VECTOR_BYTES) } }
    }
}

impl<const IS_PACKED: bool> Operands for Paired<IS_PACKED> {
    type Product = PairedBytes;
    const VECTORS: usize = WORDS;
    const UNIT_BYTES: usize = if IS_PACKED { q4::UNIT_BYTES } else { (WORDS + 2) * VECTOR_BYTES };
    const TILE_TOKENS: [usize; 2] = [4, 4];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let ([steps, floors], codes) = unsafe { (Self::grids(s, unit), Self::codes(s, unit, index)) };
        q4::bytes(s, codes, steps, s.or(floors, s.shl_i16(floors, 8)))
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(s: S, sums: &mut [[S::V; P]; T], at: Place<P, T>) {
        // SAFETY: the caller's promise covers every read.
        unsafe {
            for p in 0..P {
                let mut narrow = [s.zero(); T];
                unrolled!(word < 16, {
                    at.fetch::<Self>(p, word);
                    let codes = Self::codes(s, at.units[p], word);
                    for t in 0..T {
                        let earlier = (word > 0).then_some(narrow[t]);
                        narrow[t] = s.dot_byte_pairs(earlier, codes, at.word::<S, Self>(s, t, word));
                    }
                });
                let [steps, floors] = Self::grids(s, at.units[p]);
                for t in 0..T {
                    let sum = s.dot_halves(sums[t][p], narrow[t], steps);
                    sums[t][p] = q4::add_floors(s, sum, floors, at.records[t], at.number);
                }
            }
        }
    }
}

impl Format for Paired {
    type Wide = Paired<false>;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        q4::Q4::scale(s, columns)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        q4::encode::<S, PairedBytes>(s, columns, unit);
    }

    #[inline(always)]
    unsafe fn widen<S: Simd>(s: S, unit: Cursor, wide: &mut [u8]) {
        // SAFETY: the caller's promise.
        unsafe {
            unrolled!(word < 16, {
                s.store(q4::codes(s, unit, word), &mut wide[word * VECTOR_BYTES..]);
            });
            s.store(q4::grids(s, unit), &mut wide[WORDS * VECTOR_BYTES..]);
        }
    }
}
