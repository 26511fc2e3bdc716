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

pub(super) fn shapes(device: &Capabilities, demand: Demand) -> Vec<Shape> {
    // f16 holds every fp8 value, but not the range of bf16.
    let fits_half = matches!(demand.dtype, DType::F16 | DType::F8E4M3);
    let Some(&matrices) = device.matrices.iter().find(|m| fits_half || !m.is_half) else {
        return Vec::new();
    };
    let piece = if device.is_software() { 4 } else { demand.widest_piece() };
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
        if demand.rows > 64 && size > 64 {
            grids.push(if size <= 128 { grid([4, 2, 2, 1], 128) } else { grid([8, 1, 1, 1], 256) });
        }
        if demand.rows > 32 && size <= 128 {
            grids.push(grid([2, 2, 2, 1], 128));
        }
        grids.push(grid(if demand.rows > 16 { [2, 2, 1, 1] } else { [1, 4, 1, 1] }, 256));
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
        let padded = |elements: usize| elements + 8;
        let operands = keys * (padded(features) + padded(slice)) + rows * padded(keys);
        let fetches = |features: usize| (keys * features / self.piece).div_ceil(threads);
        Some(Shape {
            family: COOPERATIVE,
            main_loop: Loop::Cooperative { is_half },
            rows,
            keys,
            threads,
            piece: self.piece,
            feature_step: features,
            slice,
            shared_memory: operands * if is_half { 2 } else { 4 } + rows * padded(keys) * 4,
            is_compact: false,
            sizes: vec![
                ("SIDE", side),
                ("ROW_GROUPS", self.row_groups),
                ("COLUMN_GROUPS", self.column_groups),
                ("ROW_BLOCKS", self.row_blocks),
                ("KEY_BLOCKS", self.key_blocks),
                ("HEAD_BLOCKS", features / side),
                ("CHUNKS", chunks),
                ("ROW_LANES", row_lanes),
                ("SHUFFLES", row_lanes.ilog2() as usize),
                ("LANE_QUADS", keys / 4 / row_lanes),
                ("PASSES", rows * row_lanes / threads),
                ("K_FETCHES", fetches(features)),
                ("V_FETCHES", fetches(slice)),
            ],
            flags: vec![
                ("SIDE_IS_16", side == 16),
                ("WIDTH_IS_FIXED", narrowest == widest),
                // Metal loads a matrix only from an array of scalars.
                ("CELLS_ARE_SCALARS", device.is_metal),
                ("COPIES_F16", is_half && demand.dtype == DType::F16),
            ],
        })
    }
}
