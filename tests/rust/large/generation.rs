//! Text generation on several ranks.

use std::sync::Arc;

use tenon::{
    EngineOptions, ErrorKind, Generator, GeneratorOptions, Model, Prompt, Request, RequestOptions, Sampler, Sampling,
};

use super::group::on_ranks;
use super::ranks::ONE_THREAD;
use crate::common::*;

const GLM: &str = "glm5-next-nvfp4";

fn sampled(max_tokens: usize) -> RequestOptions {
    RequestOptions { max_tokens, temperature: Some(2.0), ignore_end_tokens: true, ..Default::default() }
}

/// Its tokens, and how it failed.
fn finish(request: &Request) -> (Vec<u32>, Option<ErrorKind>) {
    let mut tokens = Vec::new();
    loop {
        match request.pull() {
            Ok(Some(piece)) => tokens.push(piece.token),
            end => return (tokens, end.err().map(|error| error.kind())),
        }
    }
}

fn generator(model: &Model) -> Generator {
    Generator::new(model, GeneratorOptions { max_running: 3, step_tokens: 40, ..Default::default() }).unwrap()
}

#[test]
fn every_rank_gets_the_same_tokens_and_greedy_ones_are_those_of_one_rank() {
    let prompts = [random_tokens(1, 90, 100), [3, 4, 5].repeat(9), vec![7], vec![7]];
    let answers = |model: &Model| {
        let generator = generator(model);
        // Only two tokens are allowed, so that drafts are made, and some are wrong.
        let greedy = RequestOptions { temperature: Some(0.0), logit_bias: vec![(3, 50.0), (4, 50.0)], ..sampled(40) };
        let options = [RequestOptions { temperature: Some(0.0), ..sampled(20) }, greedy, sampled(20), sampled(20)];
        let start = |(prompt, options): (&Vec<u32>, _)| generator.start(Prompt::Tokens(prompt), options).unwrap();
        let answers: Vec<_> = prompts.iter().zip(&options).map(start).collect::<Vec<_>>().iter().map(finish).collect();
        assert!(answers.iter().all(|(tokens, failure)| tokens.len() >= 20 && failure.is_none()));
        (answers, generator.counters().steps, generator.counters().drafted_tokens)
    };
    for name in [GLM, "kimi-k3"] {
        let (alone, ..) = answers(&engine().load(fixture(name), EXACT).unwrap());
        let all = on_ranks(3, |member| {
            let least = member.engine(ONE_THREAD).inspect(fixture(name), EXACT).unwrap().least_weight_bytes;
            let memory_bytes = if member.rank == 1 { least } else { 0 };
            answers(&member.engine(EngineOptions { memory_bytes, ..ONE_THREAD }).load(fixture(name), EXACT).unwrap())
        });
        assert!(all.iter().all(|own| *own == all[0]));
        let (answers, _, drafted) = &all[0];
        assert!(answers[..2] == alone[..2] && answers[2] != answers[3] && *drafted > 0);
    }
}

#[test]
fn a_sampler_without_a_seed_draws_alike_on_all_ranks() {
    let all = on_ranks(2, |member| {
        let model = member.engine(ONE_THREAD).load(fixture(GLM), EXACT).unwrap();
        let mut sequence = model.sequence(Default::default()).unwrap();
        sequence.decode(1).unwrap();
        [(); 2].map(|()| {
            let mut sampler = Sampler::new(Sampling { temperature: 2.0, ..Default::default() }).unwrap();
            (0..30).map(|_| sampler.sample(&sequence).unwrap()).collect::<Vec<_>>()
        })
    });
    assert!(all[0] == all[1] && all[0][0] != all[0][1]);
}

#[test]
fn one_rank_cancels_a_request_for_all_at_any_moment() {
    for skipped in 0..12 {
        let all = on_ranks(2, |member| {
            let generator = generator(&member.engine(ONE_THREAD).load(fixture(GLM), EXACT).unwrap());
            let start = || generator.start(Prompt::Tokens(&[1, 2]), &sampled(12)).unwrap();
            let (cancelled, other) = (Arc::new(start()), (skipped % 2 == 0).then(start));
            if member.rank == 1 {
                let request = Arc::downgrade(&cancelled);
                member.after(skipped, move || {
                    request.upgrade().unwrap().cancel();
                    Ok(())
                });
            }
            (finish(&cancelled), other.as_ref().map(finish))
        });
        assert_eq!(all[0], all[1]);
        let ((_, failure), other) = &all[0];
        assert_eq!(*failure, Some(ErrorKind::Cancelled));
        assert!(other.iter().all(|(tokens, failure)| tokens.len() == 12 && failure.is_none()));
    }
}

#[test]
fn ranks_that_differ_or_lose_touch_get_errors_and_can_go_on() {
    on_ranks(2, |member| {
        let (model, own) = (member.engine(ONE_THREAD).load(fixture(GLM), EXACT).unwrap(), member.rank + 1);
        let options = GeneratorOptions { max_running: own, ..Default::default() };
        assert_fails(Generator::new(&model, options), ErrorKind::Collective, &["generator's options"]);
        let generator = generator(&model);
        let start = |length: usize, most| generator.start(Prompt::Tokens(&[1, 2][..length]), &sampled(most));
        assert_fails(start(own, 5), ErrorKind::Collective, &["the prompt"]);
        assert_fails(start(2, own), ErrorKind::Collective, &["request's options"]);
        for skipped in [0, 1] {
            let request = start(2, 5).unwrap();
            member.break_after(skipped);
            assert_eq!(finish(&request), (vec![], Some(ErrorKind::Collective)));
        }
        assert_eq!(finish(&start(2, 5).unwrap()).0.len(), 5);
    });
}
