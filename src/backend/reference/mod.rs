//! Plain loops that read like the formulas. Every fast kernel is tested against them.

mod experts;
mod mixers;
mod residual;

use std::sync::Arc;

use super::{Backend, Exchange, Program, Progress, Source, Span, WeightBytes, output_rows};
use crate::cache::{BLOCK_TOKENS, KvDtype, KvLayout, KvShape};
use crate::error::ensure;
use crate::memory::{Allocator, Host, Pages};
use crate::plan::{Attention, Epilogue, Home, Linear, Matrix, MatrixId, Norm, Op, Plan, Rotary, Vector};
use crate::{KvCache, ModelOptions, Result, Weights};

pub(crate) struct Reference;

impl Backend for Reference {
    fn description(&self) -> String {
        "reference".into()
    }

    fn allocator(&self) -> &dyn Allocator {
        &Host
    }

    fn arithmetic(&self) -> Option<&str> {
        Some("reference")
    }

    fn host_bytes(&self, matrix: &Matrix, _: ModelOptions) -> Option<usize> {
        Some(bytes(matrix))
    }

    fn compile(&self, plan: &Plan, options: ModelOptions, progress: Progress<'_>) -> Result<Box<dyn Program>> {
        ensure!(options.weights == Weights::Stored, Unsupported, "the reference back end runs stored weights only");
        ensure!(options.kv_cache == KvCache::Full, Unsupported, "the reference back end has no 8-bit cache");
        let (mut matrices, mut on_disk) = (Vec::new(), Vec::new());
        for (index, matrix) in plan.matrices.iter().enumerate() {
            let home = plan.placement.home(MatrixId(index));
            matrices.push(if home == Home::Memory { read(matrix)? } else { Pages::new(0)? });
            on_disk.push((home == Home::Disk).then(|| matrix.without_digest()));
            progress(matrices.len() as f32 / plan.matrices.len() as f32)?;
        }
        Ok(Box::new(ReferenceProgram { plan: plan.clone(), matrices: matrices.into(), on_disk: on_disk.into() }))
    }
}

fn bytes(matrix: &Matrix) -> usize {
    4 * matrix.rows() * matrix.columns()
}

fn read(matrix: &Matrix) -> Result<Pages> {
    let mut values = Pages::new(bytes(matrix))?;
    matrix.read_rows(0..matrix.rows(), values.as_floats_mut())?;
    Ok(values)
}

struct ReferenceProgram {
    plan: Plan,
    /// Empty for the experts that are not in memory.
    matrices: Arc<[Pages]>,
    on_disk: Arc<[Option<Matrix>]>,
}

/// One token's row of every buffer.
type Token = Vec<Vec<f32>>;

impl Program for ReferenceProgram {
    fn kv_dtype(&self) -> KvDtype {
        KvDtype::F32
    }

    fn weight_bytes(&self) -> WeightBytes {
        WeightBytes::of(&self.plan, |index| bytes(&self.plan.matrices[index]))
    }

    fn derive(&self, plan: &Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(Self { plan: plan.clone(), matrices: self.matrices.clone(), on_disk: self.on_disk.clone() }))
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        Exchange::new(&self.plan)?.run(spans, |exchange, spans| self.step(exchange, spans))
    }
}

