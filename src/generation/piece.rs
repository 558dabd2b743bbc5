//! What a request gives.

use std::time::Duration;

/// One generated token, and whatever it completes. That may be nothing, as while a character is unfinished.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The token, also if it is the one that ends the answer.
    pub token: u32,
    /// More of the answer.
    pub text: String,
    /// More of the model's reasoning, which only chats tell apart.
    pub reasoning: String,
    /// Whole calls, which only chats tell apart.
    pub tool_calls: Vec<ToolCall>,
    /// If the request asked for them.
    pub logprobs: Option<Logprobs>,
    /// In the last piece.
    pub finish: Option<Finish>,
}

/// The model's wish that a tool be run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ToolCall {
    /// For the `tool_call_id` of the message with the result.
    pub id: String,
    /// The tool.
    pub name: String,
    /// JSON.
    pub arguments: String,
}

/// Natural logarithms of the model's own probabilities, before constraints, penalties and temperature.
#[derive(Debug, Clone, PartialEq)]
pub struct Logprobs {
    /// Of the piece's token.
    pub chosen: f32,
    /// Of the likeliest tokens, in order.
    pub top: Vec<(u32, f32)>,
}

/// How a request ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Finish {
    /// Why.
    pub reason: FinishReason,
    /// What it took.
    pub usage: Usage,
}

/// Why a request ended. The numbers are the C ABI's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or the constraint allows nothing more.
    End = 1,
    /// The model ended a turn in which it called tools.
    ToolCalls = 2,
    /// One of the request's stop strings or stop tokens came.
    Stop = 3,
    /// It has generated `max_tokens`.
    Length = 4,
    /// The context is full.
    Context = 5,
}

/// What a request took.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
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
    pub time_to_first_token: Duration,
    /// From the start of the request until its last token was chosen.
    pub total_time: Duration,
}
