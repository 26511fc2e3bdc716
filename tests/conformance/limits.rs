//! Past a limit, every entry refuses before it spends memory on the job.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use attn_kit::DType::{self, F32};
use attn_kit::expr::{Slot, Table};
use attn_kit::limits::*;
use attn_kit::masks::{self, BlockList, Causal, Documents, GlobalTokens, Neighbourhood};
use attn_kit::{
    Append, AppendTensors, Attention, CacheConfig, Capacity, Hints, KvCache, Layout, MergeTensors,
    PageTables, Pattern, Pool, Result, SparseMask, Tensors, View, ViewMut, scores,
};

use crate::process::{alone, with_room};
use crate::{Backend, Outcome, on_each_backend, open, say};

/// Far below what any of these jobs would take.
const ROOM: usize = 64 << 20;

thread_local!(static SLOWEST: RefCell<(Duration, String)> = RefCell::default());

on_each_backend!(refusals: |name| alone(|| open(name).map_or(Ok(()), |backend| all(&backend))));

/// The job must be refused with these words, in under a second, and not for lack of memory.
fn refused<T, E: std::fmt::Display>(words: &str, job: impl Fn() -> Result<T, E>) {
    let is_quick = |_| {
        let start = Instant::now();
        let Err(error) = with_room(ROOM, &job) else { panic!("`{words}` was not refused") };
        assert!(error.to_string().contains(words), "`{words}` is not in: {error}");
        let time = start.elapsed();
        SLOWEST.set(SLOWEST.take().max((time, error.to_string())));
        time < Duration::from_secs(1)
    };
    // A busy machine may stall one try.
    assert!((0..3).any(is_quick), "the refusal with `{words}` is slow");
}

pub fn nowhere(dtype: DType, shape: &[usize]) -> Result<View<'static>> {
    Layout::new(dtype, shape).map(View::placeholder)
}

pub fn output(like: View<'_>) -> Result<ViewMut<'static>> {
    ViewMut::placeholder(like.layout())
}

/// Of `[B, H, Lq, Lk, D]`.
pub fn tensors([batch, heads, rows, keys, size]: [usize; 5]) -> Result<Tensors<'static>> {
    let (q, k) =
        (nowhere(F32, &[batch, heads, rows, size])?, nowhere(F32, &[batch, heads, keys, size])?);
    Ok(Tensors::new(q, k, k, output(q)?))
}

fn all(backend: &Backend) -> Outcome {
    sizes(backend);
    expressions(backend);
    library_masks(backend);
    caches(backend);
    #[cfg(feature = "fusion")]
    fusion(backend)?;
    let (time, refusal) = SLOWEST.take();
    say(format_args!("{}: the slowest refusal took {time:.0?}: {refusal}", backend.name()));
    Ok(())
}

fn sizes(backend: &Backend) {
    let plain = Attention::new();
    let shapes = [
        ("positions", [1, 1, 1, MAX_LENGTH + 1, 1]),
        ("positions", [1, 1, MAX_LENGTH + 1, 1, 1]),
        ("sequences", [MAX_SEQUENCES + 1, 1, 1, 1, 1]),
        ("heads", [1, MAX_HEADS + 1, 1, 1, 1]),
        ("query rows", [1 << 10, 1 << 10, (1 << 10) + 1, 1, 1]),
        ("head size", [1, 1, 1 << 20, 1 << 20, 1 << 20]),
        ("address space", [1 << 20, 1 << 20, 1 << 20, 1, 1 << 20]),
    ];
    for (words, shape) in shapes {
        refused(words, || plain.plan(backend, tensors(shape)?));
    }
    let plan = |attention: Attention<View<'_>>, hints| {
        attention.kv_lens(&[1]).plan_with(backend, tensors([1; 5])?, &hints)
    };
    refused("query offset", || plan(plain.clone().q_offset(i64::MIN), Hints::new()));
    refused("splits", || plan(plain.clone(), Hints::new().with_splits(MAX_SPLITS + 1)));
    refused("tile", || plan(plain.clone(), Hints::new().with_tile(usize::MAX, usize::MAX)));
    for capacity in [Capacity::new(MAX_SEQUENCES + 1, 1, 1), Capacity::new(1, 1, usize::MAX)] {
        refused("capacity", || plan(plain.clone(), Hints::new().with_capacity(capacity)));
    }
    refused("limit", || plan(plain.clone().key_shard(0, usize::MAX), Hints::new()));
}

