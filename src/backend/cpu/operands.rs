//! Weights as the tile kernel reads them, and the products of one unit of them.

use std::marker::PhantomData;

use super::prefetch::{fetch, keep_order};
use super::product::{HEADER_BYTES, Product};
use super::simd::{Simd, VECTOR_BYTES, unrolled};

/// So few tokens wait on memory, not on arithmetic.
pub(super) const STREAMING_TOKENS: usize = 3;

/// A view of packed bytes whose bounds the tile kernel has checked, so that the inner loops need not.
#[derive(Clone, Copy)]
pub(super) struct Cursor(pub *const u8);

impl Cursor {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr())
    }

    #[inline(always)]
    pub fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// # Safety
    /// A `T` at `offset` must lie inside the bytes that the cursor was made from.
    #[inline(always)]
    pub unsafe fn read<T: bytemuck::Pod>(self, offset: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.0.add(offset).cast::<T>().read_unaligned() }
    }
}

/// A panel is a run of *units*, each of which gives a few vectors.
pub(super) trait Operands: 'static {
    type Product: Product;
    /// Vectors that a unit gives.
    const VECTORS: usize;
    const UNIT_BYTES: usize;
    /// The most tokens that one pass over the weights takes, with 8 registers and with 32.
    const TILE_TOKENS: [usize; 2];

    const UNIT_INPUTS: usize = Self::VECTORS * <Self::Product as Product>::DEPTH;

    /// # Safety
    /// `unit` must point to a whole unit, and `index` be below `VECTORS`.
    unsafe fn vector<S: Simd>(s: S, unit: Cursor, index: usize) -> S::V;

    /// Adds the products of one unit of `P` panels with `T` records, and fetches ahead as it goes.
    ///
    /// # Safety
    /// The panels and the records must reach past that unit.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(s: S, sums: &mut [[S::V; P]; T], at: Place<P, T>) {
        // SAFETY: the caller's promise.
        unsafe { accumulate_vectors::<S, Self, P, T>(s, sums, at) }
    }
}

/// How far the kernel has come.
#[derive(Clone, Copy)]
pub(super) struct Place<const P: usize, const T: usize> {
    /// The unit of each panel, and its number within the block.
    pub units: [Cursor; P],
    pub number: usize,
    pub records: [Cursor; T],
    /// A unit's worth to fetch for each panel, unless that has been done.
    pub ahead: Option<[Cursor; P]>,
}

impl<const P: usize, const T: usize> Place<P, T> {
    /// Decodes vector `index` of each unit, and fetches its share.
    ///
    /// # Safety
    /// As for [`Operands::vector`].
    #[inline(always)]
    unsafe fn vectors<S: Simd, O: Operands + ?Sized>(&self, s: S, index: usize) -> [S::V; P] {
        let mut vectors = [s.zero(); P];
        for (panel, vector) in vectors.iter_mut().enumerate() {
            self.fetch::<O>(panel, index);
            // SAFETY: the caller's promise.
            *vector = unsafe { O::vector(s, self.units[panel], index) };
        }
        vectors
    }

    /// A token's word for the unit's vector `index`, in every lane.
    ///
    /// # Safety
    /// The record must reach past the unit.
    #[inline(always)]
    pub unsafe fn word<S: Simd, O: Operands + ?Sized>(&self, s: S, token: usize, index: usize) -> S::V {
        // SAFETY: the caller's promise.
        s.splat_i32(unsafe { self.records[token].read(HEADER_BYTES + 4 * (self.number * O::VECTORS + index)) })
    }

    /// Adds to `sum` the product of `weights` with that word.
    ///
    /// # Safety
    /// As for [`Self::word`].
    #[inline(always)]
    pub unsafe fn add_product<S: Simd, O: Operands + ?Sized>(
        &self,
        s: S,
        sum: S::V,
        weights: S::V,
        token: usize,
        index: usize,
    ) -> S::V {
        // SAFETY: the caller's promise.
        unsafe {
            if const { P == 1 && O::Product::DEPTH == 4 } {
                let words = self.records[token].at(HEADER_BYTES + 4 * self.number * O::VECTORS);
                s.dot_bytes_with_word(sum, weights, words.0.cast(), index)
            } else {
                O::Product::accumulate(s, sum, weights, self.word::<S, O>(s, token, index))
            }
        }
    }

