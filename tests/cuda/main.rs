//! The CUDA back end. All tests are ignored by default: `scripts/test-cuda` runs them in the emulator, and
//! `scripts/gpu-check` runs those that can run on a card.

mod branches;
#[path = "../common/mod.rs"]
mod common;
mod emulated;
mod families;
mod flows;
mod generation;
#[path = "../rust/large/group.rs"]
mod group;
mod nccl;
mod operations;
mod ranks;
mod sequences;
mod smollm;
mod toolchain;
mod widths;

use parking_lot::{RwLock, RwLockReadGuard};
// For the back end's own file in `nccl`.
use tenon::{
    BuiltModel, Device, Engine, EngineOptions, Model, ModelOptions, Precision, Sequence, SequenceOptions, Weights,
};
use tenon::{Error, ErrorKind, Result};

const CUDA: EngineOptions = EngineOptions { device: Device::Cuda, threads: 0, instruction_set: None, memory_bytes: 0 };
const FAST: ModelOptions = ModelOptions { precision: Precision::Fast, ..common::EXACT };

/// Tests that fill or watch the whole device take this for writing.
static DEVICE: RwLock<()> = RwLock::new(());

fn cuda() -> Engine {
    Engine::new(CUDA).unwrap()
}

fn shared_cuda() -> (RwLockReadGuard<'static, ()>, Engine) {
    (DEVICE.read(), cuda())
}

/// The reference back end keeps stored weights. For quantised ones the yardstick is the CPU's exact mode, which has
/// the same weights and is itself tested against the reference.
fn yardstick(built: &BuiltModel, options: ModelOptions) -> Model {
    let engine = if options.weights == Weights::Stored { common::reference() } else { common::engine() };
    engine.load_built(built.clone(), ModelOptions { precision: Precision::Exact, ..options }).unwrap()
}

fn with_room(model: &Model, max_tokens: usize) -> Sequence {
    model.sequence(SequenceOptions { max_tokens }).unwrap()
}

/// The logits after each token, when they arrive in steps of the given sizes, each followed by a single one.
fn logits_in_steps(model: &Model, tokens: &[u32], steps: &[usize]) -> Vec<Vec<f32>> {
    let (mut sequence, mut rows) = (with_room(model, tokens.len()), Vec::new());
    for &step in steps {
        for count in [step, 1].into_iter().filter(|&count| count > 0) {
            sequence.prefill_with_logits(&tokens[sequence.len()..][..count], |row| rows.push(row.to_vec())).unwrap();
        }
    }
    rows
}
