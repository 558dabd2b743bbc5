//! Makes the cards of all ranks one group. They agree on it through the host's collective.

use super::memory::Gpu;
use crate::{Ranks, Result};

/// Afterwards every rank's device is in the group, or none is.
pub(super) fn join(gpu: &Gpu, ranks: &Ranks) -> Result<()> {
    if gpu.device.lock().is_in_group() {
        return Ok(());
    }
    // Joining waits for all ranks, so they first make sure that all can.
    ranks.together(|| gpu.device.lock().load_collectives(), ["NCCL's version"], |&version| [version])?;
    let propose = || if ranks.rank() == 0 { gpu.device.lock().new_group() } else { Ok([0; _]) };
    let mut id = ranks.together(propose, [], |_| [])?;
    ranks.broadcast(0, &mut id)?;
    let join = || gpu.device.lock().join_group(id, ranks.rank(), ranks.count());
    ranks.together(join, [], |()| []).inspect_err(|_| gpu.device.lock().leave_group())
}
