//! Reshaped flows, masks, embeddings and seeding, against the reference back end; and the 8-bit cache.

use parking_lot::Mutex;
use tenon::{
    Cancel, CompileProfile, Error, ErrorKind, Flow, FlowStage, Input, KvCache, Model, ModelConfig, ModelOptions,
    Outputs, Rows, Sequence,
};

use crate::common::*;
use crate::{FAST, logits_in_steps, shared_cuda, with_room};

const SMALL: Shape = Shape {
    vocab: 50,
    hidden: 40,
    intermediate: 32,
    kv_heads: 2,
    group: 3,
    head_dim: 12,
    biases: true,
    ..Shape::SMALL
};
const BYTE_CACHE: ModelOptions = ModelOptions { kv_cache: KvCache::Q8, ..FAST };

/// Two layers and the head round in 17 places. Each costs 0.0017 of a vector's length in BF16, but the keys and values
/// 0.007 in bytes. Errors add in squares, and a factor of three allows for the worst row.
fn tolerance(options: ModelOptions) -> f64 {
    let in_bytes = if options.kv_cache == KvCache::Q8 { 4.0 } else { 0.0 };
    let squares = (17.0 - in_bytes) * 0.0017f64.powi(2) + in_bytes * 0.007f64.powi(2);
    if options == EXACT { 1e-5 } else { 3.0 * squares.sqrt() }
}

/// `scenario` must give the same rows on CUDA as on the reference back end.
fn check(scenario: impl Fn(&Model) -> Vec<Vec<f32>>) {
    let ((_shared, cuda), built) = (shared_cuda(), SMALL.build(1));
    let expected = scenario(&reference().load_built(built.clone(), EXACT).unwrap());
    for options in [EXACT, FAST, BYTE_CACHE] {
        let error = worst_error(&scenario(&cuda.load_built(built.clone(), options).unwrap()), &expected);
        assert!(error < tolerance(options), "{options:?}: {error}");
    }
}

fn reshaped(model: &Model, change: impl FnOnce(Flow<ModelConfig>) -> Flow<ModelConfig>) -> Model {
    model.with_flow(&change(Flow::new(model.config())).assemble().unwrap()).unwrap()
}

fn all_rows(outputs: impl IntoIterator<Item = Outputs>) -> Vec<Vec<f32>> {
    let mut all = Vec::new();
    for Outputs { rows, captures, kv, .. } in outputs {
        let tables: Vec<Rows> = captures.into_iter().map(|(_, rows)| rows).chain([rows]).collect();
        all.extend(tables.iter().flat_map(Rows::iter).map(<[f32]>::to_vec));
        all.extend(kv.into_iter().flat_map(|layer| [layer.keys, layer.values]));
    }
    all
}

fn numbers(seed: u64, count: usize) -> Vec<f32> {
    random_tokens(seed, count, 2001).into_iter().map(|draw| draw as f32 / 1000.0 - 1.0).collect()
}

/// Every stock stage, unfused, in a batch that mixes embeddings with tokens, and then in decode.
fn staged(model: &Model) -> Vec<Vec<f32>> {
    let width = model.config().hidden_size();
    let scale = FlowStage::call("scale", |seen| {
        let rows = seen.rows.chunks_mut(seen.width).zip(seen.position..);
        rows.for_each(|(row, position)| row[position % row.len()] *= -2.0);
        Ok(())
    });
    let model = reshaped(model, |flow| {
        flow.profile(CompileProfile { fusion: false, ..CompileProfile::PREFILL })
            .before_layers([FlowStage::add_vector(numbers(1, width)), FlowStage::capture("first")])
            .layer(
                move |layer| {
                    if layer.index == 0 { layer.default_stage().then(scale.clone()) } else { layer.default_stage() }
                },
            )
            .after_layers([FlowStage::capture("last")])
    });
    let (mut first, mut second, embeddings) = (with_room(&model, 30), with_room(&model, 30), numbers(2, 3 * width));
    let mut step =
        |inputs: [Input; 2]| Sequence::forward_batch(&mut [(&mut first, inputs[0]), (&mut second, inputs[1])]).unwrap();
    let prefill = step([Input::tokens(&random_tokens(3, 18, 50)), Input::embeddings(&embeddings)]);
    let decodes = [1, 2].map(|token| step([Input::embeddings(&numbers(token.into(), width)), Input::tokens(&[token])]));
    all_rows(prefill.into_iter().chain(decodes.into_iter().flatten()))
}

