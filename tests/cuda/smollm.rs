//! A real model, SmolLM2-135M-Instruct, against transformers. It is downloaded, so `scripts/gpu-check` leaves it out.

use tenon::{ModelOptions, Sampler, Sampling};

use crate::common::*;
use crate::{shared_cuda, with_room};

#[test]
#[ignore = "needs a card or the emulator"]
fn exact_logits_and_the_start_of_a_fast_greedy_answer() {
    let ((_shared, cuda), case) = (shared_cuda(), expected("smollm2-135m"));
    let rows = logits_by_prefill(&cuda.load(smollm(), EXACT).unwrap(), &case.tokens);
    let ids = case.ids.unwrap();
    let picked: Vec<Vec<f32>> = rows.iter().map(|row| ids.iter().map(|&id| row[id as usize]).collect()).collect();
    let error = worst_error(&picked, &case.logits);
    assert!(error < 1e-4, "{error}");

    // The fixture's tokens are a prompt and transformers' greedy answer.
    let prompt = read_json(fixture("smollm2-135m/expected.json"))["chats"][0]["tokens"].as_array().unwrap().len();
    let mut sequence = with_room(&cuda.load(smollm(), ModelOptions::default()).unwrap(), prompt + 4);
    sequence.prefill(&case.tokens[..prompt]).unwrap();
    for &token in &case.tokens[prompt..][..4] {
        assert_eq!(Sampler::new(Sampling::default()).unwrap().sample(&sequence).unwrap(), token);
        sequence.decode(token).unwrap();
    }
}
