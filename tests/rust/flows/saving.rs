//! Saved states.

use std::os::unix::fs::{PermissionsExt, symlink};

use tenon::ErrorKind::{ContextFull, InvalidArgument, InvalidState, Io};
use tenon::{Checkpoint, CompileProfile, FlowStage, ModelOptions, Weights};

use super::*;

fn restore(model: &Model, state: &[u8]) -> tenon::Result<Sequence> {
    model.restore(state, SequenceOptions::default())
}

/// Each holds the first 21 tokens of its checkpoint's case, and how far from transformers its options may take it.
#[test]
fn states_of_format_version_1_go_on_as_transformers_does() {
    for (name, options, tolerance) in [
        ("qwen2", EXACT, 1e-4),
        ("qwen3", Q8_CACHE, 0.05),
        ("qwen3-moe", ModelOptions::default(), 5e-3),
        ("kimi-k3", ModelOptions::default(), 5e-3),
        ("glm5-next-nvfp4", EXACT, 1e-4),
        ("deepseek-v3", ModelOptions::default(), 5e-3),
    ] {
        for engine in cpu_engines(0) {
            let (model, case) = (engine.load(fixture(name), options).unwrap(), expected(name));
            let path = fixture("states").join(format!("{name}.v1"));
            let mut sequence = model.restore_file(path, SequenceOptions::default()).unwrap();
            assert_eq!(sequence.tokens(), &case.tokens[..21]);
            let mut rows = vec![sequence.logits().unwrap().to_vec()];
            sequence.prefill_with_logits(&case.tokens[21..], |row| rows.push(row.to_vec())).unwrap();
            assert!(worst_error(&rows, &case.logits[20..]) < tolerance, "{name}");
        }
    }
}

#[test]
fn a_cut_or_damaged_state_is_refused() {
    for name in ["qwen2", "kimi-k3"] {
        let model = fast(name);
        let state = saved(&mut holding(&model, &[1, 2, 3]));
        for at in (0..160).chain((160..state.len()).step_by(state.len() / 50)).chain([state.len() - 1]) {
            assert_fails(restore(&model, &state[..at]), InvalidState, &["cut short"]);
            let mut damaged = state.clone();
            damaged[at] ^= 1 << (at % 8);
            let cause =
                [(8, "not a saved"), (16, "version")].iter().find(|(end, _)| at < *end).map_or("damaged", |c| c.1);
            assert_fails(restore(&model, &damaged), InvalidState, &[cause]);
        }
        assert_fails(model.restore(&state[..], SequenceOptions { max_tokens: 2 }), ContextFull, &["max_tokens is 2"]);
        assert_eq!(model.restore(&state[..], SequenceOptions { max_tokens: 9 }).unwrap().max_tokens(), 9);
    }
}

#[test]
fn a_state_of_other_options_or_stages_is_refused() {
    let model = fast("llama32");
    let state = saved(&mut holding(&model, &[1, 2, 3]));
    let q4 = ModelOptions { weights: Weights::Q4, ..Default::default() };
    for (options, cause) in [(EXACT, "precision"), (q4, "weights"), (Q8_CACHE, "kv_cache")] {
        assert_fails(restore(&engine().load(fixture("llama32"), options).unwrap(), &state), InvalidState, &[cause]);
    }
    let on_reference = reference().load(fixture("llama32"), Default::default()).unwrap();
    assert_fails(restore(&on_reference, &state), InvalidState, &["device"]);
    let flow = Flow::new(model.config()).lm_head();
    for stage in [FlowStage::add_vector([0.1; 96]), FlowStage::layer(0), FlowStage::call("any", |_| Ok(()))] {
        assert_fails(restore(&over(&model, flow.clone().before_layers([stage])), &state), InvalidState, &["stages"]);
    }

    let apart = CompileProfile { fusion: false, ..CompileProfile::PREFILL };
    assert_fails(restore(&over(&model, flow.clone().profile(apart)), &state), InvalidState, &["stages"]);

    // Without its head, a tied embedding is calibrated otherwise.
    let headless = flow.clone().hidden_only().build(&mut Checkpoint::open(fixture("llama32")).unwrap()).unwrap();
    let quantised = saved(&mut holding(&engine().load(fixture("llama32"), q4).unwrap(), &[1]));
    assert_fails(restore(&engine().load_built(headless, q4).unwrap(), &quantised), InvalidState, &["stages"]);

    // What only looks on, or only changes the output, makes no difference.
    let mut hidden =
        restore(&over(&model, flow.before_layers([FlowStage::capture("in")]).hidden_only()), &state).unwrap();
    let mut back = restore(&model, &saved(&mut hidden)).unwrap();
    assert_fails(back.logits(), InvalidArgument, &["not known"]);
    back.rewind(3).unwrap();
    assert_eq!(saved(&mut back), state);
}

