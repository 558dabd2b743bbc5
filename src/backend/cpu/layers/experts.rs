//! Routed experts. A step's tokens are sorted by expert, so that each expert is read once.

use std::ops::Range;

use super::grouped::{Multiplier, Products};
use super::lanes::add_scaled;
use super::{Step, member};
use crate::Result;
use crate::backend::MAX_STEP_TOKENS;
use crate::backend::cpu::linear::PackedLinear;
use crate::backend::cpu::matrix::Matrices;
use crate::backend::cpu::rows::Rows;
use crate::backend::cpu::shared::{Shared, carve};
use crate::backend::cpu::simd::Simd;
use crate::plan::{Choice, Epilogue, Experts, Placement, Plan};

/// How many experts the disk is asked for beyond the one that is being packed.
const READ_AHEAD: usize = 2;

pub(in crate::backend::cpu) struct PackedExperts {
    op: Experts,
    owned: Range<usize>,
    /// For each owned expert, unless they stay on the disk.
    gate_ups: Vec<PackedLinear>,
    downs: Vec<PackedLinear>,
}

/// A chosen expert of this rank's.
#[derive(Clone, Copy)]
struct Turn {
    expert: usize,
    pairs: usize,
    /// Its place among the packed experts, if it is one of them.
    member: Option<usize>,
}

/// A *pair* is a token and one of its choices. Each that this rank serves has a row here, in the order of the turns.
pub(super) struct ExpertWork {
    choices: Vec<Choice>,
    row_of_pair: Vec<usize>,
    token_of_row: Vec<usize>,
    /// For each expert: its pairs, and then the next of its rows.
    tallies: Vec<usize>,
    /// Those that are packed come first, before reading the others can push them out of the cache.
    turns: Vec<Turn>,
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
            turns: Vec::with_capacity(most(&|op| op.experts.len())),
            gated: Rows::with_count(most(&|op| plan.matrices[op.experts[0].down.0].columns()), pairs)?,
            results: Rows::with_count(most(&|op| plan.width(op.output)), pairs)?,
        })
    }

    fn sort(&mut self, experts: &PackedExperts, tokens: usize, mut member: impl FnMut(usize) -> Option<usize>) {
        let (chosen, owned) = (experts.op.router.chosen, &experts.owned);
        let served = self.choices[..tokens * chosen].iter().enumerate().filter(|(_, c)| owned.contains(&c.expert));
        self.tallies.fill(0);
        served.clone().for_each(|(_, choice)| self.tallies[choice.expert] += 1);
        let wanted = self.tallies.iter().copied().enumerate().filter(|&(_, pairs)| pairs > 0);
        self.turns.clear();
        self.turns.extend(wanted.map(|(expert, pairs)| Turn { expert, pairs, member: member(expert) }));
        self.turns.sort_unstable_by_key(|turn| (turn.member.is_none(), turn.expert));
        self.turns.iter().fold(0, |start, turn| start + std::mem::replace(&mut self.tallies[turn.expert], start));
        for (pair, choice) in served {
            let row = &mut self.tallies[choice.expert];
            (self.row_of_pair[pair], self.token_of_row[*row]) = (*row, pair / chosen);
            *row += 1;
        }
    }

    /// Assigns the rows of the experts that are packed, and says how many experts those are.
    fn assign_packed(&self, products: &mut Products) -> usize {
        products.assign_from(0, self.turns.iter().map_while(|turn| Some((turn.member?, turn.pairs))));
        self.turns.partition_point(|turn| turn.member.is_some())
    }

    /// Takes the rows that `products` has assigned through both of their experts' matrices.
    fn multiply<S: Simd>(
        &mut self,
        multiplier: &mut Multiplier<S>,
        products: &mut Products,
        [gate_ups, downs]: [&[PackedLinear]; 2],
        (input, inner_width): (&Rows, usize),
    ) -> Result<()> {
        products.run(multiplier, gate_ups, &|row| input.values(self.token_of_row[row]), &mut self.gated)?;
        products.run(multiplier, downs, &|row| &self.gated.row(row)[..inner_width], &mut self.results)
    }
}

