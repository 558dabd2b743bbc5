//! Matrices that the checkpoint has quantised: NVFP4, MXFP4 and FP8.
//!
//! Each is recognised by its own tensors, since the configs' lists of quantised modules are often wrong.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::tensor::Source;
use super::{Dtype, Tensor, WeightLoader};
use crate::Result;
use crate::error::{bail, ensure};

/// The value of a 4-bit float.
fn e2m1(code: u8) -> f32 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)] * if code & 8 == 0 { 1.0 } else { -1.0 }
}

/// The value of an 8-bit float.
pub(super) fn e4m3(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        0x7f => f32::NAN,
        subnormal @ 0..8 => f32::from(subnormal) / 512.0,
        normal => f32::from_bits((u32::from(normal) << 20) + (120 << 23)),
    };
    f32::from_bits(magnitude.to_bits() | u32::from(code & 0x80) << 24)
}

/// The value of an 8-bit power of two.
pub(super) fn e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

/// `weight = code * scale of its block * global`
pub(super) struct Coded {
    codes: Tensor,
    scales: Tensor,
    /// The rows and columns that share a scale.
    block: [usize; 2],
    global: Option<GlobalScale>,
}

/// It is read when it is first needed, since the matrix may be another rank's.
struct GlobalScale {
    tensor: Tensor,
    divides: bool,
    factor: OnceLock<f32>,
}

impl GlobalScale {
    fn find(weights: &mut dyn WeightLoader, name: &str, divides: bool) -> Result<Option<Self>> {
        let tensor = weights.tensor(name)?.of_floats()?;
        ensure!(matches!(tensor.shape(), [] | [1]), InvalidModel, "tensor {tensor:?} must be one number");
        Ok(Some(Self { tensor, divides, factor: OnceLock::new() }))
    }

    fn factor(&self) -> Result<f32> {
        if let Some(&factor) = self.factor.get() {
            return Ok(factor);
        }
        let (name, scale) = (&self.tensor.name, self.tensor.to_f32()?[0]);
        ensure!(scale > 0.0 && scale.is_normal(), InvalidModel, "tensor {name} is {scale}; a scale must be positive");
        Ok(*self.factor.get_or_init(|| if self.divides { 1.0 / scale } else { scale }))
    }
}

/// One row of a quantised matrix. None of its codes or scales is NaN, and no scale is negative.
pub(crate) struct CodedRow {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    /// The columns that share a scale.
    pub group: usize,
    pub global: f32,
}

impl Coded {
    pub fn global(&self) -> Result<f32> {
        self.global.as_ref().map_or(Ok(1.0), GlobalScale::factor)
    }

    pub fn read_ahead(&self) {
        self.scales.read_ahead();
        self.codes.read_ahead();
    }

    pub fn rows(&self, rows: Range<usize>) -> Result<Vec<CodedRow>> {
        let (row_bytes, [block_rows, group]) = (self.codes.shape[1], self.block);
        let mut codes = vec![0; rows.len() * row_bytes];
        self.codes.read_bytes(rows.start * row_bytes, &mut codes)?;
        let has_nan = self.codes.dtype == Dtype::E4M3 && codes.iter().fold(false, |nan, c| nan | (c & 0x7f == 0x7f));
        ensure!(!has_nan, InvalidModel, "tensor {} holds NaN", self.codes.name);

        let (first, per_row) = (rows.start / block_rows, self.scales.shape[1]);
        let mut scales = vec![0.0; (rows.end.div_ceil(block_rows) - first) * per_row];
        self.scales.read(first * per_row, &mut scales)?;
        ensure!(scales.iter().all(|&s| s >= 0.0), InvalidModel, "tensor {} holds a negative scale", self.scales.name);
        let global = self.global()?;
        let row = |(row, codes): (usize, &[u8])| CodedRow {
            codes: codes.into(),
            scales: scales[(row / block_rows - first) * per_row..][..per_row].into(),
            group,
            global,
        };
        Ok(rows.zip(codes.chunks(row_bytes)).map(row).collect())
    }

