//! Norms and additions that are not part of a product.

use super::lanes::{add_scaled, dot};
use super::{Step, for_each_token};
use crate::Result;
use crate::backend::cpu::simd::Simd;
use crate::plan::{BufferId, Normalize};

pub(super) fn normalize<S: Simd>(op: &Normalize, step: &mut Step<S>) -> Result<()> {
    let s = step.s;
    for_each_token(step, op.output, &|sources, token, out, _| {
        if op.input != op.output {
            out.copy_from_slice(sources.get(op.input).values(token));
        }
        for (group, gain) in out.chunks_mut(op.group).zip(op.norm.gain.chunks(op.group)) {
            let scale = 1.0 / (dot(s, group, group) / op.group as f32 + op.norm.epsilon).sqrt();
            group.iter_mut().zip(gain).for_each(|(value, gain)| *value *= scale * gain);
        }
    })
}

pub(super) fn add<S: Simd>(input: BufferId, output: BufferId, step: &mut Step<S>) -> Result<()> {
    let s = step.s;
    for_each_token(step, output, &|sources, token, out, _| add_scaled(s, out, 1.0, sources.get(input).values(token)))
}

pub(super) fn add_vector<S: Simd>(vector: &[f32], output: BufferId, step: &mut Step<S>) -> Result<()> {
    let s = step.s;
    for_each_token(step, output, &|_, _, out, _| add_scaled(s, out, 1.0, vector))
}
