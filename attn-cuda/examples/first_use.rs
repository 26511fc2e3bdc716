//! Times the first use of some kernels, from planning to the finished result. Run it twice with one
//! empty `ATTN_CACHE_DIR`: the first run compiles, and the second reads the disk cache.

use std::sync::Arc;
use std::time::Instant;

use attn_api::{AttentionBackend, DType, Hints};
use attn_conformance::Case;
use attn_cuda::CudaBackend;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let start = Instant::now();
    let cuda = Arc::new(CudaBackend::new(0)?);
    let backend: Arc<dyn AttentionBackend> = cuda.clone();
    println!("{:8.1} ms  opening the device", start.elapsed().as_secs_f64() * 1e3);

    for (dtype, queries, head_size) in [
        (DType::BF16, 4096, 128),
        (DType::BF16, 4096, 64),
        (DType::BF16, 4096, 256),
        (DType::BF16, 1, 128),
        (DType::F8E4M3, 4096, 128),
        (DType::F32, 4096, 128),
    ] {
        let case = Case::random([1, 2, 2, queries, 4096, head_size], dtype, 0)?.causal();
        let mut resident = case.upload(&backend)?;
        let start = Instant::now();
        let mut plan = resident.plan(&Hints::new())?;
        resident.run(&mut plan)?;
        cuda.synchronize()?;
        println!(
            "{:8.1} ms  {dtype}, D{head_size}: {}",
            start.elapsed().as_secs_f64() * 1e3,
            plan.choice()
        );
    }
    Ok(())
}
