//! Routed experts. A step's tokens are sorted by expert, so that each expert is read once.

use super::grouped::Products;
use super::lanes::add_scaled;
use super::{Step, member};
use crate::Result;
use crate::backend::MAX_STEP_TOKENS;
use crate::backend::cpu::linear::PackedLinear;
use crate::backend::cpu::matrix::Matrices;
use crate::backend::cpu::rows::Rows;
use crate::backend::cpu::shared::{Shared, carve};
use crate::backend::cpu::simd::Simd;
use crate::plan::{Choice, Epilogue, Experts, Linear, Plan};

pub(in crate::backend::cpu) struct PackedExperts {
    op: Experts,
    gate_ups: Vec<PackedLinear>,
    downs: Vec<PackedLinear>,
}

/// A *pair* is a token and one of its choices. Each has a row here, in the order of the experts.
pub(super) struct ExpertWork {
    choices: Vec<Choice>,
    row_of_pair: Vec<usize>,
    token_of_row: Vec<usize>,
    /// For each expert: its pairs, and then the next of its rows.
    tallies: Vec<usize>,
    gated: Rows,
    results: Rows,
}

impl ExpertWork {
    pub fn new(plan: &Plan) -> Result<Self> {
        let most = |size: &dyn Fn(&Experts) -> usize| plan.mixtures().map(size).max().unwrap_or(0);
        let pairs = MAX_STEP_TOKENS * most(&|op| op.router.chosen);
        Ok(Self {
            choices: vec![Choice::default(); pairs],
            row_of_pair: vec![0; pairs],
            token_of_row: vec![0; pairs],
            tallies: vec![0; most(&|op| op.experts.len())],
            gated: Rows::with_count(most(&|op| plan.matrices[op.experts[0].down.0].columns()), pairs)?,
            results: Rows::with_count(most(&|op| plan.width(op.output)), pairs)?,
        })
    }

    fn sort(&mut self, tokens: usize, chosen: usize, products: &mut Products) {
        let choices = &self.choices[..tokens * chosen];
        self.tallies.fill(0);
        choices.iter().for_each(|choice| self.tallies[choice.expert] += 1);
        products.assign(self.tallies.iter().copied());
        self.tallies.iter_mut().fold(0, |start, tally| start + std::mem::replace(tally, start));
        for (pair, choice) in choices.iter().enumerate() {
            let row = &mut self.tallies[choice.expert];
            (self.row_of_pair[pair], self.token_of_row[*row]) = (*row, pair / chosen);
            *row += 1;
        }
    }
}

impl PackedExperts {
    pub(super) fn new(op: &Experts, matrices: &Matrices) -> Self {
        let Experts { input, output, .. } = *op;
        let linear =
            |matrix, norm, epilogue| member(matrices, Linear { input, norm, matrix, bias: None, epilogue, output });
        Self {
            op: op.clone(),
            gate_ups: op.experts.iter().map(|expert| linear(expert.gate_up, op.norm.clone(), op.gate)).collect(),
            downs: op.experts.iter().map(|expert| linear(expert.down, None, Epilogue::Store)).collect(),
        }
    }

    pub(super) fn run<S: Simd>(
        &self,
        step: &mut Step<S>,
        work: &mut ExpertWork,
        products: &mut Products,
    ) -> Result<()> {
        let (op, s, tokens, chosen) = (&self.op, step.s, step.rows, self.op.router.chosen);
        let (logits, choices) = (&step.buffers[op.logits.0], Shared::new(&mut work.choices));
        step.pool.for_each(tokens, |token, mut scratch| {
            // SAFETY: each token has its own choices.
            let choices = unsafe { choices.slice(token * chosen, chosen) };
            op.router.choose(logits.values(token), carve(&mut scratch, op.router.scratch_floats()), choices);
            Ok(())
        })?;
        work.sort(tokens, chosen, products);

        let width = step.matrices.get(op.experts[0].down).width;
        let (mut multiplier, buffers) = step.multiplier();
        let input = |row: usize| buffers[op.input.0].values(work.token_of_row[row]);
        products.run(&mut multiplier, &self.gate_ups, &input, &mut work.gated)?;
        products.run(&mut multiplier, &self.downs, &|row| &work.gated.row(row)[..width], &mut work.results)?;

        let output = &mut step.buffers[op.output.0];
        let width = output.width;
        output.for_each_row(step.pool, tokens, |token, out| {
            if op.epilogue == Epilogue::Store {
                out.fill(0.0);
            }
            for pair in token * chosen..(token + 1) * chosen {
                add_scaled(s, &mut out[..width], work.choices[pair].weight, work.results.row(work.row_of_pair[pair]));
            }
        })
    }
}
