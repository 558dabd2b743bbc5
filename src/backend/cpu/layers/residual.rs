//! Attention residuals and hyper-connections, a task for each token.

use super::lanes::{add_scaled, dot};
use super::{Step, for_each_token};
use crate::Result;
use crate::backend::cpu::shared::carve;
use crate::backend::cpu::simd::Simd;
use crate::plan::Residual;

pub(super) fn run<S: Simd>(op: &Residual, step: &mut Step<S>) -> Result<()> {
    let s = step.s;
    match *op {
        Residual::Blend { sources: ref sums, ref query, epsilon, output } => {
            for_each_token(step, output, &|sources, token, out, mut scratch| {
                let sums = sums.iter().map(|&sum| sources.get(sum).values(token));
                let weights: &mut [f32] = carve(&mut scratch, sums.len());
                for (weight, sum) in weights.iter_mut().zip(sums.clone()) {
                    *weight = dot(s, query, sum) / (dot(s, sum, sum) / sum.len() as f32 + epsilon).sqrt();
                }
                let peak = weights.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                weights.iter_mut().for_each(|weight| *weight = (*weight - peak).exp());
                let total: f32 = weights.iter().sum();
                weighted_sum(s, weights.iter().map(|weight| weight / total).zip(sums), out);
            })
        }
        Residual::Spread { input, streams } => for_each_token(step, streams, &|sources, token, out, _| {
            let input = sources.get(input).values(token);
            out.chunks_mut(input.len()).for_each(|stream| stream.copy_from_slice(input));
        }),
        Residual::Read { streams, mix, ref site, output } => {
            for_each_token(step, mix, &|_, _, mix, _| site.coefficients(mix))?;
            for_each_token(step, output, &|sources, token, out, _| {
                let streams = sources.get(streams).values(token).chunks(out.len());
                weighted_sum(s, sources.get(mix).values(token).iter().copied().zip(streams), out);
            })
        }
        Residual::Write { input, mix, streams } => {
            for_each_token(step, streams, &|sources, token, out, mut scratch| {
                let (input, old) = (sources.get(input).values(token), carve(&mut scratch, out.len()));
                old.copy_from_slice(out);
                let n = out.len() / input.len();
                let (post, carry) = sources.get(mix).values(token)[n..].split_at(n);
                for (j, out) in out.chunks_mut(input.len()).enumerate() {
                    let carried = carry[j..].iter().step_by(n).copied().zip(old.chunks(input.len()));
                    weighted_sum(s, carried.chain([(post[j], input)]), out);
                }
            })
        }
        Residual::Mean { streams, output } => for_each_token(step, output, &|sources, token, out, _| {
            let streams = sources.get(streams).values(token).chunks(out.len());
            weighted_sum(s, std::iter::repeat(1.0 / streams.len() as f32).zip(streams), out);
        }),
    }
}

fn weighted_sum<'a, S: Simd>(s: S, terms: impl Iterator<Item = (f32, &'a [f32])>, out: &mut [f32]) {
    out.fill(0.0);
    terms.for_each(|(weight, values)| add_scaled(s, out, weight, values));
}
