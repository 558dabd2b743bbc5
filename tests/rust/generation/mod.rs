//! The generator, through the Rust interface. `tests/c/generation.c` covers what is particular to C.

mod batching;
mod choosing;
mod constraints;
mod drafting;
mod endings;
mod failures;
mod preemption;
mod reuse;
mod support;
