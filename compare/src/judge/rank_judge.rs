//! Takes a rank's steps in order, weighs their values, and gives each step its statuses once the next ones are known.

use std::collections::VecDeque;

use probe_core::dump::{Phase, Rank};
use rustc_hash::FxHashMap;

use super::cached::Cached;
use super::calibration::Calibration;
use super::evidence::StepEvidence;
use super::flips::Flips;
use super::lone_rows::LoneRows;
use super::near_misses::NearMisses;
use super::pool::Pool;
use super::power::Weakest;
use super::precision::RunPrecision;
use super::scope::Level;
use super::seen::SeenEvents;
use super::statuses::Statuses;
use super::walk::Walk;
use super::weights::OwnedWeights;
use super::witness::Witness;
use super::{JudgedRank, Settings, bits};
use crate::base::tuning::HIDDEN_ROUNDINGS;
use crate::base::{Both, Result};
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::semantics::callee::Key;
use crate::semantics::roles::Role;

/// Judges one rank, whose steps it is given in order.
pub struct RankJudge<'a> {
    pub(super) settings: &'a Settings,
    pub(super) rank: JudgedRank,
    /// The latest steps, whose statuses depend on those that follow.
    waiting: VecDeque<(MeasuredStep, StepEvidence)>,
    pub(super) pool: Pool,
    statuses: Statuses,
    weakest: Weakest,
    witness: Witness,
    near_misses: NearMisses,
    lone_rows: LoneRows,
    seen: SeenEvents,
    pub(super) owned_weights: OwnedWeights,
    pub(super) precision: RunPrecision,
    pub(super) calibration: Calibration,
    /// By module.
    pub(super) cached: FxHashMap<Key, Cached>,
    /// Of what the outermost calls have given, which the model may be handed again.
    pub(super) given_out: Level,
    /// For each place: the sum of the logarithms of its rows' sizes, and their number.
    pub(super) sizes: FxHashMap<Key, (f64, usize)>,
}

impl<'a> RankJudge<'a> {
    /// `rank` has no step yet.
    pub fn new(ranks: Both<&Rank>, rank: JudgedRank, settings: &'a Settings) -> Self {
        Self {
            settings,
            precision: RunPrecision::new(ranks, &rank.weights, settings.precision),
            rank,
            waiting: VecDeque::new(),
            pool: Pool::default(),
            statuses: Statuses::default(),
            weakest: Weakest::default(),
            witness: Witness::default(),
            near_misses: NearMisses::default(),
            lone_rows: LoneRows::default(),
            seen: SeenEvents::default(),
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
        let mut found = StepEvidence { weights: self.owned_weights.by_module.clone(), ..StepEvidence::default() };
        for group in step.groups() {
            self.weigh_group(&mut walk, group.clone(), &mut found);
            walk.leave(group.end - 1);
        }
        self.weigh_recomputed(&walk, &mut found);
        (found.has_flips, found.tokens) = (walk.has_flips, walk.tokens);
        // The user's own limits excuse errors whose size the judge does not know.
        if !self.rank.is_replay && self.settings.thresholds.is_empty() && self.settings.noise.is_none() {
            self.witness.see(&step, &found);
            self.near_misses.see(&step, &found);
            self.lone_rows.see(&step, &found);
        } else {
            found.effects.clear();
        }
        for (call, scope) in step.calls.iter().zip(&walk.scopes) {
            let may_cache = call.has_hidden_input
                || scope.before_mixing.is_some()
                || matches!(call.role, Role::Attention | Role::Convolution);
            if may_cache && call.phase == Phase::Forward {
                let level = scope.before_mixing.unwrap_or_else(|| scope.level());
                self.cached.entry(call.key).or_default().add(level, step.tokens.max(1));
            }
        }
        self.given_out = self.given_out.max(walk.outside.level());
        found.has_unseen_inputs = walk.scopes.iter().map(|scope| scope.has_unseen_inputs).collect();
        found.is_mispaired = walk.is_mispaired;
        step.forget_rows();
        self.pool.add(&step, &found);
        self.waiting.push_back((step, found));
        self.settle_all_but(self.pool.look_ahead())
    }

    pub(super) fn is_first_step(&self) -> bool {
        self.waiting.is_empty() && self.statuses.assigned() == 0
    }

    fn settle_all_but(&mut self, latest: usize) -> Result<()> {
        while let Some((step, evidence)) = (self.waiting.len() > latest).then(|| self.waiting.pop_front()).flatten() {
            let mut statuses = std::mem::take(&mut self.statuses);
            let mut judged = statuses.assign(self, &step, &evidence);
            self.pool.release(statuses.assigned() - 1);
            self.statuses = statuses;
            self.weakest.add(&step, &evidence, &judged);
            if self.rank.first_difference.is_none() {
                self.rank.first_difference = bits::mark(&step, &mut judged, self.settings.is_exact);
            }
            self.rank.add(step, judged, &mut self.seen)?;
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
        self.rank.pooled_fault = self.pool.fault();
        self.rank.power = self.weakest.power();
        self.rank.loose_checks = self.weakest.loose_checks();
        self.rank.moved_output = self.witness.furthest;
        self.rank.near_miss = self.near_misses.confirmed_by_the_output();
        self.rank.lone_row = self.lone_rows.first();
        Ok(self.rank)
    }

    /// The inputs of one call, or its outputs. They are weighed side by side: none is upstream of another.
    fn weigh_group(&mut self, walk: &mut Walk<'_>, group: std::ops::Range<usize>, found: &mut StepEvidence) {
        let step = walk.step;
        walk.recall_forward_pass(step.pairs[group.start].call, self.precision.of_floats().rounding() as f32);
        walk.meet_fusions(step.pairs[group.start].call);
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
                self.weigh(walk, pair, metrics, group.clone(), found);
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
        if group.clone().any(|pair| step.attention_at(pair).is_some()) {
            walk.note_mixing(maker);
        }
        if walk.is_mispaired[first.call as usize] {
            found.effects.retain(|(pair, _)| !group.contains(pair));
        } else {
            group.for_each(|pair| walk.take_in(pair));
        }
    }
}
