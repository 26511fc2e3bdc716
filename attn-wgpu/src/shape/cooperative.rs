//! Sizes for `cooperative.wgsl`, whose head explains the names.

use attn_api::DType;

use super::{COOPERATIVE, Demand, Loop, Shape};
use crate::capabilities::{Capabilities, Matrices};

/// How a workgroup's subgroups share a tile.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) row_groups: usize,
    pub(crate) column_groups: usize,
    pub(crate) row_blocks: usize,
    pub(crate) key_blocks: usize,
    /// The most output features in a workgroup.
    pub(crate) slice: usize,
    pub(crate) piece: usize,
}

pub(super) fn matrices_for(device: &Capabilities, demand: Demand) -> Option<Matrices> {
    // f16 holds every fp8 and int8 value, but not the range of bf16.
    let fits_half = matches!(demand.dtype, DType::F16 | DType::F8E4M3);
    device.matrices.iter().copied().find(|matrices| fits_half || !matrices.is_half)
}

pub(super) fn piece(device: &Capabilities, demand: Demand) -> usize {
    if device.is_software() { 4 } else { demand.widest_piece() }
}

/// The elements of a row in workgroup memory.
pub(super) fn padded(elements: usize) -> usize {
    elements + 8
}

/// The conditions that both passes have.
pub(super) fn flags(
    device: &Capabilities,
    matrices: Matrices,
) -> Option<Vec<(&'static str, bool)>> {
    let widths = device.subgroup_widths.as_ref()?;
    Some(vec![
        ("SIDE_IS_16", matrices.side == 16),
        ("WIDTH_IS_FIXED", widths.start() == widths.end()),
        // Metal loads a matrix only from an array of scalars.
        ("CELLS_ARE_SCALARS", device.is_metal),
    ])
}

pub(super) fn shapes(device: &Capabilities, demand: Demand) -> Vec<Shape> {
    let Some(matrices) = matrices_for(device, demand) else { return Vec::new() };
    let piece = piece(device, demand);
    let grid = |[row_groups, column_groups, row_blocks, key_blocks]: [usize; 4], slice| Grid {
        row_groups,
        column_groups,
        row_blocks,
        key_blocks,
        slice,
        piece,
    };
    let size = demand.head_size.max(demand.value_size);
    let mut grids = Vec::new();
    if matrices.side == 8 {
        if !device.is_software() {
            grids.push(grid([2, 2, 2, 2], 128));
        }
        grids.extend([128, 64, 32].map(|slice| grid([2, 2, 1, 1], slice)));
        grids.push(grid([1, 1, 1, 1], 32));
    } else {
        // The taller the tile, the fewer times each key and value passes through workgroup memory.
        if demand.held > 64 && size > 64 {
            grids.push(if size <= 128 { grid([4, 2, 2, 1], 128) } else { grid([8, 1, 1, 1], 256) });
        }
        if demand.held > 32 && size <= 128 {
            grids.push(grid([2, 2, 2, 1], 128));
        }
        grids.push(grid(if demand.held > 16 { [2, 2, 1, 1] } else { [1, 4, 1, 1] }, 256));
        grids.push(grid([1, 2, 1, 1], 256));
        grids.extend([256, 128, 64].map(|slice| grid([2, 1, 1, 1], slice)));
    }
    grids.into_iter().filter_map(|grid| grid.shape(device, matrices, demand)).collect()
}

impl Grid {
    /// `None` if the softmax cannot be shared out evenly at this device's subgroup widths.
    pub(crate) fn shape(
        self,
        device: &Capabilities,
        matrices: Matrices,
        demand: Demand,
    ) -> Option<Shape> {
        let Matrices { side, is_half } = matrices;
        let (narrowest, widest) = device.subgroup_widths.clone()?.into_inner();
        let rows = self.row_groups * self.row_blocks * side;
        let keys = self.column_groups * self.key_blocks * side;
        let threads = self.row_groups * self.column_groups * widest;
        let row_lanes = (threads / rows).max(2);
        if row_lanes > narrowest.min(keys / 4) || !(rows * row_lanes).is_multiple_of(threads) {
            return None;
        }

        // Rounded up, so that nearby head sizes share a kernel.
        let features = demand.head_size.next_multiple_of(32);
        let slices = demand.value_size.div_ceil(self.slice);
        let chunks = demand.value_size.div_ceil(slices * keys);
        let slice = chunks * keys;
        let scales = if demand.is_quantised { 8 * keys } else { 0 };
        let operands = keys * (padded(features) + padded(slice)) + rows * padded(keys);
        let fetches = |features: usize| (keys * features / self.piece).div_ceil(threads);
        Some(Shape {
            family: COOPERATIVE,
            main_loop: Loop::Cooperative { is_half },
            gives: demand.gives,
            held: rows,
            streamed: keys,
            threads,
            piece: self.piece,
            reads_whole_pieces: [demand.head_size, demand.value_size] == [features, slices * slice],
            slices,
            shared_memory: operands * if is_half { 2 } else { 4 }
                + rows * padded(keys) * 4
                + scales,
            is_compact: false,
            sizes: vec![
                ("SIDE", side),
                ("ROW_GROUPS", self.row_groups),
                ("COLUMN_GROUPS", self.column_groups),
                ("ROW_BLOCKS", self.row_blocks),
                ("KEY_BLOCKS", self.key_blocks),
                ("FIRST_BLOCKS", features / side),
                ("SECOND_BLOCKS", slice / side),
                ("CHUNKS", chunks),
                ("ROW_LANES", row_lanes),
                ("SHUFFLES", row_lanes.ilog2() as usize),
                ("LANE_QUADS", keys / 4 / row_lanes),
                ("PASSES", rows * row_lanes / threads),
                ("FIRST_FETCHES", fetches(features)),
                ("SECOND_FETCHES", fetches(slice)),
            ],
            flags: flags(device, matrices)?,
        })
    }
}
