//! Modes, sizes, outputs and profiles.

use std::sync::{Arc, Mutex};

use tenon::ErrorKind::{ContextFull, InvalidArgument, InvalidModel, Io, Unsupported};
use tenon::{
    Checkpoint, CompileProfile, FlowOutput, FlowStage, KvDtype, Llama32Config, Llama32Flow, ModelOptions, Precision,
    Weights,
};

use super::*;

fn config() -> Llama32Config {
    Llama32Config::from_folder(fixture("llama32")).unwrap()
}

fn try_load(flow: &Llama32Flow, options: ModelOptions) -> tenon::Result<Model> {
    engine().load_built(flow.build(&mut Checkpoint::open(fixture("llama32"))?)?, options)
}

fn load(flow: Llama32Flow) -> Model {
    try_load(&flow, EXACT).unwrap()
}

#[test]
fn each_output_is_that_of_transformers() {
    for case in Case::all() {
        let (count, hidden) = (case.tokens.len(), &case.found["hidden"]);
        case.check("hidden", &case.run(case.flow()).rows.values);
        case.check("hidden", &case.run(case.flow().lm_head().hidden_only()).rows.values);
        case.check("log probabilities", &case.run(case.flow().output(FlowOutput::LogProbabilities)).rows.values);

        let all = case.run(case.flow().lm_head()).rows;
        assert_eq!(listed(&all), logits_by_prefill(&case.model, &case.tokens));
        assert_eq!(case.run(case.flow().last_token_logits()).rows.values, &all[count - 1]);

        let mean = (0..hidden.width).map(|i| hidden.iter().map(|row| row[i]).sum::<f32>() / count as f32).collect();
        for (output, expected) in [(FlowOutput::MeanHidden, mean), (FlowOutput::LastHidden, hidden[count - 1].to_vec())]
        {
            assert!(worst_error(&listed(&case.run(case.flow().output(output)).rows), &[expected]) < 1e-4);
        }

        let scores = holding(&case.model, &case.tokens[..5]).score(&case.tokens[5..]).unwrap();
        let expected = (5..count).map(|at| case.found["log probabilities"][at - 1][case.tokens[at] as usize]);
        assert!(worst_error(&[scores], &[expected.collect()]) < 1e-4);

        let embedded = Input::embeddings(&case.found["embeddings"].values);
        case.check("from embeddings", &forward(&over(&case.model, case.flow().lm_head()), embedded).rows.values);
    }
}

#[test]
fn a_flow_without_a_head_needs_none_and_has_no_logits() {
    let shape = Shape::SMALL;
    let mut weights = shape.tensors(shape.values(0));
    weights.remove("lm_head.weight");
    let flow = Llama32Flow::new(&Llama32Config::from_json(&shape.config()).unwrap());
    let model = engine().load_built(flow.build(&mut weights).unwrap(), EXACT).unwrap();
    assert_eq!(forward(&model, Input::tokens(&[1, 2])).rows.values.len(), 2 * shape.hidden);
    assert_fails(holding(&model, &[1]).logits(), InvalidArgument, &["hidden states"]);
    assert_fails(flow.clone().lm_head().build(&mut weights), InvalidModel, &["lm_head.weight"]);
    assert_fails(model.with_flow(&flow.lm_head().assemble().unwrap()), InvalidArgument, &["without its head"]);
}

