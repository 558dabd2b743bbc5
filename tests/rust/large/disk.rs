//! Experts read from the disk.

use std::fs::File;
use std::path::Path;

use safetensors::tensor::TensorView;
use tenon::{Device, Engine, EngineOptions, ErrorKind, Flow, FlowStage, Model, ModelOptions, Weights};

use super::group::on_ranks;
use super::ranks::ONE_THREAD;
use crate::common::generated::{Family, Generated, VOCAB};
use crate::common::*;

const GLM: &str = "glm5-next-nvfp4";

fn within(memory_bytes: usize) -> Engine {
    Engine::new(EngineOptions { memory_bytes, ..Default::default() }).unwrap()
}

/// With a cache of one expert, and room for `share` of the others.
fn load_with_share(folder: &Path, options: ModelOptions, share: f64) -> Model {
    let found = engine().inspect(folder, options).unwrap();
    let budget =
        found.least_weight_bytes + ((found.weight_bytes.total - found.least_weight_bytes) as f64 * share) as usize;
    let model = within(budget).load(folder, options).unwrap();
    assert!(model.weight_bytes().total <= budget && model.expert_cache().is_some());
    assert_eq!(model.weight_bytes().per_step, found.weight_bytes.per_step);
    model
}

#[test]
fn every_family_gives_the_same_bits_as_in_memory_under_all_options() {
    for name in EXPERT_CHECKPOINTS {
        let tokens = expected(name).tokens;
        for (options, share) in all_options().zip([0.0, 0.4, 0.4, 0.0, 0.9, 0.2]) {
            let in_memory = engine().load(fixture(name), options).unwrap();
            assert_eq!(in_memory.expert_cache(), None);
            let (wanted, model) =
                (logits_by_prefill(&in_memory, &tokens), load_with_share(&fixture(name), options, share));
            assert_eq!(logits_by_decode(&model, &tokens[..8]), wanted[..8], "{name}, {options:?}");
            assert_eq!(logits_by_prefill(&model, &tokens), wanted, "{name}, {options:?}");
            let cache = model.expert_cache().unwrap();
            assert!(cache.reads > cache.slots as u64 && if share == 0.0 { cache.slots == 1 } else { cache.hits > 0 });
        }
    }
}

/// Each expert draws its own format, so a slot is reused for all of them.
#[test]
fn experts_of_mixed_formats_and_odd_sizes_share_the_slots() {
    let tokens = random_tokens(5, 40, VOCAB);
    let families = [Family::Kimi, Family::Glm, Family::Deepseek].into_iter().cycle();
    for ((seed, family), options) in (0..).zip(families).zip(all_options().chain(all_options())) {
        let built = Generated::new(family, seed, true).build();
        let in_memory = engine().load_built(built.clone(), options).unwrap();
        let model = within(in_memory.weight_bytes().total - 1).load_built(built, options).unwrap();
        assert_eq!(logits_by_prefill(&model, &tokens), logits_by_prefill(&in_memory, &tokens), "{seed}");
        assert!(model.expert_cache().unwrap().reads > 0);
    }
}

#[test]
fn the_reference_and_ranks_read_from_the_disk_too() {
    let Expected { tokens, logits, .. } = expected(GLM);
    for device in [Device::Cpu, Device::Reference] {
        on_ranks(2, |member| {
            let options = EngineOptions { device, ..ONE_THREAD };
            let total = member.engine(options).load(fixture(GLM), EXACT).unwrap().weight_bytes().total;
            let engine = member.engine(EngineOptions { memory_bytes: total - member.rank, ..options });
            let model = engine.load(fixture(GLM), EXACT).unwrap();
            assert_eq!(model.plan().to_string().contains("from the disk"), member.rank == 1);
            assert!(worst_error(&logits_by_prefill(&model, &tokens), &logits) < 1e-4);
        });
    }
}

#[test]
fn a_file_that_shrinks_is_an_error_that_changes_nothing() {
    let (folder, tokens) = (copy_of(&[GLM]), expected(GLM).tokens);
    let wanted = logits_by_prefill(&engine().load(&folder, EXACT).unwrap(), &tokens);
    let mut sequence = load_with_share(folder.path(), EXACT, 0.3).sequence(Default::default()).unwrap();
    sequence.prefill(&tokens[..3]).unwrap();
    let shard = "model-00002-of-00002.safetensors";
    let file = File::options().write(true).open(folder.path().join(shard)).unwrap();
    for length in [file.metadata().unwrap().len() / 2, 0] {
        file.set_len(length).unwrap();
        assert_fails(sequence.prefill(&tokens[3..]), ErrorKind::Io, &[shard, ".experts.", "has shrunk"]);
        assert_eq!(sequence.logits().unwrap()[..], wanted[2]);
    }
    std::fs::copy(fixture(GLM).join(shard), folder.path().join(shard)).unwrap();
    sequence.prefill(&tokens[3..]).unwrap();
    assert_eq!(sequence.logits().unwrap()[..], wanted[tokens.len() - 1]);
}

