//! Each fused pattern against copy bandwidth and against one kernel for each operation.
//!
//! ```text
//! cargo bench --features fusion --bench fusion -- cpu
//! cargo bench --features fusion,cuda --bench fusion -- cuda --dtype bf16 --only norm
//! ```

#[path = "../examples/fused_encoder/model.rs"]
mod encoder;
#[path = "../tests/fusion/formulas.rs"]
mod formulas;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use attn_kit::fusion::{self, Compiled, Engine, Graph, Value};
use attn_kit::{Attention, AttentionBackend, DType, Layout, Tensor, Tensors, View, registry};
use clap::{Parser, ValueEnum};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

use formulas::*;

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
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Float,
    /// Runs the rows whose names contain one of these
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Millions of elements in a large tensor
    #[arg(long, default_value_t = 32)]
    millions: usize,
    /// The encoder's batch, of 512 tokens each, and a quarter of the rows of a product
    #[arg(long, default_value_t = 4)]
    batch: usize,
    /// Rounds, in each of which every candidate is timed
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Leaves out the unfused graphs
    #[arg(long)]
    fused_only: bool,
    /// Prints each graph's kernels and their source
    #[arg(long)]
    explain: bool,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

type Formula = for<'g> fn(Value<'g>) -> fusion::Result<Value<'g>>;
type Work<'a> = Box<dyn FnMut() -> attn_kit::Result<()> + 'a>;

