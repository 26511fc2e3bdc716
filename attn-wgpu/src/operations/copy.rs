use attn_api::backend::{CopyCall, CopyProblem, PreparedOperation};
use attn_api::{AttentionBackend, DType, Layout, Result, View};

use crate::WgpuBackend;
use crate::context::saturate;
use crate::launch::{Addressed, Job, Launch, Places, Role, Source, Step};
use crate::source::Variant;

/// The pages that are on their way at once take this much, unless one alone is larger.
const STAGED_BYTES: u64 = 16 << 20;

/// No dispatch may read and write one buffer, so the pages go by way of another.
pub(crate) fn copy_pages(
    backend: &WgpuBackend,
    problem: &CopyProblem,
) -> Result<PreparedOperation<CopyProblem>> {
    let pool = Addressed::new(Source::Out, problem.pool(), Role::WrittenBlock);
    let ([_, heads, _, features], copies) = (pool.shape, problem.copies());
    let rows = copies.iter().map(|copy| copy.slots() as usize).max().unwrap_or(0);
    let staged =
        |pages| Addressed::packed(pool.dtype, Role::WrittenBlock, [pages, heads, rows, features]);
    let batch = saturate(STAGED_BYTES / staged(1).end().max(1)).clamp(1, copies.len().max(1));
    let step = |from: &Addressed, to: &Addressed| {
        let tensors =
            [("source", Some(from.as_role(Role::ReadBlock))), ("written", Some(to.clone()))];
        Step::new(Variant::copy(), &tensors)
    };

    let mut job = Job::new(backend);
    for copies in copies.chunks(batch) {
        let (mut gathered, mut scattered) = (Vec::new(), Vec::new());
        for (place, copy) in copies.iter().enumerate() {
            let page =
                |page: usize| [page..page + 1, 0..heads, 0..copy.slots() as usize, 0..features];
            gathered.push((page(place), [copy.source() as usize, 0, 0, 0]));
            scattered.push((page(copy.target() as usize), [place, 0, 0, 0]));
        }
        job.add_blocks(&step(&pool, &staged(batch)), &gathered)?;
        job.add_blocks(&step(&staged(batch), &pool), &scattered)?;
    }
    let bytes = saturate(job.workspace_bytes());
    let (scratch, layout) = (backend.allocate(bytes)?, Layout::new(DType::Bool, &[bytes])?);
    let launch = Launch::new(job, Places::default())?;
    Ok(PreparedOperation::new(problem, move |mut call: CopyCall<'_>| {
        let mut located = launch.locate();
        located.add(Source::Out, call.pool().as_view())?;
        located.add(Source::Workspace, View::new(&*scratch, layout)?)?;
        launch.run(&located, None)
    }))
}
