//! Checks on runs of numbers.

use crate::Result;
use crate::error::bail;

pub(crate) fn all_finite(values: &[f32]) -> bool {
    // A fold, because `all` stops early and so is not vectorised.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

/// Ids are shown signed, as C callers passed them.
pub(crate) fn check_tokens(tokens: &[u32], vocab_size: usize) -> Result<()> {
    match tokens.iter().position(|&token| token as usize >= vocab_size) {
        Some(index) => {
            let token = tokens[index].cast_signed();
            bail!(InvalidArgument, "token {token} (at index {index}) is out of range: the vocabulary has {vocab_size}")
        }
        None => Ok(()),
    }
}

/// The first of the largest logits. It goes by runs, whose maxima the compiler vectorises.
pub(crate) fn most_likely(logits: &[f32]) -> usize {
    const RUN: usize = 512;
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let peak_of = |run: &[f32]| {
        let (vectors, rest) = run.as_chunks::<16>();
        let lanes = vectors.iter().fold([f32::MIN; 16], |peaks, v| std::array::from_fn(|i| larger(peaks[i], v[i])));
        lanes.iter().chain(rest).copied().fold(f32::MIN, larger)
    };
    let runs = (0..).step_by(RUN).zip(logits.chunks(RUN).map(peak_of));
    let (start, peak) = runs.fold((0, f32::MIN), |best, run| if run.1 > best.1 { run } else { best });
    start + logits[start..].iter().position(|&logit| logit == peak).unwrap_or(0)
}
