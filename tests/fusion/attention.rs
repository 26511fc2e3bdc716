//! Written-out attention becomes one call of the attention kernels.

use attn_kit::DType;
use attn_kit::fusion::{Graph, Result, Value};

use crate::formulas::{attention, causal, repeat_heads};
use crate::support::{agree, checked, cpu, engines, patterns, random_inputs};

type Change = for<'g> fn(Value<'g>) -> Result<Value<'g>>;

const HIDDEN: f64 = f64::NEG_INFINITY;

fn heads(graph: &Graph, kv_heads: usize) -> Result<[Value<'_>; 3]> {
    let (batch, length) = (graph.dim("batch", 2)?, graph.dim("length", 64)?);
    let input =
        |name, heads| graph.input(name, DType::F32, (batch, length, heads, 8))?.transpose(1, 2);
    Ok([input("q", 4)?, input("k", kv_heads)?, input("v", kv_heads)?])
}

/// Key less row.
fn distance(scores: Value<'_>) -> Result<Value<'_>> {
    let positions = scores.graph().arange(scores.dim(-1)?)?;
    positions - positions.unsqueeze(1)?
}

/// What the CPU's one kernel was told.
fn described(graph: &Graph, y: Value<'_>, sizes: &[&[usize]]) -> Result<String> {
    let compiled = checked(&cpu(), graph, &[y], sizes);
    assert_eq!(patterns(&compiled), ["attention"], "{}", compiled.explain());
    Ok(compiled.explain_with_source()?.groups()[0].source().unwrap().into())
}

#[test]
fn every_spelling_of_a_band_skips_tiles() -> Result<()> {
    let spellings: [(&str, Change); 6] = [
        ("key - row <= 0", causal),
        ("key - row <= 0", |s| s.masked_fill(distance(s)?.gt(0.0)?, HIDDEN)),
        ("key - row <= 0", |s| s + s.graph().tril2(s.dim(-1)?, DType::F32)?.log()?),
        ("key - row <= 0", |s| s + ((1.0 - s.graph().tril2(s.dim(-1)?, DType::F32)?)? * -1e9)?),
        ("-3 <= key - row <= 3", |s| distance(s)?.abs()?.le(3.0)?.where_cond(s, HIDDEN)),
        ("-2 <= key - row <= 0", |s| {
            s.masked_fill(distance(s)?.gt(0.0)?.or(distance(s)?.lt(-2.0)?)?, HIDDEN)
        }),
    ];
    for (band, spelling) in spellings {
        let graph = Graph::new();
        let text = described(&graph, attention(heads(&graph, 4)?, spelling)?, &[&[2, 9], &[1, 1]])?;
        assert!(text.ends_with(band), "{text}");
    }
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [5, 8])?;
    let mask: Vec<f32> = (0..25).map(|at| if at % 5 > at / 5 { f32::MIN } else { 0.0 }).collect();
    let y = attention([x; 3], |s| s + graph.constant(&mask, &[5, 5])?)?;
    assert!(described(&graph, y, &[&[]])?.ends_with("key - row <= 0"));
    Ok(())
}

#[test]
fn a_finite_fill_is_no_mask_where_a_row_would_keep_nothing() -> Result<()> {
    let graph = Graph::new();
    let y = attention(heads(&graph, 4)?, |s| s.masked_fill(distance(s)?.ge(0.0)?, -1e9))?;
    assert!(!described(&graph, y, &[&[1, 6]])?.contains("band"));
    Ok(())
}

#[test]
fn repeated_heads_become_grouped_ones() -> Result<()> {
    let by_cat: Change = |x| Value::cat(&[x, x], 2)?.reshape((x.dim(0)?, 4, x.dim(2)?, 8));
    for (kv_heads, repeat) in
        [(2, by_cat), (2, |x| repeat_heads(x, 2)), (1, |x| repeat_heads(x, 4)), (1, |x| Ok(x))]
    {
        let graph = Graph::new();
        let [q, k, v] = heads(&graph, kv_heads)?;
        let y = attention([q, repeat(k)?, repeat(v)?], causal)?;
        let text = described(&graph, y.transpose(1, 2)?.flatten_from(2)?, &[&[2, 9]])?;
        assert!(text.contains(&format!("4 query heads over {kv_heads}")), "{text}");
    }
    Ok(())
}

