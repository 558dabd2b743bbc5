//! Q4: the byte of a Q8 weight is `code * step + floor`, with a 4-bit code, and a step and floor for every 32 weights.
//!
//! A unit is 64 inputs: eight vectors of codes (low nibbles, then high nibbles), and a byte for each row and group,
//! `floor / 4 << 3 | step - 8`. The first group is the first halves of the 16 words, the second group the second
//! halves. Each group thus has a 16-bit lane to itself, and its step is applied by one 16-bit multiplication.

use std::mem::offset_of;

use super::{Format, join, peak_scale};
use crate::backend::cpu::product::{Bytes, GRAIN, HEADER_BYTES, Header};
use crate::backend::cpu::simd::math::{clamp, round};
use crate::backend::cpu::simd::{Simd, VECTOR_BYTES, unrolled};
use crate::backend::cpu::tile::{Cursor, Operands, Plain};

const WORDS: usize = GRAIN / 4;
const CODE_BYTES: usize = WORDS / 2 * VECTOR_BYTES;
const UNIT_BYTES: usize = CODE_BYTES + VECTOR_BYTES / 2;
const GROUP: usize = GRAIN / 2;
const FLOOR_UNIT: f32 = 4.0;
const LEAST_STEP: i16 = 8;

/// # Safety
/// `unit` must point to a whole unit, and `word` be below `WORDS`.
#[inline(always)]
unsafe fn codes<S: Simd>(s: S, unit: Cursor, word: usize) -> S::V {
    // SAFETY: the caller's promise.
    let pair = unsafe { unit.read(word / 2 * VECTOR_BYTES) };
    s.and(s.shr_i16(pair, word % 2 * 4), s.splat_i16(0x0f0f))
}

/// Each group's step and floor, in its 16-bit lane.
///
/// # Safety
/// `unit` must point to a whole unit.
#[inline(always)]
unsafe fn grid<S: Simd>(s: S, unit: Cursor) -> (S::V, S::V) {
    // SAFETY: the caller's promise.
    let both = s.widen_u8_to_i16(unsafe { unit.read(CODE_BYTES) });
    (s.or(s.and(both, s.splat_i16(7)), s.splat_i16(LEAST_STEP)), s.and(s.shr_i16(both, 1), s.splat_i16(0x7c)))
}

/// The code nearest to each byte value, as `f32`, and how far off it is, in steps.
#[inline(always)]
fn nearest<S: Simd>(s: S, value: S::V, inverse_step: S::V, floor: S::V) -> (S::V, S::V) {
    let exact = s.mul(s.sub(value, floor), inverse_step);
    let code = round(s, clamp(s, exact, 0.0, 15.0));
    (code, s.sub(exact, code))
}

/// The step and floor with the least squared error, among those near the group's range.
#[inline(always)]
fn fit<S: Simd>(s: S, values: &[S::V; GROUP]) -> (S::V, S::V) {
    let (mut low, mut high) = (s.splat(31.0 * FLOOR_UNIT), s.zero());
    for &value in values {
        (low, high) = (s.min(low, value), s.max(high, value));
    }
    let (range, middle) = (s.sub(high, low), s.mul(s.add(high, low), s.splat(0.5)));
    let (mut least_error, mut best_step, mut best_floor) = (s.splat(f32::INFINITY), s.splat(15.0), s.zero());
    for step_offset in [-1.5, -0.5, 0.5] {
        let step =
            round(s, clamp(s, s.mul_add(range, s.splat(1.0 / 15.0), s.splat(step_offset)), LEAST_STEP.into(), 15.0));
        let inverse_step = s.div(s.splat(1.0), step);
        let centred = s.mul(s.mul_add(step, s.splat(-7.5), middle), s.splat(1.0 / FLOOR_UNIT));
        // The top code must still fit a byte. The offset makes rounding go down.
        let highest = round(s, s.mul_add(step, s.splat(-15.0 / FLOOR_UNIT), s.splat(255.0 / FLOOR_UNIT - 0.45)));
        for floor_offset in [-1.5, -0.5, 0.5, 1.5] {
            let units = s.min(highest, round(s, clamp(s, s.add(centred, s.splat(floor_offset)), 0.0, 31.0)));
            let floor = s.mul(units, s.splat(FLOOR_UNIT));
            let mut error = s.zero();
            for &value in values {
                let (_, miss) = nearest(s, value, inverse_step, floor);
                error = s.mul_add(miss, miss, error);
            }
            let error = s.mul(error, s.mul(step, step));
            best_step = s.select_less(error, least_error, step, best_step);
            best_floor = s.select_less(error, least_error, floor, best_floor);
            least_error = s.min(error, least_error);
        }
    }
    (best_step, best_floor)
}

/// Q4 that decodes to bytes.
pub(super) struct Q4;

impl Operands for Q4 {
    type Product = Bytes<false>;
    const VECTORS: usize = WORDS;
    const UNIT_BYTES: usize = UNIT_BYTES;
    const TILE_TOKENS: [usize; 2] = [2, 4];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let (codes, (step, floor)) = unsafe { (codes(s, unit, index), grid(s, unit)) };
        // No byte passes 255, so the two bytes of a 16-bit lane do not disturb each other.
        s.add_i16(s.mul_i16(codes, step), s.or(floor, s.shl_i16(floor, 8)))
    }
}

