//! The operations of one kernel, gathered from its result backward.
//!
//! A group has a box of points. Each value that it needs is an entry, with the row-major place of
//! the element that each point needs. An entry is read from memory until its node joins, and is
//! then computed from further entries.

mod emit;
mod template;

use attn_api::backend::fusion::{MAX_AXES, MAX_READS, MAX_STEPS, MAX_WRITES};

use super::dim::Dim;
use super::form::{Form, Misfit};
use super::node::{Id, Nodes, Op};
pub(super) use template::{Parameter, Reach, Template};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// Read from memory, or made up if it is virtual.
    Open,
    /// Computed from the first `count` of these entries.
    Member { operands: [u16; 5], count: usize },
    /// A matrix or a table: read from memory, also along an axis with this size and stride.
    Deep(Dim, Dim),
    /// Which piece of a stack a point is in.
    Selector,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) node: Id,
    pub(super) form: Form,
    pub(super) role: Role,
}

impl Entry {
    pub(super) fn operands(&self) -> impl Iterator<Item = usize> + use<> {
        let (operands, count) = match self.role {
            Role::Member { operands, count } => (operands, count),
            _ => ([0; 5], 0),
        };
        operands.into_iter().take(count).map(usize::from)
    }

    pub(super) fn is_read(&self, nodes: &Nodes) -> bool {
        matches!(self.role, Role::Open | Role::Deep(..)) && !nodes[self.node].op.is_virtual()
    }
}

#[derive(Clone, Copy, Debug)]
struct Write {
    node: Id,
    form: Form,
    entry: usize,
}

/// Why a node stays out of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Tangled,
    Axes,
    OtherRows,
    RowsAndProduct,
    TwoProducts,
    PartOfProduct,
    NeededElsewhere,
    Operations(usize),
    Tensors(usize),
}

impl std::fmt::Display for Obstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tangled => write!(f, "the view that it is read through has no strides in it"),
            Self::Axes => write!(f, "the kernel's axes cannot be split to fit its shape"),
            Self::OtherRows => write!(f, "it reduces along other axes than the kernel's rows"),
            Self::RowsAndProduct => write!(f, "a product and a reduction cannot share a kernel"),
            Self::TwoProducts => write!(f, "the kernel already has a product"),
            Self::PartOfProduct => write!(f, "the kernel does not walk the product row by row"),
            Self::NeededElsewhere => {
                write!(f, "its value is needed elsewhere, and the kernel could not write it once")
            }
            Self::Operations(limit) => write!(f, "the kernel would pass {limit} operations"),
            Self::Tensors(limit) => write!(f, "the kernel would pass {limit} tensors"),
        }
    }
}

/// What one group may hold.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) operations: usize,
    pub(super) tensors: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Group {
    pub(super) axes: Vec<Dim>,
    pub(super) entries: Vec<Entry>,
    writes: Vec<Write>,
    /// The nodes that have joined, last first.
    pub(super) members: Vec<Id>,
    /// For each axis, whether reductions go along it.
    columns: Vec<bool>,
    /// The axes along a product's rows and columns, where it has more than one.
    matrix: Option<[Option<usize>; 2]>,
    /// Program steps, at most.
    steps: usize,
}

impl Group {
    /// A group that needs `value` at each point of `axes`, and writes nothing.
    pub(super) fn over(nodes: &Nodes, axes: &[Dim], value: Id) -> Self {
        let form = nodes.broadcast_layout(value, axes.len());
        Self {
            axes: axes.into(),
            entries: vec![Entry { node: nodes.source(value), form, role: Role::Open }],
            writes: Vec::new(),
            members: Vec::new(),
            columns: vec![false; axes.len()],
            matrix: None,
            steps: 0,
        }
    }

    /// A group that copies `value` to the `places` of `target`.
    pub(super) fn writing(nodes: &Nodes, value: Id, target: Id, places: Form) -> Self {
        let shape = &nodes[value].shape;
        let walked = || (0..shape.len()).filter(|&axis| shape[axis] != Dim::ONE);
        let mut group = Self::over(nodes, shape, value);
        group.axes = walked().map(|axis| shape[axis]).collect();
        group.columns.truncate(group.axes.len());
        group.entries[0].form = group.entries[0].form.reordered(walked().map(Some));
        let form = places.reordered(walked().map(Some));
        group.writes.push(Write { node: target, form, entry: 0 });
        group
    }

    /// A group that computes one node.
    pub(super) fn of(nodes: &Nodes, root: Id) -> Self {
        let mut group = Self::writing(nodes, root, root, Form::dense(&nodes[root].shape));
        group.join(nodes, root).expect("a node fits its own shape");
        group
    }

    pub(super) fn has_rows(&self) -> bool {
        self.columns.contains(&true)
    }

    pub(super) fn has_product(&self) -> bool {
        self.matrix.is_some()
    }

    /// The values that it reads from memory.
    pub(super) fn inputs(&self, nodes: &Nodes) -> Vec<Id> {
        let reads = self.entries.iter().filter(|entry| entry.is_read(nodes));
        let mut inputs: Vec<Id> = reads.map(|entry| entry.node).collect();
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }

