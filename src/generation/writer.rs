//! From a request's tokens to its pieces, up to where the answer ends.

use super::stops::StopStrings;
use super::{FinishReason, Piece, RequestOptions, ToolCall};
use crate::numbers::check_tokens;
use crate::{Model, ReplyParser, ReplyPart, Result};

pub(super) struct Writer {
    /// `None` without a tokenizer.
    reply: Option<ReplyParser>,
    end_tokens: Vec<u32>,
    stop_tokens: Vec<u32>,
    stop_strings: StopStrings,
    has_called_tools: bool,
    is_constrained: bool,
}

impl Writer {
    pub fn new(model: &Model, options: &RequestOptions, reply: Option<ReplyParser>) -> Result<Self> {
        check_tokens(&options.stop_tokens, model.vocab_size()).map_err(|error| error.context("stop_tokens"))?;
        if !options.stop_strings.is_empty() {
            model.tokenizer().map_err(|error| error.context("stop_strings"))?;
        }
        let goes_on = options.ignore_end_tokens && options.constraint.is_none();
        Ok(Self {
            reply,
            end_tokens: if goes_on { Vec::new() } else { model.generation_config().end_tokens.clone() },
            stop_tokens: options.stop_tokens.clone(),
            stop_strings: StopStrings::new(&options.stop_strings)?,
            has_called_tools: false,
            is_constrained: options.constraint.is_some(),
        })
    }

    /// Whether the next token is past any reasoning.
    pub fn in_answer(&self) -> bool {
        self.reply.as_ref().is_none_or(ReplyParser::in_answer)
    }

    /// Fills in what the piece's token completes, and says whether the answer ends with it. It does with a `limit`.
    pub fn write(&mut self, piece: &mut Piece, limit: Option<FinishReason>) -> Result<Option<FinishReason>> {
        let token = piece.token;
        self.reply.iter_mut().filter(|_| self.is_constrained).for_each(ReplyParser::begin_answer);
        let reason = if self.end_tokens.contains(&token) {
            Some(FinishReason::End)
        } else if self.stop_tokens.contains(&token) {
            Some(FinishReason::Stop)
        } else {
            self.parse(piece, |reply| reply.push(token))?;
            limit
        };
        if reason.is_some() {
            self.parse(piece, ReplyParser::finish)?;
            self.stop_strings.flush(&mut piece.text);
        }
        Ok(match reason {
            _ if self.stop_strings.is_found() => Some(FinishReason::Stop),
            Some(FinishReason::End) if self.has_called_tools => Some(FinishReason::ToolCalls),
            reason => reason,
        })
    }

    fn parse(
        &mut self,
        piece: &mut Piece,
        read: impl FnOnce(&mut ReplyParser) -> Result<Vec<ReplyPart>>,
    ) -> Result<()> {
        for part in self.reply.as_mut().map(read).transpose()?.into_iter().flatten() {
            match part {
                _ if self.stop_strings.is_found() => break,
                ReplyPart::Text(text) => self.stop_strings.push(&text, &mut piece.text),
                ReplyPart::Reasoning(text) => piece.reasoning += &text,
                ReplyPart::ToolCall { id, name, arguments } => {
                    self.has_called_tools = true;
                    piece.tool_calls.push(ToolCall { id, name, arguments });
                }
            }
        }
        Ok(())
    }
}
