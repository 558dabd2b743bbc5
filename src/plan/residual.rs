//! Residual paths other than one running sum. Tokens never meet in them.

use super::{BufferId, Vector};

pub(crate) const MAX_STREAMS: usize = 16;

#[derive(Debug, Clone)]
pub(crate) enum Residual {
    /// The sources' mean, weighted by the softmax of `query · source / sqrt(mean(source²) + epsilon)`.
    Blend { sources: Vec<BufferId>, query: Vector, epsilon: f32, output: BufferId },
    /// Every stream becomes `input`. Streams lie side by side in one buffer.
    Spread { input: BufferId, streams: BufferId },
    /// Turns `mix` into coefficients, in place; then `output = Σ pre[i] * stream[i]`.
    Read { streams: BufferId, mix: BufferId, site: HyperConnection, output: BufferId },
    /// `stream[j] = post[j] * input + Σ carry[i][j] * stream[i]`, with the coefficients that `Read` left.
    Write { input: BufferId, mix: BufferId, streams: BufferId },
    /// The streams' mean.
    Mean { streams: BufferId, output: BufferId },
}

/// What turns a site's projection of the streams into `pre`, `post` and `carry`, which lie in that order.
#[derive(Debug, Clone)]
pub(crate) struct HyperConnection {
    pub streams: usize,
    /// One for each of the three.
    pub scales: Vector,
    pub base: Vector,
    pub sinkhorn_rounds: usize,
    pub epsilon: f32,
}

impl HyperConnection {
    pub fn coefficients(&self, mix: &mut [f32]) {
        let (n, epsilon, mix) = (self.streams, self.epsilon, &mut mix[..self.base.len()]);
        for (index, (m, base)) in mix.iter_mut().zip(self.base.iter()).enumerate() {
            *m = *m * self.scales[(index / n).min(2)] + base;
        }
        let (gates, carry) = mix.split_at_mut(2 * n);
        gates[..n].iter_mut().for_each(|pre| *pre = 1.0 / (1.0 + (-*pre).exp()) + epsilon);
        gates[n..].iter_mut().for_each(|post| *post = 2.0 / (1.0 + (-*post).exp()));
        for row in carry.chunks_mut(n) {
            let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            row.iter_mut().for_each(|c| *c = (*c - peak).exp());
            let total: f32 = row.iter().sum();
            row.iter_mut().for_each(|c| *c = *c / total + epsilon);
        }
        let mut normalize = |line_stride: usize, stride: usize| {
            for line in 0..n {
                let places = (0..n).map(|index| line * line_stride + index * stride);
                let total = places.clone().map(|place| carry[place]).sum::<f32>() + epsilon;
                places.for_each(|place| carry[place] /= total);
            }
        };
        normalize(1, n);
        for _ in 1..self.sinkhorn_rounds {
            normalize(n, 1);
            normalize(1, n);
        }
    }
}
