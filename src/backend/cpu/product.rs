//! The kinds of arithmetic, and how activations are encoded for each.
//!
//! In all of them a lane owns an output. One step multiplies a vector of weights by one 32-bit word of activations,
//! copied to every lane; the word holds one float, two 16-bit integers or four bytes.

use super::simd::math::{abs, max_lanes_i32, sum_lanes_i32, sum_of_squares};
use super::simd::{LANES, Simd, unrolled};

/// Inputs that share a scale, in both weights and activations. Within a block, integer sums are exact, so they do
/// not depend on which kernel made them; blocks are always added in order. That is why results have the same bits.
pub(super) const BLOCK: usize = 256;

/// Widths are padded with zeros to a multiple of this.
pub(super) const GRAIN: usize = 64;

/// Inputs whose weights share a step and a floor in Q4.
pub(super) const GROUP: usize = GRAIN / 2;

/// A scale that underflow cannot spoil, and whose inverse is finite.
pub(super) const TINY: f32 = 1e-18;

/// One token's activations for one block are a *record*: this header, then the words.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub scale: f32,
    /// For [`Bytes`]: cancels the 128 that makes the weights unsigned.
    pub start: i32,
    /// For [`Bytes`]: the sum of each half of each grain, for weights that have an offset for each.
    pub group_sums: [[i16; 2]; BLOCK / GRAIN],
    padding: [u32; 10],
}

pub(super) const HEADER_BYTES: usize = size_of::<Header>();

#[inline(always)]
pub(super) fn split_record(record: &mut [u8]) -> (&mut Header, &mut [u8]) {
    let (header, words) = record.split_at_mut(HEADER_BYTES);
    (bytemuck::from_bytes_mut(header), words)
}

pub(super) trait Product: 'static {
    /// Inputs in a word.
    const DEPTH: usize;
    /// Whether sums begin at [`Header::start`].
    const HAS_START: bool = false;

    /// Writes a record for a whole number of grains. A NaN among them makes the scale NaN.
    fn encode<S: Simd>(s: S, values: &[f32], record: &mut [u8]);

    fn accumulate<S: Simd>(s: S, sum: S::V, weights: S::V, word: S::V) -> S::V;

    #[inline(always)]
    fn sum_to_f32<S: Simd>(s: S, sum: S::V) -> S::V {
        s.i32_to_f32(sum)
    }

    /// The weight at `index` within each lane's word, as `f32`.
    fn weight<S: Simd>(s: S, weights: S::V, index: usize) -> S::V;

    /// The word that holds an input of a grain, and its index there.
    #[inline(always)]
    fn place(input: usize) -> (usize, usize) {
        (input / Self::DEPTH, input % Self::DEPTH)
    }

    fn record_bytes(inputs: usize) -> usize {
        HEADER_BYTES + 4 * inputs / Self::DEPTH
    }
}

pub(super) struct Floats;

impl Product for Floats {
    const DEPTH: usize = 1;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: &[f32], record: &mut [u8]) {
        let (header, words) = split_record(record);
        header.scale = 1.0;
        words[..4 * values.len()].copy_from_slice(bytemuck::cast_slice(values));
    }

    #[inline(always)]
    fn accumulate<S: Simd>(s: S, sum: S::V, weights: S::V, word: S::V) -> S::V {
        s.mul_add(weights, word, sum)
    }

    #[inline(always)]
    fn sum_to_f32<S: Simd>(_: S, sum: S::V) -> S::V {
        sum
    }

    #[inline(always)]
    fn weight<S: Simd>(_: S, weights: S::V, _: usize) -> S::V {
        weights
    }
}

/// 16-bit integers. Both sides are scaled by their Euclidean length, so by Cauchy-Schwarz a sum fits 32 bits however
/// long it is, and a typical value still keeps ten bits or more.
pub(super) struct Halves;

impl Halves {
    /// The length of encoded activations. Attention sums 64 values, each up to this long, with weights of this
    /// length: `sqrt(64) * LENGTH²` must stay below 2³¹.
    const LENGTH: f32 = 16_000.0;
}

impl Product for Halves {
    const DEPTH: usize = 2;

    #[inline(always)]
    fn encode<S: Simd>(s: S, values: &[f32], record: &mut [u8]) {
        let (header, words) = split_record(record);
        let length = s.max(s.splat(TINY), s.sqrt(sum_of_squares(s, values)));
        header.scale = s.first::<f32>(length) * (1.0 / Self::LENGTH);
        let factor = s.div(s.splat(Self::LENGTH), length);
        for (chunk, out) in values.as_chunks::<LANES>().0.iter().zip(words.as_chunks_mut::<{ 2 * LANES }>().0) {
            s.store(s.narrow_i32_to_i16(s.round_to_i32(s.mul(s.load(chunk), factor))), out);
        }
    }

    #[inline(always)]
    fn accumulate<S: Simd>(s: S, sum: S::V, weights: S::V, word: S::V) -> S::V {
        s.dot_halves(sum, weights, word)
    }

