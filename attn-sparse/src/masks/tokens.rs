//! Masks that hold a table with an entry for each token. Each keeps the outcome of building its
//! tables, so that bad input is reported when the problem is planned.

use std::iter::repeat_n;

use attn_api::backend::Problem;
use attn_api::expr::{Bool, Coords, Table};
use attn_api::{CombinedMask, Result, SparseMask};

use super::SlidingWindow;
use super::per::{Lists, Per, length_fault};
use crate::invalid;

/// Keeps the keys of the query's own document, in a sequence that packs several. Add
/// [`Causal`](super::Causal) for a decoder.
#[derive(Clone, Debug)]
pub struct Documents(Result<DocumentTables>);

#[derive(Clone, Debug)]
struct DocumentTables {
    tokens: Lists,
    /// By token, the index of its document in the two tables below.
    documents: Table<i32>,
    starts: Table<i32>,
    ends: Table<i32>,
}

impl Documents {
    /// Documents of these lengths, which add up to each sequence's number of keys.
    pub fn from_lengths(lengths: &[usize]) -> Self {
        Self::each(Per::from(lengths))
    }

    /// Other lengths for each sequence or head.
    pub fn each(lengths: Per<impl AsRef<[usize]>>) -> Self {
        let lengths = lengths.map(|list| list.as_ref());
        let totals = lengths.map(|list| list.iter().fold(0, |sum, len| len.saturating_add(sum)));
        Self(Lists::new(totals).map(|tokens| {
            let mut spans = Vec::new();
            for list in lengths.values() {
                let mut start = 0;
                for &len in list.iter().filter(|&&len| len > 0) {
                    spans.push(start..start + len as i32);
                    start += len as i32;
                }
            }
            // Counting the tokens lets the table be filled in place, with no copy.
            let mut ids = spans.iter().zip(0..).flat_map(|(span, id)| repeat_n(id, span.len()));
            let total: usize = spans.iter().map(|span| span.len()).sum();
            let documents = (0..total).map(|_| ids.next().unwrap_or_default());
            DocumentTables {
                tokens,
                documents: Table::new(documents),
                starts: Table::new(spans.iter().map(|span| span.start)),
                ends: Table::new(spans.iter().map(|span| span.end)),
            }
        }))
    }
}

impl SparseMask for Documents {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let Ok(tables) = &self.0 else { return at.constant(false) };
        // Bounds for the row, since comparing two documents' numbers would read a table by key.
        let document = tables.documents.at(tables.tokens.place(at, at.q()));
        at.kv().ge(tables.starts.at(document)) & at.kv().lt(tables.ends.at(document))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        let tables = self.0.as_ref().map_err(Clone::clone)?;
        tables.tokens.lens.check_each("Documents", problem, length_fault)
    }
}

/// Chosen tokens see every key, and every query sees them.
#[derive(Clone, Debug)]
pub struct GlobalTokens(Result<(Lists, Table<bool>)>);

impl GlobalTokens {
    /// The tokens at these positions, in any order.
    pub fn new(positions: &[usize]) -> Self {
        Self::each(Per::from(positions))
    }

    /// Other positions for each sequence or head.
    pub fn each(positions: Per<impl AsRef<[usize]>>) -> Self {
        // One entry more at each end stands for all the positions beyond it.
        let len = |list: &[usize]| list.iter().max().map_or(2, |last| last.saturating_add(3));
        Self(Lists::new(positions.map(|list| len(list.as_ref()))).map(|tokens| {
            let flags = positions.values().iter().map(AsRef::as_ref).flat_map(|list| {
                let mut flags = vec![false; len(list)];
                list.iter().for_each(|&position| flags[position + 1] = true);
                flags
            });
            (tokens, Table::new(flags))
        }))
    }
}

impl SparseMask for GlobalTokens {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let Ok((tokens, flags)) = &self.0 else { return at.constant(false) };
        let [query, key] =
            [at.q(), at.kv()].map(|position| flags.at(tokens.place(at, position + 1)));
        query | key
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        let (tokens, _) = self.0.as_ref().map_err(Clone::clone)?;
        tokens.lens.check_each("GlobalTokens", problem, |sequence, len| {
            let (last, keys) = (len.checked_sub(3)?, sequence.kv_len());
            (last >= keys).then(|| format!("token {last} is global, but there are {keys} keys"))
        })
    }
}

