//! Builds the table of one selection.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::{Candidates, PANEL, PANEL_BLOCKS, PANEL_MEMBERS, POOL, ROW, Rule, Sizes};
use crate::backend::block_mask::blocks_needed;
use crate::backend::{Problem, Sequence};
use crate::internal::try_with_capacity;
use crate::{Result, limits};

/// Kernels index the table, the summaries and the logits in 32 bits.
const MOST_WORDS: usize = 1 << 30;

/// Refuses a selection that is too large before anything is listed.
pub(super) fn keep_shape(problem: &Problem, rule: &Rule) -> Result<[usize; 4]> {
    let [rows, keys] = blocks_needed(problem, rule.block);
    // A width that seldom changes lets a decode loop keep its tensors and update its plan.
    let width =
        if rule.uses_bounds { keys.next_power_of_two() } else { keys }.max(1).next_multiple_of(4);
    let (sequences, heads) = (problem.sequences().len(), problem.q_heads());
    let blocks = [sequences, heads, rows, width].into_iter().fold(1, usize::saturating_mul);
    limits::check("the number of blocks to choose among", blocks, MOST_WORDS)?;
    Ok([sequences, if rule.is_by_group { problem.kv_heads() } else { heads }, rows, width])
}

/// A table, and where its parts are.
pub(super) struct Lists {
    pub(super) words: Vec<u32>,
    pub(super) sizes: Sizes,
    /// The pools of the queries and of the keys, as a start and a count.
    pub(super) pools: [[usize; 2]; 2],
    pub(super) kv_active: usize,
    keep_shape: [usize; 4],
    query_slots: usize,
    /// The candidates over all rows.
    pub(super) candidates: u64,
}

/// Where each block of keys has its summary, and which summaries to compute.
pub(super) struct KeySlots {
    /// For each sequence and block.
    slots: Vec<Vec<u32>>,
    pub(super) count: usize,
    /// By slot: a sequence that holds those keys, and their range in it.
    pub(super) stale: BTreeMap<usize, (Sequence, Range<usize>)>,
    /// Whether the last call's summaries sufficed, but for this call's own new keys.
    pub(super) is_up_to_date: bool,
}

impl KeySlots {
    /// `known` has the number of keys that each slot's summary covers, where they are kept.
    pub(super) fn new(problem: &Problem, rule: &Rule, known: &[u32]) -> Self {
        let (size, sequences) = (rule.block[1], problem.sequences().len());
        let mut found =
            Self { slots: Vec::new(), count: 0, stale: BTreeMap::new(), is_up_to_date: true };
        for sequence in problem.sequences() {
            let (len, index) = (sequence.kv_len(), sequence.index());
            // New keys come last, or at the queries' own positions where room was left after them.
            let first_new = len.saturating_sub(sequence.q_len());
            let position = i64::from(sequence.q_offset());
            let [own_start, own_end] =
                [position, position + sequence.q_len() as i64].map(|end| end.max(0) as usize);
            let slots = (0..len.div_ceil(size)).map(|block| {
                let keys = block * size..len.min((block + 1) * size);
                let slot = match problem.pages() {
                    _ if !rule.uses_bounds => found.count,
                    Some(pages) => pages.table(index)[block] as usize,
                    // Sequences grow without moving anything.
                    None => block * sequences + index,
                };
                found.count = found.count.max(slot + 1);
                let is_own = keys.start < own_end && own_start < keys.end;
                let is_new = !rule.uses_bounds || keys.end > first_new || is_own;
                let is_known = known.get(slot).is_some_and(|&known| known as usize >= keys.len());
                found.is_up_to_date &= is_new || is_known;
                if is_new || !is_known {
                    found.stale.insert(slot, (sequence, keys));
                }
                slot as u32
            });
            let slots = slots.collect();
            found.slots.push(slots);
        }
        if rule.uses_bounds && problem.pages().is_some() {
            found.widen_to_sharers(problem, size);
        }
        found
    }

