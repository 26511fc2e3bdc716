//! Sizes for `product.wgsl` and the two files that follow it.

use attn_api::DType;

use crate::capabilities::{Capabilities, Matrices};

const SMALLEST_TILE: usize = 32;

/// Where a workgroup keeps its sums.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sums {
    /// Each thread has this many squares of four by four points, each way.
    Registers(usize),
    /// This many rows of two subgroups share the tile.
    Cooperative(Matrices, usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) tile: usize,
    pub(super) depth_quads: usize,
    pub(super) threads: usize,
    pub(super) sums: Sums,
}

impl Tiling {
    fn registers(tile: usize, own: usize, depth_quads: usize) -> Self {
        Self { tile, depth_quads, threads: (tile / 4 / own).pow(2), sums: Sums::Registers(own) }
    }

    /// Factors are never narrowed, so bf16 and f32 need matrices of f32.
    fn cooperative(device: &Capabilities, factors: DType, row_groups: usize) -> Option<Self> {
        let matrices = *device.matrices.iter().find(|m| factors == DType::F16 || !m.is_half)?;
        Some(Self {
            tile: 2 * row_groups * matrices.side,
            depth_quads: matrices.side / 2,
            threads: 2 * row_groups * device.subgroup_widths.as_ref()?.end(),
            sums: Sums::Cooperative(matrices, row_groups),
        })
    }

    /// A large tile and then a small one, or one in between for factors that are not aligned.
    pub(super) fn all(device: &Capabilities, factors: DType, is_aligned: bool) -> Vec<Self> {
        let small = Self::registers(SMALLEST_TILE, 1, 8);
        let mut candidates = Vec::new();
        if is_aligned {
            let groups: &[_] = if device.is_software() { &[2] } else { &[4, 2] };
            candidates.extend(groups.iter().filter_map(|&n| Self::cooperative(device, factors, n)));
            candidates.retain(|tiling| tiling.tile >= SMALLEST_TILE);
        }
        if !device.is_software() {
            candidates.push(Self::registers(
                if is_aligned { 128 } else { 64 },
                1 + is_aligned as usize,
                4,
            ));
        }
        match candidates.into_iter().find(|tiling| tiling.fits(&device.limits)) {
            Some(large) if is_aligned && large.tile > SMALLEST_TILE => vec![large, small],
            only => vec![only.unwrap_or(small)],
        }
    }

    fn fits(self, limits: &wgpu::Limits) -> bool {
        let bytes = match self.sums {
            Sums::Registers(_) => 2 * self.tile * self.depth_quads * 16,
            Sums::Cooperative(Matrices { is_half, .. }, _) => {
                self.tile * (self.depth_quads + 2) * if is_half { 32 } else { 48 }
            }
        };
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        bytes <= limits.max_compute_workgroup_storage_size as usize
            && self.threads <= threads as usize
    }

    /// The workgroups along the columns, the rows and the batches of a piece.
    pub(super) fn grid(self, shape: &[usize]) -> [usize; 3] {
        let (batches, sides) = shape.split_at(shape.len() - 2);
        [sides[1].div_ceil(self.tile), sides[0].div_ceil(self.tile), batches.iter().product()]
    }

    /// The longest axis that any tiling's grid has.
    pub(super) fn longest_grid(shape: &[usize]) -> usize {
        Self::registers(SMALLEST_TILE, 1, 8).grid(shape).into_iter().fold(0, usize::max)
    }

    /// Whether the tiles are mostly full, and enough to use a good part of the device.
    pub(super) fn fills(self, device: &Capabilities, shape: &[usize]) -> bool {
        shape[shape.len() - 2..].iter().all(|&side| side > SMALLEST_TILE)
            && self.grid(shape).iter().product::<usize>() >= device.busy_workgroups() / 16
    }
}
