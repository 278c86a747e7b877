//! Axes that may run along a vocabulary. A place on such an axis is a token id, which `--redact` must not show.

use probe_core::dump::Dump;
use probe_core::value::Layout;

/// Any axis of this length is taken for one. A drafter's vocabulary, or a trimmed one, is no table's.
const LONG_AXIS: usize = 1 << 14;
/// A table with fewer rows holds the kinds of tokens, or their like.
const SMALLEST_VOCABULARY: usize = 16;
/// Engines pad a vocabulary to a multiple of one of these, before or after they split it over ranks.
const PADDINGS: [usize; 3] = [1, 64, 128];

/// Whether the tensor may have such an axis. A dump that lists no embedding could have it anywhere.
pub fn may_run_along(dump: &Dump, layout: &Layout) -> bool {
    let tables = dump.ranks.iter().flat_map(|rank| &rank.tables).map(|table| table.rows as usize);
    let mut vocabularies: Vec<usize> = tables.filter(|&rows| rows >= SMALLEST_VOCABULARY).collect();
    vocabularies.sort_unstable();
    vocabularies.dedup();
    let ranks = dump.ranks.len().max(dump.ranks[0].manifest.world_size as usize).min(LONG_AXIS);
    let is_share_of = |length: usize, rows: usize| {
        let sizes = |shards: usize, padding: usize| {
            [rows.next_multiple_of(padding).div_ceil(shards), rows.div_ceil(shards).next_multiple_of(padding)]
        };
        (1..=ranks).any(|shards| PADDINGS.into_iter().any(|padding| sizes(shards, padding).contains(&length)))
    };
    let may_be_one = |&length: &usize| {
        length >= LONG_AXIS || vocabularies.iter().any(|&rows| length.is_multiple_of(rows) || is_share_of(length, rows))
    };
    vocabularies.is_empty() || layout.shape.iter().any(may_be_one)
}
