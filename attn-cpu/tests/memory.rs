//! The memory that a call takes beyond its inputs and outputs, by a counting allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use attn_api::{Attention, AttentionBackend, Gradients, Tensors, View, ViewMut};
use attn_cpu::CpuBackend;

const MIB: usize = 1 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The peak of planning and running on two fresh threads, in f32 with 64 features.
fn extra_bytes(attention: &Attention<View<'_>>, heads: usize, len: usize, trains: bool) -> usize {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let cpu: Arc<dyn AttentionBackend> = Arc::new(CpuBackend::new());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let shape = [1, heads, len, 64];
    let ones = vec![1.0_f32; heads * len * 64];
    let mut out = vec![0.0_f32; ones.len()];
    let input = View::from_slice(&ones, &shape).unwrap();
    let tensors = Tensors::new(input, input, input, ViewMut::from_slice(&mut out, &shape).unwrap());
    let mut lse = vec![0.0_f32; heads * len];
    let tensors = tensors.lse(ViewMut::from_slice(&mut lse, &shape[..3]).unwrap());
    let mut gradients = [(); 3].map(|()| vec![0.0_f32; if trains { ones.len() } else { 0 }]);

    let before = IN_USE.load(Relaxed);
    PEAK.store(before, Relaxed);
    pool.install(|| attention.run(&cpu, tensors)).unwrap();
    if trains {
        let (out, lse) = (View::from_slice(&out, &shape), View::from_slice(&lse, &shape[..3]));
        let outputs = gradients.each_mut().map(|all| ViewMut::from_slice(all, &shape).unwrap());
        let gradients = Gradients::new([input; 3], out.unwrap(), lse.unwrap(), input, outputs);
        pool.install(|| attention.backward(&cpu, gradients)).unwrap();
    }
    let extra = PEAK.load(Relaxed) - before;
    assert!(out == ones);
    println!("{heads} heads of {len}: {:.2} MiB", extra as f64 / MIB as f64);
    extra
}

#[test]
fn memory_stays_far_below_one_head_of_scores_or_keys() {
    // Split, so this includes a workspace. The scores would take 64 MiB.
    assert!(extra_bytes(&Attention::new(), 1, 4096, false) < 6 * MIB);
    // A packed copy of the keys would take 8 MiB.
    assert!(extra_bytes(&Attention::new().window(64, 0), 1, 32_768, false) < MIB);
}

#[test]
fn training_takes_about_one_copy_of_the_gradients() {
    // They are 3 MiB, and then 24 MiB.
    assert!(extra_bytes(&Attention::new(), 1, 4096, true) < 6 * MIB);
    assert!(extra_bytes(&Attention::new().window(64, 0), 1, 32_768, true) < 28 * MIB);
}

#[test]
#[ignore = "0.5 TFLOP"]
fn training_eight_heads_of_8192_takes_under_56_mib() {
    assert!(extra_bytes(&Attention::new(), 8, 8192, true) < 56 * MIB);
}

#[test]
#[ignore = "2 TFLOP"]
fn eight_heads_of_32768_take_under_64_mib() {
    assert!(extra_bytes(&Attention::new(), 8, 32_768, false) < 64 * MIB);
}
