//! A device's speeds, for the cost model.

use std::sync::Arc;

use attn_api::backend::fusion::{Access, Draft, FusedPlan, Program, Step};
use attn_api::ir::Type;
use attn_api::{AttentionBackend, DType, Tensor};

use super::{Error, Result};

/// A trial grows until it takes this long, so that a slow device is soon measured.
const LONG_ENOUGH_SECONDS: f64 = 1e-3;

/// What a device's work costs, for ranking ways to fuse.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    bytes_per_second: f64,
    flops_per_second: f64,
    launch_seconds: f64,
}

impl Rates {
    /// Rates that are already known. Each is finite and above 0.
    pub fn new(bytes_per_second: f64, flops_per_second: f64, launch_seconds: f64) -> Result<Self> {
        let all = [bytes_per_second, flops_per_second, launch_seconds];
        if !all.iter().all(|rate| rate.is_finite() && *rate > 0.0) {
            let reason = format!("{all:?} are not all finite and above 0");
            return Err(attn_api::Error::InvalidOption { option: "rates", reason }.into());
        }
        Ok(Self { bytes_per_second, flops_per_second, launch_seconds })
    }

    /// Times the backend's own kernels on a tiny copy, a copy of up to 64 MiB and an f32 product.
    /// Apart from compiling them, it takes some tens of milliseconds.
    pub fn measure(backend: &Arc<dyn AttentionBackend>) -> Result<Self> {
        let copy = |side: usize| {
            let whole = Access::new(0, 0, &[side, 1]);
            let draft = Draft::new(writing(Step::Read(0, Type::F32))?, &[side, side]);
            time(backend, draft.reads([whole]), side)
        };
        let product = |side: usize| {
            let left = Access::new(0, 0, &[side, 0]).with_depth(side, 1);
            let right = Access::new(0, 0, &[0, 1]).with_depth(side, side);
            let draft = Draft::new(writing(Step::Product)?, &[side, side]);
            time(backend, draft.factors(left, right), side)
        };
        let grown = |trial: &dyn Fn(usize) -> Result<f64>, mut side: usize, largest| loop {
            let seconds = trial(side)?;
            if seconds >= LONG_ENOUGH_SECONDS || side >= largest {
                return Ok::<_, Error>((side as f64, seconds));
            }
            side *= 2;
        };
        let (side, seconds) = grown(&copy, 256, 4096)?;
        let bytes_per_second = 2.0 * 4.0 * side * side / seconds;
        let (side, seconds) = grown(&product, 64, 2048)?;
        Self::new(bytes_per_second, 2.0 * side.powi(3) / seconds, copy(8)?)
    }

    /// Bytes read and written in a second.
    pub fn bytes_per_second(&self) -> f64 {
        self.bytes_per_second
    }

    /// Floating-point operations in a second.
    pub fn flops_per_second(&self) -> f64 {
        self.flops_per_second
    }

    /// The time of a job that does next to nothing.
    pub fn launch_seconds(&self) -> f64 {
        self.launch_seconds
    }
}

fn writing(step: Step) -> Result<Program> {
    let mut program = Program::new();
    let value = program.push(step)?;
    program.write(value)?;
    Ok(program)
}

/// The best of a few runs, from one square matrix into another.
fn time(backend: &Arc<dyn AttentionBackend>, draft: Draft, side: usize) -> Result<f64> {
    let square = || Tensor::zeros(backend, DType::F32, &[side, side]);
    let (mut input, mut output) = (square()?, square()?);
    let draft = draft.writes([Access::new(0, 0, &[side, 1])]);
    let mut plan = FusedPlan::new(backend, &draft.check(&[input.view()], &[output.view()])?)?;
    // Pages that were never written are all one page to a host, and would be read too fast.
    plan.run(&[output.view()], &mut [input.view_mut()])?;
    let times = backend.time(3, &mut || plan.run(&[input.view()], &mut [output.view_mut()]))?;
    Ok(times.into_iter().min().unwrap_or_default().as_secs_f64().max(1e-8))
}
