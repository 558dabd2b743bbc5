//! Shows a buffer's rows to code on the host, in the middle of a step.

use bytemuck::{cast_slice, cast_slice_mut};

use super::memory::Gpu;
use super::workspace::{Rows, Workspace};
use crate::Result;
use crate::backend::Span;
use crate::plan::Visit;

pub(super) struct HostVisit {
    op: Visit,
    buffer: Rows,
}

impl HostVisit {
    pub fn new(work: &mut Workspace, op: &Visit) -> Result<Self> {
        Ok(Self { op: op.clone(), buffer: work.buffer(op.buffer)? })
    }

    pub fn is_heeded(&self, spans: &[Span]) -> bool {
        spans.iter().any(|span| span.heeds(&self.op))
    }

    /// `spans` fit a step. The device is not held while the host's code runs, which may free memory on it.
    pub fn run(&self, gpu: &Gpu, spans: &mut [Span]) -> Result<()> {
        let (stride, columns) = (self.buffer.stride as usize, &self.op.columns);
        let mut all = vec![0.0; stride * spans.iter().map(|span| span.tokens.len()).sum::<usize>()];
        // SAFETY: the buffer has a row for each token of a step.
        unsafe { gpu.device.lock().download(self.buffer.data, cast_slice_mut(&mut all)) }?;
        let mut rows = all.chunks_mut(stride).map(|row| &mut row[columns.clone()]);
        for span in spans {
            let own: Vec<_> = rows.by_ref().take(span.tokens.len()).collect();
            let mut values: Vec<f32> = own.iter().flat_map(|row| row.iter().copied()).collect();
            span.visit(&self.op, &mut values)?;
            own.into_iter().zip(values.chunks(columns.len())).for_each(|(row, values)| row.copy_from_slice(values));
        }
        if !self.op.writes() {
            return Ok(());
        }
        let mut device = gpu.device.lock();
        // SAFETY: as above, and the copy has ended before its source is dropped.
        unsafe { device.upload(cast_slice(&all), self.buffer.data) }.and(device.finish())
    }
}
