//! How small a fault the comparison would have caught.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::bounded_attention::as_sketched;
use super::evidence::StepEvidence;
use super::scope::UNRELATED_ROWS;
use super::{JudgedStep, Signal, Status, Term};
use crate::base::median;
use crate::base::place::Place;
use crate::base::tuning::{FLIPPED_TOKEN_ERROR, LOOSE_BOUND, NEAR_MISS, ROW_WISE_LIMIT, STEPS_LOOSE_BY_FLIPS};
use crate::measure::attention::Obstacle;
use crate::measure::step::MeasuredStep;
use crate::semantics::callee::Key;

/// The figures are relative errors that an op would have to make in every row of one step, in its weakest step.
#[derive(Clone, Debug, Serialize)]
pub struct Power {
    /// At the median op.
    pub typical: f32,
    pub weakest: f32,
    pub weakest_at: Place,
    pub limited_by: Term,
    /// At the weakest attention that was not computed again, if there is any.
    pub bounded_attention: Option<f32>,
    /// What attention would have to make in one row of a long prompt, if that row was only sketched.
    pub sketched_attention: Option<f32>,
}

impl Power {
    pub(super) fn of_ranks<'a>(ranks: impl Iterator<Item = &'a Self> + Clone) -> Option<Self> {
        let weakest = ranks.clone().max_by(|a, b| a.weakest.total_cmp(&b.weakest))?;
        let bounded_attention = ranks.clone().filter_map(|rank| rank.bounded_attention).reduce(f32::max);
        let sketched_attention = ranks.clone().filter_map(|rank| rank.sketched_attention).reduce(f32::max);
        Some(Self {
            typical: median(ranks.map(|rank| rank.typical)),
            bounded_attention,
            sketched_attention,
            ..weakest.clone()
        })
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
    /// Its error, if that came near the bound.
    pub near_miss: Option<f32>,
}

/// For each op, how sharply it is judged over the steps.
#[derive(Default)]
pub(super) struct Weakest {
    by_place: FxHashMap<Key, Sharpness>,
    has_met_flips: bool,
    bounded_attention: Option<f32>,
    sketched_attention: Option<f32>,
    /// The first whose error stands out.
    sketched_row: Option<LooseCheck>,
}

struct Sharpness {
    /// These four are of its weakest step.
    catches: f32,
    pair: usize,
    place: Place,
    term: Term,
    in_sharpest_step: f32,
    bounds: Option<Box<Bounds>>,
}

/// The steps in which attention could only be bounded.
#[derive(Default)]
struct Bounds {
    steps: usize,
    /// In these, a gross error would pass even if it lasted.
    loose_steps: usize,
    loose_steps_by_flips: usize,
    first_loose: Option<LooseCheck>,
    /// In this one, a wholly wrong result would pass.
    first_blind: Option<LooseCheck>,
    /// In this one, the bound cannot tell the error from a fault of one step.
    first_near_miss: Option<LooseCheck>,
}

impl Sharpness {
    fn loose_bound(&self) -> Option<&LooseCheck> {
        let bounds = self.bounds.as_ref()?;
        let excused = if bounds.loose_steps_by_flips <= STEPS_LOOSE_BY_FLIPS { bounds.loose_steps_by_flips } else { 0 };
        let is_mostly_loose = 2 * (bounds.loose_steps - excused) > bounds.steps;
        let loose = if is_mostly_loose { bounds.first_loose.as_ref() } else { None };
        bounds.first_near_miss.as_ref().or(bounds.first_blind.as_ref()).or(loose)
    }
}

