//! Lends sequences to requests under a memory budget, and keeps them afterwards for prompts that start alike.

use std::collections::VecDeque;

use super::GeneratorOptions;
use super::drafter::MAX_DRAFT;
use super::job::Job;
use crate::{Device, Model, Result, Sequence, SequenceOptions};

/// A cache is charged for this many more tokens at a time.
const GROWTH_TOKENS: usize = 128;
/// Each is compared with every new prompt.
const MAX_IDLE: usize = 64;
/// About how many tokens can be copied in the time that computing one takes.
const COPIES_PER_COMPUTED: usize = 16;
/// A checkpoint must save at least this many tokens.
const MIN_CHECKPOINT_GAIN: usize = 32;
/// The end of a prompt, which opens the answer, often reads differently once the turn is history.
const PROMPT_TAIL: usize = 8;

pub(super) struct Cache {
    pub sequence: Sequence,
    /// The most tokens that it may have held. Their memory stays with it.
    charged_tokens: usize,
    /// Recurrent state cannot be taken back, so a copy is kept at lengths where later prompts may branch off. These
    /// are the ones still ahead, the nearest last.
    checkpoints: Vec<usize>,
    /// It is such a copy, and others may need it again.
    is_checkpoint: bool,
}

impl Cache {
    pub fn next_checkpoint(&self) -> Option<usize> {
        self.checkpoints.last().copied()
    }

    fn bytes(&self) -> usize {
        self.sequence.model().sequence_bytes(self.charged_tokens)
    }

    fn shared_length(&self, tokens: &[u32]) -> usize {
        self.sequence.tokens().iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }

    /// How many of `tokens` it can supply.
    fn supply(&self, tokens: &[u32]) -> usize {
        self.sequence.reach(self.shared_length(tokens))
    }
}

pub(super) struct Caches {
    model: Model,
    context_tokens: usize,
    budget: usize,
    reuses_prefixes: bool,
    /// Whether memory costs nothing until it is touched. A sequence can then be made for the whole context.
    is_lazy: bool,
    lent_bytes: usize,
    /// The least recently used first.
    idle: VecDeque<Cache>,
}

