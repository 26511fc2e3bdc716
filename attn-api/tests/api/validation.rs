use attn_api::DType::{BF16, Bool, F8E4M3, F16, F32, I32};
use attn_api::backend::Problem;
use attn_api::expr::{Slot, Table};
use attn_api::limits::{MAX_HEADS, MAX_LENGTH, MAX_SEQUENCES};
use attn_api::{DType, Feature, Tensors};

use crate::support::{Options, absent, absent_mut, assert_refused, placeholders, problem};

const SHAPE: [usize; 5] = [2, 4, 2, 3, 5];

fn tensors(dtypes: [DType; 4], shapes: [&[usize]; 4]) -> Tensors<'static> {
    let [q, k, v] = [0, 1, 2].map(|n| absent(dtypes[n], shapes[n]));
    Tensors::new(q, k, v, absent_mut(dtypes[3], shapes[3]))
}

#[test]
fn tensors_that_do_not_fit_together_are_named() {
    let good: [&[usize]; 4] = [&[2, 4, 3, 8], &[2, 2, 5, 8], &[2, 2, 5, 6], &[2, 4, 3, 6]];
    let check = |dtypes, shapes| Problem::new(&Options::new(), tensors(dtypes, shapes));
    check([F32; 4], good).unwrap();
    check([F8E4M3, F8E4M3, F8E4M3, BF16], good).unwrap();

    let wrong_shapes: [(usize, &[usize], &str); 8] = [
        (0, &[4, 3, 8], "`q`: its shape [4, 3, 8] is not [batch"),
        (0, &[2, 4, 3, 0], "`q`: its shape [2, 4, 3, 0] has a head size of 0"),
        (1, &[2, 0, 5, 8], "`k`: its shape [2, 0, 5, 8] has no heads"),
        (1, &[2, 3, 5, 8], "3 heads do not divide the 4"),
        (1, &[2, 2, 5, 7], "`k`: its shape is [2, 2, 5, 7], but must be [2, 2, 5, 8]"),
        (2, &[2, 2, 4, 6], "`v`: its shape"),
        (2, &[1, 2, 5, 6], "`v`: its shape"),
        (3, &[2, 4, 3, 8], "`out`: its shape"),
    ];
    for (which, shape, words) in wrong_shapes {
        let mut shapes = good;
        shapes[which] = shape;
        assert_refused(check([F32; 4], shapes), words);
    }
    let other_batch = [good[0], &[1, 2, 5, 8], &[1, 2, 5, 6], good[3]];
    assert_refused(check([F32; 4], other_batch), "holds 1 sequences, but q holds 2");
    assert_refused(check([I32; 4], good), "not a float type");
    assert_refused(check([F32, F16, F32, F32], good), "`k`: it is f16, but must be f32");
    assert_refused(check([F16, F16, BF16, F16], good), "`v`: it is bf16");
    assert_refused(check([F16, F16, F16, F32], good), "`out`: it is f32");
    assert_refused(check([F8E4M3; 4], good), "must be f16 or bf16");
    for (dtype, shape) in [(F16, [2, 4, 3]), (F32, [2, 3, 4])] {
        let tensors = placeholders(SHAPE).lse(absent_mut(dtype, &shape));
        assert_refused(Problem::new(&Options::new(), tensors), "`lse`");
    }
}

