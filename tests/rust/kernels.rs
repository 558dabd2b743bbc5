//! The CPU kernels on random shapes: against the reference back end, and against themselves bit for bit.

use crate::common::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tenon::{Dtype, ErrorKind, Model, ModelOptions, Precision, Sequence, SequenceOptions, Weights};

/// Sizes on both sides of a panel, a group, a grain and a block.
fn shapes() -> impl Strategy<Value = Shape> {
    let width = || prop::sample::select(vec![32, 64, 96, 100, 192, 256, 288, 448, 544]);
    let head_dim = prop::sample::select(vec![2, 10, 16, 48, 64, 80, 128, 130]);
    let dtype = prop::sample::select(vec![Dtype::Bf16, Dtype::F16, Dtype::F32]);
    (40..200usize, width(), width(), 1..4usize, 1..6usize, head_dim, any::<bool>(), dtype).prop_map(
        |(vocab, hidden, intermediate, kv_heads, group, head_dim, biases, dtype)| Shape {
            vocab,
            hidden,
            intermediate,
            kv_heads,
            group,
            head_dim,
            biases,
            dtype,
        },
    )
}

/// The largest mean error of a row of logits. A matrix's own relative error is about 0.009 in Q8 with 8-bit
/// activations, and 0.075 in Q4; ten matrices lie between a token and its logits, and their errors add in squares.
fn tolerance(ModelOptions { weights, precision, .. }: ModelOptions) -> f64 {
    match (weights, precision) {
        (Weights::Stored, Precision::Exact) => 1e-5,
        (Weights::Stored, Precision::Fast) => 2e-3,
        (Weights::Q8, _) => 0.035,
        (Weights::Q4, _) => 0.3,
    }
}

fn start(model: &Model, max_tokens: usize) -> Sequence {
    model.sequence(SequenceOptions { max_tokens }).unwrap()
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn every_format_and_instruction_set_agrees_with_the_reference(shape in shapes(), count in 1..140usize, seed: u64) {
        let (built, tokens) = (shape.build(seed), random_tokens(seed, count, shape.vocab));
        let expected = logits_by_prefill(&reference().load_built(built.clone(), EXACT).unwrap(), &tokens);
        for engine in cpu_engines(0) {
            for options in all_options() {
                let logits = logits_by_prefill(&engine.load_built(built.clone(), options).unwrap(), &tokens);
                let error = errors(&logits, &expected).iter().sum::<f64>() / count as f64;
                prop_assert!(error < tolerance(options), "{options:?} on {}: {error}", engine.description());
            }
        }
    }
}

proptest! {
    #![proptest_config(config(8))]

    /// The same-bits promise: one prefill on one thread, against any cuts, decoding and company on all threads.
    #[test]
    fn logits_do_not_depend_on_how_the_work_is_cut(
        shape in shapes(),
        cuts in prop::collection::vec(prop_oneof![4 => 1..9usize, 2 => 9..70usize, 1 => 250..300usize], 1..9),
        company in prop::collection::vec(1..70usize, 0..9),
        seed: u64,
    ) {
        let built = shape.build(seed);
        let tokens = random_tokens(seed, cuts.iter().sum::<usize>() + cuts.len(), shape.vocab);
        for (alone, together) in cpu_engines(1).into_iter().zip(cpu_engines(0)) {
            for options in all_options() {
                let expected = logits_by_prefill(&alone.load_built(built.clone(), options).unwrap(), &tokens);
                let model = together.load_built(built.clone(), options).unwrap();
                let mut sequence = start(&model, tokens.len());
                let mut others: Vec<_> = company.iter().map(|&count| {
                    let mut other = start(&model, 100);
                    other.prefill(&random_tokens(count as u64, count, shape.vocab)).unwrap();
                    other
                }).collect();
                for &cut in &cuts {
                    sequence.prefill(&tokens[sequence.len()..][..cut]).unwrap();
                    let logits = sequence.logits().unwrap().to_vec();
                    prop_assert_eq!(bits(&logits), bits(&expected[sequence.len() - 1]), "{:?}", options);

                    let (place, next) = (cut % (others.len() + 1), tokens[sequence.len()]);
                    let mut batch: Vec<_> = others.iter_mut().collect();
                    let mut inputs = random_tokens(cut as u64, batch.len(), shape.vocab);
                    batch.insert(place, &mut sequence);
                    inputs.insert(place, next);
                    Sequence::decode_batch(&mut batch, &inputs).unwrap();
                    let logits = sequence.logits().unwrap().to_vec();
                    prop_assert_eq!(bits(&logits), bits(&expected[sequence.len() - 1]), "{:?}", options);
                }
            }
        }
    }
}

/// Past 512 tokens, decoding splits attention among the threads, while prefill does not.
#[test]
fn long_contexts_are_right_and_have_the_same_bits_by_decode() {
    let (built, tokens) = (Shape::SMALL.build(1), random_tokens(1, 1100, Shape::SMALL.vocab));
    let expected = logits_by_prefill(&reference().load_built(built.clone(), EXACT).unwrap(), &tokens);
    for engine in cpu_engines(0) {
        for options in [EXACT, ModelOptions::default()] {
            let model = engine.load_built(built.clone(), options).unwrap();
            let logits = logits_by_prefill(&model, &tokens);
            assert!(worst_error(&logits, &expected) < tolerance(options), "{options:?} on {}", engine.description());
            assert!(bits(&logits.concat()) == bits(&logits_by_decode(&model, &tokens).concat()));
        }
    }
}

