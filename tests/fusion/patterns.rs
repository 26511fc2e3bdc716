//! Each pattern becomes one kernel that is right at every size.

use attn_kit::DType;
use attn_kit::fusion::{Graph, Result, Value};

use crate::formulas::*;
use crate::support::{call, checked, cpu, engines, patterns, random_inputs};

type Formula = for<'g> fn(Value<'g>) -> Result<Value<'g>>;

fn residual(x: Value<'_>) -> Result<Value<'_>> {
    x + x.graph().input("residual", x.dtype(), x.dims())?
}

#[test]
fn each_pattern_is_one_kernel_for_all_sizes() -> Result<()> {
    let cases: [(&str, Formula); 13] = [
        ("elementwise", |x| (residual(x)?.tanh()? * per_feature(x, "gain")?)?.abs()?.sqrt()? - 1.0),
        ("swiglu", |x| x.chunk(2, -1).and_then(|halves| halves[0].silu()? * halves[1])),
        ("softmax", |x| x.softmax(-1)),
        ("softmax", |x| x.transpose(2, 3)?.softmax(-1)),
        ("layer_norm", |x| layer_norm(residual(x)?, 1e-5)),
        ("layer_norm", |x| {
            let mean = (x.sum(-1)? / 48.0)?.unsqueeze(-1)?;
            let variance = (x.sqr()?.mean_keepdim(-1)? - mean.sqr()?)?;
            (x - mean)? * (variance + 1e-5)?.sqrt()?.recip()?
        }),
        ("rms_norm", |x| rms_norm(residual(x)?, 1e-6)),
        ("group_norm", |x| group_norm(x, 2)),
        ("batch_norm", batch_norm),
        ("rope", rope_by_rotation),
        ("rope", |x| rope(x, false)),
        ("rope", |x| rope(x, true)),
        ("reduction", |x| x.sqr()?.mean(2)),
    ];
    for engine in engines() {
        for (index, (name, formula)) in cases.into_iter().enumerate() {
            let graph = Graph::new();
            let shape = (graph.dim("batch", 2)?, 4, graph.dim("length", 16)?, 48);
            let dtype = [DType::F32, DType::BF16, DType::F16][index % 3];
            let y = formula(graph.input("x", dtype, shape)?)?;
            let compiled = checked(&engine, &graph, &[y], &[&[2, 7], &[1, 1], &[1, 64]]);
            assert_eq!(patterns(&compiled), [name], "{}", compiled.explain());
        }
    }
    Ok(())
}

#[test]
fn products_take_their_epilogues() -> Result<()> {
    let cases: [(&[&str], Formula); 5] = [
        (&["linear"], |x| linear(x, 24)?.relu()),
        (&["linear"], |x| linear(x, 33)?.gelu_erf()),
        (&["linear"], |x| residual(linear(x, 8)?.silu()?)),
        (&["matmul", "swiglu"], |x| swiglu(x, 16)),
        (&["matmul", "layer_norm"], |x| layer_norm((linear(x, 40)? + x)?, 1e-5)),
    ];
    for engine in engines() {
        for (index, (names, formula)) in cases.into_iter().enumerate() {
            let graph = Graph::new();
            let shape = (graph.dim("batch", 2)?, graph.dim("length", 16)?, 40);
            let y = formula(graph.input("x", [DType::F32, DType::BF16][index % 2], shape)?)?;
            let compiled = checked(&engine, &graph, &[y], &[&[2, 7], &[1, 1], &[3, 32]]);
            let explanation = compiled.explain();
            let is_declined =
                explanation.refusals().iter().any(|r| r.reason().contains("no such epilogue"));
            assert!(is_declined || patterns(&compiled) == names, "{explanation}");
        }
    }
    Ok(())
}

#[test]
fn an_addend_for_each_batch_is_no_bias_where_the_typical_batch_is_one() -> Result<()> {
    for engine in engines() {
        let graph = Graph::new();
        let batch = graph.dim("batch", 1)?;
        let x = project(graph.input("x", DType::F32, (batch, 5, 8))?, 16)?;
        let y = (x + graph.input("time", DType::F32, (batch, 1, 16))?)?;
        checked(&engine, &graph, &[y], &[&[2]]);
    }
    Ok(())
}

#[test]
fn long_rows_and_large_products_cross_their_tiles() -> Result<()> {
    for engine in engines() {
        let graph = Graph::new();
        let long = graph.input("long", DType::F32, (2, graph.dim("length", 17_001)?))?;
        let image = graph.input("image", DType::F32, [1, 6, 60, 47])?;
        let tall = graph.input("tall", DType::F32, [61, 11])?;
        let deep = graph.input("deep", DType::F32, [7, 403])?;
        let columns = graph.input("columns", DType::F32, [403, 21])?;
        let outputs = [
            (long.softmax(-1)? * 1000.0)?,
            (long * 2.0)?,
            group_norm(image, 2)?,
            linear(tall, 200)?.relu()?,
            linear(deep, 19)?,
            deep.matmul(columns)?,
        ];
        checked(&engine, &graph, &outputs, &[&[17_001], &[1500]]);
    }
    Ok(())
}

#[test]
fn the_cpu_gives_the_same_bits_on_any_number_of_threads() -> Result<()> {
    // The threads decide how many tiles follow each other, and so which chains run together.
    let cases: [(Formula, [usize; 2]); 8] = [
        (|x| layer_norm(x, 1e-5), [1100, 992]),
        (|x| layer_norm(residual(x)?, 1e-5), [1100, 992]),
        (|x| x.softmax(-1), [1100, 1000]),
        (|x| (x.softmax(-1)? * 1000.0)?.tanh(), [1100, 1000]),
        (|x| layer_norm(residual(x)?, 1e-5), [1100, 1000]),
        (|x| rms_norm(x, 1e-6), [1100, 1000]),
        (|x| (x + per_feature(x, "bias")?)?.gelu_erf(), [100, 1000]),
        (|x| linear(x, 900)?.gelu_erf(), [130, 40]),
    ];
    let in_f32 = cases[2..].iter().map(|case| (DType::F32, case));
    for (dtype, &(formula, shape)) in
        in_f32.chain(cases[..3].iter().map(|case| (DType::BF16, case)))
    {
        let (engine, graph) = (cpu(), Graph::new());
        let y = formula(graph.input("x", dtype, shape)?)?;
        let mut compiled = checked(&engine, &graph, &[y], &[&[]]);
        let inputs = random_inputs(&compiled, &[], 1, false);
        let [one, three] = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| call(&engine, &mut compiled, &inputs)).unwrap()
        });
        assert!(one == three, "{}", compiled.explain());
    }
    Ok(())
}

