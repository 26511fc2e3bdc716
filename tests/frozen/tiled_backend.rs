// FROZEN: this file stands for code that others have written against a release. Never edit it; if
// it stops passing, the change is what is wrong. See docs/compatibility.md.

//! A backend with memory of its own, which takes its work from the scheduler and evaluates masks
//! and score changes.

use std::any::Any;
use std::sync::{Arc, RwLock};

use attn_kit::backend::{Call, Prepared, Problem, Sequence};
use attn_kit::ir::Point;
use attn_kit::schedule::{Schedule, Splitting, Tiling, WorkItem};
use attn_kit::{
    Attention, AttentionBackend, Choice, DType, Error, Feature, Features, Hints, Memory, Readback,
    Result, Tensor, Tensors, View, ViewMut, registry,
};

const TILE: [usize; 2] = [8, 16];
const ALIGNMENT: usize = 16;

struct Tiled;

attn_kit::register_backend!("tiled", -2, || Ok(Arc::new(Tiled)));

impl AttentionBackend for Tiled {
    fn name(&self) -> &str {
        "tiled"
    }

    fn device(&self) -> String {
        "a pretend accelerator".into()
    }

    fn features(&self) -> Features {
        use Feature::*;
        let batches = [F32, BF16, GroupedHeads, SequenceLengths, Ragged];
        Features::new(batches.into_iter().chain([Band, MaskExpression, ScoreExpression, Lse]), 256)
    }

    fn reaches(&self, tensor: &View<'_>) -> bool {
        Buffer::behind(tensor).is_some()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.upload(&vec![0; bytes])
    }

    fn upload(&self, bytes: &[u8]) -> Result<Box<dyn Memory>> {
        let mut padded = vec![0; bytes.len() + ALIGNMENT];
        let start = padded.as_ptr().align_offset(ALIGNMENT);
        padded.truncate(start + bytes.len());
        padded[start..].copy_from_slice(bytes);
        Ok(Box::new(Buffer { padded: RwLock::new(padded), start }))
    }

    fn plan(&self, problem: &Problem, _: &Hints) -> Result<Prepared> {
        let schedule = Schedule::new(problem, Tiling::new(TILE[0], TILE[1]), Splitting::Always(1))?;
        let choice = Choice::new("tiles", "it is the only kernel");
        Ok(Prepared::new(problem, choice, move |call: Call<'_>| attend(&schedule, call)))
    }
}

/// Bytes that the host reaches only through this backend.
struct Buffer {
    padded: RwLock<Vec<u8>>,
    start: usize,
}

impl Buffer {
    fn behind<'a>(tensor: &View<'a>) -> Option<&'a Self> {
        (tensor.device_memory()? as &dyn Any).downcast_ref()
    }

    fn store(mut target: ViewMut<'_>, elements: &[([usize; 4], f32)]) -> Result<()> {
        let buffer = Self::behind(&target.as_view()).expect("`reaches` accepted it");
        let mut padded = buffer.padded.write().unwrap();
        let mut view = ViewMut::from_bytes(&mut padded[buffer.start..], target.layout())?;
        elements.iter().for_each(|&(place, value)| view.set(place, value));
        Ok(())
    }
}

impl Memory for Buffer {
    fn byte_len(&self) -> usize {
        self.padded.read().unwrap().len() - self.start
    }

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn read(&self) -> Readback<Vec<u8>> {
        Readback::ready(Ok(self.padded.read().unwrap()[self.start..].to_vec()))
    }
}