/// Longformer's mask: `radius` keys on each side of the query, and [`GlobalTokens`].
pub fn longformer(radius: impl Into<Per<usize>>, global_positions: &[usize]) -> CombinedMask {
    let radius = radius.into();
    SlidingWindow::new(radius.clone(), radius).or(GlobalTokens::new(global_positions))
}

/// A tree of draft tokens, for speculative decoding.
///
/// The nodes are a sequence's queries, and its last keys. Each sees itself, its ancestors and all
/// the keys before the tree. A sequence whose tree has no nodes is causal, at any length.
#[derive(Clone, Debug)]
pub struct Tree(Result<TreeTables>);

/// Nodes numbered depth first, so that a node's descendants are one range of numbers. Entry 0 of
/// each list is a root above all, which stands for the keys before the tree.
#[derive(Clone, Debug)]
struct TreeTables {
    nodes: Lists,
    numbers: Table<i32>,
    subtree_ends: Table<i32>,
}

impl Tree {
    /// Each node's parent, which comes before it, or `None` for a root.
    pub fn new(parents: &[Option<usize>]) -> Self {
        Self::each(Per::from(parents))
    }

    /// Another tree for each sequence or head.
    pub fn each(parents: Per<impl AsRef<[Option<usize>]>>) -> Self {
        Self(Lists::new(parents.map(|tree| tree.as_ref().len() + 1)).and_then(|nodes| {
            let trees = parents.values().iter().map(|tree| subtrees(tree.as_ref()));
            let ranges = trees.collect::<Result<Vec<_>>>()?.concat();
            let [numbers, subtree_ends] =
                [0, 1].map(|end| Table::new(ranges.iter().map(|r| r[end])));
            Ok(TreeTables { nodes, numbers, subtree_ends })
        }))
    }
}

/// The range of depth-first numbers under the added root, and then under each node.
fn subtrees(parents: &[Option<usize>]) -> Result<Vec<[i32; 2]>> {
    let entry = |node: Option<usize>| node.map_or(0, |node| node + 1);
    let mut sizes = vec![1; parents.len() + 1];
    for (node, &parent) in parents.iter().enumerate().rev() {
        if let Some(parent) = parent.filter(|&parent| parent >= node) {
            return invalid("Tree", format!("node {node} must come after its parent, {parent}"));
        }
        sizes[entry(parent)] += sizes[node + 1];
    }
    // Each range grows as its children take their numbers from its end.
    let mut ranges = vec![[0, 1]];
    for (&parent, size) in parents.iter().zip(&sizes[1..]) {
        let number = ranges[entry(parent)][1];
        ranges[entry(parent)][1] += size;
        ranges.push([number, number + 1]);
    }
    Ok(ranges)
}

impl SparseMask for Tree {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let Ok(TreeTables { nodes, numbers, subtree_ends }) = &self.0 else {
            return at.constant(false);
        };
        let shift = nodes.lens.at(at) - at.kv_len();
        let [query, key] = [at.q(), at.kv()].map(|position| nodes.place(at, position + shift));
        let number = numbers.at(query);
        at.kv().le(at.q()) & numbers.at(key).le(number) & number.lt(subtree_ends.at(key))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        let tables = self.0.as_ref().map_err(Clone::clone)?;
        tables.nodes.lens.check_each("Tree", problem, |sequence, len| {
            let (nodes, queries, keys) = (len - 1, sequence.q_len(), sequence.kv_len());
            let first = i64::from(sequence.q_offset());
            let fits = nodes == queries && first >= 0 && first + nodes as i64 == keys as i64;
            (nodes > 0 && !fits).then(|| {
                format!(
                    "the {nodes} nodes must be the queries and the last keys, but there are \
                     {queries} queries from position {first}, and {keys} keys"
                )
            })
        })
    }
}
