//! Fork, rewind and reset, and the 8-bit cache.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tenon::ErrorKind::{ContextFull, InvalidArgument, NotFinite, Unsupported};
use tenon::{FlowStage, KvDtype, ModelOptions, Precision, Weights};

use super::*;

#[derive(Debug, Clone)]
enum Action {
    Prefill(usize),
    Embed(usize),
    Decode(usize),
    Fork,
    /// By this many tokens, or to this share of its length.
    Rewind(usize, Option<f64>),
    SaveAndRestore,
    Snapshots(usize),
    Reset,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        3 => prop_oneof![1..70usize, 250..300usize].prop_map(Action::Prefill),
        1 => (1..5usize).prop_map(Action::Embed),
        2 => (1..9usize).prop_map(Action::Decode),
        2 => Just(Action::Fork),
        5 => (0..4usize, proptest::option::of(0.0..1.0)).prop_map(|(by, share)| Action::Rewind(by, share)),
        2 => Just(Action::SaveAndRestore),
        1 => (1..7usize).prop_map(Action::Snapshots),
        1 => Just(Action::Reset),
    ]
}

static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let q4 = ModelOptions { weights: Weights::Q4, ..Default::default() };
    let cases = [("llama32", q4), ("llama32", Q8_CACHE), ("kimi-k3", q4), ("glm5-next-ct", EXACT), ("deepseek-v3", q4)];
    let mut models = Vec::from(cases.map(|(name, options)| engine().load(fixture(name), options).unwrap()));
    // Its pools of three tokens straddle the cache's blocks.
    let mut all = (0..).map(|seed| generated::Generated::new(generated::Family::Glm, seed, false));
    let odd = all.find(|glm| glm.config["index_kpool"] == 3 && glm.config["hidden_size"] == 64).unwrap();
    models.push(engine().load_built(odd.build(), Default::default()).unwrap());
    models
});

