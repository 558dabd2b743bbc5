//! What a folder announces about its quantisation. It serves only to refuse unknown schemes, and for FP8's block size.

use std::path::Path;

use serde_json::Value;

use crate::error::{bail, ensure};
use crate::{Result, files};

pub(super) const USUAL_FP8_BLOCK: [usize; 2] = [128, 128];

const METHODS: &[&str] = &["fp8", "modelopt", "modelopt_mixed", "compressed-tensors"];
const ALGORITHMS: &[&str] =
    &["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION"];
const FORMATS: &[&str] =
    &["nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized", "mixed-precision", "dense"];

/// Checks the folder's scheme, and gives the rows and columns that share a scale in its block-FP8 matrices.
pub(super) fn fp8_block(folder: &Path) -> Result<[usize; 2]> {
    let mut block = None;
    let (config_path, modelopt_path) = (folder.join("config.json"), folder.join("hf_quant_config.json"));
    let (config, modelopt) = (files::read_optional_json(&config_path)?, files::read_optional_json(&modelopt_path)?);
    for scheme in [&config["quantization_config"], &config["text_config"]["quantization_config"]] {
        check(scheme, &mut block).map_err(|e| e.context("quantization_config").context(config_path.display()))?;
    }
    check(&modelopt["quantization"], &mut block).map_err(|error| error.context(modelopt_path.display()))?;
    Ok(block.unwrap_or(USUAL_FP8_BLOCK))
}

fn check(scheme: &Value, block: &mut Option<[usize; 2]>) -> Result<()> {
    let members = |key: &str| scheme[key].as_object().into_iter().flatten();
    one_of(scheme, "quant_method", METHODS)?;
    one_of(scheme, "quant_algo", ALGORITHMS)?;
    one_of(scheme, "format", FORMATS)?;
    for key in ["transform_config", "sparsity_config"] {
        ensure!(members(key).next().is_none(), Unsupported, "{key} is not supported");
    }
    for (module, layer) in members("quantized_layers") {
        one_of(layer, "quant_algo", ALGORITHMS).map_err(|error| error.context(module))?;
    }
    let mut blocks = vec![&scheme["weight_block_size"]];
    for (name, group) in members("config_groups") {
        one_of(group, "format", FORMATS).map_err(|error| error.context(name))?;
        one_of(&group["weights"], "type", &["float"]).map_err(|error| error.context(name))?;
        blocks.push(&group["weights"]["block_structure"]);
    }
    for given in blocks.into_iter().filter(|given| !given.is_null()) {
        let [rows, columns]: [usize; 2] = files::settings(given).map_err(|error| error.context("the block size"))?;
        let fits = rows > 0 && columns > 0 && columns.is_multiple_of(USUAL_FP8_BLOCK[1]);
        ensure!(fits, Unsupported, "blocks of {given} are not supported: their width must be a multiple of 128");
        ensure!(*block.get_or_insert([rows, columns]) == [rows, columns], Unsupported, "blocks differ in size");
    }
    Ok(())
}

fn one_of(table: &Value, key: &str, known: &[&str]) -> Result<()> {
    match &table[key] {
        Value::Null => Ok(()),
        Value::String(name) if known.contains(&name.as_str()) => Ok(()),
        other => bail!(Unsupported, "{key} {other} is not supported; {} are", known.join(", ")),
    }
}
