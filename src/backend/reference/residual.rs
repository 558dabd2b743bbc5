//! Attention residuals and hyper-connections, for one token.

use super::{Token, dot, softmax};
use crate::plan::Residual;

fn weighted_sum<'a>(terms: impl Iterator<Item = (f32, &'a [f32])>) -> Vec<f32> {
    let terms: Vec<_> = terms.collect();
    (0..terms[0].1.len()).map(|i| terms.iter().map(|(weight, term)| weight * term[i]).sum()).collect()
}

pub(super) fn run(op: &Residual, token: &mut Token) {
    match op {
        Residual::Blend { sources, query, epsilon, output } => {
            let sources = sources.iter().map(|source| &token[source.0][..]);
            let score = |x: &[f32]| dot(query, x) / (dot(x, x) / x.len() as f32 + epsilon).sqrt();
            token[output.0] = weighted_sum(softmax(sources.clone().map(score).collect()).into_iter().zip(sources));
        }
        Residual::Spread { input, streams } => {
            token[streams.0] = token[input.0].repeat(token[streams.0].len() / token[input.0].len());
        }
        Residual::Read { streams, mix, site, output } => {
            site.coefficients(&mut token[mix.0]);
            let streams = token[streams.0].chunks(token[output.0].len());
            token[output.0] = weighted_sum(token[mix.0].iter().copied().zip(streams));
        }
        Residual::Write { input, mix, streams } => {
            let (input, old) = (&token[input.0][..], &token[streams.0]);
            let n = old.len() / input.len();
            let (post, carry) = token[mix.0][n..].split_at(n);
            let stream = |j: usize| {
                weighted_sum((0..n).map(|i| carry[i * n + j]).zip(old.chunks(input.len())).chain([(post[j], input)]))
            };
            token[streams.0] = (0..n).flat_map(stream).collect();
        }
        Residual::Mean { streams, output } => {
            let streams = token[streams.0].chunks(token[output.0].len());
            token[output.0] = weighted_sum(std::iter::repeat(1.0 / streams.len() as f32).zip(streams));
        }
    }
}
