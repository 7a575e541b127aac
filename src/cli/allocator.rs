//! Ends the process with the status for "does not fit" when the host has no memory to give. Rust would abort.

#![allow(unsafe_code)]

use super::terminal::say_without_allocating;
use crate::error::ErrorKind;
use std::alloc::{GlobalAlloc, Layout, System};

/// The system's allocator, except that it never returns null.
pub struct ExitingAllocator;

// SAFETY: every call goes to `System` unchanged, and its result is either returned or ends the process.
unsafe impl GlobalAlloc for ExitingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_bytes: usize) -> *mut u8 {
        // SAFETY: as in `alloc`, and the block came from `System`.
        or_exit(unsafe { System.realloc(block, layout, new_bytes) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

fn or_exit(block: *mut u8) -> *mut u8 {
    if block.is_null() { exit_for_lack_of_memory() } else { block }
}

/// Turns the standard library's panic over a thread without a stack into the same exit.
pub fn exit_if_a_thread_cannot_start() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let starts =
            ["failed to spawn thread", "failed to allocate an alternative stack", "failed to set up alternative"];
        match panic.payload_as_str() {
            Some(text) if starts.iter().any(|start| text.starts_with(start)) => exit_for_lack_of_memory(),
            _ => usual(panic),
        }
    }));
}

/// Exits without cleaning up. Saved state is always whole on disk, and the next run removes any unfinished file.
fn exit_for_lack_of_memory() -> ! {
    say_without_allocating(
        "error: not enough memory: the system refused an allocation; raise the limit (see `ulimit -a`), close other \
         programs, or give a smaller --memory",
    );
    signal_hook::low_level::exit(ErrorKind::DoesNotFit.exit_status().into())
}