    #[inline(always)]
    fn weight<S: Simd>(s: S, weights: S::V, index: usize) -> S::V {
        s.i32_to_f32(s.shr_i32(s.shl_i32(weights, 16 - 16 * index), 16))
    }
}

/// What brings the largest of `values` to 127. The header gets its inverse.
#[inline(always)]
pub(super) fn byte_factor<S: Simd>(s: S, values: &[f32], header: &mut Header) -> S::V {
    let mut peak = s.splat(TINY);
    for chunk in values.as_chunks::<LANES>().0 {
        peak = s.max_i32(peak, abs(s, s.load(chunk)));
    }
    let peak = max_lanes_i32(s, peak);
    header.scale = s.first::<f32>(peak) * (1.0 / 127.0);
    s.div(s.splat(127.0), peak)
}

/// Signed bytes of activations by unsigned bytes of weights, which stand 128 above their value.
pub(super) struct Bytes<const IS_PAIRED: bool = false>;

/// A word has two inputs from each group of a grain, and a group's products with 4-bit codes sum within 16 bits.
pub(super) type PairedBytes = Bytes<true>;

/// The sums of a grain's two groups.
#[inline(always)]
fn sum_groups<S: Simd>(s: S, codes: [S::V; GRAIN / LANES]) -> [i16; 2] {
    // Both at once, the second 16 bits up.
    let both = s.add_i32(s.add_i32(codes[0], codes[1]), s.shl_i32(s.add_i32(codes[2], codes[3]), 16));
    let both: i32 = s.first(sum_lanes_i32(s, both));
    [both as i16, (both.wrapping_add(0x8000) >> 16) as i16]
}

impl<const IS_PAIRED: bool> Bytes<IS_PAIRED> {
    /// What a group's inputs of one sign may add up to, if they are paired.
    const MOST_OF_A_SIGN: i16 = i16::MAX / 15;

    /// Writes the words and their sums. Fails, if they are paired, where a group could overflow.
    #[inline(always)]
    fn write<S: Simd>(s: S, values: &[f32], factor: S::V, header: &mut Header, words: &mut [u8]) -> bool {
        let (mut total, mut fits) = (0, true);
        let grains = values.as_chunks::<GRAIN>().0.iter().zip(words.as_chunks_mut::<GRAIN>().0);
        for ((grain, out), group_sums) in grains.zip(&mut header.group_sums) {
            let (mut codes, mut positive) = ([s.zero(); GRAIN / LANES], [s.zero(); GRAIN / LANES]);
            let mut bytes = [bytemuck::Zeroable::zeroed(); GRAIN / LANES];
            unrolled!(part < 4, {
                codes[part] = s.round_to_i32(s.mul(s.load(&grain[part * LANES..]), factor));
                (positive[part], bytes[part]) = (s.max_i32(codes[part], s.zero()), s.narrow_i32_to_i8(codes[part]));
            });
            *group_sums = sum_groups(s, codes);
            total += i32::from(group_sums[0]) + i32::from(group_sums[1]);
            if IS_PAIRED {
                let [first, second] = bytemuck::cast(bytes);
                s.store(s.or(s.widen_u16_to_i32(first), s.shl_i32(s.widen_u16_to_i32(second), 16)), out);
                for (positive, sum) in sum_groups(s, positive).into_iter().zip(*group_sums) {
                    fits &= positive.max(positive.wrapping_sub(sum)) <= Self::MOST_OF_A_SIGN;
                }
            } else {
                s.store(bytes, out);
            }
        }
        header.start = (if IS_PAIRED { 0 } else { S::BYTE_BIAS } - 128) * total;
        fits
    }
}

impl<const IS_PAIRED: bool> Product for Bytes<IS_PAIRED> {
    const DEPTH: usize = 4;
    const HAS_START: bool = true;

    #[inline(always)]
    fn encode<S: Simd>(s: S, values: &[f32], record: &mut [u8]) {
        let (header, words) = split_record(record);
        let factor = byte_factor(s, values, header);
        // Rarely, when one input outweighs the rest and the rotation gives a whole group its sign. Half as much fits.
        if !Self::write(s, values, factor, header, words) {
            header.scale *= 2.0;
            Self::write(s, values, s.mul(factor, s.splat(0.5)), header, words);
        }
    }

    #[inline(always)]
    fn place(input: usize) -> (usize, usize) {
        if IS_PAIRED { (input % GROUP / 2, input / GROUP * 2 + input % 2) } else { (input / 4, input % 4) }
    }

    #[inline(always)]
    fn accumulate<S: Simd>(s: S, sum: S::V, weights: S::V, word: S::V) -> S::V {
        s.dot_bytes(sum, weights, word)
    }

    #[inline(always)]
    fn weight<S: Simd>(s: S, weights: S::V, index: usize) -> S::V {
        s.sub(s.i32_to_f32(s.and(s.shr_i32(weights, 8 * index), s.splat_i32(0xff))), s.splat(128.0))
    }
}
