//! Forking, rewinding and resetting a sequence.

use super::Sequence;
use super::steps::{self, Job, Wanted};
use super::transcript::OPAQUE;
use crate::error::ensure;
use crate::{Result, SequenceOptions};

const MAX_SNAPSHOTS: usize = 1024;

impl Sequence {
    /// An independent copy. A `max_tokens` of zero means this sequence's.
    pub fn fork(&self, options: SequenceOptions) -> Result<Self> {
        let max_tokens = if options.max_tokens == 0 { self.max_tokens() } else { options.max_tokens };
        let mut fork = self.model().sequence(SequenceOptions { max_tokens })?;
        if let Some(state) = self.state.as_ref().filter(|state| state.recurrent.bytes > 0) {
            fork.keep_snapshots(state.recurrent.count())?;
        }
        fork.copy_prefix(self, self.len())?;
        fork.output.copy_from(&*self.output, 4 * self.model().output_width())?;
        fork.has_output = self.has_output;
        Ok(fork)
    }

    /// Keeps the first `length` tokens, with the logits after the last of them.
    ///
    /// That token is run again. With recurrent state, so are those since the nearest snapshot. A token that was seeded
    /// or masked cannot be, which leaves the logits unknown.
    pub fn rewind(&mut self, length: usize) -> Result<()> {
        let held = self.len();
        ensure!(length <= held, InvalidArgument, "the sequence holds {held} tokens and cannot be rewound to {length}");
        if length == held && self.has_output {
            return Ok(());
        }
        if length == 0 || self.tokens()[length - 1] == OPAQUE {
            self.fall_back(length);
            return Ok(());
        }
        let start = self.reach(length - 1);
        let again = self.transcript.copy(start, length)?;
        let mut job = Job::new(self, &again.tokens, Wanted::Last);
        (job.start, job.extras.embeddings) = (start, &again.embeddings);
        steps::run(&mut [job])
    }

    /// Empties it. Its memory stays.
    pub fn reset(&mut self) {
        self.fall_back(0);
    }

    /// Sets how many snapshots of recurrent state it has room for: 4 at first, at least 1. More make rewinding faster.
    /// A model without such state needs none.
    pub fn keep_snapshots(&mut self, count: usize) -> Result<()> {
        let is_usable = (1..=MAX_SNAPSHOTS).contains(&count);
        ensure!(is_usable, InvalidArgument, "snapshots is {count}; it must be from 1 to {MAX_SNAPSHOTS}");
        let (length, engine) = (self.len(), self.model().engine().clone());
        let recurrent = self.state.as_mut().map(|state| &mut state.recurrent).filter(|state| state.bytes > 0);
        recurrent.map_or(Ok(()), |recurrent| recurrent.resize(count, length, engine.allocator()))
    }

    /// What [`Self::fall_back`] would return.
    pub(crate) fn reach(&self, length: usize) -> usize {
        let length = length.min(self.len());
        self.state.as_ref().map_or(length, |state| state.recurrent.reach(length))
    }

    /// Drops the tokens past `length` without running any: with recurrent state, all since the nearest snapshot. One
    /// is always kept from before the last append. Gives the new length.
    pub(crate) fn fall_back(&mut self, length: usize) -> usize {
        let length = self.reach(length);
        self.has_output &= length == self.len();
        self.transcript.truncate(length);
        self.cache.set_len(length);
        length
    }

    /// Becomes what `source` would be after [`Self::fall_back`], without logits. After a failure it may be empty.
    pub(crate) fn copy_prefix(&mut self, source: &Self, length: usize) -> Result<usize> {
        let length = source.reach(length);
        ensure!(source.model().same_as(self.model()), InvalidArgument, "the sequences have different models");
        self.reset();
        self.cache.ensure_room(length)?;
        let (transcript, bytes) = (source.transcript.copy(0, length)?, self.cache.bytes_of(length));
        self.cache.memory_mut().copy_from(source.cache.memory(), bytes)?;
        if let (Some(state), Some(source)) = (&mut self.state, &source.state) {
            state.copy_from(source, length)?;
        }
        self.transcript = transcript;
        self.cache.set_len(length);
        Ok(length)
    }
}
