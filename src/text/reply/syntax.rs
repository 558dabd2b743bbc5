//! The marks that each family sets around its reasoning and its calls.

use super::calls::{self, Call};
use super::{Phase, Tools};

/// What a mark does.
#[derive(Clone, Copy)]
pub(super) enum Mark {
    /// Is dropped, and starts a phase.
    Enter(Phase),
    /// Opens a call, or a level in it.
    Open,
    Close,
    /// Belongs to the call, and starts a phase.
    WithinCall(Phase),
}

/// No spelling starts with another of the same list.
pub(super) type Marks = [(&'static str, Mark)];

const THINK: [&str; 2] = ["<think>", "</think>"];

/// How a value in a call is delimited.
struct Quotes {
    open: &'static str,
    inside: &'static Marks,
}

const ESCAPE: Mark = Mark::WithinCall(Phase::Quoted);
const UNQUOTE: Mark = Mark::WithinCall(Phase::Call);

/// No JSON string holds a raw line feed, so a stray quote spoils only its own line.
const JSON_STRING: Quotes =
    Quotes { open: "\"", inside: &[("\\\\", ESCAPE), ("\\\"", ESCAPE), ("\"", UNQUOTE), ("\n", UNQUOTE)] };

struct CallFormat {
    open: &'static str,
    close: &'static str,
    /// The marks around a run of calls.
    section: &'static [&'static str],
    quotes: Quotes,
    /// The other tags that `read` looks for.
    inner: &'static [&'static str],
    /// Reads what stands between `open` and `close`.
    read: fn(&str, &Tools) -> Option<Vec<Call>>,
}

impl CallFormat {
    /// A JSON object with no tags is a call only where it opens the answer.
    fn is_bare(&self) -> bool {
        self.open == "{"
    }
}

static LLAMA: CallFormat =
    CallFormat { open: "{", close: "}", section: &[], quotes: JSON_STRING, inner: &[], read: calls::bare_json };

static TAGGED_JSON: CallFormat = CallFormat {
    open: "<tool_call>",
    close: "</tool_call>",
    section: &[],
    quotes: JSON_STRING,
    inner: &[],
    read: calls::tagged_json,
};

static GLM: CallFormat = CallFormat {
    open: TAGGED_JSON.open,
    close: TAGGED_JSON.close,
    section: &[],
    quotes: Quotes { open: calls::GLM_VALUE[0], inside: &[(calls::GLM_VALUE[1], UNQUOTE)] },
    inner: &calls::GLM_KEY,
    read: calls::glm,
};

