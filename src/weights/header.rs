//! The header of a safetensors file.
//!
//! The safetensors crate describes each tensor, but its own reader of whole headers copies every name three times,
//! which takes seconds for half a million tensors.

use std::fmt;
use std::io::Read;

use safetensors::tensor::TensorInfo;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result, files};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) struct Header {
    /// In the order of their data.
    pub tensors: Vec<(String, TensorInfo)>,
    pub data_start: u64,
}

impl Header {
    /// Checks that the tensors fit their shapes, and fill the `length` of the file without gaps.
    pub fn read(file: &mut impl Read, length: u64) -> Result<Self> {
        let mut read = |bytes: &mut [u8]| file.read_exact(bytes).map_err(|cause| Error::new(ErrorKind::Io, cause));
        ensure!(length >= 8, InvalidModel, "the file is cut short: it has {length} bytes");
        let mut prefix = [0; 8];
        read(&mut prefix)?;
        let is_pointer = files::LFS_POINTER.as_bytes().starts_with(&prefix);
        ensure!(!is_pointer, InvalidModel, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(header_bytes <= MAX_HEADER_BYTES, InvalidModel, "this is not a safetensors file");
        let data_start = 8 + header_bytes;
        ensure!(data_start <= length, InvalidModel, "the file is cut short inside its header: it has {length} bytes");
        let mut text = vec![0; header_bytes as usize];
        read(&mut text)?;

        let (tensors, data_bytes) = parse(&text).map_err(|error| error.context("bad safetensors header"))?;
        let needed = data_start.saturating_add(data_bytes as u64);
        ensure!(length >= needed, InvalidModel, "the file is cut short: it has {length} of {needed} bytes");
        ensure!(length == needed, InvalidModel, "the file has {length} bytes, but its header describes {needed}");
        Ok(Self { tensors, data_start })
    }
}

/// The tensors, and the bytes of their data.
fn parse(text: &[u8]) -> Result<(Vec<(String, TensorInfo)>, usize)> {
    let text = str::from_utf8(text).map_err(|cause| error!(InvalidModel, "{cause}"))?;
    let Tensors(mut tensors) = serde_json::from_str(text).map_err(|cause| error!(InvalidModel, "{cause}"))?;
    tensors.sort_unstable_by_key(|(_, info)| info.data_offsets);
    let mut filled = 0;
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in &tensors {
        ensure!(*start == filled, InvalidModel, "tensor {name} starts at {start}, but those before it end at {filled}");
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &extent| bits.checked_mul(extent));
        let fits = bits.is_some_and(|bits| bits % 8 == 0 && end.checked_sub(*start) == Some(bits / 8));
        ensure!(fits, InvalidModel, "tensor {name}: bytes {start} to {end} are not {shape:?} of {dtype}");
        filled = *end;
    }
    Ok((tensors, filled))
}

struct Tensors(Vec<(String, TensorInfo)>);

impl<'de> Deserialize<'de> for Tensors {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Tensors {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                self.0.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_what_the_safetensors_crate_takes() {
        let tensor = |dtype: &str, shape: &str, offsets: &str| {
            format!(r#"{{"dtype": "{dtype}", "shape": [{shape}], "data_offsets": [{offsets}]}}"#)
        };
        let first = tensor("F32", "", "0, 4");
        for second in [
            tensor("BF16", "2, 3", "4, 16"),
            tensor("U8", "0", "0, 0"),
            tensor("F4", "4", "4, 6"),
            tensor("F4", "3", "4, 5"),
            tensor("BF16", "2, 3", "4, 15"),
            tensor("U8", "4", "0, 4"),
            tensor("U8", "4", "5, 9"),
            tensor("U8", "2", "4, 2"),
            tensor("U8", "4294967296, 4294967296", "4, 4"),
            tensor("Q5", "1", "4, 5"),
        ] {
            let text = format!(r#"{{"b": {second}, "__metadata__": {{"format": "pt"}}, "a": {first}}}"#);
            let theirs = serde_json::from_str::<safetensors::tensor::Metadata>(&text).map(|all| all.data_len());
            assert_eq!(parse(text.as_bytes()).ok().map(|(_, bytes)| bytes), theirs.ok(), "{text}");
        }
    }
}
