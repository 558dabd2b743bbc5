//! Sequences, their caches, and sampling.

use crate::common::*;
use tenon::ErrorKind::{ContextFull, InvalidArgument, NotFinite, OutOfMemory};
use tenon::{Host, KvDtype, KvShape, Model, PreAllocKvCache, Sampler, Sampling, Sequence, SequenceOptions};

fn model() -> Model {
    engine().load_built(Shape::SMALL.build(0), Default::default()).unwrap()
}

#[test]
fn a_failed_call_changes_nothing() {
    let (model, other_model) = (model(), model());
    let start = |model: &Model| {
        let mut sequence = model.sequence(SequenceOptions { max_tokens: 4 }).unwrap();
        assert_fails(sequence.logits(), InvalidArgument, &["empty"]);
        sequence.prefill(&[1, 2]).unwrap();
        sequence
    };
    let (mut sequence, mut neighbour, mut stranger) = (start(&model), start(&model), start(&other_model));
    let expected = logits_by_prefill(&model, &[1, 2, 3, 4]);

    assert_fails(sequence.prefill(&[]), InvalidArgument, &["no tokens"]);
    assert_fails(sequence.prefill(&[3, 300]), InvalidArgument, &["token 300", "index 1"]);
    assert_fails(sequence.prefill(&[3, 4, 5]), ContextFull, &["holds 2", "3 more", "is 4"]);
    assert_fails(
        Sequence::decode_batch(&mut [&mut sequence, &mut neighbour], &[3, 300]),
        InvalidArgument,
        &["sequence 1"],
    );
    assert_fails(Sequence::decode_batch(&mut [&mut sequence, &mut stranger], &[3, 3]), InvalidArgument, &["models"]);
    assert_fails(Sequence::decode_batch(&mut [&mut sequence], &[3, 3]), InvalidArgument, &["2 tokens"]);
    neighbour.prefill(&[3, 4]).unwrap();
    assert_fails(Sequence::decode_batch(&mut [&mut sequence, &mut neighbour], &[3, 3]), ContextFull, &["sequence 1"]);

    assert_eq!((sequence.len(), bits(&sequence.logits().unwrap())), (2, bits(&expected[1])));
    sequence.prefill(&[3, 4]).unwrap();
    assert_eq!(bits(&sequence.logits().unwrap()), bits(&expected[3]));
}

#[test]
fn a_default_sequence_does_not_reserve_a_million_tokens() {
    let model = model();
    assert_eq!(model.context_length(), 1 << 20);
    let sequence = model.sequence(SequenceOptions::default()).unwrap();
    assert_eq!((sequence.max_tokens(), sequence.cache().used_bytes()), (8192, 0));
    assert_fails(
        model.sequence(SequenceOptions { max_tokens: usize::MAX }),
        InvalidArgument,
        &["max_tokens", "1048576"],
    );
    assert_eq!(model.sequence(SequenceOptions { max_tokens: 1 << 20 }).unwrap().max_tokens(), 1 << 20);
}

#[test]
fn a_cache_is_sized_from_its_shape_and_type() {
    let shape = KvShape { layers: 16, kv_heads: 8, head_dim: 64 };
    for (dtype, width) in [(KvDtype::I16, 2), (KvDtype::F32, 4)] {
        let cache = PreAllocKvCache::new(shape, 1024, dtype, &Host).unwrap();
        assert_eq!((cache.len(), cache.max_len(), cache.shape(), cache.dtype()), (0, 1024, shape, dtype));
        // Keys and values, each with a scale.
        assert_eq!(cache.reserved_bytes(), 1024 * 16 * 8 * 2 * (64 * width + 4));
    }
    for tokens in [1 << 40, usize::MAX] {
        assert_fails(PreAllocKvCache::new(shape, tokens, KvDtype::F32, &Host), OutOfMemory, &[&tokens.to_string()]);
    }
}

#[test]
fn tokens_are_drawn_as_often_as_the_settings_say() {
    const DRAWS: usize = 20_000;
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
    let plain = Sampling { temperature: 1.0, seed: Some(1), ..Default::default() };
    let cases = [
        (plain, [0.1, 0.4, 0.2, 0.3]),
        (Sampling { temperature: 0.0, ..plain }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { temperature: 1e-30, ..plain }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { temperature: 0.5, ..plain }, [0.01, 0.16, 0.04, 0.09]),
        (Sampling { top_k: 2, ..plain }, [0.0, 0.4, 0.0, 0.3]),
        (Sampling { top_k: 9, ..plain }, [0.1, 0.4, 0.2, 0.3]),
        (Sampling { top_p: 0.75, ..plain }, [0.0, 0.4, 0.2, 0.3]),
        (Sampling { top_p: 1e-9, ..plain }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { top_k: 3, top_p: 0.75, ..plain }, [0.0, 0.4, 0.0, 0.3]),
        (Sampling { min_p: 0.6, ..plain }, [0.0, 0.4, 0.0, 0.3]),
    ];
    for (sampling, weights) in cases {
        let (mut sampler, mut counts) = (Sampler::new(sampling).unwrap(), [0; 4]);
        (0..DRAWS).for_each(|_| counts[sampler.sample_logits(&logits).unwrap() as usize] += 1);
        for (count, weight) in counts.into_iter().zip(weights) {
            let chance = weight / weights.iter().sum::<f64>();
            let spread = (chance * (1.0 - chance) / DRAWS as f64).sqrt();
            assert!((f64::from(count) / DRAWS as f64 - chance).abs() <= 4.0 * spread, "{sampling:?}: {counts:?}");
        }
    }
}

#[test]
fn seeds_repeat_and_greedy_takes_the_first_of_equals() {
    let draw = |seed| {
        let mut sampler = Sampler::new(Sampling { temperature: 1.0, seed, ..Default::default() }).unwrap();
        (0..20).map(|_| sampler.sample_logits(&[0.0; 1000]).unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(draw(Some(5)), draw(Some(5)));
    assert_ne!(draw(Some(5)), draw(Some(6)));
    assert_ne!(draw(None), draw(None));

    let mut greedy = Sampler::new(Sampling::default()).unwrap();
    for first in [0, 15, 511, 512, 1030] {
        let logits: Vec<f32> =
            (0..1033).map(|token| if token == first || token == 1032 { -1.0 } else { -2.0 }).collect();
        assert_eq!(greedy.sample_logits(&logits).unwrap(), first);
    }
    assert_fails(greedy.sample_logits(&[0.0, f32::NAN]), NotFinite, &["NaN"]);
    for (sampling, name) in [
        (Sampling { temperature: f32::NAN, ..Default::default() }, "temperature"),
        (Sampling { top_p: 1.5, ..Default::default() }, "top_p"),
        (Sampling { min_p: -0.1, ..Default::default() }, "min_p"),
    ] {
        assert_fails(Sampler::new(sampling), InvalidArgument, &[name]);
    }
}