static DEEPSEEK: CallFormat = CallFormat {
    open: "<｜tool▁call▁begin｜>",
    close: "<｜tool▁call▁end｜>",
    section: &["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    quotes: JSON_STRING,
    inner: &[calls::DEEPSEEK_SEPARATOR],
    read: calls::deepseek,
};

static KIMI_K2: CallFormat = CallFormat {
    open: "<|tool_call_begin|>",
    close: "<|tool_call_end|>",
    section: &["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
    quotes: JSON_STRING,
    inner: &[calls::KIMI_K2_SEPARATOR],
    read: calls::kimi_k2,
};

static KIMI_K3: CallFormat = CallFormat {
    open: "<|open|>call",
    close: "<|close|>call<|sep|>",
    section: &["<|open|>tools<|sep|>", "<|close|>tools<|sep|>"],
    quotes: Quotes { open: calls::KIMI_K3_ARGUMENT[0], inside: &[(calls::KIMI_K3_ARGUMENT[1], UNQUOTE)] },
    inner: &[],
    read: calls::kimi_k3,
};

/// The markup of one reply. The default has none.
#[derive(Default)]
pub(in crate::text) struct Syntax {
    /// By phase.
    marks: [Vec<(&'static str, Mark)>; Phase::Quoted as usize + 1],
    calls: Option<&'static CallFormat>,
    pub(super) answer_open: Option<&'static str>,
    /// Whether line feeds beside markup are part of it.
    pub(super) pads_markup: bool,
}

impl Syntax {
    /// What a model with this template writes. Most that name no format follow `<tool_call>` when asked to.
    pub fn of_template(source: &str, tools: &Tools) -> Self {
        let signs = [
            (calls::GLM_KEY[0], &GLM),
            (DEEPSEEK.open, &DEEPSEEK),
            (KIMI_K2.open, &KIMI_K2),
            (TAGGED_JSON.open, &TAGGED_JSON),
            ("<|start_header_id|>", &LLAMA),
        ];
        let format = signs.into_iter().find(|(sign, _)| source.contains(sign));
        let mut syntax = Self { pads_markup: true, ..Self::default() };
        if THINK.iter().any(|tag| source.contains(tag)) {
            syntax.add_reasoning(THINK);
        }
        syntax.add_calls(format.map_or(&TAGGED_JSON, |(_, format)| format), tools);
        syntax
    }

    pub fn kimi_k3(tools: &Tools) -> Self {
        let answer_open = "<|open|>response<|sep|>";
        let mut syntax = Self { answer_open: Some(answer_open), ..Self::default() };
        syntax.add_reasoning(["<|open|>think<|sep|>", "<|close|>think<|sep|>"]);
        syntax.add(&[Phase::Start, Phase::BeforeAnswer], answer_open, Mark::Enter(Phase::Answer));
        for end in ["<|close|>response<|sep|>", "<|close|>message<|sep|>"] {
            syntax.add(&[Phase::Answer], end, Mark::Enter(Phase::Answer));
        }
        syntax.add_calls(&KIMI_K3, tools);
        syntax
    }

    fn add(&mut self, phases: &[Phase], spelling: &'static str, mark: Mark) {
        phases.iter().for_each(|&phase| self.marks[phase as usize].push((spelling, mark)));
    }

    fn add_reasoning(&mut self, [open, close]: [&'static str; 2]) {
        self.add(&[Phase::Start], open, Mark::Enter(Phase::Reasoning));
        self.add(&[Phase::Reasoning], close, Mark::Enter(Phase::BeforeAnswer));
    }

    fn add_calls(&mut self, format: &'static CallFormat, tools: &Tools) {
        if !tools.are_offered() {
            return;
        }
        self.calls = Some(format);
        let openings = [Phase::Start, Phase::BeforeAnswer, Phase::BetweenCalls, Phase::Call];
        self.add(if format.is_bare() { &openings } else { &[Phase::Answer] }, format.open, Mark::Open);
        self.add(&[Phase::Call], format.close, Mark::Close);
        self.add(&[Phase::Call], format.quotes.open, Mark::WithinCall(Phase::Quoted));
        self.marks[Phase::Quoted as usize].extend(format.quotes.inside);
        format.section.iter().for_each(|spelling| self.add(&[Phase::Answer], spelling, Mark::Enter(Phase::Answer)));
    }

    /// The phase in which a prompt leaves the model.
    pub fn phase_after(&self, prompt: &str) -> Phase {
        let marks = [Phase::Start, Phase::Reasoning].into_iter().flat_map(|phase| self.marks(phase));
        let entered = marks.filter(|(spelling, _)| prompt.trim_end().ends_with(spelling)).find_map(|mark| match mark {
            (_, Mark::Enter(phase)) => Some(*phase),
            _ => None,
        });
        entered.unwrap_or(if self.marks(Phase::Start).is_empty() { Phase::Answer } else { Phase::Start })
    }

    pub(super) fn marks(&self, phase: Phase) -> &Marks {
        &self.marks[phase as usize]
    }

    /// Whether a control token of this spelling is part of the markup.
    pub(super) fn uses(&self, spelling: &[u8]) -> bool {
        let inner = self.calls.into_iter().flat_map(|format| format.inner);
        let mut tags = self.marks.iter().flatten().map(|(tag, _)| tag).chain(inner);
        str::from_utf8(spelling).is_ok_and(|spelling| tags.any(|tag| tag.contains(spelling)))
    }

    /// The calls in `text`, which has its opening and closing marks, and the phase after them.
    pub(super) fn read_calls(&self, text: &str, tools: &Tools) -> Option<(Vec<Call>, Phase)> {
        let format = self.calls?;
        if format.is_bare() {
            return Some(((format.read)(text, tools)?, Phase::BetweenCalls));
        }
        Some(((format.read)(text.strip_prefix(format.open)?.strip_suffix(format.close)?, tools)?, Phase::Answer))
    }
}
