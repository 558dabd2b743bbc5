//! Text to tokens and back: the model's tokenizer and its chat template.

mod chat;
mod continuation;
mod control;
mod detokenizer;
mod encoding;
mod python_json;
mod reply;
mod template;
mod tiktoken;
mod token_table;
mod vocabulary;
mod xtml;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use chat::Chat;
use continuation::Continuation;
use control::ControlTokens;
pub use detokenizer::Detokenizer;
use encoding::Encoding;
use reply::{Phase, Syntax, Tools};
pub use reply::{ReplyParser, ReplyPart};
use serde_json::{Map, Value};
use template::ChatTemplates;
pub use token_table::TokenBytes;
use token_table::{TokenKind, TokenTable};

use crate::error::{ensure, error};
use crate::{Result, files, panics};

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

/// A chat that is ready for the model.
pub struct ChatPrompt {
    /// The conversation, ending where the model takes over.
    pub tokens: Vec<u32>,
    /// Reads what the model then writes.
    pub reply: ReplyParser,
}

/// Pieces of text, each with whether its control tokens are real.
type Pieces = Vec<(String, bool)>;

struct Parts {
    model: Encoding,
    table: TokenTable,
    vocab_size: usize,
    control: ControlTokens,
    /// `bos_token` and its like, which templates use.
    named_tokens: HashMap<String, String>,
    templates: ChatTemplates,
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
        let (model, table) = Encoding::read(folder, &config)?;
        let vocab_size = vocab_size.max(table.len());
        let control = ControlTokens::new(table.controls().map(|(_, spelling)| spelling).collect())
            .map_err(|cause| error!(InvalidModel, "the control tokens of {}: {cause}", folder.display()))?;

        let older = files::read_optional_json(&folder.join("special_tokens_map.json"))?;
        let named = [&older, &config].into_iter().flat_map(vocabulary::named_tokens);
        let named_tokens = named.map(|(key, text)| (key.clone(), text.into())).collect();
        let templates = ChatTemplates::from_folder(folder, &config)?;
        let has_tags = xtml::CONTROL_TOKENS.iter().all(|tag| table.controls().any(|(_, spelling)| spelling == *tag));
        let uses_xtml = templates.is_empty() && has_tags && matches!(model, Encoding::Tiktoken(_));
        Ok(Some(Self(Arc::new(Parts { model, table, vocab_size, control, named_tokens, templates, uses_xtml }))))
    }

    /// The tokens of a raw text. A whole text starts with exactly one start token, if the model wants one.
    pub fn encode(&self, text: &str, options: TextOptions) -> Result<Vec<u32>> {
        check_length(text)?;
        let start = self.0.named_tokens.get("bos_token");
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
        Ok(self.chat(chat)?.tokens)
    }

    /// [`Self::encode_chat`], and a parser for the reply. It looks for calls only if the chat offers tools.
    pub fn chat(&self, json: &str) -> Result<ChatPrompt> {
        let (pieces, reply) = self.prepare_chat(json)?;
        let mut tokens = Vec::new();
        for (text, trusted) in pieces {
            let model = &self.0.model;
            tokens.extend(if tokens.is_empty() {
                model.encode(&text, false, trusted)
            } else {
                model.encode_continuation(&text, trusted)
            }?);
        }
        Ok(ChatPrompt { tokens, reply })
    }

    /// The text that [`Self::encode_chat`] encodes.
    pub fn render_chat(&self, chat: &str) -> Result<String> {
        Ok(joined(&self.prepare_chat(chat)?.0))
    }

    /// The text of `tokens`, without control tokens. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let (mut stream, mut text) = (self.detokenizer(), String::new());
        tokens.iter().try_for_each(|&token| stream.append(token, |_| false, &mut text))?;
        Ok(text + &stream.finish()?)
    }

    /// Starts turning tokens into text one at a time.
    pub fn detokenizer(&self) -> Detokenizer {
        Detokenizer::new(self.clone(), true)
    }

    /// A parser that knows no markup: its parts are all text, and join to [`Self::decode`] of the tokens.
    pub fn plain_reply(&self) -> ReplyParser {
        ReplyParser::new(self.detokenizer(), Syntax::default(), Tools::default(), Phase::Answer)
    }

    /// What each token stands for, by id. A model's tokenizer has an entry for each of its logits.
    pub fn token_bytes(&self) -> Vec<TokenBytes> {
        let entries = (0..self.0.vocab_size as u32).map(|id| self.0.table.get(id));
        entries.map(|(bytes, kind)| TokenBytes { bytes: bytes.into(), is_control: kind != TokenKind::Text }).collect()
    }

    pub(crate) fn end_token(&self) -> Option<u32> {
        let end = self.0.named_tokens.get("eos_token")?;
        let control = self.0.table.controls().find(|(_, spelling)| spelling == end);
        control.map(|(id, _)| id).or_else(|| self.0.model.plain_id(end))
    }

    fn prepare_chat(&self, chat: &str) -> Result<(Pieces, ReplyParser)> {
        check_length(chat)?;
        // JSON and templates recurse, and the caller's stack may be small.
        panics::with_stack(CHAT_STACK_BYTES, || self.render_pieces(chat))
    }

    fn render_pieces(&self, json: &str) -> Result<(Pieces, ReplyParser)> {
        let mut chat = chat::parse(json)?;
        let (continuation, tools) = (Continuation::prepare(&mut chat)?, Tools::of(&chat));
        let (mut pieces, syntax) = if self.0.uses_xtml {
            (xtml::render(&chat)?, Syntax::kimi_k3(&tools))
        } else {
            let template = self.0.templates.choose(chat.variables.get("tools").is_some_and(Value::is_array))?;
            let render = |chat: &Chat| template.render(&self.variables(chat), json.len(), &self.0.control);
            let text = match render(&chat) {
                Err(error) if chat.swap_forms_of_arguments() => render(&chat).or(Err(error)),
                outcome => outcome,
            }?;
            (self.0.control.pieces(&text), Syntax::of_template(template.source(), &tools))
        };
        let continued_from = continuation.map(|continuation| continuation.cut(&mut pieces)).transpose()?;
        let prompt = joined(&pieces);
        let (before, begun) = prompt.split_at(continued_from.unwrap_or(prompt.len()));
        let (phase, detokenizer) = (syntax.phase_after(before), Detokenizer::new(self.clone(), begun.is_empty()));
        Ok((pieces, ReplyParser::new(detokenizer, syntax, tools, phase).after(begun)))
    }

    /// What a template sees: the folder's named tokens, the defaults, and over them the chat.
    fn variables(&self, chat: &Chat) -> Map<String, Value> {
        let named = self.0.named_tokens.iter().map(|(key, text)| (key.clone(), self.0.control.trust(text).into()));
        let defaults = [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", true.into())];
        named
            .chain(defaults.map(|(key, value)| (key.into(), value)))
            .chain(control::distrust(&chat.variables))
            .collect()
    }
}

fn joined(pieces: &Pieces) -> String {
    pieces.iter().map(|(text, _)| text.as_str()).collect()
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
