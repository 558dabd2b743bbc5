//! A model's Jinja chat template, run as transformers runs it.

use std::io::{self, Write};
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, Template};
use serde_json::{Map, Value};

use super::reply::{Syntax, Tools};
use super::{MAX_TEXT_BYTES, python_json};
use crate::error::error;
use crate::{Result, files};

/// Instructions that one rendering may take: thousands of times what a long chat needs, and a second or two.
const FUEL: u64 = 100_000_000;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A template that does not compile is an error only for those who chat.
pub(super) struct ChatTemplate(Result<Environment<'static>>);

impl ChatTemplate {
    /// Template files take the place of whatever `tokenizer_config.json` holds.
    pub fn from_folder(folder: &Path, config: &Value) -> Result<Self> {
        let mut sources = Vec::new();
        for (name, file) in [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")] {
            if files::is_listed(&folder.join(file)) {
                sources.push((name, files::read_text(&folder.join(file))?));
            }
        }
        if sources.is_empty() {
            let saved = &config["chat_template"];
            sources.extend(saved.as_str().map(|source| (DEFAULT, source.into())));
            let named = saved.as_array().into_iter().flatten();
            sources
                .extend(named.filter_map(|entry| Some((entry["name"].as_str()?, entry["template"].as_str()?.into()))));
        }
        Ok(Self(environment(sources).map_err(|cause| error!(Template, "the chat template is not valid: {cause}"))))
    }

    /// Whether the folder had none at all.
    pub fn is_absent(&self) -> bool {
        self.0.as_ref().is_ok_and(|environment| environment.templates().next().is_none())
    }

    fn choose(&self, has_tools: bool) -> Result<Template<'_, '_>> {
        let environment = self.0.as_ref().map_err(Clone::clone)?;
        let for_tools = environment.get_template(TOOL_USE).ok().filter(|_| has_tools);
        let template = for_tools.or(environment.get_template(DEFAULT).ok());
        template.ok_or_else(|| error!(Unsupported, "the model has no chat template"))
    }

    /// The text of the chat, and the markup that the template expects of a reply.
    pub fn render(&self, variables: &Map<String, Value>, tools: &Tools) -> Result<(String, Syntax)> {
        let template = self.choose(!variables["tools"].is_null())?;
        let mut text = Bounded(Vec::new());
        template.render_captured_to(Serde(variables), &mut text).map_err(|cause| match cause.kind() {
            ErrorKind::WriteFailure => error!(Template, "the chat template wrote more than {MAX_TEXT_BYTES} bytes"),
            _ => error!(Template, "the chat template failed: {cause}"),
        })?;
        Ok((String::from_utf8_lossy(&text.0).into(), Syntax::of_template(template.source(), tools)))
    }
}

fn environment(sources: Vec<(&str, String)>) -> Result<Environment<'static>, minijinja::Error> {
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", python_json::tojson);
    environment.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|cause| failure(cause.to_string()))
    });
    for (name, source) in sources {
        // Jinja reads every kind of line end as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(name.to_owned(), without_generation_tags(&source))?;
    }
    Ok(environment)
}

/// `{% generation %}` only tells training which text is the assistant's. It becomes a block that does nothing.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => part.replacen("generation", "with", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endwith", 1),
            _ => part.into(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
