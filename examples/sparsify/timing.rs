//! Times attention alone, selection included, on the dense model's Q, K and V.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use attn_kit::PlanCache;
use attn_kit::heads::{Savings, Work};
use attn_kit::profile::Profile;

use crate::attend::{Layer, Sparsity, selected};
use crate::report::{Point, Series};
use crate::{Study, progress, sparsity};

/// The evenly spaced tokens whose decoding stands for the text's.
const DECODED_TOKENS: usize = 64;

impl Study {
    /// The points take turns, so that they share any drift in the machine's speed.
    pub fn time(
        &self,
        points: &mut [Point],
        profile: &Profile,
        tokens: &[u32],
        repeats: usize,
    ) -> Result<()> {
        let (mut decode, mut prefill) = (Vec::new(), Vec::new());
        for point in points {
            let is_table = matches!(point.series, Series::Calibrated | Series::Random);
            (point.seconds, point.estimate) = (Some(0.0), is_table.then_some(0.0));
            let is_decode = point.series.baseline() == Series::DenseDecode;
            let sparsity = sparsity(profile, point.series, point.setting, point.seed)?;
            if is_decode { &mut decode } else { &mut prefill }.push((point, sparsity));
        }

        let (mut layers, bar) = (Vec::new(), progress("times", self.model.layers()));
        self.model.layers_from(0, self.model.embed(tokens)?, |index, qkv| {
            let mut layer = Layer::new(&self.backend, &qkv)?;
            // Dense attention is the first point.
            let mut dense = None;
            for (point, sparsity) in &mut prefill {
                let (time, work) =
                    self.time_prefill(&mut layer, (sparsity, index), tokens.len(), repeats)?;
                let (dense_time, dense_work, _) =
                    *dense.get_or_insert_with(|| (time, work, layer.output()));
                let estimate = Savings::new(dense_work, work).sparse_time(dense_time);
                point.seconds = point.seconds.map(|sum| sum + time.as_secs_f64());
                point.estimate = point.estimate.map(|sum| sum + estimate.as_secs_f64());
            }
            layers.push(layer);
            bar.inc(1);
            dense.expect("there are points").2
        })?;
        self.time_decode(&mut decode, &mut layers, tokens.len())
    }

    /// The median, and the plan's work.
    fn time_prefill(
        &self,
        layer: &mut Layer,
        (sparsity, index): (&Sparsity, usize),
        tokens: usize,
        repeats: usize,
    ) -> Result<(Duration, Work)> {
        let (attention, mut selector) = sparsity.prepare(&self.backend, index)?;
        let ([q, k], tensors) = layer.tensors(0..tokens)?;
        let mut plan = selected(&attention, &mut selector, q, k)?.plan(&self.backend, tensors)?;
        let mut times = self.backend.time(repeats, &mut || {
            let ([q, k], tensors) = layer.tensors(0..tokens)?;
            plan.run(&selected(&attention, &mut selector, q, k)?, tensors)
        })?;
        times.sort();
        Ok((times[repeats / 2], Work::of(&plan)?))
    }

    /// A perplexity is over all positions, so the time is the mean over them too. As in a real
    /// loop, each token is a new length to plan and select for, and goes through every layer.
    fn time_decode(
        &self,
        points: &mut [(&mut Point, Sparsity)],
        layers: &mut [Layer],
        tokens: usize,
    ) -> Result<()> {
        let (backend, count) = (&self.backend, DECODED_TOKENS.min(tokens));
        let mut states = Vec::new();
        for (_, sparsity) in &*points {
            let own = (0..layers.len()).map(|index| sparsity.prepare(backend, index));
            states.push((own.collect::<Result<Vec<_>>>()?, PlanCache::new(NonZeroUsize::MIN)));
        }
        let mut seen = 0;
        for token in (0..count).map(|index| (2 * index + 1) * tokens / (2 * count)) {
            for ((point, _), (own, plans)) in points.iter_mut().zip(&mut states) {
                for (layer, (attention, selector)) in layers.iter_mut().zip(&mut *own) {
                    let ([q, k], _) = layer.tensors(seen..token)?;
                    selector
                        .as_mut()
                        .map_or(Ok(()), |selector| selector.observe(attention, q, k))?;
                }
                let mut step = || {
                    layers.iter_mut().zip(&mut *own).try_for_each(
                        |(layer, (attention, selector))| {
                            let ([q, k], tensors) = layer.tensors(token..token + 1)?;
                            plans.run(backend, &selected(attention, selector, q, k)?, tensors)
                        },
                    )
                };
                if seen == 0 {
                    // A GPU compiles its kernels.
                    step()?;
                }
                let seconds = backend.time(1, &mut step)?[0].as_secs_f64();
                point.seconds = point.seconds.map(|sum| sum + seconds / count as f64);
            }
            seen = token + 1;
        }
        Ok(())
    }
}
