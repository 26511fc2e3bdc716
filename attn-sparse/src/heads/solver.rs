//! Picks each head's mode.

use attn_api::Result;

use super::{HeadErrors, HeadMode, HeadTable, Workload};
use crate::invalid;

/// Lets a budget that a table meets exactly survive the rounding of sums.
const SLACK: f64 = 1e-12;

/// Trades [`HeadErrors`] against [cost](HeadTable::cost).
///
/// It starts from full heads, and keeps taking the step to a cheaper mode that adds the least error
/// for what it saves. Each table on that path has the least error of any that costs no more.
#[derive(Clone, Debug)]
pub struct Solver<'e> {
    errors: &'e HeadErrors,
    workload: Workload,
    group: usize,
}

/// One group of heads moves between two of the modes.
struct Step {
    group: usize,
    from: usize,
    to: usize,
    saving: f64,
    error: f64,
}

impl<'e> Solver<'e> {
    /// Costs are counted for `workload`.
    pub fn new(errors: &'e HeadErrors, workload: Workload) -> Self {
        Self { errors, workload, group: 1 }
    }

    /// Gives each `size` neighbouring heads one mode. Decoding reads the keys that any head of a
    /// group needs, so for it pass the query heads of one key and value head.
    #[must_use]
    pub fn by_group(self, size: usize) -> Self {
        Self { group: size, ..self }
    }

    /// A table that costs at most this share of a full one's scores.
    pub fn within_budget(&self, budget: f64) -> Result<HeadTable> {
        if !(0.0..=1.0).contains(&budget) {
            return invalid("budget", format!("{budget} is not a share from 0 to 1"));
        }
        let mut cost = 1.0;
        let table = self.walk(|step| {
            let is_needed = cost > budget + SLACK;
            cost -= if is_needed { step.saving } else { 0.0 };
            is_needed
        })?;
        if cost > budget + SLACK {
            return invalid(
                "budget",
                format!("{budget} is below {cost:.4}, the cost of the cheapest modes"),
            );
        }
        Ok(table)
    }

    /// A cheap table whose [total error](HeadErrors::total) is at most `bound`.
    pub fn within_error(&self, bound: f64) -> Result<HeadTable> {
        if bound.is_nan() || bound < 0.0 {
            return invalid("error bound", format!("{bound} is not 0 or more"));
        }
        let mut left = bound;
        self.walk(|step| {
            let fits = step.error <= left;
            left -= if fits { step.error } else { 0.0 };
            fits
        })
    }

    /// Offers the steps to `take`, best first, leaving out those that follow a refused one.
    fn walk(&self, mut take: impl FnMut(&Step) -> bool) -> Result<HeadTable> {
        let HeadErrors { layers, heads, ref modes } = *self.errors;
        if !heads.is_multiple_of(self.group) {
            return invalid("group size", format!("{} does not divide {heads} heads", self.group));
        }
        let groups = layers * heads / self.group;
        let mut steps: Vec<_> = (0..groups).flat_map(|group| self.path(group, groups)).collect();
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut chosen = vec![0; groups];
        for (_, step) in &steps {
            if chosen[step.group] == step.from && take(step) {
                chosen[step.group] = step.to;
            }
        }
        HeadTable::from_fn(layers, heads, |layer, head| -> HeadMode {
            modes[chosen[(layer * heads + head) / self.group]].0
        })
    }

    /// The lower convex hull of one group's modes, from `Full` on, with each step's slope.
    fn path(&self, group: usize, groups: usize) -> Vec<(f64, Step)> {
        let points = self.errors.modes.iter().map(|(mode, errors)| {
            let error: f64 = errors[group * self.group..][..self.group].iter().sum();
            (mode.cost(self.workload) / groups as f64, error)
        });
        let points: Vec<(f64, f64)> = points.collect();
        let (mut path, mut from, mut least_slope) = (Vec::new(), 0, 0.0);
        loop {
            let steps = points.iter().enumerate().map(|(to, &(cost, error))| Step {
                group,
                from,
                to,
                saving: points[from].0 - cost,
                error: error - points[from].1,
            });
            let steps =
                steps.filter(|step| step.saving > 0.0).map(|step| (step.error / step.saving, step));
            // Among equals the smallest step comes first, so that a budget is met closely.
            let best =
                steps.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.saving.total_cmp(&b.1.saving)));
            let Some((slope, step)) = best else { return path };
            // Rounding must not sort a step ahead of the one that it follows.
            (from, least_slope) = (step.to, slope.max(least_slope));
            path.push((least_slope, step));
        }
    }
}