fn expressions(backend: &Backend) {
    let plan = |attention: Attention<View<'_>>| attention.plan(backend, tensors([1; 5])?);
    let plain = Attention::new;
    refused("operations", || plan(plain().score(|s, _| (0..1_000_000).fold(s, |s, _| s + 1.0))));
    refused("operations", || plan((0..10_000).fold(plain(), |all, _| all.score(|s, _| s.tanh()))));
    refused("limit of 512", || plan((0..100_000).fold(plain(), |all, _| all.mask(Causal))));
    let chain = || (0..100_000).fold(Causal.not(), |chain, _| chain.or(Causal));
    refused("limit of 512", || plan(plain().mask(chain())));
    let boxed = |chain: Box<dyn SparseMask>, _| Box::new(chain.or(Causal)) as _;
    refused("limit of 512", || plan(plain().mask((0..100_000).fold(Box::new(Causal) as _, boxed))));
    let shared = |chain: Arc<dyn SparseMask>, _| Arc::new(chain.not()) as _;
    refused("limit of 512", || {
        plan(plain().mask((0..100_000).fold(Arc::new(Causal) as _, shared)))
    });
    // It would take 2^200 steps to trace.
    let doubled = || (0..200).fold(Causal.not(), |half, _| half.clone().and(half));
    refused("limit of 512", || plan(plain().mask(doubled())));
    refused("length of a table", || {
        let table = Table::new(std::iter::repeat_n(0.0_f32, 1 << 40));
        plan(plain().score(|s, at| s + table.at(at.kv())))
    });
    refused("tensors", || {
        let (slots, tensor) =
            ([(); MAX_EXPRESSION_TENSORS + 1].map(|()| Slot::<f32>::new()), nowhere(F32, &[1])?);
        let add = |all: Attention<_>, slot: &Slot<f32>| {
            all.bind(slot, tensor).score(|s, at| s + slot.at([at.kv()]))
        };
        plan(slots.iter().fold(plain(), add))
    });
}

fn library_masks(backend: &Backend) {
    fn plan(backend: &Backend, mask: impl SparseMask) -> Result<attn_kit::Plan> {
        Attention::new().mask(mask).plan(backend, tensors([1; 5])?)
    }
    let square = [MAX_LENGTH; 2];
    refused("limit", || plan(backend, Documents::from_lengths(&[MAX_LENGTH, usize::MAX])));
    refused("limit", || plan(backend, GlobalTokens::new(&[usize::MAX])));
    refused("limit", || plan(backend, masks::from_fn(square, |_, _| true)));
    refused("limit", || plan(backend, masks::from_fn_each([1 << 20; 4], |_, _, _, _| true)));
    refused("limit", || plan(backend, BlockList::random(square, [1, 1], 0.5, 0)));
    refused("limit", || plan(backend, masks::big_bird(usize::MAX, 64, 1, 1, 1, 0)));
    refused("limit", || plan(backend, Neighbourhood::new([1 << 40; 3], [3; 3])));
    refused("limit", || Pattern::of(Causal, [1, 1, usize::MAX >> 8, 1]));
    refused("limit", || scores::alibi(usize::MAX).map(drop));
    refused("limit", || scores::RelativeBuckets::bidirectional(32, usize::MAX));
}

