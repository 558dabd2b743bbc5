//! The CUDA back end. It lowers a plan to kernel launches and dense products, and hands them to a [`Device`].

mod attention;
mod device;
mod driver;
mod kernels;
mod linear;
mod memory;
mod program;
mod rows;
mod step;
mod weights;

use std::sync::Arc;

use device::Device;
pub(crate) use driver::open_card;
use memory::Gpu;
use program::CudaProgram;

use super::cpu::Quantiser;
use super::{Backend, Program, Progress};
use crate::memory::Allocator;
use crate::plan::Plan;
use crate::{ModelOptions, Result, Weights};

pub(crate) struct Cuda {
    gpu: Arc<Gpu>,
    quantiser: Box<dyn Quantiser>,
}

impl Cuda {
    pub fn new(device: Box<dyn Device>, quantiser: Box<dyn Quantiser>) -> Result<Self> {
        Ok(Self { gpu: Gpu::new(device)?, quantiser })
    }
}

impl Backend for Cuda {
    fn description(&self) -> String {
        format!("CUDA, {}", self.gpu.card.name)
    }

    fn allocator(&self) -> &dyn Allocator {
        &self.gpu
    }

    fn compile(&self, plan: &Plan, options: ModelOptions, progress: Progress<'_>) -> Result<Box<dyn Program>> {
        program::check_supported(plan)?;
        let (quantised, done) = match options.weights {
            Weights::Stored => (None, 0.0),
            weights => (Some(self.quantiser.quantise(plan, weights, &mut |share| progress(0.75 * share))?), 0.75),
        };
        let progress = &mut |share| progress(done + (1.0 - done) * share);
        Ok(Box::new(CudaProgram::new(&self.gpu, plan, options, quantised.as_ref(), progress)?))
    }
}