impl PackedExperts {
    pub(super) fn new(op: &Experts, matrices: &Matrices, placement: &Placement) -> Self {
        let resident = placement.own_experts(op).iter().filter(|_| placement.cache.is_none());
        let members = resident.map(|expert| op.products([expert.gate_up, expert.down]).map(|op| member(matrices, op)));
        let (gate_ups, downs) = members.map(<(_, _)>::from).unzip();
        Self { op: op.clone(), owned: placement.owned(op), gate_ups, downs }
    }

    pub(super) fn run<S: Simd>(
        &self,
        step: &mut Step<S>,
        work: &mut ExpertWork,
        products: &mut Products,
    ) -> Result<()> {
        let (op, tokens, chosen) = (&self.op, step.rows, self.op.router.chosen);
        let (logits, choices) = (&step.buffers[op.logits.0], Shared::new(&mut work.choices));
        step.pool.for_each(tokens, |token, mut scratch| {
            // SAFETY: each token has its own choices.
            let choices = unsafe { choices.slice(token * chosen, chosen) };
            op.router.choose(logits.values(token), carve(&mut scratch, op.router.scratch_floats()), choices);
            Ok(())
        })?;
        self.compute(step, work, products)?;
        self.combine(step, work)
    }

    /// Fills the row of results of each pair that this rank serves.
    fn compute<S: Simd>(&self, step: &mut Step<S>, work: &mut ExpertWork, products: &mut Products) -> Result<()> {
        let (op, s, pool) = (&self.op, step.s, &mut *step.pool);
        let input = (&step.buffers[op.input.0], step.matrices.get(op.experts[0].down).width);
        let Some(mut cache) = step.cache.map(|cache| cache.lock()) else {
            work.sort(self, step.rows, |expert| Some(expert - self.owned.start));
            work.assign_packed(products);
            let members = [&self.gate_ups[..], &self.downs];
            return work.multiply(&mut Multiplier(s, step.matrices, pool), products, members, input);
        };
        work.sort(self, step.rows, |expert| cache.look_up(op, expert));
        let mut done = work.assign_packed(products);
        let mut requested = done;
        loop {
            let horizon = work.turns.len().min(done + 1 + READ_AHEAD);
            work.turns[requested..horizon].iter().for_each(|turn| cache.read_ahead(op, turn.expert));
            requested = horizon;
            let members = [&cache.gate_ups[..], &cache.downs];
            work.multiply(&mut Multiplier(s, &cache.matrices, pool), products, members, input)?;
            // The others come one at a time, so a cache of any size serves a step of any length.
            let Some(&Turn { expert, pairs, .. }) = work.turns.get(done) else { return Ok(()) };
            let slot = cache.fetch(s, pool, op, expert)?;
            products.assign_from(work.tallies[expert] - pairs, [(slot, pairs)].into_iter());
            done += 1;
        }
    }

    /// Adds up each token's results in the order of its choices, and then over the ranks.
    fn combine<S: Simd>(&self, step: &mut Step<S>, work: &ExpertWork) -> Result<()> {
        let (op, s, tokens, chosen) = (&self.op, step.s, step.rows, self.op.router.chosen);
        let add_results = |token: usize, out: &mut [f32]| {
            for pair in token * chosen..(token + 1) * chosen {
                let Choice { expert, weight } = work.choices[pair];
                if self.owned.contains(&expert) {
                    add_scaled(s, out, weight, work.results.row(work.row_of_pair[pair]));
                }
            }
        };
        let output = &mut step.buffers[op.output.0];
        let (width, mut sums) = (output.width, None);
        if !step.exchange.is_alone() {
            let part = Shared::new(step.exchange.own_part());
            step.pool.for_each(tokens, |token, _| {
                // SAFETY: each task has its own row.
                let out = unsafe { part.slice(token * width, width) };
                out.fill(0.0);
                add_results(token, out);
                Ok(())
            })?;
            sums = Some(step.exchange.sum(&work.choices[..tokens * chosen])?);
        }
        output.for_each_row(step.pool, tokens, |token, out| {
            if op.epilogue == Epilogue::Store {
                out.fill(0.0);
            }
            match sums {
                Some(sums) => add_scaled(s, &mut out[..width], 1.0, &sums[token * width..]),
                None => add_results(token, &mut out[..width]),
            }
        })
    }
}
