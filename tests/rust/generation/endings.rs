//! Where answers end, and what their pieces hold.

use std::collections::HashSet;

use tenon::{ErrorKind, FinishReason, GeneratorOptions, Prompt, RequestOptions};

use super::support::*;
use crate::common::{assert_fails, copy_of, engine};

const HI: Prompt = Prompt::Text("Hi");

#[test]
fn pieces_are_whole_characters_and_join_to_the_text() {
    let (generator, text) = (generator(&BABBLER), "Grüße, 世界! 👩‍👩‍👧 naïve");
    for seed in 0..5 {
        let got = answer(&generator, HI, &dictated(text, seed));
        assert_eq!(got.text, text);
        assert!(got.pieces.iter().any(|piece| piece.text.is_empty()));
    }
    let got = answer(&generator, HI, &seeded(300, 1));
    assert_eq!(got.text, BABBLER.tokenizer().unwrap().decode(&got.tokens).unwrap());
}

#[test]
fn a_continuation_keeps_its_first_space_and_completes_a_cut_character() {
    let model = engine().load(copy_of(&["llama32", "byte-fallback-tokenizer"]), Default::default()).unwrap();
    let next = |prompt, token| {
        answer(&generator(&model), prompt, &RequestOptions { logit_bias: vec![(token, 1e3)], ..greedy(1) }).text
    };
    // Token 35 is "▁is", and the bytes of "é" are tokens 231 and 205.
    assert_eq!(next(Prompt::Text("the sky"), 35), " is");
    assert_eq!(next(Prompt::Tokens(&[1, 231]), 205), "é");
}

#[test]
fn stop_strings_hold_wherever_the_tokens_are_cut() {
    let generator = generator(&BABBLER);
    let cases: [(&str, &[&str], &str); 7] = [
        ("one and then another ending here", &["other end"], "one and then an"),
        ("there the then these", &["the these", "then th"], "there the "),
        ("understanding", &["understanding", "stand"], "under"),
        ("understanding", &["stand", "understand"], ""),
        ("ababababc after", &["ababc"], "abab"),
        ("a 世界 and 世人 too", &["世人"], "a 世界 and "),
        ("it nearly stopp", &["stopped"], "it nearly stopp"),
    ];
    for (text, stops, wanted) in cases {
        let mut cuts = HashSet::new();
        for seed in 0..12 {
            let stop_strings = stops.iter().map(|&stop| stop.into()).collect();
            let got = answer(&generator, HI, &RequestOptions { stop_strings, ..dictated(text, seed) });
            let reason = if wanted == text { FinishReason::End } else { FinishReason::Stop };
            assert_eq!((got.text.as_str(), got.finish.reason), (wanted, reason));
            cuts.insert(got.tokens);
        }
        assert!(cuts.len() > 3, "{text}");
    }
}

#[test]
fn text_that_was_held_back_comes_out_at_the_length_limit() {
    let options = RequestOptions { stop_strings: vec!["12346".into()], max_tokens: 5, ..dictated("0123456", 1) };
    let got = answer(&generator(&BABBLER), HI, &options);
    assert_eq!(got.pieces.iter().map(|piece| piece.text.as_str()).collect::<Vec<_>>(), ["0", "", "", "", "1234"]);
    assert_eq!(got.finish.reason, FinishReason::Length);
}

#[test]
fn any_end_token_or_stop_token_ends_the_answer_and_shows_no_text() {
    let generator = generator(&babbler_with(&[("generation_config.json", r#"{"eos_token_id": [500, 600]}"#)]));
    let only = |token| RequestOptions { logit_bias: vec![(token, 1e3)], max_tokens: 3, ..Default::default() };
    // The tokenizer's config names token 2.
    for (token, reason) in
        [(2, FinishReason::End), (500, FinishReason::End), (600, FinishReason::End), (700, FinishReason::Stop)]
    {
        let got = answer(&generator, HI, &RequestOptions { stop_tokens: vec![700], ..only(token) });
        assert_eq!((got.tokens, got.text.as_str(), got.finish.reason), (vec![token], "", reason));
    }
    let got = answer(&generator, HI, &RequestOptions { ignore_end_tokens: true, ..only(500) });
    assert_eq!((got.tokens, got.finish.reason), (vec![500; 3], FinishReason::Length));
}

#[test]
fn a_prompt_that_fills_the_context_fits_and_one_more_token_is_refused() {
    let model = load("llama32");
    let generator = generator_with(&model, GeneratorOptions { context_tokens: 100, ..Default::default() });
    assert_fails(generator.start(Prompt::Tokens(&[5; 101]), &greedy(1)), ErrorKind::ContextFull, &["101", "100"]);
    for (length, max_tokens, reason) in [
        (100, 0, FinishReason::Context),
        (70, 0, FinishReason::Context),
        (70, usize::MAX, FinishReason::Context),
        (70, 31, FinishReason::Length),
    ] {
        let got = continuation(&generator, &vec![5; length], &greedy(max_tokens));
        assert_eq!(got.tokens, by_plain_loop(&model, &vec![5; length], &greedy(101 - length)));
        assert_eq!(got.finish.reason, reason);
    }
}
