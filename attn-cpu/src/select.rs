//! Chooses blocks of scores by their contents. [`attn_api::backend::selection`] defines the steps.

use std::ops::Range;

use attn_api::backend::selection::{PANEL, POOL, ROW, SPAN, SelectionCall, Side, Sizes};
use attn_api::{Error, Layout, Result, ViewMut};

use crate::element::{Element, with_element};
use crate::plan::WORK_PER_THREAD;
use crate::tensor::Input;
use crate::threads;

/// Running sums in a dot product, which the compiler keeps in vectors.
const SUMS: usize = 16;

#[derive(Clone, Copy)]
struct Table<'a>(&'a [u32]);

impl Table<'_> {
    fn word(self, at: usize) -> usize {
        self.0[at] as usize
    }

    fn record<const N: usize>(self, start: usize, index: usize) -> [usize; N] {
        std::array::from_fn(|word| self.word(start + N * index + word))
    }
}

pub(crate) fn select_blocks(mut call: SelectionCall<'_>) -> Result<()> {
    let (sizes, sides, table) = (call.sizes(), call.sides(), Table(call.words()));
    let [queries, keys, logits, keep] = call.buffers();
    // A backend that wraps this one may hand on a call that was checked for its own memory.
    let inputs = sides
        .iter()
        .flat_map(|side| side.scales.into_iter().chain([side.rows]))
        .map(|(view, _)| view);
    let buffers = [&queries, &keys, &logits, &keep].map(ViewMut::as_view);
    if inputs.chain(buffers).any(|view| view.host_ptr().is_none()) {
        return Err(Error::WrongDevice { tensor: "of a selection", backend: "cpu".into() });
    }
    let [queries, keys, logits] = [queries, keys, logits].map(elements::<f32>);
    summarise(sides[0], table, sizes.pitch, queries);
    summarise(sides[1], table, sizes.pitch, keys);
    weigh(&sizes, table, [queries, keys], logits);

    let rows = elements::<u8>(keep).chunks_mut(sizes.width.max(1)).take(sizes.rows[1]);
    threads::for_each(rows.enumerate(), grain(64 * sizes.width * sizes.row_heads), &|(
        row,
        keep,
    )| {
        pick(&sizes, table, table.record(sizes.rows[0], row), logits, keep);
    });
    Ok(())
}

fn elements<T: bytemuck::Pod>(mut buffer: ViewMut<'_>) -> &mut [T] {
    let layout = buffer.layout();
    assert!(Layout::new(layout.dtype(), layout.shape()).is_ok_and(|dense| dense == layout));
    let bytes = layout.byte_len();
    let Some(start) = buffer.host_ptr().filter(|_| bytes > 0) else { return &mut [] };
    // SAFETY: the buffer is row-major from its start, and its borrow is handed on.
    bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(start, bytes) })
}

/// The fewest tasks of this many operations that repay a thread.
fn grain(operations: usize) -> usize {
    (WORK_PER_THREAD as usize / 4).div_ceil(operations.max(1))
}

fn summarise(side: Side<'_>, table: Table<'_>, pitch: usize, summaries: &mut [f32]) {
    let [start, count] = side.pools;
    if count == 0 {
        return;
    }
    let rows = Input::new(side.rows.0, &side.rows.1);
    let scales = side.scales.map(|(view, operand)| Input::new(view, &operand));
    let ([_, heads, _, features], planes) = (side.rows.1.shape(), side.planes);
    // Pools are in the order of their slots, so each can be lent its own summaries.
    let (mut slots, mut passed) = (summaries.chunks_exact_mut(heads * planes * pitch), 0);
    let pools = (0..count).map(|index| {
        let pool = table.record::<POOL>(start, index);
        let summary = slots.nth(pool[0] - passed).expect("every slot has room");
        passed = pool[0] + 1;
        (pool, summary)
    });
    let pools: Vec<_> = pools.collect();
    let grain = grain(pools[0].0[3] * heads * features * planes);
    let (rows, scales) = (&rows, &scales);
    threads::for_each(pools.into_iter(), grain, &|([_, first, end, count], summaries)| {
        let mut values = vec![0.0; features];
        let summaries = summaries.chunks_exact_mut(planes * pitch).enumerate();
        for (head, summary) in summaries.filter(|(head, _)| table.word(side.active + head) != 0) {
            summary.fill(0.0);
            let (low, high) = summary.split_at_mut(pitch);
            if planes == 2 {
                low[..features].fill(f32::INFINITY);
                high[..features].fill(f32::NEG_INFINITY);
            }
            for [batch, start, len, scaled] in
                (first..end).step_by(SPAN).map(|at| table.record(at, 0))
            {
                for position in start..start + len {
                    let row = rows.along(3, [batch, head, position, 0], features);
                    let scale = scales.map_or(1.0, |all| all.float([scaled, head, position, 0]));
                    with_element!(rows.dtype(), T => row.map(&mut values, |x: T| x.widen() * scale));
                    if planes == 1 {
                        low.iter_mut().zip(&values).for_each(|(sum, value)| *sum += value);
                    } else {
                        low.iter_mut().zip(&values).for_each(|(low, &value)| *low = low.min(value));
                        high.iter_mut()
                            .zip(&values)
                            .for_each(|(high, &value)| *high = high.max(value));
                    }
                }
            }
            if planes == 1 {
                low.iter_mut().for_each(|sum| *sum /= count as f32);
            }
        }
    });
}

