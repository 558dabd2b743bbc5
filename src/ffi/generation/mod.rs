//! The calls that generate text.

mod sampler;
