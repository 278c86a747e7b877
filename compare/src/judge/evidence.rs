//! Holds each value of a step against what went into it. What this leaves is small, so the step's rows can then go.

use std::collections::VecDeque;

use probe_core::dump::{Phase, Rank};
use probe_core::value::Name;
use rustc_hash::FxHashMap;

use super::allowance::{Allowance, Circumstances, Law, Term};
use super::cached::Cached;
use super::flips::Flips;
use super::news::News;
use super::power::Weakest;
use super::precision::RunPrecision;
use super::reading::{Readings, RequestReadings, standing_out, unusual_requests};
use super::recomputed::Recomputed;
use super::scope::Level;
use super::softmax::Calibration;
use super::statuses::{STEPS_POOLED, Statuses, kernel_of, place_of};
use super::walk::Walk;
use super::weights::OwnedWeights;
use super::{JudgedRank, Settings, bits};
use crate::base::precision::Precision;
use crate::base::tuning::{ENOUGH_ROWS, HIDDEN_ROUNDINGS};
use crate::base::{Both, Result, median};
use crate::measure::attention::Obstacle;
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::semantics::roles::Role;

/// What one float value shows.
#[derive(Clone)]
pub(super) struct Evidence {
    pub readings: Readings,
    /// The requests whose own rows are over a limit, or would be if that were repeated.
    pub requests: Vec<RequestReadings>,
    /// If anything is unusual: the requests whose rows stand out. Empty if the rows do not tell requests apart.
    pub far_off: Vec<u32>,
    pub explained: f32,
    /// The smallest error in every row of this step that would be over the limit, and what mostly sets that.
    pub catches: f32,
    pub term: Term,
    /// The same if the next steps showed it too.
    pub catches_if_lasting: f32,
    /// For attention that could only be bounded: why.
    pub obstacle: Option<Obstacle>,
    pub precision: Precision,
    pub downcast_to: Option<Precision>,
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
}

impl Evidence {
    /// The readings that are over a limit, or would be if they were repeated: of all rows, and then of each request.
    pub fn unusual(&self, step: &MeasuredStep) -> impl Iterator<Item = (Option<u32>, Readings)> + '_ {
        let of_all = self.readings.are_unusual().then_some(self.readings);
        // A request that has a step to itself may share the next.
        let of_lone = if let [(request, _)] = step.requests[..] { of_all.map(|readings| (Some(request), readings)) } else { None };
        let of_requests = self.requests.iter().map(|it| (Some(it.request), it.readings));
        of_all.map(|readings| (None, readings)).into_iter().chain(of_lone).chain(of_requests)
    }
}

impl StepEvidence {
    pub fn of(&self, step: &MeasuredStep, pair: usize) -> Option<&Evidence> {
        self.floats.get(&pair).or_else(|| self.floats.get(&step.original(pair)))
    }
}

/// Judges one rank, whose steps it is given in order.
pub struct RankJudge<'a> {
    pub(super) settings: &'a Settings,
    pub(super) rank: JudgedRank,
    /// The latest steps, whose statuses depend on those that follow.
    waiting: VecDeque<(MeasuredStep, StepEvidence)>,
    statuses: Statuses,
    weakest: Weakest,
    news: News,
    pub(super) owned_weights: OwnedWeights,
    pub(super) precision: RunPrecision,
    calibration: Calibration,
    /// By module.
    pub(super) cached: FxHashMap<Name, Cached>,
    /// Of what the outermost calls have given, which the model may be handed again.
    pub(super) given_out: Level,
    /// For each place: the sum of the logarithms of its rows' sizes, and their number.
    sizes: FxHashMap<u64, (f64, usize)>,
}

