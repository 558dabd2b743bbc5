//! Joins a model's parts and the user's stages into a plan.

use super::{ModelFlow, Parts, PlanBuilder, Step};
use crate::Result;
use crate::cache::StateShape;
use crate::error::ensure;
use crate::numbers::all_finite;
use crate::plan::{Action, Buffer, BufferId, Epilogue, Experts, Linear, Norm, Normalize, Op, Plan, Residual, Visit};

/// What a call collects beside the flow's output.
#[derive(Debug, Clone)]
pub(crate) enum Tap {
    Capture {
        name: String,
        width: usize,
    },
    /// One layer's keys, before their rotation, and then its values.
    KeysAndValues,
}

/// A flow and its plan.
#[derive(Debug, Clone)]
pub(crate) struct Lowered {
    pub flow: ModelFlow,
    pub plan: Plan,
    pub taps: Vec<Tap>,
    /// The residual sums so far: the hidden state, then one for each block of attention residuals.
    sums: Vec<BufferId>,
}

impl Lowered {
    pub fn new(flow: &ModelFlow, parts: &Parts) -> Result<Self> {
        flow.shape.check(parts.config.context_length)?;
        ensure!(flow.profile.chunk_tokens > 0, InvalidArgument, "the profile's chunk_tokens is 0");
        let (plan, sums) = (parts.frame.clone(), vec![PlanBuilder::HIDDEN]);
        let mut lowered = Self { flow: flow.clone(), plan, taps: Vec::new(), sums };
        lowered.replay(&parts.embedding.ops);
        flow.body()?.into_iter().try_for_each(|step| lowered.step(step, parts))?;
        lowered.replay(&parts.ending.ops);
        lowered.finish(parts)?;

        let has_only_kv = lowered.plan.state == StateShape::default();
        for (is_set, name) in [(flow.export_kv, "export_kv"), (flow.custom_mask, "custom_mask")] {
            ensure!(has_only_kv || !is_set, Unsupported, "{name} is for models without latent or delta attention");
        }
        Ok(lowered)
    }

    fn resolve(&self, buffer: BufferId) -> BufferId {
        if buffer == PlanBuilder::SUM { self.sums[self.sums.len() - 1] } else { buffer }
    }

    fn step(&mut self, step: &Step, parts: &Parts) -> Result<()> {
        let buffer = self.resolve(parts.stream);
        let (width, hidden_size) = (self.plan.width(buffer), parts.config.hidden_size);
        let visit = |name: &String, action| Op::Visit(Visit { name: name.clone(), buffer, columns: 0..width, action });
        match step {
            Step::Layer(index) => self.replay(&parts.layer(*index)?.ops),
            Step::AddVector(vector) => {
                let given = vector.len();
                ensure!(given == hidden_size, InvalidArgument, "a vector of {given} cannot be added to {hidden_size}");
                ensure!(all_finite(vector), InvalidArgument, "the vector to add holds NaN or infinity");
                self.plan.ops.push(Op::AddVector { vector: vector.repeat(width / given).into(), output: buffer });
            }
            Step::Capture(name) => {
                let is_taken =
                    self.taps.iter().any(|tap| matches!(tap, Tap::Capture { name: taken, .. } if taken == name));
                ensure!(!is_taken, InvalidArgument, "two stages capture under the name \"{name}\"");
                self.plan.ops.push(visit(name, Action::Capture(self.taps.len())));
                self.taps.push(Tap::Capture { name: name.clone(), width });
            }
            Step::Call(name, function) => self.plan.ops.push(visit(name, Action::Call(function.clone()))),
            Step::Embedding | Step::Head => unreachable!("the body lies between them"),
        }
        Ok(())
    }

    /// Adds a part's operations, each with its own place in the caches.
    fn replay(&mut self, ops: &[Op]) {
        for mut op in ops.iter().cloned() {
            match &mut op {
                Op::Linear(Linear { epilogue, output, .. }) | Op::Experts(Experts { epilogue, output, .. }) => {
                    if *output == PlanBuilder::SUM && *epilogue == Epilogue::Store {
                        self.sums.push(BufferId(self.plan.buffers.len()));
                        self.plan.buffers.push(Buffer { name: "sum", width: self.plan.width(PlanBuilder::HIDDEN) });
                    }
                    *output = self.resolve(*output);
                }
                Op::Residual(Residual::Blend { sources, .. }) => sources.clone_from(&self.sums),
                Op::Attention(op) => {
                    op.cache_layer = self.plan.kv.layers;
                    self.plan.kv.layers += 1;
                    if self.flow.export_kv {
                        let columns = op.heads * self.plan.kv.head_dim..self.plan.width(op.qkv);
                        let (name, action) = ("keys and values".into(), Action::Capture(self.taps.len()));
                        self.plan.ops.push(Op::Visit(Visit { name, buffer: op.qkv, columns, action }));
                        self.taps.push(Tap::KeysAndValues);
                    }
                }
                Op::LatentAttention(op) => self.plan.state.place_history(&mut op.history),
                Op::Indexer(op) => {
                    self.plan.state.place_history(&mut op.history);
                    self.plan.state.place_recurrent(&mut op.unfinished);
                }
                Op::DeltaAttention(op) => self.plan.state.place_recurrent(&mut op.state),
                _ => {}
            }
            match op {
                Op::Linear(op) => self.linear(op),
                op => self.plan.ops.push(op),
            }
        }
    }

    fn normalize(&mut self, input: BufferId, norm: Norm, name: &'static str) -> BufferId {
        let width = self.plan.width(input);
        let output = self.plan.buffer(name, width);
        self.plan.ops.push(Op::Normalize(Normalize { input, norm, group: width, output }));
        output
    }

    fn linear(&mut self, mut op: Linear) {
        if self.flow.profile.fusion {
            return self.plan.ops.push(Op::Linear(op));
        }
        if let Some(norm) = op.norm.take() {
            op.input = self.normalize(op.input, norm, "normed");
        }
        let mut addition = None;
        if op.epilogue == Epilogue::Add {
            let product = self.plan.buffer("product", self.plan.width(op.output));
            addition = Some(Op::Add { input: product, output: op.output });
            (op.epilogue, op.output) = (Epilogue::Store, product);
        }
        self.plan.ops.extend([Op::Linear(op)].into_iter().chain(addition));
    }

    fn finish(&mut self, parts: &Parts) -> Result<()> {
        let (norm, input) = parts.final_norm.clone();
        self.plan.output = if self.flow.output.needs_head() {
            let (head, output) = (parts.head()?.clone(), self.plan.buffer("logits", parts.config.vocab_size));
            let (matrix, bias, epilogue) = (head.matrix, head.bias, Epilogue::Store);
            self.linear(Linear { input, norm: Some(norm), matrix, bias, epilogue, output });
            output
        } else {
            self.normalize(input, norm, "output")
        };
        let last = self.plan.ops.iter().rposition(Op::needs_all_rows).unwrap_or(0);
        self.plan.ops.insert(last + 1, Op::KeepOutputRows);
        Ok(())
    }
}
