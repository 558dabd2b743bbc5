//! The safetensors files of a Hugging Face folder.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use super::tensor::Source;
use super::{Dtype, Tensor, WeightLoader};
use crate::error::{bail, ensure, error};
use crate::{Error, Result, files};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

struct Entry {
    info: TensorInfo,
    source: Arc<Source>,
    data_start: u64,
    taken: bool,
}

/// The tensors of a model folder: one `model.safetensors`, or the shards that its index names.
pub struct Checkpoint {
    folder: PathBuf,
    entries: HashMap<String, Entry>,
    fp8_block: [usize; 2],
}

impl Checkpoint {
    /// Reads and checks the headers, and none of the weights.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut checkpoint =
            Self { folder: folder.into(), entries: HashMap::new(), fp8_block: super::scheme::fp8_block(folder)? };
        let (single, index) = (folder.join(SINGLE_FILE), folder.join(INDEX_FILE));
        if files::is_listed(&single) {
            checkpoint.add_shard(&single, |_| true)?;
            return Ok(checkpoint);
        }
        ensure!(files::is_listed(&index), Io, "{} has neither {SINGLE_FILE} nor {INDEX_FILE}", folder.display());
        let Index { weight_map } = files::read_json(&index)?;
        for shard in weight_map.values().collect::<BTreeSet<_>>() {
            let inside = Path::new(shard).components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir));
            ensure!(inside, InvalidModel, "{} names {shard}, which is outside the folder", index.display());
            checkpoint.add_shard(&folder.join(shard), |name| weight_map.get(name).is_none_or(|home| home == shard))?;
        }
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: &Path, belongs_here: impl Fn(&str) -> bool) -> Result<()> {
        let (mut file, length) = files::open(path)?;
        let (metadata, data_start) = read_header(&mut file, length).map_err(|error| error.context(path.display()))?;
        let source = Arc::new(Source::File(file, path.into()));
        for (name, info) in metadata.tensors() {
            if belongs_here(&name) {
                let entry = Entry { info: info.clone(), source: source.clone(), data_start, taken: false };
                self.entries.insert(name, entry);
            }
        }
        Ok(())
    }

    /// Fails if a tensor was neither taken nor is `ignored`: it would have changed the model's answer.
    pub(crate) fn expect_all_taken(&self, ignored: impl Fn(&str) -> bool) -> Result<()> {
        let left = self.entries.iter().filter(|(name, entry)| !entry.taken && !ignored(name));
        match left.map(|(name, _)| name).min() {
            Some(name) => {
                let folder = self.folder.display();
                bail!(InvalidModel, "{folder} holds tensor {name}, for which its config.json has no place")
            }
            None => Ok(()),
        }
    }
}

/// The header of a safetensors file, and where its data starts.
fn read_header(file: &mut impl Read, length: u64) -> Result<(Metadata, u64)> {
    let mut read = |bytes: &mut [u8]| file.read_exact(bytes).map_err(|cause| Error::new(crate::ErrorKind::Io, cause));
    ensure!(length >= 8, InvalidModel, "the file is cut short: it has {length} bytes");
    let mut prefix = [0; 8];
    read(&mut prefix)?;
    let is_pointer = files::LFS_POINTER.as_bytes().starts_with(&prefix);
    ensure!(!is_pointer, InvalidModel, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
    let header_bytes = u64::from_le_bytes(prefix);
    ensure!(header_bytes <= MAX_HEADER_BYTES, InvalidModel, "this is not a safetensors file");
    let data_start = 8 + header_bytes;
    ensure!(data_start <= length, InvalidModel, "the file is cut short inside its header: it has {length} bytes");
    let mut header = vec![0; header_bytes as usize];
    read(&mut header)?;
    // Deserialising also checks that the tensors tile the data and fit their shapes.
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|cause| error!(InvalidModel, "bad safetensors header: {cause}"))?;
    let needed = data_start.saturating_add(metadata.data_len() as u64);
    ensure!(length >= needed, InvalidModel, "the file is cut short: it has {length} of {needed} bytes");
    ensure!(length == needed, InvalidModel, "the file has {length} bytes, but its header describes {needed}");
    Ok((metadata, data_start))
}

impl WeightLoader for Checkpoint {
    fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn fp8_block(&self) -> [usize; 2] {
        self.fp8_block
    }

    fn tensor(&mut self, name: &str) -> Result<Tensor> {
        let Some(entry) = self.entries.get_mut(name) else {
            bail!(InvalidModel, "{} has no tensor {name}", self.folder.display());
        };
        let dtype = match entry.info.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            safetensors::Dtype::U8 => Dtype::U8,
            safetensors::Dtype::F8_E4M3 => Dtype::E4M3,
            safetensors::Dtype::F8_E8M0 => Dtype::E8M0,
            other => bail!(Unsupported, "tensor {name} is {other}; BF16, F16, F32, FP8, NVFP4 and MXFP4 are supported"),
        };
        entry.taken = true;
        Ok(Tensor {
            name: name.into(),
            dtype,
            shape: entry.info.shape.clone(),
            source: entry.source.clone(),
            offset: entry.data_start + entry.info.data_offsets.0 as u64,
        })
    }
}
