//! The online softmax of one tile of rows, and its step: one panel against one tile of keys.

use std::ops::Range;

use super::ahead::Ahead;
use super::cache::Loaded;
use super::results::Totals;
use super::softmax::{self, Exponential};
use super::{Lanes, Lines, Query, dots, outer};
use crate::interpret::Interpreter;
use crate::simd::{self, MAX_LANES, Simd, vectorized};

/// The most lines in a panel of either kind.
pub(super) const MAX_PANEL: usize =
    if outer::PANEL > dots::PANEL { outer::PANEL } else { dots::PANEL };

pub(super) struct State<'a, S: Simd> {
    pub(super) simd: S,
    pub(super) lanes: Lanes,
    /// `D` and `Dv`.
    pub(super) sizes: [usize; 2],
    pub(super) exponential: Exponential,
    pub(super) q: Lines<'a, S::Vector>,
    /// The weighted values so far.
    pub(super) out: Lines<'a, S::Vector>,
    pub(super) maxima: &'a mut [S::Vector],
    pub(super) sums: &'a mut [S::Vector],
    /// One panel's scores, and then its weights.
    pub(super) scores: Lines<'a, S::Vector>,
    /// What the mask program keeps of one panel.
    pub(super) kept: Lines<'a, S::Vector>,
    pub(super) score: Option<Interpreter<'a, S>>,
    pub(super) mask: Option<Interpreter<'a, S>>,
    pub(super) dropout: Option<Interpreter<'a, S>>,
    pub(super) dropout_factor: f32,
}

/// A few lines of a tile of rows, against one tile of keys.
pub(super) struct Panel<'a> {
    pub(super) first_line: usize,
    pub(super) queries: &'a [Query],
    pub(super) keys: Range<usize>,
    pub(super) is_masked: bool,
}

/// The keys that any of these rows sees by the band, both of whose ends grow with the row.
pub(super) fn band_of(queries: &[Query]) -> Range<usize> {
    queries[0].keys.start..queries[queries.len() - 1].keys.end
}

