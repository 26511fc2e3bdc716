//! One run of a plan: fills in the addresses, and puts its kernels on the stream.

use std::ffi::c_void;
use std::ptr;

use attn_api::backend::{Call, Kernel, Operand};
use attn_api::{Error, Result, View};
use cudarc::driver::{CudaFunction, result};

use super::arguments::{self, Grid, Params, Tensor};
use super::{Launches, Step, tensor_maps};
use crate::errors::DriverResult;
use crate::select::Family;
use crate::{CudaMemory, NAME};

/// Block sizes, as the kernels' launch bounds give them.
const MERGE_THREADS: u32 = 256;
const REFINE_THREADS: u32 = 1024;
const TRANSPOSE_THREADS: u32 = 256;

const MOST_BLOCKS_ON_Y: usize = 65_535;

fn argument<T: ?Sized>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

impl Kernel for Launches {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        if self.forward.count == 0 {
            return Ok(());
        }
        let workspace =
            call.workspace().map(|scratch| self.address("workspace", &scratch.as_view()));
        let workspace = workspace.transpose()?.unwrap_or(0);
        let mut params = self.params(&mut call, workspace)?;
        let problem = call.problem();
        let tensors = call.tensors().iter().zip(problem.tensors());
        let tensors = tensors.map(|(view, operand)| self.address(operand.name(), view));
        let tables: Vec<u64> = self.tables.iter().map(|&offset| self.uploaded(offset)).collect();
        let expression =
            arguments::expression(problem, &tensors.collect::<Result<Vec<_>>>()?, &tables);
        self.stream.context().bind_to_thread().while_doing("selecting the device")?;

        if let Some(refine) = &self.functions.refine_lists {
            let (listed, refined) =
                (self.with_items(params, self.refinements), workspace + self.refined_lists);
            let arguments = [argument(&listed), argument(&*expression), argument(&refined)];
            self.launch(refine, [self.refinements.count, 1, 1], REFINE_THREADS, 0, arguments)?;
            params.lists = refined;
        }
        if let Some(transpose) = &self.functions.transpose_values {
            self.transpose_values(transpose, params)?;
        }

        let is_persistent = self.family == Family::Wgmma;
        let maps = is_persistent
            .then(|| tensor_maps::encode(problem, &params, self.tiling))
            .transpose()?;
        let maps = maps.as_ref().map_or(ptr::null_mut(), argument);
        let most_blocks =
            if is_persistent { self.functions.resident_blocks as u32 } else { u32::MAX };
        let (blocks, threads) = (self.forward.count.min(most_blocks), 32 * self.shape.warps as u32);
        let forward = self.with_items(params, self.forward);
        let arguments = [argument(&forward), argument(&*expression), maps];
        self.launch(
            &self.functions.forward,
            [blocks, 1, 1],
            threads,
            self.shape.shared_bytes,
            arguments,
        )?;

        if self.merges.count > 0 {
            let merges = self.with_items(params, self.merges);
            let grid =
                [self.merges.count, params.partial_rows, problem.value_size().div_ceil(32) as u32];
            self.launch(&self.functions.merge_parts, grid, MERGE_THREADS, 0, [argument(&merges)])?;
        }
        Ok(())
    }
}

impl Launches {
    fn address(&self, tensor: &'static str, view: &View<'_>) -> Result<u64> {
        CudaMemory::address_of(view, &self.stream)
            .ok_or_else(|| Error::WrongDevice { tensor, backend: NAME.into() })
    }

    fn uploaded(&self, offset: u64) -> u64 {
        self.upload.as_ref().map_or(0, |upload| upload.pointer() + offset)
    }

    fn with_items(&self, params: Params, step: Step) -> Params {
        Params { items: step.items.map_or(0, |offset| self.uploaded(offset)), ..params }
    }

    fn params(&self, call: &mut Call<'_>, workspace: u64) -> Result<Params> {
        let out = self.address("out", &call.out().as_view())?;
        let lse = call.lse().map(|lse| self.address("lse", &lse.as_view())).transpose()?;
        let problem = call.problem();
        let tensor = |view: View<'_>, operand: &Operand| -> Result<Tensor> {
            Ok(Tensor::new(self.address(operand.name(), &view)?, operand))
        };
        let mut params = Params {
            q: tensor(call.q(), problem.q())?,
            k: tensor(call.k(), problem.k())?,
            v: tensor(call.v(), problem.v())?,
            out: Tensor::new(out, problem.out()),
            lists: self.uploaded(self.lists),
            partials: workspace,
            value_tiles: workspace + self.value_tiles,
            counter: self.counter.map_or(0, |offset| self.uploaded(offset)),
            scale: problem.scale(),
            ..self.params
        };
        if let Some((address, operand)) = lse.zip(problem.lse()) {
            params.lse = Tensor::new(address, operand);
        }
        if let Some((view, operand)) = call.sinks().zip(problem.sinks()) {
            params.sinks = tensor(view, operand)?;
        }
        if let Some((views, operands)) = call.input_scales().zip(problem.input_scales()) {
            for ((scale, view), operand) in params.input_scales.iter_mut().zip(views).zip(operands)
            {
                *scale = tensor(view, operand)?;
            }
        }
        Ok(params)
    }

    fn transpose_values(&self, function: &CudaFunction, params: Params) -> Result<()> {
        // One item for each sequence and key head.
        let grid = Grid {
            row_tiles: 1,
            units: self.transpositions.count,
            last_units: 1,
            splits: 1,
            ..params.grid
        };
        let params =
            self.with_items(Params { grid, fold: params.group, ..params }, self.transpositions);
        let tiles = self.longest_keys.div_ceil(self.tiling.keys()).clamp(1, MOST_BLOCKS_ON_Y);
        self.launch(
            function,
            [grid.units, tiles as u32, 1],
            TRANSPOSE_THREADS,
            0,
            [argument(&params)],
        )
    }

    fn launch<const N: usize>(
        &self,
        function: &CudaFunction,
        [x, y, z]: [u32; 3],
        threads: u32,
        shared_bytes: usize,
        mut arguments: [*mut c_void; N],
    ) -> Result<()> {
        let (function, stream) = (function.cu_function(), self.stream.cu_stream());
        // SAFETY: the arguments point at live values laid out as the kernel declares them, and the
        // driver copies them before it returns. The kernel was compiled and scheduled for this
        // call's problem, whose tensors attn-api has bounds-checked. They, the upload and the
        // workspace are all freed in this stream's order.
        unsafe {
            result::launch_kernel(
                function,
                (x, y, z),
                (threads, 1, 1),
                shared_bytes as u32,
                stream,
                &mut arguments,
            )
        }
        .while_doing("launching a kernel")
    }
}
