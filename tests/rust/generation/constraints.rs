//! Schemas, regular expressions and grammars, and how they meet reasoning and tool calls.

use serde_json::{Value, json};
use tenon::{Constraint, FinishReason, Prompt, RequestOptions};

use super::support::*;

#[test]
fn a_model_that_knows_nothing_of_json_fits_the_schema_even_with_a_top_k_of_one() {
    let schema = json!({
        "type": "object", "required": ["name", "age", "tags"], "additionalProperties": false,
        "properties": {
            "name": {"type": "string", "maxLength": 12},
            "age": {"type": "integer", "minimum": 3, "maximum": 120},
            "tags": {"type": "array", "items": {"enum": ["é", "b"]}, "minItems": 1, "maxItems": 3},
        },
    });
    let (generator, constraint) = (generator(&BABBLER), Some(Constraint::JsonSchema(schema.to_string())));
    for (seed, top_k, top_p) in [(1, 1, 1.0), (2, 2, 1.0), (3, 0, 0.01), (4, 0, 1.0), (5, 0, 1.0)] {
        let (top_k, top_p, constraint) = (Some(top_k), Some(top_p), constraint.clone());
        let got =
            answer(&generator, Prompt::Text("Hi"), &RequestOptions { top_k, top_p, constraint, ..seeded(0, seed) });
        let value: Value = serde_json::from_str(&got.text).unwrap();
        assert_eq!((got.finish.reason, value.as_object().unwrap().len()), (FinishReason::End, 3));
        assert!(value["name"].as_str().unwrap().chars().count() <= 12, "{value}");
        assert!((3..=120).contains(&value["age"].as_i64().unwrap()), "{value}");
        let tags = value["tags"].as_array().unwrap();
        assert!((1..=3).contains(&tags.len()) && tags.iter().all(|tag| tag == "é" || tag == "b"), "{value}");
    }
}

#[test]
fn the_model_still_chooses_within_a_constraint() {
    let generator = generator(&SMOLLM);
    let ask = |constraint| {
        let options = RequestOptions { constraint: Some(constraint), max_tokens: 40, ..Default::default() };
        answer(&generator, Prompt::Chat(&user("What is the capital of France?").to_string()), &options).text
    };
    assert_eq!(ask(Constraint::Regex("Berlin|Paris|Rome".into())), "Paris");
    let schema = json!({
        "type": "object", "required": ["capital"], "additionalProperties": false,
        "properties": {"capital": {"type": "string"}},
    });
    let text = ask(Constraint::JsonSchema(schema.to_string()));
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), json!({"capital": "Paris"}));
}

#[test]
fn a_grammar_can_nest() {
    let grammar = Constraint::Grammar("start: \"(\" start \")\" | \"x\"".into());
    let (generator, mut deepest) = (generator(&BABBLER), 0);
    for seed in 0..10 {
        let options = RequestOptions { constraint: Some(grammar.clone()), ..seeded(0, seed) };
        let text = answer(&generator, Prompt::Text("Hi"), &options).text;
        let depth = text.len() / 2;
        assert_eq!(text, format!("{}x{}", "(".repeat(depth), ")".repeat(depth)));
        deepest = deepest.max(depth);
    }
    assert!(deepest > 2);
}

#[test]
fn an_end_token_comes_only_where_the_constraint_may_end() {
    let constraint = Some(Constraint::Regex("[0-9]{5,}".into()));
    let options = RequestOptions { constraint, logit_bias: vec![(2, 1e3)], ..seeded(0, 1) };
    let got = answer(&generator(&BABBLER), Prompt::Text("Hi"), &options);
    assert_eq!((got.text.len(), got.tokens[5], got.finish.reason), (5, 2, FinishReason::End));
}

#[test]
fn reasoning_is_free_and_comes_apart_from_the_answer() {
    let model = babbler_with(&[("chat_template.jinja", "{{ messages[0].content }}<think>")]);
    // Falling biases, each spent once its token has come, dictate the reasoning.
    let script = tokens_of(&model, "Let me see STOP</think>");
    let options = RequestOptions {
        logit_bias: script.iter().zip(0..).map(|(&token, place)| (token, 9e3 - 1e2 * place as f32)).collect(),
        presence_penalty: 1e4,
        stop_strings: vec!["STOP".into()],
        constraint: Some(Constraint::Regex("yes|no".into())),
        ..greedy(50)
    };
    let got = answer(&generator(&model), Prompt::Chat(&user("Well?").to_string()), &options);
    assert_eq!(got.pieces.iter().map(|piece| piece.reasoning.as_str()).collect::<String>(), "Let me see STOP");
    assert!(["yes", "no"].contains(&got.text.as_str()) && got.finish.reason == FinishReason::End, "{got:?}");
}

#[test]
fn a_constrained_answer_is_owed_and_comes_whole() {
    let chat = user("Well?").to_string();
    let model = babbler_with(&[("chat_template.jinja", "{# <think> </think> #}{{ messages[0].content }}")]);
    let text = "<think>hm</think>\nyes";
    assert_eq!(answer(&generator(&model), Prompt::Chat(&chat), &dictated(text, 1)).text, text);

    let model = babbler_with(&[("chat_template.jinja", "{{ messages[0].content }}<think>")]);
    let constraint = Some(Constraint::Regex("yes".into()));
    let eager = RequestOptions { logit_bias: vec![(2, 1e4)], constraint, ..greedy(5) };
    assert_eq!(answer(&generator(&model), Prompt::Chat(&chat), &eager).finish.reason, FinishReason::Length);
}

#[test]
fn a_schema_with_an_integer_that_would_be_rounded_is_refused() {
    let with =
        |schema: Value| RequestOptions { constraint: Some(Constraint::JsonSchema(schema.to_string())), ..greedy(30) };
    let (generator, largest) = (generator(&BABBLER), 1i64 << 53);
    assert_eq!(answer(&generator, Prompt::Text("Hi"), &with(json!({"const": largest}))).text, largest.to_string());
    let nested = with(json!({"items": {"enum": [1, -largest - 1]}}));
    crate::common::assert_fails(
        generator.start(Prompt::Text("Hi"), &nested),
        tenon::ErrorKind::Unsupported,
        &["-9007199254740993"],
    );
}

#[test]
fn tool_calls_come_parsed() {
    let tool = json!({"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}});
    let chat = json!({"messages": user("Is it warm in Zürich?"), "tools": [tool]}).to_string();
    let reply = r#"One moment.<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>"#;
    let got = answer(&generator(&BABBLER), Prompt::Chat(&chat), &dictated(reply, 1));
    let calls: Vec<_> = got.pieces.iter().flat_map(|piece| &piece.tool_calls).collect();
    assert_eq!((got.text.as_str(), got.finish.reason, calls.len()), ("One moment.", FinishReason::ToolCalls, 1));
    assert_eq!(calls[0].name, "weather");
    assert_eq!(serde_json::from_str::<Value>(&calls[0].arguments).unwrap(), json!({"city": "Zürich"}));
}
