//! Reads `tokenizer.json` as transformers does.

use std::path::Path;

use serde_json::{Value, json};

use crate::error::{ensure, error};
use crate::{Result, files};

/// `config` is the folder's `tokenizer_config.json`.
pub(super) fn read(path: &Path, config: &Value) -> Result<tokenizers::Tokenizer> {
    let mut json: Value = files::read_json(path)?;
    ensure!(json.is_object(), InvalidModel, "{} is not a tokenizer", path.display());
    if matches!(config["tokenizer_class"].as_str(), Some("LlamaTokenizer" | "LlamaTokenizerFast")) {
        json = with_spacing_of(config, json);
    }
    mark_named_tokens(config, &mut json);
    let source = json.to_string();
    drop(json);
    let tokenizer = tokenizers::from_str(&source).map_err(|cause| error!(InvalidModel, "{}: {cause}", path.display()));
    drop(source);
    release_freed_memory();
    tokenizer
}

/// The text of each `bos_token` and its like in a config.
pub(super) fn named_tokens(config: &Value) -> impl Iterator<Item = (&String, &str)> {
    let named = config.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
    named.filter_map(|(key, value)| Some((key, value.as_str().or(value["content"].as_str())?)))
}

/// A token that the config names, or calls special, is a control token whatever the file says.
fn mark_named_tokens(config: &Value, tokenizer: &mut Value) {
    for token in tokenizer.get_mut("added_tokens").and_then(Value::as_array_mut).into_iter().flatten() {
        let is_named = named_tokens(config).any(|(_, text)| token["content"] == text);
        let is_special = config["added_tokens_decoder"][token["id"].to_string()]["special"] == true;
        if let Some(special) = token.get_mut("special").filter(|_| is_named || is_special) {
            *special = true.into();
        }
    }
}

/// Llama 2's class decides from its config where a word's leading space is added, whatever the file says.
/// Byte-level vocabularies that borrow the class's name have no such space.
fn with_spacing_of(config: &Value, mut tokenizer: Value) -> Value {
    if tokenizer["model"]["byte_fallback"] == true {
        let adds_space = config["add_prefix_space"] != false;
        let scheme = if !adds_space {
            "never"
        } else if config["legacy"] == true {
            "always"
        } else {
            "first"
        };
        let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
        let mut decoders = vec![spaces, json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        decoders.extend(adds_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
        tokenizer["normalizer"] = Value::Null;
        tokenizer["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        tokenizer["decoder"] = json!({"type": "Sequence", "decoders": decoders});
    }
    tokenizer
}

/// Parsing leaves ten times the file's size in small freed blocks, which glibc would keep resident for good.
fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only returns memory that is already free.
    unsafe {
        libc::malloc_trim(0);
    }
}
