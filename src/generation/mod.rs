//! From logits to text.

mod config;
mod sampling;

pub(crate) use config::GenerationConfig;
pub use sampling::{Sampler, Sampling};
