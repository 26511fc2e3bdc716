//! Where each value lives. Values whose lives do not overlap share a buffer.

use std::collections::{BTreeSet, HashMap};

use attn_api::DType;

use super::Schedule;
use crate::fusion::dim::{Dim, Sizes};
use crate::fusion::node::{Id, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::fusion) enum Home {
    /// Among the inputs, and then the constants.
    Given(usize),
    /// Among the outputs, and then the buffers.
    Stored(usize),
}

#[derive(Debug)]
pub(in crate::fusion) struct Buffer {
    pub(super) dtype: DType,
    /// The lengths of the values that it holds in turn.
    lens: Vec<Dim>,
}

impl Buffer {
    pub(super) fn len(&self, sizes: &Sizes) -> usize {
        self.lens.iter().map(|&len| sizes.of(len)).max().unwrap_or(0)
    }

    pub(in crate::fusion) fn bytes(&self, sizes: &Sizes) -> usize {
        self.len(sizes) * self.dtype.size()
    }
}

pub(super) fn assign(schedule: &Schedule) -> (HashMap<Id, Home>, Vec<Buffer>) {
    let Schedule { written, nodes, outputs, kernels, .. } = schedule;
    let mut homes: HashMap<Id, Home> =
        outputs.iter().copied().zip((0..).map(Home::Stored)).collect();
    let mut last_readers = HashMap::new();
    for (index, kernel) in kernels.iter().enumerate() {
        for &input in &kernel.inputs {
            last_readers.insert(input, index);
            match nodes[input].op {
                Op::Input(place) => homes.insert(input, Home::Given(place)),
                Op::Constant(place) => {
                    homes.insert(input, Home::Given(written.inputs.len() + place))
                }
                _ => None,
            };
        }
    }

    let mut buffers: Vec<Buffer> = Vec::new();
    // For each type, the typical length and the index of each idle buffer.
    let mut idle: HashMap<DType, BTreeSet<(usize, usize)>> = HashMap::new();
    for (index, kernel) in kernels.iter().enumerate() {
        for &output in &kernel.outputs {
            homes.entry(output).or_insert_with(|| {
                let (dtype, len) = (nodes[output].stored_type(), nodes[output].len());
                let idle = idle.entry(dtype).or_default();
                let snuggest =
                    idle.range((written.typical.of(len), 0)..).next().or(idle.last()).copied();
                let buffer =
                    snuggest.and_then(|key| idle.take(&key)).map_or(buffers.len(), |key| key.1);
                if buffer == buffers.len() {
                    buffers.push(Buffer { dtype, lens: Vec::new() });
                }
                if !buffers[buffer].lens.contains(&len) {
                    buffers[buffer].lens.push(len);
                }
                Home::Stored(outputs.len() + buffer)
            });
        }
        for input in kernel.inputs.iter().filter(|input| last_readers[input] == index) {
            if let Home::Stored(place) = homes[input]
                && let Some(buffer) = place.checked_sub(outputs.len())
            {
                let key = (buffers[buffer].len(&written.typical), buffer);
                idle.entry(buffers[buffer].dtype).or_default().insert(key);
            }
        }
    }
    (homes, buffers)
}
