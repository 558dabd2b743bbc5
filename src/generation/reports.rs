//! What a generator tells its host about itself.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Usage;

/// How much a message matters. The numbers are the C ABI's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogLevel {
    /// A request failed or was refused, or had to give up its memory.
    Warning = 1,
    /// The generator's limits, and each request's start and end.
    Info = 2,
}

type Listener = dyn Fn(LogLevel, &str) + Send + Sync;

/// Where a generator's messages go: by default, nowhere. They hold no text of prompts or answers.
#[derive(Clone, Default)]
pub struct Log(Option<Arc<Listener>>);

impl Log {
    /// `listener` runs on whichever threads call the generator and its requests, and must not call them itself.
    pub fn to(listener: impl Fn(LogLevel, &str) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    pub(super) fn write(&self, level: LogLevel, message: fmt::Arguments<'_>) {
        if let Some(listener) = &self.0 {
            listener(level, &message.to_string());
        }
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Log").finish_non_exhaustive()
    }
}

/// A generator's totals, and how it stood after its latest step.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests that gave their last piece.
    pub finished_requests: u64,
    /// Requests that were started, and then failed or were cancelled.
    pub failed_requests: u64,
    /// Requests that have a place in the batch.
    pub running_requests: u64,
    /// Requests that wait for one.
    pub queued_requests: u64,
    /// Requests that have had a first token. The next four totals are over these.
    pub answered_requests: u64,
    /// Requests that found the start of their prompt in a cache.
    pub cache_hits: u64,
    /// The lengths of the prompts.
    pub prompt_tokens: u64,
    /// Those of them that did not have to be computed again.
    pub cached_tokens: u64,
    /// The sum of the times to a first token.
    pub time_to_first_token: Duration,
    /// The number of pieces.
    pub generated_tokens: u64,
    /// Guesses that were checked.
    pub drafted_tokens: u64,
    /// Guesses that were right.
    pub accepted_tokens: u64,
    /// Passes over the weights.
    pub steps: u64,
    /// Times that a request gave up its memory to older ones, to compute it again later.
    pub preemptions: u64,
    /// What the caches of running and past requests count against the budget.
    pub memory_bytes: u64,
    /// The budget.
    pub memory_budget: u64,
}

impl Counters {
    /// Counts what one request did in a step.
    pub(super) fn add(&mut self, before: &Usage, after: &Usage) {
        if before.generated_tokens == 0 && after.generated_tokens > 0 {
            self.answered_requests += 1;
            self.cache_hits += u64::from(after.cached_tokens > 0);
            self.prompt_tokens += after.prompt_tokens as u64;
            self.cached_tokens += after.cached_tokens as u64;
            self.time_to_first_token += after.time_to_first_token;
        }
        self.generated_tokens += (after.generated_tokens - before.generated_tokens) as u64;
        self.drafted_tokens += (after.drafted_tokens - before.drafted_tokens) as u64;
        self.accepted_tokens += (after.accepted_tokens - before.accepted_tokens) as u64;
    }
}
