//! Q4: the byte of a Q8 weight is `code * step + floor`, with a 4-bit code, and a step and floor for every group of
//! 32 consecutive weights.
//!
//! A unit is two groups: eight vectors of codes, each giving a word from its low nibbles and the next from its high
//! nibbles; then the byte of each row's and group's grid.

use std::mem::offset_of;

use super::grid::{Grid, steps_and_floors};
use super::{Format, join};
use crate::backend::cpu::operands::{Cursor, Operands, Place, Plain, accumulate_vectors};
use crate::backend::cpu::product::{Bytes, GRAIN, GROUP, Header, Product};
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES, unrolled};

const GROUP_WORDS: usize = GROUP / 4;
pub(super) const WORDS: usize = 2 * GROUP_WORDS;
pub const CODE_BYTES: usize = WORDS / 2 * VECTOR_BYTES;
pub const UNIT_BYTES: usize = CODE_BYTES + VECTOR_BYTES / 2;

/// A word's codes, one to a byte.
///
/// # Safety
/// `unit` must point to a whole unit, and `word` be below [`WORDS`].
#[inline(always)]
pub(super) unsafe fn codes<S: Simd>(s: S, unit: Cursor, word: usize) -> S::V {
    // SAFETY: the caller's promise.
    s.and(s.shr_i16(unsafe { unit.read(word / 2 * VECTOR_BYTES) }, word % 2 * 4), s.splat_i16(0x0f0f))
}

/// The steps and the floors, with the two groups in the two halves of each lane.
///
/// # Safety
/// `unit` must point to a whole unit.
#[inline(always)]
pub(super) unsafe fn grids<S: Simd>(s: S, unit: Cursor) -> [S::V; 2] {
    // SAFETY: the caller's promise.
    steps_and_floors(s, s.widen_u8_to_i16(unsafe { unit.read(CODE_BYTES) }))
}

/// The weights that `codes` stand for, given a step for each half of a lane and a floor for each byte.
#[inline(always)]
pub(super) fn bytes<S: Simd>(s: S, codes: S::V, steps: S::V, floors: S::V) -> S::V {
    // No byte passes 255, so the two bytes of a 16-bit lane do not disturb each other.
    s.add_i16(s.mul_i16(codes, steps), floors)
}

/// Adds each group's floor times the sum of its inputs.
///
/// # Safety
/// `record` must point to a header, and `unit` lie within a block.
#[inline(always)]
pub(super) unsafe fn add_floors<S: Simd>(s: S, sum: S::V, floors: S::V, record: Cursor, unit: usize) -> S::V {
    // SAFETY: the caller's promise.
    s.dot_halves(sum, floors, s.splat_i32(unsafe { record.read(offset_of!(Header, group_sums) + 4 * unit) }))
}

/// Writes a unit, with its codes where `P` has their inputs.
#[inline(always)]
pub(super) fn encode<S: Simd, P: Product>(s: S, columns: &[S::V], unit: &mut [u8]) {
    let (mut nibbles, mut grids) = ([[s.zero(); 8]; WORDS / 2], s.zero());
    for (group, columns) in columns[..GRAIN].as_chunks::<GROUP>().0.iter().enumerate() {
        let grid = Grid::fit(s, columns);
        for (index, &column) in columns.iter().enumerate() {
            let (word, byte) = P::place(group * GROUP + index);
            nibbles[word / 2][2 * byte + word % 2] = s.round_to_i32(grid.nearest(s, column).0);
        }
        grids = s.or(grids, s.shl_i32(grid.byte(s), 8 * group));
    }
    for (index, nibbles) in nibbles.into_iter().enumerate() {
        s.store(join(s, nibbles), &mut unit[index * VECTOR_BYTES..]);
    }
    s.store(s.narrow_i32_to_i16(s.shr_i32(s.shl_i32(grids, 16), 16)), &mut unit[CODE_BYTES..]);
}

