//! Holds each value of a step against what went into it. What this leaves is small, so the step's rows can then go.

use probe_core::dump::Rank;
use probe_core::format::record::CallKind;
use probe_core::value::Name;
use rustc_hash::FxHashMap;

use super::allowance::{Allowance, Circumstances, Law, Term, amplification_in_attention};
use super::flips::Flips;
use super::precision::RunPrecision;
use super::scope::{Level, RowsKey, Scope};
use super::signals::{SIGNALS, Signal};
use super::statuses::{self, STEPS_POOLED, place_of};
use super::weights::OwnedWeights;
use super::{JudgedRank, JudgedStep, Settings, power};
use crate::align::Skip;
use crate::base::precision::Precision;
use crate::base::tuning::{ENOUGH_ROWS, HIDDEN_ROUNDINGS, UNRECORDED_ROUNDINGS};
use crate::base::{Both, median};
use crate::measure::Derivation;
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::measure::weights::WeightPair;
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
    pub(super) evidence: Vec<StepEvidence>,
    pub(super) owned_weights: OwnedWeights,
    precision: RunPrecision,
    /// The error that each module has had in hand, and may have left in a cache.
    cached: FxHashMap<Name, Level>,
    /// Of what the outermost calls have given, which the model may be handed again.
    given_out: Level,
    /// For each place: the sum of the logarithms of its rows' sizes, and their number.
    sizes: FxHashMap<u64, (f64, usize)>,
}

/// The state of the walk through one step.
struct Walk<'a> {
    step: &'a MeasuredStep,
    scopes: Vec<Scope>,
    /// For what ran outside any recorded call.
    outside: Scope,
    /// Of all values so far, for those whose sources are not known.
    so_far: Level,
    usual_sizes: FxHashMap<usize, f32>,
    has_modules: bool,
    has_bare_modules: bool,
}

impl<'a> Walk<'a> {
    fn new(step: &'a MeasuredStep) -> Self {
        let mut walk = Self {
            step,
            scopes: vec![Scope::default(); step.calls.len()],
            outside: Scope::default(),
            so_far: Level::default(),
            usual_sizes: FxHashMap::default(),
            has_modules: step.calls.iter().any(|call| call.kind != CallKind::Saved),
            has_bare_modules: step.calls.iter().any(|call| call.is_bare),
        };
        for (index, call) in step.calls.iter().enumerate().rev().filter(|(_, call)| !call.is_paired()) {
            walk.scope_mut(call.parent).unseen_calls += walk.scopes[index].unseen_calls + 1;
        }
        walk
    }

    fn scope(&self, owner: Option<u32>) -> &Scope {
        owner.map_or(&self.outside, |owner| &self.scopes[owner as usize])
    }

    fn scope_mut(&mut self, owner: Option<u32>) -> &mut Scope {
        owner.map_or(&mut self.outside, |owner| &mut self.scopes[owner as usize])
    }

    /// The call whose scope a value was made from. A saved value has no code of its own.
    fn maker_of(&self, pair: usize) -> Option<u32> {
        let call = self.step.call_of(pair);
        if call.kind == CallKind::Saved { call.parent } else { self.step.owner_of(pair) }
    }

    /// From here on, the call that was handed a value has it in hand, and so has the code around that call.
    fn take_in(&mut self, index: usize) {
        let (step, so_far) = (self.step, self.so_far);
        let (pair, difference) = (&step.pairs[index], step.difference(index));
        let usual_size = self.usual_sizes.get(&step.original(index)).copied().unwrap_or(0.0);
        let around = step.call_of(index).parent;
        let is_unseen =
            pair.is_float && matches!(difference, Difference::Skipped(Skip::Unaligned | Skip::Unsplittable));
        let is_unmeasured = is_unseen
            || matches!(
                difference,
                Difference::Skipped(Skip::Saturated | Skip::Drowned | Skip::NotRecorded | Skip::OtherLayout)
            ) && pair.is_float;
        for holder in [around, Some(pair.call)].into_iter().take(if pair.is_output { 1 } else { 2 }) {
            let scope = self.scope_mut(holder);
            if let Some(choice) = difference.metrics().and_then(|metrics| metrics.choice.as_ref()) {
                scope.add_choice(choice);
            }
            if is_unmeasured {
                scope.rough = scope.rough.max(so_far);
                scope.has_unseen_inputs |= is_unseen && holder != around;
            }
            let Difference::Floats(metrics) = difference else { continue };
            scope.add_floats(metrics, usual_size);
            if !pair.precision().is_quantized() {
                scope.precision = scope.precision.max(pair.precision());
            }
            if holder != around {
                scope.input_sizes.push(metrics.scale);
            } else if pair.is_output {
                scope.result_sizes.push(metrics.scale);
            } else {
                // By its size, since a reshaped view has other bytes in a dump of summaries.
                scope.result_sizes.retain(|size| (size - metrics.scale).abs() > 1e-5 * metrics.scale);
            }
        }
        if let Difference::Floats(metrics) = difference {
            self.so_far = so_far.max(Level { typical: metrics.signals.error, worst: metrics.signals.worst_row });
        }
    }
}

