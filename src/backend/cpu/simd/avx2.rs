//! AVX2, with or without AVX-VNNI: a vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{HalfVector, QuarterVector, Simd, intrinsics};

#[derive(Debug, Clone, Copy)]
pub(in crate::backend::cpu) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

type V = [__m256i; 2];

/// Defines methods by what they do to each of the two registers. Arguments after a semicolon are scalars.
macro_rules! by_register {
    ($($name:ident($($vector:ident),* $(; $scalar:ident: $type:ty)?) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: V,)* $($scalar: $type)?) -> V {
            // SAFETY: `self` exists only where the processor has these instructions, and none touches memory.
            unsafe { [{ $(let $vector = $vector[0];)* cast($body) }, { $(let $vector = $vector[1];)* cast($body) }] }
        }
    )*};
}

/// In assembly, because the compiler would reorder the integer sums and spill them. Not `pure`, so that each stays
/// beside the read that feeds it.
macro_rules! dot {
    ($name:ident, $features:literal, $($instruction:literal),+) => {
        #[inline]
        #[target_feature(enable = $features)]
        fn $name(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
            // SAFETY: the instructions are enabled here, and touch only these registers.
            unsafe {
                asm!($($instruction),+, sum = inout(ymm_reg) sum, a = in(ymm_reg) a, b = in(ymm_reg) b,
                    product = lateout(ymm_reg) _, options(nomem, nostack, preserves_flags));
            }
            sum
        }
    };
}

dot!(dot_halves, "avx2", "vpmaddwd {product}, {a}, {b}", "vpaddd {sum}, {sum}, {product}");
dot!(dot_byte_pairs, "avx2", "vpmaddubsw {product}, {a}, {b}", "vpaddw {sum}, {sum}, {product}");
dot!(vnni_halves, "avx2,avxvnni", "{{vex}} vpdpwssd {sum}, {a}, {b} /* {product} */");
dot!(vnni_bytes, "avx2,avxvnni", "{{vex}} vpdpbusd {sum}, {a}, {b} /* {product} */");

#[inline(always)]
fn split(bytes: HalfVector) -> [__m128i; 2] {
    cast(bytes)
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type V = V;

    const NAME: &'static str = if VNNI { "AVX-VNNI" } else { "AVX2" };
    const HAS_BYTE_DOT: bool = VNNI;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn plain<R>(kernel: impl FnOnce() -> R) -> R {
            super::in_aligned_frame(kernel)
        }
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            super::in_aligned_frame(kernel)
        }
        // SAFETY: `self` exists only where the processor has these features.
        unsafe { if VNNI { with_vnni(kernel) } else { plain(kernel) } }
    }

    by_register! {
        splat_i32(; value: i32) = _mm256_set1_epi32(value);
        add(a, b) = _mm256_add_ps(cast(a), cast(b));
        sub(a, b) = _mm256_sub_ps(cast(a), cast(b));
        mul(a, b) = _mm256_mul_ps(cast(a), cast(b));
        div(a, b) = _mm256_div_ps(cast(a), cast(b));
        max(a, b) = _mm256_max_ps(cast(a), cast(b));
        min(a, b) = _mm256_min_ps(cast(a), cast(b));
        sqrt(v) = _mm256_sqrt_ps(cast(v));
        mul_add(a, b, c) = _mm256_fmadd_ps(cast(a), cast(b), cast(c));
        select_less(a, b, then, otherwise) =
            _mm256_blendv_ps(cast(otherwise), cast(then), _mm256_cmp_ps::<_CMP_LT_OQ>(cast(a), cast(b)));
        round_to_i32(v) = _mm256_cvtps_epi32(cast(v));
        i32_to_f32(v) = _mm256_cvtepi32_ps(v);

        and(a, b) = _mm256_and_si256(a, b);
        or(a, b) = _mm256_or_si256(a, b);
        add_i32(a, b) = _mm256_add_epi32(a, b);
        mul_i32(a, b) = _mm256_mullo_epi32(a, b);
        max_i32(a, b) = _mm256_max_epi32(a, b);
        shl_i32(v; bits: usize) = _mm256_sll_epi32(v, _mm_cvtsi32_si128(bits as i32));
        shr_i32(v; bits: usize) = _mm256_sra_epi32(v, _mm_cvtsi32_si128(bits as i32));

        add_i16(a, b) = _mm256_add_epi16(a, b);
        mul_i16(a, b) = _mm256_mullo_epi16(a, b);
        shl_i16(v; bits: usize) = _mm256_sll_epi16(v, _mm_cvtsi32_si128(bits as i32));
        shr_i16(v; bits: usize) = _mm256_sra_epi16(v, _mm_cvtsi32_si128(bits as i32));

        dot_halves(sum, a, b) = if VNNI { vnni_halves(sum, a, b) } else { dot_halves(sum, a, b) };
    }

    #[inline(always)]
    fn dot_bytes(self, sum: V, unsigned: V, signed: V) -> V {
        if !VNNI {
            return super::dot_bytes_as_halves(self, sum, unsigned, signed);
        }
        // SAFETY: `self` exists only where the processor has AVX-VNNI.
        unsafe { [vnni_bytes(sum[0], unsigned[0], signed[0]), vnni_bytes(sum[1], unsigned[1], signed[1])] }
    }

    intrinsics! {
        dot_byte_pairs(sum: Option<V>, unsigned: V, signed: V) -> V = match sum {
            None => [_mm256_maddubs_epi16(unsigned[0], signed[0]), _mm256_maddubs_epi16(unsigned[1], signed[1])],
            Some(sum) => [dot_byte_pairs(sum[0], unsigned[0], signed[0]), dot_byte_pairs(sum[1], unsigned[1], signed[1])],
        };

        look_up_bytes(table: V, indices: V) -> V =
            [_mm256_shuffle_epi8(table[0], indices[0]), _mm256_shuffle_epi8(table[0], indices[1])];
        exchange(v: V, distance: usize) -> V = match distance {
            1 => [_mm256_shuffle_epi32::<0b10_11_00_01>(v[0]), _mm256_shuffle_epi32::<0b10_11_00_01>(v[1])],
            2 => [_mm256_shuffle_epi32::<0b01_00_11_10>(v[0]), _mm256_shuffle_epi32::<0b01_00_11_10>(v[1])],
            4 => [_mm256_permute2x128_si256::<1>(v[0], v[0]), _mm256_permute2x128_si256::<1>(v[1], v[1])],
            _ => [v[1], v[0]],
        };

        widen_u8_to_i16(bytes: HalfVector) -> V =
            [_mm256_cvtepu8_epi16(split(bytes)[0]), _mm256_cvtepu8_epi16(split(bytes)[1])];
        widen_u16_to_i32(halves: HalfVector) -> V =
            [_mm256_cvtepu16_epi32(split(halves)[0]), _mm256_cvtepu16_epi32(split(halves)[1])];
        widen_f16(halves: HalfVector) -> V = [_mm256_cvtph_ps(split(halves)[0]), _mm256_cvtph_ps(split(halves)[1])];
        narrow_i32_to_i16(v: V) -> HalfVector =
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(v[0], v[1]));
        narrow_i32_to_i8(v: V) -> QuarterVector = {
            let [low, high] = split(cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(v[0], v[1]))));
            _mm_packs_epi16(low, high)
        };
        narrow_to_f16(v: V) -> HalfVector = [
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(v[0])),
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(v[1])),
        ];
    }
}