#[test]
fn bad_options_are_named() {
    let new = Options::new;
    let scale = absent(F32, &[]);
    let cases = [
        (new().scale(f32::NAN), "scale: NaN is not finite"),
        (new().softcap(0.0), "for no softcap, leave the option out"),
        (new().softcap(f32::INFINITY), "softcap: inf"),
        (new().window(-1, 0), "window_left: -1 is below 0; for no bound"),
        (new().window(0, i64::MIN), "window_right"),
        (new().alibi(&[1.0; 3]), "3 slopes for 4 heads"),
        (new().alibi(&[]), "0 slopes for 4 heads"),
        (new().alibi(&[1.0, 1.0, f32::NAN, 1.0]), "a slope of NaN"),
        (new().q_lens(&[1]), "q_lens: 1 values for 2 sequences"),
        (new().q_lens(&[1, 4]), "sequence 1 has length 4, but q holds 3"),
        (new().kv_lens(&[usize::MAX, 0]), "kv_lens: sequence 0"),
        (new().q_offsets(&[0; 3]), "q_offsets: 3 values for 2"),
        (new().q_offset(i64::MIN), "the size of a query offset"),
        (new().q_offsets(&[0, MAX_LENGTH as i64 + 1]), "the size of a query offset"),
        (new().ragged_queries(&[0, 1, 3]), "a batch size of 1, not 2"),
        (new().sinks(absent(F32, &[2])), "`sinks`: its shape is [2], but must be [4]"),
        (new().sinks(absent(I32, &[4])), "`sinks`: it is i32"),
        (new().bias(absent(Bool, &[5])), "pass booleans as a mask"),
        (new().bias(absent(F32, &[2, 3, 5])), "does not broadcast to [2, 4, 3, 5]"),
        (new().mask_tensor(absent(F32, &[5])), "pass an additive mask as a bias"),
        (new().mask_tensor(absent(Bool, &[3, 6])), "`mask`: its shape [3, 6]"),
        (new().key_padding(absent(Bool, &[2, 1, 5])), "does not broadcast to [2, 5]"),
        (new().key_padding(absent(I32, &[3, 5])), "`key_padding`"),
        (new().input_scales(scale, scale, scale), "for fp8 inputs, not f32"),
    ];
    for (attention, words) in cases {
        assert_refused(problem(&attention, SHAPE), words);
    }
}

#[test]
fn input_scales_must_be_f32_and_broadcast() {
    let check = |k_scale| {
        let (q, k) = (&[2, 4, 3, 8][..], &[2, 2, 5, 8][..]);
        let attention =
            Options::new().input_scales(absent(F32, &[2, 4]), k_scale, absent(F32, &[]));
        Problem::new(&attention, tensors([F8E4M3, F8E4M3, F8E4M3, F16], [q, k, k, q]))
    };
    assert_eq!(check(absent(F32, &[2])).unwrap().input_scales().unwrap()[1].shape(), [1, 2, 1, 1]);
    assert_refused(check(absent(F32, &[4])), "`k_scale`: its shape [4]");
    assert_refused(check(absent(F16, &[2])), "`k_scale`: it is f16");
}

#[test]
fn bytes_are_not_read_as_numbers() {
    let (ids, flags) = (Slot::<i32>::new(), Slot::<bool>::new());
    let numbers = Options::new().score(|s, at| s + ids.for_key(at).to_f32());
    problem(&numbers.clone().bind(&ids, absent(I32, &[5])), SHAPE).unwrap();
    let bytes = numbers.bind(&ids, absent(Bool, &[5]));
    assert_refused(problem(&bytes, SHAPE), "a wider type, or read booleans with a `Slot<bool>`");
    let truths = Options::new().score(|s, at| s + flags.for_key(at).to_i32().to_f32());
    problem(&truths.bind(&flags, absent(Bool, &[5])), SHAPE).unwrap();
}

#[test]
fn slots_and_tables_must_fit() {
    let slot = Slot::<f32>::new();
    let indexed = Options::new().score(|s, at| s + slot.at([at.kv()]));
    let exact = Options::new().score(|s, at| s + slot.at_in([7, 4], [at.kv(), at.head()]));
    let bound = |attention: &Options, shape: &[usize]| {
        problem(&attention.clone().bind(&slot, absent(F16, shape)), SHAPE)
    };
    bound(&indexed, &[9]).unwrap();
    bound(&exact, &[7, 4]).unwrap();
    assert_refused(problem(&indexed, SHAPE), "no tensor is bound");
    assert_refused(bound(&Options::new(), &[9]), "no expression reads it");
    assert_refused(bound(&indexed, &[2, 9]), "read with 1 indices");
    assert_refused(bound(&exact, &[4, 7]), "must be [7, 4]");

    let (right, wrong) = (Table::new([1.0_f32; 4]), Table::new([1.0_f32; 3]));
    let late = Options::new().score(|s, at| {
        (0..1000).for_each(|_| _ = right.for_head(at));
        s * wrong.for_head(at)
    });
    assert_refused(problem(&late, SHAPE), "3 values for 4 heads");

    let reading = |count: usize| {
        (0..count).map(|_| Slot::<f32>::new()).fold(Options::new(), |attention, slot| {
            attention.score(|s, at| s + slot.for_key(at)).bind(&slot, absent(F32, &[5]))
        })
    };
    assert_eq!(problem(&reading(16), SHAPE).unwrap().tensors().len(), 16);
    assert_refused(problem(&reading(17), SHAPE), "tensors in the expressions is 17");
}

