//! Every option of a problem, mostly with values that fit it.

use attn_kit::DType::{self, *};
use attn_kit::expr::{Coords, F32 as Float, I32 as Integer, Slot, Table};
use attn_kit::masks::{self, Per};
use attn_kit::{Attention, Capacity, Hints, Result, SparseMask};
use attn_kit_fuzz::Choices;

use crate::buffer::Buffer;

/// What the options have to agree with.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub sequences: usize,
    pub heads: usize,
    pub rows: usize,
    pub keys: usize,
}

pub fn add_option(
    attention: Attention<Buffer>,
    choose: &mut Choices<'_>,
    sizes: Sizes,
) -> Result<Attention<Buffer>> {
    let Sizes { sequences, heads, rows, keys } = sizes;
    let by_score = |choose: &mut Choices<'_>, types: &[DType]| {
        let shape = [sequences, heads, rows, keys].map(|n| if choose.one_in(2) { 1 } else { n });
        let dtype = choose.among(types);
        Buffer::new(choose, dtype, &shape)
    };
    let lens = |choose: &mut Choices<'_>, most: usize| {
        choose.list(sequences, |choose| {
            let less = choose.below(most.saturating_add(1));
            choose.near(most - less)
        })
    };
    Ok(match choose.below(24) {
        0 => attention.causal(),
        1 => attention.scale(choose.float()),
        2 => attention.softcap(choose.float()),
        3 => attention.alibi(&choose.list(heads, Choices::float)),
        4 => attention.window_left(choose.integer()),
        5 => attention.window_right(choose.integer()),
        6 => attention.dropout(choose.float(), choose.edge() as u64),
        7 => attention.q_lens(&lens(choose, rows)),
        8 => attention.kv_lens(&lens(choose, keys)),
        9 => attention.q_offset(choose.integer()),
        10 => attention.q_offsets(&choose.list(sequences, Choices::integer)),
        11 => attention.key_shard(choose.size(9), keys.wrapping_add(choose.size(20))),
        12 => attention.key_shards(&lens(choose, 5), &lens(choose, keys.wrapping_add(9))),
        13 => attention.active_heads(&choose.list(heads, |choose| !choose.one_in(3))),
        14 => attention.compact_output(),
        15 => attention.bias(by_score(choose, &[F32, F16, BF16, F8E4M3])?),
        16 => attention.mask_tensor(by_score(choose, &[Bool, I32, I64])?),
        17 => attention.key_padding(Buffer::new(choose, Bool, &[sequences, keys])?),
        18 => attention.sinks(Buffer::new(choose, F32, &[heads])?),
        19 => {
            let block = [choose.size(70), choose.size(70)];
            let [rows, keys] = [rows.div_ceil(block[0].max(1)), keys.div_ceil(block[1].max(1))];
            let shape = [1, choose.among(&[1, heads]), rows, keys];
            attention.block_mask(Buffer::new(choose, Bool, &shape)?, block)
        }
        20 => {
            let (slot, steps) = (Slot::<f32>::new(), steps(choose));
            let shape = [choose.size(9), choose.size(9)];
            let attention = attention.bind(&slot, Buffer::new(choose, F32, &shape)?);
            attention.score(|score, at| {
                let (float, integer) = expression(&steps, score, at);
                float + slot.at([at.head(), integer])
            })
        }
        21 => {
            let steps = steps(choose);
            attention.score(|score, at| expression(&steps, score, at).0)
        }
        _ => attention.mask(mask(choose, sizes, 3)),
    })
}

fn steps(choose: &mut Choices<'_>) -> Vec<(u8, i32, f32)> {
    choose.list(4, |choose| (choose.byte(), choose.integer() as i32, choose.float()))
}

