//! Compiles a pairwise sample of the kernel variants. It needs NVRTC, but no GPU.

use std::collections::HashSet;
use std::fmt::Debug;
use std::io::Write;

use attn_api::backend::{BackwardProblem, Problem};
use attn_api::expr::Table;
use attn_api::{
    Attention, Capacity, DType, Error, Gradients, Hints, Layout, PageTables, Tensors, View, ViewMut,
};
use attn_conformance::FusedCase;
use attn_cuda::internal::KernelCode;
use attn_sparse::masks::Documents;

#[derive(Clone, Copy, Debug)]
enum Options {
    None,
    /// Softcap, ALiBi, a bias, a user's change and dropout.
    Scores,
    /// A table, and a tensor that needs the refining kernel.
    Masks,
}

/// What a forward pass that has no fp8 queries reads its keys from.
#[derive(Clone, Copy, Debug)]
enum Cache {
    None,
    /// Pages, with inactive heads and a capacity.
    Paged,
    /// Pages of codes, with the values in the keys if they fit.
    Quantised(DType),
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    architecture: u32,
    dtype: DType,
    sizes: (usize, usize),
    queries: usize,
    options: Options,
    cache: Cache,
    /// Elements by which Q is off its alignment.
    offset: usize,
    is_backward: bool,
}

impl Sample {
    const PLAIN: Self = Self {
        architecture: 90,
        dtype: DType::BF16,
        sizes: (128, 128),
        queries: 4096,
        options: Options::None,
        cache: Cache::None,
        offset: 0,
        is_backward: false,
    };

    fn code(&self, hints: &Hints) -> attn_api::Result<Vec<KernelCode>> {
        let Self { dtype, sizes: (head, value), queries, .. } = *self;
        let layout = |dtype, shape: &[usize]| Layout::new(dtype, shape).unwrap();
        let input = |shape: &[usize]| View::placeholder(layout(dtype, shape));
        let q =
            input(&[1, 4, queries, head + 16 * self.offset]).narrow(3, self.offset, head).unwrap();
        let out_type = if dtype == DType::F8E4M3 { DType::BF16 } else { dtype };
        let out = ViewMut::placeholder(layout(out_type, &[1, 4, queries, value])).unwrap();
        let per_score = |dtype| View::placeholder(layout(dtype, &[queries, 4096]));
        let table = Table::new([3, 1, 4]);
        let attention = match self.options {
            Options::None => Attention::new(),
            Options::Scores => Attention::new()
                .dropout(0.1, 7)
                .softcap(30.0)
                .alibi(&[0.5; 4])
                .bias(per_score(DType::F16))
                .score(|s, at| s / table.at(at.kv() % 3).to_f32().sqrt()),
            Options::Masks => Attention::new()
                .mask(Documents::from_lengths(&[4000, 96]))
                .mask_tensor(per_score(DType::Bool)),
        };
        let (k, v) = (input(&[1, 2, 4096, head]), input(&[1, 2, 4096, value]));
        if !self.is_backward && dtype != DType::F8E4M3 && !matches!(self.cache, Cache::None) {
            return Ok(vec![self.cached_code(attention, q, out, hints)?]);
        }
        if !self.is_backward || dtype == DType::F8E4M3 {
            let problem = Problem::new(&attention, Tensors::new(q, k, v, out))?;
            return Ok(vec![KernelCode::new(&problem, hints, self.architecture)?]);
        }
        let like = |view: View<'_>| ViewMut::placeholder(view.layout()).unwrap();
        let (out, lse) = (out.as_view(), View::placeholder(layout(DType::F32, &[1, 4, queries])));
        let mut gradients = Gradients::new([q, k, v], out, lse, out, [q, k, v].map(like));
        if matches!(self.options, Options::Scores) {
            gradients = gradients.d_bias(like(per_score(DType::F16)));
        }
        KernelCode::backward(
            &BackwardProblem::new(&attention, gradients)?,
            hints,
            self.architecture,
        )
    }

