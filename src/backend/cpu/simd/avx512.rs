//! AVX-512 with VNNI: a vector is a register.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{HalfVector, QuarterVector, Simd, intrinsics};

#[derive(Debug, Clone, Copy)]
pub(in crate::backend::cpu) struct Avx512 {
    /// A field and not a type of its own, so that the kernels are not compiled once more.
    vbmi: bool,
}

impl Avx512 {
    pub fn detect(vbmi: bool) -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni")
            && (!vbmi || is_x86_feature_detected!("avx512vbmi") && is_x86_feature_detected!("avx512vbmi2"));
        present.then_some(Self { vbmi })
    }
}

/// In assembly, because the compiler would split the instruction in two and spill the sums. Not `pure`, so
/// that each stays beside the read that feeds it.
macro_rules! dot {
    ($name:ident, $instruction:literal) => {
        #[inline]
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn $name(mut sum: V, a: V, b: V) -> V {
            // SAFETY: the instruction is enabled here, and touches only these registers.
            unsafe {
                asm!(concat!($instruction, " {}, {}, {}"), inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
                    options(nomem, nostack, preserves_flags));
            }
            sum
        }
    };
}

dot!(dot_halves, "vpdpwssd");
dot!(dot_bytes, "vpdpbusd");

/// The instruction reads the word itself. With one fewer for each line, the processor reaches further ahead in memory.
///
/// # Safety
/// `words[INDEX]` must be readable.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn dot_bytes_with_word<const INDEX: usize>(mut sum: V, unsigned: V, words: *const i32) -> V {
    // SAFETY: the instruction is enabled here, and the caller's promise covers its read.
    unsafe {
        asm!("vpdpbusd {}, {}, dword ptr [{} + {}]{{1to16}}", inout(zmm_reg) sum, in(zmm_reg) unsigned, in(reg) words,
            const 4 * INDEX, options(readonly, nostack, preserves_flags));
    }
    sum
}

/// In assembly, because the kernels are compiled without VBMI. Not `pure` either.
macro_rules! vbmi {
    ($name:ident, $instruction:literal) => {
        /// # Safety
        /// The processor must have VBMI and VBMI2.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn $name(a: V, b: V) -> V {
            let result;
            // SAFETY: the caller's promise; it touches only these registers.
            unsafe {
                asm!($instruction, lateout(zmm_reg) result, in(zmm_reg) a, in(zmm_reg) b,
                    options(nomem, nostack, preserves_flags));
            }
            result
        }
    };
}

vbmi!(look_up_wide, "vpermb {0}, {2}, {1}");
vbmi!(shift_in_nibble, "vpshrdd {}, {}, {}, 4");

type V = __m512i;

impl Simd for Avx512 {
    type V = V;

