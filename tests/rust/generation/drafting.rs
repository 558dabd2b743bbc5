//! Drafts save steps where text repeats, and change nothing anywhere.

use tenon::{Constraint, Prompt, RequestOptions};

use super::support::*;
use crate::common::random_tokens;

/// The answer with drafts, once it has been compared with the one without.
fn drafted(model: &tenon::Model, prompt: &[u32], options: RequestOptions) -> (Answer, u64) {
    let plain = continuation(&generator(model), prompt, &RequestOptions { no_drafting: true, ..options.clone() });
    let generator = generator(model);
    let got = continuation(&generator, prompt, &options);
    assert_eq!(plain.finish.usage.drafted_tokens, 0);
    let content = |answer: &Answer| {
        answer.pieces.iter().map(|piece| (piece.token, piece.text.clone(), piece.logprobs.clone())).collect::<Vec<_>>()
    };
    assert_eq!((content(&got), got.finish.reason), (content(&plain), plain.finish.reason));
    (got, generator.counters().steps)
}

#[test]
fn right_and_wrong_guesses_change_no_token_or_log_probability_in_any_family() {
    for name in FAMILIES {
        let (model, mut guesses, mut right) = (load(name), 0, 0);
        for (seed, temperature) in [(1, 0.0), (2, 0.5), (3, 1.0), (4, 2.0)] {
            // One token is favoured until its penalty has mounted, which makes runs that then break.
            let logit_bias = vec![(11, 90.0), (12, 70.0), (13, 50.0)];
            let base = RequestOptions { temperature: Some(temperature), logprobs: Some(2), ..seeded(120, seed) };
            let options = RequestOptions { logit_bias, frequency_penalty: 1.0, ..base };
            let usage = drafted(&model, &random_tokens(seed, 20, 256), options).0.finish.usage;
            (guesses, right) = (guesses + usage.drafted_tokens, right + usage.accepted_tokens);
        }
        assert!(right > 20 && guesses > right, "{name}: {right} of {guesses}");
    }
}

#[test]
fn copying_takes_few_steps_and_may_stop_inside_a_draft() {
    let line = "The quick brown fox jumps over the lazy dog while seven wizards watch from a tower.\n";
    let prompt = tokens_of(&SMOLLM, &line.repeat(3));
    let (got, steps) = drafted(&SMOLLM, &prompt, greedy(30));
    assert!(got.text.starts_with(line) && steps <= 6, "{steps} steps");
    let (got, _) = drafted(&SMOLLM, &prompt, RequestOptions { stop_strings: vec!["x j".into()], ..greedy(30) });
    assert_eq!(got.text, "The quick brown fo");
    assert!(got.finish.usage.drafted_tokens > got.tokens.len());
}

#[test]
fn guesses_obey_a_constraint() {
    let constraint = Some(Constraint::Regex("(1{12}2){6}".into()));
    let (got, _) = drafted(&BABBLER, &[100], RequestOptions { constraint, ..seeded(0, 1) });
    let usage = got.finish.usage;
    assert_eq!(got.text, "1111111111112".repeat(6));
    assert!(usage.accepted_tokens > 20 && usage.drafted_tokens > usage.accepted_tokens);
}

#[test]
fn drafting_turns_itself_down_where_matches_mislead() {
    // Eight equally likely tokens: there is nearly always a match, and it says nothing.
    let logit_bias = (0..8).map(|token| (token, 1e6)).collect();
    let options = RequestOptions { logit_bias, temperature: Some(1e3), ..seeded(1000, 1) };
    let got = answer(&generator(&load("llama32")), Prompt::Tokens(&random_tokens(1, 500, 8)), &options);
    assert!(got.finish.usage.drafted_tokens < 100, "{:?}", got.finish.usage);
}
