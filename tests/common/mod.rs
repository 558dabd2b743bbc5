//! What the integration tests share: fixtures, generated models, and comparisons.

// Each test program uses its own part of this.
#![allow(dead_code)]

pub mod generated;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;
use tenon::{
    BuiltModel, Device, Dtype, Engine, EngineOptions, ErrorKind, InstructionSet, KvCache, Llama32Config, Llama32Flow,
    Model, ModelOptions, Precision, SequenceOptions, Tensor, Weights,
};

pub const CHECKPOINTS: [&str; 5] = ["llama32", "llama2-f16", "linear-biases-f32", "yarn", "yarn-tuned"];
pub const QWEN_CHECKPOINTS: [&str; 3] = ["qwen2", "qwen3", "qwen3-moe"];
pub const EXPERT_CHECKPOINTS: [&str; 6] =
    ["kimi-k3", "kimi-k3-nvfp4", "kimi-linear", "glm5-next-nvfp4", "glm5-next-ct", "deepseek-v3"];
pub const EXACT: ModelOptions =
    ModelOptions { weights: Weights::Stored, precision: Precision::Exact, kv_cache: KvCache::Full };
pub const Q8_CACHE: ModelOptions = ModelOptions { precision: Precision::Fast, kv_cache: KvCache::Q8, ..EXACT };

pub fn all_options() -> impl Iterator<Item = ModelOptions> {
    let with =
        |weights| [Precision::Fast, Precision::Exact].map(|precision| ModelOptions { weights, precision, ..EXACT });
    [Weights::Stored, Weights::Q8, Weights::Q4].into_iter().flat_map(with)
}

pub fn fixture(name: &str) -> PathBuf {
    // Tests start in the package's root, also where they were built on another machine.
    std::path::absolute("tests/fixtures").unwrap().join(name)
}

