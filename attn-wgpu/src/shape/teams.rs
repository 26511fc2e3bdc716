//! Sizes for `tiles.wgsl` and `decode.wgsl`, whose heads explain the names.

use super::{CORE, Demand, Gives, Loop, SUBGROUP, Shape};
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
    pub(crate) held_quads: usize,
    pub(crate) member_columns: usize,
    pub(crate) member_quads: usize,
    pub(crate) chunk_quads: usize,
    pub(crate) chunk_columns: usize,
}

pub(super) fn shapes(device: &Capabilities, demand: Demand, width: Option<usize>) -> Vec<Shape> {
    let mut shapes = Vec::new();
    let most_rows = if demand.is_latent() { 4 * DECODE_ROWS } else { DECODE_ROWS };
    if demand.gives == Gives::Output && demand.held <= most_rows {
        let size = demand.head_size.max(demand.value_size);
        let members = size.div_ceil(8).next_power_of_two().clamp(8, 32);
        let row_quads = if demand.is_latent() { 1 } else { demand.held.div_ceil(4).max(1) };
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
    let tile = Tiled {
        held_quads: 1,
        member_columns: 8,
        member_quads: 2,
        chunk_quads: 4,
        chunk_columns: 1,
    };
    let wide = Teams { count: 8, members: 16, width };
    let narrow =
        Teams { count: 16, members: 8, width }.tiled(demand, Tiled { chunk_columns: 2, ..tile });
    let least = wide.tiled(demand, Tiled { member_columns: 2, member_quads: 1, ..tile });
    shapes.extend(match (device.is_software(), demand.slices(64) == 1 && demand.held > 32) {
        (true, _) => [least, narrow, wide.tiled(demand, tile)],
        (false, true) => [narrow, wide.tiled(demand, tile), least],
        (false, false) => [wide.tiled(demand, tile), narrow, least],
    });
    shapes
}

impl Teams {
    pub(crate) fn tiled(self, demand: Demand, tile: Tiled) -> Shape {
        let Tiled { held_quads, member_columns, member_quads, chunk_quads, chunk_columns } = tile;
        let threads = self.count * self.members;
        let (held, streamed) = (4 * held_quads * self.count, member_columns * self.members);
        let (chunk_length, slice_quads) =
            (chunk_columns * self.members, member_quads * self.members);
        let for_scores = chunk_quads * (held + streamed + 2);
        let for_sums = chunk_length * (slice_quads + held / 4 + 2);
        let slices = demand.slices(4 * slice_quads);
        let sizes = [demand.head_size, demand.value_size];
        let shape = Shape {
            family: CORE,
            main_loop: Loop::Tiled,
            gives: demand.gives,
            held,
            streamed,
            threads,
            piece: 4,
            reads_whole_pieces: sizes.iter().all(|size| size.is_multiple_of(4 * chunk_quads))
                && demand.summed_sizes().all(|size| size == slices * 4 * slice_quads),
            slices,
            shared_memory: 16 * for_scores.max(for_sums),
            is_compact: false,
            sizes: vec![
                ("HELD_QUADS", held_quads),
                ("MEMBER_COLUMNS", member_columns),
                ("MEMBER_QUADS", member_quads),
                ("CHUNK_QUADS", chunk_quads),
                ("CHUNK_COLUMNS", chunk_columns),
                ("HELD_FETCHES", (held * chunk_quads).div_ceil(threads)),
                ("STREAMED_FETCHES", streamed * chunk_quads / threads),
                ("SLICE_FETCHES", chunk_length * slice_quads / threads),
            ],
            flags: Vec::new(),
        };
        self.with_reductions(shape, held_quads)
    }

    pub(crate) fn decode(self, demand: Demand, row_quads: usize, team_keys: usize) -> Shape {
        let piece = demand.widest_piece();
        let span = self.members * piece;
        let sizes = [demand.head_size, demand.value_size];
        let [k_fetches, v_fetches] = sizes.map(|size| size.div_ceil(span));
        let shape = Shape {
            family: CORE,
            main_loop: Loop::Decode,
            gives: demand.gives,
            held: 4 * row_quads,
            streamed: team_keys * self.count,
            threads: self.count * self.members,
            piece,
            reads_whole_pieces: sizes == [k_fetches * span, v_fetches * span],
            slices: 1,
            shared_memory: 4 * self.count * v_fetches * span,
            is_compact: false,
            sizes: vec![
                ("ROW_QUADS", row_quads),
                ("TEAM_KEYS", team_keys),
                ("K_FETCHES", k_fetches),
                ("V_FETCHES", v_fetches),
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
