//! Splits a streamed reply into reasoning, text and tool calls.
//!
//! The parser reads text, not ids, so token boundaries do not matter. Each phase looks for a few marks, and holds back
//! only what could still become one.

mod calls;
mod syntax;
mod tools;

pub(super) use syntax::Syntax;
use syntax::{Mark, Marks};
pub(super) use tools::Tools;

use super::Detokenizer;
use crate::Result;

/// A piece of a reply. Text and reasoning come as they are written, and a call once it is whole.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ReplyPart {
    /// More of the answer.
    Text(String),
    /// More of the reasoning before the answer.
    Reasoning(String),
    /// A call of a tool.
    ToolCall {
        /// The model's own id for it, or else `call_` and its number in the conversation, from 0.
        id: String,
        /// The tool's name.
        name: String,
        /// The text of a JSON object.
        arguments: String,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Nothing has been written, so reasoning may still open.
    Start,
    Reasoning,
    BeforeAnswer,
    /// After a call without tags, which another may follow.
    BetweenCalls,
    Answer,
    Call,
    /// In a value of a call, where its closing mark is only text.
    Quoted,
}

/// Turns the tokens of one reply into its parts. What is not well-formed markup comes back as text.
pub struct ReplyParser {
    detokenizer: Detokenizer,
    syntax: Syntax,
    tools: Tools,
    phase: Phase,
    /// Text that could be the start of a mark.
    unread: String,
    /// White space that is dropped if markup follows it.
    gap: String,
    /// Whether only line feeds have come since the last markup.
    after_markup: bool,
    /// The call so far, marks included.
    call: String,
    /// How much of it the prompt held.
    prompted: usize,
    depth: usize,
    parts: Vec<ReplyPart>,
}

impl ReplyParser {
    pub(super) fn new(detokenizer: Detokenizer, syntax: Syntax, tools: Tools, phase: Phase) -> Self {
        let (unread, gap, call, parts) = Default::default();
        let after_markup = matches!(phase, Phase::Reasoning | Phase::BeforeAnswer);
        Self { detokenizer, syntax, tools, phase, unread, gap, after_markup, call, prompted: 0, depth: 0, parts }
    }

    /// Reads the start of the reply, which the prompt holds, without giving it out.
    pub(super) fn after(mut self, begun: &str) -> Self {
        self.unread.push_str(begun);
        self.read(true);
        self.gap.clear();
        self.parts.clear();
        self.prompted = self.call.len();
        self
    }

    /// The parts that `token` completes, often none or one.
    pub fn push(&mut self, token: u32) -> Result<Vec<ReplyPart>> {
        self.detokenizer.append(token, |spelling| self.syntax.uses(spelling), &mut self.unread)?;
        self.read(false);
        Ok(std::mem::take(&mut self.parts))
    }

    /// What was held back, at the end of the reply.
    pub fn finish(&mut self) -> Result<Vec<ReplyPart>> {
        self.unread += &self.detokenizer.finish()?;
        self.read(true);
        if matches!(self.phase, Phase::Call | Phase::Quoted) {
            self.reject_call();
        }
        if self.phase != Phase::BetweenCalls {
            self.emit("");
        }
        Ok(std::mem::take(&mut self.parts))
    }

    /// Whether the next token belongs to the answer, and so whether a constraint on the output applies to it.
    /// False in reasoning, and in the markup between that and the answer.
    pub fn in_answer(&self) -> bool {
        match self.phase {
            Phase::Reasoning => false,
            Phase::Start | Phase::BeforeAnswer => self.syntax.answer_open.is_none(),
            _ => true,
        }
    }

    /// What follows is the answer as it stands: it opens no reasoning, and keeps its first white space.
    pub(crate) fn begin_answer(&mut self) {
        if matches!(self.phase, Phase::Start | Phase::BeforeAnswer) && self.in_answer() {
            (self.phase, self.after_markup) = (Phase::Answer, false);
        }
    }

    fn read(&mut self, is_last: bool) {
        let mut unread = std::mem::take(&mut self.unread);
        let mut rest = unread.as_str();
        while let Some(length) = self.step(rest, is_last) {
            rest = &rest[length..];
        }
        unread.drain(..unread.len() - rest.len());
        self.unread = unread;
    }

