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
    Form::all(
        job,
        Blocks {
            threads: &THREADS,
            most_held: usize::MAX,
            may_keep_raw: true,
            can_wait: true,
            mends_aligned: false,
        },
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
    let (resident, mut cells) = match form.reduces() {
        true => (RESIDENT_THREADS / threads, format!("    __shared__ f32 cells[{threads}];\n")),
        false => (1, String::new()),
    };
    if let Some(floats) = form.staged_floats() {
        cells += &format!("    __shared__ f32 staged[{floats}];\n");
    }
    let (name, words, accesses) = (kernel_name(index), form.words(), form.accesses());
    let ports: String = form.ports().map(|port| port_functions(form, port)).collect();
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

fn port_functions(form: &Form<'_>, port: Port) -> String {
    let value = if port.dtype == DType::I32 { "i32" } else { "f32" };
    let (number, values) = (port.number, format!(", array<{value}, {}> values", form.width()));
    let window = format!("static_cast<{}*>(windows[{number}])", element_type(port.dtype));
    let mut functions = String::new();
    let mut define = |name: &str, parameters: &str, call: &str| {
        functions +=
            &format!("    let {name}{number} = [&](u32 at{parameters}) {{ return {call}; }};\n");
    };
    match (port.is_written, port.words) {
        (false, None) => define("read", "", &format!("read({window} + at)")),
        (true, None) => {
            define("write", &format!(", {value} value"), &format!("write({window} + at, value)"));
            if port.is_coupled {
                define(
                    "couple",
                    ", f32 low, f32 high",
                    &format!("store({window} + at, array<f32, 2>{{low, high}})"),
                );
            }
        }
        (false, Some(words)) => {
            define("fetch", "", &format!("fetch<{words}>({window} + at)"));
            if port.is_ragged {
                let (origin, span) = (form.origin_word(number), form.span_word(number));
                let left = format!("min(call_word({origin}) + call_word({span}) - at, 8u)");
                define(
                    "fringe",
                    "",
                    &format!("fringe({window} + at, {left} * {})", port.dtype.size() / 2),
                );
            }
        }
        (true, Some(_)) => {
            define("store", &values, &format!("store({window} + at, values)"));
            if port.is_ragged {
                define(
                    "mend",
                    &(values + ", u32 inside"),
                    &format!("mend({window}, at, values, inside)"),
                );
            }
        }
    }
    functions
}
