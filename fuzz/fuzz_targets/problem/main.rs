//! Any description of a problem. One that is accepted, and is small or empty, runs both passes on
//! the CPU.

#![no_main]

mod buffer;
mod options;

use attn_kit::DType::*;
use attn_kit::backend::Problem;
use attn_kit::{Attention, Gradients, PageTables, Result, Tensors, registry};
use attn_kit_fuzz::Choices;

use buffer::Buffer;
use options::Sizes;

/// Multiplications past which a valid problem is only validated.
const MOST_WORK: usize = 1 << 20;

/// From 0 to about `total`.
fn bounds(choose: &mut Choices<'_>, sequences: usize, total: usize) -> Vec<usize> {
    let mut bounds = choose.list(sequences.saturating_sub(1), |choose| choose.below(total));
    bounds.extend([0, total]);
    bounds.sort_unstable();
    bounds.into_iter().map(|bound| choose.near(bound)).collect()
}

fn attend(choose: &mut Choices<'_>) -> Result<()> {
    let [sequences, kv_heads, group, rows, keys, size, value_size] =
        [3, 2, 3, 60, 200, 40, 40].map(|most| choose.size(most));
    let heads = kv_heads.wrapping_mul(group);
    let sizes = Sizes { sequences, heads, rows, keys };
    let mut attention = Attention::<Buffer>::new();

    let (mut q_batch, mut pool) = (sequences, [sequences, keys]);
    if choose.one_in(4) {
        (attention, q_batch) = (attention.ragged_queries(&bounds(choose, sequences, rows)), 1);
    }
    match choose.below(4) {
        2 => (attention, pool[0]) = (attention.ragged_keys(&bounds(choose, sequences, keys)), 1),
        3 => {
            pool = [choose.size(8), choose.size(70)];
            let table = |choose: &mut Choices<'_>| {
                let id = |choose: &mut Choices<'_>| {
                    let id = choose.below(pool[0]);
                    choose.near(id) as u32
                };
                choose.list(keys.div_ceil(pool[1].max(1)).min(8), id)
            };
            let tables = choose.list(sequences, table);
            let len = |table: &Vec<u32>| choose.near(keys.min(pool[1].wrapping_mul(table.len())));
            let lens: Vec<usize> = tables.iter().map(len).collect();
            attention = attention.paged(&PageTables::new(pool[1], &tables, &lens)?);
        }
        _ => {}
    }
    let dtype = choose.among(&[F32, F16, BF16, F8E4M3]);
    let kv_type = choose.among(&[dtype, dtype, dtype, dtype, I8, F8E4M3]);
    if kv_type != dtype {
        let shape = [pool[0], kv_heads, pool[1], 1].map(|n| if choose.one_in(4) { 1 } else { n });
        let scales = Buffer::new(choose, F32, &shape)?;
        attention = attention.kv_scales(&scales, &scales);
    } else if dtype == F8E4M3 && choose.one_in(2) {
        let [q, kv] = [heads, kv_heads].map(|heads| Buffer::new(choose, F32, &[heads]));
        let kv = kv?;
        attention = attention.input_scales(q?, &kv, &kv);
    }
    for _ in 0..choose.below(7) {
        attention = options::add_option(attention, choose, sizes)?;
    }

    let q = Buffer::new(choose, dtype, &[q_batch, heads, rows, size])?;
    let k = Buffer::new(choose, kv_type, &[pool[0], kv_heads, pool[1], size])?;
    let v = Buffer::new(choose, kv_type, &[pool[0], kv_heads, pool[1], value_size])?;
    let mut inputs = [q.view()?, k.view()?, v.view()?];
    if choose.one_in(8) {
        (attention, inputs[2]) = (attention.values_in_keys(), inputs[1].narrow(3, 0, value_size)?);
    }
    let shape = [q_batch, attention.output_heads(heads), rows, value_size];
    let mut out = Buffer::new(choose, if dtype == F8E4M3 { BF16 } else { dtype }, &shape)?;
    let mut lse = Buffer::new(choose, F32, &shape[..3])?;
    let options = attention.try_map(|_, tensor| tensor.view())?;
    macro_rules! tensors {
        () => {
            Tensors::new(inputs[0], inputs[1], inputs[2], out.view_mut()?).lse(lse.view_mut()?)
        };
    }

    let problem = Problem::new(&options, tensors!())?;
    let is_small = |elements: usize, factor: usize| elements.saturating_mul(factor) <= MOST_WORK;
    let results = q.layout().len().max(out.layout().len());
    if !is_small(results, problem.longest_kv_len().max(1)) {
        return Ok(());
    }
    let (cpu, hints) = (registry::named("cpu")?, options::hints(choose, sizes));
    let mut plan = options.plan_with(&cpu, tensors!(), &hints)?;
    if hints.capacity().is_some() {
        plan.update(&options, tensors!())?;
    }
    plan.run(&options, tensors!())?;

    if !choose.one_in(2) || !is_small(k.layout().len().max(v.layout().len()), 1) {
        return Ok(());
    }
    let (d_out, d_lse) = (out.like(choose)?, lse.like(choose)?);
    let [mut dq, mut dk, mut dv] = [q.like(choose)?, k.like(choose)?, v.like(choose)?];
    let mut others = Vec::new();
    for (index, (_, tensor)) in attention.tensors().enumerate() {
        if tensor.layout().dtype().is_float() && is_small(tensor.layout().len(), 1) {
            others.push((index, tensor.like(choose)?));
        }
    }
    others.truncate(choose.below(4));
    macro_rules! gradients {
        () => {{
            let results = [dq.view_mut()?, dk.view_mut()?, dv.view_mut()?];
            let mut all = Gradients::new(inputs, out.view()?, lse.view()?, d_out.view()?, results);
            for (index, gradient) in &mut others {
                all = all.d_tensor(&options, *index, gradient.view_mut()?);
            }
            all.d_lse(d_lse.view()?)
        }};
    }
    options.plan_backward_with(&cpu, gradients!(), &hints)?.run_backward(&options, gradients!())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let result = attend(&mut Choices::new(bytes));
    assert!(result.err().is_none_or(|error| !error.to_string().is_empty()));
});
