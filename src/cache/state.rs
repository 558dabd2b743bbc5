//! What a sequence keeps beside keys and values: latent rows, which grow with it, and recurrent state, which does not.

use std::ops::Range;

use super::snapshots::{DEFAULT_SNAPSHOTS, Snapshots};
use super::{BLOCK_TOKENS, KvDtype};
use crate::Result;
use crate::error::error;
use crate::memory::{Allocator, Memory};

/// One layer's rows among the latents. Like keys and values, these lie in blocks that each hold all layers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct History {
    offset: usize,
    rows_per_block: usize,
    tokens_per_row: usize,
    pub width: usize,
}

/// The sizes of a model's [`LayerState`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct StateShape {
    block_values: usize,
    recurrent_floats: usize,
}

impl History {
    /// A row of `width` for every `tokens_per_row` tokens. It has no place yet.
    pub fn new(width: usize, tokens_per_row: usize) -> Self {
        Self { offset: 0, rows_per_block: BLOCK_TOKENS.div_ceil(tokens_per_row), tokens_per_row, width }
    }
}

impl StateShape {
    pub fn place_history(&mut self, history: &mut History) {
        history.offset = self.block_values;
        self.block_values += history.rows_per_block * history.width;
    }

    /// Moves a part of the recurrent state, which starts as zeros, to a place of its own.
    pub fn place_recurrent(&mut self, floats: &mut Range<usize>) {
        *floats = self.recurrent_floats..self.recurrent_floats + floats.len();
        self.recurrent_floats += floats.len().next_multiple_of(16);
    }

    /// Where a row lies among the latents, counted in values.
    #[inline(always)]
    pub fn row(&self, history: History, index: usize) -> Range<usize> {
        let History { offset, rows_per_block, width, .. } = history;
        let start = index / rows_per_block * self.block_values + offset + index % rows_per_block * width;
        start..start + width
    }

    /// Latents are `f32` beside `f32` keys, and half precision beside 16-bit ones.
    pub fn block_bytes(&self, dtype: KvDtype) -> usize {
        self.block_values * dtype.bytes()
    }

    /// Of all slots that a sequence has at first.
    pub fn recurrent_bytes(&self) -> usize {
        (2 + DEFAULT_SNAPSHOTS) * 4 * self.recurrent_floats
    }
}

/// One sequence's latents and recurrent state.
pub(crate) struct LayerState {
    pub latents: Box<dyn Memory>,
    pub recurrent: Snapshots,
    shape: StateShape,
    dtype: KvDtype,
}

/// A [`LayerState`], as one step uses it.
pub(crate) struct StepState<'a> {
    pub latents: &'a mut dyn Memory,
    /// The recurrent state to start from, which must not change. `None` if it is already in `recurrent`.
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
        Ok(Some(Self { latents, recurrent: Snapshots::new(4 * shape.recurrent_floats, device)?, shape, dtype }))
    }

    /// The length of the prefix of the latents that holds `tokens`.
    pub fn latent_bytes(&self, tokens: usize) -> usize {
        tokens.div_ceil(BLOCK_TOKENS) * self.shape.block_bytes(self.dtype)
    }

    /// For a step at `position`, which is the first of its call or a later one, in a sequence of `length`.
    pub fn step(&mut self, position: usize, is_first: bool, length: usize) -> Result<StepState<'_>> {
        let (start, recurrent) = if is_first {
            self.recurrent.begin(position, length)?
        } else {
            self.recurrent.pass(position, length)?;
            (None, self.recurrent.pending())
        };
        Ok(StepState { latents: &mut *self.latents, start, recurrent })
    }

    /// Takes on what `source` held at `length`, which it must be able to reach.
    pub fn copy_from(&mut self, source: &Self, length: usize) -> Result<()> {
        self.latents.copy_from(&*source.latents, source.latent_bytes(length))?;
        self.recurrent.drop_beyond(0);
        if let Some(state) = source.recurrent.at(length) {
            self.recurrent.pending().copy_from(state, source.recurrent.bytes)?;
            self.recurrent.commit(0, length);
        }
        Ok(())
    }

    /// Overwrites what rewound or failed calls left in the blocks that hold `length` tokens.
    pub fn erase_spare_rows(&mut self, histories: impl Iterator<Item = History>, length: usize) -> Result<()> {
        let value_bytes = self.dtype.bytes();
        for history in histories {
            for index in length / history.tokens_per_row..length.div_ceil(BLOCK_TOKENS) * history.rows_per_block {
                let row = self.shape.row(history, index);
                self.latents.clear(row.start * value_bytes..row.end * value_bytes)?;
            }
        }
        Ok(())
    }
}
