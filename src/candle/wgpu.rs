//! Attention on any GPU, by copying: candle has no wgpu device.

use std::sync::Arc;

use attn_api::{AttentionBackend, DType, Layout, Memory, Tensors, View, ViewMut};
use attn_wgpu::WgpuBackend;
use candle_core::{Device, Result, Tensor};

use super::error::refusal;
use super::handover::without_gradients;
use super::layouts::{Input, Outputs};
use super::{Attention, check_devices, cpu, inputs, sealed};

/// Runs an [`Attention`] on a wgpu device, with the shapes and types of
/// [`Forward`](super::Forward).
///
/// **Every call copies** each input to that device through host memory, waits, and copies the
/// results back to the device of `q`. That pays for long prompts, and not for decoding. Asking
/// for a gradient through a result is an error.
pub trait ForwardCopied: sealed::Sealed {
    /// The output, which is contiguous.
    fn forward_copied(
        &self,
        gpu: &WgpuBackend,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<Tensor>;

    /// [`forward_copied`](Self::forward_copied), and the LSE.
    fn forward_copied_with_lse(
        &self,
        gpu: &WgpuBackend,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<(Tensor, Tensor)>;
}

impl ForwardCopied for Attention {
    fn forward_copied(
        &self,
        gpu: &WgpuBackend,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<Tensor> {
        Ok(self.forward_copied_with_lse(gpu, q, k, v)?.0)
    }

    fn forward_copied_with_lse(
        &self,
        gpu: &WgpuBackend,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        Ok(run(self, gpu, [q, k, v])?.into())
    }
}

fn run(
    attention: &Attention,
    gpu: &WgpuBackend,
    qkv @ [q, k, v]: [&Tensor; 3],
) -> Result<[Tensor; 2]> {
    check_devices(attention, qkv)?;
    let outputs = Outputs::new(attention, qkv, false).map_err(refusal)?;
    let upload = |name, tensor: &Tensor| {
        Copied::upload(gpu, name, &tensor.to_device(&Device::Cpu)?).map_err(refusal)
    };
    let copies = [upload("q", q)?, upload("k", k)?, upload("v", v)?];
    let options = attention.try_map(upload)?;
    let (out, lse) = fill(gpu, &options, &copies, &outputs).map_err(refusal)?;

    let results = [out.download(q.device())?, lse.download(q.device())?];
    without_gradients(inputs(attention, qkv).map(|(_, tensor)| tensor), results)
}

fn fill(
    gpu: &WgpuBackend,
    options: &attn_api::Attention<Copied>,
    [q, k, v]: &[Copied; 3],
    outputs: &Outputs,
) -> attn_api::Result<(Copied, Copied)> {
    let allocate =
        |layout: Layout| gpu.allocate(layout.byte_len()).map(|memory| Copied { memory, layout });
    let mut out = allocate(Layout::new(outputs.out.dtype(), &outputs.shape)?)?;
    let mut lse = allocate(Layout::new(DType::F32, &outputs.shape[..3])?)?;
    let tensors =
        Tensors::new(q.view()?, k.view()?, v.view()?, out.view_mut()?).lse(lse.view_mut()?);
    let backend: Arc<dyn AttentionBackend> = Arc::new(gpu.clone());
    options.try_map(|_, tensor| tensor.view())?.run(&backend, tensors)?;
    Ok((out, lse))
}

/// A tensor on the wgpu device.
struct Copied {
    memory: Box<dyn Memory>,
    layout: Layout,
}

impl Copied {
    /// Keeps the strides, so that a broadcast mask is not spread out.
    fn upload(gpu: &WgpuBackend, name: &'static str, on_host: &Tensor) -> attn_api::Result<Self> {
        let input = Input::new(name, on_host)?;
        let own = input.layout;
        let layout = Layout::strided(own.dtype(), own.shape(), own.strides(), 0)?;
        let spanned = own.byte_len() - layout.byte_len()..own.byte_len();
        Ok(Self { memory: gpu.upload(&cpu::storage_bytes(&input)[spanned])?, layout })
    }

    fn view(&self) -> attn_api::Result<View<'_>> {
        View::new(&*self.memory, self.layout)
    }

    fn view_mut(&mut self) -> attn_api::Result<ViewMut<'_>> {
        ViewMut::new(&mut *self.memory, self.layout)
    }

    fn download(self, device: &Device) -> Result<Tensor> {
        let dtype = match self.layout.dtype() {
            DType::F16 => candle_core::DType::F16,
            DType::BF16 => candle_core::DType::BF16,
            _ => candle_core::DType::F32,
        };
        let bytes = self.memory.read().wait().map_err(refusal)?;
        Tensor::from_raw_buffer(&bytes, dtype, self.layout.shape(), device)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use candle_core::Var;

    use super::super::Forward;
    use super::*;

    #[test]
    fn copying_gives_the_cpu_s_results_and_refuses_gradients() -> Result<()> {
        let gpu = match WgpuBackend::new() {
            Ok(gpu) => gpu,
            Err(reason) => {
                assert!(!std::env::var("ATTN_REQUIRE").is_ok_and(|names| names.contains("wgpu")));
                // Written directly, since the harness hides what a passing test prints.
                return Ok(writeln!(std::io::stderr(), "SKIPPED candle on wgpu: {reason}")?);
            }
        };
        let waves = Tensor::arange(0_f32, 4800.0, &Device::Cpu)?.sin()?.reshape((2, 50, 4, 12))?;
        let q = Var::from_tensor(&waves)?.narrow(1, 3, 20)?.transpose(1, 2)?;
        let [k, v] = [0, 2].map(|head| waves.narrow(2, head, 2)?.transpose(1, 2));
        let (k, v) = (k?, v?);
        let bias = waves.flatten_all()?.narrow(0, 7, 50)?.broadcast_as((20, 50))?;
        let attention = Attention::new().causal().bias(bias);

        let (out, lse) = attention.forward_copied_with_lse(&gpu, &q, &k, &v)?;
        let (wanted_out, wanted_lse) = attention.forward_with_lse(&q, &k, &v)?;
        for (found, wanted) in [(&out, wanted_out), (&lse, wanted_lse)] {
            let errors = (found - wanted)?.flatten_all()?.to_vec1::<f32>()?;
            assert!(errors.iter().all(|error| error.abs() < 1e-5));
        }
        assert!(out.sum_all()?.backward().is_err());
        Ok(())
    }
}
