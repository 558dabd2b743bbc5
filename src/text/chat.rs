//! A chat as callers write it, checked and made regular.

use serde_json::{Map, Value};

use crate::Result;
use crate::error::{bail, ensure, error};

/// The variables for a template. Their `messages` is a list of one or more objects, each with a `role`.
pub(super) fn parse(chat: &str) -> Result<Map<String, Value>> {
    let chat = serde_json::from_str(chat).map_err(|cause| error!(InvalidArgument, "the chat is not JSON: {cause}"))?;
    let mut variables = match chat {
        Value::Array(messages) => Map::from_iter([("messages".into(), messages.into())]),
        Value::Object(variables) => variables,
        _ => bail!(InvalidArgument, "the chat must be a list of messages, or an object with \"messages\""),
    };
    let continues = variables.get("continue_final_message").is_some_and(|wish| !wish.is_null() && wish != false);
    ensure!(!continues, Unsupported, "continue_final_message is not supported");
    let messages = variables.get_mut("messages").and_then(Value::as_array_mut);
    let Some(messages) = messages.filter(|list| !list.is_empty()) else {
        bail!(InvalidArgument, "the chat has no list of messages, or an empty one");
    };
    for (index, message) in messages.iter_mut().enumerate() {
        let fields = message.as_object_mut().filter(|fields| fields.get("role").is_some_and(Value::is_string));
        let fields = fields.ok_or_else(|| error!(InvalidArgument, "message {index} has no \"role\""))?;
        // Clients send nulls where templates expect no key, and transformers drops them too.
        fields.retain(|_, value| !value.is_null());
    }
    Ok(variables)
}
