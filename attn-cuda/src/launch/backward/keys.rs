//! The items of the kernel that holds keys.

use std::cmp::Reverse;
use std::collections::HashMap;

use attn_api::Result;
use attn_api::backend::BackwardProblem;
use attn_sparse::schedule::{KeySchedule, Tiling};

use crate::launch::arguments::Item;
use crate::launch::work::{Items, ListEntry, push_list};

/// Every slot of dK and dV is in one item. Their tile lists join `lists`.
pub(super) fn list(
    problem: &BackwardProblem,
    tiling: Tiling,
    lists: &mut Vec<ListEntry>,
) -> Result<Items> {
    let schedule = KeySchedule::new(problem, tiling)?;
    let (mut items, mut written) = (Items::default(), HashMap::new());
    for scheduled in schedule.items() {
        // The tiling is folded, so the whole group has one list.
        for (head, runs) in schedule.heads(scheduled) {
            let sequence = problem.sequence(scheduled.sequence());
            let mut item = Item::new(&sequence, head, scheduled.index() * tiling.keys());
            item.tiles = scheduled.tiles() as u32;
            let own = &schedule.runs()[runs.clone()];
            if problem.mask().is_some() {
                item.list =
                    *written.entry(runs).or_insert_with(|| push_list(lists, item.tiles, own));
            } else if let Some(run) = own.first() {
                item.first_tile = run.tiles().start as u32;
            }
            items.push(item)?;
        }
    }
    items.listed.sort_by_key(|item| Reverse(item.tiles));

    // Slots that hold no keys are as keys that no row sees.
    let no_tiles = push_list(lists, 0, &[]);
    for (batch, slots) in problem.unused_keys() {
        for head in (0..problem.q_heads()).step_by(problem.group_size()) {
            for first in (0..slots.len()).step_by(tiling.keys()) {
                let mut item = Item::of_slots(batch, slots.clone(), head, first);
                item.list = no_tiles;
                items.push(item)?;
            }
        }
    }
    Ok(items)
}
