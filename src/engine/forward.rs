//! The general call: tokens or embeddings in, with a mask and positions; all of a flow's outputs out.

use std::borrow::Cow;

use super::Sequence;
use super::outputs::{Collector, Outputs};
use super::sequence::{Append, check_batch};
use super::steps::{self, Job, Wanted, pack_mask};
use crate::backend::{EMBEDDED, Extras, Mask};
use crate::cache::BLOCK_TOKENS;
use crate::error::ensure;
use crate::memory::reserve;
use crate::numbers::{all_finite, check_tokens};
use crate::{Cancel, Result};

/// What [`Sequence::forward`] appends.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct Input<'a> {
    tokens: &'a [u32],
    embeddings: &'a [f32],
    mask: Option<&'a [bool]>,
    positions: Option<&'a [u32]>,
    cancel: Option<&'a Cancel>,
}

impl<'a> Input<'a> {
    /// Tokens by their ids.
    pub fn tokens(tokens: &'a [u32]) -> Self {
        Self { tokens, ..Self::default() }
    }

    /// Tokens by their embeddings: a row of the model's hidden size for each.
    pub fn embeddings(embeddings: &'a [f32]) -> Self {
        Self { embeddings, ..Self::default() }
    }

    /// For each new token, whether it sees each token of the sequence, the new ones included. The flow must have
    /// [`custom_mask`](crate::Flow::custom_mask).
    ///
    /// A token's position is then the number of earlier tokens that it sees, which suits both padding and trees.
    pub fn mask(self, mask: &'a [bool]) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Each new token's position, where the usual one will not do. The flow must have `custom_mask`.
    pub fn positions(self, positions: &'a [u32]) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// Lets `cancel` stop the call. In a batch, any input's flag stops all.
    pub fn cancel(self, cancel: &'a Cancel) -> Self {
        Self { cancel: Some(cancel), ..self }
    }

    fn count(&self, sequence: &Sequence) -> usize {
        self.tokens.len() + self.embeddings.len() / sequence.model().config().hidden_size()
    }

    fn check(&self, sequence: &Sequence) -> Result<()> {
        let (model, count, floats) = (sequence.model(), self.count(sequence), self.embeddings.len());
        let (width, slots, context) = (model.config().hidden_size(), sequence.len() + count, model.context_length());
        check_tokens(self.tokens, model.vocab_size())?;
        ensure!(floats % width == 0, InvalidArgument, "{floats} floats are not whole embeddings of {width}");
        ensure!(all_finite(self.embeddings), InvalidArgument, "the embeddings hold NaN or infinity");
        let is_plain = self.mask.is_none() && self.positions.is_none();
        ensure!(is_plain || model.flow().custom_mask, InvalidArgument, "a mask or positions need custom_mask");
        if let Some(given) = self.mask.map(<[bool]>::len) {
            let fits = count.checked_mul(slots) == Some(given);
            ensure!(fits, InvalidArgument, "the mask has {given} flags, not {count} rows of {slots}");
        }
        if let Some(positions) = self.positions {
            let (given, largest) = (positions.len(), positions.iter().max().map_or(0, |&largest| largest as usize));
            ensure!(given == count, InvalidArgument, "{count} tokens were given {given} positions");
            ensure!(largest < context, InvalidArgument, "position {largest} lies outside the context of {context}");
        }
        Ok(())
    }
}

/// An input, as a job takes it.
struct Prepared<'a> {
    tokens: Cow<'a, [u32]>,
    words: Option<Vec<u64>>,
    positions: Option<Cow<'a, [u32]>>,
    /// For each token, whether it is padding.
    padding: Vec<bool>,
}

impl<'a> Prepared<'a> {
    fn new(input: &Input<'a>, sequence: &Sequence) -> Self {
        let (past, count) = (sequence.len(), input.count(sequence));
        let rows = || input.mask.iter().flat_map(|mask| mask.chunks(past + count).zip(past..));
        let seen = |(row, own): (&[bool], usize)| row[..own].iter().filter(|&&flag| flag).count() as u32;
        Self {
            tokens: if input.tokens.is_empty() { vec![EMBEDDED; count].into() } else { input.tokens.into() },
            words: input.mask.map(|mask| pack_mask(mask, past + count)),
            positions: input.positions.map(Cow::from).or_else(|| input.mask.map(|_| rows().map(seen).collect())),
            padding: rows().map(|(row, own)| !row[own]).collect(),
        }
    }
}

impl Sequence {
    /// Appends `input`, and gives all that the model's flow puts out.
    pub fn forward(&mut self, input: Input<'_>) -> Result<Outputs> {
        Ok(Self::forward_batch(&mut [(self, input)])?.remove(0))
    }

