//! Users' own patterns.

use std::fmt;
use std::sync::Arc;

use attn_api::DType;

use super::canonical::{Canonical, fragile_quotients};
use super::graph::Written;
use super::node::{Id, Node, Nodes, Op};
use super::report::Refusal;
use super::{Dim, Error, Graph, Result, Value};

/// Steps of the search for one match, which may try both orders of each sum and product.
const SEARCH_BUDGET: usize = 4096;

type Formula = dyn for<'g> Fn(&[Value<'g>]) -> Result<Value<'g>> + Send + Sync;
type Constraint = dyn Fn(&Match<'_>) -> bool + Send + Sync;

/// A formula to look for, in any spelling that canonicalises to the same operations.
///
/// A match runs as exactly one kernel under the pattern's name, or is
/// [replaced](Self::replace_with). One that breaks a constraint, the engine's or the pattern's, is
/// fused like any other operations, and [`explain`](super::Compiled::explain) says why.
///
/// ```
/// use attn_kit::DType;
/// use attn_kit::fusion::Pattern;
///
/// let mish = Pattern::new("mish", &[&[8]], |x| x[0] * (x[0].exp()? + 1.0)?.log()?.tanh()?)?
///     .require("f32 only", |found| found.dtype(0) == DType::F32);
/// # Ok::<(), attn_kit::fusion::Error>(())
/// ```
#[derive(Clone)]
pub struct Pattern {
    name: Arc<str>,
    formula: Arc<Formula>,
    /// The formula on the sample shapes, with its inputs first, and its result.
    sample: (Nodes, Id),
    arity: usize,
    constraints: Vec<(String, Arc<Constraint>)>,
    replacement: Option<Arc<Formula>>,
}

/// What a constraint sees of a match.
#[derive(Debug)]
pub struct Match<'a> {
    nodes: &'a Nodes,
    written: &'a Written,
    backend: &'a str,
    inputs: &'a [Id],
    members: &'a [Id],
}

/// Each method that takes an input panics if the pattern has fewer.
impl Match<'_> {
    /// The type of one of the pattern's inputs.
    pub fn dtype(&self, input: usize) -> DType {
        self.nodes[self.inputs[input]].dtype
    }

    /// The shape of an input, without the axes that it is only broadcast along.
    pub fn dims(&self, input: usize) -> &[Dim] {
        &self.nodes[self.inputs[input]].shape
    }

    /// An input's value, if it is a float that the graph gives as a number.
    pub fn number(&self, input: usize) -> Option<f32> {
        self.nodes.float(self.inputs[input])
    }

    /// The backend's name.
    pub fn backend(&self) -> &str {
        self.backend
    }

    /// The number of operations matched.
    pub fn operations(&self) -> usize {
        self.members.len()
    }

    /// The memory of the inputs and the result, at the graph's typical sizes.
    pub fn bytes(&self) -> usize {
        let values = self.inputs.iter().chain(&self.members[..1]);
        self.written.typical.sum(&values.map(|&id| self.nodes[id].bytes()).collect::<Vec<_>>())
    }
}

/// A match that meets its pattern's constraints.
pub(super) struct Found {
    pub(super) name: Arc<str>,
    /// Last first.
    pub(super) members: Vec<Id>,
}

pub(super) enum Outcome {
    Found(Found),
    Replaced(Arc<str>, Id),
    Refused(Refusal),
}

