//! Damaged tokenizer files, templates and chats give errors, never panics.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use tenon::{ErrorKind, TextOptions, Tokenizer};

use super::{QWEN, SMALL, ask, check, qwen, small_with, tiktoken};
use crate::common::*;

/// A caught panic is `Internal`.
fn tolerated<T>(result: tenon::Result<T>) -> Option<T> {
    result.inspect_err(|error| assert_ne!(error.kind(), ErrorKind::Internal, "{error}")).ok()
}

fn exercise(folder: &Path) {
    let Some(Some(tokenizer)) = tolerated(Tokenizer::from_folder(folder)) else { return };
    for control_tokens in [false, true] {
        let options = TextOptions { continuation: control_tokens, control_tokens };
        tolerated(tokenizer.encode(" the é😀\n<s><|open|> 12", options));
    }
    tolerated(tokenizer.chat(&ask("the <s>")));
    let every_token: Vec<_> = (0..tokenizer.token_bytes().len() as u32).collect();
    tokenizer.decode(&every_token).unwrap();
}

/// Steps down into a JSON value, and what to put there.
fn json_edits() -> impl Strategy<Value = Vec<(Vec<Index>, Value)>> {
    let values = json!([null, true, false, 0, 1, -1, 1.5, 5000, 4_000_000_000u64, "", " ", "a", "é", "<s>", "tool",
        "assistant", "{", "\u{fdd0}", [], [[]], ["a", "b"], [{}], {}, {"text": 1}, {"content": ""}]);
    let edit = (prop::collection::vec(any::<Index>(), 1..7), select(values.as_array().unwrap().clone()));
    prop::collection::vec(edit, 1..3)
}

fn edited(original: &Value, edits: &[(Vec<Index>, Value)]) -> String {
    fn place<'a>(value: &'a mut Value, path: &[Index]) -> &'a mut Value {
        let length = value.as_array().map(Vec::len).or(value.as_object().map(|map| map.len())).unwrap_or(0);
        let Some((step, rest)) = path.split_first().filter(|_| length > 0) else { return value };
        match value {
            Value::Object(map) => place(map.values_mut().nth(step.index(length)).unwrap(), rest),
            list => place(&mut list[step.index(length)], rest),
        }
    }
    let mut json = original.clone();
    edits.iter().for_each(|(path, value)| *place(&mut json, path) = value.clone());
    json.to_string()
}

#[test]
fn damaged_json_files() {
    for (name, file, cases) in [
        (SMALL, "tokenizer.json", 300),
        (QWEN, "tokenizer.json", 150),
        (SMALL, "tokenizer_config.json", 50),
        (tiktoken::FOLDER, "tokenizer_config.json", 25),
    ] {
        let (folder, original) = (copy_of(&[name]), read_json(fixture(name).join(file)));
        check(cases, json_edits(), |edits| {
            fs::write(folder.path().join(file), edited(&original, &edits)).unwrap();
            exercise(folder.path());
        });
    }
}

#[test]
fn damaged_tables_and_templates() {
    let inserts =
        vec!["", "\n", "\r\n", " ", "=", "9", "é", "'", "{{", "%}", "-", "[", "(", "|", ",", "*", "<s>", "loop"];
    for (name, file) in [(tiktoken::FOLDER, "tiktoken.model"), (SMALL, "chat_template.jinja")] {
        let (folder, original) = (copy_of(&[name]), fs::read(fixture(name).join(file)).unwrap());
        check(200, (0..original.len(), 0..12usize, select(inserts.clone())), |(at, removed, insert)| {
            let rest = original.get(at + removed..).unwrap_or_default();
            fs::write(folder.path().join(file), [&original[..at], insert.as_bytes(), rest].concat()).unwrap();
            exercise(folder.path());
        });
    }
}

#[test]
fn damaged_chats() {
    let (qwen, cases) = qwen();
    let chats: Vec<_> = cases["chats"].as_array().unwrap().iter().map(|case| case["chat"].clone()).collect();
    for tokenizer in [qwen, small_with(|_| ()), tiktoken::tokenizer()] {
        check(500, (select(chats.clone()), json_edits(), any::<Index>()), |(chat, edits, cut)| {
            let chat = edited(&chat, &edits);
            tolerated(tokenizer.chat(&chat));
            let cut = &chat[..chat.floor_char_boundary(cut.index(chat.len()))];
            assert_fails(tokenizer.chat(cut), ErrorKind::InvalidArgument, &["JSON"]);
        });
    }
}
