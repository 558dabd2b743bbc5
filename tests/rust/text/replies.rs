//! Replies in each family's published form, cut into tokens in every way, and junk.

use std::collections::HashMap;
use std::fs;

use proptest::prelude::*;
use serde_json::{Value, json};
use tenon::{ReplyParser, ReplyPart, Tokenizer};

use super::tiktoken::{FOLDER, TRUSTED, spelled};
use super::{ask, check};
use crate::common::*;

const LLAMA: &str = "<|start_header_id|>";
const QWEN: &str = "{# <tool_call> </think> #}{{ messages[0].content }}";
const GLM: &str = "{# <tool_call><arg_key> #}<think>";
const DEEPSEEK: &str = "{# <｜tool▁call▁begin｜> </think> #}";
const KIMI_K2: &str = "{# <|tool_call_begin|> #}";
/// It has no template.
const KIMI_K3: &str = "";

/// A tokenizer whose tags are control tokens, and a chat for it.
struct Family {
    tokenizer: Tokenizer,
    byte_ids: HashMap<u8, u32>,
    chat: String,
}

impl Family {
    fn new(template: &str) -> Self {
        let folder = copy_of(&[FOLDER]);
        if template != KIMI_K3 {
            fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        }
        let tags = ["<|python_tag|>", "<think>", "</think>", "<tool_call>", "<arg_key>", "<｜tool▁sep｜>"];
        edit_json(folder.path().join("tokenizer_config.json"), |config| {
            for (id, tag) in (710..).zip(tags) {
                config["added_tokens_decoder"][id.to_string()] = json!({"content": tag, "special": true});
            }
        });
        let tokenizer = Tokenizer::from_folder(folder.path()).unwrap().unwrap();
        let single = tokenizer.token_bytes().into_iter().zip(0..).filter(|(token, _)| token.bytes.len() == 1);
        let properties = json!({
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "unit": {"$ref": "#/$defs/unit"},
        });
        let parameters = json!({"properties": properties, "$defs": {"unit": {"enum": ["1", "2"]}}});
        let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": parameters}}]);
        let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools}).to_string();
        Self { byte_ids: single.map(|(token, id)| (token.bytes[0], id)).collect(), tokenizer, chat }
    }

    fn parser(&self) -> ReplyParser {
        self.tokenizer.chat(&self.chat).unwrap().reply
    }

    fn bytes(&self, text: &str) -> Vec<u32> {
        text.bytes().map(|byte| self.byte_ids[&byte]).collect()
    }

    /// The parts of `reply`, which are the same byte by byte as in the longest tokens.
    fn parse(&self, reply: &str) -> Vec<ReplyPart> {
        let parts = parts_of(self.parser(), &self.bytes(reply));
        assert_eq!(parts_of(self.parser(), &self.tokenizer.encode(reply, Default::default()).unwrap()), parts);
        parts
    }

    /// As [`Self::parse`], and with control tokens for the tags that have one.
    #[track_caller]
    fn assert_reads(&self, reply: &str, expected: &[ReplyPart]) {
        assert_eq!(self.parse(reply), expected);
        assert_eq!(parts_of(self.parser(), &self.tokenizer.encode(reply, TRUSTED).unwrap()), expected);
    }
}

/// With neighbours of one kind joined.
pub fn parts_of(mut parser: ReplyParser, tokens: &[u32]) -> Vec<ReplyPart> {
    let pushed: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token).unwrap()).collect();
    let mut parts = Vec::new();
    for part in pushed.into_iter().chain(parser.finish().unwrap()) {
        match (parts.last_mut(), &part) {
            (Some(ReplyPart::Text(last)), ReplyPart::Text(more))
            | (Some(ReplyPart::Reasoning(last)), ReplyPart::Reasoning(more)) => last.push_str(more),
            _ => parts.push(part),
        }
    }
    parts
}

pub fn text(text: &str) -> ReplyPart {
    ReplyPart::Text(text.into())
}

pub fn reasoning(text: &str) -> ReplyPart {
    ReplyPart::Reasoning(text.into())
}

fn call(id: &str, name: &str, arguments: &str) -> ReplyPart {
    ReplyPart::ToolCall { id: id.into(), name: name.into(), arguments: arguments.into() }
}

const PARIS: &str = r#"{"city": "Paris"}"#;

#[test]
fn llama_calls_are_bare_json_that_names_a_tool() {
    let llama = Family::new(LLAMA);
    let one = r#"{"name": "weather", "parameters": {"city": "Paris"}}"#;
    let calls = [call("call_0", "weather", PARIS), call("call_1", "weather", PARIS)];
    llama.assert_reads(&format!("{one}; {one}\n"), &calls);
    let tagged = llama.tokenizer.encode(&format!("<|python_tag|>{one}"), TRUSTED).unwrap();
    assert_eq!(parts_of(llama.parser(), &tagged), calls[..1]);
    for answer in [r#" {"name": "Ada"} wrote it"#, r#"{"name": "weather", "age": 3}"#, &format!("Like {one}"), "{"] {
        llama.assert_reads(answer, &[text(answer)]);
    }
}

