//! The backward pass: its problem, its call and their checks.

mod call;
mod validate;

use std::ops::{Deref, Range};

use super::{Operand, Problem};
use crate::ir::Program;
pub use call::BackwardCall;
pub(crate) use call::BackwardViews;

/// The size of LSE from which f32 has lost too much of the log of the sum: `-1e9 + ln 2` is `-1e9`.
/// [`BackwardProblem`] says what a backend does about it.
pub const LARGE_LSE: f32 = 256.0;

/// A checked backward problem. It derefs to the forward problem, whose output and LSE are inputs
/// here, and always present.
///
/// For each row, and each key `j` that it sees, with `x[j]` the scaled dot product and `s[j]` the
/// changed score:
///
/// ```text
/// p[j]  = exp(s[j] - lse)
/// m[j]  = the dropout's factor or 0; 1 without dropout
/// delta = dot(d_out, out) - d_lse
/// ds[j] = p[j] * (m[j] * dot(d_out, v[j]) - delta)
/// dx[j] = ds[j] * slope(x[j])
///
/// dv[j]  += p[j] * m[j] * d_out
/// dk[j]  += scale * dx[j] * q
/// dq     += scale * dx[j] * k[j]
/// d_sink -= exp(sink - lse) * delta
/// d_tensors[load.output()][load.index()] += ds[j] * load.slope(x[j]), for each load
/// ```
///
/// Sums are kept in f32 or better, and rounded to the output's type once. A backend also owes:
///
/// - **Hidden keys.** Where the band or mask hides a key, or `s[j]` is `-inf`, `p[j]` is 0 by
///   selection. Wherever `p[j]` is 0, so is every product with a slope, again by selection: the
///   slope may be infinite or NaN there.
/// - **Empty rows.** A row whose LSE is `-inf` adds nothing anywhere, whatever its `d_lse` holds,
///   and its `dq` is 0. The same goes for padding rows, whose `q`, `out`, `lse`, `d_out` and `d_lse`
///   may hold anything.
/// - **Large LSEs.** Where `lse` is finite and reaches [`large_lse`](Self::large_lse) in size, a
///   pass ahead of the main one recomputes the row's scores and takes
///   `c = ln(sum(exp(s[j] - lse)))`, with the sink as one more score. Then
///   `p[j] = exp((s[j] - lse) - c)`, and likewise for the sink. That pass keeps a running maximum,
///   since a recomputed score may round to above the saved LSE.
/// - **Inactive heads.** They add nothing anywhere, whatever their inputs hold. Their `dq` and
///   `d_sink` are 0, as are `dk` and `dv` of a group with no active head.
/// - **Every element** of every output is written, [unused keys](Self::unused_keys) included.
#[derive(Clone, Debug)]
pub struct BackwardProblem(Problem);

/// What a backward problem has beyond its forward one.
#[derive(Debug)]
pub(crate) struct Backward {
    d_out: Operand,
    d_lse: Option<Operand>,
    d_inputs: [Operand; 3],
    d_sinks: Option<Operand>,
    d_tensors: Vec<Operand>,
    slope: Option<Program>,
    loads: Vec<LoadGradient>,
}

impl Backward {
    pub(super) fn operands(&self) -> impl Iterator<Item = &Operand> {
        let inputs = [&self.d_out].into_iter().chain(&self.d_lse);
        inputs.chain(&self.d_inputs).chain(&self.d_sinks).chain(&self.d_tensors)
    }

    /// With the score program's nodes, this decides every derivative's.
    pub(super) fn routes(&self) -> Vec<(usize, usize)> {
        self.loads.iter().map(|load| (load.node, load.output)).collect()
    }
}

impl BackwardProblem {
    pub(crate) fn of(problem: &Problem) -> Option<Self> {
        problem.backward.is_some().then(|| Self(problem.clone()))
    }

    fn part(&self) -> &Backward {
        self.0.backward.as_ref().expect("it is only made from a problem with a backward part")
    }

