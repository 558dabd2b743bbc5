//! Reads the inside of a call, in each family's form. `None` means that it is malformed.
//!
//! JSON is passed on as the model wrote it, so that no number loses digits.

use jiter::Jiter;
use serde_json::Value;

use super::Tools;
use crate::text::xtml;

pub(super) const GLM_KEY: [&str; 2] = ["<arg_key>", "</arg_key>"];
pub(super) const GLM_VALUE: [&str; 2] = ["<arg_value>", "</arg_value>"];
pub(super) const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";
pub(super) const KIMI_K2_SEPARATOR: &str = "<|tool_call_argument_begin|>";
pub(super) const KIMI_K3_ARGUMENT: [&str; 2] = ["<|open|>argument", "<|close|>argument<|sep|>"];
const KIMI_K3_JSON: [&str; 2] = ["<|open|>json", "<|close|>json<|sep|>"];

pub(super) struct Call {
    pub id: Option<String>,
    pub name: String,
    pub arguments: String,
}

impl Call {
    fn new(name: &str, arguments: &str) -> Option<Self> {
        let (name, arguments) = (name.trim(), arguments.trim());
        let is_name = !name.is_empty() && !name.contains(['<', '{', '"', '\n']);
        let is_object = serde_json::from_str::<Value>(arguments).is_ok_and(|json| json.is_object());
        (is_name && is_object).then(|| Self { id: None, name: name.into(), arguments: arguments.into() })
    }

    /// Each value is JSON text.
    fn from_pairs(name: &str, pairs: &[(String, String)]) -> Option<Self> {
        let members: Vec<_> = pairs.iter().map(|(key, value)| format!("{}: {value}", quoted(key))).collect();
        Self::new(name, &format!("{{{}}}", members.join(", ")))
    }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Moves `text` past a pair of tags at its start, and gives what they hold.
fn take_between<'a>(text: &mut &'a str, [open, close]: [&str; 2]) -> Option<&'a str> {
    let (inside, rest) = text.trim_start().strip_prefix(open)?.split_once(close)?;
    *text = rest;
    Some(inside)
}

/// `{"name": …, "arguments": {…}}`, where Llama says `parameters`. Some models put the arguments in a string.
fn json_call(json: &mut Jiter) -> Option<Call> {
    let (mut name, mut arguments) = (None, "{}".to_owned());
    let mut key = json.next_object().ok()?.map(String::from);
    while let Some(member) = key {
        let start = json.current_index();
        json.next_skip().ok()?;
        let value = str::from_utf8(json.slice_to_current(start)).ok()?;
        let text = serde_json::from_str::<String>(value).ok();
        match &*member {
            "name" => name = text,
            "arguments" | "parameters" => arguments = text.unwrap_or_else(|| value.into()),
            "type" | "id" => {}
            _ => return None,
        }
        key = json.next_key().ok()?.map(String::from);
    }
    Call::new(&name?, &arguments)
}

/// Only its name tells such a call from an answer in JSON.
pub(super) fn bare_json(text: &str, tools: &Tools) -> Option<Vec<Call>> {
    tagged_json(text, tools).filter(|calls| calls.iter().all(|call| tools.has(&call.name)))
}

/// One call, or a list of them as SmolLM2 writes.
pub(super) fn tagged_json(text: &str, _: &Tools) -> Option<Vec<Call>> {
    let (mut json, mut calls) = (Jiter::new(text.as_bytes()), Vec::new());
    let is_list = text.trim_start().starts_with('[');
    let mut has_more = !is_list || json.next_array().ok()?.is_some();
    while has_more {
        calls.push(json_call(&mut json)?);
        has_more = is_list && json.array_step().ok()?.is_some();
    }
    (json.finish().is_ok() && !calls.is_empty()).then_some(calls)
}

/// The name, then keys and values in tags. Strings go bare, so only the tool's schema tells `1` from `"1"`.
pub(super) fn glm(text: &str, tools: &Tools) -> Option<Vec<Call>> {
    let (name, mut rest) = text.split_at(text.find(GLM_KEY[0]).unwrap_or(text.len()));
    let mut pairs = Vec::new();
    while !rest.trim_start().is_empty() {
        let (key, value) = (take_between(&mut rest, GLM_KEY)?.trim(), take_between(&mut rest, GLM_VALUE)?);
        let is_json = serde_json::from_str(value).is_ok_and(|json| tools.reads_as_json(name.trim(), key, &json));
        pairs.push((key.into(), if is_json { value.trim().into() } else { quoted(value) }));
    }
    Some(vec![Call::from_pairs(name, &pairs)?])
}

/// V3 and R1 write `function`, the separator, the name and fenced JSON. V3.1 writes the name, the separator and JSON.
pub(super) fn deepseek(text: &str, _: &Tools) -> Option<Vec<Call>> {
    let (head, rest) = text.split_once(DEEPSEEK_SEPARATOR)?;
    let fenced = rest.trim_end().strip_suffix("```").and_then(|rest| rest.split_once("```json"));
    let (name, arguments) = fenced.filter(|_| head.trim() == "function").unwrap_or((head, rest));
    Some(vec![Call::new(name, arguments)?])
}

/// An id of the form `functions.name:0`, the separator and JSON. The model expects that id back with the result.
pub(super) fn kimi_k2(text: &str, _: &Tools) -> Option<Vec<Call>> {
    let (id, arguments) = text.split_once(KIMI_K2_SEPARATOR)?;
    let id = id.trim();
    let (name, _) = id.strip_prefix("functions.").unwrap_or(id).rsplit_once(':')?;
    Some(vec![Call { id: Some(id.into()), ..Call::new(name, arguments)? }])
}

/// Attributes, then an element for each argument, or one that holds them all as JSON.
pub(super) fn kimi_k3(text: &str, _: &Tools) -> Option<Vec<Call>> {
    let (attributes, mut rest) = text.split_once(xtml::SEPARATOR)?;
    let name = xtml::attribute(attributes, "tool")?;
    if let Some(element) = take_between(&mut rest, KIMI_K3_JSON) {
        return rest.is_empty().then_some(vec![Call::new(&name, element.split_once(xtml::SEPARATOR)?.1)?]);
    }
    let mut pairs = Vec::new();
    while !rest.trim_start().is_empty() {
        let (attributes, value) = take_between(&mut rest, KIMI_K3_ARGUMENT)?.split_once(xtml::SEPARATOR)?;
        let value = match xtml::attribute(attributes, "type")?.as_str() {
            "string" => quoted(value),
            _ => serde_json::from_str::<Value>(value).ok().map(|_| value.trim().into())?,
        };
        pairs.push((xtml::attribute(attributes, "key")?, value));
    }
    Some(vec![Call::from_pairs(&name, &pairs)?])
}
