//! A forked child has the recorder's memory but not its thread, so it must leave that recorder alone.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Starts counting forks, and returns the count. Asking for the process id each time would be a system call.
pub fn watch() -> u64 {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler only adds to an atomic, which is allowed in the child of a threaded process.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    count()
}

pub fn count() -> u64 {
    FORKS.load(Ordering::Relaxed)
}
