//! Routed experts.

use super::{BufferId, Epilogue, Linear, MatrixId, Norm, Vector};

pub(crate) const MAX_CHOSEN: usize = 64;

/// An expert that a token has chosen, and the weight of its output.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Choice {
    pub expert: usize,
    pub weight: f32,
}

/// What turns the router's logits into scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scoring {
    Sigmoid = 0,
    Softmax = 1,
}

/// Chooses by `score + bias`, and weighs by the score alone.
#[derive(Debug, Clone)]
pub(crate) struct Router {
    pub scoring: Scoring,
    pub bias: Vector,
    pub chosen: usize,
    /// Runs of experts, ranked by the sum of their two best.
    pub groups: usize,
    pub kept_groups: usize,
    /// Whether the chosen weights are made to sum to one, before `scale`.
    pub normalize: bool,
    pub scale: f32,
}

/// Removes the largest rank, the first of equals, and gives its index.
fn take_best(ranks: &mut [f32]) -> usize {
    let best = (1..ranks.len()).fold(0, |best, index| if ranks[index] > ranks[best] { index } else { best });
    ranks[best] = f32::NEG_INFINITY;
    best
}

impl Router {
    pub fn scratch_floats(&self) -> usize {
        self.bias.len() + self.groups
    }

    /// The choices are distinct even if a logit is NaN; a weight is then NaN or the expert is passed over.
    pub fn choose(&self, logits: &[f32], scratch: &mut [f32], choices: &mut [Choice]) {
        let softmax = (self.scoring == Scoring::Softmax).then(|| {
            let peak = logits.iter().copied().fold(f32::MIN, f32::max);
            (peak, logits.iter().map(|logit| (logit - peak).exp()).sum::<f32>())
        });
        let score = |expert: usize| match softmax {
            Some((peak, total)) => (logits[expert] - peak).exp() / total,
            None => 1.0 / (1.0 + (-logits[expert]).exp()),
        };
        let (ranks, group_ranks) = scratch[..self.scratch_floats()].split_at_mut(self.bias.len());
        for (expert, rank) in ranks.iter_mut().enumerate() {
            *rank = (score(expert) + self.bias[expert]).max(f32::MIN);
        }
        if self.kept_groups < self.groups {
            let size = ranks.len() / self.groups;
            for (group, rank) in ranks.chunks(size).zip(&mut *group_ranks) {
                let two_best =
                    |(first, second): (f32, f32), &rank: &f32| (first.max(rank), second.max(first.min(rank)));
                let (first, second) = group.iter().fold((f32::MIN, f32::MIN), two_best);
                *rank = (first + second).max(f32::MIN);
            }
            for _ in 0..self.kept_groups {
                take_best(group_ranks);
            }
            let dropped = ranks.chunks_mut(size).zip(&*group_ranks).filter(|(_, rank)| **rank > f32::NEG_INFINITY);
            dropped.for_each(|(group, _)| group.fill(f32::NEG_INFINITY));
        }
        for choice in choices.iter_mut() {
            let expert = take_best(ranks);
            *choice = Choice { expert, weight: score(expert) };
        }
        let total = if self.normalize { choices.iter().map(|choice| choice.weight).sum::<f32>() + 1e-20 } else { 1.0 };
        choices.iter_mut().for_each(|choice| choice.weight = choice.weight / total * self.scale);
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Expert {
    pub gate_up: MatrixId,
    pub down: MatrixId,
}

/// `epilogue(Σ weight * down · gate(gate_up · norm(input)))` over the experts that the router chooses.
#[derive(Debug, Clone)]
pub(crate) struct Experts {
    pub input: BufferId,
    pub norm: Option<Norm>,
    pub logits: BufferId,
    pub router: Router,
    /// All of one shape.
    pub experts: Vec<Expert>,
    /// A gated epilogue.
    pub gate: Epilogue,
    /// `Store` or `Add`.
    pub epilogue: Epilogue,
    pub output: BufferId,
}

impl Experts {
    /// An expert's two products, over the given matrices. Their rows are the operation's own, and no buffers.
    pub fn products(&self, [gate_up, down]: [MatrixId; 2]) -> [Linear; 2] {
        let Self { input, output, .. } = *self;
        [(gate_up, self.norm.clone(), self.gate), (down, None, Epilogue::Store)]
            .map(|(matrix, norm, epilogue)| Linear { input, norm, matrix, bias: None, epilogue, output })
    }
}
