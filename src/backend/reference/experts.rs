//! Routed experts, a token at a time. One that stays on the disk is read for each use.

use super::{ReferenceProgram, Token, finish, normed, product, read};
use crate::Result;
use crate::backend::Exchange;
use crate::plan::{Choice, Experts, MatrixId};

impl ReferenceProgram {
    pub(super) fn experts(&self, op: &Experts, tokens: &mut [Token], exchange: &mut Exchange) -> Result<()> {
        let (width, owned) = (self.plan.width(op.output), self.plan.placement.owned(op));
        let mut choices = vec![Choice::default(); tokens.len() * op.router.chosen];
        let mut sums = vec![0.0; tokens.len() * width];
        for ((token, choices), sum) in
            tokens.iter().zip(choices.chunks_mut(op.router.chosen)).zip(sums.chunks_mut(width))
        {
            let x = normed(op.norm.as_ref(), &token[op.input.0]);
            op.router.choose(&token[op.logits.0], &mut vec![0.0; op.router.scratch_floats()], choices);
            for &Choice { expert, weight } in choices.iter().filter(|choice| owned.contains(&choice.expert)) {
                let gated = finish(op.gate, self.expert_product(op.experts[expert].gate_up, &x)?, &[]);
                let y = self.expert_product(op.experts[expert].down, &gated)?;
                sum.iter_mut().zip(y).for_each(|(sum, y)| *sum += weight * y);
            }
        }
        if !exchange.is_alone() && !tokens.is_empty() {
            exchange.own_part().copy_from_slice(&sums);
            sums = exchange.sum(&choices)?.to_vec();
        }
        for (token, sum) in tokens.iter_mut().zip(sums.chunks(width)) {
            token[op.output.0] = finish(op.epilogue, sum.to_vec(), &token[op.output.0]);
        }
        Ok(())
    }

    fn expert_product(&self, matrix: MatrixId, x: &[f32]) -> Result<Vec<f32>> {
        match &self.on_disk[matrix.0] {
            Some(matrix) => Ok(product(&read(matrix)?, x)),
            None => Ok(self.product(matrix, x)),
        }
    }
}
