//! A plan's matrices, as the checkpoint holds them. Each back end packs them its own way.

use std::fmt::{self, Display};
use std::ops::Range;

use crate::Result;
use crate::weights::{Dtype, Tensor};

/// Tensors of equal width, stacked, so that projections of one input are one product.
#[derive(Debug, Clone)]
pub(crate) struct Matrix {
    pub parts: Vec<Tensor>,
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

    /// Writes the given rows to the start of `out`, one after the other.
    pub fn read_rows(&self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let columns = self.columns();
        let mut part_start = 0;
        for part in &self.parts {
            let part_end = part_start + part.shape()[0];
            let (first, end) = (rows.start.max(part_start), rows.end.min(part_end));
            if first < end {
                let out = &mut out[(first - rows.start) * columns..(end - rows.start) * columns];
                part.read((first - part_start) * columns, out)?;
            }
            part_start = part_end;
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