    const NAME: &'static str = "AVX-512 VNNI";
    const MANY_REGISTERS: bool = true;
    const HAS_BYTE_DOT: bool = true;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            super::in_aligned_frame(kernel)
        }
        // SAFETY: `self` exists only where the processor has these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    unsafe fn dot_bytes_with_word(self, sum: V, unsigned: V, words: *const i32, index: usize) -> V {
        // SAFETY: `self` exists only where the processor has the instruction, and the caller's promise covers its read.
        unsafe {
            seq_macro::seq!(INDEX in 0..16 {
                match index {
                    #(INDEX => dot_bytes_with_word::<INDEX>(sum, unsigned, words),)*
                    _ => dot_bytes_with_word::<0>(sum, unsigned, words.add(index)),
                }
            })
        }
    }

    fn has_wide_look_up(self) -> bool {
        self.vbmi
    }

    #[inline(always)]
    fn look_up_wide(self, table: V, indices: V) -> V {
        assert!(self.vbmi);
        // SAFETY: `detect` has found the instructions.
        unsafe { look_up_wide(table, indices) }
    }

    #[inline(always)]
    fn shift_in_nibble(self, v: V, above: V) -> V {
        assert!(self.vbmi);
        // SAFETY: `detect` has found the instructions.
        unsafe { shift_in_nibble(v, above) }
    }

    intrinsics! {
        splat_i32(value: i32) -> V = _mm512_set1_epi32(value);
        add(a: V, b: V) -> V = _mm512_add_ps(cast(a), cast(b));
        sub(a: V, b: V) -> V = _mm512_sub_ps(cast(a), cast(b));
        mul(a: V, b: V) -> V = _mm512_mul_ps(cast(a), cast(b));
        div(a: V, b: V) -> V = _mm512_div_ps(cast(a), cast(b));
        max(a: V, b: V) -> V = _mm512_max_ps(cast(a), cast(b));
        min(a: V, b: V) -> V = _mm512_min_ps(cast(a), cast(b));
        sqrt(v: V) -> V = _mm512_sqrt_ps(cast(v));
        mul_add(a: V, b: V, c: V) -> V = _mm512_fmadd_ps(cast(a), cast(b), cast(c));
        select_less(a: V, b: V, then: V, otherwise: V) -> V =
            _mm512_mask_blend_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(cast(a), cast(b)), otherwise, then);
        round_to_i32(v: V) -> V = _mm512_cvtps_epi32(cast(v));
        i32_to_f32(v: V) -> V = _mm512_cvtepi32_ps(v);

        and(a: V, b: V) -> V = _mm512_and_si512(a, b);
        or(a: V, b: V) -> V = _mm512_or_si512(a, b);
        add_i32(a: V, b: V) -> V = _mm512_add_epi32(a, b);
        mul_i32(a: V, b: V) -> V = _mm512_mullo_epi32(a, b);
        max_i32(a: V, b: V) -> V = _mm512_max_epi32(a, b);
        shl_i32(v: V, bits: usize) -> V = _mm512_sll_epi32(v, _mm_cvtsi32_si128(bits as i32));
        shr_i32(v: V, bits: usize) -> V = _mm512_sra_epi32(v, _mm_cvtsi32_si128(bits as i32));

        add_i16(a: V, b: V) -> V = _mm512_add_epi16(a, b);
        mul_i16(a: V, b: V) -> V = _mm512_mullo_epi16(a, b);
        shl_i16(v: V, bits: usize) -> V = _mm512_sll_epi16(v, _mm_cvtsi32_si128(bits as i32));
        shr_i16(v: V, bits: usize) -> V = _mm512_sra_epi16(v, _mm_cvtsi32_si128(bits as i32));

        dot_halves(sum: V, a: V, b: V) -> V = dot_halves(sum, a, b);
        dot_byte_pairs(sum: Option<V>, unsigned: V, signed: V) -> V =
            _mm512_add_epi16(sum.unwrap_or(_mm512_setzero_si512()), _mm512_maddubs_epi16(unsigned, signed));
        dot_bytes(sum: V, unsigned: V, signed: V) -> V = dot_bytes(sum, unsigned, signed);

        look_up_bytes(table: V, indices: V) -> V = _mm512_shuffle_epi8(table, indices);
        exchange(v: V, distance: usize) -> V = match distance {
            1 => _mm512_shuffle_epi32::<0b10_11_00_01>(v),
            2 => _mm512_shuffle_epi32::<0b01_00_11_10>(v),
            4 => _mm512_shuffle_i32x4::<0b10_11_00_01>(v, v),
            _ => _mm512_shuffle_i32x4::<0b01_00_11_10>(v, v),
        };

        widen_u8_to_i16(bytes: HalfVector) -> V = _mm512_cvtepu8_epi16(cast(bytes));
        widen_u16_to_i32(halves: HalfVector) -> V = _mm512_cvtepu16_epi32(cast(halves));
        widen_f16(halves: HalfVector) -> V = _mm512_cvtph_ps(cast(halves));
        narrow_i32_to_i16(v: V) -> HalfVector = _mm512_cvtepi32_epi16(v);
        narrow_i32_to_i8(v: V) -> QuarterVector = _mm512_cvtepi32_epi8(v);
        narrow_to_f16(v: V) -> HalfVector = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(v));
    }
}
