//! Hooks and stock stages.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tenon::ErrorKind::{Callback, Cancelled, InvalidArgument};
use tenon::{Cancel, Checkpoint, Error, FlowStage, Llama32Config, Llama32Flow, ModelOptions, Weights};

use super::*;

fn after(flow: Flow<ModelConfig>, index: usize, stage: FlowStage) -> Flow<ModelConfig> {
    flow.layer(move |layer| {
        layer.default_stage().then(if layer.index == index { stage.clone() } else { FlowStage::skip() })
    })
}

fn adding(vector: Vec<f32>) -> FlowStage {
    FlowStage::call("add", move |step| {
        step.rows.iter_mut().zip(vector.iter().cycle()).for_each(|(value, addend)| *value += addend);
        Ok(())
    })
}

fn reordered(flow: Flow<ModelConfig>, order: Vec<usize>) -> Flow<ModelConfig> {
    flow.patch_flow(move |mut flow| {
        flow.stages.splice(1..flow.stages.len() - 1, order.iter().copied().map(FlowStage::layer));
        flow
    })
}

#[test]
fn reshaped_flows_give_what_transformers_gives() {
    for case in Case::all() {
        let (flow, vector) = (case.flow().lm_head(), case.found["vector"].values.clone());
        for stage in [FlowStage::add_vector(vector.clone()), adding(vector)] {
            case.check("steered", &case.run(after(flow.clone(), 0, stage)).rows.values);
        }
        let captured = case.run(after(case.flow().last_token_logits(), 0, FlowStage::capture("first")));
        case.check("after layer 0", &captured.capture("first").unwrap().values);
        let skipping =
            flow.clone().layer(|layer| if layer.index == 0 { FlowStage::skip() } else { layer.default_stage() });
        case.check("without layer 0", &case.run(skipping).rows.values);
        case.check("layers 1 0 1", &case.run(reordered(flow, vec![1, 0, 1])).rows.values);
    }
}

#[test]
fn stages_stand_after_the_embedding_and_before_the_final_norm() {
    let case = Case::new(&engine(), "llama32");
    let ends = case.flow().before_layers([FlowStage::capture("in")]).after_layers([FlowStage::capture("out")]);
    assert!(format!("{:?}", ends.assemble().unwrap().stages).starts_with("[embedding, capture in, layer 0,"));
    let outputs = case.run(ends);
    let from =
        |flow, name| forward(&over(&case.model, flow), Input::embeddings(&outputs.capture(name).unwrap().values));
    case.check("hidden", &from(case.flow(), "in").rows.values);
    case.check("hidden", &from(case.flow().layer(|_| FlowStage::skip()), "out").rows.values);
}

#[test]
fn the_manuals_example_steers_as_a_function_does() -> tenon::Result<()> {
    let (model, direction) = (fast("llama32"), [0.5; 96]);
    let flow = Flow::new(model.config()).last_token_logits().after_layers([FlowStage::add_vector(direction)]);
    let steered = model.with_flow(&flow.assemble()?)?;
    let called = over(&model, Flow::new(model.config()).lm_head().after_layers([adding(direction.into())]));
    let [steered, called, plain] = [steered, called, model].map(|model| logit_bits(&holding(&model, &[1, 2])));
    assert!(steered == called && steered != plain);
    Ok(())
}

#[test]
fn a_skipped_layer_is_not_loaded_and_untouched_ones_keep_their_operations() {
    let config = Llama32Config::from_folder(fixture("llama32")).unwrap();
    let short = Llama32Flow::new(&config).lm_head().layer(|layer| {
        if layer.index + 1 == layer.config.num_hidden_layers { FlowStage::skip() } else { layer.default_stage() }
    });
    let built = short.build(&mut Checkpoint::open(fixture("llama32")).unwrap()).unwrap();
    let (short, whole) = (engine().load_built(built, ModelOptions::default()).unwrap(), fast("llama32"));
    assert!(short.weight_bytes().total < whole.weight_bytes().total);
    assert_eq!(empty(&short).cache().shape().layers, 2);
    assert_fails(short.with_flow(whole.flow()), InvalidArgument, &["without layer 2"]);

    let steered = over(&whole, after(Flow::new(whole.config()).lm_head(), 1, FlowStage::add_vector([1.0; 96])));
    let operations =
        |model: &Model| model.plan().to_string().lines().map(|line| line[6..].to_owned()).collect::<Vec<_>>();
    let mut expected = operations(&whole);
    expected.insert(11, "hidden += vector".into());
    assert_eq!(operations(&steered), expected);
}

#[test]
fn every_family_has_the_hooks() {
    for name in EXPERT_CHECKPOINTS {
        let [model, yardstick] = [engine(), reference()].map(|engine| engine.load(fixture(name), EXACT).unwrap());
        let (config, tokens) = (model.config(), &expected(name).tokens[..20]);
        let (flow, layers) = (Flow::new(config).lm_head(), config.layers());
        let run = |model, flow| listed(&forward(&over(model, flow), Input::tokens(tokens)).rows);
        let vector: Vec<_> = (0..config.hidden_size()).map(|index| (index as f32).sin()).collect();
        let plain = run(&model, flow.clone());

        let steered = run(&model, after(flow.clone(), 1, FlowStage::add_vector(vector.clone())));
        assert_eq!(steered, run(&model, after(flow.clone(), 1, adding(vector))), "{name}");
        assert!(median_error(&steered, &plain) > 0.01, "{name}");
        assert_eq!(plain, run(&model, after(flow.clone(), 1, FlowStage::capture("seen"))), "{name}");
        for order in [(1..layers).collect(), (0..layers).chain(0..layers).collect::<Vec<_>>()] {
            let flow = reordered(flow.clone(), order);
            let moved = over(&model, flow.clone());
            assert_eq!(logits_by_decode(&moved, tokens), logits_by_prefill(&moved, tokens), "{name}");
            assert!(median_error(&run(&model, flow.clone()), &run(&yardstick, flow)) < 1e-4, "{name}");
        }
    }
}

