//! Attention that reads the pages which sequences share once for all of them.
//!
//! A problem becomes two. In the first, each group of sequences is one sequence that has all their
//! queries and only the shared keys. The second has each sequence's other keys, and the sinks. The
//! two results are then merged.

use std::ops::Range;
use std::sync::Arc;

use super::coordinates::Counts;
use super::sequences::Sequences;
use super::validate::ALL_AXES;
use super::{Band, Call, Kernel, Operand, Prepared, Problem, Sequence, Update};
use crate::attention::{Offsets, Options};
use crate::internal::check_room;
use crate::ir::{BinaryOp, Coord, Op, Program, Type};
use crate::{
    AttentionBackend, Capacity, DType, Error, Hints, Layout, MergePlan, MergeTensors, PageTables,
    Plan, Result, Tensor, View, ViewMut,
};

/// Neighbouring sequences, and the keys that all of them start with.
struct Group {
    sequences: Range<usize>,
    keys: usize,
}

fn groups(pages: &PageTables) -> Vec<Group> {
    let size = pages.page_size();
    let full = |sequence: usize| &pages.table(sequence)[..pages.lens()[sequence] / size];
    let indices: Vec<usize> = (0..pages.lens().len()).collect();
    let starts_alike =
        |&a: &usize, &b: &usize| !full(a).is_empty() && full(a).first() == full(b).first();
    let group = |members: &[usize]| {
        let common = |&other: &usize| {
            full(members[0]).iter().zip(full(other)).take_while(|(a, b)| a == b).count()
        };
        let keys = members[1..].iter().map(common).min().unwrap_or(0) * size;
        Group { sequences: members[0]..members[0] + members.len(), keys }
    };
    indices.chunk_by(starts_alike).map(group).collect()
}

/// Plans a forward problem under [`Hints::with_shared_prefixes`].
pub(crate) fn prepare(
    backend: &Arc<dyn AttentionBackend>,
    problem: &Problem,
    hints: &Hints,
) -> Result<Prepared> {
    let unusable = |reason: &str| Error::UnusableHint {
        backend: backend.name().into(),
        reason: format!("shared prefixes {reason}"),
    };
    let pages = problem.pages().ok_or_else(|| unusable("need paged keys"))?;
    if problem.dropout().is_some() || hints.is_batch_invariant() {
        return Err(unusable("go with neither dropout nor batch invariance"));
    }
    let apart =
        "need the queries in one run: ragged, one for each sequence, or stored as [B, L, H, D]";
    let tokens = problem.q().packed().ok_or_else(|| unusable(apart))?.shape()[2];
    // The two parts list each token and sequence again, in lists that double, and copy the page ids.
    check_room(tokens + pages.lens().len() + pages.ids().len() / 32, 8 * size_of::<Sequence>())?;
    let (groups, mut hints) = (groups(pages), hints.clone());
    hints.shares_prefixes = false;
    let shared = groups.iter().map(|group| group.keys).max().unwrap_or(0);
    if shared == 0 && hints.capacity().is_none() || problem.out().shape().contains(&0) {
        return backend.plan(problem, &hints);
    }

    hints.borrows_workspace = true;
    let packed_hints = hints.capacity().into_iter().fold(hints.clone(), |hints, most| {
        hints.with_capacity(Capacity::new(most.sequences(), tokens, most.keys()))
    });
    let [prefix, rest] = parts(problem, &groups)?;
    if hints.capacity().is_some() {
        check_updatable(problem, [&prefix, &rest])?;
    }
    let plans = [Plan::of(backend, &prefix, &packed_hints)?, Plan::of(backend, &rest, &hints)?];
    let [batch, heads, rows, features] = problem.out().shape();
    let partial = || -> Result<[Tensor; 2]> {
        Ok([
            Tensor::zeros(backend, problem.out().dtype(), &[batch, rows, heads, features])?,
            Tensor::zeros(backend, DType::F32, &[batch, rows, heads])?,
        ])
    };
    let partials = [partial()?, partial()?];
    let lse = problem.lse().map(|lse| lse.stand_in(3)).transpose()?;
    let merge = MergePlan::new(backend, merged(&partials, problem.out().stand_in(4)?, lse)?)?;

    let choice = plans[0].choice().clone().with_shared_keys(shared, plans[1].choice());
    let workspace = plans[0].workspace_bytes().max(plans[1].workspace_bytes());
    Ok(Prepared::new(problem, choice, SharedPrefixes { plans, partials, merge })
        .with_workspace(workspace))
}

