//! Values that differ by head or sequence, and the tables that carry them into an expression.

use std::ops::Range;

use attn_api::backend::{Problem, Sequence};
use attn_api::expr::{Coords, I32, Table};
use attn_api::internal::check_room;
use attn_api::limits::{MAX_LENGTH, MAX_TABLE_LENGTH};
use attn_api::{Region, Result};

use crate::{check_limit, invalid};

/// One value for the whole problem, or one for each query head, each sequence, or each of both.
///
/// A bare value converts to the first kind. Planning fails if the count is not the problem's.
#[derive(Clone, Debug)]
pub struct Per<T> {
    axes: Axes,
    values: Vec<T>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Axes {
    Neither,
    Head,
    Sequence,
    Both { heads: usize },
}

impl<T> From<T> for Per<T> {
    fn from(value: T) -> Self {
        Self { axes: Axes::Neither, values: vec![value] }
    }
}

impl<T> Per<T> {
    /// One value for each query head.
    pub fn head(values: impl IntoIterator<Item = T>) -> Self {
        Self { axes: Axes::Head, values: values.into_iter().collect() }
    }

    /// One value for each sequence.
    pub fn sequence(values: impl IntoIterator<Item = T>) -> Self {
        Self { axes: Axes::Sequence, values: values.into_iter().collect() }
    }

    /// The values of all `heads` heads of the first sequence, then those of the second, and so on.
    pub fn sequence_and_head(heads: usize, values: impl IntoIterator<Item = T>) -> Self {
        Self { axes: Axes::Both { heads }, values: values.into_iter().collect() }
    }

    pub(super) fn values(&self) -> &[T] {
        &self.values
    }

    pub(super) fn map<'a, U>(&'a self, convert: impl FnMut(&'a T) -> U) -> Per<U> {
        Per { axes: self.axes, values: self.values.iter().map(convert).collect() }
    }
}

/// A [`Per`] of integers, which both an expression and the host can read.
#[derive(Clone, Debug)]
pub(super) struct Numbers {
    axes: Axes,
    table: Table<i32>,
}

impl Numbers {
    /// Further than any key is from any query. A larger size means the same, but its sums could
    /// wrap, and a window that can wrap is not taken into the band.
    const ENDLESS: usize = 2 * MAX_LENGTH;

    pub(super) fn new(sizes: impl Into<Per<usize>>) -> Self {
        let Per { axes, values } = sizes.into();
        Self { axes, table: Table::new(values.iter().map(|&size| size.min(Self::ENDLESS) as i32)) }
    }

    pub(super) fn at<'t>(&self, at: Coords<'t>) -> I32<'t> {
        match self.axes {
            Axes::Neither => at.parameter(self.table.values()[0]),
            Axes::Head => self.table.at(at.head()),
            Axes::Sequence => self.table.at(at.batch()),
            Axes::Both { heads } => self.table.at(at.batch() * heads as i32 + at.head()),
        }
    }

    /// The values of some heads of one sequence.
    pub(super) fn of(
        &self,
        sequence: &Sequence,
        heads: Range<usize>,
    ) -> impl Iterator<Item = usize> + Clone + use<'_> {
        let index = sequence.index();
        let entries = match self.axes {
            Axes::Neither => 0..1,
            Axes::Head => heads,
            Axes::Sequence => index..index + 1,
            Axes::Both { heads: all } => index * all + heads.start..index * all + heads.end,
        };
        self.table.values().get(entries).unwrap_or_default().iter().map(|&value| value as usize)
    }

    pub(super) fn over(&self, region: &Region) -> impl Iterator<Item = usize> + Clone + use<'_> {
        self.of(region.sequence(), region.heads())
    }

    pub(super) fn check(&self, mask: &'static str, problem: &Problem) -> Result<()> {
        let (given, sequences, heads) =
            (self.table.len(), problem.sequences().len(), problem.q_heads());
        let wanted = match self.axes {
            Axes::Head if given != heads => format!("{heads} heads"),
            Axes::Sequence if given != sequences => format!("{sequences} sequences"),
            Axes::Both { heads: own }
                if own != heads || Some(given) != sequences.checked_mul(heads) =>
            {
                format!("{sequences} sequences of {heads} heads, in rows of {own}")
            }
            _ => return Ok(()),
        };
        invalid(mask, format!("{given} values for {wanted}"))
    }

    pub(super) fn check_positive(&self, mask: &'static str, problem: &Problem) -> Result<()> {
        if self.table.values().contains(&0) {
            return invalid(mask, "a size is 0, but must be at least 1");
        }
        self.check(mask, problem)
    }

    /// [`check`](Self::check), and then `fault` of each value with each sequence that it is for.
    pub(super) fn check_each(
        &self,
        mask: &'static str,
        problem: &Problem,
        fault: impl Fn(&Sequence, usize) -> Option<String>,
    ) -> Result<()> {
        self.check(mask, problem)?;
        let are_alike = problem.is_uniform() && matches!(self.axes, Axes::Neither | Axes::Head);
        for sequence in problem.sequences().take(if are_alike { 1 } else { usize::MAX }) {
            let mut values = self.of(&sequence, 0..problem.q_heads());
            if let Some(fault) = values.find_map(|value| fault(&sequence, value)) {
                return invalid(mask, format!("in sequence {}, {fault}", sequence.index()));
            }
        }
        Ok(())
    }
}

/// Where a [`Per`] of lists lies, end to end, in one table.
#[derive(Clone, Debug)]
pub(super) struct Lists {
    starts: Numbers,
    pub(super) lens: Numbers,
}

impl Lists {
    /// Places lists of these lengths, before any memory is spent on them.
    pub(super) fn new(lens: Per<usize>) -> Result<Self> {
        let mut total = 0_usize;
        let starts = lens.map(|&len| {
            let start = total;
            total = total.saturating_add(len);
            start
        });
        check_limit("the length of a mask's table", total, MAX_TABLE_LENGTH)?;
        // The table, as it doubles, and what it is made from.
        check_room(total, 2 * size_of::<u32>())?;
        Ok(Self { starts: Numbers::new(starts), lens: Numbers::new(lens) })
    }

    /// The place in the table of this score's list's entry `index`, clamped into that list.
    pub(super) fn place<'t>(&self, at: Coords<'t>, index: I32<'t>) -> I32<'t> {
        self.starts.at(at) + index.clamp(at.constant(0), self.lens.at(at) - at.constant(1))
    }
}

/// Why a sequence is not the `len` tokens that a mask describes, if it is not.
pub(super) fn length_fault(sequence: &Sequence, len: usize) -> Option<String> {
    let (keys, first) = (sequence.kv_len(), i64::from(sequence.q_offset()));
    let end = first + sequence.q_len() as i64;
    if keys != len {
        return Some(format!("there are {keys} keys, but the mask was built for {len}"));
    }
    let strays = first < end && (first < 0 || end > len as i64);
    strays
        .then(|| format!("the queries are at {first}..{end}, but the mask was built for 0..{len}"))
}
