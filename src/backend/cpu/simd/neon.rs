//! NEON with dot products: a vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::array::from_fn;

use bytemuck::cast;

use super::{HalfVector, QuarterVector, Simd};

#[derive(Debug, Clone, Copy)]
pub(in crate::backend::cpu) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

type Quarter = int32x4_t;
type V = [Quarter; 4];

/// In assembly, because the intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sum: Quarter, a: int8x16_t, b: int8x16_t) -> Quarter {
    // SAFETY: the instruction is enabled here, and touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(nomem, nostack, preserves_flags));
    }
    sum
}

/// Defines methods by what they do to each register. Arguments after a semicolon are scalars.
macro_rules! by_quarter {
    ($($name:ident($($vector:ident),* $(; $scalar:ident)?) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: V,)* $($scalar: usize)?) -> V {
            seq_macro::seq!(QUARTER in 0..4 {
                // SAFETY: `self` exists only where the processor has these instructions, and none touches memory.
                unsafe { [#({ $(let $vector = cast($vector[QUARTER]);)* cast($body) },)*] }
            })
        }
    )*};
}

impl Simd for Neon {
    type V = V;

    const NAME: &'static str = "NEON";
    const HAS_BYTE_DOT: bool = true;
    const HAS_HALF_DOT: bool = false;
    const BYTE_BIAS: i32 = 128;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only where the processor has this feature.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> V {
        // SAFETY: every aarch64 processor has NEON.
        [unsafe { vdupq_n_s32(value) }; 4]
    }

    by_quarter! {
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        sqrt(v) = vsqrtq_f32(v);
        mul_add(a, b, c) = vfmaq_f32(c, a, b);
        select_less(a, b, then, otherwise) = vbslq_s32(vcltq_f32(a, b), then, otherwise);
        round_to_i32(v) = vcvtnq_s32_f32(v);
        i32_to_f32(v) = vcvtq_f32_s32(v);

        and(a, b) = vandq_s32(a, b);
        or(a, b) = vorrq_s32(a, b);
        add_i32(a, b) = vaddq_s32(a, b);
        mul_i32(a, b) = vmulq_s32(a, b);
        max_i32(a, b) = vmaxq_s32(a, b);
        shl_i32(v; bits) = vshlq_s32(v, vdupq_n_s32(bits as i32));
        shr_i32(v; bits) = vshlq_s32(v, vdupq_n_s32(-(bits as i32)));

        add_i16(a, b) = vaddq_s16(a, b);
        mul_i16(a, b) = vmulq_s16(a, b);
        shl_i16(v; bits) = vshlq_s16(v, vdupq_n_s16(bits as i16));
        shr_i16(v; bits) = vshlq_s16(v, vdupq_n_s16(-(bits as i16)));

        dot_halves(sum, a, b) =
            vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
        dot_bytes(sum, unsigned, signed) = signed_dot(sum, veorq_s8(unsigned, vdupq_n_s8(i8::MIN)), signed);
        look_up_bytes(table, indices) = vqtbl1q_u8(table, indices);
    }

    #[inline(always)]
    fn dot_byte_pairs(self, sum: Option<V>, unsigned: V, signed: V) -> V {
        let low_byte = self.splat_i16(0xff);
        let low = self.mul_i16(self.and(unsigned, low_byte), self.shr_i16(self.shl_i16(signed, 8), 8));
        let high = self.mul_i16(self.and(self.shr_i16(unsigned, 8), low_byte), self.shr_i16(signed, 8));
        self.add_i16(sum.unwrap_or(self.zero()), self.add_i16(low, high))
    }

    #[inline(always)]
    fn exchange(self, v: V, distance: usize) -> V {
        // SAFETY: every aarch64 processor has NEON.
        from_fn(|index| unsafe {
            match distance {
                1 => vrev64q_s32(v[index]),
                2 => vextq_s32::<2>(v[index], v[index]),
                _ => v[index ^ (distance / 4)],
            }
        })
    }

    #[inline(always)]
    fn widen_u8_to_i16(self, bytes: HalfVector) -> V {
        // SAFETY: every aarch64 processor has NEON.
        from_fn(|index| cast(unsafe { vmovl_u8(cast(bytes[index])) }))
    }

    #[inline(always)]
    fn widen_u16_to_i32(self, halves: HalfVector) -> V {
        // SAFETY: every aarch64 processor has NEON.
        from_fn(|index| cast(unsafe { vmovl_u16(cast(halves[index])) }))
    }

    #[inline(always)]
    fn widen_f16(self, halves: HalfVector) -> V {
        from_fn(|index| {
            let (narrow, wide): (uint16x4_t, Quarter);
            narrow = cast(halves[index]);
            // SAFETY: every aarch64 processor has this instruction, which touches only these registers.
            unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", out(vreg) wide, in(vreg) narrow, options(nomem, nostack)) };
            wide
        })
    }

    #[inline(always)]
    fn narrow_i32_to_i16(self, v: V) -> HalfVector {
        // SAFETY: every aarch64 processor has NEON.
        from_fn(|index| cast(unsafe { vmovn_s32(v[index]) }))
    }

    #[inline(always)]
    fn narrow_i32_to_i8(self, v: V) -> QuarterVector {
        let halves: [int16x8_t; 2] = cast(self.narrow_i32_to_i16(v));
        // SAFETY: every aarch64 processor has NEON.
        from_fn(|index| cast(unsafe { vmovn_s16(halves[index]) }))
    }

    #[inline(always)]
    fn narrow_to_f16(self, v: V) -> HalfVector {
        from_fn(|index| {
            let narrow: uint16x4_t;
            // SAFETY: every aarch64 processor has this instruction, which touches only these registers.
            unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", out(vreg) narrow, in(vreg) v[index], options(nomem, nostack)) };
            cast(narrow)
        })
    }
}
