//! Records for the kernels that walk blocks of a tensor.

use std::ops::RangeInclusive;

use attn_api::Result;
use attn_api::internal::try_push;

use super::job::{Job, Record, RecordWords, Step};
use super::windows::{Addressed, Region, Role, Window};
use crate::context::saturate;
use crate::source::Variant;

/// The elements of a workgroup, unless they lie too far apart for a binding.
const BLOCK_ELEMENTS: RangeInclusive<usize> = 1 << 9..=1 << 14;
/// Moving an element takes about as long as this many operations.
const ELEMENT_FLOPS: u64 = 128;

/// What a workgroup writes, and what it reads.
pub(crate) struct Block {
    pub(crate) written: Region,
    pub(crate) read: Region,
    pub(crate) words: RecordWords,
}

impl Record for Block {
    fn turn(&self) -> (usize, usize) {
        (0, 0)
    }

    fn flops(&self) -> u64 {
        ELEMENT_FLOPS * elements_of(&self.read)
    }

    fn words(&self) -> RecordWords {
        self.words
    }

    fn windows(&self) -> impl Fn(&Addressed) -> Window {
        |tensor| {
            tensor.span(
                if tensor.role == Role::ReadBlock { &self.read } else { &self.written }.clone(),
            )
        }
    }
}

fn elements_of(region: &Region) -> u64 {
    region.iter().map(|range| range.len() as u64).product()
}

/// A record that starts with these quads.
pub(crate) fn record_words(quads: &[[usize; 4]]) -> RecordWords {
    std::array::from_fn(|n| quads.get(n / 4).map_or(0, |quad| quad[n % 4] as u32))
}

/// Cuts a region into blocks of at most `elements`, as `block.wgsl` reads them. The region that is
/// read starts at `from`.
fn blocks(region: Region, from: [usize; 4], elements: usize) -> impl Iterator<Item = Block> {
    let (mut steps, mut room) = ([1; 4], elements);
    for axis in (0..4).rev() {
        steps[axis] = region[axis].len().clamp(1, room);
        room /= steps[axis];
    }
    let counts: [usize; 4] = std::array::from_fn(|axis| region[axis].len().div_ceil(steps[axis]));
    (0..counts.iter().product()).map(move |block: usize| {
        let skipped: [usize; 4] = std::array::from_fn(|axis| {
            block / counts[axis + 1..].iter().product::<usize>() % counts[axis] * steps[axis]
        });
        let sizes = std::array::from_fn(|axis| steps[axis].min(region[axis].len() - skipped[axis]));
        let starts = [region.clone().map(|range| range.start), from];
        let [to, from] =
            starts.map(|start| std::array::from_fn(|axis| start[axis] + skipped[axis]));
        let [written, read] = [to, from].map(|start: [usize; 4]| {
            std::array::from_fn(|axis| start[axis]..start[axis] + sizes[axis])
        });
        Block { written, read, words: record_words(&[to, sizes, from]) }
    })
}

impl Job<'_> {
    /// Runs `step` over regions that it writes, each with the first index of the one that it reads.
    pub(crate) fn add_blocks(
        &mut self,
        step: &Step,
        regions: &[(Region, [usize; 4])],
    ) -> Result<()> {
        let total: u64 = regions.iter().map(|(region, _)| elements_of(region)).sum();
        let share = saturate(total.next_power_of_two()) / self.device().busy_workgroups();
        let mut elements = share.clamp(*BLOCK_ELEMENTS.start(), *BLOCK_ELEMENTS.end());
        loop {
            let records = regions.iter().flat_map(|(to, from)| blocks(to.clone(), *from, elements));
            match self.add(vec![step.clone()], records, &[])? {
                Ok(()) => return Ok(()),
                Err(_) if elements > 4 => elements /= 2,
                Err(tensor) => return Err(self.unbindable(&tensor)),
            }
        }
    }

    pub(crate) fn fill(
        &mut self,
        tensor: &Addressed,
        regions: impl IntoIterator<Item = Region>,
        value: f32,
    ) -> Result<()> {
        let mut listed = Vec::new();
        regions.into_iter().try_for_each(|region| try_push(&mut listed, (region, [0; 4])))?;
        if listed.is_empty() {
            return Ok(());
        }
        let step =
            Step::new(Variant::fill(), &[("written", Some(tensor.as_role(Role::WrittenBlock)))]);
        self.add_blocks(&step.with_own([value.to_bits(), 0, 0, 0]), &listed)
    }

    /// Fills all of some heads, which come in rising order.
    pub(crate) fn fill_heads(
        &mut self,
        tensor: &Addressed,
        heads: impl Iterator<Item = usize>,
        value: f32,
    ) -> Result<()> {
        let (heads, [batches, _, positions, features]) = (Vec::from_iter(heads), tensor.region());
        let regions = heads.chunk_by(|a, b| a + 1 == *b).map(|stretch| {
            let heads = stretch[0]..stretch[0] + stretch.len();
            [batches.clone(), heads, positions.clone(), features.clone()]
        });
        self.fill(tensor, regions, value)
    }
}