fn expression<'t>(
    steps: &[(u8, i32, f32)],
    mut x: Float<'t>,
    at: Coords<'t>,
) -> (Float<'t>, Integer<'t>) {
    let mut n = at.kv();
    for &(step, integer, float) in steps {
        let operands = [
            at.parameter(integer),
            at.constant(integer),
            at.q(),
            at.row(),
            at.kv(),
            at.head(),
            at.batch(),
            at.kv_len(),
        ];
        let m = operands[usize::from(step / 32)];
        match step % 32 {
            0 => n = n + m,
            1 => n = n - m,
            2 => n = n * m,
            3 => n = n / m,
            4 => n = n % m,
            5 => n = n << m,
            6 => n = n >> m,
            7 => n = n & m,
            8 => n = (n | m) ^ integer,
            9 => n = n.min(m),
            10 => n = n.max(m),
            11 => n = -n.abs(),
            12 => n = Table::new((0..integer % 40).map(|entry| entry * 3)).at(n),
            13 => n = x.to_i32(),
            14 => n = m.when(x.lt(float), n),
            15 => x = x + n.to_f32(),
            16 => x = x * m.to_f32(),
            17 => x = x / float,
            18 => x = float / x,
            19 => x = x.exp(),
            20 => x = x.ln(),
            21 => x = x.tanh(),
            22 => x = x.erf(),
            23 => x = x.sqrt(),
            24 => x = x.floor(),
            25 => x = x.abs().min(float),
            _ => x = x.when(n.le(m), float),
        }
    }
    (x, n)
}

fn mask(choose: &mut Choices<'_>, sizes: Sizes, depth: usize) -> std::sync::Arc<dyn SparseMask> {
    use std::sync::Arc;

    let Sizes { sequences, heads, rows, keys } = sizes;
    let number = |choose: &mut Choices<'_>| match choose.below(4) {
        2 => Per::head(choose.list(heads, |choose| choose.size(20))),
        3 => Per::sequence(choose.list(sequences, |choose| choose.size(20))),
        _ => Per::from(choose.size(20)),
    };
    // A table of a billion tokens is within the limits, and only slow.
    let refused_or_small = |size: usize| if size > 1 << 34 { size } else { size.min(1 << 9) };
    let (rows, keys) = (refused_or_small(rows), refused_or_small(keys));
    match choose.below(if depth == 0 { 13 } else { 16 }) {
        0 => Arc::new(masks::Causal),
        1 => Arc::new(masks::SlidingWindow::new(number(choose), number(choose))),
        2 => Arc::new(masks::Chunked::new(number(choose))),
        3 => Arc::new(masks::PrefixLm::new(number(choose))),
        4 => Arc::new(masks::Streaming::new(number(choose), number(choose))),
        5 => Arc::new(masks::Dilated::new(number(choose))),
        6 => Arc::new(masks::KeyRange::new(number(choose), number(choose))),
        7 => {
            let first = choose.below(keys);
            let rest = refused_or_small(choose.near(keys - first));
            Arc::new(masks::Documents::from_lengths(&[first, rest]))
        }
        8 => Arc::new(masks::GlobalTokens::new(&[refused_or_small(choose.size(9))])),
        9 => {
            let parent = |choose: &mut Choices<'_>| choose.one_in(2).then(|| choose.size(4) / 2);
            Arc::new(masks::Tree::new(&choose.list(rows, parent)))
        }
        10 => {
            let width = choose.size(4);
            let grid = [choose.near(keys / width.max(1)), width];
            Arc::new(masks::Neighbourhood::new(grid, [number(choose), number(choose)]))
        }
        11 => {
            let block = [choose.size(20), choose.size(20)];
            Arc::new(masks::BlockList::random([rows, keys], block, choose.float().into(), 0))
        }
        12 => {
            let (steps, bound) = (steps(choose), choose.integer() as i32);
            Arc::new(masks::from_expr(move |at| {
                let (x, n) = expression(&steps, at.q().to_f32(), at);
                n.le(bound) ^ x.lt(0.5)
            }))
        }
        13 => Arc::new(mask(choose, sizes, depth - 1).and(mask(choose, sizes, depth - 1))),
        14 => Arc::new(mask(choose, sizes, depth - 1).or(mask(choose, sizes, depth - 1))),
        _ => Arc::new(mask(choose, sizes, depth - 1).not()),
    }
}

pub fn hints(choose: &mut Choices<'_>, sizes: Sizes) -> Hints {
    (0..choose.below(4)).fold(Hints::new(), |hints, _| match choose.below(8) {
        0 => hints.with_tile(choose.size(70), choose.size(70)),
        1 => hints.with_splits(choose.size(9)),
        2 => hints.with_family(choose.among(&["portable", "portable16", "avx2", ""])),
        3 => hints.with_determinism(),
        4 => hints.with_batch_invariance(),
        5 => hints.with_shared_prefixes(),
        6 => hints.with_shared_memory(choose.edge()),
        _ => {
            let most = [sizes.sequences, sizes.rows, sizes.keys].map(|size| choose.near(size));
            hints.with_capacity(Capacity::new(most[0], most[1], most[2]))
        }
    })
}