#[test]
fn any_chain_is_the_score_expression() -> Result<()> {
    for engine in engines() {
        let graph = Graph::new();
        let qkv @ [q, ..] = heads(&graph, 4)?;
        let slopes = graph.input("slopes", DType::F32, [4, 1, 1])?;
        let is_kept = graph.input("kept", DType::Bool, (q.dim(0)?, 1, 1, q.dim(2)?))?;
        let y = attention(qkv, |s| {
            let capped = ((s / 3.0)?.tanh()? * 3.0)?.gelu_erf()?;
            let s = (capped - (distance(s)?.abs()?.to_dtype(DType::F32)? * slopes)?)?;
            is_kept.or(distance(s)?.eq(0.0)?)?.where_cond(s, HIDDEN)
        })?;
        let compiled = checked(&engine, &graph, &[y], &[&[2, 9]]);
        assert_eq!(patterns(&compiled), ["attention"], "{}", compiled.explain());
    }
    Ok(())
}

#[test]
fn dropout_keeps_its_pattern_when_it_is_fused() -> Result<()> {
    let graph = Graph::new();
    let [q, k, v] = heads(&graph, 4)?;
    let y = q.matmul(k.t()?)?.softmax(-1)?.dropout(0.3, 11)?.matmul(v)?;
    described(&graph, y, &[&[2, 9]])?;
    checked(&cpu().unfused(), &graph, &[y], &[&[2, 9]]);
    Ok(())
}

#[test]
fn a_near_match_says_why_and_still_runs() -> Result<()> {
    let graph = Graph::new();
    let [q, k, v] = heads(&graph, 4)?;
    let scores = q.matmul(k.t()?)?;
    let weights = scores.softmax(-1)?;
    let wide = graph.input("wide", DType::F32, [3, 600])?;
    let cases = [
        (vec![weights.matmul(v)?, weights], "is needed elsewhere"),
        (vec![scores.softmax(-2)?.matmul(v)?], "not along the keys"),
        (vec![attention([wide; 3], Ok)?], "backend `cpu` does not support"),
    ];
    for (outputs, reason) in cases {
        let explanation = checked(&cpu(), &graph, &outputs, &[&[1, 5]]).explain();
        let refusal = &explanation.refusals()[0];
        assert!(
            refusal.pattern() == "attention" && refusal.reason().contains(reason),
            "{explanation}"
        );
    }
    Ok(())
}

#[test]
fn a_mask_before_the_scale_skips_tiles() -> Result<()> {
    let spellings: [Change; 3] = [
        |s| causal(s)? / 2.83,
        |s| (s + s.graph().tril2(s.dim(-1)?, DType::F32)?.log()?)? * 0.3,
        |s| s.masked_fill(distance(s)?.gt(0.0)?, -1e20)? / 2.83,
    ];
    for spelling in spellings {
        let graph = Graph::new();
        let [q, k, v] = heads(&graph, 4)?;
        let y = spelling(q.matmul(k.t()?)?)?.softmax(-1)?.matmul(v)?;
        // Nothing follows the band, so the factor is the kernel's own scale.
        let text = described(&graph, y, &[&[2, 9]])?;
        assert!(text.ends_with("key - row <= 0"), "{text}");
    }
    let others: [(bool, Change); 3] = [
        (true, |s| (causal(s)? + distance(s)?.to_dtype(DType::F32)?)? * 0.3),
        (false, |s| s.masked_fill(distance(s)?.gt(0.0)?, -1e9)? * 1e-9),
        (false, |s| s.masked_fill(distance(s)?.gt(0.0)?, -1e9)? * -2.0),
    ];
    for (has_band, change) in others {
        let graph = Graph::new();
        let text = described(&graph, attention(heads(&graph, 4)?, change)?, &[&[2, 9]])?;
        assert_eq!(text.contains("band"), has_band, "{text}");
    }
    Ok(())
}

