//! A third-party backend that registers itself and passes the conformance suite.
//!
//! ```text
//! cargo run --release --example custom_backend
//! ```

use std::sync::Arc;

use attn_kit::backend::{Call, Prepared, Problem};
use attn_kit::{AttentionBackend, Choice, Feature, Features, Hints, Result, registry};

struct Plain;

attn_kit::register_backend!("plain", -1, || Ok(Arc::new(Plain)));

impl AttentionBackend for Plain {
    fn name(&self) -> &str {
        "plain"
    }

    fn device(&self) -> String {
        "one CPU thread".into()
    }

    /// A problem that needs anything else is refused before it gets here.
    fn features(&self) -> Features {
        use Feature::*;
        Features::new([F32, F16, BF16, GroupedHeads, SequenceLengths, Ragged, Band, Lse], 128)
    }

    fn plan(&self, problem: &Problem, _: &Hints) -> Result<Prepared> {
        Ok(Prepared::new(problem, Choice::new("loops", "it is the only kernel"), attend))
    }
}

fn attend(mut call: Call<'_>) -> Result<()> {
    let (problem, q, k, v) = (call.problem().clone(), call.q(), call.k(), call.v());
    for sequence in problem.sequences() {
        for (head, row) in
            (0..problem.q_heads()).flat_map(|h| (0..sequence.rows()).map(move |r| (h, r)))
        {
            let query = |feature| [sequence.q_batch(), head, sequence.q_start() + row, feature];
            let kv_head = head / problem.group_size();
            let key = |j, feature| [sequence.kv_batch(), kv_head, sequence.kv_start() + j, feature];
            let is_padding = row >= sequence.q_len();
            let keys = if is_padding { 0..0 } else { problem.band().keys(&sequence, row) };

            let product = |j, d| f64::from(q.get(query(d))) * f64::from(k.get(key(j, d)));
            let dot = |j| (0..problem.head_size()).map(|d| product(j, d)).sum::<f64>();
            let scores: Vec<_> =
                keys.clone().map(|j| dot(j) * f64::from(problem.scale())).collect();
            let peak = scores.iter().copied().fold(f64::MIN, f64::max);
            let weights: Vec<_> = scores.iter().map(|score| (score - peak).exp()).collect();
            let sum: f64 = weights.iter().sum();

            for d in 0..problem.value_size() {
                let terms =
                    keys.clone().zip(&weights).map(|(j, w)| w * f64::from(v.get(key(j, d))));
                let mean = if sum == 0.0 { 0.0 } else { terms.sum::<f64>() / sum };
                call.out().set(query(d), mean as f32);
            }
            if let Some(mut lse) = call.lse() {
                lse.set(query(0), (peak + sum.ln()) as f32);
            }
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    attn_conformance::assert_conforms(&registry::named("plain")?);
    Ok(())
}
