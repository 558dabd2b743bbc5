//! Lowers a plan to the device's operations, and runs steps of it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::attention::{self, Attender, CacheLayer};
use super::device::{Command, Device, Graph};
use super::linear::{Finish, Product, Scratch, Target};
use super::memory::Gpu;
use super::rows::{Embed, Keep, Rows, Turns, Workspace};
use super::step::{STEP_TOKENS, Shape, Tiling};
use super::weights::{DeviceMatrix, RowOrder};
use crate::backend::cpu::Quantised;
use crate::backend::{Program, Progress, Span, WeightBytes};
use crate::cache::KvDtype;
use crate::error::{bail, ensure};
use crate::plan::{Attention, BufferId, Epilogue, Linear, MatrixId, Op, Plan, Rounding};
use crate::{ModelOptions, Precision, Result, Weights};

enum Instruction {
    Turns(Turns),
    Embed(Embed),
    Linear(Box<Product>),
    Attention(Box<Attender>),
    Keep(Keep),
}

pub(super) struct CudaProgram {
    instructions: Vec<Instruction>,
    work: Workspace,
    /// The instructions point into these.
    _matrices: Vec<DeviceMatrix>,
    weight_bytes: WeightBytes,
    kv_dtype: KvDtype,
    tiling: Tiling,
    output_width: usize,
    /// Decode steps, captured when a shape first occurs.
    graphs: Mutex<HashMap<Shape, Graph>>,
}

/// Refuses what has no kernel, before any weight is read.
pub(super) fn check_supported(plan: &Plan) -> Result<()> {
    let has_kernel = |op: &Op| match op {
        Op::Linear(op) => matches!(op.epilogue, Epilogue::Store | Epilogue::Add | Epilogue::SwiGlu),
        other => matches!(other, Op::Embed { .. } | Op::Attention(_) | Op::KeepOutputRows),
    };
    let is_plain = plan.ops.iter().all(has_kernel) && plan.matrices.iter().all(|m| m.rounding == Rounding::Any);
    ensure!(is_plain, Unsupported, "CUDA has no kernels for experts, latent or delta attention: use the CPU");
    match plan.matrices.iter().find(|matrix| matrix.dtype().is_coded()) {
        Some(matrix) => bail!(Unsupported, "CUDA has no kernels for the FP8 or FP4 weights of {matrix}: use the CPU"),
        None => Ok(()),
    }
}

/// Attention's inputs and the plan's output go from a product's epilogue straight to where they are needed, so these
/// buffers get no memory. Fails if any other operation uses them.
fn bypassed_buffers(plan: &Plan) -> Result<Vec<BufferId>> {
    let stores = |op: Option<&Op>, buffer| match op {
        Some(Op::Linear(op)) => op.epilogue == Epilogue::Store && op.output == buffer,
        _ => false,
    };
    ensure!(
        stores(plan.ops.last(), plan.output),
        Unsupported,
        "on CUDA a plan ends with the product that is its output"
    );
    let mut bypassed = vec![plan.output];
    for (index, op) in plan.ops.iter().enumerate() {
        if let Op::Attention(op) = op {
            let follows = stores(plan.ops[..index].last(), op.qkv);
            ensure!(follows, Unsupported, "on CUDA attention directly follows the product that is its input");
            bypassed.push(op.qkv);
        }
    }
    for (index, op) in plan.ops.iter().enumerate() {
        let is_fused = matches!(plan.ops.get(index + 1), None | Some(Op::Attention(_)));
        let used = match op {
            Op::Embed { output, .. } => vec![*output],
            Op::Linear(op) if is_fused => vec![op.input],
            Op::Linear(op) => vec![op.input, op.output],
            Op::Attention(op) => vec![op.output],
            _ => vec![],
        };
        if let Some(buffer) = used.into_iter().find(|buffer| bypassed.contains(buffer)) {
            bail!(Unsupported, "on CUDA the buffer {} cannot have a second use", plan.buffers[buffer.0].name);
        }
    }
    Ok(bypassed)
}

