//! Writes finished rows, and keeps and merges the parts of split ones.

use std::sync::atomic::{AtomicUsize, Ordering};

use attn_api::backend::{Call, Problem, Sequence};
use attn_sparse::schedule::Merge;

use super::{Query, softmax};
use crate::plan::Plan;
use crate::simd::{Simd, vectorized};
use crate::tensor::{Input, Output};

/// Floats in one row of a partial result: its maximum, its sum, and its weighted values.
pub(crate) fn partial_len(problem: &Problem) -> usize {
    2 + problem.value_size()
}

/// A row's softmax so far. The two stay apart, since a large maximum would swallow the sum's log.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    /// In the kernel's [unit](softmax::score_unit).
    pub(super) maximum: f32,
    pub(super) sum: f32,
}

/// The outputs and the workspace of one run.
pub(super) struct Results<'a> {
    call: &'a Call<'a>,
    plan: &'a Plan,
    out: Output<'a>,
    lse: Option<Output<'a>>,
    sinks: Option<Input<'a>>,
    value_scales: Option<Input<'a>>,
    partials: *mut f32,
    /// The parts of each merge that are still running.
    pending: Vec<AtomicUsize>,
}

// SAFETY: `partials` is reached only by unsafe methods, whose callers keep the threads apart.
unsafe impl Sync for Results<'_> {}

impl<'a> Results<'a> {
    pub(super) fn new(call: &'a mut Call<'_>, plan: &'a Plan) -> Self {
        let out = call.out().host_ptr().expect("a call's tensors are in its backend's memory");
        let lse = call.lse().and_then(|mut lse| lse.host_ptr());
        let partials = call.workspace().and_then(|mut workspace| workspace.host_ptr());
        assert!(partials.is_some() || plan.workspace_bytes == 0);
        let (call, problem) = (&*call, call.problem());
        // SAFETY: these are the call's outputs, which stay exclusively borrowed for `'a`.
        let output = |(start, operand)| unsafe { Output::new(start, operand) };
        let scales = call.input_scales().zip(problem.input_scales());
        let merges = plan.schedule.merges().iter();
        Self {
            call,
            plan,
            out: output((out, problem.out())),
            lse: lse.zip(problem.lse()).map(output),
            sinks: call.sinks().zip(problem.sinks()).map(|(view, sinks)| Input::new(view, sinks)),
            value_scales: scales.map(|(views, operands)| Input::new(views[2], &operands[2])),
            partials: partials.unwrap_or_default().cast(),
            pending: merges.map(|merge| AtomicUsize::new(merge.partials().len())).collect(),
        }
    }

    pub(super) fn call(&self) -> &'a Call<'a> {
        self.call
    }

    /// Normalises a row's weighted values in place, and writes them and the LSE.
    ///
    /// # Safety
    ///
    /// No other thread may write this row.
    pub(super) unsafe fn write<S: Simd>(
        &self,
        simd: S,
        sequence: &Sequence,
        query: &Query,
        totals: Totals,
        values: &mut [S::Vector],
    ) {
        let problem = self.call.problem();
        let is_padding = query.row >= sequence.q_len();
        let sinks = self.sinks.filter(|_| !is_padding);
        let sink = sinks.map(|sinks| f64::from(sinks.float([0, query.head, 0, 0])));
        let maximum = f64::from(totals.maximum) * f64::from(softmax::score_unit(problem));
        let sum = f64::from(totals.sum);
        let denominator = sink.map_or(sum, |sink| sum + (sink - maximum).exp()) as f32;
        let factor = self.value_scales.map_or(1.0, |scales| {
            scales.float([sequence.index(), query.head / problem.group_size(), 0, 0])
        });

        let at = [sequence.q_batch(), query.out_head, sequence.q_start() + query.row];
        let floats: &mut [f32] = bytemuck::cast_slice_mut(values);
        vectorized!(simd, {
            for value in floats {
                *value = if totals.sum == 0.0 { 0.0 } else { *value / denominator * factor };
            }
        });
        // SAFETY: the caller has this row to itself.
        unsafe { self.out.write(simd, at, values) };
        if let Some(out) = &self.lse {
            let lse = maximum + sum.ln();
            let lse = sink.map_or(lse, |sink| log_add_exp(lse, sink));
            // SAFETY: as above.
            unsafe { out.write_floats(at, &[lse as f32]) };
        }
    }

    /// Writes a head that is off.
    ///
    /// # Safety
    ///
    /// No other thread may write this head.
    pub(super) unsafe fn zero(&self, head: usize) {
        // SAFETY: the caller has the head to itself.
        unsafe {
            self.out.fill_head(head, 0.0);
            self.lse.iter().for_each(|lse| lse.fill_head(head, f32::NEG_INFINITY));
        }
    }

    fn partial(&self, slot: usize, row: usize) -> *mut [f32] {
        let (row, len) = (self.plan.partial_rows[slot] + row, partial_len(self.call.problem()));
        assert!(row < self.plan.partial_rows[slot + 1]);
        let start = self.partials.wrapping_add(row * len);
        std::ptr::slice_from_raw_parts_mut(start, len)
    }

    /// Keeps row `row` of a split item's tile.
    ///
    /// # Safety
    ///
    /// Only the thread that runs the slot's item may call this, and before it calls
    /// [`finish_part`](Self::finish_part).
    pub(super) unsafe fn keep(&self, slot: usize, row: usize, totals: Totals, values: &[f32]) {
        // SAFETY: the plan asked for a workspace that holds every slot, and this one is ours.
        let (head, kept) = unsafe { &mut *self.partial(slot, row) }.split_at_mut(2);
        head.copy_from_slice(&[totals.maximum, totals.sum]);
        kept.copy_from_slice(&values[..kept.len()]);
    }

    /// Counts a slot as complete. The thread that completes a row tile's last slot gets its merge.
    pub(super) fn finish_part(&self, slot: usize) -> Option<&'a Merge> {
        let merges = self.plan.schedule.merges();
        let index = merges.partition_point(|merge| merge.partials().end <= slot);
        (self.pending[index].fetch_sub(1, Ordering::AcqRel) == 1).then(|| &merges[index])
    }

    /// Adds up the parts of one row into `values`, in the order of their keys.
    ///
    /// # Safety
    ///
    /// `merge` must come from [`finish_part`](Self::finish_part).
    pub(super) unsafe fn merge(&self, merge: &Merge, row: usize, values: &mut [f32]) -> Totals {
        // SAFETY: every part is complete, and the counter ordered its writes before these reads.
        let parts = merge.partials().map(|slot| unsafe { &*self.partial(slot, row) });
        let maximum = parts.clone().fold(softmax::NO_MAXIMUM, |most, part| most.max(part[0]));
        let unit = softmax::score_unit(self.call.problem());
        let mut sum = 0.0;
        values.fill(0.0);
        for part in parts {
            let weight = ((part[0] - maximum) * unit).exp();
            sum += weight * part[1];
            values.iter_mut().zip(&part[2..]).for_each(|(value, part)| *value += weight * part);
        }
        Totals { maximum, sum }
    }
}

/// `ln(exp(a) + exp(b))`, keeping a NaN from either.
fn log_add_exp(a: f64, b: f64) -> f64 {
    let (larger, smaller) = if a > b { (a, b) } else { (b, a) };
    if smaller == f64::NEG_INFINITY { larger } else { larger + (smaller - larger).exp().ln_1p() }
}
