//! Compiled graphs on candle tensors.

use std::sync::Arc;

use attn_api::{Layout, View};
use candle_core::op::BackpropOp;
use candle_core::{Device, Storage, Tensor};

use super::layouts::Input;
use super::lender::Lender;
use crate::fusion::{Compiled, Engine, Error, Result};

/// A candle device, and what lends its tensors to an engine's backend.
#[derive(Clone)]
pub(crate) struct FusionDevice(Device, Arc<Lender>);

impl Engine {
    /// An engine whose graphs take candle tensors on this device, by [`Compiled::forward`].
    pub fn for_device(device: &Device) -> Result<Self> {
        let lender = Lender::new(device)?;
        #[cfg(feature = "candle-cuda")]
        if device.is_cuda() {
            // The engine hands its backend out, so nothing bounds how long the stream is needed.
            std::mem::forget(device.clone());
        }
        let mut engine = Self::new(lender.backend())?;
        engine.device = Some(FusionDevice(device.clone(), Arc::new(lender)));
        Ok(engine)
    }
}

impl Compiled {
    /// [`call`](Self::call) on candle tensors, with any strides, on the device of
    /// [`Engine::for_device`]. The outputs are floats. u8 inputs count as booleans, and u32 as i32.
    pub fn forward(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.check_count(inputs.len())?;
        let on_host = || FusionDevice(Device::Cpu, Arc::new(Lender::Cpu));
        let FusionDevice(device, lender) = self.engine.device.clone().unwrap_or_else(on_host);
        let mut locked = Vec::new();
        for (index, (tensor, name)) in inputs.iter().zip(self.input_names()).enumerate() {
            if tensor.track_op() {
                return Err(Error::Trainable { name: name.into() });
            }
            if !tensor.device().same_device(&device) {
                let reason = format!(
                    "it is on {:?}; use `Engine::for_device` with that device",
                    tensor.device()
                );
                return Err(self.refuse(index, reason));
            }
            locked.push(Input::new("input", tensor).map_err(|error| match error {
                attn_api::Error::InvalidTensor { reason, .. } => self.refuse(index, reason),
                other => other.into(),
            })?);
        }
        let likes: Vec<_> = locked.iter().map(|input| View::placeholder(input.layout)).collect();
        let layouts = self.output_layouts(&likes)?;
        if let Some(output) = layouts.iter().position(|layout| !layout.dtype().is_float()) {
            let reason = "candle outputs are floats; convert it with `to_dtype`".into();
            return Err(self.refuse(inputs.len() + output, reason));
        }

        lender.enter()?;
        let mut failure = None;
        let filled = lender.fill(&locked, &layouts, |views, mut outputs| {
            // The lender must hear of a failure, but takes only a backend's errors.
            self.run(views, &mut outputs).map_err(|error| {
                let reason = failure.insert(error).to_string();
                attn_api::Error::InvalidOption { option: "graph", reason }
            })
        });
        let storages = filled.map_err(|error| failure.unwrap_or(error.into()))?;
        let tensor = |(storage, layout): (Storage, &Layout)| {
            Tensor::from_storage(storage, layout.shape(), BackpropOp::none(), false)
        };
        Ok(storages.into_iter().zip(&layouts).map(tensor).collect())
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Api(error) => super::wrap(error),
            other => Self::msg(other),
        }
    }
}
