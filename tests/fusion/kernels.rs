//! Single jobs at the lengths where a backend changes from one kernel to another.

use attn_conformance::FusedCase;
use attn_kit::DType::{BF16, F16, F32};
use attn_kit::backend::fusion::Activation;

use crate::support::engines;

fn check_all(cases: impl IntoIterator<Item = FusedCase>) {
    let engines = engines();
    for case in cases {
        for backend in engines.iter().map(|engine| engine.backend()) {
            case.check(backend).unwrap_or_else(|error| panic!("{}: {error}", backend.name()));
        }
    }
}

/// From rows within one vector to rows that several blocks share, odd and even.
const SHAPES: [[usize; 2]; 12] = [
    [301, 1],
    [301, 3],
    [301, 8],
    [301, 13],
    [37, 50],
    [37, 64],
    [37, 65],
    [9, 1023],
    [9, 1032],
    [3, 9001],
    [1, 70_000],
    [3, 70_001],
];

#[test]
fn softmax_takes_rows_of_any_length() {
    for dtype in [BF16, F32] {
        check_all(SHAPES.map(|shape| FusedCase::softmax(dtype, shape)));
        check_all([[301, 13], [37, 101]].map(|shape| FusedCase::softmax(dtype, shape).with_nans()));
    }
}

#[test]
fn a_chain_lines_up_its_bias_with_rows_of_any_length() {
    check_all(SHAPES.map(|shape| FusedCase::chain(F16, shape)));
}

#[test]
fn norms_take_odd_and_long_rows() {
    let odd = [[37, 13], [9, 1023], [2, 70_001]];
    check_all(odd.map(|shape| FusedCase::norm(F16, shape, true, true)));
    check_all(
        [1, 9, 49, 20_000, 20_001].map(|pixels| FusedCase::group_norm(BF16, [1, 3, 4, pixels])),
    );
}

#[test]
fn products_take_few_rows_and_many() {
    let shapes = [[1, 1, 72, 1100], [2, 7, 35, 131], [1, 264, 1544, 40]];
    for (dtype, order) in [(F16, [true, true]), (F32, [true, false]), (F16, [false, false])] {
        // cuBLASLt rounds an odd 16-bit product before it adds a bias.
        let product = |shape: [usize; 4]| match dtype == F32 || shape[3].is_multiple_of(8) {
            true => FusedCase::product(dtype, shape, order, 1, Some(Activation::Relu)),
            false => FusedCase::product(dtype, shape, order, 0, None),
        };
        check_all(shapes.map(product));
    }
}
