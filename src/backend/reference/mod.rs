//! Plain loops that read like the formulas. Every fast kernel is tested against them.

mod mixers;
mod residual;

use super::{Backend, Program, Progress, Span, WeightBytes, output_rows};
use crate::cache::{KvDtype, KvShape};
use crate::error::ensure;
use crate::memory::{Allocator, Host, Pages};
use crate::plan::{Attention, Choice, Epilogue, Experts, Linear, MatrixId, Norm, Op, Plan, Rotary};
use crate::{ModelOptions, Result, Weights};

pub(crate) struct Reference;

impl Backend for Reference {
    fn description(&self) -> String {
        "reference".into()
    }

    fn allocator(&self) -> &dyn Allocator {
        &Host
    }

    fn compile(&self, plan: &Plan, options: ModelOptions, progress: Progress<'_>) -> Result<Box<dyn Program>> {
        ensure!(options.weights == Weights::Stored, Unsupported, "the reference back end runs stored weights only");
        let mut matrices = Vec::new();
        for matrix in &plan.matrices {
            let mut values = Pages::new(4 * matrix.rows() * matrix.columns())?;
            matrix.read_rows(0..matrix.rows(), values.as_floats_mut())?;
            matrices.push(values);
            progress(matrices.len() as f32 / plan.matrices.len() as f32)?;
        }
        Ok(Box::new(ReferenceProgram { plan: plan.clone(), matrices }))
    }
}

struct ReferenceProgram {
    plan: Plan,
    matrices: Vec<Pages>,
}

/// One token's row of every buffer.
type Token = Vec<Vec<f32>>;

impl Program for ReferenceProgram {
    fn kv_dtype(&self) -> KvDtype {
        KvDtype::F32
    }

    fn weight_bytes(&self) -> WeightBytes {
        WeightBytes::of(&self.plan, |index| self.matrices[index].len())
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        let ids: Vec<u32> = spans.iter().flat_map(|span| span.tokens).copied().collect();
        let blank: Token = self.plan.buffers.iter().map(|buffer| vec![0.0; buffer.width]).collect();
        let mut tokens = vec![blank; ids.len()];
        for state in spans.iter_mut().filter_map(|span| span.state.as_mut()) {
            if let Some(start) = &mut state.start {
                Pages::of(state.recurrent).copy_from_slice(Pages::of(*start));
            }
        }
        for op in &self.plan.ops {
            match op {
                Op::Embed { table, output } => {
                    let (table, width) = (self.matrices[table.0].as_floats(), self.plan.width(*output));
                    for (token, &id) in tokens.iter_mut().zip(&ids) {
                        token[output.0] = table[id as usize * width..][..width].to_vec();
                    }
                }
                Op::Linear(linear) => tokens.iter_mut().for_each(|token| self.linear(linear, token)),
                Op::Attention(attention) => {
                    let mut tokens = tokens.iter_mut();
                    for span in spans.iter_mut() {
                        let cache = Pages::of(span.kv).as_floats_mut();
                        for (position, token) in (span.position..span.position + span.tokens.len()).zip(&mut tokens) {
                            self.attention(attention, token, position, cache);
                        }
                    }
                }
                Op::LatentAttention(op) => in_order(spans, &mut tokens, |token, position, latents, _| {
                    self.latent_attention(op, token, position, latents);
                }),
                Op::Indexer(op) => in_order(spans, &mut tokens, |token, position, latents, recurrent| {
                    self.index(op, token, position, latents, recurrent);
                }),
                Op::DeltaAttention(op) => in_order(spans, &mut tokens, |token, _, _, recurrent| {
                    mixers::delta_attention(op, token, recurrent);
                }),
                Op::Experts(op) => tokens.iter_mut().for_each(|token| self.experts(op, token)),
                Op::Residual(op) => tokens.iter_mut().for_each(|token| residual::run(op, token)),
                Op::KeepOutputRows => tokens = output_rows(spans).map(|row| tokens[row].clone()).collect(),
            }
        }
        let mut rows = tokens.iter().map(|token| &token[self.plan.output.0]);
        for span in spans {
            let values: Vec<f32> = rows.by_ref().take(span.outputs).flatten().copied().collect();
            Pages::of(span.output).as_floats_mut()[..values.len()].copy_from_slice(&values);
        }
        Ok(())
    }
}

impl ReferenceProgram {
    fn product(&self, matrix: MatrixId, x: &[f32]) -> Vec<f32> {
        self.matrices[matrix.0].as_floats().chunks(x.len()).map(|w| dot(w, x)).collect()
    }

