//! The translations of docs/from-pytorch.md give the results that pytorch.py saved from PyTorch.

use std::collections::HashMap;

use attn_kit::candle::{Attention, Forward};
use attn_kit::expr::Table;
use attn_kit::masks::from_expr;
use candle_core::{Device, Result, Tensor, Var};

use crate::support::assert_close;

fn saved() -> Result<HashMap<String, Tensor>> {
    candle_core::safetensors::load_buffer(include_bytes!("pytorch.safetensors"), &Device::Cpu)
}

#[test]
fn scaled_dot_product_attention() -> Result<()> {
    let saved = saved()?;
    let run =
        |attention: Attention, q: &str| attention.forward(&saved[q], &saved["k"], &saved["v"]);
    let new = Attention::new;
    assert_close(&run(new(), "q")?, &saved["plain"]);
    assert_close(&run(new().causal().q_offset(0), "q")?, &saved["is_causal"]);
    assert_close(&run(new().causal(), "q")?, &saved["lower_right"]);
    assert_close(&run(new().mask_tensor(&saved["keep"]).scale(0.1), "wide_q")?, &saved["grouped"]);
    assert_close(&run(new().bias(&saved["least"]), "q")?, &saved["padded_by_least"]);

    let bias = Var::from_tensor(&saved["bias"])?;
    let biased = run(new().bias(bias.as_tensor()), "q")?;
    assert_close(&biased, &saved["biased"]);
    assert_close(biased.sqr()?.sum_all()?.backward()?.get(&bias).unwrap(), &saved["d_bias"]);
    Ok(())
}

#[test]
fn multihead_attention() -> Result<()> {
    let saved = saved()?;
    let [q, k, v] = ["q", "k", "v"].map(|name| &saved[name]);
    let hidden = saved["hidden"].reshape((q.dim(0)?, q.dim(1)?, q.dim(2)?, ()))?;
    let attention =
        Attention::new().key_padding(saved["padding"].eq(0)?).mask_tensor(hidden.eq(0)?);
    assert_close(&attention.forward(q, k, v)?, &saved["multihead"]);
    Ok(())
}

#[test]
fn flex_attention() -> Result<()> {
    let saved = saved()?;
    let [q, k, v] = ["q", "k", "v"].map(|name| &saved[name]);
    let slopes = Table::new([0.5_f32, 0.25]);
    let (out, lse) = Attention::new()
        .q_offset(0)
        .score(|s, at| s - slopes.at(at.head()) * (at.q() - at.kv()).to_f32())
        .mask(from_expr(|at| at.kv().le(at.q()) & (at.q() / 4 - at.kv() / 4).lt(2)))
        .forward_with_lse(q, k, v)?;
    assert_close(&out, &saved["flex"]);
    assert_close(&lse, &saved["flex_lse"]);

    let signed = Attention::new().score(|s, at| {
        let distance = at.row() - at.kv();
        (s + (distance / 4 * at.batch()).to_f32()).when((distance % 3).eq(1), s)
    });
    assert_close(&signed.forward(q, k, v)?, &saved["flex_signed"]);
    Ok(())
}