    /// The elements that its first write makes.
    pub(super) fn written_points(&self) -> Dim {
        let walked = (0..self.axes.len()).filter(|&axis| self.writes[0].form.has(axis));
        walked.fold(Dim::ONE, |points, axis| points * self.axes[axis])
    }

    pub(super) fn outputs(&self) -> Vec<Id> {
        self.writes.iter().map(|write| write.node).collect()
    }

    /// Computes a node instead of reading it. After an error the group is of no use.
    pub(super) fn join(&mut self, nodes: &Nodes, id: Id) -> Result<(), Obstacle> {
        let is_wanted = |entry: &Entry| entry.node == id && entry.role == Role::Open;
        while let Some(index) = self.entries.iter().position(is_wanted) {
            let coordinates = self.coordinates(index, &nodes[id].shape)?;
            let operands = self.operands(nodes, index, coordinates)?;
            let mut indices = [0; 5];
            for (place, operand) in indices.iter_mut().zip(&operands) {
                *place = self.find_or_add(*operand) as u16;
            }
            self.entries[index].role = Role::Member { operands: indices, count: operands.len() };
            self.steps += match nodes[id].op {
                Op::Stack(_) => 3 * operands.len(),
                Op::Dropout { .. } => 4,
                Op::Reduce(..) | Op::Cast => 3,
                _ => 1,
            };
        }
        self.members.push(id);
        Ok(())
    }

    /// Also writes a member, for its readers in other kernels.
    pub(super) fn expose(&mut self, nodes: &Nodes, id: Id) -> Result<(), Obstacle> {
        let covers = |entry: &Entry| {
            let walked = (0..self.axes.len()).filter(|&axis| entry.form.has(axis));
            let is_per_point = walked.clone().count() == self.axes.len();
            entry.node == id
                && matches!(entry.role, Role::Member { .. })
                && (is_per_point || self.is_per_row(&entry.form))
                && walked.fold(Dim::ONE, |len, axis| len * self.axes[axis]) == nodes[id].len()
                && self.matrix.is_none_or(|[_, column]| is_unit(&entry.form, column))
        };
        let entry = self.entries.iter().position(covers).ok_or(Obstacle::NeededElsewhere)?;
        self.writes.push(Write { node: id, form: self.entries[entry].form, entry });
        Ok(())
    }

    pub(super) fn check(&self, nodes: &Nodes, limits: Limits) -> Result<(), Obstacle> {
        let leaves = self.entries.iter().filter(|entry| !matches!(entry.role, Role::Member { .. }));
        let is_number = |entry: &Entry| matches!(nodes[entry.node].op, Op::Scalar(_) | Op::Size(_));
        let reads = leaves.clone().filter(|entry| !is_number(entry)).count();
        if self.members.len() > limits.operations {
            return Err(Obstacle::Operations(limits.operations));
        }
        // Reading a stored truth value takes a comparison too.
        if self.steps + leaves.count() + 2 * reads > MAX_STEPS {
            return Err(Obstacle::Operations(self.members.len() - 1));
        }
        if self.inputs(nodes).len() + self.writes.len() > limits.tensors {
            return Err(Obstacle::Tensors(limits.tensors));
        }
        if reads > MAX_READS {
            return Err(Obstacle::Tensors(MAX_READS));
        }
        if self.writes.len() > MAX_WRITES { Err(Obstacle::Tensors(MAX_WRITES)) } else { Ok(()) }
    }

    pub(super) fn is_per_row(&self, form: &Form) -> bool {
        (0..self.axes.len()).all(|axis| form.has(axis) != self.columns[axis])
    }

    fn find_or_add(&mut self, entry: Entry) -> usize {
        let is_same = |own: &Entry| {
            own.node == entry.node && own.role == entry.role && own.form == entry.form
        };
        self.entries.iter().position(is_same).unwrap_or_else(|| {
            self.entries.push(entry);
            self.entries.len() - 1
        })
    }

    /// An entry's index along each axis of `shape`, after splitting the box's axes to fit.
    fn coordinates(&mut self, entry: usize, shape: &[Dim]) -> Result<Vec<Form>, Obstacle> {
        loop {
            match self.entries[entry].form.coordinates(&self.axes, shape) {
                Ok(coordinates) => return Ok(coordinates),
                Err(Misfit::Split(axis, inner)) => self.split(axis, inner)?,
                Err(Misfit::Tangled) => return Err(Obstacle::Tangled),
            }
        }
    }

    fn split(&mut self, axis: usize, inner: Dim) -> Result<(), Obstacle> {
        if self.axes.len() == MAX_AXES || self.has_product() {
            return Err(Obstacle::Axes);
        }
        self.axes[axis] = self.axes[axis].checked_div(inner).ok_or(Obstacle::Tangled)?;
        self.axes.insert(axis + 1, inner);
        self.columns.insert(axis, self.columns[axis]);
        self.entries.iter_mut().for_each(|entry| entry.form.split(axis, inner));
        self.writes.iter_mut().for_each(|write| write.form.split(axis, inner));
        Ok(())
    }