fn weigh(sizes: &Sizes, table: Table<'_>, [queries, keys]: [&[f32]; 2], logits: &mut [f32]) {
    let Sizes { heads, group, pitch, planes, width, .. } = *sizes;
    // Each panel's rows of logits, and its blocks.
    let places = |index| {
        let [kv_head, first, count, start, end, _] = table.record::<PANEL>(sizes.panels[0], index);
        let row = move |member: usize| member / group * heads + kv_head * group + member % group;
        ((first..first + count).map(row), start..end)
    };
    let panel = |index| {
        let ([kv_head, .., slots], (rows, blocks)) =
            (table.record::<PANEL>(sizes.panels[0], index), places(index));
        let mut found = Vec::with_capacity(rows.len() * blocks.len());
        for block in blocks {
            let key =
                &keys[(table.word(slots + block) * (heads / group) + kv_head) * planes * pitch..];
            let (low, high) = (&key[..pitch], &key[(planes - 1) * pitch..][..pitch]);
            // A negative scale makes the least product the highest score.
            let (low, high) = if sizes.scale < 0.0 { (high, low) } else { (low, high) };
            found.extend(
                rows.clone()
                    .map(|row| sizes.scale * bound(&queries[row * pitch..][..pitch], low, high)),
            );
        }
        found
    };
    let mut panels = vec![Vec::new(); sizes.panels[1]];
    let grain = grain(width.min(128) * group * pitch * 2);
    threads::for_each(panels.iter_mut().enumerate(), grain, &|(index, found)| {
        *found = panel(index)
    });
    for (index, found) in panels.into_iter().enumerate() {
        let (rows, blocks) = places(index);
        let places = blocks.flat_map(|block| rows.clone().map(move |row| row * width + block));
        places.zip(found).for_each(|(place, logit)| logits[place] = logit);
    }
}

/// The largest dot product of `query` with any key between `low` and `high`.
fn bound(query: &[f32], low: &[f32], high: &[f32]) -> f32 {
    let term = |query: f32, low: f32, high: f32| query * if query > 0.0 { high } else { low };
    let [(query, query_rest), (low, low_rest), (high, high_rest)] =
        [query, low, high].map(<[f32]>::as_chunks::<SUMS>);
    let mut sums = [0.0; SUMS];
    for ((query, low), high) in query.iter().zip(low).zip(high) {
        (0..SUMS).for_each(|n| sums[n] += term(query[n], low[n], high[n]));
    }
    let rest = (0..query_rest.len()).map(|n| term(query_rest[n], low_rest[n], high_rest[n]));
    let quarters: [f32; 4] =
        std::array::from_fn(|n| (sums[n] + sums[n + 4]) + (sums[n + 8] + sums[n + 12]));
    quarters.into_iter().chain(rest).sum()
}

/// Before it is normalised, the weight of a block whose logit is `gap` below the highest.
fn weight_at(gap: f32) -> f32 {
    (-gap).exp() + 1e-25 / (1.0 + gap)
}

fn pick(sizes: &Sizes, table: Table<'_>, row: [usize; ROW], logits: &[f32], keep: &mut [u8]) {
    let [slot, first_head, first, end, bits, near_start, near_end] = row;
    let is_candidate =
        |block: &usize| table.0[bits + (block - first) / 32] >> ((block - first) % 32) & 1 == 1;
    let mut weights: Vec<(f32, usize)> =
        (first..end).filter(is_candidate).map(|block| (0.0, block)).collect();
    keep.fill(0);
    if weights.is_empty() {
        return;
    }

    let heads: Range<usize> = first_head..first_head + sizes.row_heads;
    let heads = heads.filter(|head| table.word(sizes.active + head) != 0);
    for head in heads.clone() {
        let logits = &logits[(slot * sizes.heads + head) * sizes.width..];
        let own = weights.iter().map(|&(_, block)| logits[block]);
        let top = own.clone().fold(f32::NEG_INFINITY, f32::max);
        let own: Vec<f32> = own.map(|logit| weight_at(top - logit)).collect();
        let sum: f32 = own.iter().sum();
        weights.iter_mut().zip(own).for_each(|((weight, _), own)| *weight += own / sum);
    }

    let is_forced = |block| block == first || (near_start..near_end).contains(&block);
    let is_sound = weights.iter().all(|(weight, _)| weight.is_finite());
    weights.sort_unstable_by_key(|&(weight, block)| {
        std::cmp::Reverse((is_forced(block), weight.to_bits(), block))
    });
    let mut needed = sizes.target * if sizes.counts_blocks { 1.0 } else { heads.count() as f32 };
    for (weight, block) in weights {
        keep[block] = u8::from(!is_sound || is_forced(block) || needed > 0.0);
        needed -= if sizes.counts_blocks { 1.0 } else { weight };
    }
}
