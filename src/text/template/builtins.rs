//! The filters, functions and methods that transformers gives a template.
//!
//! Those whose work can far exceed the size of their operands pay for it first.

use std::borrow::Cow;

use minijinja::value::{Kwargs, Rest, StringInput, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};
use minijinja_contrib::pycompat;

use super::{BYTES_PER_FUEL, charge, failure, guards};
use crate::text::python_json::PythonStyle;

const MAX_INDENT: usize = 64;
const MAX_TIME_FORMAT_BYTES: usize = 256;

pub(super) fn install(environment: &mut Environment) {
    // MiniJinja's own additions and debugging aids, whose cost the guards cannot tell.
    ["chain", "zip", "split", "lines", "pprint"].into_iter().for_each(|name| environment.remove_filter(name));
    environment.remove_global("debug");
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", trim);
    environment.add_filter("format", format);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", strftime_now);
}

fn python_method(state: &mut State, subject: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    if let Some(text) = subject.as_str() {
        let given = arguments.first().and_then(Value::as_str);
        let bytes = match (method, given) {
            ("strip" | "lstrip" | "rstrip", Some(characters)) => trimming_cost(text, characters),
            ("split", Some(separator)) => text.matches(separator).count() * BYTES_PER_FUEL,
            ("split" | "splitlines", _) => text.matches(char::is_whitespace).count() * BYTES_PER_FUEL,
            ("format", _) => formatting_cost(text, '{', arguments)?.saturating_add(padding_cost(text)),
            _ => 0,
        };
        charge(state, bytes)?;
    }
    pycompat::unknown_method_callback(state, subject, method, arguments)
}

/// Each character of the text may be compared with each of the set.
fn trimming_cost(text: &str, characters: &str) -> usize {
    text.len().saturating_mul(characters.len())
}

/// Each placeholder may take the largest argument.
fn formatting_cost(pattern: &str, placeholder: char, arguments: &[Value]) -> Result<usize, Error> {
    let largest =
        arguments.iter().try_fold(0, |largest, argument| guards::size(argument).map(|size| size.max(largest)))?;
    Ok(largest.saturating_mul(pattern.matches(placeholder).count()))
}

/// The widths and precisions that `str.format` could find in a pattern, at four bytes a character.
fn padding_cost(pattern: &str) -> usize {
    let specifications = pattern.split(':').skip(1).map(|rest| rest.rsplit_once('}').map_or(rest, |(start, _)| start));
    let numbers = specifications.flat_map(|text| text.split(|c: char| !c.is_ascii_digit())).filter(|n| !n.is_empty());
    numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).fold(0, usize::saturating_add).saturating_mul(4)
}

fn trim(state: &State, text: StringInput, characters: Option<Cow<str>>) -> Result<Value, Error> {
    charge(state, trimming_cost(text.as_str(), characters.as_deref().unwrap_or_default()))?;
    Ok(filters::trim(text, characters))
}

fn format(state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let values: Vec<Value> = arguments.iter().map(|argument| Value::clone(argument)).collect();
    charge(state, formatting_cost(pattern.as_str().unwrap_or_default(), '%', &values)?)?;
    filters::format(state, pattern, arguments)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    if format.len() > MAX_TIME_FORMAT_BYTES {
        return Err(failure(format_args!("a time format passes the limit of {MAX_TIME_FORMAT_BYTES} bytes")));
    }
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
}

fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| indent.as_usize().map_or(indent.to_string(), |n| " ".repeat(n.min(MAX_INDENT))));
    let separators = match options.get::<Option<Value>>("separators")? {
        Some(pair) if !pair.is_none() => {
            [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()]
        }
        _ => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let failed = |cause| failure(format_args!("tojson: {cause}"));
    let mut json = serde_json::to_value(value).map_err(failed)?;
    if sort_keys {
        json.sort_all_objects();
    }
    PythonStyle::new(indent, separators, ensure_ascii).write(&json).map_err(failed)
}
