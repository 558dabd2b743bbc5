//! Moonshot's tokenizers: the ranks in `tiktoken.model`, followed by control tokens.

use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tiktoken_rs::CoreBPE;

use super::token_table::{TokenKind, TokenTable};
use crate::error::{ensure, error};
use crate::{Result, files};

const CONTROL_TOKENS: usize = 256;
/// Moonshot cuts text into sections of this many characters, and those within runs of spaces or of anything else.
const SECTION_CHARACTERS: usize = 400_000;
const RUN_CHARACTERS: usize = 25_000;

/// What cuts text into the pieces that are merged.
fn pattern() -> String {
    let [upper, lower] =
        [r"\p{Lu}\p{Lt}", r"\p{Ll}"].map(|cased| format!(r"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&\P{{Han}}]"));
    let (lead, suffix) = (r"[^\r\n\p{L}\p{N}]?", "(?i:'(?:s|t|re|ve|m|ll|d))?");
    let words = format!("{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}");
    [r"\p{Han}+", &words, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"].join("|")
}

pub(super) struct Tiktoken {
    merger: CoreBPE,
    first_control: u32,
    finder: AhoCorasick,
}

impl Tiktoken {
    /// `config` is `tokenizer_config.json`, which names control tokens.
    pub fn read(path: &Path, config: &Value) -> Result<(Self, TokenTable)> {
        let text = files::read_text(path)?;
        Self::parse(&text, &config["added_tokens_decoder"]).map_err(|error| error.context(path.display()))
    }

    fn parse(text: &str, added: &Value) -> Result<(Self, TokenTable)> {
        let mut bytes = vec![Vec::new(); text.lines().filter(|line| !line.is_empty()).count()];
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty()) {
            let entry = line.split_once(' ').and_then(|(token, rank)| {
                let slot = bytes.get_mut(rank.parse::<usize>().ok()?).filter(|slot| slot.is_empty())?;
                Some((slot, BASE64_STANDARD.decode(token).ok().filter(|token| !token.is_empty())?))
            });
            let (slot, token) =
                entry.ok_or_else(|| error!(InvalidModel, "line {number} is not base64 and a free rank"))?;
            *slot = token;
        }
        // The merger would panic on either of these.
        let distinct: std::collections::HashSet<_> = bytes.iter().collect();
        ensure!(distinct.len() == bytes.len(), InvalidModel, "a token has two ranks");
        ensure!(bytes.iter().filter(|token| token.len() == 1).count() == 256, InvalidModel, "a byte has no token");
        let merger = CoreBPE::new(bytes.iter().cloned().zip(0..).collect(), Default::default(), &pattern());
        let merger = merger.map_err(|cause| error!(InvalidModel, "{cause}"))?;

        let (mut table, mut controls) = (TokenTable::default(), Vec::new());
        bytes.iter().try_for_each(|token| table.push(token, TokenKind::Text))?;
        for id in bytes.len()..bytes.len() + CONTROL_TOKENS {
            let token = &added[id.to_string()];
            let spelling = token["content"].as_str().filter(|spelling| !spelling.is_empty());
            let spelling = spelling.map_or_else(|| format!("<|reserved_token_{id}|>"), String::from);
            // Markup that is not called special stays in the text, where hosts look for it.
            let kind = if token["special"] == false { TokenKind::Markup } else { TokenKind::Hidden };
            table.push(spelling.as_bytes(), kind)?;
            controls.push(spelling);
        }
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&controls);
        let finder = finder.map_err(|cause| error!(InvalidModel, "{cause}"))?;
        Ok((Self { merger, first_control: bytes.len() as u32, finder }, table))
    }

    /// No start token is ever added.
    pub fn encode(&self, text: &str, control_tokens: bool) -> Vec<u32> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        let ordinary = |text| short_pieces(text).into_iter().flat_map(|piece| self.merger.encode_ordinary(piece));
        for found in control_tokens.then(|| self.finder.find_iter(text)).into_iter().flatten() {
            tokens.extend(ordinary(&text[start..found.start()]));
            tokens.push(self.first_control + found.pattern().as_u32());
            start = found.end();
        }
        tokens.extend(ordinary(&text[start..]));
        tokens
    }
}

/// The cuts also keep the pattern's backtracking within its limits.
fn short_pieces(text: &str) -> Vec<&str> {
    let (mut pieces, mut start, mut run, mut in_space) = (Vec::new(), 0, 0, false);
    for (index, (at, character)) in text.char_indices().enumerate() {
        // Python counts the four separator controls as space.
        let is_space = character.is_whitespace() || ('\x1c'..='\x1f').contains(&character);
        run = if std::mem::replace(&mut in_space, is_space) == is_space { run + 1 } else { 1 };
        if run > RUN_CHARACTERS || index > 0 && index % SECTION_CHARACTERS == 0 {
            pieces.push(&text[start..at]);
            (start, run) = (at, 1);
        }
    }
    pieces.push(&text[start..]);
    pieces
}
