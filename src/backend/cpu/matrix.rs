//! A plan's matrices, packed into one allocation in the order in which the kernel reads them.

use std::ops::Range;

use super::calibration::{self, Seen};
use super::formats::choice::choose;
use super::kernel::MatrixKernel;
use super::layout::Group;
use super::pool::{Pool, Upcoming};
use super::product::GRAIN;
use super::shared::{Shared, carve};
use super::simd::{LANES, Simd};
use super::tile::{GROUP_PANELS, GROUP_ROWS};
use crate::memory::Pages;
use crate::plan::{Home, Matrix, MatrixId, Plan};
use crate::{ModelOptions, Result};

/// Where a matrix lies, and how it is read.
///
/// The first panels of all groups come first, then all second panels, and so on. A thread that works through
/// consecutive groups thus reads four long streams, which one core needs to fill the memory bus.
pub(super) struct Packed {
    pub kernel: Box<dyn MatrixKernel>,
    /// Columns of the matrix itself.
    pub width: usize,
    /// Padded to whole grains.
    pub columns: usize,
    pub groups: usize,
    /// Empty for an expert that is not in memory.
    pub bytes: Range<usize>,
    /// For quantised formats: what each column was divided by, and so its input must be multiplied by.
    pub factors: Option<Vec<f32>>,
    /// Whether a group holds 32 rows of the first half and the same 32 of the second, for a gate to join.
    paired: bool,
    panel_bytes: usize,
}

impl Packed {
    /// Chooses a format, for a matrix that is to lie from `start` on.
    pub fn new<S: Simd>(s: S, matrix: &Matrix, options: ModelOptions, paired: bool, start: usize) -> Self {
        let (kernel, width) = (choose(s, matrix, options), matrix.columns());
        let (columns, groups) = (width.next_multiple_of(GRAIN), matrix.rows().div_ceil(GROUP_ROWS));
        let panel_bytes = kernel.panel_bytes(columns);
        let bytes = start..start + GROUP_PANELS * groups * panel_bytes;
        Self { kernel, width, columns, groups, bytes, factors: None, paired, panel_bytes }
    }

    /// The bytes that it takes wherever it is packed.
    pub fn size(&self) -> usize {
        GROUP_PANELS * self.groups * self.panel_bytes
    }

    fn panel_offset(&self, group: usize, panel: usize) -> usize {
        self.bytes.start + (panel * self.groups + group) * self.panel_bytes
    }

    /// Which rows of the matrix a panel holds.
    fn source_rows(&self, rows: usize, group: usize, panel: usize) -> Range<usize> {
        let (first, end) = if self.paired {
            let half = panel / 2 * rows / 2;
            (half + group * GROUP_ROWS / 2 + panel % 2 * LANES, half + rows / 2)
        } else {
            (group * GROUP_ROWS + panel * LANES, rows)
        };
        first.min(end)..(first + LANES).min(end)
    }

    /// Reorders and pads a value for each row, as the rows were.
    pub fn in_packed_order(&self, values: &[f32]) -> Vec<f32> {
        let mut ordered = vec![0.0; self.groups * GROUP_ROWS];
        for (index, out) in ordered.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let source = &values[self.source_rows(values.len(), index / GROUP_PANELS, index % GROUP_PANELS)];
            out[..source.len()].copy_from_slice(source);
        }
        ordered
    }

    /// Reads a panel's rows, padded with zeros both ways.
    fn read_panel(&self, matrix: &Matrix, group: usize, panel: usize, values: &mut [f32]) -> Result<()> {
        let source = self.source_rows(matrix.rows(), group, panel);
        matrix.read_rows(source.clone(), values)?;
        values[source.len() * self.columns..].fill(0.0);
        if self.width < self.columns {
            for row in (0..source.len()).rev() {
                values.copy_within(row * self.width..(row + 1) * self.width, row * self.columns);
                values[row * self.columns..][self.width..self.columns].fill(0.0);
            }
        }
        Ok(())
    }
}

pub(super) struct Matrices {
    arena: Pages,
    pub packed: Vec<Packed>,
}

