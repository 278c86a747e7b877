//! Holds each value of a step against what went into it. What this leaves is small, so the step's rows can then go.

use std::collections::VecDeque;

use probe_core::dump::{Phase, Rank};
use probe_core::value::Name;
use rustc_hash::FxHashMap;

use super::allowance::{Allowance, Circumstances, Law, Term};
use super::flips::Flips;
use super::news::News;
use super::power::Sharpest;
use super::precision::RunPrecision;
use super::scope::Level;
use super::signals::{SIGNALS, Signal};
use super::softmax::Calibration;
use super::statuses::{STEPS_POOLED, Statuses, kernel_of, place_of};
use super::walk::Walk;
use super::weights::OwnedWeights;
use super::{JudgedRank, Settings, bits};
use crate::base::precision::Precision;
use crate::base::tuning::{ENOUGH_ROWS, HIDDEN_ROUNDINGS};
use crate::base::{Both, Result, median};
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::semantics::roles::Role;

#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub signal: &'static Signal,
    pub observed: f32,
    /// How many times its limit it reaches.
    pub excess: f32,
}

/// What one float value shows.
pub(super) struct Evidence {
    pub reading: Reading,
    /// For a value of few rows: the same by the limit that would hold if the next steps showed it too.
    pub if_repeated: Option<Reading>,
    pub explained: f32,
    /// The smallest lasting error that would be over the limit, and what mostly sets that.
    pub catches: f32,
    pub term: Term,
    pub precision: Precision,
    pub downcast_to: Option<Precision>,
}

#[derive(Default)]
pub(super) struct StepEvidence {
    /// These two are by pair, for the first of each that holds the same bytes.
    pub floats: FxHashMap<usize, Evidence>,
    pub flips: FxHashMap<usize, Flips>,
    /// By call: it was paired on a guess, and its inputs show that the guess was wrong.
    pub is_mispaired: Vec<bool>,
    /// By call: it was handed floats that could not be lined up.
    pub has_unseen_inputs: Vec<bool>,
}

/// Judges one rank, whose steps it is given in order.
pub struct RankJudge<'a> {
    pub(super) settings: &'a Settings,
    pub(super) rank: JudgedRank,
    /// The latest steps, whose statuses depend on those that follow.
    waiting: VecDeque<(MeasuredStep, StepEvidence)>,
    statuses: Statuses,
    sharpest: Sharpest,
    news: News,
    pub(super) owned_weights: OwnedWeights,
    pub(super) precision: RunPrecision,
    calibration: Calibration,
    /// The error that each module has had in hand, and may have left in a cache.
    pub(super) cached: FxHashMap<Name, Level>,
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
            sharpest: Sharpest::default(),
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
        for (call, scope) in step.calls.iter().zip(&walk.scopes) {
            let may_cache = call.has_hidden_input || matches!(call.role, Role::Attention | Role::Convolution);
            if may_cache && call.phase == Phase::Forward {
                let cached = self.cached.entry(call.name.clone()).or_default();
                *cached = cached.max(scope.level());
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
            self.sharpest.add(&step, &evidence, &judged);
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
        self.rank.power = self.sharpest.power();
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
                    metrics.special_mismatches > 0 || found.floats[&pair].reading.excess > 1.0
                }
                Difference::Equal | Difference::Setting | Difference::Skipped(_) | Difference::Unmeasured => false,
                other => !other.is_identical(),
            };
            walk.is_mispaired[first.call as usize] |= (!first.is_output && new().any(is_wrong))
                || call.parent.is_some_and(|parent| walk.is_mispaired[parent as usize]);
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
        let is_attention = by_sizes > 1.0
            && matches!(circumstances.law, Law::Mixing)
            && walk.step.call_of(pair).phase == Phase::Forward;
        let kernel = is_attention.then(|| kernel_of(walk.step, pair));
        let amplification = kernel.map_or(by_sizes, |kernel| self.calibration.amplification(kernel, by_sizes));
        let allowance = Allowance::new(metrics, &Circumstances { usual_size, amplification, ..circumstances });
        if let Some(kernel) = kernel {
            self.calibration.learn(kernel, by_sizes, amplification * allowance.share_of_expected());
        }
        let count = match walk.distinct_tokens {
            _ if metrics.basis == Basis::Statistics => usize::MAX,
            _ if walk.step.pairs[pair].gradient_of.is_some() => ENOUGH_ROWS * ENOUGH_ROWS,
            // A token that is repeated has much the same luck each time, so it counts twice at most.
            Some(distinct) if metrics.by_row.is_by_token => allowance.rows.len().min(2 * distinct),
            _ => allowance.rows.len(),
        };
        let has_few_rows = count < ENOUGH_ROWS;
        let pooled = if has_few_rows { STEPS_POOLED * count } else { count };
        let explained = allowance.typical_limit(count);
        Evidence {
            reading: nearest(metrics, &allowance, count),
            if_repeated: has_few_rows.then(|| nearest(metrics, &allowance, pooled)),
            explained,
            catches: allowance.typical_limit(pooled),
            term: allowance.term,
            precision: precisions.floats.max(precisions.quantised.unwrap_or_default()),
            downcast_to,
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

/// The first signal that is over its limit, or else the one that comes nearest.
fn nearest(metrics: &Metrics, allowance: &Allowance, count: usize) -> Reading {
    let mut nearest = Reading { signal: Signal::ERROR, observed: 0.0, excess: 0.0 };
    for &signal in SIGNALS {
        if let Some(figure) = (signal.read)(metrics, allowance, count)
            && figure.excess > nearest.excess
            && nearest.excess <= 1.0
        {
            nearest = Reading { signal, observed: figure.observed, excess: figure.excess };
        }
    }
    nearest
}
