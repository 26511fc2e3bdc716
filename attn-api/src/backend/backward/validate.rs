//! Checks a backward call as a forward one, and then its gradients against their tensors.

use std::sync::Arc;

use super::{Backward, BackwardProblem, BackwardViews, LoadGradient};
use crate::backend::validate::{ALL_AXES, LSE_AXES, Source, expect};
use crate::backend::{Call, Operand};
use crate::expr::SlotId;
use crate::ir::{Coord, NodeId, Op, Program};
use crate::{Attention, DType, Error, Gradients, Layout, Result, Tensors, View, ViewMut};

impl BackwardProblem {
    /// Checks a description against its tensors, which may be placeholders, with no backend.
    pub fn new(attention: &Attention<View<'_>>, gradients: Gradients<'_>) -> Result<Self> {
        Ok(Self(Call::backward(attention, gradients)?.problem))
    }
}

impl<'a> Call<'a> {
    pub(crate) fn backward(
        attention: &Attention<View<'a>>,
        gradients: Gradients<'a>,
    ) -> Result<Self> {
        let Gradients { inputs, out, lse, d_out, d_lse, d_inputs, d_bound, workspace } = gradients;
        let [q, k, v] = inputs;
        refuse_fp8("q", &q)?;
        if attention.options.pages.is_some() {
            return Err(Error::option("paged", "paged keys have no backward pass"));
        }
        if k.layout().dtype().largest_code().is_some() {
            return Err(Error::tensor("k", "quantised keys have no backward pass"));
        }
        // Saved results are inputs, which may overlap themselves as no output may.
        let stand_in = |view: View<'_>| {
            ViewMut::placeholder(Layout::new(view.layout().dtype(), view.layout().shape())?)
        };
        let forward = Tensors::new(q, k, v, stand_in(out)?).lse(stand_in(lse)?);
        let (mut call, sources) = Self::with_sources(attention, Tensors { workspace, ..forward })?;

        let names = ["dq", "dk", "dv"];
        expect_like("d_out", &d_out, &out)?;
        d_lse.map_or(Ok(()), |d_lse| expect_like("d_lse", &d_lse, &lse))?;
        (0..3).try_for_each(|n| expect_like(names[n], &d_inputs[n].as_view(), &inputs[n]))?;
        let mut views = BackwardViews {
            out: out.spread(ALL_AXES),
            lse: lse.spread(LSE_AXES),
            d_out: d_out.spread(ALL_AXES),
            d_lse: d_lse.map(|view| view.spread(LSE_AXES)),
            d_inputs: d_inputs.map(|view| view.spread(ALL_AXES)),
            d_sinks: None,
            d_tensors: Vec::new(),
        };
        check_bound(attention, &d_bound)?;
        let mut wanted = Vec::new();
        for (id, view) in d_bound {
            if id == SlotId::Sinks {
                views.d_sinks = Some(view.spread(&[1]));
            } else {
                wanted.push(id);
                views.d_tensors.push(view.spread(ALL_AXES));
            }
        }

        let output = |name, view: &ViewMut<'_>| Operand::of(name, &view.as_view());
        let d_tensors = wanted.iter().zip(&views.d_tensors);
        let score = call.problem.score.as_ref();
        let backward = Backward {
            d_out: Operand::of("d_out", &views.d_out),
            d_lse: views.d_lse.map(|view| Operand::of("d_lse", &view)),
            d_inputs: [0, 1, 2].map(|n| output(names[n], &views.d_inputs[n])),
            d_sinks: views.d_sinks.as_ref().map(|view| output("d_sinks", view)),
            d_tensors: d_tensors.map(|(&id, view)| output(gradient_name(id), view)).collect(),
            slope: score.and_then(|score| {
                let input = score.nodes.iter().position(|node| node.op == Op::Score);
                score.derivative(input.map(|node| NodeId(node as u16)))
            }),
            loads: score.map_or_else(Vec::new, |score| loads(score, &sources, &wanted)),
        };
        call.problem.out = Operand::of("out", &views.out);
        call.problem.lse = Some(Operand::of("lse", &views.lse));
        call.problem.backward = Some(Arc::new(backward));
        call.backward = Some(Box::new(views));
        Ok(call)
    }
}

fn gradient_name(id: SlotId) -> &'static str {
    match id {
        SlotId::Bias => "d_bias",
        SlotId::Sinks => "d_sinks",
        _ => "d_slot",
    }
}

fn refuse_fp8(name: &'static str, view: &View<'_>) -> Result<()> {
    if view.layout().dtype() == DType::F8E4M3 {
        return Err(Error::tensor(name, "fp8 has no gradients; train in bf16, f16 or f32"));
    }
    Ok(())
}

fn expect_like(name: &'static str, gradient: &View<'_>, tensor: &View<'_>) -> Result<()> {
    expect(name, &gradient.layout(), &[tensor.layout().dtype()], tensor.layout().shape())
}

fn check_bound(attention: &Attention<View<'_>>, d_bound: &[(SlotId, ViewMut<'_>)]) -> Result<()> {
    for (place, (id, gradient)) in d_bound.iter().enumerate() {
        let name = gradient_name(*id);
        let missing = || Error::tensor(name, "the options hold no tensor that it belongs to");
        let tensor = attention.bound(*id).ok_or_else(missing)?;
        refuse_fp8(name, tensor)?;
        expect_like(name, &gradient.as_view(), tensor)?;
        if d_bound[..place].iter().any(|(earlier, _)| earlier == id) {
            return Err(Error::tensor(name, "it is given twice"));
        }
    }
    Ok(())
}

fn loads(score: &Program, sources: &[Source], wanted: &[SlotId]) -> Vec<LoadGradient> {
    let per_score = [Coord::Batch, Coord::Head, Coord::Row, Coord::Kv].map(Op::Coord);
    let gradient = |node: usize| {
        let Op::Load { tensor, index: [a, b, c, d] } = score.nodes[node].op else { return None };
        let (id, is_for_keys) = sources[tensor];
        let output = wanted.iter().position(|&wanted| wanted == id)?;
        // A tensor read for keys has its two axes outermost, and its gradient has them last.
        let index = if is_for_keys { [b, c, a, d] } else { [a, b, c, d] };
        Some(LoadGradient {
            node,
            output,
            slope: score.derivative(Some(NodeId(node as u16))),
            index: index.map(|id| score.clone().part(id)),
            is_per_score: index.map(|id| score.nodes[id.index()].op) == per_score,
        })
    };
    (0..score.nodes.len()).filter_map(gradient).collect()
}
