//! Launches the linear operation in one of three ways, by the number of tokens.
//!
//! One token is a single kernel. A few are encoded first, and then multiplied in one pass over the weights. Many go
//! to cuBLASLt, a slab of rows at a time, so that widened weights and raw products need only bounded scratch.

use bytemuck::{Pod, Zeroable};

use super::attention::CacheLayer;
use super::device::{Address, Command, Gemm, Kernel};
use super::kernels::{BLOCK, FUSED_BYTES, Format, GRAIN, Number, TILE, Variant};
use super::rows::{Rows, Workspace};
use super::step::STEP_TOKENS;
use super::weights::{DeviceMatrix, MatrixArguments, RowOrder};
use crate::plan::{Linear, Plan};
use crate::{Dtype, Precision, Result};

const THREADS: u32 = 256;
/// Thread blocks of a product that a multiprocessor holds at once.
const RESIDENT_BLOCKS: usize = 2;

/// What an epilogue does with a pair of products.
#[derive(Clone, Copy)]
pub(super) enum Finish {
    Store,
    Add,
    SwiGlu,
    /// Turns queries and keys, and appends keys and values to the cache.
    RotateAndAppend,
    /// Stores straight into the memory of the sequence that wants the row.
    Emit,
}

/// Where a product goes.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub finish: Finish,
    pub order: RowOrder,
    pub output: Rows,
    pub turns: Rows,
    pub cache: CacheLayer,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Prologue {
    input: Rows,
    factors: Address,
    /// Negative if there is no norm.
    epsilon: f32,
    is_rotated: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Inputs {
    elements: Address,
    block_scales: Address,
    token_scales: Address,
    tokens: u32,
    columns: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Epilogue {
    output: Rows,
    bias: Address,
    tokens: Address,
    turns: Rows,
    cache: CacheLayer,
    finish: u32,
    unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct EncodeArguments(Prologue, Inputs);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ProductArguments(MatrixArguments, Prologue, Inputs, Epilogue);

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
    epilogue: Epilogue,
    products: Address,
    token_scales: Address,
    first_pair: u32,
    pairs: u32,
}

/// How a format is multiplied at a precision.
#[derive(Clone, Copy)]
struct Arithmetic {
    format: Format,
    /// In our own products.
    number: Number,
    /// The most tokens that they take.
    batch_tokens: usize,
    /// In cuBLASLt's.
    dense: Dtype,
}

impl Arithmetic {
    fn new(format: Format, precision: Precision) -> Self {
        let (number, batch_tokens, dense) = match (format, precision) {
            (Format::Stored(Dtype::F32), _) | (_, Precision::Exact) => (Number::Float(Dtype::F32), 8, Dtype::F32),
            (Format::Stored(dtype), Precision::Fast) => (Number::Float(dtype), 16, dtype),
            (Format::Q8 | Format::Q4, Precision::Fast) => (Number::I8, 32, Dtype::Bf16),
        };
        Self { format, number, batch_tokens, dense }
    }

    /// The kernels for one token, to encode and multiply a few, and to encode and finish many.
    fn variants(self) -> [Variant; 5] {
        let product = |tokens| Variant::Product { format: self.format, number: self.number, tokens };
        let encode_dense = Variant::Encode(Number::Float(self.dense));
        [product(1), Variant::Encode(self.number), product(self.batch_tokens), encode_dense, Variant::Finish]
    }

    /// The kernel that makes the weights readable for cuBLASLt, unless they are.
    fn widen(self) -> Option<Variant> {
        (self.format != Format::Stored(self.dense)).then_some(Variant::Widen(self.format, self.dense))
    }
}

/// The memory that all of a program's linear operations share.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    inputs: Inputs,
    products: Address,
    product_bytes: usize,
    widened: Address,
    widened_bytes: usize,
}

impl Scratch {
    pub fn new(work: &mut Workspace, plan: &Plan, widens: bool) -> Result<Self> {
        let padded =
            plan.matrices.iter().map(|m| (m.rows().next_multiple_of(TILE), m.columns().next_multiple_of(GRAIN)));
        let (rows, columns) = padded.fold((0, 0), |most, size| (size.0.max(most.0), size.1.max(most.1)));
        let inputs = Inputs {
            elements: work.zeroed(4 * STEP_TOKENS * columns)?,
            block_scales: work.zeroed(4 * STEP_TOKENS * columns.div_ceil(BLOCK))?,
            token_scales: work.zeroed(4 * STEP_TOKENS)?,
            ..Inputs::zeroed()
        };
        let limit = work.gpu.card.scratch_bytes;
        let bounded = |row_bytes: usize| (rows * row_bytes).min(limit).max(TILE * row_bytes);
        let (product_bytes, widened_bytes) = (bounded(4 * STEP_TOKENS), if widens { bounded(4 * columns) } else { 0 });
        let (products, widened) = (work.zeroed(product_bytes)?, work.zeroed(widened_bytes)?);
        Ok(Self { inputs, products, product_bytes, widened, widened_bytes })
    }
}

/// A [`Linear`] on the device.
pub(super) struct Product {
    arithmetic: Arithmetic,
    kernels: [Kernel; 5],
    widen: Option<Kernel>,
    matrix: MatrixArguments,
    tiles: usize,
    thread_blocks: usize,
    can_fuse: bool,
    prologue: Prologue,
    epilogue: Epilogue,
    scratch: Scratch,
}

impl Product {
    pub fn new(
        work: &mut Workspace,
        mut scratch: Scratch,
        op: &Linear,
        (matrix, precision): (&DeviceMatrix, Precision),
        input: Rows,
        Target { finish, order, output, turns, cache }: Target,
    ) -> Result<Self> {
        let mut factors = matrix.factors.clone();
        if let Some(norm) = &op.norm {
            factors.iter_mut().zip(norm.gain.iter()).for_each(|(factor, gain)| *factor *= gain);
        }
        let prologue = Prologue {
            input,
            factors: work.holding(&factors)?,
            epsilon: op.norm.as_ref().map_or(-1.0, |norm| norm.epsilon),
            is_rotated: matches!(matrix.format, Format::Q8 | Format::Q4).into(),
        };
        let bias = op.bias.as_ref().map_or(Ok(0), |bias| {
            let sources = order.sources(bias.len()).into_iter();
            work.holding(&sources.map(|source| source.map_or(0.0, |row| bias[row])).collect::<Vec<_>>())
        })?;
        scratch.inputs.columns = matrix.columns as u32;
        let arithmetic = Arithmetic::new(matrix.format, precision);
        let [one, encode, few, encode_dense, finish_dense] =
            arithmetic.variants().map(|variant| work.gpu.kernel(variant));
        Ok(Self {
            arithmetic,
            kernels: [one?, encode?, few?, encode_dense?, finish_dense?],
            widen: arithmetic.widen().map(|variant| work.gpu.kernel(variant)).transpose()?,
            matrix: matrix.arguments(),
            tiles: matrix.tiles,
            thread_blocks: matrix.tiles.min(RESIDENT_BLOCKS * work.gpu.card.multiprocessors),
            // In place, one thread block could finish before another has read its input.
            can_fuse: matrix.columns * arithmetic.number.bytes() <= FUSED_BYTES && op.input != op.output,
            prologue,
            epilogue: Epilogue { output, bias, tokens: work.step, turns, cache, finish: finish as u32, unused: 0 },
            scratch,
        })
    }

    pub fn record(&self, tokens: usize, commands: &mut Vec<Command>) {
        let [one, encode, few, encode_dense, finish_dense] = self.kernels;
        let inputs = Inputs { tokens: tokens as u32, ..self.scratch.inputs };
        let encoding = |kernel: Kernel| kernel.launch([tokens, 1, 1], THREADS, &EncodeArguments(self.prologue, inputs));
        let arguments = ProductArguments(self.matrix, self.prologue, inputs, self.epilogue);
        let product = |kernel: Kernel| kernel.launch([self.thread_blocks, 1, 1], THREADS, &arguments);
        if tokens == 1 && self.can_fuse {
            commands.push(product(one));
        } else if tokens <= self.arithmetic.batch_tokens {
            commands.extend([encoding(encode), product(few)]);
        } else {
            commands.push(encoding(encode_dense));
            self.record_dense(tokens, finish_dense, commands);
        }
    }

    fn record_dense(&self, tokens: usize, finish: Kernel, commands: &mut Vec<Command>) {
        let Scratch { inputs, products, product_bytes, widened, widened_bytes } = self.scratch;
        let (dtype, columns) = (self.arithmetic.dense, inputs.columns as usize);
        let tile_bytes = TILE * columns * dtype.bytes();
        let widened_tiles = if self.widen.is_some() { widened_bytes / tile_bytes } else { usize::MAX };
        let slab_tiles = widened_tiles.min(product_bytes / (4 * TILE * tokens));
        for first_tile in (0..self.tiles).step_by(slab_tiles) {
            let tiles = slab_tiles.min(self.tiles - first_tile);
            let mut weights = self.matrix.data + (first_tile * tile_bytes) as Address;
            if let Some(widen) = self.widen {
                weights = widened;
                let arguments =
                    WidenArguments { matrix: self.matrix, rows: widened, first_tile: first_tile as u32, unused: 0 };
                commands.push(widen.launch([tiles, 1, 1], THREADS, &arguments));
            }
            let (rows, pairs) = (tiles * TILE, tiles * TILE / 2);
            commands.push(Command::Gemm(Gemm {
                dtype,
                weights,
                inputs: inputs.elements,
                products,
                rows,
                columns,
                tokens,
            }));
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
