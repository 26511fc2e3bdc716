//! What the backend does beside attention. Memory bounds these, so they are plain loops over rows
//! of f32, which the compiler vectorises and all families share.

mod append;
mod merge;

use attn_api::Result;
use attn_api::backend::CopyCall;

use crate::backend::NAME;
use crate::tensor::Output;
use crate::{scratch, threads};
pub(crate) use append::append;
pub(crate) use merge::merge;

/// Elements that a thread takes at a time.
const TASK: usize = 1 << 13;
/// Tasks that take about as long as waking a thread does.
const TASKS_PER_THREAD: usize = 8;

/// Visits each index on the first three axes once, on any thread, with two rows of scratch memory.
fn for_each_row(shape: [usize; 4], visit: impl Fn([usize; 3], [&mut [f32]; 2]) + Sync) {
    let [batch, heads, positions, width] = shape;
    let (rows, step) = (batch * heads * positions, TASK.div_ceil(width.max(1)));
    // An empty tensor may be of any width, which must not size the scratch memory.
    if rows == 0 {
        return;
    }
    let tasks = rows.div_ceil(step);
    threads::share(tasks, tasks / TASKS_PER_THREAD, &|queue| {
        scratch::with_buffers([width; 2], |[first, second]| {
            while let Some(task) = queue.take() {
                for row in task * step..rows.min((task + 1) * step) {
                    let at = [row / positions / heads, row / positions % heads, row % positions];
                    visit(at, [first, second]);
                }
            }
        });
    });
}

pub(crate) fn copy_pages(mut call: CopyCall<'_>) -> Result<()> {
    call.check_host(NAME)?;
    let problem = call.problem();
    let pool = Output::of(call.pool(), problem.pool());
    for copy in problem.copies().iter().filter(|_| problem.pool().shape()[3] > 0) {
        for head in 0..problem.pool().shape()[1] {
            for slot in 0..copy.slots() as usize {
                let [from, to] =
                    [copy.source(), copy.target()].map(|page| [page as usize, head, slot]);
                // SAFETY: this thread alone has the pool.
                unsafe { pool.copy_row(from, to) };
            }
        }
    }
    Ok(())
}
