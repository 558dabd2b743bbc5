//! The `tojson` filter of transformers' templates, which is Python's `json.dumps`, byte for byte.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::control::MARK;

const MAX_INDENT: usize = 64;

pub(super) fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| indent.as_usize().map_or(indent.to_string(), |n| " ".repeat(n.min(MAX_INDENT))));
    let [item_separator, key_separator] = match options.get::<Option<Value>>("separators")? {
        Some(pair) if !pair.is_none() => {
            [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()]
        }
        _ => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let failed = |cause: serde_json::Error| Error::new(ErrorKind::InvalidOperation, format!("tojson: {cause}"));
    let mut json = serde_json::to_value(value).map_err(failed)?;
    if sort_keys {
        json.sort_all_objects();
    }
    let style = PythonStyle { indent, item_separator, key_separator, ensure_ascii, depth: 0, has_items: false };
    style.write(&json).map_err(failed)
}

/// `json.dumps(value, ensure_ascii=False, separators=separators)`
pub(super) fn dumps(value: &serde_json::Value, separators: [&str; 2]) -> crate::Result<String> {
    let [item_separator, key_separator] = separators.map(String::from);
    let style = PythonStyle { item_separator, key_separator, ..Default::default() };
    style.write(value).map_err(|cause| crate::Error::new(crate::ErrorKind::InvalidArgument, cause))
}

#[derive(Default)]
struct PythonStyle {
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    depth: usize,
    has_items: bool,
}

impl PythonStyle {
    fn write(self, json: &serde_json::Value) -> serde_json::Result<String> {
        let mut text = Vec::new();
        json.serialize(&mut Serializer::with_formatter(&mut text, self))?;
        Ok(String::from_utf8_lossy(&text).into())
    }

    fn new_line(&self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        self.indent.as_ref().map_or(Ok(()), |indent| write!(out, "\n{}", indent.repeat(self.depth)))
    }

    fn open(&mut self, out: &mut (impl Write + ?Sized), bracket: char) -> io::Result<()> {
        (self.depth, self.has_items) = (self.depth + 1, false);
        write!(out, "{bracket}")
    }

    fn close(&mut self, out: &mut (impl Write + ?Sized), bracket: char) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.has_items, true) {
            self.new_line(out)?;
        }
        write!(out, "{bracket}")
    }

    fn item(&mut self, out: &mut (impl Write + ?Sized), first: bool) -> io::Result<()> {
        self.has_items = true;
        write!(out, "{}", if first { "" } else { &self.item_separator })?;
        self.new_line(out)
    }
}

impl Formatter for PythonStyle {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, '[')
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, ']')
    }

    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, '{')
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, '}')
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.key_separator.as_bytes())
    }

    /// Rust turns to exponents where Python does, but Python writes their sign and at least two digits.
    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
            Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
            None => out.write_all(text.as_bytes()),
        }
    }

    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if !self.ensure_ascii {
            return out.write_all(fragment.as_bytes());
        }
        fragment.chars().try_for_each(|character| match character {
            ' '..='~' | MARK => write!(out, "{character}"),
            _ => character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}")),
        })
    }
}