#[test]
fn sizes_are_kept_unless_they_are_dynamic() {
    let prefill = Llama32Flow::for_prefill(&config(), 2, 3).past(99);
    let model = load(prefill.clone());
    assert_eq!((forward(&model, Input::tokens(&[1, 2, 3])).rows.len(), model.max_step_tokens()), (3, 6));
    assert_fails(empty(&model).prefill(&[1, 2]), InvalidArgument, &["2 tokens", "seq is 3"]);
    let mut sequences = [(); 3].map(|()| empty(&model));
    let mut batch = sequences.each_mut().map(|sequence| (sequence, Input::tokens(&[1, 2, 3])));
    assert_fails(Sequence::forward_batch(&mut batch), InvalidArgument, &["3 sequences", "batch is 2"]);
    assert_eq!(Sequence::forward_batch(&mut batch[..2]).unwrap().len(), 2);
    assert_eq!(forward(&load(prefill.clone().dynamic_seq()), Input::tokens(&[7; 20])).rows.len(), 20);

    let decode = Llama32Flow::for_decode(&config(), 1, 1).seq(99);
    let (fixed, free) = (load(decode.clone()), load(decode.clone().dynamic_past()));
    assert_fails(empty(&fixed).decode(1), InvalidArgument, &["holds 0", "past is 1"]);
    assert_fails(empty(&free).prefill(&[1, 2]), InvalidArgument, &["one token at a time"]);
    assert_eq!((empty(&fixed).max_tokens(), empty(&free).max_tokens()), (2, 4096));
    let case = expected("llama32");
    assert!(worst_error(&logits_by_decode(&free, &case.tokens), &case.logits) < 1e-4);

    assert_eq!(forward(&load(prefill.decode().past(0)), Input::tokens(&[1])).rows.width, 256);
    assert_eq!(forward(&load(decode.prefill()), Input::tokens(&[1; 99])).rows.len(), 99);
    for (flow, cause) in [
        (Llama32Flow::for_prefill(&config(), 0, 1), "batch is 0"),
        (Llama32Flow::for_prefill(&config(), 1, 0), "seq is 0"),
        (Llama32Flow::for_prefill(&config(), 1, 4097), "context is 4096"),
        (Llama32Flow::for_decode(&config(), 1, usize::MAX), "context is 4096"),
    ] {
        assert_fails(try_load(&flow, EXACT), InvalidArgument, &[cause]);
    }
}

#[test]
fn exported_keys_and_values_are_those_of_transformers() {
    for case in Case::all() {
        let outputs = case.run(case.flow().export_kv());
        assert_eq!(outputs.kv.len(), case.model.config().layers());
        case.check("keys 1", &outputs.kv[1].keys);
        case.check("values 1", &outputs.kv[1].values);
        assert!(case.run(case.flow()).kv.is_empty());
    }
}

#[test]
fn exported_keys_and_values_seed_a_decode_with_the_same_bits() {
    let tokens = random_tokens(1, 150, 100);
    for name in ["llama32", "qwen3", "linear-biases-f32"] {
        for options in all_options().filter(|options| options.weights != Weights::Q8).chain([Q8_CACHE]) {
            let model = engine().load(fixture(name), options).unwrap();
            let mut source = empty(&over(&model, Flow::new(model.config()).export_kv()));
            let mut seeded = empty(&over(&model, Flow::for_decode(model.config(), 1, 149)));
            for part in [&tokens[..7], &tokens[7..149]] {
                seeded.seed(&source.forward(Input::tokens(part)).unwrap().kv).unwrap();
            }
            assert_fails(seeded.logits(), InvalidArgument, &["not known"]);
            seeded.decode(tokens[149]).unwrap();
            assert_eq!(logit_bits(&seeded), logit_bits(&holding(&model, &tokens)), "{name}, {options:?}");
        }
    }
}

#[test]
fn keys_and_values_that_do_not_fit_are_refused() {
    let model = load(Llama32Flow::new(&config()).export_kv());
    let mut kv = forward(&model, Input::tokens(&[1, 2])).kv;
    assert_fails(empty(&model).seed(&kv[1..]), InvalidArgument, &["2 layers", "has 3"]);
    assert_fails(model.sequence(SequenceOptions { max_tokens: 1 }).unwrap().seed(&kv), ContextFull, &["2 more"]);
    kv[2].keys[0] = f32::NAN;
    assert_fails(empty(&model).seed(&kv), InvalidArgument, &["layer 2", "NaN"]);
    kv[1].values.pop();
    assert_fails(empty(&model).seed(&kv), InvalidArgument, &["layer 1"]);

    let hybrid = fast("kimi-k3");
    assert_fails(empty(&hybrid).seed(&kv), Unsupported, &["seeded"]);
    for (flow, name) in [(Flow::export_kv as fn(_) -> _, "export_kv"), (Flow::custom_mask, "custom_mask")] {
        assert_fails(hybrid.with_flow(&flow(Flow::new(hybrid.config())).assemble().unwrap()), Unsupported, &[name]);
    }
}

/// The sizes of the steps that 200 tokens run in.
fn steps(flow: Llama32Flow) -> Vec<usize> {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let seen = sizes.clone();
    let count = FlowStage::call("count", move |step| {
        seen.lock().unwrap().push(step.rows.len() / step.width);
        Ok(())
    });
    holding(&load(flow.before_layers([count])), &[1; 200]);
    sizes.lock().unwrap().clone()
}

