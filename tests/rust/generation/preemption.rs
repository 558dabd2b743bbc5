//! Where memory is short, young requests wait and are computed again, to the same answers.

use std::sync::{Arc, Mutex};

use tenon::{ErrorKind, Generator, GeneratorOptions, Log, LogLevel, Model, Prompt, Request, RequestOptions};

use super::support::*;
use crate::common::{assert_fails, random_tokens};

/// A generator with room for some young requests, and the ids of those that it has made wait, in order.
fn cramped(model: &Model, requests: usize, options: GeneratorOptions) -> (Generator, impl Fn() -> Vec<u64> + use<>) {
    let ids = Arc::new(Mutex::new(Vec::new()));
    let heard = ids.clone();
    let log = Log::to(move |level, text| {
        if level == LogLevel::Warning && text.contains("waits for memory") {
            heard.lock().unwrap().push(text.split(' ').nth(1).unwrap().parse().unwrap());
        }
    });
    let memory_bytes = requests * model.sequence_bytes(192);
    (generator_with(model, GeneratorOptions { memory_bytes, log, ..options }), move || ids.lock().unwrap().clone())
}

fn start(generator: &Generator, prompt: &[u32], options: &RequestOptions) -> Request {
    generator.start(Prompt::Tokens(prompt), options).unwrap()
}

#[test]
fn the_budget_holds_the_oldest_never_waits_and_no_answer_changes() {
    for (name, no_prefix_reuse) in FAMILIES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let model = load(name);
        let (generator, waited) = cramped(&model, 3, GeneratorOptions { no_prefix_reuse, ..Default::default() });
        // The prompts start alike, so the caches that are given up are also lent.
        let prompt = |seed| [random_tokens(9, 40, 256), random_tokens(seed, 10, 256)].concat();
        let work: Vec<_> = (0..4).map(|seed| (prompt(seed), seeded(220, seed))).collect();
        let requests: Vec<_> = work.iter().map(|(prompt, options)| start(&generator, prompt, options)).collect();
        let mut most_running = 0;
        while generator.step(3).unwrap() > 0 {
            let now = generator.counters();
            assert!(now.memory_bytes <= now.memory_budget);
            assert_eq!(now.running_requests + now.queued_requests + now.finished_requests, 4);
            most_running = most_running.max(now.running_requests);
        }
        let (totals, waited) = (generator.counters(), waited());
        assert!(most_running == 3 && waited.first() == Some(&3) && !waited.contains(&1), "{name}: {waited:?}");
        // What is computed twice counts once.
        assert_eq!(
            [totals.preemptions, totals.answered_requests, totals.prompt_tokens, totals.generated_tokens],
            [waited.len() as u64, 4, 4 * 50, 4 * 220]
        );
        for ((prompt, options), request) in work.iter().zip(&requests) {
            let got = read(request);
            assert_eq!(got.tokens, by_plain_loop(&model, prompt, options), "{name}");
            assert!(got.finish.usage.cached_tokens <= 40);
        }
    }
}

#[test]
fn a_request_that_waited_goes_on_with_its_constraint_penalties_text_and_drafts() {
    let (generator, waited) = cramped(&BABBLER, 2, GeneratorOptions::default());
    let text = "1界".repeat(130);
    let options = RequestOptions { frequency_penalty: 0.1, logprobs: Some(2), ..dictated(&text, 1) };
    let (older, younger) = (start(&generator, &[100], &seeded(250, 2)), start(&generator, &[200], &options));
    let (got, alone) = (read(&younger), continuation(&super::support::generator(&BABBLER), &[200], &options));
    assert_eq!((waited(), read(&older).tokens.len(), &got.text), (vec![2], 250, &text));
    let content = |answer: Answer| answer.pieces.into_iter().map(|piece| (piece.token, piece.text, piece.logprobs));
    assert!(got.finish.usage.accepted_tokens > 0 && content(got).eq(content(alone)));
}

#[test]
fn a_request_that_waits_keeps_its_turn_and_can_be_cancelled() {
    let model = load("llama32");
    let (generator, waited) = cramped(&model, 2, GeneratorOptions::default());
    let [oldest, waiting] = [1, 2].map(|seed| start(&generator, &[seed as u32], &seeded(250, seed)));
    while waited().is_empty() {
        assert_eq!(generator.step(2).unwrap(), 2);
    }
    // There is room for this one, but not for the one before it.
    let latest = start(&generator, &[3], &greedy(1));
    generator.step(5).unwrap();
    assert_eq!((waited(), generator.counters().queued_requests, latest.poll().unwrap()), (vec![2], 2, None));

    let given: Vec<_> = std::iter::from_fn(|| waiting.poll().unwrap()).map(|piece| piece.token).collect();
    assert!(given.len() > 100 && given == by_plain_loop(&model, &[2], &seeded(given.len(), 2)));
    waiting.cancel();
    assert_fails(waiting.pull(), ErrorKind::Cancelled, &[]);
    assert_eq!((read(&latest).tokens.len(), generator.counters().running_requests), (1, 1));
    assert_eq!(read(&oldest).tokens, by_plain_loop(&model, &[1], &seeded(250, 1)));
}
