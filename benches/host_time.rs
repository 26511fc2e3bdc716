//! The host's time for one warm `forward` through candle: validation, plan look-up, the output's
//! allocation and the launch. On the CPU the tiny kernel itself is counted too.
//!
//! ```text
//! cargo bench --features candle-cuda --bench host_time
//! ```

use std::hint::black_box;
use std::time::Instant;

use attn_kit::candle::{Attention, Forward};
use candle_core::{DType, Device, Result, Tensor};

const BURSTS: usize = 100;
/// Few enough that the driver's queue never fills, which would make a launch wait for the device.
const CALLS_IN_A_BURST: usize = 32;

fn main() -> Result<()> {
    println!("{:<22}{:<28}{:>10}{:>10}", "device", "call", "median µs", "p99 µs");
    measure_calls("cpu", &Device::Cpu, DType::F32, [2, 1, 2, 8])?;
    match Device::new_cuda(0) {
        Ok(device) => {
            let sizes = [32, 8, 2048, 128];
            measure_calls("cuda", &device, DType::BF16, sizes)?;
            let with_stream = Device::new_cuda_with_stream(0)?;
            measure_calls("cuda, created stream", &with_stream, DType::BF16, sizes)
        }
        Err(reason) => {
            println!("cuda: skipped: {reason}");
            Ok(())
        }
    }
}

fn measure_calls(name: &str, device: &Device, dtype: DType, sizes: [usize; 4]) -> Result<()> {
    let [heads, kv_heads, keys, size] = sizes;
    let random =
        |heads, len| Tensor::randn(0_f32, 1.0, (1, heads, len, size), device)?.to_dtype(dtype);
    let cache = || random(kv_heads, 2 * keys)?.narrow(2, 0, keys);
    let (prompt, token, k, v) = (random(heads, keys)?, random(heads, 1)?, cache()?, cache()?);
    let keep = Tensor::ones((1, keys), DType::U8, device)?;

    let causal = || Attention::new().causal();
    let calls: [(&str, &dyn Fn() -> Result<Tensor>); 4] = [
        ("causal prefill", &|| causal().forward(&prompt, &k, &v)),
        ("decode", &|| causal().forward(&token, &k, &v)),
        ("decode, softcap", &|| causal().softcap(50.0).forward(&token, &k, &v)),
        ("prefill, key padding", &|| Attention::new().key_padding(&keep).forward(&prompt, &k, &v)),
    ];
    for (what, call) in calls {
        call()?;
        let mut micros = Vec::with_capacity(BURSTS * CALLS_IN_A_BURST);
        for _ in 0..BURSTS {
            // Holding an output keeps the driver from handing its pool back at each wait.
            let _held = call()?;
            device.synchronize()?;
            for _ in 0..CALLS_IN_A_BURST {
                let start = Instant::now();
                let output = black_box(call()?);
                micros.push(start.elapsed().as_secs_f64() * 1e6);
                drop(output);
            }
        }
        micros.sort_by(f64::total_cmp);
        let [median, slow] = [50, 99].map(|percent| micros[micros.len() * percent / 100]);
        println!("{name:<22}{what:<28}{median:>10.2}{slow:>10.2}");
    }
    Ok(())
}