    /// [`Self::forward`] for several sequences of one model, which share passes over the weights. If one fails, all do.
    pub fn forward_batch(batch: &mut [(&mut Self, Input<'_>)]) -> Result<Vec<Outputs>> {
        check_batch(batch.iter().map(|(sequence, input)| (&**sequence, input.count(sequence), input.check(sequence))))?;
        let model = batch[0].0.model().clone();
        let prepared: Vec<_> = batch.iter().map(|(sequence, input)| Prepared::new(input, sequence)).collect();
        let (mut collectors, mut taps, pasts) =
            (Vec::new(), Vec::new(), batch.iter().map(|(sequence, _)| sequence.len()).collect::<Vec<_>>());
        for prepared in &prepared {
            let collector = collectors.push_mut(Collector::new(&model, prepared.tokens.len(), &prepared.padding)?);
            taps.push(collector.taps()?);
        }
        let cancel = Cancel::any(batch.iter().filter_map(|(_, input)| input.cancel));
        let wants_all = collectors.iter().any(Collector::wants_all_rows);
        {
            let mut visitors: Vec<_> = collectors.iter_mut().map(|each| |rows: &[f32]| each.take(rows)).collect();
            let mut jobs = Vec::new();
            for ((((sequence, input), prepared), visitor), taps) in
                batch.iter_mut().zip(&prepared).zip(&mut visitors).zip(&mut taps)
            {
                let stride = (sequence.len() + prepared.tokens.len()).div_ceil(BLOCK_TOKENS);
                let wanted = if wants_all { Wanted::All(visitor) } else { Wanted::Last };
                jobs.push_mut(Job::new(sequence, &prepared.tokens, wanted)).extras = Extras {
                    embeddings: input.embeddings,
                    mask: prepared.words.as_deref().map(|words| Mask { words, stride }),
                    positions: prepared.positions.as_deref(),
                    taps,
                    cancel: Some(&cancel),
                };
            }
            steps::run(&mut jobs)?;
        }
        let all = collectors.into_iter().zip(taps).zip(batch.iter().zip(&prepared).zip(pasts));
        all.map(|((mut collector, taps), (((sequence, _), prepared), past))| {
            if !wants_all {
                collector.skip_to_last();
                collector.take(&sequence.output.floats(0..model.output_width())?);
            }
            let position = |index| prepared.positions.as_ref().map_or(past + index, |given| given[index] as usize);
            Ok(collector.finish(taps, position))
        })
        .collect()
    }

    /// Appends `tokens`, and gives the natural logarithm of each one's probability after all before it.
    /// The sequence must have logits for the first.
    pub fn score(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (vocab_size, mut scores) = (self.model().vocab_size(), Vec::new());
        check_tokens(tokens, vocab_size)?;
        reserve(&mut scores, tokens.len())?;
        let mut next = tokens.iter();
        let mut visit = |rows: &[f32]| {
            let score = |(row, &token): (&[f32], &u32)| row[token as usize] - super::outputs::log_sum_exp(row);
            scores.extend(rows.chunks_exact(vocab_size).zip(&mut next).map(score));
        };
        visit(&self.logits()?);
        Self::append_batch(&mut [Append { sequence: self, tokens, wanted: Wanted::All(&mut visit), cancel: None }])?;
        Ok(scores)
    }
}
