//! Bounds on what a config may claim, far above any real model, so that no size is believed before it is checked.

use serde_json::Value;

use crate::Result;
use crate::error::ensure;

pub(super) const MAX_LAYERS: usize = 1024;
/// For counts of heads, and for their size.
pub(super) const MAX_HEADS: usize = 4096;
pub(super) const MAX_WIDTH: usize = 1 << 20;
pub(super) const MAX_VOCAB: usize = 1 << 24;
pub(super) const MAX_CONTEXT: usize = i32::MAX as usize;

/// Checks each `(key, value, limit)`.
pub(super) fn check_sizes(sizes: &[(&str, usize, usize)]) -> Result<()> {
    for &(key, value, limit) in sizes {
        ensure!((1..=limit).contains(&value), InvalidModel, "{key} is {value}; it must be from 1 to {limit}");
    }
    Ok(())
}

/// Checks that each `(key, value)` of `config` is absent, null or the only value that is implemented.
pub(super) fn check_settings(config: &Value, only: &[(&str, Value)]) -> Result<()> {
    for (key, value) in only {
        let given = &config[key];
        ensure!(given.is_null() || given == value, Unsupported, "{key} {given} is not supported; only {value} is");
    }
    Ok(())
}

/// Checks each `(key, value)`.
pub(super) fn check_positive(numbers: &[(&str, f64)]) -> Result<()> {
    for &(key, value) in numbers {
        ensure!(value > 0.0 && (value as f32).is_finite(), InvalidModel, "{key} is {value}; it must be positive");
    }
    Ok(())
}