impl<S: Simd> State<'_, S> {
    /// Starts a tile of rows.
    pub(super) fn begin(&mut self, lanes: Lanes) {
        self.lanes = lanes;
        [self.q.stride, self.out.stride] = self
            .sizes
            .map(|size| size.next_multiple_of(MAX_LANES) / S::LANES * lanes.rows_per_line::<S>());
    }

    pub(super) fn panel_lines(&self) -> usize {
        if self.lanes == Lanes::Rows { outer::PANEL } else { dots::PANEL }
    }

    /// Starts a line from its `count` queries, which lie one after another in `rows`.
    pub(super) fn begin_line(&mut self, line: usize, count: usize, rows: &mut [S::Vector]) {
        let (simd, vectors) = (self.simd, self.sizes[0].div_ceil(S::LANES));
        vectorized!(simd, {
            let q = self.q.line(line);
            match self.lanes {
                Lanes::Keys => q[..vectors].copy_from_slice(&rows[..vectors]),
                Lanes::Rows => {
                    rows[count * vectors..S::LANES * vectors].fill(simd.zero());
                    simd.transpose_rows(rows, vectors, q);
                }
            }
            self.out.line(line).fill(simd.zero());
            self.maxima[line] = simd.splat(softmax::NO_MAXIMUM);
            self.sums[line] = simd.zero();
        });
    }

    /// The steps outside which the band and the mask hide the whole panel, unless they hide it all.
    pub(super) fn visible_steps(&mut self, panel: &Panel<'_>) -> Option<Range<usize>> {
        let (lanes, keys, band) = (self.lanes, &panel.keys, band_of(panel.queries));
        let (start, end) = (band.start.max(keys.start), band.end.min(keys.end));
        if start >= end {
            return None;
        }
        let first = lanes.steps_within::<S>(start - keys.start);
        let steps = first..lanes.steps_touching::<S>(end - keys.start);
        let Some(mask) = self.mask.as_mut().filter(|_| panel.is_masked) else { return Some(steps) };

        let lines = panel.queries.chunks(lanes.rows_per_line::<S>()).enumerate();
        let visible = lines.filter_map(|(line, queries)| {
            let kept = &mut self.kept.line(line)[steps.clone()];
            mask.run(queries, first, kept);
            softmax::kept_steps(self.simd, kept)
        });
        let visible = visible.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        Some(first + visible.start..first + visible.end)
    }

    /// Adds a panel's [visible steps](Self::visible_steps) of a loaded tile of keys and values.
    pub(super) fn attend(
        &mut self,
        panel: &Panel<'_>,
        steps: Range<usize>,
        Loaded { rows: [keys, values], scales }: &Loaded<'_, S::Vector>,
        ahead: &mut [Ahead<'_>; 2],
    ) {
        let (simd, lanes, first) = (self.simd, self.lanes, panel.first_line);
        let lines = panel.queries.chunks(lanes.rows_per_line::<S>());
        let (count, per_step) = (lines.len(), lanes.keys_per_step::<S>());
        let visible = steps.start * per_step..panel.keys.len().min(steps.end * per_step);
        let (keys, values) = (keys.slice(visible.clone()), values.slice(visible));

        // Queries times keys.
        let (q, scores) = (self.q.from(first, 0), self.scores.from(0, 0));
        match lanes {
            Lanes::Rows => {
                outer::scores(simd, count, q, keys, self.sizes[0], scores, &mut ahead[0])
            }
            Lanes::Keys => dots::scores(simd, count, q, keys, scores, &mut ahead[0]),
        }

        // Change, hide and exponentiate the scores.
        let mut rescale = [bytemuck::Zeroable::zeroed(); MAX_PANEL];
        for (line, queries) in lines.enumerate() {
            if let Some([of_keys, _]) = scales {
                let scores = &mut self.scores.line(line)[..steps.len()];
                softmax::scale_by_key(simd, lanes, of_keys, steps.start, scores);
            }
            self.change_and_hide(panel, line, queries, &steps);
            let scores = &mut self.scores.line(line)[..steps.len()];
            let totals = [&mut self.maxima[first + line], &mut self.sums[first + line]];
            softmax::update(simd, lanes, self.exponential, scores, totals, &mut rescale[line]);
            if let Some(dropout) = &mut self.dropout {
                let kept = &mut self.kept.line(line)[..steps.len()];
                dropout.run(queries, steps.start, kept);
                softmax::drop_out(simd, kept, self.dropout_factor, scores);
            }
            if let Some([_, of_values]) = scales {
                softmax::scale_by_key(simd, lanes, of_values, steps.start, scores);
            }
        }

        // Weights times values.
        let (weights, out) = (self.scores.from(0, 0), self.out.from(first, 0));
        let (rescale, ahead) = (&rescale[..count], &mut ahead[usize::from(!ahead[1].is_done())]);
        match lanes {
            Lanes::Rows => outer::accumulate(simd, rescale, weights, values, out, ahead),
            Lanes::Keys => dots::accumulate(simd, rescale, weights, values, out, ahead),
        }
    }

    /// Runs the score program over one line of a panel, and makes its hidden scores `-inf`.
    #[inline(always)]
    pub(super) fn change_and_hide(
        &mut self,
        panel: &Panel<'_>,
        line: usize,
        queries: &[Query],
        steps: &Range<usize>,
    ) {
        let scores = &mut self.scores.line(line)[..steps.len()];
        if let Some(change) = &mut self.score {
            change.run(queries, steps.start, scores);
        }
        if panel.is_masked {
            softmax::hide_masked(self.simd, &self.kept.line(line)[steps.clone()], scores);
        }
        softmax::hide_outside_band(self.simd, self.lanes, queries, &panel.keys, steps, scores);
    }

    /// Copies a line's weighted values into `rows`, one row after another.
    pub(super) fn end_line(&mut self, line: usize, rows: &mut [S::Vector]) {
        let (simd, vectors) = (self.simd, self.sizes[1].div_ceil(S::LANES));
        let out = self.out.line(line);
        match self.lanes {
            Lanes::Keys => rows[..vectors].copy_from_slice(&out[..vectors]),
            Lanes::Rows => vectorized!(simd, {
                for index in 0..vectors {
                    simd.transpose(&out[index * S::LANES..], 1, &mut rows[index..], vectors);
                }
            }),
        }
    }

    pub(super) fn totals(&self, line: usize, row: usize) -> Totals {
        let (maxima, sums) = (simd::lanes(&self.maxima[line]), simd::lanes(&self.sums[line]));
        let sum = if self.lanes == Lanes::Keys { sums.iter().sum() } else { sums[row] };
        Totals { maximum: maxima[row], sum }
    }
}
