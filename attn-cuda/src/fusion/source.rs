//! Wraps the statements of each of a job's forms in a kernel.

use attn_api::backend::fusion::gpu::{Blocks, Form, Port};
use attn_api::backend::fusion::{Job, Kind};
use attn_api::{DType, Result};

use super::unsupported;
use crate::codegen::element_type;
use crate::codegen::expression::Cuda;

const THREADS: [usize; 3] = [256, 512, 1024];
/// Threads that a multiprocessor should hold while rows wait on their reductions.
const RESIDENT_THREADS: usize = 1024;
/// The launch bounds promise that a multiprocessor runs this many of the usual blocks at once.
pub(super) const RESIDENT_BLOCKS: usize = RESIDENT_THREADS / THREADS[0];

const HEADERS: &str = concat!(
    include_str!("../../kernels/numbers.cuh"),
    include_str!("../../kernels/operations.cuh"),
    include_str!("../../kernels/fusion.cuh"),
);

pub(super) fn forms(job: &Job) -> Vec<Form<'_>> {
    // A block holds too few bytes of 16-bit floats to cover its waits, so those rows are reread.
    let can_wait = job.input_types().iter().all(|dtype| dtype.size() != 2);
    Form::all(
        job,
        Blocks { threads: &THREADS, most_held: usize::MAX, can_wait, reduces_ragged: true },
    )
}

pub(super) fn kernel_name(form: usize) -> String {
    format!("fused_{form}")
}

/// All the kernels of an elementwise or row job.
pub(crate) fn source(job: &Job) -> Result<String> {
    match job.kind() {
        Kind::Product => Err(unsupported("a source for a matrix product")),
        _ => Ok(source_of(&forms(job))),
    }
}

pub(super) fn source_of(forms: &[Form<'_>]) -> String {
    let kernels = forms.iter().enumerate().map(|(index, form)| kernel(index, form));
    kernels.fold(HEADERS.into(), |source, kernel| source + &kernel)
}

fn kernel(index: usize, form: &Form<'_>) -> String {
    let threads = form.threads().iter().copied().max().unwrap_or(THREADS[0]);
    let (resident, cells) = match form.reduces() {
        true => (RESIDENT_THREADS / threads, format!("    __shared__ f32 cells[{threads}];\n")),
        false => (1, String::new()),
    };
    let (name, words, accesses) = (kernel_name(index), form.words(), form.accesses());
    let functions =
        |port: Port| port.functions().map(move |words| port_function(port, words, form.width()));
    let ports: String = form.ports().flat_map(functions).collect();
    let body = form.body(&Cuda::default());
    let body = body.lines().map(|line| match line.strip_suffix(" // unroll") {
        Some(line) => format!("    {}\n", line.replacen("for", "UNROLL for", 1)),
        None => format!("    {}\n", line.replacen("for (", "ROLLED for (", 1)),
    });
    let block = match form.waits() {
        true => "ROLLED for (u32 block = blockIdx.x; block < blocks; block += gridDim.x)",
        false => "if (const u32 block = blockIdx.x; true)",
    };
    format!(
        "\nextern \"C\" __global__ void __launch_bounds__({threads}, {resident})\n\
         {name}(const array<u32, {words}> parameters, const array<void*, {accesses}> windows, \
         f32* partials, u32 blocks) {{\n\
         {cells}{ports}    const u32 thread = threadIdx.x;\n    {block} {{\n{}    }}\n}}\n",
        body.collect::<String>(),
    )
}

fn port_function(port: Port, words: Option<usize>, width: usize) -> String {
    let ty = if port.dtype == DType::I32 { "i32" } else { "f32" };
    let number = port.number;
    let address = format!("static_cast<{}*>(windows[{number}]) + at", element_type(port.dtype));
    let (name, value, statement) = match (port.is_written, words) {
        (false, None) => ("read", String::new(), format!("return read({address})")),
        (false, Some(words)) => {
            ("fetch", String::new(), format!("return fetch<{words}>({address})"))
        }
        (true, None) => ("write", format!(", {ty} value"), format!("write({address}, value)")),
        (true, Some(_)) => {
            ("store", format!(", array<{ty}, {width}> values"), format!("store({address}, values)"))
        }
    };
    format!("    let {name}{number} = [&](u32 at{value}) {{ {statement}; }};\n")
}
