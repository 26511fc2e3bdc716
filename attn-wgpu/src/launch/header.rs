//! What `Call` in `call.wgsl` says of an attention problem.

use attn_api::backend::Problem;
use attn_api::{Error, Result};

use super::job::{Job, Step};
use super::windows::{Addressed, Role, Source};
use crate::context::saturate;
use crate::source;

/// The words of `Call` ahead of its tensors.
pub(super) const HEADER_WORDS: usize = 20;
pub(crate) const NONE: u32 = u32::MAX;

/// Where the table holds what belongs to the problem as a whole. An operation has none of it.
#[derive(Default)]
pub(crate) struct Places {
    first_out_head: Option<usize>,
    /// The start and the last index of each table of the expressions.
    tables: Vec<[u32; 2]>,
    /// The sinks, the three scales and the expressions' tensors: those that each run copies into
    /// the table, with the byte at which they go.
    pub(super) copied: Vec<Option<(Addressed, u64)>>,
    pub(super) expression_words: usize,
}

impl Places {
    /// Completes the table of a job that has all its records.
    pub(crate) fn new(job: &mut Job<'_>, problem: &Problem, is_bound: &[bool]) -> Result<Self> {
        let out_head = |head| problem.out_head(head).map_or(NONE, |place| place as u32);
        let out_heads =
            problem.active_heads().map(|_| Vec::from_iter((0..problem.q_heads()).map(out_head)));
        let first_out_head = out_heads.map(|places| job.list(&places)).transpose()?;

        let lists = || problem.programs().flat_map(|(_, program)| program.tables());
        let mut bytes =
            4 * (job.table.len() + lists().map(|list| list.words().len()).sum::<usize>()) as u64;
        let scales =
            [0, 1, 2].map(|n| problem.input_scales().map(|all| (Source::InputScale(n), &all[n])));
        let loaded = problem.tensors().iter().enumerate();
        let unbound =
            loaded.map(|(n, tensor)| (!is_bound[n]).then_some((Source::Loaded(n), tensor)));
        let sinks = problem.sinks().map(|sinks| (Source::Sinks, sinks));
        let copied = [sinks].into_iter().chain(scales).chain(unbound).map(|found| {
            let (source, tensor) = found?;
            let (tensor, start) = (Addressed::new(source, tensor, Role::ReadBlock), bytes);
            // A copy moves whole words, so each end may gain one.
            bytes = bytes.saturating_add(tensor.whole().bytes().next_multiple_of(4) + 4);
            Some((tensor, start))
        });
        let copied: Vec<_> = copied.collect();
        check_table(job, bytes)?;

        let place = |words: &[u32]| Ok([job.list(words)? as u32, words.len() as u32 - 1]);
        let tables: Vec<_> = lists().map(|list| list.words()).map(place).collect::<Result<_>>()?;
        let parameters: usize = problem.programs().map(|(_, p)| p.parameters().len()).sum();
        Ok(Self { first_out_head, expression_words: parameters + 2 * tables.len(), tables, copied })
    }

    pub(super) fn table_bytes(&self, job: &Job<'_>) -> Result<u64> {
        let last = self.copied.iter().flatten().last();
        let bytes = last.map_or(4 * job.table.len() as u64, |(tensor, start)| {
            start + tensor.whole().bytes().next_multiple_of(4) + 4
        });
        check_table(job, bytes).map(|()| bytes)
    }

    pub(super) fn header(
        &self,
        step: &Step,
        first_record: usize,
        problem: Option<&Problem>,
    ) -> [u32; HEADER_WORDS] {
        let mut words = [0; HEADER_WORDS];
        words[..3]
            .copy_from_slice(&[first_record, step.first_run, step.folded_heads].map(|n| n as u32));
        words[4..8].copy_from_slice(&step.own);
        words[8] = f32::NEG_INFINITY.to_bits();
        let Some(problem) = problem else { return words };
        let unit = if source::scales_first(problem) { 1.0 } else { problem.scale() };
        words[9..19].copy_from_slice(&[
            problem.group_size() as u32,
            problem.value_size() as u32,
            problem.pages().map_or(0, |pages| pages.page_size() as u32),
            problem.band().lower().cast_unsigned(),
            problem.band().upper().cast_unsigned(),
            problem.scale().to_bits(),
            unit.to_bits(),
            unit.recip().to_bits(),
            problem.dropout().map_or(1.0, |dropout| dropout.factor()).to_bits(),
            self.first_out_head.map_or(NONE, |place| place as u32),
        ]);
        words
    }

    pub(super) fn expression_words(&self, problem: &Problem) -> Vec<u32> {
        let (mut words, mut places) = (Vec::new(), self.tables.iter());
        for (_, program) in problem.programs() {
            words.extend(program.parameters().iter().map(|value| value.to_bits()));
            words.extend(places.by_ref().take(program.tables().len()).flatten());
        }
        words
    }
}

fn check_table(job: &Job<'_>, bytes: u64) -> Result<()> {
    let limit = job.device().binding_bytes() / 16 * 16;
    if bytes > limit {
        let what = "the size of a plan's work items, tables and unbound tensors";
        return Err(Error::LimitExceeded { what, value: saturate(bytes), limit: saturate(limit) });
    }
    Ok(())
}
