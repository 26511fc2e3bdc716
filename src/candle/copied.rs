//! Attention on any backend, by copying there and back.

use std::num::NonZeroUsize;
use std::sync::Arc;

use attn_api::{AttentionBackend, DType, Layout, Memory, PlanCache, View, ViewMut};
use candle_core::{Device, Result, Storage, Tensor};

use super::error::wrap;
use super::layouts::Input;
use super::route::Run;
use super::{Attention, cpu};

/// Calls `work` with copies of the options and the inputs, and with an output for each layout.
/// Those come back to the device of the first input.
pub(super) fn fill(
    backend: &Arc<dyn AttentionBackend>,
    attention: &Attention,
    inputs: &[(&'static str, &Tensor)],
    layouts: &[Layout],
    work: impl FnOnce(Run<'_, '_>) -> attn_api::Result<()>,
) -> Result<Vec<Storage>> {
    let upload = |name, tensor: &Tensor| {
        Copied::upload(&**backend, name, &tensor.to_device(&Device::Cpu)?).map_err(wrap)
    };
    // Values that are the first features of the keys stay so, which `values_in_keys` demands.
    let is_shared = |place: usize| place == 2 && is_prefix(inputs[2].1, inputs[1].1);
    let own = inputs.iter().enumerate().filter(|&(place, _)| !is_shared(place));
    let copies =
        own.map(|(_, &(name, tensor))| upload(name, tensor)).collect::<Result<Vec<_>>>()?;
    let options = attention.try_map(upload)?;
    let run = || {
        let allocate =
            |&layout: &Layout| Ok(Copied { memory: backend.allocate(layout.byte_len())?, layout });
        let mut outputs = layouts.iter().map(allocate).collect::<attn_api::Result<Vec<_>>>()?;
        let mut views = copies.iter().map(Copied::view).collect::<attn_api::Result<Vec<_>>>()?;
        if is_shared(2) {
            let k = copies[1].layout;
            let v = Layout::strided(k.dtype(), inputs[2].1.dims(), k.strides(), 0)?;
            views.insert(2, View::new(&*copies[1].memory, v)?);
        }
        let written = outputs.iter_mut().map(Copied::view_mut).collect::<attn_api::Result<_>>()?;
        let attention = &options.try_map(|_, tensor| tensor.view())?;
        let plans = &mut PlanCache::new(NonZeroUsize::MIN);
        work(Run { backend, plans, attention, inputs: &views, outputs: written }).map(|()| outputs)
    };
    run().map_err(wrap)?.into_iter().map(|output| output.download(inputs[0].1.device())).collect()
}

/// Whether `part` is the start of each axis of `whole`, in the same memory.
fn is_prefix(part: &Tensor, whole: &Tensor) -> bool {
    let [(own, layout), (other, whole)] = [part, whole].map(Tensor::storage_and_layout);
    std::ptr::eq(&*own, &*other)
        && (layout.start_offset(), layout.stride()) == (whole.start_offset(), whole.stride())
        && layout.dims().iter().zip(whole.dims()).all(|(own, other)| own <= other)
}

/// A tensor on the backend's device.
struct Copied {
    memory: Box<dyn Memory>,
    layout: Layout,
}

impl Copied {
    /// Keeps the strides, so that a broadcast mask is not spread out.
    fn upload(
        backend: &dyn AttentionBackend,
        name: &'static str,
        on_host: &Tensor,
    ) -> attn_api::Result<Self> {
        let input = Input::new(name, on_host)?;
        let own = input.layout;
        let layout = Layout::strided(own.dtype(), own.shape(), own.strides(), 0)?;
        let spanned = own.byte_len() - layout.byte_len()..own.byte_len();
        Ok(Self { memory: backend.upload(&cpu::storage_bytes(&input)[spanned])?, layout })
    }

    fn view(&self) -> attn_api::Result<View<'_>> {
        View::new(&*self.memory, self.layout)
    }

    fn view_mut(&mut self) -> attn_api::Result<ViewMut<'_>> {
        ViewMut::new(&mut *self.memory, self.layout)
    }

    fn download(self, device: &Device) -> Result<Storage> {
        let dtype = match self.layout.dtype() {
            DType::F16 => candle_core::DType::F16,
            DType::BF16 => candle_core::DType::BF16,
            _ => candle_core::DType::F32,
        };
        let bytes = self.memory.read().wait().map_err(wrap)?;
        let tensor = Tensor::from_raw_buffer(&bytes, dtype, self.layout.shape(), device)?;
        let (storage, layout) = tensor.storage_and_layout();
        storage.try_clone(layout)
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use std::io::Write;

    use candle_core::Var;

    use super::super::Forward;
    use super::*;

    #[test]
    fn copying_gives_the_cpu_s_results_and_gradients() -> Result<()> {
        let gpu = match attn_api::registry::named("wgpu") {
            Ok(gpu) => gpu,
            Err(reason) => {
                assert!(!std::env::var("ATTN_REQUIRE").is_ok_and(|names| names.contains("wgpu")));
                // Written directly, since the harness hides what a passing test prints.
                return Ok(writeln!(std::io::stderr(), "SKIPPED candle on wgpu: {reason}")?);
            }
        };
        let waves = Tensor::arange(0_f32, 4800.0, &Device::Cpu)?.sin()?.reshape((2, 50, 4, 12))?;
        let (all, bias) =
            (Var::from_tensor(&waves)?, Var::from_tensor(&waves.flatten_all()?.narrow(0, 7, 50)?)?);
        let q = all.narrow(1, 3, 20)?.transpose(1, 2)?;
        let [k, v] = [0, 2].map(|head| all.narrow(2, head, 2)?.transpose(1, 2));
        let (k, v) = (k?, v?);
        let attention = Attention::new().causal().bias(bias.broadcast_as((20, 50))?);

        let with_gradients = |(out, lse): (Tensor, Tensor)| -> Result<_> {
            let gradients = (out.sqr()?.sum_all()? + lse.sin()?.sum_all()?)?.backward()?;
            let [d_all, d_bias] = [&all, &bias].map(|var| gradients.get(var).unwrap().clone());
            Ok([out, lse, d_all, d_bias])
        };
        let found = with_gradients(attention.copied_to(&gpu).forward_with_lse(&q, &k, &v)?)?;
        let wanted = with_gradients(attention.forward_with_lse(&q, &k, &v)?)?;
        let (latent, v) = (Attention::new().values_in_keys(), k.narrow(3, 0, 8)?);
        let latent = (latent.copied_to(&gpu).forward(&q, &k, &v)?, latent.forward(&q, &k, &v)?);
        for (found, wanted) in found.into_iter().zip(wanted).chain([latent]) {
            let size = wanted.abs()?.max_all()?.to_scalar::<f32>()?;
            let errors = (found - wanted)?.flatten_all()?.to_vec1::<f32>()?;
            assert!(errors.iter().all(|error| error.abs() < 1e-5 * size));
        }
        Ok(())
    }
}
