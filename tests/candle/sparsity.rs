use attn_kit::approximate::Selection;
use attn_kit::candle::{Attention, Forward, Selector};
use candle_core::{DType, Device, Result, Var};

use crate::support::{assert_close, inputs};

#[test]
fn a_selection_acts_as_its_mask_in_both_passes() -> Result<()> {
    let [q, k, v] = inputs([1, 2, 1, 96, 96, 8], DType::F32, &Device::Cpu)?;
    let v = Var::from_tensor(&v)?;
    let results = |attention: Attention| -> Result<_> {
        let out = attention.forward(&q, &k, &v)?;
        let gradient = out.sqr()?.sum_all()?.backward()?.get(&v).unwrap().clone();
        Ok([out, gradient])
    };
    // A share of 0 leaves the first block and the diagonal.
    let least = attn_kit::masks::from_fn([96, 96], |row, key| key < 16 || key / 16 == row / 16);
    let causal = Attention::new().causal();
    for (share, same) in [(0.0, causal.clone().mask(least)), (1.0, causal.clone())] {
        let mut selector = Selector::new(&Device::Cpu, Selection::top_mass(share, 16).nearby(0))?;
        let found = results(selector.select(&causal, &q, &k)?)?;
        found.iter().zip(results(same)?).for_each(|(found, wanted)| assert_close(found, &wanted));
    }
    Ok(())
}
