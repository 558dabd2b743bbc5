//! Grouped-query attention with an online softmax, on the same tile kernel as the matrices.
//!
//! In a cache block, keys are four panels with a key to a lane, and values are panels with a component to a lane.
//! A query always takes the blocks in order, and merges a partial result after each segment. So it gets the same
//! bits whether its segments ran on one thread or several, and whichever queries shared its tile.

use std::marker::PhantomData;
use std::ops::Range;

use super::pool::Pool;
use super::product::{GRAIN, Product, split_record};
use super::rows::{Rows, SharedRows};
use super::shared::{Shared, carve};
use super::simd::{LANES, Simd, VECTOR_BYTES, read};
use super::softmax::Partial;
use super::tile::{Ahead, GROUP_PANELS, GROUP_ROWS, Panels, Plain, Records, Sums, multiply};
use crate::Result;
use crate::cache::{BLOCK_TOKENS, KvLayout};
use crate::error::error;
use crate::plan::{Attention, Rotary};

/// Queries that go through a block together. A *query* is a token and one of the heads that share a cached head.
const TILE_QUERIES: usize = 48;
const SEGMENT_TOKENS: usize = 8 * BLOCK_TOKENS;

/// A span of the step, as attention sees it.
pub(super) struct Stream<'a> {
    pub cache: Shared<'a, u8>,
    pub position: usize,
    /// Its rows in the buffers.
    pub rows: Range<usize>,
}

/// Queries of one stream and cached head, token after token.
#[derive(Clone)]
struct Tile {
    stream: usize,
    kv_head: usize,
    queries: Range<usize>,
    /// Which tasks and partial results are its segments, if they run apart.
    segments: Range<usize>,
}

/// Lists that keep their room from step to step.
#[derive(Default)]
pub(super) struct Worklists {
    /// Tokens of a stream that fall into one cache block.
    appends: Vec<(usize, Range<usize>)>,
    tiles: Vec<Tile>,
    partials: Vec<f32>,
}

fn partial_floats(head_dim: usize) -> usize {
    Partial::floats(head_dim.next_multiple_of(GROUP_ROWS))
}

pub(super) fn scratch_bytes(head_dim: usize) -> usize {
    4 * (TILE_QUERIES + 1) * (3 * partial_floats(head_dim) + 3 * BLOCK_TOKENS)
}

/// One attention operation of one step. `P` is the arithmetic, and so the cache's type.
pub(super) struct Attend<'a, S, P> {
    pub s: S,
    pub product: PhantomData<fn() -> P>,
    pub op: &'a Attention,
    pub layout: KvLayout,
    pub streams: &'a [Stream<'a>],
    pub qkv: &'a Rows,
    /// Each row's output of [`Rotary::turns`].
    pub turns: &'a Rows,
}

