//! Many requests at once: same answers, shared steps, budgets and the queue.

use std::sync::{Arc, Mutex};
use std::thread;

use tenon::{ErrorKind, Flow, FlowStage, Generator, GeneratorOptions, Prompt, RequestOptions};

use super::support::*;
use crate::common::{assert_fails, random_tokens};

fn crowd(count: u64, answer_tokens: usize) -> Vec<(Vec<u32>, RequestOptions)> {
    let lengths = [1, 300, 17, 64, 5, 257, 90, 33].into_iter().cycle();
    let request = |(seed, length)| (random_tokens(seed, length, 256), seeded(answer_tokens + seed as usize, seed));
    (0..count).zip(lengths).map(request).collect()
}

#[test]
fn a_seeded_request_gives_the_same_tokens_alone_or_in_a_crowd_of_threads() {
    for model in FAMILIES.map(load) {
        let generator = generator_with(&model, GeneratorOptions { max_running: 5, ..Default::default() });
        thread::scope(|scope| {
            for (prompt, options) in crowd(8, 30) {
                let (expected, generator) = (by_plain_loop(&model, &prompt, &options), &generator);
                assert!(expected.iter().any(|&token| token != expected[0]));
                let request = generator.start(Prompt::Tokens(&prompt), &options).unwrap();
                scope.spawn(move || assert_eq!(read(&request).tokens, expected));
            }
        });
        assert_eq!((generator.counters().finished_requests, generator.counters().running_requests), (8, 0));
    }
}

#[test]
fn requests_share_steps_and_one_that_is_not_read_holds_up_nobody() {
    let model = load("llama32");
    let generator = generator_with(&model, GeneratorOptions { max_running: 8, ..Default::default() });
    let options = |seed| RequestOptions { no_drafting: true, ..seeded(50, seed) };
    let requests: Vec<_> =
        (0..9).map(|seed| generator.start(Prompt::Tokens(&[1, 2]), &options(seed)).unwrap()).collect();
    assert_eq!(generator.counters().queued_requests, 9);
    // The last can only run once the eight unread ones have ended.
    read(&requests[8]);
    assert_eq!((generator.counters().steps, generator.counters().generated_tokens), (100, 450));
    for (seed, request) in (0..8).zip(&requests) {
        assert_eq!(read(request).tokens, by_plain_loop(&model, &[1, 2], &options(seed)));
    }
    assert_eq!(generator.counters().steps, 100);
}

#[test]
fn an_answer_goes_on_while_a_long_prompt_is_read() {
    let generator = generator_with(&load("llama32"), GeneratorOptions { step_tokens: 33, ..Default::default() });
    let short = generator.start(Prompt::Tokens(&[1]), &RequestOptions { no_drafting: true, ..greedy(100) }).unwrap();
    short.pull().unwrap();
    let long = generator.start(Prompt::Tokens(&[2; 320]), &greedy(1)).unwrap();
    read(&long);
    assert_eq!(std::iter::from_fn(|| short.poll().unwrap()).count(), 10);
}

#[test]
fn stepping_keeps_to_its_budget_on_the_calling_thread_and_changes_no_answer() {
    for name in ["llama32", "kimi-linear"] {
        let (plain, rows, caller) = (load(name), Arc::new(Mutex::new(0)), thread::current().id());
        let counted = rows.clone();
        let count = FlowStage::call("count", move |seen| {
            assert_eq!(thread::current().id(), caller);
            *counted.lock().unwrap() += seen.rows.len() / seen.width;
            Ok(())
        });
        let flow = Flow::new(plain.config()).last_token_logits().before_layers([count]);
        let model = plain.with_flow(&flow.assemble().unwrap()).unwrap();
        let mut work = crowd(3, 20);
        work.push((vec![9; 12], greedy(40)));
        for budget in [1, 2, 7, 300] {
            let generator = generator(&model);
            let requests: Vec<_> = work
                .iter()
                .map(|(prompt, options)| generator.start(Prompt::Tokens(prompt), options).unwrap())
                .collect();
            assert_eq!((requests[0].poll().unwrap(), generator.step(0).unwrap()), (None, 0));
            let mut answers = vec![Vec::new(); work.len()];
            let mut spent = budget;
            while spent == budget {
                spent = generator.step(budget).unwrap();
                assert_eq!(std::mem::take(&mut *rows.lock().unwrap()), spent);
                assert!(spent <= budget);
                for (request, tokens) in requests.iter().zip(&mut answers) {
                    tokens.extend(std::iter::from_fn(|| request.poll().unwrap()).map(|piece| piece.token));
                }
            }
            for ((prompt, options), tokens) in work.iter().zip(answers) {
                assert_eq!(tokens, by_plain_loop(&plain, prompt, options), "{name}, a budget of {budget}");
            }
        }
    }
}

#[test]
fn a_flows_batch_bounds_the_running_requests() {
    let plain = load("llama32");
    let flow = Flow::new(plain.config()).last_token_logits().batch(2);
    let (generator, work) = (generator(&plain.with_flow(&flow.assemble().unwrap()).unwrap()), crowd(5, 4));
    let start = |(prompt, options): &(Vec<_>, _)| generator.start(Prompt::Tokens(prompt), options).unwrap();
    for (request, (prompt, options)) in work.iter().map(start).collect::<Vec<_>>().iter().zip(&work) {
        assert_eq!(read(request).tokens, by_plain_loop(&plain, prompt, options));
    }
}

#[test]
fn the_context_fits_the_budget() {
    let model = load("llama32");
    let with = |context_tokens, memory_bytes| {
        Generator::new(&model, GeneratorOptions { context_tokens, memory_bytes, ..Default::default() })
    };
    assert_eq!(with(0, 0).unwrap().context_tokens(), 4096);
    assert_eq!(with(0, model.sequence_bytes(192) + 1).unwrap().context_tokens(), 192);
    assert_fails(with(193, model.sequence_bytes(192)), ErrorKind::InvalidArgument, &["memory_bytes", "193"]);
    assert_fails(with(0, 1), ErrorKind::InvalidArgument, &["memory_bytes is 1,"]);
    assert_fails(with(4097, 0), ErrorKind::InvalidArgument, &["4097", "4096"]);
}

#[test]
fn a_full_queue_is_busy_until_a_request_ends_or_is_dropped() {
    let options = GeneratorOptions { max_running: 1, max_queued: 2, ..Default::default() };
    let generator = generator_with(&load("llama32"), options);
    let start = || generator.start(Prompt::Tokens(&[1]), &greedy(3));
    let mut requests: Vec<_> = (0..3).map(|_| start().unwrap()).collect();
    assert_fails(start(), ErrorKind::Busy, &["queue"]);
    requests.pop();
    assert_eq!((generator.counters().queued_requests, generator.counters().failed_requests), (2, 1));
    requests.push(start().unwrap());
    assert_fails(start(), ErrorKind::Busy, &["queue"]);
    read(&requests[0]);
    assert_eq!(read(&start().unwrap()).tokens.len(), 3);
}
