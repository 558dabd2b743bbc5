//! A chat as callers write it, checked and made regular.

use serde_json::{Map, Value};

use super::python_json;
use crate::Result;
use crate::error::{bail, ensure, error};

/// Names for a message's reasoning. Templates read the first or the second, so transformers fills in both.
pub(super) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(super) struct Chat {
    /// For a template. Their `messages` is a list of one or more objects, each with a `role`.
    pub variables: Map<String, Value>,
}

impl Chat {
    pub fn messages(&self) -> &[Value] {
        self.list("messages")
    }

    /// Those offered from the start.
    pub fn tools(&self) -> &[Value] {
        self.list("tools")
    }

    /// Also those that system messages add.
    pub fn all_tools(&self) -> impl Iterator<Item = &Value> {
        let system = self.messages().iter().filter(|message| message["role"] == "system");
        self.tools().iter().chain(system.filter_map(|message| message["tools"].as_array()).flatten())
    }

    fn list(&self, key: &str) -> &[Value] {
        self.variables.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// Some templates take a call's arguments only as an object, and others only as JSON text. Turns each form into
    /// the other, and says whether there were any.
    pub fn swap_forms_of_arguments(&mut self) -> bool {
        let messages = self.variables["messages"].as_array_mut().into_iter().flatten();
        let calls = messages.filter_map(|message| message.get_mut("tool_calls")?.as_array_mut()).flatten();
        let swapped = calls.filter_map(|call| {
            let path = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
            let arguments = call.pointer_mut(path)?;
            *arguments = match &*arguments {
                Value::String(text) => serde_json::from_str(text).ok()?,
                object => python_json::dumps(object, [", ", ": "]).ok()?.into(),
            };
            Some(())
        });
        swapped.count() > 0
    }

    /// Whether a system message has this `type`.
    pub fn declares(&self, kind: &str) -> bool {
        self.messages().iter().any(|message| message["role"] == "system" && message["type"] == kind)
    }
}

/// A tool or a call, with or without its `function` wrapper.
pub(super) fn function(entry: &Value) -> &Value {
    entry.get("function").unwrap_or(entry)
}

pub(super) fn json_type(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

pub(super) fn parse(chat: &str) -> Result<Chat> {
    let chat = serde_json::from_str(chat).map_err(|cause| error!(InvalidArgument, "the chat is not JSON: {cause}"))?;
    let mut variables = match chat {
        Value::Array(messages) => Map::from_iter([("messages".into(), messages.into())]),
        Value::Object(variables) => variables,
        _ => bail!(InvalidArgument, "the chat must be a list of messages, or an object with \"messages\""),
    };
    let tools = variables.get("tools").filter(|tools| !tools.is_null());
    let are_objects = |tools: &Value| tools.as_array().is_some_and(|list| list.iter().all(Value::is_object));
    ensure!(tools.is_none_or(are_objects), InvalidArgument, "\"tools\" must be a list of objects");
    let messages = variables.get_mut("messages").and_then(Value::as_array_mut);
    let Some(messages) = messages.filter(|list| !list.is_empty()) else {
        bail!(InvalidArgument, "the chat has no list of messages, or an empty one");
    };
    for (index, message) in messages.iter_mut().enumerate() {
        let fields = message.as_object_mut().filter(|fields| fields.get("role").is_some_and(Value::is_string));
        let fields = fields.ok_or_else(|| error!(InvalidArgument, "message {index} has no \"role\""))?;
        // Clients send nulls where templates expect no key, and transformers drops them too.
        fields.retain(|_, value| !value.is_null());
        if let Some(reasoning) = REASONING_KEYS.iter().find_map(|&key| fields.get(key)).cloned() {
            if !fields.contains_key("thinking") {
                fields.shift_insert(0, "thinking".into(), reasoning.clone());
            }
            fields.insert("reasoning_content".into(), reasoning);
        }
    }
    Ok(Chat { variables })
}
