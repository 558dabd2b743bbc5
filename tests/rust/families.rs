//! Kimi K3, Kimi-Linear, GLM-5-Next and DeepSeek-V3 against their makers' logits, and their damaged folders.

use crate::common::*;
use serde_json::json;
use tenon::ErrorKind::{InvalidModel, Unsupported};
use tenon::{Checkpoint, Dtype, ExpertWeights, FormatUse, MlaConfig, MlaWeights, ModelOptions};

#[test]
fn glm_is_read_as_transformers_saves_it_and_ends_at_its_nested_tokens() {
    let folder = copy_of(&["glm5-next-nvfp4"]);
    edit_json(folder.path().join("config.json"), |config| {
        let text = config["text_config"].as_object_mut().unwrap();
        text.remove("linear_attn_config");
        text.extend([("linear_num_heads".into(), json!(2)), ("linear_head_dim".into(), json!(32))]);
        text["layer_types"][1] = json!("indexed_attention");
        text["layer_types"][3] = json!("full_attention");
    });
    let (model, case) = (engine().load(folder.path(), EXACT).unwrap(), expected("glm5-next-nvfp4"));
    assert!(worst_error(&logits_by_prefill(&model, &case.tokens), &case.logits) < 1e-4);
    assert_eq!([245, 246, 248].map(|token| model.is_end_token(token)), [false, true, true]);
}

#[test]
fn settings_that_cannot_be_honoured_are_named() {
    let huge = json!(1u64 << 60);
    for (name, pointer, value, kind, cause) in [
        ("kimi-k3", "/text_config/mla_use_nope", json!(false), Unsupported, "mla_use_nope"),
        ("kimi-k3", "/text_config/hidden_act", json!("gelu"), Unsupported, "gelu"),
        ("kimi-k3", "/text_config/attn_res_block_size", json!(0), InvalidModel, "attn_res_block_size"),
        ("kimi-k3", "/text_config/latent_moe_use_norm", json!(false), InvalidModel, "routed_expert_norm.weight"),
        ("kimi-k3", "/text_config/linear_attn_config/kda_layers", json!([0]), InvalidModel, "kda_layers"),
        ("kimi-k3", "/text_config/linear_attn_config/head_dim", huge.clone(), InvalidModel, "head_dim"),
        ("kimi-k3", "/text_config/num_experts_per_token", json!(9), InvalidModel, "experts per token"),
        ("kimi-k3", "/text_config/quantization_config/format", json!("pack-quantized"), Unsupported, "pack-quantized"),
        ("kimi-k3-nvfp4", "/quantization_config/quant_algo", json!("NVFP4_AWQ"), Unsupported, "NVFP4_AWQ"),
        ("kimi-linear", "/num_hidden_layers", json!(4), InvalidModel, "model.layers.4."),
        ("glm5-next-ct", "/text_config/qk_rope_head_dim", json!(16), Unsupported, "qk_rope_head_dim"),
        ("glm5-next-ct", "/text_config/index_topk", json!(18), InvalidModel, "index_kpool"),
        ("glm5-next-ct", "/text_config/indexer_types/3", json!("shared"), Unsupported, "shared"),
        ("glm5-next-ct", "/text_config/hc_mult", huge.clone(), InvalidModel, "hc_mult"),
        ("glm5-next-ct", "/quantization_config/transform_config", json!({"a": 1}), Unsupported, "transform_config"),
        ("deepseek-v3", "/scoring_func", json!("softmax"), Unsupported, "scoring_func"),
        ("deepseek-v3", "/n_group", json!(3), InvalidModel, "equal groups"),
        ("deepseek-v3", "/qk_rope_head_dim", huge, InvalidModel, "qk_rope_head_dim"),
        ("deepseek-v3", "/quantization_config/weight_block_size", json!([64, 128]), InvalidModel, "weight_scale_inv"),
    ] {
        let folder = copy_of(&[name]);
        edit_json(folder.path().join("config.json"), |config| *config.pointer_mut(pointer).unwrap() = value);
        assert_fails(engine().load(folder.path(), EXACT), kind, &[cause]);
    }
}

