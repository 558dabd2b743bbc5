//! Q8 for processors that multiply bytes only into 16 bits.
//!
//! Each half of a lane sums an *octet* there: its two inputs of four words. Both sides keep their octets short enough
//! that, by Cauchy-Schwarz, the sum fits. It may wrap on the way.

use std::f32::consts::SQRT_2;

use super::Format;
use super::folded::Folded;
use crate::backend::cpu::operands::{Cursor, Operands, Place, Plain};
use crate::backend::cpu::product::{BLOCK, Bytes, HEADER_BYTES, Product, TINY, split_record};
use crate::backend::cpu::simd::math::{abs, max_lanes_i32};
use crate::backend::cpu::simd::{LANES, Simd, VECTOR_BYTES, unrolled};

/// The longest octets, before rounding moves each weight by up to one and each input by up to a half.
const WEIGHT_LENGTH: f32 = 213.0;
const INPUT_LENGTH: f32 = 150.0;
const _: () = assert!((WEIGHT_LENGTH + 2.0 * SQRT_2) * (INPUT_LENGTH + SQRT_2) < i16::MAX as f32);

/// After the words of a block comes a word for each four of them, at which their two sums start. It cancels the 128
/// that makes the weights unsigned.
pub(super) struct OctetBytes;

impl Product for OctetBytes {
    const DEPTH: usize = 4;

    #[inline(always)]
    fn encode<S: Simd>(s: S, values: &[f32], record: &mut [u8]) {
        let (header, rest) = split_record(record);
        let (words, starts) = rest.split_at_mut(BLOCK);
        let (chunks, mut peak, mut squares) = (values.as_chunks::<LANES>().0, s.splat(TINY), s.zero());
        for chunk in chunks {
            let (v, mut square) = (s.load(chunk), s.mul(s.load(chunk), s.load(chunk)));
            // The instruction saturates, so a pair of one sign must not pass 128 together.
            peak = s.max_i32(peak, s.max_i32(abs(s, v), abs(s, s.add(v, s.exchange(v, 1)))));
            unrolled!(level < 3, {
                square = s.add(square, s.exchange(square, [1, 4, 8][level]));
            });
            squares = s.max(squares, square);
        }
        let peak = max_lanes_i32(s, s.max_i32(peak, abs(s, s.mul(s.sqrt(squares), s.splat(127.0 / INPUT_LENGTH)))));
        header.scale = s.first::<f32>(peak) * (1.0 / 127.0);
        let factor = s.div(s.splat(127.0), peak);
        for ((chunk, out), start) in chunks.iter().zip(words.as_chunks_mut::<LANES>().0).zip(starts.as_chunks_mut().0) {
            let mut codes = s.round_to_i32(s.mul(s.load(chunk), factor));
            s.store(s.narrow_i32_to_i8(codes), out);
            unrolled!(level < 3, {
                codes = s.add_i32(codes, s.exchange(codes, [1, 4, 8][level]));
            });
            let both = s.or(s.and(codes, s.splat_i32(0xffff)), s.shl_i32(s.exchange(codes, 2), 16));
            *start = s.first::<[u8; 4]>(s.mul_i16(both, s.splat_i16(-128)));
        }
    }

    fn accumulate<S: Simd>(_: S, _: S::V, _: S::V, _: S::V) -> S::V {
        unreachable!("words are multiplied four at a time")
    }

    #[inline(always)]
    fn weight<S: Simd>(s: S, weights: S::V, index: usize) -> S::V {
        <Bytes>::weight(s, weights, index)
    }

    fn record_bytes(_: usize) -> usize {
        HEADER_BYTES + BLOCK + BLOCK / 4
    }
}

/// A unit is eight vectors of Q8, plain or [`Folded`].
pub(super) struct Octets<const IS_FOLDED: bool>;

impl<const IS_FOLDED: bool> Operands for Octets<IS_FOLDED> {
    type Product = OctetBytes;
    const VECTORS: usize = Folded::VECTORS;
    const UNIT_BYTES: usize = if IS_FOLDED { Folded::UNIT_BYTES } else { Self::VECTORS * VECTOR_BYTES };
    const TILE_TOKENS: [usize; 2] = [4, 4];

    #[inline(always)]
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { if IS_FOLDED { Folded::vector(s, unit, index) } else { unit.read(index * VECTOR_BYTES) } }
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(s: S, sums: &mut [[S::V; P]; T], at: Place<P, T>) {
        // SAFETY: the caller's promise covers every read.
        unsafe {
            for p in 0..P {
                let (unit, mut eighth) = (at.units[p], s.zero());
                unrolled!(half < 2, {
                    let mut narrow = [s.zero(); T];
                    for t in 0..T {
                        narrow[t] = s.splat_i32(at.records[t].read(HEADER_BYTES + BLOCK + 4 * (2 * at.number + half)));
                    }
                    unrolled!(word < 4, {
                        let index = 4 * half + word;
                        at.fetch::<Self>(p, index);
                        let weights = if IS_FOLDED {
                            Folded::next(s, unit, index, &mut eighth)
                        } else {
                            Self::vector(s, unit, index)
                        };
                        for t in 0..T {
                            narrow[t] = s.dot_byte_pairs(Some(narrow[t]), weights, at.word::<S, Self>(s, t, index));
                        }
                    });
                    for t in 0..T {
                        sums[t][p] = s.dot_halves(sums[t][p], narrow[t], s.splat_i16(1));
                    }
                });
            }
        }
    }
}

impl<const IS_FOLDED: bool> Format for Octets<IS_FOLDED> {
    type Wide = Octets<false>;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        let mut longest = s.zero();
        for columns in columns.as_chunks::<16>().0 {
            let mut squares = [s.zero(); 2];
            unrolled!(input < 16, {
                squares[input / 2 % 2] = s.mul_add(columns[input], columns[input], squares[input / 2 % 2]);
            });
            longest = s.max(longest, s.max(squares[0], squares[1]));
        }
        let by_peak = if IS_FOLDED { Folded::scale(s, columns) } else { Plain::<Bytes>::scale(s, columns) };
        s.max(s.mul(s.sqrt(longest), s.splat(1.0 / WEIGHT_LENGTH)), by_peak)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        if IS_FOLDED {
            return Folded::encode(s, columns, unit);
        }
        for (columns, vector) in columns.chunks(4).zip(unit.as_chunks_mut::<VECTOR_BYTES>().0) {
            Plain::<Bytes>::encode(s, columns, vector);
        }
    }
}