impl Weakest {
    pub fn add(&mut self, step: &MeasuredStep, evidence: &StepEvidence, judged: &JudgedStep) {
        self.has_met_flips |= evidence.has_flips;
        for result in &step.attention {
            let Some(rows) = evidence.of(step, result.pair).and_then(|it| it.sketched_rows) else { continue };
            self.sketched_attention = Some(rows.catches.max(self.sketched_attention.unwrap_or(0.0)));
            if rows.stands_out.is_some() {
                let (place, obstacle) = (step.place_of(result.pair), Some(Obstacle::SketchedRow));
                self.sketched_row.get_or_insert(LooseCheck {
                    place,
                    catches: rows.catches,
                    obstacle,
                    near_miss: rows.stands_out,
                });
            }
        }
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
            let known = self.by_place.entry(step.place_key(pair)).or_insert_with(|| Sharpness {
                catches,
                pair,
                place: step.place_of(pair),
                term: evidence.term,
                in_sharpest_step: lasting,
                bounds: None,
            });
            if catches > known.catches {
                (known.catches, known.pair, known.place, known.term) =
                    (catches, pair, step.place_of(pair), evidence.term);
            }
            known.in_sharpest_step = known.in_sharpest_step.min(lasting);
            if let Some(obstacle) = obstacle {
                self.bounded_attention = Some(self.bounded_attention.map_or(catches, |known| known.max(catches)));
                let check = |catches: f32| LooseCheck {
                    place: step.place_of(pair),
                    catches,
                    obstacle: Some(obstacle),
                    near_miss: None,
                };
                // A token whose experts have flipped is far off at every op, and so are the keys that it leaves behind.
                let is_by_flips = self.has_met_flips && evidence.worst_given > FLIPPED_TOKEN_ERROR;
                let bounds = known.bounds.get_or_insert_default();
                bounds.steps += 1;
                if lasting > LOOSE_BOUND {
                    bounds.loose_steps += 1;
                    bounds.loose_steps_by_flips += usize::from(is_by_flips);
                    bounds.first_loose.get_or_insert_with(|| check(lasting));
                }
                // A bound may be loose only while no request's error needs it to be.
                let is_spike = assessment.status == Status::Spike && assessment.observed >= as_sketched(NEAR_MISS, 1);
                let near_miss = if is_spike { Some(assessment.observed) } else { evidence.beyond_own_inputs };
                if near_miss.is_some() {
                    bounds.first_near_miss.get_or_insert_with(|| LooseCheck { near_miss, ..check(catches) });
                }
                if evidence.explained >= UNRELATED_ROWS && !is_by_flips {
                    bounds.first_blind.get_or_insert_with(|| check(evidence.explained));
                }
            }
        }
    }

    /// The earliest of those with the largest figure.
    fn worst_by(&self, figure: impl Fn(&Sharpness) -> f32) -> Option<&Sharpness> {
        let order = |it: &Sharpness| (it.place.step, it.pair);
        self.by_place.values().max_by(|a, b| figure(a).total_cmp(&figure(b)).then(order(b).cmp(&order(a))))
    }

    pub fn power(&self) -> Option<Power> {
        let weakest = self.worst_by(|it| it.catches)?;
        Some(Power {
            typical: median(self.by_place.values().map(|it| it.catches)),
            weakest: weakest.catches,
            weakest_at: weakest.place.clone(),
            limited_by: weakest.term,
            bounded_attention: self.bounded_attention,
            sketched_attention: self.sketched_attention,
        })
    }

    /// An op at which a wholly wrong result would pass in every step, and attention that was bounded loosely.
    pub fn loose_checks(&self) -> Vec<LooseCheck> {
        // Zeros show as a gain, so the gross fault that is hardest to see is a result that is unrelated to the right one.
        let blind = self.worst_by(|it| it.in_sharpest_step).filter(|it| it.in_sharpest_step >= UNRELATED_ROWS);
        let blind = blind.map(|it| LooseCheck {
            place: it.place.clone(),
            catches: it.in_sharpest_step,
            obstacle: None,
            near_miss: None,
        });
        let bounded = self.worst_by(|it| it.loose_bound().map_or(0.0, |check| check.catches));
        let bounded = bounded.and_then(Sharpness::loose_bound).cloned();
        blind.into_iter().chain(bounded).chain(self.sketched_row.clone()).collect()
    }
}
