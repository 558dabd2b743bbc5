//! How weights are stored in a panel.

pub(super) mod choice;
mod floats;
mod folded;
mod fp4;
mod fp8;
mod grid;
mod halves;
mod octets;
mod paired;
pub(super) mod q4;
mod q8;
mod trellis;

use super::operands::{Cursor, Operands, write_vectors};
use super::product::{Product, TINY};
use super::simd::Simd;
use super::simd::math::abs;

/// Operands that a matrix can be packed into. While packing, a *column* is one input's weights in a panel's 16 rows.
pub(super) trait Format: Operands {
    /// What a block is decoded into, once, when more tokens use it than fit a tile.
    type Wide: Operands<Product = Self::Product>;
    /// Whether weights and activations are rotated first.
    const ROTATED: bool = false;

    /// Each row's scale for a block of columns. It may be rounded up.
    #[inline(always)]
    fn scale<S: Simd>(s: S, _columns: &[S::V]) -> S::V {
        s.splat(1.0)
    }

    /// Writes the unit for `UNIT_INPUTS` columns, which have been divided by their scale.
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]);

    /// Decodes one unit into [`Self::Wide`].
    ///
    /// # Safety
    /// `unit` must point to a whole unit.
    #[inline(always)]
    unsafe fn widen<S: Simd>(s: S, unit: Cursor, wide: &mut [u8]) {
        // SAFETY: the caller's promise.
        unsafe { write_vectors::<S, Self>(s, unit, wide) }
    }

    /// The column at `index` of a unit, before its scale.
    ///
    /// # Safety
    /// `unit` must point to a whole unit, and `index` be below `UNIT_INPUTS`.
    #[inline(always)]
    unsafe fn column<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        let (word, within) = Self::Product::place(index);
        // SAFETY: the caller's promise.
        Self::Product::weight(s, unsafe { Self::vector(s, unit, word) }, within)
    }
}

/// The scale that brings each row's largest weight to `limit`.
#[inline(always)]
fn peak_scale<S: Simd>(s: S, columns: &[S::V], limit: f32) -> S::V {
    let mut peak = s.splat(TINY);
    for &column in columns {
        peak = s.max(peak, abs(s, column));
    }
    s.mul(peak, s.splat(1.0 / limit))
}

/// Each row's Euclidean length.
#[inline(always)]
fn length<S: Simd>(s: S, columns: &[S::V]) -> S::V {
    let mut squares = s.zero();
    for &column in columns {
        squares = s.mul_add(column, column, squares);
    }
    s.sqrt(squares)
}

/// Joins the low `32 / fields.len()` bits of each field into one word, the first lowest.
#[inline(always)]
fn join<S: Simd, const N: usize>(s: S, fields: [S::V; N]) -> S::V {
    let bits = 32 / N;
    let mut word = s.zero();
    for (index, field) in fields.into_iter().enumerate() {
        word = s.or(word, s.shl_i32(s.and(field, s.splat_i32((1 << bits) - 1)), index * bits));
    }
    word
}

#[cfg(test)]
mod tests {
    use super::{fp8::Fp8, halves::Bf12, octets::Octets, paired::Paired};
    use crate::backend::cpu::coded::CodedKernel;
    use crate::backend::cpu::kernel::{Kernel, MatrixKernel};
    use crate::backend::cpu::layout::{Group, Inputs, WIDE_BYTES};
    use crate::backend::cpu::product::BLOCK;
    use crate::backend::cpu::rotation::rotate;
    use crate::backend::cpu::simd::{LANES, Portable, Simd};
    use crate::backend::cpu::tile::{GROUP_PANELS, GROUP_ROWS};
    use crate::memory::Pages;
    use crate::weights::CodedRow;

    fn packed(kernel: &dyn MatrixKernel, row: &[f32]) -> Vec<u8> {
        let mut panel = vec![0; kernel.panel_bytes(BLOCK)];
        kernel.pack(&mut row.repeat(LANES), BLOCK, &mut panel);
        panel
    }

