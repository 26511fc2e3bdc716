//! Online softmax over tiles and splits, one row at a time.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use attn_api::backend::{self, Call, Problem, Sequence, Update};
use attn_api::ir::{Point, Scalar};
use attn_api::{Result, View, f16};

use super::arithmetic::{off_by, to_tf32};
use super::{Arithmetic, Fault, Fault::*};

const TILE: usize = 64;
const HIDDEN: f32 = f32::NEG_INFINITY;

#[derive(Clone, Copy)]
pub struct Kernel {
    pub arithmetic: Arithmetic,
    pub fault: Option<Fault>,
    pub splits: usize,
    pub planned_scale: f32,
    pub planned_keys: usize,
    pub runs: usize,
}

/// One query head of one sequence.
struct Head<'a> {
    kernel: Kernel,
    problem: &'a Problem,
    tensors: &'a [View<'a>],
    sequence: Sequence,
    head: usize,
    /// Its place in the output.
    out_head: usize,
    keys: &'a Keys,
    /// From a dot product to a score.
    scale: f32,
    v_scale: f32,
    sink: f32,
}

/// One key and value head of one sequence.
#[derive(Default)]
struct Keys {
    /// By key, then feature.
    k: Vec<f32>,
    /// By feature, then key.
    v: Vec<Vec<f32>>,
    /// Of each key and each value, if they are quantised.
    scales: Option<[Vec<f32>; 2]>,
}

/// An element, where axes of size 1 broadcast.
pub fn broadcast(view: View<'_>, index: [usize; 4]) -> f32 {
    view.get(std::array::from_fn(|axis| index[axis] % view.layout().shape()[axis]))
}

impl backend::Kernel for Kernel {
    fn run(&mut self, call: Call<'_>) -> Result<()> {
        self.run_forward(call);
        Ok(())
    }

    fn update(&mut self, _: &Problem) -> Result<Update> {
        Ok(Update::Done)
    }
}

/// A softmax over some keys. Its maximum is a score; with no score change, an unscaled one.
struct Partial {
    max: f32,
    sum: f32,
    out: Vec<f32>,
}

impl Kernel {
    pub fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn run_forward(&mut self, mut call: Call<'_>) {
        self.runs += 1;
        let (problem, tensors) = (call.problem().clone(), call.tensors().to_vec());
        let grid = if self.has(HasSmallGrid) { 65_535 } else { usize::MAX };
        let leftover = call.workspace().map_or(0.0, |scratch| scratch.as_view().get([0; 4]));
        let mut disturbance = 1.0;
        if self.has(TrustsTheWorkspace) && self.splits > 1 {
            disturbance += leftover;
        }
        if self.has(Races) && self.runs == 200 {
            disturbance += f32::EPSILON;
        }

        for sequence in problem.sequences().take(grid) {
            if self.has(SkipsEmptySequences) && sequence.kv_len() == 0 {
                continue;
            }
            let rows = if self.has(SkipsPaddingRows) { sequence.q_len() } else { sequence.rows() };
            let mut loaded = (usize::MAX, Keys::default());
            for head in (0..problem.q_heads()).take(grid) {
                let is_zeroed = !problem.is_compact() && !self.has(SkipsInactiveHeads);
                let Some(out_head) = problem.out_head(head).or(is_zeroed.then_some(head)) else {
                    continue;
                };
                let kv_head = match self.has(InterleavesGroups) {
                    true => head % problem.kv_heads(),
                    false => head / problem.group_size(),
                };
                if loaded.0 != kv_head {
                    loaded = (kv_head, self.load(&call, sequence, kv_head));
                }
                let [q_scale, k_scale, v_scale] = self.scales(&call, sequence, [head, kv_head]);
                let scale =
                    if self.has(KeepsPlannedScale) { self.planned_scale } else { problem.scale() };
                let numbered = if self.has(RenumbersHeads) { out_head } else { head };
                let attender = Head {
                    kernel: *self,
                    problem: &problem,
                    tensors: &tensors,
                    sequence,
                    head,
                    out_head,
                    keys: &loaded.1,
                    scale: scale * q_scale * k_scale,
                    v_scale: v_scale * disturbance,
                    sink: call.sinks().map_or(HIDDEN, |sinks| sinks.get([0, numbered, 0, 0])),
                };
                (0..rows).for_each(|row| attender.write_row(&mut call, row));
            }
        }
        if self.has(WritesPastTheEnd) {
            let mut out = call.out();
            let bytes = out.layout().len() * out.layout().dtype().size();
            // SAFETY: this fault meets packed outputs only, and the suite owns guard bytes after them.
            unsafe { out.host_ptr().unwrap().add(bytes).write(0) };
        }
    }

