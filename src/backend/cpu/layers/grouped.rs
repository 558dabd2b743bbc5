//! Many small products in one job: the chosen experts of a layer, or its heads.

use std::ops::Range;

use super::Step;
use crate::Result;
use crate::backend::MAX_STEP_TOKENS;
use crate::backend::cpu::layout::Inputs;
use crate::backend::cpu::linear::PackedLinear;
use crate::backend::cpu::matrix::Matrices;
use crate::backend::cpu::pool::Pool;
use crate::backend::cpu::rows::Rows;
use crate::backend::cpu::shared::{Shared, carve};
use crate::backend::cpu::simd::Simd;
use crate::memory::Pages;
use crate::plan::{MatrixId, Plan};

/// The rows that one matrix multiplies: at least one, and at most a step's tokens.
struct Batch {
    member: usize,
    rows: Range<usize>,
}

pub(super) struct Products {
    batches: Vec<Batch>,
    encoded: Pages,
}

/// The parts of a [`Step`] that products need.
pub(super) struct Multiplier<'a, S>(pub S, pub &'a Matrices, pub &'a mut Pool);

impl<S: Simd> Step<'_, S> {
    pub(super) fn multiplier(&mut self) -> (Multiplier<'_, S>, &[Rows]) {
        (Multiplier(self.s, self.matrices, self.pool), self.buffers)
    }
}

impl Products {
    pub fn new(plan: &Plan, matrices: &Matrices) -> Result<Self> {
        let (mut members, mut bytes) = (0, 0);
        let mut make_room = |ids: &mut dyn ExactSizeIterator<Item = MatrixId>, rows_per_token: usize| {
            members = members.max(ids.len());
            let encoded = |id| PackedLinear::encoded_bytes(matrices.get(id), rows_per_token * MAX_STEP_TOKENS);
            bytes = ids.map(encoded).fold(bytes, usize::max);
        };
        for op in plan.mixtures() {
            make_room(&mut op.experts.iter().map(|expert| expert.gate_up), op.router.chosen);
            make_room(&mut op.experts.iter().map(|expert| expert.down), op.router.chosen);
        }
        for heads in plan.latent_attentions().flat_map(|op| [&op.keys, &op.values]) {
            make_room(&mut heads.iter().copied(), heads.len());
        }
        Ok(Self { batches: Vec::with_capacity(members), encoded: Pages::new(bytes)? })
    }

    /// Gives each member in turn its count of consecutive rows.
    pub fn assign(&mut self, counts: impl Iterator<Item = usize>) {
        self.assign_from(0, counts.enumerate());
    }

    /// Gives each `(member, count)` in turn that many consecutive rows, from `first_row` on.
    pub fn assign_from(&mut self, first_row: usize, shares: impl Iterator<Item = (usize, usize)>) {
        self.batches.clear();
        let mut end = first_row;
        for (member, count) in shares.filter(|&(_, count)| count > 0) {
            self.batches.push(Batch { member, rows: end..end + count });
            end += count;
        }
    }

    /// Multiplies each `input(row)` by the member that has it, into the same row of `output`. Members have one shape.
    pub fn run<'a, S: Simd>(
        &mut self,
        Multiplier(s, matrices, pool): &mut Multiplier<S>,
        members: &[PackedLinear],
        input: &(dyn Fn(usize) -> &'a [f32] + Sync),
        output: &mut Rows,
    ) -> Result<()> {
        let (s, matrices, batches) = (*s, *matrices, &self.batches);
        let matrix = |batch: &Batch| matrices.get(members[batch.member].matrix);
        let Some(last) = batches.last() else { return Ok(()) };
        let row_bytes = batches.iter().map(|batch| PackedLinear::encoded_bytes(matrix(batch), 1)).fold(0, usize::max);
        let (columns, groups) = (matrix(last).columns, matrix(last).groups);

        let encoded = Shared::new(&mut self.encoded);
        let first_row = batches[0].rows.start;
        pool.for_each(last.rows.end - first_row, |task, mut scratch| {
            let row = first_row + task;
            let batch = &batches[batches.partition_point(|batch| batch.rows.end <= row)];
            let (values, padded) = (input(row), carve::<f32>(&mut scratch, columns));
            padded[..values.len()].copy_from_slice(values);
            padded[values.len()..].fill(0.0);
            let (encoded, place) =
                (encoded.starting_at(batch.rows.start * row_bytes), (row - batch.rows.start, batch.rows.len()));
            // SAFETY: each batch has its own bytes, and each of its rows its own records in them.
            unsafe { members[batch.member].encode_row(s, matrices, padded, place, &encoded) };
            Ok(())
        })?;

        let (encoded, output) = (&self.encoded, output.share());
        pool.for_each(batches.len() * groups, |task, scratch| {
            let Batch { member, rows } = &batches[task / groups];
            let inputs = Inputs { bytes: &encoded[rows.start * row_bytes..], tokens: rows.len() };
            let (part, output) = ((task % groups, 0..rows.len()), output.starting_at(rows.start));
            // SAFETY: only this task has this group of these rows.
            unsafe { members[*member].multiply_group(s, matrices, inputs, part, &output, scratch) };
            Ok(())
        })
    }
}
