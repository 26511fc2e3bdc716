use attn_api::backend::fusion::Job;
use attn_api::backend::{BackwardProblem, Problem};
use attn_api::{Choice, Hints, Result};

use crate::compiler::Compiled;
use crate::select::{self, Pass, Selection, Target};
use crate::{codegen, fusion};

/// The kernel that a problem gets on some kind of GPU, for reading. It needs NVRTC, but no GPU.
#[derive(Clone, Debug)]
pub struct KernelCode {
    choice: Choice,
    source: String,
    ptx: String,
    cubin: Vec<u8>,
    log: String,
}

impl KernelCode {
    /// Compiles for a compute capability, such as 90 for 9.0.
    pub fn new(problem: &Problem, hints: &Hints, compute_capability: u32) -> Result<Self> {
        let pass = Pass::Forward(problem);
        let selection = select::select(pass, hints, Target::typical(compute_capability))?;
        Self::of(&selection, pass, compute_capability)
    }

    /// [`new`](Self::new) for each kernel of the backward pass, the one that gives dQ first.
    pub fn backward(
        problem: &BackwardProblem,
        hints: &Hints,
        compute_capability: u32,
    ) -> Result<Vec<Self>> {
        let all = select::select_backward(problem, hints, Target::typical(compute_capability))?;
        let of =
            |one: &Selection| Self::of(one, one.variant.backward_pass(problem), compute_capability);
        all.iter().map(of).collect()
    }

    /// The kernels of a fused job. A product has none, since cuBLASLt computes it.
    pub fn fused(job: &Job, compute_capability: u32) -> Result<Self> {
        let choice = Choice::new("fused", "the job is elementwise or reduces rows");
        Self::compile(choice, fusion::source(job)?, compute_capability)
    }

    fn of(selection: &Selection, pass: Pass<'_>, compute_capability: u32) -> Result<Self> {
        let source = codegen::source(&selection.variant, pass);
        Self::compile(selection.choice(), source, compute_capability)
    }

    fn compile(choice: Choice, source: String, compute_capability: u32) -> Result<Self> {
        let compiled = Compiled::new(&source, compute_capability)?;
        let (ptx, cubin, log) = (compiled.ptx()?, compiled.cubin()?, compiled.log()?);
        Ok(Self { choice, source, ptx, cubin, log })
    }

    /// The family and tile. Splits depend on the device, and are not chosen here.
    pub fn choice(&self) -> &Choice {
        &self.choice
    }

    /// The CUDA C++ source.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The PTX.
    pub fn ptx(&self) -> &str {
        &self.ptx
    }

    /// The machine code, as `cuobjdump` reads it.
    pub fn cubin(&self) -> &[u8] {
        &self.cubin
    }

    /// The compiler's warnings, and each function's registers and spills.
    pub fn log(&self) -> &str {
        &self.log
    }
}
