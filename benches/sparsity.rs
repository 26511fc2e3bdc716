//! Times sparse attention on one backend: head tables beside their estimates, and selections
//! beside dense attention. It ends with a summary.
//!
//! ```text
//! cargo bench --features cuda --bench sparsity -- cuda
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use attn_kit::approximate::{Selection, Selector};
use attn_kit::heads::{HeadMode, HeadTable, Savings, Work};
use attn_kit::{
    Attention, AttentionBackend, DType, Layout, Memory, Plan, Result, Tensors, View, ViewMut,
    registry,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// `[B, Hq, Hkv, Lq, Lk, D]`, of causal attention.
type Shape = [usize; 6];

/// Each is repeated over the heads. They follow dense attention, and the later half of the heads off.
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
/// The calls that are timed as one, to show decode without the clock's and the flush's fixed costs.
const LAYERS: usize = 8;
const WARM_UP: Duration = Duration::from_millis(400);

/// What one kind of device is given.
struct Sizes {
    /// Shapes that the estimate's costs were fitted on, and shapes that they were not.
    fitted: &'static [Shape],
    unseen: &'static [Shape],
    top_mass: Shape,
    top_pages: Shape,
    /// For prefill and for decode: the turns that each candidate gets, and its calls in a turn.
    turns: [[usize; 2]; 2],
}

const CPU: Sizes = Sizes {
    fitted: &[
        [1, 8, 2, 4096, 4096, 64],
        [1, 32, 8, 1, 16384, 128],
        [2, 24, 8, 1, 7000, 128],
        [4, 24, 4, 1, 9000, 64],
        [2, 16, 2, 1, 12000, 128],
        [1, 40, 2, 1, 14000, 96],
        [2, 32, 2, 1, 10000, 64],
        [3, 12, 4, 1, 6000, 64],
        [1, 8, 2, 1, 32768, 64],
    ],
    unseen: &[
        [1, 12, 6, 2560, 2560, 96],
        [2, 4, 1, 3000, 3000, 64],
        [2, 20, 4, 1, 11000, 128],
        [3, 28, 4, 1, 8000, 64],
        [2, 28, 2, 1, 9000, 128],
    ],
    top_mass: [1, 8, 8, 4096, 4096, 64],
    top_pages: [1, 16, 4, 1, 32768, 128],
    turns: [[5, 1], [31, 1]],
};

const GPU: Sizes = Sizes {
    fitted: &[
        [1, 16, 4, 16384, 16384, 128],
        [64, 32, 8, 1, 8192, 128],
        [8, 16, 4, 1, 32768, 128],
        [20, 28, 4, 1, 10000, 128],
        [6, 20, 20, 1, 6000, 128],
        [16, 32, 8, 1, 4096, 128],
        [5, 24, 6, 1, 12000, 128],
        [12, 16, 2, 1, 24000, 64],
    ],
    unseen: &[[2, 32, 8, 6144, 6144, 128], [3, 12, 4, 5000, 5000, 64]],
    top_mass: [1, 16, 16, 32768, 32768, 128],
    top_pages: [8, 32, 8, 1, 32768, 128],
    turns: [[3, 3], [3, 7]],
};

/// Made-up Q, K and V that every shape is cut from, and room for any output.
struct Data {
    dtype: DType,
    inputs: [Box<dyn Memory>; 3],
    out: Box<dyn Memory>,
    /// The elements of K.
    key_room: usize,
}

impl Data {
    fn new(backend: &dyn AttentionBackend, dtype: DType, sizes: &Sizes) -> Result<Self> {
        let shapes = [sizes.fitted, sizes.unseen, &[sizes.top_mass, sizes.top_pages]].concat();
        let room = |axes: [usize; 4]| {
            let len = |shape: &Shape| axes.iter().map(|&axis| shape[axis]).product::<usize>();
            shapes.iter().map(len).max().unwrap_or(0)
        };
        // Several times any processor's cache.
        let (query_room, key_room) = (room([0, 1, 3, 5]), room([0, 2, 4, 5]).max(64 << 20));
        let (mut rng, size) = (SmallRng::seed_from_u64(0), sizes.top_mass[5]);
        let mut input = |len: usize| {
            // Rows resemble the others of their block, so that blocks differ in weight.
            let centres = Vec::from_iter((0..29 * size).map(|_| rng.random_range(-2.5..2.5_f32)));
            let value = |n: usize| {
                centres[n / size / BLOCK * size + n % size] + rng.random_range(-1.0..1.0)
            };
            let bytes = |x: f32| match dtype {
                DType::F32 => x.to_ne_bytes().to_vec(),
                DType::F16 => attn_kit::f16::from_f32(x).to_ne_bytes().into(),
                _ => attn_kit::bf16::from_f32(x).to_ne_bytes().into(),
            };
            let period = Vec::from_iter((0..centres.len() * BLOCK).map(value).flat_map(bytes));
            let len = len * dtype.size();
            backend.upload(&period.repeat(len.div_ceil(period.len()))[..len])
        };
        let inputs = [input(query_room)?, input(key_room)?, input(key_room)?];
        Ok(Self { dtype, inputs, out: input(query_room)?, key_room })
    }

    /// Like a model's layers, each `layer` has other keys, which are in no cache. The last `unwritten`
    /// keys are left out.
    fn tensors(
        &mut self,
        [batch, heads, kv_heads, queries, keys, size]: Shape,
        layer: usize,
        unwritten: usize,
    ) -> Result<([View<'_>; 2], Tensors<'_>)> {
        let layers = self.key_room / (batch * kv_heads * keys * size);
        let of_queries = Layout::new(self.dtype, &[batch, heads, queries, size])?;
        let of_keys = Layout::new(self.dtype, &[layers * batch, kv_heads, keys, size])?
            .narrow(0, layer % layers * batch, batch)?
            .narrow(2, 0, keys - unwritten)?;
        let [q, k, v] = &self.inputs;
        let (q, k) = (View::new(&**q, of_queries)?, View::new(&**k, of_keys)?);
        let (v, out) = (View::new(&**v, of_keys)?, ViewMut::new(&mut *self.out, of_queries)?);
        Ok(([q, k], Tensors::new(q, k, v, out)))
    }
}

struct Bench {
    backend: Arc<dyn AttentionBackend>,
    sizes: Sizes,
    data: Data,
    summary: Vec<String>,
}

fn stage(shape: Shape) -> &'static str {
    if shape[3] == 1 { "decode" } else { "prefill" }
}

impl Bench {
    fn turns(&self, shape: Shape) -> [usize; 2] {
        self.sizes.turns[usize::from(shape[3] == 1)]
    }

    /// Each candidate's median in microseconds. They take turns, so that they share any drift in the
    /// clock. `call` gets the candidate, and the number of its earlier calls.
    fn time(
        &mut self,
        (shape, candidates): (Shape, usize),
        mut call: impl FnMut(&mut Data, usize, usize) -> Result<()>,
    ) -> Result<Vec<f64>> {
        self.warm_up()?;
        let ([turns, calls], mut times) = (self.turns(shape), vec![Vec::new(); candidates]);
        for candidate in (0..turns).flat_map(|_| 0..candidates) {
            let mut earlier = times[candidate].len();
            times[candidate].extend(self.backend.time(calls, &mut || {
                earlier += 1;
                call(&mut self.data, candidate, earlier - 1)
            })?);
        }
        let median = |mut times: Vec<Duration>| {
            times.sort();
            1e6 * times[times.len() / 2].as_secs_f64()
        };
        Ok(times.into_iter().map(median).collect())
    }

    /// Under Vulkan a GPU lowers its clock after a second of light work, such as planning.
    fn warm_up(&mut self) -> Result<()> {
        let (causal, shape) = (Attention::new().causal(), self.sizes.fitted[0]);
        let mut plan = causal.plan(&self.backend, self.data.tensors(shape, 0, 0)?.1)?;
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            self.backend.time(3, &mut || plan.run(&causal, self.data.tensors(shape, 0, 0)?.1))?;
        }
        Ok(())
    }

    fn compare_heads(&mut self, shape: Shape, origin: &str) -> Result<()> {
        let heads = shape[1];
        let first = |count| HeadTable::keeping(1, heads, (0..count).map(|n| (0, n)), HeadMode::Off);
        let mut tables = vec![("dense", first(heads)?), ("half off", first(heads / 2)?)];
        for row in ROWS {
            tables
                .push((row, Vec::from_iter(row.split(' ').cycle().take(heads)).join(" ").parse()?));
        }
        let mut plans = Vec::new();
        for (_, table) in &tables {
            let attention = table.apply(0, Attention::new().causal())?;
            let plan = attention.plan(&self.backend, self.data.tensors(shape, 0, 0)?.1)?;
            plans.push((attention, plan));
        }
        // In decode, the first two tables come again with their layers back to back.
        let (mut layer, count) = (0, plans.len());
        let again = if shape[3] == 1 { 2 } else { 0 };
        let times = self.time((shape, count + again), |data, candidate, _| {
            let (attention, plan) = &mut plans[candidate % count];
            (0..if candidate < count { 1 } else { LAYERS }).try_for_each(|_| {
                layer += 1;
                plan.run(attention, data.tensors(shape, layer, 0)?.1)
            })
        })?;

        println!("\nHead tables, {shape:?}");
        let (dense_work, mut errors) = (Work::of(&plans[0].1)?, Vec::new());
        for (((name, _), (_, plan)), time) in tables.iter().zip(&plans).zip(&times) {
            let savings = Savings::new(dense_work, Work::of(plan)?);
            let estimate =
                1e6 * savings.sparse_time(Duration::from_secs_f64(1e-6 * times[0])).as_secs_f64();
            let (speed_up, error) = (times[0] / time, 100.0 * (estimate / time - 1.0));
            let choice = plan.choice();
            println!("{name:44} {time:9.1} µs {speed_up:6.2}x, estimate {error:+5.1}%  {choice}");
            errors.push(error.abs());
        }
        let mean = errors.iter().sum::<f64>() / (errors.len() - 1) as f64;
        let (worst, half) = (errors.into_iter().fold(0.0, f64::max), times[0] / times[1]);
        let in_a_row = match times[count..] {
            [dense, half] => format!(" ({:.2}x over {LAYERS} layers)", dense / half),
            _ => String::new(),
        };
        self.summary.push(format!(
            "{:7} {:30} dense {:.0} µs; half the heads off {half:.2}x{in_a_row}; \
             estimate ({origin}) off by {mean:.1}%, at worst {worst:.1}%",
            stage(shape),
            format!("{shape:?}"),
            times[0],
        ));
        Ok(())
    }

    /// As in a real loop, each decode call has one key more than the last, so its selection lists and
    /// uploads its work afresh. Planning is left out, since layers share it.
    fn compare_selections(&mut self, shape: Shape, selections: &[(&str, Selection)]) -> Result<()> {
        let (backend, causal) = (self.backend.clone(), Attention::new().causal());
        let steps = if shape[3] == 1 { self.turns(shape).iter().product() } else { 1 };
        let unwritten = |call: usize| steps - 1 - call % steps;
        // Dense, and then each selection alone and with attention.
        let mut candidates: Vec<(Option<Selector>, Vec<Plan>)> = Vec::new();
        let both = selections.iter().flat_map(|&(_, one)| [(Some(one), 0), (Some(one), steps)]);
        for (selection, planned) in [(None, steps)].into_iter().chain(both) {
            let mut selector = selection.map(|one| Selector::new(&backend, one)).transpose()?;
            let mut plans = Vec::new();
            for call in 0..planned {
                let (inputs, tensors) = self.data.tensors(shape, 0, unwritten(call))?;
                plans.push(selected(&causal, &mut selector, inputs)?.plan(&backend, tensors)?);
            }
            let (earlier_step, _) =
                self.data.tensors(shape, 0, if steps > 1 { steps } else { 0 })?;
            drop(selected(&causal, &mut selector, earlier_step)?);
            candidates.push((selector, plans));
        }
        let times = self.time((shape, candidates.len()), |data, candidate, call| {
            let (selector, plans) = &mut candidates[candidate];
            let (inputs, tensors) = data.tensors(shape, 0, unwritten(call))?;
            let attention = selected(&causal, selector, inputs)?;
            plans.get_mut(call % steps).map_or(Ok(()), |plan| plan.run(&attention, tensors))
        })?;

        println!("\nSelections, {shape:?}\n{:12} {:9.1} µs", "dense", times[0]);
        let selectors = candidates.iter().filter_map(|(selector, _)| selector.as_ref()).step_by(2);
        let mut most = 0.0_f64;
        for (((name, _), selector), own) in
            selections.iter().zip(selectors).zip(times[1..].chunks(2))
        {
            let (alone, both, kept) = (own[0], own[1], selector.density().wait()?);
            let (speed_up, share) = (times[0] / both, 100.0 * alone / times[0]);
            println!(
                "{name:12} {both:9.1} µs {speed_up:6.2}x, kept {kept:.3}, selection {alone:.1} µs: {share:.1}% of dense"
            );
            most = most.max(share);
        }
        let (stage, shape) = (stage(shape), format!("{shape:?}"));
        self.summary.push(format!("{stage:7} {shape:30} selection at most {most:.1}% of dense"));
        Ok(())
    }
}

