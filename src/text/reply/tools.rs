//! What a parser needs to know of a chat's tools.

use std::collections::HashMap;

use serde_json::Value;

use crate::text::chat::{self, Chat};
use crate::text::xtml::TOOL_DECLARATION;

/// The JSON types that a parameter allows. Empty if its schema does not say.
type Types = Vec<&'static str>;

#[derive(Default)]
pub(in crate::text) struct Tools {
    are_offered: bool,
    /// By tool and parameter.
    types: HashMap<String, HashMap<String, Types>>,
    calls: usize,
}

impl Tools {
    pub fn of(chat: &Chat) -> Self {
        let types = chat.all_tools().map(chat::function).filter_map(|tool| {
            let schema = &tool["parameters"];
            let parameters = schema["properties"].as_object().into_iter().flatten();
            let types = parameters.map(|(key, parameter)| (key.clone(), allowed_types(parameter, schema)));
            Some((tool["name"].as_str()?.into(), types.collect()))
        });
        let calls = chat.messages().iter().filter_map(|message| message["tool_calls"].as_array()).map(Vec::len).sum();
        let are_offered = chat.all_tools().next().is_some() || chat.declares(TOOL_DECLARATION);
        Self { are_offered, types: types.collect(), calls }
    }

    pub(super) fn are_offered(&self) -> bool {
        self.are_offered
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.types.contains_key(name)
    }

    /// The number of the next call in the conversation.
    pub(super) fn count_call(&mut self) -> usize {
        self.calls += 1;
        self.calls - 1
    }

    /// Whether a bare argument that parses as `json` means that, and not its own text.
    pub(super) fn reads_as_json(&self, tool: &str, parameter: &str, json: &Value) -> bool {
        let types = self.types.get(tool).and_then(|parameters| parameters.get(parameter));
        let allows = |kind| types.is_some_and(|types| types.contains(&kind));
        !json.is_string() && (!allows("string") || allows(chat::json_type(json)))
    }
}

/// Looks through one level of alternatives and references, which is how optional and enumerated values are written.
fn allowed_types(parameter: &Value, root: &Value) -> Types {
    fn items(value: &Value) -> &[Value] {
        value.as_array().map_or(&[], Vec::as_slice)
    }
    let alternatives = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(&parameter[key]));
    let mut types = Types::new();
    for schema in alternatives.chain([parameter]) {
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let schema = target.unwrap_or(schema);
        // Lists are read only in part, since many parameters may refer to one long list.
        let listed = |key| items(&schema[key]).iter().take(16);
        let names = listed("type").chain([&schema["type"]]).filter_map(Value::as_str);
        types.extend(names.filter_map(|name| match name {
            "integer" => Some("number"),
            _ => ["null", "boolean", "number", "string", "array", "object"].into_iter().find(|&known| known == name),
        }));
        types.extend(listed("enum").chain(schema.get("const")).map(chat::json_type));
    }
    types
}