    /// Fills `out` with the values of whole rows.
    pub fn decode(&self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let columns = out.len() / rows.len().max(1);
        for (row, out) in self.rows(rows)?.iter().zip(out.chunks_mut(columns.max(1))) {
            for (column, out) in out.iter_mut().enumerate() {
                let code = match self.codes.dtype {
                    Dtype::E4M3 => e4m3(row.codes[column]),
                    _ => e2m1(row.codes[column / 2] >> (column % 2 * 4)),
                };
                *out = code * row.scales[column / row.group] * row.global;
            }
        }
        Ok(())
    }
}

/// The matrix of the linear layer `module`, in whichever format it is stored.
pub(crate) fn linear_weight(weights: &mut dyn WeightLoader, module: &str, shape: [usize; 2]) -> Result<Tensor> {
    let matrix = unread_linear_weight(weights, module, shape)?;
    matrix.check_global_scale()?;
    Ok(matrix)
}

/// [`linear_weight`], from the headers alone.
pub(crate) fn unread_linear_weight(weights: &mut dyn WeightLoader, module: &str, shape: [usize; 2]) -> Result<Tensor> {
    let [rows, columns] = shape;
    let named = |leaf: &str| format!("{module}.{leaf}");
    let is_packed = weights.contains(&named("weight_packed"));
    let codes = weights.tensor(&named(if is_packed { "weight_packed" } else { "weight" }))?;
    // Whatever its name says, the scale multiplies.
    let scale_name =
        named(if weights.contains(&named("weight_scale_inv")) { "weight_scale_inv" } else { "weight_scale" });
    let (dtype, codes, mut scales, block, global) = match codes.dtype {
        Dtype::E4M3 => {
            let (scales, block) = (weights.tensor(&scale_name)?, weights.fp8_block());
            let is_whole = block[0] > 0 && block[1] > 0 && block[1].is_multiple_of(128);
            ensure!(is_whole, Unsupported, "tensor {scale_name}: blocks of {block:?} are not supported");
            let [down, across] = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
            let block = match *scales.shape() {
                [] | [1] => shape,
                [d, a] | [d, 1, a, 1] if [d, a] == [down, across] => block,
                [n] | [n, 1] if n == rows => [1, columns],
                _ => bail!(InvalidModel, "tensor {scales:?} does not fit a {shape:?} matrix with blocks of {block:?}"),
            };
            (Dtype::Fp8, codes.with_shape(&shape)?, scales, block, None)
        }
        Dtype::U8 => {
            let scales = weights.tensor(&scale_name)?;
            let (dtype, group, global) = match (scales.dtype, is_packed) {
                (Dtype::E4M3, false) => {
                    (Dtype::Nvfp4, 16, GlobalScale::find(weights, &named("weight_scale_2"), false)?)
                }
                (Dtype::E4M3, true) => {
                    (Dtype::Nvfp4, 16, GlobalScale::find(weights, &named("weight_global_scale"), true)?)
                }
                (Dtype::U8 | Dtype::E8M0, true) => (Dtype::Mxfp4, 32, None),
                _ => bail!(Unsupported, "tensors {codes:?} and {scales:?} are neither NVFP4 nor MXFP4"),
            };
            ensure!(
                columns % group == 0,
                InvalidModel,
                "tensor {}: {columns} inputs are not groups of {group}",
                codes.name
            );
            let codes = codes.with_shape(&[rows, columns / 2])?;
            (dtype, codes, scales.with_shape(&[rows, columns / group])?, [1, group], global)
        }
        Dtype::Nvfp4 | Dtype::Mxfp4 | Dtype::Fp8 => return codes.with_shape(&shape),
        _ => return codes.of_floats()?.with_shape(&shape),
    };
    scales.shape = vec![rows.div_ceil(block[0]), columns.div_ceil(block[1])];
    if scales.dtype == Dtype::U8 {
        scales.dtype = Dtype::E8M0;
    }
    let source = Arc::new(Source::Coded(Coded { codes, scales, block, global }));
    Ok(Tensor { name: named("weight"), dtype, shape: shape.into(), source, offset: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_e4m3_byte_follows_the_definition() {
        for code in 0..0x7fu8 {
            let (exponent, mantissa) = (i32::from(code >> 3), f32::from(code & 7));
            let value = if exponent == 0 { mantissa / 512.0 } else { (1.0 + mantissa / 8.0) * 2f32.powi(exponent - 7) };
            assert_eq!((e4m3(code), e4m3(code | 0x80)), (value, -value));
        }
        assert!(e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
    }
}
