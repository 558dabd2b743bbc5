//! Puts a step's masks and embeddings on the device. Tokens point to them, so they change no graph.

use std::sync::Arc;

use bytemuck::cast_slice;

use super::device::Address;
use super::memory::{Buffer, Gpu};
use crate::Result;
use crate::backend::{Source, Span};
use crate::cache::BLOCK_TOKENS;

/// Each is zero if the token has none.
#[derive(Clone, Copy)]
pub(super) struct TokenExtras {
    pub mask: Address,
    pub embedding: Address,
}

/// It grows to the largest step seen, since masks are as long as their contexts and most programs meet none.
pub(super) struct ExtrasMemory {
    embedding_width: usize,
    buffer: Option<Buffer>,
}

impl ExtrasMemory {
    pub fn new(embedding_width: usize) -> Self {
        Self { embedding_width, buffer: None }
    }

    /// The addresses hold until the next call.
    pub fn upload(&mut self, gpu: &Arc<Gpu>, spans: &[Span]) -> Result<Vec<TokenExtras>> {
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        let mut append = |part: &[u8]| {
            let offset = bytes.len();
            bytes.extend_from_slice(part);
            offset
        };
        for span in spans {
            let (count, blocks) = (span.tokens.len(), (span.position + span.tokens.len()).div_ceil(BLOCK_TOKENS));
            let mask = span.extras.mask.map(|mask| {
                (append(cast_slice(&mask.words[..(count - 1) * mask.stride + blocks])), size_of::<u64>() * mask.stride)
            });
            for (index, source) in span.sources(self.embedding_width).enumerate() {
                let embedding = if let Source::Row(row) = source { Some(append(cast_slice(row))) } else { None };
                offsets.push([mask.map(|(first, stride)| first + index * stride), embedding]);
            }
        }
        let start = if bytes.is_empty() { 0 } else { self.hold(gpu, &bytes)? };
        let address = |offset: Option<usize>| offset.map_or(0, |offset| start + offset as Address);
        Ok(offsets
            .into_iter()
            .map(|[mask, row]| TokenExtras { mask: address(mask), embedding: address(row) })
            .collect())
    }

    fn hold(&mut self, gpu: &Arc<Gpu>, bytes: &[u8]) -> Result<Address> {
        let buffer = match self.buffer.take().filter(|buffer| buffer.bytes >= bytes.len()) {
            Some(buffer) => buffer,
            None => gpu.zeroed(bytes.len().next_power_of_two())?,
        };
        buffer.write(0, bytes)?;
        Ok(self.buffer.insert(buffer).address)
    }
}
