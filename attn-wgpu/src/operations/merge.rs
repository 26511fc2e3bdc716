use attn_api::Result;
use attn_api::backend::{MergeCall, MergeProblem, PreparedOperation};

use crate::WgpuBackend;
use crate::launch::{Addressed, Job, Launch, Places, Role, Source, Step};
use crate::source::Variant;

pub(crate) fn merge(
    backend: &WgpuBackend,
    problem: &MergeProblem,
) -> Result<PreparedOperation<MergeProblem>> {
    let address = |source, tensor| Addressed::new(source, tensor, Role::WrittenBlock);
    let out = address(Source::Out, problem.out());
    let parts =
        ["a_out", "a_lse", "b_out", "b_lse"].into_iter().zip(problem.parts().as_flattened());
    let mut tensors = Vec::from_iter(
        parts.enumerate().map(|(n, (name, part))| (name, Some(address(Source::Numbered(n), part)))),
    );
    tensors.extend([
        ("out", Some(out.clone())),
        ("lse", problem.lse().map(|lse| address(Source::Lse, lse))),
    ]);

    let mut job = Job::new(backend);
    job.add_blocks(&Step::new(Variant::merge_results(), &tensors), &[(out.region(), [0; 4])])?;
    let launch = Launch::new(job, Places::default())?;
    Ok(PreparedOperation::new(problem, move |mut call: MergeCall<'_>| {
        let mut located = launch.locate();
        located.add_all(Source::Numbered, call.parts().into_iter().flatten())?;
        located.add(Source::Out, call.out().as_view())?;
        located.add(Source::Lse, call.lse().as_ref().map(|lse| lse.as_view()))?;
        launch.run(&located, None)
    }))
}