/// Some instruction sets have a Q4 of their own.
#[test]
fn a_q4_state_goes_on_under_any_instruction_set() {
    let (built, tokens) = (Shape::SMALL.build(5), random_tokens(5, 40, Shape::SMALL.vocab));
    let expected = logits_by_prefill(&reference().load_built(built.clone(), EXACT).unwrap(), &tokens);
    let q4 = ModelOptions { weights: Weights::Q4, ..Default::default() };
    let models: Vec<_> = cpu_engines(0).iter().map(|engine| engine.load_built(built.clone(), q4).unwrap()).collect();
    for first in &models {
        let (mut sequence, mut state) = (start(first, 40), Vec::new());
        sequence.prefill(&tokens[..20]).unwrap();
        sequence.save(&mut state).unwrap();
        for second in &models {
            let (mut restored, mut rows) = (second.restore(&state[..], Default::default()).unwrap(), Vec::new());
            restored.prefill_with_logits(&tokens[20..], |row| rows.push(row.to_vec())).unwrap();
            assert!(errors(&rows, &expected[20..]).iter().sum::<f64>() / 20.0 < tolerance(q4));
        }
    }
}

#[test]
fn prompts_and_batches_may_be_larger_than_a_step() {
    let model = engine().load_built(Shape::SMALL.build(2), ModelOptions::default()).unwrap();
    let tokens = random_tokens(2, 2561, Shape::SMALL.vocab);
    let expected = logits_by_decode(&model, &tokens);
    for count in [1, 255, 256, 257, 511, 512, 513, 2561] {
        let mut sequence = start(&model, count);
        sequence.prefill(&tokens[..count]).unwrap();
        assert_eq!(bits(&sequence.logits().unwrap()), bits(&expected[count - 1]), "{count} tokens");
    }
    let mut sequences: Vec<_> = (0..600).map(|_| start(&model, 1)).collect();
    Sequence::decode_batch(&mut sequences.iter_mut().collect::<Vec<_>>(), &tokens[..600]).unwrap();
    for (sequence, token) in sequences.iter().zip(tokens.chunks(1)) {
        assert_eq!(bits(&sequence.logits().unwrap()), bits(&logits_by_decode(&model, token)[0]));
    }
}

/// Integer sums are closest to overflowing where all terms are equal, or where one holds everything.
#[test]
fn constant_spiked_and_empty_matrices_do_not_overflow() {
    let shape = Shape { hidden: 512, intermediate: 512, head_dim: 64, ..Shape::SMALL };
    let patterns: [fn(usize) -> f32; 3] = [|_| 0.01, |index| if index % 64 == 0 { 0.5 } else { 0.0 }, |_| 0.0];
    for pattern in patterns {
        let mut values = shape.values(3);
        for (name, _, values) in &mut values {
            if name.contains("_proj") || name.contains("embed") {
                let lift = if name.contains("embed") { 0.01 } else { 0.0 };
                values.iter_mut().enumerate().for_each(|(index, value)| *value = pattern(index) + lift);
            }
        }
        let (built, tokens) = (shape.build_from(values), random_tokens(3, 130, shape.vocab));
        let expected = logits_by_prefill(&reference().load_built(built.clone(), EXACT).unwrap(), &tokens);
        for engine in cpu_engines(0) {
            for options in all_options() {
                let logits = logits_by_prefill(&engine.load_built(built.clone(), options).unwrap(), &tokens);
                let error = worst_error(&logits, &expected);
                assert!(error < tolerance(options), "{options:?} on {}: {error}", engine.description());
            }
        }
    }
}

#[test]
fn overflow_in_one_sequence_is_its_own_error() {
    // Only token 0 has the first channel, and its value overflows there.
    let (shape, mut values) = (Shape::SMALL, Shape::SMALL.values(4));
    for (name, _, values) in &mut values {
        if name.contains("embed") {
            values.iter_mut().step_by(shape.hidden).for_each(|value| *value = 0.0);
            values[0] = 100.0;
        } else if name == "model.layers.0.input_layernorm.weight" {
            values[0] = 3e38;
        }
    }
    let built = shape.build_from(values);
    for engine in cpu_engines(0) {
        for options in [EXACT, ModelOptions::default()] {
            let model = engine.load_built(built.clone(), options).unwrap();
            let (mut broken, mut sound) = (start(&model, 4), start(&model, 4));
            Sequence::decode_batch(&mut [&mut broken, &mut sound], &[0, 5]).unwrap();
            Sequence::decode_batch(&mut [&mut broken, &mut sound], &[7, 6]).unwrap();
            assert_fails(broken.logits(), ErrorKind::NotFinite, &["NaN"]);
            assert_eq!(bits(&sound.logits().unwrap()), bits(&logits_by_prefill(&model, &[5, 6])[1]));
        }
    }
}
