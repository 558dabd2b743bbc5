//! Replies that continue the last message. The prompts for them are among the cases from transformers.

use serde_json::{Value, json};
use tenon::ErrorKind::{InvalidArgument, Template};
use tenon::{ReplyPart, TextOptions, Tokenizer};

use super::replies::{parts_of, reasoning, text};
use super::{qwen, small_with, tiktoken, with_template};
use crate::common::*;

fn continuing(key: &str, begun: &str) -> Value {
    let messages = json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", key: begun}]);
    json!({"messages": messages, "continue_final_message": key})
}

fn reply_to(tokenizer: &Tokenizer, chat: &Value, reply: &str) -> Vec<ReplyPart> {
    let tokens = tokenizer.encode(reply, TextOptions { continuation: true, ..Default::default() }).unwrap();
    parts_of(tokenizer.chat(&chat.to_string()).unwrap().reply, &tokens)
}

#[test]
fn the_reply_goes_on_where_the_message_stops() {
    let (qwen, _) = qwen();
    assert_eq!(reply_to(&qwen, &continuing("content", "Well"), "\n<think>"), [text("\n<think>")]);
    assert_eq!(reply_to(&qwen, &continuing("reasoning", "So"), "\nyes</think>No"), [reasoning("\nyes"), text("No")]);
    assert_eq!(reply_to(&small_with(|_| ()), &continuing("content", "Well"), " the"), [text(" the")]);

    let mut chat = continuing("content", r#"<tool_call>{"name": "#);
    chat["tools"] = json!([{"name": "now"}]);
    let call = ReplyPart::ToolCall { id: "call_0".into(), name: "now".into(), arguments: "{}".into() };
    assert_eq!(reply_to(&qwen, &chat, r#""now"}</tool_call>"#), [call]);
    assert_eq!(reply_to(&qwen, &chat, "7}</tool_call>"), [text("7}</tool_call>")]);
}

#[test]
fn kimi_k3_continues_its_answer_or_its_reasoning() {
    for (key, end, in_answer) in [("content", "«think›‹response›So ", true), ("reasoning_content", "‹think›So ", false)]
    {
        let chat = continuing(key, "So ").to_string();
        assert!(tiktoken::tokenizer().render_chat(&chat).unwrap().ends_with(&tiktoken::spelled(end)));
        assert_eq!(tiktoken::tokenizer().chat(&chat).unwrap().reply.in_answer(), in_answer);
    }
}

#[test]
fn what_cannot_be_continued_is_an_error() {
    let (tokenizer, chat) = (with_template("{{ messages[0].content }}"), continuing("content", "So"));
    assert_fails(tokenizer.chat(&chat.to_string()), Template, &["leaves out"]);
    for (key, value, cause) in [
        ("add_generation_prompt", json!(true), "add_generation_prompt"),
        ("continue_final_message", json!("thinking"), "no text in \"thinking\""),
        ("continue_final_message", json!(1), "true, false"),
    ] {
        let mut chat = chat.clone();
        chat[key] = value;
        assert_fails(tokenizer.chat(&chat.to_string()), InvalidArgument, &[cause]);
    }
}
