//! Experts shared among ranks.

use std::path::Path;

use safetensors::SafeTensors;
use tenon::{
    Cancel, Device, EngineOptions, Error, ErrorKind, Flow, FlowStage, InstructionSet, Model, ModelOptions, Ranks,
    Sequence, Weights,
};

use super::group::on_ranks;
use crate::common::*;

pub const ONE_THREAD: EngineOptions =
    EngineOptions { device: Device::Cpu, threads: 1, instruction_set: None, memory_bytes: 0 };
const REFERENCE: EngineOptions = EngineOptions { device: Device::Reference, ..ONE_THREAD };
const GLM: &str = "glm5-next-nvfp4";

fn expert_layers(model: &Model) -> usize {
    model.plan().to_string().matches(" experts(").count()
}

fn started(model: &Model, tokens: &[u32]) -> Sequence {
    let mut sequence = model.sequence(Default::default()).unwrap();
    sequence.prefill(tokens).unwrap();
    sequence
}

/// Sets every byte of the tensors that `is_chosen` picks by name.
fn overwrite(folder: &Path, byte: u8, is_chosen: impl Fn(&str) -> bool) {
    let mut changed = 0;
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|ending| ending == "safetensors") {
            let mut bytes = std::fs::read(&path).unwrap();
            let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
            for (_, info) in metadata.tensors().into_iter().filter(|(name, _)| is_chosen(name)) {
                bytes[8 + header..][info.data_offsets.0..info.data_offsets.1].fill(byte);
                changed += 1;
            }
            std::fs::write(path, bytes).unwrap();
        }
    }
    assert!(changed > 0);
}

fn expert_number(tensor: &str) -> Option<usize> {
    tensor.split_once(".experts.")?.1.split_once('.')?.0.parse().ok()
}

#[test]
fn every_family_gives_the_expected_logits_with_the_same_bits_on_each_rank() {
    let two_threads = EngineOptions { threads: 2, ..ONE_THREAD };
    for name in EXPERT_CHECKPOINTS {
        let Expected { tokens, logits, .. } = expected(name);
        for (count, options) in [(2, two_threads), (3, ONE_THREAD), (3, REFERENCE)] {
            let all = on_ranks(count, |member| {
                let model = member.engine(options).load(fixture(name), EXACT).unwrap();
                let (before, prefilled) = (member.calls(), logits_by_prefill(&model, &tokens));
                assert_eq!(member.calls() - before, expert_layers(&model));
                assert!(worst_error(&prefilled, &logits) < 1e-4, "{name} on {count}");
                assert_eq!(logits_by_decode(&model, &tokens[..10]), prefilled[..10]);
                prefilled
            });
            assert!(all.iter().all(|rows| *rows == all[0]));
        }
    }
}

#[test]
fn there_may_be_more_ranks_than_experts() {
    let Expected { tokens, logits, .. } = expected(GLM);
    let experts = read_json(fixture(GLM).join("config.json"))["text_config"]["n_routed_experts"].as_u64().unwrap();
    on_ranks(experts as usize + 1, |member| {
        let model = member.engine(ONE_THREAD).load(fixture(GLM), EXACT).unwrap();
        assert!(worst_error(&logits_by_prefill(&model, &tokens), &logits) < 1e-4);
    });
}

#[test]
fn quantised_models_and_long_prompts_agree_with_one_rank() {
    let tokens = random_tokens(1, 600, 100);
    for (name, weights) in [("deepseek-v3", Weights::Q8), ("kimi-linear", Weights::Q4), ("kimi-k3", Weights::Stored)] {
        let options = ModelOptions { weights, ..EXACT };
        let alone = logits_by_prefill(&engine().load(fixture(name), options).unwrap(), &tokens);
        on_ranks(2, |member| {
            let model = member.engine(ONE_THREAD).load(fixture(name), options).unwrap();
            let rows = logits_by_prefill(&model, &tokens);
            // The calibration's sums round differently, which may round a few weights the other way.
            let error = median_error(&rows, &alone);
            assert!(error < if weights == Weights::Stored { 1e-4 } else { 2e-2 }, "{name}: {error}");
            assert_eq!(started(&model, &tokens).logits().unwrap()[..], rows[599]);
        });
    }
}

