//! Single fused kernels against a copy, at the row lengths and layouts that are hardest for them.
//!
//! ```text
//! cargo bench --features cuda --bench fused_rows -- cuda --dtype bf16,f32
//! ```

use anyhow::{Error, Result};
use attn_conformance::FusedCase;
use attn_kit::{DType, registry};
use clap::{Parser, ValueEnum};

const TENSOR_BYTES: usize = 128 << 20;
const REPEATS: usize = 7;

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
}

#[derive(Parser)]
struct Arguments {
    #[arg(default_value = "cpu")]
    backend: String,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "bf16,f32")]
    dtype: Vec<Float>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn cases(dtype: DType) -> Vec<FusedCase> {
    let elements = TENSOR_BYTES / dtype.size();
    let rows_of = |columns: usize| [elements / columns, columns];
    let groups_of =
        |size: usize, pixels: usize| [elements / (32 * size * pixels), 32, size, pixels];
    let batch_of =
        |length: usize, features: usize| [elements / (length * features), length, features];
    let softmaxes = [3, 8, 13, 33, 77, 197, 1023, 4096, 9000, 50_257, 1 << 17, 1 << 21]
        .map(|columns| FusedCase::softmax(dtype, rows_of(columns)));
    let others = [
        FusedCase::norm(dtype, rows_of(1023), true, false),
        FusedCase::group_norm(dtype, groups_of(4, 7 * 7)),
        FusedCase::group_norm(dtype, groups_of(8, 7 * 7)),
        FusedCase::group_norm(dtype, groups_of(8, 64 * 64)),
        FusedCase::group_norm(dtype, groups_of(8, 256 * 256)),
        FusedCase::chain(dtype, rows_of(77)),
        FusedCase::chain(dtype, rows_of(1023)),
        FusedCase::copy(dtype, rows_of(4096), true),
        FusedCase::pool(dtype, batch_of(77, 768)),
        FusedCase::pool(dtype, batch_of(512, 384)),
        FusedCase::product(dtype, [1, 1, elements / 4096, 4096], [true; 2], 1, None),
    ];
    softmaxes.into_iter().chain(others).collect()
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let backend = registry::named(&arguments.backend)?;
    println!("{}", backend.device());
    let rate = |case: &FusedCase| {
        let time = case.time(&backend, REPEATS).map_err(Error::from_boxed)?;
        Ok::<_, Error>(case.bytes() as f64 / time.as_secs_f64() / 1e9)
    };
    for float in arguments.dtype {
        let dtype = [DType::F32, DType::F16, DType::BF16][float as usize];
        let rows = TENSOR_BYTES / dtype.size() / 4096;
        let copy = rate(&FusedCase::copy(dtype, [rows, 4096], false))?;
        for case in cases(dtype) {
            let rate = rate(&case)?;
            let share = 100.0 * rate / copy;
            println!("{rate:>8.1} GB/s, {share:>3.0}% of a copy's {copy:.1}: {}", case.name());
        }
    }
    Ok(())
}