#[test]
fn flows_share_the_cache_and_states_do_not_depend_on_it() {
    let (tokens, options) = (expected("deepseek-v3").tokens, ModelOptions { weights: Weights::Q8, ..EXACT });
    let in_memory = engine().load(fixture("deepseek-v3"), options).unwrap();
    let model = load_with_share(&fixture("deepseek-v3"), options, 0.5);
    let twice = Flow::new(model.config()).last_token_logits().after_layers([FlowStage::layer(1)]).assemble().unwrap();
    let before = model.expert_cache().unwrap();
    let [derived, wanted] =
        [&model, &in_memory].map(|model| logits_by_prefill(&model.with_flow(&twice).unwrap(), &tokens));
    assert!(derived == wanted && model.expert_cache().unwrap().reads > before.reads);

    let save = |model: &Model| {
        let (mut sequence, mut bytes) = (model.sequence(Default::default()).unwrap(), Vec::new());
        sequence.prefill(&tokens[..2]).unwrap();
        sequence.save(&mut bytes).unwrap();
        bytes
    };
    assert!(save(&model) == save(&load_with_share(&fixture("deepseek-v3"), options, 0.0)));
    let restored =
        |from, to: &Model| to.restore(&save(from)[..], Default::default()).unwrap().logits().unwrap().to_vec();
    assert_eq!(restored(&model, &in_memory), restored(&in_memory, &model));
}

#[test]
fn what_cannot_fit_is_refused_before_anything_is_read() {
    for name in [GLM, "llama32"] {
        let least =
            |weights| engine().inspect(fixture(name), ModelOptions { weights, ..EXACT }).unwrap().least_weight_bytes;
        let (stored, q4) = (least(Weights::Stored), least(Weights::Q4));
        let refused = within(q4).load_with_progress(fixture(name), EXACT, &mut |_| panic!("a matrix was read"));
        let causes =
            [&format!("need {stored} bytes"), &format!("Q4 they need {q4} bytes"), "which fits", "`memory_bytes`"];
        assert_fails(refused, ErrorKind::OutOfMemory, &causes);
        assert_fails(within(stored - 1).load(fixture(name), EXACT), ErrorKind::OutOfMemory, &[]);
        assert_eq!(within(stored).load(fixture(name), EXACT).unwrap().weight_bytes().total, stored);
    }
}

#[test]
fn the_index_decides_between_shards_that_hold_the_same_tensor() {
    let (folder, tokens) = (copy_of(&["llama32"]), expected("llama32").tokens);
    let wanted = logits_by_prefill(&engine().load(&folder, EXACT).unwrap(), &tokens);
    let index = folder.path().join("model.safetensors.index.json");
    let hidden = read_json(folder.path().join("config.json"))["hidden_size"].as_u64().unwrap() as usize;
    let zeros = vec![0; 4 * hidden];
    for shard in ["first.safetensors", "the-last.safetensors"] {
        let view = |name| (name, TensorView::new(safetensors::Dtype::F32, vec![hidden], &zeros).unwrap());
        let tensors = [view("model.norm.weight"), view("model.rotary_emb.inv_freq")];
        safetensors::serialize_to_file(tensors, None, &folder.path().join(shard)).unwrap();
        edit_json(&index, |index| index["weight_map"]["model.rotary_emb.inv_freq"] = shard.into());
        assert_eq!(logits_by_prefill(&engine().load(&folder, EXACT).unwrap(), &tokens), wanted);
    }
}

#[test]
fn the_command_line_takes_a_budget() {
    let tenon = |command: &str, budget: &str| {
        let mut program = std::process::Command::new(env!("CARGO_BIN_EXE_tenon"));
        let output = program.arg(command).arg(fixture(GLM)).args(["--memory-bytes", budget]).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let least = engine().inspect(fixture(GLM), Default::default()).unwrap().least_weight_bytes.to_string();
    assert!(tenon("inspect", "1.5GiB").contains("1.50 GiB: it fits"));
    assert!(tenon("inspect", &least).contains("read from the disk"));
    assert!(tenon("inspect", "20kB").contains("too little"));
    assert!(tenon("bench", "20kB").contains(&format!("need {least} bytes")));
    assert!(tenon("inspect", "plenty").contains("invalid value"));
}
