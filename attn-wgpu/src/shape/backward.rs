//! Sizes for `backward/cooperative.wgsl`, whose head explains the names.

use super::cooperative::{self, padded};
use super::{COOPERATIVE, Demand, Gives, Loop, ROOMY_FEATURES, Shape};
use crate::capabilities::{Capabilities, Matrices};

/// A workgroup's subgroups, and the tile of each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strips {
    pub(crate) subgroups: usize,
    pub(crate) held_blocks: usize,
    pub(crate) streamed_blocks: usize,
}

/// The most features of one gradient in a workgroup.
const SLICE: usize = 128;

pub(super) fn shapes(device: &Capabilities, demand: Demand) -> Vec<Shape> {
    let Some(matrices) = cooperative::matrices_for(device, demand) else { return Vec::new() };
    let mut all = Vec::new();
    if device.is_software() {
        all.push([2, 1, 1]);
    } else if matrices.side == 8 {
        all.extend([[4, 2, 2], [4, 1, 1]]);
    } else {
        // Measured: more subgroups hide more than a second held block saves in reads.
        let is_narrow = demand.head_size.max(demand.value_size) <= 64;
        all.extend((is_narrow && demand.gives.holds_keys()).then_some([4, 1, 1]));
        all.extend([[8, 1, 1], [4, 1, 1], [2, 1, 1]]);
    }
    let strips = |[subgroups, held_blocks, streamed_blocks]: [usize; 3]| Strips {
        subgroups,
        held_blocks,
        streamed_blocks,
    };
    all.into_iter().filter_map(|sizes| strips(sizes).shape(device, matrices, demand)).collect()
}

impl Strips {
    /// `None` if a tile cannot be shared out evenly at this device's subgroup width.
    pub(crate) fn shape(
        self,
        device: &Capabilities,
        matrices: Matrices,
        demand: Demand,
    ) -> Option<Shape> {
        let Self { subgroups, held_blocks, streamed_blocks } = self;
        let Matrices { side, is_half } = matrices;
        let (narrowest, width) = device.subgroup_widths.clone()?.into_inner();
        let [row_blocks, key_blocks] = match demand.gives.holds_keys() {
            true => [streamed_blocks, held_blocks],
            false => [held_blocks, streamed_blocks],
        };
        let (own_rows, own_keys) = (row_blocks * side, key_blocks * side);
        let row_lanes = (width / own_rows).max(2);
        if row_lanes > own_keys / 4 || !(own_rows * row_lanes).is_multiple_of(width) {
            return None;
        }

        let (threads, streamed) = (subgroups * width, streamed_blocks * side);
        let piece = cooperative::piece(device, demand);
        let sizes = [demand.head_size, demand.value_size];
        let [first, second] = sizes.map(|size| size.next_multiple_of(32));
        let slices = demand.slices(SLICE);
        let pairs = |features: usize| features.div_ceil(slices * 2 * side);
        let fetches = |features: usize| (streamed * features / piece).div_ceil(threads);
        let tiles = subgroups * own_rows * padded(2 * own_keys);
        let operands = 2 * streamed * (padded(first) + padded(second)) + tiles;
        let mut flags = cooperative::flags(device, matrices)?;
        flags.push(("TEAMS_WAIT_APART", narrowest == width && device.has_subgroup_barriers));
        // Fetching a step ahead hides the wait, unless its registers would spill others.
        let is_crowded = demand.gives == Gives::KeysAndValues && first.max(second) > ROOMY_FEATURES;
        flags.push(("PREFETCHES_TERMS", demand.gives.holds_keys() && !is_crowded));
        Some(Shape {
            family: COOPERATIVE,
            main_loop: Loop::Cooperative { is_half },
            gives: demand.gives,
            held: subgroups * held_blocks * side,
            streamed,
            threads,
            piece,
            reads_whole_pieces: sizes == [first, second],
            slices,
            shared_memory: operands * if is_half { 2 } else { 4 } + tiles * 4,
            is_compact: false,
            sizes: vec![
                ("SIDE", side),
                ("WIDTH", width),
                ("HELD_BLOCKS", held_blocks),
                ("STREAMED_BLOCKS", streamed_blocks),
                ("ROW_BLOCKS", row_blocks),
                ("KEY_BLOCKS", key_blocks),
                ("FIRST_BLOCKS", first / side),
                ("SECOND_BLOCKS", second / side),
                ("FIRST_PAIRS", pairs(first)),
                ("SECOND_PAIRS", pairs(second)),
                ("FIRST_FETCHES", fetches(first)),
                ("SECOND_FETCHES", fetches(second)),
                ("ROW_LANES", row_lanes),
                ("LANE_QUADS", own_keys / 4 / row_lanes),
                ("PASSES", own_rows * row_lanes / width),
            ],
            flags,
        })
    }
}
