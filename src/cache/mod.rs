//! Per-sequence state, allocated once.

mod kv;

pub(crate) use kv::{BLOCK_TOKENS, KvLayout};
pub use kv::{KvDtype, KvShape, PreAllocKvCache};
