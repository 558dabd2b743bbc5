//! Recurrent state cannot be taken back. So a call writes it to a free slot, and earlier slots are kept as snapshots.

use crate::Result;
use crate::memory::{Allocator, Memory};

/// Beside the current state, and the slot that a call writes.
pub(crate) const DEFAULT_SNAPSHOTS: usize = 4;
/// Replaying fewer tokens than this costs about the same.
const CHEAP_REPLAY: usize = 64;

struct Snapshot {
    /// The tokens that it has seen.
    length: usize,
    memory: Box<dyn Memory>,
}

pub(crate) struct Snapshots {
    pub bytes: usize,
    /// By ascending length. The current state is the one of the sequence's length; any beyond it count for nothing.
    kept: Vec<Snapshot>,
    /// Never empty. A call writes to the first.
    free: Vec<Box<dyn Memory>>,
}

impl Snapshots {
    pub fn new(bytes: usize, device: &dyn Allocator) -> Result<Self> {
        let mut snapshots = Self { bytes, kept: Vec::new(), free: Vec::new() };
        snapshots.resize(if bytes == 0 { 0 } else { DEFAULT_SNAPSHOTS }, 0, device)?;
        Ok(snapshots)
    }

    pub fn count(&self) -> usize {
        self.kept.len() + self.free.len() - 2
    }

    /// Keeps room for `count` snapshots, in a sequence of `length`.
    pub fn resize(&mut self, count: usize, length: usize, device: &dyn Allocator) -> Result<()> {
        let slot = |_| device.allocate(self.bytes).map_err(|error| error.context("the recurrent state"));
        let more: Vec<_> = (self.kept.len() + self.free.len()..count + 2).map(slot).collect::<Result<_>>()?;
        self.free.extend(more);
        self.drop_beyond(length);
        while self.kept.len() > count + 1 {
            self.evict(length, &[length]);
        }
        self.free.truncate(count + 2 - self.kept.len());
        Ok(())
    }

    /// The longest length up to `length` whose state is at hand.
    pub fn reach(&self, length: usize) -> usize {
        if self.bytes == 0 {
            return length;
        }
        self.kept.iter().map(|snapshot| snapshot.length).rfind(|&kept| kept <= length).unwrap_or(0)
    }

    /// `None` for the state before any token, which is zeros.
    pub fn at(&self, length: usize) -> Option<&dyn Memory> {
        self.kept.iter().find(|snapshot| snapshot.length == length).map(|snapshot| &*snapshot.memory)
    }

    pub fn drop_beyond(&mut self, length: usize) {
        let first = self.kept.partition_point(|snapshot| snapshot.length <= length);
        self.free.extend(self.kept.drain(first..).map(|snapshot| snapshot.memory));
    }

    /// The slot that [`Self::commit`] will keep.
    pub fn pending(&mut self) -> &mut dyn Memory {
        &mut *self.free[0]
    }

    /// For a call's first step, at `position` in a sequence of `length`: the state to start from, unless it has been
    /// put in the pending slot, and that slot.
    pub fn begin(&mut self, position: usize, length: usize) -> Result<(Option<&mut dyn Memory>, &mut dyn Memory)> {
        self.drop_beyond(length);
        let start = self.kept.iter_mut().find(|snapshot| snapshot.length == position);
        if start.is_none() {
            self.free[0].clear(0..self.bytes)?;
        }
        Ok((start.map(|snapshot| &mut *snapshot.memory), &mut *self.free[0]))
    }

    /// Between two steps of a call, when the pending state has seen `position` tokens: keeps a copy if there is room.
    pub fn pass(&mut self, position: usize, length: usize) -> Result<()> {
        let place = self.kept.binary_search_by_key(&position, |snapshot| snapshot.length);
        if self.bytes == 0 || place.is_ok() || self.free.len() == 1 && !self.evict(position, &[length]) {
            return Ok(());
        }
        let (pending, spare) = self.free.split_at_mut(1);
        spare[0].copy_from(&*pending[0], self.bytes)?;
        let place = self.kept.partition_point(|snapshot| snapshot.length < position);
        self.kept.insert(place, Snapshot { length: position, memory: self.free.remove(1) });
        Ok(())
    }

    /// The pending state becomes the current one, at `length`. The one that its call started from stays if it can.
    pub fn commit(&mut self, start: usize, length: usize) {
        if self.bytes == 0 || length == 0 {
            return self.drop_beyond(0);
        }
        self.drop_beyond(length - 1);
        self.kept.push(Snapshot { length, memory: self.free.remove(0) });
        if self.free.is_empty() && !self.evict(length, &[start, length]) {
            self.evict(length, &[length]);
        }
    }

    /// Frees the snapshot that leaves the smallest gap for its distance from `end`, so that they thin out with age.
    fn evict(&mut self, end: usize, spared: &[usize]) -> bool {
        let loss = |index: usize| {
            let before = index.checked_sub(1).map_or(0, |before| self.kept[before].length);
            let after = self.kept.get(index + 1).map_or(end, |after| after.length);
            after.saturating_sub(before) as f64 / (end.saturating_sub(after) + CHEAP_REPLAY) as f64
        };
        let candidates = (0..self.kept.len()).filter(|&index| !spared.contains(&self.kept[index].length));
        let least = candidates.min_by(|&a, &b| loss(a).total_cmp(&loss(b)));
        self.free.extend(least.map(|index| self.kept.remove(index).memory));
        least.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Host;

    #[test]
    fn a_long_decode_keeps_snapshots_near_and_far_in_fixed_memory() {
        let mut snapshots = Snapshots::new(64, &Host).unwrap();
        for length in 1..=5000 {
            snapshots.begin(length - 1, length - 1).unwrap();
            snapshots.commit(length - 1, length);
            assert_eq!((snapshots.count(), snapshots.reach(length - 1)), (DEFAULT_SNAPSHOTS, length - 1));
            for back in [10, 100, 1000].into_iter().filter(|&back| back < length) {
                let replayed = length - back - snapshots.reach(length - back);
                assert!(replayed <= 6 * (back + CHEAP_REPLAY), "{replayed} to go {back} back from {length}");
            }
        }
    }
}