#[test]
fn a_profile_sets_steps_precision_and_fusion() {
    let flow = Llama32Flow::new(&config());
    assert_eq!(steps(flow.clone()), [200]);
    assert_eq!(steps(flow.clone().profile_decode()), [50; 4]);
    assert_eq!(steps(flow.clone().profile_decode().profile_prefill()), [200]);
    assert_eq!(steps(flow.clone().profile(CompileProfile { chunk_tokens: 199, ..CompileProfile::PREFILL })), [100; 2]);
    let nothing = CompileProfile { chunk_tokens: 0, ..CompileProfile::PREFILL };
    assert_fails(try_load(&flow.clone().profile(nothing), EXACT), InvalidArgument, &["chunk_tokens"]);

    let exact = flow.profile(CompileProfile { precision: Some(Precision::Exact), ..CompileProfile::PREFILL });
    assert_eq!(empty(&try_load(&exact, ModelOptions::default()).unwrap()).cache().dtype(), KvDtype::F32);
    assert_fails(fast("llama32").with_flow(&exact.assemble().unwrap()), Unsupported, &["precision"]);

    for name in ["llama32", "qwen3-moe", "kimi-k3", "glm5-next-ct"] {
        for engine in [engine(), reference()] {
            let (model, case) = (engine.load(fixture(name), EXACT).unwrap(), expected(name));
            let profile = CompileProfile { fusion: false, ..CompileProfile::PREFILL };
            let apart = over(&model, Flow::new(model.config()).lm_head().profile(profile));
            assert!(model.plan().to_string().contains("* norm(") && !apart.plan().to_string().contains("* norm("));
            assert!(worst_error(&logits_by_prefill(&apart, &case.tokens), &case.logits) < 1e-4, "{name}");
        }
    }
}

#[test]
fn a_profile_is_read_from_beside_the_weights() {
    let folder = copy_of(&["llama32"]);
    let (file, shard) = (folder.path().join("tenon.toml"), folder.path().join("model-00001-of-00002.safetensors"));
    let near = |path: &std::path::Path| Llama32Flow::new(&config()).profile_near(path);
    let profile = |flow: Llama32Flow| flow.assemble().map(|flow| flow.profile);
    assert_eq!(profile(near(&shard)).unwrap(), CompileProfile::PREFILL);
    assert_eq!(profile(near(&shard).decode()).unwrap(), CompileProfile::DECODE);
    assert_fails(profile(near(&folder.path().join("absent"))), Io, &["absent"]);

    let text = "# Mine\n[prefill]\nchunk_tokens = 100\nprecision = \"exact\"\n[decode]\nfusion = false\n";
    for text in [text.into(), format!("\u{feff}{}", text.replace('\n', " \r\n").trim_end())] {
        std::fs::write(&file, text).unwrap();
        let prefill = CompileProfile { chunk_tokens: 100, precision: Some(Precision::Exact), fusion: true };
        assert_eq!(profile(near(folder.path())).unwrap(), prefill);
        assert_eq!(profile(near(&shard).decode()).unwrap(), CompileProfile { fusion: false, ..CompileProfile::DECODE });
    }
    assert_eq!(steps(near(&shard)), [100; 2]);
    for (text, cause) in [
        ("[prefill", "line 1"),
        ("[decode]\nchunk = 3", "chunk"),
        ("fusion = false", "fusion"),
        ("[prefill]\nchunk_tokens = 0", "nonzero"),
        ("[prefill]\nprecision = \"half\"", "half"),
    ] {
        std::fs::write(&file, text).unwrap();
        assert_fails(profile(near(&shard)), InvalidModel, &["tenon.toml", cause]);
    }
}

#[test]
fn a_flow_over_a_model_needs_no_files() {
    let folder = copy_of(&["glm5-next-nvfp4"]);
    let model = engine().load(folder.path(), EXACT).unwrap();
    let is_open = |link: std::fs::DirEntry| std::fs::read_link(link.path()).is_ok_and(|to| to.starts_with(&folder));
    assert!(!std::fs::read_dir("/proc/self/fd").unwrap().flatten().any(is_open));
    drop(folder);
    let (flow, case) = (over(&model, Flow::new(model.config()).lm_head()), expected("glm5-next-nvfp4"));
    drop(model);
    assert!(worst_error(&listed(&forward(&flow, Input::tokens(&case.tokens)).rows), &case.logits) < 1e-4);
    assert_fails(flow.with_flow(fast("llama32").flow()), InvalidArgument, &["3 layers of width 96"]);
}