impl Matrices {
    /// Chooses formats and finds room. Each resident matrix must then be packed.
    pub fn allocate<S: Simd>(s: S, plan: &Plan, options: ModelOptions) -> Result<Self> {
        let mut paired = vec![false; plan.matrices.len()];
        plan.linears().for_each(|linear| paired[linear.matrix.0] = linear.epilogue.is_gated());
        plan.mixtures().flat_map(|op| &op.experts).for_each(|expert| paired[expert.gate_up.0] = true);
        let mut end = 0;
        let place = |(index, matrix): (usize, &Matrix)| {
            let mut packed = Packed::new(s, matrix, options, paired[index], end);
            if plan.placement.home(MatrixId(index)) != Home::Memory {
                packed.bytes.end = end;
            }
            end = packed.bytes.end;
            packed
        };
        let packed = plan.matrices.iter().enumerate().map(place).collect();
        Ok(Self { packed, ..Self::with_room(end).map_err(|error| error.context("the packed weights"))? })
    }

    pub fn with_room(bytes: usize) -> Result<Self> {
        Ok(Self { arena: Pages::dense(bytes)?, packed: Vec::new() })
    }

    pub fn pack(&mut self, pool: &mut Pool, id: MatrixId, matrix: &Matrix, seen: Option<Seen>) -> Result<()> {
        let (packed, arena) = (&self.packed[id.0], Shared::new(&mut self.arena));
        let factors =
            packed.kernel.is_rotated().then(|| calibration::factors(matrix, packed.columns, seen)).transpose()?;
        let inverses: Vec<f32> = factors.iter().flatten().map(|factor| 1.0 / factor).collect();
        pool.reserve_scratch(4 * LANES * packed.columns)?;
        pool.for_each(GROUP_PANELS * packed.groups, |task, mut scratch| {
            let (panel, group) = (task / packed.groups, task % packed.groups);
            // SAFETY: each task has its own panel.
            let out = unsafe { arena.slice(packed.panel_offset(group, panel), packed.panel_bytes) };
            if let Some(pack_codes) = packed.kernel.code_packer() {
                let rows = matrix.coded_rows(packed.source_rows(matrix.rows(), group, panel))?;
                out.fill(0);
                pack_codes(&rows, packed.width, packed.columns, out);
                return Ok(());
            }
            let values: &mut [f32] = carve(&mut scratch, LANES * packed.columns);
            packed.read_panel(matrix, group, panel, values)?;
            for row in values.chunks_exact_mut(packed.columns) {
                row.iter_mut().zip(&inverses).for_each(|(weight, inverse)| *weight *= inverse);
            }
            packed.kernel.pack(values, packed.columns, out);
            Ok(())
        })?;
        self.packed[id.0].factors = factors;
        Ok(())
    }

    pub fn get(&self, id: MatrixId) -> &Packed {
        &self.packed[id.0]
    }

    pub fn group(&self, matrix: &Packed, group: usize) -> Group<'_> {
        let bytes = &self.arena[matrix.panel_offset(group, 0)..matrix.bytes.end];
        Group { bytes, stride: matrix.groups * matrix.panel_bytes, columns: matrix.columns }
    }

    pub fn upcoming(&self, id: MatrixId) -> Upcoming {
        let (matrix, group) = (self.get(id), self.group(self.get(id), 0));
        Upcoming {
            start: group.bytes.as_ptr().addr(),
            stride: group.stride,
            tasks: matrix.groups,
            task_bytes: matrix.panel_bytes,
        }
    }

    /// Writes one row of a table, and zeros after it.
    pub fn unpack_row(&self, matrix: &Packed, row: usize, out: &mut [f32]) {
        let panel = &self.arena[matrix.panel_offset(row / GROUP_ROWS, row % GROUP_ROWS / LANES)..];
        matrix.kernel.unpack_row(panel, row % LANES, &mut out[..matrix.columns]);
        if let Some(factors) = &matrix.factors {
            out.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
        }
        out[matrix.width..].fill(0.0);
    }
}
