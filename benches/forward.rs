//! The forward pass on every available backend, in device time. A rate in elements counts
//! floating-point operations on kept scores; one in bytes counts the keys and values.
//!
//! ```text
//! cargo bench --features cuda --bench forward -- causal
//! ```

use std::sync::Arc;
use std::time::Duration;

use attn_conformance::{Case, Result};
use attn_kit::{AttentionBackend, DType, Hints, registry};
use criterion::{Bencher, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};

/// A name, `[B, Hq, Hkv, Lq, Lk, D]`, and for a causal problem the most keys that a query sees.
const WORKLOADS: [(&str, [usize; 6], Option<usize>); 6] = [
    ("full/L512/D64", [1, 8, 8, 512, 512, 64], None),
    ("full/L2048/D64", [1, 8, 8, 2048, 2048, 64], None),
    ("causal/L2048/D64", [1, 8, 8, 2048, 2048, 64], Some(2048)),
    ("causal/L4096/D128", [1, 8, 8, 4096, 4096, 128], Some(4096)),
    ("window1024/L8192/D64", [1, 8, 8, 8192, 8192, 64], Some(1024)),
    ("decode/L8192/D128", [1, 32, 8, 1, 8192, 128], None),
];

fn forward(criterion: &mut Criterion) {
    for entry in registry::all() {
        let backend = match entry.open() {
            Ok(backend) => backend,
            Err(reason) => {
                println!("skipped: {reason}");
                continue;
            }
        };
        let mut group = criterion.benchmark_group(entry.name());
        group.sampling_mode(SamplingMode::Flat).sample_size(10);
        group.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(2));
        for dtype in [DType::F32, DType::BF16] {
            for (name, sizes, window) in WORKLOADS {
                group.throughput(throughput(sizes, window, dtype));
                // Made at the first sample, so that a filtered run sets up nothing else.
                let mut timer = None;
                group.bench_function(format!("{name}/{dtype}"), |bencher| {
                    let checked = || checked_timer(&backend, sizes, window, dtype).unwrap();
                    timer.get_or_insert_with(checked)(bencher);
                });
            }
        }
    }
}

fn checked_timer(
    backend: &Arc<dyn AttentionBackend>,
    sizes: [usize; 6],
    window: Option<usize>,
    dtype: DType,
) -> Result<impl FnMut(&mut Bencher<'_>)> {
    let mut case = Case::random(sizes, dtype, 0)?.without_lse();
    if let Some(keys) = window {
        case = if keys < sizes[4] { case.window(keys as i64 - 1, 0) } else { case.causal() };
    }
    let mut resident = case.upload(backend)?;
    let mut plan = resident.plan(&Hints::new())?;
    resident.run(&mut plan)?;
    case.judge_sample(&resident.outputs()?, 64)?;
    Ok(move |bencher: &mut Bencher<'_>| {
        bencher.iter_custom(|calls| {
            backend.time(calls as usize, &mut || resident.run(&mut plan)).unwrap().iter().sum()
        });
    })
}

fn throughput(sizes: [usize; 6], window: Option<usize>, dtype: DType) -> Throughput {
    let [batch, heads, kv_heads, rows, keys, size] = sizes;
    if rows == 1 {
        return Throughput::BytesDecimal(
            (2 * batch * kv_heads * keys * size * dtype.size()) as u64,
        );
    }
    let scores: usize = (1..=rows).map(|row| window.map_or(keys, |most| row.min(most))).sum();
    Throughput::Elements((4 * batch * heads * scores * size) as u64)
}

criterion_group!(benches, forward);
criterion_main!(benches);
