//! The command allocates with mimalloc, which halves the time for a step of thousands of requests.
//!
//! An engine loads the same library, and stays with the system's allocator, which is safe across its forks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_long;
use std::sync::atomic::{AtomicBool, Ordering};

use libmimalloc_sys::{
    mi_any_heap_contains, mi_free, mi_malloc_aligned, mi_option_purge_delay, mi_option_set, mi_realloc_aligned,
    mi_zalloc_aligned,
};

/// The system maps larger blocks by themselves, and gives them back at once.
const LARGEST_BLOCK: usize = 64 << 10;

/// mimalloc would keep freed memory for a second, in which several ranks are judged. It is no slower with this delay.
const PURGE_DELAY_MILLISECONDS: c_long = 10;

static IS_THE_COMMAND: AtomicBool = AtomicBool::new(false);

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

pub fn use_mimalloc() {
    // SAFETY: it sets a number, before the command has started any thread.
    unsafe { mi_option_set(mi_option_purge_delay, PURGE_DELAY_MILLISECONDS) };
    IS_THE_COMMAND.store(true, Ordering::Relaxed);
}

fn is_for_mimalloc(layout: Layout) -> bool {
    layout.size() <= LARGEST_BLOCK && IS_THE_COMMAND.load(Ordering::Relaxed)
}

/// A block from before the switch is the system's.
fn is_mimallocs(block: *mut u8) -> bool {
    // SAFETY: it only looks the address up.
    IS_THE_COMMAND.load(Ordering::Relaxed) && unsafe { mi_any_heap_contains(block.cast()) }
}

// SAFETY: each call goes on with its own arguments, and each block goes back to the allocator that it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe {
            if is_for_mimalloc(layout) {
                mi_malloc_aligned(layout.size(), layout.align()).cast()
            } else {
                System.alloc(layout)
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe {
            if is_for_mimalloc(layout) {
                mi_zalloc_aligned(layout.size(), layout.align()).cast()
            } else {
                System.alloc_zeroed(layout)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe { if is_mimallocs(block) { mi_free(block.cast()) } else { System.dealloc(block, layout) } }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: see above.
        unsafe {
            if is_mimallocs(block) {
                mi_realloc_aligned(block.cast(), size, layout.align()).cast()
            } else {
                System.realloc(block, layout, size)
            }
        }
    }
}
