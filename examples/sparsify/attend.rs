//! Each kind of attention, on the backend that was asked for.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use attn_kit::approximate::{Selection, Selector};
use attn_kit::heads::{HeadTable, Meter, Statistics, Work};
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

    /// The tensors of the whole text, or of the step that decodes its last token.
    fn tensors(&mut self, is_decode: bool) -> attn_kit::Result<([View<'_>; 2], Tensors<'_>)> {
        let [q, k, v] = self.inputs.each_ref().map(Tensor::view);
        let tokens = q.layout().shape()[2];
        let (first, rows) = if is_decode { (tokens - 1, 1) } else { (0, tokens) };
        let q = q.narrow(2, first, rows)?;
        Ok(([q, k], Tensors::new(q, k, v, self.out.view_mut().narrow(2, first, rows)?)))
    }

    /// The median time of attention and any selection, and the plan's work.
    pub fn time(
        &mut self,
        backend: &Backend,
        (sparsity, index): (&Sparsity, usize),
        is_decode: bool,
        repeats: usize,
    ) -> Result<(Duration, Work)> {
        let (attention, mut selector) = sparsity.prepare(backend, index)?;
        // This selection also computes the key bounds, which a decode loop has from earlier steps.
        let ([q, k], tensors) = self.tensors(is_decode)?;
        let mut plan = selected(&attention, &mut selector, q, k)?.plan(backend, tensors)?;
        let mut times = backend.time(repeats, &mut || {
            let ([q, k], tensors) = self.tensors(is_decode)?;
            plan.run(&selected(&attention, &mut selector, q, k)?, tensors)
        })?;
        times.sort();
        Ok((times[repeats / 2], Work::of(&plan)?))
    }
}

fn selected<'a>(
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
    fn prepare(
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
            let ([q, k], tensors) = layer.tensors(false)?;
            meter.run(backend, &selected(&attention, &mut selector, q, k)?, tensors)?;
            density += selector.map_or(Ok(1.0), |selector| selector.density().wait())?
                / model.layers() as f64;
            on_layer();
            let out = layer.out.to_vec::<f32>().wait()?;
            Ok(candle_core::Tensor::from_vec(out, qkv[0].shape(), qkv[0].device())?)
        })?;
        Ok(Score {
            perplexity: model.perplexity(&x, tokens)?,
            density,
            statistics: meter.statistics(),
        })
    }
}
