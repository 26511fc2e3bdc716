//! Samples that are short enough for valgrind and for emulators. `.ci/valgrind` runs them.

use attn_api::{Attention, DType, Hints, Layout, PageTables, Result, Tensors, View, ViewMut};
use attn_conformance::Suite;

use crate::{cpu, families};

#[test]
#[ignore = "the whole suite covers it"]
fn the_small_suite_passes() {
    let suite = Suite::new().small().threads(1).family(families()[0]);
    let report = suite.run(&cpu());
    println!("{report}");
    assert!(report.is_success() && report.passed() > 0);
}

/// A tensor of one value, whose allocation ends with its last element. Those that backends
/// allocate have some slack, in which a memory checker sees nothing.
fn tight(dtype: DType, shape: [usize; 4], value: f32) -> Result<(Vec<u8>, Layout)> {
    let (mut one, layout) = ([0_u32], Layout::new(dtype, &shape)?);
    let one = &mut bytemuck::cast_slice_mut(&mut one)[..dtype.size()];
    ViewMut::from_bytes(one, Layout::new(dtype, &[1])?)?.set([0; 4], value);
    Ok((one.repeat(layout.len()), layout))
}

/// Every register tile of both kinds of product, with keys and features left over.
#[test]
fn products_stay_inside_tensors_that_end_with_their_allocation() -> Result<()> {
    use DType::{BF16, F8E4M3, F16, F32, I8};
    let sizes = [1, 2, 3, 4, 13, 30].into_iter().flat_map(|rows| [(rows, 21), (rows, 80)]);
    let shapes: Vec<_> = sizes.zip([7, 18, 1, 33, 6].into_iter().cycle()).collect();
    let one = View::from_slice(&[1.0_f32], &[1])?;
    for (family, codes) in families()
        .into_iter()
        .flat_map(|family| [F32, F16, BF16, F8E4M3, I8].map(|codes| (family, codes)))
    {
        let dtype = if codes.size() == 1 { F32 } else { codes };
        let plain = Attention::new();
        let plain = if codes == dtype { plain } else { plain.kv_scales(one, one) };
        for &((rows, size), keys) in &shapes {
            let backwards: Vec<u32> = (0..keys as u32).rev().collect();
            let paged = plain.clone().paged(&PageTables::new(1, [backwards], &[keys])?);
            for (attention, shape) in [(&plain, [1, 1, keys, size]), (&paged, [keys, 1, 1, size])] {
                let (kv, kv_layout) = tight(codes, shape, 2.0)?;
                let (q, layout) = tight(dtype, [1, 1, rows, size], 0.0)?;
                let mut out = q.clone();
                let (q, kv) = (View::from_bytes(&q, layout)?, View::from_bytes(&kv, kv_layout)?);
                let planned = Tensors::new(q, kv, kv, ViewMut::from_bytes(&mut out, layout)?);
                let hints = Hints::new().with_family(family);
                let mut plan = attention.plan_with(&cpu(), planned, &hints)?;
                plan.run(
                    attention,
                    Tensors::new(q, kv, kv, ViewMut::from_bytes(&mut out, layout)?),
                )?;
                let wanted = tight(dtype, [1, 1, rows, size], 2.0)?.0;
                assert!(out == wanted, "{family}: {rows} rows against {codes}{shape:?}");
            }
        }
    }
    Ok(())
}