impl<'a> RankJudge<'a> {
    /// `starts_unseen` is for a rank whose outermost calls follow work that was not recorded.
    pub fn new(
        ranks: Both<&Rank>,
        weights: Vec<WeightPair>,
        settings: &'a Settings,
        starts_unseen: bool,
        is_replay: bool,
    ) -> Self {
        Self {
            settings,
            precision: RunPrecision::new(ranks, &weights, settings.precision),
            rank: JudgedRank {
                rank: ranks.target.number(),
                weights,
                steps: Vec::new(),
                judged: Vec::new(),
                starts_unseen,
                is_replay,
                power: None,
            },
            evidence: Vec::new(),
            owned_weights: OwnedWeights::default(),
            cached: FxHashMap::default(),
            given_out: Level::default(),
            sizes: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, mut step: MeasuredStep) {
        self.owned_weights.meet(&step, &self.rank.weights, self.settings);
        let mut walk = Walk::new(&step);
        let mut found = StepEvidence { is_mispaired: vec![false; step.calls.len()], ..StepEvidence::default() };
        for group in step.groups() {
            self.weigh_group(&mut walk, group, &mut found);
        }
        for (call, scope) in step.calls.iter().zip(&walk.scopes) {
            if call.has_hidden_input || matches!(call.role, Role::Attention | Role::Convolution) {
                let cached = self.cached.entry(call.name.clone()).or_default();
                *cached = cached.max(scope.level());
            }
        }
        self.given_out = self.given_out.max(walk.outside.level());
        found.has_unseen_inputs = walk.scopes.iter().map(|scope| scope.has_unseen_inputs).collect();
        step.forget_rows();
        self.evidence.push(found);
        self.rank.steps.push(step);
    }

    /// Whether the steps so far hold a finding that the next ones cannot take back.
    pub fn has_finding(&self) -> bool {
        statuses::assign(self).iter().any(|step: &JudgedStep| !step.findings.is_empty())
    }

    pub fn finish(mut self) -> JudgedRank {
        self.rank.judged = statuses::assign(&self);
        self.rank.power = power::of(&self);
        self.rank
    }

    /// The inputs of one call, or its outputs. They are weighed side by side: none is upstream of another.
    fn weigh_group(&mut self, walk: &mut Walk<'_>, group: std::ops::Range<usize>, found: &mut StepEvidence) {
        let step = walk.step;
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
            found.is_mispaired[first.call as usize] |= (!first.is_output && new().any(is_wrong))
                || call.parent.is_some_and(|parent| found.is_mispaired[parent as usize]);
        }
        if !found.is_mispaired[first.call as usize] {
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
        let usual_size = self.usual_size(walk.step, pair, metrics);
        walk.usual_sizes.insert(pair, usual_size);
        let downcast_to = self.precision.meet(walk.step, pair, metrics);
        let precisions = self.precisions_at(walk, pair);
        let circumstances = self.circumstances(walk, pair, metrics, group, precisions);
        let allowance = Allowance::new(metrics, &Circumstances { usual_size, ..circumstances });
        let count = if metrics.basis == Basis::Statistics { usize::MAX } else { allowance.rows.len() };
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

    fn precisions_at(&self, walk: &Walk<'_>, pair: usize) -> Precisions {
        let (step, maker) = (walk.step, walk.maker_of(pair));
        let own = &step.pairs[pair];
        let module = maker.and_then(|maker| step.module_of(maker));
        let of_weights = module.and_then(|module| self.owned_weights.get(&module.name)).map(|owned| owned.precision);
        let convolves = maker.is_some_and(|maker| step.calls[maker as usize].role == Role::Convolution);
        let is_sketched = step.difference(pair).metrics().is_some_and(|metrics| metrics.basis != Basis::Elements);
        let involved = [
            Some(self.precision.of_floats()),
            Some(walk.scope(maker).precision),
            own.precisions.target,
            own.precisions.golden,
            of_weights,
            convolves.then_some(self.precision.convolutions),
            // Sketches are stored in float32.
            is_sketched.then_some(Precision::Fp32),
        ];
        let coarsest =
            |quantised: bool| involved.into_iter().flatten().filter(|it| it.is_quantized() == quantised).max();
        Precisions { floats: coarsest(false).unwrap_or_default(), quantised: coarsest(true) }
    }

    fn circumstances<'w>(
        &self,
        walk: &'w Walk<'_>,
        pair: usize,
        metrics: &Metrics,
        group: std::ops::Range<usize>,
        precisions: Precisions,
    ) -> Circumstances<'w> {
        let (step, maker) = (walk.step, walk.maker_of(pair));
        let (scope, own_call) = (walk.scope(maker), step.call_of(pair));
        let maker_call = maker.map(|maker| &step.calls[maker as usize]);
        let role = maker_call.map_or(Role::Unknown, |call| call.role);
        let underflow = precisions.floats.underflow_error(metrics.scale);
        let rounding = (precisions.floats.rounding() as f32).max(underflow);

        // A saved value may be anything that the program has seen, and bare modules do not say what they hand on.
        let is_untraced = own_call.kind == CallKind::Saved
            || own_call.is_one_sided
            || metrics.basis == Basis::Statistics
            || (walk.has_bare_modules && maker_call.is_none_or(|call| call.kind == CallKind::Module));
        let law =
            if is_untraced || scope.has_unseen_inputs { Law::Mixing } else { law_of(step, pair, metrics, role, scope) };
        let mixes = matches!(law, Law::Mixing | Law::HiddenRouting);

        let mut elsewhere = Level::default();
        if mixes {
            elsewhere = Level::uniform(rounding * (scope.unseen_calls as f32).sqrt());
        }
        if !self.rank.is_replay {
            let is_unrecorded = maker.is_none() && (self.rank.starts_unseen || !walk.has_modules);
            let noise = self.settings.noise.as_ref().and_then(|noise| noise.level(step, pair));
            let levels = [
                is_untraced.then_some(walk.so_far),
                maker_call.filter(|_| mixes).and_then(|call| self.cached.get(&call.name)).copied(),
                maker.is_none().then_some(self.given_out),
                is_unrecorded.then_some(Level::uniform(UNRECORDED_ROUNDINGS * rounding)),
                // Statistics show only a chance part of the error upstream.
                (metrics.basis == Basis::Statistics).then_some(Level::uniform(UNRECORDED_ROUNDINGS / 4.0 * rounding)),
                noise.map(|noise| Level { typical: noise.error, worst: noise.worst_row }),
            ];
            elsewhere = levels.into_iter().flatten().fold(elsewhere, Level::max);
        }

        let largest_input = scope.input_sizes.iter().copied().fold(0.0, f32::max);
        let sizes_beside =
            group.filter(|&other| step.pairs[other].is_float).filter_map(|other| step.difference(other).metrics());
        let amplification = match role {
            _ if matches!(law, Law::Sum(_)) => 1.0,
            _ if scope.has_unseen_inputs => {
                amplification_in_attention(walk.scope(maker_call.and_then(|call| call.parent)))
            }
            Role::Attention => amplification_in_attention(scope),
            Role::Softmax => largest_input,
            // A router's weights are a softmax of the scores beside them.
            Role::Product if scope.has_choice => sizes_beside.map(|beside| beside.scale).fold(0.0, f32::max),
            Role::Sum if metrics.scale > 0.0 => largest_input / metrics.scale,
            _ => 1.0,
        };
        Circumstances {
            law,
            scope: (!self.rank.is_replay || scope.has_choice).then_some(scope),
            elsewhere,
            rounding,
            quantisation: precisions.quantised.map_or(0.0, |precision| precision.rounding() as f32),
            amplification: amplification.max(1.0),
            usual_size: 0.0,
        }
    }
}