    fn read(&self, view: View<'_>, mut index: [usize; 4]) -> f32 {
        if self.has(WrapsIndices) && view.layout().strides()[2] == 1 << 30 {
            index[2] %= 4;
        }
        match self.fault {
            Some(NarrowsInputs) => to_tf32(view.get(index)),
            Some(ClampsCodes) => view.get(index).max(-127.0),
            _ => view.get(index),
        }
    }

    /// Where a key is stored.
    fn place(&self, problem: &Problem, sequence: Sequence, key: usize) -> (usize, usize) {
        let ([pages, _, slots, _], place) =
            (problem.k().shape(), problem.key_place(&sequence, key));
        match self.fault {
            Some(LooksUpOnePageATile) => {
                let (page, slot) = problem.key_place(&sequence, key / TILE * TILE);
                ((page + (slot + key % TILE) / slots) % pages, place.1)
            }
            Some(AssumesPowerOfTwo) => (place.0, key & (slots - 1)),
            Some(SharesOneTable) => problem.key_place(&problem.sequence(0), key),
            _ => place,
        }
    }

    fn load(&self, call: &Call<'_>, sequence: Sequence, head: usize) -> Keys {
        let problem = call.problem();
        let capacity = problem.k().shape()[2] - sequence.kv_start();
        let keys = match self.fault {
            Some(ReadsUnusedValues) => capacity,
            Some(ReadsUnusedSlots) => sequence.kv_len().next_multiple_of(capacity),
            _ => sequence.kv_len(),
        };
        let places: Vec<_> = (0..keys).map(|key| self.place(problem, sequence, key)).collect();
        let at = |key: usize, feature| [places[key].0, head, places[key].1, feature];
        let is_misread = self.has(AssumesUnitStride) && problem.k().strides()[2] == 1;
        let k = (0..keys * problem.head_size()).map(|place| {
            let (key, feature) = (place / problem.head_size(), place % problem.head_size());
            let misread = || at((key + feature) % capacity, (key + feature) / capacity);
            self.read(call.k(), if is_misread { misread() } else { at(key, feature) })
        });
        let column = |feature| (0..keys).map(|key| self.read(call.v(), at(key, feature))).collect();
        let scales = |view| {
            let slot = |slot| if self.has(ScalesByPage) { 0 } else { slot };
            places.iter().map(|&(page, own)| broadcast(view, [page, head, slot(own), 0])).collect()
        };
        let both =
            |[k, v]: [_; 2]| [k, if self.has(SharesLatentScales) { k } else { v }].map(scales);
        let v = (0..problem.value_size()).map(column).collect();
        Keys { k: k.collect(), v, scales: call.kv_scales().map(both) }
    }

    fn scales(&self, call: &Call<'_>, sequence: Sequence, [q, kv]: [usize; 2]) -> [f32; 3] {
        let Some(views) = call.input_scales() else { return [1.0; 3] };
        let batch = if self.has(SharesInputScales) { 0 } else { sequence.index() };
        [(views[0], q), (views[1], kv), (views[2], kv)]
            .map(|(view, head)| broadcast(view, [batch, head, 0, 0]))
    }
}

