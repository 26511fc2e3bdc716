//! Page copies move their rows bit for bit, and nothing else.

use std::sync::Arc;

use attn_api::DType::{self, BF16, F8E4M3, F16, F32, I8};
use attn_api::{AttentionBackend, Feature, PageCopy};
use rand::RngCore;

use crate::checks::Checks;
use crate::checks::build::rng_for;
use crate::host_tensor::unravel;
use crate::storage::{Placed, Storage};
use crate::{Accuracy, Error, HostTensor, Result};

/// Whole and partial pages, one page twice, and no rows at all.
const COPIES: [PageCopy; 4] = [
    PageCopy::new(5, 0, 7),
    PageCopy::new(2, 7, 3),
    PageCopy::new(2, 3, 1),
    PageCopy::new(1, 4, 0),
];

pub(super) fn add(checks: &mut Checks) {
    let pools = [
        ("rows", BF16, 128, Storage::Packed),
        ("scales", F32, 1, Storage::Packed),
        ("slot_major", F8E4M3, 64, Storage::Swapped(1, 2)),
        ("odd_bytes", I8, 5, Storage::Offset(1)),
        ("transposed", F16, 3, Storage::Swapped(2, 3)),
    ];
    for (name, dtype, features, storage) in pools {
        let run = move |backend: &_, _| copy(backend, dtype, features, storage, &COPIES);
        let check = checks.scenario(format!("copy_pages/{name}"), &[Feature::CopyPages], run);
        check.only(&[dtype]);
        if dtype == I8 {
            check.small();
        }
    }
    let none = |backend: &_, dtype| copy(backend, dtype, 8, Storage::Packed, &[]);
    checks.scenario("copy_pages/empty", &[Feature::CopyPages], none).only(&[F32]);
}

fn copy(
    backend: &Arc<dyn AttentionBackend>,
    dtype: DType,
    features: usize,
    storage: Storage,
    copies: &[PageCopy],
) -> Result<Accuracy> {
    let shape = [8, 3, 7, features];
    // Any bits, so that a copy through floats is seen to change a NaN or a subnormal.
    let before = HostTensor::filled(dtype, &shape, |bytes| rng_for(&shape).fill_bytes(bytes))?;
    let mut pool = Placed::input(&**backend, &before, storage)?;
    attn_api::copy_pages(backend, copies, pool.view_mut()?)?;

    let wanted = before.gather(shape, |[page, head, slot]| {
        let copy = copies.iter().find(|c| c.target() as usize == page && slot < c.slots() as usize);
        Some([copy.map_or(page, |copy| copy.source() as usize), head, slot])
    })?;
    let found = pool.read("pool")?;
    match found.bytes().iter().zip(wanted.bytes()).position(|(found, wanted)| found != wanted) {
        None => Ok(Accuracy::default()),
        Some(byte) => {
            let index = unravel(byte / dtype.size(), shape);
            Err(Error::Mismatch(format!("{index:?} of {found:?} is wrong after {copies:?}")))
        }
    }
}
