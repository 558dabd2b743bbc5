//! Reads the small files of a model folder, which is untrusted, and replaces files safely.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use jiter::serde::JiterDeserializer;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{ensure, error};
use crate::{Error, Result};

/// Several times the largest real index or tokenizer.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// What a clone without Git LFS holds in place of each large file.
pub(crate) const LFS_POINTER: &str = "version https://git-lfs";

/// Opens a regular file and gives its length. Opening a pipe instead could wait for ever.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = path.metadata().map_err(|cause| Error::io(path, cause))?;
    ensure!(metadata.is_file(), InvalidModel, "{} is not a file", path.display());
    Ok((File::open(path).map_err(|cause| Error::io(path, cause))?, metadata.len()))
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let (mut file, length) = open(path)?;
    let name = path.display();
    ensure!(length <= MAX_TEXT_BYTES, InvalidModel, "{name} has {length} bytes; the limit is {MAX_TEXT_BYTES}");
    let mut text = String::new();
    file.read_to_string(&mut text).map_err(|cause| Error::io(path, cause))?;
    ensure!(!text.starts_with(LFS_POINTER), InvalidModel, "{name} is a Git LFS pointer; run `git lfs pull`");
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

/// Reads JSON as Python writes it. Only `jiter` reads `NaN` and `Infinity`, and only `serde_json` integers such as 10³⁰.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    let mut parser = JiterDeserializer::new(text.as_bytes()).with_allow_inf_nan();
    T::deserialize(&mut parser)
        .and_then(|value| parser.finish().map(|()| value))
        .or_else(|cause| serde_json::from_str(&text).map_err(|_| cause))
        .map_err(|cause| error!(InvalidModel, "{}: {}", path.display(), cause.description(text.as_bytes())))
}

/// [`read_json`] for a file that a folder may lack.
pub(crate) fn read_optional_json(path: &Path) -> Result<Value> {
    if is_listed(path) { read_json(path) } else { Ok(Value::Null) }
}

/// True also for a dangling link, as a half-downloaded hub snapshot has: reading it must fail, not be skipped.
pub(crate) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Writes a new file beside `path`, and moves it into place once it is on the disk. A symbolic link is followed.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::io(path, cause);
    let target = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(failed)?;
    let is_special = target.metadata().is_ok_and(|metadata| !metadata.is_file());
    ensure!(!is_special, InvalidArgument, "{} is not a file", path.display());
    let file = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target)).map_err(failed)?;
    write(file.as_file()).map_err(|error| error.context(path.display()))?;
    file.as_file().sync_all().map_err(failed)?;
    file.persist(&target).map(drop).map_err(|cause| failed(cause.error))
}

/// Reads settings out of parsed JSON; an error names the key.
pub(crate) fn settings<T: DeserializeOwned>(json: &Value) -> Result<T> {
    serde_path_to_error::deserialize(json).map_err(|cause| error!(InvalidModel, "{cause}"))
}
