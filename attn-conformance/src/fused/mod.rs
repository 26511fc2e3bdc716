//! Fused jobs with known results, for backends that offer [`attn_api::backend::fusion`].
//!
//! Random graphs are small, so these aim at what size and layout change: rows that outgrow the
//! registers, the cache or a binding, and tensors that are strided, transposed or out of line.

mod catalogue;
mod reference;

use std::sync::Arc;
use std::time::Duration;

use attn_api::backend::fusion::{Draft, FusedPlan, Job};
use attn_api::{AttentionBackend, DType, Layout, Memory, View, ViewMut};
use half::{bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Tensors repeat after this prime number of elements, so that the largest are quick to make.
const PERIOD: usize = 65_521;

/// A job, with tensors that are drawn from a fixed seed.
#[derive(Clone, Debug)]
pub struct FusedCase {
    name: String,
    draft: Draft,
    /// The inputs and then the outputs. Each is flat, and ends with elements that go unused.
    tensors: Vec<Layout>,
    inputs: usize,
    has_nans: bool,
}

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn encode(dtype: DType, value: f32) -> Vec<u8> {
    match dtype {
        DType::F16 => f16::from_f32(value).to_ne_bytes().into(),
        DType::BF16 => bf16::from_f32(value).to_ne_bytes().into(),
        DType::I32 => ((value * 400.0) as i32).to_ne_bytes().into(),
        DType::I64 => ((value * 400.0) as i64).to_ne_bytes().into(),
        DType::Bool => vec![(value > 0.0).into()],
        _ => value.to_ne_bytes().into(),
    }
}

fn decode(dtype: DType, bytes: &[u8], index: usize) -> f64 {
    use bytemuck::pod_read_unaligned as read;
    let bytes = &bytes[index * dtype.size()..][..dtype.size()];
    match dtype {
        DType::F16 => read::<f16>(bytes).into(),
        DType::BF16 => read::<bf16>(bytes).into(),
        DType::I32 => read::<i32>(bytes).into(),
        DType::I64 => read::<i64>(bytes) as f64,
        DType::Bool => bytes[0].into(),
        _ => read::<f32>(bytes).into(),
    }
}

impl FusedCase {
    /// A few small jobs that between them take every path of a GPU's elementwise and row kernels.
    pub fn sample() -> Vec<Self> {
        use DType::{BF16, F16, F32};
        vec![
            Self::medley(F16, [7, 64], 0),
            Self::medley(BF16, [3, 13], 1),
            Self::copy(F32, [40, 72], true),
            Self::rope(BF16, [2, 5, 3, 32], true),
            Self::norm(BF16, [70, 96], true, true),
            Self::softmax(F32, [40, 64]).with_nans(),
            Self::softmax(F32, [2, 40_001]),
            Self::softmax(BF16, [11, 101]),
            Self::group_norm(F32, [1, 2, 3, 100]),
            Self::pool(F16, [2, 900, 40]),
            Self::embedding(F32, [50, 64], 900),
        ]
    }

    /// The pattern, its type and its sizes.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Puts a few NaNs into the first input, which must then reach the results.
    #[must_use]
    pub fn with_nans(self) -> Self {
        Self { name: self.name + " with NaNs", has_nans: true, ..self }
    }

    /// The job, for planning or compiling alone.
    pub fn job(&self) -> attn_api::Result<Job> {
        let views: Vec<_> = self.tensors.iter().copied().map(View::placeholder).collect();
        self.draft.clone().check(&views[..self.inputs], &views[self.inputs..])
    }

    /// The size of its tensors together.
    pub fn bytes(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.shape()[0] * tensor.dtype().size()).sum()
    }

    /// One period of a tensor. The mean is not 0, so that long sums do not cancel.
    fn period(&self, tensor: usize) -> Vec<u8> {
        let (layout, mut random) = (self.tensors[tensor], SmallRng::seed_from_u64(tensor as u64));
        let value = |index: usize| match self.has_nans && tensor == 0 && index % 997 == 5 {
            true => f32::NAN,
            false => random.random_range(-2.0..2.5),
        };
        let values = (0..layout.shape()[0].min(PERIOD)).map(value);
        values.flat_map(|value| encode(layout.dtype(), value)).collect()
    }

    /// Gives `drive` a closure that runs the job, and then returns the outputs.
    fn run<T>(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        drive: impl FnOnce(&mut dyn FnMut() -> attn_api::Result<()>) -> attn_api::Result<T>,
    ) -> Outcome<(T, Vec<Box<dyn Memory>>)> {
        let mut plan = FusedPlan::new(backend, &self.job()?)?;
        let upload = |(tensor, layout): (usize, &Layout)| {
            let len = layout.shape()[0];
            let mut bytes = self.period(tensor).repeat(len.div_ceil(PERIOD));
            bytes.truncate(len * layout.dtype().size());
            backend.upload(&bytes)
        };
        let inputs: Result<Vec<_>, _> = self.tensors.iter().enumerate().map(upload).collect();
        let mut inputs = inputs?;
        let mut outputs = inputs.split_off(self.inputs);
        let read =
            inputs.iter().zip(&self.tensors).map(|(data, &tensor)| View::new(&**data, tensor));
        let read = read.collect::<Result<Vec<_>, _>>()?;
        let written = outputs.iter_mut().zip(&self.tensors[self.inputs..]);
        let written = written.map(|(data, &tensor)| ViewMut::new(&mut **data, tensor));
        let mut written = written.collect::<Result<Vec<_>, _>>()?;
        let value = drive(&mut || plan.run(&read, &mut written))?;
        Ok((value, outputs))
    }

    /// Runs the job and holds it to an f64 evaluation. Elements that it should not write must be as
    /// they were. Of a very large job, only a sample of the rows is judged.
    pub fn check(&self, backend: &Arc<dyn AttentionBackend>) -> Outcome<()> {
        let checked = self.run(backend, |run| run()).and_then(|((), outputs)| {
            let outputs = outputs.iter().map(|output| output.read().wait());
            reference::judge(self, &outputs.collect::<Result<Vec<_>, _>>()?)
        });
        checked.map_err(|error| format!("{}: {error}", self.name).into())
    }

    /// The median of some runs, by [`AttentionBackend::time`].
    pub fn time(&self, backend: &Arc<dyn AttentionBackend>, repeats: usize) -> Outcome<Duration> {
        let (mut times, _) =
            self.run(backend, |run| run().and_then(|()| backend.time(repeats, run)))?;
        times.sort_unstable();
        Ok(*times.get(repeats / 2).ok_or("no run was timed")?)
    }
}
