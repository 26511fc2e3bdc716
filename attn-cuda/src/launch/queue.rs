//! What both passes do with their stream: upload a plan's data, find addresses, and launch.

use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use attn_api::backend::{Operand, Problem};
use attn_api::{Error, Result, View, ViewMut};
use cudarc::driver::{CudaFunction, CudaStream, result, sys};

use super::arguments::{self, Params, Tensor};
use super::work::Items;
use crate::errors::DriverResult;
use crate::{CudaMemory, NAME, graph};

pub(super) const MOST_BLOCKS_ON_Y: usize = 65_535;

/// The blocks of one kernel, and the offset of their items in the upload if they are listed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Step {
    pub(super) count: u32,
    items: Option<u64>,
}

/// Lays out what every run of a plan shares in one buffer, each part aligned to 16 bytes.
#[derive(Default)]
pub(crate) struct Upload {
    /// Bytes and their offsets. Between them is room for later updates, which is not copied.
    pieces: Vec<(usize, Vec<u8>)>,
    len: usize,
}

impl Upload {
    pub(super) fn add<T: bytemuck::Pod>(&mut self, part: &[T]) -> u64 {
        self.add_in_room(part, 0)
    }

    /// [`add`](Self::add), for a part that may grow to `room` elements.
    pub(super) fn add_in_room<T: bytemuck::Pod>(&mut self, part: &[T], room: usize) -> u64 {
        /// A copy of its own costs more than this many bytes of padding do.
        const SMALL_GAP: usize = 32 << 10;
        let (offset, part_bytes) = (self.len, bytemuck::cast_slice(part));
        self.len += (part.len().max(room) * size_of::<T>()).next_multiple_of(16);
        match self.pieces.last_mut() {
            _ if part.is_empty() => {}
            Some((start, bytes)) if offset - *start - bytes.len() <= SMALL_GAP => {
                bytes.resize(offset - *start, 0);
                bytes.extend_from_slice(part_bytes);
            }
            _ => self.pieces.push((offset, part_bytes.to_vec())),
        }
        offset as u64
    }

    /// Adds each query head's place in the output, or -1, if some heads are inactive.
    pub(super) fn out_heads(&mut self, problem: &Problem) -> u64 {
        let heads = 0..problem.active_heads().map_or(0, <[bool]>::len);
        self.add(&Vec::from_iter(heads.map(|head| problem.out_head(head).map_or(-1, |n| n as i32))))
    }

    pub(super) fn step(&mut self, items: &Items) -> Step {
        Step {
            count: items.count as u32,
            items: (!items.listed.is_empty()).then(|| self.add(&items.listed)),
        }
    }

    /// Adds the problem's tables, and copies it all to the device.
    pub(super) fn finish(mut self, stream: &Arc<CudaStream>, problem: &Problem) -> Result<Queue> {
        let tables = problem.programs().flat_map(|(_, program)| program.tables());
        let first_table = self.len;
        let offsets: Vec<u64> = tables.map(|table| self.add(table.words())).collect();
        let queue = self.into_queue(stream)?;
        let tables = offsets.into_iter().map(|offset| queue.uploaded(offset)).collect();
        Ok(Queue { tables, updatable_bytes: first_table, ..queue })
    }

    /// Copies it to the device.
    pub(crate) fn into_queue(self, stream: &Arc<CudaStream>) -> Result<Queue> {
        let upload = (self.len > 0).then(|| CudaMemory::unset(stream, self.len)).transpose()?;
        let queue =
            Queue { stream: stream.clone(), upload, tables: Vec::new(), updatable_bytes: self.len };
        queue.rewrite(&self).map(|()| queue)
    }
}

pub(crate) fn argument<T: ?Sized>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

/// A plan's stream, and its data on the device.
pub(crate) struct Queue {
    stream: Arc<CudaStream>,
    upload: Option<CudaMemory>,
    tables: Vec<u64>,
    /// The part of the upload that comes before the tables.
    updatable_bytes: usize,
}

impl Queue {
    pub(super) fn fits(&self, upload: &Upload) -> bool {
        upload.len == self.updatable_bytes
    }

    /// Replaces the plan's data for the runs that are enqueued from now on.
    pub(super) fn rewrite(&self, upload: &Upload) -> Result<()> {
        let Some(memory) = &self.upload else { return Ok(()) };
        upload.pieces.iter().try_for_each(|(offset, bytes)| memory.write(*offset, bytes))
    }