impl Head<'_> {
    fn has(&self, fault: Fault) -> bool {
        self.kernel.has(fault)
    }

    fn write_row(&self, call: &mut Call<'_>, row: usize) {
        let sequence = self.sequence;
        let at = |head, feature| [sequence.q_batch(), head, sequence.q_start() + row, feature];
        let attend = || {
            let size = match self.kernel.fault {
                Some(DropsFeatureTail) => self.problem.head_size() / 8 * 8,
                Some(DropsRotaryFeatures) => self.problem.value_size(),
                _ => self.problem.head_size(),
            };
            let q = (0..size).map(|feature| self.kernel.read(call.q(), at(self.head, feature)));
            self.attend(&q.collect::<Vec<_>>(), row)
        };
        let zeros = vec![0.0; self.keys.v.len()];
        let (out, lse) = match self.kernel.fault {
            _ if row >= sequence.q_len() => (zeros, HIDDEN),
            _ if self.problem.is_active(self.head) => attend(),
            Some(MultipliesInactiveHeads) => (attend().0.iter().map(|x| x * 0.0).collect(), HIDDEN),
            Some(KeepsInactiveSinks) => (zeros, self.sink),
            _ => (zeros, HIDDEN),
        };
        let at = |feature| at(self.out_head, feature);
        out.into_iter().enumerate().for_each(|(feature, x)| call.out().set(at(feature), x));
        if let Some(mut view) = call.lse() {
            view.set(at(0), if self.has(ReportsLog2) { lse * LOG2_E } else { lse });
        }
    }

    fn attend(&self, q: &[f32], row: usize) -> (Vec<f32>, f32) {
        let (keys, splits) = (self.band(row), self.kernel.splits);
        let (first, tiles) = (keys.start / TILE, keys.end.div_ceil(TILE) - keys.start / TILE);
        let split = |split: usize| {
            let mut partial = Partial { max: HIDDEN, sum: 0.0, out: vec![0.0; self.keys.v.len()] };
            let start = first + tiles * split / splits;
            for tile in start..first + tiles * (split + 1) / splits {
                let mut scores = self.scores(q, row, tile * TILE, &keys);
                if self.has(DropsKeyAtSplit) && split > 0 && tile == start {
                    scores[0] = HIDDEN;
                }
                self.accumulate(&mut partial, &scores, row, tile * TILE);
            }
            partial
        };
        self.merge((0..splits).map(split).collect())
    }

    fn band(&self, row: usize) -> Range<usize> {
        let (band, sequence) = (self.problem.band(), self.sequence);
        let offset = match self.kernel.fault {
            Some(IgnoresTheOffset) => 0,
            Some(SharesOneOffset) => self.problem.sequence(0).q_offset(),
            _ => sequence.q_offset(),
        };
        let left = match self.kernel.fault {
            Some(WidensTheWindow) => band.lower() - 1,
            Some(WidensLongWindows) if band.lower() < -2000 => band.lower() - 1,
            Some(DecodeLosesWindow) if sequence.q_len() == 1 => i32::MIN,
            Some(PagingLosesWindow) if self.problem.pages().is_some() => i32::MIN,
            _ => band.lower(),
        };
        let room = if self.has(IgnoresTheCapacity) { self.kernel.planned_keys } else { usize::MAX };
        let key = |distance: i32| {
            let key = row as i64 + i64::from(offset) + i64::from(distance);
            key.clamp(0, sequence.kv_len().min(room) as i64) as usize
        };
        key(left)..key(band.upper() + 1).max(key(left))
    }

    /// What is left to multiply a score by.
    fn late_scale(&self) -> f32 {
        if self.problem.score().is_some() { 1.0 } else { self.scale }
    }

    fn scores(&self, q: &[f32], row: usize, start: usize, band: &Range<usize>) -> [f32; TILE] {
        let (problem, size) = (self.problem, self.problem.head_size());
        let point = |head, key| Point::new(problem, self.sequence, head, row, key);
        let mask_head = if self.has(SharesOneMask) { 0 } else { self.head };
        let is_kept = |key| {
            let keeps =
                |mask| self.kernel.evaluate(mask, 0.0, &point(mask_head, key), self.tensors);
            problem.mask().is_none_or(|mask| keeps(mask) == Scalar::Bool(true))
        };
        let change = |raw: f32, key| match problem.score() {
            Some(program) => {
                let slots = problem.k().shape()[2];
                let key = if self.has(ChangesScoresBySlot) { key % slots } else { key };
                let score = self.kernel.evaluate(
                    program,
                    raw * self.scale,
                    &point(self.head, key),
                    self.tensors,
                );
                f32::from_bits(score.to_bits())
            }
            None => raw,
        };
        let dot = |key: usize| {
            let (k, scales) = (&self.keys.k[key * size..][..size], &self.keys.scales);
            let dot = self.kernel.arithmetic.dot(0.0, q, k, problem.dtype());
            scales.as_ref().map_or(dot, |[scales, _]| dot * scales[key])
        };
        let is_skipped = self.has(TrustsTileEnds) && !is_kept(start) && !is_kept(start + TILE - 1);
        let is_lost =
            |key| self.has(AssumesSubgroupWidth) && problem.q().shape()[2] == 1 && key % TILE >= 32;
        std::array::from_fn(|column| match start + column {
            key if self.has(ChangesPadding) && key >= self.sequence.kv_len() => change(HIDDEN, key),
            key if is_skipped || is_lost(key) || !band.contains(&key) => HIDDEN,
            key if is_kept(key) => change(dot(key), key),
            key if self.has(AddsTheMask) => dot(key) + HIDDEN,
            _ => HIDDEN,
        })
    }

    fn weight(&self, score: f32, max: f32) -> f32 {
        let factor = self.late_scale() * LOG2_E;
        let exponent = match self.kernel.fault {
            Some(EmptyTileIsNan) => (score - max) * factor,
            _ if score == HIDDEN => HIDDEN,
            Some(ExponentOverflows) => score * factor - max * factor,
            Some(LeavesResidue) => score.mul_add(factor, -max * factor),
            // The fused form is sound while its residue is small.
            _ if (max * factor).abs() < 1024.0 => score.mul_add(factor, -max * factor),
            _ => (score - max) * factor,
        };
        off_by(2, exponent.exp2())
    }

    fn accumulate(&self, partial: &mut Partial, scores: &[f32; TILE], row: usize, start: usize) {
        let (arithmetic, dtype) = (self.kernel.arithmetic, self.problem.dtype());
        let max = scores.iter().copied().fold(partial.max, f32::max);
        if (max - partial.max) * self.late_scale() * LOG2_E > arithmetic.slack(dtype) {
            let shrink = self.weight(partial.max, max);
            partial.out.iter_mut().for_each(|out| *out *= shrink);
            (partial.max, partial.sum) = (max, partial.sum * shrink);
        }
        let weights = scores.map(|score| self.weight(score, partial.max));
        let at = |column| Point::new(self.problem, self.sequence, self.head, row, start + column);
        let drop = |weights: [f32; TILE]| {
            std::array::from_fn(|column| match weights[column] {
                0.0 => 0.0,
                weight => weight * self.kernel.dropout(self.problem, &at(column)),
            })
        };
        for weight in if self.has(NormalisesAfterDropout) { drop(weights) } else { weights } {
            partial.sum += weight;
            if self.has(SumsInHalf) {
                partial.sum = f16::from_f32(partial.sum).to_f32();
            }
        }
        // Values' scales join the weights as shares of the largest, which keeps them in range.
        let scales = self.keys.scales.as_ref().map_or(&[][..], |[_, scales]| &scales[start..]);
        let largest = scales.iter().take(TILE).map(|scale| scale.abs()).reduce(f32::max);
        let round = |column: usize| match (scales.get(column), largest) {
            (Some(scale), _) if self.has(UnderflowsScaledWeights) => {
                f16::from_f32(weights[column] * scale).to_f32()
            }
            (Some(scale), Some(largest)) => {
                arithmetic.round_weight(weights[column] * scale / largest, dtype) * largest
            }
            _ => arithmetic.round_weight(weights[column], dtype),
        };
        // Rounded first: fp8 has no room for dropout's factor.
        let weights = drop(std::array::from_fn(round));
        for (out, column) in partial.out.iter_mut().zip(&self.keys.v) {
            let values = &column[start..column.len().min(start + TILE)];
            *out = arithmetic.dot(*out, &weights[..values.len()], values, dtype);
        }
    }

    fn merge(&self, mut parts: Vec<Partial>) -> (Vec<f32>, f32) {
        for part in &mut parts {
            part.max *= self.late_scale();
            if self.has(MergesByLse) && part.sum > 0.0 {
                part.out.iter_mut().for_each(|out| *out /= part.sum);
                (part.max, part.sum) = (part.max + part.sum.ln(), 1.0);
            }
        }
        let max = parts.iter().map(|part| part.max).fold(self.sink, f32::max);
        let share = |own: f32| if own == HIDDEN { 0.0 } else { (own - max).exp() };
        let sinks = if self.has(RepeatsTheSink) { parts.len() as f32 } else { 1.0 };
        let sum = parts.iter().fold(sinks * share(self.sink), |sum, p| sum + p.sum * share(p.max));
        let is_empty = match self.kernel.fault {
            Some(EmptyRowIsNan) => false,
            Some(TurnsNanToZero) => sum == 0.0 || sum.is_nan(),
            _ => sum == 0.0,
        };
        let feature = |feature: usize| {
            let total: f32 = parts.iter().map(|part| part.out[feature] * share(part.max)).sum();
            if is_empty { 0.0 } else { total / sum * self.v_scale }
        };
        ((0..self.keys.v.len()).map(feature).collect(), max + sum.ln())
    }
}