impl Format for Q4 {
    type Wide = Plain<Bytes<false>>;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        peak_scale(s, columns, 127.0)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        // The nibbles of each stored vector's words, lowest first, and each row's two grid bytes.
        let mut nibbles = [[s.zero(); 8]; WORDS / 2];
        let mut grids = s.zero();
        for group in 0..2 {
            let mut values = [s.zero(); GROUP];
            for (index, value) in values.iter_mut().enumerate() {
                *value = s.add(columns[index / 2 * 4 + group * 2 + index % 2], s.splat(128.0));
            }
            let (step, floor) = fit(s, &values);
            let inverse_step = s.div(s.splat(1.0), step);
            for (index, &value) in values.iter().enumerate() {
                let (word, byte) = (index / 2, group * 2 + index % 2);
                nibbles[word / 2][2 * byte + word % 2] = s.round_to_i32(nearest(s, value, inverse_step, floor).0);
            }
            let grid = s.mul_add(floor, s.splat(8.0 / FLOOR_UNIT), s.sub(step, s.splat(LEAST_STEP.into())));
            grids = s.or(grids, s.shl_i32(s.round_to_i32(grid), 8 * group));
        }
        for (index, nibbles) in nibbles.into_iter().enumerate() {
            s.store(join(s, nibbles), &mut unit[index * VECTOR_BYTES..]);
        }
        s.store(s.narrow_i32_to_i16(s.shr_i32(s.shl_i32(grids, 16), 16)), &mut unit[CODE_BYTES..]);
    }
}

/// The same bytes for processors that multiply bytes only into 16 bits. Codes are small enough to be summed there
/// across half a group; the step then rides on the multiplication that widens the sum.
pub(super) struct Grouped<const UNPACKED: bool>;

pub(super) type GroupedQ4 = Grouped<false>;

impl<const UNPACKED: bool> Grouped<UNPACKED> {
    /// # Safety
    /// `unit` must point to a whole unit, and `word` be below `WORDS`.
    #[inline(always)]
    unsafe fn codes<S: Simd>(s: S, unit: Cursor, word: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { if UNPACKED { unit.read(word * VECTOR_BYTES) } else { codes(s, unit, word) } }
    }

    /// Each group's step, and its floor as a signed weight.
    ///
    /// # Safety
    /// `unit` must point to a whole unit.
    #[inline(always)]
    unsafe fn grid<S: Simd>(s: S, unit: Cursor) -> [S::V; 2] {
        if UNPACKED {
            // SAFETY: the caller's promise.
            return unsafe { [unit.read(WORDS * VECTOR_BYTES), unit.read((WORDS + 1) * VECTOR_BYTES)] };
        }
        // SAFETY: the caller's promise.
        let (step, floor) = unsafe { grid(s, unit) };
        [step, s.add_i16(floor, s.splat_i16(-128))]
    }
}

impl<const UNPACKED: bool> Operands for Grouped<UNPACKED> {
    type Product = Bytes<true>;
    const VECTORS: usize = WORDS;
    const UNIT_BYTES: usize = if UNPACKED { (WORDS + 2) * VECTOR_BYTES } else { UNIT_BYTES };
    const TILE_TOKENS: [usize; 2] = [4, 4];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        let (codes, [step, floor]) = unsafe { (Self::codes(s, unit, index), Self::grid(s, unit)) };
        s.add_i16(s.mul_i16(codes, step), s.mul_i16(s.add_i16(floor, s.splat_i16(128)), s.splat_i16(0x0101)))
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(
        s: S,
        sums: &mut [[S::V; P]; T],
        panels: [Cursor; P],
        records: [Cursor; T],
        unit: usize,
    ) {
        for p in 0..P {
            let weights = panels[p].at(unit * Self::UNIT_BYTES);
            // SAFETY: the caller's promise.
            let [step, floor] = unsafe { Self::grid(s, weights) };
            unrolled!(half < 2, {
                let mut narrow = [s.zero(); T];
                unrolled!(index < 8, {
                    let word = half * WORDS / 2 + index;
                    // SAFETY: the caller's promise.
                    let codes = unsafe { Self::codes(s, weights, word) };
                    for t in 0..T {
                        // SAFETY: the caller's promise.
                        let inputs = s.splat_i32(unsafe { records[t].read(HEADER_BYTES + 4 * (unit * WORDS + word)) });
                        narrow[t] = s.dot_byte_pairs(narrow[t], codes, inputs);
                    }
                });
                for t in 0..T {
                    sums[t][p] = s.dot_halves(sums[t][p], narrow[t], step);
                }
            });
            for t in 0..T {
                // SAFETY: a record starts with its header, which has sums for all units of a block.
                let input_sums = s.splat_i32(unsafe { records[t].read(offset_of!(Header, group_sums) + 4 * unit) });
                sums[t][p] = s.dot_halves(sums[t][p], input_sums, floor);
            }
        }
    }
}

impl Format for GroupedQ4 {
    type Wide = Grouped<true>;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        Q4::scale(s, columns)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        Q4::encode(s, columns, unit);
    }

    #[inline(always)]
    unsafe fn widen<S: Simd>(s: S, unit: Cursor, wide: &mut [u8]) {
        // SAFETY: the caller's promise.
        unrolled!(word < 16, {
            s.store(unsafe { Self::codes(s, unit, word) }, &mut wide[word * VECTOR_BYTES..]);
        });
        // SAFETY: the caller's promise.
        let [step, floor] = unsafe { Self::grid(s, unit) };
        s.store(step, &mut wide[WORDS * VECTOR_BYTES..]);
        s.store(floor, &mut wide[(WORDS + 1) * VECTOR_BYTES..]);
    }
}
