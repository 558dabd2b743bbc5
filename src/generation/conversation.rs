//! The messages of a plain chat, for hosts that would rather not write JSON.

use serde::Serialize;

#[derive(Debug, Clone, Serialize)]
struct Message {
    role: String,
    content: String,
}

/// Messages of text.
#[derive(Debug, Clone, Default)]
pub struct Conversation(Vec<Message>);

impl Conversation {
    /// Adds `text` to the last message if that has the same role, and otherwise starts a message with it.
    pub fn append(&mut self, role: &str, text: &str) {
        match self.0.last_mut() {
            Some(last) if last.role == role => last.content += text,
            _ => self.0.push(Message { role: role.into(), content: text.into() }),
        }
    }

    /// The messages, for [`Prompt::Chat`](super::Prompt::Chat).
    pub fn to_json(&self) -> String {
        serde_json::json!(self.0).to_string()
    }
}
