//! Tells a template's control tokens from those that a user's text spells, or is made to spell.
//!
//! Before rendering, each spelling in the template's own strings gets a mark that the chat cannot hold. A spelling that
//! comes out without one is text, however the template cut, joined or replaced its way to it.

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use serde_json::{Map, Value};

use super::Pieces;

/// Stands before the last character of a whole spelling. It and the next two are Unicode noncharacters.
const WHOLE: char = '\u{fdd0}';
/// Follows an opening such as `<|`, which the template may complete with a role.
const OPENING: char = '\u{fdd1}';
/// With an index, stands for one of these three in the chat.
const ESCAPE: char = '\u{fdd2}';
pub(super) const MARKS: [char; 3] = [WHOLE, OPENING, ESCAPE];

const ROLES: [&str; 9] =
    ["system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"];
/// Far above the one or two that a real vocabulary has.
const MAX_OPENINGS: usize = 64;

pub(super) struct ControlTokens {
    finder: AhoCorasick,
    openings: Vec<String>,
}

impl ControlTokens {
    pub fn new(mut spellings: Vec<String>) -> Result<Self, BuildError> {
        spellings.retain(|spelling| !spelling.is_empty());
        let mut openings: Vec<_> = spellings.iter().filter_map(|token| role_opening(token)).map(String::from).collect();
        openings.sort_unstable();
        openings.dedup();
        openings.truncate(MAX_OPENINGS);
        Ok(Self { finder: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&spellings)?, openings })
    }

    /// Marks a string of the model's folder.
    pub fn trust(&self, text: &str) -> String {
        let whole = self.finder.find_iter(text).map(|found| (last_character(&text[..found.end()]), WHOLE));
        // A role can follow at the string's end, or fill a placeholder.
        let ends = text.match_indices(['{', '%']).map(|(at, _)| at).chain([text.len()]);
        let opened = ends.filter(|&end| self.openings.iter().any(|opening| text[..end].ends_with(opening)));
        let mut marks: Vec<_> = whole.chain(opened.map(|end| (end, OPENING))).collect();
        marks.sort_unstable();
        let (mut marked, mut start) = (String::new(), 0);
        for (at, mark) in marks {
            marked += &escape(&text[start..at]);
            marked.push(mark);
            start = at;
        }
        marked + &escape(&text[start..])
    }

    /// Cuts rendered text into pieces without marks. Text in which every spelling is real stays one piece, and so is
    /// encoded just as transformers would.
    pub fn pieces(&self, rendered: &str) -> Pieces {
        let (text, marks) = unmark(rendered);
        let has_mark = |at, mark| marks.binary_search(&(at, mark)).is_ok();
        let (mut pieces, mut cut, mut after_real, mut has_false) = (Vec::new(), 0, 0, false);
        let found = self.finder.find_iter(&text).map(|found| found.range());
        for token in found.chain(std::iter::once(text.len()..text.len())) {
            let is_real = token.is_empty()
                || has_mark(last_character(&text[..token.end]), WHOLE)
                || role_opening(&text[token.clone()]).is_some_and(|start| has_mark(token.start + start.len(), OPENING));
            if !is_real {
                has_false = true;
                continue;
            }
            if std::mem::take(&mut has_false) {
                pieces.extend([(text[cut..after_real].into(), true), (text[after_real..token.start].into(), false)]);
                cut = token.start;
            }
            after_real = token.end;
        }
        pieces.push((text[cut..].into(), true));
        pieces
    }
}

/// What comes before the role in a spelling such as `<|user|>`.
fn role_opening(spelling: &str) -> Option<&str> {
    let words = spelling.trim_end_matches(|character: char| !character.is_alphanumeric());
    ROLES.iter().find_map(|role| {
        let (opening, name) = words.split_at_checked(words.len().checked_sub(role.len())?)?;
        (name.eq_ignore_ascii_case(role) && !opening.is_empty()).then_some(opening)
    })
}

fn last_character(text: &str) -> usize {
    text.char_indices().next_back().map_or(0, |(at, _)| at)
}

/// Escapes the marks in every string and key of a chat.
pub(super) fn distrust(variables: &Map<String, Value>) -> Map<String, Value> {
    fn escape_all(value: &Value) -> Value {
        match value {
            Value::String(text) => escape(text).into(),
            Value::Array(items) => items.iter().map(escape_all).collect(),
            Value::Object(map) => distrust(map).into(),
            scalar => scalar.clone(),
        }
    }
    variables.iter().map(|(key, value)| (escape(key), escape_all(value))).collect()
}

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match MARKS.iter().position(|&mark| mark == character) {
            Some(index) => escaped.extend([ESCAPE, char::from(b'0' + index as u8)]),
            None => escaped.push(character),
        }
    }
    escaped
}

/// The plain text, and where in it the marks stood, sorted.
pub(super) fn unmark(marked: &str) -> (String, Vec<(usize, char)>) {
    let (mut text, mut marks) = (String::with_capacity(marked.len()), Vec::new());
    let mut characters = marked.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            WHOLE | OPENING => marks.push((text.len(), character)),
            ESCAPE => text.extend(characters.next_if(|c| ('0'..='2').contains(c)).map(|c| MARKS[c as usize - 48])),
            _ => text.push(character),
        }
    }
    marks.sort_unstable();
    (text, marks)
}
