//! Sums over the cards of all ranks, by NCCL. A communicator expects its card's context to be current.

use std::ffi::CStr;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys::{CUdeviceptr, CUresult, CUstream, cuStreamQuery};
use cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclRedOp_t as Reduction, ncclResult_t as Status};

use crate::{Error, ErrorKind, Result};

/// As NCCL counts: ten thousands of the major version and hundreds of the minor.
const OLDEST_VERSION: i32 = 21_800;
/// Within a machine, NCCL may never notice that a rank is gone. This is longer than the slowest step.
const PATIENCE: Duration = Duration::from_secs(600);

/// Not cudarc's `result`, which takes NCCL 2.30's status for a timeout as a success.
fn check(action: &str, status: Status) -> Result<()> {
    if status == Status::ncclSuccess {
        return Ok(());
    }
    // SAFETY: both are static strings, and NCCL ignores the communicator.
    let [cause, detail] = unsafe {
        [sys::ncclGetErrorString(status), sys::ncclGetLastError(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    let message = format!("NCCL failed in {action}: {cause}. {detail}");
    Err(Error::new(ErrorKind::Collective, message.trim_end()))
}

/// Loads NCCL, and gives its version. Nothing else here may be called unless this has succeeded.
pub(super) fn load() -> Result<i32> {
    let unsupported = |message: &str| Err(Error::new(ErrorKind::Unsupported, message));
    // SAFETY: this loads NVIDIA's library, as linking to it would.
    if !unsafe { sys::is_culib_present() } {
        return unsupported(
            "several ranks on CUDA need NCCL, and libnccl.so was not found (a link to libnccl.so.2 will do)",
        );
    }
    let mut version = 0;
    // SAFETY: the call only writes the number.
    check("giving its version", unsafe { sys::ncclGetVersion(&mut version) })?;
    if version < OLDEST_VERSION { unsupported("NCCL is too old: 2.18 is the least") } else { Ok(version) }
}

/// One rank makes this, and all join with it.
pub(super) fn new_id() -> Result<[u8; 128]> {
    let mut id = sys::ncclUniqueId { internal: [0; 128] };
    // SAFETY: the call only writes the id.
    check("making an id", unsafe { sys::ncclGetUniqueId(&mut id) })?;
    Ok(bytemuck::cast(id.internal))
}

/// After any error it can only be dropped, which also ends the sums that are waiting.
pub(super) struct Communicator {
    handle: sys::ncclComm_t,
    stream: CUstream,
}

impl Communicator {
    /// Waits for all `count` ranks.
    ///
    /// # Safety
    /// `stream` must outlive the communicator.
    pub unsafe fn join(id: [u8; 128], rank: usize, count: usize, stream: CUstream) -> Result<Self> {
        let (mut handle, id) = (ptr::null_mut(), sys::ncclUniqueId { internal: bytemuck::cast(id) });
        // SAFETY: the call only writes the handle.
        let status = unsafe { sys::ncclCommInitRank(&mut handle, count as i32, id, rank as i32) };
        check("joining the ranks, each of which needs its own card in CUDA_VISIBLE_DEVICES", status)?;
        Ok(Self { handle, stream })
    }

    /// Queues a sum in place.
    ///
    /// # Safety
    /// `count` floats at `values` must lie in device memory that lives until the stream has been waited for.
    pub unsafe fn all_reduce(&self, values: CUdeviceptr, count: usize) -> Result<()> {
        let (from, to, stream) = (values as _, values as _, self.stream.cast());
        // SAFETY: the caller's promise.
        check("a sum", unsafe {
            sys::ncclAllReduce(from, to, count, Type::ncclFloat32, Reduction::ncclSum, self.handle, stream)
        })
    }

    /// Returns once the stream has ended, well or badly. The driver's own wait would outlast a broken connection.
    pub fn watch(&self) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut status = Status::ncclSuccess;
            // SAFETY: the stream and the communicator are live.
            let is_running = unsafe {
                let is_running = cuStreamQuery(self.stream) == CUresult::CUDA_ERROR_NOT_READY;
                check("a sum", sys::ncclCommGetAsyncError(self.handle, &mut status))?;
                is_running
            };
            check("a sum", status)?;
            if !is_running {
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                return Err(Error::new(ErrorKind::Collective, format!("NCCL waited {PATIENCE:?} for the other ranks")));
            }
            thread::yield_now();
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the handle is freed only here. `ncclCommDestroy` could wait for ranks that are gone.
        unsafe { sys::ncclCommAbort(self.handle) };
    }
}
