//! The linear operation: normalise and encode the inputs, multiply, and finish each group while it is in cache.

use std::ops::Range;

use super::gates::gated;
use super::layout::{Inputs, WIDE_BYTES};
use super::matrix::{Matrices, Packed};
use super::pool::Pool;
use super::prefetch::{claim, fetch};
use super::product::BLOCK;
use super::rows::{Rows, SharedRows};
use super::shared::{Shared, carve};
use super::simd::math::sum_of_squares;
use super::simd::{LANES, Simd};
use super::tile::GROUP_ROWS;
use crate::Result;
use crate::backend::MAX_STEP_TOKENS;
use crate::plan::{BufferId, Epilogue, Linear, MatrixId};

pub(super) const SCRATCH_BYTES: usize = 4 * MAX_STEP_TOKENS * GROUP_ROWS + WIDE_BYTES;

/// Fewer tokens than this do not repay decoding a group's weights a second time.
const MIN_SHARE_TOKENS: usize = 48;
/// How many rows of the output are claimed before they are written.
const CLAIMED_TOKENS: usize = 12;

/// A [`Linear`] with its vectors laid out for its packed matrix.
pub(super) struct PackedLinear {
    pub input: BufferId,
    pub output: BufferId,
    pub matrix: MatrixId,
    norm_epsilon: Option<f32>,
    /// The norm's gain and the matrix's factors, in one.
    factors: Vec<f32>,
    /// In the order of the packed rows.
    bias: Option<Vec<f32>>,
    epilogue: Epilogue,
}

impl PackedLinear {
    pub fn new(op: &Linear, matrix: &Packed) -> Self {
        let mut factors = matrix.factors.clone().unwrap_or_else(|| vec![1.0; matrix.columns]);
        if let Some(norm) = &op.norm {
            factors.iter_mut().zip(norm.gain.iter()).for_each(|(factor, gain)| *factor *= gain);
        }
        Self {
            input: op.input,
            output: op.output,
            matrix: op.matrix,
            norm_epsilon: op.norm.as_ref().map(|norm| norm.epsilon),
            factors,
            bias: op.bias.as_ref().map(|bias| matrix.in_packed_order(bias)),
            epilogue: op.epilogue,
        }
    }

    pub fn encoded_bytes(matrix: &Packed, tokens: usize) -> usize {
        matrix.columns.div_ceil(BLOCK) * tokens * matrix.kernel.record_bytes()
    }

    /// Each token is encoded alone, so that its result does not depend on the others.
    pub fn encode<S: Simd>(
        &self,
        s: S,
        matrices: &Matrices,
        pool: &mut Pool,
        input: &Rows,
        tokens: usize,
        encoded: &mut [u8],
    ) -> Result<()> {
        let encoded = Shared::new(encoded);
        pool.for_each(tokens, |token, _| {
            // SAFETY: each task has its own token.
            unsafe { self.encode_row(s, matrices, input.row(token), (token, tokens), &encoded) };
            Ok(())
        })
    }

    /// Encodes a padded row as number `token` of `tokens`.
    ///
    /// # Safety
    /// Nothing else may use this token's records.
    pub unsafe fn encode_row<S: Simd>(
        &self,
        s: S,
        matrices: &Matrices,
        row: &[f32],
        (token, tokens): (usize, usize),
        encoded: &Shared<u8>,
    ) {
        let matrix = matrices.get(self.matrix);
        let (row, record_bytes) = (&row[..matrix.columns], matrix.kernel.record_bytes());
        let scale = self.norm_epsilon.map_or(1.0, |epsilon| {
            let squares: f32 = s.enable(
                #[inline(always)]
                || s.first(sum_of_squares(s, row)),
            );
            1.0 / (squares / matrix.width as f32 + epsilon).sqrt()
        });
        for (block, values) in row.chunks(BLOCK).enumerate() {
            // SAFETY: the caller's promise.
            let record = unsafe { encoded.slice((block * tokens + token) * record_bytes, record_bytes) };
            fetch(values.as_ptr().wrapping_add(BLOCK), BLOCK);
            claim(record.as_ptr().wrapping_add(tokens * record_bytes), record_bytes);
            matrix.kernel.encode_input(values, scale, &self.factors[block * BLOCK..], record);
        }
    }

    pub fn multiply<S: Simd>(
        &self,
        s: S,
        matrices: &Matrices,
        pool: &mut Pool,
        inputs: Inputs,
        output: &mut Rows,
    ) -> Result<()> {
        let (matrix, output) = (matrices.get(self.matrix), output.share());
        // Where there are too few groups to keep every thread busy to the end, the tokens are shared out too.
        let threads = pool.threads();
        let most_shares = (inputs.tokens / MIN_SHARE_TOKENS).max(1);
        let is_even =
            |&shares: &usize| (matrix.groups * shares) % threads == 0 || matrix.groups * shares >= 16 * threads;
        let shares = (1..most_shares).find(is_even).unwrap_or(most_shares);
        pool.for_each(matrix.groups * shares, |task, scratch| {
            let (share, group) = (task / matrix.groups, task % matrix.groups);
            let tokens = inputs.tokens * share / shares..inputs.tokens * (share + 1) / shares;
            // SAFETY: only this task has this group of these tokens.
            unsafe { self.multiply_group(s, matrices, inputs, (group, tokens), &output, scratch) };
            Ok(())
        })
    }

    /// # Safety
    /// Nothing else may use this group's columns of these tokens.
    pub unsafe fn multiply_group<S: Simd>(
        &self,
        s: S,
        matrices: &Matrices,
        inputs: Inputs,
        (group, tokens): (usize, Range<usize>),
        output: &SharedRows,
        mut scratch: &mut [u8],
    ) {
        let (matrix, sums) = (matrices.get(self.matrix), carve::<f32>(&mut scratch, tokens.len() * GROUP_ROWS));
        let (width, end) = (self.group_width(), tokens.end);
        tokens.clone().take(CLAIMED_TOKENS).for_each(|token| output.claim(token, group * width, width));
        matrix.kernel.multiply(matrices.group(matrix, group), inputs, tokens.clone(), sums, scratch);
        s.enable(
            #[inline(always)]
            || {
                for (token, sums) in tokens.zip(sums.as_chunks_mut::<GROUP_ROWS>().0) {
                    if token + CLAIMED_TOKENS < end {
                        output.claim(token + CLAIMED_TOKENS, group * width, width);
                    }
                    // SAFETY: the caller's promise.
                    unsafe { self.finish(s, sums, group, token, output) };
                }
            },
        );
    }

    /// The columns of the output that a group gives.
    fn group_width(&self) -> usize {
        if self.epilogue.is_gated() { GROUP_ROWS / 2 } else { GROUP_ROWS }
    }

    /// # Safety
    /// Nothing else may use this group's columns of this token.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, sums: &[f32], group: usize, token: usize, output: &SharedRows) {
        let mut y = [s.zero(); GROUP_ROWS / LANES];
        for (panel, y) in y.iter_mut().enumerate() {
            *y = s.load(&sums[panel * LANES..]);
            if let Some(bias) = &self.bias {
                *y = s.add(*y, s.load(&bias[group * GROUP_ROWS + panel * LANES..]));
            }
        }
        let width = self.group_width();
        // SAFETY: the caller's promise.
        let out = unsafe { output.columns(token, group * width, width) };
        for (panel, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let value = match self.epilogue {
                Epilogue::Store => y[panel],
                Epilogue::Add => s.add(s.load(out), y[panel]),
                gate => gated(s, gate, y[panel], y[panel + 2]),
            };
            s.store(value, out);
        }
    }
}
