//! Which ranks serve the same requests. Those of a data-parallel run serve others, and count their steps apart.

use probe_core::dump::{Dump, Rank};
use probe_core::error::Result;
use probe_core::format::record::RowRun;

use super::listing::{Lister, Listing};

const STEPS_LOOKED_AT: usize = 4;

type Listings = Vec<(u64, Listing)>;

/// For each rank, the number of its replica.
pub fn of_ranks(dump: &Dump, lister: &dyn Lister) -> Result<Vec<usize>> {
    if dump.ranks.len() == 1 {
        return Ok(vec![0]);
    }
    let (mut replicas, mut known) = (Vec::new(), Vec::<Listings>::new());
    for rank in &dump.ranks {
        let steps = rank.steps.iter().copied().take(STEPS_LOOKED_AT).collect();
        let first_steps = lister.listings(&Rank { steps, ..rank.without_weights() })?;
        // A later stage of a pipeline is given no tokens, and serves what the rank before it does.
        let replica = if first_steps.is_empty() && !rank.steps.is_empty() {
            replicas.last().copied()
        } else {
            known.iter().position(|other| serve_the_same(other, &first_steps))
        };
        replicas.push(replica.unwrap_or(known.len()));
        if replica.is_none() {
            known.push(first_steps);
        }
    }
    Ok(replicas)
}

fn serve_the_same(one: &Listings, other: &Listings) -> bool {
    let is_same_run = |(one, other): (&RowRun, &RowRun)| {
        let is_named = one.request.as_ref().is_some_and(|name| !name.is_empty());
        one.request == other.request && (is_named || one.tokens == other.tokens)
    };
    let in_step = |(number, one): &(u64, Listing)| {
        let (_, other) = other.iter().find(|(step, _)| step == number)?;
        Some(one.runs.iter().zip(&other.runs).all(is_same_run))
    };
    // Ranks that began to record far apart have no step to tell by, and replicas mostly begin together.
    !other.is_empty() && one.iter().filter_map(in_step).all(|is_same| is_same)
}

/// In a pipeline, only one rank of the last stage is handed the sampled tokens.
pub fn add_samples(listings: &mut Listings, later_ranks: &[&Rank], lister: &dyn Lister) -> Result<()> {
    for rank in later_ranks.iter().rev() {
        let is_unsampled = |(number, listing): &&mut (u64, Listing)| {
            listing.sampled.is_empty() && listing.is_the_engines && rank.has_step(*number)
        };
        let unsampled: Vec<_> = listings.iter_mut().filter(is_unsampled).collect();
        let numbers: Vec<u64> = unsampled.iter().map(|(number, _)| *number).collect();
        let first_steps = numbers.iter().copied().take(STEPS_LOOKED_AT).collect();
        if lister.samples(rank, first_steps)?.iter().any(|sampled| !sampled.is_empty()) {
            for ((_, listing), sampled) in unsampled.into_iter().zip(lister.samples(rank, numbers)?) {
                listing.sampled = sampled;
            }
            break;
        }
    }
    Ok(())
}
