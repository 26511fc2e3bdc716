//! A graph's record of its nodes, and the checks of a call's sizes against it.

use std::sync::Arc;

use attn_api::DType;

use super::MAX_ELEMENTS;
use crate::fusion::dim::{Dim, MAX_SYMBOLS, Sizes};
use crate::fusion::node::{Id, Node, Op};
use crate::fusion::{Error, Result};

/// A `narrow` that only a call's sizes can check.
#[derive(Clone, Debug)]
pub(super) struct Window {
    pub(super) node: Id,
    pub(super) ends: [Dim; 2],
    pub(super) size: Dim,
}

#[derive(Clone, Debug, Default)]
pub(in crate::fusion) struct Written {
    pub(in crate::fusion) nodes: Vec<Node>,
    /// The method that made each node.
    pub(super) methods: Vec<&'static str>,
    pub(in crate::fusion) inputs: Vec<(String, Id)>,
    pub(in crate::fusion) constants: Vec<Arc<[f32]>>,
    pub(in crate::fusion) symbols: Vec<String>,
    pub(in crate::fusion) typical: Sizes,
    pub(super) windows: Vec<Window>,
}

impl Written {
    pub(in crate::fusion) fn label(&self, id: Id) -> String {
        match self.nodes[id].op {
            Op::Input(index) => format!("#{id} `{}`", self.inputs[index].0),
            _ => format!("#{id} {}", self.methods[id]),
        }
    }

    pub(in crate::fusion) fn shape(&self, shape: &[Dim]) -> String {
        let size = |dim: &Dim| {
            let number = (dim.factor() != 1 || *dim == Dim::ONE).then(|| dim.factor().to_string());
            let name = |symbol| self.symbols.get(symbol).cloned().unwrap_or_else(|| "?".to_owned());
            number.into_iter().chain(dim.symbols().map(name)).collect::<Vec<_>>().join("*")
        };
        format!("[{}]", shape.iter().map(size).collect::<Vec<_>>().join(", "))
    }

    /// The sizes that inputs of these types and shapes set, checked against the whole graph.
    pub(in crate::fusion) fn bind(&self, given: &[(DType, &[usize])]) -> Result<Sizes> {
        self.check_count(given.len())?;
        let (mut sizes, mut is_set) = (Sizes::default(), [false; MAX_SYMBOLS]);
        for (&(_, id), (_, shape)) in self.inputs.iter().zip(given) {
            for (&dim, size) in self.nodes[id].shape.iter().zip(*shape) {
                if let Some(symbol) = lone_symbol(dim).filter(|&symbol| !is_set[symbol]) {
                    (sizes.0[symbol], is_set[symbol]) = (size / dim.factor(), true);
                }
            }
        }
        for (index, (&(_, id), &(dtype, shape))) in self.inputs.iter().zip(given).enumerate() {
            let node = &self.nodes[id];
            let expected = sizes.all(&node.shape);
            if (dtype, shape) != (node.dtype, &expected) {
                let declared = format!("{}{}", node.dtype, self.shape(&node.shape));
                let reason =
                    format!("it is {dtype}{shape:?}, but must be {declared}, here {expected:?}");
                return Err(self.refuse_input(index, reason));
            }
        }
        self.check_fit(&sizes).map(|()| sizes)
    }

    pub(in crate::fusion) fn check_count(&self, given: usize) -> Result<()> {
        match self.inputs.len() {
            wanted if wanted == given => Ok(()),
            wanted => Err(Error::graph(format!("it has {wanted} inputs, but was given {given}"))),
        }
    }

    pub(in crate::fusion) fn refuse_input(&self, index: usize, reason: String) -> Error {
        Error::Tensor { tensor: format!("input `{}`", self.inputs[index].0), reason }
    }

    pub(in crate::fusion) fn check_fit(&self, sizes: &Sizes) -> Result<()> {
        let refuse = |id, reason| Err(Error::Node { node: self.label(id), reason });
        for &Window { node, ends: [start, len], size } in &self.windows {
            let [start, len, size] = [start, len, size].map(|dim| sizes.of(dim));
            if start.saturating_add(len) > size {
                return refuse(node, format!("{len} indices from {start} leave an axis of {size}"));
            }
        }
        // Strides stay as large when another axis is empty.
        let padded = Sizes(sizes.0.map(|size| size.max(1)));
        for (id, node) in self.nodes.iter().enumerate() {
            let (count, limit) = match node.op {
                Op::Size(dim) => (dim, i32::MAX as usize),
                Op::Position => (node.len(), i32::MAX as usize),
                _ => (node.len(), MAX_ELEMENTS),
            };
            if padded.of(count) > limit {
                return refuse(id, format!("its size is past the limit of {limit}"));
            }
            if matches!(node.op, Op::Reduce(..) | Op::Matmul | Op::Gather)
                && sizes.of(node.len()) > 0
                && sizes.of(self.nodes[node.inputs[0]].len()) == 0
            {
                return refuse(id, "it needs elements from an empty axis".into());
            }
        }
        Ok(())
    }

    pub(in crate::fusion) fn check_symbols(&self) -> Result<()> {
        let dims = self.inputs.iter().flat_map(|&(_, id)| &self.nodes[id].shape);
        let set: Vec<usize> = dims.filter_map(|&dim| lone_symbol(dim)).collect();
        match (0..self.symbols.len()).find(|symbol| !set.contains(symbol)) {
            Some(unset) => Err(Error::graph(format!("no input sets `{}`", self.symbols[unset]))),
            None => Ok(()),
        }
    }
}

fn lone_symbol(dim: Dim) -> Option<usize> {
    let mut symbols = dim.symbols();
    symbols.next().filter(|_| symbols.next().is_none())
}
