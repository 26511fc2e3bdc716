//! The items of the backward pass's kernels. Every row of every gradient is in one of them.

use std::ops::Range;

use attn_api::Result;
use attn_api::backend::{BackwardProblem, Problem, Sequence};
use attn_sparse::schedule::{KeySchedule, Schedule, Splitting, Tiling};

use crate::codegen::Variant;
use crate::launch::arguments::Item;
use crate::launch::work::{Items, Lister, Work};

/// Adds the tiles in `runs`, and the head that the item has in the output.
fn with_tiles(
    work: &mut Work,
    lister: &mut Lister<'_>,
    runs: Range<usize>,
    problem: &Problem,
    (sequence, head, first): (usize, usize, usize),
) -> Result<Item> {
    let mut item = Item::new(&problem.sequence(sequence), head, first);
    item.value_tile = problem.out_head(head).unwrap_or(0) as u32;
    lister.describe(work, runs, (sequence, head), &mut item)?;
    Ok(item)
}

/// Those of the kernel that holds queries.
pub(super) fn of_queries(problem: &Problem, variant: &Variant, workers: usize) -> Result<Work> {
    let held = variant.shape.rows;
    let tiling = Tiling::new(held, variant.shape.keys);
    let mut schedule = Schedule::new(problem, tiling, Splitting::Always(1))?;
    // One head at a time keeps the least in L2.
    schedule.balance(problem, 0, workers);
    let mut work = Work::default();
    let mut lister = Lister::new(problem, schedule.runs(), variant);
    for scheduled in schedule.items() {
        let tile = scheduled.row_tile();
        let place = (tile.sequence(), tile.head(), tile.index() * held);
        let item = with_tiles(&mut work, &mut lister, scheduled.runs(), problem, place)?;
        work.main.push(item)?;
    }

    // The rows of an inactive head are as padding.
    let no_tiles = lister.empty_list(&mut work)?;
    for head in (0..problem.q_heads()).filter(|&head| !problem.is_active(head)) {
        for sequence in problem.sequences() {
            for first in (0..sequence.rows()).step_by(held) {
                work.main.push(Item::of_padding(&sequence, head, first, no_tiles))?;
            }
        }
    }
    Ok(work)
}

/// Those of a kernel that holds keys. Only the first item of each chain is counted.
pub(super) fn of_keys(
    problem: &BackwardProblem,
    variant: &Variant,
    workers: usize,
) -> Result<Work> {
    let held = variant.shape.rows;
    let mut schedule = KeySchedule::new(problem, Tiling::new(variant.shape.keys, held))?;
    schedule.balance(workers);
    let (mut work, mut later) = (Work::default(), Items::default());
    let mut lister = Lister::new(problem, schedule.runs(), variant);
    for scheduled in schedule.items() {
        let mut heads = schedule.heads(scheduled).enumerate().peekable();
        while let Some((link, (head, runs))) = heads.next() {
            let place = (scheduled.sequence(), head, scheduled.index() * held);
            let mut item = with_tiles(&mut work, &mut lister, runs, problem, place)?;
            if heads.peek().is_some() {
                item.partial = (later.count + usize::from(link > 0)) as i32;
            }
            if link == 0 { &mut work.main } else { &mut later }.push(item)?;
        }
    }

    // Slots that hold no keys, and the keys of inactive groups, are as keys that no row sees.
    let (no_tiles, unused) = (lister.empty_list(&mut work)?, problem.unused_keys());
    let slots_of = |sequence: Sequence| {
        (sequence.kv_batch(), sequence.kv_start()..sequence.kv_start() + sequence.kv_len())
    };
    for kv_head in 0..problem.kv_heads() {
        let unread = problem.sequences().take_while(|_| !problem.is_kv_active(kv_head));
        for (batch, slots) in unused.iter().cloned().chain(unread.map(slots_of)) {
            for first in (0..slots.len()).step_by(held) {
                let head = kv_head * problem.group_size();
                work.main.push(Item::of_slots(batch, slots.clone(), head, first, no_tiles))?;
            }
        }
    }

    let chains = work.main.count;
    later.listed.into_iter().try_for_each(|item| work.main.push(item))?;
    for item in work.main.listed.iter_mut().filter(|item| item.partial >= 0) {
        item.partial = item.partial.wrapping_add(chains as i32);
    }
    work.main.count = chains;
    Ok(work)
}
