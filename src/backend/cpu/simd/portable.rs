//! Plain loops over the lanes, which the compiler vectorises for whatever it targets.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::cast;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{HalfVector, LANES, QuarterVector, Simd};

#[derive(Debug, Clone, Copy)]
pub(in crate::backend::cpu) struct Portable;

type V = [u32; LANES];

/// Defines methods by what they do to each lane of a type. Arguments after a semicolon are scalars.
macro_rules! by_lane {
    ($($name:ident<$lane:ty>($($vector:ident),* $(; $scalar:ident)?) = $body:expr;)*) => {$(
        #[inline]
        fn $name(self, $($vector: V,)* $($scalar: usize)?) -> V {
            const COUNT: usize = size_of::<V>() / size_of::<$lane>();
            $(let $vector: [$lane; COUNT] = cast($vector);)*
            cast(from_fn::<_, COUNT, _>(|lane| {
                $(let $vector = $vector[lane];)*
                $body
            }))
        }
    )*};
}

/// Adding this leaves a small number's integer part, rounded, in the low bits.
const ROUNDER: f32 = 12_582_912.0;

impl Simd for Portable {
    type V = V;

    const NAME: &'static str = "portable";
    const MOST_TOKENS: usize = 2;
    const HAS_HALF_DOT: bool = false;

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline]
    fn splat_i32(self, value: i32) -> V {
        [value as u32; LANES]
    }

    by_lane! {
        add<f32>(a, b) = a + b;
        sub<f32>(a, b) = a - b;
        mul<f32>(a, b) = a * b;
        div<f32>(a, b) = a / b;
        max<f32>(a, b) = if a > b { a } else { b };
        min<f32>(a, b) = if a < b { a } else { b };
        sqrt<f32>(v) = v.sqrt();
        // Not fused: where the processor cannot, a library would do it, slowly.
        mul_add<f32>(a, b, c) = a * b + c;
        select_less<f32>(a, b, then, otherwise) = if a < b { then } else { otherwise };
        round_to_i32<f32>(v) = (v + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
        i32_to_f32<i32>(v) = v as f32;

        and<u32>(a, b) = a & b;
        or<u32>(a, b) = a | b;
        add_i32<i32>(a, b) = a.wrapping_add(b);
        mul_i32<i32>(a, b) = a.wrapping_mul(b);
        max_i32<i32>(a, b) = a.max(b);
        shl_i32<i32>(v; bits) = v << bits;
        shr_i32<i32>(v; bits) = v >> bits;

        add_i16<i16>(a, b) = a.wrapping_add(b);
        mul_i16<i16>(a, b) = a.wrapping_mul(b);
        shl_i16<i16>(v; bits) = v << bits;
        shr_i16<i16>(v; bits) = v >> bits;
    }

    /// In both products, `black_box` has the result stored whole. Without that, the compiler takes the lanes apart.
    #[inline]
    fn dot_halves(self, sum: V, a: V, b: V) -> V {
        let (a, b): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(a), cast(b));
        let products: [i32; 2 * LANES] = from_fn(|half| i32::from(a[half]) * i32::from(b[half]));
        black_box(from_fn(|lane| {
            sum[lane].wrapping_add(products[2 * lane].wrapping_add(products[2 * lane + 1]) as u32)
        }))
    }

    #[inline]
    fn look_up_bytes(self, table: V, indices: V) -> V {
        let (table, indices): ([u8; 64], [u8; 64]) = (cast(table), cast(indices));
        cast(indices.map(|index| table[usize::from(index & 15)]))
    }

    #[inline]
    fn dot_byte_pairs(self, sum: Option<V>, unsigned: V, signed: V) -> V {
        let [sum, unsigned, signed]: [[i16; 2 * LANES]; 3] = cast([sum.unwrap_or_default(), unsigned, signed]);
        cast(black_box(from_fn::<_, { 2 * LANES }, _>(|half| {
            let (unsigned, signed) = (unsigned[half], signed[half]);
            let (low, high) = ((unsigned & 0xff) * (signed << 8 >> 8), (unsigned >> 8 & 0xff) * (signed >> 8));
            sum[half].wrapping_add(low).wrapping_add(high)
        })))
    }

    #[inline]
    fn exchange(self, v: V, distance: usize) -> V {
        from_fn(|lane| v[(lane ^ distance) % LANES])
    }

    #[inline]
    fn widen_u8_to_i16(self, bytes: HalfVector) -> V {
        cast(cast::<_, [u8; 2 * LANES]>(bytes).map(u16::from))
    }

    #[inline]
    fn widen_u16_to_i32(self, halves: HalfVector) -> V {
        cast::<_, [u16; LANES]>(halves).map(u32::from)
    }

    /// Both conversions are long, and would be repeated at every place in an unrolled loop.
    #[inline(never)]
    fn widen_f16(self, halves: HalfVector) -> V {
        let mut floats = [0.0; LANES];
        cast::<_, [f16; LANES]>(halves).convert_to_f32_slice(&mut floats);
        cast(floats)
    }

    #[inline]
    fn narrow_i32_to_i16(self, v: V) -> HalfVector {
        cast(v.map(|lane| lane as u16))
    }

    #[inline]
    fn narrow_i32_to_i8(self, v: V) -> QuarterVector {
        cast(v.map(|lane| lane as u8))
    }

    #[inline(never)]
    fn narrow_to_f16(self, v: V) -> HalfVector {
        cast(cast::<_, [f32; LANES]>(v).map(f16::from_f32))
    }
}