fn caches(backend: &Backend) {
    let cache = |layers, heads, size, pages| {
        KvCache::new(backend, &CacheConfig::new(layers, heads, size, F32, pages))
    };
    refused("layers", || cache(MAX_LAYERS + 1, 1, 8, 1));
    refused("heads", || cache(1, MAX_HEADS + 1, 8, 1));
    refused("head size", || cache(1, 1, usize::MAX, 1));
    refused("slots", || cache(1, 1, 8, usize::MAX));
    refused("the cache is full", || {
        let mut cache = cache(1, 1, 8, 1)?;
        let sequence = cache.add();
        cache.step(&[(sequence, usize::MAX)]).map(drop)
    });
    refused("positions", || PageTables::new(1, [[0]], &[MAX_LENGTH + 1]));
    refused("page ids", || PageTables::new(1, [[0]; 2], &[MAX_LENGTH; 2]));
    let wide = || nowhere(F32, &[1, 1, 1, MAX_ROW_SIZE + 1]);
    refused("limit", || {
        Append::new(&[0]).plan(backend, AppendTensors::new(wide()?, Pool::new(output(wide()?)?)))
    });
    refused("limit", || {
        let parts = [[wide()?, nowhere(F32, &[1; 3])?]; 2];
        attn_kit::merge(backend, MergeTensors::new(parts, output(wide()?)?))
    });
}

#[cfg(feature = "fusion")]
fn fusion(backend: &Backend) -> Outcome {
    use attn_kit::fusion::{Engine, Graph};

    refused("address space", || Graph::new().input("x", F32, (1 << 40, 1 << 40)).map(drop));
    refused("number of nodes", || {
        Graph::new().input("x", F32, [1 << 28])?.chunk(1 << 28, 0).map(drop)
    });
    // An outer product, which no input that fits in memory bounds.
    let graph = Graph::new();
    let x = graph.input("x", F32, (graph.dim("rows", 8)?, 4))?;
    let y = x.matmul(x.t()?)?.matmul(x)?;
    let engine = Engine::new(backend.clone())?.max_memory(1 << 30);
    let compiled = RefCell::new(engine.compile(&graph, &[y])?);
    let input = attn_kit::Tensor::zeros(backend, F32, &[1 << 19, 4])?;
    refused("limit", || compiled.borrow_mut().call(&[input.view()]));
    Ok(())
}

#[cfg(feature = "candle")]
#[test]
fn candle_refuses() -> Outcome {
    use attn_kit::candle::{Attention, Forward, KvCache};
    use candle_core::{Device, Tensor};

    alone(|| {
        let one = Tensor::zeros((1, 1, 1, 1), candle_core::DType::F32, &Device::Cpu)?;
        let shapes = [
            ("positions", [1, 1, MAX_LENGTH + 1, 64]),
            ("sequences", [MAX_SEQUENCES + 1, 1, 1, 64]),
            ("heads", [1, MAX_HEADS + 1, 64, 64]),
            ("query rows", [1 << 10, 1 << 10, 1 << 11, 64]),
            ("head size", [1, 1, 4, 1 << 20]),
        ];
        for (words, shape) in shapes {
            let x = one.broadcast_as(&shape)?;
            refused(words, || Attention::new().forward(&x, &x, &x));
            if words != "head size" {
                refused(words, || Attention::new().composed().forward(&x, &x, &x));
            }
        }
        refused("slots", || KvCache::new(&Device::Cpu, &CacheConfig::new(1, 1, 8, F32, 1 << 40)));
        Ok(())
    })
}

#[test]
fn case_files_are_refused_by_their_header() -> Outcome {
    alone(|| {
        let folder = tempfile::tempdir()?;
        let (path, len) = (folder.path().join("case"), 4 * (MAX_LENGTH + 1));
        for (name, words) in [("k", "positions"), ("lm_head.weight", "unknown tensor")] {
            let shape = [1, 1, MAX_LENGTH + 1, 1];
            let header = format!(
                r#"{{"{name}":{{"dtype":"F32","shape":{shape:?},"data_offsets":[0,{len}]}}}}"#
            );
            std::fs::write(
                &path,
                [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
            )?;
            std::fs::File::options()
                .write(true)
                .open(&path)?
                .set_len((8 + header.len() + len) as u64)?;
            refused(words, || attn_conformance::Case::load(&path));
        }
        refused("positions", || {
            attn_conformance::Case::random([1, 1, 1, 1, MAX_LENGTH + 1, 64], F32, 0)
        });
        Ok(())
    })
}
