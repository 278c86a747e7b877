//! How small a fault the comparison would have caught.

use probe_core::value::Name;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Term;
use super::evidence::RankJudge;
use super::statuses::place_of;
use crate::base::median;
use crate::base::place::Place;

/// The figures are relative errors that an op would have to make in every row and step.
#[derive(Clone, Debug, Serialize)]
pub struct Power {
    /// At the median op.
    pub typical: f32,
    pub weakest: f32,
    pub weakest_at: Place,
    pub limited_by: Term,
}

impl Power {
    /// The name of the weakest place.
    pub(crate) fn place(&self) -> &Name {
        self.weakest_at.module.as_ref().filter(|module| !module.is_empty()).unwrap_or(&self.weakest_at.op)
    }

    pub(super) fn of_ranks<'a>(ranks: impl Iterator<Item = &'a Self> + Clone) -> Option<Self> {
        let weakest = ranks.clone().max_by(|a, b| a.weakest.total_cmp(&b.weakest))?;
        Some(Self { typical: median(ranks.map(|rank| rank.typical)), ..weakest.clone() })
    }
}

/// An op counts with the step in which it is judged most sharply.
pub(super) fn of(judge: &RankJudge<'_>) -> Option<Power> {
    let mut sharpest = FxHashMap::default();
    for (index, (step, evidence)) in judge.rank.steps.iter().zip(&judge.evidence).enumerate() {
        for (&pair, evidence) in &evidence.floats {
            let assessment = &judge.rank.judged[index].assessments[pair];
            if assessment.limit == 0.0 && assessment.status != super::Status::Identical {
                continue;
            }
            let catches =
                if assessment.signal == super::Signal::THRESHOLD { assessment.limit } else { evidence.catches };
            let here = (catches, index, pair, evidence.term);
            let best = sharpest.entry(place_of(step, pair)).or_insert(here);
            if catches < best.0 {
                *best = here;
            }
        }
    }
    let by_weakness = |a: &&(f32, usize, usize, Term), b: &&(f32, usize, usize, Term)| {
        a.0.total_cmp(&b.0).then((b.1, b.2).cmp(&(a.1, a.2)))
    };
    let &(weakest, index, pair, limited_by) = sharpest.values().max_by(by_weakness)?;
    Some(Power {
        typical: median(sharpest.values().map(|&(catches, ..)| catches)),
        weakest,
        weakest_at: judge.rank.steps[index].place_of(pair),
        limited_by,
    })
}
