//! Small `f32` kernels. Each sum has one fixed order, whoever computes it.

use crate::backend::cpu::simd::math::sum_lanes;
use crate::backend::cpu::simd::{LANES, Simd};

/// Heads that are worked on together, one to a lane of two vectors.
pub(super) const TEAM: usize = 2 * LANES;
/// [`combine`] makes rows in multiples of this.
pub(super) const ROW_GRAIN: usize = 8;

/// A value for each head of a team.
pub(super) type Line = [[f32; LANES]; 2];

/// `out += weight * values`
pub(super) fn add_scaled<S: Simd>(s: S, out: &mut [f32], weight: f32, values: &[f32]) {
    s.enable(
        #[inline(always)]
        || out.iter_mut().zip(values).for_each(|(out, value)| *out += weight * value),
    );
}

pub(super) fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let tail: f32 = a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum();
    s.enable(
        #[inline(always)]
        || {
            let (mut even, mut odd) = (s.zero(), s.zero());
            for (a, b) in a.iter().zip(b) {
                (even, odd) = (odd, s.mul_add(s.load(a), s.load(b), even));
            }
            s.first::<f32>(sum_lanes(s, s.add(even, odd))) + tail
        },
    )
}

/// Writes one head's values, times `scale`, down its lane of `lines`.
pub(super) fn set_lane(lines: &mut [Line], head: usize, values: &[f32], scale: f32) {
    lines.iter_mut().zip(values).for_each(|(line, value)| line[head / LANES][head % LANES] = value * scale);
}

/// A matrix whose entry `(row, index)` is `values[row * row_stride + index * stride]`.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub stride: usize,
}

/// `out[row] = kept * out[row] + Σ weights(row, index) * lines[index]`. Without `kept`, `out` is only written.
pub(super) fn combine<S: Simd>(s: S, weights: Strided, lines: &[Line], kept: Option<&Line>, out: &mut [Line]) {
    let Some((last_row, last)) = out.len().checked_sub(1).zip(lines.len().checked_sub(1)) else { return };
    assert!(out.len().is_multiple_of(ROW_GRAIN));
    assert!(last_row * weights.row_stride + last * weights.stride < weights.values.len());
    s.enable(
        #[inline(always)]
        || {
            if const { S::MANY_REGISTERS } {
                // SAFETY: the last entry was checked above.
                unsafe { combine_tiles::<S, ROW_GRAIN>(s, weights, lines, kept, out) }
            } else {
                // SAFETY: the last entry was checked above.
                unsafe { combine_tiles::<S, 2>(s, weights, lines, kept, out) }
            }
        },
    );
}

/// # Safety
/// `weights` must have an entry for each row of `out` and each of `lines`.
#[inline(always)]
unsafe fn combine_tiles<S: Simd, const ROWS: usize>(
    s: S,
    Strided { values, row_stride, stride }: Strided,
    lines: &[Line],
    kept: Option<&Line>,
    out: &mut [Line],
) {
    for (tile, out) in out.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        let mut sums = [[s.zero(); 2]; ROWS];
        if let Some(kept) = kept {
            for row in 0..ROWS {
                sums[row] =
                    [s.mul(s.load(&out[row][0]), s.load(&kept[0])), s.mul(s.load(&out[row][1]), s.load(&kept[1]))];
            }
        }
        for (index, line) in lines.iter().enumerate() {
            let line = [s.load(&line[0]), s.load(&line[1])];
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                let weight =
                    s.splat(unsafe { *values.get_unchecked((tile * ROWS + row) * row_stride + index * stride) });
                *sums = [s.mul_add(weight, line[0], sums[0]), s.mul_add(weight, line[1], sums[1])];
            }
        }
        for row in 0..ROWS {
            s.store(sums[row], &mut out[row]);
        }
    }
}
