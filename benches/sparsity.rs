//! Times sparse attention on one backend: head tables beside their estimates, and selections
//! beside dense attention.
//!
//! ```text
//! cargo bench --features cuda --bench sparsity -- cuda
//! ```

use std::sync::Arc;
use std::time::Duration;

use attn_kit::approximate::{Selection, Selector};
use attn_kit::heads::{HeadTable, Savings, Work};
use attn_kit::{
    Attention, AttentionBackend, DType, Layout, Memory, Plan, Result, Tensor, Tensors, View,
    registry,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

type Backend = Arc<dyn AttentionBackend>;

/// Each is repeated over the heads.
const ROWS: [&str; 7] = [
    "full off",
    "full 4+1024 full 4+256",
    "full 4+256 4+256 4+256",
    "full full full full 4+512 4+512 4+512 4+512",
    "4+1024 4+512 off 4+128",
    "4+1024",
    "4+256",
];
const BLOCK: usize = 128;

/// Causal attention over made-up tensors.
struct Problem {
    backend: Backend,
    /// `[B, Hq, Hkv, Lq, Lk, D]`.
    sizes: [usize; 6],
    inputs: [(Box<dyn Memory>, Layout); 3],
    out: Tensor,
    repeats: usize,
}

impl Problem {
    fn new(backend: &Backend, dtype: DType, sizes: [usize; 6], repeats: usize) -> Result<Self> {
        let [batch, heads, kv_heads, queries, keys, size] = sizes;
        let mut rng = SmallRng::seed_from_u64(0);
        let mut input = |shape: [usize; 4]| -> Result<_> {
            // Rows resemble the others of their block, so that blocks differ in weight.
            let centres = Vec::from_iter((0..29 * size).map(|_| rng.random_range(-2.5..2.5_f32)));
            let value = |n: usize| {
                centres[n / size / BLOCK * size + n % size] + rng.random_range(-1.0..1.0)
            };
            let values = Vec::from_iter((0..centres.len() * BLOCK).map(value));
            let bytes = |x: f32| match dtype {
                DType::F32 => x.to_ne_bytes().to_vec(),
                DType::F16 => attn_kit::f16::from_f32(x).to_ne_bytes().into(),
                _ => attn_kit::bf16::from_f32(x).to_ne_bytes().into(),
            };
            let (period, layout) =
                (Vec::from_iter(values.into_iter().flat_map(bytes)), Layout::new(dtype, &shape)?);
            let all = period.repeat(layout.byte_len().div_ceil(period.len()));
            Ok((backend.upload(&all[..layout.byte_len()])?, layout))
        };
        let (q, k) = ([batch, heads, queries, size], [batch, kv_heads, keys, size]);
        let (inputs, out) = ([input(q)?, input(k)?, input(k)?], Tensor::zeros(backend, dtype, &q)?);
        println!("\n[B, Hq, Hkv, Lq, Lk, D] = {sizes:?}, {dtype}");
        Ok(Self { backend: backend.clone(), sizes, inputs, out, repeats })
    }

    fn tensors(&mut self) -> Result<([View<'_>; 2], Tensors<'_>)> {
        let [q, k, v] =
            self.inputs.each_ref().map(|(memory, layout)| View::new(&**memory, *layout));
        let (q, k) = (q?, k?);
        Ok(([q, k], Tensors::new(q, k, v?, self.out.view_mut())))
    }

    /// The median, after a first run.
    fn time(
        &mut self,
        mut work: impl FnMut([View<'_>; 2], Tensors<'_>) -> Result<()>,
    ) -> Result<Duration> {
        let (backend, repeats) = (self.backend.clone(), self.repeats);
        let mut work = || self.tensors().and_then(|(inputs, tensors)| work(inputs, tensors));
        work()?;
        let mut times = backend.time(repeats, &mut work)?;
        times.sort();
        Ok(times[repeats / 2])
    }

    fn plan(&mut self, attention: &Attention<View<'_>>) -> Result<Plan> {
        attention.plan(&self.backend.clone(), self.tensors()?.1)
    }

    fn time_attention(&mut self, attention: &Attention<View<'_>>) -> Result<(Duration, Work)> {
        let mut plan = self.plan(attention)?;
        Ok((self.time(|_, tensors| plan.run(attention, tensors))?, Work::of(&plan)?))
    }

    fn compare_heads(&mut self) -> Result<()> {
        for row in ROWS {
            // Timed afresh for each row, so that the two share any drift in the clock.
            let (dense, dense_work) = self.time_attention(&Attention::new().causal())?;
            let table: HeadTable =
                Vec::from_iter(row.split(' ').cycle().take(self.sizes[1])).join(" ").parse()?;
            let (time, work) = self.time_attention(&table.apply(0, Attention::new().causal())?)?;
            let estimate = Savings::new(dense_work, work).sparse_time(dense);
            let (speed_up, error) =
                (dense.div_duration_f64(time), 100.0 * (estimate.div_duration_f64(time) - 1.0));
            println!(
                "{row:44} {time:10.3?} {speed_up:6.2}x, estimate {estimate:10.3?} {error:+5.1}%"
            );
        }
        Ok(())
    }

    fn compare_selections(&mut self, selections: &[(&str, Selection)]) -> Result<()> {
        let causal = Attention::new().causal();
        let (dense, _) = self.time_attention(&causal)?;
        println!("{:12} {dense:10.3?}", "dense");
        for &(name, selection) in selections {
            let mut selector = Selector::new(&self.backend, selection)?;
            let ([q, k], _) = self.tensors()?;
            selector.observe(&causal, q, k)?;
            let mut plan = {
                let (backend, ([q, k], tensors)) = (self.backend.clone(), self.tensors()?);
                selector.select(&causal, q, k)?.plan(&backend, tensors)?
            };
            let alone = self.time(|[q, k], _| selector.select(&causal, q, k).map(drop))?;
            let both =
                self.time(|[q, k], tensors| plan.run(&selector.select(&causal, q, k)?, tensors))?;
            let (speed_up, share) =
                (dense.div_duration_f64(both), 100.0 * alone.div_duration_f64(dense));
            let kept = selector.density().wait()?;
            println!(
                "{name:12} {both:10.3?} {speed_up:6.2}x, kept {kept:.3}, selection {alone:10.3?}: {share:.1}% of dense"
            );
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let name = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let backend = name.map_or_else(registry::best, |name| registry::named(&name))?;
    println!("{} on {}", backend.name(), backend.device());
    let (dtype, tokens, [batch, heads], size, repeats) = match backend.name() {
        _ if backend.name() == "cpu" || backend.is_emulated() => {
            (DType::F32, [4096; 2], [1, 8], 64, 5)
        }
        "wgpu" => (DType::F16, [8192, 32768], [4, 16], 128, 5),
        _ => (DType::BF16, [16384, 32768], [8, 16], 128, 9),
    };
    let problem = |[batch, queries, keys]: [usize; 3], kv_heads, repeats| {
        Problem::new(&backend, dtype, [batch, heads, kv_heads, queries, keys, size], repeats)
    };
    problem([1, tokens[0], tokens[0]], heads / 4, repeats)?.compare_heads()?;
    let mass = |share| Selection::top_mass(share, BLOCK);
    let shares = [("share 1", mass(1.0)), ("share 0.9", mass(0.9)), ("share 0.5", mass(0.5))];
    problem([1, tokens[1], tokens[1]], heads, repeats)?.compare_selections(&shares)?;

    let mut decode = problem([batch, 1, 32768], heads / 4, 5 * repeats)?;
    decode.compare_heads()?;
    let pages = Selection::top_pages;
    decode.compare_selections(&[
        ("512 x 64", pages(512, 64)),
        ("32 x 64", pages(32, 64)),
        ("128 x 16", pages(128, 16)),
    ])
}
