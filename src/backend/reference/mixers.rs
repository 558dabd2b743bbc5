//! Latent attention, its indexer, and delta attention, for one token.

use super::{ReferenceProgram, Token, dot, sigmoid, softmax};
use crate::plan::{DeltaAttention, Indexer, LatentAttention};

impl ReferenceProgram {
    pub(super) fn latent_attention(&self, op: &LatentAttention, token: &mut Token, position: usize, cache: &mut [f32]) {
        let mut turns = vec![0.0; 2 * self.plan.rotary.frequencies.len()];
        self.plan.rotary.turns(position, &mut turns);
        let rotated = |shared: &[f32]| {
            let mut shared = shared.to_vec();
            op.rotation.iter().for_each(|pairing| pairing.apply(&turns, &mut shared));
            shared
        };
        let (latent, shared) = token[op.latent.0].split_at(op.rank());
        let row = [op.latent_norm.apply(latent), rotated(shared)].concat();
        cache[self.plan.state.row(op.history, position)].copy_from_slice(&row);

        let visible: Vec<usize> = match op.selection {
            Some(s) => (0..s.visible(position)).map(|index| s.token(position, &token[s.pools.0], index)).collect(),
            None => (0..=position).collect(),
        };
        let rows: Vec<_> = visible.iter().map(|&past| &cache[self.plan.state.row(op.history, past)]).collect();
        let (queries, mut output) = (&token[op.queries.0], Vec::new());
        for ((query, keys), values) in queries.chunks(queries.len() / op.keys.len()).zip(&op.keys).zip(&op.values) {
            let (own, shared) = query.split_at(query.len() - shared.len());
            let query = [self.product(*keys, own), rotated(shared)].concat();
            let weights = softmax(rows.iter().map(|row| dot(&query, row) * op.scale).collect());
            let mean = |i: usize| rows.iter().zip(&weights).map(|(row, weight)| weight * row[i]).sum();
            output.extend(self.product(*values, &(0..op.rank()).map(mean).collect::<Vec<f32>>()));
        }
        if let Some(gate) = op.gate {
            output.iter_mut().zip(&token[gate.0]).for_each(|(value, &gate)| *value *= sigmoid(gate));
        }
        token[op.output.0] = output;
    }

    pub(super) fn index(&self, op: &Indexer, token: &mut Token, position: usize, cache: &mut [f32], state: &mut [f32]) {
        let (dim, finished) = (op.history.width, op.selection.finished(position));
        let mut pooled = vec![0.0; dim];
        if op.enter(position, &token[op.key_gate.0], &mut state[op.unfinished.clone()], &mut pooled) {
            cache[self.plan.state.row(op.history, finished - 1)].copy_from_slice(&pooled);
        }
        let score = |pool: usize| {
            let key = &cache[self.plan.state.row(op.history, pool)];
            let heads = token[op.queries.0].chunks(dim).zip(&token[op.weights.0]);
            heads.fold(0.0, |sum, (query, weight)| sum + weight * dot(query, key).max(0.0))
        };
        let scores: Vec<f32> = (0..finished).map(score).collect();
        let mut pools: Vec<usize> = (0..finished).collect();
        pools.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        pools.truncate(op.selection.most_pools);
        pools.sort_unstable();
        token[op.selection.pools.0] = pools.into_iter().map(|pool| f32::from_bits(pool as u32)).collect();
    }
}

/// The state is `[channel][earlier input]` for the convolution, then `[head][key][value]`.
pub(super) fn delta_attention(op: &DeltaAttention, token: &mut Token, state: &mut [f32]) {
    let (dim, wide, earlier) = (op.head_dim(), op.decay_bias.len(), op.taps - 1);
    let (history, matrices) = state[op.state.clone()].split_at_mut(3 * wide * earlier);
    let convolve = |(channel, &input): (usize, &f32)| {
        let history = &mut history[channel * earlier..][..earlier];
        let window = [&*history, &[input]].concat();
        history.copy_from_slice(&window[1..]);
        let x = dot(&window, &op.convolution[channel * op.taps..][..op.taps]);
        x * sigmoid(x)
    };
    let qkv: Vec<f32> = token[op.qkv.0].iter().enumerate().map(convolve).collect();
    let unit = |x: &[f32]| -> Vec<f32> {
        let length = (dot(x, x) + DeltaAttention::EPSILON).sqrt();
        x.iter().map(|x| x / length).collect()
    };
    for (head, (matrix, &rate)) in matrices.chunks_mut(dim * dim).zip(op.rates.iter()).enumerate() {
        let part = |index: usize| &qkv[index * wide + head * dim..][..dim];
        let (query, key, value) = (unit(part(0)), unit(part(1)), part(2));
        for (row, channel) in matrix.chunks_mut(dim).zip(head * dim..) {
            let z = token[op.decay.0][channel] + op.decay_bias[channel];
            let softplus = if z > 20.0 { z } else { z.exp().ln_1p() };
            let log_decay = op.lower_bound.map_or(-rate * softplus, |bound| bound * sigmoid(rate * z));
            row.iter_mut().for_each(|entry| *entry *= log_decay.exp());
        }
        let strength = sigmoid(token[op.strength.0][head]);
        let mut output = Vec::new();
        for j in 0..dim {
            let column = |matrix: &[f32]| (0..dim).map(|i| matrix[i * dim + j]).collect::<Vec<_>>();
            let correction = strength * (value[j] - dot(&key, &column(matrix)));
            (0..dim).for_each(|i| matrix[i * dim + j] += key[i] * correction);
            output.push(dot(&query, &column(matrix)) / (dim as f32).sqrt());
        }
        for (normed, channel) in op.norm.apply(&output).into_iter().zip(head * dim..) {
            token[op.output.0][channel] = normed * sigmoid(token[op.gate.0][channel]);
        }
    }
}
