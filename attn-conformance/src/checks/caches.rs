//! Caches that are smaller than their keys and values: quantised ones, and latent ones.

use attn_api::DType::{self, BF16, F8E4M3, F16, F32, I8};

use super::Checks;
use super::build::{D, LONG, noise, random, tensor, with_nans};
use super::options::{alibi, bias, sinks, softcap};
use super::paging::{decoding, mixed};
use crate::storage::Storage;
use crate::{Case, HostTensor, Result, Shape};

pub(super) fn add(checks: &mut Checks) {
    for (turn, codes) in [F8E4M3, I8].into_iter().enumerate() {
        quantised(checks, codes, turn);
    }
    latent(checks);
}

/// Quantises rows of uneven sizes, so that a neighbour's scale cannot pass for a row's own.
fn uneven(case: Case, codes: DType) -> Result<Case> {
    let mut case = case.quantised(codes)?;
    for (which, scales) in case.options.kv_scales.iter_mut().flatten().enumerate() {
        *scales = tensor(F32, scales.shape(), |index @ [batch, head, key, _]| {
            let factor = [0.5, 1.3, 0.8, 2.0, 1.0][(batch + 2 * head + key + 3 * which) % 5];
            scales.at(&index) as f32 * factor
        })?;
    }
    Ok(case)
}

fn with_scales(mut case: Case, scales: [HostTensor; 2]) -> Case {
    case.options.kv_scales = Some(scales);
    case
}

fn quantised(checks: &mut Checks, codes: DType, turn: usize) {
    let name = |kind: &str| format!("quantised/{codes}_cache/{kind}");
    let decode = move |t| Ok(uneven(decoding(128, t)?, codes)?.paged(16));
    checks.serving(name("paged/decode"), decode).splits(&[1, 3]);
    let batch = move |t| Ok(uneven(mixed([4, 2], t)?, codes)?.paged([64, 7][turn]));
    let check = checks.serving(name("paged/mixed"), batch).in_trained_turn(turn + 1).splits(&[2]);
    if codes == I8 {
        check.small();
    }
    let unpaged = move |t| uneven(decoding(D, t)?, codes);
    checks.serving(name("unpaged/decode"), unpaged).in_trained_turn(turn + 2).splits(&[2]);
    let prefill = move |t| {
        let case = random([2, 2, 1, 140, LONG, 128], t)?.kv_lens(&[LONG, 150]).causal();
        uneven(case.with_garbage()?, codes)
    };
    checks.serving(name("unpaged/prefill"), prefill).in_trained_turn(2 - 2 * turn);

    let by_head = move |t| {
        let scales = |first: f32| tensor(F32, &[1, 2, 1, 1], |[_, h, ..]| first / (1 + h) as f32);
        let case = with_scales(mixed([4, 2], t)?.quantised(codes)?, [scales(0.01)?, scales(0.03)?]);
        Ok(if turn == 0 { case.paged(64) } else { case })
    };
    checks.serving(name("scales_by_head"), by_head).in_trained_turn(turn + 1);
    // Every code that is a number, which random rows would not reach, and scales of either sign.
    let every_code = move |t| {
        let all = |step: usize| {
            HostTensor::filled(codes, &[1, 1, 37, D], |bytes| {
                for (place, byte) in bytes.iter_mut().enumerate() {
                    *byte = (place * step + place / 256) as u8;
                    *byte &= if codes == F8E4M3 && *byte & 0x7f == 0x7f { 0x80 } else { 0xff };
                }
            })
        };
        let case = Case { k: all(37)?, v: all(1)?, ..random([1, 4, 1, 1, 37, D], t)? };
        let one = tensor(F32, &[1, 1, 1, 1], |_| -0.05)?;
        Ok(with_scales(case, [noise(F32, &[1, 1, 37, 1], 0.01)?, one]))
    };
    checks.serving(name("every_code"), every_code).in_trained_turn(turn + 2);
    // A weight times such a scale is among f16's subnormals, though no value or output is.
    let small = move |t| {
        let mut case = decoding(128, t)?;
        case.v = tensor(F32, case.v.shape(), |index| (case.v.at(&index).abs() / 500.0) as f32)?;
        Ok(case.scale(0.2).quantised(codes)?.paged(16))
    };
    checks.serving(name("small_scales"), small).only(&[F16]);

    // The rows before key 300 do not see it.
    let nan = move |t| {
        let mut case = random([1, 2, 2, [2, 140][turn], 301, 128], t)?.causal().quantised(codes)?;
        let [k_scales, _] = case.options.kv_scales.as_mut().expect("it is quantised");
        *k_scales = with_nans(k_scales, |[_, head, key, _]| (head, key) == (0, 300))?;
        if codes == F8E4M3 {
            case.k = with_nans(&case.k, |index| index == [0, 1, 300, 9])?;
        }
        Ok(if turn == 0 { case.paged(16) } else { case })
    };
    checks.serving(name("visible_nan"), nan).in_trained_turn(2 - 2 * turn);
    let options = move |t| {
        let case = random([2, [8, 2][turn], 2, [1, 70][turn], 270, D], t)?.kv_lens(&[270, 131]);
        let case = sinks(bias(alibi(softcap(case)?)?, F32)?, F32)?.window(200, 9).dropout(0.1, 3);
        Ok(uneven(case, codes)?.paged(16))
    };
    checks.serving(name("options"), options).in_trained_turn(2 - turn).splits(&[2]);
    let awkward = move |t| {
        let shape = Shape::new([2, 4, 2, [20, 1][turn], 150, 100]).with_value_size(24);
        let case = uneven(random(shape, t)?, codes)?.paged(16).stored(&["k"], Storage::Offset(1));
        Ok(case.stored(&["v", "k_scales"], Storage::Swapped(1, 2)))
    };
    checks.serving(name("view"), awkward).in_trained_turn(turn);
}

fn latent(checks: &mut Checks) {
    let case = |heads, rows, t| {
        let shape = Shape::new([2, heads, 1, rows, 300, 576]).with_value_size(512);
        random(shape, t)?.kv_lens(&[300, 65]).causal().with_garbage()?.values_in_keys()
    };
    let decode = move |t| Ok(case(16, 1, t)?.paged(64));
    checks.serving("mla/decode", decode).splits(&[1, 3]);
    let many_heads = move |t| Ok(case(128, 1, t)?.paged(1));
    checks.serving("mla/128_heads", many_heads).only(&[BF16]);
    let speculative = move |t| Ok(case(5, 2, t)?.paged(16));
    checks.serving("mla/speculative", speculative).only(&[BF16]).splits(&[2]);
    checks.serving("mla/unpaged/prefill", move |t| case(2, 40, t)).only(&[BF16]);
    // The two scales differ, though the codes are the same.
    let quantised = move |t| Ok(uneven(case(16, 1, t)?, F8E4M3)?.paged(64));
    checks.serving("mla/quantised", quantised).only(&[BF16]).splits(&[2]);
    let apart = |t| random(Shape::new([1, 16, 1, 1, 130, 576]).with_value_size(512), t);
    checks.serving("mla/values_apart", apart).only(&[F16]);
    let narrow = |t| {
        let case = random(Shape::new([2, 2, 1, 20, 150, 72]).with_value_size(21), t)?;
        Ok(case.values_in_keys()?.paged(16))
    };
    checks.serving("mla/72_21", narrow).only(&[F32]);
}
