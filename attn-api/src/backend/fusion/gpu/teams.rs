//! Shares a piece's rows among threads and blocks.

use super::ports::Route;
use super::ragged::LEAST_TEAM;
use super::{Form, Room};

/// Rows side by side in a block whose neighbouring threads take neighbouring rows.
const ROWS_ACROSS: usize = 32;
/// Where rows are plenty: the gangs side by side, whose vectors make a line of the cache, and the
/// chunks over which a thread spreads the cost of swapping and joining its sums.
const GANGS_ACROSS: usize = 8;
const GANG_CHUNKS: usize = 16;
/// An elementwise team is halved to spare idle threads only while it stays this large.
const SMALLEST_SPARING_TEAM: usize = 32;
/// Every block of a split row adds up this many partial results, at most.
const MOST_SEGMENTS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(super) struct Teams {
    pub(super) threads: usize,
    /// The threads that share a row: a power of two.
    pub(super) team: usize,
    /// Whether neighbouring threads take neighbouring rows, and not neighbouring chunks.
    pub(super) is_across: bool,
    /// The blocks that share a row, and the chunks of each.
    pub(super) segments: usize,
    pub(super) span: usize,
    /// Whether those blocks hold the row, and wait for each other's results.
    pub(super) waits: bool,
}

impl Form<'_> {
    /// The smallest team that holds a row and still reads whole sectors of memory.
    pub(super) fn holding(&self, chunks: usize) -> usize {
        let least = match self.width {
            _ if self.is_staged => 1,
            1 | 2 => 8,
            // Each thread should still have about three chunks.
            _ => 1 << (chunks / 3).clamp(if self.is_ragged { LEAST_TEAM } else { 2 }, 8).ilog2(),
        };
        chunks.div_ceil(self.held).max(least.min(chunks)).next_power_of_two()
    }

    /// An axis of the rows along which an access is contiguous that is not so along the columns.
    pub(super) fn crossing_axis(&self) -> Option<usize> {
        if self.gang_axis.is_some() {
            return self.gang_axis;
        }
        let job = self.job;
        let scattered = self.ports().filter(|port| self.routes[port.number] == Route::Scattered);
        let strides = scattered.map(|port| &job.access(port.number).strides);
        strides.filter(|strides| strides[strides.len() - 1] > 1).find_map(|strides| {
            (0..job.first_column_axis()).find(|&axis| strides[axis] == 1 && job.shape[axis] > 1)
        })
    }

    /// `most_segments` is what the scratch memory has room for, and rows `are_whole` if no
    /// other piece has a part of them.
    pub(super) fn teams(
        &self,
        [rows, chunks]: [usize; 2],
        room: Room,
        most_segments: usize,
        are_whole: bool,
    ) -> Teams {
        let (usual, largest) = (self.threads[0], self.threads[self.threads.len() - 1]);
        let crosses = self.crossing_axis().is_some();
        let holding = self.holding(chunks);
        if !self.reduces() {
            // In a transposition, a warp should cover a sector's worth of rows and of columns.
            let mut team = holding.min(if crosses { (8 / self.width).max(2) } else { usual });
            // Smaller teams leave fewer threads idle at the end of a row.
            while team > SMALLEST_SPARING_TEAM
                && 4 * chunks.next_multiple_of(team * self.held) > 5 * chunks
            {
                team /= 2;
            }
            let span = team * self.held;
            let segments = chunks.div_ceil(span);
            return Teams { threads: usual, team, is_across: false, segments, span, waits: false };
        }

        let (mut across, mut share) = (ROWS_ACROSS, self.held);
        if self.gang_axis.is_some() && rows >= room.busy_blocks * usual / 2 {
            (across, share) = (GANGS_ACROSS * self.width, GANG_CHUNKS);
        }
        let abreast = if crosses { across.min(rows.next_power_of_two()) } else { 1 };
        let whole = |threads: usize| {
            let fewest = if crosses { chunks.div_ceil(share) } else { holding };
            let team = fewest.next_power_of_two().min(threads / abreast).max(1);
            Teams { threads, team, is_across: crosses, segments: 1, span: chunks, waits: false }
        };
        let mut sizes = self.threads.iter().map(|&threads| whole(threads));
        if let Some(teams) = sizes.find(|teams| teams.team * self.held >= chunks) {
            return teams;
        }
        let teams = whole(usual);
        let (span, most_waiting) = (usual * self.held, room.busy_blocks.min(most_segments));
        if self.waits && are_whole && !crosses && chunks.div_ceil(span) <= most_waiting {
            return Teams { segments: chunks.div_ceil(span), span, waits: true, ..teams };
        }
        let blocks = rows.div_ceil(usual / teams.team);
        if blocks >= room.busy_blocks / 2 {
            // The fewer rows are under way, the likelier a later pass finds its own in the cache.
            return if self.rereads() { whole(largest) } else { teams };
        }
        let wanted = (2 * room.busy_blocks).div_ceil(blocks).min(most_segments).min(MOST_SEGMENTS);
        let span = chunks.div_ceil(wanted.max(1)).next_multiple_of(teams.team * self.held);
        Teams { segments: chunks.div_ceil(span), span, ..teams }
    }
}
