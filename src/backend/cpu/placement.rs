//! Keeps workers off each other's cores.
//!
//! A scheduler may wake a worker on the core of the thread that woke it, and leave it there beside idle cores, which
//! halves the speed. Such a worker steps aside. Nothing is pinned, and the host's threads are never touched.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

/// The core on which each thread was last seen working, or -1.
#[derive(Default)]
pub(super) struct Placement(Vec<AtomicI32>);

impl Placement {
    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| AtomicI32::new(-1)).collect())
    }

    /// Notes where the calling thread is, and moves it if a thread with a lower number is there too.
    pub fn settle(&self, thread: usize) {
        let mut core = system::current_core();
        if core >= 0 && self.0[..thread].iter().any(|other| other.load(Relaxed) == core) {
            system::avoid(self.0.iter().map(|other| other.load(Relaxed)));
            core = system::current_core();
        }
        // Writing only on a change keeps the line shared.
        if self.0[thread].load(Relaxed) != core {
            self.0[thread].store(core, Relaxed);
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    pub fn current_core() -> i32 {
        // SAFETY: it takes nothing and changes nothing.
        unsafe { libc::sched_getcpu() }
    }

    /// Narrows this thread's affinity, which moves it at once, and widens it again. If no core is left, the first
    /// call fails and nothing happens.
    pub fn avoid(cores: impl Iterator<Item = i32>) {
        const BYTES: usize = size_of::<libc::cpu_set_t>();
        // SAFETY: the sets are plain data of the size that is passed, and indices are checked against it.
        unsafe {
            let mut allowed = std::mem::zeroed();
            if libc::sched_getaffinity(0, BYTES, &mut allowed) != 0 {
                return;
            }
            let mut free = allowed;
            cores
                .filter(|core| (0..libc::CPU_SETSIZE).contains(core))
                .for_each(|c| libc::CPU_CLR(c as usize, &mut free));
            if libc::sched_setaffinity(0, BYTES, &free) == 0 {
                libc::sched_setaffinity(0, BYTES, &allowed);
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn current_core() -> i32 {
        -1
    }

    pub fn avoid(_cores: impl Iterator<Item = i32>) {}
}
