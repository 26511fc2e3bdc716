//! Times pages, quantised caches and inactive heads against the plain problem, and prints Markdown.
//!
//! The variants of a row take turns every few milliseconds, so a slow spell of the host touches
//! both sides of a ratio.

use std::sync::Arc;

use attn_api::DType::{BF16, F8E4M3, F32, I8};
use attn_api::{AttentionBackend, Hints};
use attn_conformance::{Case, Result, Shape};

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints the first case's microseconds, and each other's speed over it. A turn has `calls` timed
/// calls after one that warms the cache.
fn print_row(name: &str, cases: &[Case], [rounds, calls]: [usize; 2]) -> Result<()> {
    let backend: Arc<dyn AttentionBackend> = Arc::new(attn_cpu::CpuBackend::new());
    let mut variants = Vec::new();
    for case in cases {
        let mut resident = case.upload(&backend)?;
        let mut plan = resident.plan(&Hints::new())?;
        resident.run(&mut plan)?;
        if case.has_backward() {
            plan = resident.plan_backward(&Hints::new())?;
            resident.run_backward(&mut plan)?;
        }
        case.judge_sample(&resident.outputs()?, 8)?;
        variants.push((resident, plan, Vec::new()));
    }
    for _ in 0..rounds {
        for (case, (resident, plan, times)) in cases.iter().zip(&mut variants) {
            let each = backend.time(1 + calls, &mut || match case.has_backward() {
                true => resident.run_backward(plan),
                false => resident.run(plan),
            })?;
            times.push(median(each[1..].iter().map(|time| time.as_secs_f64() * 1e6).collect()));
        }
    }
    let plain = &variants[0].2;
    print!("| {name} | {:.0} |", median(plain.clone()));
    for (.., times) in &variants[1..] {
        print!(" {:.2} |", median(plain.iter().zip(times).map(|(a, b)| a / b).collect()));
    }
    println!();
    Ok(())
}

fn print_heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn main() -> Result<()> {
    let long = |dtype| Case::random([1, 32, 8, 1, 8192, 128], dtype, 0);
    let short = |dtype| Case::random([1, 9, 3, 1, 2048, 64], dtype, 0);
    let prefill = Case::random([1, 8, 8, 2048, 2048, 64], F32, 0)?.causal();

    print_heading(&["Shape", "Unpaged, µs", "Pages of 16", "Pages of 1", "fp8", "int8"]);
    let rows = [
        ("heads 32/8, Lk8192 D128, f32", long(F32)?, [31, 2]),
        ("heads 32/8, Lk8192 D128, bf16", long(BF16)?, [31, 3]),
        ("heads 9/3, Lk2048 D64, f32", short(F32)?, [101, 9]),
        ("heads 9/3, Lk2048 D64, bf16", short(BF16)?, [101, 9]),
        ("Prefill, H8 L2048 D64 causal, f32", prefill.clone(), [9, 1]),
    ];
    for (name, case, turns) in rows {
        let [fp8, int8] = [F8E4M3, I8].map(|codes| case.clone().paged(16).quantised(codes));
        let [of_16, of_1] = [16, 1].map(|size| case.clone().paged(size));
        print_row(name, &[case, of_16, of_1, fp8?, int8?], turns)?;
    }

    print_heading(&["Pass", "All heads, µs", "First half on", "Every other head on"]);
    let backward = Case::random([1, 8, 8, 1024, 1024, 64], F32, 0)?.causal().random_d_out(0)?;
    let rows = [
        ("Prefill, H8 L2048 D64 causal, f32", prefill, 8, [21, 1]),
        ("Decode, heads 32/8, Lk8192 D128, f32", long(F32)?, 32, [31, 2]),
        ("Decode, heads 32/8, Lk8192 D128, bf16", long(BF16)?, 32, [31, 3]),
        ("Backward, H8 L1024 D64 causal, f32", backward, 8, [21, 1]),
    ];
    for (name, case, heads, turns) in rows {
        let with = |is_on: &dyn Fn(usize) -> bool| {
            case.clone().active_heads(&(0..heads).map(is_on).collect::<Vec<_>>())
        };
        let halves = [with(&|head| head < heads / 2), with(&|head| head % 2 == 0)];
        print_row(name, &[&[case][..], &halves].concat(), turns)?;
    }

    print_heading(&["Shape", "Values apart, µs", "Values in keys, pages of 64"]);
    let apart = Case::random(Shape::new([1, 16, 1, 1, 8192, 576]).with_value_size(512), BF16, 0)?;
    let latent = apart.clone().values_in_keys()?.paged(64);
    print_row("heads 16/1, Lk8192 D576/512, bf16", &[apart, latent], [21, 2])
}
