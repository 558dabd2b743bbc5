//! Chooses the next token from logits.

use rand::rngs::{ChaCha8Rng, SysRng};
use rand::{RngExt, SeedableRng};

use crate::error::{ensure, error};
use crate::numbers::{all_finite, most_likely};
use crate::{Result, Sequence};

/// How to choose. The steps apply in the order of the fields, as in transformers. The default is greedy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    /// Divides the logits. Zero takes the most likely token, and the lowest id among equals.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest most likely tokens whose probabilities reach this sum.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the most likely one.
    pub min_p: f32,
    /// The same seed draws the same tokens from the same logits. `None` asks the system for one.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: None }
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// A logit at first, then a probability relative to the most likely token's.
    weight: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.weight.total_cmp(&a.weight).then(a.token.cmp(&b.token))
}

/// Sampling settings and a random stream.
pub struct Sampler {
    sampling: Sampling,
    random: ChaCha8Rng,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// Fails if a setting is out of range.
    pub fn new(sampling: Sampling) -> Result<Self> {
        let Sampling { temperature, top_p, min_p, seed, .. } = sampling;
        let is_usable = temperature >= 0.0 && temperature.is_finite();
        ensure!(is_usable, InvalidArgument, "temperature is {temperature}; it must be zero or more");
        ensure!(top_p > 0.0 && top_p <= 1.0, InvalidArgument, "top_p is {top_p}; it must be above 0 and at most 1");
        ensure!((0.0..=1.0).contains(&min_p), InvalidArgument, "min_p is {min_p}; it must be from 0 to 1");
        let random = match seed {
            Some(seed) => ChaCha8Rng::seed_from_u64(seed),
            None => ChaCha8Rng::try_from_rng(&mut SysRng).map_err(|cause| error!(Io, "no random seed: {cause}"))?,
        };
        Ok(Self { sampling, random, candidates: Vec::new() })
    }

    /// Chooses the token that follows `sequence`, without appending it.
    pub fn sample(&mut self, sequence: &Sequence) -> Result<u32> {
        if self.sampling.temperature == 0.0 { sequence.most_likely() } else { Ok(self.choose(&sequence.logits()?)) }
    }

    /// Chooses from logits of your own.
    pub fn sample_logits(&mut self, logits: &[f32]) -> Result<u32> {
        ensure!(!logits.is_empty(), InvalidArgument, "there are no logits");
        ensure!(all_finite(logits), NotFinite, "the logits hold NaN or infinity");
        Ok(self.choose(logits))
    }

    fn choose(&mut self, logits: &[f32]) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let best = most_likely(logits);
        if temperature == 0.0 {
            return best as u32;
        }
        let candidates = &mut self.candidates;
        candidates.clear();
        candidates.extend((0..).zip(logits).map(|(token, &weight)| Candidate { token, weight }));
        if (1..candidates.len()).contains(&top_k) {
            candidates.select_nth_unstable_by(top_k, likelier_first);
            candidates.truncate(top_k);
            // The selection's own order may change with the standard library, and a seed's tokens must not.
            candidates.sort_unstable_by(likelier_first);
        }
        for candidate in candidates.iter_mut() {
            candidate.weight = ((candidate.weight - logits[best]) / temperature).exp();
        }
        if top_p < 1.0 {
            keep_nucleus(candidates, top_p.into());
        }
        if min_p > 0.0 {
            candidates.retain(|candidate| candidate.weight >= min_p);
        }
        let drawn = self.random.random::<f64>() * total(candidates);
        reaching(candidates, drawn).map_or(best as u32, |index| candidates[index].token)
    }
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// The first candidate at which the running sum of weights passes `mass`, or meets it if it is positive.
fn reaching(candidates: &[Candidate], mass: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|candidate| {
        sum += f64::from(candidate.weight);
        sum >= mass && sum > 0.0
    })
}

fn keep_nucleus(candidates: &mut Vec<Candidate>, top_p: f64) {
    let total = total(candidates);
    // Tokens this unlikely cannot make up the discarded mass even all together, so they need no sorting.
    let negligible = ((1.0 - top_p) * total / candidates.len() as f64) as f32;
    candidates.retain(|candidate| candidate.weight >= negligible);
    candidates.sort_unstable_by(likelier_first);
    if let Some(last) = reaching(candidates, top_p * total) {
        candidates.truncate(last + 1);
    }
}
