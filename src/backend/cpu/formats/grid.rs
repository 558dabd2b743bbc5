//! The step and floor of a group of Q4 weights: how they are chosen, and kept in a byte.

use crate::backend::cpu::product::GROUP;
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::simd::math::{clamp, round};

const FLOOR_UNIT: f32 = 4.0;
/// After the rotation, all groups of a block span a good part of its range.
const LEAST_STEP: i16 = 8;

/// The steps and the floors of grids whose bytes lie in 16-bit lanes.
#[inline(always)]
pub(super) fn steps_and_floors<S: Simd>(s: S, bytes: S::V) -> [S::V; 2] {
    [s.or(s.and(bytes, s.splat_i16(7)), s.splat_i16(LEAST_STEP)), s.and(s.shr_i16(bytes, 1), s.splat_i16(0x7c))]
}

/// The sixteen values that a group's codes stand for, in each row.
pub(super) struct Grid<S: Simd> {
    step: S::V,
    floor: S::V,
    inverse_step: S::V,
    /// The code of a weight of zero.
    zero: S::V,
}

impl<S: Simd> Grid<S> {
    #[inline(always)]
    fn new(s: S, step: S::V, floor: S::V) -> Self {
        let inverse_step = s.div(s.splat(1.0), step);
        Self { step, floor, inverse_step, zero: s.mul(s.sub(s.splat(128.0), floor), inverse_step) }
    }

    /// `floor / 4 << 3 | step - 8`
    #[inline(always)]
    pub fn byte(&self, s: S) -> S::V {
        let step = s.sub(self.step, s.splat(LEAST_STEP.into()));
        s.round_to_i32(s.mul_add(self.floor, s.splat(8.0 / FLOOR_UNIT), step))
    }

    /// The code nearest to each weight, as `f32`, and how far off it is, in steps.
    #[inline(always)]
    pub fn nearest(&self, s: S, weights: S::V) -> (S::V, S::V) {
        let exact = s.mul_add(weights, self.inverse_step, self.zero);
        let code = round(s, clamp(s, exact, 0.0, 15.0));
        (code, s.sub(exact, code))
    }

    /// The grid with the least squared error, among those near the group's range.
    #[inline(always)]
    pub fn fit(s: S, columns: &[S::V; GROUP]) -> Self {
        // No floor lies above zero, so the range takes it in.
        let (mut low, mut high) = (s.zero(), s.zero());
        for &column in columns {
            (low, high) = (s.min(low, column), s.max(high, column));
        }
        let (range, middle) = (s.sub(high, low), s.mul_add(s.add(high, low), s.splat(0.5), s.splat(128.0)));
        let (mut least_error, mut best_step, mut best_floor) = (s.splat(f32::INFINITY), s.splat(15.0), s.zero());
        for step_offset in [-1.5, -0.5, 0.5] {
            let step = s.mul_add(range, s.splat(1.0 / 15.0), s.splat(step_offset));
            let step = round(s, clamp(s, step, LEAST_STEP.into(), 15.0));
            let centred = s.mul(s.mul_add(step, s.splat(-7.5), middle), s.splat(1.0 / FLOOR_UNIT));
            // The top code must still fit a byte. The offset makes rounding go down.
            let highest = round(s, s.mul_add(step, s.splat(-15.0 / FLOOR_UNIT), s.splat(255.0 / FLOOR_UNIT - 0.45)));
            for floor_offset in [-1.5, -0.5, 0.5, 1.5] {
                let units = s.min(highest, round(s, clamp(s, s.add(centred, s.splat(floor_offset)), 0.0, 31.0)));
                let grid = Self::new(s, step, s.mul(units, s.splat(FLOOR_UNIT)));
                let mut errors = [s.zero(); 2];
                for &column in columns {
                    let (_, miss) = grid.nearest(s, column);
                    errors = [errors[1], s.mul_add(miss, miss, errors[0])];
                }
                let error = s.mul(s.add(errors[0], errors[1]), s.mul(step, step));
                best_step = s.select_less(error, least_error, step, best_step);
                best_floor = s.select_less(error, least_error, grid.floor, best_floor);
                least_error = s.min(error, least_error);
            }
        }
        Self::new(s, best_step, best_floor)
    }
}
