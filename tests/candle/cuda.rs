//! CUDA tensors. With no device each test says that it was skipped, or fails if `ATTN_REQUIRE`
//! names `cuda`.

use std::io::Write;

use attn_kit::Error;
use attn_kit::candle::{Attention, Forward};
use candle_core::{DType, Device, Result, Tensor};

use crate::support::{assert_close, inputs, keep, reference, refusal};
use crate::{composed, for_each_check, for_each_serving_check, fused, gradients, serving};

/// Runs `check` on candle's per-thread stream and on a created one.
fn on_cuda(check: impl Fn(&Device) -> Result<()>) -> Result<()> {
    match Device::new_cuda(0) {
        Ok(device) => check(&device).and_then(|()| check(&Device::new_cuda_with_stream(0)?)),
        Err(reason) if std::env::var("ATTN_REQUIRE").is_ok_and(|names| names.contains("cuda")) => {
            Err(reason)
        }
        Err(reason) => {
            // Written directly, since the harness hides what a passing test prints.
            let thread = std::thread::current();
            let test = thread.name().unwrap_or("a CUDA test");
            let reason = reason.to_string();
            let without_backtrace = reason.lines().next().unwrap_or_default();
            Ok(writeln!(std::io::stderr(), "SKIPPED {test}: {without_backtrace}")?)
        }
    }
}

macro_rules! cuda_test {
    ($check:ident) => {
        #[test]
        fn $check() -> Result<()> {
            on_cuda(fused::$check)
        }
    };
}
for_each_check!(cuda_test);

macro_rules! serving_test {
    ($check:ident) => {
        #[test]
        fn $check() -> Result<()> {
            on_cuda(serving::$check)
        }
    };
}
for_each_serving_check!(serving_test);

#[test]
fn gradients_flow() -> Result<()> {
    on_cuda(gradients::every_input_gets_its_gradient)?;
    on_cuda(gradients::half_precision_and_views_train)?;
    on_cuda(gradients::dropout_is_the_same_in_both_passes)?;
    on_cuda(gradients::determinism_gives_the_same_bits)
}

#[test]
fn the_composition_agrees() -> Result<()> {
    on_cuda(composed::expressions)
}

#[test]
fn it_waits_for_slow_work_on_its_stream() -> Result<()> {
    on_cuda(|device| {
        let [q, k, _] = inputs([1, 2, 2, 64, 64, 64], DType::F32, device)?;
        let v = k.zeros_like()?;
        let attention = Attention::new();
        // Planning may wait for the device, which would hide a launch on the wrong stream.
        attention.forward(&q, &k, &v)?;
        let mean = Tensor::full(1.0_f32 / 4096.0, (4096, 4096), device)?.contiguous()?;
        let mut ones = mean.ones_like()?;
        for _ in 0..16 {
            ones = ones.matmul(&mean)?;
        }
        v.slice_set(&ones.narrow(0, 0, 2)?.reshape(v.shape())?, 0, 0)?;
        let out = attention.forward(&q, &k, &v)?;
        drop((q, k, v));
        assert_close(&(&out * 2.0)?, &Tensor::full(2.0_f32, out.shape(), &Device::Cpu)?);
        Ok(())
    })
}

#[test]
fn threads_share_a_device() -> Result<()> {
    on_cuda(|device| {
        let work = || -> Result<()> {
            let [q, k, v] = inputs([2, 6, 2, 37, 70, 64], DType::BF16, device)?;
            let (want, _) = reference([&q, &k, &v], |[_, _, row, key]| keep(key <= row + 33))?;
            for _ in 0..10 {
                assert_close(&Attention::new().causal().forward(&q, &k, &v)?, &want);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(work));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    })
}

#[test]
fn tensors_on_other_devices_are_refused() -> Result<()> {
    on_cuda(|device| {
        let sizes = [1, 2, 2, 3, 3, 3];
        let [q, k, v] = inputs(sizes, DType::F32, device)?;
        for other in [Device::Cpu, Device::new_cuda_with_stream(0)?] {
            let [stray, ..] = inputs(sizes, DType::F32, &other)?;
            let refused = [
                ("k", Attention::new().forward(&stray, &k, &v)),
                ("v", Attention::new().forward(&q, &k, &stray)),
                ("bias", Attention::new().bias(&stray).forward(&q, &k, &v)),
                ("bias", Attention::new().bias(&stray).composed().forward(&q, &k, &v)),
            ];
            for (name, result) in refused {
                let error = refusal(result);
                assert!(matches!(error, Error::InvalidTensor { tensor, .. } if tensor == name));
            }
        }
        Ok(())
    })
}
