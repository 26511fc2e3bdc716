//! Sizes for `tiled.wgsl` and `decode.wgsl`, whose heads explain the names.

use super::{CORE, Demand, Loop, SUBGROUP, Shape};
use crate::capabilities::Capabilities;

/// The most rows that are still faster streamed than tiled.
const DECODE_ROWS: usize = 8;

/// A workgroup as teams of threads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Teams {
    pub(crate) count: usize,
    pub(crate) members: usize,
    /// The narrowest subgroup, in the family that has them.
    pub(crate) width: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiled {
    pub(crate) row_quads: usize,
    pub(crate) member_keys: usize,
    pub(crate) member_quads: usize,
    pub(crate) chunk_quads: usize,
    pub(crate) chunk_columns: usize,
}

pub(super) fn shapes(device: &Capabilities, demand: Demand, width: Option<usize>) -> Vec<Shape> {
    let mut shapes = Vec::new();
    if demand.rows <= DECODE_ROWS {
        let size = demand.head_size.max(demand.value_size);
        let members = size.div_ceil(8).next_power_of_two().clamp(8, 32);
        let row_quads = demand.rows.div_ceil(4).max(1);
        // With no shuffles, more keys share the barriers of a reduction.
        let team_keys = if width.is_none() && row_quads == 1 && size <= 256 { 4 } else { 2 };
        shapes.push(match device.is_software() {
            true => Teams { count: 4, members, width }.decode(demand, 1, 1),
            false => {
                Teams { count: 128 / members, members, width }.decode(demand, row_quads, team_keys)
            }
        });
    }

    // Four rows a thread measured faster than eight, which leave room for too few threads.
    let tile =
        Tiled { row_quads: 1, member_keys: 8, member_quads: 2, chunk_quads: 4, chunk_columns: 1 };
    let wide = Teams { count: 8, members: 16, width };
    let narrow = Teams { count: 16, members: 8, width }.tiled(Tiled { chunk_columns: 2, ..tile });
    let least = wide.tiled(Tiled { member_keys: 2, member_quads: 1, ..tile });
    shapes.extend(match (device.is_software(), demand.value_size <= 64 && demand.rows > 32) {
        (true, _) => [least, narrow, wide.tiled(tile)],
        (false, true) => [narrow, wide.tiled(tile), least],
        (false, false) => [wide.tiled(tile), narrow, least],
    });
    shapes
}

impl Teams {
    pub(crate) fn tiled(self, tile: Tiled) -> Shape {
        let Tiled { row_quads, member_keys, member_quads, chunk_quads, chunk_columns } = tile;
        let threads = self.count * self.members;
        let (rows, keys) = (4 * row_quads * self.count, member_keys * self.members);
        let (chunk_keys, slice_quads) = (chunk_columns * self.members, member_quads * self.members);
        let first_product = chunk_quads * (rows + keys + 2);
        let second_product = chunk_keys * (slice_quads + rows / 4 + 2);
        let shape = Shape {
            family: CORE,
            main_loop: Loop::Tiled,
            rows,
            keys,
            threads,
            piece: 4,
            feature_step: 4 * chunk_quads,
            slice: 4 * slice_quads,
            shared_memory: 16 * first_product.max(second_product),
            is_compact: false,
            sizes: vec![
                ("ROW_QUADS", row_quads),
                ("MEMBER_KEYS", member_keys),
                ("MEMBER_QUADS", member_quads),
                ("CHUNK_QUADS", chunk_quads),
                ("CHUNK_COLUMNS", chunk_columns),
                ("Q_FETCHES", (rows * chunk_quads).div_ceil(threads)),
                ("K_FETCHES", keys * chunk_quads / threads),
                ("V_FETCHES", chunk_keys * slice_quads / threads),
            ],
            flags: Vec::new(),
        };
        self.with_reductions(shape, row_quads)
    }

    pub(crate) fn decode(self, demand: Demand, row_quads: usize, team_keys: usize) -> Shape {
        let piece = demand.widest_piece();
        let span = self.members * piece;
        let fetches = demand.head_size.max(demand.value_size).div_ceil(span).next_power_of_two();
        let shape = Shape {
            family: CORE,
            main_loop: Loop::Decode,
            rows: 4 * row_quads,
            keys: team_keys * self.count,
            threads: self.count * self.members,
            piece,
            feature_step: fetches * span,
            slice: fetches * span,
            shared_memory: 4 * self.count * fetches * span,
            is_compact: false,
            sizes: vec![
                ("ROW_QUADS", row_quads),
                ("TEAM_KEYS", team_keys),
                ("K_FETCHES", fetches),
                ("V_FETCHES", fetches),
            ],
            flags: Vec::new(),
        };
        self.with_reductions(shape, row_quads * team_keys)
    }

    /// Adds what `team.wgsl` needs to reduce `slots` quads at once.
    fn with_reductions(self, mut shape: Shape, slots: usize) -> Shape {
        let pairs_teams = shape.main_loop == Loop::Tiled;
        let reach = self.width.map_or(1, |width| if pairs_teams { width / 2 } else { width });
        let shuffled = reach.clamp(1, self.members);
        let parts = self.members / shuffled;
        shape.family = if self.width.is_some() { SUBGROUP } else { CORE };
        shape.shared_memory = shape.shared_memory.max(16 * slots * parts * (self.count + 1));
        shape.sizes.extend([
            ("TEAM", self.members),
            ("SHUFFLES", shuffled.ilog2() as usize),
            ("STAGE_QUADS", shape.shared_memory / 16),
        ]);
        shape.flags.extend([
            ("USES_SUBGROUPS", self.width.is_some()),
            ("PAIRS_TEAMS", pairs_teams),
            ("TEAM_USES_STAGE", parts > 1),
        ]);
        shape
    }
}