impl<S: Simd, P: Product> Attend<'_, S, P> {
    pub fn run(&self, pool: &mut Pool, lists: &mut Worklists, output: &mut Rows) -> Result<()> {
        let (s, kv_heads) = (self.s, self.layout.shape.kv_heads);
        self.list_work(lists);
        let Worklists { appends, tiles, partials } = lists;
        pool.for_each(kv_heads * appends.len(), |task, scratch| {
            let (stream, tokens) = &appends[task % appends.len()];
            s.enable(
                #[inline(always)]
                || self.append(&self.streams[*stream], tokens.clone(), task / appends.len(), scratch),
            );
            Ok(())
        })?;

        let output = output.share();
        let floats = partial_floats(self.layout.shape.head_dim);
        let segments = tiles.last().map_or(0, |tile| tile.segments.end);
        if pool.threads() == 1 || tiles.len() >= 8 * pool.threads() || segments == tiles.len() {
            return pool.for_each(tiles.len(), |task, mut scratch| {
                let tile = &tiles[task];
                let merged: &mut [f32] = carve(&mut scratch, tile.queries.len() * floats);
                let latest: &mut [f32] = carve(&mut scratch, tile.queries.len() * floats);
                self.attend_segment(tile, 0, merged, scratch);
                for segment in 1..tile.segments.len() {
                    self.attend_segment(tile, segment, latest, scratch);
                    self.merge(tile, segment, merged, latest);
                }
                self.finish(tile, merged, &output);
                Ok(())
            });
        }

        // Too few tiles to go round, as when decoding with few cached heads: their segments become tasks.
        let room = tiles.iter().map(|tile| tile.queries.len()).max().unwrap_or(0) * floats;
        let missing = (segments * room).saturating_sub(partials.len());
        partials.try_reserve(missing).map_err(|cause| error!(OutOfMemory, "attention's partial sums: {cause}"))?;
        partials.resize(partials.len() + missing, 0.0);
        let partials = Shared::new(partials);
        pool.for_each(segments, |task, scratch| {
            let tile = &tiles[tiles.partition_point(|tile| tile.segments.end <= task)];
            // SAFETY: each task has its own partials.
            let partials = unsafe { partials.slice(task * room, tile.queries.len() * floats) };
            self.attend_segment(tile, task - tile.segments.start, partials, scratch);
            Ok(())
        })?;
        pool.for_each(tiles.len(), |task, _| {
            let tile = &tiles[task];
            // SAFETY: each tile has its own segments.
            let all = unsafe { partials.slice(tile.segments.start * room, tile.segments.len() * room) };
            let (merged, later) = all.split_at_mut(room);
            for (index, latest) in later.chunks_exact(room).enumerate() {
                self.merge(tile, index + 1, merged, latest);
            }
            self.finish(tile, merged, &output);
            Ok(())
        })
    }

    fn group_size(&self) -> usize {
        self.op.heads / self.layout.shape.kv_heads
    }

    fn list_work(&self, Worklists { appends, tiles, .. }: &mut Worklists) {
        appends.clear();
        for (index, stream) in self.streams.iter().enumerate() {
            let (first, end) = (stream.position, stream.position + stream.rows.len());
            for block in first / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS) {
                let tokens = (block * BLOCK_TOKENS).max(first) - first..((block + 1) * BLOCK_TOKENS).min(end) - first;
                appends.push((index, tokens));
            }
        }
        tiles.clear();
        let mut segments = 0..0;
        for kv_head in 0..self.layout.shape.kv_heads {
            for (index, stream) in self.streams.iter().enumerate() {
                let count = stream.rows.len() * self.group_size();
                for first in (0..count).step_by(TILE_QUERIES) {
                    let queries = first..count.min(first + TILE_QUERIES);
                    let last_position = stream.position + (queries.end - 1) / self.group_size();
                    segments = segments.end..segments.end + last_position / SEGMENT_TOKENS + 1;
                    tiles.push(Tile { stream: index, kv_head, queries, segments: segments.clone() });
                }
            }
        }
    }

    /// Encodes head number `head` of a row of the input, turned or not. `head_values` ends in zeros.
    #[inline(always)]
    fn encode_head(&self, row: usize, head: usize, turned: bool, head_values: &mut [f32], record: &mut [u8]) {
        let head_dim = self.layout.shape.head_dim;
        head_values[..head_dim].copy_from_slice(&self.qkv.row(row)[head * head_dim..][..head_dim]);
        if turned {
            Rotary::apply(&self.turns.row(row)[..self.turns.width], head_values);
        }
        P::encode(self.s, head_values, record);
    }

    /// Writes the keys and values of some tokens that share a block.
    #[inline(always)]
    fn append(&self, stream: &Stream, tokens: Range<usize>, kv_head: usize, mut scratch: &mut [u8]) {
        let KvLayout { shape, keys, values, head_bytes } = self.layout;
        let head_values: &mut [f32] = carve(&mut scratch, shape.head_dim.next_multiple_of(GRAIN));
        head_values.fill(0.0);
        let record: &mut [u8] = carve(&mut scratch, P::record_bytes(head_values.len()));
        let offset =
            self.layout.head_offset((stream.position + tokens.start) / BLOCK_TOKENS, self.op.cache_layer, kv_head);
        // SAFETY: only this task has this block of this head.
        let block: &mut [u32] = bytemuck::cast_slice_mut(unsafe { stream.cache.slice(offset, head_bytes) });
        let key_words = shape.head_dim.div_ceil(P::DEPTH);
        for token in tokens {
            let (row, slot) = (stream.rows.start + token, (stream.position + token) % BLOCK_TOKENS);

            self.encode_head(row, self.op.heads + kv_head, true, head_values, record);
            let (header, words) = split_record(record);
            block[KvLayout::KEY_SCALES / 4 + slot] = header.scale.to_bits();
            let panel = &mut block[keys / 4 + slot / LANES * key_words * LANES..][..key_words * LANES];
            for (vector, word) in panel.chunks_exact_mut(LANES).zip(bytemuck::cast_slice::<_, u32>(words)) {
                vector[slot % LANES] = *word;
            }

            self.encode_head(row, self.op.heads + shape.kv_heads + kv_head, false, head_values, record);
            let (header, words) = split_record(record);
            block[KvLayout::VALUE_SCALES / 4 + slot] = header.scale.to_bits();
            let panels = block[values / 4..].chunks_exact_mut(BLOCK_TOKENS / P::DEPTH * LANES);
            for (panel, components) in panels.zip(words.chunks_exact(VECTOR_BYTES / P::DEPTH)) {
                let (s, vector) = (self.s, &mut panel[slot / P::DEPTH * LANES..]);
                let merged = if P::DEPTH == 1 {
                    s.load(components)
                } else {
                    // Two consecutive tokens share a word.
                    let (new, shift) = (s.widen_u16_to_i32(read(components)), slot % 2 * 16);
                    s.or(s.shl_i32(new, shift), s.and(s.load(vector), s.splat_i32((1 << shift) - 1)))
                };
                s.store(merged, vector);
            }
        }
    }

    /// How many of a tile's queries come before `position`, and so cannot see it.
    fn queries_before(&self, tile: &Tile, position: usize) -> usize {
        let tokens = position.saturating_sub(self.streams[tile.stream].position);
        (tokens * self.group_size()).saturating_sub(tile.queries.start)
    }

    /// Fills `partials` with what one segment of the cache gives each query of a tile.
    fn attend_segment(&self, tile: &Tile, segment: usize, partials: &mut [f32], mut scratch: &mut [u8]) {
        let (s, stream, count) = (self.s, &self.streams[tile.stream], tile.queries.len());
        let KvLayout { shape, keys, values, head_bytes } = self.layout;
        let (floats, group_size) = (partial_floats(shape.head_dim), self.group_size());
        let head_values: &mut [f32] = carve(&mut scratch, shape.head_dim.next_multiple_of(GRAIN));
        let (query_bytes, weight_bytes) = (P::record_bytes(head_values.len()), P::record_bytes(BLOCK_TOKENS));
        let queries: &mut [u8] = carve(&mut scratch, count * query_bytes);
        let scores: &mut [f32] = carve(&mut scratch, count * BLOCK_TOKENS);
        let weights: &mut [u8] = carve(&mut scratch, count * weight_bytes);
        let mut positions = [0; TILE_QUERIES];
        let block_offset = |block| self.layout.head_offset(block, self.op.cache_layer, tile.kv_head);

        s.enable(
            #[inline(always)]
            || {
                head_values.fill(0.0);
                for (index, query) in tile.queries.clone().enumerate() {
                    let (token, head) = (query / group_size, tile.kv_head * group_size + query % group_size);
                    let record = &mut queries[index * query_bytes..][..query_bytes];
                    self.encode_head(stream.rows.start + token, head, true, head_values, record);
                    split_record(record).0.scale *= self.op.scale;
                    Partial(&mut partials[index * floats..][..floats]).clear(s);
                    positions[index] = stream.position + token;
                }
                let end = positions[count - 1] + 1;
                for start in (segment * SEGMENT_TOKENS..end.min((segment + 1) * SEGMENT_TOKENS)).step_by(BLOCK_TOKENS) {
                    // SAFETY: nothing writes the cache while queries attend.
                    let block = unsafe { stream.cache.read(block_offset(start / BLOCK_TOKENS), head_bytes) };
                    let scales = |at: usize| bytemuck::from_bytes(&block[at..][..4 * BLOCK_TOKENS]);
                    // After its last block, this thread most likely takes the next head.
                    let next = if start + BLOCK_TOKENS < end {
                        block_offset(start / BLOCK_TOKENS + 1)
                    } else {
                        block_offset(0) + head_bytes
                    };
                    let next = next.wrapping_sub(block_offset(start / BLOCK_TOKENS));
                    let ahead = |from: usize, stride: usize| Ahead {
                        start: block.as_ptr().wrapping_add(next).wrapping_add(from),
                        stride,
                        pace: VECTOR_BYTES,
                    };
                    let first = self.queries_before(tile, start);

                    let units = shape.head_dim.div_ceil(P::DEPTH);
                    let key_scales = scales(KvLayout::KEY_SCALES);
                    multiply::<S, Plain<P>>(
                        s,
                        Panels { bytes: &block[keys..], stride: units * VECTOR_BYTES, units, scales: key_scales },
                        Records { bytes: &queries[first * query_bytes..], stride: query_bytes, count: count - first },
                        Sums { floats: &mut scores[first * BLOCK_TOKENS..], stride: BLOCK_TOKENS, add: false },
                        ahead(keys, units * VECTOR_BYTES),
                    );
                    // Three short passes, so that the processor can overlap the queries' long chains.
                    let scores = scores.as_chunks_mut().0;
                    for index in first..count {
                        let mut partial = Partial(&mut partials[index * floats..][..floats]);
                        partial.raise_peak(s, &scores[index], positions[index] + 1 - start);
                    }
                    for index in first..count {
                        let mut partial = Partial(&mut partials[index * floats..][..floats]);
                        partial.weigh(
                            s,
                            &mut scores[index],
                            positions[index] + 1 - start,
                            scales(KvLayout::VALUE_SCALES),
                        );
                    }
                    for index in first..count {
                        P::encode(s, &scores[index], &mut weights[index * weight_bytes..][..weight_bytes]);
                    }
                    let stride = BLOCK_TOKENS / P::DEPTH * VECTOR_BYTES;
                    let units = BLOCK_TOKENS.min(end - start).div_ceil(P::DEPTH);
                    for (group, bytes) in block[values..].chunks_exact(GROUP_PANELS * stride).enumerate() {
                        multiply::<S, Plain<P>>(
                            s,
                            Panels { bytes, stride, units, scales: &[1.0; GROUP_ROWS] },
                            Records {
                                bytes: &weights[first * weight_bytes..],
                                stride: weight_bytes,
                                count: count - first,
                            },
                            Sums {
                                floats: &mut partials[first * floats + group * GROUP_ROWS..],
                                stride: floats,
                                add: true,
                            },
                            ahead(values + group * bytes.len(), stride),
                        );
                    }
                }
            },
        );
    }

    fn merge(&self, tile: &Tile, segment: usize, merged: &mut [f32], latest: &[f32]) {
        let (s, floats) = (self.s, partial_floats(self.layout.shape.head_dim));
        s.enable(
            #[inline(always)]
            || {
                for index in self.queries_before(tile, segment * SEGMENT_TOKENS)..tile.queries.len() {
                    Partial(&mut merged[index * floats..][..floats]).merge(s, &latest[index * floats..][..floats]);
                }
            },
        );
    }

    fn finish(&self, tile: &Tile, merged: &mut [f32], output: &SharedRows) {
        let (s, head_dim, group_size) = (self.s, self.layout.shape.head_dim, self.group_size());
        s.enable(
            #[inline(always)]
            || {
                for (query, partial) in tile.queries.clone().zip(merged.chunks_exact_mut(partial_floats(head_dim))) {
                    let row = self.streams[tile.stream].rows.start + query / group_size;
                    let head = tile.kv_head * group_size + query % group_size;
                    // SAFETY: each query belongs to one tile, and each tile to one task.
                    Partial(partial).finish(s, unsafe { output.columns(row, head * head_dim, head_dim) });
                }
            },
        );
    }
}
