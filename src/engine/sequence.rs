//! A sequence of tokens, and the calls that extend it.

use std::borrow::Cow;

use super::Model;
use crate::backend::{MAX_STEP_TOKENS, Span};
use crate::cache::LayerState;
use crate::error::{bail, ensure, error};
use crate::memory::Memory;
use crate::numbers::{all_finite, check_tokens};
use crate::{PreAllocKvCache, Result, SequenceOptions};

const DEFAULT_MAX_TOKENS: usize = 8192;

/// One text in progress: its cache, and the logits after its last token.
///
/// A call that fails leaves it as it was.
pub struct Sequence {
    model: Model,
    cache: PreAllocKvCache,
    state: Option<LayerState>,
    logits: Box<dyn Memory>,
    /// A step writes here, and the two are swapped if it succeeds.
    next_logits: Box<dyn Memory>,
}

impl Sequence {
    pub(super) fn new(model: &Model, options: SequenceOptions) -> Result<Self> {
        let context = model.context_length();
        let max_tokens = if options.max_tokens == 0 { context.min(DEFAULT_MAX_TOKENS) } else { options.max_tokens };
        ensure!(max_tokens <= context, InvalidArgument, "max_tokens is {max_tokens}; the model's context is {context}");
        let device = model.engine().allocator();
        Ok(Self {
            model: model.clone(),
            cache: PreAllocKvCache::new(model.0.kv, max_tokens, model.0.program.kv_dtype(), device)?,
            state: LayerState::new(model.0.state, max_tokens, model.0.program.kv_dtype(), device)?,
            logits: device.allocate(4 * model.vocab_size())?,
            next_logits: device.allocate(4 * model.vocab_size())?,
        })
    }

    /// The model that it belongs to.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Its keys and values.
    pub fn cache(&self) -> &PreAllocKvCache {
        &self.cache
    }

    /// Tokens held.
    pub fn len(&self) -> usize {
        self.cache.len()
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.cache.is_empty()
    }

    /// The most tokens that it can hold.
    pub fn max_tokens(&self) -> usize {
        self.cache.max_len()
    }

    /// Appends `tokens`.
    pub fn prefill(&mut self, tokens: &[u32]) -> Result<()> {
        self.check(tokens)?;
        let (model, end) = (self.model.clone(), self.len() + tokens.len());
        for (position, piece) in steps(self.len(), tokens, model.0.program.max_step_tokens()) {
            let outputs = usize::from(position + piece.len() == end);
            model.0.program.run(&mut [Span { outputs, ..self.span(position, piece) }])?;
        }
        self.commit(tokens.len());
        Ok(())
    }

    /// Appends `tokens`, and shows `visit` the logits after each of them in turn, as they are.
    pub fn prefill_with_logits(&mut self, tokens: &[u32], mut visit: impl FnMut(&[f32])) -> Result<()> {
        self.check(tokens)?;
        let (model, vocab_size) = (self.model.clone(), self.model.vocab_size());
        let mut rows = model.engine().allocator().allocate(4 * vocab_size * tokens.len().min(MAX_STEP_TOKENS))?;
        let (earlier, last) = tokens.split_at(tokens.len() - 1);
        for (position, piece) in steps(self.len(), earlier, MAX_STEP_TOKENS) {
            let outputs = piece.len();
            model.0.program.run(&mut [Span { outputs, output: &mut *rows, ..self.span(position, piece) }])?;
            rows.floats(0..outputs * vocab_size)?.chunks_exact(vocab_size).for_each(&mut visit);
        }
        model.0.program.run(&mut [self.span(self.len() + earlier.len(), last)])?;
        visit(&self.next_logits.floats(0..vocab_size)?);
        self.commit(tokens.len());
        Ok(())
    }

    /// Appends one token.
    pub fn decode(&mut self, token: u32) -> Result<()> {
        self.prefill(&[token])
    }

    /// Appends a token to each of several sequences of one model, in one pass over the weights for every 256 of them.
    /// If one of them cannot take its token, none does.
    pub fn decode_batch(sequences: &mut [&mut Self], tokens: &[u32]) -> Result<()> {
        let (count, given) = (sequences.len(), tokens.len());
        ensure!(count == given, InvalidArgument, "{count} sequences were given {given} tokens");
        let Some(model) = sequences.first().map(|first| first.model.clone()) else {
            bail!(InvalidArgument, "the batch is empty");
        };
        for (index, (sequence, token)) in sequences.iter().zip(tokens).enumerate() {
            ensure!(sequence.model.same_as(&model), InvalidArgument, "sequences 0 and {index} have different models");
            sequence.check(&[*token]).map_err(|error| error.context(format_args!("sequence {index}")))?;
        }
        for (sequences, tokens) in sequences.chunks_mut(MAX_STEP_TOKENS).zip(tokens.chunks(MAX_STEP_TOKENS)) {
            let spans = sequences
                .iter_mut()
                .zip(tokens.chunks(1))
                .map(|(sequence, token)| sequence.span(sequence.len(), token));
            model.0.program.run(&mut spans.collect::<arrayvec::ArrayVec<_, MAX_STEP_TOKENS>>())?;
        }
        sequences.iter_mut().for_each(|sequence| sequence.commit(1));
        Ok(())
    }

    /// The logits after the last token. Fails if there is none, or if they are not all finite.
    pub fn logits(&self) -> Result<Cow<'_, [f32]>> {
        self.read_logits(|memory, count| Ok(Some(memory.floats(0..count)?).filter(|logits| all_finite(logits))))
    }

    /// The greedy choice, made on the device. It fails as [`Self::logits`] does.
    pub(crate) fn most_likely(&self) -> Result<u32> {
        self.read_logits(Memory::most_likely)
    }

    /// `read` gives `None` for logits that are not all finite.
    fn read_logits<'a, T>(&'a self, read: impl FnOnce(&'a dyn Memory, usize) -> Result<Option<T>>) -> Result<T> {
        ensure!(!self.is_empty(), InvalidArgument, "the sequence has no logits yet: it is empty");
        let value = read(&*self.logits, self.model.vocab_size())?;
        value.ok_or_else(|| error!(NotFinite, "the logits after token {} hold NaN or infinity", self.len()))
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        ensure!(!tokens.is_empty(), InvalidArgument, "there are no tokens to append");
        self.cache.ensure_room(tokens.len())?;
        check_tokens(tokens, self.model.vocab_size())
    }

    /// A step's share of this sequence, which asks for the logits after its last token.
    fn span<'a>(&'a mut self, position: usize, tokens: &'a [u32]) -> Span<'a> {
        let state = self.state.as_mut().map(|state| state.step(position == self.cache.len()));
        Span { tokens, position, kv: self.cache.memory_mut(), state, outputs: 1, output: &mut *self.next_logits }
    }

    fn commit(&mut self, tokens: usize) {
        self.cache.advance(tokens);
        self.state.iter_mut().for_each(LayerState::commit);
        std::mem::swap(&mut self.logits, &mut self.next_logits);
    }
}

/// Cuts tokens that start at `position` into the fewest steps of at most `limit`, of nearly equal size.
fn steps(position: usize, tokens: &[u32], limit: usize) -> impl Iterator<Item = (usize, &[u32])> {
    let size = tokens.len().div_ceil(tokens.len().div_ceil(limit).max(1)).max(1);
    (position..).step_by(size).zip(tokens.chunks(size))
}
