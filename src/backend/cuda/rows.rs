//! A plan's buffers on the device, and the operations that only fill or move their rows.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::device::{Address, Command, Kernel};
use super::kernels::{BLOCK, GRAIN, Variant};
use super::memory::{Buffer, Gpu};
use super::step::{STEP_TOKENS, Shape};
use super::weights::{DeviceMatrix, MatrixArguments};
use crate::Result;
use crate::plan::Rotary;

/// A row of `f32` for each token of a step, with zeros after it up to a whole grain.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Rows {
    data: Address,
    pub width: u32,
    stride: u32,
}

/// Allocates a program's small memory and keeps it alive, so that its operations can hold plain addresses.
pub(super) struct Workspace {
    pub gpu: Arc<Gpu>,
    /// Where a step's data goes.
    pub step: Address,
    buffers: Vec<Buffer>,
}

impl Workspace {
    pub fn new(gpu: &Arc<Gpu>, step_bytes: usize) -> Result<Self> {
        let step = gpu.zeroed(step_bytes)?;
        Ok(Self { gpu: gpu.clone(), step: step.address, buffers: vec![step] })
    }

    pub fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        Ok(self.buffers.push_mut(self.gpu.zeroed(bytes)?).address)
    }

    pub fn holding(&mut self, values: &[f32]) -> Result<Address> {
        Ok(self.buffers.push_mut(self.gpu.holding(values)?).address)
    }

    pub fn rows(&mut self, width: usize) -> Result<Rows> {
        let stride = width.next_multiple_of(GRAIN);
        Ok(Rows { data: self.zeroed(4 * stride * STEP_TOKENS)?, width: width as u32, stride: stride as u32 })
    }
}

impl Rows {
    /// For rows that have no memory of their own, because an epilogue sends them elsewhere.
    pub fn absent(width: usize) -> Self {
        Self { width: width as u32, ..Self::zeroed() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct EmbedArguments {
    table: MatrixArguments,
    factors: Address,
    tokens: Address,
    output: Rows,
}

/// Looks tokens up.
pub(super) struct Embed(Kernel, EmbedArguments);

impl Embed {
    pub fn new(work: &mut Workspace, table: &DeviceMatrix, output: Rows) -> Result<Self> {
        let factors = work.holding(&table.factors)?;
        let arguments = EmbedArguments { table: table.arguments(), factors, tokens: work.step, output };
        Ok(Self(work.gpu.kernel(Variant::Embed(table.format))?, arguments))
    }

    pub fn record(&self, rows: usize) -> Command {
        self.0.launch([(self.1.output.width as usize).div_ceil(BLOCK), rows, 1], 32, &self.1)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TurnsArguments {
    frequencies: Address,
    tokens: Address,
    turns: Rows,
    magnitude: f32,
    unused: u32,
}

/// Works out the rotary embedding's cosines and sines, once for all layers.
pub(super) struct Turns(Kernel, TurnsArguments);

impl Turns {
    pub fn new(work: &mut Workspace, Rotary { frequencies, magnitude }: &Rotary) -> Result<Self> {
        let (turns, frequencies) = (work.rows(2 * frequencies.len())?, work.holding(frequencies)?);
        let arguments = TurnsArguments { frequencies, tokens: work.step, turns, magnitude: *magnitude, unused: 0 };
        Ok(Self(work.gpu.kernel(Variant::Turns)?, arguments))
    }

    pub fn output(&self) -> Rows {
        self.1.turns
    }

    pub fn record(&self, rows: usize) -> Command {
        self.0.launch([rows, 1, 1], 64, &self.1)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct KeepArguments {
    buffer: Rows,
    tokens: Address,
    kept: u32,
    unused: u32,
}

/// Drops the rows whose output nobody asked for.
pub(super) struct Keep {
    kernel: Kernel,
    buffers: Vec<Rows>,
    tokens: Address,
}

impl Keep {
    pub fn new(work: &Workspace, buffers: &[Rows]) -> Result<Self> {
        let buffers = buffers.iter().copied().filter(|rows| rows.stride > 0).collect();
        Ok(Self { kernel: work.gpu.kernel(Variant::Keep)?, buffers, tokens: work.step })
    }

    pub fn record(&self, shape: Shape, commands: &mut Vec<Command>) {
        if shape.kept < shape.rows {
            commands.extend(self.buffers.iter().map(|&buffer| {
                let arguments = KeepArguments { buffer, tokens: self.tokens, kept: shape.kept as u32, unused: 0 };
                self.kernel.launch([(buffer.width as usize).div_ceil(256), 1, 1], 256, &arguments)
            }));
        }
    }
}
