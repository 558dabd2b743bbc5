//! Whole models: the reference checkpoints, batches, threads, and running out of memory.

use tenon::{Device, ErrorKind, Model, ModelOptions, Sampler, Sampling, Sequence, SequenceOptions, Weights};

use crate::common::*;
use crate::{DEVICE, cuda, shared_cuda, with_room};

const SMALL: Shape = Shape { vocab: 50, hidden: 64, intermediate: 48, head_dim: 16, ..Shape::SMALL };

/// Each checkpoint's worst row, by prefill and by decode.
fn checkpoint_errors(names: &[&'static str], options: ModelOptions) -> Vec<(&'static str, f64)> {
    let (_shared, cuda) = shared_cuda();
    let error = |&name| {
        let (model, case) = (cuda.load(fixture(name), options).unwrap(), expected(name));
        let both = [logits_by_prefill(&model, &case.tokens), logits_by_decode(&model, &case.tokens)];
        (name, both.iter().map(|logits| worst_error(logits, &case.logits)).fold(0.0, f64::max))
    };
    names.iter().map(error).collect()
}

#[test]
#[ignore = "needs a card or the emulator"]
fn exact_mode_is_within_1e4_of_every_checkpoints_makers() {
    let errors = checkpoint_errors(&[&CHECKPOINTS[..], &EXPERT_CHECKPOINTS, &QWEN_CHECKPOINTS].concat(), EXACT);
    assert!(errors.iter().all(|(_, error)| *error < 1e-4), "{errors:?}");
}

#[test]
#[ignore = "needs a card or the emulator"]
fn fast_mode_is_closer_than_transformers_in_bf16() {
    let errors = checkpoint_errors(&CHECKPOINTS, ModelOptions::default());
    // The worst rows of transformers 5.27 when it runs these checkpoints in BF16.
    let theirs = [0.0251, 0.0440, 0.0391, 0.0441, 0.0787];
    assert!(errors.iter().zip(theirs).all(|((_, ours), theirs)| *ours < theirs), "{errors:?}");
}

#[test]
#[ignore = "needs a card or the emulator"]
fn automatic_choice_stays_on_the_cpu() {
    let (_shared, cuda) = shared_cuda();
    assert_eq!((cuda.device(), engine().device()), (Device::Cuda, Device::Cpu));
    assert!(cuda.description().starts_with("CUDA, "));
}

/// Sizes for our own products and cuBLASLt's, with sequences of different lengths that change places between steps.
#[test]
#[ignore = "needs a card or the emulator"]
fn batches_agree_with_the_reference() {
    let ((_shared, cuda), built) = (shared_cuda(), SMALL.build(1));
    let (model, reference) = (cuda.load_built(built.clone(), EXACT), reference().load_built(built, EXACT));
    let run = |model: &Model, size: usize| {
        let mut sequences: Vec<_> = (0..size).map(|_| with_room(model, 80)).collect();
        for (sequence, length) in sequences.iter_mut().zip([31, 1, 70, 63]) {
            sequence.prefill(&random_tokens(1, length, SMALL.vocab)).unwrap();
        }
        for step in 0..2 {
            let tokens = random_tokens(step, size, SMALL.vocab);
            Sequence::decode_batch(&mut sequences.iter_mut().collect::<Vec<_>>(), &tokens).unwrap();
            sequences.rotate_left(1);
        }
        sequences.iter().map(|sequence| sequence.logits().unwrap().to_vec()).collect::<Vec<_>>()
    };
    for size in [2, 8, 9, 257] {
        let error = worst_error(&run(model.as_ref().unwrap(), size), &run(reference.as_ref().unwrap(), size));
        assert!(error < 1e-5, "{size} sequences: {error}");
    }
}

/// Models are loaded on one thread, run on several at once, and dropped on yet another, after their engine.
#[test]
#[ignore = "needs a card or the emulator"]
fn the_same_calls_give_the_same_bits_on_any_thread() {
    let ((_shared, cuda), tokens) = (shared_cuda(), random_tokens(2, 40, SMALL.vocab));
    let load = |weights| cuda.load_built(SMALL.build(2), ModelOptions { weights, ..Default::default() }).unwrap();
    let models = std::thread::scope(|scope| scope.spawn(|| [Weights::Stored, Weights::Q4].map(load)).join().unwrap());
    drop(cuda);
    let run = |model| [logits_by_prefill(model, &tokens), logits_by_decode(model, &tokens[..5])].concat().concat();
    let alone = models.each_ref().map(run);
    std::thread::scope(|scope| {
        for (model, alone) in models.iter().zip(&alone).cycle().take(4) {
            scope.spawn(move || assert!(bits(&run(model)) == bits(alone)));
        }
    });
    std::thread::spawn(|| drop(models)).join().unwrap();
}

#[test]
#[ignore = "needs a card or the emulator"]
fn overflow_is_an_error_of_its_own_sequence() {
    // Only token 0 has the first channel, whose product with the gain overflows.
    let ((_shared, cuda), mut values) = (shared_cuda(), SMALL.values(4));
    let (_, _, table) = values.iter_mut().find(|(name, ..)| name.contains("embed")).unwrap();
    table.iter_mut().step_by(SMALL.hidden).for_each(|value| *value = 0.0);
    table[0] = 3e38;
    let (_, _, gain) = values.iter_mut().find(|(name, ..)| name.contains("0.input_layernorm")).unwrap();
    gain[0] = 1000.0;
    let built = SMALL.build_from(values);
    for options in all_options() {
        let model = cuda.load_built(built.clone(), options).unwrap();
        let (mut broken, mut sound) = (with_room(&model, 4), with_room(&model, 4));
        Sequence::decode_batch(&mut [&mut broken, &mut sound], &[0, 20]).unwrap();
        Sequence::decode_batch(&mut [&mut broken, &mut sound], &[21, 22]).unwrap();
        let mut greedy = Sampler::new(Sampling::default()).unwrap();
        assert_fails(broken.logits(), ErrorKind::NotFinite, &["NaN"]);
        assert_fails(greedy.sample(&broken), ErrorKind::NotFinite, &["NaN"]);
        assert_eq!(greedy.sample(&sound).unwrap(), greedy.sample_logits(&sound.logits().unwrap()).unwrap());
    }
}

#[test]
#[ignore = "needs a card or the emulator"]
fn running_out_of_device_memory_leaves_the_engine_usable() {
    let (_alone, cuda, tokens) = (DEVICE.write(), cuda(), random_tokens(3, 4, SMALL.vocab));
    let model = cuda.load_built(SMALL.build(3), EXACT).unwrap();
    let (expected, mut sequence) = (logits_by_decode(&model, &tokens), with_room(&model, 4));

    let mut ballast = Vec::new();
    for bytes in (20..40).rev().map(|power| 1 << power) {
        ballast.extend(std::iter::from_fn(|| cuda.allocator().allocate(bytes).ok()));
    }
    let large = Shape { vocab: 20_000, ..SMALL };
    assert_fails(cuda.load_built(large.build(3), EXACT), ErrorKind::OutOfMemory, &["device memory"]);
    let long = model.sequence(SequenceOptions { max_tokens: 100_000 });
    assert_fails(long, ErrorKind::OutOfMemory, &["100000 tokens", "device memory"]);
    sequence.decode(tokens[0]).unwrap();
    assert_eq!(bits(&sequence.logits().unwrap()), bits(&expected[0]));

    drop(ballast);
    assert_eq!(logits_by_decode(&cuda.load_built(SMALL.build(3), EXACT).unwrap(), &tokens), expected);
}
