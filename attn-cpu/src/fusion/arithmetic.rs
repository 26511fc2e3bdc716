//! Sums, differences, products and quotients of floats, up to two in one pass over a tile. Their
//! operands may lie in a tensor with gaps between rows, or be one number for a row.

use attn_api::backend::fusion::{Job, Level, Step};
use attn_api::ir::BinaryOp::{self, Add, Div, Mul, Sub};
use attn_api::ir::{NodeId, Type};

const WIDTH: usize = 16;

/// `first(a, b)`, or `second(first(a, b), c)`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arithmetic {
    first: BinaryOp,
    /// And whether `c` is on its left.
    second: Option<(BinaryOp, bool)>,
    /// The steps `a`, `b` and `c`. With no second operation, `c` is `a`.
    pub(super) operands: [usize; 3],
    /// The step that `first` is, if a second follows it.
    pub(super) inner: Option<usize>,
}

/// An operand's values over a tile.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub(super) first: *const f32,
    /// From row to row.
    pub(super) pitch: usize,
    /// Whether a row has one value.
    pub(super) is_number: bool,
}

/// For each step, how it is computed here, if it is.
pub(super) fn pair_up(job: &Job, levels: &[Level]) -> Vec<Option<Arithmetic>> {
    let program = job.program();
    let mut readers = vec![0; levels.len()];
    let reads = program.steps().iter().flat_map(|step| step.inputs());
    reads.chain(program.results().iter().copied()).for_each(|read| readers[read.index()] += 1);
    let mut all: Vec<Option<Arithmetic>> = Vec::new();
    for (index, &step) in program.steps().iter().enumerate() {
        let is_taken = levels[index] == Level::Point && program.types()[index] == Type::F32;
        let (Step::Binary(op @ (Add | Sub | Mul | Div), a, b), true) = (step, is_taken) else {
            all.push(None);
            continue;
        };
        let [a, b] = [a, b].map(NodeId::index);
        let paired = [(a, b, false), (b, a, true)].into_iter().find_map(|(inner, c, is_left)| {
            let own = all[inner]
                .filter(|own| own.second.is_none() && readers[inner] == 1 && op != Div)?;
            let operands = [own.operands[0], own.operands[1], c];
            Some(Arithmetic { second: Some((op, is_left)), operands, inner: Some(inner), ..own })
        });
        all.push(paired.or(Some(Arithmetic {
            first: op,
            second: None,
            operands: [a, b, a],
            inner: None,
        })));
    }
    all
}

impl Arithmetic {
    /// # Safety
    ///
    /// Each operand must be readable for the rows of `out`, which have `columns` points each.
    #[inline(always)]
    pub(super) unsafe fn run(&self, operands: [Operand; 3], columns: usize, out: &mut [f32]) {
        let is_flat = |x: &Operand| x.pitch == if x.is_number { 0 } else { columns };
        let width = if operands.iter().all(is_flat) { out.len() } else { columns };
        let mut numbers = [[0.0; WIDTH]; 3];
        for (row, out) in out.chunks_exact_mut(width).enumerate() {
            let (mut first, mut lines) = (self.first, [(std::ptr::null(), 0); 3]);
            for (index, (x, number)) in operands.iter().zip(&mut numbers).enumerate() {
                lines[index] = (x.first.wrapping_add(row * x.pitch), 1);
                if x.is_number {
                    // SAFETY: it is the operand's value for this row.
                    let mut value = unsafe { *lines[index].0 };
                    if (index, first) == (1, Div) && value.recip().is_normal() {
                        (first, value) = (Mul, value.recip());
                    }
                    *number = [value; WIDTH];
                    lines[index] = (number.as_ptr(), 0);
                }
            }
            // SAFETY: each line is a row of an operand, or a whole chunk of one number.
            unsafe {
                match first {
                    Add => self.finish(lines, out, |a, b| a + b),
                    Sub => self.finish(lines, out, |a, b| a - b),
                    Mul => self.finish(lines, out, |a, b| a * b),
                    _ => self.finish(lines, out, |a, b| a / b),
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`combine`].
    #[inline(always)]
    unsafe fn finish(
        &self,
        lines: [(*const f32, usize); 3],
        out: &mut [f32],
        first: impl Fn(f32, f32) -> f32,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.second {
                None => combine(lines, out, |a, b, _| first(a, b)),
                Some((Add, _)) => combine(lines, out, |a, b, c| first(a, b) + c),
                Some((Sub, false)) => combine(lines, out, |a, b, c| first(a, b) - c),
                Some((Sub, true)) => combine(lines, out, |a, b, c| c - first(a, b)),
                Some(_) => combine(lines, out, |a, b, c| first(a, b) * c),
            }
        }
    }
}

/// # Safety
///
/// A line with step 1 must have as many floats as `out`, and one with step 0 a whole chunk.
#[inline(always)]
unsafe fn combine(
    lines: [(*const f32, usize); 3],
    out: &mut [f32],
    function: impl Fn(f32, f32, f32) -> f32,
) {
    let [(mut a, a_step), (mut b, b_step), (mut c, c_step)] = lines;
    let (chunks, rest) = out.as_chunks_mut::<WIDTH>();
    // SAFETY: the lines advance with `out`, or stay on their one chunk.
    unsafe {
        for chunk in chunks {
            let (x, y, z): ([f32; WIDTH], [f32; WIDTH], [f32; WIDTH]) =
                (*a.cast(), *b.cast(), *c.cast());
            for lane in 0..WIDTH {
                chunk[lane] = function(x[lane], y[lane], z[lane]);
            }
            (a, b, c) = (a.add(a_step * WIDTH), b.add(b_step * WIDTH), c.add(c_step * WIDTH));
            // Or the compiler would try to vectorise across chunks, by gathering.
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        }
        for (lane, out) in rest.iter_mut().enumerate() {
            *out = function(*a.add(lane), *b.add(lane), *c.add(lane));
        }
    }
}
