//! The one place that knows where keys and values are stored, and in which type.

use std::ops::Range;

use attn_api::DType;
use attn_api::backend::Sequence;

use super::ahead::Ahead;
use super::{Job, Lanes, Lines};
use crate::simd::Simd;
use crate::tensor::{RowList, Rows, Run};

/// A tile of keys and values, in a form that the products read.
#[derive(Clone, Copy)]
pub(super) struct Loaded<'a, V> {
    pub(super) rows: [Rows<'a>; 2],
    /// If the rows are codes, a factor for each.
    pub(super) scales: Option<[&'a [V]; 2]>,
}

/// Where the keys and values of one tile lie.
pub(super) struct Stored<'a> {
    job: &'a Job<'a>,
    lists: [RowList<'a>; 2],
    head: usize,
    runs: Vec<Run>,
}

/// Room for one tile.
pub(super) struct Buffers<'a, V> {
    /// Its keys and its values, as f32.
    pub(super) packed: [Lines<'a, V>; 2],
    pub(super) packed_starts: [Vec<*const u8>; 2],
    pub(super) scales: [&'a mut [V]; 2],
}

impl<'a> Stored<'a> {
    pub(super) fn new(job: &'a Job<'a>) -> Self {
        Self { job, lists: Default::default(), head: 0, runs: Vec::new() }
    }

    pub(super) fn clear(&mut self) {
        self.runs.clear();
        self.lists.iter_mut().for_each(|list| list.set(&self.job.k, 0, &[]));
    }

    /// Becomes these keys of one head of a sequence.
    pub(super) fn locate(&mut self, sequence: &Sequence, head: usize, keys: &Range<usize>) {
        let Job { problem, k, v, .. } = self.job;
        self.head = head;
        self.runs.clear();
        if let Some(pages) = problem.pages() {
            let size = pages.page_size();
            let (mut slot, mut left) = (keys.start % size, keys.len());
            let mut table = pages.table(sequence.index())[keys.start / size..].iter();
            while left > 0 {
                let (page, len) = (table.next().expect("keys have pages"), left.min(size - slot));
                self.runs.push((*page as usize, slot..slot + len));
                (slot, left) = (0, left - len);
            }
        } else {
            let first = sequence.kv_start();
            self.runs.push((sequence.kv_batch(), first + keys.start..first + keys.end));
        }
        for (list, all) in self.lists.iter_mut().zip([k, v]) {
            list.set(all, head, &self.runs);
        }
    }

    /// What to prefetch under each of this tile's two products.
    #[inline]
    pub(super) fn ahead<'s>(&'s self, lanes: Lanes, next: &'s Self) -> [Ahead<'s>; 2] {
        let over = |list: &'s RowList<'_>| list.rows().map(Ahead::new).unwrap_or_default();
        match lanes {
            _ if self.job.problem.values_in_keys() => [over(&next.lists[0]), Ahead::default()],
            Lanes::Rows => [over(&next.lists[0]), over(&next.lists[1])],
            // Nothing was packed, so the values have yet to be read.
            Lanes::Keys => [over(&self.lists[1]), over(&next.lists[0])],
        }
    }

    pub(super) fn load<'s, S: Simd>(
        &'s self,
        simd: S,
        lanes: Lanes,
        buffers: &'s mut Buffers<'_, S::Vector>,
    ) -> Loaded<'s, S::Vector> {
        let Buffers { packed: [k, v], packed_starts: [k_starts, v_starts], scales } = buffers;
        let (keys, values) = self.lists[0].rows().zip(self.lists[1].rows()).expect("it has keys");
        let pack =
            |rows: Rows<'_>, to: &'s mut Lines<'_, _>| rows.pack(simd, to.vectors, to.stride);
        let rows = match lanes {
            Lanes::Keys => {
                let is_readable = S::WIDENS_CHEAPLY || keys.dtype() == DType::F32;
                let in_place = |rows: &Rows<'_>| is_readable && rows.is_vectors::<S>();
                [
                    if in_place(&keys) { keys } else { pack(keys, k).listed(k_starts) },
                    if in_place(&values) { values } else { pack(values, v).listed(v_starts) },
                ]
            }
            Lanes::Rows if self.job.problem.values_in_keys() => {
                let keys = pack(keys, k);
                [keys, keys.first_features(values.width().next_multiple_of(S::LANES))]
            }
            // Many panels reread a tile, so it is widened once, and copied if its stride would
            // crowd it into a few cache sets. Values are read by columns, where any power of two
            // does that.
            Lanes::Rows => {
                let is_dense = keys.dtype() == DType::F32
                    && keys.is_vectors::<S>()
                    && keys.stride() == Some(4 * keys.width() as isize);
                [if is_dense { keys } else { pack(keys, k) }, pack(values, v)]
            }
        };
        let scales = self.job.kv_scales.is_some().then(|| {
            self.read_scales(scales.each_mut().map(|scales| bytemuck::cast_slice_mut(scales)));
            scales.each_ref().map(|scales| &**scales)
        });
        Loaded { rows, scales }
    }

    fn read_scales(&self, to: [&mut [f32]; 2]) {
        for (all, mut rest) in self.job.kv_scales.iter().flatten().zip(to) {
            for (page, slots) in &self.runs {
                let to = rest.split_off_mut(..slots.len()).expect("the runs fit in a tile");
                let scales = all.along(2, [*page, self.head, slots.start, 0], slots.len());
                scales.map(to, |scale: f32| scale);
                // A scale that broadcasts was read once.
                let first = to[0];
                to[scales.len()..].fill(first);
            }
        }
    }
}
