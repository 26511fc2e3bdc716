//! What a backend does beside attention: appending to a cache, copying pages, and merging results.

mod append;
mod copy;
mod merge;
mod shards;

use super::Checks;

pub(super) fn add(checks: &mut Checks) {
    append::add(checks);
    copy::add(checks);
    merge::add(checks);
    shards::add(checks);
}
