//! Puts matrices on the device, in the layouts that `kernels/formats.cuh` describes.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::device::Address;
use super::kernels::{BLOCK, Format, GRAIN, TILE};
use super::memory::{Buffer, Gpu};
use crate::backend::cpu::{Quantised, QuantisedRow};
use crate::plan::{Matrix, MatrixId, Plan};
use crate::{Dtype, Result, Weights};

/// Roughly how much is packed on the host for one copy.
const PIECE_BYTES: usize = 8 << 20;

/// An epilogue sees two neighbouring rows at a time, so rows that it joins are stored side by side.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum RowOrder {
    Plain,
    /// Each row of the first half is followed by its twin in the second.
    Gated,
    /// In each of the first `heads` heads, component `i` is followed by `i + pairs`, with which it turns.
    Rotary {
        heads: usize,
        head_dim: usize,
        pairs: usize,
    },
}

impl RowOrder {
    /// Which of `rows` rows is stored at each place, up to a whole tile.
    pub fn sources(self, rows: usize) -> Vec<Option<usize>> {
        let source = |place: usize| match self {
            Self::Gated => place / 2 + place % 2 * rows / 2,
            Self::Rotary { heads, head_dim, pairs } if place < heads * head_dim && place % head_dim < 2 * pairs => {
                place - place % head_dim + place % head_dim / 2 + place % 2 * pairs
            }
            _ => place,
        };
        (0..rows.next_multiple_of(TILE)).map(|place| (place < rows).then(|| source(place))).collect()
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct MatrixArguments {
    pub data: Address,
    scales: Address,
    tiles: u32,
    columns: u32,
}

/// A matrix on the device.
pub(super) struct DeviceMatrix {
    pub format: Format,
    pub tiles: usize,
    /// Padded to whole grains.
    pub columns: usize,
    /// What each column's inputs must be multiplied by: zero for the padding.
    pub factors: Vec<f32>,
    /// All tiles, then their scales.
    pub buffer: Buffer,
}

impl DeviceMatrix {
    /// `quantised` is there unless the weights are kept as stored.
    pub fn upload(
        gpu: &Arc<Gpu>,
        plan: &Plan,
        (id, order): (MatrixId, RowOrder),
        weights: Weights,
        quantised: Option<&Quantised>,
    ) -> Result<Self> {
        let matrix = &plan.matrices[id.0];
        let format = match weights {
            Weights::Stored => Format::Stored(matrix.dtype()),
            Weights::Q8 => Format::Q8,
            Weights::Q4 => Format::Q4,
        };
        let (sources, columns) = (order.sources(matrix.rows()), matrix.columns().next_multiple_of(GRAIN));
        let (tiles, tile_bytes) = (sources.len() / TILE, tile_bytes(format, columns));
        let blocks = if quantised.is_some() { columns.div_ceil(BLOCK) } else { 0 };
        let buffer = gpu.zeroed(tiles * (tile_bytes + 2 * TILE * blocks)).map_err(|error| error.context(matrix))?;

        let quantised_rows = quantised.map_or(Vec::new(), |quantised| quantised.rows(id, matrix.rows()));
        let (mut piece, mut scales, mut written) = (Vec::new(), Vec::new(), 0);
        for sources in sources.chunks(PIECE_BYTES.div_ceil(tile_bytes) * TILE) {
            piece.clear();
            for tile in sources.as_chunks::<TILE>().0 {
                if let Format::Stored(dtype) = format {
                    pack_stored(matrix, tile, dtype, columns, &mut piece)?;
                } else {
                    // Padding repeats a row, and its products are dropped.
                    let rows = tile.map(|source| quantised_rows[source.unwrap_or(0)]);
                    (0..columns / GRAIN).for_each(|grain| pack_grain(&rows, format, grain, &mut piece));
                    scales.extend((0..blocks).flat_map(|block| rows.map(|row| row.scale(block))));
                }
            }
            buffer.write(written, &piece)?;
            written += piece.len();
        }
        buffer.write(written, &scales)?;

        let mut factors = quantised.map_or_else(|| vec![1.0; columns], |quantised| quantised.factors(id).to_vec());
        factors[matrix.columns()..].fill(0.0);
        Ok(Self { format, tiles, columns, factors, buffer })
    }

    pub fn arguments(&self) -> MatrixArguments {
        let data = self.buffer.address;
        let scales = data + (self.tiles * tile_bytes(self.format, self.columns)) as Address;
        MatrixArguments { data, scales, tiles: self.tiles as u32, columns: self.columns as u32 }
    }
}

fn tile_bytes(format: Format, columns: usize) -> usize {
    match format {
        Format::Stored(dtype) => TILE * columns * dtype.bytes(),
        Format::Q8 => TILE * columns,
        Format::Q4 => TILE * columns / GRAIN * (GRAIN / 2 + 2),
    }
}

fn pack_stored(matrix: &Matrix, rows: &[Option<usize>], dtype: Dtype, columns: usize, out: &mut Vec<u8>) -> Result<()> {
    let (mut values, mut halves) = (vec![0.0; columns], vec![0u16; columns]);
    for &row in rows {
        match row {
            Some(row) => matrix.read_rows(row..row + 1, &mut values)?,
            None => values.fill(0.0),
        }
        match dtype {
            // The values were BF16, so nothing is cut off.
            Dtype::Bf16 => {
                halves.iter_mut().zip(&values).for_each(|(half, value)| *half = (value.to_bits() >> 16) as u16)
            }
            Dtype::F16 => cast_slice_mut::<_, f16>(&mut halves).convert_from_f32_slice(&values),
            _ => (),
        }
        out.extend_from_slice(if dtype == Dtype::F32 { cast_slice(&values) } else { cast_slice(&halves) });
    }
    Ok(())
}

fn pack_grain(rows: &[QuantisedRow; TILE], format: Format, grain: usize, out: &mut Vec<u8>) {
    // Each lane's pair of rows, and its two octets of the grain.
    let lanes = rows.as_chunks::<2>().0.iter().flat_map(|pair| (0..4).map(move |octet| (pair, [octet, octet + 4])));
    if format == Format::Q8 {
        for row in 0..2 {
            for (pair, octets) in lanes.clone() {
                let words = octets.map(|octet| [0, 1].map(|word| pair[row].q8_weights(16 * grain + 2 * octet + word)));
                out.extend_from_slice(bytemuck::bytes_of(&words));
            }
        }
    } else {
        for (pair, octets) in lanes {
            out.extend_from_slice(bytemuck::bytes_of(&pair.map(|row| octets.map(|octet| row.q4_codes(grain, octet)))));
        }
        out.extend(rows.iter().flat_map(|row| row.q4_grids(grain)));
    }
}
