//! Holds each value of a step against what went into it. What this leaves is small, so the step's rows can then go.

use std::sync::Arc;

use std::ops::Range;

use probe_core::dump::Phase;
use rustc_hash::FxHashMap;

use super::allowance::{Allowance, Circumstances, Grounds, Law, Term};
use super::bounded_attention::{beyond_own_inputs, leave_room_for_luck};
use super::flips::Flips;
use super::limits::Limits;
use super::lone_rows::Growths;
use super::pool::{Direction, Effect};
use super::rank_judge::RankJudge;
use super::reading::{Reading, Readings, RequestReadings, StepLimits, standing_out, unusual_requests};
use super::recomputed::Recomputed;
use super::sketched::SketchedRows;
use super::walk::Walk;
use super::weights::Owned;
use super::{Signal, classes, near_misses, regions, sum};
use crate::base::median;
use crate::base::precision::Precision;
use crate::base::tuning::{ENOUGH_ROWS, ROWS_OF_A_GRADIENT, SAME_TIMESTEP};
use crate::measure::attention::Obstacle;
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::step::MeasuredStep;
use crate::semantics::callee::{Address, Key};
use crate::semantics::kinds::Kind;

/// What one float value shows.
#[derive(Clone)]
pub(super) struct Evidence {
    pub readings: Readings,
    /// The requests whose own rows are over a limit, or would be if that were repeated.
    pub requests: Vec<RequestReadings>,
    /// If anything is unusual: the requests whose rows stand out. Empty if the rows do not tell requests apart.
    pub far_off: Vec<u32>,
    /// The requests whose last row comes near to its limit, each with that row's error.
    pub near_misses: Vec<(u32, f32)>,
    /// Of a product, a norm or bounded attention, with a row for each token.
    pub growths: Option<Growths>,
    pub explained: f32,
    /// The smallest error in every row of this step that would be over the limit.
    pub catches: f32,
    /// The same if the next steps showed it too.
    pub catches_if_lasting: f32,
    /// What mostly sets those two.
    pub term: Term,
    /// The largest error of a row that may have gone into it.
    pub worst_given: f32,
    /// What the op is expected to add to the error that it is given.
    pub own_error: f32,
    /// For attention that could only be bounded: why.
    pub obstacle: Option<Obstacle>,
    /// For that too: a large error that its rows' own inputs do not explain.
    pub beyond_own_inputs: Option<f32>,
    pub sketched_rows: Option<SketchedRows>,
    pub precision: Precision,
    pub downcast_to: Option<Precision>,
    pub grounds: Option<Grounds>,
}

#[derive(Default)]
pub(super) struct StepEvidence {
    /// These two are by pair, for the first of each that holds the same bytes, and for each result of attention.
    pub floats: FxHashMap<usize, Evidence>,
    pub flips: FxHashMap<usize, Flips>,
    /// By call: it was paired on a guess, and its inputs show that the guess was wrong.
    pub is_mispaired: Vec<bool>,
    /// By call: it was handed floats that could not be lined up.
    pub has_unseen_inputs: Vec<bool>,
    pub weights: Arc<FxHashMap<Address, Owned>>,
    /// Each with its pair.
    pub effects: Vec<(usize, Effect)>,
    /// The same for steps that were given the same tokens.
    pub tokens: Option<Key>,
    /// Some token chose other experts or keys.
    pub has_flips: bool,
}

fn rows_to_judge_by(walk: &Walk<'_>, pair: usize, metrics: &Metrics, allowance: &Allowance) -> usize {
    match () {
        _ if metrics.basis == Basis::Statistics => usize::MAX,
        _ if walk.step.pairs[pair].gradient_of.is_some() => ROWS_OF_A_GRADIENT,
        // Two heads may share their q and k, and then cancel together.
        _ if allowance.rests_on_few_scores && walk.step.attention_at(pair).is_some() => {
            allowance.rows.len().div_ceil(2)
        }
        _ if metrics.by_row.is_by_token => walk.distinct_rows(allowance.rows.len()),
        _ => allowance.rows.len(),
    }
}

/// The signed evidence in a value that an op of the forward pass has made.
fn effects(walk: &Walk<'_>, pair: usize, metrics: &Metrics, allowance: &Allowance) -> impl Iterator<Item = Effect> {
    let step = walk.step;
    let is_computed = step.owner_of(pair).is_some() && step.call_of(pair).phase == Phase::Forward;
    let has_rows = metrics.by_row.is_by_token && metrics.basis != Basis::Statistics && !metrics.is_identical();
    let directions = [Some(Direction::Gain), (!metrics.by_row.adapter.is_empty()).then_some(Direction::Adapter)];
    let directions = if is_computed && has_rows { directions } else { [None; 2] };
    let rows = rows_to_judge_by(walk, pair, metrics, allowance);
    directions.into_iter().flatten().filter_map(move |direction| Effect::of(direction, allowance, rows))
}

