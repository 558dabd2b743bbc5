//! A tensor that has been found and measured, but not yet read.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;

use crate::error::ensure;
use crate::numbers::all_finite;
use crate::{Error, Result};

/// The number type of a stored tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dtype {
    /// Brain floating point.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Dtype {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// Files are read, never mapped: one that shrinks is then an error and not a signal, and the process does not hold
/// the weights twice.
pub(super) enum Source {
    File(File, PathBuf),
    Bytes(Vec<u8>),
}

/// A handle to a tensor's values. Clones are cheap.
#[derive(Clone)]
pub struct Tensor {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    pub(super) source: Arc<Source>,
    pub(super) offset: u64,
}

impl Tensor {
    /// A tensor over little-endian, row-major bytes in memory.
    pub fn from_bytes(name: &str, dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        let needed = shape.iter().try_fold(dtype.bytes(), |size, &extent| size.checked_mul(extent));
        let given = bytes.len();
        ensure!(needed == Some(given), InvalidArgument, "{name}: {given} bytes are not {shape:?} of {dtype:?}");
        Ok(Self { name: name.into(), dtype, shape: shape.into(), source: Arc::new(Source::Bytes(bytes)), offset: 0 })
    }

    /// Its name in the checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its number type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its extents, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// All its values.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut values)?;
        Ok(values)
    }

    /// Fills `out` with the values from flat index `first` on. NaN and infinity are errors: quantising would hide them.
    pub(crate) fn read(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let at = first * self.dtype.bytes();
        if self.dtype == Dtype::F32 {
            self.read_bytes(at, bytemuck::cast_slice_mut(out))?;
        } else {
            let mut halves = vec![0u16; out.len()];
            self.read_bytes(at, bytemuck::cast_slice_mut(&mut halves))?;
            if self.dtype == Dtype::F16 {
                bytemuck::cast_slice::<_, half::f16>(&halves).convert_to_f32_slice(out);
            } else {
                out.iter_mut().zip(halves).for_each(|(value, bits)| *value = f32::from_bits(u32::from(bits) << 16));
            }
        }
        ensure!(all_finite(out), InvalidModel, "tensor {} holds NaN or infinity", self.name);
        Ok(())
    }

    /// Whether both tensors hold the same bytes.
    pub(crate) fn same_as(&self, other: &Self) -> Result<bool> {
        const PIECE: usize = 1 << 18;
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        let bytes = self.shape.iter().product::<usize>() * self.dtype.bytes();
        let (mut ours, mut theirs) = (vec![0; PIECE], vec![0; PIECE]);
        for at in (0..bytes).step_by(PIECE) {
            let length = PIECE.min(bytes - at);
            self.read_bytes(at, &mut ours[..length])?;
            other.read_bytes(at, &mut theirs[..length])?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn read_bytes(&self, at: usize, out: &mut [u8]) -> Result<()> {
        match &*self.source {
            Source::File(file, path) => file
                .read_exact_at(out, self.offset + at as u64)
                .map_err(|cause| Error::io(path, cause).context(format_args!("reading tensor {}", self.name))),
            Source::Bytes(bytes) => {
                out.copy_from_slice(&bytes[at..][..out.len()]);
                Ok(())
            }
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} {:?}", self.name, self.dtype, self.shape)
    }
}
