//! Mistakes in graphs and calls, and the edges of what is right.

use attn_kit::fusion::{Engine, Graph, Rates, Result, Value};
use attn_kit::{DType, Layout, View, ViewMut};

use crate::formulas::{attention, causal, layer_norm, linear};
use crate::support::{checked, cpu, engines};

fn assert_refused<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_mistake_in_a_graph_names_its_node() -> Result<()> {
    let graph = Graph::new();
    let rows = graph.dim("rows", 8)?;
    let (x, w) = (graph.input("x", DType::F32, (rows, 4))?, graph.input("w", DType::F16, [3, 5])?);
    let wide = w.to_dtype(DType::F32)?;
    assert_refused(
        x.matmul(wide),
        &["node #3 matmul", "#0 `x` (f32[rows, 4])", "#2 to_dtype (f32[3, 5])"],
    );
    assert_refused(x + wide, &["node #3 add", "do not broadcast"]);
    assert_refused(wide * w, &["node #3 mul", "types differ"]);
    assert_refused(x.reshape([8, 4]), &["reshape", "does not fill [8, 4]"]);
    assert_refused(x.squeeze(0), &["squeeze", "is not 1"]);
    assert_refused(x.sum(2), &["sum", "no axis 2"]);
    assert_refused(x.narrow(1, 3, 2), &["narrow", "leave axis 1"]);
    assert_refused(x.permute([0, 0]), &["permute"]);
    assert_refused(x.dropout(1.0, 0), &["dropout", "below 1"]);
    assert_refused(Value::cat(&[x, wide.narrow(1, 0, 4)?], 0), &["cat", "unlike sizes"]);
    assert_refused(x.expand((usize::MAX, rows, 4)), &["address space"]);
    assert_refused(x + Graph::new().scalar(1.0, DType::F32)?, &["another graph"]);
    assert_refused(cpu().compile(&graph, &[x.gt(0.0)?]), &["gt", "floats or i32s"]);
    graph.dim("unset", 1)?;
    assert_refused(cpu().compile(&graph, &[x]), &["no input sets `unset`"]);
    Ok(())
}

#[test]
fn a_mistake_in_a_call_names_its_tensor_and_writes_nothing() -> Result<()> {
    let graph = Graph::new();
    let length = graph.dim("length", 2)?;
    let (x, y) = (graph.input("x", DType::F32, [length])?, graph.input("y", DType::F32, [length])?);
    let table = graph.constant(&[10.0, 20.0, 30.0], &[3])?.narrow(0, 0, length)?;
    let mut compiled = cpu().compile(&graph, &[((x + y)? + table)?])?;
    let (values, mut out) = ([1.0_f32; 4], [0.0_f32; 4]);
    let first = |len| View::from_slice(&values[..len], &[len]).unwrap();
    let mut run = |inputs: &[View<'_>], len| {
        compiled.run(inputs, &mut [ViewMut::from_slice(&mut out[..len], &[len])?])
    };
    assert_refused(run(&[first(2)], 2), &["2 inputs", "given 1"]);
    assert_refused(
        run(&[first(2), first(3)], 2),
        &["input `y`", "f32[3]", "f32[length], here [2]"],
    );
    assert_refused(run(&[first(2), View::from_slice(&[1, 2], &[2])?], 2), &["input `y`", "i32[2]"]);
    assert_refused(run(&[first(2); 2], 3), &["output 0", "row-major f32[2]"]);
    assert_refused(run(&[first(4); 2], 4), &["node #3 narrow", "leave an axis of 3"]);
    let reversed = View::strided(&values, Layout::strided(DType::F32, &[2], &[-1], 1)?)?;
    assert_refused(run(&[reversed, first(2)], 2), &["input `x`", "negative stride"]);
    run(&[first(2); 2], 2)?;
    assert_eq!(out, [12.0, 22.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn an_empty_batch_or_length_gives_empty_outputs() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch", 2)?, graph.dim("length", 8)?, 8))?;
    let y = layer_norm(attention([linear(x, 8)?, x, x], causal)?, 1e-5)?;
    checked(&cpu(), &graph, &[y], &[&[2, 3], &[0, 3], &[2, 0]]);

    let mut pooled = cpu().compile(&graph, &[x.mean(1)?])?;
    let inputs = crate::support::random_inputs(&pooled, &[2, 0], 0, false);
    assert_refused(crate::support::call(&cpu(), &mut pooled, &inputs), &["mean", "empty axis"]);
    Ok(())
}

#[test]
fn an_output_may_be_an_input_a_view_a_number_or_another_output() -> Result<()> {
    for engine in engines() {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, (graph.dim("rows", 8)?, 3))?;
        let (y, size) = (x.exp()?, graph.size(x.dim(0)?)?);
        let outputs =
            [x, y, y, y.t()?, y.flatten_from(0)?, size, (graph.arange(x.dim(0)?)? - size)?];
        checked(&engine, &graph, &outputs, &[&[5]]);
    }
    Ok(())
}

#[test]
fn infinities_and_nans_pass_through() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [2, 3])?;
    let outputs = [x.relu()?, x.silu()?, x.gelu()?, x.gelu_erf()?, x.max(1)?, x.softmax(1)?];
    let values = [f32::NAN, f32::MAX, f32::MIN, f32::NEG_INFINITY, 0.0, 0.0];
    let got = cpu().compile(&graph, &outputs)?.call(&[View::from_slice(&values, &[2, 3])?])?;
    let got: Vec<Vec<f32>> = got.iter().map(|y| y.to_f32().wait().unwrap()).collect();
    assert!(got.iter().all(|y| y[0].is_nan()), "{got:?}");
    assert!(got[..4].iter().all(|y| y[1] == f32::MAX && y[2].abs() < 1e-7), "{got:?}");
    assert_eq!(got[5][3..], [0.0, 0.5, 0.5]);
    Ok(())
}

#[test]
fn rates_are_measured_unless_they_are_given() -> Result<()> {
    let graph = Graph::new();
    let y = graph.input("x", DType::F32, [4])?.exp()?;
    let engine = Engine::new(cpu().backend().clone())?;
    let [first, second] = [0; 2].map(|_| engine.compile(&graph, &[y]).unwrap().explain().rates());
    assert!(first == second && first != cpu().compile(&graph, &[y])?.explain().rates());
    assert!(Rates::new(1.0, f64::NAN, 1.0).is_err());
    Ok(())
}

#[test]
fn a_whole_quotient_is_whole_where_it_is_cut_or_compared() -> Result<()> {
    let graph = Graph::new();
    let x = graph.arange(2000)?.to_dtype(DType::F32)?;
    let divisors = (graph.arange(100)? + 1.0)?.to_dtype(DType::F32)?.unsqueeze(1)?;
    let outputs = [
        (x / 41.0)?.floor()?,
        ((x / 47.0)? - 1.0)?.reshape([2, 1000])?.to_dtype(DType::I32)?,
        (x / 55.0)?.ge(1.0)?.to_dtype(DType::F32)?,
        (x / divisors)?.floor()?,
    ];
    for engine in engines().into_iter().chain([cpu().unfused()]) {
        checked(&engine, &graph, &outputs, &[&[]]);
    }
    Ok(())
}