impl<'a> RankJudge<'a> {
    /// `rank` has no step yet.
    pub fn new(ranks: Both<&Rank>, rank: JudgedRank, settings: &'a Settings) -> Self {
        Self {
            settings,
            precision: RunPrecision::new(ranks, &rank.weights, settings.precision),
            rank,
            waiting: VecDeque::new(),
            statuses: Statuses::default(),
            weakest: Weakest::default(),
            news: News::default(),
            calibration: Calibration::default(),
            owned_weights: OwnedWeights::default(),
            cached: FxHashMap::default(),
            given_out: Level::default(),
            sizes: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, mut step: MeasuredStep) -> Result<()> {
        self.owned_weights.meet(&step, &self.rank.weights, self.settings);
        let mut walk = Walk::new(&step);
        let mut found = StepEvidence::default();
        for group in step.groups() {
            self.weigh_group(&mut walk, group, &mut found);
        }
        self.weigh_recomputed(&walk, &mut found);
        for (call, scope) in step.calls.iter().zip(&walk.scopes) {
            let may_cache = call.has_hidden_input || matches!(call.role, Role::Attention | Role::Convolution);
            if may_cache && call.phase == Phase::Forward {
                let level = scope.before_mixing.unwrap_or_else(|| scope.level());
                self.cached.entry(call.name.clone()).or_default().add(level, step.tokens.max(1));
            }
        }
        self.given_out = self.given_out.max(walk.outside.level());
        found.has_unseen_inputs = walk.scopes.iter().map(|scope| scope.has_unseen_inputs).collect();
        found.is_mispaired = walk.is_mispaired;
        step.forget_rows();
        self.statuses.see(&step, &found);
        self.waiting.push_back((step, found));
        self.settle_all_but(self.statuses.look_ahead())
    }

    fn settle_all_but(&mut self, latest: usize) -> Result<()> {
        while let Some((step, evidence)) = (self.waiting.len() > latest).then(|| self.waiting.pop_front()).flatten() {
            let mut statuses = std::mem::take(&mut self.statuses);
            let mut judged = statuses.assign(self, &step, &evidence);
            self.statuses = statuses;
            self.weakest.add(&step, &evidence, &judged);
            if self.rank.first_difference.is_none() {
                self.rank.first_difference = bits::mark(&step, &mut judged, self.settings.is_exact);
            }
            self.rank.add(step, judged, &mut self.news)?;
        }
        Ok(())
    }

    /// Whether the steps so far hold a finding that the next ones cannot take back.
    pub fn has_finding(&self) -> bool {
        let has_other_bits = || self.waiting.iter().any(|(step, _)| bits::first_in(step).is_some());
        !self.rank.tally.steps_with_findings.is_empty() || (self.settings.is_exact && has_other_bits())
    }

    pub fn finish(mut self) -> Result<JudgedRank> {
        self.settle_all_but(0)?;
        self.rank.power = self.weakest.power();
        self.rank.loose_checks = self.weakest.loose_checks();
        Ok(self.rank)
    }

    /// The inputs of one call, or its outputs. They are weighed side by side: none is upstream of another.
    fn weigh_group(&mut self, walk: &mut Walk<'_>, group: std::ops::Range<usize>, found: &mut StepEvidence) {
        let step = walk.step;
        walk.recall_forward_pass(step.pairs[group.start].call, self.precision.of_floats().rounding() as f32);
        let new = || group.clone().filter(|&pair| step.original(pair) == pair);
        let maker = walk.maker_of(group.start);
        let choices = || new().filter_map(|pair| Some((pair, step.difference(pair).metrics()?.choice.as_deref()?)));
        for (pair, choice) in choices() {
            let scope = (!self.rank.is_replay).then(|| walk.scope(maker));
            let own_error = HIDDEN_ROUNDINGS * self.precisions_at(walk, pair).max_rounding();
            found.flips.insert(pair, Flips::of(choice, scope, own_error));
        }
        // The weights that come out beside a choice follow from it.
        choices().for_each(|(_, choice)| walk.scope_mut(maker).add_choice(choice));
        for pair in new() {
            if let Difference::Floats(metrics) = step.difference(pair) {
                found.floats.insert(pair, self.weigh(walk, pair, metrics, group.clone()));
            }
        }

        let (first, call) = (&step.pairs[group.start], step.call_of(group.start));
        if call.is_guess {
            let is_wrong = |pair: usize| match step.difference(pair) {
                Difference::Floats(metrics) => {
                    metrics.special_mismatches > 0 || found.floats[&pair].readings.alone.is_over()
                }
                Difference::Equal | Difference::Setting | Difference::Skipped(_) | Difference::Unmeasured => false,
                other => !other.is_identical(),
            };
            walk.is_mispaired[first.call as usize] |= (!first.is_output && new().any(is_wrong))
                || call.parent.is_some_and(|parent| walk.is_mispaired[parent as usize]);
        }
        if step.attention.iter().any(|result| group.contains(&result.pair)) {
            walk.note_mixing(maker);
        }
        if !walk.is_mispaired[first.call as usize] {
            group.for_each(|pair| walk.take_in(pair));
        }
    }

    fn weigh(
        &mut self,
        walk: &mut Walk<'_>,
        pair: usize,
        metrics: &Metrics,
        group: std::ops::Range<usize>,
    ) -> Evidence {
        let usual_size =
            walk.size_of_terms(pair, metrics.scale).unwrap_or_else(|| self.usual_size(walk.step, pair, metrics));
        walk.usual_sizes.insert(pair, usual_size);
        let downcast_to = self.precision.meet(walk.step, pair, metrics);
        let precisions = self.precisions_at(walk, pair);
        let circumstances = self.circumstances(walk, pair, metrics, group, precisions);
        let by_sizes = circumstances.amplification;
        let mixes = matches!(circumstances.law, Law::Mixing) && walk.step.call_of(pair).phase == Phase::Forward;
        let places = (mixes && by_sizes > 1.0).then(|| (kernel_of(walk.step, pair), place_of(walk.step, pair)));
        let amplification = places.map_or(by_sizes, |(kernel, _)| self.calibration.amplification(kernel, by_sizes));
        let allowance = Allowance::new(metrics, &Circumstances { usual_size, amplification, ..circumstances });
        if let Some((kernel, place)) = places {
            self.calibration.learn(kernel, place, by_sizes, amplification * allowance.share_of_expected());
        }
        let step = walk.step;
        if std::env::var_os("DBG").is_some() && step.attention.iter().any(|it| it.pair == pair) {
            for r in &allowance.rows { eprintln!("B {} {} {} {} {}", step.step, step.call_of(pair).name, by_sizes, amplification, r.dbg()); }
        }
        let count = match walk.distinct_tokens {
            _ if metrics.basis == Basis::Statistics => usize::MAX,
            _ if step.pairs[pair].gradient_of.is_some() => ENOUGH_ROWS * ENOUGH_ROWS,
            // A token that is repeated has much the same luck each time, so it counts twice at most.
            Some(distinct) if metrics.by_row.is_by_token => allowance.rows.len().min(2 * distinct),
            _ => allowance.rows.len(),
        };
        let pooled = if count < ENOUGH_ROWS { STEPS_POOLED * count } else { count };
        let obstacle = step.attention.iter().find(|it| it.pair == pair).and_then(|it| it.obstacle);
        let readings = Readings::of_value(metrics, &allowance, count);
        let is_by_request = step.requests.len() > 1 && step.has_a_row_for_each_token(metrics);
        let requests = if is_by_request { unusual_requests(step, &allowance, count) } else { Vec::new() };
        let has_suspects = is_by_request && (readings.are_unusual() || !requests.is_empty());
        let excesses = allowance.rows.iter().map(|row| (row.index, row.observed / allowance.limit(row, 1)));
        Evidence {
            readings,
            requests,
            far_off: if has_suspects { standing_out(step, excesses) } else { Vec::new() },
            explained: allowance.typical_limit(count),
            catches: allowance.catches(count),
            term: allowance.term,
            catches_if_lasting: allowance.typical_limit(pooled),
obstacle,
            precision: precisions.floats.max(precisions.quantised.unwrap_or_default()),
            downcast_to,
        }
    }

    /// Adds what computing it again has shown of each result of attention. The bound stays, since it alone would
    /// notice that the golden run does more than the form says.
    fn weigh_recomputed(&self, walk: &Walk<'_>, found: &mut StepEvidence) {
        let step = walk.step;
        for result in step.attention.iter().filter(|result| result.obstacle.is_none() || !result.rows.is_empty()) {
            let Some(of_bound) = found.floats.get(&step.original(result.pair)).cloned() else { continue };
            let recomputed = Recomputed::new(result, self.precisions_at(walk, result.pair).max_rounding());
            let mut evidence = of_bound;
            if let Some(readings) = recomputed.readings() {
                let requests = if step.requests.len() > 1 { recomputed.unusual_requests(step) } else { Vec::new() };
                if readings.are_unusual() || !requests.is_empty() {
                    evidence.far_off = standing_out(step, recomputed.excesses());
                }
                evidence.readings = readings.or(evidence.readings);
                evidence.requests.splice(..0, requests);
            }
            if result.obstacle.is_none() && recomputed.catches() < evidence.catches {
                (evidence.catches, evidence.explained) = (recomputed.catches(), recomputed.catches());
                evidence.catches_if_lasting = evidence.catches_if_lasting.min(evidence.catches);
                evidence.term = if result.rows.is_empty() { Term::Upstream } else { Term::Rounding };
            }
            found.floats.insert(result.pair, evidence);
        }
    }

    /// The median size of its rows, or with few rows that of the same place so far. No fault of the target's moves it.
    fn usual_size(&mut self, step: &MeasuredStep, pair: usize, metrics: &Metrics) -> f32 {
        let sizes: Vec<f32> = metrics.by_row.present().map(|row| row.size).filter(|&size| size > 0.0).collect();
        let (count, own) = (sizes.len(), median(sizes));
        if count == 0 {
            return 0.0;
        }
        let (logarithms, rows) = self.sizes.entry(place_of(step, pair)).or_default();
        *logarithms += count as f64 * f64::from(own).ln();
        *rows += count;
        if count < ENOUGH_ROWS { (*logarithms / *rows as f64).exp() as f32 } else { own }
    }
}

