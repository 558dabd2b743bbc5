//! Rotary settings in both of their config spellings, and the frequencies that they give.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use super::limits::{MAX_CONTEXT, check_positive};
use crate::error::{bail, ensure, error};
use crate::plan::Rotary;
use crate::{Result, files};

/// How positions turn queries and keys.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RopeConfig {
    /// The base of the wavelengths.
    pub theta: f64,
    /// How they are stretched for a longer context.
    pub scaling: RopeScaling,
}

/// The kinds of `rope_type`. Fields have the meaning of the config keys that they are named after.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum RopeScaling {
    Default,
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_length: f64 },
    Yarn { factor: f64, attention_factor: f64, beta_fast: f64, beta_slow: f64, truncate: bool, original_length: f64 },
}

/// Keys that may stand at the top of the config or in its rotary table.
#[derive(Deserialize)]
struct Outer {
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

#[derive(Deserialize, Default)]
struct Table {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
}

impl Table {
    fn from_json(config: &Value) -> Result<Self> {
        let is_set = |key: &&str| !config[key].is_null() && config[key].as_object().is_none_or(|t| !t.is_empty());
        Ok(match ["rope_scaling", "rope_parameters"].into_iter().find(is_set) {
            Some(key) => {
                let nested = config[key].as_object().is_some_and(|table| table.values().any(Value::is_object));
                ensure!(!nested, Unsupported, "{key} differs by layer type, which is not supported");
                files::settings(&config[key]).map_err(|error| error.context(key))?
            }
            None => Self::default(),
        })
    }
}

/// YaRN's correction of the attention's temperature.
fn yarn_mscale(factor: f64, weight: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 }
}

impl RopeConfig {
    /// Where a key stands twice, the one that transformers reads wins.
    pub(super) fn from_json(config: &Value, max_positions: usize) -> Result<Self> {
        let outer: Outer = files::settings(config)?;
        let table = Table::from_json(config)?;
        let partial = table.partial_rotary_factor.or(outer.partial_rotary_factor).unwrap_or(1.0);
        ensure!(partial == 1.0, Unsupported, "partial_rotary_factor {partial} is not supported");

        let kind = table.rope_type.as_deref().or(table.r#type.as_deref()).unwrap_or("default");
        let required = |key, value: Option<f64>| value.ok_or_else(|| error!(InvalidModel, "{kind} rope needs {key}"));
        let original_length = outer.original_max_position_embeddings.or(table.original_max_position_embeddings);
        let original_length = original_length.unwrap_or(max_positions as f64);
        let nonzero = |value: Option<f64>| value.filter(|&value| value != 0.0);
        let scaling = match kind {
            "default" => RopeScaling::Default,
            "linear" => RopeScaling::Linear { factor: required("factor", table.factor)? },
            "llama3" => RopeScaling::Llama3 {
                factor: required("factor", table.factor)?,
                low_freq_factor: required("low_freq_factor", table.low_freq_factor)?,
                high_freq_factor: required("high_freq_factor", table.high_freq_factor)?,
                original_length,
            },
            "yarn" => {
                let factor = table.factor.unwrap_or(max_positions as f64 / original_length);
                let implied = match (nonzero(table.mscale), nonzero(table.mscale_all_dim)) {
                    (Some(above), Some(below)) => yarn_mscale(factor, above) / yarn_mscale(factor, below),
                    _ => yarn_mscale(factor, 1.0),
                };
                RopeScaling::Yarn {
                    factor,
                    attention_factor: table.attention_factor.unwrap_or(implied),
                    beta_fast: nonzero(table.beta_fast).unwrap_or(32.0),
                    beta_slow: nonzero(table.beta_slow).unwrap_or(1.0),
                    truncate: table.truncate.unwrap_or(true),
                    original_length,
                }
            }
            _ => bail!(Unsupported, "rope_type \"{kind}\" is not supported; default, linear, llama3 and yarn are"),
        };
        Ok(Self { theta: table.rope_theta.or(outer.rope_theta).unwrap_or(10_000.0), scaling })
    }

    /// DeepSeek's factor on attention scores, which goes with any scaling that has an `mscale_all_dim`.
    pub(super) fn score_factor(&self, config: &Value) -> Result<f64> {
        let weight = Table::from_json(config)?.mscale_all_dim.unwrap_or(0.0);
        Ok(match self.scaling {
            RopeScaling::Default => 1.0,
            RopeScaling::Linear { factor } | RopeScaling::Llama3 { factor, .. } | RopeScaling::Yarn { factor, .. } => {
                yarn_mscale(factor, weight).powi(2)
            }
        })
    }

    /// Configs with linear or YaRN scaling often keep `max_position_embeddings` at its unscaled value.
    pub(super) fn context_length(&self, max_positions: usize) -> usize {
        let stretched = match self.scaling {
            RopeScaling::Linear { factor } => max_positions as f64 * factor,
            RopeScaling::Yarn { factor, original_length, .. } => original_length * factor,
            RopeScaling::Default | RopeScaling::Llama3 { .. } => 0.0,
        };
        (stretched as usize).clamp(max_positions, MAX_CONTEXT)
    }

    /// The rotation of a head of `dim` components.
    pub(super) fn rotary(&self, dim: usize) -> Result<Rotary> {
        ensure!(dim.is_multiple_of(2), InvalidModel, "head_dim is {dim}, but rotary embedding turns pairs");
        check_positive(&[("rope_theta", self.theta)])?;
        let (factor, magnitude) = match self.scaling {
            RopeScaling::Default => (1.0, 1.0),
            RopeScaling::Linear { factor } | RopeScaling::Llama3 { factor, .. } => (factor, 1.0),
            RopeScaling::Yarn { factor, attention_factor, .. } => (factor, attention_factor),
        };
        check_positive(&[("the rope factor", factor), ("the rope attention_factor", magnitude)])?;
        // In f32, as in training: at far positions the last bit of a frequency shows.
        let frequency = |pair: usize| {
            let plain = 1.0 / (self.theta as f32).powf((2 * pair) as f32 / dim as f32);
            let slowed = self.share_slowed(pair, dim, plain.into()) as f32;
            plain / factor as f32 * slowed + plain * (1.0 - slowed)
        };
        let frequencies: Vec<f32> = (0..dim / 2).map(frequency).collect();
        ensure!(frequencies.iter().all(|f| f.is_finite()), InvalidModel, "{self:?} gives no finite frequencies");
        Ok(Rotary { frequencies, magnitude: magnitude as f32 })
    }

    /// From 0, for a pair that keeps its frequency, to 1, for one that is slowed by the whole factor.
    fn share_slowed(&self, pair: usize, dim: usize, frequency: f64) -> f64 {
        let share = match self.scaling {
            RopeScaling::Default => 0.0,
            RopeScaling::Linear { .. } => 1.0,
            RopeScaling::Llama3 { low_freq_factor: low, high_freq_factor: high, original_length, .. } => {
                (high - original_length * frequency / TAU) / (high - low)
            }
            RopeScaling::Yarn { beta_fast, beta_slow, truncate, original_length, .. } => {
                let pair_with =
                    |turns: f64| dim as f64 * (original_length / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                let (low, high) = (pair_with(beta_fast), pair_with(beta_slow));
                let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(dim as f64 - 1.0));
                (pair as f64 - low) / if high == low { 0.001 } else { high - low }
            }
        };
        share.clamp(0.0, 1.0)
    }
}
