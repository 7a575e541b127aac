//! An allocator that counts what the threads of the hot path allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// The executor's name is also that of the CPU back end's workers.
const HOT_THREADS: [&[u8]; 2] = [b"h3run-executor", b"h3run-reader"];

pub static IS_COUNTING: AtomicBool = AtomicBool::new(false);
pub static COUNT: AtomicUsize = AtomicUsize::new(0);
/// All that is allocated on the heap now, by any thread.
pub static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);
static HOT_THREADS_IN_USE: RwLock<()> = RwLock::new(());

/// Held by every test that starts such threads, so that their start-up is not counted against another test.
pub fn share_hot_threads() -> RwLockReadGuard<'static, ()> {
    HOT_THREADS_IN_USE.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn own_hot_threads() -> RwLockWriteGuard<'static, ()> {
    HOT_THREADS_IN_USE.write().unwrap_or_else(PoisonError::into_inner)
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

unsafe extern "C" {
    fn prctl(option: c_int, ...) -> c_int;
}

fn count(layout: Layout) {
    const GET_NAME: c_int = 16;
    HEAP_BYTES.fetch_add(layout.size(), SeqCst);
    if IS_COUNTING.load(SeqCst) {
        let mut name = [0u8; 16];
        // SAFETY: the kernel writes at most 16 bytes. The standard library's way to ask may allocate.
        unsafe { prctl(GET_NAME, name.as_mut_ptr()) };
        COUNT.fetch_add(HOT_THREADS.iter().filter(|hot| name.starts_with(hot)).count(), SeqCst);
    }
}

// SAFETY: every call goes to the system's allocator unchanged. The default `realloc` calls `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
