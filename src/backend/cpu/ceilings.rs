//! How fast the machine can read and multiply, on the engine's own threads.

use std::hint::black_box;
use std::time::Instant;

use super::pool::Pool;
use super::prefetch::fetch;
use super::simd::{LANES, Simd, VECTOR_BYTES, unrolled};
use super::tile::GROUP_PANELS;
use crate::Result;
use crate::backend::Ceilings;
use crate::memory::Pages;

/// Far more than any cache.
const READ_BYTES: usize = 1 << 30;
const TASKS: usize = 256;

pub(super) fn measure<S: Simd>(s: S, pool: &mut Pool) -> Result<Ceilings> {
    let mut memory = Pages::dense(READ_BYTES)?;
    memory.fill(1);
    Ok(Ceilings {
        bytes_per_second: best_rate(pool, |task| read(s, &memory, task))?,
        operations_per_second: [
            best_rate(pool, |_| multiply::<S, 1>(s))?,
            best_rate(pool, |_| multiply::<S, 2>(s))?,
            best_rate(pool, |_| multiply::<S, 4>(s))?,
        ],
    })
}

/// Each task says how much it did, which is the same for all.
fn best_rate(pool: &mut Pool, task: impl Fn(usize) -> usize + Sync) -> Result<f64> {
    let amount = (TASKS * task(0)) as f64;
    (0..5).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        pool.for_each(TASKS, |index, _| Ok(_ = task(index)))?;
        Ok(best.max(amount / start.elapsed().as_secs_f64()))
    })
}

/// In four streams, as products do.
fn read<S: Simd>(s: S, memory: &[u8], task: usize) -> usize {
    const RUN: usize = 4 * VECTOR_BYTES;
    let (stride, share) = (memory.len() / GROUP_PANELS, memory.len() / GROUP_PANELS / TASKS);
    s.enable(
        #[inline(always)]
        || {
            let mut all = s.zero();
            for at in (task * share..(task + 1) * share).step_by(RUN) {
                for stream in 0..GROUP_PANELS {
                    let run = &memory[stream * (stride - 9 * RUN) + at..][..RUN];
                    fetch(run.as_ptr().wrapping_add(super::layout::FETCH_DISTANCE), RUN);
                    run.as_chunks::<VECTOR_BYTES>().0.iter().for_each(|vector| all = s.or(all, s.load(vector)));
                }
            }
            black_box(all);
        },
    );
    GROUP_PANELS * share
}

#[inline(always)]
fn accumulate<S: Simd, const DEPTH: usize>(s: S, sum: S::V, word: S::V) -> S::V {
    match DEPTH {
        1 => s.mul_add(sum, word, sum),
        2 => s.dot_halves(sum, sum, word),
        _ if S::HAS_BYTE_DOT => s.dot_bytes(sum, sum, word),
        _ => s.dot_byte_pairs(Some(sum), sum, word),
    }
}

/// Independent sums, as many as stay in registers.
const fn chains<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 16 } else { 6 }
}

/// A multiplication and an addition count as two operations.
fn multiply<S: Simd, const DEPTH: usize>(s: S) -> usize {
    const ROUNDS: usize = 20_000;
    s.enable(
        #[inline(always)]
        || {
            let (mut sums, word) = ([s.zero(); 16], black_box(s.zero()));
            unrolled!(chain < 16, {
                sums[chain] = black_box(word);
            });
            for _ in 0..ROUNDS {
                unrolled!(chain < chains::<S>(), 16, {
                    sums[chain] = accumulate::<S, DEPTH>(s, sums[chain], word);
                });
            }
            unrolled!(chain < chains::<S>(), 16, {
                black_box(sums[chain]);
            });
        },
    );
    2 * ROUNDS * chains::<S>() * LANES * DEPTH
}