#[test]
fn ragged_bounds_are_checked_and_located() {
    let check = |queries: &[usize], keys: &[usize]| {
        problem(&Options::new().ragged_queries(queries).ragged_keys(keys), [1, 1, 1, 3, 6])
    };
    assert_refused(check(&[], &[0]), "there are no bounds");
    assert_refused(check(&[0, 2, 1, 3], &[0; 4]), "fall from 2 to 1");
    assert_refused(check(&[0, 3], &[0, 7]), "bound 7 is past k's 6");
    assert_refused(check(&[1, 3], &[0, 6]), "span 1..3, but q has positions 0..3");
    assert_refused(check(&[0, 2], &[0, 6]), "span 0..2");
    assert_refused(check(&[0, 3], &[0, 1, 6]), "holds 2 sequences");

    let problem = check(&[0, 0, 2, 3], &[0, 2, 5, 5]).unwrap();
    let found = problem.sequences().map(|s| (s.q_start(), s.q_len(), s.kv_start(), s.q_offset()));
    assert_eq!(found.collect::<Vec<_>>(), [(0, 0, 0, 2), (0, 2, 2, 1), (2, 1, 5, -1)]);
}

#[test]
fn a_ragged_bias_covers_the_longest_sequence() {
    let check = |shape: &[usize]| {
        let ragged = Options::new().ragged_queries(&[0, 1, 4]).ragged_keys(&[0, 4, 6]);
        problem(&ragged.bias(absent(F32, shape)), [1, 1, 1, 4, 6])
    };
    check(&[2, 1, 3, 4]).unwrap();
    check(&[8, 8]).unwrap();
    assert_refused(check(&[2, 4]), "does not broadcast to [2, 1, 3, 4]");
}

#[test]
#[cfg(target_pointer_width = "64")]
fn sizes_are_accepted_up_to_their_limits() {
    let cases = [
        ([1, 1, 1, MAX_LENGTH, 1], 3, "positions"),
        ([1, 1, 1, 1, MAX_LENGTH], 4, "positions"),
        ([MAX_SEQUENCES, 1, 1, 1, 1], 0, "sequences"),
        ([1, MAX_HEADS, 1, 1, 1], 1, "heads"),
        ([1 << 10, 1 << 10, 1, 1 << 10, 1], 3, "query rows"),
    ];
    for (mut shape, axis, words) in cases {
        problem(&Options::new(), shape).unwrap();
        shape[axis] += 1;
        assert_refused(problem(&Options::new(), shape), &format!("the number of {words} is"));
    }
}

#[test]
fn every_option_needs_its_feature() {
    let needs = |attention: Options| {
        problem(&attention, [1, 1, 1, 3, 5]).unwrap().needs().skip(1).collect::<Vec<_>>()
    };
    let new = Options::new;
    assert_eq!(needs(new().scale(0.3).q_offset(1)), []);
    assert_eq!(needs(new().window_left(1)), [Feature::Band]);
    assert_eq!(needs(new().q_offsets(&[1])), [Feature::SequenceLengths]);
    assert_eq!(needs(new().ragged_keys(&[0, 5])), [Feature::SequenceLengths, Feature::Ragged]);
    assert_eq!(needs(new().key_padding(absent(Bool, &[5]))), [Feature::MaskExpression]);
    assert_eq!(needs(new().sinks(absent(F32, &[1]))), [Feature::Sinks]);
    for attention in [new().scale(0.0), new().scale(-1.0), new().softcap(1.0), new().alibi(&[1.0])]
    {
        assert_eq!(needs(attention), [Feature::ScoreExpression]);
    }
    let with_lse = Problem::new(&new(), placeholders(SHAPE).lse(absent_mut(F32, &[2, 4, 3])));
    assert!(with_lse.unwrap().needs().eq([Feature::F32, Feature::GroupedHeads, Feature::Lse]));
}
