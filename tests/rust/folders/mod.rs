//! Model folders as people really have them: unusual, damaged, or hostile.

mod fuzz;
mod hub;

use std::fs;
use std::path::Path;

use crate::common::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tenon::ErrorKind::{InvalidArgument, InvalidModel, Io, Unsupported};
use tenon::{Model, ModelOptions, Weights};

const SHARD: &str = "model-00002-of-00002.safetensors";

type Tensors = Vec<(String, Dtype, Vec<usize>, Vec<u8>)>;

fn load(folder: impl AsRef<Path>) -> tenon::Result<Model> {
    engine().load(folder, EXACT)
}

#[track_caller]
fn assert_answers_as(folder: impl AsRef<Path>, name: &str) {
    let case = expected(name);
    assert!(worst_error(&logits_by_prefill(&load(folder).unwrap(), &case.tokens), &case.logits) < 1e-4);
}

fn edit_tensors(folder: impl AsRef<Path>, edit: impl FnOnce(&mut Tensors)) {
    let path = folder.as_ref().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let mut tensors = views.map(|(name, view)| (name, view.dtype(), view.shape().into(), view.data().into())).collect();
    edit(&mut tensors);
    let views =
        tensors.iter().map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    safetensors::serialize_to_file(views, None, &path).unwrap();
}

fn find<'a>(tensors: &'a mut Tensors, name: &str) -> &'a mut (String, Dtype, Vec<usize>, Vec<u8>) {
    tensors.iter_mut().find(|tensor| tensor.0 == name).unwrap()
}

#[test]
fn a_bad_setting_is_named() {
    let cases: [(&str, Value, _, &str); 18] = [
        ("model_type", json!("mamba"), Unsupported, "mamba"),
        ("model_type", json!(null), InvalidModel, "model_type"),
        ("hidden_act", json!("gelu"), Unsupported, "gelu"),
        ("quantization_config", json!({"quant_method": "gptq"}), Unsupported, "quantization_config"),
        ("partial_rotary_factor", json!(0.5), Unsupported, "partial_rotary_factor"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 2}), Unsupported, "dynamic"),
        ("rope_scaling", json!({"rope_type": "llama3", "factor": 2}), InvalidModel, "low_freq_factor"),
        ("rope_scaling", json!({"rope_type": "linear", "factor": 0}), InvalidModel, "factor"),
        ("rope_scaling", json!({"full_attention": {"rope_type": "default"}}), Unsupported, "layer type"),
        ("rope_theta", json!(-1), InvalidModel, "rope_theta"),
        ("rms_norm_eps", json!("small"), InvalidModel, "rms_norm_eps"),
        ("num_hidden_layers", json!(1_000_000_000), InvalidModel, "num_hidden_layers"),
        ("num_attention_heads", json!(0), InvalidModel, "num_attention_heads"),
        ("num_key_value_heads", json!(4), InvalidModel, "num_key_value_heads"),
        ("head_dim", json!(63), InvalidModel, "head_dim"),
        ("hidden_size", json!(-96), InvalidModel, "hidden_size"),
        ("vocab_size", json!(1u64 << 62), InvalidModel, "vocab_size"),
        ("eos_token_id", json!("end"), InvalidModel, "eos_token_id"),
    ];
    for (key, value, kind, cause) in cases {
        let folder = copy_of(&["llama32"]);
        edit_json(folder.path().join("config.json"), |config| config[key] = value);
        assert_fails(load(&folder), kind, &["config.json", cause]);
    }
}

