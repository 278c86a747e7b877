//! Asks beforehand whether there is memory for a large file, since a failed allocation would abort the process.

use std::hint::black_box;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use probe_core::error::{Error, Result};
use sysinfo::System;

/// Asking takes longer than reading a small file.
const ASKED_FROM_BYTES: u64 = 16 << 20;

/// The sum of all claims. Ranks and steps are read side by side.
static CLAIMED_BYTES: AtomicU64 = AtomicU64::new(0);

/// Memory that is about to be filled. Other claims count it as taken until this is dropped.
pub struct Claim(u64);

impl Claim {
    pub fn new(path: &Path, bytes: u64) -> Result<Self> {
        let total = CLAIMED_BYTES.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let claim = Self(bytes);
        if total < ASKED_FROM_BYTES || (total <= free_bytes() && can_allocate(total)) {
            Ok(claim)
        } else {
            Err(Error::out_of_memory(path, total))
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED_BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// Past this, an allocation succeeds and the kernel kills the process later.
fn free_bytes() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    // A container without /proc gives no figures.
    if system.total_memory() == 0 {
        return u64::MAX;
    }
    let in_container = system.cgroup_limits().map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
    system.available_memory().min(in_container) + system.free_swap()
}

/// This meets `ulimit -v`. The pages are never touched, so they cost nothing.
fn can_allocate(bytes: u64) -> bool {
    let mut room = Vec::<u8>::new();
    black_box(&mut room).try_reserve_exact(bytes as usize).is_ok() && black_box(room).capacity() > 0
}