    /// Takes a mark, or the text before one, and gives its length. `None` waits for more text.
    fn step(&mut self, text: &str, is_last: bool) -> Option<usize> {
        if text.is_empty() {
            return None;
        }
        let marks = self.syntax.marks(self.phase);
        if let Some(&(spelling, mark)) = marks.iter().find(|(spelling, _)| text.starts_with(spelling)) {
            self.take_mark(spelling, mark);
            return Some(spelling.len());
        }
        if !is_last && marks.iter().any(|(spelling, _)| spelling.starts_with(text)) {
            return None;
        }
        if matches!(self.phase, Phase::Start | Phase::BeforeAnswer | Phase::BetweenCalls) {
            return Some(self.take_opening(text));
        }
        let length = length_before(marks, text);
        match self.phase {
            Phase::Call | Phase::Quoted => self.call += &text[..length],
            _ => self.take_prose(&text[..length]),
        }
        Some(length)
    }

    /// White space decides nothing. Anything else begins the answer.
    fn take_opening(&mut self, text: &str) -> usize {
        let first = char::from(text.as_bytes()[0]);
        if !(first.is_ascii_whitespace() || first == ';' && self.phase == Phase::BetweenCalls) {
            self.phase = Phase::Answer;
            return 0;
        }
        if !(first == '\n' && self.after_markup && self.syntax.pads_markup) {
            self.after_markup = false;
            self.gap.push(first);
        }
        1
    }

    fn take_prose(&mut self, mut text: &str) {
        if !self.syntax.pads_markup {
            return self.emit(text);
        }
        if self.after_markup {
            text = text.trim_start_matches('\n');
        }
        let may_precede_markup = !self.syntax.marks(self.phase).is_empty();
        let words = if may_precede_markup { text.trim_end_matches('\n') } else { text };
        if !words.is_empty() {
            self.emit(words);
        }
        self.gap += &text[words.len()..];
    }

    fn take_mark(&mut self, spelling: &str, mark: Mark) {
        match mark {
            Mark::Enter(phase) => self.end_markup(phase),
            Mark::WithinCall(phase) => {
                self.call += spelling;
                self.phase = phase;
            }
            Mark::Open => {
                self.call += spelling;
                (self.phase, self.depth) = (Phase::Call, self.depth + 1);
            }
            Mark::Close => {
                self.call += spelling;
                self.depth -= 1;
                if self.depth == 0 {
                    self.end_call();
                }
            }
        }
    }

    fn end_markup(&mut self, next: Phase) {
        self.gap.clear();
        (self.phase, self.after_markup) = (next, true);
    }

    fn end_call(&mut self) {
        let Some((calls, next)) = self.syntax.read_calls(&self.call, &self.tools) else { return self.reject_call() };
        for call in calls {
            let number = self.tools.count_call();
            let id = call.id.unwrap_or_else(|| format!("call_{number}"));
            self.parts.push(ReplyPart::ToolCall { id, name: call.name, arguments: call.arguments });
        }
        (self.call, self.prompted) = Default::default();
        self.end_markup(next);
    }

    fn reject_call(&mut self) {
        (self.phase, self.depth) = (Phase::Answer, 0);
        let (call, prompted) = (std::mem::take(&mut self.call), std::mem::take(&mut self.prompted));
        self.emit(&call[prompted..]);
    }

    /// Gives out the gap, and `text` after it.
    fn emit(&mut self, text: &str) {
        let text = std::mem::take(&mut self.gap) + text;
        self.after_markup = false;
        match (self.parts.last_mut(), self.phase == Phase::Reasoning) {
            _ if text.is_empty() => {}
            (Some(ReplyPart::Reasoning(last)), true) | (Some(ReplyPart::Text(last)), false) => *last += &text,
            (_, true) => self.parts.push(ReplyPart::Reasoning(text)),
            (_, false) => self.parts.push(ReplyPart::Text(text)),
        }
    }
}

/// How much of `text`, one character at least, comes before a byte that a mark starts with.
fn length_before(marks: &Marks, text: &str) -> usize {
    let starts_mark = |byte| marks.iter().any(|(spelling, _)| spelling.as_bytes()[0] == byte);
    text.bytes().skip(1).position(starts_mark).map_or(text.len(), |at| at + 1)
}
