use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use attn_api::backend::{Call, Prepared, Problem};
use attn_api::expr::{Bool, Coords};
use attn_api::{
    Attention, AttentionBackend, Choice, DType, Feature, Features, Hints, Layout, Memory, Readback,
    Result, SparseMask, Tensors, View, ViewMut,
};

pub type Options = Attention<View<'static>>;

pub fn absent(dtype: DType, shape: &[usize]) -> View<'static> {
    View::placeholder(Layout::new(dtype, shape).unwrap())
}

pub fn absent_mut(dtype: DType, shape: &[usize]) -> ViewMut<'static> {
    ViewMut::placeholder(Layout::new(dtype, shape).unwrap()).unwrap()
}

/// f32 placeholders for `[B, Hq, Hkv, Lq, Lk]`, with a head size of 4.
pub fn placeholders<'a>([batch, heads, kv_heads, rows, keys]: [usize; 5]) -> Tensors<'a> {
    let (q, k) = ([batch, heads, rows, 4], absent(DType::F32, &[batch, kv_heads, keys, 4]));
    Tensors::new(absent(DType::F32, &q), k, k, absent_mut(DType::F32, &q))
}

pub fn problem(attention: &Attention<View<'_>>, shape: [usize; 5]) -> Result<Problem> {
    Problem::new(attention, placeholders(shape))
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "`{message}` does not say `{words}`");
}

struct Closure<F>(F);

impl<F: for<'t> Fn(Coords<'t>) -> Bool<'t> + Send + Sync + 'static> SparseMask for Closure<F> {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        self.0(at)
    }
}

pub fn mask(
    keep: impl for<'t> Fn(Coords<'t>) -> Bool<'t> + Send + Sync + 'static,
) -> impl SparseMask {
    Closure(keep)
}

/// Memory that no host backend reaches.
pub struct FarMemory {
    pub bytes: usize,
    pub alignment: usize,
}

impl Memory for FarMemory {
    fn byte_len(&self) -> usize {
        self.bytes
    }

    fn alignment(&self) -> usize {
        self.alignment
    }

    fn read(&self) -> Readback<Vec<u8>> {
        Readback::ready(Ok(vec![0; self.bytes]))
    }
}

/// Counts its plans. A run writes its scale and its workspace's size to the first two outputs.
#[derive(Default)]
pub struct Spy {
    pub plans: AtomicUsize,
    pub workspace: usize,
}

impl Spy {
    pub fn with_workspace(workspace: usize) -> (Arc<Self>, Arc<dyn AttentionBackend>) {
        let spy = Arc::new(Self { workspace, ..Self::default() });
        (spy.clone(), spy)
    }

    pub fn plans(&self) -> usize {
        self.plans.load(Ordering::Relaxed)
    }
}

impl AttentionBackend for Spy {
    fn name(&self) -> &str {
        "spy"
    }

    fn device(&self) -> String {
        "the host".into()
    }

    fn features(&self) -> Features {
        use Feature::*;
        Features::new([F32, SequenceLengths, Band, MaskExpression, ScoreExpression, Lse], 8)
    }

    fn plan(&self, problem: &Problem, _: &Hints) -> Result<Prepared> {
        self.plans.fetch_add(1, Ordering::Relaxed);
        let choice = Choice::new("only", "no other").with_tile(4, 8).with_shared_memory(100);
        let kernel = |mut call: Call<'_>| {
            let scale = call.problem().scale();
            let bytes = call.workspace().map_or(0, |workspace| workspace.layout().byte_len());
            call.out().set([0, 0, 0, 0], scale);
            call.out().set([0, 0, 0, 1], bytes as f32);
            Ok(())
        };
        Ok(Prepared::new(problem, choice, kernel).with_workspace(self.workspace).with_workspace(0))
    }
}