#[test]
fn a_rank_holds_its_share_and_never_reads_the_rest() {
    for (name, key) in [(GLM, "n_routed_experts"), ("kimi-k3", "num_experts")] {
        let Expected { tokens, logits, .. } = expected(name);
        let experts = read_json(fixture(name).join("config.json"))["text_config"][key].as_u64().unwrap() as usize;
        let whole = engine().load(fixture(name), EXACT).unwrap().weight_bytes().total;
        let totals = on_ranks(3, |member| {
            let (engine, folder) = (member.engine(ONE_THREAD), copy_of(&[name]));
            let owned = engine.ranks().share(experts);
            // All ones are NaN in every kind of scale, and reading one is an error.
            overwrite(folder.path(), 0xff, |name| expert_number(name).is_some_and(|number| !owned.contains(&number)));
            let model = engine.load(&folder, EXACT).unwrap();
            assert!(worst_error(&logits_by_prefill(&model, &tokens), &logits) < 1e-4);
            assert_eq!(engine.inspect(&folder, EXACT).unwrap().weight_bytes, model.weight_bytes());
            (model.weight_bytes().total, owned.len())
        });
        let per_expert = (whole - totals[0].0) / (experts - totals[0].1);
        assert_eq!(totals.iter().map(|(_, owned)| owned).sum::<usize>(), experts);
        assert!(per_expert > 0 && totals.iter().all(|(total, owned)| whole - total == (experts - owned) * per_expert));
    }
}