impl Caches {
    pub fn new(model: &Model, options: &GeneratorOptions) -> Self {
        Self {
            model: model.clone(),
            context_tokens: options.context_tokens,
            budget: options.memory_bytes,
            reuses_prefixes: !options.no_prefix_reuse,
            is_lazy: model.engine().device() != Device::Cuda,
            lent_bytes: 0,
            idle: VecDeque::new(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.lent_bytes + self.idle.iter().map(Cache::bytes).sum::<usize>()
    }

    /// A cache with as many of the job's tokens as are known. `None` if it must wait for others to end.
    pub fn lend(&mut self, job: &Job, running: &[&Cache]) -> Result<Option<Cache>> {
        let charged_tokens = self.charge_for(job);
        if !self.could_fit(self.model.sequence_bytes(charged_tokens)) {
            return Ok(None);
        }
        // The last token is always computed, for its logits.
        let wanted = if self.reuses_prefixes { &job.tokens[..job.tokens.len() - 1] } else { &[] };
        let branch = self.idle.iter().chain(running.iter().copied()).map(|cache| cache.shared_length(wanted)).max();
        let mut cache = self.with_prefix(wanted, charged_tokens, running)?;
        if self.reuses_prefixes && self.model.is_recurrent() {
            let mut known = cache.sequence.len();
            for length in [branch.unwrap_or(0), job.tokens.len().saturating_sub(PROMPT_TAIL)] {
                if length >= known + MIN_CHECKPOINT_GAIN {
                    cache.checkpoints.insert(0, length);
                    known = length;
                }
            }
        }
        self.lent_bytes += cache.bytes();
        Ok(Some(cache))
    }

    /// Makes sure that the job's next step is within the budget. False if only another's cache could make it so.
    pub fn grow(&mut self, cache: &mut Cache, job: &Job) -> bool {
        if cache.charged_tokens >= job.longest.min(job.tokens.len() + MAX_DRAFT) {
            return true;
        }
        let charged_tokens = self.charge_for(job);
        let more = self.model.sequence_bytes(charged_tokens) - cache.bytes();
        let fits = self.could_fit(more);
        if fits {
            self.evict_for(more);
            self.lent_bytes += more;
            cache.charged_tokens = charged_tokens;
        }
        fits
    }

    /// Keeps a copy if the cache has come to a checkpoint, and there is room.
    pub fn pass_checkpoint(&mut self, cache: &mut Cache) {
        let Some(length) = cache.checkpoints.pop_if(|length| *length <= cache.sequence.len()) else { return };
        let bytes = self.model.sequence_bytes(length);
        if self.could_fit(bytes) {
            self.evict_for(bytes);
            // Without the copy, a later request is only slower.
            if let Ok(copy) = self.create(length, length, Some((cache, length))) {
                self.keep(Cache { is_checkpoint: true, ..copy });
            }
        }
    }

    pub fn take_back(&mut self, mut cache: Cache, is_sound: bool) {
        self.lent_bytes -= cache.bytes();
        cache.checkpoints.clear();
        if is_sound && self.reuses_prefixes && !cache.sequence.is_empty() {
            self.keep(cache);
        }
    }

    fn charge_for(&self, job: &Job) -> usize {
        if self.is_lazy { job.longest.min(job.tokens.len() + GROWTH_TOKENS) } else { job.longest }
    }

    /// Takes over or copies the cache that supplies most of `wanted`.
    fn with_prefix(&mut self, wanted: &[u32], charged_tokens: usize, running: &[&Cache]) -> Result<Cache> {
        let bytes = self.model.sequence_bytes(charged_tokens);
        let capacity = if self.is_lazy { self.context_tokens } else { charged_tokens };
        let busy = running.iter().map(|&cache| (cache, cache.supply(wanted))).max_by_key(|&(_, length)| length);
        let busy = busy.filter(|&(_, length)| length > 0);
        let idle = self.idle.iter().map(|cache| cache.supply(wanted)).enumerate().max_by_key(|&(_, length)| length);
        let idle = idle.filter(|&(_, length)| length >= busy.map_or(1, |(_, length)| length));
        if let Some((mut source, length)) = idle.and_then(|(index, length)| Some((self.idle.remove(index)?, length))) {
            let both = bytes + source.bytes();
            let is_spent = !source.is_checkpoint && (source.sequence.len() - length) * COPIES_PER_COMPUTED <= length;
            let can_serve = source.sequence.max_tokens() >= capacity && self.could_fit(source.bytes());
            if can_serve && (is_spent || !self.could_fit(both)) {
                source.sequence.fall_back(length);
                source.charged_tokens = source.charged_tokens.max(charged_tokens);
                self.evict_for(source.bytes());
                return Ok(Cache { is_checkpoint: false, ..source });
            }
            if self.could_fit(both) {
                self.evict_for(both);
                let copy = self.create(capacity, charged_tokens, Some((&source, length)));
                self.idle.push_back(source);
                return copy;
            }
        }
        self.evict_for(bytes);
        self.create(capacity, charged_tokens, busy)
    }

    fn create(&self, max_tokens: usize, charged_tokens: usize, prefix: Option<(&Cache, usize)>) -> Result<Cache> {
        let mut sequence = self.model.sequence(SequenceOptions { max_tokens })?;
        if let Some((source, length)) = prefix {
            sequence.copy_prefix(&source.sequence, length)?;
        }
        Ok(Cache { sequence, charged_tokens, checkpoints: Vec::new(), is_checkpoint: false })
    }

    fn keep(&mut self, cache: Cache) {
        let is_covered = |old: &Cache| cache.supply(old.sequence.tokens()) == old.sequence.len();
        self.idle.retain(|old| old.is_checkpoint || !is_covered(old));
        if self.idle.len() == MAX_IDLE {
            self.idle.pop_front();
        }
        self.idle.push_back(cache);
    }

    /// Whether evicting would make room for `bytes`.
    fn could_fit(&self, bytes: usize) -> bool {
        bytes <= self.budget - self.lent_bytes
    }

    fn evict_for(&mut self, bytes: usize) {
        while bytes > self.budget.saturating_sub(self.bytes()) && self.idle.pop_front().is_some() {}
    }
}
