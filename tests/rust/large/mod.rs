//! Models larger than one machine: experts shared among ranks, and experts read from the disk.

#[cfg(target_os = "linux")]
mod capped;
mod disk;
mod generation;
mod group;
mod ranks;