    fn cached_code(
        &self,
        attention: Attention<View<'_>>,
        q: View<'_>,
        out: ViewMut<'_>,
        hints: &Hints,
    ) -> attn_api::Result<KernelCode> {
        let (head, value) = self.sizes;
        let pool = |dtype, size| View::placeholder(Layout::new(dtype, &[64, 2, 64, size]).unwrap());
        let attention = attention.paged(&PageTables::new(64, [Vec::from_iter(0..64)], &[4096])?);
        let mut hints = hints.clone();
        let (attention, k, v) = match self.cache {
            Cache::Quantised(code) => {
                let (k, scales) = (pool(code, head), pool(DType::F32, 1));
                let attention = attention.kv_scales(scales, scales);
                match k.narrow(3, 0, value) {
                    Ok(v) => (attention.values_in_keys(), k, v),
                    Err(_) => (attention, k, pool(code, value)),
                }
            }
            _ => {
                hints = hints.with_capacity(Capacity::new(1, self.queries, 8192));
                let attention = attention.active_heads(&[true, false, true, true]);
                (attention, pool(self.dtype, head), pool(self.dtype, value))
            }
        };
        let problem = Problem::new(&attention, Tensors::new(q, k, v, out))?;
        KernelCode::new(&problem, &hints, self.architecture)
    }

    /// `None` where NVRTC is missing and not required.
    fn compile(&self, hints: &Hints) -> Option<Vec<KernelCode>> {
        unless_skipped(self, self.code(hints))
    }
}

fn unless_skipped<T>(sample: impl Debug, code: attn_api::Result<T>) -> Option<T> {
    match code {
        Err(error @ Error::Unavailable { .. })
            if std::env::var_os("ATTN_REQUIRE_NVRTC").is_none() =>
        {
            // Written directly, since the harness hides what a passing test prints.
            writeln!(std::io::stderr().lock(), "SKIPPED: {error}").unwrap();
            None
        }
        compiled => Some(compiled.unwrap_or_else(|error| panic!("{sample:?}: {error}"))),
    }
}

/// Index tuples in which every two axes take every pair of values.
fn pairwise<const N: usize>(sizes: [usize; N]) -> Vec<[usize; N]> {
    let tuple = |mut n: usize| sizes.map(|size| (n % size, n /= size).0);
    let all: Vec<[usize; N]> = (0..sizes.iter().product()).map(tuple).collect();
    let pairs = |t: [usize; N]| (0..N).flat_map(move |a| (0..a).map(move |b| (a, t[a], b, t[b])));
    let mut missing: HashSet<_> = all.iter().copied().flat_map(pairs).collect();
    let mut chosen = Vec::new();
    while !missing.is_empty() {
        let covers = |t: &&[usize; N]| pairs(**t).filter(|pair| missing.contains(pair)).count();
        let best = *all.iter().max_by_key(covers).unwrap();
        pairs(best).for_each(|pair| _ = missing.remove(&pair));
        chosen.push(best);
    }
    chosen
}

#[test]
fn a_pairwise_sample_compiles_cleanly() {
    let mut families = HashSet::new();
    for [a, b, c, d, e, f, g, h] in pairwise([4, 4, 5, 2, 3, 2, 2, 4]) {
        let sample = Sample {
            architecture: [75, 86, 120, 90][a],
            dtype: [DType::F32, DType::F16, DType::BF16, DType::F8E4M3][b],
            sizes: [(3, 1), (512, 320), (40, 100), (192, 128), (64, 64)][c],
            queries: [1, 4096][d],
            options: [Options::None, Options::Scores, Options::Masks][e],
            cache: [
                Cache::None,
                Cache::Paged,
                Cache::Quantised(DType::F8E4M3),
                Cache::Quantised(DType::I8),
            ][h],
            offset: [1, 0][f],
            is_backward: [false, true][g],
        };
        let Some(kernels) = sample.compile(&Hints::new()) else { return };
        for code in kernels {
            assert!(!code.log().contains("warning"), "{sample:?}: {}", code.log());
            families.insert(code.choice().family());
        }
    }
    assert!(families.is_superset(&["mma", "tf32", "plain"].into()), "{families:?}");
}

#[test]
fn decode_kernels_keep_to_their_registers() {
    let decode = Sample { queries: 1, cache: Cache::Paged, ..Sample::PLAIN };
    let [fp8, int8] = [DType::F8E4M3, DType::I8].map(Cache::Quantised);
    for sample in [
        Sample { sizes: (576, 512), ..decode },
        Sample { architecture: 80, cache: fp8, queries: 32, ..decode },
        Sample { architecture: 86, dtype: DType::F16, sizes: (48, 80), cache: int8, ..decode },
    ] {
        let Some(kernels) = sample.compile(&Hints::new()) else { return };
        let code = &kernels[0];
        assert_eq!(code.choice().family(), "decode", "{sample:?}");
        let mut spills = code.log().lines().filter(|line| line.contains("spill"));
        let is_clean = spills.all(|line| line.contains(" 0 bytes spill stores"));
        assert!(is_clean && !code.log().contains("warning"), "{sample:?}: {}", code.log());
    }
}

