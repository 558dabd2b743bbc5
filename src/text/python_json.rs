//! Python's `json.dumps`, byte for byte.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::MAX_TEXT_BYTES;
use super::control::MARKS;

/// `json.dumps(value, ensure_ascii=False, separators=separators)`
pub(super) fn dumps(value: &serde_json::Value, separators: [&str; 2]) -> crate::Result<String> {
    let style = PythonStyle::new(None, separators.map(String::from), false);
    style.write(value).map_err(|cause| crate::Error::new(crate::ErrorKind::InvalidArgument, cause))
}

pub(super) struct PythonStyle {
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    depth: usize,
    has_items: bool,
}

impl PythonStyle {
    pub fn new(indent: Option<String>, [item_separator, key_separator]: [String; 2], ensure_ascii: bool) -> Self {
        Self { indent, item_separator, key_separator, ensure_ascii, depth: 0, has_items: false }
    }

    pub fn write(self, json: &serde_json::Value) -> serde_json::Result<String> {
        let mut text = Bounded(Vec::new());
        json.serialize(&mut Serializer::with_formatter(&mut text, self))?;
        Ok(String::from_utf8_lossy(&text.0).into())
    }

    fn new_line(&self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        let Some(indent) = &self.indent else { return Ok(()) };
        writeln!(out)?;
        (0..self.depth).try_for_each(|_| out.write_all(indent.as_bytes()))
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
            _ if matches!(character, ' '..='~') || MARKS.contains(&character) => write!(out, "{character}"),
            _ => character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}")),
        })
    }
}

/// Long separators or indents can make a small value into any amount of text.
struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::Error::other(format!("the text passes the limit of {MAX_TEXT_BYTES} bytes")));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
