//! How small a fault the comparison would have caught.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::evidence::StepEvidence;
use super::scope::UNRELATED_ROWS;
use super::statuses::place_of;
use super::{JudgedStep, Signal, Status, Term};
use crate::base::median;
use crate::base::place::Place;
use crate::base::tuning::{LOOSE_BOUND, ROW_WISE_LIMIT};
use crate::measure::attention::Obstacle;
use crate::measure::step::MeasuredStep;

/// The figures are relative errors that an op would have to make in every row of one step, in its weakest step.
#[derive(Clone, Debug, Serialize)]
pub struct Power {
    /// At the median op.
    pub typical: f32,
    pub weakest: f32,
    pub weakest_at: Place,
    pub limited_by: Term,
}

impl Power {
    pub(super) fn of_ranks<'a>(ranks: impl Iterator<Item = &'a Self> + Clone) -> Option<Self> {
        let weakest = ranks.clone().max_by(|a, b| a.weakest.total_cmp(&b.weakest))?;
        Some(Self { typical: median(ranks.map(|rank| rank.typical)), ..weakest.clone() })
    }
}

/// A place at which a fault could hide, so that there can be no match.
#[derive(Clone, Debug)]
pub struct LooseCheck {
    pub place: Place,
    /// The smallest error that would have shown.
    pub catches: f32,
    /// For attention that could only be bounded: why.
    pub obstacle: Option<Obstacle>,
}

/// For each op, how sharply it is judged over the steps.
#[derive(Default)]
pub(super) struct Weakest(FxHashMap<u64, Sharpness>);

struct Sharpness {
    /// These four are of its weakest step.
    catches: f32,
    pair: usize,
    place: Place,
    term: Term,
    in_sharpest_step: f32,
    /// Where it is attention that could only be bounded: in how many steps, and in how many of those loosely.
    bounded_steps: u32,
    loose_steps: u32,
    loosest_bound: Option<Box<LooseCheck>>,
}

impl Weakest {
    pub fn add(&mut self, step: &MeasuredStep, evidence: &StepEvidence, judged: &JudgedStep) {
        for (&pair, evidence) in &evidence.floats {
            let assessment = &judged.assessments[pair];
            if assessment.limit == 0.0 && assessment.status != Status::Identical {
                continue;
            }
            let (catches, lasting, obstacle) = match assessment.status {
                // Any limit would do for a value that has no error at all.
                Status::Identical => {
                    let rounding = evidence.catches.min(ROW_WISE_LIMIT * evidence.precision.rounding() as f32);
                    (rounding, rounding, None)
                }
                _ if assessment.signal == Signal::THRESHOLD => (assessment.limit, assessment.limit, None),
                _ => (evidence.catches, evidence.catches_if_lasting, evidence.obstacle),
            };
            let known = self.0.entry(place_of(step, pair)).or_insert_with(|| Sharpness {
                catches,
                pair,
                place: step.place_of(pair),
                term: evidence.term,
                in_sharpest_step: lasting,
                bounded_steps: 0,
                loose_steps: 0,
                loosest_bound: None,
            });
            if catches > known.catches {
                (known.catches, known.pair, known.place, known.term) = (catches, pair, step.place_of(pair), evidence.term);
            }
            known.in_sharpest_step = known.in_sharpest_step.min(lasting);
            known.bounded_steps += u32::from(obstacle.is_some());
            if obstacle.is_some() && lasting > LOOSE_BOUND {
                known.loose_steps += 1;
                if known.loosest_bound.as_ref().is_none_or(|loosest| lasting > loosest.catches) {
                    known.loosest_bound = Some(Box::new(LooseCheck { place: step.place_of(pair), catches: lasting, obstacle }));
                }
            }
        }
    }

    /// The earliest of those with the largest figure.
    fn worst_by(&self, figure: impl Fn(&Sharpness) -> f32) -> Option<&Sharpness> {
        let order = |it: &Sharpness| (it.place.step, it.pair);
        self.0.values().max_by(|a, b| figure(a).total_cmp(&figure(b)).then(order(b).cmp(&order(a))))
    }

    pub fn power(&self) -> Option<Power> {
        let weakest = self.worst_by(|it| it.catches)?;
        Some(Power {
            typical: median(self.0.values().map(|it| it.catches)),
            weakest: weakest.catches,
            weakest_at: weakest.place.clone(),
            limited_by: weakest.term,
        })
    }

    /// An op at which a wholly wrong result would pass in every step, and attention that was bounded loosely.
    pub fn loose_checks(&self) -> Vec<LooseCheck> {
        // Zeros show as a gain, so the gross fault that is hardest to see is a result that is unrelated to the right one.
        let blind = self.worst_by(|it| it.in_sharpest_step).filter(|it| it.in_sharpest_step >= UNRELATED_ROWS);
        let blind = blind.map(|it| LooseCheck { place: it.place.clone(), catches: it.in_sharpest_step, obstacle: None });
        let loosest = |it: &Sharpness| it.loosest_bound.as_ref().map_or(0.0, |bound| bound.catches);
        let bounded = self.worst_by(loosest).and_then(|it| it.loosest_bound.as_deref().cloned());
        blind.into_iter().chain(bounded).collect()
    }
}
