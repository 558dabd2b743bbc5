//! The indexer: pools keys, and chooses for each token the pools that it will see.

use super::lanes::{Line, ROW_GRAIN, Strided, TEAM, combine, set_lane};
use super::streams::Streams;
use super::{Sources, Step};
use crate::Result;
use crate::backend::cpu::shared::carve;
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::simd::math::sum_lanes;
use crate::plan::Indexer;

const BLOCK_POOLS: usize = 64;

/// Candidates that are held before the worse ones are dropped.
fn candidates(op: &Indexer) -> usize {
    2 * op.selection.most_pools + BLOCK_POOLS
}

pub(super) fn scratch_floats(op: &Indexer, heads: usize) -> usize {
    (heads.next_multiple_of(TEAM) + BLOCK_POOLS) * (op.history.width + 1) + 2 * candidates(op)
}

/// A number that is smaller for a higher score, and among equals for an earlier pool, which is its lower half.
fn rank(score: f32, pool: usize) -> u64 {
    let bits = score.to_bits();
    u64::from(if score.is_sign_negative() { bits } else { bits ^ 0x7fff_ffff }) << 32 | pool as u64
}

pub(super) fn run<S: Simd>(op: &Indexer, step: &mut Step<S>, streams: &Streams) -> Result<()> {
    let (s, selection, dim) = (step.s, op.selection, op.history.width);
    let (sources, output) = Sources::beside(step.buffers, selection.pools);
    step.pool.for_each(streams.0.len(), |index, mut scratch| {
        let (stream, pooled) = (&streams.0[index], carve(&mut scratch, dim));
        // SAFETY: each task has its own stream.
        let unfinished = unsafe { stream.resume(op.unfinished.clone()) };
        for (row, position) in stream.rows.clone().map(|row| (row, stream.position(row))) {
            if op.enter(position, sources.get(op.key_gate).values(row), unfinished, pooled) {
                // SAFETY: each task has its own stream.
                unsafe { stream.write(op.history, selection.finished(position) - 1, pooled) };
            }
        }
        Ok(())
    })?;

    let output = output.share();
    step.pool.for_each(step.rows, |token, mut scratch| {
        let (stream, position) = streams.locate(token);
        let (finished, most) = (selection.finished(position), selection.most_pools);
        // SAFETY: each task has its own row.
        let chosen = bytemuck::cast_slice_mut::<_, u32>(unsafe { output.columns(token, 0, most) });
        if finished <= most {
            chosen.iter_mut().zip(0..finished).for_each(|(chosen, pool)| *chosen = pool as u32);
            return Ok(());
        }
        let (queries, weights) = (sources.get(op.queries).values(token), sources.get(op.weights).values(token));
        // For each team, its queries and then its weights.
        let teams: &mut [Line] = carve(&mut scratch, weights.len().div_ceil(TEAM) * (dim + 1));
        teams.fill(Line::default());
        for (head, (query, weight)) in queries.chunks(dim).zip(weights.chunks(1)).enumerate() {
            let lines = &mut teams[head / TEAM * (dim + 1)..];
            set_lane(lines, head % TEAM, query, 1.0);
            set_lane(&mut lines[dim..], head % TEAM, weight, 1.0);
        }
        let (keys, ranks) = (carve::<f32>(&mut scratch, BLOCK_POOLS * dim), carve::<u64>(&mut scratch, candidates(op)));
        let mut held = 0;
        for first in (0..finished).step_by(BLOCK_POOLS) {
            let count = BLOCK_POOLS.min(finished - first);
            s.enable(
                #[inline(always)]
                || {
                    for (pool, key) in (first..first + count).zip(keys.chunks_exact_mut(dim)) {
                        // SAFETY: no row is written in this job.
                        unsafe { stream.read(s, op.history, pool, key) };
                    }
                },
            );
            for (&score, pool) in scores(s, teams, keys, count)[..count].iter().zip(first..) {
                ranks[held] = rank(score, pool);
                held += 1;
            }
            if held > 2 * most || first + count == finished {
                ranks[..held].select_nth_unstable(most - 1);
                held = most;
            }
        }
        chosen.iter_mut().zip(&*ranks).for_each(|(chosen, &rank)| *chosen = rank as u32);
        chosen.sort_unstable();
        Ok(())
    })
}

/// The scores of the first `count` of a block of keys.
fn scores<S: Simd>(s: S, teams: &[Line], keys: &[f32], count: usize) -> [f32; BLOCK_POOLS] {
    let (dim, mut scores, mut dots) = (keys.len() / BLOCK_POOLS, [0.0; BLOCK_POOLS], [Line::default(); BLOCK_POOLS]);
    for team in teams.chunks(dim + 1) {
        let by_key = Strided { values: keys, row_stride: dim, stride: 1 };
        combine(s, by_key, &team[..dim], None, &mut dots[..count.next_multiple_of(ROW_GRAIN)]);
        s.enable(
            #[inline(always)]
            || {
                for (score, dots) in scores.iter_mut().zip(&dots[..count]) {
                    let mut sum = s.zero();
                    for (dots, weights) in dots.iter().zip(&team[dim]) {
                        sum = s.mul_add(s.max(s.zero(), s.load(dots)), s.load(weights), sum);
                    }
                    *score += s.first::<f32>(sum_lanes(s, sum));
                }
            },
        );
    }
    scores
}
