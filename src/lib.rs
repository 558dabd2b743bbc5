//! Tenon is a language-model inference engine that lives inside your program.
//!
//! ```no_run
//! use tenon::{Engine, Sampler, Sampling};
//!
//! # fn main() -> tenon::Result<()> {
//! let model = Engine::new(Default::default())?.load("SmolLM2-135M-Instruct", Default::default())?;
//! let tokenizer = model.tokenizer()?;
//! let mut sequence = model.sequence(Default::default())?;
//! sequence.prefill(&tokenizer.encode_chat(r#"[{"role": "user", "content": "Why is the sky blue?"}]"#)?)?;
//!
//! let (mut sampler, mut text) = (Sampler::new(Sampling::default())?, tokenizer.detokenizer());
//! loop {
//!     let token = sampler.sample(&sequence)?;
//!     if model.is_end_token(token) {
//!         break;
//!     }
//!     print!("{}", text.push(token)?);
//!     sequence.decode(token)?;
//! }
//! println!("{}", text.finish()?);
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]
#![cfg_attr(test, allow(dead_code, non_camel_case_types))]

mod backend;
mod cache;
mod cancel;
mod engine;
mod error;
#[cfg(not(test))]
mod ffi;
// The exports reach the whole library, which the unit tests would then compile again.
#[cfg(test)]
mod ffi {
    mod arguments;
    mod error;
}
mod files;
mod flow;
mod generation;
mod hashing;
mod host_code;
mod memory;
mod models;
mod numbers;
mod options;
mod panics;
mod plan;
mod ranks;
mod spare_memory;
mod text;
mod weights;

pub use backend::{Ceilings, ExpertCacheUse, Progress, WeightBytes};
pub use cache::{KvDtype, KvShape, PreAllocKvCache};
pub use cancel::Cancel;
pub use engine::{Engine, FormatUse, Input, Inspection, LayerKv, Model, OperationTime, Outputs, Rows, Sequence};
pub use error::{Error, ErrorKind, Result};
pub use flow::{
    BuiltModel, CompileProfile, Flow, FlowConfig, FlowOutput, FlowShape, FlowStage, LayerContext, ModelConfig,
    ModelFlow,
};
pub use generation::*;
pub use memory::{Allocator, Host, Memory};
pub use models::{ExpertWeights, Llama32Config, Llama32Flow, MlaConfig, MlaWeights, RopeConfig, RopeScaling};
pub use options::{
    Device, EngineOptions, InstructionSet, KvCache, ModelOptions, Precision, Sampling, SequenceOptions, Weights,
};
pub use plan::{Activations, Plan};
pub use ranks::Ranks;
pub use text::*;
pub use weights::{Checkpoint, Dtype, Tensor, WeightLoader};
