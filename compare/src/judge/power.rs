//! How small a fault the comparison would have caught.

use probe_core::value::Name;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::evidence::StepEvidence;
use super::statuses::place_of;
use super::{JudgedStep, Signal, Status, Term};
use crate::base::median;
use crate::base::place::Place;
use crate::measure::step::MeasuredStep;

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

/// For each op, the step in which it is judged most sharply.
#[derive(Default)]
pub(super) struct Sharpest(FxHashMap<u64, Sharpness>);

struct Sharpness {
    catches: f32,
    pair: usize,
    place: Place,
    term: Term,
}

impl Sharpest {
    pub fn add(&mut self, step: &MeasuredStep, evidence: &StepEvidence, judged: &JudgedStep) {
        for (&pair, evidence) in &evidence.floats {
            let assessment = &judged.assessments[pair];
            if assessment.limit == 0.0 && assessment.status != Status::Identical {
                continue;
            }
            let catches = if assessment.signal == Signal::THRESHOLD { assessment.limit } else { evidence.catches };
            let key = place_of(step, pair);
            if self.0.get(&key).is_none_or(|best| catches < best.catches) {
                self.0.insert(key, Sharpness { catches, pair, place: step.place_of(pair), term: evidence.term });
            }
        }
    }

    pub fn power(&self) -> Option<Power> {
        let order = |it: &Sharpness| (it.place.step, it.pair);
        let weakest = self.0.values().max_by(|a, b| a.catches.total_cmp(&b.catches).then(order(b).cmp(&order(a))))?;
        Some(Power {
            typical: median(self.0.values().map(|it| it.catches)),
            weakest: weakest.catches,
            weakest_at: weakest.place.clone(),
            limited_by: weakest.term,
        })
    }
}
