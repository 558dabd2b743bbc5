//! Logits against transformers'.

use crate::common::*;
use serde_json::json;
use tenon::{Checkpoint, Llama32Config, Llama32Flow, ModelOptions};

#[test]
fn exact_mode_is_within_1e4_at_every_position() {
    for engine in cpu_engines(0).into_iter().chain([reference()]) {
        for name in CHECKPOINTS.into_iter().chain(QWEN_CHECKPOINTS).chain(EXPERT_CHECKPOINTS) {
            let (model, case) = (engine.load(fixture(name), EXACT).unwrap(), expected(name));
            for logits in [logits_by_prefill(&model, &case.tokens), logits_by_decode(&model, &case.tokens)] {
                let error = worst_error(&logits, &case.logits);
                assert!(error < 1e-4, "{name} on {}: {error}", engine.description());
            }
        }
    }
}

/// Rounding only the attention cache to BF16, as transformers does, costs these checkpoints up to 1e-2.
/// None of their choices of expert or pool is close enough to flip.
#[test]
fn fast_mode_on_stored_weights_is_closer_than_bf16_arithmetic() {
    for engine in cpu_engines(0) {
        for name in CHECKPOINTS.into_iter().chain(QWEN_CHECKPOINTS).chain(EXPERT_CHECKPOINTS) {
            let (model, case) = (engine.load(fixture(name), ModelOptions::default()).unwrap(), expected(name));
            let error = worst_error(&logits_by_prefill(&model, &case.tokens), &case.logits);
            assert!(error < 5e-3, "{name} on {}: {error}", engine.description());
        }
    }
}

#[test]
fn both_rotary_spellings_give_the_same_logits() {
    for name in CHECKPOINTS {
        let folder = copy_of(&[name]);
        edit_json(folder.path().join("config.json"), |config| {
            let config = config.as_object_mut().unwrap();
            if let Some(mut table) = config.remove("rope_parameters") {
                let table = table.as_object_mut().unwrap();
                config.insert("rope_theta".into(), table.remove("rope_theta").unwrap());
                let kind = table.remove("rope_type").unwrap();
                table.insert("type".into(), kind.clone());
                config.insert("rope_scaling".into(), if kind == "default" { json!(null) } else { json!(table) });
            } else {
                let mut table = config.remove("rope_scaling").unwrap();
                table["rope_theta"] = config.remove("rope_theta").unwrap();
                config.insert("rope_parameters".into(), table);
            }
        });
        let (model, case) = (engine().load(folder.path(), EXACT).unwrap(), expected(name));
        assert!(worst_error(&logits_by_prefill(&model, &case.tokens), &case.logits) < 1e-4, "{name}");
    }
}

#[test]
fn a_flow_builds_the_same_model_and_prints_its_plan() {
    let flow = Llama32Flow::new(&Llama32Config::from_folder(fixture("llama32")).unwrap()).lm_head();
    let built = flow.build(&mut Checkpoint::open(fixture("llama32")).unwrap()).unwrap();
    let plan = built.plan().to_string();
    // The embedding, five operations for each of three layers, the choice of rows, and the head.
    assert_eq!(plan.lines().count(), 18, "{plan}");
    assert!(plan.ends_with("logits = <model.embed_tokens 256x96> * norm(hidden)\n"), "{plan}");
    let (model, case) = (engine().load_built(built, EXACT).unwrap(), expected("llama32"));
    assert!(worst_error(&logits_by_prefill(&model, &case.tokens), &case.logits) < 1e-4);
}
