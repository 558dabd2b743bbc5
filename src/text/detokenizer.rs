//! Text for one token at a time.

use super::Tokenizer;
use crate::Result;

const CHARACTER_BYTES: usize = 4;
const MOST_HELD: usize = 4 * CHARACTER_BYTES;

/// Turns a stream of tokens into pieces of valid UTF-8, which join to [`Tokenizer::decode`] of all the tokens.
/// Only around bytes that are not UTF-8 can a byte-fallback tokenizer lose more in the whole than in the pieces.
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
        if !piece.is_empty() && !piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return self.show(self.window.len(), piece);
        }
        // A long run of bad bytes never ends in a whole character, so it is cut wherever that changes nothing.
        if self.window.len() - self.shown_tokens > MOST_HELD {
            // Of a character's worth of places, the shortest text marks one between characters.
            let ends = self.window.len() - 2 * CHARACTER_BYTES..self.window.len() - CHARACTER_BYTES;
            let fronts = ends.map(|end| Ok((end, self.unshown(&self.window[..end])?))).collect::<Result<Vec<_>>>()?;
            if let Some((end, front)) = fronts.into_iter().min_by_key(|(_, front)| front.len())
                && piece.strip_prefix(&front) == Some(&self.tokenizer.decode(&self.window[end..])?)
            {
                return self.show(end, front);
            }
        }
        Ok(String::new())
    }

    /// `piece` is the new text of the window's tokens up to `end`.
    fn show(&mut self, end: usize, piece: String) -> Result<String> {
        self.window.drain(..self.shown_tokens);
        self.shown_tokens = end - self.shown_tokens;
        self.shown_text = self.tokenizer.decode(&self.window[..self.shown_tokens])?;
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
