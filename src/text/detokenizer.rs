//! Text for one token at a time.

use super::Tokenizer;
use crate::Result;

/// Turns a stream of tokens into pieces of valid UTF-8, which join to [`Tokenizer::decode`] of all the tokens.
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// The tokens of the last piece, which decide how the next ones are spaced, then those not yet shown.
    window: Vec<u32>,
    shown_tokens: usize,
    shown_text: String,
}

impl Detokenizer {
    pub(super) fn new(tokenizer: Tokenizer) -> Self {
        Self { tokenizer, window: Vec::new(), shown_tokens: 0, shown_text: String::new() }
    }

    /// The text that `token` completes. It is empty while a character is unfinished.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let piece = self.unshown(&[&self.window[..], &[token]].concat())?;
        self.window.push(token);
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.shown_tokens);
        (self.shown_tokens, self.shown_text) = (self.window.len(), self.tokenizer.decode(&self.window)?);
        Ok(piece)
    }

    /// The text that was held back. The detokenizer then starts anew.
    pub fn finish(&mut self) -> Result<String> {
        let rest = self.unshown(&self.window)?;
        *self = Self::new(self.tokenizer.clone());
        Ok(rest)
    }

    fn unshown(&self, window: &[u32]) -> Result<String> {
        match self.tokenizer.decode(window)?.strip_prefix(&self.shown_text) {
            Some(rest) => Ok(rest.into()),
            // A byte-fallback decoder spoils a whole run of byte tokens for one bad byte, those already shown too.
            None => self.tokenizer.decode(&window[self.shown_tokens..]),
        }
    }
}
