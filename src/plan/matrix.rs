//! A plan's matrices, as the checkpoint holds them. Each back end packs them its own way.

use std::fmt::{self, Display};
use std::ops::Range;

use crate::weights::{CodedRow, Dtype, Tensor};
use crate::{ModelOptions, Precision, Result, Weights};

/// How far a model's options may coarsen a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rounding {
    Any,
    /// It is never quantised.
    Stored,
    /// Nor are its inputs rounded.
    None,
}

/// Tensors of equal width, stacked, so that projections of one input are one product.
#[derive(Debug, Clone)]
pub(crate) struct Matrix {
    pub parts: Vec<Tensor>,
    pub rounding: Rounding,
}

impl Matrix {
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.shape()[0]).sum()
    }

    pub fn columns(&self) -> usize {
        self.parts[0].shape()[1]
    }

    /// A type that holds every part exactly.
    pub fn dtype(&self) -> Dtype {
        let first = self.parts[0].dtype();
        if self.parts.iter().all(|part| part.dtype() == first) { first } else { Dtype::F32 }
    }

    /// What becomes of a model's options for this matrix. One that the checkpoint has quantised stays as it is.
    pub fn options(&self, options: ModelOptions) -> ModelOptions {
        match self.rounding {
            Rounding::Any if !self.dtype().is_coded() => options,
            Rounding::Any | Rounding::Stored => ModelOptions { weights: Weights::Stored, ..options },
            Rounding::None => ModelOptions { weights: Weights::Stored, precision: Precision::Exact },
        }
    }

    /// The given rows of a matrix whose parts are all quantised.
    pub fn coded_rows(&self, rows: Range<usize>) -> Result<Vec<CodedRow>> {
        let mut coded = Vec::new();
        for (part, rows) in self.pieces(rows) {
            coded.extend(part.coded_rows(rows)?);
        }
        Ok(coded)
    }

    /// The parts that hold the given rows, each with its own numbers for them.
    fn pieces(&self, rows: Range<usize>) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        let pieces = self.parts.iter().scan(0, move |end, part| {
            let start = std::mem::replace(end, *end + part.shape()[0]);
            Some((part, rows.start.clamp(start, *end) - start..rows.end.clamp(start, *end) - start))
        });
        pieces.filter(|(_, rows)| !rows.is_empty())
    }

    /// Writes the given rows to the start of `out`, one after the other.
    pub fn read_rows(&self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let (columns, mut done) = (self.columns(), 0);
        for (part, rows) in self.pieces(rows) {
            part.read(rows.start * columns, &mut out[done * columns..][..rows.len() * columns])?;
            done += rows.len();
        }
        Ok(())
    }
}

impl Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.parts.iter().map(|part| part.name().trim_end_matches(".weight")).collect();
        write!(f, "<{} {}x{}>", names.join(" | "), self.rows(), self.columns())
    }
}
