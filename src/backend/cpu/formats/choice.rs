//! Which format serves which request.

use super::Format;
use super::floats::{AsFloats, Bf16, F16};
use super::folded::Folded;
use super::fp4::{ExactFp4, Fp4};
use super::fp8::{ExactFp8, Fp8};
use super::halves::Bf12;
use super::octets::Octets;
use super::paired::Paired;
use super::q4::Q4;
use super::trellis::Trellis;
use crate::backend::cpu::coded::CodedKernel;
use crate::backend::cpu::kernel::{Kernel, MatrixKernel};
use crate::backend::cpu::operands::Plain;
use crate::backend::cpu::product::{Bytes, Floats, Halves};
use crate::backend::cpu::simd::Simd;
use crate::plan::Matrix;
use crate::weights::Dtype;
use crate::{ModelOptions, Precision, Weights};

/// The kernel for `matrix`. Without an instruction that sums byte products in 32 bits, a few are summed in 16 first.
pub(in crate::backend::cpu) fn choose<S: Simd>(s: S, matrix: &Matrix, options: ModelOptions) -> Box<dyn MatrixKernel> {
    let options = matrix.options(options);
    let in_floats = || choose(s, matrix, ModelOptions { precision: Precision::Exact, ..options });
    match (options.precision, options.weights, matrix.dtype()) {
        (Precision::Fast, _, Dtype::Nvfp4 | Dtype::Mxfp4) => CodedKernel::<S, Fp4>::boxed(s),
        (Precision::Fast, _, Dtype::Fp8) => CodedKernel::<S, Fp8>::boxed(s),
        (Precision::Exact, _, Dtype::Nvfp4) => CodedKernel::<S, ExactFp4<false>>::boxed(s),
        (Precision::Exact, _, Dtype::Mxfp4) => CodedKernel::<S, ExactFp4<true>>::boxed(s),
        (Precision::Exact, _, Dtype::Fp8) => CodedKernel::<S, ExactFp8>::boxed(s),
        (_, Weights::Stored, Dtype::F32 | Dtype::U8 | Dtype::E4M3 | Dtype::E8M0) => {
            Kernel::<S, Plain<Floats>>::boxed(s)
        }
        (Precision::Exact, Weights::Stored, Dtype::Bf16) => Kernel::<S, Bf16>::boxed(s),
        (Precision::Exact, Weights::Stored, Dtype::F16) => Kernel::<S, F16>::boxed(s),
        (Precision::Exact, Weights::Q8, _) => Kernel::<S, AsFloats<Plain<Bytes>>>::boxed(s),
        (Precision::Exact, Weights::Q4, _) => Kernel::<S, AsFloats<Q4>>::boxed(s),
        (Precision::Fast, Weights::Stored, dtype) => {
            if const { !S::HAS_HALF_DOT } {
                in_floats()
            } else if dtype == Dtype::Bf16 {
                Kernel::<S, Bf12>::boxed(s)
            } else {
                Kernel::<S, Plain<Halves>>::boxed(s)
            }
        }
        (Precision::Fast, Weights::Q8, _) => {
            if const { S::HAS_BYTE_DOT } {
                q8::<S, Plain<Bytes>, Folded>(s, matrix)
            } else if const { S::HAS_HALF_DOT } {
                q8::<S, Octets<false>, Octets<true>>(s, matrix)
            } else {
                in_floats()
            }
        }
        (Precision::Fast, Weights::Q4, _) => {
            if const { S::MANY_REGISTERS } && s.has_wide_look_up() {
                Kernel::<S, Trellis>::boxed(s)
            } else if const { S::HAS_BYTE_DOT } {
                Kernel::<S, Q4>::boxed(s)
            } else {
                Kernel::<S, Paired>::boxed(s)
            }
        }
    }
}

fn q8<S: Simd, Eight: Format, Seven: Format>(s: S, matrix: &Matrix) -> Box<dyn MatrixKernel> {
    if matrix.is_forgiving { Kernel::<S, Seven>::boxed(s) } else { Kernel::<S, Eight>::boxed(s) }
}
