//! Calls with ever new lengths leave no more behind than the first few did.
//!
//! Kernel caches, plan caches and the owner of every device allocation live on the heap, so its
//! size counts them all. What a driver keeps shows in the resident size.

use std::fs;

use attn_kit::masks::Documents;
use attn_kit::{Attention, CacheConfig, DType, Gradients, KvCache, Tensor, Tensors, View};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::process::{alone, heap_bytes};
use crate::{Backend, Outcome, on_each_backend, open, say};

const QUICK: usize = 1500;
const LONG: usize = 100_000;
const WARM_UP: usize = 600;
/// The calls from one wait for the device to the next.
const READ_EVERY: usize = 9;
/// A leak of one byte a call passes it in a long run, and one of an allocation in a quick run.
const HEAP_SLACK: usize = 16 << 10;
const RESIDENT_SLACK: usize = 32 << 20;

const HEADS: usize = 2;
const ROWS: usize = 80;
const KEYS: usize = 700;
const D: usize = 16;

on_each_backend!(quick: |name| on_backend(name, QUICK));
on_each_backend!(#[ignore = "100,000 calls"] long: |name| on_backend(name, LONG));

/// Zero where the system does not say.
fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    size.map_or(0, |size| size.trim().parse::<usize>().unwrap() << 10)
}

/// `call` gets its turn, and the numbers of queries and keys. `stall` keeps the device busy.
fn assert_steady(
    name: &str,
    calls: usize,
    stall: impl FnOnce() -> Outcome,
    mut call: impl FnMut(usize, [usize; 2]) -> Outcome,
) -> Outcome {
    let mut phase = |seed, turns: &mut dyn Iterator<Item = usize>| -> Outcome<[usize; 2]> {
        // It ends as every phase does, so that the last few plans are the same.
        for (seed, turns) in [(seed, turns), (0, &mut (0..=7 * READ_EVERY))] {
            let mut rng = SmallRng::seed_from_u64(seed);
            for turn in turns {
                let rows = rng.random_range(1..=[1, 8, ROWS][turn % 3]);
                call(turn, [rows, rng.random_range(rows..=KEYS)])?;
            }
        }
        Ok([heap_bytes(), resident_bytes()])
    };
    let warm = phase(1, &mut (0..WARM_UP.max(calls / 20)))?;
    // wgpu's pools grow to the most work that was ever in flight, which depends on the timing. So
    // more is queued here than ever will be later.
    stall()?;
    let before = phase(2, &mut (0..8 * READ_EVERY).filter(|turn| turn % READ_EVERY != 0))?;
    let mut later = [[0; 2]; 4];
    for (seed, sizes) in (3..).zip(&mut later) {
        *sizes = phase(seed, &mut (0..calls / 4))?;
    }
    say(format_args!(
        "{name}: heap and resident bytes {warm:?}, after a burst {before:?}, and over {calls} \
         more calls {later:?}"
    ));
    let [.., after] = later;
    assert!(after[0] <= before[0] + HEAP_SLACK && after[1] <= before[1] + RESIDENT_SLACK);
    Ok(())
}

/// Enqueues far more work than a few calls take to submit. A software GPU is that slow as it is.
fn stall(backend: &Backend) -> Outcome {
    if backend.name() != "cpu" && !backend.is_emulated() {
        let [x, out] = [(); 2].map(|()| Tensor::zeros(backend, DType::F16, &[1, 2, 1 << 17, D]));
        let (x, mut out) = (x?, out?);
        Attention::new()
            .run(backend, Tensors::new(x.view(), x.view(), x.view(), out.view_mut()))?;
    }
    Ok(())
}

fn on_backend(name: &str, calls: usize) -> Outcome {
    alone(|| {
        let Some(backend) = open(name) else { return Ok(()) };
        let x =
            Tensor::from_f32(&backend, DType::F16, &[0.5; HEADS * KEYS * D], &[1, HEADS, KEYS, D])?;
        let mut cache = KvCache::new(&backend, &CacheConfig::new(1, HEADS, D, DType::F16, 64))?;
        let mut sequence = cache.add();
        assert_steady(
            name,
            calls,
            || stall(&backend),
            |turn, [rows, keys]| {
                let (q, kv) = (x.view().narrow(2, 0, rows)?, x.view().narrow(2, 0, keys)?);
                let mut out = Tensor::zeros(&backend, DType::F16, &[1, HEADS, rows, D])?;
                let options = Attention::new().scale(1.0 / keys as f32).window(keys as i64 / 2, 0);
                match turn % 8 {
                    0 | 1 => {
                        let older = sequence;
                        sequence = cache.fork(older)?;
                        if cache.len(sequence)? + rows > KEYS {
                            cache.truncate(sequence, keys - rows)?;
                        }
                        let mut step = cache.step(&[(sequence, rows)])?;
                        step.append(0, q, Some(q), None)?;
                        step.attend(0, &options, q, out.view_mut(), None)?;
                        step.commit()?;
                        cache.free(older)?;
                    }
                    2 => train(&backend, &options, [q, kv], &mut out)?,
                    3 => {
                        let documents = options.mask(Documents::from_lengths(&[rows, keys - rows]));
                        let capped = documents.softcap(rows as f32).kv_lens(&[keys]);
                        capped.run(&backend, Tensors::new(q, kv, kv, out.view_mut()))?;
                    }
                    _ => options.run(&backend, Tensors::new(q, kv, kv, out.view_mut()))?,
                }
                if turn % READ_EVERY == 0 {
                    assert!(out.to_f32().wait()?.iter().all(|value| (value - 0.5).abs() < 1e-3));
                }
                Ok(())
            },
        )
    })
}

fn train(
    backend: &Backend,
    options: &Attention<View<'_>>,
    [q, kv]: [View<'_>; 2],
    out: &mut Tensor,
) -> Outcome {
    let mut lse = Tensor::zeros(backend, DType::F32, &q.layout().shape()[..3])?;
    options.run(backend, Tensors::new(q, kv, kv, out.view_mut()).lse(lse.view_mut()))?;
    let like = |view: View<'_>| Tensor::zeros(backend, DType::F16, view.layout().shape());
    let mut results = [like(q)?, like(kv)?, like(kv)?];
    let results = results.each_mut().map(Tensor::view_mut);
    Ok(options
        .backward(backend, Gradients::new([q, kv, kv], out.view(), lse.view(), q, results))?)
}

#[cfg(feature = "candle")]
mod candle {
    use attn_kit::candle::{Attention, Forward};
    use candle_core::{Device, Var};

    use super::*;

    fn through_candle(calls: usize) -> Outcome {
        alone(|| {
            let x = candle_core::Tensor::full(0.5_f32, (1, HEADS, KEYS, D), &Device::Cpu)?;
            let x = x.contiguous()?;
            assert_steady(
                "candle",
                calls,
                || Ok(()),
                |turn, [rows, keys]| {
                    let (q, kv) = (x.narrow(2, 0, rows)?, x.narrow(2, 0, keys)?);
                    let options = Attention::new().window(keys as i64 / 2, 0);
                    if turn % 8 != 0 {
                        assert_eq!(options.forward(&q, &kv, &kv)?.dims(), q.dims());
                        return Ok(());
                    }
                    let q = Var::from_tensor(&q)?;
                    assert!(options.forward(&q, &kv, &kv)?.backward()?.get(&q).is_some());
                    Ok(())
                },
            )
        })
    }

    #[test]
    fn quick() -> Outcome {
        through_candle(QUICK)
    }

    #[test]
    #[ignore = "100,000 calls"]
    fn long() -> Outcome {
        through_candle(LONG)
    }
}
