//! Measures what the host can do at best, on every thread of the rayon pool, and prints it as JSON.
//!
//! `ceilings [BYTES]...` gives the rate of fused multiply-adds, and of reading each number of bytes
//! over and over.

use std::hint::black_box;
use std::time::{Duration, Instant};

const TIME_FOR_EACH: Duration = Duration::from_millis(200);
const ROUNDS: usize = 500_000;

/// Runs independent chains of multiply-adds on `N` floats, and counts the operations.
#[inline(always)]
fn multiply_add<const N: usize>() -> usize {
    let (mut chains, factor) = black_box(([1.0_f32; N], 0.5));
    for _ in 0..ROUNDS {
        for chain in &mut chains {
            *chain = chain.mul_add(factor, factor);
        }
    }
    black_box(chains);
    2 * N * ROUNDS
}

/// Reads four streams at once, which keeps more cache lines in flight than one does.
#[inline(always)]
fn read(words: &[u64]) -> usize {
    let lines = words.as_chunks::<8>().0;
    let quarter = lines.len() / 4;
    let mut sums = [0; 8];
    for index in 0..quarter {
        // Without a barrier, AVX-512 builds vectorise across lines, and are bound by gathers.
        black_box(());
        for stream in 0..4 {
            for (sum, word) in sums.iter_mut().zip(&lines[stream * quarter + index]) {
                *sum ^= word;
            }
        }
    }
    black_box(sums);
    4 * quarter * size_of::<[u64; 8]>()
}

/// Reads `words` if there are any, and multiplies otherwise, with the host's widest vectors.
fn work(words: Option<&[u64]>) -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(words: Option<&[u64]>) -> usize {
            if let Some(words) = words { read(words) } else { multiply_add::<{ 12 * 16 }>() }
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2(words: Option<&[u64]>) -> usize {
            if let Some(words) = words { read(words) } else { multiply_add::<{ 12 * 8 }>() }
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the host has the feature.
            return unsafe { avx512(words) };
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the host has both features.
            return unsafe { avx2(words) };
        }
    }
    words.map_or_else(multiply_add::<{ 24 * 4 }>, read)
}

/// The sum over the threads of each one's median rate, in 10^9 a second.
fn rate(words: Option<&[u64]>) -> f64 {
    let rates = rayon::broadcast(|thread| {
        let share = words.and_then(|words| {
            words.chunks(words.len().div_ceil(thread.num_threads()).max(1)).nth(thread.index())
        });
        let (began, mut rates) = (Instant::now(), Vec::new());
        while rates.is_empty() || began.elapsed() < TIME_FOR_EACH {
            let start = Instant::now();
            rates.push(
                work(words.map(|_| share.unwrap_or_default())) as f64
                    / start.elapsed().as_secs_f64(),
            );
        }
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    });
    rates.iter().sum::<f64>() / 1e9
}

fn main() -> Result<(), std::num::ParseIntError> {
    let mut reads = Vec::new();
    for bytes in std::env::args().skip(1) {
        let words: Vec<u64> = (0..bytes.parse::<u64>()? / 8).collect();
        reads.push(rate(Some(&words)));
    }
    println!(r#"{{"fma_gflops": {}, "read_gb_per_s": {reads:?}}}"#, rate(None));
    Ok(())
}
