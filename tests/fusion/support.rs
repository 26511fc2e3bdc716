use std::io::{Write, stderr};
use std::sync::{Arc, LazyLock};

use attn_kit::fusion::{Compiled, Engine, Graph, Rates, Result, Value};
use attn_kit::{AttentionBackend, DType, Tensor, View, bf16, f16, registry};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// An engine for each backend that offers fusion here. The others are reported as skipped.
pub fn engines() -> Vec<Engine> {
    static BACKENDS: LazyLock<Vec<Arc<dyn AttentionBackend>>> = LazyLock::new(|| {
        if let Ok(name) = std::env::var("ATTN_FUSION_BACKEND") {
            return vec![registry::named(&name).unwrap()];
        }
        let open = |entry: &registry::Registration| {
            let engine = entry.open().map_err(Into::into).and_then(Engine::new);
            if let Err(reason) = &engine {
                assert!(
                    !attn_conformance::required_backends().iter().any(|name| name == entry.name()),
                    "{reason}"
                );
                // Directly, since the harness hides what a passing test prints.
                writeln!(stderr().lock(), "SKIPPED fusion on {}: {reason}", entry.name()).unwrap();
            }
            engine.ok().map(|engine| engine.backend().clone())
        };
        registry::all().into_iter().filter_map(open).collect()
    });
    BACKENDS.iter().cloned().map(steady).collect()
}

/// With fixed rates, so that the groups do not depend on the machine.
pub fn steady(backend: Arc<dyn AttentionBackend>) -> Engine {
    Engine::new(backend).unwrap().rates(Rates::new(2e10, 1e11, 2e-6).unwrap())
}

pub fn cpu() -> Engine {
    steady(registry::named("cpu").unwrap())
}

pub fn patterns(compiled: &Compiled) -> Vec<String> {
    compiled.explain().groups().iter().map(|group| group.pattern().to_owned()).collect()
}

/// One input's values, which its type holds exactly.
pub struct Data {
    dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
    /// Stored with its first and last axes swapped, after a gap.
    is_scattered: bool,
}

/// Random values for each input of a graph, at these variable sizes.
pub fn random_inputs(compiled: &Compiled, sizes: &[usize], seed: u64, scatters: bool) -> Vec<Data> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let data = |layout: attn_kit::Layout| {
        let dtype = layout.dtype();
        let mut value = || match (dtype, rng.random_range(-1.0..1.0_f32)) {
            (DType::F32, x) => x.into(),
            (DType::F16, x) => f16::from_f32(x).into(),
            (DType::BF16, x) => bf16::from_f32(x).into(),
            (DType::Bool, x) => (x > -0.5).into(),
            (_, x) => f64::from(x * 5.0 + 3.0).floor(),
        };
        let values = (0..layout.len()).map(|_| value()).collect();
        let is_scattered =
            scatters && dtype.is_float() && layout.shape().len() > 1 && rng.random_bool(0.3);
        Data { dtype, shape: layout.shape().into(), values, is_scattered }
    };
    compiled.input_layouts(sizes).unwrap().into_iter().map(data).collect()
}

impl Data {
    pub fn upload(&self, backend: &Arc<dyn AttentionBackend>) -> Tensor {
        let (mut values, mut shape): (Vec<f32>, _) =
            (self.values.iter().map(|&x| x as f32).collect(), self.shape.clone());
        if self.is_scattered {
            let (first, last) = (shape[0], shape[shape.len() - 1]);
            let middle = values.len() / (first * last);
            let mut stored = vec![f32::NAN; last * middle * (first + 1)];
            for (at, &value) in values.iter().enumerate() {
                stored[(at % last * middle + at / last % middle) * (first + 1)
                    + at / last / middle
                    + 1] = value;
            }
            (shape[0], shape[self.shape.len() - 1], values) = (last, first + 1, stored);
        }
        Tensor::from_f32(backend, self.dtype, &values, &shape).unwrap()
    }

    pub fn view<'a>(&self, tensor: &'a Tensor) -> View<'a> {
        if !self.is_scattered {
            return tensor.view();
        }
        tensor
            .view()
            .transpose(0, self.shape.len() - 1)
            .unwrap()
            .narrow(0, 1, self.shape[0])
            .unwrap()
    }
}

pub fn call(engine: &Engine, compiled: &mut Compiled, inputs: &[Data]) -> Result<Vec<Vec<f32>>> {
    let tensors: Vec<_> = inputs.iter().map(|data| data.upload(engine.backend())).collect();
    let views: Vec<_> =
        inputs.iter().zip(&tensors).map(|(data, tensor)| data.view(tensor)).collect();
    compiled.call(&views)?.iter().map(|output| Ok(output.to_f32().wait()?)).collect()
}

/// Calls a compiled graph, and compares it with the f64 evaluator. The bound is some roundings of
/// the narrowest input type, at the size of an output's largest element.
pub fn agree(
    engine: &Engine,
    compiled: &mut Compiled,
    outputs: &[Value<'_>],
    inputs: &[Data],
) -> Result<(), String> {
    let roundings = |data: &Data| match data.dtype {
        DType::BF16 => 12.0 / 512.0,
        DType::F16 => 12.0 / 4096.0,
        _ => 128.0 / f64::from(1 << 24),
    };
    let tolerance = inputs.iter().map(roundings).fold(1e-6, f64::max);
    let given: Vec<(&[f64], &[usize])> =
        inputs.iter().map(|x| (&x.values[..], &x.shape[..])).collect();
    let expected = outputs[0].graph().evaluate(&given, outputs).unwrap();
    let failure = |what: String, compiled: &Compiled| {
        let report = compiled.explain_with_source().unwrap_or_else(|_| compiled.explain());
        let shapes: Vec<_> = inputs.iter().map(|data| (&data.shape, data.is_scattered)).collect();
        format!("{}: {what}\ninputs {shapes:?}\n{report}", engine.backend().name())
    };
    let got =
        call(engine, compiled, inputs).map_err(|error| failure(error.to_string(), compiled))?;
    for ((got, expected), output) in got.iter().zip(&expected).zip(outputs) {
        assert_eq!(got.len(), expected.len());
        let bound = tolerance * expected.iter().fold(1.0, |largest, x| x.abs().max(largest));
        let is_close = |at: &usize| (f64::from(got[*at]) - expected[*at]).abs() <= bound;
        if let Some(at) = (0..got.len()).find(|at| !is_close(at)) {
            return Err(failure(
                format!("{output:?} has {} at {at}, not {}", got[at], expected[at]),
                compiled,
            ));
        }
    }
    Ok(())
}

/// Compiles a graph and checks it at each set of variable sizes. Only the first may add kernels.
pub fn checked(
    engine: &Engine,
    graph: &Graph,
    outputs: &[Value<'_>],
    sizes: &[&[usize]],
) -> Compiled {
    let mut compiled = engine.compile(graph, outputs).unwrap();
    let mut kernels = None;
    for sizes in sizes {
        let inputs = random_inputs(&compiled, sizes, 7, false);
        agree(engine, &mut compiled, outputs, &inputs)
            .unwrap_or_else(|failure| panic!("{failure}"));
        let count = engine.totals().kernels();
        assert_eq!(
            *kernels.get_or_insert(count),
            count,
            "new kernels at {sizes:?} on {engine:?}:\n{}",
            compiled.explain()
        );
    }
    compiled
}
