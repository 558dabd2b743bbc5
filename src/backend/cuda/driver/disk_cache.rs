//! Keeps compiled kernels between runs. It is only a shortcut: whatever goes wrong with it, the kernel is compiled.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::Result;

/// A folder of entries, each a checksum and then the contents.
pub(super) struct DiskCache(PathBuf);

impl DiskCache {
    /// The folder that `TENON_CUDA_CACHE` names, none if that is empty, and otherwise one in the user's cache.
    pub fn from_environment() -> Option<Self> {
        if let Some(folder) = env::var_os("TENON_CUDA_CACHE") {
            return (!folder.is_empty()).then(|| Self(folder.into()));
        }
        let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let caches = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
        Some(Self(caches.join("tenon/cuda")))
    }

    /// `key` is everything that the result of `make` depends on.
    pub fn get_or_make<'a>(
        &self,
        key: impl IntoIterator<Item = &'a str>,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let path = self.0.join(digest(key));
        if let Some(contents) = read(&path) {
            return Ok(contents);
        }
        let contents = make()?;
        let _ = self.publish(&path, &contents);
        Ok(contents)
    }

    /// By renaming, so that other processes see all of an entry or none.
    fn publish(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let mut file = NamedTempFile::new_in(&self.0)?;
        file.write_all(&[&Sha256::digest(contents)[..], contents].concat())?;
        file.persist(path)?;
        Ok(())
    }
}

/// A file name that stands for these texts.
fn digest<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let hash = texts.into_iter().fold(Sha256::new(), |hash, text| hash.chain_update(text).chain_update([0]));
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (checksum, contents) = entry.split_first_chunk::<32>()?;
    (Sha256::digest(contents)[..] == *checksum).then(|| contents.to_vec())
}
