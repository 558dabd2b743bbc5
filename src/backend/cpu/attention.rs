//! Grouped-query attention with an online softmax, on the same tile kernel as the matrices.
//!
//! A query always takes the blocks in order, and merges a partial result after each segment. So it gets the same
//! bits whether its segments ran on one thread or several, and whichever queries shared its tile.

use std::marker::PhantomData;
use std::ops::Range;

use super::cached::Cached;
use super::pool::Pool;
use super::prefetch::fetch;
use super::product::{GRAIN, Product, split_record};
use super::rotation::rotate;
use super::rows::{Rows, SharedRows};
use super::shared::{Shared, carve};
use super::simd::{Simd, VECTOR_BYTES};
use super::softmax::Partial;
use super::tile::{Ahead, GROUP_PANELS, GROUP_ROWS, Panels, Records, Sums, multiply};
use crate::Result;
use crate::backend::Mask;
use crate::cache::{BLOCK_TOKENS, KvLayout};
use crate::error::error;
use crate::plan::{Attention, Rotary};

/// Queries that go through a block together. A *query* is a token and one of the heads that share a cached head.
const TILE_QUERIES: usize = 48;
const SEGMENT_TOKENS: usize = 8 * BLOCK_TOKENS;
/// Lines of the next keys that each pass of a softmax asks for. Without them the memory bus would idle.
const PASS_LINES: usize = 16;

/// A span of the step, as attention sees it.
pub(super) struct Stream<'a> {
    pub cache: Shared<'a, u8>,
    pub position: usize,
    /// Its rows in the buffers.
    pub rows: Range<usize>,
    pub mask: Option<Mask<'a>>,
}

impl Stream<'_> {
    /// The end of the slots that its tokens up to `token` may see.
    fn horizon(&self, token: usize) -> usize {
        self.position + if self.mask.is_some() { self.rows.len() } else { token + 1 }
    }

    /// A bit for each slot that `token` sees in the block from `start`, which lies before its horizon.
    #[inline(always)]
    fn visible(&self, token: usize, start: usize) -> u64 {
        match self.mask {
            Some(mask) => mask.word(token, start / BLOCK_TOKENS),
            None => u64::MAX >> (start + BLOCK_TOKENS).saturating_sub(self.position + token + 1),
        }
    }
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

/// One attention operation of one step. `C` is the cache's type, which decides the arithmetic.
pub(super) struct Attend<'a, S, C> {
    pub s: S,
    pub cached: PhantomData<fn() -> C>,
    pub op: &'a Attention,
    pub layout: KvLayout,
    pub streams: &'a [Stream<'a>],
    pub qkv: &'a Rows,
    /// Each row's output of [`Rotary::turns`].
    pub turns: &'a Rows,
}

