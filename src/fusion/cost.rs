//! What kernels cost in bytes, operations and launches.

use std::sync::{Arc, Mutex, PoisonError};

use attn_api::AttentionBackend;
use attn_api::ir::{BinaryOp, UnaryOp};

use super::dim::{Dim, Sizes};
use super::node::{Id, Nodes, Op};
use super::{Rates, Result};

/// A device's rates, measured once in a process.
pub(super) fn measured_rates(backend: &Arc<dyn AttentionBackend>) -> Result<Rates> {
    static KNOWN: Mutex<Vec<(String, Rates)>> = Mutex::new(Vec::new());
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let device = format!("{} {}", backend.name(), backend.device());
    let find = || known().iter().find(|(name, _)| *name == device).map(|&(_, rates)| rates);
    if let Some(rates) = find() {
        return Ok(rates);
    }
    // Not under the lock: a rayon worker that waits for the trial may come here itself.
    let rates = Rates::measure(backend)?;
    known().push((device.clone(), rates));
    Ok(find().unwrap_or(rates))
}

/// What one element of an operation costs, in a product's floating-point operations.
pub(super) fn flops(op: &Op) -> f64 {
    match op {
        Op::Copy => 0.0,
        Op::Unary(UnaryOp::Exp | UnaryOp::Ln | UnaryOp::Tanh | UnaryOp::Erf) | Op::Activate(_) => {
            48.0
        }
        Op::Unary(UnaryOp::Sqrt) | Op::Binary(BinaryOp::Div) => 16.0,
        _ => 4.0,
    }
}

/// What a kernel saves over one kernel for each of its operations.
#[derive(Clone, Debug, Default)]
pub(super) struct Savings {
    apart: Vec<Dim>,
    together: Vec<Dim>,
    pub(super) launches: usize,
}

impl Savings {
    /// `tensors` are the values that the kernel reads and writes. Of a `cat`, it writes only one
    /// piece, which has `points` elements.
    pub(super) fn new(nodes: &Nodes, members: &[Id], tensors: &[Id], points: Dim) -> Self {
        let mut savings = Self { launches: members.len().saturating_sub(1), ..Self::default() };
        let is_joined = |id: Id| matches!(nodes[id].op, Op::Cat(_)) && members.contains(&id);
        let bytes = |id: Id| match is_joined(id) {
            true => points * nodes[id].stored_type().size(),
            false => nodes[id].bytes(),
        };
        for &member in members.iter().filter(|_| members.len() > 1) {
            let mut moved = match is_joined(member) {
                true => vec![member],
                false => nodes[member].inputs.iter().map(|&x| nodes.source(x)).collect(),
            };
            moved.dedup();
            moved.into_iter().chain([member]).for_each(|id| add(&mut savings.apart, bytes(id)));
        }
        tensors.iter().for_each(|&id| add(&mut savings.together, bytes(id)));
        savings
    }

    pub(super) fn bytes(&self, sizes: &Sizes) -> usize {
        sizes.sum(&self.apart).saturating_sub(sizes.sum(&self.together))
    }

    pub(super) fn seconds(&self, sizes: &Sizes, rates: &Rates) -> f64 {
        self.bytes(sizes) as f64 / rates.bytes_per_second()
            + self.launches as f64 * rates.launch_seconds()
    }
}

fn add(terms: &mut Vec<Dim>, term: Dim) {
    if terms.iter_mut().find_map(|own| own.checked_add(term).map(|sum| *own = sum)).is_none() {
        terms.push(term);
    }
}
