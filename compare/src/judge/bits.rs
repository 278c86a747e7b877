//! The first value whose bits differ. All before it are equal, so the op that made it had equal inputs.

use super::{Finding, JudgedRank, Kind, Status};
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

/// With `is_finding`, it becomes one unless it is one already.
pub(super) fn mark_first_difference(rank: &mut JudgedRank, is_finding: bool) {
    rank.first_difference = rank.steps.iter().enumerate().find_map(|(index, step)| Some((index, first_in(step)?)));
    let Some((index, pair)) = rank.first_difference.filter(|_| is_finding) else { return };
    let (step, judged) = (&rank.steps[index], &mut rank.judged[index]);
    if !matches!(judged.assessments[pair].status, Status::Made(_)) {
        let owner = step.owner_of(pair);
        let kind = if owner.is_some() { Kind::Bits } else { Kind::Input };
        judged.assessments[pair].status = Status::Made(kind);
        judged.assessments[pair].limit = 0.0;
        let finding =
            Finding { kind, call: step.pairs[pair].call, owner, pair: Some(pair), weight: None, reaches: None };
        let place = judged.findings.partition_point(|earlier| earlier.pair.is_some_and(|earlier| earlier < pair));
        judged.findings.insert(place, finding);
    }
}

/// Over all ranks. In a pipeline, what a stage is handed comes after the stage that made it.
pub(crate) fn first_difference(ranks: &[JudgedRank]) -> Option<Place> {
    let firsts = ranks.iter().filter_map(|rank| {
        let (index, pair) = rank.first_difference?;
        Some((&rank.steps[index], pair))
    });
    let (step, pair) = firsts.min_by_key(|&(step, pair)| (step.step, step.owner_of(pair).is_none(), pair))?;
    Some(step.place_of(pair))
}
