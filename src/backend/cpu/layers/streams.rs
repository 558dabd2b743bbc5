//! The sequences of a step, with their latents and recurrent state.

use std::ops::Range;

use arrayvec::ArrayVec;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::backend::cpu::shared::Shared;
use crate::backend::cpu::simd::{LANES, Simd, read};
use crate::backend::{MAX_STEP_TOKENS, Span};
use crate::cache::{History, KvDtype, StateShape};
use crate::memory::Pages;

pub(super) struct Stream<'a> {
    /// Its rows of the buffers.
    pub rows: Range<usize>,
    /// That of its first row.
    position: usize,
    latents: Shared<'a, u8>,
    start: Option<&'a [f32]>,
    recurrent: Shared<'a, f32>,
    shape: StateShape,
    dtype: KvDtype,
}

impl Stream<'_> {
    pub fn position(&self, row: usize) -> usize {
        self.position + row - self.rows.start
    }

    /// A part of the recurrent state as it was before the step, to be updated in place.
    ///
    /// # Safety
    /// Nothing else may use that part while the result lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn resume(&self, part: Range<usize>) -> &mut [f32] {
        // SAFETY: the caller's promise.
        let state = unsafe { self.recurrent.slice(part.start, part.len()) };
        if let Some(start) = self.start {
            state.copy_from_slice(&start[part]);
        }
        state
    }

    fn bytes(&self, history: History, index: usize) -> (usize, usize) {
        let value_bytes = if self.dtype == KvDtype::F32 { 4 } else { 2 };
        (self.shape.row(history, index).start * value_bytes, history.width * value_bytes)
    }

    /// # Safety
    /// Nothing else may use this row meanwhile.
    pub unsafe fn write(&self, history: History, index: usize, values: &[f32]) {
        let (at, length) = self.bytes(history, index);
        // SAFETY: the caller's promise.
        let row = unsafe { self.latents.slice(at, length) };
        match self.dtype {
            KvDtype::F32 => row.copy_from_slice(bytemuck::cast_slice(values)),
            _ => bytemuck::cast_slice_mut::<_, f16>(row).convert_from_f32_slice(values),
        }
    }

    /// Copies a row to the start of `out`.
    ///
    /// # Safety
    /// Nothing may write this row meanwhile.
    #[inline(always)]
    pub unsafe fn read<S: Simd>(&self, s: S, history: History, index: usize, out: &mut [f32]) {
        let (at, length) = self.bytes(history, index);
        // SAFETY: the caller's promise.
        let (row, out) = (unsafe { self.latents.read(at, length) }, &mut out[..history.width]);
        if self.dtype == KvDtype::F32 {
            return out.copy_from_slice(bytemuck::cast_slice(row));
        }
        let (vectors, tail) = bytemuck::cast_slice::<_, f16>(row).as_chunks::<LANES>();
        let (out, out_tail) = out.as_chunks_mut::<LANES>();
        for (halves, out) in vectors.iter().zip(out) {
            s.store(s.widen_f16(read(halves)), out);
        }
        tail.iter().zip(out_tail).for_each(|(half, out)| *out = half.to_f32());
    }
}

pub(super) struct Streams<'a>(pub ArrayVec<Stream<'a>, MAX_STEP_TOKENS>);

impl<'a> Streams<'a> {
    pub fn new(spans: &'a mut [Span], shape: StateShape, dtype: KvDtype) -> Self {
        let mut rows = 0..0;
        let stream = |span: &'a mut Span| {
            rows = rows.end..rows.end + span.tokens.len();
            let state = span.state.as_mut().expect("the plan has state");
            Stream {
                rows: rows.clone(),
                position: span.position,
                latents: Shared::new(Pages::of(state.latents)),
                start: state.start.as_mut().map(|start| Pages::of(*start).as_floats()),
                recurrent: Shared::new(Pages::of(state.recurrent).as_floats_mut()),
                shape,
                dtype,
            }
        };
        Self(spans.iter_mut().map(stream).collect())
    }

    /// The stream that a row belongs to, and the row's position in it.
    pub fn locate(&self, row: usize) -> (&Stream<'a>, usize) {
        let stream = &self.0[self.0.partition_point(|stream| stream.rows.end <= row)];
        (stream, stream.position(row))
    }
}