/// Ids from 1000 on stand for embeddings.
fn append(sequence: &mut Sequence, items: &[u32]) {
    let width = sequence.model().config().hidden_size();
    for run in items.chunk_by(|a, b| (*a < 1000) == (*b < 1000)) {
        let row = |&item: &u32| (0..width).map(move |index| (item as f32 * index as f32).sin());
        let rows: Vec<f32> = run.iter().flat_map(row).collect();
        sequence.forward(if run[0] < 1000 { Input::tokens(run) } else { Input::embeddings(&rows) }).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_series_of_calls_equals_a_fresh_run(which in 0..6usize, actions in proptest::collection::vec(action(), 1..14)) {
        let (model, room) = (&MODELS[which], SequenceOptions { max_tokens: MODELS[which].context_length().min(1024) });
        let (mut sequence, mut items) = (model.sequence(room).unwrap(), Vec::new());
        for (seed, action) in (0..).zip(actions) {
            let (held, free) = (items.len(), room.max_tokens - items.len());
            match action {
                Action::Prefill(count) => items.extend(random_tokens(seed, count.min(free), 90)),
                Action::Embed(count) => items.extend(random_tokens(seed, count.min(free), 90).iter().map(|id| id + 1000)),
                Action::Decode(count) => {
                    items.extend(random_tokens(seed, count.min(free), 90));
                    items[held..].iter().for_each(|&token| sequence.decode(token).unwrap());
                }
                Action::Fork => {
                    let fork = sequence.fork(SequenceOptions::default()).unwrap();
                    std::mem::replace(&mut sequence, fork).rewind(held / 2).unwrap();
                }
                Action::Rewind(by, share) => {
                    items.truncate(share.map_or(held.saturating_sub(by), |share| (held as f64 * share) as usize));
                    sequence.rewind(items.len()).unwrap();
                }
                Action::SaveAndRestore => sequence = model.restore(&saved(&mut sequence)[..], Default::default()).unwrap(),
                Action::Snapshots(count) => sequence.keep_snapshots(count).unwrap(),
                Action::Reset => {
                    items.clear();
                    sequence.reset();
                }
            }
            let length = sequence.len();
            append(&mut sequence, &items[length..]);
            let mut fresh = model.sequence(room).unwrap();
            append(&mut fresh, &items);
            // A saved state holds the logits and every cache, so nothing of what was rewound is left in it either.
            prop_assert!(saved(&mut sequence.fork(room).unwrap()) == saved(&mut fresh));
        }
    }
}

#[test]
fn a_rewind_replays_only_from_the_nearest_snapshot() {
    for (name, most) in [("llama32", [1, 1, 1]), ("deepseek-v3", [1, 1, 1]), ("kimi-k3", [1, 40, 250])] {
        let (model, replayed) = (fast(name), Arc::new(AtomicUsize::new(0)));
        let counter = replayed.clone();
        let count =
            FlowStage::call("count", move |step| Ok(_ = counter.fetch_add(step.rows.len() / step.width, Relaxed)));
        let tokens = random_tokens(1, model.context_length().min(1040), 100);
        let (prompt, answer) = tokens.split_at(tokens.len() - 40);
        let mut sequence = holding(&over(&model, Flow::new(model.config()).lm_head().before_layers([count])), prompt);
        answer.iter().for_each(|&token| sequence.decode(token).unwrap());
        for (length, most) in [tokens.len(), tokens.len() - 20, prompt.len() * 4 / 5].into_iter().zip(most) {
            replayed.store(0, Relaxed);
            sequence.rewind(length).unwrap();
            assert!(replayed.load(Relaxed) <= most, "{name}: {replayed:?} tokens to reach {length}");
            assert_eq!(logit_bits(&sequence), logit_bits(&holding(&model, &tokens[..length])));
        }
    }
}

#[test]
fn rewinding_before_a_nan_is_rid_of_it() {
    for options in [EXACT, Default::default(), Q8_CACHE] {
        let model = engine().load(fixture("qwen3"), options).unwrap();
        let spoil = FlowStage::call("spoil", |step| {
            step.rows.iter_mut().skip(20 * step.width).for_each(|x| *x = f32::NAN);
            Ok(())
        });
        let mut sequence = holding(&over(&model, Flow::new(model.config()).lm_head().before_layers([spoil])), &[7; 30]);
        assert_fails(sequence.logits(), NotFinite, &["NaN"]);
        sequence.rewind(10).unwrap();
        assert_eq!(logit_bits(&sequence), logit_bits(&holding(&model, &[7; 10])));
    }
}

#[test]
fn what_cannot_be_done_to_a_sequence_is_refused() {
    let mut sequence = holding(&fast("kimi-k3"), &[1, 2, 3]);
    assert_fails(sequence.rewind(4), InvalidArgument, &["holds 3", "to 4"]);
    assert_fails(sequence.fork(SequenceOptions { max_tokens: 2 }), ContextFull, &["max_tokens is 2"]);
    assert_fails(sequence.keep_snapshots(0), InvalidArgument, &["snapshots is 0"]);
    assert_eq!(sequence.tokens(), [1, 2, 3]);
}

#[test]
fn an_8_bit_cache_is_half_the_size_and_close_to_transformers() {
    for engine in cpu_engines(0) {
        for name in CHECKPOINTS.into_iter().chain(["qwen2", "qwen3"]) {
            let (model, case) = (engine.load(fixture(name), Q8_CACHE).unwrap(), expected(name));
            let logits = logits_by_prefill(&model, &case.tokens);
            assert_eq!(logits, logits_by_decode(&model, &case.tokens));
            // A byte rounds by 1/254 of a head's peak, about 1% of a typical component.
            let error = median_error(&logits, &case.logits);
            assert!(error < 0.02, "{name} on {}: {error}", engine.description());
        }
    }
    let (narrow, full) = (empty(&engine().load(fixture("llama32"), Q8_CACHE).unwrap()), empty(&fast("llama32")));
    assert_eq!(narrow.cache().dtype(), KvDtype::I8);
    assert_eq!(narrow.cache().reserved_bytes() * (2 * 64 + 4), full.cache().reserved_bytes() * (64 + 4));
    let exact = ModelOptions { precision: Precision::Exact, ..Q8_CACHE };
    assert_fails(engine().load(fixture("llama32"), exact), InvalidArgument, &["8-bit cache"]);
    assert_fails(engine().load(fixture("deepseek-v3"), Q8_CACHE), Unsupported, &["8-bit cache"]);
}
