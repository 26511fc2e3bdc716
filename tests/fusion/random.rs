//! Seeded random graphs agree with the f64 evaluator, fused and unfused.

use std::collections::BTreeSet;

use attn_kit::DType;
use attn_kit::fusion::{Dim, Graph, Result, Value};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::formulas;
use crate::support::{agree, engines, patterns, random_inputs};

/// Grows a graph whose values stay near 1 and have no steep slopes, so that one bound fits all.
struct Grower<'g> {
    graph: &'g Graph,
    rng: SmallRng,
    dtype: DType,
    sizes: [Dim; 2],
    values: Vec<Value<'g>>,
}

impl<'g> Grower<'g> {
    fn size(&mut self) -> Dim {
        match self.rng.random_range(0..8) {
            variable @ 0..2 => self.sizes[variable],
            _ => (*[1, 2, 3, 4, 6, 8, 16, 19, 24].choose(&mut self.rng).unwrap()).into(),
        }
    }

    fn axis(&mut self, x: Value<'g>) -> isize {
        if self.rng.random() { -1 } else { self.rng.random_range(0..x.rank().max(1)) as isize }
    }

    /// Mostly one of the newest.
    fn pick(&mut self) -> Value<'g> {
        let reach = if self.rng.random_bool(0.7) { 1 } else { self.values.len() };
        self.values[self.values.len() - 1 - self.rng.random_range(0..reach)]
    }

    /// An earlier value or a new input that broadcasts to `x`.
    fn partner(&mut self, x: Value<'g>) -> Result<Value<'g>> {
        let fitting = self.values.iter().filter(|y| y.broadcast_as(x.dims()).is_ok());
        match fitting.copied().collect::<Vec<_>>().choose(&mut self.rng) {
            Some(&earlier) if self.rng.random_bool(0.6) => Ok(earlier),
            _ => self.input_like(x, self.dtype),
        }
    }

    fn input_like(&mut self, x: Value<'g>, dtype: DType) -> Result<Value<'g>> {
        let kept = x.dims().split_off(self.rng.random_range(x.rank().saturating_sub(4)..=x.rank()));
        let shape =
            kept.into_iter().map(|size| if self.rng.random_bool(0.7) { size } else { 1.into() });
        self.graph.input("other", dtype, shape.collect::<Vec<_>>())
    }

    fn arithmetic(&mut self, x: Value<'g>) -> Result<Value<'g>> {
        match self.rng.random_range(0..20) {
            0 => x.tanh(),
            1 => x.erf(),
            2 => x.relu(),
            3 => x.gelu(),
            4 => x.gelu_erf(),
            5 => x * x.sigmoid()?,
            6 => x.abs()?.neg()?.exp(),
            7 => (x.sqr()? + 1.0)?.log(),
            8 => x.affine(-0.75, 0.25),
            9 => x.to_dtype(DType::F32)?.clamp(-0.5, 2.0)?.to_dtype(self.dtype),
            10 | 11 => x + self.partner(x)?,
            12 => self.partner(x)? - x,
            13 => x * self.partner(x)?.tanh()?,
            14 => x / (self.partner(x)?.sqr()? + 1.0)?.sqrt()?,
            15 => x.maximum(self.partner(x)?),
            16 => self.input_like(x, DType::Bool)?.where_cond(x, self.partner(x)?),
            17 => self.input_like(x, self.dtype)?.gt(0.125)?.where_cond(0.5, x),
            18 => x + (self.graph.arange(x.dim(-1)?)? / 3.0)?.to_dtype(self.dtype)?.tanh()?,
            _ => x.dropout(0.25, self.rng.random()),
        }
    }

    fn reduction(&mut self, x: Value<'g>) -> Result<Value<'g>> {
        let axis = self.axis(x);
        match self.rng.random_range(0..8) {
            0 => x.mean(axis),
            1 => x.max_keepdim(axis),
            2 => x - x.min(axis)?.unsqueeze(axis)?,
            3 => x - x.mean_keepdim(axis)?.mean_keepdim(self.axis(x))?,
            4 => (x.sum_keepdim(axis)? * 0.0625)?.tanh()? + x,
            5 => x.softmax(axis),
            6 => formulas::rms_norm(x, 0.5),
            _ => formulas::layer_norm(x, 0.5),
        }
    }

    fn movement(&mut self, x: Value<'g>) -> Result<Value<'g>> {
        let (axis, mut shape) = (self.axis(x), x.dims());
        match self.rng.random_range(0..9) {
            0 => x.transpose(axis, self.axis(x)),
            1 => x.flatten_from(axis),
            2 => {
                shape.shuffle(&mut self.rng);
                x.reshape(shape)
            }
            3 => {
                let size = x.dim(axis)?.fixed().unwrap_or(1);
                let start = self.rng.random_range(0..size);
                x.narrow(axis, start, self.rng.random_range(1..=size - start))
            }
            4 => {
                let mut parts = x.chunk(self.rng.random_range(2..4), axis)?;
                parts.reverse();
                Value::stack(&parts, self.axis(x))
            }
            5 => Value::cat(&[x, self.partner(x)?.broadcast_as(shape)?], axis),
            6 => Value::cat(&[x.chunk(2, axis)?[1].tanh()?, x], axis),
            7 => x.index_select(self.graph.input("ids", DType::I64, [self.size()])?, axis),
            _ => x.unsqueeze(0)?.expand([vec![self.size()], shape].concat()),
        }
    }

    fn layer(&mut self, x: Value<'g>) -> Result<Value<'g>> {
        let width = *[1, 5, 8, 16, 40].choose(&mut self.rng).unwrap();
        let kind = self.rng.random_range(0..7);
        if kind < 4 && x.dim(-1)?.fixed().is_none_or(|depth| depth > 64) {
            return x.tanh();
        }
        match kind {
            0 => formulas::linear((x * 0.25)?, width),
            1 => formulas::swiglu((x * 0.125)?, width),
            2 => x.tanh()?.matmul(self.partner(x)?.tanh()?.t()?)? * 0.125,
            3 => {
                let like = |grower: &mut Self| grower.partner(x)?.broadcast_as(x.dims());
                let (k, v) = (like(self)?.tanh()?, like(self)?);
                formulas::attention([x.tanh()?, k, v], |scores| match self.rng.random_range(0..4) {
                    0 => formulas::causal(scores),
                    1 => scores + self.partner(scores)?,
                    2 => self.arithmetic(scores),
                    _ => Ok(scores),
                })
            }
            _ if x.dim(-1)?.checked_div(2).is_none() => x.silu(),
            4 => formulas::rope_by_rotation(x),
            _ => formulas::rope(x, kind == 5),
        }
    }

    /// An operation that does not fit its value is an error, and is left out.
    fn grow(&mut self) {
        let x = self.pick();
        let grown = match self.rng.random_range(0..10) {
            0..4 => self.arithmetic(x),
            4..6 => self.reduction(x),
            6..8 => self.movement(x),
            _ => self.layer(x),
        };
        let largest = |size: &Dim| {
            let [_, rest] = self.sizes.map(|symbol| size.checked_div(symbol));
            size.fixed().or(rest.and_then(Dim::fixed).map(|n| 9 * n)).unwrap_or(27)
        };
        let is_small = |y: &Value<'_>| {
            y.rank() <= 4 && y.dims().iter().map(largest).product::<usize>() < 12_000
        };
        self.values.extend(grown.ok().filter(is_small));
    }
}

fn random_graph(graph: &Graph, seed: u64) -> Result<Vec<Value<'_>>> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let dtype = [DType::F32, DType::BF16, DType::F32, DType::F16][seed as usize % 4];
    let sizes = [graph.dim("batch", 3)?, graph.dim("length", rng.random_range(1..500))?];
    let mut grower = Grower { graph, rng, dtype, sizes, values: Vec::new() };
    let mut shape =
        vec![sizes[0], sizes[1], (*[4, 8, 12, 19, 32].choose(&mut grower.rng).unwrap()).into()];
    if grower.rng.random() {
        shape.insert(1, 2.into());
    }
    grower.values.push(graph.input("x", dtype, shape)?);
    (0..grower.rng.random_range(3..14)).for_each(|_| grower.grow());
    let last = grower.values[grower.values.len() - 1];
    Ok([last]
        .into_iter()
        .chain((0..grower.rng.random_range(0..3)).map(|_| grower.pick()))
        .collect())
}

#[test]
fn random_graphs_agree_with_the_evaluator() {
    let asked = std::env::var("ATTN_FUSION_SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("a range such as 0..500");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut failures, mut seen) = (Vec::new(), BTreeSet::new());
    for engine in engines() {
        // Each kernel of a GPU takes a compiler's time.
        let is_cpu = engine.backend().name() == "cpu";
        for seed in asked.clone().unwrap_or(0..if is_cpu { 300 } else { 8 }) {
            let graph = Graph::new();
            let outputs = random_graph(&graph, seed).unwrap();
            for engine in [engine.clone(), engine.clone().unfused()] {
                let compiled = engine.compile(&graph, &outputs);
                let mut compiled = compiled.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                seen.extend(patterns(&compiled));
                let sizes = [[3, 9], [1, 1], [2, 8]][seed as usize % 3];
                let inputs = random_inputs(&compiled, &sizes, seed, seed % 5 < 2);
                let outcome = agree(&engine, &mut compiled, &outputs, &inputs);
                failures.extend(outcome.err().map(|failure| (seed, failure)));
            }
        }
        let wanted = ["attention", "layer_norm", "linear", "rms_norm", "rope", "softmax", "swiglu"];
        assert!(
            !is_cpu || asked.is_some() || wanted.iter().all(|&name| seen.contains(name)),
            "{seen:?}"
        );
    }
    let seeds: Vec<u64> = failures.iter().map(|failure| failure.0).collect();
    let shortest = failures.iter().min_by_key(|failure| failure.1.len());
    assert!(
        shortest.is_none(),
        "seeds {seeds:?} fail; {} thus:\n{}",
        shortest.unwrap().0,
        shortest.unwrap().1
    );
}
