//! What is counted over all of a rank's steps, as each is judged.

use std::collections::{BTreeMap, BTreeSet};

use probe_core::format::record::CallKind;
use probe_core::value::Name;

use super::coverage::Counts;
use super::doubts::results;
use super::spikes::Spikes;
use super::{JudgedStep, Signal, Status};
use crate::align::Skip;
use crate::base::place::Place;
use crate::base::precision::Precision;
use crate::base::tuning::MOST_ROWS_COUNTED;
use crate::measure::impact::StepImpact;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::semantics::kinds;

#[derive(Default)]
pub struct Tally {
    /// These two are in ascending order.
    pub steps: Vec<u64>,
    pub steps_with_findings: Vec<u64>,
    /// These two are by the target's requests: those that were judged, and those in which a finding shows.
    pub(super) requests: BTreeSet<u32>,
    pub(super) wrong_requests: BTreeSet<u32>,
    /// The tensors that were not compared.
    pub skipped: BTreeMap<Skip, u64>,
    pub(crate) counts: Counts,
    /// These two are of the values that were held against a limit.
    pub(crate) peak: Option<Peak>,
    pub(crate) precision: Option<Precision>,
    pub(crate) spikes: Spikes,
    /// Before the first finding: the tokens' choices, and those of them that flipped at a near-tie.
    pub(crate) choices: usize,
    pub(crate) flips: usize,
    /// With the place of each step's logits.
    pub(crate) impacts: Vec<(Place, StepImpact)>,
    /// For each op and slot that gives a result: its typical row's error in each step, and what that counts for.
    pub(super) results: BTreeMap<(Name, Name), Vec<(f32, u32)>>,
}

pub struct Peak {
    pub error: f32,
    pub op: Name,
    pub is_by_threshold: bool,
}

impl Tally {
    pub(super) fn add(&mut self, step: &MeasuredStep, judged: &JudgedStep) {
        self.counts.add(step, judged);
        self.impacts.extend(step.impact.as_ref().map(|impact| (step.place_of(impact.pair), impact.clone())));
        self.add_pairs(step, judged);
        self.add_results(step, judged);
        self.spikes.add(step, judged);
        self.requests.extend(step.requests.iter().map(|(request, _)| request));
        self.wrong_requests.extend(&judged.wrong_requests);
        self.steps.push(step.step);
        self.steps_with_findings.extend((!judged.findings.is_empty()).then_some(step.step));
    }

    fn add_pairs(&mut self, step: &MeasuredStep, judged: &JudgedStep) {
        for (pair, assessment) in judged.assessments.iter().enumerate() {
            if let (Status::Skipped(why), true) = (assessment.status, step.pairs[pair].is_tensor) {
                *self.skipped.entry(why).or_default() += 1;
            }
            let is_a_cast = step.pairs[pair].kind == kinds::Kind::StoredWeight && assessment.status == Status::Rounding;
            let has_a_limit = assessment.limit > 0.0 || is_a_cast;
            if has_a_limit {
                self.precision = self.precision.max(Some(assessment.precision));
            }
            let Some(metrics) = step.difference(pair).metrics() else { continue };
            let error = metrics.signals.error;
            if has_a_limit && self.peak.as_ref().is_none_or(|peak| error > peak.error) {
                let is_by_threshold = assessment.signal == Signal::THRESHOLD;
                self.peak = Some(Peak { error, op: step.call_of(pair).label().clone(), is_by_threshold });
            }
            let is_before_findings =
                self.steps_with_findings.is_empty() && judged.findings.first().is_none_or(|it| it.pair > Some(pair));
            if let Some(choice) = metrics.choice.as_ref().filter(|_| is_before_findings && step.original(pair) == pair)
            {
                self.choices += choice.replaced.iter().flatten().count();
                self.flips += if assessment.status == Status::Rounding { choice.flipped() } else { 0 };
            }
        }
    }

    fn add_results(&mut self, step: &MeasuredStep, judged: &JudgedStep) {
        for pair in results(step).flatten().filter(|&pair| step.call_of(pair).kind == CallKind::Module) {
            let assessment = &judged.assessments[pair];
            if let Difference::Floats(metrics) = step.difference(pair)
                && assessment.limit > 0.0
                && assessment.signal != Signal::THRESHOLD
            {
                let place = (step.call_of(pair).label().clone(), step.pairs[pair].slot.clone());
                let weight = metrics.rows.clamp(1, MOST_ROWS_COUNTED);
                self.results.entry(place).or_default().push((metrics.signals.median, weight));
            }
        }
    }
}
