//! The calls that generate text.

mod conversation;
mod generator;
mod piece;
mod request;
mod sampler;
