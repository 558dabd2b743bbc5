//! What a sequence was given, kept so that it can be run again.

use crate::Result;
use crate::backend::EMBEDDED;
use crate::memory::reserve;

/// Stands for a token that cannot be run again: it was seeded, or came with a mask or a position.
pub(super) const OPAQUE: u32 = EMBEDDED - 1;

#[derive(Default)]
pub(super) struct Transcript {
    pub tokens: Vec<u32>,
    /// A row for each [`EMBEDDED`] token.
    pub embeddings: Vec<f32>,
    pub width: usize,
}

pub(super) fn embedded(tokens: &[u32]) -> usize {
    tokens.iter().filter(|&&token| token == EMBEDDED).count()
}

impl Transcript {
    /// Where the embeddings of the tokens from `index` on begin.
    fn embeddings_from(&self, index: usize) -> usize {
        if self.embeddings.is_empty() {
            0
        } else {
            self.embeddings.len() - self.width * embedded(&self.tokens[index..])
        }
    }

    /// Makes room, so that appending cannot fail.
    pub fn reserve(&mut self, tokens: usize, floats: usize) -> Result<()> {
        reserve(&mut self.tokens, tokens)?;
        reserve(&mut self.embeddings, floats)
    }

    pub fn truncate(&mut self, length: usize) {
        self.embeddings.truncate(self.embeddings_from(length));
        self.tokens.truncate(length);
    }

    pub fn copy(&self, start: usize, end: usize) -> Result<Self> {
        let embeddings = &self.embeddings[self.embeddings_from(start)..self.embeddings_from(end)];
        let mut copy = Self { width: self.width, ..Self::default() };
        copy.reserve(end - start, embeddings.len())?;
        copy.tokens.extend(&self.tokens[start..end]);
        copy.embeddings.extend(embeddings);
        Ok(copy)
    }
}
