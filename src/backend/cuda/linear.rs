//! Launches the linear operation in one of three ways, by the number of tokens.
//!
//! One token is a single kernel. A few are encoded first, and then multiplied in one pass over the weights. Many go
//! to cuBLASLt, a slab of rows at a time, so that widened weights and raw products need only bounded scratch.

use bytemuck::{Pod, Zeroable};

use super::device::{Address, Command, Gemm, Kernel};
use super::epilogue::EpilogueArguments;
use super::inputs::{Arithmetic, Encoder, Inputs, Prologue};
use super::kernels::{FUSED_BYTES, Format, Number, TILE, Variant};
use super::step::{Operation, STEP_TOKENS, Shape};
use super::weights::{DeviceMatrix, MatrixArguments};
use super::workspace::Workspace;
use crate::plan::Linear;
use crate::{Dtype, Result};

const THREADS: u32 = 256;
/// Thread blocks of a product that a multiprocessor holds at once.
const RESIDENT_BLOCKS: usize = 2;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ProductArguments(MatrixArguments, Prologue, Inputs, EpilogueArguments);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct WidenArguments {
    matrix: MatrixArguments,
    rows: Address,
    first_tile: u32,
    unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FinishArguments {
    epilogue: EpilogueArguments,
    products: Address,
    token_scales: Address,
    first_pair: u32,
    pairs: u32,
}

/// Scratch memory for a slab of rows.
#[derive(Clone, Copy)]
struct Slab {
    address: Address,
    bytes: usize,
}

impl Slab {
    fn new(work: &mut Workspace, name: &'static str, tiles: usize, tile_bytes: usize) -> Result<Self> {
        let bytes = (tiles * tile_bytes).min(work.gpu.card.scratch_bytes).max(tile_bytes);
        Ok(Self { address: work.scratch(name, bytes)?, bytes })
    }
}

/// The way through cuBLASLt.
struct Dense {
    dtype: Dtype,
    encoder: Encoder,
    /// Makes the weights readable for it, unless they are.
    widen: Option<(Kernel, Slab)>,
    products: Slab,
    finish: Kernel,
}

impl Dense {
    fn new(work: &mut Workspace, matrix: &DeviceMatrix, dtype: Dtype) -> Result<Self> {
        let mut widen = None;
        if matrix.format != Format::Stored(dtype) {
            let slab = Slab::new(work, "widened", matrix.tiles, TILE * matrix.columns * dtype.bytes())?;
            widen = Some((work.gpu.kernel(Variant::Widen(matrix.format, dtype))?, slab));
        }
        Ok(Self {
            dtype,
            encoder: Encoder::new(work, Number::Float(dtype), STEP_TOKENS, matrix.columns)?,
            widen,
            products: Slab::new(work, "products", matrix.tiles, 4 * TILE * STEP_TOKENS)?,
            finish: work.gpu.kernel(Variant::Finish)?,
        })
    }
}

/// A [`Linear`] on the device.
pub(super) struct Product {
    /// Unless the token must be encoded first.
    one: Option<Kernel>,
    few: Kernel,
    few_tokens: usize,
    encoder: Encoder,
    dense: Dense,
    matrix: MatrixArguments,
    thread_blocks: usize,
    prologue: Prologue,
    epilogue: EpilogueArguments,
}

impl Product {
    pub fn new(work: &mut Workspace, op: &Linear, matrix: &DeviceMatrix, epilogue: EpilogueArguments) -> Result<Self> {
        let (format, Arithmetic { number, few_tokens, dense }) = (matrix.format, Arithmetic::of(matrix));
        let product = |tokens| Variant::Product { format, number, tokens };
        // In place, one thread block could finish before another has read its input.
        let can_fuse = matrix.columns * number.bytes() <= FUSED_BYTES && op.input != op.output;
        let (input, factors) = (work.buffer(op.input)?, work.holding(&matrix.input_factors(op.norm.as_ref()))?);
        Ok(Self {
            one: can_fuse.then(|| work.gpu.kernel(product(1))).transpose()?,
            few: work.gpu.kernel(product(few_tokens))?,
            few_tokens,
            dense: Dense::new(work, matrix, dense)?,
            encoder: Encoder::new(work, number, few_tokens, matrix.columns)?,
            matrix: matrix.arguments(),
            thread_blocks: matrix.tiles.min(RESIDENT_BLOCKS * work.gpu.card.multiprocessors),
            prologue: Prologue::new(input, factors, op.norm.as_ref(), format),
            epilogue,
        })
    }

    fn record_dense(&self, tokens: usize, commands: &mut Vec<Command>) {
        let Dense { dtype, encoder, widen, products, finish } = self.dense;
        let inputs = encoder.record(self.prologue, tokens, Zeroable::zeroed(), commands);
        let (all_tiles, columns) = (self.matrix.tiles as usize, self.matrix.columns as usize);
        let tile_bytes = TILE * columns * dtype.bytes();
        let widened_tiles = widen.map_or(usize::MAX, |(_, slab)| slab.bytes / tile_bytes);
        let (slab_tiles, products) = (widened_tiles.min(products.bytes / (4 * TILE * tokens)), products.address);
        for first_tile in (0..all_tiles).step_by(slab_tiles) {
            let tiles = slab_tiles.min(all_tiles - first_tile);
            let mut weights = self.matrix.data + (first_tile * tile_bytes) as Address;
            if let Some((widen, slab)) = widen {
                weights = slab.address;
                let arguments =
                    WidenArguments { matrix: self.matrix, rows: weights, first_tile: first_tile as u32, unused: 0 };
                commands.push(widen.launch([tiles, 1, 1], THREADS, &arguments));
            }
            let (rows, pairs) = (tiles * TILE, tiles * TILE / 2);
            let gemm = Gemm { dtype, weights, inputs: inputs.elements, products, rows, columns, tokens };
            commands.push(Command::Gemm(gemm));
            let arguments = FinishArguments {
                epilogue: self.epilogue,
                products,
                token_scales: inputs.token_scales,
                first_pair: (first_tile * TILE / 2) as u32,
                pairs: pairs as u32,
            };
            commands.push(finish.launch([pairs.div_ceil(THREADS as usize), tokens, 1], THREADS, &arguments));
        }
    }
}

impl Operation for Product {
    fn record(&self, Shape { rows, .. }: Shape, commands: &mut Vec<Command>) {
        let (kernel, inputs) = match self.one {
            Some(one) if rows == 1 => (one, Inputs::zeroed()),
            _ if rows > self.few_tokens => return self.record_dense(rows, commands),
            _ => (self.few, self.encoder.record(self.prologue, rows, Zeroable::zeroed(), commands)),
        };
        let arguments = ProductArguments(self.matrix, self.prologue, inputs, self.epilogue);
        commands.push(kernel.launch([self.thread_blocks, 1, 1], THREADS, &arguments));
    }
}
