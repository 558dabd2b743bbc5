//! Models larger than one machine: experts shared among ranks, and experts read from the disk.

#[path = "../common/mod.rs"]
mod common;
mod disk;
mod group;
mod ranks;
