//! The Rust interface and the command line, on the CPU. One program, so that what they share is compiled once.

#[path = "../common/mod.rs"]
mod common;
mod families;
mod family_kernels;
mod flows;
mod folders;
mod generation;
mod header;
mod kernels;
mod large;
mod parity;
mod sequences;
mod smollm;
mod text;
