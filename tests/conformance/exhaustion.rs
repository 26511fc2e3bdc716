//! However little memory is left, a call succeeds or gives `OutOfMemory`. An abort ends the
//! test's process, whose last line then names the job.

use attn_conformance::Case;
use attn_kit::DType::F32;
use attn_kit::expr::Table;
use attn_kit::masks::{BlockList, Dilated, Documents, GlobalTokens};
use attn_kit::{
    Attention, CacheConfig, Capacity, Error, Gradients, Hints, KvCache, Layout, PageTables,
    SparseMask, Tensor, Tensors, View,
};

use crate::limits::{nowhere, output, tensors};
use crate::process::{LARGE, alone, with_room};
use crate::{Backend, Outcome, on_each_backend, open, say};

/// Enough of anything that a list of them is a large allocation.
const MANY: usize = 1 << 17;
const TOKENS: usize = 1 << 20;

on_each_backend!(planning: |name| alone(|| open(name).map_or(Ok(()), |backend| plans(&backend))));

/// Runs the job with ever more room, from none until it succeeds.
fn squeeze<T, E: Into<anyhow::Error>>(name: &str, mut job: impl FnMut() -> Result<T, E>) {
    eprint!("{name}: ");
    let (mut room, mut refusals) = (0, 0);
    while let Err(error) = with_room(room, &mut job) {
        let error = format!("{:#}", error.into());
        assert!(error.contains("out of memory") && room < 1 << 32, "{error}");
        (room, refusals) = (room + (room / 4).max(LARGE), refusals + 1);
    }
    eprintln!("{refusals} refusals");
    assert!(refusals > 0, "the job is too small to show anything");
}

fn plans(backend: &Backend) -> Outcome {
    let too_much = backend.allocate(1 << 50).err();
    assert!(matches!(too_much, Some(Error::OutOfMemory { .. } | Error::LimitExceeded { .. })));

    let lens = Vec::from_iter((0..MANY).map(|sequence| 1 + sequence % 2));
    let (plain, listed) = (Attention::new(), Attention::new().kv_lens(&lens));
    let free = Hints::new().with_borrowed_workspace();
    let roomy = free.clone().with_capacity(Capacity::new(MANY, 1, 2));
    let jobs = [
        ("lengths", &listed, [MANY, 1, 1, 2, 16], &free),
        ("a capacity", &listed, [MANY, 1, 1, 2, 16], &roomy),
        ("heads", &Attention::new().kv_lens(&[1]), [1, MANY, 1, 2, 16], &free),
        (
            "splits",
            &Attention::new().kv_lens(&[1 << 17]),
            [1, 256, 1, 1 << 17, 16],
            &free.clone().with_splits(512),
        ),
    ];
    for (name, attention, shape, hints) in jobs {
        squeeze(name, || attention.plan_with(backend, tensors(shape)?, hints));
    }
    squeeze("backward", || {
        let (x, lse) = (nowhere(F32, &[MANY, 1, 2, 16])?, nowhere(F32, &[MANY, 1, 2])?);
        let gradients = Gradients::new([x; 3], x, lse, x, [output(x)?, output(x)?, output(x)?]);
        listed.plan_backward_with(backend, gradients, &free)
    });
    let ids = Vec::from_iter(0..TOKENS as u32);
    squeeze("pages", || {
        let (q, pool) = (nowhere(F32, &[1, 1, 1, 16])?, nowhere(F32, &[TOKENS, 1, 1, 16])?);
        let paged = plain.clone().paged(&PageTables::new(1, [&ids], &[TOKENS])?);
        paged.plan_with(backend, Tensors::new(q, pool, pool, output(q)?), &free)
    });

    let shared = plain.clone().paged(&PageTables::new(16, [[0, 1], [0, 2]], &[32; 2])?);
    squeeze("shared prefixes", || {
        let q = View::placeholder(Layout::new(F32, &[2, MANY / 2, 1, 16])?.transpose(1, 2)?);
        let (pool, hints) = (nowhere(F32, &[3, 1, 16, 16])?, free.clone().with_shared_prefixes());
        shared.plan_with(backend, Tensors::new(q, pool, pool, output(q)?), &hints)
    });

    let masked = |mask: &dyn Fn() -> attn_kit::CombinedMask| {
        plain.clone().mask(mask()).plan_with(backend, tensors([1, 1, 1, TOKENS, 16])?, &free)
    };
    squeeze("documents", || masked(&|| Documents::from_lengths(&[TOKENS]).not()));
    squeeze("global tokens", || masked(&|| GlobalTokens::new(&[TOKENS - 1]).not()));
    squeeze("blocks", || {
        let mask = BlockList::random([4096, 4096], [1, 1], 0.0, 0);
        plain.clone().mask(mask).plan_with(backend, tensors([1, 1, 4096, 4096, 16])?, &free)
    });
    squeeze("runs of tiles", || {
        let dilated = plain.clone().mask(Dilated::new(1024));
        dilated.plan_with(backend, tensors([1, 1, 1 << 17, 1 << 18, 16])?, &free)
    });
    squeeze("a table", || {
        let table = Table::new((0..TOKENS).filter(|entry| entry % 2 == 0).map(|_| 1.0_f32));
        let changed = plain.clone().score(|s, at| s + table.at(at.kv()));
        changed.plan_with(backend, tensors([1, 1, 1, 1, 16])?, &free)
    });

    let config = CacheConfig::new(1, 1, 1, F32, 2 * MANY).page_size(1);
    let rows = Tensor::zeros(backend, F32, &[1, 1, 2 * MANY, 1])?;
    squeeze("a cache", || {
        let mut cache = KvCache::new(backend, &config)?;
        let sequence = cache.add();
        let mut step = cache.step(&[(sequence, 2 * MANY)])?;
        step.append(0, rows.view(), Some(rows.view()), None)?;
        step.commit()?;
        cache.fork(sequence)
    });
    squeeze("reading back", || rows.to_f32().wait());
    Ok(())
}

