//! One vector type, 16 lanes of 32 bits, on every instruction set. Kernels are written once over it.
//!
//! A value of a [`Simd`] type exists only where the processor has its instructions, so its methods are safe.
//! Everything here and in the kernels is `inline(always)`: it takes on the instruction set of the [`Simd::enable`]
//! that it is inlined into, and is very slow outside one.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(super) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::Pod;
#[cfg(target_arch = "aarch64")]
pub(super) use neon::Neon;
pub(super) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use {avx2::Avx2, avx512::Avx512};

pub(super) const LANES: usize = 16;
pub(super) const VECTOR_BYTES: usize = 64;

/// Half a vector, and a quarter. As arrays, the compiler would move them a byte at a time.
#[cfg(target_arch = "x86_64")]
pub(super) use std::arch::x86_64::{__m128i as QuarterVector, __m256i as HalfVector};
#[cfg(not(target_arch = "x86_64"))]
pub(super) type HalfVector = [u64; 4];
#[cfg(not(target_arch = "x86_64"))]
pub(super) type QuarterVector = [u64; 2];

/// Methods without a type in their name treat the lanes as `f32`. Integer arithmetic wraps.
pub(super) trait Simd: Copy + Send + Sync + 'static {
    type V: Pod;

    const NAME: &'static str;
    /// Whether 32 vectors fit in registers, rather than 8.
    const MANY_REGISTERS: bool = false;
    /// The most tokens in a tile.
    const MOST_TOKENS: usize = 8;
    /// Whether [`Self::dot_bytes`] is one instruction.
    const HAS_BYTE_DOT: bool = false;
    /// Whether [`Self::dot_halves`] is less work than the same products in `f32`.
    const HAS_HALF_DOT: bool = true;
    /// What [`Self::dot_bytes`] takes off each unsigned byte first, where both sides must be signed.
    const BYTE_BIAS: i32 = 0;

    /// Runs `kernel`, which must be an `#[inline(always)]` closure, compiled for this instruction set.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat_i32(self, value: i32) -> Self::V;

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `b` if either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// `b` if either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    fn sqrt(self, v: Self::V) -> Self::V;
    /// `a * b + c`
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `if a < b { then } else { otherwise }`
    fn select_less(self, a: Self::V, b: Self::V, then: Self::V, otherwise: Self::V) -> Self::V;
    /// To the nearest `i32`, ties to even, for magnitudes below 2²².
    fn round_to_i32(self, v: Self::V) -> Self::V;
    fn i32_to_f32(self, v: Self::V) -> Self::V;

    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn add_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn max_i32(self, a: Self::V, b: Self::V) -> Self::V;
    fn shl_i32(self, v: Self::V, bits: usize) -> Self::V;
    /// Keeps the sign.
    fn shr_i32(self, v: Self::V, bits: usize) -> Self::V;

    fn add_i16(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul_i16(self, a: Self::V, b: Self::V) -> Self::V;
    fn shl_i16(self, v: Self::V, bits: usize) -> Self::V;
    /// Keeps the sign.
    fn shr_i16(self, v: Self::V, bits: usize) -> Self::V;

    /// Adds to each 32-bit lane the products of its two pairs of `i16`.
    fn dot_halves(self, sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
    /// Adds to each 16-bit lane, or to zero, the products of its two pairs of bytes. Together they must fit 16 bits.
    fn dot_byte_pairs(self, sum: Option<Self::V>, unsigned: Self::V, signed: Self::V) -> Self::V;

    /// Adds to each 32-bit lane the products of its four pairs of bytes.
    #[inline(always)]
    fn dot_bytes(self, sum: Self::V, unsigned: Self::V, signed: Self::V) -> Self::V {
        dot_bytes_as_halves(self, sum, unsigned, signed)
    }

    /// The same, with `words[index]` as the signed bytes of every lane.
    ///
    /// # Safety
    /// That word must be readable.
    #[inline(always)]
    unsafe fn dot_bytes_with_word(self, sum: Self::V, unsigned: Self::V, words: *const i32, index: usize) -> Self::V {
        // SAFETY: the caller's promise.
        self.dot_bytes(sum, unsigned, self.splat_i32(unsafe { words.add(index).read_unaligned() }))
    }

    /// For each byte of `indices`, which is below 16, that byte of `table`. The table repeats every 16 bytes.
    fn look_up_bytes(self, table: Self::V, indices: Self::V) -> Self::V;

    /// Whether the next two methods may be called.
    fn has_wide_look_up(self) -> bool {
        false
    }

    /// For the lowest six bits of each byte of `indices`, that byte of `table`.
    fn look_up_wide(self, _table: Self::V, _indices: Self::V) -> Self::V {
        unreachable!("this instruction set has no wide look-up")
    }

    /// Shifts each lane right by four bits, and fills it from the lowest four of `above`.
    fn shift_in_nibble(self, _v: Self::V, _above: Self::V) -> Self::V {
        unreachable!("this instruction set has no wide look-up")
    }

    /// Lane `i` becomes lane `i ^ distance`, for a distance of 1, 2, 4 or 8.
    fn exchange(self, v: Self::V, distance: usize) -> Self::V;

    fn widen_u8_to_i16(self, bytes: HalfVector) -> Self::V;
    fn widen_u16_to_i32(self, halves: HalfVector) -> Self::V;
    fn widen_f16(self, halves: HalfVector) -> Self::V;
    /// For lanes that are in range.
    fn narrow_i32_to_i16(self, v: Self::V) -> HalfVector;
    /// For lanes that are in range.
    fn narrow_i32_to_i8(self, v: Self::V) -> QuarterVector;
    fn narrow_to_f16(self, v: Self::V) -> HalfVector;

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat_i32(0)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::V {
        self.splat_i32(value.to_bits() as i32)
    }

    #[inline(always)]
    fn splat_i16(self, value: i16) -> Self::V {
        self.splat_i32(i32::from(value) << 16 | i32::from(value as u16))
    }

    /// The vector at the start of `from`.
    #[inline(always)]
    fn load<T: Pod>(self, from: &[T]) -> Self::V {
        read(from)
    }

    /// Writes a vector, or part of one, to the start of `to`.
    #[inline(always)]
    fn store<V: Pod, T: Pod>(self, v: V, to: &mut [T]) {
        assert!(size_of_val(to) >= size_of::<V>());
        // SAFETY: in bounds, and any bytes are valid for both types.
        unsafe { to.as_mut_ptr().cast::<V>().write_unaligned(v) }
    }

    #[inline(always)]
    fn first<T: Pod>(self, v: Self::V) -> T {
        bytemuck::cast::<_, [T; LANES]>(v)[0]
    }
}

/// The vector, or part of one, at the start of `from`.
#[inline(always)]
pub(super) fn read<V: Pod, T: Pod>(from: &[T]) -> V {
    assert!(size_of_val(from) >= size_of::<V>());
    // SAFETY: in bounds, and any bytes are valid for both types.
    unsafe { from.as_ptr().cast::<V>().read_unaligned() }
}

#[inline(always)]
fn dot_bytes_as_halves<S: Simd>(s: S, sum: S::V, unsigned: S::V, signed: S::V) -> S::V {
    let low = s.splat_i16(0xff);
    let sum = s.dot_halves(sum, s.and(unsigned, low), s.shr_i16(s.shl_i16(signed, 8), 8));
    s.dot_halves(sum, s.and(s.shr_i16(unsigned, 8), low), s.shr_i16(signed, 8))
}

/// Runs a kernel in a frame that is aligned to a cache line. LLVM aligns one for its variables, but not for the
/// registers that it spills, which would then straddle lines and even pages.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn in_aligned_frame<R>(kernel: impl FnOnce() -> R) -> R {
    std::hint::black_box(&std::mem::MaybeUninit::<std::arch::x86_64::__m512i>::uninit());
    kernel()
}

/// Defines [`Simd`] methods, each as one expression of intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only where the processor has these instructions, and none touches memory.
            unsafe { bytemuck::cast($body) }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
use intrinsics;

/// `for $index in 0..$count $body`, always unrolled, so that `$index` is a constant. A count that is not a literal
/// comes with its largest value.
macro_rules! unrolled {
    ($index:ident < $count:literal, $body:block) => {
        seq_macro::seq!(INDEX in 0..$count {{
            let $index: usize = INDEX;
            $body
        }})
    };
    ($index:ident < $count:expr, $most:literal, $body:block) => {{
        assert!($count <= $most);
        seq_macro::seq!(INDEX in 0..$most {
            if const { INDEX < $count } {
                let $index: usize = INDEX;
                $body
            }
        });
    }};
}

pub(super) use unrolled;
