use attn_api::backend::{AppendCall, AppendProblem, PreparedOperation, RowWrite};
use attn_api::internal::try_with_capacity;
use attn_api::{Append, Pairing, Result};

use crate::WgpuBackend;
use crate::launch::{Addressed, Block, Job, Launch, Places, Role, Source, Step, record_words};
use crate::source::{APPEND_HEADS, Variant};

/// The source, the target and the scales of each write are numbered in a row.
fn sources(write: usize) -> [Source; 3] {
    [0, 1, 2].map(|n| Source::Numbered(3 * write + n))
}

pub(crate) fn append(
    backend: &WgpuBackend,
    problem: &AppendProblem,
) -> Result<PreparedOperation<AppendProblem>> {
    let mut job = Job::new(backend);
    // Every step's `first_run` is 0, which is where these go.
    job.list(problem.rotation().map_or(&[], |rotation| bytemuck::cast_slice(rotation.cos_sin())))?;
    for (n, write) in problem.writes().iter().enumerate() {
        let step = step(problem, write, sources(n));
        let mut places = places(problem, write)?;
        // Neighbours in a large pool can share a window.
        if step.bound.iter().flatten().any(|t| t.role == Role::WrittenBlock && job.is_large(t)) {
            places.sort_unstable_by_key(|&(_, place)| place);
        }
        if job.add(vec![step.clone()], records(write, &places, APPEND_HEADS), &[])?.is_err() {
            let fit = job.add(vec![step], records(write, &places, 1), &[])?;
            fit.map_err(|tensor| job.unbindable(&tensor))?;
        }
    }

    let launch = Launch::new(job, Places::default())?;
    Ok(PreparedOperation::new(problem, move |mut call: AppendCall<'_>| {
        let mut located = launch.locate();
        for (n, views) in call.writes().iter().enumerate() {
            let [source, target, scales] = sources(n);
            located.add(source, views.source)?;
            located.add(target, views.target.as_view())?;
            let computed = views.computed_scales.as_ref().map(|scales| scales.as_view());
            located.add(scales, computed.or(views.fixed_scales))?;
        }
        launch.run(&located, None)
    }))
}

fn step(problem: &AppendProblem, write: &RowWrite, [source, target, scales]: [Source; 3]) -> Step {
    let scales = write.scales().map(|tensor| Addressed::new(scales, tensor, Role::WrittenBlock));
    let tensors = [
        ("source", Some(Addressed::new(source, write.source(), Role::ReadBlock))),
        ("written", Some(Addressed::new(target, write.target(), Role::WrittenBlock))),
        (if write.computes_scales() { "scales" } else { "fixed_scales" }, scales),
    ];
    let rotation = problem.rotation().filter(|_| write.is_rotated());
    let [start, width, distance] = rotation.map_or([0; 3], |rotation| {
        let distance = match rotation.pairing() {
            Pairing::Halves => rotation.width() / 2,
            Pairing::Neighbours => 1,
        };
        [rotation.start(), rotation.width(), distance].map(|n| n as u32)
    });
    let computes = write.scales().is_some() && write.computes_scales();
    Step::new(Variant::append(), &tensors).with_own([start, width, distance, computes.into()])
}

/// Each token that is written, with its indices on the target's batch and position axes.
fn places(problem: &AppendProblem, write: &RowWrite) -> Result<Vec<(usize, [usize; 2])>> {
    let (length, size) = (write.source().shape()[2], problem.page_size());
    let place = |(token, &slot): (usize, &u32)| match write.is_pooled() {
        true => {
            (slot != Append::SKIP).then(|| (token, [slot as usize / size, slot as usize % size]))
        }
        false => Some((token, [token / length, token % length])),
    };
    let mut places = try_with_capacity(problem.slots().len())?;
    places.extend(problem.slots().iter().enumerate().filter_map(place));
    Ok(places)
}

/// One for every `heads` heads of a token.
fn records(
    write: &RowWrite,
    places: &[(usize, [usize; 2])],
    heads: usize,
) -> impl Iterator<Item = Block> {
    let [_, all_heads, length, features] = write.source().shape();
    (0..all_heads).step_by(heads).flat_map(move |head| {
        let count = heads.min(all_heads - head);
        places.iter().map(move |&(token, [page, slot])| {
            let (batch, position) = (token / length, token % length);
            let rows = |batch: usize, row: usize| {
                [batch..batch + 1, head..head + count, row..row + 1, 0..features]
            };
            let words = record_words(&[[batch, head, position, count], [page, head, slot, token]]);
            Block { read: rows(batch, position), written: rows(page, slot), words }
        })
    })
}
