//! The CPU kernels of the families with experts, on random shapes and formats: against the reference back end, and
//! against themselves bit for bit.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::common::generated::{Family, Generated, VOCAB};
use crate::common::*;
use tenon::{Dtype, Model, ModelFlow, ModelOptions, Precision, Sequence, SequenceOptions, Tensor, Weights};

fn models(seeds: std::ops::Range<u64>) -> impl Iterator<Item = (u64, Generated)> {
    let families = [Family::Kimi, Family::Glm, Family::Deepseek];
    seeds.map(move |seed| (seed, Generated::new(families[seed as usize % 3], seed, seed % 4 != 0)))
}

fn start(model: &Model, tokens: &[u32]) -> Sequence {
    let mut sequence = model.sequence(SequenceOptions { max_tokens: 1000 }).unwrap();
    sequence.prefill(tokens).unwrap();
    sequence
}

/// Rounding may flip a near-tied choice of expert or pool, so only exact mode is held to its worst row. The median's
/// bounds are those of Llama's kernels, but with about twice as many matrices between a token and its logits.
#[test]
fn every_format_and_instruction_set_agrees_with_the_reference() {
    for (seed, model) in models(0..24) {
        let (built, tokens) = (model.build(), random_tokens(seed, 30 + 5 * seed as usize, VOCAB));
        let expected = logits_by_prefill(&reference().load_built(built.clone(), EXACT).unwrap(), &tokens);
        for engine in cpu_engines(0) {
            for options in all_options() {
                let logits = logits_by_prefill(&engine.load_built(built.clone(), options).unwrap(), &tokens);
                let (error, tolerance) = match (options.weights, options.precision) {
                    (Weights::Stored, Precision::Exact) => (worst_error(&logits, &expected), 1e-4),
                    (Weights::Stored, Precision::Fast) => (median_error(&logits, &expected), 3e-3),
                    (Weights::Q8, _) => (median_error(&logits, &expected), 0.05),
                    (Weights::Q4, _) => (median_error(&logits, &expected), 0.45),
                };
                assert!(error < tolerance, "{error} for {options:?} on {}: {}", engine.description(), model.config);
            }
        }
    }
}

/// The same-bits promise: one prefill on one thread, against any cuts, decoding and company on all threads.
#[test]
fn logits_do_not_depend_on_how_the_work_is_cut() {
    let cuts = [1, 2, 3, 4, 5, 7, 61, 270, 6];
    for (seed, model) in models(100..106) {
        let (built, tokens) = (model.build(), random_tokens(seed, cuts.iter().sum::<usize>() + cuts.len(), VOCAB));
        for (alone, together) in cpu_engines(1).into_iter().zip(cpu_engines(0)) {
            for options in all_options() {
                let expected = logits_by_prefill(&alone.load_built(built.clone(), options).unwrap(), &tokens);
                let model = together.load_built(built.clone(), options).unwrap();
                let check = |sequence: &Sequence| {
                    let same = bits(&sequence.logits().unwrap()) == bits(&expected[sequence.len() - 1]);
                    assert!(same, "seed {seed}, {options:?}, token {} on {}", sequence.len(), together.description());
                };
                let mut sequence = model.sequence(SequenceOptions { max_tokens: tokens.len() }).unwrap();
                let mut others = [2, 9, 30, 55].map(|count| start(&model, &tokens[..count]));
                for cut in cuts {
                    sequence.prefill(&tokens[sequence.len()..][..cut]).unwrap();
                    check(&sequence);
                    let mut batch: Vec<_> = others.iter_mut().collect();
                    batch.insert(cut % 5, &mut sequence);
                    let next: Vec<_> = batch.iter().map(|sequence| tokens[sequence.len()]).collect();
                    Sequence::decode_batch(&mut batch, &next).unwrap();
                    batch.iter().for_each(|sequence| check(sequence));
                }
            }
        }
    }
}