impl<S: Simd, C: Cached> Attend<'_, S, C> {
    pub fn run(&self, pool: &mut Pool, lists: &mut Worklists, output: &mut Rows) -> Result<()> {
        let kv_heads = self.layout.shape.kv_heads;
        self.list_work(lists);
        let Worklists { appends, tiles, partials } = lists;
        let floats = partial_floats(self.layout.shape.head_dim);
        let segments = tiles.last().map_or(0, |tile| tile.segments.end);
        let is_whole = pool.threads() == 1 || tiles.len() >= 8 * pool.threads() || segments == tiles.len();
        // As when decoding: nobody else reads what a tile's tokens append, so it needs no job of its own.
        let appends_itself = is_whole && tiles.len() == kv_heads * appends.len() && appends.len() == self.streams.len();
        if !appends_itself {
            pool.for_each(kv_heads * appends.len(), |task, scratch| {
                let (stream, tokens) = &appends[task % appends.len()];
                self.append(&self.streams[*stream], tokens.clone(), task / appends.len(), scratch);
                Ok(())
            })?;
        }

        let output = output.share();
        if is_whole {
            return pool.for_each(tiles.len(), |task, mut scratch| {
                let tile = &tiles[task];
                if appends_itself {
                    tiles[task..].iter().take(2).for_each(|tile| self.fetch_heads(tile, &output));
                    self.append(&self.streams[tile.stream], appends[tile.stream].1.clone(), tile.kv_head, scratch);
                }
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
                    let last_position = stream.horizon((queries.end - 1) / self.group_size()) - 1;
                    segments = segments.end..segments.end + last_position / SEGMENT_TOKENS + 1;
                    tiles.push(Tile { stream: index, kv_head, queries, segments: segments.clone() });
                }
            }
        }
    }

    /// Asks for all that a tile's first token reads and writes in the buffers, which other cores have just used.
    fn fetch_heads(&self, tile: &Tile, output: &SharedRows) {
        let (shape, row) = (self.layout.shape, self.streams[tile.stream].rows.start);
        let (qkv, queries) = (self.qkv.row(row), self.group_size() * shape.head_dim);
        for head in [self.op.heads + tile.kv_head, self.op.heads + shape.kv_heads + tile.kv_head] {
            fetch(qkv[head * shape.head_dim..].as_ptr(), shape.head_dim);
        }
        fetch(qkv[tile.kv_head * queries..].as_ptr(), queries);
        output.claim(row, tile.kv_head * queries, queries);
    }

    /// Copies head number `head` of a row of the input, turned or not. `head_values` ends in zeros.
    #[inline(always)]
    fn read_head(&self, row: usize, head: usize, turned: bool, head_values: &mut [f32]) {
        let head_dim = self.layout.shape.head_dim;
        head_values[..head_dim].copy_from_slice(&self.qkv.row(row)[head * head_dim..][..head_dim]);
        if turned {
            Rotary::apply(&self.turns.row(row)[..self.turns.width], head_values);
            if C::ROTATES && head_dim == head_values.len() {
                rotate(self.s, head_values);
            }
        }
    }

    /// Writes the keys and values of some tokens that share a block.
    fn append(&self, stream: &Stream, tokens: Range<usize>, kv_head: usize, mut scratch: &mut [u8]) {
        let KvLayout { shape, keys, values, head_bytes } = self.layout;
        let head_values: &mut [f32] = carve(&mut scratch, shape.head_dim.next_multiple_of(GRAIN));
        head_values.fill(0.0);
        let record: &mut [u8] = carve(&mut scratch, C::Product::record_bytes(head_values.len()));
        let offset =
            self.layout.head_offset((stream.position + tokens.start) / BLOCK_TOKENS, self.op.cache_layer, kv_head);
        // SAFETY: only this task has this block of this head.
        let block = unsafe { stream.cache.slice(offset, head_bytes) };
        // The weights have displaced the block since the last step. Its lines come faster all at once.
        let first = (stream.position + tokens.start) % BLOCK_TOKENS;
        fetch(block.as_ptr(), values);
        for panel in block[values..].chunks(BLOCK_TOKENS / C::UNIT_INPUTS * C::UNIT_BYTES) {
            fetch(panel.as_ptr(), (first / C::UNIT_INPUTS + 1) * C::UNIT_BYTES);
        }
        self.s.enable(
            #[inline(always)]
            || {
                for token in tokens {
                    let (row, slot) = (stream.rows.start + token, (stream.position + token) % BLOCK_TOKENS);

                    self.read_head(row, self.op.heads + kv_head, true, head_values);
                    C::encode(self.s, head_values, record);
                    let (header, words) = split_record(record);
                    self.s.store(header.scale, &mut block[KvLayout::KEY_SCALES + 4 * slot..]);
                    C::write_key(words, shape.head_dim.div_ceil(C::UNIT_INPUTS), slot, &mut block[keys..]);

                    self.read_head(row, self.op.heads + shape.kv_heads + kv_head, false, head_values);
                    C::encode(self.s, head_values, record);
                    let (header, words) = split_record(record);
                    self.s.store(header.scale, &mut block[KvLayout::VALUE_SCALES + 4 * slot..]);
                    C::write_value(self.s, words, slot, &mut block[values..]);
                }
            },
        );
    }

    /// How many of a tile's queries cannot see `position` because they come before it.
    fn queries_before(&self, tile: &Tile, position: usize) -> usize {
        let stream = &self.streams[tile.stream];
        let tokens = if stream.mask.is_some() { 0 } else { position.saturating_sub(stream.position) };
        (tokens * self.group_size()).saturating_sub(tile.queries.start)
    }

    /// Fills `partials` with what one segment of the cache gives each query of a tile.
    fn attend_segment(&self, tile: &Tile, segment: usize, partials: &mut [f32], mut scratch: &mut [u8]) {
        let (s, stream, count) = (self.s, &self.streams[tile.stream], tile.queries.len());
        let KvLayout { shape, keys, values, head_bytes } = self.layout;
        let (floats, group_size) = (partial_floats(shape.head_dim), self.group_size());
        let head_values: &mut [f32] = carve(&mut scratch, shape.head_dim.next_multiple_of(GRAIN));
        let (query_bytes, weight_bytes) =
            (C::Product::record_bytes(head_values.len()), C::Product::record_bytes(BLOCK_TOKENS));
        let queries: &mut [u8] = carve(&mut scratch, count * query_bytes);
        let scores: &mut [f32] = carve(&mut scratch, count * BLOCK_TOKENS);
        let weights: &mut [u8] = carve(&mut scratch, count * weight_bytes);
        let (mut tokens, mut visible) = ([0; TILE_QUERIES], [0; TILE_QUERIES]);
        let block_offset = |block| self.layout.head_offset(block, self.op.cache_layer, tile.kv_head);

        s.enable(
            #[inline(always)]
            || {
                head_values.fill(0.0);
                for (index, query) in tile.queries.clone().enumerate() {
                    let (token, head) = (query / group_size, tile.kv_head * group_size + query % group_size);
                    let record = &mut queries[index * query_bytes..][..query_bytes];
                    self.read_head(stream.rows.start + token, head, true, head_values);
                    C::Product::encode(s, head_values, record);
                    split_record(record).0.scale *= self.op.scale;
                    Partial(&mut partials[index * floats..][..floats]).clear(s);
                    tokens[index] = token;
                }
                let end = stream.horizon(tokens[count - 1]);
                for start in (segment * SEGMENT_TOKENS..end.min((segment + 1) * SEGMENT_TOKENS)).step_by(BLOCK_TOKENS) {
                    // SAFETY: nothing writes this head of this stream while its queries attend.
                    let block = unsafe { stream.cache.read(block_offset(start / BLOCK_TOKENS), head_bytes) };
                    let scales = |at: usize| bytemuck::from_bytes(&block[at..][..4 * BLOCK_TOKENS]);
                    // After its last block, this thread most likely takes the next head.
                    let next = if start + BLOCK_TOKENS < end {
                        block_offset(start / BLOCK_TOKENS + 1)
                    } else {
                        block_offset(0) + head_bytes
                    };
                    let next = stream.cache.address(next);
                    let first = self.queries_before(tile, start);
                    (first..count).for_each(|index| visible[index] = stream.visible(tokens[index], start));
                    if visible[first..count].iter().all(|&word| word == 0) {
                        continue;
                    }

                    // The values are fetched while the keys are multiplied, and then the next block's keys.
                    let units = shape.head_dim.div_ceil(C::UNIT_INPUTS);
                    let (stride, key_scales) = (units * C::UNIT_BYTES, scales(KvLayout::KEY_SCALES));
                    multiply::<S, C>(
                        s,
                        Panels { bytes: &block[keys..], stride, units, scales: key_scales },
                        Records { bytes: &queries[first * query_bytes..], stride: query_bytes, count: count - first },
                        Sums { floats: &mut scores[first * BLOCK_TOKENS..], stride: BLOCK_TOKENS, add: false },
                        Ahead::in_order::<S, C>(block[values..].as_ptr(), stride, count - first),
                    );
                    fetch(next, keys);
                    let (mut wanted, share) = (next.wrapping_add(keys), PASS_LINES / (count - first) * VECTOR_BYTES);
                    let mut fetch_share = || {
                        fetch(wanted, share);
                        wanted = wanted.wrapping_add(share);
                    };
                    // Three short passes, so that the processor can overlap the queries' long chains.
                    let scores = scores.as_chunks_mut().0;
                    for index in first..count {
                        fetch_share();
                        let mut partial = Partial(&mut partials[index * floats..][..floats]);
                        partial.raise_peak(s, &scores[index], visible[index]);
                    }
                    for index in first..count {
                        fetch_share();
                        let mut partial = Partial(&mut partials[index * floats..][..floats]);
                        partial.weigh(s, &mut scores[index], visible[index], scales(KvLayout::VALUE_SCALES));
                    }
                    for index in first..count {
                        fetch_share();
                        C::Product::encode(s, &scores[index], &mut weights[index * weight_bytes..][..weight_bytes]);
                    }
                    let stride = BLOCK_TOKENS / C::UNIT_INPUTS * C::UNIT_BYTES;
                    let units = BLOCK_TOKENS.min(end - start).div_ceil(C::UNIT_INPUTS);
                    for (group, bytes) in block[values..].chunks_exact(GROUP_PANELS * stride).enumerate() {
                        multiply::<S, C>(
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
                            Ahead::in_order::<S, C>(
                                next.wrapping_add(keys + group * bytes.len()),
                                stride,
                                count - first,
                            ),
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
