//! Text to tokens and back: the model's tokenizer and its chat template.

mod chat;
mod control;
mod detokenizer;
mod encoding;
mod python_json;
mod template;
mod tiktoken;
mod vocabulary;
mod xtml;

use std::path::Path;
use std::sync::Arc;

use control::ControlTokens;
pub use detokenizer::Detokenizer;
use encoding::Encoding;
use serde_json::{Map, Value};
use template::ChatTemplate;

use crate::error::{ensure, error};
use crate::numbers::check_tokens;
use crate::{Error, Result, files, panics};

/// The most text that one call takes or a template may write: about sixteen million tokens.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Reserved, and touched only as far as needed.
const CHAT_STACK_BYTES: usize = 64 << 20;

/// How [`Tokenizer::encode`] reads a text. The default suits a whole raw prompt from an untrusted source.
#[derive(Debug, Clone, Copy, Default)]
pub struct TextOptions {
    /// The text continues a sequence, so it gets no start token and no leading space.
    pub continuation: bool,
    /// Text such as `<|im_end|>` becomes its control token instead of staying text.
    pub control_tokens: bool,
}

struct Parts {
    model: Encoding,
    vocab_size: usize,
    control: ControlTokens,
    /// `bos_token` and its like, which templates use.
    named_tokens: Map<String, Value>,
    template: ChatTemplate,
    /// Whether chats are in Kimi K3's markup instead.
    uses_xtml: bool,
}

/// A model's tokenizer and chat template. Clones are cheap, and any thread may use it.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

impl Tokenizer {
    /// Reads only the tokenizer of a model folder. `None` if it has no `tokenizer.json` or `tiktoken.model`.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        Self::for_vocabulary(folder.as_ref(), 0)
    }

    /// A model's vocabulary is often padded past its tokenizer's. Those ids have no text, but can be sampled.
    pub(crate) fn for_vocabulary(folder: &Path, vocab_size: usize) -> Result<Option<Self>> {
        if !Encoding::is_in(folder) {
            return Ok(None);
        }
        let config = files::read_optional_json(&folder.join("tokenizer_config.json"))?;
        let model = Encoding::read(folder, &config)?;
        let vocab_size = vocab_size.max(model.size());
        let control = ControlTokens::new(model.control_spellings())
            .map_err(|cause| error!(InvalidModel, "the control tokens of {}: {cause}", folder.display()))?;

        let older = files::read_optional_json(&folder.join("special_tokens_map.json"))?;
        let named = [&older, &config].into_iter().flat_map(vocabulary::named_tokens);
        let named_tokens = named.map(|(key, text)| (key.clone(), text.into())).collect();
        let template = ChatTemplate::from_folder(folder, &config)?;
        let has_tags = xtml::CONTROL_TOKENS.iter().all(|tag| model.control_id(tag).is_some());
        let uses_xtml = template.is_absent() && has_tags && matches!(model, Encoding::Tiktoken(_));
        Ok(Some(Self(Arc::new(Parts { model, vocab_size, control, named_tokens, template, uses_xtml }))))
    }

    /// The tokens of a raw text. A whole text starts with exactly one start token, if the model wants one.
    pub fn encode(&self, text: &str, options: TextOptions) -> Result<Vec<u32>> {
        check_length(text)?;
        let start = self.0.named_tokens.get("bos_token").and_then(Value::as_str);
        let has_start = options.control_tokens && start.is_some_and(|start| text.starts_with(start));
        if options.continuation {
            return self.0.model.encode_continuation(text, options.control_tokens);
        }
        self.0.model.encode(text, !has_start, options.control_tokens)
    }

    /// The tokens of a conversation, in the model's own template, ending where the assistant's answer begins.
    ///
    /// `chat` is JSON: a list of messages, or an object with `messages` and any further variables for the template,
    /// such as `tools` or `add_generation_prompt`. Control tokens that are spelled out in it stay text.
    pub fn encode_chat(&self, chat: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for (text, trusted) in self.chat_pieces(chat)? {
            let model = &self.0.model;
            tokens.extend(if tokens.is_empty() {
                model.encode(&text, false, trusted)
            } else {
                model.encode_continuation(&text, trusted)
            }?);
        }
        Ok(tokens)
    }

    /// The text that [`Self::encode_chat`] encodes.
    pub fn render_chat(&self, chat: &str) -> Result<String> {
        Ok(self.chat_pieces(chat)?.into_iter().map(|(text, _)| text).collect())
    }

    /// The text of `tokens`, without control tokens. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        check_tokens(tokens, self.0.vocab_size)?;
        self.0.model.decode(tokens)
    }

    /// Starts turning tokens into text one at a time.
    pub fn detokenizer(&self) -> Detokenizer {
        Detokenizer::new(self.clone())
    }

    pub(crate) fn end_token(&self) -> Option<u32> {
        self.0.model.control_id(self.0.named_tokens.get("eos_token")?.as_str()?)
    }

    /// Pieces of text, each with whether its control tokens are real.
    fn chat_pieces(&self, chat: &str) -> Result<Vec<(String, bool)>> {
        check_length(chat)?;
        // JSON and templates recurse, and the caller's stack may be small.
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().name("tenon-chat".into()).stack_size(CHAT_STACK_BYTES);
            let thread = builder.spawn_scoped(scope, || panics::contain(|| self.render_pieces(chat)));
            let thread = thread.map_err(|cause| error!(OutOfMemory, "cannot start a thread for the chat: {cause}"))?;
            thread.join().unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
        })
    }

    fn render_pieces(&self, chat: &str) -> Result<Vec<(String, bool)>> {
        let mut given = chat::parse(chat)?;
        if self.0.uses_xtml {
            return xtml::render(&given, given["messages"].as_array().map_or(&[], Vec::as_slice));
        }
        given = self.0.control.mark_chat(given);
        let mut variables = self.0.named_tokens.clone();
        variables.extend([("tools", Value::Null), ("documents", Value::Null)].map(|(key, value)| (key.into(), value)));
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(given);
        Ok(self.0.control.pieces(&self.0.template.render(&variables)?))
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
