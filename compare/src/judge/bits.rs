//! The first value whose bits differ. All before it are equal, so the op that made it had equal inputs.

use super::{Finding, JudgedRank, JudgedStep, Kind, Status};
use crate::base::place::Place;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;

pub(super) fn first_in(step: &MeasuredStep) -> Option<usize> {
    (0..step.pairs.len()).find(|&pair| match step.difference(pair) {
        Difference::Floats(metrics) | Difference::Integers(metrics) => {
            let is_by_hash = metrics.elements.is_none() && step.pairs[pair].has_other_hash;
            is_by_hash || metrics.shows_other_bits() || metrics.relative_l2 > 0.0 || metrics.special_mismatches > 0
        }
        Difference::Checksum | Difference::Unmeasured => true,
        _ => false,
    })
}

pub(super) struct FirstDifference {
    place: Place,
    /// In a pipeline, what a stage is handed comes after the stage that made it.
    order: (u64, bool, usize),
}

/// With `is_finding`, it becomes one unless it is one already.
pub(super) fn mark(step: &MeasuredStep, judged: &mut JudgedStep, is_finding: bool) -> Option<FirstDifference> {
    let pair = first_in(step)?;
    let owner = step.owner_of(pair);
    if is_finding && !matches!(judged.assessments[pair].status, Status::Made(_)) {
        let kind = if owner.is_some() { Kind::Bits } else { Kind::Input };
        judged.assessments[pair].status = Status::Made(kind);
        judged.assessments[pair].limit = 0.0;
        let finding =
            Finding { kind, call: step.pairs[pair].call, owner, pair: Some(pair), weight: None, reaches: None };
        let place = judged.findings.partition_point(|earlier| earlier.pair.is_some_and(|earlier| earlier < pair));
        judged.findings.insert(place, finding);
    }
    Some(FirstDifference { place: step.place_of(pair), order: (step.step, owner.is_none(), pair) })
}

/// Over all ranks.
pub(crate) fn first_difference(ranks: &[JudgedRank]) -> Option<Place> {
    let firsts = ranks.iter().filter_map(|rank| rank.first_difference.as_ref());
    Some(firsts.min_by_key(|first| first.order)?.place.clone())
}