#[test]
fn tagged_json_calls_follow_reasoning_and_text() {
    let qwen = Family::new(QWEN);
    let reply = concat!(
        "<think>\nHm, <tool_call>é\n\nyes\n</think>\n\n  Looking.\n<tool_call>\n",
        r#"{"name": "weather", "arguments": {"city": "\"</tool_call>\\", "days": 123456789012345678901234567890}}"#,
        "\n</tool_call>\n<tool_call>",
        r#"[{"name": "a"}, {"arguments": "{\"b\": 1}", "name": "b"}]</tool_call>"#,
    );
    let arguments = r#"{"city": "\"</tool_call>\\", "days": 123456789012345678901234567890}"#;
    let calls = [call("call_0", "weather", arguments), call("call_1", "a", "{}"), call("call_2", "b", r#"{"b": 1}"#)];
    qwen.assert_reads(reply, &[&[reasoning("Hm, <tool_call>é\n\nyes"), text("  Looking.")], &calls[..]].concat());
    for answer in ["\nA <think> tag\n", "<thin", "a\n<tool_call>{\"name\": 7}</tool_call>\nb", "<tool_call>{\"na"] {
        qwen.assert_reads(answer, &[text(answer)]);
    }
    qwen.assert_reads("<think>cut </thi", &[reasoning("cut </thi")]);
}

#[test]
fn glm_arguments_take_the_types_of_the_schema() {
    let glm = Family::new(GLM);
    for (key, value, json) in [
        ("city", "75001", r#""75001""#),
        ("city", " a\n</tool_call>", r#"" a\n</tool_call>""#),
        ("days", "3", "3"),
        ("days", "many", r#""many""#),
        ("note", "null", "null"),
        ("note", "true", r#""true""#),
        ("unit", "1", r#""1""#),
        ("other", "[1, 2]", "[1, 2]"),
    ] {
        for gap in ["", "\n"] {
            let pair = format!("<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>");
            let expected = [reasoning("Hm"), call("call_0", "weather", &format!(r#"{{"{key}": {json}}}"#))];
            glm.assert_reads(&format!("Hm</think>{gap}<tool_call>weather{gap}{pair}{gap}</tool_call>"), &expected);
        }
    }
    glm.assert_reads("</think><tool_call>now</tool_call>", &[call("call_0", "now", "{}")]);
    let keyless = "<tool_call>now<arg_value>1</arg_value></tool_call>";
    glm.assert_reads(&format!("</think>{keyless}"), &[text(keyless)]);
}

#[test]
fn deepseek_and_kimi_k2_calls_come_in_sections() {
    let reply = format!(
        "Well<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{PARIS}\n```\
         <｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>now<｜tool▁sep｜>{{}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    );
    let expected = [text("Well"), call("call_0", "weather", PARIS), call("call_1", "now", "{}")];
    Family::new(DEEPSEEK).assert_reads(&reply, &expected);

    let reply = format!(
        "Well<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:4<|tool_call_argument_begin|>{PARIS}\
         <|tool_call_end|><|tool_calls_section_end|>"
    );
    Family::new(KIMI_K2).assert_reads(&reply, &[text("Well"), call("functions.weather:4", "weather", PARIS)]);
}

#[test]
fn kimi_k3_markup_is_read_back() {
    let reply = spelled(concat!(
        "Hm\n«think›‹response›\nWell«response›‹tools›",
        r#"‹call tool="weather" index="1"›‹argument key="a &amp; &quot;b" type="string"›1«argument›"#,
        r#"‹argument key="days" type="array"›[1, 2.0]«argument›«call›"#,
        r#"‹call tool="weather" index="2"›‹json type="object"›{"city": "Paris"}«json›«call›«tools›«message›"#,
    ));
    let first = call("call_0", "weather", r#"{"a & \"b": "1", "days": [1, 2.0]}"#);
    let expected = [reasoning("Hm\n"), text("\nWell"), first, call("call_1", "weather", PARIS)];
    Family::new(KIMI_K3).assert_reads(&reply, &expected);
}

#[test]
fn calls_need_tools_and_are_numbered_through_the_conversation() {
    let mut qwen = Family::new(QWEN);
    let reply = r#"<tool_call>{"name": "now"}</tool_call>"#;
    qwen.chat = json!({"tools": [{}], "messages": [{"role": "assistant", "tool_calls": [{}, {}]}]}).to_string();
    assert_eq!(qwen.parse(reply), [call("call_2", "now", "{}")]);
    qwen.chat = ask("Hi");
    assert_eq!(qwen.parse(reply), [text(reply)]);
    assert_eq!(parts_of(qwen.tokenizer.plain_reply(), &qwen.bytes("<think>a\n")), [text("<think>a\n")]);
}

#[test]
fn the_answer_starts_after_reasoning_and_its_markup() {
    let states = |family: &Family, pieces: &[&str]| -> Vec<bool> {
        let mut parser = family.parser();
        let after = |piece: &&str| {
            family.bytes(&spelled(piece)).into_iter().for_each(|token| drop(parser.push(token)));
            parser.in_answer()
        };
        pieces.iter().map(after).collect()
    };
    let mut qwen = Family::new(QWEN);
    assert_eq!(states(&qwen, &["", "<think>", "a</think", ">"]), [true, false, false, true]);
    qwen.chat = ask("<think>\n");
    assert_eq!(states(&qwen, &["", "</think>"]), [false, true]);
    qwen.chat = ask("<think>\n\n</think>\n\n");
    assert_eq!(states(&qwen, &["", "<think>"]), [true, true]);
    let mut kimi = Family::new(KIMI_K3);
    assert_eq!(states(&kimi, &["", "a«think›", "‹response", "›"]), [false, false, false, true]);
    kimi.chat = json!({"thinking": false, "messages": [{"role": "user"}]}).to_string();
    assert_eq!(states(&kimi, &["", "a"]), [true, true]);
}

#[test]
fn any_arguments_survive_any_cut() {
    let (qwen, kimi) = (Family::new(QWEN), Family::new(KIMI_K3));
    let value = prop_oneof![
        r#"([a-c{}"\\\n é😀<]|</tool_call>){0,8}"#.prop_map(Value::from),
        any::<i64>().prop_map(|number| json!([number, {"a": null}])),
    ];
    check(64, prop::collection::btree_map("[a-c&\" ]{1,3}", value, 0..4), |arguments| {
        let function = json!({"name": "weather", "arguments": arguments});
        let turn = json!({"messages": [{"role": "assistant", "tool_calls": [function]}]}).to_string();
        let markup = kimi.tokenizer.render_chat(&turn).unwrap();
        let markup = &markup[markup.find("<|close|>think").unwrap()..markup.find("<|end_of_msg|>").unwrap()];
        let tagged = format!("<tool_call>{function}</tool_call>");
        for parts in [qwen.parse(&tagged), kimi.parse(markup)] {
            let [ReplyPart::ToolCall { arguments, .. }] = &parts[..] else { panic!("{parts:?}") };
            assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), function["arguments"]);
        }
        let cut = &tagged[..tagged.floor_char_boundary(tagged.len() * 3 / 4)];
        assert_eq!(qwen.parse(cut), [text(cut)]);
    });
}

#[test]
fn junk_loses_no_text() {
    let tags = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> ‹call «call› \
        ‹argument «argument› «think› ‹response› «response› › <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> \
        <｜tool▁calls▁end｜> <|tool_call_begin|> <|tool_call_end|> <|tool_call_argument_begin|> { } {} \" \\ ; : < </ Ж Ж";
    let mut words: Vec<_> = tags.split(' ').map(spelled).collect();
    words.extend(["\n", " ", r#"{"name": "weather"}"#].map(String::from));
    for template in [LLAMA, QWEN, GLM, DEEPSEEK, KIMI_K2, KIMI_K3] {
        let family = Family::new(template);
        check(200, prop::collection::vec(prop::sample::select(words.clone()), 0..24), |words| {
            let reply = words.concat();
            let kept = family.parse(&reply).into_iter().map(|part| match part {
                ReplyPart::Text(text) | ReplyPart::Reasoning(text) => text,
                ReplyPart::ToolCall { id, name, arguments } => {
                    assert!(serde_json::from_str::<Value>(&arguments).unwrap().is_object());
                    (if id.starts_with("call_") { name } else { id }) + &arguments
                }
            });
            assert_eq!(kept.collect::<String>().matches('Ж').count(), reply.matches('Ж').count());
        });
    }
}

#[test]
fn long_runs_that_are_held_back_come_out_whole() {
    let qwen = Family::new(QWEN);
    for (start, unit) in [("", " "), ("a", "\n"), ("", "<"), ("<tool_call>\"", "</tool_call>"), ("<tool_call>", "[")] {
        let reply = format!("{start}{}", unit.repeat(500_000 / unit.len()));
        assert!(parts_of(qwen.parser(), &qwen.bytes(&reply)) == [text(&reply)]);
    }
}
