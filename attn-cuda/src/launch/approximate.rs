//! Chooses blocks of scores by their contents, with the kernels of `approximate/select.cu`.

use std::sync::Arc;

use attn_api::backend::Operand;
use attn_api::backend::selection::{self, PANEL_BLOCKS, SelectionCall};
use attn_api::{DType, Result};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::arguments::Tensor;
use super::queue::{Upload, argument};
use crate::codegen::element_type;
use crate::device::Device;

const SUMMARY_THREADS: usize = 256;
/// The threads that share one key block while weighing.
const WEIGH_LANES: usize = 4;

/// Mirrors `select.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Side {
    rows: Tensor,
    scales: Tensor,
    sizes: [u32; 6],
}

/// The elements that one thread loads at once.
fn vector(tensor: &Operand) -> usize {
    let (size, [outer @ .., step]) = (tensor.dtype().size(), tensor.strides());
    let wide = (16 / size).min(8);
    let is_aligned = step == 1
        && tensor.shape()[3].is_multiple_of(wide)
        && tensor.alignment() >= wide * size
        && outer.iter().all(|stride| stride.unsigned_abs().is_multiple_of(wide));
    if is_aligned { wide } else { 1 }
}

fn source(dtype: DType, vector: usize, planes: usize) -> String {
    let numbers = [
        ("VECTOR", vector),
        ("PLANES", planes),
        ("WEIGH_LANES", WEIGH_LANES),
        ("POOL", selection::POOL),
        ("SPAN", selection::SPAN),
        ("PANEL", selection::PANEL),
        ("ROW", selection::ROW),
        ("PANEL_MEMBERS", selection::PANEL_MEMBERS),
        ("PANEL_BLOCKS", PANEL_BLOCKS),
    ];
    let numbers = numbers.map(|(name, value)| format!("#define {name} {value}\n")).concat();
    let (head, body) = (
        include_str!("../../kernels/numbers.cuh"),
        include_str!("../../kernels/approximate/select.cu"),
    );
    format!("{head}using Input = {};\n{numbers}{body}", element_type(dtype))
}

pub(crate) fn select_blocks(
    device: &Device,
    stream: &Arc<CudaStream>,
    mut call: SelectionCall<'_>,
) -> Result<()> {
    let (queue, sizes, sides) = (Upload::default().into_queue(stream)?, call.sizes(), call.sides());
    queue.begin(None)?;
    let table = queue.address("table", &call.table())?;
    let [queries, keys, logits, keep] =
        call.buffers().map(|buffer| queue.address("of a selection", &buffer.as_view()));
    let (summaries, logits, keep) = ([queries?, keys?], logits?, keep?);
    let [for_queries, for_keys] = sides.map(|side| {
        let tensor = &side.rows.1;
        device.module("select", &source(tensor.dtype(), vector(tensor), side.planes))
    });
    let modules = [for_queries?, for_keys?];

    for ((side, module), summaries) in sides.iter().zip(&modules).zip(summaries) {
        let ((view, tensor), [pools, count]) = (side.rows, side.pools);
        let [_, heads, _, features] = tensor.shape();
        let lanes = sizes.pitch.div_ceil(vector(&tensor)).next_power_of_two().min(SUMMARY_THREADS);
        let side = Side {
            rows: queue.tensor(view, &tensor)?,
            scales: queue.optional(side.scales.map(|s| s.0), side.scales.as_ref().map(|s| &s.1))?,
            sizes: [pools, side.active, heads, features, sizes.pitch, lanes].map(|n| n as u32),
        };
        let arguments = [argument(&side), argument(&table), argument(&summaries)];
        let blocks = [(count * heads) as u32, 1, 1];
        queue.launch(&module.named("summarise")?, blocks, (SUMMARY_THREADS, 0), arguments)?;
    }

    let (words, [queries, keys], module) = (sizes.words(), summaries, &modules[1]);
    let (head, table) = (argument(&words), argument(&table));
    let arguments = [head, table, argument(&queries), argument(&keys), argument(&logits)];
    let (blocks, threads) = ([sizes.panels[1] as u32, 1, 1], PANEL_BLOCKS * WEIGH_LANES);
    queue.launch(&module.named("weigh")?, blocks, (threads, 0), arguments)?;

    // Few rows cannot fill the GPU, so each is finished sooner by more threads.
    let blocks_a_thread = if sizes.rows[1] < 2 * device.multiprocessors { 2 } else { 16 };
    let threads = sizes.width.div_ceil(blocks_a_thread).next_multiple_of(32).clamp(32, 1024);
    let arguments = [head, table, argument(&logits), argument(&keep)];
    queue.launch(&module.named("pick")?, [sizes.rows[1] as u32, 1, 1], (threads, 0), arguments)
}
