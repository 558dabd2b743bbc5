//! Keeps control tokens that a user spells out from becoming real ones on their way through a template.
//!
//! Before rendering, each such spelling gets a mark after its first character. So does the start of one at the end of
//! a string, which the next string could complete. What is still spelled whole after rendering is the template's own.

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use serde_json::{Map, Value};

/// A Unicode noncharacter. Where the user's text has one itself, it is doubled.
pub(super) const MARK: char = '\u{fdd0}';

/// Roles that some template rightly turns into a control token.
const ROLES: [&str; 8] = ["system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"];

pub(super) struct ControlTokens {
    /// Sorted.
    spellings: Vec<String>,
    finder: AhoCorasick,
    starts_with_byte: [bool; 256],
}

impl ControlTokens {
    pub fn new(mut spellings: Vec<String>) -> Result<Self, BuildError> {
        spellings.retain(|spelling| !spelling.is_empty());
        spellings.sort_unstable();
        let mut starts_with_byte = [false; 256];
        spellings.iter().for_each(|spelling| starts_with_byte[usize::from(spelling.as_bytes()[0])] = true);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&spellings)?;
        Ok(Self { spellings, finder, starts_with_byte })
    }

    /// Marks a chat's variables, and any unusual role that `'<|' + role + '|>'` could make a control token of.
    pub fn mark_chat(&self, variables: Map<String, Value>) -> Map<String, Value> {
        let mut variables: Map<_, _> = variables.into_iter().map(|(key, value)| (key, self.mark_all(value))).collect();
        for message in variables.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(Value::String(role)) = message.get_mut("role") {
                let name = role.trim().to_lowercase();
                if !ROLES.contains(&&*name) && self.spellings.iter().any(|token| token.to_lowercase().contains(&name)) {
                    role.push(MARK);
                }
            }
        }
        variables
    }

    /// Marks every string and key.
    fn mark_all(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.mark(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.mark_all(item)).collect(),
            Value::Object(map) => map.into_iter().map(|(key, item)| (self.mark(&key), self.mark_all(item))).collect(),
            scalar => scalar,
        }
    }

    fn mark(&self, text: &str) -> String {
        let mut marked = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            marked.push(character);
            let could_start = self.starts_with_byte[usize::from(text.as_bytes()[at])];
            if character == MARK || could_start && self.starts_at(&text[at..]) {
                marked.push(MARK);
            }
        }
        marked
    }

    /// Whether `text` starts with a spelling, or with part of one that ends where the text or a word does: a
    /// template may join strings, and remove white space.
    fn starts_at(&self, text: &str) -> bool {
        let mut candidates = self.spellings.as_slice();
        for (index, byte) in text.bytes().enumerate() {
            let first = candidates.partition_point(|spelling| spelling.as_bytes()[index] < byte);
            let end = candidates.partition_point(|spelling| spelling.as_bytes()[index] <= byte);
            candidates = &candidates[first..end];
            let is_cut =
                || text.get(index + 1..).is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace));
            match candidates.first() {
                None => return false,
                Some(shortest) if shortest.len() == index + 1 || is_cut() => return true,
                Some(_) => {}
            }
        }
        false
    }

    /// Cuts rendered text into unmarked pieces, each with whether its control tokens are real. Text without a user's
    /// spelling stays one piece, and so is encoded just as transformers would.
    pub fn pieces(&self, rendered: &str) -> Vec<(String, bool)> {
        let (mut pieces, mut trusted, mut start) = (Vec::new(), String::new(), 0);
        let end = rendered.len()..rendered.len();
        for token in self.finder.find_iter(rendered).map(|found| found.range()).chain([end]) {
            let between = unmark(&rendered[start..token.start]);
            if self.finder.is_match(&between) {
                pieces.extend([(std::mem::take(&mut trusted), true), (between, false)]);
            } else {
                trusted += &between;
            }
            start = token.end;
            trusted += &rendered[token];
        }
        pieces.push((trusted, true));
        pieces
    }
}

pub(super) fn unmark(text: &str) -> String {
    let mut characters = text.chars().peekable();
    let mut plain = String::with_capacity(text.len());
    while let Some(character) = characters.next() {
        if character != MARK || characters.next_if_eq(&MARK).is_some() {
            plain.push(character);
        }
    }
    plain
}