impl ReferenceProgram {
    fn step(&self, exchange: &mut Exchange, spans: &mut [Span]) -> Result<()> {
        let blank: Token = self.plan.buffers.iter().map(|buffer| vec![0.0; buffer.width]).collect();
        let mut tokens = vec![blank; spans.iter().map(|span| span.tokens.len()).sum()];
        for state in spans.iter_mut().filter_map(|span| span.state.as_mut()) {
            if let Some(start) = &mut state.start {
                Pages::of(state.recurrent).copy_from_slice(Pages::of(*start));
            }
        }
        for op in &self.plan.ops {
            exchange.check_cancelled(spans)?;
            match op {
                Op::Embed { table, output } => {
                    let (table, width) = (self.matrices[table.0].as_floats(), self.plan.width(*output));
                    for (token, source) in tokens.iter_mut().zip(spans.iter().flat_map(|span| span.sources(width))) {
                        token[output.0] = match source {
                            Source::Id(id) => table[id as usize * width..][..width].to_vec(),
                            Source::Row(row) => row.to_vec(),
                        };
                    }
                }
                Op::Linear(linear) => tokens.iter_mut().for_each(|token| self.linear(linear, token)),
                Op::Normalize(op) => tokens.iter_mut().for_each(|token| {
                    let groups = token[op.input.0].chunks(op.group).zip(op.norm.gain.chunks(op.group));
                    let normed = |(x, gain)| Norm { gain: Vector::from(gain), ..op.norm }.apply(x);
                    let values: Vec<f32> = groups.flat_map(normed).collect();
                    token[op.output.0][..values.len()].copy_from_slice(&values);
                }),
                Op::Add { input, output } => {
                    tokens.iter_mut().for_each(|token| token[output.0] = add(&token[output.0], &token[input.0]));
                }
                Op::AddVector { vector, output } => {
                    tokens.iter_mut().for_each(|token| token[output.0] = add(&token[output.0], vector));
                }
                Op::Visit(op) => {
                    for (span, tokens) in by_span(spans, &mut tokens) {
                        let columns = |token: &Token| token[op.buffer.0][op.columns.clone()].to_vec();
                        let mut rows: Vec<f32> = tokens.iter().flat_map(columns).collect();
                        span.visit(op, &mut rows)?;
                        for (token, row) in tokens.iter_mut().zip(rows.chunks(op.columns.len())) {
                            token[op.buffer.0][op.columns.clone()].copy_from_slice(row);
                        }
                    }
                }
                Op::Attention(op) => by_span(spans, &mut tokens).for_each(|(span, own)| self.attention(op, span, own)),
                Op::LatentAttention(op) => in_order(spans, &mut tokens, |token, position, latents, _| {
                    self.latent_attention(op, token, position, latents);
                }),
                Op::Indexer(op) => in_order(spans, &mut tokens, |token, position, latents, recurrent| {
                    self.index(op, token, position, latents, recurrent);
                }),
                Op::DeltaAttention(op) => in_order(spans, &mut tokens, |token, _, _, recurrent| {
                    mixers::delta_attention(op, token, recurrent);
                }),
                Op::Experts(op) => self.experts(op, &mut tokens, exchange)?,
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

    fn product(&self, matrix: MatrixId, x: &[f32]) -> Vec<f32> {
        product(&self.matrices[matrix.0], x)
    }

    fn linear(&self, op: &Linear, token: &mut Token) {
        let mut y = self.product(op.matrix, &normed(op.norm.as_ref(), &token[op.input.0]));
        if let Some(bias) = &op.bias {
            y = add(&y, bias);
        }
        token[op.output.0] = finish(op.epilogue, y, &token[op.output.0]);
    }

    /// A block of the cache is `[slot][layer][all keys, then all values]`.
    fn attention(&self, op: &Attention, span: &mut Span, tokens: &mut [Token]) {
        let KvShape { layers, kv_heads, head_dim } = self.plan.kv;
        let (kv_width, layout) = (kv_heads * head_dim, KvLayout::new(self.plan.kv, KvDtype::F32));
        let row_at = |slot: usize| {
            layout.head_offset(slot / BLOCK_TOKENS, 0, 0) / 4
                + (slot % BLOCK_TOKENS * layers + op.cache_layer) * 2 * kv_width
        };
        let mut queries = Vec::new();
        for (index, token) in tokens.iter().enumerate() {
            let (mut qkv, mut turns) = (token[op.qkv.0].clone(), vec![0.0; 2 * self.plan.rotary.frequencies.len()]);
            self.plan.rotary.turns(span.turn_position(index), &mut turns);
            qkv.chunks_mut(head_dim).take(op.heads + kv_heads).for_each(|head| Rotary::apply(&turns, head));
            let kv = qkv.split_off(op.heads * head_dim);
            Pages::of(span.kv).as_floats_mut()[row_at(span.position + index)..][..kv.len()].copy_from_slice(&kv);
            queries.push(qkv);
        }
        let (cache, end) = (Pages::of(span.kv).as_floats(), span.position + tokens.len());
        for (index, (token, queries)) in tokens.iter_mut().zip(queries).enumerate() {
            let sees =
                |&slot: &usize| span.extras.mask.map_or(slot <= span.position + index, |mask| mask.sees(index, slot));
            let seen: Vec<usize> = (0..end).filter(sees).collect();
            let heads = queries.chunks(head_dim).zip(token[op.output.0].chunks_mut(head_dim));
            for (head, (query, out)) in heads.enumerate() {
                let kv_head = head / (op.heads / kv_heads);
                let key = |slot| &cache[row_at(slot) + kv_head * head_dim..][..head_dim];
                let value = |slot| &cache[row_at(slot) + kv_width + kv_head * head_dim..][..head_dim];
                let weights = softmax(seen.iter().map(|&slot| dot(query, key(slot)) * op.scale).collect());
                for (component, out) in out.iter_mut().enumerate() {
                    *out = seen.iter().zip(&weights).map(|(&slot, weight)| weight * value(slot)[component]).sum();
                }
            }
        }
    }
}

fn by_span<'a, 'b>(
    spans: &'a mut [Span<'b>],
    mut tokens: &'a mut [Token],
) -> impl Iterator<Item = (&'a mut Span<'b>, &'a mut [Token])> {
    spans.iter_mut().map(move |span| {
        let own = tokens.split_off_mut(..span.tokens.len()).expect("each token has a row");
        (span, own)
    })
}

/// Shows `visit` each token in turn, with its position and its sequence's latents and recurrent state.
fn in_order(spans: &mut [Span], tokens: &mut [Token], visit: impl Fn(&mut Token, usize, &mut [f32], &mut [f32])) {
    for (span, tokens) in by_span(spans, tokens) {
        let state = span.state.as_mut().expect("the plan has state");
        let (latents, recurrent) =
            (Pages::of(state.latents).as_floats_mut(), Pages::of(state.recurrent).as_floats_mut());
        (span.position..).zip(tokens).for_each(|(position, token)| visit(token, position, latents, recurrent));
    }
}

fn product(matrix: &Pages, x: &[f32]) -> Vec<f32> {
    matrix.as_floats().chunks(x.len()).map(|w| dot(w, x)).collect()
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
