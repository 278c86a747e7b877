//! A scan may hand its norm a row for each head of each token. One head's score may cancel, so the bound on such a row
//! is very loose. A head that has cancelled is small, so a token's heads are also judged together, under a tight bound.

use super::Signal;
use super::allowance::{Allowance, Circumstances};
use super::bounded_attention::beyond_a_scans_inputs;
use super::evidence::Evidence;
use super::limits::Limits;
use super::rank_judge::RankJudge;
use super::reading::{Reading, Readings, StepLimits, standing_out, unusual_requests};
use super::walk::Walk;
use crate::measure::metrics::Metrics;
use crate::measure::rows::{RowError, Rows};
use crate::measure::step::MeasuredStep;

impl RankJudge<'_> {
    /// Adds to the `evidence` of a value whose rows are heads.
    pub(super) fn weigh_heads_by_token(
        &mut self,
        walk: &Walk<'_>,
        pair: usize,
        metrics: &Metrics,
        of_heads: &Circumstances<'_>,
        evidence: &mut Evidence,
    ) {
        let step = walk.step;
        let Some(of_tokens) = by_token(step, metrics) else { return };
        let place = step.place_key(pair).with("by token");
        let circumstances = Circumstances {
            law: of_heads.law.clone(),
            usual_size: self.usual_size(place, &of_tokens),
            growth: self.calibration.growth_at(place),
            has_several_rows_for_each_token: false,
            ..*of_heads
        };
        let mut allowance = Allowance::new(&of_tokens, &circumstances);
        // One head may hold most of a token, and the luck of its score then looks like a gain.
        allowance.rests_on_few_scores = true;
        self.calibration.learn(None, place, 1.0, &circumstances, &allowance);

        let rows = &allowance.rows;
        let count = walk.distinct_rows(rows.len());
        let limits = StepLimits::new(&allowance, count);
        let signals = [Signal::ERROR, Signal::GAIN];
        let readings = Readings::by(limits, |limits| Reading::of_typical_row(rows.iter(), limits, signals));
        evidence.readings = evidence.readings.or(readings);
        evidence.beyond_own_inputs = beyond_a_scans_inputs(step, &allowance);
        let explained = limits.alone.typical();
        evidence.explained = evidence.explained.min(explained);
        evidence.catches = evidence.catches.min(limits.alone.catches());
        evidence.catches_if_lasting = evidence.catches_if_lasting.min(limits.lasting().unwrap_or(explained));
        if step.requests.len() > 1 {
            evidence.requests = unusual_requests(step, &allowance, count);
            if readings.are_unusual() || !evidence.requests.is_empty() {
                let of_one = Limits::new(&allowance, 1);
                evidence.far_off =
                    standing_out(step, rows.iter().map(|row| (row.index, row.observed / of_one.error(row))));
            }
        }
    }
}

/// How many rows each token has, if that is several.
pub(super) fn count(step: &MeasuredStep, metrics: &Metrics) -> Option<usize> {
    let rows = metrics.by_row.errors.len();
    let are_heads = !metrics.by_row.is_by_token && metrics.picture.is_none() && rows == metrics.rows as usize;
    (are_heads && rows > step.tokens && rows.is_multiple_of(step.tokens)).then(|| rows / step.tokens)
}

/// The same value with one row for each token. Padding has none.
fn by_token(step: &MeasuredStep, metrics: &Metrics) -> Option<Metrics> {
    let heads = count(step, metrics)?;
    let mut errors = vec![None; step.tokens];
    for token in step.requests.iter().flat_map(|(_, tokens)| tokens.clone()) {
        errors[token] = joined(&metrics.by_row.errors[token * heads..][..heads]);
    }
    let width = metrics.by_row.width.saturating_mul(heads);
    let mut of_tokens = metrics.clone();
    of_tokens.by_row = Rows { is_by_token: true, width, errors, adapter: Vec::new() };
    Some(of_tokens)
}

/// Each head counts by its size.
fn joined(heads: &[Option<RowError>]) -> Option<RowError> {
    let first = *heads.iter().flatten().next()?;
    let mean = |of: &dyn Fn(&RowError) -> f64| heads.iter().flatten().map(of).sum::<f64>() / heads.len() as f64;
    let square = |value: f32| f64::from(value).powi(2);
    // A head that is zero in the golden run has its error against the target's.
    let weight = |head: &RowError| square(if head.size > 0.0 { head.size } else { head.size_in_target });
    let weighted = |of: &dyn Fn(&RowError) -> f64| mean(&|head| weight(head) * of(head)) / mean(&weight);
    Some(RowError {
        error: weighted(&|head| square(head.error)).sqrt() as f32,
        bulk_error: weighted(&|head| square(head.bulk_error)).sqrt() as f32,
        gain: weighted(&|head| head.gain.into()) as f32,
        size: mean(&|head| square(head.size)).sqrt() as f32,
        size_in_target: mean(&|head| square(head.size_in_target)).sqrt() as f32,
        ..first
    })
}