fn selected<'a>(
    attention: &Attention<View<'a>>,
    selector: &'a mut Option<Selector>,
    [q, k]: [View<'_>; 2],
) -> Result<Attention<View<'a>>> {
    selector.as_mut().map_or_else(|| Ok(attention.clone()), |own| own.select(attention, q, k))
}

fn main() -> Result<()> {
    let name = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let backend = name.map_or_else(registry::best, |name| registry::named(&name))?;
    let (dtype, sizes) = match backend.name() {
        _ if backend.name() == "cpu" || backend.is_emulated() => (DType::F32, CPU),
        "wgpu" => (DType::F16, GPU),
        _ => (DType::BF16, GPU),
    };
    println!("{} on {}, {dtype}", backend.name(), backend.device());
    println!("Shapes are [B, Hq, Hkv, Lq, Lk, D], causal.");
    let data = Data::new(&*backend, dtype, &sizes)?;
    let Sizes { fitted, unseen, top_mass, top_pages, .. } = sizes;
    let mut bench = Bench { backend, sizes, data, summary: Vec::new() };

    fitted.iter().try_for_each(|&shape| bench.compare_heads(shape, "fitted"))?;
    unseen.iter().try_for_each(|&shape| bench.compare_heads(shape, "unseen"))?;
    let (mass, pages) = (|share| Selection::top_mass(share, BLOCK), Selection::top_pages);
    let shares = [("share 1", mass(1.0)), ("share 0.9", mass(0.9)), ("share 0.5", mass(0.5))];
    bench.compare_selections(top_mass, &shares)?;
    let counts =
        [("512 x 64", pages(512, 64)), ("32 x 64", pages(32, 64)), ("128 x 16", pages(128, 16))];
    bench.compare_selections(top_pages, &counts)?;
    println!("\nSummary\n{}", bench.summary.join("\n"));
    Ok(())
}