#[test]
fn a_side_input_is_rounded_by_its_cast() -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let graph = Graph::new();
        let qkv @ [q, ..] = heads(&graph, 4)?;
        let bias = graph.input("bias", DType::F32, (q.dim(2)?, q.dim(2)?))?;
        let bias = ((bias + 1000.0)?.to_dtype(dtype)?.to_dtype(DType::F32)? - 1000.0)?;
        let y = attention(qkv, |s| causal((s + bias)?))?;
        let compiled = checked(&cpu(), &graph, &[y], &[&[2, 9]]);
        assert_eq!(patterns(&compiled), ["elementwise", "attention"], "{}", compiled.explain());

        // A choice of two numbers is rounded inside the kernel, and may still be a mask.
        for (fill, has_band) in [(-1.2345, false), (-1e9, true)] {
            let graph = Graph::new();
            let y = attention(heads(&graph, 4)?, |s| {
                let mask = ((1.0 - s.graph().tril2(s.dim(-1)?, DType::F32)?)? * fill)?;
                s + mask.to_dtype(dtype)?.to_dtype(DType::F32)?
            })?;
            assert_eq!(described(&graph, y, &[&[2, 9]])?.contains("band"), has_band);
        }
    }
    Ok(())
}

#[test]
fn a_comparison_with_nan_hides_no_key() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [4, 8])?;
    let is_low = graph.input("level", DType::F32, [4, 4])?.lt(-1.0)?.to_dtype(DType::I32)?;
    let y = attention([x; 3], |s| s.masked_fill(is_low, HIDDEN))?;
    let mut compiled = cpu().compile(&graph, &[y])?;
    assert_eq!(patterns(&compiled), ["attention"]);
    let mut inputs = random_inputs(&compiled, &[], 1, false);
    inputs[1].values = [f64::NAN, 0.0, -2.0, f64::NAN].repeat(4);
    agree(&cpu(), &mut compiled, &[y], &inputs).unwrap();
    Ok(())
}

#[test]
fn a_variable_head_size_may_pass_the_backends_limit() -> Result<()> {
    let graph = Graph::new();
    let fixed = graph.input("fixed", DType::F32, [4, 8])?;
    let x = graph.input("x", DType::F32, (4, graph.dim("features", 8)?))?;
    for (q, v) in [(x, fixed), (fixed, x)] {
        let y = (q.matmul(q.t()?)? / 100.0)?.softmax(-1)?.matmul(v)?;
        let explanation = checked(&cpu(), &graph, &[y], &[&[600]]).explain();
        assert!(
            explanation.refusals()[0].reason().contains("head size is variable"),
            "{explanation}"
        );
    }
    Ok(())
}

#[test]
fn dividing_by_the_sum_after_the_second_product_is_attention_too() -> Result<()> {
    let graph = Graph::new();
    let [q, k, v] = heads(&graph, 4)?;
    let scores = causal(q.matmul(k.t()?)?)?;
    let powers = (scores - scores.max_keepdim(-1)?)?.exp()?;
    let y = (powers.matmul(v)? * powers.sum(-1)?.unsqueeze(-1)?.recip()?)?;
    assert!(described(&graph, y, &[&[2, 9], &[1, 1]])?.ends_with("key - row <= 0"));

    // With as many keys as features, sums that lie along the features fit too.
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [8, 8])?;
    let powers = x.matmul(x.t()?)?.exp()?;
    let y = (powers.matmul(x)? / powers.sum(-1)?)?;
    assert!(!patterns(&checked(&cpu(), &graph, &[y], &[&[]])).contains(&"attention".into()));
    Ok(())
}
