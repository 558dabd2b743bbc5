//! Per-sequence state, allocated once.

mod kv;
mod snapshots;
mod state;

pub(crate) use kv::{BLOCK_TOKENS, KvLayout};
pub use kv::{KvDtype, KvShape, PreAllocKvCache};
pub(crate) use state::{History, LayerState, StateShape, StepState};