#[test]
#[ignore = "needs a card or the emulator"]
fn stages_embeddings_and_hidden_states() {
    check(staged);
    let (_shared, cuda) = shared_cuda();
    for name in ["kimi-k3", "glm5-next-nvfp4"] {
        let [actual, expected] =
            [&cuda, &reference()].map(|engine| staged(&engine.load(fixture(name), EXACT).unwrap()));
        assert!(worst_error(&actual, &expected) < 1e-4, "{name}");
    }
}

/// Tokens see later ones, one sees nothing, whole chunks are hidden, and a decode step's context is split.
#[test]
#[ignore = "needs a card or the emulator"]
fn masks_and_positions() {
    check(|model| {
        let model = reshaped(model, |flow| flow.lm_head().custom_mask());
        let (mut masked, mut plain, mut outputs) = (with_room(&model, 110), with_room(&model, 110), Vec::new());
        for (seed, count) in (0..).zip([70, 1, 30, 1]) {
            let (slots, tokens) = (masked.len() + count, random_tokens(seed, count, SMALL.vocab));
            let draws = random_tokens(seed, count * slots, 3).into_iter().enumerate();
            let is_hidden = |index: usize| index / slots == 5 || (seed > 0 && (32..64).contains(&(index % slots)));
            let mask: Vec<_> = draws.map(|(index, draw)| draw > 0 && !is_hidden(index)).collect();
            let (positions, input) = (random_tokens(seed, count, 500), Input::tokens(&tokens).mask(&mask));
            let input = if seed < 2 { input } else { input.positions(&positions) };
            let batch = &mut [(&mut plain, Input::tokens(&[7])), (&mut masked, input)];
            outputs.extend(Sequence::forward_batch(batch).unwrap());
        }
        all_rows(outputs)
    });
}

#[test]
#[ignore = "needs a card or the emulator"]
fn exported_keys_and_values_seed_a_decode() {
    check(|model| {
        let exporter = reshaped(model, |flow| flow.last_token_logits().export_kv());
        let outputs = with_room(&exporter, 70).forward(Input::tokens(&random_tokens(4, 65, SMALL.vocab))).unwrap();
        let mut seeded = with_room(model, 70);
        seeded.seed(&outputs.kv).unwrap();
        all_rows([outputs, seeded.forward(Input::tokens(&[3])).unwrap()])
    });
}

#[test]
#[ignore = "needs a card or the emulator"]
fn a_stage_may_fail_cancel_or_free_a_sequence() {
    let (_shared, cuda) = shared_cuda();
    let (model, cancel) = (cuda.load(fixture("kimi-linear"), EXACT).unwrap(), Cancel::default());
    let (spare, flag) = (Mutex::new(Some(with_room(&model, 1))), cancel.clone());
    let stage = FlowStage::call("meddle", move |seen| {
        spare.lock().take();
        match seen.rows.len() / seen.width {
            3 => return Err(Error::new(ErrorKind::InvalidArgument, "not three")),
            4 => flag.cancel(),
            _ => (),
        }
        Ok(())
    });
    let mut sequence = with_room(&reshaped(&model, |flow| flow.last_token_logits().after_layers([stage])), 9);
    sequence.prefill(&[1, 2]).unwrap();
    assert_fails(sequence.prefill(&[5, 6, 7]), ErrorKind::InvalidArgument, &["meddle", "not three"]);
    assert_fails(sequence.prefill_cancellable(&[5, 6, 7, 8], &cancel), ErrorKind::Cancelled, &[]);
    sequence.decode(3).unwrap();
    let expected = logits_by_prefill(&reference().load(fixture("kimi-linear"), EXACT).unwrap(), &[1, 2, 3]);
    assert!(worst_error(&[sequence.logits().unwrap().to_vec()], &expected[2..]) < 1e-4);
}

/// A head whose keys need more padding than the layout gives them, a published one, and one too wide.
#[test]
#[ignore = "needs a card or the emulator"]
fn the_8_bit_cache_at_other_head_sizes() {
    let ((_shared, cuda), tokens) = (shared_cuda(), random_tokens(5, 70, SMALL.vocab));
    for head_dim in [34, 128] {
        let built = Shape { head_dim, group: 1, ..SMALL }.build(5);
        let expected = logits_by_prefill(&reference().load_built(built.clone(), EXACT).unwrap(), &tokens);
        let error = worst_error(
            &logits_in_steps(&cuda.load_built(built, BYTE_CACHE).unwrap(), &tokens, &[64, 0, 3]),
            &expected,
        );
        assert!(error < tolerance(BYTE_CACHE), "{head_dim}: {error}");
    }
    let too_wide = cuda.load_built(Shape { head_dim: 258, ..SMALL }.build(5), BYTE_CACHE);
    assert_fails(too_wide, ErrorKind::Unsupported, &["8-bit cache", "256", "258"]);
}
