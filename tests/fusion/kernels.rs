//! Single jobs at the lengths where a backend changes from one kernel to another.

use attn_conformance::FusedCase;
use attn_kit::DType::{BF16, F16, F32};
use attn_kit::backend::fusion::Activation;
use attn_kit::fusion::{Graph, Result};
use attn_kit::{Tensor, bf16};

use crate::support::{checked, engines};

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
    let odd = [[37, 3], [37, 13], [9, 1023], [2, 70_001]];
    check_all(odd.map(|shape| FusedCase::norm(F16, shape, true, true)));
    check_all(
        [1, 9, 49, 20_000, 20_001].map(|pixels| FusedCase::group_norm(BF16, [1, 3, 4, pixels])),
    );
}

#[test]
fn pooling_takes_any_length_and_any_number_of_features() {
    let shapes = [[3, 1, 8], [3, 5, 72], [2, 77, 200], [1, 9001, 24], [2, 40, 12], [2, 40, 13]];
    for dtype in [BF16, F32] {
        check_all(shapes.map(|shape| FusedCase::pool(dtype, shape)));
        check_all([FusedCase::pool(dtype, [2, 77, 200]).with_nans()]);
    }
    // So many rows are shared out differently.
    check_all([FusedCase::pool(F16, [3, 13, 24_008])]);
}

#[test]
fn pooled_terms_may_depend_on_the_position_and_on_the_feature() -> Result<()> {
    for engine in engines() {
        let graph = Graph::new();
        let (batch, length) = (graph.dim("batch", 2)?, graph.dim("length", 16)?);
        let x = graph.input("x", F16, (batch, length, 40))?.to_dtype(F32)?;
        let wide = graph.input("wide", F32, (batch, length, 40))?;
        let mask = graph.input("mask", F32, (batch, length, 1))?;
        let position = graph.arange(length)?.to_dtype(F32)?.unsqueeze(1)?;
        let outputs = [
            ((x * mask)? * graph.input("scale", F32, (batch, 1, 1))?)?.sum(1)?,
            ((x + wide)? * position)?.max(1)?,
            (x * graph.input("gain", F32, [40])?)?.tanh()?.mean(1)?,
        ];
        for output in outputs {
            checked(&engine, &graph, &[output], &[&[2, 7], &[1, 1], &[3, 150]]);
        }
    }
    Ok(())
}

#[test]
fn results_round_to_the_nearest_bf16_and_ties_to_the_even_one() -> Result<()> {
    // Each vector has one upper half, so that some have a NaN and the others none.
    let uppers = [0x3f80, 0x3f81, 0x3fff, 0x0080, 0x7f7e, 0x7f7f, 0x7f80, 0x7fff];
    let lowers = [0, 1, 0x7fff, 0x8000, 0x8000, 0x8001, 0xffff, 0x4000];
    let signed = uppers.into_iter().flat_map(|upper| [upper, upper | 0x8000]);
    let vectors = signed.flat_map(|upper| lowers.map(|lower| f32::from_bits(upper << 16 | lower)));
    let values: Vec<_> = vectors.chain([f32::INFINITY, f32::NEG_INFINITY].repeat(4)).collect();
    for engine in engines() {
        let graph = Graph::new();
        let y = graph.input("x", F32, [values.len()])?.to_dtype(BF16)?;
        let x = Tensor::from_f32(engine.backend(), F32, &values, &[values.len()])?;
        let got = engine.compile(&graph, &[y])?.call(&[x.view()])?[0].to_f32().wait()?;
        for (got, &value) in got.into_iter().zip(&values) {
            let wanted = bf16::from_f32(value).to_f32();
            let is_right = got == wanted || (got.is_nan() && wanted.is_nan());
            assert!(is_right, "{engine:?} rounds {:#x} to {got}", value.to_bits());
        }
    }
    Ok(())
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