/// What the operations of a plan are lowered with.
struct Lowering<'a> {
    plan: &'a Plan,
    options: ModelOptions,
    quantised: Option<&'a Quantised>,
    work: Workspace,
    buffers: Vec<Rows>,
    matrices: HashMap<(MatrixId, RowOrder), DeviceMatrix>,
    scratch: Scratch,
    turns: Rows,
    attender: Option<Attender>,
}

impl Lowering<'_> {
    fn upload(&mut self, key: (MatrixId, RowOrder)) -> Result<()> {
        if let Entry::Vacant(entry) = self.matrices.entry(key) {
            entry.insert(DeviceMatrix::upload(&self.work.gpu, self.plan, key, self.options.weights, self.quantised)?);
        }
        Ok(())
    }

    fn attention(&self, op: &Attention) -> Attender {
        self.attender.expect("a plan with attention has a cache").for_layer(op, self.buffers[op.output.0])
    }

    fn target(&self, op: &Linear, next: Option<&Op>) -> Target {
        let (mut output, mut cache) = (self.buffers[op.output.0], CacheLayer::zeroed());
        let (finish, order) = match (next, op.epilogue) {
            (None, _) => (Finish::Emit, RowOrder::Plain),
            (Some(Op::Attention(attention)), _) => {
                (output, cache) = self.attention(attention).inputs();
                let (heads, head_dim) = (attention.heads + self.plan.kv.kv_heads, self.plan.kv.head_dim);
                (
                    Finish::RotateAndAppend,
                    RowOrder::Rotary { heads, head_dim, pairs: self.plan.rotary.frequencies.len() },
                )
            }
            (_, Epilogue::Store) => (Finish::Store, RowOrder::Plain),
            (_, Epilogue::Add) => (Finish::Add, RowOrder::Plain),
            (_, Epilogue::SwiGlu) => (Finish::SwiGlu, RowOrder::Gated),
            (_, other) => unreachable!("{other:?} was refused"),
        };
        Target { finish, order, output, turns: self.turns, cache }
    }

    fn lower(&mut self, op: &Op, next: Option<&Op>) -> Result<Instruction> {
        Ok(match op {
            &Op::Embed { table, output } => {
                let key = (table, RowOrder::Plain);
                self.upload(key)?;
                Instruction::Embed(Embed::new(&mut self.work, &self.matrices[&key], self.buffers[output.0])?)
            }
            Op::Linear(op) => {
                let target = self.target(op, next);
                self.upload((op.matrix, target.order))?;
                let matrix = (&self.matrices[&(op.matrix, target.order)], self.options.precision);
                let product = Product::new(&mut self.work, self.scratch, op, matrix, self.buffers[op.input.0], target)?;
                Instruction::Linear(product.into())
            }
            Op::Attention(op) => Instruction::Attention(self.attention(op).into()),
            Op::KeepOutputRows => Instruction::Keep(Keep::new(&self.work, &self.buffers)?),
            _ => unreachable!("the operation was refused"),
        })
    }
}

