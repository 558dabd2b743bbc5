//! Model families, each a short flow over shared blocks.

mod blocks;
mod limits;
mod llama;
mod rope;

use std::path::Path;

pub use llama::{Llama32Config, Llama32Flow};
pub use rope::{RopeConfig, RopeScaling};
use serde_json::Value;

use crate::error::{bail, ensure};
use crate::flow::BuiltModel;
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

/// Builds the model in a Hugging Face folder with its family's stock flow.
pub(crate) fn build(folder: &Path) -> Result<BuiltModel> {
    let flow = read_config(folder, |config| match config["model_type"].as_str() {
        Some("llama") => Ok(Llama32Flow::new(&Llama32Config::from_json(config)?).assemble()?),
        Some(other) => bail!(Unsupported, "model_type \"{other}\" is not supported; Tenon runs \"llama\""),
        None => bail!(InvalidModel, "model_type is missing"),
    })?;
    let mut checkpoint = Checkpoint::open(folder)?;
    let built = flow.build(&mut checkpoint)?;
    // Old exports saved the rotary frequencies, which transformers also recomputes.
    checkpoint.expect_all_taken(|name| name.ends_with(".rotary_emb.inv_freq"))?;
    Ok(built)
}
