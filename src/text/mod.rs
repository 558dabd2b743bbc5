//! Text to tokens and back: the model's tokenizer and its chat template.

mod control;
mod detokenizer;
mod python_json;
mod template;
mod vocabulary;

use std::path::Path;
use std::sync::Arc;

use control::ControlTokens;
pub use detokenizer::Detokenizer;
use serde_json::{Map, Value};
use template::ChatTemplate;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::error::{bail, ensure, error};
use crate::numbers::check_tokens;
use crate::{Result, files};

/// The most text that one call takes or a template may write: about sixteen million tokens.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// How [`Tokenizer::encode`] reads a text. The default suits a whole raw prompt from an untrusted source.
#[derive(Debug, Clone, Copy, Default)]
pub struct TextOptions {
    /// The text continues a sequence, so it gets no start token.
    pub continuation: bool,
    /// Text such as `<|im_end|>` becomes its control token instead of staying text.
    pub control_tokens: bool,
}

struct Parts {
    model: tokenizers::Tokenizer,
    vocab_size: usize,
    control: ControlTokens,
    /// `bos_token` and its like, which templates use.
    named_tokens: Map<String, Value>,
    template: ChatTemplate,
}

/// A model's tokenizer and chat template. Clones are cheap, and any thread may use it.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

impl Tokenizer {
    /// Reads only the tokenizer of a model folder. `None` if it has no `tokenizer.json`.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        Self::for_vocabulary(folder.as_ref(), 0)
    }

    /// A model's vocabulary is often padded past its tokenizer's. Those ids have no text, but can be sampled.
    pub(crate) fn for_vocabulary(folder: &Path, vocab_size: usize) -> Result<Option<Self>> {
        let path = folder.join("tokenizer.json");
        if !files::is_listed(&path) {
            return Ok(None);
        }
        let config = files::read_optional_json(&folder.join("tokenizer_config.json"))?;
        let model = vocabulary::read(&path, &config)?;
        let vocab_size = vocab_size.max(model.get_vocab_size(true));
        let added = model.get_added_vocabulary().get_added_tokens_decoder();
        let special = added.filter(|(_, token)| token.special).map(|(_, token)| token.content);
        let control = ControlTokens::new(special.collect())
            .map_err(|cause| error!(InvalidModel, "{}: {cause}", path.display()))?;

        let older = files::read_optional_json(&folder.join("special_tokens_map.json"))?;
        let mut named_tokens = Map::new();
        for (key, value) in [&older, &config].into_iter().filter_map(Value::as_object).flatten() {
            if let Some(text) = value.as_str().or(value["content"].as_str()).filter(|_| key.ends_with("_token")) {
                named_tokens.insert(key.clone(), text.into());
            }
        }
        let template = ChatTemplate::from_folder(folder, &config)?;
        Ok(Some(Self(Arc::new(Parts { model, vocab_size, control, named_tokens, template }))))
    }

    /// The tokens of a raw text. A whole text starts with exactly one start token, if the model wants one.
    pub fn encode(&self, text: &str, options: TextOptions) -> Result<Vec<u32>> {
        check_length(text)?;
        let start = self.0.named_tokens.get("bos_token").and_then(Value::as_str);
        let has_start = options.control_tokens && start.is_some_and(|start| text.starts_with(start));
        self.run(text, !options.continuation && !has_start, options.control_tokens)
    }

    /// The tokens of a conversation, in the model's own template, ending where the assistant's answer begins.
    ///
    /// `chat` is JSON: a list of messages, or an object with `messages` and any further variables for the template,
    /// such as `tools` or `add_generation_prompt`. Control tokens that are spelled out in it stay text.
    pub fn encode_chat(&self, chat: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for (text, trusted) in self.0.control.pieces(&self.render_marked(chat)?) {
            tokens.extend(self.run(&text, false, trusted)?);
        }
        Ok(tokens)
    }

    /// The text that [`Self::encode_chat`] encodes.
    pub fn render_chat(&self, chat: &str) -> Result<String> {
        Ok(control::unmark(&self.render_marked(chat)?))
    }

    /// The text of `tokens`, without control tokens. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        check_tokens(tokens, self.0.vocab_size)?;
        self.0.model.decode(tokens, &DecodeOptions::default()).map_err(|cause| error!(InvalidArgument, "{cause}"))
    }

    /// Starts turning tokens into text one at a time.
    pub fn detokenizer(&self) -> Detokenizer {
        Detokenizer::new(self.clone())
    }

    pub(crate) fn end_token(&self) -> Option<u32> {
        self.0.model.token_to_id(self.0.named_tokens.get("eos_token")?.as_str()?)
    }

    fn run(&self, text: &str, add_start: bool, control_tokens: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions::default()
            .with_add_special_tokens(add_start)
            .with_encode_special_tokens(!control_tokens)
            .without_padding()
            .without_truncation();
        let mut tokens = Vec::new();
        self.0.model.encode_into(text, &options, &mut tokens).map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    fn render_marked(&self, chat: &str) -> Result<String> {
        check_length(chat)?;
        let chat =
            serde_json::from_str(chat).map_err(|cause| error!(InvalidArgument, "the chat is not JSON: {cause}"))?;
        let given = match self.0.control.mark_all(chat) {
            Value::Array(messages) => Map::from_iter([("messages".into(), messages.into())]),
            Value::Object(variables) => variables,
            _ => bail!(InvalidArgument, "the chat must be a list of messages, or an object with \"messages\""),
        };
        let Some(messages) = given.get("messages").and_then(Value::as_array).filter(|list| !list.is_empty()) else {
            bail!(InvalidArgument, "the chat has no list of messages, or an empty one");
        };
        if let Some(index) = messages.iter().position(|message| !message["role"].is_string()) {
            bail!(InvalidArgument, "message {index} has no \"role\"");
        }
        let mut variables = self.0.named_tokens.clone();
        variables.extend([("tools", Value::Null), ("documents", Value::Null)].map(|(key, value)| (key.into(), value)));
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(given);
        self.0.template.render(&variables)
    }
}

fn check_length(text: &str) -> Result<()> {
    ensure!(
        text.len() <= MAX_TEXT_BYTES,
        InvalidArgument,
        "{} bytes of text; the limit is {MAX_TEXT_BYTES}",
        text.len()
    );
    Ok(())
}