/// One half of each lane, in both.
#[inline(always)]
fn spread_half<S: Simd>(s: S, halves: S::V, half: usize) -> S::V {
    let low = s.and(s.shr_i32(halves, 16 * half), s.splat_i32(0xffff));
    s.or(low, s.shl_i32(low, 16))
}

pub(super) struct Q4;

impl Q4 {
    /// A group's step in each half of a lane, and its floor in each byte.
    ///
    /// # Safety
    /// `unit` must point to a whole unit.
    #[inline(always)]
    unsafe fn grid<S: Simd>(s: S, unit: Cursor, group: usize) -> [S::V; 2] {
        // SAFETY: the caller's promise.
        let [steps, floors] = unsafe { grids(s, unit) };
        [spread_half(s, steps, group), spread_half(s, s.or(floors, s.shl_i16(floors, 8)), group)]
    }

    /// For one token, scaling a group's sum is half the work of scaling its codes.
    ///
    /// # Safety
    /// As for [`Operands::accumulate`].
    #[inline(always)]
    unsafe fn accumulate_one<S: Simd, const T: usize>(s: S, mut sum: S::V, at: Place<1, T>) -> S::V {
        let weights = at.units[0];
        // SAFETY: the caller's promise covers every read.
        unsafe {
            let mut groups = [s.zero(); 2];
            unrolled!(group < 2, {
                // The high nibbles stay where they are, so their sum is 16 times too large.
                let (mut low, mut high) = (s.zero(), s.zero());
                unrolled!(index < 4, {
                    let word = group * GROUP_WORDS + 2 * index;
                    at.fetch::<Self>(0, word);
                    at.fetch::<Self>(0, word + 1);
                    let pair = weights.read(word / 2 * VECTOR_BYTES);
                    low = s.dot_bytes(low, s.and(pair, s.splat_i16(0x0f0f)), at.word::<S, Self>(s, 0, word));
                    high = s.dot_bytes(high, s.and(pair, s.splat_i16(!0x0f0f)), at.word::<S, Self>(s, 0, word + 1));
                });
                groups[group] = s.add_i32(low, s.shr_i32(high, 4));
            });
            let [steps, floors] = grids(s, weights);
            unrolled!(group < 2, {
                let step = s.and(s.shr_i32(steps, 16 * group), s.splat_i32(0xffff));
                sum = s.add_i32(sum, s.mul_i32(groups[group], step));
            });
            add_floors(s, sum, floors, at.records[0], at.number)
        }
    }
}

impl Operands for Q4 {
    type Product = Bytes;
    const VECTORS: usize = WORDS;
    const UNIT_BYTES: usize = UNIT_BYTES;
    const TILE_TOKENS: [usize; 2] = [4, 8];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let ([step, floor], codes) = unsafe { (Self::grid(s, unit, index / GROUP_WORDS), codes(s, unit, index)) };
        bytes(s, codes, step, floor)
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(s: S, sums: &mut [[S::V; P]; T], at: Place<P, T>) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { T == 1 && S::BYTE_BIAS == 0 } {
                for p in 0..P {
                    sums[0][p] = Self::accumulate_one(s, sums[0][p], at.panel(p));
                }
            } else {
                accumulate_vectors::<S, Self, P, T>(s, sums, at);
            }
        }
    }
}

impl Format for Q4 {
    type Wide = Plain<Bytes>;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        Plain::<Bytes>::scale(s, columns)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        encode::<S, Bytes>(s, columns, unit);
    }

    #[inline(always)]
    unsafe fn widen<S: Simd>(s: S, unit: Cursor, wide: &mut [u8]) {
        unrolled!(group < 2, {
            // SAFETY: the caller's promise.
            let [step, floor] = unsafe { Self::grid(s, unit, group) };
            unrolled!(index < 8, {
                let word = group * GROUP_WORDS + index;
                // SAFETY: the caller's promise.
                s.store(bytes(s, unsafe { codes(s, unit, word) }, step, floor), &mut wide[word * VECTOR_BYTES..]);
            });
        });
    }
}
