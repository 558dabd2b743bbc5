//! Finds stop strings in text that arrives in pieces.

use crate::Result;
use crate::error::ensure;

/// Every piece of text is searched for all of them, in the step that all requests share.
const MAX_STRINGS: usize = 256;
const MAX_BYTES: usize = 1024;

/// The result does not depend on where the pieces are cut: the string that ends first wins, and then the longest.
pub(super) struct StopStrings {
    strings: Vec<String>,
    /// The end of the text, which may be the start of a stop string.
    held: String,
    is_found: bool,
}

impl StopStrings {
    pub fn new(strings: &[String]) -> Result<Self> {
        let count = strings.len();
        ensure!(count <= MAX_STRINGS, InvalidArgument, "there are {count} stop strings; the limit is {MAX_STRINGS}");
        for (index, bytes) in strings.iter().map(String::len).enumerate() {
            let is_usable = (1..=MAX_BYTES).contains(&bytes);
            ensure!(is_usable, InvalidArgument, "stop string {index} has {bytes} bytes; it must have 1 to {MAX_BYTES}");
        }
        Ok(Self { strings: strings.to_vec(), held: String::new(), is_found: false })
    }

    pub fn is_found(&self) -> bool {
        self.is_found
    }

    /// Adds to `out` the text that is now known to come before any stop string.
    pub fn push(&mut self, text: &str, out: &mut String) {
        self.held += text;
        let found = self.strings.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at))).min();
        if let Some((_, start)) = found {
            self.held.truncate(start);
            self.is_found = true;
            return self.flush(out);
        }
        let may_grow = |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_grow).unwrap_or(self.held.len());
        out.extend(self.held.drain(..safe));
    }

    pub fn flush(&mut self, out: &mut String) {
        out.extend(self.held.drain(..));
    }
}
