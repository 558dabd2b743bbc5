//! A tensor that has been found and measured, but not yet read.

use std::fmt;
use std::fs::File;
use std::io::ErrorKind::UnexpectedEof;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;

use super::coded::{Coded, CodedRow, e4m3, e8m0};
use crate::error::{bail, ensure, error};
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
    /// Bytes: two 4-bit codes each, or the scales of an MXFP4 matrix.
    U8,
    /// 8-bit floats: the codes of an FP8 matrix, or the scales of an NVFP4 matrix.
    E4M3,
    /// 8-bit powers of two.
    E8M0,
    /// A whole matrix, made of several tensors: 4-bit floats, an 8-bit float for every 16, and a global scale.
    Nvfp4,
    /// A whole matrix: 4-bit floats, and a power of two for every 32.
    Mxfp4,
    /// A whole matrix: 8-bit floats, and a scale for the tensor, each row or each block.
    Fp8,
}

impl Dtype {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
            _ => 1,
        }
    }

    /// Whether it is a matrix of codes and scales.
    pub(crate) fn is_coded(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Mxfp4 | Self::Fp8)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// Files are read, never mapped: one that shrinks is then an error and not a signal, and the process does not hold
/// the weights twice.
pub(super) enum Source {
    File(File, PathBuf),
    Bytes(Vec<u8>),
    /// A tensor's offset into this counts rows.
    Coded(Coded),
    Transposed(Tensor),
    /// The checkpoint has been let go.
    Gone,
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
        ensure!(!dtype.is_coded(), InvalidArgument, "{name}: give {dtype:?} as its codes and scales, a tensor each");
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

    /// The factor on all values of an NVFP4 matrix, whichever way the checkpoint spells it.
    pub fn global_scale(&self) -> Option<f32> {
        match &*self.source {
            Source::Coded(coded) if self.dtype == Dtype::Nvfp4 => coded.global().ok(),
            _ => None,
        }
    }

    /// Reads its global scale, if it has one.
    pub(crate) fn check_global_scale(&self) -> Result<()> {
        if let Source::Coded(coded) = &*self.source { coded.global().map(drop) } else { Ok(()) }
    }

    /// Fails unless it has this shape.
    pub(crate) fn with_shape(self, shape: &[usize]) -> Result<Self> {
        let (name, found) = (&self.name, &self.shape);
        ensure!(found == shape, InvalidModel, "tensor {name} has shape {found:?}, but config.json implies {shape:?}");
        Ok(self)
    }

    /// Fails unless its numbers mean something without a scale.
    pub(crate) fn of_floats(self) -> Result<Self> {
        let Self { name, dtype, .. } = &self;
        let is_float = matches!(dtype, Dtype::Bf16 | Dtype::F16 | Dtype::F32);
        ensure!(is_float, Unsupported, "tensor {name} is {dtype}; it must be BF16, F16 or F32");
        Ok(self)
    }

    /// Some rows of a stored matrix.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Self {
        let row_size = if self.dtype.is_coded() { 1 } else { self.shape[1] * self.dtype.bytes() };
        let offset = self.offset + (rows.start * row_size) as u64;
        Self { shape: vec![rows.len(), self.shape[1]], offset, ..self.clone() }
    }

    /// For small matrices. Scales run along rows, so a quantised one becomes its values.
    pub(crate) fn transposed(self) -> Self {
        let dtype = if self.dtype.is_coded() { Dtype::F32 } else { self.dtype };
        let (name, shape) = (self.name.clone(), vec![self.shape[1], self.shape[0]]);
        Self { name, dtype, shape, source: Arc::new(Source::Transposed(self)), offset: 0 }
    }

    /// Has the system start to read it from the disk, without waiting.
    pub(crate) fn read_ahead(&self) {
        match &*self.source {
            Source::File(file, _) => {
                advise(file, self.offset, self.shape.iter().product::<usize>() * self.dtype.bytes())
            }
            Source::Coded(coded) => coded.read_ahead(),
            Source::Bytes(_) | Source::Transposed(_) | Source::Gone => {}
        }
    }

    /// Stops holding its file or its bytes.
    pub(crate) fn let_go(&mut self) {
        self.source = Arc::new(Source::Gone);
    }

    /// The type that its values have in the checkpoint.
    pub(crate) fn stored_dtype(&self) -> Dtype {
        if let Source::Transposed(original) = &*self.source { original.dtype } else { self.dtype }
    }

    /// Rows of a quantised matrix, as they are stored.
    pub(crate) fn coded_rows(&self, rows: Range<usize>) -> Result<Vec<CodedRow>> {
        let Source::Coded(coded) = &*self.source else { bail!(Internal, "tensor {} has no codes", self.name) };
        coded.rows(self.offset as usize + rows.start..self.offset as usize + rows.end)
    }

    /// All its values.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut values)?;
        Ok(values)
    }

    /// Fills `out` with the values from flat index `first` on. NaN and infinity are errors: quantising would hide them.
    /// A quantised matrix is read in whole rows.
    pub(crate) fn read(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let at = first * self.dtype.bytes();
        if let Source::Coded(coded) = &*self.source {
            let row = self.offset as usize + first / self.shape[1];
            coded.decode(row..row + out.len() / self.shape[1], out)?;
        } else if let Source::Transposed(original) = &*self.source {
            let (values, [rows, columns]) = (original.to_f32()?, [self.shape[0], self.shape[1]]);
            out.iter_mut().zip(first..).for_each(|(out, at)| *out = values[at % columns * rows + at / columns]);
        } else if self.dtype == Dtype::F32 {
            self.read_bytes(at, bytemuck::cast_slice_mut(out))?;
        } else if self.dtype.bytes() == 1 {
            let mut bytes = vec![0; out.len()];
            self.read_bytes(at, &mut bytes)?;
            out.iter_mut().zip(bytes).for_each(|(value, byte)| {
                *value = match self.dtype {
                    Dtype::E4M3 => e4m3(byte),
                    Dtype::E8M0 => e8m0(byte),
                    _ => byte.into(),
                }
            });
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

    pub(super) fn read_bytes(&self, at: usize, out: &mut [u8]) -> Result<()> {
        match &*self.source {
            Source::File(file, path) => file.read_exact_at(out, self.offset + at as u64).map_err(|cause| {
                let error = match cause.kind() {
                    UnexpectedEof => error!(Io, "{}: the file has shrunk since it was opened", path.display()),
                    _ => Error::io(path, cause),
                };
                error.context(format_args!("reading tensor {}", self.name))
            }),
            Source::Bytes(bytes) => {
                out.copy_from_slice(&bytes[self.offset as usize + at..][..out.len()]);
                Ok(())
            }
            Source::Coded(_) | Source::Transposed(_) | Source::Gone => {
                bail!(Unsupported, "tensor {} is not stored as such", self.name)
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn advise(file: &File, start: u64, bytes: usize) {
    use std::os::fd::AsRawFd;

    // Linux cuts each request to the disk's read-ahead, which is usually this.
    const PIECE: usize = 128 << 10;
    for at in (0..bytes).step_by(PIECE) {
        let (offset, length) = ((start + at as u64) as libc::off_t, PIECE.min(bytes - at) as libc::off_t);
        // SAFETY: the file is open, and advice changes nothing that the process can see.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), offset, length, libc::POSIX_FADV_WILLNEED) };
    }
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &File, _: u64, _: usize) {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} {:?}", self.name, self.dtype, self.shape)
    }
}
