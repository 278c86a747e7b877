//! Which call, slot and row of the target goes with which of the golden run.

mod arrange;
pub mod calls;
mod candidates;
pub mod forks;
mod gather;
mod infer;
pub(crate) mod listing;
mod mirror;
mod names;
pub mod padding;
pub mod recipe;
pub mod renames;
mod requests;
pub mod scratch;
pub mod slots;
mod structure;
pub mod tokens;

use probe_core::dump::{Dump, Rank};

use crate::measure::rank_pairs;
use crate::{Result, import};
pub use arrange::{Alignment, Wishes, arrange};
use renames::Renames;

/// The golden run under the target's names. Two step folders of another tool's pair whatever their numbers.
pub fn rename(target: &Dump, mut golden: Dump, renames: &Renames) -> Result<Dump> {
    let lone_step = |dump: &Dump| match dump.ranks[0].manifest.steps[..] {
        [(first, last)] if first == last && import::origin(dump).is_some() => Some(first),
        _ => None,
    };
    let steps = lone_step(target).zip(lone_step(&golden)).filter(|(ours, theirs)| ours != theirs).map(<[u64; 2]>::from);
    if steps.is_some() || !renames.is_empty() {
        let renamed = rank_pairs(target, &golden).into_iter().map(|ranks| renames.apply(ranks, steps));
        for rank in renamed.collect::<Result<Vec<Rank>>>()? {
            let place = golden.ranks.partition_point(|other| other.number() < rank.number());
            golden.ranks[place] = rank;
        }
    }
    Ok(golden)
}
