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