/// The problem over the shared keys, and that over the others.
fn parts(problem: &Problem, groups: &[Group]) -> Result<[Problem; 2]> {
    let pages = problem.pages().expect("only a paged problem is cut");
    let size = pages.page_size();
    // Partial results are stored as [B, L, H, _], so that their rows form one run too.
    let [batch, heads, rows, features] = problem.out().shape();
    let partial = |name, dtype, features| -> Result<Operand> {
        let layout = Layout::new(dtype, &[batch, rows, heads, features])?.transpose(1, 2)?;
        Ok(Operand::of(name, &View::placeholder(layout).spread(ALL_AXES)))
    };
    let (out, lse) =
        (partial("out", problem.out().dtype(), features)?, partial("lse", DType::F32, 1)?);
    let whole = Problem { out, lse: Some(lse), ..problem.clone() };

    let starts: Arc<[usize]> =
        groups.iter().flat_map(|group| group.sequences.clone().map(|_| group.keys)).collect();
    let lens: Vec<usize> =
        pages.lens().iter().zip(&*starts).map(|(len, start)| len - start).collect();
    let tables =
        starts.iter().enumerate().map(|(index, start)| &pages.table(index)[start / size..]);
    let rest = Problem { pages: Some(PageTables::new(size, tables, &lens)?), ..whole.clone() };
    let rest = rest.keys_from(&Counts::Each(starts.clone()), None, |index| lens[index])?;
    Ok([over_prefixes(whole, groups, &starts)?, rest])
}

/// The tables that give the parts their true coordinates could not follow an update.
fn check_updatable(whole: &Problem, parts: [&Problem; 2]) -> Result<()> {
    let tables = |problem: &Problem| {
        [problem.score(), problem.mask()].map(|program| program.map_or(0, |own| own.tables().len()))
    };
    if parts.into_iter().any(|part| tables(part) != tables(whole)) {
        let reason = "with shared prefixes, every row must see its whole prefix, so none may be \
                      padding, and no expression may read a coordinate but the heads";
        return Err(Error::option("capacity", reason));
    }
    Ok(())
}

fn over_prefixes(whole: Problem, groups: &[Group], shared: &[usize]) -> Result<Problem> {
    let (pages, band) = (whole.pages.clone().expect("only a paged problem is cut"), whole.band);
    let tokens: Vec<(Sequence, usize)> =
        whole.sequences().flat_map(|one| (0..one.rows()).map(move |row| (one, row))).collect();
    let first_token = |group: &Group| {
        let first = whole.sequence(group.sequences.start);
        first.q_batch() * whole.q.shape()[2] + first.q_start()
    };
    let bounds: Arc<[usize]> = groups.iter().map(first_token).chain([tokens.len()]).collect();
    let lens: Vec<usize> = groups.iter().map(|group| group.keys).collect();
    let tables = groups.iter().map(|group| pages.table(group.sequences.start));
    let options = Options {
        q_bounds: Some(bounds.clone()),
        q_offsets: Some(Offsets::Same(0)),
        pages: Some(PageTables::new(pages.page_size(), tables, &lens)?),
        ..Options::default()
    };
    let packed = |operand: &Operand| operand.packed().expect("the layouts were checked or chosen");
    let (q, out, lse) = (packed(&whole.q), packed(&whole.out), whole.lse.as_ref().map(packed));
    let sequences = Sequences::new(&options, q.shape(), whole.k.shape())?;
    let problem = Problem {
        q,
        out,
        lse,
        sequences,
        pages: options.pages,
        sinks: None,
        band: Band::OPEN,
        ..whole
    };

    let by_token = |program: &mut Program, value: &dyn Fn(&Sequence, usize) -> i64| {
        let (group, row) = (program.coord(Coord::Batch), program.coord(Coord::Row));
        let first = program.lookup(bounds.iter().map(|&bound| bound as i32), group);
        let token = program.sum(first, row);
        program.lookup(tokens.iter().map(|(one, row)| value(one, *row) as i32), token)
    };
    let mut problem = problem.rewritten(|program, coord| match coord {
        Coord::Batch => by_token(program, &|one, _| one.index() as i64),
        Coord::Row => by_token(program, &|_, row| row as i64),
        Coord::Q => by_token(program, &|one, row| row as i64 + i64::from(one.q_offset())),
        Coord::QLen => by_token(program, &|one, _| one.q_len() as i64),
        Coord::KvLen => by_token(program, &|one, _| one.kv_len() as i64),
        Coord::Head | Coord::KvHead | Coord::Kv => program.coord(coord),
    })?;

    // Rows are no longer at neighbouring positions, so a band that cuts the prefix becomes a mask.
    let seen = |one: &Sequence, row| if row < one.q_len() { band.keys(one, row) } else { 0..0 };
    let misses_keys = |&(one, row): &(Sequence, usize)| {
        let (seen, keys) = (seen(&one, row), shared[one.index()]);
        keys > 0 && (seen.start > 0 || seen.end < keys)
    };
    if tokens.iter().any(misses_keys) {
        let kept = problem.mask.as_ref().map(Program::result);
        let mask = problem.mask.get_or_insert_with(Program::empty);
        let start = by_token(mask, &|one, row| seen(one, row).start as i64);
        let end = by_token(mask, &|one, row| seen(one, row).end as i64);
        let key = mask.coord(Coord::Kv);
        let mut test = |op, a, b| mask.push(Op::Binary(op, a, b), Type::Bool);
        let (is_after, is_before) = (test(BinaryOp::Le, start, key), test(BinaryOp::Lt, key, end));
        let is_seen = test(BinaryOp::And, is_after, is_before);
        if let Some(kept) = kept {
            test(BinaryOp::And, is_seen, kept);
        }
        mask.check_size()?;
    }
    Ok(problem)
}

