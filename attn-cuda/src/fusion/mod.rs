//! Fused jobs: generated kernels for elementwise and row programs, and cuBLASLt for products.

mod blas;
mod kernel;
mod product;
mod source;

use attn_api::backend::fusion::{FusedCall, FusionBackend, Job, Kind, PreparedJob};
use attn_api::{Error, Result};

pub(crate) use blas::LazyBlas;
pub(crate) use source::source;

use crate::launch::queue::Queue;
use crate::{CudaBackend, NAME};

impl FusionBackend for CudaBackend {
    fn plan(&self, job: &Job) -> Result<PreparedJob> {
        match job.kind() {
            Kind::Product => product::prepare(self, job),
            _ => kernel::prepare(self, job),
        }
    }

    fn fuses_epilogue(&self, job: &Job) -> bool {
        product::epilogue(job).is_some()
    }
}

fn unsupported(what: &str) -> Error {
    Error::Unsupported { backend: NAME.into(), what: what.into() }
}

/// Makes the device current, and finds the first element of each input and of each output.
fn addresses(queue: &Queue, mut call: FusedCall<'_, '_>) -> Result<[Vec<u64>; 2]> {
    queue.begin(None)?;
    let inputs = call.inputs().iter().map(|view| queue.address("input", view));
    let outputs = call.outputs().map(|view| queue.address("output", &view.as_view()));
    Ok([inputs.collect::<Result<_>>()?, outputs.collect::<Result<_>>()?])
}
