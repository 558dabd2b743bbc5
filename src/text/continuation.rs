//! `continue_final_message`: the prompt stops inside the last message, and the model writes on.
//!
//! A tag is put after that message's text, and the rendered chat is cut where the tag comes out.

use serde_json::Value;

use super::chat::{Chat, REASONING_KEYS};
use super::{Pieces, joined};
use crate::Result;
use crate::error::{bail, ensure, error};

/// Its space shows whether the template trims the text.
const TAG: &str = "TENON_CONTINUES_HERE ";

/// The text that the model continues.
pub(super) struct Continuation(String);

impl Continuation {
    /// Tags the chat's last message, if the chat asks for it to be continued.
    pub fn prepare(chat: &mut Chat) -> Result<Option<Self>> {
        let key = match chat.variables.shift_remove("continue_final_message") {
            None | Some(Value::Null | Value::Bool(false)) => return Ok(None),
            Some(Value::Bool(true)) => "content".into(),
            Some(Value::String(key)) => key,
            Some(_) => bail!(InvalidArgument, "continue_final_message must be true, false or the name of a field"),
        };
        let adds_prompt = chat.variables.insert("add_generation_prompt".into(), false.into()) == Some(true.into());
        ensure!(!adds_prompt, InvalidArgument, "continue_final_message excludes add_generation_prompt");

        let last = chat.messages().len() - 1;
        let message = &mut chat.variables["messages"][last];
        let original = message[&key].clone();
        let copies = REASONING_KEYS.into_iter().filter(|copy| message[copy] == original);
        let keys: Vec<_> = if REASONING_KEYS.contains(&&*key) { copies.collect() } else { vec![&*key] };
        let mut continued = None;
        for key in keys {
            let field = match &mut message[key] {
                Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
                field => Some(field),
            };
            if let Some(Value::String(text)) = field {
                continued = Some(Self(text.clone()));
                text.push_str(TAG);
            }
        }
        continued
            .map(Some)
            .ok_or_else(|| error!(InvalidArgument, "the last message has no text in \"{key}\" to continue"))
    }

    /// Cuts the rendered chat at the tag, and gives the offset at which the continued text starts.
    pub fn cut(&self, pieces: &mut Pieces) -> Result<usize> {
        let lost = || error!(Template, "the chat template leaves out or changes the text that is to be continued");
        let mut places = pieces.iter().enumerate().rev();
        let found = places.find_map(|(index, (text, _))| Some((index, text.rfind(TAG.trim_end())?)));
        let (index, at) = found.ok_or_else(lost)?;
        pieces.truncate(index + 1);
        let text = &mut pieces[index].0;
        text.truncate(if text[at..].starts_with(TAG) { at } else { text[..at].trim_end().len() });
        joined(pieces).rfind(self.0.trim()).ok_or_else(lost)
    }
}