impl Pattern {
    /// `formula` is first traced on f32 inputs of the `samples`' shapes. A match may have any
    /// shapes and float types that the formula takes, and an input may match a number.
    pub fn new(
        name: &str,
        samples: &[&[usize]],
        formula: impl for<'g> Fn(&[Value<'g>]) -> Result<Value<'g>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut canonical = Canonical::default();
        let input = |(index, shape): (usize, &&[usize])| {
            let shape: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
            canonical.import(&Node::new(Op::Input(index), &[], DType::F32, &shape), &[])
        };
        let inputs: Vec<Id> = samples.iter().enumerate().map(input).collect();
        let result = trace(&formula, &Written::default(), &mut canonical, &inputs)?;
        let readers = canonical.nodes.count_readers(&[result]);
        if !canonical.nodes[result].op.is_computed() || readers[..inputs.len()].contains(&0) {
            let reason = format!("pattern `{name}` must use every input, and end in a computation");
            return Err(Error::graph(reason));
        }
        Ok(Self {
            name: name.into(),
            formula: Arc::new(formula),
            sample: (canonical.nodes, result),
            arity: inputs.len(),
            constraints: Vec::new(),
            replacement: None,
        })
    }

    /// Refuses the matches of which `holds` is false, quoting `description`.
    #[must_use]
    pub fn require(
        mut self,
        description: &str,
        holds: impl Fn(&Match<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.constraints.push((description.into(), Arc::new(holds)));
        self
    }

    /// Computes each match by another formula of the same inputs, type and shape, which is then
    /// fused as the rest of the graph is.
    #[must_use]
    pub fn replace_with(
        mut self,
        formula: impl for<'g> Fn(&[Value<'g>]) -> Result<Value<'g>> + Send + Sync + 'static,
    ) -> Self {
        self.replacement = Some(Arc::new(formula));
        self
    }

    /// What becomes of the node, if it is this pattern's result.
    pub(super) fn apply(
        &self,
        canonical: &mut Canonical,
        written: &Written,
        backend: &str,
        root: Id,
    ) -> Result<Option<Outcome>> {
        let Some((inputs, members)) = self.search(canonical, written, root) else {
            return Ok(None);
        };
        let found =
            Match { nodes: &canonical.nodes, written, backend, inputs: &inputs, members: &members };
        let node = written.label(canonical.origin);
        if let Some((description, _)) = self.constraints.iter().find(|(_, holds)| !holds(&found)) {
            let reason = format!("it breaks the constraint: {description}");
            return Ok(Some(Outcome::Refused(Refusal::new(&self.name, node, reason))));
        }
        let Some(replacement) = &self.replacement else {
            return Ok(Some(Outcome::Found(Found { name: self.name.clone(), members })));
        };
        let refuse = |why: String| {
            let reason = format!("the replacement of pattern `{}` {why}", self.name);
            Error::Node { node: node.clone(), reason }
        };
        let new = trace(&**replacement, written, canonical, &inputs);
        let new = new.map_err(|error| refuse(format!("fails: {error}")))?;
        let [old, other] =
            [root, new].map(|id| (canonical.nodes[id].dtype, &canonical.nodes[id].shape));
        if old != other {
            return Err(refuse(format!("gives {}{}", other.0, written.shape(other.1))));
        }
        Ok(Some(Outcome::Replaced(self.name.clone(), new)))
    }

    /// The inputs and members of a match. The sample only suggests inputs: it is a match if the
    /// formula, traced on them, is this very node.
    fn search(
        &self,
        canonical: &mut Canonical,
        written: &Written,
        root: Id,
    ) -> Option<(Vec<Id>, Vec<Id>)> {
        let (sample, result) = &self.sample;
        if sample[*result].op.is_elementwise() && sample[*result].op != canonical.nodes[root].op {
            return None;
        }
        let mut attempts = vec![(vec![(*result, root)], vec![None; sample.list.len()])];
        for _ in 0..SEARCH_BUDGET {
            let (mut pending, mut bound) = attempts.pop()?;
            let Some((part, id)) = pending.pop() else {
                let inputs: Vec<Id> = bound[..self.arity].iter().flatten().copied().collect();
                if trace(&*self.formula, written, canonical, &inputs) == Ok(root) {
                    let members = bound[self.arity..].iter().flatten().copied();
                    let is_member =
                        |id: &Id| canonical.nodes[*id].op.is_computed() && !inputs.contains(id);
                    let mut members: Vec<Id> = members.filter(is_member).collect();
                    members.sort_unstable_by(|a, b| b.cmp(a));
                    members.dedup();
                    return (members.first() == Some(&root)).then_some((inputs, members));
                }
                continue;
            };
            let (wanted, node) = (&sample[part], &canonical.nodes[id]);
            match bound[part].replace(id) {
                Some(earlier) if earlier != id => continue,
                None if part >= self.arity => {
                    if !is_like(&wanted.op, &node.op) || wanted.inputs.len() != node.inputs.len() {
                        continue;
                    }
                    let pairs = |inputs: &[Id]| wanted.inputs.iter().copied().zip(inputs.to_vec());
                    if node.op.commutes() {
                        let swapped = pairs(&[node.inputs[1], node.inputs[0]]);
                        attempts.push((
                            pending.iter().copied().chain(swapped).collect(),
                            bound.clone(),
                        ));
                    }
                    pending.extend(pairs(&node.inputs));
                }
                _ => {}
            }
            attempts.push((pending, bound));
        }
        None
    }
}

/// Whether two operations are equal but for what follows from shapes.
fn is_like(a: &Op, b: &Op) -> bool {
    match (a, b) {
        (Op::Reduce(a, _), Op::Reduce(b, _)) => a == b,
        (Op::Unary(_) | Op::Binary(_) | Op::Activate(_), _) => a == b,
        _ => std::mem::discriminant(a) == std::mem::discriminant(b),
    }
}

/// Adds a formula of canonical values to their graph.
fn trace(
    formula: &Formula,
    written: &Written,
    canonical: &mut Canonical,
    inputs: &[Id],
) -> Result<Id> {
    let graph = Graph::new();
    graph.0.borrow_mut().symbols.clone_from(&written.symbols);
    let stand_ins = inputs.iter().map(|&id| graph.stand_in(&canonical.nodes[id]));
    let result = graph.own(formula(&stand_ins.collect::<Result<Vec<_>>>()?)?)?;
    let (traced, mut ids) = (graph.0.borrow(), inputs.to_vec());
    if !traced.inputs.is_empty()
        || !traced.constants.is_empty()
        || traced.symbols != written.symbols
    {
        return Err(Error::graph("a pattern cannot declare inputs, constants or sizes"));
    }
    for (node, is_fragile) in
        traced.nodes.iter().zip(fragile_quotients(&traced.nodes)).skip(inputs.len())
    {
        ids.push(if is_fragile {
            canonical.import_fragile(node, &ids)
        } else {
            canonical.import(node, &ids)
        });
    }
    Ok(ids[result])
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pattern({})", self.name)
    }
}
