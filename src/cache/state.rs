//! What a sequence keeps beside keys and values: latent rows, which grow with it, and recurrent state, which does not.

use std::ops::Range;

use super::{BLOCK_TOKENS, KvDtype};
use crate::Result;
use crate::error::error;
use crate::memory::{Allocator, Memory};

/// One layer's rows among the latents. Like keys and values, these lie in blocks that each hold all layers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct History {
    offset: usize,
    rows_per_block: usize,
    pub width: usize,
}

/// The sizes of a model's [`LayerState`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct StateShape {
    block_values: usize,
    recurrent_floats: usize,
}

impl StateShape {
    /// Makes room for a row of `width` for every `tokens_per_row` tokens.
    pub fn add_history(&mut self, width: usize, tokens_per_row: usize) -> History {
        let history =
            History { offset: self.block_values, rows_per_block: BLOCK_TOKENS.div_ceil(tokens_per_row), width };
        self.block_values += history.rows_per_block * width;
        history
    }

    /// Makes room for `floats` of recurrent state, which start as zeros.
    pub fn add_recurrent(&mut self, floats: usize) -> Range<usize> {
        let start = self.recurrent_floats;
        self.recurrent_floats += floats.next_multiple_of(16);
        start..start + floats
    }

    /// Where a row lies among the latents, counted in values.
    #[inline(always)]
    pub fn row(&self, history: History, index: usize) -> Range<usize> {
        let History { offset, rows_per_block, width } = history;
        let start = index / rows_per_block * self.block_values + offset + index % rows_per_block * width;
        start..start + width
    }

    /// Latents are `f32` beside `f32` keys, and half precision beside 16-bit ones.
    pub fn block_bytes(&self, dtype: KvDtype) -> usize {
        self.block_values * if dtype == KvDtype::F32 { 4 } else { 2 }
    }

    /// Of both slots.
    pub fn recurrent_bytes(&self) -> usize {
        2 * 4 * self.recurrent_floats
    }
}

/// One sequence's latents and recurrent state.
///
/// Recurrent state cannot be taken back, so a call writes it to a second slot, which becomes the first on success.
pub(crate) struct LayerState {
    latents: Box<dyn Memory>,
    committed: Box<dyn Memory>,
    pending: Box<dyn Memory>,
}

/// A [`LayerState`], as one step uses it.
pub(crate) struct StepState<'a> {
    pub latents: &'a mut dyn Memory,
    /// The recurrent state to start from, which must not change. `None` if an earlier step left it in `recurrent`.
    pub start: Option<&'a mut dyn Memory>,
    /// Receives the recurrent state after the step.
    pub recurrent: &'a mut dyn Memory,
}

impl LayerState {
    /// `None` for a model that keeps only keys and values.
    pub fn new(shape: StateShape, max_len: usize, dtype: KvDtype, device: &dyn Allocator) -> Result<Option<Self>> {
        if shape == StateShape::default() {
            return Ok(None);
        }
        let bytes = max_len.div_ceil(BLOCK_TOKENS).checked_mul(shape.block_bytes(dtype));
        let bytes =
            bytes.ok_or_else(|| error!(OutOfMemory, "a cache of {max_len} tokens exceeds the address space"))?;
        let latents = device.allocate(bytes).map_err(|e| e.context(format_args!("a cache of {max_len} tokens")))?;
        let slot = || device.allocate(shape.recurrent_bytes() / 2).map_err(|e| e.context("the recurrent state"));
        Ok(Some(Self { latents, committed: slot()?, pending: slot()? }))
    }

    /// For the first step of a call, or a later one.
    pub fn step(&mut self, is_first: bool) -> StepState<'_> {
        let start = is_first.then_some(&mut *self.committed);
        StepState { latents: &mut *self.latents, start, recurrent: &mut *self.pending }
    }

    pub fn commit(&mut self) {
        std::mem::swap(&mut self.committed, &mut self.pending);
    }
}