    /// Forks share pages, and may each use a different part of one. Bounds must hold for them all.
    fn widen_to_sharers(&mut self, problem: &Problem, size: usize) {
        let mut is_stale = vec![false; self.count];
        self.stale.keys().for_each(|&slot| is_stale[slot] = true);
        for (sequence, slots) in problem.sequences().zip(&self.slots) {
            for (block, &slot) in
                slots.iter().enumerate().filter(|(_, slot)| is_stale[**slot as usize])
            {
                let keys = block * size..sequence.kv_len().min((block + 1) * size);
                if keys.len() > self.stale[&(slot as usize)].1.len() {
                    self.stale.insert(slot as usize, (sequence, keys));
                }
            }
        }
    }
}

impl Lists {
    /// With no `candidates`, it only summarises keys.
    pub(super) fn new(
        problem: &Problem,
        rule: &Rule,
        keys: &KeySlots,
        candidates: Option<&Candidates>,
    ) -> Result<Self> {
        let (heads, group) = (problem.q_heads(), problem.group_size());
        let row_heads = if rule.is_by_group { group } else { 1 };
        let keep_shape = candidates.map_or(Ok([0; 4]), |_| keep_shape(problem, rule))?;
        let mut lists = Self {
            words: (0..heads).map(|head| problem.is_active(head).into()).collect(),
            sizes: Sizes {
                heads,
                group,
                row_heads,
                pitch: problem.head_size().next_multiple_of(4),
                planes: 1 + usize::from(rule.uses_bounds),
                width: keep_shape[3],
                counts_blocks: rule.counts_blocks,
                target: rule.target,
                ..Sizes::default()
            },
            pools: [[0; 2]; 2],
            kv_active: heads,
            keep_shape,
            query_slots: 0,
            candidates: 0,
        };
        lists
            .words
            .extend((0..problem.kv_heads()).map(|head| u32::from(problem.is_kv_active(head))));
        lists.add_key_pools(problem, keys);
        if let Some(candidates) = candidates {
            let first_slots = lists.add_query_pools(problem, rule.block[0]);
            lists.add_rows(problem, rule, &first_slots, candidates)?;
            lists.add_panels(problem, keys, &first_slots);
        }
        limits::check("the size of a selection's table", lists.words.len(), MOST_WORDS)?;
        Ok(lists)
    }

    /// The floats of the queries' summaries, the keys' summaries and the logits.
    pub(super) fn floats(&self, key_slots: usize) -> Result<[usize; 3]> {
        let Sizes { heads, group, pitch, planes, width, .. } = self.sizes;
        let shapes = [
            [self.query_slots, heads, pitch],
            [key_slots, heads / group * planes, pitch],
            [self.query_slots, heads, width],
        ];
        let floats = shapes.map(|shape| shape.into_iter().fold(1, usize::saturating_mul));
        let most = floats.into_iter().max().unwrap_or(0);
        limits::check("the number of a selection's estimates", most, MOST_WORDS)?;
        Ok(floats)
    }

    fn push<const N: usize>(&mut self, record: [usize; N]) {
        self.words.extend(record.map(|word| word as u32));
    }

    fn push_all<const N: usize>(&mut self, records: Vec<[usize; N]>) -> [usize; 2] {
        let place = [self.words.len(), records.len()];
        records.into_iter().for_each(|record| self.push(record));
        place
    }

    fn add_key_pools(&mut self, problem: &Problem, keys: &KeySlots) {
        let page = problem.pages().map_or(usize::MAX, |pages| pages.page_size());
        let mut pools: Vec<[usize; POOL]> = Vec::new();
        for (&slot, (sequence, keys)) in &keys.stale {
            let (first_span, mut key) = (self.words.len(), keys.start);
            while key < keys.end {
                let (batch, position) = problem.key_place(sequence, key);
                let len = (keys.end - key).min(page - key % page);
                let scaled = if problem.kv_scales().is_some() { batch } else { sequence.index() };
                self.push([batch, position, len, scaled]);
                key += len;
            }
            pools.push([slot, first_span, self.words.len(), keys.len()]);
        }
        self.pools[1] = self.push_all(pools);
    }

