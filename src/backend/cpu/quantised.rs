//! Lends the calibrated quantiser to other back ends, whose Q8 and Q4 are then the numbers of the exact mode.

use super::Cpu;
use super::formats::q4;
use super::layout::scales_bytes;
use super::matrix::Matrices;
use super::product::BLOCK;
use super::program::CpuProgram;
use super::simd::{HalfVector, LANES, Simd, VECTOR_BYTES};
use super::tile::GROUP_ROWS;
use crate::backend::{Backend, Progress};
use crate::plan::{MatrixId, Plan};
use crate::{ModelOptions, Precision, Result, Weights};

/// The BF16 scales of a panel's block.
const SCALE_BYTES: usize = size_of::<HalfVector>();

/// The CPU back end, as others see it.
pub(crate) trait Quantiser: Backend {
    /// Quantises those of the plan's matrices that may be, and only they can be asked for.
    /// `weights` is not [`Weights::Stored`].
    fn quantise(&self, plan: &Plan, weights: Weights, progress: Progress<'_>) -> Result<Quantised>;
}

impl<S: Simd> Quantiser for Cpu<S> {
    fn quantise(&self, plan: &Plan, weights: Weights, progress: Progress<'_>) -> Result<Quantised> {
        // Exact precision stores the same bytes on every instruction set.
        let options = ModelOptions { weights, precision: Precision::Exact, ..Default::default() };
        Ok(Quantised(CpuProgram::new(self.s, self.pool.clone(), plan, options, progress)?.into_matrices()))
    }
}

/// Rotated, quantised matrices, padded to whole grains.
pub(crate) struct Quantised(Matrices);

impl Quantised {
    /// What each column was divided by before the rotation.
    pub fn factors(&self, id: MatrixId) -> &[f32] {
        self.0.get(id).factors.as_deref().expect("quantised matrices have factors")
    }

    /// All `count` rows of a matrix, in their own order.
    pub fn rows(&self, id: MatrixId, count: usize) -> Vec<QuantisedRow<'_>> {
        let packed = self.0.get(id);
        let scale_bytes = scales_bytes(packed.columns.div_ceil(BLOCK), SCALE_BYTES);
        // Row numbers from one, as bits, so that padding is zero.
        let numbers: Vec<f32> = (1..=count as u32).map(f32::from_bits).collect();
        let mut rows = vec![QuantisedRow::default(); count];
        for (place, number) in packed.in_packed_order(&numbers).into_iter().map(f32::to_bits).enumerate() {
            if let Some(row) = number.checked_sub(1) {
                let group = self.0.group(packed, place / GROUP_ROWS);
                let (scales, units) = group.bytes[place % GROUP_ROWS / LANES * group.stride..].split_at(scale_bytes);
                rows[row as usize] = QuantisedRow { scales, units, lane: place % LANES };
            }
        }
        rows
    }
}

/// One row of a panel.
#[derive(Clone, Copy, Default)]
pub(crate) struct QuantisedRow<'a> {
    scales: &'a [u8],
    units: &'a [u8],
    lane: usize,
}

impl QuantisedRow<'_> {
    /// The BF16 scale of a block.
    pub fn scale(&self, block: usize) -> [u8; 2] {
        self.field(&self.scales[block * SCALE_BYTES..])
    }

    /// Q8: the signed weights of columns `4 * word` and on.
    pub fn q8_weights(&self, word: usize) -> [u8; 4] {
        self.field(&self.units[word * VECTOR_BYTES..]).map(|byte| byte ^ 0x80)
    }

    /// Q4: the codes of eight columns of a grain, with the first four in the low nibbles.
    pub fn q4_codes(&self, grain: usize, octet: usize) -> [u8; 4] {
        self.field(&self.units[grain * q4::UNIT_BYTES + octet * VECTOR_BYTES..])
    }

    /// Q4: `floor / 4 << 3 | step - 8` for each half of a grain.
    pub fn q4_grids(&self, grain: usize) -> [u8; 2] {
        self.field(&self.units[grain * q4::UNIT_BYTES + q4::CODE_BYTES..])
    }

    fn field<const N: usize>(&self, vector: &[u8]) -> [u8; N] {
        vector.as_chunks().0[self.lane]
    }
}
