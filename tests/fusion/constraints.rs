//! What keeps operations apart, users' own patterns, and what is reported.

use std::sync::Arc;

use attn_kit::backend::fusion::{FusionBackend, Job, PreparedJob};
use attn_kit::backend::{Prepared, Problem};
use attn_kit::fusion::{Error, Graph, Pattern, Rates, Result, Value};
use attn_kit::{AttentionBackend, DType, Features, Hints, View};

use crate::formulas::{linear, project};
use crate::support::{call, checked, cpu, patterns, random_inputs, steady};

fn rows(graph: &Graph) -> Result<Value<'_>> {
    graph.input("x", DType::F32, (graph.dim("rows", 1000)?, 16))
}

fn mish(x: Value<'_>) -> Result<Value<'_>> {
    x * (x.exp()? + 1.0)?.log()?.tanh()?
}

#[test]
fn a_group_never_closes_a_cycle() -> Result<()> {
    let graph = Graph::new();
    let a = rows(&graph)?.tanh()?;
    let compiled = checked(&cpu(), &graph, &[(project(a, 16)?.softmax(-1)? + a)?], &[&[3]]);
    assert_eq!(patterns(&compiled), ["elementwise", "matmul", "softmax"]);
    assert!(compiled.explain().to_string().contains("#1 tanh stays out: the kernel of"));
    Ok(())
}

#[test]
fn the_cost_model_declines_to_compute_a_small_value_many_times() -> Result<()> {
    let graph = Graph::new();
    let y = (rows(&graph)? * graph.input("gain", DType::F32, [16])?.exp()?)?;
    let compile = |launch_seconds| {
        checked(
            &cpu().rates(Rates::new(2e10, 1e11, launch_seconds).unwrap()),
            &graph,
            &[y],
            &[&[3]],
        )
    };
    assert_eq!(patterns(&compile(1e-3)).len(), 1);
    assert!(compile(1e-6).explain().refusals()[0].reason().contains("would lose"));
    Ok(())
}

#[test]
fn limits_split_kernels_and_buffers_are_used_again() -> Result<()> {
    let graph = Graph::new();
    let y = (0..40).try_fold(rows(&graph)?, |x, _| x.tanh())?;
    let explanation = checked(&cpu().max_operations(4), &graph, &[y], &[&[3]]).explain();
    assert_eq!((explanation.groups().len(), explanation.buffers()), (10, 2));
    assert!(explanation.refusals()[0].reason().contains("pass 4 operations"));

    let engine = cpu().max_operations(4).max_memory(2 * 3 * 16 * 4);
    let mut compiled = checked(&engine, &graph, &[y], &[&[3]]);
    let larger = random_inputs(&compiled, &[4], 0, false);
    let refusal = call(&engine, &mut compiled, &larger).unwrap_err();
    assert!(matches!(refusal, Error::Api(attn_kit::Error::LimitExceeded { value: 512, .. })));

    let sum = (0..40).try_fold(y, |sum, _| sum + graph.input("term", DType::F32, y.dims())?)?;
    assert!(
        checked(&cpu(), &graph, &[sum], &[&[3]]).explain().to_string().contains("pass 16 tensors")
    );
    Ok(())
}

#[test]
fn ten_thousand_nodes_compile_and_run_on_a_small_stack() {
    let work = || {
        let graph = Graph::new();
        let mut y = rows(&graph)?;
        for layer in 0..2000 {
            y = (y.tanh()? * 0.5)?.add(y)?.neg()?;
            if layer % 50 == 0 {
                y = y.softmax(-1)?;
            }
        }
        let compiled = checked(&cpu(), &graph, &[y], &[&[1]]);
        Ok::<_, Error>(compiled.explain().groups().len())
    };
    let kernels = std::thread::Builder::new().stack_size(512 << 10).spawn(work).unwrap();
    assert!((40..200).contains(&kernels.join().unwrap().unwrap()));
}

#[test]
fn each_piece_of_a_long_cat_is_credited_with_its_own_bytes() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [3, 5])?;
    let pieces = (2..300).map(|factor| x * f64::from(factor)).collect::<Result<Vec<_>>>()?;
    let explanation = checked(&cpu(), &graph, &[Value::cat(&pieces, 1)?], &[&[]]).explain();
    let saved = explanation.groups().iter().map(|group| group.bytes_saved());
    assert!(saved.eq([2 * 3 * 5 * 4; 298]), "{explanation}");
    Ok(())
}

#[test]
fn a_users_pattern_is_one_kernel_unless_a_constraint_fails() -> Result<()> {
    let pattern = Pattern::new("mish", &[&[8]], |x| mish(x[0]))?
        .require("f32 only", |found| found.dtype(0) == DType::F32);
    let engine = cpu().pattern(pattern);
    let graph = Graph::new();
    let x = linear(rows(&graph)?, 8)?;
    let soft = (1.0 + x.exp()?)?.log()?;
    let respelled = (soft.tanh()? * x)?;
    assert_eq!(patterns(&checked(&engine, &graph, &[respelled], &[&[3]])), ["linear", "mish"]);

    let narrow = mish(graph.input("half", DType::F16, [4])?)?;
    let other = (x * (x.exp()? + 2.0)?.log()?.tanh()?)?;
    for (outputs, reason) in
        [(vec![respelled, soft], "is needed elsewhere"), (vec![narrow, other], "f32 only")]
    {
        let compiled = checked(&engine, &graph, &outputs, &[&[3]]);
        assert!(!patterns(&compiled).contains(&"mish".into()));
        assert!(compiled.explain().to_string().contains(reason), "{}", compiled.explain());
    }
    Ok(())
}