#[test]
fn every_spelling_of_an_activation_is_one_step() -> Result<()> {
    let spellings: [(&str, Formula); 8] = [
        ("relu", |x| x.maximum(0.0)),
        ("silu", |x| x * x.sigmoid()?),
        ("silu", |x| x / (1.0 + x.neg()?.exp()?)?),
        ("silu", |x| (x * 0.5)? * ((x / 2.0)?.tanh()? + 1.0)?),
        ("gelu", |x| (x * 0.5)? * (1.0 + (x / 2_f64.sqrt())?.erf()?)?),
        ("gelu", |x| (x + (x * (x * 0.5_f64.sqrt())?.erf()?)?)? / 2.0),
        ("gelutanh", |x| {
            let inner = ((x + (0.044715 * x.powf(3.0)?)?)? * 0.797_884_560_8)?;
            (0.5 * x)? * (inner.tanh()? + 1.0)?
        }),
        // The "quick GELU" is close to GELU, but is another function.
        ("exp", |x| x * (x * 1.702)?.sigmoid()?),
    ];
    for (name, spelling) in spellings {
        let graph = Graph::new();
        let y = spelling((graph.input("x", DType::F32, [500])? * 8.0)?.add(0.5)?)?;
        let source = checked(&cpu(), &graph, &[y], &[&[]]).explain_with_source()?.to_string();
        assert!(source.contains(&format!("op_{name}_f32")), "{source}");
        assert!(name == "exp" || source.matches("op_").count() == 3, "{source}");
    }
    Ok(())
}

#[test]
fn a_residual_that_is_needed_again_is_written_by_its_norm() -> Result<()> {
    for engine in engines() {
        let graph = Graph::new();
        let sum = residual(graph.input("x", DType::F32, (graph.dim("rows", 64)?, 32))?)?;
        let compiled = checked(&engine, &graph, &[rms_norm(sum, 1e-6)?, sum], &[&[5]]);
        assert_eq!(patterns(&compiled), ["rms_norm"]);
        assert_eq!(compiled.explain().groups()[0].outputs().len(), 2);
    }
    Ok(())
}