    /// Fetches a panel's share for the unit's vector `index`. Memory is fastest when lines are asked for and read in
    /// order, one at a time.
    #[inline(always)]
    pub fn fetch<O: Operands + ?Sized>(&self, panel: usize, index: usize) {
        let [first, end] =
            [index, index + 1].map(|at| (O::UNIT_BYTES.div_ceil(VECTOR_BYTES) * at).div_ceil(O::VECTORS));
        for line in first..end {
            if let Some(ahead) = self.ahead {
                keep_order();
                fetch(ahead[panel].at(line * VECTOR_BYTES).0, 1);
            }
        }
    }

    #[inline(always)]
    pub fn panel(&self, panel: usize) -> Place<1, T> {
        let ahead = self.ahead.map(|ahead| [ahead[panel]]);
        Place { units: [self.units[panel]], number: self.number, records: self.records, ahead }
    }
}

/// Where registers allow, many sums need not wait for their weights: each vector is decoded a turn early.
pub(super) const fn decodes_early<S: Simd, O: Operands + ?Sized>(tokens: usize) -> bool {
    S::MANY_REGISTERS && tokens > STREAMING_TOKENS && O::VECTORS > 1 && O::Product::DEPTH > 1
}

/// [`Operands::accumulate`], a decoded vector at a time.
///
/// # Safety
/// As for that.
#[inline(always)]
pub(super) unsafe fn accumulate_vectors<S: Simd, O: Operands + ?Sized, const P: usize, const T: usize>(
    s: S,
    sums: &mut [[S::V; P]; T],
    at: Place<P, T>,
) {
    // For a lone sum, a second chain hides a fused product's latency. Only integers may be added in another order.
    let has_two_chains = const { S::HAS_BYTE_DOT && P * T == 1 && O::VECTORS > 2 && O::Product::DEPTH > 1 };
    let mut second = [[s.zero(); P]; T];
    let is_early = const { decodes_early::<S, O>(T) };
    let mut next = [s.zero(); P];
    if is_early {
        // SAFETY: the caller's promise.
        next = unsafe { at.vectors::<S, O>(s, 0) };
    }
    unrolled!(index < O::VECTORS, 16, {
        let sums = if has_two_chains && index % 2 == 1 { &mut second } else { &mut *sums };
        let (earlier, wanted) = (next, index + usize::from(is_early));
        if wanted < O::VECTORS {
            // SAFETY: the caller's promise.
            next = unsafe { at.vectors::<S, O>(s, wanted) };
        }
        let weights = if is_early { earlier } else { next };
        for t in 0..T {
            for p in 0..P {
                // SAFETY: the caller's promise.
                sums[t][p] = unsafe { at.add_product::<S, O>(s, sums[t][p], weights[p], t, index) };
            }
        }
    });
    if has_two_chains {
        sums[0][0] = s.add_i32(sums[0][0], second[0][0]);
    }
}

/// Decodes a unit into [`Plain`] vectors.
///
/// # Safety
/// `unit` must point to a whole unit.
#[inline(always)]
pub(super) unsafe fn write_vectors<S: Simd, O: Operands + ?Sized>(s: S, unit: Cursor, wide: &mut [u8]) {
    unrolled!(index < O::VECTORS, 32, {
        // SAFETY: the caller's promise.
        s.store(unsafe { O::vector(s, unit, index) }, &mut wide[index * VECTOR_BYTES..]);
    });
}

/// Vectors that need no decoding.
pub(super) struct Plain<P>(PhantomData<P>);

impl<P: Product> Operands for Plain<P> {
    type Product = P;
    const VECTORS: usize = 1;
    const UNIT_BYTES: usize = VECTOR_BYTES;
    const TILE_TOKENS: [usize; 2] = [6, 6];

    #[inline(always)]
    unsafe fn vector<S: Simd>(_: S, unit: Cursor, _: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { unit.read(0) }
    }
}
