//! Single fused kernels against a copy, at the row lengths and layouts that are hardest for them.
//!
//! ```text
//! cargo bench --features cuda --bench fused_rows -- cuda
//! ```

use anyhow::{Error, Result};
use attn_conformance::FusedCase;
use attn_kit::{DType, registry};
use clap::Parser;

const TENSOR_BYTES: usize = 128 << 20;
const REPEATS: usize = 7;

#[derive(Parser)]
struct Arguments {
    #[arg(default_value = "cpu")]
    backend: String,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let backend = registry::named(&Arguments::parse().backend)?;
    println!("{}", backend.device());
    let rate = |case: &FusedCase| {
        let time = case.time(&backend, REPEATS).map_err(Error::from_boxed)?;
        Ok::<_, Error>(case.bytes() as f64 / time.as_secs_f64() / 1e9)
    };
    for dtype in [DType::BF16, DType::F32] {
        let elements = TENSOR_BYTES / dtype.size();
        let rows_of = |columns: usize| [elements / columns, columns];
        let groups_of = |pixels: usize| [elements / (32 * 8 * pixels), 32, 8, pixels];
        let softmaxes = [8, 1023, 4096, 9000, 1 << 17, 1 << 21]
            .map(|columns| FusedCase::softmax(dtype, rows_of(columns)));
        let others = [
            FusedCase::group_norm(dtype, groups_of(64 * 64)),
            FusedCase::group_norm(dtype, groups_of(256 * 256)),
            FusedCase::chain(dtype, rows_of(1023)),
            FusedCase::copy(dtype, rows_of(4096), true),
            FusedCase::pool(dtype, [elements / (512 * 384), 512, 384]),
        ];
        let copy = rate(&FusedCase::copy(dtype, rows_of(4096), false))?;
        for case in softmaxes.iter().chain(&others) {
            let rate = rate(case)?;
            let share = 100.0 * rate / copy;
            println!("{:<36}{rate:>8.1} GB/s, {share:.0}% of a copy's {copy:.1}", case.name());
        }
    }
    Ok(())
}