impl Evidence {
    fn of(walk: &Walk<'_>, pair: usize, metrics: &Metrics, allowance: &Allowance, precision: Precision) -> Self {
        let step = walk.step;
        let count = rows_to_judge_by(walk, pair, metrics, allowance);
        let (limits, of_one_row) = (StepLimits::new(allowance, count), Limits::new(allowance, 1));
        let (mut readings, explained) = (Readings::of_value(metrics, limits), limits.alone.typical());
        readings.alone = regions::or_of_the_whole(metrics, allowance, readings.alone);
        if let Some(of_classes) = classes::gain(step, pair, allowance) {
            readings.alone = readings.alone.or(of_classes);
        }
        let is_by_request = step.requests.len() > 1 && step.has_a_row_for_each_token(metrics);
        let requests = if is_by_request { unusual_requests(step, allowance, count) } else { Vec::new() };
        let has_suspects = is_by_request && (readings.are_unusual() || !requests.is_empty());
        let excesses = allowance.rows.iter().map(|row| (row.index, row.observed / of_one_row.error(row)));
        let can_miss_nearly = allowance.is_row_wise && step.has_a_row_for_each_token(metrics);
        Self {
            readings,
            near_misses: if can_miss_nearly {
                near_misses::in_last_rows(step, allowance, &of_one_row)
            } else {
                Vec::new()
            },
            growths: can_miss_nearly.then(|| Growths::of_product_or_norm(allowance)),
            requests,
            far_off: if has_suspects { standing_out(step, excesses) } else { Vec::new() },
            explained,
            catches: limits.alone.catches(),
            catches_if_lasting: limits.lasting().unwrap_or(explained),
            term: allowance.term,
            worst_given: allowance.worst_given(),
            own_error: allowance.own_error,
            obstacle: None,
            beyond_own_inputs: None,
            sketched_rows: SketchedRows::of(allowance),
            precision,
            downcast_to: None,
            grounds: None,
        }
    }

    /// The readings that are over a limit, or would be if they were repeated: of all rows, and then of each request.
    pub fn unusual(&self, step: &MeasuredStep) -> impl Iterator<Item = (Option<u32>, Readings)> + '_ {
        let of_all = self.readings.are_unusual().then_some(self.readings);
        // A request that has a step to itself may share the next.
        let of_lone = if let [(request, _)] = step.requests[..] {
            of_all.map(|readings| (Some(request), readings))
        } else {
            None
        };
        let of_requests = self.requests.iter().map(|it| (Some(it.request), it.readings));
        of_all.map(|readings| (None, readings)).into_iter().chain(of_lone).chain(of_requests)
    }
}

impl StepEvidence {
    pub fn of(&self, step: &MeasuredStep, pair: usize) -> Option<&Evidence> {
        self.floats.get(&pair).or_else(|| self.floats.get(&step.original(pair)))
    }
}

