//! The way of a NaN or an infinity: from its birth, out through the modules around it and across the ranks.

use probe_core::dump::{Rank, Side, Step};

use super::{Evidence, Hop};
use crate::diagnose::check::non_finite::{Sighting, Special, sightings};

/// A clause on the birth, and the hops from it on. `steps` are one step of each rank.
pub fn follow(steps: &[(&Rank, Step)], wanted: Special, redact: bool) -> Option<(String, Vec<Hop>)> {
    let mut carriers: Vec<_> = steps.iter().map(|(rank, step)| (*rank, step, sightings(step, wanted))).collect();
    carriers.retain(|(.., found)| !found.is_empty());
    carriers.sort_by_key(|(_, step, found)| (found[0].is_received(step), found[0].position));
    let (rank, step, found) = carriers.first()?;
    let hop = |rank: &Rank, step: &Step, sighting: &Sighting<'_>, evidence| Hop {
        spot: sighting.spot(rank, step),
        value: sighting.contents(),
        evidence,
        reinterpreted: false,
    };
    let mut path = vec![hop(rank, step, &found[0], None)];
    let collective = |step: &Step, sighting: &Sighting<'_>| step.calls[sighting.call].site.collective.clone();
    let around: Vec<usize> = step.lineage(found[0].call).skip(1).collect();
    let mut has_crossed = false;
    for sighting in found[1..].iter().filter(|sighting| sighting.side == Side::Outputs) {
        let crossing = collective(step, sighting).filter(|_| !has_crossed);
        let is_news = path.last().is_some_and(|last| last.spot.place.op != *step.calls[sighting.call].site.label());
        if is_news && (crossing.is_some() || around.contains(&sighting.call)) {
            path.push(hop(rank, step, sighting, Some(Evidence::DataFlow)));
        }
        for (other, other_step, theirs) in carriers[1..].iter().filter(|_| crossing.is_some()) {
            if collective(other_step, &theirs[0]) == crossing {
                path.push(hop(other, other_step, &theirs[0], Some(Evidence::Collective)));
                has_crossed = true;
            }
        }
    }
    Some((found[0].birth(rank, step, redact), path))
}