    /// Gives each sequence's first query slot, and then the number of slots.
    fn add_query_pools(&mut self, problem: &Problem, size: usize) -> Vec<usize> {
        let (mut pools, mut first_slots) = (Vec::<[usize; POOL]>::new(), vec![0]);
        for sequence in problem.sequences() {
            for row in (0..sequence.q_len()).step_by(size) {
                let (span, len) = (self.words.len(), size.min(sequence.q_len() - row));
                self.push([sequence.q_batch(), sequence.q_start() + row, len, sequence.index()]);
                pools.push([pools.len(), span, self.words.len(), len]);
            }
            first_slots.push(pools.len());
        }
        self.query_slots = pools.len();
        self.pools[0] = self.push_all(pools);
        first_slots
    }

    /// The place of a row among the rows.
    fn row_index(&self, sequence: usize, head: usize, row_block: usize) -> usize {
        let [_, units, row_blocks, _] = self.keep_shape;
        (sequence * units + head / self.sizes.row_heads) * row_blocks + row_block
    }

    fn add_rows(
        &mut self,
        problem: &Problem,
        rule: &Rule,
        first_slots: &[usize],
        candidates: &Candidates,
    ) -> Result<()> {
        let count = self.keep_shape[..3].iter().product();
        let mut rows: Vec<[usize; ROW]> = try_with_capacity(count)?;
        rows.resize(count, [0; ROW]);
        let mut bit_lists = HashMap::new();
        let [size, keys] = rule.block.map(|size| size as i64);
        for &([index, head, row_block], ref runs) in &candidates.rows {
            let sequence = problem.sequence(index);
            let (slot, row) = (first_slots[index] + row_block, row_block as i64 * size);
            if runs.is_empty() || slot >= first_slots[index + 1] {
                continue;
            }
            let listed = &candidates.runs[runs.clone()];
            let (first, end) = (listed[0].start, listed[listed.len() - 1].end);
            let blocks = sequence.kv_len().div_ceil(rule.block[1]);
            assert!(first < end && end <= blocks && head < problem.q_heads());
            let bits = *bit_lists.entry(runs.clone()).or_insert_with(|| self.add_bits(listed));
            self.candidates += listed.iter().map(|run| run.len() as u64).sum::<u64>();

            let (offset, nearby) = (i64::from(sequence.q_offset()), rule.nearby as i64);
            let last = (row + size).min(sequence.q_len() as i64) - 1;
            let near = [(row + offset - nearby) / keys, (last + offset + nearby + keys) / keys];
            let [near_start, near_end] = near.map(|block| block.clamp(0, end as i64) as usize);
            let head = head - head % self.sizes.row_heads;
            rows[self.row_index(index, head, row_block)] =
                [slot, head, first, end, bits, near_start, near_end];
        }
        self.sizes.rows = self.push_all(rows);
        Ok(())
    }

    fn add_bits(&mut self, runs: &[Range<usize>]) -> usize {
        let (start, first) = (self.words.len(), runs[0].start);
        self.words.resize(start + (runs[runs.len() - 1].end - first).div_ceil(32), 0);
        for bit in runs.iter().flat_map(Range::clone).map(|block| block - first) {
            self.words[start + bit / 32] |= 1 << (bit % 32);
        }
        start
    }

    fn add_panels(&mut self, problem: &Problem, keys: &KeySlots, first_slots: &[usize]) {
        let (group, mut panels) = (self.sizes.group, Vec::<[usize; PANEL]>::new());
        for (sequence, slots) in keys.slots.iter().enumerate() {
            let first_key_slot = self.words.len();
            self.words.extend(slots);
            let members = first_slots[sequence] * group..first_slots[sequence + 1] * group;
            for kv_head in 0..problem.kv_heads() {
                for first in members.clone().step_by(PANEL_MEMBERS) {
                    let count = PANEL_MEMBERS.min(members.end - first);
                    let reaches = (first..first + count).map(|member| {
                        let head = kv_head * group + member % group;
                        let row = self.row_index(sequence, head, (member - members.start) / group);
                        let record = &self.words[self.sizes.rows[0] + ROW * row..];
                        record[2] as usize..record[3] as usize
                    });
                    let reach = reaches
                        .filter(|reach| !reach.is_empty())
                        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                        .unwrap_or_default();
                    panels.extend(reach.clone().step_by(PANEL_BLOCKS).map(|block| {
                        let end = reach.end.min(block + PANEL_BLOCKS);
                        [kv_head, first, count, block, end, first_key_slot]
                    }));
                }
            }
        }
        self.sizes.panels = self.push_all(panels);
    }
}