#[test]
fn hopper_products_are_never_serialised() {
    let plain = Sample::PLAIN;
    for sample in [
        plain,
        Sample { sizes: (64, 64), dtype: DType::F16, ..plain },
        Sample { sizes: (256, 256), ..plain },
        Sample { cache: Cache::Paged, ..plain },
        Sample { sizes: (192, 128), options: Options::Masks, ..plain },
        Sample { sizes: (72, 40), options: Options::Scores, ..plain },
        Sample { dtype: DType::F8E4M3, ..plain },
        Sample { dtype: DType::F8E4M3, sizes: (256, 256), options: Options::Masks, ..plain },
        Sample { is_backward: true, ..plain },
        Sample { is_backward: true, sizes: (256, 256), options: Options::Masks, ..plain },
        Sample { is_backward: true, sizes: (72, 40), options: Options::Scores, ..plain },
    ] {
        let Some(kernels) = sample.compile(&Hints::new()) else { return };
        for code in kernels {
            assert_eq!(code.choice().family(), "wgmma", "{sample:?}");
            assert!(
                code.ptx().contains("wgmma.mma_async") && code.source().contains("struct Consumer")
            );
            let is_clean = !code.log().contains("C75") && !code.log().contains("warning");
            assert!(is_clean, "{sample:?}: {}", code.log());
        }
    }
}

#[test]
fn a_choice_says_why_the_faster_family_was_passed_over() {
    let Some(kernels) = Sample { offset: 1, ..Sample::PLAIN }.compile(&Hints::new()) else {
        return;
    };
    let code = &kernels[0];
    assert_eq!(code.choice().family(), "mma");
    assert!(code.choice().reason().contains("`q` contiguous and aligned"), "{}", code.choice());
}

#[test]
fn wide_heads_get_a_tile_that_fits_small_shared_memory() {
    for bytes in [48 << 10, 99 << 10] {
        let sample = Sample { sizes: (256, 256), ..Sample::PLAIN };
        let Some(kernels) = sample.compile(&Hints::new().with_shared_memory(bytes)) else { return };
        assert!(kernels[0].choice().shared_memory() <= bytes);
    }
}

#[test]
fn impossible_requests_are_refused_before_compiling() {
    let refusal = |sample: Sample, hints: Hints| sample.code(&hints).unwrap_err().to_string();
    let (plain, family) = (Sample::PLAIN, |name| Hints::new().with_family(name));
    for (message, cause) in [
        (refusal(Sample { sizes: (577, 8), ..plain }, Hints::new()), "577 (its limit is 576)"),
        (refusal(Sample { architecture: 80, ..plain }, family("wgmma")), "does not run on sm_80"),
        (refusal(plain, family("tf32")), "does not take bf16"),
        (refusal(plain, family("avx2")), "its families are wgmma, decode, mma, tf32, plain"),
        (refusal(plain, Hints::new().with_tile(usize::MAX, usize::MAX)), "cannot fit a tile"),
        (refusal(plain, Hints::new().with_shared_memory(100)), "100 bytes of shared memory"),
    ] {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn fused_kernels_compile_cleanly_and_move_whole_vectors() {
    for (case, architecture) in [
        (FusedCase::medley(DType::BF16, [2, 8], 0), 75),
        (FusedCase::rope(DType::F16, [1, 2, 2, 32], true), 86),
        (FusedCase::norm(DType::BF16, [2, 384], true, true), 90),
        (FusedCase::softmax(DType::F16, [2, 13]), 90),
        (FusedCase::pool(DType::BF16, [2, 100, 40]), 80),
        (FusedCase::norm(DType::F32, [2, 1 << 20], false, false), 120),
    ] {
        let code = KernelCode::fused(&case.job().unwrap(), architecture);
        let Some(code) = unless_skipped(case.name(), code) else { return };
        let is_clean = !code.log().contains("warning") && !code.ptx().contains(".local");
        assert!(is_clean, "{}: {}", case.name(), code.log());
        assert!(code.ptx().contains("ld.global.nc.v4"), "{}", case.name());
    }
}
