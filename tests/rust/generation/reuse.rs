//! A prefix that was seen before is not computed again, and the answer is that of a fresh run.

use tenon::{Conversation, Generator, GeneratorOptions, Model, Prompt, RequestOptions};

use super::support::*;
use crate::common::random_tokens;

/// The answer and its cached tokens, once it has been compared with a fresh run's.
#[track_caller]
fn checked(generator: &Generator, model: &Model, prompt: &[u32], answer_tokens: usize) -> (Vec<u32>, usize) {
    let options = seeded(answer_tokens, prompt.len() as u64);
    let got = continuation(generator, prompt, &options);
    assert_eq!(got.tokens, by_plain_loop(model, prompt, &options));
    (got.tokens, got.finish.usage.cached_tokens)
}

fn text(seed: u64, length: usize) -> Vec<u32> {
    random_tokens(seed, length, 256)
}

#[test]
fn the_next_turn_goes_on_where_the_last_ended_even_if_another_chat_came_between() {
    for model in FAMILIES.map(load) {
        let generator = generator(&model);
        let mut chats = [text(1, 150), text(2, 70)];
        let mut known = [0, 0];
        for turn in 0..3 {
            for (chat, known) in chats.iter_mut().zip(&mut known) {
                let (reply, cached) = checked(&generator, &model, chat, 20);
                assert_eq!(cached, *known);
                *known = chat.len() + 19;
                chat.extend([reply, text(10 + turn, 15)].concat());
            }
        }
        assert_eq!(generator.counters().cache_hits, 4);
    }
}

#[test]
fn a_turn_whose_long_reasoning_is_dropped_reuses_nearly_all_of_its_prompt() {
    for model in FAMILIES.map(load) {
        let (generator, prompt) = (generator(&model), text(1, 200));
        checked(&generator, &model, &prompt, 400);
        let (_, cached) = checked(&generator, &model, &[&prompt[..197], &text(2, 30)].concat(), 10);
        assert!((192..=197).contains(&cached), "{cached}");
        assert!(checked(&generator, &model, &prompt, 10).1 >= 192);
    }
}

#[test]
fn a_system_prompt_is_shared_by_requests_that_arrive_together() {
    for model in FAMILIES.map(load) {
        let (generator, system) = (generator(&model), text(1, 400));
        let prompts = [2, 3, 4, 5].map(|seed| [system.clone(), vec![seed as u32], text(seed, 150)].concat());
        let requests = prompts.each_ref().map(|prompt| generator.start(Prompt::Tokens(prompt), &seeded(8, 1)).unwrap());
        for (index, (prompt, request)) in prompts.iter().zip(&requests).enumerate() {
            let got = read(request);
            assert_eq!(got.tokens, by_plain_loop(&model, prompt, &seeded(8, 1)));
            // Recurrent state is kept at a branch once a second prompt has shown where that is.
            if index > usize::from(model.is_recurrent()) {
                assert_eq!(got.finish.usage.cached_tokens, 400);
            }
        }
    }
}

#[test]
fn prompts_that_branch_anywhere_under_a_tight_budget_equal_fresh_runs() {
    for model in FAMILIES.map(load) {
        let memory_bytes = 3 * model.sequence_bytes(256);
        let generator = generator_with(&model, GeneratorOptions { memory_bytes, ..Default::default() });
        let mut history = vec![text(0, 120)];
        for (seed, dice) in (1..).zip(random_tokens(7, 25, 1 << 20)) {
            let earlier = &history[history.len() - 1 - dice as usize % history.len().min(3)];
            let kept = earlier.len().min(200).saturating_sub([0, 1, 9, 70][dice as usize / 8 % 4]);
            let prompt = [&earlier[..kept], &text(seed, 1 + dice as usize / 64 % 50)].concat();
            history.push([prompt.clone(), checked(&generator, &model, &prompt, 6).0].concat());
            assert!(generator.counters().memory_bytes <= memory_bytes as u64);
        }
        assert!(generator.counters().cache_hits > 10);
    }
}

#[test]
fn reuse_can_be_turned_off() {
    let model = load("kimi-linear");
    let generator = generator_with(&model, GeneratorOptions { no_prefix_reuse: true, ..Default::default() });
    assert_eq!([0, 1].map(|_| checked(&generator, &model, &text(1, 100), 3).1), [0, 0]);
    assert_eq!(generator.counters().memory_bytes, 0);
}

#[test]
fn a_chat_in_text_reuses_its_earlier_turns() {
    let (generator, mut chat) = (generator(&SMOLLM), Conversation::default());
    chat.append("user", "Name three primary colours.");
    let first =
        answer(&generator, Prompt::Chat(&chat.to_json()), &RequestOptions { max_tokens: 12, ..Default::default() });
    first.pieces.iter().for_each(|piece| chat.append("assistant", &piece.text));
    chat.append("user", "And \"one\" more?");
    let second = answer(&generator, Prompt::Chat(&chat.to_json()), &greedy(1)).finish.usage;
    assert_eq!(second.cached_tokens, first.finish.usage.prompt_tokens + first.tokens.len() - 1);
}
