//! A kernel's tile lists on the device, and the kernel that refines them ahead of it.

use attn_api::Result;
use cudarc::driver::CudaFunction;

use super::arguments::Params;
use super::block_mask::{self, BlockMask};
use super::queue::{Queue, Step, Upload, argument};
use super::work::{ListEntry, Work};

/// The threads of `refine_lists`, and its dynamic shared memory.
const REFINE_BLOCK: (usize, usize) = (1024, 0);

#[derive(PartialEq, Eq)]
pub(super) struct Lists {
    /// The offset of the scheduled lists in the upload, and of the refined ones in the workspace.
    scheduled: u64,
    refined: u64,
    refinements: Step,
}

impl Lists {
    /// Adds them to the upload, with `room` for that many entries, and to the workspace.
    pub(super) fn new(
        work: &Work,
        room: usize,
        upload: &mut Upload,
        workspace_bytes: &mut usize,
    ) -> Self {
        let refined = *workspace_bytes as u64;
        *workspace_bytes += (work.refined_entries * size_of::<ListEntry>()).next_multiple_of(16);
        let refinements = upload.step(&work.refinements);
        Self { scheduled: upload.add_in_room(&work.lists, room), refined, refinements }
    }

    /// The address of the lists that the main kernel reads.
    pub(super) fn address(&self, queue: &Queue, is_refined: bool, workspace: u64) -> u64 {
        if is_refined { workspace + self.refined } else { queue.uploaded(self.scheduled) }
    }

    /// Launches `refine_blocks` if there are `blocks`, and `refine_lists` otherwise.
    pub(super) fn refine(
        &self,
        queue: &Queue,
        function: &CudaFunction,
        params: Params,
        (expression, blocks): (&[u64], Option<BlockMask>),
        workspace: u64,
    ) -> Result<()> {
        let [lists, refined] = [false, true].map(|which| self.address(queue, which, workspace));
        let params = queue.with_items(Params { lists, ..params }, self.refinements);
        let (mask, block) = match &blocks {
            Some(blocks) => (argument(blocks), block_mask::REFINE_BLOCK),
            None => (argument(expression), REFINE_BLOCK),
        };
        let arguments = [argument(&params), mask, argument(&refined)];
        queue.launch(function, [self.refinements.count, 1, 1], block, arguments)
    }
}
