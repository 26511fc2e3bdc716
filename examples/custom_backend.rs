// FROZEN: this file stands for code that others have written against a release. Never edit it; if
// it stops passing, the change is what is wrong. See docs/compatibility.md.

//! A third-party backend that registers itself and passes the conformance suite.
//!
//! ```text
//! cargo run --release --example custom_backend
//! ```

#![allow(warnings, clippy::all)]
#![cfg_attr(rustfmt, rustfmt_skip)]

use std::sync::Arc;

use attn_kit::backend::{Call, Prepared, Problem};
use attn_kit::{AttentionBackend, Choice, Feature, Features, Hints, Result, View, registry};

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
        Features::new([F32, F16, BF16, GroupedHeads, SequenceLengths, Ragged, Band, Lse], 512)
    }

    fn plan(&self, problem: &Problem, _: &Hints) -> Result<Prepared> {
        Ok(Prepared::new(problem, Choice::new("loops", "it is the only kernel"), attend))
    }
}

fn attend(mut call: Call<'_>) -> Result<()> {
    let problem = call.problem().clone();
    for (seq, head) in problem.sequences().flat_map(|s| (0..problem.q_heads()).map(move |h| (s, h)))
    {
        let kv_place = [seq.kv_batch(), head / problem.group_size(), seq.kv_start()];
        let [k, v] = [call.k(), call.v()].map(|view| rows(view, kv_place, seq.kv_len()));
        let q = rows(call.q(), [seq.q_batch(), head, seq.q_start()], seq.q_len());

        // Rows past `q_len` are padding: they see no key, but must still be written.
        for row in 0..seq.rows() {
            let (query, keys) =
                q.get(row).map_or((&[][..], 0..0), |q| (q, problem.band().keys(&seq, row)));
            let dot = |j: usize| query.iter().zip(&k[j]).map(|(a, b)| a * b).sum::<f64>();
            let scores = Vec::from_iter(keys.clone().map(|j| dot(j) * f64::from(problem.scale())));
            let peak = scores.iter().copied().fold(f64::MIN, f64::max);
            let weights = Vec::from_iter(scores.iter().map(|score| (score - peak).exp()));
            let sum: f64 = weights.iter().sum();

            let place = |feature| [seq.q_batch(), head, seq.q_start() + row, feature];
            for d in 0..problem.value_size() {
                let total: f64 = v[keys.clone()].iter().zip(&weights).map(|(v, w)| v[d] * w).sum();
                call.out().set(place(d), if sum == 0.0 { 0.0 } else { (total / sum) as f32 });
            }
            if let Some(mut lse) = call.lse() {
                lse.set(place(0), (peak + sum.ln()) as f32);
            }
        }
    }
    Ok(())
}

fn rows(view: View<'_>, [batch, head, start]: [usize; 3], len: usize) -> Vec<Vec<f64>> {
    let features = 0..view.layout().shape()[3];
    let row = |at| features.clone().map(|d| view.get([batch, head, at, d]).into()).collect();
    (start..start + len).map(row).collect()
}

fn main() -> Result<()> {
    attn_conformance::assert_conforms(&registry::named("plain")?);
    Ok(())
}
