//! Which expert has which slot of the cache.
//!
//! The least often used one leaves. Going by age would fail here: layers run in a cycle, so the expert that was used
//! longest ago is the one that is needed soonest.

use std::cmp::Reverse;

/// Counts are halved after this many visits for each key, so that they follow the text.
const VISITS_BEFORE_FADING: u64 = 4;

#[derive(Clone, Copy, Default)]
struct Record {
    slot: Option<usize>,
    uses: u64,
    last_visit: u64,
}

pub(super) struct Tenancy {
    records: Vec<Record>,
    /// The key in each slot.
    tenants: Vec<Option<usize>>,
    visits: u64,
}

impl Tenancy {
    pub fn new(keys: usize, slots: usize) -> Self {
        Self { records: vec![Record::default(); keys], tenants: vec![None; slots], visits: 0 }
    }

    /// Counts a use of `key`, and gives its slot if it has one.
    pub fn visit(&mut self, key: usize) -> Option<usize> {
        self.visits += 1;
        if self.visits.is_multiple_of(VISITS_BEFORE_FADING * self.records.len() as u64) {
            self.records.iter_mut().for_each(|record| record.uses /= 2);
        }
        let record = &mut self.records[key];
        (record.uses, record.last_visit) = (record.uses + 1, self.visits);
        record.slot
    }

    /// Gives the first empty slot, or empties one.
    pub fn vacate(&mut self) -> usize {
        let worth = |key: usize| (self.records[key].uses, Reverse(self.records[key].last_visit));
        let slot = (0..self.tenants.len()).min_by_key(|&slot| self.tenants[slot].map(worth)).expect("there is a slot");
        if let Some(key) = self.tenants[slot].take() {
            self.records[key].slot = None;
        }
        slot
    }

    pub fn move_in(&mut self, key: usize, slot: usize) {
        (self.tenants[slot], self.records[key].slot) = (Some(key), Some(slot));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hits(tenancy: &mut Tenancy, keys: impl Iterator<Item = usize>) -> usize {
        let mut is_hit = |key: usize| {
            let is_hit = tenancy.visit(key).is_some();
            if !is_hit {
                let slot = tenancy.vacate();
                tenancy.move_in(key, slot);
            }
            is_hit
        };
        keys.filter(|&key| is_hit(key)).count()
    }

    #[test]
    fn a_cycle_longer_than_the_cache_still_hits_and_new_favourites_take_over() {
        let mut tenancy = Tenancy::new(100, 10);
        assert!(hits(&mut tenancy, (0..20).cycle().take(2000)) > 800);
        hits(&mut tenancy, (50..58).cycle().take(2000));
        assert_eq!(hits(&mut tenancy, 50..58), 8);
        hits(&mut tenancy, 60..100);
        assert_eq!(hits(&mut tenancy, 50..58), 8, "one pass over many experts does not flush the favourites");
    }
}