/// Past 2,048 keys the parts of latent attention grow, and the indexer has long dropped candidates on its way.
#[test]
fn long_contexts_are_right_and_have_the_same_bits_by_decode() {
    for name in ["kimi-linear", "glm5-next-nvfp4"] {
        let tokens = random_tokens(5, 2200, 256);
        let expected = logits_by_prefill(&reference().load(fixture(name), EXACT).unwrap(), &tokens);
        for options in [EXACT, ModelOptions::default()] {
            let model = engine().load(fixture(name), options).unwrap();
            let logits = logits_by_prefill(&model, &tokens);
            assert!(bits(&logits.concat()) == bits(&logits_by_decode(&model, &tokens).concat()), "{name}");
            assert!(options != EXACT || median_error(&logits[2100..], &expected[2100..]) < 1e-4, "{name}");
        }
    }
}

#[test]
fn a_call_that_ends_after_some_of_its_steps_leaves_no_trace() {
    for engine in [engine(), reference()] {
        let (model, tokens) = (engine.load(fixture("glm5-next-ct"), EXACT).unwrap(), random_tokens(6, 400, 256));
        let (mut sequence, mut seen) = (start(&model, &tokens[..7]), 0);
        let give_up = |_: &[f32]| {
            seen += 1;
            assert!(seen < 300, "the visitor gives up in the second step");
        };
        assert!(catch_unwind(AssertUnwindSafe(|| sequence.prefill_with_logits(&tokens, give_up))).is_err());
        sequence.prefill(&tokens[7..40]).unwrap();
        assert_eq!(bits(&sequence.logits().unwrap()), bits(&start(&model, &tokens[..40]).logits().unwrap()));
    }
}

/// The head of a Llama model stands for any linear layer.
#[test]
fn a_quantised_matrix_keeps_its_width_under_every_option() {
    let shape = Shape { vocab: 128, hidden: 512, ..Shape::SMALL };
    let tensor = |name: &str, dtype, dims: &[usize], bytes| {
        (name.to_owned(), Tensor::from_bytes(name, dtype, dims, bytes).unwrap())
    };
    let filled = |leaf: &str, dtype, columns: usize, first: u8, count: u8| {
        let bytes = random_tokens(8, 128 * columns, count.into()).into_iter().map(|byte| first + byte as u8).collect();
        tensor(&format!("lm_head.{leaf}"), dtype, &[128, columns], bytes)
    };
    let one = |leaf: &str| tensor(&format!("lm_head.{leaf}"), Dtype::F32, &[], 1f32.to_le_bytes().into());
    // Between them, the first two hold every scale and every code that is positive.
    let heads = [
        (
            4.625,
            vec![
                filled("weight", Dtype::U8, 256, 0, 255),
                filled("weight_scale", Dtype::E4M3, 32, 0, 127),
                one("weight_scale_2"),
            ],
        ),
        (8.25, vec![filled("weight", Dtype::E4M3, 512, 0, 127), one("weight_scale")]),
        (4.625, vec![filled("weight_packed", Dtype::U8, 256, 0, 255), filled("weight_scale", Dtype::U8, 16, 120, 8)]),
    ];
    let flow = ModelFlow::from_json(&shape.config()).unwrap();
    let build = |head: Vec<(String, Tensor)>| {
        let body = shape
            .values(8)
            .into_iter()
            .map(|(name, dims, values)| tensor(&name, Dtype::Bf16, &dims, shape.encode(&values)));
        flow.build(&mut body.chain(head).collect::<HashMap<_, _>>()).unwrap()
    };
    let tokens = random_tokens(8, 20, shape.vocab);
    for (bits, head) in heads {
        let built = build(head);
        let expected = logits_by_prefill(&reference().load_built(built.clone(), EXACT).unwrap(), &tokens);
        for options in all_options() {
            let model = engine().load_built(built.clone(), options).unwrap();
            // An unquantised head is as large as the embedding, which is all that a step does not read.
            let plain = engine().load_built(build(Vec::new()), options).unwrap().weight_bytes();
            let head_bytes = model.weight_bytes().total - plain.per_step;
            assert_eq!(8.0 * head_bytes as f64 / (128.0 * 512.0), bits, "{options:?}");
            assert!(options != EXACT || worst_error(&logits_by_prefill(&model, &tokens), &expected) < 1e-5);
        }
    }
}
