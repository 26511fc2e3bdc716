//! Sizes for `product.wgsl` and the file that follows it.

use attn_api::DType;
use attn_api::backend::fusion::Job;

use crate::capabilities::{Capabilities, Matrices};

const SMALLEST_TILE: usize = 32;
const SMALL: Tiling = Tiling::Registers { tile: SMALLEST_TILE, own: 1, depth_quads: 8 };
/// The quads of columns in a thin tile, and the most rows of a product that takes those.
pub(super) const THIN_QUADS: usize = 4;
const THIN_ROWS: usize = 16;
/// With fewer terms, most of a thin tile's threads would be idle.
const THIN_DEPTH: usize = 128;
/// The matrices along the terms of a turn, and those that a subgroup hands to the epilogue at a time.
pub(super) const DEPTH_BLOCKS: usize = 2;
pub(super) const DRAINED: usize = 2;

/// How a workgroup computes its tile. Pairs hold rows and then columns.
#[derive(Clone, Copy, Debug)]
pub(super) enum Tiling {
    /// Four rows, whose terms the threads share out.
    Thin,
    /// Each thread has its `own` squares of four by four points, each way.
    Registers {
        tile: usize,
        own: usize,
        depth_quads: usize,
    },
    Cooperative(Cooperative),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Cooperative {
    pub(super) matrices: Matrices,
    /// The subgroups, and the matrices of each.
    pub(super) groups: [usize; 2],
    pub(super) blocks: [usize; 2],
    subgroup_width: usize,
}

impl Cooperative {
    /// A large one and a small one. Factors are never narrowed, so bf16 and f32 need matrices of f32.
    fn both(device: &Capabilities, factors: DType) -> Option<[Self; 2]> {
        let matrices = *device.matrices.iter().find(|m| factors == DType::F16 || !m.is_half)?;
        let subgroup_width = *device.subgroup_widths.as_ref()?.end();
        let shape = |groups, blocks| Self { matrices, groups, blocks, subgroup_width };
        // Each turn waits for memory, so the large one does as much in a turn as 48 KiB allow.
        Some([shape([4, 2], [4, 4]), shape([2, 2], [2, 2])])
    }

    /// The terms of a turn.
    pub(super) fn depth(self) -> usize {
        DEPTH_BLOCKS * self.matrices.side
    }

    /// The elements in 16 bytes of a matrix.
    pub(super) fn piece(self) -> usize {
        if self.matrices.is_half { 8 } else { 4 }
    }

    pub(super) fn drained_sums(self) -> usize {
        self.groups[0] * self.groups[1] * DRAINED * self.matrices.side.pow(2)
    }

    fn bytes(self) -> usize {
        let lines: usize = Tiling::Cooperative(self).tile().iter().sum();
        let operands = lines * (self.depth() / self.piece() + 1) * 16;
        let line = DRAINED * self.matrices.side;
        let sums = self.drained_sums() / line * (line + 4) * 4;
        operands + sums
    }
}

impl Tiling {
    /// The tilings for factors that are fetched `width` elements at a time. A product takes the
    /// first that suits it, and one of width 1 always does.
    pub(super) fn all(device: &Capabilities, factors: DType, width: usize) -> Vec<Self> {
        // A software device would only compile the others slowly.
        let if_real = |tiling: Self| Some(tiling).filter(|_| !device.is_software());
        let (large, medium) = match Cooperative::both(device, factors) {
            Some([large, small]) if width == large.piece() => {
                (if_real(Self::Cooperative(large)), Some(Self::Cooperative(small)))
            }
            Some([_, small]) if width == 1 => (None, Some(Self::Cooperative(small))),
            None if width == 4 => {
                (if_real(Self::Registers { tile: 128, own: 2, depth_quads: 4 }), None)
            }
            None if width == 1 => {
                (None, if_real(Self::Registers { tile: 64, own: 1, depth_quads: 4 }))
            }
            _ => (None, None),
        };
        let [thin, small] = [if_real(Self::Thin), Some(SMALL)].map(|t| t.filter(|_| width <= 4));
        let all = [thin, large, medium].into_iter().flatten().filter(|tiling| tiling.fits(device));
        all.chain(small).collect()
    }

    pub(super) fn tile(self) -> [usize; 2] {
        match self {
            Self::Thin => [4, 4 * THIN_QUADS],
            Self::Registers { tile, .. } => [tile; 2],
            Self::Cooperative(shape) => {
                [0, 1].map(|axis| shape.groups[axis] * shape.blocks[axis] * shape.matrices.side)
            }
        }
    }

    pub(super) fn threads(self) -> usize {
        match self {
            Self::Thin => 256,
            Self::Registers { tile, own, .. } => (tile / 4 / own).pow(2),
            Self::Cooperative(shape) => shape.groups[0] * shape.groups[1] * shape.subgroup_width,
        }
    }

    fn fits(self, device: &Capabilities) -> bool {
        let bytes = match self {
            Self::Thin => 16 * self.threads(),
            Self::Registers { tile, depth_quads, .. } => 32 * tile * depth_quads,
            Self::Cooperative(shape) => shape.bytes(),
        };
        let limits = &device.limits;
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        bytes <= limits.max_compute_workgroup_storage_size as usize
            && self.threads() <= threads as usize
    }

    /// The workgroups along the columns, the rows and the batches of a piece.
    pub(super) fn grid(self, shape: &[usize]) -> [usize; 3] {
        let ((batches, sides), [rows, columns]) = (shape.split_at(shape.len() - 2), self.tile());
        [sides[1].div_ceil(columns), sides[0].div_ceil(rows), batches.iter().product()]
    }

    /// Whether it is the slowest, for the products that no other suits.
    pub(super) fn is_last_resort(self) -> bool {
        matches!(self, Self::Registers { tile: SMALLEST_TILE, .. })
    }

    /// Large tiles must be mostly full, and enough to use a good part of the device.
    pub(super) fn suits(self, device: &Capabilities, job: &Job) -> bool {
        let (shape, depth) = (job.shape(), job.factors().map_or(0, |[left, _]| left.depth().0));
        let sides = &shape[shape.len() - 2..];
        match self {
            Self::Thin => sides[0] <= THIN_ROWS && depth >= THIN_DEPTH,
            _ if self.tile()[0] <= SMALLEST_TILE => true,
            _ => {
                // The large cooperative tile has a smaller one to yield to.
                let is_largest = matches!(self, Self::Cooperative(shape) if shape.blocks[0] > 2);
                let share = if is_largest { 8 } else { 16 };
                sides.iter().all(|&side| side > SMALLEST_TILE)
                    && self.grid(shape).iter().product::<usize>()
                        >= device.busy_workgroups() / share
            }
        }
    }
}