impl RankJudge<'_> {
    /// `group` holds the other inputs of the pair's call, or its other outputs.
    pub(super) fn weigh(
        &mut self,
        walk: &mut Walk<'_>,
        pair: usize,
        metrics: &Metrics,
        group: Range<usize>,
        found: &mut StepEvidence,
    ) {
        let (step, place) = (walk.step, walk.step.place_key(pair));
        let usual_size = walk.size_of_terms(pair, metrics.scale).unwrap_or_else(|| self.usual_size(place, metrics));
        walk.usual_sizes.insert(pair, usual_size);
        let downcast_to = self.precision.meet(step, pair, metrics);
        let precisions = self.precisions_at(walk, pair);
        let precision = precisions.floats.max(precisions.quantised.unwrap_or_default());
        let mut circumstances =
            Circumstances { usual_size, ..self.circumstances(walk, pair, metrics, group, precisions) };

        let attention = step.attention_at(pair);
        let obstacle = attention.and_then(|it| it.obstacle);
        let by_sizes = circumstances.amplification;
        let mixes = matches!(circumstances.law, Law::Mixing) && step.call_of(pair).phase == Phase::Forward;
        // What was computed again needs no tight bound, and earlier layers may have had far smaller scores.
        let learns = metrics.picture.is_none() && !attention.is_some_and(|it| it.is_within_step);
        let kernel = (mixes && by_sizes > 1.0 && learns).then(|| step.kernel_key(pair));
        circumstances.amplification =
            kernel.map_or(by_sizes, |kernel| self.calibration.amplification(kernel, by_sizes));
        if step.call_of(pair).phase == Phase::Forward && metrics.basis != Basis::Statistics {
            circumstances.growth = self.calibration.growth_at(place);
        }
        circumstances.is_bounded_attention =
            mixes && attention.is_some_and(|it| it.obstacle.is_some() || it.has_unseen_operands);
        let allowance = Allowance::new(metrics, &circumstances);
        self.calibration.learn(kernel, place, by_sizes, &circumstances, &allowance);

        found.effects.extend(effects(walk, pair, metrics, &allowance).map(|effect| (pair, effect)));
        let grounds = Some(Grounds::of(&circumstances, &allowance));
        let mut evidence =
            Evidence { obstacle, downcast_to, grounds, ..Evidence::of(walk, pair, metrics, &allowance, precision) };
        if let Some(obstacle) = obstacle
            && step.has_a_row_for_each_token(metrics)
        {
            evidence.growths = Some(Growths::of_attention(&allowance, obstacle));
            evidence.beyond_own_inputs = beyond_own_inputs(step, &allowance);
        }
        if obstacle.is_some() {
            self.weigh_heads_by_token(walk, pair, metrics, &circumstances, &mut evidence);
        }
        if obstacle == Some(Obstacle::Summaries) && metrics.basis == Basis::Sketch {
            leave_room_for_luck(&mut evidence.readings);
            evidence.requests.iter_mut().for_each(|request| leave_room_for_luck(&mut request.readings));
        }
        let of_sum = step.pairs[pair].residual.map(|residual| sum::readings(residual, precisions.max_rounding()));
        if let Some(of_sum) = of_sum.filter(|it| it.alone.is_over() && matches!(circumstances.law, Law::Sum(_))) {
            evidence.readings = evidence.readings.or(of_sum);
        }
        if let Some(blend) = &step.pairs[pair].blend {
            evidence.readings = sum::of_blend(blend, precisions.max_rounding()).or(evidence.readings);
            evidence.catches = evidence.catches.min(sum::limit_of_blend(blend, precisions.max_rounding()));
        }
        if step.pairs[pair].kind == Kind::Timestep {
            let error = metrics.relative_l2 as f32;
            let alone = Reading::new(Signal::TIMESTEP, error, error / SAME_TIMESTEP);
            (evidence.readings, evidence.downcast_to) = (Readings { alone, if_repeated: None }, None);
            (evidence.catches, evidence.explained) = (SAME_TIMESTEP, 0.0);
        }
        for (part, metrics) in &metrics.parts {
            let place = place.with(part);
            (circumstances.usual_size, circumstances.growth) =
                (self.usual_size(place, metrics), self.calibration.growth_at(place));
            let allowance = Allowance::new(metrics, &circumstances);
            self.calibration.learn(None, place, by_sizes, &circumstances, &allowance);
            let of_part = Evidence::of(walk, pair, metrics, &allowance, precision);
            evidence.readings = evidence.readings.or(of_part.readings.in_part(*part));
            let in_part = |it: RequestReadings| RequestReadings { readings: it.readings.in_part(*part), ..it };
            evidence.requests.extend(of_part.requests.into_iter().map(in_part));
            evidence.far_off.extend(of_part.far_off);
        }
        evidence.far_off.sort_unstable();
        evidence.far_off.dedup();
        found.floats.insert(pair, evidence);
    }

    /// Adds what computing it again has shown of each result of attention. The bound stays, since it alone would
    /// notice that the golden run does more than the form says.
    pub(super) fn weigh_recomputed(&self, walk: &Walk<'_>, found: &mut StepEvidence) {
        let step = walk.step;
        for result in step.attention.iter().filter(|result| result.obstacle.is_none() || !result.rows.is_empty()) {
            let Some(mut evidence) = found.floats.get(&step.original(result.pair)).cloned() else { continue };
            let recomputed = Recomputed::new(result, self.precisions_at(walk, result.pair).max_rounding());
            if let Some(readings) = recomputed.readings() {
                let is_by_token = !result.is_within_step;
                let requests =
                    if is_by_token && step.requests.len() > 1 { recomputed.unusual_requests(step) } else { Vec::new() };
                if is_by_token && (readings.are_unusual() || !requests.is_empty()) {
                    evidence.far_off = standing_out(step, recomputed.excesses());
                }
                evidence.readings = readings.or(evidence.readings);
                evidence.requests.splice(..0, requests);
                evidence.own_error = evidence.own_error.max(recomputed.own_error());
            }
            if result.obstacle.is_none() && !result.has_unseen_operands && recomputed.catches() < evidence.catches {
                evidence.catches = recomputed.catches();
                evidence.catches_if_lasting = evidence.catches_if_lasting.min(evidence.catches);
                evidence.term = if result.rows.is_empty() { Term::Upstream } else { Term::Rounding };
            }
            if let Some(rows) = &mut evidence.sketched_rows {
                rows.sharpen(recomputed.catches_in_a_sketched_row(), result.sketched.unchecked);
            }
            found.floats.insert(result.pair, evidence);
        }
    }

    /// The median size of its rows, or with few rows that of the same place so far. No fault of the target's moves it.
    pub(super) fn usual_size(&mut self, place: Key, metrics: &Metrics) -> f32 {
        let sizes: Vec<f32> = metrics.by_row.present().map(|row| row.size).filter(|&size| size > 0.0).collect();
        let (count, own) = (sizes.len(), median(sizes));
        if count == 0 {
            return 0.0;
        }
        let (logarithms, rows) = self.sizes.entry(place).or_default();
        *logarithms += count as f64 * f64::from(own).ln();
        *rows += count;
        if count < ENOUGH_ROWS { (*logarithms / *rows as f64).exp() as f32 } else { own }
    }
}
