//! Sampling, penalties and log-probabilities, against transformers and against plain arithmetic.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tenon::{ErrorKind, Model, Prompt, RequestOptions, Sampler, Sampling};

use super::support::*;
use crate::common::{EXACT, assert_fails, copy_of, engine, expected, fixture, read_json};

const PROMPT: [u32; 8] = [5, 17, 200, 17, 3, 99, 42, 8];
/// From transformers 5.27.1: `generate` on `llama32` in float64, greedy, with `repetition_penalty=3`.
const PENALISED: [u32; 24] =
    [185, 114, 135, 110, 95, 75, 243, 223, 163, 68, 237, 131, 128, 41, 196, 118, 249, 166, 193, 43, 48, 24, 120, 66];
/// The same, with `sequence_bias` of 30 for token 7 and -2.5 for token 185.
const BIASED: [u32; 24] = [7, 7, 7, 7, 7, 7, 7, 168, 175, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7];

fn exact_llama() -> Model {
    engine().load(fixture("llama32"), EXACT).unwrap()
}

#[test]
fn chats_are_answered_as_transformers_does() {
    let (generator, cases) = (generator(&SMOLLM), read_json(fixture("smollm2-135m").join("expected.json")));
    for case in &cases["chats"].as_array().unwrap()[..2] {
        let options = RequestOptions { max_tokens: 64, ..Default::default() };
        let got = answer(&generator, Prompt::Chat(&case["chat"].to_string()), &options);
        assert_eq!(got.text, case["answer"]);
        assert_eq!(got.finish.usage.prompt_tokens, case["tokens"].as_array().unwrap().len());
    }
}

#[test]
fn the_repetition_penalty_and_logit_bias_are_those_of_transformers() {
    let generator = generator(&exact_llama());
    let options = RequestOptions { repetition_penalty: Some(3.0), ..greedy(24) };
    assert_eq!(continuation(&generator, &PROMPT, &options).tokens, PENALISED);
    let options = RequestOptions { logit_bias: vec![(7, 30.0), (185, -2.5)], ..options };
    assert_eq!(continuation(&generator, &PROMPT, &options).tokens, BIASED);
}

#[test]
fn presence_and_frequency_penalties_count_the_answer_alone() {
    let (model, prompt) = (exact_llama(), [185, 185, 185, 3, 99, 42, 8]);
    let mut seen = Vec::new();
    for (presence, frequency) in [(0.0, 0.0), (6.0, 0.0), (0.0, 1.5), (-1.0, 2.0)] {
        let (mut sequence, mut wanted) = (model.sequence(Default::default()).unwrap(), Vec::new());
        sequence.prefill(&prompt).unwrap();
        for _ in 0..40 {
            let logits = sequence.logits().unwrap().to_vec();
            let score = |token: u32| {
                let count = wanted.iter().filter(|&&earlier| earlier == token).count() as f32;
                logits[token as usize] - frequency * count - presence * count.min(1.0)
            };
            wanted.push((0..256).max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap());
            sequence.decode(wanted[wanted.len() - 1]).unwrap();
        }
        let options = RequestOptions { presence_penalty: presence, frequency_penalty: frequency, ..greedy(40) };
        assert_eq!(continuation(&generator(&model), &prompt, &options).tokens, wanted);
        assert!(!seen.contains(&wanted));
        seen.push(wanted);
    }
}

#[test]
fn defaults_come_from_the_generation_config() {
    let with = |config: serde_json::Value| {
        let folder = copy_of(&["llama32"]);
        std::fs::write(folder.path().join("generation_config.json"), config.to_string()).unwrap();
        generator(&engine().load(folder.path(), EXACT).unwrap())
    };
    let unset = RequestOptions { max_tokens: 24, seed: Some(3), ignore_end_tokens: true, ..Default::default() };
    assert_eq!(continuation(&with(json!({"repetition_penalty": 3.0})), &PROMPT, &unset).tokens, PENALISED);

    let sampling = with(json!({"do_sample": true, "temperature": 5.0, "top_k": 9, "top_p": 0.8}));
    let spelled = RequestOptions { temperature: Some(5.0), top_k: Some(9), top_p: Some(0.8), ..unset.clone() };
    assert_eq!(continuation(&sampling, &PROMPT, &unset).tokens, by_plain_loop(&exact_llama(), &PROMPT, &spelled));
    assert_eq!(continuation(&sampling, &PROMPT, &greedy(24)).tokens, [185; 24]);
    let unseeded = || continuation(&sampling, &PROMPT, &RequestOptions { seed: None, ..unset.clone() }).tokens;
    assert_ne!(unseeded(), unseeded());
}