#[derive(Clone, Copy)]
struct Precisions {
    floats: Precision,
    /// Quantisation is an op's own precision, and does not loosen the ops after it.
    quantised: Option<Precision>,
}

impl Precisions {
    fn max_rounding(self) -> f32 {
        self.quantised.unwrap_or(self.floats).rounding() as f32
    }
}

fn law_of<'a>(step: &'a MeasuredStep, pair: usize, metrics: &Metrics, role: Role, scope: &Scope) -> Law<'a> {
    let derivation = &step.pairs[pair].derivation;
    if let Derivation::SumOf(terms) = derivation {
        let has_same_rows = |term: &&Metrics| RowsKey::of(&term.by_row) == RowsKey::of(&metrics.by_row);
        let terms = terms.iter().map(|&term| step.difference(term as usize).metrics().filter(has_same_rows));
        if let Some(terms) = terms.collect() {
            return Law::Sum(terms);
        }
    }
    match role {
        Role::Product | Role::Norm if !scope.has_choice && scope.input_sizes.len() == 1 => Law::RowWise,
        Role::Product | Role::Norm | Role::Elementwise | Role::Softmax => Law::Unknown,
        _ if *derivation == Derivation::RowByRow => Law::Unknown,
        Role::Experts if scope.has_choice => Law::Unknown,
        Role::Experts => Law::HiddenRouting,
        _ => Law::Mixing,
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
