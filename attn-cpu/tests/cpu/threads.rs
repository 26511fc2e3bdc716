use attn_api::{DType, Hints};
use attn_conformance::Case;
use rayon::ThreadPoolBuilder;

use crate::{cpu, families};

#[test]
fn results_do_not_depend_on_the_thread_count() {
    let prefill = Case::random([2, 4, 2, 300, 300, 24], DType::F32, 1).unwrap().causal();
    let long_prefill = Case::random([1, 1, 1, 40, 5000, 16], DType::BF16, 2).unwrap();
    let decode = Case::random([1, 6, 2, 1, 6000, 32], DType::F32, 3).unwrap().softcap(5.0);
    // The pool's size decides how many of these heads a thread runs in turns.
    let paged = Case::random([2, 8, 4, 1, 2100, 32], DType::F16, 4).unwrap().alibi(&[0.01; 8]);
    let pools = [1, 2, 7].map(|n| ThreadPoolBuilder::new().num_threads(n).build().unwrap());

    let cases = [(prefill, false), (long_prefill, true), (decode, true), (paged.paged(16), true)];
    for (case, is_split) in cases {
        for family in families() {
            let run = || {
                let mut resident = case.upload(&cpu()).unwrap();
                let mut plan = resident.plan(&Hints::new().with_family(family)).unwrap();
                assert_eq!(plan.choice().splits() > 1, is_split);
                resident.run(&mut plan).unwrap();
                let outputs = resident.outputs().unwrap();
                case.judge_sample(&outputs, 8).unwrap();
                let values = [outputs.out(), outputs.lse().unwrap()].map(|all| all.to_f32());
                values.concat().into_iter().map(f32::to_bits).collect::<Vec<_>>()
            };
            let outside_a_pool = run();
            for pool in &pools {
                let threads = pool.current_num_threads();
                assert!(pool.install(run) == outside_a_pool, "{family} on {threads} threads");
            }
        }
    }
}
