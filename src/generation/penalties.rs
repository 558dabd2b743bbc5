//! Changes to the logits of single tokens: a bias, and penalties on those that have occurred.

use std::collections::HashMap;

use super::RequestOptions;
use crate::error::ensure;
use crate::numbers::check_tokens;
use crate::{Model, Result};

pub(super) struct Penalties {
    bias: Vec<(u32, f32)>,
    repetition: f32,
    presence: f32,
    frequency: f32,
    /// How often each token was generated. Zero for those that are only in the prompt.
    counts: HashMap<u32, u32>,
}

impl Penalties {
    /// `None` if they would change nothing.
    pub fn new(model: &Model, options: &RequestOptions, prompt: &[u32]) -> Result<Option<Self>> {
        let repetition = options.repetition_penalty.or(model.generation_config().repetition_penalty).unwrap_or(1.0);
        let (presence, frequency, bias) = (options.presence_penalty, options.frequency_penalty, &options.logit_bias);
        let is_usable = repetition > 0.0 && repetition.is_finite();
        ensure!(is_usable, InvalidArgument, "repetition_penalty is {repetition}; it must be above 0");
        for (name, value) in [("presence_penalty", presence), ("frequency_penalty", frequency)] {
            ensure!(value.is_finite(), InvalidArgument, "{name} is {value}; it must be finite");
        }
        let biased: Vec<u32> = bias.iter().map(|&(token, _)| token).collect();
        check_tokens(&biased, model.vocab_size()).map_err(|error| error.context("logit_bias"))?;
        for (token, value) in bias {
            let is_usable = *value < f32::INFINITY;
            ensure!(is_usable, InvalidArgument, "logit_bias of token {token} is {value}; it must be below infinity");
        }
        if (repetition, presence, frequency) == (1.0, 0.0, 0.0) && bias.is_empty() {
            return Ok(None);
        }
        let counts = prompt.iter().filter(|_| repetition != 1.0).map(|&token| (token, 0)).collect();
        Ok(Some(Self { bias: bias.clone(), repetition, presence, frequency, counts }))
    }

    pub fn record(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
    }

    pub fn apply(&self, logits: &mut [f32]) {
        for &(token, bias) in &self.bias {
            logits[token as usize] = (logits[token as usize] + bias).min(f32::MAX);
        }
        for (&token, &count) in &self.counts {
            let logit = &mut logits[token as usize];
            if logit.is_finite() {
                let scaled = if *logit < 0.0 { *logit * self.repetition } else { *logit / self.repetition };
                let penalty = if count == 0 { 0.0 } else { self.presence + self.frequency * count as f32 };
                // Extreme settings must not make an infinity, which would rule a token out or lead to NaN.
                *logit = (scaled.clamp(f32::MIN, f32::MAX) - penalty).clamp(f32::MIN, f32::MAX);
            }
        }
    }
}
