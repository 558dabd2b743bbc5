//! Seeded fuzzing of what Tenon parses itself. Whatever a file holds, the result is a model that runs or an error of
//! the right kind: never a panic. `TENON_FUZZ_ROUNDS` makes it run longer.

use std::fs;
use std::path::Path;

use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tenon::{ErrorKind, ModelOptions, SequenceOptions, Weights};
use twox_hash::{XxHash3_64, XxHash3_128};

use crate::common::*;

const NAMES: [&str; 7] =
    ["llama32", "yarn", "qwen3-moe", "kimi-k3-nvfp4", "kimi-linear", "glm5-next-ct", "deepseek-v3"];

fn rounds() -> impl Iterator<Item = (u64, ChaCha8Rng)> {
    let count = std::env::var("TENON_FUZZ_ROUNDS").map_or(60, |count| count.parse().unwrap());
    (0..count).map(|seed| (seed, ChaCha8Rng::seed_from_u64(seed)))
}

/// Replaces one value anywhere in `value`, and says which.
fn mutate(value: &mut Value, random: &mut ChaCha8Rng) -> String {
    let mut children: Vec<(String, &mut Value)> = match value {
        Value::Object(map) => map.iter_mut().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(list) => list.iter_mut().enumerate().map(|(index, child)| (index.to_string(), child)).collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() && random.random_bool(0.95) {
        let holds_more = |index: &usize| children[*index].0 == "text_config" && random.random_bool(0.8);
        let index = (0..children.len()).find(holds_more).unwrap_or_else(|| random.random_range(0..children.len()));
        let (key, child) = children.swap_remove(index);
        return format!("/{key}{}", mutate(child, random));
    }
    let number = value.as_u64().unwrap_or(3);
    let numbers = [0, 1, number.saturating_sub(1), number.saturating_add(1), number / 2, number.saturating_mul(2)];
    let mut choices = Vec::from(numbers.map(Value::from));
    choices.extend([4096, 1 << 20, (1 << 31) - 1, 1 << 40, u64::MAX].map(Value::from));
    choices.extend([json!(-1), json!(1e-320), json!(1e300), json!(null), json!(value != &json!(true))]);
    choices.extend([json!(""), json!("../x"), json!("F32"), json!("U8"), json!("F8_E4M3"), json!([]), json!({})]);
    *value = choices.choose(random).unwrap().clone();
    format!(" = {value}")
}

#[track_caller]
fn survives(folder: &Path, seed: u64, what: &str) {
    let attempt = || {
        let weights = [Weights::Stored, Weights::Q4][seed as usize % 2];
        let options = ModelOptions { weights, ..Default::default() };
        engine().inspect(folder, options)?;
        let model = engine().load(folder, options)?;
        let mut sequence = model.sequence(SequenceOptions::default())?;
        sequence.prefill(&[0; 20])?;
        sequence.rewind(3)?;
        sequence.logits().map(drop)
    };
    let outcome = std::panic::catch_unwind(attempt).unwrap_or_else(|_| panic!("{what}: a panic"));
    assert!(!outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Internal), "{what}: {outcome:?}");
}

/// Tries each round's change on a fresh copy of the file.
fn fuzz(name: &str, file: &str, change: impl Fn(&[u8], &mut ChaCha8Rng) -> (Vec<u8>, String)) {
    let folder = copy_of(&[name]);
    let original = fs::read(folder.path().join(file)).unwrap();
    for (seed, mut random) in rounds() {
        let (bytes, what) = change(&original, &mut random);
        fs::write(folder.path().join(file), bytes).unwrap();
        survives(folder.path(), seed, &format!("{name}/{file}{what}"));
    }
}

fn change_json(bytes: &[u8], random: &mut ChaCha8Rng) -> (Vec<u8>, String) {
    let mut value = serde_json::from_slice(bytes).unwrap();
    let what = (0..random.random_range(1..3)).map(|_| mutate(&mut value, random)).collect();
    (value.to_string().into(), what)
}

#[test]
fn configs_and_indexes() {
    NAMES.into_iter().for_each(|name| fuzz(name, "config.json", change_json));
    fuzz("llama32", "model.safetensors.index.json", change_json);
}

#[test]
fn tensor_headers_and_scales() {
    for name in ["kimi-k3", "kimi-k3-nvfp4", "glm5-next-ct", "deepseek-v3"] {
        let files = fs::read_dir(fixture(name)).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let shard = files.filter(|file| file.starts_with("model") && file.ends_with("safetensors")).max().unwrap();
        fuzz(name, &shard, |bytes, random| {
            let (header, data) = bytes[8..].split_at(usize::from_le_bytes(*bytes.first_chunk().unwrap()));
            let (mut header, mut data) = (serde_json::from_slice::<Value>(header).unwrap(), data.to_vec());
            let names: Vec<_> = header.as_object().unwrap().keys().filter(|key| key.contains('.')).cloned().collect();
            let tensor = names.choose(random).unwrap();
            let (entry, kind) = (&mut header[tensor], random.random_range(0..5));
            let [start, end] = [0, 1].map(|side| entry["data_offsets"][side].as_u64().unwrap() as usize);
            // Most of these keep the file well-formed, so that they get past its own checks.
            match kind {
                0 => entry["shape"].as_array_mut().unwrap().reverse(),
                1 => entry["shape"].as_array_mut().unwrap().push(1.into()),
                2 => (entry["dtype"], entry["shape"]) = (json!(["U8", "F8_E4M3"].choose(random)), json!([end - start])),
                3 => data[start..end].fill(*[0, 0x7e, 0x7f, 0x80, 0xfe, 0xff].choose(random).unwrap()),
                _ => drop(mutate(entry, random)),
            }
            let header = header.to_string();
            ([&header.len().to_le_bytes(), header.as_bytes(), &data].concat(), format!(": {tensor}, change {kind}"))
        });
    }
}

#[test]
fn saved_states_whose_checksums_were_made_to_fit() {
    const HEADER: std::ops::Range<usize> = 16..104;
    for name in ["qwen2", "glm5-next-ct"] {
        let (model, mut original) = (engine().load(fixture(name), Default::default()).unwrap(), Vec::new());
        let mut sequence = model.sequence(SequenceOptions::default()).unwrap();
        sequence.prefill(&[1; 9]).unwrap();
        sequence.save(&mut original).unwrap();
        let mut accepted = 0;
        for (_, mut random) in rounds().chain(rounds().skip(1)) {
            let mut state = original[..original.len() - 16].to_vec();
            let places = if random.random_bool(0.7) { 48..112 + 4 * 9 } else { 48..state.len() - 8 };
            let word = *[0, 1, 8, 10, 64, 1 << 31, u32::MAX - 1, u32::MAX].choose(&mut random).unwrap();
            state[random.random_range(places) / 4 * 4..][..4].copy_from_slice(&u32::to_le_bytes(word));
            let checksum = XxHash3_64::oneshot(&state[HEADER]);
            state[HEADER.end..][..8].copy_from_slice(&checksum.to_le_bytes());
            state.extend(XxHash3_128::oneshot(&state).to_le_bytes());
            match model.restore(&state[..], SequenceOptions { max_tokens: 64 }) {
                Ok(mut sequence) => {
                    sequence.decode(1).and_then(|()| sequence.rewind(sequence.len() / 2)).unwrap();
                    accepted += 1;
                }
                Err(error) => {
                    assert!(matches!(error.kind(), ErrorKind::InvalidState | ErrorKind::ContextFull), "{error}")
                }
            }
        }
        assert!(accepted > 0);
    }
}
