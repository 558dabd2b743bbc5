//! A real model, SmolLM2-135M-Instruct, through the library and the command line.

use std::process::{Command, Output};

use crate::common::*;
use serde_json::Value;

const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn tenon(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_tenon")).args(arguments).output().unwrap()
}

fn printed(arguments: &[&str]) -> String {
    let output = tenon(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn exact_logits_are_within_1e4_of_transformers_at_every_position() {
    let (model, case) = (engine().load(smollm(), EXACT).unwrap(), expected("smollm2-135m"));
    let pick = |row: Vec<f32>| case.ids.iter().flatten().map(|&id| row[id as usize]).collect();
    let logits: Vec<_> = logits_by_prefill(&model, &case.tokens).into_iter().map(pick).collect();
    let error = worst_error(&logits, &case.logits);
    assert!(error < 1e-4, "{error}");
}

#[test]
fn run_prints_the_greedy_answer_of_transformers_and_its_speed() {
    let cases = read_json(fixture("smollm2-135m").join("expected.json"));
    for precision in ["exact", "fast"] {
        let output = tenon(&["run", NAME, "Why is the sky blue?", "--max-tokens", "64", "--precision", precision]);
        assert_eq!(
            String::from_utf8(output.stdout).unwrap(),
            format!("{}\n", cases["chats"][0]["answer"].as_str().unwrap())
        );
        assert!(String::from_utf8(output.stderr).unwrap().contains("tokens/s"));
    }
}

#[test]
fn a_seed_gives_the_same_text_on_any_number_of_threads() {
    let story = |seed, threads| {
        let settings =
            ["--weights", "q4", "--temperature", "1", "--max-tokens", "30", "--seed", seed, "--threads", threads];
        printed(&[&["run", NAME, "Tell me a story."], &settings[..]].concat())
    };
    assert_eq!(story("1", "1"), story("1", "8"));
    assert_ne!(story("1", "1"), story("2", "1"));
}

/// The bounds are llama.cpp's on this model and text: see `docs/quality.md`.
#[test]
fn formats_keep_their_quality_budgets() {
    let text = fixture("prose.txt");
    for (weights, most_kl, most_bytes) in [("stored", 0.0007, 270e6), ("q8", 0.0042, 144.8e6), ("q4", 0.153, 92e6)] {
        let report: Value =
            serde_json::from_str(&printed(&["eval", NAME, text.to_str().unwrap(), "--weights", weights, "--json"]))
                .unwrap();
        assert_eq!(report["tokens_scored"], 4 * 255);
        assert!((1e-9..most_kl).contains(&report["mean_kl"].as_f64().unwrap()), "{weights}: {report}");
        assert!(report["weight_bytes"].as_f64().unwrap() < most_bytes, "{weights}: {report}");
    }
}

#[test]
fn bench_counts_each_operations_bytes() {
    let sizes = ["--weights", "q4", "--prefill", "0", "--decode", "3", "--repeat", "1", "--operations", "--json"];
    let report: Value = serde_json::from_str(&printed(&[&["bench", NAME], &sizes[..]].concat())).unwrap();
    let operations = report["results"][0]["operations"].as_array().unwrap();
    let total = |rate: &str| -> f64 {
        operations.iter().map(|each| each[rate].as_f64().unwrap() * each["seconds"].as_f64().unwrap()).sum()
    };
    assert!(operations.iter().any(|each| each["name"] == "attention"));
    assert_eq!((total("bytes_per_second") / 3.0).round(), report["weight_bytes"].as_f64().unwrap());
    // The model has 134,515,008 parameters, of which its 61 norms have 576 each.
    assert_eq!((total("operations_per_second") / 6.0).round(), f64::from(134_515_008 - 61 * 576));
    assert!(report["ceilings"]["bytes_per_second"].as_f64().unwrap() > 0.0);
}

#[test]
fn bench_reports_every_case() {
    let folder = fixture("llama32");
    let cases = ["--prefill", "5,9", "--decode", "4", "--depth", "0,70", "--batch", "1,3", "--repeat", "2", "--json"];
    let report: Value =
        serde_json::from_str(&printed(&[&["bench", folder.to_str().unwrap()], &cases[..]].concat())).unwrap();
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 8);
    for result in results {
        let seconds: f64 = result["seconds"].as_array().unwrap().iter().map(|s| s.as_f64().unwrap()).sum();
        let tokens = 2.0 * result["tokens"].as_f64().unwrap() * result["batch"].as_f64().unwrap();
        assert!((result["tokens_per_second"].as_f64().unwrap() * seconds / tokens - 1.0).abs() < 1e-9);
        assert_eq!(result["bytes_per_second"].is_number(), result["work"] == "decode");
    }
}

#[test]
fn mistakes_end_with_one_clear_line() {
    let folder = fixture("llama32");
    let folder = folder.to_str().unwrap();
    let cases: [(&[&str], &str); 5] = [
        (&["run", "./no/such/folder", "hi"], "neither a folder nor a hub name"),
        (&["run", folder, "hi"], "tokenizer.json"),
        (&["run", NAME, "hi", "--temperature", "-1"], "temperature"),
        (&["bench", folder, "--prefill", "5000"], "context of 4096"),
        (&["eval", NAME, "/no/such/text"], "/no/such/text"),
    ];
    for (arguments, cause) in cases {
        let Output { status, stdout, stderr } = tenon(arguments);
        let message = String::from_utf8(stderr).unwrap();
        assert!(status.code() == Some(1) && stdout.is_empty() && message.contains(cause), "{message}");
        assert_eq!(message.lines().count(), 1, "{message}");
    }
}