    /// The size of LSE from which f32 has lost too much of the log of the sum: 256, but 2^24 for a
    /// [shard](crate::Attention::key_shard). A shard's LSE may cover
    /// keys that it does not have, so it is trusted for as long as it says anything of the sum.
    pub fn large_lse(&self) -> f32 {
        if self.0.is_shard { (1 << 24) as f32 } else { LARGE_LSE }
    }

    /// The gradient that arrives at the output, of the output's type and shape.
    pub fn d_out(&self) -> &Operand {
        &self.part().d_out
    }

    /// The gradient that arrives at the LSE, of the LSE's type and shape.
    pub fn d_lse(&self) -> Option<&Operand> {
        self.part().d_lse.as_ref()
    }

    /// The outputs `[dq, dk, dv]`, of the inputs' type and shapes.
    pub fn d_inputs(&self) -> &[Operand; 3] {
        &self.part().d_inputs
    }

    /// The output for the sinks' gradient, of their type, as `[1, Hq, 1, 1]`.
    pub fn d_sinks(&self) -> Option<&Operand> {
        self.part().d_sinks.as_ref()
    }

    /// The outputs for the gradients of the bias and of slots, in f32, f16 or bf16. One that no
    /// [load](Self::loads) names is all zeros, or empty.
    pub fn d_tensors(&self) -> &[Operand] {
        &self.part().d_tensors
    }

    /// The derivative of the [score program](Problem::score) by its score, or `None` where that is
    /// 1, as it is for a bias and ALiBi.
    ///
    /// Like each program of a [`LoadGradient`], it takes the score that the score program takes,
    /// and has that program's parameters, tables and tensors under the same numbers. It may have
    /// ten times [`MAX_OPERATIONS`](crate::limits::MAX_OPERATIONS) nodes.
    pub fn slope(&self) -> Option<&Program> {
        self.part().slope.as_ref()
    }

    /// The score program's reads of the tensors whose gradients are wanted.
    pub fn loads(&self) -> &[LoadGradient] {
        &self.part().loads
    }

    /// The slots of `dk` and `dv` that hold no sequence's keys, and get zeros in every head: an
    /// index on the batch axis, and a range of positions that is not empty.
    pub fn unused_keys(&self) -> Vec<(usize, Range<usize>)> {
        let [batches, _, positions, _] = self.k().shape();
        let mut sequences = self.sequences().peekable();
        let mut unused = Vec::new();
        for batch in 0..batches {
            let mut start = 0;
            while let Some(sequence) = sequences.next_if(|next| next.kv_batch() == batch) {
                unused.push((batch, start..sequence.kv_start()));
                start = sequence.kv_start() + sequence.kv_len();
            }
            unused.push((batch, start..positions));
        }
        unused.retain(|(_, slots)| !slots.is_empty());
        unused
    }
}

impl Deref for BackwardProblem {
    type Target = Problem;

    fn deref(&self) -> &Problem {
        &self.0
    }
}

/// Where one read of a tensor by the score program sends its gradient.
#[derive(Clone, Debug)]
pub struct LoadGradient {
    node: usize,
    output: usize,
    slope: Option<Program>,
    index: [Program; 4],
    is_per_score: bool,
}

impl LoadGradient {
    /// The index into [`BackwardProblem::d_tensors`], of an output that is not empty. Several loads
    /// may share one.
    pub fn output(&self) -> usize {
        self.output
    }

    /// The derivative of the score program by the loaded value, or `None` where that is 1.
    pub fn slope(&self) -> Option<&Program> {
        self.slope.as_ref()
    }

    /// The index on each axis of the output, as integers that the backend clamps into that axis.
    pub fn index(&self) -> &[Program; 4] {
        &self.index
    }

    /// Whether the indices are just the sequence, the query head, the row and the key, as a bias's
    /// are. They still need clamping, which is how an axis of size 1 broadcasts.
    pub fn is_per_score(&self) -> bool {
        self.is_per_score
    }
}
