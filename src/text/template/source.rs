//! Checks a template's source, and rewrites it for compiling.

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::failure;
use crate::text::control::ControlTokens;

/// Ten times the longest published templates.
const MAX_BYTES: usize = 512 << 10;
/// The compiler recurses along a chain of operators, and along a chain of `elif`.
const MAX_TAG_TOKENS: usize = 4096;
const MAX_ELIFS: usize = 1024;

/// Marks the control tokens in the template's strings, and disarms `{% generation %}`, which only serves training.
pub(super) fn prepare(source: &str, syntax: &SyntaxConfig, control: &ControlTokens) -> Result<String, Error> {
    if source.len() > MAX_BYTES {
        return Err(failure(format_args!("it has {} bytes; the limit is {MAX_BYTES}", source.len())));
    }
    // Jinja reads every kind of line end as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut copied, mut tag_tokens, mut elifs, mut opens_block) = (String::new(), 0, 0, 0, false);
    for token in tokenize(&source, false, syntax.clone()) {
        let (token, span) = token?;
        let span = span.start_offset as usize..span.end_offset as usize;
        let literal = |text: &str| {
            Some(control.trust(text)).filter(|marked| marked != text).map(|text| serde_json::json!(text).to_string())
        };
        let replacement = match &token {
            Token::TemplateData(_) => Some(control.trust(&source[span.clone()])),
            Token::Str(text) => literal(text),
            Token::String(text) => literal(text),
            Token::Ident("generation") if opens_block => Some("with".into()),
            Token::Ident("endgeneration") if opens_block => Some("endwith".into()),
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared.extend([&source[copied..span.start], &replacement]);
            copied = span.end;
        }
        opens_block = matches!(token, Token::BlockStart);
        tag_tokens = if opens_block || matches!(token, Token::VariableStart) { 0 } else { tag_tokens + 1 };
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        if tag_tokens > MAX_TAG_TOKENS || elifs > MAX_ELIFS {
            return Err(failure(format_args!(
                "it passes the limit of {MAX_TAG_TOKENS} words and signs in a tag, or of {MAX_ELIFS} `elif`"
            )));
        }
    }
    Ok(prepared + &source[copied..])
}
