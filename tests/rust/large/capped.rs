//! A checkpoint that is several times larger than the memory that its process may have.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tenon::{Engine, EngineOptions, ErrorKind, Model};

use crate::common::*;

const CAP_BYTES: usize = 48 << 20;
const FOLDER_VARIABLE: &str = "TENON_TEST_CAPPED_FOLDER";
const HIDDEN: usize = 256;
const WIDTH: usize = 1024;
const LAYERS: usize = 4;
const EXPERTS: usize = 128;

/// Qwen3 with experts in MXFP4. Each tensor is its own stretch of one pool of random numbers.
fn write_checkpoint(folder: &Path) {
    let mut random = ChaCha8Rng::seed_from_u64(7);
    let codes: Vec<u8> = (0..1 << 20).map(|_| random.random()).collect();
    let scales: Vec<u8> = codes.iter().map(|code| 119 + code % 3).collect();
    let floats: Vec<f32> = codes.iter().map(|&code| (f32::from(code) - 127.5) / 1024.0).collect();
    let (ones, mut tensors) = (vec![1f32; 1 << 18], HashMap::new());
    let (floats, ones) = (bytemuck::cast_slice(&floats), bytemuck::cast_slice(&ones));
    let mut add = |name: String, dtype: Dtype, shape: &[usize], pool| {
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let stretch: &[u8] = &<[u8]>::split_at(pool, 4 * random.random_range(0..1 << 16)).1[..bytes];
        tensors.insert(name, TensorView::new(dtype, shape.into(), stretch).unwrap());
    };
    add("model.embed_tokens.weight".into(), Dtype::F32, &[256, HIDDEN], floats);
    add("lm_head.weight".into(), Dtype::F32, &[256, HIDDEN], floats);
    add("model.norm.weight".into(), Dtype::F32, &[HIDDEN], ones);
    for layer in (0..LAYERS).map(|index| format!("model.layers.{index}")) {
        for norm in ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"] {
            add(format!("{layer}.{norm}.weight"), Dtype::F32, &[HIDDEN], ones);
        }
        for name in ["q", "k", "v", "o"] {
            add(format!("{layer}.self_attn.{name}_proj.weight"), Dtype::F32, &[HIDDEN, HIDDEN], floats);
        }
        add(format!("{layer}.mlp.gate.weight"), Dtype::F32, &[EXPERTS, HIDDEN], floats);
        for expert in 0..EXPERTS {
            for (name, rows, columns) in [("gate", WIDTH, HIDDEN), ("up", WIDTH, HIDDEN), ("down", HIDDEN, WIDTH)] {
                let module = format!("{layer}.mlp.experts.{expert}.{name}_proj");
                add(format!("{module}.weight_packed"), Dtype::U8, &[rows, columns / 2], &codes);
                add(format!("{module}.weight_scale"), Dtype::U8, &[rows, columns / 32], &scales);
            }
        }
    }
    safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors")).unwrap();
    let config = json!({
        "model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HIDDEN, "intermediate_size": WIDTH,
        "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": 4, "norm_topk_prob": true,
    });
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

fn run(folder: &Path) -> (Model, Vec<u8>) {
    let engine = Engine::new(EngineOptions { threads: 2, ..Default::default() }).unwrap();
    let (model, tokens) = (engine.load(folder, Default::default()).unwrap(), random_tokens(8, 200, 256));
    let rows = [logits_by_prefill(&model, &tokens), logits_by_decode(&model, &tokens[..24])].concat();
    (model, bytemuck::cast_slice(&rows.concat()).into())
}

/// The test starts itself again under a limit that the kernel enforces. The engine is not told of it.
#[test]
fn a_process_runs_a_model_four_times_its_limit_with_the_same_bits() {
    if let Some(folder) = std::env::var_os(FOLDER_VARIABLE) {
        let folder = Path::new(&folder);
        let (model, logits) = run(folder);
        let cache = model.expert_cache().unwrap();
        assert!(cache.hits > 0 && cache.reads as usize * (cache.bytes / cache.slots) > 2 * CAP_BYTES, "{cache:?}");
        drop(model);
        let unaware = Engine::new(EngineOptions { threads: 1, memory_bytes: usize::MAX, ..Default::default() });
        assert_fails(unaware.unwrap().load(folder, Default::default()), ErrorKind::OutOfMemory, &["packed weights"]);
        return std::fs::write(folder.join("logits"), logits).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    write_checkpoint(folder.path());
    assert!(folder.path().join("model.safetensors").metadata().unwrap().len() as usize > 4 * CAP_BYTES);
    let mut child = Command::new("sh");
    child.args(["-c", &format!("ulimit -d {} && exec \"$@\"", CAP_BYTES >> 10), "sh"]);
    child.arg(std::env::current_exe().unwrap()).arg("capped::").env(FOLDER_VARIABLE, folder.path());
    // Printing a backtrace takes more memory than the child has, and then hangs.
    let output = child.env("RUST_BACKTRACE", "0").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));

    let (model, logits) = run(folder.path());
    assert_eq!(model.expert_cache(), None);
    assert!(logits == std::fs::read(folder.path().join("logits")).unwrap());
}