    pub(super) fn uploaded(&self, offset: u64) -> u64 {
        self.upload.as_ref().map_or(0, |upload| upload.pointer() + offset)
    }

    pub(super) fn with_items(&self, params: Params, step: Step) -> Params {
        Params {
            items: step.items.map_or(0, |offset| self.uploaded(offset)),
            item_count: step.count,
            ..params
        }
    }

    pub(crate) fn address(&self, tensor: &'static str, view: &View<'_>) -> Result<u64> {
        CudaMemory::address_of(view, &self.stream)
            .ok_or_else(|| Error::WrongDevice { tensor, backend: NAME.into() })
    }

    pub(super) fn tensor(&self, view: View<'_>, operand: &Operand) -> Result<Tensor> {
        Ok(Tensor::new(self.address(operand.name(), &view)?, operand))
    }

    pub(super) fn optional(
        &self,
        view: Option<View<'_>>,
        operand: Option<&Operand>,
    ) -> Result<Tensor> {
        view.zip(operand)
            .map_or(Ok(Tensor::default()), |(view, operand)| self.tensor(view, operand))
    }

    /// Makes the device current for this thread, and gives the workspace's address.
    pub(crate) fn begin(&self, workspace: Option<ViewMut<'_>>) -> Result<u64> {
        self.stream.context().bind_to_thread().while_doing("selecting the device")?;
        self.upload.iter().for_each(CudaMemory::note_use);
        workspace.map_or(Ok(0), |workspace| self.address("workspace", &workspace.as_view()))
    }

    /// The `Expression` argument, with `more` tensors after the problem's.
    pub(super) fn expression(
        &self,
        problem: &Problem,
        views: &[View<'_>],
        more: impl Iterator<Item = (Tensor, [usize; 4])>,
    ) -> Result<Vec<u64>> {
        let read = views.iter().zip(problem.tensors());
        let read = read.map(|(&view, operand)| Ok((self.tensor(view, operand)?, operand.shape())));
        let tensors = read.chain(more.map(Ok)).collect::<Result<Vec<_>>>()?;
        Ok(arguments::expression(problem, &tensors, &self.tables))
    }

    /// Zeroes part of the workspace.
    pub(crate) fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: attn-api has checked that the workspace is as large as the plan laid it out.
        unsafe { result::memset_d8_async(address, 0, bytes, graph::destination(&self.stream)) }
            .while_doing("clearing sums")
    }

    /// Launches a kernel of this plan, unless it has no blocks.
    pub(crate) fn launch<const N: usize>(
        &self,
        function: &CudaFunction,
        blocks: [u32; 3],
        block: (usize, usize),
        arguments: [*mut c_void; N],
    ) -> Result<()> {
        self.launch_or_overlap(function, blocks, block, arguments, false)
    }

    /// A kernel that `overlaps`, which needs sm_90, may start once the one before it has run
    /// `griddepcontrol.launch_dependents`. It must run `griddepcontrol.wait` before it ends, and
    /// before it touches what the other writes.
    pub(super) fn launch_or_overlap<const N: usize>(
        &self,
        function: &CudaFunction,
        blocks @ [x, y, z]: [u32; 3],
        (threads, shared_bytes): (usize, usize),
        mut arguments: [*mut c_void; N],
        overlaps: bool,
    ) -> Result<()> {
        if blocks.contains(&0) {
            return Ok(());
        }
        // SAFETY: the structure has only integers and pointers, and an id of 0 means "ignore".
        let mut early_start: sys::CUlaunchAttribute = unsafe { mem::zeroed() };
        early_start.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early_start.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            hStream: graph::destination(&self.stream),
            attrs: &mut early_start,
            numAttrs: overlaps.into(),
        };
        let (function, arguments) = (function.cu_function(), arguments.as_mut_ptr());
        // SAFETY: the attribute and the arguments are live values, laid out as the kernel declares
        // them, and the driver copies them before it returns. The kernel was compiled and scheduled
        // for this call's problem, whose tensors attn-api has bounds-checked. They, the upload and
        // the workspace are all freed in this stream's order.
        let launched =
            unsafe { sys::cuLaunchKernelEx(&config, function, arguments, ptr::null_mut()) };
        launched.result().while_doing("launching a kernel")
    }
}
