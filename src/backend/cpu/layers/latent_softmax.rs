//! Softmax-weighted sums of latents for a team of heads, built up a block of keys at a time.
//!
//! A *partial* is a line for each component of the sum, then the sum of the weights, then the largest score, which
//! all weights are relative to.

use super::lanes::{Line, ROW_GRAIN, Strided, combine};
use crate::backend::cpu::simd::math::exp;
use crate::backend::cpu::simd::{LANES, Simd};

pub(super) const BLOCK_KEYS: usize = 64;

pub(super) fn partial_lines(rank: usize) -> usize {
    rank.next_multiple_of(ROW_GRAIN) + 2
}

#[inline(always)]
fn split(partial: &mut [Line]) -> (&mut [Line], &mut [Line; 2]) {
    partial.split_last_chunk_mut().expect("a partial has a total and a peak")
}

/// Takes `count` keys into `partial`, or starts it with them. `keys` holds a whole block of rows, `stride` apart.
pub(super) fn absorb<S: Simd>(
    s: S,
    queries: &[Line],
    (keys, stride, count): (&[f32], usize, usize),
    is_first: bool,
    partial: &mut [Line],
) {
    let (mut scores, mut kept) = ([Line::default(); BLOCK_KEYS], Line::default());
    let by_key = Strided { values: keys, row_stride: stride, stride: 1 };
    combine(s, by_key, queries, None, &mut scores[..count.next_multiple_of(ROW_GRAIN)]);
    let (scores, (sums, [totals, peaks])) = (&mut scores[..count], split(partial));
    if is_first {
        (*totals, *peaks) = (Line::default(), [[f32::MIN; LANES]; 2]);
    }
    s.enable(
        #[inline(always)]
        || {
            for half in 0..2 {
                let earlier_peak = s.load(&peaks[half]);
                let mut peak = earlier_peak;
                for score in scores.iter() {
                    peak = s.max(s.load(&score[half]), peak);
                }
                let shrink = exp(s, s.sub(earlier_peak, peak));
                let mut total = s.mul(s.load(&totals[half]), shrink);
                for score in scores.iter_mut() {
                    let weight = exp(s, s.sub(s.load(&score[half]), peak));
                    total = s.add(total, weight);
                    s.store(weight, &mut score[half]);
                }
                s.store(shrink, &mut kept[half]);
                s.store(total, &mut totals[half]);
                s.store(peak, &mut peaks[half]);
            }
        },
    );
    let by_component = Strided { values: keys, row_stride: 1, stride };
    combine(s, by_component, scores, (!is_first).then_some(&kept), sums);
}

/// Takes in the partial of later keys.
pub(super) fn merge<S: Simd>(s: S, partial: &mut [Line], later: &[Line]) {
    let (sums, peaks) = partial.split_at_mut(partial.len() - 1);
    s.enable(
        #[inline(always)]
        || {
            for half in 0..2 {
                let (own_peak, later_peak) = (s.load(&peaks[0][half]), s.load(&later[sums.len()][half]));
                let peak = s.max(own_peak, later_peak);
                s.store(peak, &mut peaks[0][half]);
                let shares = [exp(s, s.sub(own_peak, peak)), exp(s, s.sub(later_peak, peak))];
                for (sum, later) in sums.iter_mut().zip(later) {
                    let own = s.mul(s.load(&sum[half]), shares[0]);
                    s.store(s.mul_add(s.load(&later[half]), shares[1], own), &mut sum[half]);
                }
            }
        },
    );
}

/// Writes one head's weighted mean.
pub(super) fn finish(partial: &[Line], head: usize, out: &mut [f32]) {
    let of_head = |line: &Line| line[head / LANES][head % LANES];
    let inverse = 1.0 / of_head(&partial[partial.len() - 2]);
    out.iter_mut().zip(partial).for_each(|(out, line)| *out = of_head(line) * inverse);
}
