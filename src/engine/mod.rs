//! The handles that hosts hold: an engine, its models, and their sequences.

mod branching;
mod forward;
mod inspection;
mod model;
mod outputs;
mod saving;
mod seeding;
mod sequence;
mod steps;
mod transcript;

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

pub use forward::Input;
pub use inspection::{FormatUse, Inspection};
pub use model::Model;
pub use outputs::{LayerKv, Outputs, Rows};
pub use sequence::Sequence;
#[allow(unused_imports)]
pub(crate) use {sequence::Append, steps::Wanted};

use crate::backend::{Backend, Progress, cpu, cuda, reference};
use crate::generation::GenerationConfig;
use crate::memory::Allocator;
use crate::{BuiltModel, Device, EngineOptions, ModelOptions, Result, Tokenizer, models};

/// A device and its workers. Clones share them; they stop when the last clone and the last model are dropped.
#[derive(Clone)]
pub struct Engine {
    backend: Arc<dyn Backend>,
    device: Device,
}

impl Engine {
    /// Starts the workers, which sleep until there is work.
    pub fn new(options: EngineOptions) -> Result<Self> {
        // More threads than cores could only take turns.
        let usable = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = if options.threads == 0 { usable } else { options.threads.min(usable) };
        let cpu = || cpu::create(threads, options.instruction_set);
        let (backend, device): (Box<dyn Backend>, _) = match options.device {
            Device::Auto | Device::Cpu => (cpu()?, Device::Cpu),
            Device::Reference => (Box::new(reference::Reference), Device::Reference),
            Device::Cuda => (Box::new(cuda::Cuda::new(cuda::open_card()?, cpu()?)?), Device::Cuda),
        };
        Ok(Self { backend: backend.into(), device })
    }

    /// The device in use: never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.device
    }

    /// The device in words, such as `CPU, AVX2, 8 threads`.
    pub fn description(&self) -> String {
        self.backend.description()
    }

    /// The device's memory.
    pub fn allocator(&self) -> &dyn Allocator {
        self.backend.allocator()
    }

    /// Loads a Hugging Face model folder. Its files are not needed afterwards.
    pub fn load(&self, folder: impl AsRef<Path>, options: ModelOptions) -> Result<Model> {
        self.load_with_progress(folder, options, &mut |_| Ok(()))
    }

    /// [`Self::load`], reporting how far it is.
    pub fn load_with_progress(
        &self,
        folder: impl AsRef<Path>,
        options: ModelOptions,
        progress: Progress<'_>,
    ) -> Result<Model> {
        let folder = folder.as_ref();
        let built = models::build(folder)?;
        let tokenizer = Tokenizer::for_vocabulary(folder, built.plan().vocab_size())?;
        let generation = GenerationConfig::from_folder(folder, tokenizer.as_ref())?;
        Model::new(self, built, options, tokenizer, generation, progress)
    }

    /// Loads a model that a flow has built. It has no tokenizer.
    pub fn load_built(&self, built: BuiltModel, options: ModelOptions) -> Result<Model> {
        Model::new(self, built, options, None, GenerationConfig::default(), &mut |_| Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SequenceOptions, Weights};

    /// [`Engine::new`] gives no more threads than there are cores, so the larger counts are tried from inside.
    #[test]
    fn any_number_of_threads_gives_the_same_bits() {
        let logits = |name: &str, threads| {
            let backend: Box<dyn Backend> = cpu::create(threads, None).unwrap();
            let engine = Engine { backend: backend.into(), device: Device::Cpu };
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
            let model = engine.load(folder, ModelOptions { weights: Weights::Q4, ..Default::default() }).unwrap();
            let mut sequence = model.sequence(SequenceOptions::default()).unwrap();
            sequence.prefill(&(0..1100).map(|index| index * 7 % 256).collect::<Vec<_>>()).unwrap();
            sequence.decode(1).unwrap();
            sequence.logits().unwrap().iter().map(|logit| logit.to_bits()).collect::<Vec<_>>()
        };
        for name in ["llama32", "kimi-k3-nvfp4", "glm5-next-nvfp4"] {
            let alone = logits(name, 1);
            [2, 3, 7, 32].into_iter().for_each(|threads| assert_eq!(logits(name, threads), alone, "{name}, {threads}"));
        }
    }
}
