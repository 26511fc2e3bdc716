//! The figures of docs/wgpu.md: `cargo bench -p attn-wgpu --bench speed`. It needs a
//! GPU with 12 GB. Arguments name the tables to run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use attn_api::DType::{BF16, F8E4M3, F16, F32, I8};
use attn_api::{AttentionBackend, DType, Error as ApiError, Hints, Plan};
use attn_conformance::{Case, Error, Resident, Result, Shape};
use attn_wgpu::WgpuBackend;

type Backend = Arc<dyn AttentionBackend>;

/// A card lowers its clock after a second with no heavy work, even while it runs short kernels. So
/// it gets this much before a table, and this much before each row.
const WAKING: Duration = Duration::from_millis(1500);
const KEEPING_AWAKE: Duration = Duration::from_millis(300);
const WARM_UP: Duration = Duration::from_millis(5);
const TIMED: Duration = Duration::from_millis(30);
const CHECKED_ROWS: usize = 16;

#[derive(Clone)]
struct Row {
    name: String,
    shape: Shape,
    dtype: DType,
    options: Vec<fn(Case) -> Result<Case>>,
    hints: Hints,
    is_backward: bool,
    /// Operations, or for decode the bytes of keys and values.
    work: f64,
}

impl Row {
    fn prefill(dtype: DType, size: usize) -> Self {
        Self::new(dtype, [4, 2048 / size, 2048 / size, 4096, 4096, size])
    }

    fn decode(batch: usize, keys: usize) -> Self {
        Self::new(F16, [batch, 32, 8, 1, keys, 128])
    }

    fn new(dtype: DType, sizes: [usize; 6]) -> Self {
        let [batch, heads, kv_heads, rows, keys, size] = sizes;
        let each = if rows == 1 { 2 * kv_heads * dtype.size() } else { 4 * heads * rows };
        Self {
            name: format!("{dtype} {sizes:?}"),
            shape: sizes.into(),
            dtype,
            options: Vec::new(),
            hints: Hints::new(),
            is_backward: false,
            work: (batch * keys * size) as f64 * each as f64,
        }
    }

    /// With an option that leaves `share` of the work.
    fn with(mut self, name: &str, share: f64, option: fn(Case) -> Result<Case>) -> Self {
        self.name += &format!(", {name}");
        self.options.push(option);
        Self { work: self.work * share, ..self }
    }

    fn hinted(self, name: &str, hints: Hints) -> Self {
        Self { hints, ..self.with(name, 1.0, Ok) }
    }

    fn core(self) -> Self {
        self.hinted("core", Hints::new().with_family("core"))
    }

    fn causal(self) -> Self {
        self.with("causal", 0.5, |case| Ok(case.causal()))
    }

    fn backward(self) -> Self {
        Self { is_backward: true, ..self.with("backward", 2.5, |case| case.random_d_out(0)) }
    }

    fn both_passes(self) -> [Self; 2] {
        [self.clone(), self.backward()]
    }

    /// Uploads, plans and checks it.
    fn prepare(&self, backend: &Backend) -> Result<Ready> {
        let case = Case::random(self.shape, self.dtype, 0)?.without_lse().position_major();
        let case = self.options.iter().try_fold(case, |case, option| option(case))?;
        let mut resident = case.upload(backend)?;
        let mut plan = resident.plan(&self.hints)?;
        resident.run(&mut plan)?;
        if self.is_backward {
            plan = resident.plan_backward(&self.hints)?;
            resident.run_backward(&mut plan)?;
        }
        case.judge_sample(&resident.outputs()?, CHECKED_ROWS)?;
        Ok(Ready { resident, plan, is_backward: self.is_backward })
    }
}

struct Ready {
    resident: Resident,
    plan: Plan,
    is_backward: bool,
}

impl Ready {
    /// Of at least three calls, which take about `span` together.
    fn median(&mut self, backend: &Backend, span: Duration) -> Result<Duration> {
        let pass = if self.is_backward { Resident::run_backward } else { Resident::run };
        let mut time =
            |calls| backend.time(calls, &mut || pass(&mut self.resident, &mut self.plan));
        let calls = span.div_duration_f64(time(1)?[0].max(Duration::from_micros(100)));
        let mut times = time((calls as usize).max(3))?;
        times.sort_unstable();
        Ok(times[times.len() / 2])
    }

