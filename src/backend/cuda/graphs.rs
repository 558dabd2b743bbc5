//! The decode steps that a program has captured.

use super::device::{Command, Device, Graph};
use crate::Result;

/// Each holds driver memory for all of a step's launches, and a server meets hundreds of batch sizes.
pub(super) const MAX_GRAPHS: usize = 32;

/// The most recently used is last.
pub(super) struct Graphs<Key>(Vec<(Key, Graph)>);

impl<Key: PartialEq> Graphs<Key> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Replays the graph for `key`, which `record` describes. It is captured first if it is not held.
    ///
    /// # Safety
    /// As for [`Device::submit`]. No earlier replay may still be queued.
    pub unsafe fn run(&mut self, device: &mut dyn Device, key: Key, record: impl Fn() -> Vec<Command>) -> Result<()> {
        // SAFETY: the caller's promise, and a graph that is discarded is forgotten.
        unsafe {
            let graph = match self.0.iter().position(|(held, _)| *held == key) {
                Some(index) => self.0.remove(index).1,
                None => match device.capture(&record())? {
                    Some(graph) => graph,
                    None => return device.submit(&record()),
                },
            };
            if self.0.len() == MAX_GRAPHS {
                device.discard(self.0.remove(0).1);
            }
            self.0.push((key, graph));
            device.replay(graph)
        }
    }

    pub fn clear(&mut self, device: &mut dyn Device) {
        // SAFETY: each graph is forgotten here.
        self.0.drain(..).for_each(|(_, graph)| unsafe { device.discard(graph) });
    }
}
