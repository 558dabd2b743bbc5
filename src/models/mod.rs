//! Model families, each a short flow over shared blocks.

mod decoder;
mod deepseek;
mod glm;
mod kimi;
mod limits;
mod llama;
mod qwen;
mod rope;

use std::path::Path;

pub use decoder::{ExpertWeights, MlaConfig, MlaWeights};
pub use llama::{Llama32Config, Llama32Flow};
pub use rope::{RopeConfig, RopeScaling};
use serde_json::Value;

use crate::error::{bail, ensure};
use crate::flow::{BuiltModel, FlowConfig, ModelConfig, ModelFlow};
use crate::weights::Checkpoint;
use crate::{Error, Result, files};

/// Parses `config.json` of a model folder with `parse`; an error names the file.
fn read_config<T>(folder: &Path, parse: impl FnOnce(&Value) -> Result<T>) -> Result<T> {
    let is_folder = folder.metadata().map_err(|cause| Error::io(folder, cause))?.is_dir();
    let name = folder.display();
    ensure!(is_folder, InvalidArgument, "{name} is a file; a model is a folder with config.json and safetensors files");
    let path = folder.join("config.json");
    parse(&files::read_json(&path)?).map_err(|error| error.context(path.display()))
}

/// Tensors that change no result here: rotary frequencies, which old exports saved and transformers also recomputes,
/// and the scales of activations and caches that other engines quantise.
const UNUSED_ENDINGS: [&str; 5] =
    [".rotary_emb.inv_freq", ".input_scale", ".input_global_scale", ".k_scale", ".v_scale"];

impl ModelConfig {
    /// Reads `config.json` in a model folder, of any family.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        read_config(folder.as_ref(), Self::from_json)
    }

    /// Takes the settings from a parsed `config.json`.
    pub fn from_json(config: &Value) -> Result<Self> {
        let text = config.get("text_config").filter(|text| !text.is_null()).unwrap_or(config);
        match config["model_type"].as_str() {
            Some("llama") => Llama32Config::from_json(config)?.model_config(),
            Some("qwen2") => qwen::qwen2(config),
            Some("qwen3") => qwen::qwen3(config),
            Some("qwen3_moe") => qwen::qwen3_moe(config),
            Some("kimi_k3" | "kimi_linear") => kimi::config(text),
            Some("glm5_next" | "glm5_next_text") => glm::config(text),
            Some("deepseek_v3" | "kimi_k2") => deepseek::config(config),
            Some(other) => bail!(
                Unsupported,
                "model_type \"{other}\" is not supported; Tenon runs llama, qwen2, qwen3, qwen3_moe, kimi_k3, \
                 kimi_linear, glm5_next, deepseek_v3 and kimi_k2"
            ),
            None => bail!(InvalidModel, "model_type is missing"),
        }
    }
}

impl ModelFlow {
    /// The stock flow of whichever family a parsed `config.json` describes.
    pub fn from_json(config: &Value) -> Result<Self> {
        Self::stock(&ModelConfig::from_json(config)?)
    }
}

/// The `model_type` of a folder.
pub(crate) fn family(folder: &Path) -> Result<String> {
    read_config(folder, |config| files::settings(&config["model_type"]))
}

/// Builds the model in a Hugging Face folder with its family's stock flow.
pub(crate) fn build(folder: &Path) -> Result<BuiltModel> {
    let flow = read_config(folder, ModelFlow::from_json)?;
    let mut checkpoint = Checkpoint::open(folder)?;
    let built = flow.build(&mut checkpoint)?;
    checkpoint.expect_all_taken(|name| {
        UNUSED_ENDINGS.iter().any(|end| name.ends_with(end)) || flow.config().architecture.is_foreign(name)
    })?;
    Ok(built)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ModelOptions, Precision, Weights};

    #[test]
    fn quantising_spares_routers_gates_and_what_is_already_quantised() {
        let built = build(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/glm5-next-ct"))).unwrap();
        for (ending, weights, precision) in [
            ("o_proj.weight", Weights::Q4, Precision::Fast),
            ("shared_experts.down_proj.weight", Weights::Q4, Precision::Fast),
            ("experts.3.down_proj.weight", Weights::Stored, Precision::Fast),
            ("g_b_proj.weight", Weights::Stored, Precision::Fast),
            ("mlp.gate.weight", Weights::Stored, Precision::Exact),
            ("hc_ffn_fn", Weights::Stored, Precision::Exact),
        ] {
            let matrix = built.plan().matrices.iter().find(|matrix| matrix.parts[0].name().ends_with(ending)).unwrap();
            let options = matrix.options(ModelOptions { weights: Weights::Q4, ..Default::default() });
            assert_eq!((options.weights, options.precision), (weights, precision), "{ending}");
        }
    }
}