impl CudaProgram {
    pub fn new(
        gpu: &Arc<Gpu>,
        plan: &Plan,
        options: ModelOptions,
        quantised: Option<&Quantised>,
        progress: Progress,
    ) -> Result<Self> {
        let is_exact = options.precision == Precision::Exact;
        let kv_dtype = if is_exact { KvDtype::F32 } else { KvDtype::Bf16 };
        let (tiling, bypassed) = (attention::tiling(plan, kv_dtype)?, bypassed_buffers(plan)?);
        let mut work = Workspace::new(gpu, tiling.step_bytes())?;
        let buffers = (0..plan.buffers.len()).map(BufferId).map(|id| {
            if bypassed.contains(&id) { Ok(Rows::absent(plan.width(id))) } else { work.rows(plan.width(id)) }
        });
        let buffers = buffers.collect::<Result<_>>()?;
        let scratch = Scratch::new(&mut work, plan, is_exact || options.weights != Weights::Stored)?;
        let turns = Turns::new(&mut work, &plan.rotary)?;
        let attender = (plan.kv.layers > 0).then(|| Attender::new(&mut work, plan.kv, kv_dtype, tiling)).transpose()?;
        let matrices = HashMap::new();
        let mut lowering =
            Lowering { plan, options, quantised, work, buffers, matrices, scratch, turns: turns.output(), attender };

        let mut instructions = vec![Instruction::Turns(turns)];
        for (index, op) in plan.ops.iter().enumerate() {
            instructions.push(lowering.lower(op, plan.ops.get(index + 1))?);
            progress((index + 1) as f32 / plan.ops.len() as f32)?;
        }
        let Lowering { work, matrices, .. } = lowering;
        gpu.device.lock().finish()?;
        let bytes = |index| matrices.iter().filter(|(key, _)| key.0.0 == index).map(|(_, m)| m.buffer.bytes).sum();
        Ok(Self {
            instructions,
            work,
            weight_bytes: WeightBytes::of(plan, bytes),
            _matrices: matrices.into_values().collect(),
            kv_dtype,
            tiling,
            output_width: plan.width(plan.output),
            graphs: Mutex::default(),
        })
    }

    fn record(&self, shape: Shape) -> Vec<Command> {
        let (mut commands, mut rows) = (Vec::new(), shape.rows);
        for instruction in &self.instructions {
            match instruction {
                Instruction::Turns(turns) => commands.push(turns.record(rows)),
                Instruction::Embed(embed) => commands.push(embed.record(rows)),
                Instruction::Linear(product) => product.record(rows, &mut commands),
                Instruction::Attention(attender) => attender.record(shape, &mut commands),
                Instruction::Keep(_) if shape.kept == 0 => break,
                Instruction::Keep(keep) => {
                    keep.record(shape, &mut commands);
                    rows = shape.kept;
                }
            }
        }
        commands
    }

    /// # Safety
    /// `step` must describe a step of this shape whose caches and outputs are live and large enough, and must
    /// itself live until the queue has been waited for.
    unsafe fn enqueue(&self, device: &mut dyn Device, shape: Shape, step: &[u8], is_decode: bool) -> Result<()> {
        // SAFETY: the caller's promise. All other addresses are of memory that this program owns, sized at load for
        // the largest step.
        unsafe {
            device.upload(step, self.work.step)?;
            let graph = match self.graphs.lock().entry(shape) {
                _ if !is_decode => None,
                Entry::Occupied(entry) => Some(*entry.get()),
                Entry::Vacant(entry) => device.capture(&self.record(shape))?.map(|graph| *entry.insert(graph)),
            };
            match graph {
                Some(graph) => device.replay(graph),
                None => device.submit(&self.record(shape)),
            }
        }
    }
}

impl Program for CudaProgram {
    fn kv_dtype(&self) -> KvDtype {
        self.kv_dtype
    }

    fn weight_bytes(&self) -> WeightBytes {
        self.weight_bytes
    }

    fn max_step_tokens(&self) -> usize {
        STEP_TOKENS
    }

    fn run(&self, spans: &mut [Span<'_>]) -> Result<()> {
        let (shape, step) = self.tiling.describe(spans, self.output_width)?;
        ensure!(shape.rows <= STEP_TOKENS, Internal, "a step of {} tokens is too large", shape.rows);
        // The lock also makes the workspace this step's own.
        let device = &mut **self.work.gpu.device.lock();
        // SAFETY: the spans hold their memory until this returns, and the engine has checked tokens and room.
        let enqueued = unsafe { self.enqueue(device, shape, &step, shape.rows == spans.len()) };
        // Even after a failure, nothing may be left running on memory that the caller is free to drop.
        enqueued.and(device.finish())
    }
}

impl Drop for CudaProgram {
    fn drop(&mut self) {
        let mut device = self.work.gpu.device.lock();
        for (_, graph) in self.graphs.get_mut().drain() {
            // SAFETY: the graph is forgotten here.
            unsafe { device.discard(graph) };
        }
    }
}
