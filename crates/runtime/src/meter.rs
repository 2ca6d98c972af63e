//! Counts what each thread allocates, for libraries that do not say how much they hold.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static BALANCE: Cell<isize> = const { Cell::new(0) };
}

/// The system's allocator, with a count. Unless a program installs it, [`metered`] finds nothing.
pub struct MeteredAllocator;

/// Does the work, and says how many more bytes this thread holds afterwards.
pub fn metered<T>(work: impl FnOnce() -> T) -> (T, isize) {
    let before = BALANCE.get();
    let result = work();
    (result, BALANCE.get().wrapping_sub(before))
}

fn count(taken: usize, freed: usize) {
    BALANCE.set(BALANCE.get().wrapping_add_unsigned(taken).wrapping_sub_unsigned(freed));
}

/// With the header and the rounding of a typical allocator.
fn block(size: usize) -> usize {
    (size + 8).next_multiple_of(16)
}

// SAFETY: every call goes to the system's allocator unchanged. The count needs no allocation and has
// no destructor, so it can be reached at any point of a thread's life.
unsafe impl GlobalAlloc for MeteredAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(block(layout.size()), 0);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(block(layout.size()), 0);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(block(size), block(layout.size()));
        // SAFETY: as above.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(0, block(layout.size()));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
