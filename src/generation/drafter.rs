//! Guesses the next tokens from where the same ones came before, in the prompt or the answer.
//!
//! Every token is predicted, drafted or not, which costs nothing. How often predictions have come true, by the length
//! of the match behind them, decides how far a draft goes.

use std::collections::HashMap;

/// The most tokens in a draft.
pub(super) const MAX_DRAFT: usize = 15;

const SHORTEST_MATCH: usize = 2;
/// Longer matches count as this long.
const LONGEST_MATCH: usize = 16;
/// How many earlier occurrences are compared, from the latest back.
const CANDIDATES: usize = 32;
/// How many predictions the expectation at the start counts as.
const PRIOR_TRIES: f32 = 4.0;
/// Older predictions fade by this factor, so that drafting follows changes in the text.
const FADING: f32 = 0.97;

#[derive(Clone, Copy)]
struct Match {
    /// The position of the predicted token.
    next: usize,
    length: usize,
}

#[derive(Clone, Copy)]
struct Record {
    hits: f32,
    tries: f32,
}

pub(super) struct Drafter {
    /// The position after the latest occurrence of each pair of tokens.
    latest: HashMap<[u32; SHORTEST_MATCH], usize>,
    /// For each such position, the one before it. Zero for none.
    earlier: Vec<usize>,
    current: Option<Match>,
    /// For matches of 2, 3, 4 to 5, 6 to 9, 10 to 15, and more tokens.
    records: [Record; 6],
}

fn record_for(length: usize) -> usize {
    [3, 4, 6, 10, LONGEST_MATCH].partition_point(|&bound| bound <= length)
}

impl Drafter {
    pub fn new(prompt: &[u32]) -> Self {
        let records =
            [0.2, 0.35, 0.5, 0.65, 0.8, 0.9].map(|chance| Record { hits: chance * PRIOR_TRIES, tries: PRIOR_TRIES });
        let mut drafter = Self { latest: HashMap::new(), earlier: vec![0], current: None, records };
        (1..=prompt.len()).for_each(|end| drafter.index(&prompt[..end]));
        drafter
    }

    /// `tokens` has one more than at the last call.
    pub fn observe(&mut self, tokens: &[u32]) {
        self.index(tokens);
        let continued = self.current.and_then(|Match { next, length }| {
            let (record, is_hit) = (&mut self.records[record_for(length)], tokens.last() == Some(&tokens[next]));
            record.hits = record.hits * FADING + f32::from(is_hit);
            record.tries = record.tries * FADING + 1.0;
            is_hit.then_some(Match { next: next + 1, length: length + 1 })
        });
        let found = || self.search(tokens).filter(|found| continued.is_none_or(|old| found.length > old.length));
        self.current = continued.filter(|old| old.length >= LONGEST_MATCH).or_else(found).or(continued);
    }

    /// Up to `most` guesses, for as long as all of them are right with at least `least_chance`.
    pub fn draft(&self, tokens: &[u32], most: usize, least_chance: f32) -> Vec<u32> {
        let (mut draft, mut chance) = (Vec::new(), 1.0);
        let Some(Match { next, length }) = self.current else { return draft };
        for ahead in 0..most.min(MAX_DRAFT) {
            let record = self.records[record_for(length + ahead)];
            chance *= record.hits / record.tries;
            if chance < least_chance {
                break;
            }
            // A match that runs into the end of the text is a loop, and goes round again.
            draft.push(tokens[next + ahead % (tokens.len() - next)]);
        }
        draft
    }

    fn index(&mut self, tokens: &[u32]) {
        let earlier = tokens.last_chunk().and_then(|&pair| self.latest.insert(pair, tokens.len()));
        self.earlier.push(earlier.unwrap_or(0));
    }

    /// The longest match with the end of `tokens`, and the latest among equals.
    fn search(&self, tokens: &[u32]) -> Option<Match> {
        let before = |&end: &usize| Some(self.earlier[end]).filter(|&end| end != 0);
        let matches = std::iter::successors(before(&tokens.len()), before).take(CANDIDATES).map(|next| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            Match { next, length: pairs.take_while(|(a, b)| a == b).count() }
        });
        matches.max_by_key(|found| (found.length, found.next))
    }
}