fn merged<'a>(
    partials: &'a [[Tensor; 2]; 2],
    out: ViewMut<'a>,
    lse: Option<ViewMut<'a>>,
) -> Result<MergeTensors<'a>> {
    let part = |[out, lse]: &'a [Tensor; 2]| -> Result<_> {
        Ok([out.view().transpose(1, 2)?, lse.view().transpose(1, 2)?])
    };
    let tensors = MergeTensors::new([part(&partials[0])?, part(&partials[1])?], out);
    Ok(lse.into_iter().fold(tensors, MergeTensors::lse))
}

struct SharedPrefixes {
    plans: [Plan; 2],
    /// The output and the LSE of each plan.
    partials: [[Tensor; 2]; 2],
    merge: MergePlan,
}

impl Kernel for SharedPrefixes {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        for (plan, [out, lse]) in self.plans.iter_mut().zip(&mut self.partials) {
            let mut problem = Problem { scale: call.problem.scale, ..plan.problem().clone() };
            if let Some((own, given)) = problem.score.as_mut().zip(call.problem.score()) {
                own.parameters.clone_from(&given.parameters);
            }
            let lse = problem.lse.map(|operand| lse.view_mut().with_layout(operand.layout(4, 0)?));
            plan.launch(Call {
                q: call.q.with_layout(problem.q.layout(4, call.q.layout().offset())?),
                k: call.k,
                v: call.v,
                out: out.view_mut().with_layout(problem.out.layout(4, 0)?)?,
                lse: lse.transpose()?,
                sinks: call.sinks.filter(|_| problem.sinks.is_some()),
                input_scales: None,
                kv_scales: call.kv_scales,
                tensors: call.tensors.clone(),
                workspace: call.workspace.as_mut().map(ViewMut::reborrow),
                backward: None,
                problem,
            })?;
        }
        let lse = call.lse.zip(call.problem.lse).map(|(view, operand)| {
            let layout = operand.layout(3, view.layout().offset())?;
            view.with_layout(layout)
        });
        self.merge.run(merged(&self.partials, call.out, lse.transpose()?)?)
    }

    fn update(&mut self, problem: &Problem) -> Result<Update> {
        let pages = problem.pages().expect("an update keeps the keys paged");
        let [prefix, rest] = parts(problem, &groups(pages))?;
        check_updatable(problem, [&prefix, &rest])?;
        let [prefix_plan, rest_plan] = &mut self.plans;
        let former = prefix_plan.problem().clone();
        if prefix_plan.update_in_place(&prefix)? == Update::PlanAgain {
            return Ok(Update::PlanAgain);
        }
        let outcome = rest_plan.update_in_place(&rest);
        if outcome != Ok(Update::Done) {
            prefix_plan.update_in_place(&former)?;
        }
        outcome
    }
}
