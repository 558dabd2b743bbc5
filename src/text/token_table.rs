//! The bytes of every token, in one table that all decoding reads.

use crate::Result;
use crate::error::ensure;

/// A hundred times the largest real vocabulary.
const MAX_BYTES: usize = 256 << 20;

/// What a token stands for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TokenBytes {
    /// What it adds in the middle of a text, or a control token's spelling. Empty for an id that only pads the
    /// model's vocabulary.
    pub bytes: Vec<u8>,
    /// Whether it is a control token, which users' text cannot yield.
    pub is_control: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenKind {
    Text,
    /// A control token that decoding keeps.
    Markup,
    /// A control token that decoding leaves out.
    Hidden,
}

#[derive(Default)]
pub(super) struct TokenTable {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    kinds: Vec<TokenKind>,
}

impl TokenTable {
    /// Adds the next id.
    pub fn push(&mut self, bytes: &[u8], kind: TokenKind) -> Result<()> {
        ensure!(self.bytes.len() + bytes.len() <= MAX_BYTES, InvalidModel, "its tokens exceed {MAX_BYTES} bytes");
        self.bytes.extend_from_slice(bytes);
        self.ends.push(self.bytes.len() as u32);
        self.kinds.push(kind);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Ids past the end have no text.
    pub fn get(&self, id: u32) -> (&[u8], TokenKind) {
        let id = id as usize;
        let Some(&end) = self.ends.get(id) else { return (&[], TokenKind::Text) };
        let start = id.checked_sub(1).map_or(0, |before| self.ends[before]);
        (&self.bytes[start as usize..end as usize], self.kinds[id])
    }

    /// The id and spelling of each control token.
    pub fn controls(&self) -> impl Iterator<Item = (u32, String)> {
        let ids = (0..).zip(&self.kinds).filter(|(_, kind)| **kind != TokenKind::Text);
        ids.map(|(id, _)| (id, String::from_utf8_lossy(self.get(id).0).into()))
    }
}
