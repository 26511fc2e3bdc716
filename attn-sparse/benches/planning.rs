//! Time and peak memory of planning a mask over 2^20 tokens with 128 x 128 tiles:
//! `cargo bench -p attn-sparse --bench planning`.
//!
//! Each run builds the mask, validates the problem, and makes and balances its schedule. A second
//! table has the host's work for one step of decoding.

use std::alloc::{self, GlobalAlloc, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use attn_api::backend::Problem;
use attn_api::{Attention, DType, Layout, PageTables, Result, SparseMask, Tensors, View, ViewMut};
use attn_sparse::masks::{Causal, Documents, Neighbourhood, Streaming};
use attn_sparse::schedule::{Schedule, Splitting, Tiling};

const LEN: usize = 1 << 20;
const RUNS: usize = 9;
const CACHE_BYTES: usize = 32 << 20;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Growing a list counts as holding the old and the new one at once.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `alloc` took this pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn plan(mask: impl SparseMask, heads: usize) -> Result<Schedule> {
    let layout = Layout::new(DType::BF16, &[1, heads, LEN, 128])?;
    let input = View::placeholder(layout);
    let tensors = Tensors::new(input, input, input, ViewMut::placeholder(layout)?);
    let problem = Problem::new(&Attention::new().mask(mask), tensors)?;
    let mut schedule = Schedule::new(&problem, Tiling::new(128, 128), Splitting::Always(1))?;
    schedule.balance(&problem, CACHE_BYTES, 1);
    Ok(schedule)
}

fn report<M: SparseMask>(name: &str, heads: usize, mask: impl Fn() -> M) -> Result<()> {
    let before = LIVE_BYTES.load(Relaxed);
    PEAK_BYTES.store(before, Relaxed);
    let (mut times, mut tiles) = (Vec::new(), 0);
    for _ in 0..RUNS {
        let start = Instant::now();
        let schedule = plan(mask(), heads)?;
        times.push(start.elapsed());
        tiles = schedule.tiles() / heads as u64;
    }
    times.sort();
    let milliseconds = times[RUNS / 2].as_secs_f64() * 1e3;
    let megabytes = (PEAK_BYTES.load(Relaxed) - before) as f64 / 1e6;
    println!("| {name} | {heads} | {tiles} | {milliseconds:.1} | {megabytes:.1} |");
    Ok(())
}

/// Repeats `lengths` up to `LEN` tokens, cutting the last document short.
fn causal_documents(lengths: &[usize]) -> impl SparseMask + use<> {
    let mut left = LEN;
    let lengths = lengths.iter().cycle().map_while(|&len| {
        let len = len.min(left);
        left -= len;
        (len > 0).then_some(len)
    });
    Causal.and(Documents::from_lengths(&lengths.collect::<Vec<_>>()))
}

fn median_microseconds<T>(mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    let timed = |_| {
        let start = Instant::now();
        work().map(std::hint::black_box).map(|_| start.elapsed())
    };
    let mut times = (0..101).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[50].as_secs_f64() * 1e6)
}

/// 64 sequences of 100 to 32,000 keys in pages of 16, with 32 query heads over 8.
fn report_step() -> Result<()> {
    let lens: Vec<usize> = (0..64).map(|index| 100 + index * 37 % 64 * 31_900 / 63).collect();
    let ids: Vec<u32> = (0..64 * 2000).collect();
    let new_tables = || PageTables::new(16, ids.chunks(2000), &lens);
    let q = Layout::new(DType::BF16, &[64, 32, 1, 128])?;
    let pool = View::placeholder(Layout::new(DType::BF16, &[ids.len(), 8, 16, 128])?);
    let tables = new_tables()?;
    let check = || {
        let tensors = Tensors::new(View::placeholder(q), pool, pool, ViewMut::placeholder(q)?);
        Problem::new(&Attention::new().causal().paged(&tables), tensors)
    };
    let (problem, splitting) = (check()?, Splitting::Even { workers: 264, min_tiles: 2 });
    let schedule = || Schedule::new(&problem, Tiling::folded(16, 64, &problem), splitting);

    println!("\n| Work | Median µs |\n|---|---|");
    println!("| Page tables, once a step | {:.1} |", median_microseconds(new_tables)?);
    println!("| An even schedule, once a step | {:.1} |", median_microseconds(schedule)?);
    println!("| Checking a call, once a layer | {:.1} |", median_microseconds(check)?);
    Ok(())
}

fn main() -> Result<()> {
    println!("| Mask | Heads | Tiles a head | Median ms | Peak MB |\n|---|---|---|---|---|");
    for heads in [1, 16, 64] {
        let mixed = || causal_documents(&[4000, 300, 2500, 1200, 5000, 84, 2300, 1000]);
        report("Causal documents of 84 to 5,000 tokens", heads, mixed)?;
    }
    report("Causal documents of 100,000 tokens", 16, || causal_documents(&[100_000]))?;
    report("4 first tokens and a window of 4,096", 16, || Streaming::new(4, 4096))?;
    report("13 x 13 in a 1024 x 1024 image", 16, || Neighbourhood::new([1024; 2], [13; 2]))?;
    report_step()
}