    fn keep_busy(&mut self, backend: &Backend, span: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < span {
            self.median(backend, TIMED)?;
        }
        Ok(())
    }
}

fn prefill() -> Vec<Row> {
    let sized = [64, 128].map(|size| [Row::prefill(F16, size), Row::prefill(F32, size).core()]);
    let masked = sized.into_iter().flatten().flat_map(|row| [row.clone(), row.causal()]);
    masked.flat_map(Row::both_passes).collect()
}

fn options() -> Vec<Row> {
    let plain = || Row::prefill(F16, 128);
    let paged = plain().with("pages of 64", 1.0, |case| Ok(case.paged(64)));
    let trained = [
        Row::new(F16, [4, 16, 4, 4096, 4096, 128]).causal(),
        plain().with("dropout", 1.0, |case| Ok(case.dropout(0.1, 0))),
        Row::prefill(F16, 256),
    ];
    let others = [
        Row::prefill(F16, 80),
        Row::prefill(F16, 96),
        Row::prefill(BF16, 64),
        Row::prefill(BF16, 128),
        paged.clone(),
        paged.with("int8", 1.0, |case| case.quantised(I8)),
    ];
    trained.into_iter().flat_map(Row::both_passes).chain(others).collect()
}

fn decode() -> Vec<Row> {
    let paged = |row: Row| row.with("pages of 16", 1.0, |case| Ok(case.paged(16)));
    let short = || Row::decode(16, 4096);
    let latent = Row::new(F16, [16, 16, 1, 1, 8192, 576]);
    let latent = Row { shape: latent.shape.with_value_size(512), ..latent };
    let others = [
        paged(short()).with("int8", 0.5, |case| case.quantised(I8)),
        paged(short()).with("fp8", 0.5, |case| case.quantised(F8E4M3)),
        short().hinted("batch invariance", Hints::new().with_batch_invariance()),
        latent.with("latent, pages of 64", 0.5, |case| case.paged(64).values_in_keys()),
    ];
    let plain = [short(), Row::decode(1, 131_072)].into_iter();
    plain.flat_map(|row| [row.clone(), row.clone().core(), paged(row)]).chain(others).collect()
}

fn main() -> Result<()> {
    let skip = |reason: String| {
        println!("skipped: {reason}");
        Ok(())
    };
    let backend: Backend = match WgpuBackend::new() {
        Err(reason @ ApiError::Unavailable { .. }) => return skip(reason.to_string()),
        opened => Arc::new(opened?),
    };
    if backend.is_emulated() {
        return skip(format!("{} is emulated", backend.device()));
    }
    println!("{}\nShapes are [B, Hq, Hkv, Lq, Lk, D].", backend.device());
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    let tables = [
        ("prefill", "TFLOP/s", prefill()),
        ("options", "TFLOP/s", options()),
        ("decode", "TB/s", decode()),
    ];
    let mut heavy = Row::prefill(F16, 128).prepare(&backend)?;
    for (title, unit, rows) in tables {
        if !wanted.is_empty() && !wanted.iter().any(|name| name == title) {
            continue;
        }
        // All are made first, so that the card never idles between its rows.
        let mut prepared = std::thread::scope(|scope| {
            let jobs = Vec::from_iter(rows.iter().map(|row| scope.spawn(|| row.prepare(&backend))));
            jobs.into_iter().map(|job| job.join().unwrap()).collect::<Result<Vec<_>, Error>>()
        })?;
        heavy.keep_busy(&backend, WAKING)?;
        println!("\n{title}");
        for (row, ready) in rows.iter().zip(&mut prepared) {
            heavy.keep_busy(&backend, KEEPING_AWAKE)?;
            ready.median(&backend, WARM_UP)?;
            let seconds = ready.median(&backend, TIMED)?.as_secs_f64();
            let (micros, rate) = (1e6 * seconds, row.work / seconds / 1e12);
            let family = ready.plan.choice().family();
            println!("{:62} {family:11} {micros:9.1} µs {rate:7.2} {unit}", row.name);
        }
    }
    Ok(())
}
