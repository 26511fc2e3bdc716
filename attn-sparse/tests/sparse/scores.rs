use attn_api::backend::Problem;
use attn_api::expr::Slot;
use attn_api::ir::Point;
use attn_api::{Attention, View};
use attn_sparse::scores::{RelativeBuckets, alibi, alibi_slopes, softcap, temperature};

use crate::support::{Options, assert_refused, placeholders, problem};

const SHAPE: [usize; 5] = [1, 3, 1, 4, 300];

/// Checks what a score of 2 becomes against `expected(head, j - p)`, for queries from position 150.
#[track_caller]
fn check(attention: Attention<View<'_>>, expected: impl Fn(usize, i64) -> f32) {
    let (problem, tensors) =
        Problem::with_tensors(&attention.q_offset(150), placeholders(SHAPE)).unwrap();
    for [head, row, key] in (0..3600).map(|n| [n % 3, n / 3 % 4, n / 12]) {
        let at = Point::new(&problem, problem.sequence(0), head, row, key);
        let found = f32::from_bits(problem.score().unwrap().evaluate(2.0, &at, &tensors).to_bits());
        assert_eq!(found, expected(head, key as i64 - row as i64 - 150));
    }
}

#[test]
fn each_change_does_what_it_says() {
    check(Options::new().score(softcap(4.0).unwrap()), |_, _| 4.0 * 0.5_f32.tanh());
    check(Options::new().score(temperature(&[1.0, 0.5, 4.0]).unwrap()), |head, _| {
        [2.0, 4.0, 0.5][head]
    });
    check(Options::new().score(alibi(3).unwrap()), |head, distance| {
        2.0 - distance.abs() as f32 / [16.0, 256.0, 4.0][head]
    });

    let (buckets, slot) = (RelativeBuckets::bidirectional(32, 128).unwrap(), Slot::new());
    let weights: Vec<f32> = (0..96).map(|n| n as f32).collect();
    let expected = |head, distance| 2.0 + (3 * buckets.bucket(distance) + head) as f32;
    check(Options::new().score(buckets.bias(&weights).unwrap()), expected);
    let bound = Attention::new().bind(&slot, View::from_slice(&weights, &[32, 3]).unwrap());
    check(bound.score(buckets.bias_from(&slot, 3)), expected);
}

#[test]
fn alibi_has_the_standard_slopes() {
    let exponents = |heads| {
        alibi_slopes(heads).unwrap().into_iter().map(|slope| (-2.0 * slope.log2()).round() / 2.0)
    };
    assert_eq!(exponents(0).count(), 0);
    assert!(exponents(1).eq([8.0]));
    assert!(exponents(6).eq([2.0, 4.0, 6.0, 8.0, 1.0, 3.0]));
    assert!(exponents(12).eq([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 0.5, 1.5, 2.5, 3.5]));
    assert_eq!(alibi_slopes(16).unwrap()[0], std::f32::consts::FRAC_1_SQRT_2);
}

/// The expected edges come from T5's formula, run in PyTorch 2.13 on a CPU.
#[test]
fn relative_buckets_start_where_the_references_do() {
    let encoder = RelativeBuckets::bidirectional(32, 128).unwrap();
    let decoder = RelativeBuckets::unidirectional(32, 128).unwrap();
    let edges = |buckets: &RelativeBuckets| {
        (1..999).filter(|&d| buckets.bucket(-d) == buckets.bucket(1 - d) + 1).collect::<Vec<_>>()
    };
    assert_eq!(edges(&encoder), [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]);
    assert_eq!(
        edges(&decoder)[15..],
        [16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
    );
    assert_eq!(edges(&RelativeBuckets::bidirectional(10, 50).unwrap()), [1, 2, 6, 18]);
    assert!(
        (1..999).all(|d| encoder.bucket(d) == 16 + encoder.bucket(-d) && decoder.bucket(d) == 0)
    );
    assert_eq!([i64::MIN, 0, i64::MAX].map(|d| encoder.bucket(d)), [15, 0, 31]);
}

#[test]
fn numbers_and_tables_never_change_the_nodes() {
    let nodes = |heads: usize, value: f32, buckets: RelativeBuckets, count: usize| {
        let attention = Options::new()
            .score(softcap(value).unwrap())
            .score(temperature(&vec![value; heads]).unwrap())
            .score(alibi(heads).unwrap())
            .score(buckets.bias(&vec![value; count * heads]).unwrap());
        problem(&attention, [1, heads, 1, heads, 9]).unwrap().score().unwrap().nodes().to_vec()
    };
    assert_eq!(
        nodes(1, 1.0, RelativeBuckets::unidirectional(2, 2).unwrap(), 2),
        nodes(12, 30.0, RelativeBuckets::bidirectional(32, 128).unwrap(), 32)
    );
}

#[test]
fn bad_values_are_named() {
    assert_refused(softcap(0.0).map(drop), "softcap: 0 is not finite and above 0");
    assert_refused(temperature(&[1.0, f32::NAN]).map(drop), "temperature: NaN");
    assert_refused(alibi_slopes(usize::MAX), "the number of heads");
    assert_refused(RelativeBuckets::bidirectional(3, 128), "3 buckets give 0 distances");
    assert_refused(RelativeBuckets::unidirectional(32, 16), "below the greatest distance, 16");
    assert_refused(RelativeBuckets::unidirectional(32, usize::MAX), "past the limit");

    let (buckets, slot) = (RelativeBuckets::bidirectional(32, 128).unwrap(), Slot::new());
    assert_refused(buckets.bias(&[0.0; 33]).map(drop), "33 weights are not 32 for each head");
    let transposed =
        Options::new().bind(&slot, View::from_slice(&[0.0_f32; 96], &[3, 32]).unwrap());
    let cases = [
        (Options::new().score(alibi(4).unwrap()), "4 values for 3 heads"),
        (Options::new().score(temperature(&[]).unwrap()), "0 values for 3 heads"),
        (Options::new().score(buckets.bias(&[0.0; 64]).unwrap()), "2 values for 3 heads"),
        (transposed.score(buckets.bias_from(&slot, 3)), "must be [32, 3]"),
    ];
    for (attention, words) in cases {
        assert_refused(problem(&attention, SHAPE), words);
    }
}