/// A copy of a fixture in which `tensor` starts with `bytes`, or without them has lost its name.
fn damaged(name: &str, tensor: &str, bytes: Option<&[u8]>) -> tempfile::TempDir {
    let folder = copy_of(&[name]);
    let index = read_json(folder.path().join("model.safetensors.index.json"));
    let path = folder.path().join(index["weight_map"][tensor].as_str().unwrap());
    let mut file = std::fs::read(&path).unwrap();
    let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    let quoted = format!("\"{tensor}\"");
    let (at, bytes) = match bytes {
        Some(bytes) => (8 + header_bytes + header.info(tensor).unwrap().data_offsets.0, bytes),
        None => (file.windows(quoted.len()).position(|window| window == quoted.as_bytes()).unwrap() + 1, &b"?"[..]),
    };
    file[at..][..bytes.len()].copy_from_slice(bytes);
    std::fs::write(path, file).unwrap();
    folder
}

#[test]
fn a_missing_or_bad_scale_is_named() {
    let (kimi, glm) = (
        "language_model.model.layers.1.block_sparse_moe.experts.2.w2",
        "model.language_model.layers.2.mlp.experts.1.up_proj",
    );
    let deepseek = "model.layers.1.self_attn.kv_b_proj";
    let (nan, zero) = (f32::NAN.to_le_bytes(), [0; 4]);
    let cases: [(_, _, _, &[u8]); 8] = [
        ("kimi-k3", kimi, "weight_scale", &[255]),
        ("kimi-k3-nvfp4", kimi, "weight_scale_2", &nan),
        ("glm5-next-nvfp4", glm, "weight_scale", &[0x7f]),
        ("glm5-next-nvfp4", glm, "weight_scale", &[0xb8]),
        ("glm5-next-nvfp4", glm, "weight_scale_2", &zero),
        ("glm5-next-ct", glm, "weight_global_scale", &zero),
        ("deepseek-v3", deepseek, "weight_scale_inv", &nan),
        ("deepseek-v3", "model.layers.0.mlp.up_proj", "weight", &[0xff]),
    ];
    for (name, module, leaf, bytes) in cases {
        let tensor = format!("{module}.{leaf}");
        let (bad, missing) = (damaged(name, &tensor, Some(bytes)), damaged(name, &tensor, None));
        for (engine, options) in [(engine(), EXACT), (engine(), ModelOptions::default()), (reference(), EXACT)] {
            assert_fails(engine.load(bad.path(), options), InvalidModel, &[&tensor]);
            assert_fails(
                engine.load(missing.path(), options),
                InvalidModel,
                &["no tensor", tensor.trim_end_matches("_inv")],
            );
        }
    }
}

#[test]
fn weights_can_be_taken_a_block_at_a_time() {
    let mut glm = Checkpoint::open(fixture("glm5-next-nvfp4")).unwrap();
    let expert = ExpertWeights::load(&mut glm, "model.language_model.layers.2.mlp.experts.0", 96, 64).unwrap();
    assert_eq!((expert.down_proj.dtype(), expert.down_proj.shape()), (Dtype::Nvfp4, &[96, 64][..]));
    assert_ne!(expert.gate_proj.global_scale().unwrap(), expert.up_proj.global_scale().unwrap());

    let config: MlaConfig =
        serde_json::from_value(read_json(fixture("kimi-k3/config.json"))["text_config"].take()).unwrap();
    let mut kimi = Checkpoint::open(fixture("kimi-k3")).unwrap();
    let attention = MlaWeights::load(&mut kimi, "language_model.model.layers.3.self_attn", &config).unwrap();
    assert_eq!((attention.kv_b.shape(), attention.g_proj.unwrap().shape()), (&[192, 32][..], &[64, 96][..]));
}

#[test]
fn inspection_gives_what_loading_would() {
    for name in EXPERT_CHECKPOINTS.into_iter().chain(["llama32"]) {
        for options in all_options() {
            let (found, model) =
                (engine().inspect(fixture(name), options).unwrap(), engine().load(fixture(name), options).unwrap());
            assert_eq!((found.weight_bytes, found.context_length), (model.weight_bytes(), model.context_length()));
        }
    }
    let found = engine().inspect(fixture("glm5-next-ct"), ModelOptions::default()).unwrap();
    assert_eq!(found.family, "glm5_next");
    // Three layers of eight experts with three matrices.
    assert!(found.formats.contains(&FormatUse { dtype: Dtype::Nvfp4, weights: 3 * 8 * 3 * 64 * 96 }));
    // Two layers keep a latent of 32 for each token and a key of 32 for every four, in half precision.
    assert_eq!(found.cache_bytes_per_token, 2 * (32 + 32 / 4) * 2);

    let unread = damaged("deepseek-v3", "model.layers.0.mlp.up_proj.weight", Some(&[0xff]));
    assert_eq!(engine().inspect(unread.path(), EXACT).unwrap().formats[0].dtype, Dtype::Fp8);
}
