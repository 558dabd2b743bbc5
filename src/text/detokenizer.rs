//! Text for one token at a time.

use super::Tokenizer;
use super::token_table::TokenKind;
use crate::Result;
use crate::numbers::check_tokens;

/// Turns a stream of tokens into pieces of valid UTF-8, which join to [`Tokenizer::decode`] of all the tokens.
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// The start of an unfinished character.
    held: Vec<u8>,
    /// Some tokenizers drop the space before a text's first word.
    at_start: bool,
}

impl Detokenizer {
    pub(super) fn new(tokenizer: Tokenizer, at_start: bool) -> Self {
        Self { tokenizer, held: Vec::new(), at_start }
    }

    /// The text that `token` completes. It is empty while a character is unfinished.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let mut text = String::new();
        self.append(token, |_| false, &mut text)?;
        Ok(text)
    }

    /// The text that was held back. The detokenizer then starts anew.
    pub fn finish(&mut self) -> Result<String> {
        self.at_start = true;
        Ok(String::from_utf8_lossy(&std::mem::take(&mut self.held)).into())
    }

    /// `is_wanted` keeps a control token that decoding would leave out, by its spelling.
    pub(super) fn append(&mut self, token: u32, is_wanted: impl Fn(&[u8]) -> bool, text: &mut String) -> Result<()> {
        let parts = &self.tokenizer.0;
        check_tokens(&[token], parts.vocab_size)?;
        let (bytes, kind) = parts.table.get(token);
        if bytes.is_empty() || kind == TokenKind::Hidden && !is_wanted(bytes) {
            return Ok(());
        }
        let is_first_word = std::mem::take(&mut self.at_start) && kind == TokenKind::Text;
        let first_word = is_first_word.then(|| parts.model.first_word(token, bytes)).flatten();
        self.held.extend_from_slice(first_word.as_ref().map_or(bytes, String::as_bytes));

        let mut unfinished = 0;
        let mut chunks = self.held.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(cause) if cause.error_len().is_none() && chunks.peek().is_none() => {
                    unfinished = chunk.invalid().len();
                }
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.held.drain(..self.held.len() - unfinished);
        Ok(())
    }
}
