//! Where a plan's matrices are kept: routed experts may be another rank's, or stay on the disk.

use std::ops::Range;
use std::sync::Arc;

use super::{Expert, Experts, MatrixId, Plan};
use crate::Ranks;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Home {
    /// It is read and packed at load.
    Memory,
    /// It is read when a token chooses it, and packed into the cache.
    Disk,
    /// It is never read.
    OtherRank,
}

/// The default has everything in one rank's memory.
#[derive(Debug, Clone, Default)]
pub(crate) struct Placement {
    pub ranks: Ranks,
    /// `None` unless this rank's experts stay on the disk.
    pub cache: Option<CacheSize>,
    /// For each matrix. Those past its end are in memory.
    homes: Arc<[Home]>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheSize {
    pub slots: usize,
    /// Room for the largest expert.
    pub slot_bytes: usize,
}

impl CacheSize {
    pub fn bytes(self) -> usize {
        self.slots * self.slot_bytes
    }
}

impl Placement {
    pub fn new(plan: &Plan, ranks: &Ranks, cache: Option<CacheSize>) -> Self {
        let mut homes = vec![Home::Memory; plan.matrices.len()];
        let own_home = if cache.is_some() { Home::Disk } else { Home::Memory };
        for op in plan.mixtures() {
            let owned = ranks.share(op.experts.len());
            for (index, expert) in op.experts.iter().enumerate() {
                let home = if owned.contains(&index) { own_home } else { Home::OtherRank };
                (homes[expert.gate_up.0], homes[expert.down.0]) = (home, home);
            }
        }
        Self { ranks: ranks.clone(), cache, homes: homes.into() }
    }

    pub fn home(&self, matrix: MatrixId) -> Home {
        self.homes.get(matrix.0).copied().unwrap_or(Home::Memory)
    }

    /// The numbers of this rank's experts.
    pub fn owned(&self, op: &Experts) -> Range<usize> {
        self.ranks.share(op.experts.len())
    }

    pub fn own_experts<'a>(&self, op: &'a Experts) -> &'a [Expert] {
        &op.experts[self.owned(op)]
    }
}

impl Plan {
    /// This rank's experts in all layers. Those of a layer that is run twice come twice.
    pub(crate) fn own_experts(&self) -> impl Iterator<Item = &Expert> {
        self.mixtures().flat_map(|op| self.placement.own_experts(op))
    }

    /// The matrices that are packed at load.
    pub(crate) fn resident_matrices(&self) -> impl Iterator<Item = MatrixId> {
        (0..self.matrices.len()).map(MatrixId).filter(|&id| self.placement.home(id) == Home::Memory)
    }
}