on_each_backend!(#[ignore = "fills the GPU"] device: fill_device);

/// With the device full, allocating, uploading and planning fail. Afterwards the backend works.
fn fill_device(name: &str) -> Outcome {
    let Some(backend) = open(name) else { return Ok(()) };
    if name == "cpu" || backend.is_emulated() {
        say(format_args!("SKIPPED {name}: its memory is the host's"));
        return Ok(());
    }
    let case = Case::random([1, 2, 1, 70, 300, 64], F32, 0)?;
    let (hints, mut held) = (Hints::new().with_splits(64), Vec::new());
    let plan = || Attention::new().plan_with(&backend, tensors([1, 8, 512, 1 << 16, 64])?, &hints);
    assert!(plan()?.workspace_bytes() > 32 << 20);

    let is_refused = |result: Result<(), Error>| matches!(result, Err(Error::OutOfMemory { .. }));
    for bytes in [1 << 30, 16 << 20] {
        let mut take = || backend.allocate(bytes).map(|memory| held.push(memory));
        let refusal = (0..1024).find_map(|_| take().err());
        assert!(matches!(refusal, Some(Error::OutOfMemory { .. })), "{refusal:?}");
    }
    assert!(is_refused(backend.upload(&vec![1; 64 << 20]).map(drop)));
    assert!(is_refused(plan().map(drop)));
    let bytes: usize = held.drain(..).map(|memory| memory.byte_len()).sum();
    say(format_args!("{name} was full at {} MiB", bytes >> 20));
    case.judge(&case.run(&backend)?)?;
    Ok(())
}

#[test]
fn cases() -> Outcome {
    alone(|| {
        let Some(cpu) = open("cpu") else { return Ok(()) };
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("case");
        let case = Case::random([1, 1, 1, 2, 1 << 14, 16], F32, 0)?.random_d_out(0)?;
        squeeze("saving", || case.save(&path));
        squeeze("checking", || {
            Case::load(&path).and_then(|case| case.check_expected(&case.run(&cpu)?))
        });
        let outputs = case.run(&cpu)?;
        squeeze("judging", || case.judge(&outputs));
        squeeze("sampling", || case.judge_sample(&outputs, 8));
        Ok(())
    })
}

#[cfg(feature = "candle")]
#[test]
fn candle() -> Outcome {
    use attn_kit::candle::{Attention, Forward};

    alone(|| {
        let ones = |rows| {
            candle_core::Tensor::ones(
                (1, 1, rows, 4),
                candle_core::DType::F32,
                &candle_core::Device::Cpu,
            )
        };
        let (long, short) = (ones(MANY)?, ones(600)?);
        let diagonal = Attention::new().window(0, 0);
        squeeze("fused", || diagonal.forward(&long, &long, &long));
        let capped = diagonal.softcap(2.0);
        squeeze("composed", || capped.composed().forward(&short, &short, &short));
        Ok(())
    })
}

#[cfg(feature = "fusion")]
#[test]
fn fusion() -> Outcome {
    use attn_kit::fusion::{Engine, Graph};

    alone(|| {
        let Some(cpu) = open("cpu") else { return Ok(()) };
        let graph = Graph::new();
        let x = graph.input("x", F32, (1024, 4))?;
        let y = x.matmul(x.t()?)?.matmul(x)?;
        let input = Tensor::zeros(&cpu, F32, &[1024, 4])?;
        squeeze("a graph", || {
            Engine::new(cpu.clone())?.compile(&graph, &[y])?.call(&[input.view()])
        });
        let values = [0.0; 4096];
        squeeze("its evaluation", || graph.evaluate(&[(&values, &[1024, 4])], &[y]));
        Ok(())
    })
}
