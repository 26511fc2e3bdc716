use std::num::NonZeroUsize;
use std::sync::Arc;

use attn_api::backend::{BackwardCall, BackwardProblem, Prepared, Problem};
use attn_api::expr::Slot;
use attn_api::{
    AttentionBackend, Choice, DType, Feature, Features, Gradients, Hints, PlanCache, Result, View,
    ViewMut,
};

use crate::support::{Options, Spy, absent, absent_mut, assert_refused, placeholders};

const Q: [usize; 4] = [2, 1, 3, 4];
const K: [usize; 4] = [2, 1, 5, 4];

fn shaped<'a>(dtype: DType, [q, k, d_out, dk]: [[usize; 4]; 4]) -> Gradients<'a> {
    let (inputs, lse) = ([q, k, k].map(|shape| absent(dtype, &shape)), absent(DType::F32, &q[..3]));
    let outputs = [q, dk, k].map(|shape| absent_mut(dtype, &shape));
    Gradients::new(inputs, inputs[0], lse, absent(dtype, &d_out), outputs)
}

/// Placeholders for two sequences of one head, with 3 rows and 5 keys.
pub fn gradients<'a>() -> Gradients<'a> {
    shaped(DType::F32, [Q, K, Q, K])
}

/// Its backward run writes the dropout's factor to the first element of `dq`.
struct Trainer(Arc<Spy>);

impl AttentionBackend for Trainer {
    fn name(&self) -> &str {
        "trainer"
    }

    fn device(&self) -> String {
        self.0.device()
    }

    fn features(&self) -> Features {
        Features::new([Feature::F32, Feature::Lse, Feature::Dropout, Feature::Backward], 8)
    }

    fn plan(&self, problem: &Problem, hints: &Hints) -> Result<Prepared> {
        self.0.plan(problem, hints)
    }

    fn plan_backward(&self, problem: &BackwardProblem, hints: &Hints) -> Result<Prepared> {
        self.0.plan(problem, hints)?;
        let kernel = |mut call: BackwardCall<'_>| {
            let factor = call.problem().dropout().map_or(1.0, |dropout| dropout.factor());
            call.d_inputs()[0].set([0; 4], factor);
            Ok(())
        };
        Ok(Prepared::backward(problem, Choice::new("only", "no other"), kernel))
    }
}

fn trainer() -> (Arc<Spy>, Arc<dyn AttentionBackend>) {
    let spy = Arc::<Spy>::default();
    (spy.clone(), Arc::new(Trainer(spy)))
}

/// The first element of `dq` after `run`.
fn first_of_dq(run: impl FnOnce(Gradients<'_>) -> Result<()>) -> Result<f32> {
    let input = View::from_slice(&[0.0_f32], &[1; 4])?;
    let mut outputs = [[0.0_f32]; 3];
    let views = outputs.each_mut().map(|output| ViewMut::from_slice(output, &[1; 4]).unwrap());
    run(Gradients::new([input; 3], input, View::from_slice(&[0.0_f32], &[1; 3])?, input, views))?;
    Ok(outputs[0][0])
}

#[test]
fn gradients_must_match_their_tensors() {
    let (plain, slot) = (Options::new(), Slot::new());
    let refused = |attention, gradients, words| {
        assert_refused(BackwardProblem::new(attention, gradients), words);
    };
    refused(&plain, shaped(DType::F8E4M3, [Q, K, Q, K]), "fp8 has no gradients");
    refused(&plain, shaped(DType::F32, [Q, K, K, K]), "`d_out`: its shape");
    refused(&plain, shaped(DType::F32, [Q, K, Q, Q]), "`dk`: its shape");
    refused(&plain, gradients().d_lse(absent(DType::F16, &Q[..3])), "`d_lse`: it is f16");
    let five = || absent_mut(DType::F32, &[5]);
    refused(&plain, gradients().d_bias(five()), "`d_bias`: the options hold no tensor");
    refused(&plain, gradients().d_slot(&slot, five()), "`d_slot`: the options hold no tensor");
    let both = Options::new().bias(absent(DType::F32, &[5])).sinks(absent(DType::F32, &[1]));
    refused(&both, gradients().d_sinks(five()), "`d_sinks`: its shape");
    refused(&both, gradients().d_bias(five()).d_bias(five()), "given twice");
}

#[test]
fn a_backend_refuses_what_it_does_not_list() {
    let ((_, spy), (_, trainer)) = (Spy::with_workspace(0), trainer());
    let plain = Options::new();
    assert_refused(plain.backward(&spy, gradients()), "does not support the backward pass");
    assert_refused(plain.clone().dropout(0.1, 0).plan(&spy, placeholders([1; 5])), "dropout");
    let hints = Hints::new().with_determinism();
    assert_refused(plain.plan_backward_with(&trainer, gradients(), &hints), "ask for determinism");
    assert!(
        plain.plan_with(&spy, placeholders([1; 5]), &hints).unwrap().choice().is_deterministic()
    );
}

#[test]
fn a_plan_serves_one_pass_with_any_seed_and_rate() {
    let (spy, backend) = trainer();
    let mut cache = PlanCache::new(NonZeroUsize::MIN);
    for (rate, seed, factor) in [(0.5, 1, 2.0), (0.75, 2, 4.0)] {
        let attention = Options::new().dropout(rate, seed);
        assert_eq!(first_of_dq(|g| cache.run_backward(&backend, &attention, g)), Ok(factor));
    }
    assert_eq!(spy.plans(), 1);

    let plain = Options::new();
    let mut plan = plain.plan_backward(&backend, gradients()).unwrap();
    assert_refused(plan.run(&plain, placeholders([2, 1, 1, 3, 5])), "its direction");
    assert_refused(plan.run_backward(&plain.clone().dropout(0.1, 0), gradients()), "dropout");
    let with_d_lse = gradients().d_lse(absent(DType::F32, &Q[..3]));
    assert_refused(plan.run_backward(&plain, with_d_lse), "which tensors it has");
    assert_refused(plan.run_backward(&plain, gradients()), "a placeholder");
}

#[test]
fn unused_keys_are_the_slots_that_no_sequence_uses() {
    let padded = BackwardProblem::new(&Options::new().kv_lens(&[5, 2]), gradients()).unwrap();
    assert_eq!(padded.unused_keys(), [(1, 2..5)]);
    let ragged = Options::new().ragged_keys(&[1, 4, 7]).kv_lens(&[2, 3]);
    let packed = shaped(DType::F32, [Q, [1, 1, 9, 4], Q, [1, 1, 9, 4]]);
    let unused = BackwardProblem::new(&ragged, packed).unwrap().unused_keys();
    assert_eq!(unused, [(0, 0..1), (0, 3..4), (0, 7..9)]);
}
