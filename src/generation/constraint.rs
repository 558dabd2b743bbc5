//! Holds an answer to a schema, a regular expression or a grammar, through llguidance.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::error::{ensure, error};
use crate::numbers::vectorised;
use crate::{Error, Model, Result, TokenBytes, panics};

/// Given unlimited blanks between the parts of JSON, a model that would rather say something else may never stop.
const JSON_BLANKS: &str = r"[\x20\x09]?|\x0A[\x20\x09]{0,32}";

const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The compiler recurses through rules, which may form one long chain. Its stack is touched only as far as needed.
const STACK_PER_SOURCE_BYTE: usize = 4 << 10;
const LEAST_STACK_BYTES: usize = 16 << 20;

/// The form that an answer must have. It does not apply to reasoning that the template has opened.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Constraint {
    /// JSON that fits this JSON schema. `{}` allows any.
    JsonSchema(String),
    /// Text that this regular expression matches as a whole, in the syntax of Rust's `regex` crate.
    Regex(String),
    /// Text of this grammar, in llguidance's dialect of Lark.
    Grammar(String),
}

impl Constraint {
    fn name_and_source(&self) -> (&'static str, &str) {
        match self {
            Self::JsonSchema(source) => ("the JSON schema", source),
            Self::Regex(source) => ("the regular expression", source),
            Self::Grammar(source) => ("the grammar", source),
        }
    }

    fn grammar(&self) -> Result<TopLevelGrammar> {
        Ok(match self {
            Self::JsonSchema(source) => {
                let mut schema: Value = serde_json::from_str(source).map_err(rejected)?;
                check_integers(&schema, false)?;
                if let Some(keywords) = schema.as_object_mut() {
                    keywords.entry("x-guidance").or_insert(json!({"whitespace_pattern": JSON_BLANKS}));
                }
                TopLevelGrammar::from_json_schema(schema)
            }
            Self::Regex(source) => TopLevelGrammar::from_regex(source),
            Self::Grammar(source) => TopLevelGrammar::from_lark(source.clone()),
        })
    }
}

/// llguidance holds numbers as `f64`, and would hold an answer to the rounded one.
fn check_integers(value: &Value, binds: bool) -> Result<()> {
    const BINDING: [&str; 6] = ["const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| check_integers(item, binds)),
        Value::Object(map) => {
            map.iter().try_for_each(|(key, item)| check_integers(item, binds || BINDING.contains(&&**key)))
        }
        Value::Number(number) if binds => {
            let is_exact = number.as_i128().is_none_or(|whole| whole.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS);
            ensure!(is_exact, Unsupported, "{number} is beyond 2^53, and would be rounded: make it a string");
            Ok(())
        }
        _ => Ok(()),
    }
}

/// llguidance's message, without what only its developers would read.
fn rejected(cause: impl Display) -> Error {
    let cause = cause.to_string();
    let cause = cause.split_once("<backtrace>").map_or(&*cause, |(message, _)| message);
    match cause.trim_end_matches("<non-verbose/>").trim_end() {
        "NoExtensionBias" => error!(InvalidArgument, "no token can come next"),
        cause => error!(InvalidArgument, "{cause}"),
    }
}

/// A model's vocabulary, arranged for llguidance. It is made once, when first needed.
pub(super) struct Compiler(ParserFactory);

impl Compiler {
    pub fn new(model: &Model) -> Result<Self> {
        let spell = |TokenBytes { mut bytes, is_control }| {
            if is_control {
                bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
            bytes
        };
        let mut words: Vec<_> = model.tokenizer()?.token_bytes().into_iter().map(spell).collect();
        words.resize(model.vocab_size(), Vec::new());
        let mut trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, INVALID_TOKEN), &words);
        let mut ends = model.generation_config().end_tokens.clone();
        ends.retain(|&token| (token as usize) < words.len());
        if !ends.is_empty() {
            trie = trie.with_eos_tokens(&ends);
        }
        // This kind of environment forces no token, so the model spells fixed text as it is used to.
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment)
            .map_err(|cause| error!(Unsupported, "the vocabulary cannot be constrained: {cause}"))?;
        // Verbose errors would quote the answer.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, constraint: &Constraint) -> Result<Guide> {
        let (name, source) = constraint.name_and_source();
        let bytes = source.len();
        ensure!(
            bytes <= MAX_SOURCE_BYTES,
            InvalidArgument,
            "{name} has {bytes} bytes; the limit is {MAX_SOURCE_BYTES}"
        );
        let compile = || {
            let mut matcher = Matcher::new(self.0.create_parser(constraint.grammar()?));
            // This reports what went wrong above, and finds a constraint that no text can meet.
            matcher.compute_mask_or_eos().map_err(rejected)?;
            Ok(Guide { matcher, name })
        };
        let stack = LEAST_STACK_BYTES + bytes * STACK_PER_SOURCE_BYTE;
        panics::with_stack(stack, compile).map_err(|error| error.context(name))
    }
}

/// How far one answer has come in its constraint.
pub(super) struct Guide {
    matcher: Matcher,
    name: &'static str,
}

impl Guide {
    /// Gives minus infinity to every token that may not come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(|cause| rejected(cause).context(self.name))?;
        vectorised(
            #[inline(always)]
            || {
                for (run, &bits) in logits.chunks_mut(u32::BITS as usize).zip(allowed.as_slice()) {
                    for (place, logit) in (0..u32::BITS).zip(run) {
                        *logit = if bits >> place & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                    }
                }
            },
        );
        Ok(())
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(|cause| rejected(cause).context(self.name))
    }

    /// Whether nothing more may follow.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }
}
