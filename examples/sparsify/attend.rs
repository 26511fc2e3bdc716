//! Each kind of attention, on the backend that was asked for.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use attn_kit::approximate::{Selection, Selector};
use attn_kit::heads::{HeadTable, Meter, Statistics};
use attn_kit::{Attention, AttentionBackend, DType, Tensor, Tensors, View};

use crate::model::Model;

pub type Backend = Arc<dyn AttentionBackend>;

pub enum Sparsity {
    /// A table of full heads is dense attention.
    Heads(HeadTable),
    Content(Selection),
}

/// One layer's tensors, copied to the backend's device.
pub struct Layer {
    inputs: [Tensor; 3],
    out: Tensor,
}

impl Layer {
    pub fn new(backend: &Backend, qkv: &[candle_core::Tensor; 3]) -> Result<Self> {
        let [q, k, v] = qkv.each_ref().map(|x| -> Result<Tensor> {
            Ok(Tensor::from_slice(backend, &x.flatten_all()?.to_vec1::<f32>()?, x.dims())?)
        });
        Ok(Self { inputs: [q?, k?, v?], out: Tensor::zeros(backend, DType::F32, qkv[0].dims())? })
    }

    pub fn inputs(&self) -> [View<'_>; 3] {
        self.inputs.each_ref().map(Tensor::view)
    }

    /// The tensors of a call that has these queries, and the keys up to the last of them.
    pub fn tensors(
        &mut self,
        rows: Range<usize>,
    ) -> attn_kit::Result<([View<'_>; 2], Tensors<'_>)> {
        let [q, k, v] = self.inputs.each_ref().map(Tensor::view);
        let q = q.narrow(2, rows.start, rows.len())?;
        let (k, v) = (k.narrow(2, 0, rows.end)?, v.narrow(2, 0, rows.end)?);
        Ok(([q, k], Tensors::new(q, k, v, self.out.view_mut().narrow(2, rows.start, rows.len())?)))
    }

    /// The last output, for the model to go on with.
    pub fn output(&self) -> Result<candle_core::Tensor> {
        let (values, layout) = (self.out.to_vec::<f32>().wait()?, self.out.layout());
        Ok(candle_core::Tensor::from_vec(values, layout.shape(), &candle_core::Device::Cpu)?)
    }
}

pub fn selected<'a>(
    attention: &Attention<View<'a>>,
    selector: &'a mut Option<Selector>,
    q: View<'_>,
    k: View<'_>,
) -> attn_kit::Result<Attention<View<'a>>> {
    match selector {
        Some(selector) => selector.select(attention, q, k),
        None => Ok(attention.clone()),
    }
}

/// What one pass over a text gave.
pub struct Score {
    pub perplexity: f64,
    /// The mean share of the causal blocks that selections kept.
    pub density: f64,
    pub statistics: Statistics,
}

impl Sparsity {
    pub fn prepare(
        &self,
        backend: &Backend,
        layer: usize,
    ) -> Result<(Attention<View<'static>>, Option<Selector>)> {
        let causal = Attention::new().causal();
        Ok(match self {
            Self::Heads(table) => (table.apply(layer, causal)?, None),
            Self::Content(selection) => (causal, Some(Selector::new(backend, *selection)?)),
        })
    }

    /// Under `top_pages` each query chooses for itself, so one pass gives what decoding the text would.
    pub fn score(
        &self,
        backend: &Backend,
        model: &Model,
        tokens: &[u32],
        on_layer: impl Fn(),
    ) -> Result<Score> {
        let mut meter = Meter::new(NonZeroUsize::new(model.layers()).unwrap_or(NonZeroUsize::MIN));
        let mut density = 0.0;
        let x = model.layers_from(0, model.embed(tokens)?, |index, qkv| {
            let (mut layer, (attention, mut selector)) =
                (Layer::new(backend, &qkv)?, self.prepare(backend, index)?);
            let ([q, k], tensors) = layer.tensors(0..tokens.len())?;
            meter.run(backend, &selected(&attention, &mut selector, q, k)?, tensors)?;
            density += selector.map_or(Ok(1.0), |selector| selector.density().wait())?
                / model.layers() as f64;
            on_layer();
            layer.output()
        })?;
        Ok(Score {
            perplexity: model.perplexity(&x, tokens)?,
            density,
            statistics: meter.statistics(),
        })
    }
}
