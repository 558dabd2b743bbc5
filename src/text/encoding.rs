//! The two kinds of tokenizer file, behind one set of calls.

use std::path::Path;

use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions};

use super::tiktoken::Tiktoken;
use crate::error::error;
use crate::{Result, files};

const JSON_FILE: &str = "tokenizer.json";
const TIKTOKEN_FILE: &str = "tiktoken.model";

pub(super) enum Encoding {
    Json(Box<tokenizers::Tokenizer>),
    Tiktoken(Box<Tiktoken>),
}

impl Encoding {
    pub fn is_in(folder: &Path) -> bool {
        [JSON_FILE, TIKTOKEN_FILE].iter().any(|file| files::is_listed(&folder.join(file)))
    }

    /// Where there are both, the config says which is the original.
    pub fn read(folder: &Path, config: &Value) -> Result<Self> {
        let (path, ranks) = (folder.join(JSON_FILE), folder.join(TIKTOKEN_FILE));
        if files::is_listed(&ranks) && (!files::is_listed(&path) || config["tokenizer_class"] == "TikTokenTokenizer") {
            return Ok(Self::Tiktoken(Tiktoken::read(&ranks, config)?.into()));
        }
        Ok(Self::Json(super::vocabulary::read(&path, config)?.into()))
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Json(model) => model.get_vocab_size(true),
            Self::Tiktoken(model) => model.vocab_size(),
        }
    }

    pub fn control_spellings(&self) -> Vec<String> {
        match self {
            Self::Json(model) => {
                let added = model.get_added_vocabulary().get_added_tokens_decoder();
                added.filter(|(_, token)| token.special).map(|(_, token)| token.content).collect()
            }
            Self::Tiktoken(model) => model.controls.clone(),
        }
    }

    pub fn control_id(&self, spelling: &str) -> Option<u32> {
        match self {
            Self::Json(model) => model.token_to_id(spelling),
            Self::Tiktoken(model) => model.control_id(spelling),
        }
    }

    pub fn encode(&self, text: &str, add_start: bool, control_tokens: bool) -> Result<Vec<u32>> {
        let model = match self {
            Self::Json(model) => model,
            Self::Tiktoken(model) => return Ok(model.encode(text, control_tokens)),
        };
        let options = EncodeOptions::default()
            .with_add_special_tokens(add_start)
            .with_encode_special_tokens(!control_tokens)
            .without_padding()
            .without_truncation();
        let mut tokens = Vec::new();
        model.encode_into(text, &options, &mut tokens).map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// Tokenizers of Llama 2's kind put a space before a text. They never merge a line feed, so one can stand in for
    /// what came before, and take that space.
    pub fn encode_continuation(&self, text: &str, control_tokens: bool) -> Result<Vec<u32>> {
        let line_feed = self.encode("\n", false, false)?;
        if line_feed.len() > 1 {
            let tokens = self.encode(&format!("\n{text}"), false, control_tokens)?;
            if let Some(rest) = tokens.strip_prefix(&line_feed[..]) {
                return Ok(rest.into());
            }
        }
        self.encode(text, false, control_tokens)
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match self {
            Self::Json(model) => {
                model.decode(tokens, &DecodeOptions::default()).map_err(|e| error!(InvalidArgument, "{e}"))
            }
            Self::Tiktoken(model) => Ok(model.decode(tokens)),
        }
    }
}