#[test]
fn without_its_last_layer_a_model_is_one_that_never_had_it() {
    use generated::{Family, Generated};
    for family in [Family::Kimi, Family::Glm, Family::Deepseek] {
        let mut generated = Generated::new(family, 3, false);
        let model = engine().load_built(generated.build(), EXACT).unwrap();
        generated.config["num_hidden_layers"] = 1.into();
        for key in ["layer_types", "mlp_layer_types"] {
            generated.config.get_mut(key).map(|kinds| kinds.as_array_mut().unwrap().pop());
        }
        let shorter = engine().load_built(generated.build(), EXACT).unwrap();
        let skipping = over(&model, reordered(Flow::new(model.config()).lm_head(), vec![0]));
        assert_eq!(logits_by_prefill(&skipping, &[1, 2, 3]), logits_by_prefill(&shorter, &[1, 2, 3]));
    }
}

#[test]
fn a_flow_that_is_quantised_on_its_own_has_the_weights_of_the_stock_model() {
    let options = ModelOptions { weights: Weights::Q4, ..Default::default() };
    let stock = engine().load(fixture("llama32"), options).unwrap();
    let flow = after(Flow::new(stock.config()).lm_head(), 0, FlowStage::add_vector([0.5; 96]));
    let built = flow.build(&mut Checkpoint::open(fixture("llama32")).unwrap()).unwrap();
    let own = engine().load_built(built, options).unwrap();
    assert_eq!(logits_by_prefill(&own, &[1, 2, 3]), logits_by_prefill(&over(&stock, flow), &[1, 2, 3]));
}

#[test]
fn a_stage_that_fails_panics_or_reenters_changes_nothing() {
    for name in ["llama32", "kimi-k3"] {
        let (model, tokens) = (fast(name), random_tokens(2, 400, 100));
        let (mode, inner) = (Arc::new(AtomicUsize::new(0)), model.clone());
        let switch = mode.clone();
        let stage = FlowStage::call("moody", move |step| match switch.load(Relaxed) {
            1 if step.position + step.rows.len() / step.width > 50 => Err(Error::new(Callback, "not now")),
            2 => empty(&inner).decode(1),
            3 => panic!("a bug of the host's"),
            _ => Ok(()),
        });
        let mut sequence =
            holding(&over(&model, Flow::new(model.config()).lm_head().after_layers([stage])), &tokens[..99]);
        mode.store(1, Relaxed);
        assert_fails(sequence.prefill(&tokens[99..]), Callback, &["stage moody", "not now"]);
        assert_fails(sequence.rewind(61), Callback, &["not now"]);
        mode.store(2, Relaxed);
        assert_fails(sequence.decode(1), InvalidArgument, &["cannot use an engine"]);
        mode.store(3, Relaxed);
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| sequence.decode(1))).is_err());
        mode.store(0, Relaxed);
        assert_eq!(logit_bits(&sequence), logit_bits(&holding(&model, &tokens[..99])));
        sequence.prefill(&tokens[99..]).unwrap();
        assert_eq!(logit_bits(&sequence), logit_bits(&holding(&model, &tokens)));
    }
}

#[test]
fn a_cancelled_prefill_stops_before_the_next_layer() {
    let (model, cancel, later) = (fast("kimi-k3"), Cancel::default(), Arc::new(AtomicUsize::new(0)));
    let (flag, count) = (cancel.clone(), later.clone());
    let raise = FlowStage::call("raise", move |step| {
        if step.position > 100 {
            flag.cancel();
        }
        Ok(())
    });
    let count = FlowStage::call("count", move |_| Ok(_ = count.fetch_add(1, Relaxed)));
    let flow = after(Flow::new(model.config()).lm_head().before_layers([raise]), 0, count);
    let (mut sequence, tokens) = (holding(&over(&model, flow), &[1]), random_tokens(1, 600, 100));
    assert_fails(sequence.prefill_cancellable(&tokens, &cancel), Cancelled, &["cancelled"]);
    assert_fails(sequence.forward(Input::tokens(&[1]).cancel(&cancel)), Cancelled, &["cancelled"]);
    assert_eq!((later.load(Relaxed), sequence.len()), (2, 1));
    sequence.prefill(&tokens).unwrap();
    assert_eq!(logit_bits(&sequence), logit_bits(&holding(&model, &[&[1], &tokens[..]].concat())));
}

#[test]
fn stages_that_cannot_run_are_refused() {
    let model = fast("llama32");
    let flow = Flow::new(model.config());
    let edited = |edit: fn(&mut Vec<FlowStage>)| {
        flow.clone().patch_flow(move |mut flow| {
            edit(&mut flow.stages);
            flow
        })
    };
    for (flow, cause) in [
        (flow.clone().after_layers([FlowStage::add_vector([0.0; 95])]), "95"),
        (flow.clone().after_layers([FlowStage::add_vector([f32::NAN; 96])]), "NaN"),
        (flow.clone().after_layers([FlowStage::layer(3)]), "no layer 3"),
        (flow.clone().layer(|_| FlowStage::capture("same")), "\"same\""),
        (edited(Vec::clear), "starts with its embedding"),
        (edited(|stages| stages.push(FlowStage::layer(0))), "ends with its head"),
        (edited(|stages| stages.insert(1, stages[0].clone())), "only one embedding"),
    ] {
        assert_fails(model.with_flow(&flow.assemble().unwrap()), InvalidArgument, &[cause]);
    }
}