#[test]
fn ranks_that_disagree_find_out_at_load() {
    let other_norm = copy_of(&[GLM]);
    overwrite(other_norm.path(), 0x3e, |name| name.ends_with("layers.1.input_layernorm.weight"));
    let other_end = copy_of(&[GLM]);
    std::fs::write(other_end.path().join("generation_config.json"), r#"{"eos_token_id": 77}"#).unwrap();
    let portable = EngineOptions { instruction_set: Some(InstructionSet::Portable), ..ONE_THREAD };
    let usual = ((0, 2), portable, fixture(GLM), EXACT);
    for (odd, cause) in [
        (((1, 2), portable, fixture("kimi-k3"), EXACT), "its layers"),
        (((1, 2), portable, other_norm.path().into(), EXACT), "its weights"),
        (((1, 2), portable, other_end.path().into(), EXACT), "generation config"),
        (((1, 2), portable, fixture(GLM), ModelOptions::default()), "`precision`"),
        (((1, 2), portable, fixture(GLM), ModelOptions { weights: Weights::Q4, ..EXACT }), "`weights`"),
        (((1, 2), REFERENCE, fixture(GLM), EXACT), "device"),
        (((0, 2), portable, fixture(GLM), EXACT), "none is rank 1"),
        (((1, 3), portable, fixture(GLM), EXACT), "their number"),
    ] {
        on_ranks(2, |member| {
            let ((rank, count), engine, folder, options) = if member.rank == 1 { &odd } else { &usual };
            let engine = member.engine_as(*rank, *count, *engine);
            assert_fails(engine.load(folder, *options), ErrorKind::Collective, &[cause]);
        });
    }
    on_ranks(2, |member| {
        let engine = member.engine_as(member.rank, 3, ONE_THREAD);
        assert_fails(engine.load(fixture(GLM), EXACT), ErrorKind::Collective, &["of 3", "sums over 2"]);
    });
}

#[test]
fn a_load_that_fails_on_one_rank_fails_on_all() {
    let damaged = copy_of(&[GLM]);
    overwrite(damaged.path(), 0xff, |name| name.ends_with("layers.2.mlp.experts.7.down_proj.weight_scale"));
    for weights in [Weights::Stored, Weights::Q4] {
        on_ranks(3, |member| {
            let (engine, options) = (member.engine(ONE_THREAD), ModelOptions { weights, ..EXACT });
            let folder = if member.rank == 1 { "/no/such/model".into() } else { fixture(GLM) };
            let kind = if member.rank == 1 { ErrorKind::Io } else { ErrorKind::Collective };
            assert_fails(engine.load(folder, options), kind, &["/no/such/model"]);

            let error = engine.load(&damaged, options).err().unwrap();
            assert!(error.to_string().contains("experts.7.down_proj.weight_scale"), "{error}");

            for stop_at in [0.0, 0.5, 0.999] {
                let mut progress = |done: f32| match member.rank == 2 && done > stop_at {
                    true => Err(Error::new(ErrorKind::Cancelled, "enough")),
                    false => Ok(()),
                };
                assert_fails(
                    engine.load_with_progress(fixture(GLM), options, &mut progress),
                    ErrorKind::Cancelled,
                    &[],
                );
            }
            engine.load(fixture(GLM), options).unwrap();
        });
    }
}

#[test]
fn a_failed_collective_leaves_the_sequence_as_it_was() {
    let tokens = random_tokens(2, 300, 100);
    for options in [ONE_THREAD, REFERENCE] {
        on_ranks(2, |member| {
            let engine = member.engine(options);
            member.break_after(0);
            assert_fails(engine.load(fixture(GLM), EXACT), ErrorKind::Collective, &["the cable is cut"]);
            let model = engine.load(fixture(GLM), EXACT).unwrap();
            let mut sequence = started(&model, &tokens[..5]);
            let before = sequence.logits().unwrap().to_vec();
            for skipped in [0, 1, expert_layers(&model)] {
                member.break_after(skipped);
                assert_fails(sequence.prefill(&tokens[5..]), ErrorKind::Collective, &["the cable is cut"]);
                assert_eq!((sequence.len(), &sequence.logits().unwrap()[..]), (5, &before[..]));
            }
            sequence.prefill(&tokens[5..20]).unwrap();
            assert_eq!(sequence.logits().unwrap(), started(&model, &tokens[..20]).logits().unwrap());
        });
    }
}

#[test]
fn a_collective_that_uses_the_engine_gets_an_error() {
    on_ranks(2, |member| {
        let model = member.engine(ONE_THREAD).load(fixture(GLM), EXACT).unwrap();
        let (mut outer, mut inner) = (started(&model, &[1]), started(&model, &[1]));
        member.after(0, move || inner.decode(2));
        assert_fails(outer.decode(2), ErrorKind::Collective, &["cannot use an engine"]);
        member.after(0, || Ok(()));
    });
}

#[test]
fn one_rank_cancels_a_prefill_for_all() {
    let tokens = random_tokens(3, 600, 100);
    for (name, options, skipped) in
        [(GLM, ONE_THREAD, 0), (GLM, ONE_THREAD, 3), (GLM, REFERENCE, 0), ("llama32", ONE_THREAD, 0)]
    {
        on_ranks(3, |member| {
            let model = member.engine(options).load(fixture(name), EXACT).unwrap();
            let (mut sequence, cancel) = (started(&model, &tokens[..5]), Cancel::default());
            if member.rank == 1 {
                let cancel = cancel.clone();
                member.after(skipped, move || {
                    cancel.cancel();
                    Ok(())
                });
            }
            let before = member.calls();
            assert_fails(sequence.prefill_cancellable(&tokens[5..], &cancel), ErrorKind::Cancelled, &[]);
            assert_eq!((sequence.len(), member.calls() - before), (5, skipped + 2));
            sequence.prefill_cancellable(&tokens[5..9], &Cancel::default()).unwrap();
            assert_eq!(sequence.logits().unwrap(), started(&model, &tokens[..9]).logits().unwrap());
        });
    }
}

#[test]
fn a_step_that_fails_or_strays_on_one_rank_fails_on_all() {
    on_ranks(2, |member| {
        let (model, is_odd) = (member.engine(ONE_THREAD).load(fixture(GLM), EXACT).unwrap(), member.rank == 1);
        let mut sequence = started(&model, &[1, 2]);
        assert_fails(sequence.decode(member.rank as u32), ErrorKind::Collective, &["disagree on the tokens"]);
        assert_eq!(sequence.len(), 2);

        let stage = FlowStage::call("odd", move |seen| match (is_odd, seen.rows.len() / seen.width) {
            (true, 1) => Err(Error::new(ErrorKind::Callback, "out of luck")),
            (true, _) => {
                seen.rows.iter_mut().for_each(|value| *value = -*value);
                Ok(())
            }
            _ => Ok(()),
        });
        let flow = Flow::new(model.config()).last_token_logits().before_layers([stage]).assemble().unwrap();
        let mut sequence = model.with_flow(&flow).unwrap().sequence(Default::default()).unwrap();
        let kind = if is_odd { ErrorKind::Callback } else { ErrorKind::Collective };
        assert_fails(sequence.decode(1), kind, &["out of luck"]);
        assert_fails(sequence.prefill(&[1, 2, 3]), ErrorKind::Collective, &["disagree on the experts"]);
    });
}

#[test]
fn a_stage_that_fails_after_the_last_sum_fails_on_all() {
    for (name, options) in [(GLM, ONE_THREAD), (GLM, REFERENCE), ("llama32", ONE_THREAD)] {
        on_ranks(2, |member| {
            let (model, is_odd) = (member.engine(options).load(fixture(name), EXACT).unwrap(), member.rank == 1);
            let stage = FlowStage::call("last", move |seen| match is_odd && seen.rows.len() == seen.width {
                true => Err(Error::new(ErrorKind::Callback, "out of luck")),
                false => Ok(()),
            });
            let flow = Flow::new(model.config()).last_token_logits().after_layers([stage]).assemble().unwrap();
            let mut sequence = started(&model.with_flow(&flow).unwrap(), &[1, 2]);
            let kind = if is_odd { ErrorKind::Callback } else { ErrorKind::Collective };
            assert_fails(sequence.decode(3), kind, &["out of luck"]);
            sequence.prefill(&[3, 4]).unwrap();
            assert_eq!(sequence.logits().unwrap(), started(&model, &[1, 2, 3, 4]).logits().unwrap());
        });
    }
}

#[test]
fn a_state_moves_between_one_rank_and_several() {
    let Expected { tokens, logits, .. } = expected(GLM);
    let (alone, mut saved) = (engine().load(fixture(GLM), EXACT).unwrap(), Vec::new());
    started(&alone, &tokens[..20]).save(&mut saved).unwrap();
    let saved = on_ranks(2, |member| {
        let model = member.engine(ONE_THREAD).load(fixture(GLM), EXACT).unwrap();
        let (mut sequence, mut again) = (model.restore(&saved[..], Default::default()).unwrap(), Vec::new());
        sequence.prefill(&tokens[20..30]).unwrap();
        let before = member.calls();
        sequence.save(&mut again).unwrap();
        assert_eq!(member.calls(), before);
        again
    });
    assert_eq!(saved[0], saved[1]);
    let mut sequence = alone.restore(&saved[0][..], Default::default()).unwrap();
    sequence.decode(tokens[30]).unwrap();
    assert!(worst_error(&[sequence.logits().unwrap().to_vec()], &logits[30..31]) < 1e-4);
}

#[test]
fn impossible_ranks_are_refused() {
    assert_fails(Ranks::new(2, 2, |_| Ok(())), ErrorKind::InvalidArgument, &["no rank 2"]);
    assert_fails(Ranks::new(0, 0, |_| Ok(())), ErrorKind::InvalidArgument, &["not 0"]);
}