    fn linear(&self, op: &Linear, token: &mut Token) {
        let mut y = self.product(op.matrix, &normed(op.norm.as_ref(), &token[op.input.0]));
        if let Some(bias) = &op.bias {
            y = add(&y, bias);
        }
        token[op.output.0] = finish(op.epilogue, y, &token[op.output.0]);
    }

    fn experts(&self, op: &Experts, token: &mut Token) {
        let x = normed(op.norm.as_ref(), &token[op.input.0]);
        let mut choices = vec![Choice::default(); op.router.chosen];
        op.router.choose(&token[op.logits.0], &mut vec![0.0; op.router.scratch_floats()], &mut choices);
        let mut sum = vec![0.0; x.len()];
        for Choice { expert, weight } in choices {
            let gated = finish(op.gate, self.product(op.experts[expert].gate_up, &x), &[]);
            sum.iter_mut().zip(self.product(op.experts[expert].down, &gated)).for_each(|(sum, y)| *sum += weight * y);
        }
        token[op.output.0] = finish(op.epilogue, sum, &token[op.output.0]);
    }

    /// The cache is `[position][layer][all keys, then all values]`.
    fn attention(&self, op: &Attention, token: &mut Token, position: usize, cache: &mut [f32]) {
        let KvShape { layers, kv_heads, head_dim } = self.plan.kv;
        let kv_width = kv_heads * head_dim;
        let row_at = |position: usize| (position * layers + op.cache_layer) * 2 * kv_width;

        let mut qkv = token[op.qkv.0].clone();
        let mut turns = vec![0.0; 2 * self.plan.rotary.frequencies.len()];
        self.plan.rotary.turns(position, &mut turns);
        qkv.chunks_mut(head_dim).take(op.heads + kv_heads).for_each(|head| Rotary::apply(&turns, head));
        let (queries, kv) = qkv.split_at(op.heads * head_dim);
        cache[row_at(position)..][..2 * kv_width].copy_from_slice(kv);

        for (head, (query, out)) in queries.chunks(head_dim).zip(token[op.output.0].chunks_mut(head_dim)).enumerate() {
            let kv_head = head / (op.heads / kv_heads);
            let key = |position| &cache[row_at(position) + kv_head * head_dim..][..head_dim];
            let value = |position| &cache[row_at(position) + kv_width + kv_head * head_dim..][..head_dim];
            let weights = softmax((0..=position).map(|past| dot(query, key(past)) * op.scale).collect());
            for (component, out) in out.iter_mut().enumerate() {
                *out = weights.iter().enumerate().map(|(past, weight)| weight * value(past)[component]).sum();
            }
        }
    }
}

/// Shows `visit` each token in turn, with its position and its sequence's latents and recurrent state.
fn in_order(spans: &mut [Span], tokens: &mut [Token], visit: impl Fn(&mut Token, usize, &mut [f32], &mut [f32])) {
    let mut tokens = tokens.iter_mut();
    for span in spans {
        let state = span.state.as_mut().expect("the plan has state");
        let (latents, recurrent) =
            (Pages::of(state.latents).as_floats_mut(), Pages::of(state.recurrent).as_floats_mut());
        for (position, token) in (span.position..span.position + span.tokens.len()).zip(&mut tokens) {
            visit(token, position, latents, recurrent);
        }
    }
}

fn normed(norm: Option<&Norm>, x: &[f32]) -> Vec<f32> {
    norm.map_or_else(|| x.to_vec(), |norm| norm.apply(x))
}

fn finish(epilogue: Epilogue, y: Vec<f32>, earlier: &[f32]) -> Vec<f32> {
    let (gate, up) = y.split_at(y.len() / 2);
    let gated = |join: &dyn Fn(f32, f32) -> f32| gate.iter().zip(up).map(|(&g, &u)| join(g, u)).collect();
    let (silu, cap) = (|x: f32| x * sigmoid(x), |x: f32, cap: f32| cap * (x / cap).tanh());
    match epilogue {
        Epilogue::Store => y,
        Epilogue::Add => add(earlier, &y),
        Epilogue::SwiGlu => gated(&|g, u| silu(g) * u),
        Epilogue::ClampedSwiGlu { limit } => gated(&|g, u| silu(g.min(limit)) * u.clamp(-limit, limit)),
        Epilogue::Situ { gate_cap, up_cap } => {
            gated(&|g, u| cap(g, gate_cap) * sigmoid(g) * up_cap.map_or(u, |c| cap(u, c)))
        }
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Summed in f64, so that the yardstick's own error does not grow with the width.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn add(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn softmax(scores: Vec<f32>) -> Vec<f32> {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter().map(|score| (score - max).exp() / total).collect()
}
