//! What a case needs for serving: pages, quantised keys and values, and heads that are off.
//!
//! A case's keys stay in logical order, which is how the reference reads them. They go into pages
//! only on their way to a backend.

use attn_api::{Attention, DType, PageTables};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use crate::{Case, HostTensor, Result};

/// How keys are put in pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Paging {
    pub(crate) page_size: usize,
    /// The first keys, which are equal in every sequence and are stored once.
    pub(crate) shared_keys: usize,
}

/// The largest code of a quantised type.
pub(crate) fn largest_code(dtype: DType) -> f32 {
    if dtype == DType::I8 { 127.0 } else { 448.0 }
}

impl Case {
    /// Stores the keys and values in shuffled pages, as [`Attention::paged`] takes them. Unused
    /// slots and pages hold NaN, and the tables go on with ids that are outside the pool.
    pub fn paged(mut self, page_size: usize) -> Self {
        self.options.paging = Some(Paging { page_size, shared_keys: 0 });
        self
    }

    /// Quantises the keys and values to fp8 or int8, with a [scale](Attention::kv_scales) for each
    /// token and head.
    pub fn quantised(mut self, dtype: DType) -> Result<Self> {
        let (k, k_scales) = quantise(&self.k, dtype)?;
        if self.options.has_values_in_keys {
            (self.k, self.options.kv_scales) = (k, Some([k_scales.clone(), k_scales]));
            return self.values_in_keys();
        }
        let (v, v_scales) = quantise(&self.v, dtype)?;
        (self.k, self.v, self.options.kv_scales) = (k, v, Some([k_scales, v_scales]));
        Ok(self)
    }

    /// Replaces the values by the first `Dv` features of the keys, and stores them only there. See
    /// [`Attention::values_in_keys`].
    pub fn values_in_keys(mut self) -> Result<Self> {
        let ([batch, heads, keys, _], value_size) = (self.k.four_axes(), self.v.four_axes()[3]);
        self.k.view().narrow(3, 0, value_size)?;
        self.v = self.k.gather([batch, heads, keys, value_size], Some)?;
        self.options.has_values_in_keys = true;
        Ok(self)
    }

    /// See [`Attention::compact_output`]. It changes the shape of [`d_out`](Self::d_out).
    pub fn compact_output(mut self) -> Self {
        self.options.is_compact = true;
        self
    }

    pub(crate) fn is_active(&self, head: usize) -> bool {
        self.options.active_heads.as_ref().is_none_or(|active| active[head])
    }

    /// Where an active head's results are.
    pub(crate) fn out_head(&self, head: usize) -> usize {
        match &self.options.active_heads {
            Some(active) if self.options.is_compact => {
                active.iter().take(head).filter(|&&is_active| is_active).count()
            }
            _ => head,
        }
    }

    /// The options, keys and values of a valid case, as a backend gets them.
    pub(crate) fn as_stored(&self) -> Result<(Attention<HostTensor>, [HostTensor; 2])> {
        let (mut case, mut tables) = (self.clone(), None);
        if let Some(paging) = self.options.paging {
            let pool = Pool::new(self, paging)?;
            case.k = pool.store(&self.k)?;
            case.v = pool.store(&self.v)?;
            for scales in case.options.kv_scales.iter_mut().flatten() {
                // Scales that are the same for every token broadcast over pages as they are.
                if !matches!(scales.four_axes(), [1, _, 1, _]) {
                    *scales = pool.store(scales)?;
                }
            }
            (case.options.kv_lens, case.options.kv_bounds) = (None, None);
            tables = Some(pool.tables);
        }
        let mut attention = tables.iter().fold(case.attention(), Attention::paged);
        if self.options.has_values_in_keys {
            attention = attention.values_in_keys();
        }
        Ok((attention, [case.k, case.v]))
    }
}

/// Codes, and a scale for each row. A row that holds a NaN has a NaN scale.
fn quantise(tensor: &HostTensor, dtype: DType) -> Result<(HostTensor, HostTensor)> {
    let [batch, heads, keys, size] = tensor.four_axes();
    let scale = |row: usize| {
        let sizes = (row * size..(row + 1) * size).map(|place| (tensor.value(place) as f32).abs());
        let largest = sizes.max_by(f32::total_cmp).filter(|&largest| largest != 0.0);
        largest.unwrap_or(1.0) / largest_code(dtype)
    };
    let scales = HostTensor::generate(DType::F32, &[batch, heads, keys, 1], scale)?;
    let code = |place| (tensor.value(place) / scales.value(place / size)) as f32;
    Ok((HostTensor::generate(dtype, tensor.shape(), code)?, scales))
}

/// Where each key of a case goes.
struct Pool {
    tables: PageTables,
    /// For each page, the batch index and the positions of the keys in it.
    contents: Vec<(usize, std::ops::Range<usize>)>,
}

impl Pool {
    fn new(case: &Case, Paging { page_size, shared_keys }: Paging) -> Result<Self> {
        let ([batch, _, positions, _], size) = (case.k.four_axes(), page_size.max(1));
        // It does not depend on the lengths, so that a plan can be updated from case to case.
        let pages = batch * positions.div_ceil(size) + case.sequences().next_multiple_of(8) + 1;
        // Page 0 stays unused, since a lost id tends to become 0.
        let mut free: Vec<u32> = (1..pages as u32).collect();
        free.shuffle(&mut SmallRng::seed_from_u64(case.sequences() as u64));

        let (mut tables, mut lens) = (Vec::<Vec<u32>>::new(), Vec::new());
        let mut contents = vec![(0, 0..0); pages];
        for span in (0..case.sequences()).map(|sequence| case.keys(sequence)) {
            let page = |first: usize| {
                let end = span.len.min(first + size);
                if lens.first().is_some_and(|&len| end <= shared_keys.min(len)) {
                    return tables[0][first / size];
                }
                let id = free.pop().expect("the pool has a page for every key");
                contents[id as usize] = (span.batch, span.start + first..span.start + end);
                id
            };
            let table = (0..span.len).step_by(size).map(page).chain([u32::MAX, pages as u32]);
            let table = table.collect();
            tables.push(table);
            lens.push(span.len);
        }
        Ok(Self { tables: PageTables::new(page_size, &tables, &lens)?, contents })
    }

    fn store(&self, tensor: &HostTensor) -> Result<HostTensor> {
        let [_, heads, _, features] = tensor.four_axes();
        let shape = [self.contents.len(), heads, self.tables.page_size(), features];
        tensor.gather(shape, |[page, head, slot]| {
            let (batch, positions) = &self.contents[page];
            positions.clone().nth(slot).map(|position| [*batch, head, position])
        })
    }
}
