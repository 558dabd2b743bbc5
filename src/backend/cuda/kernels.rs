//! The kernels' sources, and the variants that are compiled from them.

use crate::Dtype;

macro_rules! sources {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("kernels/", $name)))),+]
    };
}

/// Every file, by the name under which others include it.
pub(super) const SOURCES: [(&str, &str); 19] = sources!(
    "attend_bf16.cu",
    "attend_f32.cu",
    "attention.cuh",
    "cache.cuh",
    "common.cuh",
    "embed.cu",
    "encode.cu",
    "epilogue.cuh",
    "finish.cu",
    "formats.cuh",
    "greedy.cu",
    "inputs.cuh",
    "intrinsics.cuh",
    "keep.cu",
    "merge.cu",
    "product.cu",
    "sums.cuh",
    "turns.cu",
    "widen.cu"
);

/// Rows of a matrix that a warp multiplies together.
pub(super) const TILE: usize = 16;
/// Widths are padded to this many columns.
pub(super) const GRAIN: usize = 64;
/// Columns that share a scale and a rotation.
pub(super) const BLOCK: usize = 256;
/// The shared memory in which a product can encode a single token for itself.
pub(super) const FUSED_BYTES: usize = 32 << 10;

/// How a matrix is kept on the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Stored(Dtype),
    Q8,
    Q4,
}

/// What activations are rounded to for a product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Number {
    Float(Dtype),
    I8,
}

impl Number {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::I8 => 1,
        }
    }
}

/// A kernel with its compile-time choices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Variant {
    AttendBf16 { head: usize, slice: usize },
    AttendF32 { slice: usize },
    Embed(Format),
    Encode(Number),
    Finish,
    Greedy,
    Keep,
    Merge,
    Product { format: Format, number: Number, tokens: usize },
    Turns,
    Widen(Format, Dtype),
}

impl Variant {
    /// A translation unit that defines `kernel`.
    pub fn source(&self) -> String {
        let format_type = |format| match format {
            Format::Stored(dtype) => format!("#define FORMAT Stored<{dtype:?}>\n"),
            quantised => format!("#define FORMAT {quantised:?}\n"),
        };
        let number_type = |number| match number {
            Number::Float(dtype) => format!("#define NUMBER {dtype:?}\n"),
            Number::I8 => "#define NUMBER I8\n".into(),
        };
        let size = |name, value| format!("constexpr unsigned {name} = {value};\n");
        let (file, choices) = match *self {
            Self::AttendBf16 { head, slice } => ("attend_bf16", vec![size("HEAD", head), size("SLICE", slice)]),
            Self::AttendF32 { slice } => ("attend_f32", vec![size("SLICE", slice)]),
            Self::Embed(format) => ("embed", vec![format_type(format)]),
            Self::Encode(number) => ("encode", vec![number_type(number)]),
            Self::Finish => ("finish", vec![]),
            Self::Greedy => ("greedy", vec![]),
            Self::Keep => ("keep", vec![]),
            Self::Merge => ("merge", vec![]),
            Self::Product { format, number, tokens } => {
                let sizes = size("TOKENS", tokens) + &size("FUSED_BYTES", FUSED_BYTES);
                ("product", vec![format_type(format), number_type(number), sizes])
            }
            Self::Turns => ("turns", vec![]),
            Self::Widen(format, dtype) => ("widen", vec![format_type(format), number_type(Number::Float(dtype))]),
        };
        format!("{}#include \"{file}.cu\"\n", choices.concat())
    }
}