    fn product(kernel: &dyn MatrixKernel, panel: &[u8], input: &[f32]) -> f32 {
        let (mut record, mut sums) = (Pages::new(kernel.record_bytes()).unwrap(), [0.0; GROUP_ROWS]);
        kernel.encode_input(input, 1.0, &[1.0; BLOCK], &mut record);
        let group = Group { bytes: &panel.repeat(GROUP_PANELS), stride: panel.len(), columns: BLOCK };
        let inputs = Inputs { bytes: &record, tokens: 1 };
        kernel.multiply(group, inputs, 0..1, &mut sums, &mut Pages::new(WIDE_BYTES).unwrap());
        sums[0]
    }

    #[test]
    fn the_largest_fp8_sums_do_not_overflow() {
        let kernel = CodedKernel::<_, Fp8>::boxed(Portable);
        for at_the_top in [48, 49, 128] {
            // The largest codes of two neighbouring binades.
            let weight = |index: usize| if index % 128 < at_the_top { (0x77, 240.0f32) } else { (0x6f, 120.0) };
            let (codes, values): (Vec<_>, Vec<_>) = (0..BLOCK).map(weight).unzip();
            let row = CodedRow { codes, scales: vec![1.0], group: BLOCK, global: 1.0 };
            let mut panel = vec![0; kernel.panel_bytes(BLOCK)];
            kernel.code_packer().unwrap()(&[row], BLOCK, BLOCK, &mut panel);
            let expected: f32 = values.iter().map(|value| value * value).sum();
            assert!((product(&*kernel, &panel, &values) / expected - 1.0).abs() < 1e-3, "{at_the_top} at the top");
        }
    }

    /// Sums are largest where weights and inputs are alike: in all of a block, an octet, a pair or one place.
    fn check_largest_sums<S: Simd>(s: S) {
        let kernels = [
            (Kernel::<S, Paired>::boxed(s), 0.06),
            (Kernel::<S, Octets<false>>::boxed(s), 0.02),
            (Kernel::<S, Octets<true>>::boxed(s), 0.02),
            (Kernel::<S, Bf12>::boxed(s), 1e-4),
        ];
        for (kernel, tolerance) in kernels {
            for places in [0xff, 0b1101, 1, 0] {
                let mut block: Vec<_> = (0..BLOCK).map(|index| f32::from(index & !places == 0)).collect();
                let squares: f32 = block.iter().sum();
                if kernel.is_rotated() {
                    rotate(Portable, &mut block);
                }
                let times = |factor: f32| block.iter().map(|value| value * factor).collect::<Vec<_>>();
                for (weight, input) in [(1.75, 3.0), (1.75, -3.0), (-1.75, 3.0), (-1.75, -3.0)] {
                    let share = product(&*kernel, &packed(&*kernel, &times(weight)), &times(input)) / squares;
                    assert!((share / (weight * input) - 1.0).abs() < tolerance, "{weight} * {input} gave {share}");
                }
            }
        }
    }

    #[test]
    fn the_largest_sums_do_not_overflow() {
        // Only the real instruction saturates.
        #[cfg(target_arch = "x86_64")]
        if let Some(s) = crate::backend::cpu::simd::Avx2::<false>::detect() {
            return check_largest_sums(s);
        }
        check_largest_sums(Portable);
    }

    #[test]
    fn twelve_bits_keep_every_bf16_weight_of_seven_binades() {
        let kernel = Kernel::<_, Bf12>::boxed(Portable);
        for bits in 0x3f80..0x4300 {
            let (weight, mut row) = (half::bf16::from_bits(bits).to_f32(), [0.0; BLOCK]);
            (row[0], row[1 + usize::from(bits) % 8], row[BLOCK - 1]) = (127.5, weight, -weight);
            let mut unpacked = [0.0; BLOCK];
            kernel.unpack_row(&packed(&*kernel, &row), 3, &mut unpacked);
            assert_eq!(unpacked, row);
        }
    }
}
