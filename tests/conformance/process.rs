//! Tests that need a process to themselves, to count or to cap its memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, ptr, thread};

use crate::{Outcome, say};

const IS_ALONE: &str = "ATTN_TEST_IS_ALONE";
/// The library reports the failure of any request from this size up.
pub const LARGE: usize = 1 << 20;
/// Smaller requests abort where they fail, so together they may pass a cap by this much.
const SMALL_SLACK: usize = 32 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static CAP: AtomicUsize = AtomicUsize::new(usize::MAX);

struct Counting;

impl Counting {
    fn take(size: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let cap = CAP.load(Relaxed).saturating_add(if size < LARGE { SMALL_SLACK } else { 0 });
        let is_refused = heap_bytes().saturating_add(size) > cap;
        let block = if is_refused { ptr::null_mut() } else { allocate() };
        IN_USE.fetch_add(if block.is_null() { 0 } else { size }, Relaxed);
        block
    }
}

// SAFETY: each request fails, or goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        Self::take(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        Self::take(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn heap_bytes() -> usize {
    IN_USE.load(Relaxed)
}

/// Runs `work` with room for this many more bytes.
pub fn with_room<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    CAP.store(heap_bytes() + bytes, Relaxed);
    let result = work();
    CAP.store(usize::MAX, Relaxed);
    result
}

/// Runs the calling test again in a process of its own, where `test` is called.
pub fn alone(test: impl FnOnce() -> Outcome) -> Outcome {
    if env::var_os(IS_ALONE).is_some() {
        return test();
    }
    let name = thread::current().name().expect("the harness names its threads").to_owned();
    let mut command = Command::new(env::current_exe()?);
    command.args([&name, "--exact", "--include-ignored", "--nocapture"]);
    // Few enough that each has sized its scratch memory before anything is counted.
    let output = command.env(IS_ALONE, "1").env("RAYON_NUM_THREADS", "2").output()?;
    say(String::from_utf8_lossy(&output.stderr).trim_end());
    let has_run = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
    assert!(output.status.success() && has_run, "{name} alone: {}", output.status);
    Ok(())
}