fn other(x: Value<'_>) -> fusion::Result<Value<'_>> {
    x.graph().input("other", x.dtype(), x.dims())
}

/// Each with the axes of its input after the first.
const STREAMING: [(&str, &[usize], Formula); 12] = [
    ("chain", &[1024], |x| ((x * other(x)?)? + per_feature(x, "bias")?)?.relu()?.affine(0.5, 1.0)),
    ("bias, GELU", &[1024], |x| (x + per_feature(x, "bias")?)?.gelu_erf()),
    ("SwiGLU's gate", &[1024], |x| (x * x.sigmoid()?)? * other(x)?),
    ("softmax", &[1024], |x| x.softmax(-1)),
    ("layer norm", &[1024], |x| layer_norm(x, 1e-5)),
    ("residual, layer norm", &[384], |x| layer_norm((x + other(x)?)?, 1e-5)),
    ("RMS norm", &[4096], |x| rms_norm(x, 1e-6)),
    ("group norm", &[128, 32, 32], |x| group_norm(x, 32)),
    ("batch norm", &[128, 32, 32], batch_norm),
    ("RoPE, rotated", &[32, 512, 128], rope_by_rotation),
    ("RoPE, halves", &[32, 512, 128], |x| rope(x, false)),
    ("RoPE, neighbours", &[32, 512, 128], |x| rope(x, true)),
];

const PRODUCTS: [(&str, Formula); 5] = [
    ("product", |x| project(x, 1536)),
    ("linear, ReLU", |x| linear(x, 1536)?.relu()),
    ("linear, GELU", |x| linear(x, 1536)?.gelu()),
    ("linear, SiLU", |x| linear(x, 1536)?.silu()),
    ("SwiGLU", |x| swiglu(x, 1536)),
];

struct Bench {
    arguments: Arguments,
    backend: Arc<dyn AttentionBackend>,
    engine: Engine,
    dtype: DType,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let backend = registry::named(&arguments.backend)?;
    let dtype = [DType::F32, DType::F16, DType::BF16][arguments.dtype as usize];
    let bench = Bench { engine: Engine::new(backend.clone())?, arguments, backend, dtype };
    println!(
        "{}, {dtype}\n{:<22}{:>10}{:>10}  and",
        bench.backend.device(),
        "",
        "fused ms",
        "speed-up"
    );

    for (name, axes, formula) in STREAMING.into_iter().filter(|case| bench.wants(case.0)) {
        let first = (bench.arguments.millions << 20).div_ceil(axes.iter().product());
        bench.streaming(name, &[&[first], axes].concat(), formula)?;
    }
    for (name, formula) in PRODUCTS.into_iter().filter(|case| bench.wants(case.0)) {
        bench.product(name, formula)?;
    }
    for (name, is_causal) in [("attention", false), ("attention, causal GQA", true)] {
        if bench.wants(name) {
            bench.attention(name, is_causal)?;
        }
    }
    if bench.wants("encoder") {
        bench.encoder()?;
    }
    if bench.wants("compiling") {
        bench.compiling()?;
    }
    Ok(())
}

impl Bench {
    fn wants(&self, name: &str) -> bool {
        self.arguments.only.is_empty() || self.arguments.only.iter().any(|part| name.contains(part))
    }

    /// A tensor that repeats a long run of random values, each about as large as a weight's.
    fn random(&self, layout: Layout, size: f32) -> Result<Tensor> {
        let mut rng = SmallRng::seed_from_u64(layout.len() as u64);
        let run: Vec<f32> =
            (0..layout.len().min(65_521)).map(|_| rng.random_range(-size..size)).collect();
        let (backend, len, shape) = (&self.backend, layout.len(), layout.shape());
        fn repeated<T: Copy>(run: &[f32], len: usize, convert: fn(f32) -> T) -> Vec<T> {
            let mut values =
                run.iter().map(|&x| convert(x)).collect::<Vec<_>>().repeat(len.div_ceil(run.len()));
            values.truncate(len);
            values
        }
        Ok(match layout.dtype() {
            DType::F16 => {
                Tensor::from_slice(backend, &repeated(&run, len, attn_kit::f16::from_f32), shape)
            }
            DType::BF16 => {
                Tensor::from_slice(backend, &repeated(&run, len, attn_kit::bf16::from_f32), shape)
            }
            DType::I32 => Tensor::from_slice(
                backend,
                &repeated(&run, len, |x| 1 + (x.to_bits() % 30_000) as i32),
                shape,
            ),
            _ => Tensor::from_slice(backend, &repeated(&run, len, |x| x), shape),
        }?)
    }

    fn inputs(&self, compiled: &Compiled, size: f32) -> Result<Vec<Tensor>> {
        let layouts = compiled.input_layouts(&compiled.typical_sizes())?;
        layouts.into_iter().map(|layout| self.random(layout, size)).collect()
    }

    fn work<'a>(&self, mut compiled: Compiled, inputs: &'a [Tensor]) -> Result<Work<'a>> {
        let views: Vec<View<'a>> = inputs.iter().map(Tensor::view).collect();
        let mut output = compiled.call(&views)?.remove(0);
        Ok(Box::new(move || {
            compiled.run(&views, &mut [output.view_mut()]).expect("the same call has run");
            Ok(())
        }))
    }

    /// Prints the start of a row, and gives the median seconds of the graph and of each rival.
    fn compare(
        &self,
        name: &str,
        y: Value<'_>,
        inputs: &[Tensor],
        mut works: Vec<Work<'_>>,
    ) -> Result<Vec<f64>> {
        let compiled = self.engine.compile(y.graph(), &[y])?;
        if self.arguments.explain {
            println!("{}", compiled.explain_with_source()?);
        }
        let mut ours = vec![self.work(compiled, inputs)?];
        if !self.arguments.fused_only {
            ours.push(self.work(self.engine.clone().unfused().compile(y.graph(), &[y])?, inputs)?);
        }
        let mut times = vec![Vec::new(); ours.len() + works.len()];
        for _ in 0..self.arguments.rounds {
            let all = ours.iter_mut().map(|work| &mut **work as &mut dyn FnMut() -> _);
            let all = all.chain(works.iter_mut().map(|work| &mut **work as &mut dyn FnMut() -> _));
            for (work, times) in all.zip(&mut times) {
                times.extend(self.backend.time(2, work)?);
            }
        }
        times.iter_mut().for_each(|times| times.sort());
        let mut medians: Vec<f64> =
            times.iter().map(|times| times[times.len() / 2].as_secs_f64()).collect();
        let speedup = (ours.len() > 1).then(|| format!("{:.2}", medians.remove(1) / medians[0]));
        print!("{name:<22}{:>10.3}{:>10}  ", medians[0] * 1e3, speedup.unwrap_or_default());
        Ok(medians)
    }

    /// Copy bandwidth is the better of the backend's own copy and, on the host, `memcpy` on every
    /// thread. A pattern is credited with reading each input and writing its output once.
    fn streaming(&self, name: &str, shape: &[usize], formula: Formula) -> Result<()> {
        let (graph, plain) = (Graph::new(), Graph::new());
        let y = formula(graph.input("x", self.dtype, shape)?)?;
        let inputs = self.inputs(&self.engine.compile(&graph, &[y])?, 2.0)?;
        let copy = self.engine.compile(&plain, &[plain.input("x", self.dtype, shape)?])?;
        let mut copies = vec![self.work(copy, &inputs[..1])?];
        let bytes = inputs[0].layout().byte_len();
        if inputs[0].view().host_ptr().is_some() {
            let (from, mut to) = (vec![1_u8; bytes], vec![1_u8; bytes]);
            let share = bytes.div_ceil(rayon::current_num_threads());
            copies.push(Box::new(move || {
                to.par_chunks_mut(share)
                    .zip(from.par_chunks(share))
                    .for_each(|(to, from)| to.copy_from_slice(from));
                Ok(())
            }));
        }
        let seconds = self.compare(name, y, &inputs, copies)?;
        let moved = bytes + inputs.iter().map(|input| input.layout().byte_len()).sum::<usize>();
        let copying = seconds[1..].iter().copied().fold(f64::INFINITY, f64::min);
        let (rate, ceiling) = (moved as f64 / seconds[0] / 1e9, 2.0 * bytes as f64 / copying / 1e9);
        print!("{rate:.1} GB/s, {:.0}% of a copy's {ceiling:.1}", 100.0 * rate / ceiling);
        let memcpy = seconds.get(2).map(|seconds| 2.0 * bytes as f64 / seconds / 1e9);
        println!("{}", memcpy.map(|rate| format!("; memcpy {rate:.1}")).unwrap_or_default());
        Ok(())
    }

    fn product(&self, name: &str, formula: Formula) -> Result<()> {
        let (graph, rows) = (Graph::new(), self.arguments.batch * 512);
        let y = formula(graph.input("x", self.dtype, [rows, 384])?)?;
        let inputs = self.inputs(&self.engine.compile(&graph, &[y])?, 0.2)?;
        let rival = (name == "product").then(|| self.candle_product(rows)).transpose()?.flatten();
        let seconds = self.compare(name, y, &inputs, rival.into_iter().collect())?;
        let weights: usize = inputs[1..]
            .iter()
            .filter(|x| x.layout().shape().len() == 2)
            .map(|x| x.layout().len())
            .sum();
        let rates: Vec<_> = seconds
            .iter()
            .map(|s| format!("{:.0} GFLOP/s", (2 * rows * weights) as f64 / s / 1e9))
            .collect();
        println!("{}", rates.join("; the `gemm` crate, through candle: "));
        Ok(())
    }

    fn candle_product(&self, rows: usize) -> Result<Option<Work<'static>>> {
        if (self.backend.name(), self.dtype) != ("cpu", DType::F32) {
            return Ok(None);
        }
        let random =
            |rows| candle_core::Tensor::randn(0_f32, 1.0, (rows, 384), &candle_core::Device::Cpu);
        let (x, weight) = (random(rows)?, random(1536)?.t()?);
        Ok(Some(Box::new(move || {
            x.matmul(&weight).expect("the shapes fit");
            Ok(())
        })))
    }

    fn attention(&self, name: &str, is_causal: bool) -> Result<()> {
        let (graph, times) = (Graph::new(), if is_causal { 4 } else { 1 });
        let input = |name, heads| {
            graph.input(name, self.dtype, [self.arguments.batch.div_ceil(4), heads, 2048, 64])
        };
        let (q, k, v) = (input("q", 8)?, input("k", 8 / times)?, input("v", 8 / times)?);
        let qkv = [q, repeat_heads(k, times)?, repeat_heads(v, times)?];
        let y = attention(qkv, |scores| if is_causal { causal(scores) } else { Ok(scores) })?;
        let mut compiled = self.engine.compile(&graph, &[y])?;
        let inputs = self.inputs(&compiled, 2.0)?;

        let [q, k, v] = [0, 1, 2].map(|input| inputs[input].view());
        let options = if is_causal { Attention::new().causal() } else { Attention::new() };
        let mut out = Tensor::zeros(&self.backend, self.dtype, q.layout().shape())?;
        let mut plan = options.plan(&self.backend, Tensors::new(q, k, v, out.view_mut()))?;
        plan.run(&options, Tensors::new(q, k, v, out.view_mut()))?;
        let written = compiled.call(&[q, k, v])?[0].to_f32().wait()?;
        ensure!(written == out.to_f32().wait()?, "the graph and the direct call differ");
        let direct = Box::new(|| plan.run(&options, Tensors::new(q, k, v, out.view_mut())));
        let seconds = self.compare(name, y, &inputs, vec![direct])?;
        println!("{:.3} of the direct call's speed", seconds[1] / seconds[0]);
        Ok(())
    }

    /// all-MiniLM-L6-v2's sizes, with random weights and no padding.
    fn encoder(&self) -> Result<()> {
        let sizes = encoder::Sizes {
            vocabulary: 30_522,
            positions: 512,
            token_types: 2,
            width: 384,
            heads: 12,
            inner: 1536,
            layers: 6,
            epsilon: 1e-12,
        };
        let graph = Graph::new();
        let y = encoder::encoder(&graph, &sizes, self.dtype, [self.arguments.batch, 512])?;
        let compiled = self.engine.compile(&graph, &[y])?;
        self.compare("encoder", y, &self.inputs(&compiled, 0.1)?, Vec::new())?;
        println!("B{} L512, {} kernels", self.arguments.batch, compiled.explain().groups().len());
        Ok(())
    }

    fn compiling(&self) -> Result<()> {
        for name in ["chain", "blocks", "cat"] {
            for nodes in [10_000, 100_000] {
                let graph = Graph::new();
                let mut x = graph.input("x", self.dtype, (graph.dim("batch", 4)?, 512, 64))?;
                let (first, mut pieces) = (x, Vec::new());
                while graph.node_count() < nodes {
                    match name {
                        "chain" => x = (x.tanh()? * x)?.add(x)?,
                        "cat" => pieces.push((first + pieces.len() as f64)?),
                        _ => {
                            let mixed = attention([linear(x, 64)?.gelu()?, x, x], causal)?;
                            x = layer_norm((mixed + x)?, 1e-5)?;
                        }
                    }
                }
                if !pieces.is_empty() {
                    x = Value::cat(&pieces, 1)?;
                }
                let start = Instant::now();
                let kernels = self.engine.compile(&graph, &[x])?.explain().groups().len();
                let (name, ms) = (format!("compiling {name}"), start.elapsed().as_secs_f64() * 1e3);
                println!("{name:<22}{ms:>10.3}{:>10}  {nodes} nodes, {kernels} kernels", "");
            }
        }
        Ok(())
    }
}
