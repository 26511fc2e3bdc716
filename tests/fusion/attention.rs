//! Written-out attention becomes one call of the attention kernels.

use attn_kit::DType;
use attn_kit::fusion::{Graph, Result, Value};

use crate::formulas::{attention, causal, repeat_heads};
use crate::support::{checked, cpu, engines, patterns};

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
    Ok(compiled.explain_with_source()?.groups.remove(0).source.unwrap())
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
        let refusal = &explanation.refusals[0];
        assert!(refusal.pattern == "attention" && refusal.reason.contains(reason), "{explanation}");
    }
    Ok(())
}
