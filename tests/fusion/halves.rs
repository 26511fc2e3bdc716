//! The CPU's shortcuts for 16-bit types and for RoPE change no result.

use attn_kit::fusion::{Graph, Result, Value};
use attn_kit::{DType, View, bf16, f16};

use crate::formulas::*;
use crate::support::{checked, cpu};

type Formula = for<'g> fn(Value<'g>) -> Result<Value<'g>>;

#[test]
fn a_nan_stays_one_in_bf16_whatever_its_bits() -> Result<()> {
    let words = [0x7f80_0001, 0x7fff_ffff, 0xffff_ffff, 0xff80_8000].map(f32::from_bits).repeat(25);
    let halves = [0x7c01, 0x7fff, 0xffff, 0xfe00].map(f16::from_bits).repeat(25);
    let brains = [0x7f81, 0x7fff, 0xffff, 0xffc0].map(bf16::from_bits).repeat(25);
    let ones = [bf16::ONE; 100];
    let formulas: [Formula; 5] = [
        |x| Ok(x),
        |x| x.maximum(0.5),
        |x| x.softmax(-1),
        |x| x - x.max_keepdim(-1)?,
        |x| x.gelu_erf()?.to_dtype(DType::BF16)? * 3.0,
    ];
    let check = |input: View<'_>, formula: Formula| {
        let graph = Graph::new();
        let y = formula(graph.input("x", input.layout().dtype(), [100])?)?.to_dtype(DType::BF16)?;
        let got = cpu().compile(&graph, &[y])?.call(&[input])?[0].to_f32().wait()?;
        assert!(got.iter().all(|y| y.is_nan()), "{y:?} of {:?}: {got:?}", input.layout());
        Ok(())
    };
    for formula in formulas {
        check(View::from_slice(&words, &[100])?, formula)?;
        check(View::from_slice(&halves, &[100])?, formula)?;
        check(View::from_slice(&brains, &[100])?, formula)?;
    }
    check(View::from_slice(&ones, &[100])?, |x| x + f64::from_bits(u64::MAX))
}

/// RoPE's operations, but the second half has a sine of its own.
fn skewed_rope(x: Value<'_>) -> Result<Value<'_>> {
    let halves = x.reshape((x.dim(0)?, x.dim(1)?, x.dim(2)?, 2, 96))?.chunk(2, -2)?;
    let (a, b) = (halves[0].squeeze(-2)?, halves[1].squeeze(-2)?);
    let table = |name| x.graph().input(name, x.dtype(), (x.dim(-2)?, 96));
    let (cos, sin, other) = (table("cos")?, table("sin")?, table("other")?);
    let turned = [((a * cos)? - (b * sin)?)?, ((b * cos)? + (a * other)?)?];
    Value::stack(&turned, -2)?.reshape(x.dims())
}

#[test]
fn rows_long_enough_for_the_compiled_loops_are_right() -> Result<()> {
    let formulas: [Formula; 6] = [
        rope_by_rotation,
        |x| rope(x, false),
        |x| rope(x, true),
        skewed_rope,
        |x| rms_norm(x, 1e-6),
        |x| {
            let weight = x.graph().input("weight", DType::F32, [192])?;
            (standardise(x.to_dtype(DType::F32)?, 1e-5)? * weight)?.to_dtype(x.dtype())
        },
    ];
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for formula in formulas {
            let graph = Graph::new();
            let y = formula(graph.input("x", dtype, [1, 2, 150, 192])?)?;
            checked(&cpu(), &graph, &[y], &[&[]]);
        }
    }
    Ok(())
}