#[test]
fn a_config_that_contradicts_the_tensors_names_one() {
    let cases: [(&str, Value, &[&str]); 5] = [
        ("intermediate_size", json!(128), &["mlp.gate_proj.weight", "[256, 96]", "[128, 96]"]),
        ("num_hidden_layers", json!(4), &["no tensor model.layers.3."]),
        ("num_hidden_layers", json!(2), &["model.layers.2.", "no place"]),
        ("attention_bias", json!(true), &["q_proj.bias"]),
        ("tie_word_embeddings", json!(false), &["lm_head.weight"]),
    ];
    for (key, value, causes) in cases {
        let folder = copy_of(&["llama32"]);
        edit_json(folder.path().join("config.json"), |config| config[key] = value);
        assert_fails(load(&folder), InvalidModel, causes);
    }
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let shard = fs::read(fixture("llama32").join(SHARD)).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    let mut garbled = shard.clone();
    garbled[9] = b'!';
    let entry = |at: u8| format!(r#""a": {{"dtype": "U8", "shape": [1], "data_offsets": [{at}, {}]}}"#, at + 1);
    let header = format!("{{{}, {}}}", entry(0), entry(1));
    let repeated = [&header.len().to_le_bytes(), header.as_bytes(), &[0; 2]].concat();
    let cases: [(&str, &[u8], &str); 13] = [
        (SHARD, &repeated, "tensor a twice"),
        (SHARD, b"", "cut short"),
        (SHARD, &shard[..100], "cut short"),
        (SHARD, &shard[..shard.len() - 1], "cut short"),
        (SHARD, &garbled, "header"),
        (SHARD, b"<html>Not found</html>", "not a safetensors file"),
        (SHARD, pointer, "Git LFS"),
        ("config.json", b"{\"model_type\": ", "line 1"),
        ("config.json", &[b'['; 100_000], "recursion"),
        ("model.safetensors.index.json", b"{}", "weight_map"),
        ("generation_config.json", b"{", "line 1"),
        ("tokenizer.json", b"{\"model\"", ""),
        ("tokenizer.json", pointer, "Git LFS"),
    ];
    for (file, bytes, cause) in cases {
        let folder = copy_of(&["llama32"]);
        fs::write(folder.path().join(file), bytes).unwrap();
        assert_fails(load(&folder), InvalidModel, &[file, cause]);
    }
    for file in [SHARD, "config.json", "model.safetensors.index.json"] {
        let folder = copy_of(&["llama32"]);
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_fails(load(&folder), Io, &[file]);
    }
    assert_fails(load("/no/such/model"), Io, &["/no/such/model"]);
    assert_fails(load(fixture("llama32").join(SHARD)), InvalidArgument, &[SHARD, "folder"]);
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    for outside in [format!("../{SHARD}"), fixture("llama32").join(SHARD).display().to_string()] {
        let folder = copy_of(&["llama32"]);
        let index = folder.path().join("model.safetensors.index.json");
        edit_json(index, |index| index["weight_map"]["model.norm.weight"] = json!(outside));
        assert_fails(load(&folder), InvalidModel, &[&outside, "outside"]);
    }
}

#[test]
fn a_weight_that_is_no_number_is_named_in_every_format() {
    const NAME: &str = "model.layers.1.mlp.up_proj.weight";
    let folder = copy_of(&["yarn"]);
    edit_tensors(&folder, |tensors| find(tensors, NAME).3[1000..1002].copy_from_slice(&half::bf16::NAN.to_le_bytes()));
    for weights in [Weights::Stored, Weights::Q8, Weights::Q4] {
        assert_fails(engine().load(&folder, ModelOptions { weights, ..EXACT }), InvalidModel, &[NAME, "NaN"]);
    }
    edit_tensors(&folder, |tensors| find(tensors, NAME).1 = Dtype::I16);
    assert_fails(load(&folder), Unsupported, &[NAME, "I16"]);
}

#[test]
fn tied_heads_load_however_they_were_saved() {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    let folder = copy_of(&["yarn-tuned"]);
    let tied_bytes = load(&folder).unwrap().weight_bytes().total;
    edit_tensors(&folder, |tensors| {
        let (_, dtype, shape, data) = find(tensors, EMBEDDING).clone();
        tensors.push(("lm_head.weight".into(), dtype, shape, data));
    });
    assert_answers_as(&folder, "yarn-tuned");
    assert_eq!(load(&folder).unwrap().weight_bytes().total, tied_bytes);
    edit_tensors(&folder, |tensors| tensors.retain(|tensor| tensor.0 != EMBEDDING));
    assert_answers_as(&folder, "yarn-tuned");

    // transformers keeps a head that differs from the embedding, whatever the config says.
    let folder = copy_of(&["yarn"]);
    edit_json(folder.path().join("config.json"), |config| config["tie_word_embeddings"] = json!(true));
    assert_answers_as(&folder, "yarn");
}

#[test]
fn mixed_types_and_saved_frequencies_change_nothing() {
    let folder = copy_of(&["yarn"]);
    edit_tensors(&folder, |tensors| {
        let keys = find(tensors, "model.layers.0.self_attn.k_proj.weight");
        (keys.1, keys.3) = (Dtype::F32, keys.3.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect());
        tensors.push(("model.layers.0.self_attn.rotary_emb.inv_freq".into(), Dtype::F32, vec![1], vec![0; 4]));
    });
    assert_answers_as(&folder, "yarn");
}

#[test]
fn a_config_as_windows_and_python_save_it_changes_nothing() {
    let folder = copy_of(&["llama32"]);
    let path = folder.path().join("config.json");
    let extra = "{\n\"limit\": Infinity, \"loss\": NaN, \"rope_parameters\": null, \"quantization_config\": null,";
    let text = fs::read_to_string(&path).unwrap().replacen('{', extra, 1).replace('\n', "\r\n");
    fs::write(&path, format!("\u{feff}{text}")).unwrap();
    assert_answers_as(&folder, "llama32");
    fs::write(&path, text.replace("Infinity", &"9".repeat(30)).replace("NaN", "0")).unwrap();
    assert_answers_as(&folder, "llama32");
}

#[test]
fn a_snapshot_of_links_under_any_name_loads_and_is_not_needed_afterwards() {
    let blobs = copy_of(&["llama32"]);
    let snapshot = blobs.path().join("模型 snapshot");
    fs::create_dir(&snapshot).unwrap();
    for name in fs::read_dir(fixture("llama32")).unwrap().map(|entry| entry.unwrap().file_name()) {
        std::os::unix::fs::symlink(Path::new("..").join(&name), snapshot.join(&name)).unwrap();
    }
    let (model, case) = (load(&snapshot).unwrap(), expected("llama32"));
    fs::write(blobs.path().join(SHARD), b"").unwrap();
    assert!(worst_error(&logits_by_prefill(&model, &case.tokens), &case.logits) < 1e-4);
}

#[test]
fn end_tokens_are_the_union_of_three_files_and_sampling_comes_from_one() {
    let folder = copy_of(&["llama32", "byte-fallback-tokenizer"]);
    let generation =
        json!({"eos_token_id": [7, 9], "do_sample": true, "temperature": 0.5, "top_p": 0.75, "min_p": null});
    fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
    let model = load(&folder).unwrap();
    assert_eq!((0..256).filter(|&token| model.is_end_token(token)).collect::<Vec<_>>(), [2, 7, 9, 251]);
    assert_eq!(
        model.default_sampling(),
        tenon::Sampling { temperature: 0.5, top_k: 50, top_p: 0.75, ..Default::default() }
    );
}
