//! Which ranks serve the same requests. Those of a data-parallel run serve others, and count their steps apart.

use probe_core::dump::{Dump, Mesh, Rank};
use probe_core::error::Result;
use probe_core::format::record::RowRun;
use rustc_hash::{FxHashMap, FxHashSet};

use super::listing::{Lister, Listing};

const STEPS_LOOKED_AT: usize = 4;

type Listings = Vec<(u64, Listing)>;

/// For each rank, the number of its replica.
pub fn of_ranks(dump: &Dump, lister: &dyn Lister) -> Result<Vec<usize>> {
    if dump.ranks.len() == 1 {
        return Ok(vec![0]);
    }
    let meshes: Option<Vec<Mesh>> = dump.ranks.iter().map(|rank| rank.mesh).collect();
    match meshes {
        Some(meshes) if are_of_one_job(&meshes) => Ok(by_meshes(&meshes)),
        _ => by_requests(dump, lister),
    }
}

/// Engines that know nothing of each other may record into one dump, and each says that it is replica 0.
fn are_of_one_job(meshes: &[Mesh]) -> bool {
    let shape = |mesh: &Mesh| [mesh.pipeline.size, mesh.tensor.size, mesh.context.size];
    let place = |mesh: &Mesh| mesh.coordinates().map(|(_, coordinate)| coordinate.index);
    let mut places = FxHashSet::default();
    meshes.iter().all(|mesh| shape(mesh) == shape(&meshes[0]) && places.insert(place(mesh)))
}

/// Replicas are numbered as they come, since a filter may have left some out.
fn by_meshes(meshes: &[Mesh]) -> Vec<usize> {
    let mut numbers = FxHashMap::default();
    let number = |mesh: &Mesh| {
        let next = numbers.len();
        *numbers.entry(mesh.data.index).or_insert(next)
    };
    meshes.iter().map(number).collect()
}

fn by_requests(dump: &Dump, lister: &dyn Lister) -> Result<Vec<usize>> {
    let (mut replicas, mut known) = (Vec::new(), Vec::<Listings>::new());
    for rank in &dump.ranks {
        let steps = rank.steps.iter().copied().take(STEPS_LOOKED_AT).collect();
        let first_steps = lister.listings(&Rank { steps, ..rank.without_weights() })?;
        // A later stage of a pipeline is given no tokens, and serves what the rank before it does.
        let replica = if first_steps.is_empty() && !rank.steps.is_empty() {
            replicas.last().copied()
        } else {
            // A prefill engine and a decode engine give a request the same name, and both hold the same shard.
            let has_its_place = |replica: usize| {
                let mut members = dump.ranks.iter().zip(&replicas).filter(|(_, own)| **own == replica);
                rank.mesh.is_some() && members.any(|(member, _)| member.mesh == rank.mesh)
            };
            (0..known.len()).find(|&replica| serve_the_same(&known[replica], &first_steps) && !has_its_place(replica))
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
        (&one.request, one.first_position) == (&other.request, other.first_position)
            && (is_named || one.tokens == other.tokens)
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

#[cfg(test)]
mod tests {
    use probe_core::dump::Coordinate;

    use super::*;

    fn mesh(replica: u32, shard: u32, shards: u32) -> Mesh {
        let data = Coordinate { index: replica, size: replica + 1 };
        Mesh { data, tensor: Coordinate { index: shard, size: shards }, ..Mesh::default() }
    }

    #[test]
    fn the_meshes_of_one_job_give_its_replicas() {
        let meshes = [mesh(1, 0, 2), mesh(1, 1, 2), mesh(3, 0, 2), mesh(3, 1, 2)];
        assert!(are_of_one_job(&meshes));
        assert_eq!(by_meshes(&meshes), [0, 0, 1, 1]);
    }

    #[test]
    fn the_meshes_of_separate_engines_are_not_used() {
        assert!(!are_of_one_job(&[mesh(0, 0, 1), mesh(0, 0, 1)]));
        assert!(!are_of_one_job(&[mesh(0, 0, 1), mesh(0, 1, 2)]));
    }
}
