//! The queue's bound in bytes, and the buffers that snapshots are copied into.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::locked;

/// The share of the budget that snapshots may not use, so that summaries and the records themselves find room.
const RESERVE_DIVISOR: usize = 4;
/// The share that nothing may use. Our buffers lie among the engine's, and the allocator leaves holes between them.
const HEADROOM_DIVISOR: usize = 8;
const SMALLEST_BUFFER: usize = 64;
const SIZE_CLASSES: usize = 4 * usize::BITS as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnFull {
    /// Never wait: keep less, and count a gap.
    #[default]
    Drop,
    /// Wait for the writer, and lose nothing.
    Block,
}

pub struct Budget {
    limit: usize,
    on_full: OnFull,
    used: AtomicUsize,
    /// Set while a blocked caller would wait in vain, because all that is held is not yet in the queue.
    writer_idle: AtomicBool,
    /// Set while the writer waits for a shipment from a device, and so frees nothing.
    writer_awaits_device: AtomicBool,
    /// Entries written. It is kept here, among what the writer changes anyway, and away from what callers read.
    progress: AtomicU64,
    idle: Mutex<IdleBuffers>,
}

/// Fresh memory costs a page fault for every 4 KiB, several times the copy itself, so buffers are used again.
struct IdleBuffers {
    by_class: Vec<Vec<Vec<u8>>>,
    bytes: usize,
}

/// Part of the budget, given back on drop.
pub struct Lease {
    budget: Arc<Budget>,
    bytes: usize,
}

pub struct Buffer {
    bytes: Vec<u8>,
    lease: Lease,
}

/// Rounds up to one of four sizes for each power of two, and numbers those sizes.
fn size_class(len: usize) -> (usize, usize) {
    let len = len.clamp(SMALLEST_BUFFER, isize::MAX as usize);
    let size = len.next_multiple_of(1 << (len.ilog2() - 2));
    (4 * size.ilog2() as usize + (size >> (size.ilog2() - 2)) % 4, size)
}

impl Budget {
    pub fn new(limit: usize, on_full: OnFull) -> Arc<Self> {
        let idle = Mutex::new(IdleBuffers { by_class: vec![Vec::new(); SIZE_CLASSES], bytes: 0 });
        Arc::new(Self {
            limit,
            on_full,
            used: AtomicUsize::new(0),
            writer_idle: AtomicBool::new(false),
            writer_awaits_device: AtomicBool::new(false),
            progress: AtomicU64::new(0),
            idle,
        })
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Ordering::Relaxed);
    }

    pub fn set_writer_idle(&self, idle: bool) {
        self.writer_idle.store(idle, Ordering::Relaxed);
    }

    pub fn set_writer_awaits_device(&self, awaits: bool) {
        self.writer_awaits_device.store(awaits, Ordering::Relaxed);
    }

    pub fn could_ever_hold(&self, len: usize) -> bool {
        size_class(len).1 <= self.snapshot_limit()
    }

    /// Room for a summary or a record, which may come out of the reserve.
    pub fn lease(self: &Arc<Self>, bytes: usize) -> Option<Lease> {
        self.lease_below(self.usable(), bytes)
    }

    /// Room for what must not be lost and is small or rare.
    pub fn overdraw(self: &Arc<Self>, bytes: usize) -> Lease {
        self.used.fetch_add(bytes, Ordering::Relaxed);
        Lease { budget: self.clone(), bytes }
    }

    /// An empty buffer with room for `len` bytes.
    pub fn buffer(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        let (class, size) = size_class(len);
        let lease = self.lease_below(self.snapshot_limit(), size)?;
        let mut idle = locked(&self.idle);
        if let Some(bytes) = idle.by_class[class].pop() {
            idle.bytes -= size;
            return Some(Buffer { bytes, lease });
        }
        // Idle buffers of other sizes count towards the bound too.
        for class in (0..SIZE_CLASSES).rev() {
            while idle.bytes + self.used() > self.usable() {
                let Some(freed) = idle.by_class[class].pop() else { break };
                idle.bytes -= freed.capacity();
            }
        }
        drop(idle);
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).ok()?;
        Some(Buffer { bytes, lease })
    }

    /// For bytes that must not be lost, and that are few or that the writer takes next.
    pub fn overdrawn_buffer(self: &Arc<Self>, len: usize) -> Buffer {
        let size = size_class(len).1;
        Buffer { bytes: Vec::with_capacity(size), lease: self.overdraw(size) }
    }

    pub fn free_idle_buffers(&self) {
        let mut idle = locked(&self.idle);
        idle.by_class.fill(Vec::new());
        idle.bytes = 0;
    }

    fn usable(&self) -> usize {
        self.limit - self.limit / HEADROOM_DIVISOR
    }

    fn snapshot_limit(&self) -> usize {
        self.limit - self.limit / RESERVE_DIVISOR
    }

    /// The caller may be the very thread that has yet to send, or to deliver, what the writer awaits.
    fn would_wait_in_vain(&self) -> bool {
        self.writer_idle.load(Ordering::Relaxed) || self.writer_awaits_device.load(Ordering::Relaxed)
    }

    fn lease_below(self: &Arc<Self>, limit: usize, bytes: usize) -> Option<Lease> {
        let grow = |used: usize| used.checked_add(bytes).filter(|&total| total <= limit);
        while self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_err() {
            match self.on_full {
                OnFull::Drop => return None,
                OnFull::Block if self.would_wait_in_vain() => return Some(self.overdraw(bytes)),
                OnFull::Block => std::thread::sleep(Duration::from_micros(200)),
            }
        }
        Some(Lease { budget: self.clone(), bytes })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (budget, size) = (&self.lease.budget, self.lease.bytes);
        // Not worth a wait, and in a forked child the lock may never come free.
        if let Ok(mut idle) = budget.idle.try_lock()
            && self.bytes.capacity() == size
            && idle.bytes + budget.used() <= budget.usable()
        {
            self.bytes.clear();
            idle.by_class[size_class(size).0].push(std::mem::take(&mut self.bytes));
            idle.bytes += size;
        }
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}
