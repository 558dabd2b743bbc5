//! Q8: a byte for each weight, and a scale for each row and block.

use super::{Format, join, peak_scale};
use crate::backend::cpu::operands::Plain;
use crate::backend::cpu::product::Bytes;
use crate::backend::cpu::simd::{Simd, unrolled};

impl Format for Plain<Bytes> {
    type Wide = Self;
    const ROTATED: bool = true;

    #[inline(always)]
    fn scale<S: Simd>(s: S, columns: &[S::V]) -> S::V {
        peak_scale(s, columns, 127.0)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, columns: &[S::V], unit: &mut [u8]) {
        let mut bytes = [s.zero(); 4];
        unrolled!(index < 4, {
            bytes[index] = s.add_i32(s.round_to_i32(columns[index]), s.splat_i32(128));
        });
        s.store(join(s, bytes), unit);
    }
}
