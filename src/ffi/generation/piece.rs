//! `tenon_piece`: a struct that C reads directly, at the front of one that owns what it points to.

use std::ffi::c_char;

use crate::ffi::arguments::free;
use crate::{Piece, ToolCall, Usage};

/// More pieces follow.
pub const TENON_FINISH_NONE: u32 = 0;
/// The model ended its turn, or the constraint allows nothing more.
pub const TENON_FINISH_END: u32 = 1;
/// The model ended a turn in which it called tools.
pub const TENON_FINISH_TOOL_CALLS: u32 = 2;
/// One of the request's stop strings or stop tokens came.
pub const TENON_FINISH_STOP: u32 = 3;
/// The request has generated `max_tokens`.
pub const TENON_FINISH_LENGTH: u32 = 4;
/// The context is full.
pub const TENON_FINISH_CONTEXT: u32 = 5;

/// The model's wish that a tool be run. The strings end in NUL.
#[repr(C)]
pub struct tenon_tool_call {
    /// For the "tool_call_id" of the message with the result.
    pub id: *const c_char,
    /// The tool.
    pub name: *const c_char,
    /// JSON.
    pub arguments: *const c_char,
}

/// A token that might have come.
#[repr(C)]
pub struct tenon_logprob {
    /// Its id.
    pub token: i32,
    /// The natural logarithm of the model's own probability, before constraints, penalties and temperature.
    pub logprob: f32,
}

/// What a request took.
#[repr(C)]
pub struct tenon_usage {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// Those of the prompt that did not have to be computed again.
    pub cached_tokens: usize,
    /// The number of pieces.
    pub generated_tokens: usize,
    /// Guesses that were checked.
    pub drafted_tokens: usize,
    /// Guesses that were right.
    pub accepted_tokens: usize,
    /// From the start of the request until its first token was chosen.
    pub first_token_seconds: f64,
    /// From the start of the request until its last token was chosen.
    pub total_seconds: f64,
}

/// One generated token, and whatever it completes. That may be nothing, as while a character is unfinished.
/// Only the library makes pieces. The caller owns them, and with them all that they point to.
#[repr(C)]
pub struct tenon_piece {
    /// More of the answer: valid UTF-8, followed by a NUL.
    pub text: *const c_char,
    /// Its bytes before that NUL.
    pub text_length: usize,
    /// More of the model's reasoning, in the same form. Only chats tell it apart.
    pub reasoning: *const c_char,
    /// Its bytes before the NUL.
    pub reasoning_length: usize,
    /// Whole calls. Only chats tell them apart.
    pub tool_calls: *const tenon_tool_call,
    /// How many.
    pub tool_call_count: usize,
    /// The likeliest tokens in order, if the request set `top_logprobs`.
    pub top_logprobs: *const tenon_logprob,
    /// How many.
    pub top_logprob_count: usize,
    /// Null except in the last piece.
    pub usage: *const tenon_usage,
    /// The token, also if it is the one that ends the answer.
    pub token: i32,
    /// The token's log-probability if the request asked for any, and otherwise zero.
    pub logprob: f32,
    /// A `TENON_FINISH_` value, which is zero except in the last piece.
    pub finish: u32,
}

/// cbindgen:ignore
#[repr(C)]
struct OwnedPiece {
    view: tenon_piece,
    strings: Vec<String>,
    tool_calls: Vec<tenon_tool_call>,
    top_logprobs: Vec<tenon_logprob>,
    usage: Vec<tenon_usage>,
}

impl From<Usage> for tenon_usage {
    fn from(usage: Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt_tokens,
            cached_tokens: usage.cached_tokens,
            generated_tokens: usage.generated_tokens,
            drafted_tokens: usage.drafted_tokens,
            accepted_tokens: usage.accepted_tokens,
            first_token_seconds: usage.time_to_first_token.as_secs_f64(),
            total_seconds: usage.total_time.as_secs_f64(),
        }
    }
}

/// Null for none: Go's collector rejects the dangling pointer of an empty list.
fn start_of<T>(list: &[T]) -> *const T {
    if list.is_empty() { std::ptr::null() } else { list.as_ptr() }
}

/// A piece for `tenon_piece_free`.
pub(super) fn hand_over(piece: Piece) -> *mut tenon_piece {
    let mut strings = Vec::new();
    let mut keep = |text: String| strings.push_mut(text + "\0").as_ptr().cast();
    let call = |ToolCall { id, name, arguments }| tenon_tool_call {
        id: keep(id),
        name: keep(name),
        arguments: keep(arguments),
    };
    let tool_calls: Vec<_> = piece.tool_calls.into_iter().map(call).collect();
    let top = piece.logprobs.iter().flat_map(|logprobs| &logprobs.top);
    let top_logprobs: Vec<_> =
        top.map(|&(token, logprob)| tenon_logprob { token: token.cast_signed(), logprob }).collect();
    let usage: Vec<_> = piece.finish.iter().map(|finish| finish.usage.into()).collect();
    let view = tenon_piece {
        text_length: piece.text.len(),
        text: keep(piece.text),
        reasoning_length: piece.reasoning.len(),
        reasoning: keep(piece.reasoning),
        tool_calls: start_of(&tool_calls),
        tool_call_count: tool_calls.len(),
        top_logprobs: start_of(&top_logprobs),
        top_logprob_count: top_logprobs.len(),
        usage: start_of(&usage),
        token: piece.token.cast_signed(),
        logprob: piece.logprobs.map_or(0.0, |logprobs| logprobs.chosen),
        finish: piece.finish.map_or(TENON_FINISH_NONE, |finish| finish.reason as u32),
    };
    Box::into_raw(Box::new(OwnedPiece { view, strings, tool_calls, top_logprobs, usage })).cast()
}

/// Frees a piece.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_piece_free(piece: *mut tenon_piece) {
    // SAFETY: every piece is the front of a box that `hand_over` made.
    free((!piece.is_null()).then(|| unsafe { Box::from_raw(piece.cast::<OwnedPiece>()) }));
}