    /// What the entry at `index` is computed from.
    fn operands(
        &mut self,
        nodes: &Nodes,
        index: usize,
        at: Vec<Form>,
    ) -> Result<Vec<Entry>, Obstacle> {
        let node = &nodes[self.entries[index].node];
        let entry = |input: Id, at: &[Form], role| {
            let form =
                nodes.broadcast_layout(input, at.len()).through(at).ok_or(Obstacle::Tangled)?;
            Ok(Entry { node: nodes.source(input), form, role })
        };
        let deep = |input: Id, axis: usize| {
            let size = nodes[input].shape[axis];
            Role::Deep(
                size,
                if size == Dim::ONE { size } else { nodes.layout(input).strides[axis] },
            )
        };
        let pointwise = || node.inputs.iter().map(|&input| entry(input, &at, Role::Open));
        match node.op {
            Op::Reduce(..) => {
                let at = self.along_row(index, &node.shape, &nodes[node.inputs[0]].shape)?;
                Ok(vec![entry(node.inputs[0], &at, Role::Open)?])
            }
            Op::Matmul => {
                let (row, [left, right]) = (at.len() - 2, [node.inputs[0], node.inputs[1]]);
                self.admit_product(node.len(), &self.entries[index].form.clone(), &at[row..])?;
                let without = |axis: usize| {
                    let mut at = at.clone();
                    at[axis] = Form::ZERO;
                    at
                };
                Ok(vec![
                    entry(left, &without(row + 1), deep(left, nodes[left].shape.len() - 1))?,
                    entry(right, &without(row), deep(right, nodes[right].shape.len() - 2))?,
                ])
            }
            Op::Gather => {
                let (table, ids) = (node.inputs[0], node.inputs[1]);
                let (of_ids, of_row) = at.split_at(nodes[ids].shape.len());
                let in_table = [&[Form::ZERO], of_row].concat();
                Ok(vec![entry(table, &in_table, deep(table, 0))?, entry(ids, of_ids, Role::Open)?])
            }
            Op::Stack(axis) => {
                let selector =
                    Entry { form: at[axis], role: Role::Selector, ..self.entries[index] };
                [Ok(selector)].into_iter().chain(pointwise()).collect()
            }
            _ => pointwise().collect(),
        }
    }

    /// The coordinates in a reduction's input. The axes that its result is broadcast along become
    /// the group's columns; where there are none, the box gains some.
    fn along_row(
        &mut self,
        index: usize,
        own: &[Dim],
        input: &[Dim],
    ) -> Result<Vec<Form>, Obstacle> {
        if self.has_product() {
            return Err(Obstacle::RowsAndProduct);
        }
        let sizes = own.iter().zip(input);
        let row: Vec<Dim> =
            sizes.map(|(own, &all)| if *own == all { Dim::ONE } else { all }).collect();
        if !self.has_rows() {
            let form = self.entries[index].form;
            self.columns = (0..self.axes.len()).map(|axis| !form.has(axis)).collect();
        }
        if !self.has_rows() {
            self.axes.extend(row.iter().filter(|&&size| size != Dim::ONE));
            self.columns.resize(self.axes.len(), true);
            if self.axes.len() > MAX_AXES {
                return Err(Obstacle::Axes);
            }
        }
        loop {
            let columns = self.axes.iter().zip(&self.columns);
            let columns: Vec<Dim> =
                columns.map(|(&n, &is)| if is { n } else { Dim::ONE }).collect();
            let form = self.entries[index].form;
            if Dim::product(&columns) != Dim::product(&row) || !self.is_per_row(&form) {
                return Err(Obstacle::OtherRows);
            }
            match Form::dense(&columns).coordinates(&self.axes, &row) {
                Ok(along) => {
                    let across = form.coordinates(&self.axes, own).or(Err(Obstacle::Tangled))?;
                    let pick =
                        |dim: usize| if row[dim] == Dim::ONE { across[dim] } else { along[dim] };
                    return Ok((0..own.len()).map(pick).collect());
                }
                Err(Misfit::Split(axis, inner)) => self.split(axis, inner)?,
                Err(Misfit::Tangled) => return Err(Obstacle::Tangled),
            }
        }
    }

    /// `at` has the coordinates of the product's row and column.
    fn admit_product(&mut self, len: Dim, form: &Form, at: &[Form]) -> Result<(), Obstacle> {
        if self.has_product() {
            return Err(Obstacle::TwoProducts);
        }
        if self.has_rows() {
            return Err(Obstacle::RowsAndProduct);
        }
        let axes = 0..self.axes.len();
        let [row, column] =
            [0, 1].map(|side| axes.clone().find(|&a| at[side].strides[a] == Dim::ONE));
        let fits = Dim::product(&self.axes) == len
            && axes
                .clone()
                .all(|axis| form.has(axis) && (!at[1].has(axis) || Some(axis) == column))
            && self.writes.iter().all(|write| is_unit(&write.form, column));
        self.matrix = Some([row, column]);
        if fits { Ok(()) } else { Err(Obstacle::PartOfProduct) }
    }
}

fn is_unit(form: &Form, axis: Option<usize>) -> bool {
    axis.is_none_or(|axis| form.strides[axis] == Dim::ONE)
}