/// The folder of SmolLM2-135M-Instruct, downloaded on first use.
pub fn smollm() -> PathBuf {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tenon"));
    let output = command.args(["download", "HuggingFaceTB/SmolLM2-135M-Instruct"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

pub fn engine() -> Engine {
    Engine::new(EngineOptions::default()).unwrap()
}

pub fn reference() -> Engine {
    Engine::new(EngineOptions { device: Device::Reference, ..Default::default() }).unwrap()
}

/// An engine for each instruction set that this processor has.
pub fn cpu_engines(threads: usize) -> Vec<Engine> {
    let start = |set| {
        let engine = Engine::new(EngineOptions { threads, instruction_set: Some(set), ..Default::default() });
        engine.inspect_err(|error| eprintln!("skipped: {error}")).ok()
    };
    InstructionSet::ALL.into_iter().filter_map(start).collect()
}

/// A fixture's tokens, and the logits after each.
pub struct Expected {
    pub tokens: Vec<u32>,
    pub logits: Vec<Vec<f32>>,
    /// Which logits those are, if not all.
    pub ids: Option<Vec<u32>>,
}

pub fn expected(name: &str) -> Expected {
    let bytes = std::fs::read(fixture(name).join("expected.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let words = |name| file.tensor(name).ok().map(|tensor| bytemuck::pod_collect_to_vec::<u8, u32>(tensor.data()));
    let (tokens, logits) = (words("tokens").unwrap(), words("logits").unwrap());
    let logits = logits.chunks(logits.len() / tokens.len()).map(|row| bytemuck::cast_slice(row).to_vec()).collect();
    Expected { tokens, logits, ids: words("ids") }
}

pub fn logits_by_prefill(model: &Model, tokens: &[u32]) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    let mut sequence = model.sequence(SequenceOptions { max_tokens: tokens.len() }).unwrap();
    sequence.prefill_with_logits(tokens, |row| rows.push(row.to_vec())).unwrap();
    rows
}

pub fn logits_by_decode(model: &Model, tokens: &[u32]) -> Vec<Vec<f32>> {
    let mut sequence = model.sequence(SequenceOptions { max_tokens: tokens.len() }).unwrap();
    let step = |&token: &u32| {
        sequence.decode(token).unwrap();
        sequence.logits().unwrap().to_vec()
    };
    tokens.iter().map(step).collect()
}

/// The relative L2 error of each row.
pub fn errors(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Vec<f64> {
    assert_eq!(actual.len(), expected.len());
    let error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
        assert_eq!(actual.len(), expected.len());
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|v| f64::from(v).powi(2)).sum::<f64>();
        let miss = squares(&mut actual.iter().zip(expected).map(|(a, e)| a - e));
        assert!(miss.is_finite());
        (miss / squares(&mut expected.iter().copied())).sqrt()
    };
    actual.iter().zip(expected).map(error).collect()
}

pub fn worst_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    errors(actual, expected).into_iter().fold(0.0, f64::max)
}

pub fn median_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    *errors(actual, expected).select_nth_unstable_by(actual.len() / 2, f64::total_cmp).1
}

pub fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

#[track_caller]
pub fn assert_fails<T>(result: tenon::Result<T>, kind: ErrorKind, causes: &[&str]) {
    let Err(error) = result else { panic!("expected {kind:?} about {causes:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(causes.iter().all(|cause| error.to_string().contains(cause)), "`{error}` does not name {causes:?}");
}

/// A scratch folder with the files of the given fixtures.
pub fn copy_of(fixtures: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fixtures.iter().flat_map(|name| std::fs::read_dir(fixture(name)).unwrap()).map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn edit_json(path: impl AsRef<Path>, edit: impl FnOnce(&mut Value)) {
    let mut value = read_json(&path);
    edit(&mut value);
    std::fs::write(path, value.to_string()).unwrap();
}

pub fn random_tokens(seed: u64, count: usize, vocab_size: usize) -> Vec<u32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(0..vocab_size as u32)).collect()
}

/// The sizes of a generated two-layer Llama model.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub kv_heads: usize,
    pub group: usize,
    pub head_dim: usize,
    pub biases: bool,
    pub dtype: Dtype,
}

impl Shape {
    pub const SMALL: Self = Self {
        vocab: 300,
        hidden: 96,
        intermediate: 160,
        kv_heads: 1,
        group: 3,
        head_dim: 32,
        biases: false,
        dtype: Dtype::Bf16,
    };

    pub fn config(&self) -> Value {
        json!({
            "model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 1 << 20,
            "vocab_size": self.vocab, "hidden_size": self.hidden, "intermediate_size": self.intermediate,
            "num_attention_heads": self.kv_heads * self.group, "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim, "attention_bias": self.biases, "mlp_bias": self.biases,
        })
    }

    /// Each tensor's name, shape and values.
    pub fn values(&self, seed: u64) -> Vec<(String, Vec<usize>, Vec<f32>)> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut tensors = Vec::new();
        let mut add = |name: String, shape: &[usize], mean: f32, spread: f32| {
            let mut bell = || (0..3).map(|_| random.random_range(-1.0f32..1.0)).sum::<f32>();
            let values = (0..shape.iter().product()).map(|_| mean + spread * bell()).collect();
            tensors.push((name, shape.to_vec(), values));
        };
        let (d, wide, kv) = (self.hidden, self.intermediate, self.kv_heads * self.head_dim);
        add("model.embed_tokens.weight".into(), &[self.vocab, d], 0.0, 1.0);
        add("lm_head.weight".into(), &[self.vocab, d], 0.0, (d as f32).sqrt().recip());
        add("model.norm.weight".into(), &[d], 1.0, 0.2);
        for layer in 0..2 {
            for norm in ["input_layernorm", "post_attention_layernorm"] {
                add(format!("model.layers.{layer}.{norm}.weight"), &[d], 1.0, 0.2);
            }
            for (name, outputs, inputs) in [
                ("self_attn.q_proj", kv * self.group, d),
                ("self_attn.k_proj", kv, d),
                ("self_attn.v_proj", kv, d),
                ("self_attn.o_proj", d, kv * self.group),
                ("mlp.gate_proj", wide, d),
                ("mlp.up_proj", wide, d),
                ("mlp.down_proj", d, wide),
            ] {
                let spread = (inputs as f32).sqrt().recip();
                add(format!("model.layers.{layer}.{name}.weight"), &[outputs, inputs], 0.0, spread);
                if self.biases {
                    add(format!("model.layers.{layer}.{name}.bias"), &[outputs], 0.0, 0.2);
                }
            }
        }
        tensors
    }

    pub fn encode(&self, values: &[f32]) -> Vec<u8> {
        match self.dtype {
            Dtype::Bf16 => values.iter().flat_map(|&v| half::bf16::from_f32(v).to_le_bytes()).collect(),
            Dtype::F16 => values.iter().flat_map(|&v| half::f16::from_f32(v).to_le_bytes()).collect(),
            _ => bytemuck::cast_slice(values).to_vec(),
        }
    }

    pub fn tensors(&self, values: Vec<(String, Vec<usize>, Vec<f32>)>) -> HashMap<String, Tensor> {
        let tensor = |(name, shape, values): (String, Vec<usize>, Vec<f32>)| {
            let tensor = Tensor::from_bytes(&name, self.dtype, &shape, self.encode(&values)).unwrap();
            (name, tensor)
        };
        values.into_iter().map(tensor).collect()
    }

    pub fn build_from(&self, values: Vec<(String, Vec<usize>, Vec<f32>)>) -> BuiltModel {
        let mut weights = self.tensors(values);
        Llama32Flow::new(&Llama32Config::from_json(&self.config()).unwrap())
            .last_token_logits()
            .build(&mut weights)
            .unwrap()
    }

    pub fn build(&self, seed: u64) -> BuiltModel {
        self.build_from(self.values(seed))
    }
}
