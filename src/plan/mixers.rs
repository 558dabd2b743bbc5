//! Latent attention with its indexer, and delta attention.

use std::ops::Range;

use super::{BufferId, MatrixId, Norm, Rotary, Vector};
use crate::cache::History;

/// Which components of a head turn together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pairing {
    Halves,
    Neighbours,
}

impl Pairing {
    /// Turns `components` by the output of [`Rotary::turns`].
    pub fn apply(self, turns: &[f32], components: &mut [f32]) {
        if self == Self::Halves {
            return Rotary::apply(turns, components);
        }
        let (cosines, sines) = turns.split_at(turns.len() / 2);
        for (([a, b], cosine), sine) in components.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
            (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
        }
    }
}

/// Multi-head latent attention in absorbed form: all heads attend over one cached row for each token.
///
/// A row is the normed latent, then a key part that all heads share. A head's query is `keys[head]` times its own
/// part, then its shared part; its output is `values[head]` times the weighted mean of the latents.
#[derive(Debug, Clone)]
pub(crate) struct LatentAttention {
    /// For each head, its own part and then its shared part.
    pub queries: BufferId,
    /// The row to cache, before its norm and rotation.
    pub latent: BufferId,
    pub latent_norm: Norm,
    pub keys: Vec<MatrixId>,
    pub values: Vec<MatrixId>,
    /// How the plan's rotary turns the shared parts, if it does.
    pub rotation: Option<Pairing>,
    pub scale: f32,
    /// Without one, a token sees itself and all before it.
    pub selection: Option<Selection>,
    /// The output is multiplied by its sigmoid.
    pub gate: Option<BufferId>,
    pub history: History,
    pub output: BufferId,
}

impl LatentAttention {
    pub fn rank(&self) -> usize {
        self.latent_norm.gain.len()
    }
}

/// The tokens that a token sees: the best of the finished pools, and the unfinished one.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Selection {
    /// The numbers of the chosen pools, ascending, as the bits of `u32`.
    pub pools: BufferId,
    pub pool_tokens: usize,
    pub most_pools: usize,
}

impl Selection {
    /// Pools that are finished once the token at `position` is in.
    pub fn finished(&self, position: usize) -> usize {
        (position + 1) / self.pool_tokens
    }

    pub fn chosen(&self, position: usize) -> usize {
        self.finished(position).min(self.most_pools)
    }

    /// How many tokens the one at `position` sees.
    pub fn visible(&self, position: usize) -> usize {
        self.chosen(position) * self.pool_tokens + (position + 1) % self.pool_tokens
    }

    /// The position of the `index`th of them.
    pub fn token(&self, position: usize, pools: &[f32], index: usize) -> usize {
        let slot = index / self.pool_tokens;
        let pool = if slot < self.chosen(position) { pools[slot].to_bits() as usize } else { self.finished(position) };
        pool * self.pool_tokens + index % self.pool_tokens
    }
}

/// Caches a key for each pool of tokens, and chooses the pools with the largest `Σ weight * max(0, query · key)`
/// over its heads. Of equals, the earlier pool wins.
#[derive(Debug, Clone)]
pub(crate) struct Indexer {
    /// A token's key before its norm, then its gate.
    pub key_gate: BufferId,
    /// Applied after the mean is removed.
    pub key_norm: Norm,
    pub key_bias: Vector,
    /// Added to the gate, for each place in a pool.
    pub places: Vector,
    pub queries: BufferId,
    pub weights: BufferId,
    pub history: History,
    /// Recurrent state: the normed key and the gate for each place in the unfinished pool.
    pub unfinished: Range<usize>,
    pub selection: Selection,
}

impl Indexer {
    /// Enters the token at `position` in the unfinished pool. If that finishes it, writes its key and returns true.
    pub fn enter(&self, position: usize, key_gate: &[f32], unfinished: &mut [f32], pooled: &mut [f32]) -> bool {
        let (dim, place) = (self.history.width, position % self.selection.pool_tokens);
        let (key, gate) = key_gate[..2 * dim].split_at(dim);
        let mean = key.iter().sum::<f32>() / dim as f32;
        let variance = key.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / dim as f32;
        let deviation = (variance + self.key_norm.epsilon).sqrt();
        let entry = &mut unfinished[place * 2 * dim..];
        for i in 0..dim {
            entry[i] = (key[i] - mean) / deviation * self.key_norm.gain[i] + self.key_bias[i];
            entry[dim + i] = gate[i] + self.places[place * dim + i];
        }
        if place + 1 < self.selection.pool_tokens {
            return false;
        }
        // Each channel has its own softmax over the pool's tokens.
        for (i, pooled) in pooled[..dim].iter_mut().enumerate() {
            let entries = unfinished.chunks(2 * dim).map(|entry| (entry[i], entry[dim + i]));
            let peak = entries.clone().fold(f32::NEG_INFINITY, |peak, (_, gate)| peak.max(gate));
            let weighted = entries.map(|(key, gate)| (key, (gate - peak).exp()));
            let (sum, total) = weighted.fold((0.0, 0.0), |(sum, total), (key, w)| (sum + w * key, total + w));
            *pooled = sum / total;
        }
        true
    }
}

/// Kimi delta attention: a short convolution, then for each head a matrix that decays and is corrected by each token.
#[derive(Debug, Clone)]
pub(crate) struct DeltaAttention {
    /// All queries, then all keys, then all values.
    pub qkv: BufferId,
    /// `[channel of qkv][tap]`. The last tap meets the current token.
    pub convolution: Vector,
    pub taps: usize,
    /// With `z = decay + decay_bias`, a key channel's log-decay is `lower_bound * sigmoid(rate * z)`, or without a
    /// bound `-rate * softplus(z)`.
    pub decay: BufferId,
    pub decay_bias: Vector,
    /// One for each head.
    pub rates: Vector,
    pub lower_bound: Option<f32>,
    /// Its sigmoid is how strongly each head writes.
    pub strength: BufferId,
    /// Over each head's output, which is then multiplied by the sigmoid of `gate`.
    pub norm: Norm,
    pub gate: BufferId,
    /// Recurrent state: [`Self::head_floats`] for each head, in the back end's own order.
    pub state: Range<usize>,
    pub output: BufferId,
}

impl DeltaAttention {
    /// Under the square root that normalises queries and keys.
    pub const EPSILON: f32 = 1e-6;
    /// Rows of the state may be padded to a multiple of this.
    pub const STRIP: usize = 32;

    /// Room for a head's matrix and the inputs that its convolutions still need.
    pub fn head_floats(head_dim: usize, taps: usize) -> usize {
        (head_dim + 3 * (taps - 1)) * head_dim.next_multiple_of(Self::STRIP)
    }

    pub fn head_dim(&self) -> usize {
        self.norm.gain.len()
    }
}