#[test]
fn a_change_to_any_tensor_or_setting_makes_another_model() {
    for name in ["qwen3-moe", "linear-biases-f32", "kimi-k3", "glm5-next-nvfp4"] {
        let (state, folder) = (saved(&mut holding(&fast(name), &[1, 2, 3])), copy_of(&[name]));
        let attempt = || restore(&engine().load(folder.path(), Default::default()).unwrap(), &state);
        let config = folder.path().join("config.json");
        edit_json(&config, |config| config["transformers_version"] = "9".into());
        attempt().unwrap();

        let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        let is_shard = |path: &std::path::PathBuf| {
            path.extension().unwrap() == "safetensors" && !path.ends_with("expected.safetensors")
        };
        for path in files.filter(is_shard) {
            let bytes = std::fs::read(&path).unwrap();
            let mut kinds = std::collections::HashSet::new();
            for (tensor, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
                let is_unused = ["vis", "mm_proj", "input_scale"].iter().any(|part| tensor.contains(part));
                let layer = tensor.split("layers.").nth(1).map(|rest| rest.split('.').next().unwrap().parse().unwrap());
                let is_drafting = layer.is_some_and(|layer: usize| layer >= fast(name).config().layers());
                if is_unused || !kinds.insert(tensor.replace(char::is_numeric, "")) || is_drafting {
                    continue;
                }
                let mut changed = bytes.clone();
                changed[view.data().as_ptr() as usize - bytes.as_ptr() as usize] ^=
                    0x20 >> (4 * usize::from(view.dtype().bitsize() == 8));
                std::fs::write(&path, changed).unwrap();
                assert!(attempt().is_err_and(|error| error.to_string().contains("another model")), "{name}: {tensor}");
            }
            std::fs::write(&path, bytes).unwrap();
        }
        edit_json(&config, |config| {
            let text = if config["text_config"].is_object() { &mut config["text_config"] } else { config };
            text["rms_norm_eps"] = 3e-5.into();
        });
        assert_fails(attempt(), InvalidState, &["another model"]);
    }
}

#[test]
fn a_file_is_replaced_whole_and_is_private() {
    let (model, folder) = (fast("qwen2"), tempfile::tempdir().unwrap());
    let (path, link) = (folder.path().join("状態 1"), folder.path().join("link"));
    std::fs::write(&path, "old").unwrap();
    symlink(&path, &link).unwrap();
    let (old, mut sequence) = (std::fs::File::open(&path).unwrap(), holding(&model, &[1, 2, 3]));
    sequence.save_file(&link).unwrap();
    assert_eq!(std::io::read_to_string(old).unwrap(), "old");
    assert_eq!(std::fs::read(&path).unwrap(), saved(&mut sequence));
    assert_eq!((path.metadata().unwrap().permissions().mode() & 0o777, link.is_symlink()), (0o600, true));
    assert_eq!(logit_bits(&model.restore_file(&link, Default::default()).unwrap()), logit_bits(&sequence));

    assert_fails(sequence.save_file(folder.path().join("no/state")), Io, &["no/state"]);
    assert_fails(sequence.save_file(folder.path()), InvalidArgument, &["not a file"]);
    assert_fails(sequence.save(&mut [0; 100][..]), Io, &["writing the state"]);
    assert_fails(model.restore_file(folder.path().join("absent"), Default::default()), Io, &["absent"]);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}