#[test]
fn log_probabilities_are_the_models_own() {
    let (generator, case) = (generator(&exact_llama()), expected("llama32"));
    for length in [1, 7, case.tokens.len()] {
        let logits: Vec<f64> = case.logits[length - 1].iter().copied().map(f64::from).collect();
        let log_mass = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        let is_close = |token: u32, logprob: f32| (logits[token as usize] - log_mass - f64::from(logprob)).abs() < 1e-3;
        let mut ranked: Vec<u32> = (0..256).collect();
        ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));

        let options = RequestOptions { logprobs: Some(5), logit_bias: vec![(ranked[100], 1e3)], ..seeded(1, 1) };
        let piece = continuation(&generator, &case.tokens[..length], &options).pieces.remove(0);
        let logprobs = piece.logprobs.unwrap();
        assert!(piece.token == ranked[100] && is_close(piece.token, logprobs.chosen));
        assert_eq!(logprobs.top.iter().map(|&(token, _)| token).collect::<Vec<_>>(), ranked[..5]);
        assert!(logprobs.top.iter().all(|&(token, logprob)| is_close(token, logprob)));
    }
    assert_eq!(continuation(&generator, &PROMPT, &greedy(1)).pieces[0].logprobs, None);
}

/// The definition, with a full sort.
fn chances(logits: &[f32], sampling: Sampling) -> Vec<f64> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    order.truncate(if sampling.top_k == 0 { logits.len() } else { sampling.top_k });
    let weight = |token: usize| f64::from((logits[token] - logits[order[0]]) / sampling.temperature).exp();
    let (total, mut before, mut kept) = (order.iter().map(|&t| weight(t)).sum::<f64>(), 0.0, vec![0.0; logits.len()]);
    for &token in &order {
        if before < f64::from(sampling.top_p) * total && weight(token) >= f64::from(sampling.min_p) {
            kept[token] = weight(token);
        }
        before += weight(token);
    }
    let mass: f64 = kept.iter().sum();
    kept.into_iter().map(|weight| weight / mass).collect()
}

#[test]
fn draws_from_a_large_vocabulary_follow_the_definition() {
    const DRAWS: usize = 20_000;
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let logits: Vec<f32> = (0..3001).map(|_| -1.2 * random.random::<f32>().ln()).collect();
    let plain = Sampling { temperature: 2.0, seed: Some(1), ..Default::default() };
    for sampling in [
        plain,
        Sampling { top_k: 10, ..plain },
        Sampling { top_k: 200, top_p: 0.9, ..plain },
        Sampling { top_p: 0.6, ..plain },
        Sampling { top_p: 0.9, min_p: 0.01, temperature: 3.0, ..plain },
    ] {
        let (mut sampler, mut counts) = (Sampler::new(sampling).unwrap(), vec![0.0; logits.len()]);
        (0..DRAWS).for_each(|_| counts[sampler.sample_logits(&logits).unwrap() as usize] += 1.0);
        let (mut chi_squared, mut cells) = (0.0, 0.0f64);
        for (count, chance) in counts.into_iter().zip(chances(&logits, sampling)) {
            let mean = chance * DRAWS as f64;
            assert!(mean > 0.0 || count == 0.0, "{sampling:?} drew a token that it excludes");
            if mean >= 5.0 {
                (chi_squared, cells) = (chi_squared + (count - mean).powi(2) / mean, cells + 1.0);
            }
        }
        assert!(
            cells >= 10.0 && chi_squared < cells + 4.0 * (2.0 * cells).sqrt(),
            "{sampling:?}: {chi_squared}, {cells}"
        );
    }
}

#[test]
fn minus_infinity_rules_tokens_out() {
    let generator = generator(&load("llama32"));
    let banned = |tokens: std::ops::Range<u32>| tokens.map(|token| (token, f32::NEG_INFINITY)).collect();
    for (temperature, top_k) in [(0.0, 0), (100.0, 0), (100.0, 5)] {
        let base = RequestOptions { temperature: Some(temperature), top_k: Some(top_k), ..seeded(30, 1) };
        let options = RequestOptions { logit_bias: banned(0..254), frequency_penalty: 3e38, ..base.clone() };
        assert!(continuation(&generator, &PROMPT, &options).tokens.iter().all(|&token| token >= 254));
        let request = generator.start(Prompt::Tokens(&PROMPT), &RequestOptions { logit_bias: banned(0..256), ..base });
        assert_fails(request.unwrap().pull(), ErrorKind::InvalidArgument, &["logit_bias", "every token"]);
    }
}