fn attend(schedule: &Schedule, mut call: Call<'_>) -> Result<()> {
    let problem = call.problem().clone();
    let (mut out, mut lse) = (Vec::new(), Vec::new());
    {
        let inputs = [&[call.q(), call.k(), call.v()], call.tensors()].concat();
        let buffers =
            inputs.iter().map(|input| Buffer::behind(input).expect("`reaches` accepted it"));
        let locked =
            Vec::from_iter(buffers.map(|buffer| (buffer.padded.read().unwrap(), buffer.start)));
        let mut views = Vec::new();
        for ((padded, start), input) in locked.iter().zip(&inputs) {
            views.push(View::from_bytes(&padded[*start..], input.layout())?);
        }

        for item in schedule.items() {
            let (sequence, head) =
                (problem.sequence(item.row_tile().sequence()), item.row_tile().head());
            for row in schedule.tiling().folded_rows(&sequence, item.row_tile().index()) {
                let scores = scores(&problem, schedule, item, sequence, row, &views);
                let peak = scores.iter().fold(f64::MIN, |peak, (_, score)| peak.max(*score));
                let weights =
                    Vec::from_iter(scores.iter().map(|&(key, score)| (key, (score - peak).exp())));
                let sum: f64 = weights.iter().map(|(_, weight)| weight).sum();

                let place = |feature| [sequence.q_batch(), head, sequence.q_start() + row, feature];
                for d in 0..problem.value_size() {
                    let value =
                        |key| f64::from(views[2].get(key_place(&problem, sequence, head, key, d)));
                    let total: f64 = weights.iter().map(|&(key, weight)| weight * value(key)).sum();
                    out.push((place(d), if sum == 0.0 { 0.0 } else { (total / sum) as f32 }));
                }
                lse.push((place(0), (peak + sum.ln()) as f32));
            }
        }
    }
    Buffer::store(call.out(), &out)?;
    call.lse().map_or(Ok(()), |target| Buffer::store(target, &lse))
}

/// The keys that one row sees, with their scores. `views` are q, k, v and the expressions' tensors.
fn scores(
    problem: &Problem,
    schedule: &Schedule,
    item: &WorkItem,
    sequence: Sequence,
    row: usize,
    views: &[View<'_>],
) -> Vec<(usize, f64)> {
    let mut scores = Vec::new();
    if row >= sequence.q_len() {
        return scores;
    }
    let (head, band) = (item.row_tile().head(), problem.band().keys(&sequence, row));
    let query = |d| views[0].get([sequence.q_batch(), head, sequence.q_start() + row, d]);
    let query = Vec::from_iter((0..problem.head_size()).map(|d| f64::from(query(d))));
    for run in &schedule.runs()[item.runs()] {
        let keys = run.tiles().start * TILE[1]..run.tiles().end * TILE[1];
        for key in keys.filter(|key| band.contains(key)) {
            let at = Point::new(problem, sequence, head, row, key);
            let mask = problem.mask().filter(|_| run.is_masked());
            if mask.is_some_and(|mask| !mask.evaluate(0.0, &at, &views[3..]).is_true()) {
                continue;
            }
            let feature = |d| f64::from(views[1].get(key_place(problem, sequence, head, key, d)));
            let dot: f64 = query.iter().enumerate().map(|(d, q)| q * feature(d)).sum();
            let mut score = dot as f32 * problem.scale();
            if let Some(change) = problem.score() {
                score = change.evaluate(score, &at, &views[3..]).to_f32();
            }
            if score != f32::NEG_INFINITY {
                scores.push((key, score.into()));
            }
        }
    }
    scores
}

fn key_place(
    problem: &Problem,
    sequence: Sequence,
    head: usize,
    key: usize,
    d: usize,
) -> [usize; 4] {
    [sequence.kv_batch(), head / problem.group_size(), sequence.kv_start() + key, d]
}

#[test]
fn is_spared_what_it_cannot_do() -> Result<()> {
    let (tiled, shape) = (registry::named("tiled")?, [1, 1, 2, 2]);
    let x = Tensor::zeros(&tiled, DType::F32, &shape)?;
    let mut out = Tensor::zeros(&tiled, DType::F32, &shape)?;
    let (x, on_host) = (x.view(), View::from_slice(&[0.0_f32; 4], &shape)?);

    let unlisted =
        Attention::new().dropout(0.5, 0).run(&tiled, Tensors::new(x, x, x, out.view_mut()));
    assert!(matches!(unlisted, Err(Error::Unsupported { .. })), "{unlisted:?}");
    let elsewhere = Attention::new().run(&tiled, Tensors::new(x, on_host, x, out.view_mut()));
    assert!(matches!(elsewhere, Err(Error::WrongDevice { .. })), "{elsewhere:?}");
    Ok(())
}