#[test]
fn of_two_overlapping_patterns_the_one_that_saves_more_wins() -> Result<()> {
    let softplus = Pattern::new("softplus", &[&[8]], |x| (x[0].exp()? + 1.0)?.log())?;
    let engine = cpu().pattern(softplus).pattern(Pattern::new("mish", &[&[8]], |x| mish(x[0]))?);
    let graph = Graph::new();
    let compiled = checked(&engine, &graph, &[mish(rows(&graph)?)?], &[&[3]]);
    assert_eq!(patterns(&compiled), ["mish"]);
    assert!(compiled.explain().refusals()[0].reason().contains("overlaps a match of mish"));
    Ok(())
}

#[test]
fn a_pattern_can_replace_its_match() -> Result<()> {
    let chained =
        Pattern::new("chained", &[&[2, 3], &[3, 4], &[4, 5]], |x| x[0].matmul(x[1])?.matmul(x[2]))?;
    let graph = Graph::new();
    let matrix = |shape| graph.input("matrix", DType::F32, shape);
    let y = rows(&graph)?.matmul(matrix([16, 64])?)?.matmul(matrix([64, 2])?)?;
    let engine = cpu().pattern(chained.clone().replace_with(|x| x[0].matmul(x[1].matmul(x[2])?)));
    let explanation = checked(&engine, &graph, &[y], &[&[3]]).explain();
    assert!(explanation.groups()[0].outputs()[0].ends_with("f32[16, 2]"), "{explanation}");
    assert_eq!(explanation.replacements().next().unwrap().0, "chained");

    let wrong = cpu().pattern(chained.replace_with(|x| Ok(x[0]))).compile(&graph, &[y]);
    assert!(wrong.unwrap_err().to_string().contains("gives f32[rows, 16]"));
    Ok(())
}

#[test]
fn savings_are_explained_drawn_and_totalled() -> Result<()> {
    let (graph, engine) = (Graph::new(), cpu());
    let x = graph.input("a \"quoted\" name", DType::F32, (graph.dim("rows", 1000)?, 16))?;
    let compiled = checked(&engine, &graph, &[x.exp()?.tanh()?.abs()?], &[&[2], &[3], &[2]]);
    let explanation = compiled.explain();
    let group = &explanation.groups()[0];
    assert_eq!(group.nodes(), ["#1 exp", "#2 tanh", "#3 abs"]);
    assert_eq!((group.launches_saved(), group.bytes_saved()), (2, 4 * 1000 * 16 * 4));
    let drawing = explanation.graphviz();
    assert!(drawing.contains("value0 -> kernel0;") && drawing.contains(r#"a \"quoted\" name"#));

    let totals = engine.totals();
    let (name, counts) = totals.patterns().next().unwrap();
    assert_eq!(
        (name, counts.matches(), counts.launches(), counts.launches_saved()),
        ("elementwise", 1, 3, 6)
    );
    assert_eq!((counts.bytes_saved(), totals.plans(), totals.kernels()), (4 * 7 * 16 * 4, 2, 1));
    Ok(())
}

#[test]
fn a_copied_input_counts_towards_the_memory_limit() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows", 4)?, 3))?;
    let y = x.flatten_from(0)?.narrow(0, 1, 7)?.abs()?;
    let mut compiled = cpu().max_memory(5 * 3 * 4).compile(&graph, &[y])?;
    let values: Vec<f32> = (0..18_u8).map(f32::from).collect();
    let transposed =
        |rows: usize| View::from_slice(&values[..3 * rows], &[3, rows])?.transpose(0, 1);
    // The plans share one copy, which grows and is then larger than it need be.
    for rows in [4, 5, 4] {
        let got = compiled.call(&[transposed(rows)?])?[0].to_f32().wait()?;
        assert_eq!(got, (1..8).map(|at| values[at % 3 * rows + at / 3]).collect::<Vec<_>>());
    }
    let refusal = compiled.call(&[transposed(6)?]).unwrap_err();
    assert!(matches!(refusal, Error::Api(attn_kit::Error::LimitExceeded { value: 72, .. })));
    compiled.call(&[View::from_slice(&values, &[6, 3])?])?;
    Ok(())
}

/// The CPU, with a product that adds a bias and nothing else.
struct BiasOnly(Arc<dyn AttentionBackend>);

impl AttentionBackend for BiasOnly {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn device(&self) -> String {
        self.0.device()
    }

    fn features(&self) -> Features {
        self.0.features()
    }

    fn plan(&self, problem: &Problem, hints: &Hints) -> attn_kit::Result<Prepared> {
        self.0.plan(problem, hints)
    }

    fn fusion(&self) -> Option<&dyn FusionBackend> {
        Some(self)
    }
}

impl FusionBackend for BiasOnly {
    fn plan(&self, job: &Job) -> attn_kit::Result<PreparedJob> {
        assert!(job.factors().is_none() || self.fuses_epilogue(job), "{job:?}");
        self.0.fusion().unwrap().plan(job)
    }

    fn fuses_epilogue(&self, job: &Job) -> bool {
        job.linear().is_some_and(|linear| linear.addend.is_none())
    }
}

#[test]
fn an_epilogue_must_suit_the_backend_beyond_a_typical_size_of_one() -> Result<()> {
    let engine = steady(Arc::new(BiasOnly(cpu().backend().clone())));
    let graph = Graph::new();
    let batch = graph.dim("batch", 1)?;
    let x = graph.input("x", DType::F32, (batch, 5, 8))?;
    let shifted = (project(x, 4)? + graph.input("time", DType::F32, (batch, 1, 4))?)?;
    for (y, kernels) in [(shifted, 2), (linear(x, 4)?, 1)] {
        assert_eq!(patterns(&checked(&engine, &graph, &[y], &[&[2]])).len(), kernels);
    }
    Ok(())
}
