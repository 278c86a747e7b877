//! Goes through a rank's pairs in the order of execution, and gives each its status.

use probe_core::format::record::CallKind;
use probe_core::value::Name;
use rustc_hash::FxHashMap;

use super::history::{History, place_key};
use super::rule::{Context, Peers, Signal};
use super::upstream::{Upstream, is_attention, is_convolution, is_product};
use super::weights::{self, Owned, Standing};
use super::{Assessment, Finding, JudgedStep, Kind, Settings, Status};
use crate::measure::MeasuredRank;
use crate::measure::metrics::{Basis, Metrics, Signals};
use crate::measure::step::{Found, MeasuredStep};
use crate::measure::values::{Difference, Skip};
use crate::precision::Precision;

/// Where nothing upstream was recorded, a healthy model may have gathered this many roundings, and at least
/// this much error: small float32 errors grow more than in proportion.
const UNRECORDED_ROUNDINGS: f32 = 10.0;
const UNRECORDED_ERROR: f32 = 2.5e-4;
const STATISTICS_ROUNDINGS: f32 = 4.0;

pub struct Walk<'a> {
    rank: &'a MeasuredRank,
    settings: &'a Settings,
    weights: FxHashMap<Name, Owned>,
    history: History<'a>,
    peers: FxHashMap<u64, Peers>,
    /// The error that each module had in hand in earlier steps, and may have left in a cache.
    cached: FxHashMap<Name, f32>,
    /// The coarsest that an inexact value has had.
    precision: Precision,
    /// The largest error in earlier steps, which the model may be fed again.
    fed_back: f32,
    /// The level of noise just before the first finding.
    healthy_error: f32,
    diverged: bool,
    has_met_non_finite: bool,
    all_identical: bool,
    /// A matrix product has given the same bits, which two kinds of hardware would not.
    products_identical: bool,
}

struct StepState<'a> {
    step: &'a MeasuredStep,
    upstream: Upstream<'a>,
    judged: JudgedStep,
    /// Calls that were paired on a guess which turned out wrong.
    mispaired: Vec<bool>,
    /// Calls that were handed floats which could not be lined up.
    has_unseen_inputs: Vec<bool>,
    has_modules: bool,
    has_bare_modules: bool,
}

fn owner_of(step: &MeasuredStep, pair: usize) -> Option<u32> {
    let mut call = step.pairs[pair].call;
    if step.pairs[pair].is_output {
        return Some(call);
    }
    // What the first operator of a bare module is handed was made before that module was called.
    while let Some(parent) =
        step.calls[call as usize].parent.filter(|&p| p + 1 == call && step.calls[p as usize].is_bare)
    {
        call = parent;
    }
    step.calls[call as usize].parent
}

impl<'a> Walk<'a> {
    pub fn new(rank: &'a MeasuredRank, settings: &'a Settings) -> Self {
        Self {
            rank,
            settings,
            weights: weights::by_module(rank, settings),
            history: History::new(rank),
            peers: FxHashMap::default(),
            cached: FxHashMap::default(),
            precision: rank.products,
            fed_back: 0.0,
            healthy_error: 0.0,
            diverged: false,
            has_met_non_finite: false,
            all_identical: true,
            products_identical: false,
        }
    }

    pub fn step(&mut self, step: &MeasuredStep) -> JudgedStep {
        let mut state = StepState {
            step,
            upstream: Upstream::new(step),
            judged: JudgedStep { assessments: Vec::with_capacity(step.pairs.len()), findings: Vec::new() },
            mispaired: vec![false; step.calls.len()],
            has_unseen_inputs: vec![false; step.calls.len()],
            has_bare_modules: step.calls.iter().any(|call| call.is_bare),
            has_modules: step.calls.iter().any(|call| call.kind != CallKind::Saved),
        };
        let mut next = 0;
        for group in step.pairs.chunk_by(|a, b| (a.call, a.is_output) == (b.call, b.is_output)) {
            self.group(&mut state, next..next + group.len());
            next += group.len();
        }
        // The innermost call that raised is the last to have been entered.
        if let Some(call) = step.calls.iter().rposition(|call| call.raised_alone.contains(&true)) {
            let call = call as u32;
            state.judged.findings.push(Finding {
                kind: Kind::Raised,
                call,
                owner: Some(call),
                pair: None,
                weight: None,
            });
            self.diverged = true;
        }
        for (index, call) in
            step.calls.iter().enumerate().filter(|(_, call)| call.has_hidden_input || is_attention(call))
        {
            let cached = self.cached.entry(call.name.clone()).or_default();
            *cached = cached
                .max(state.upstream.direct(Some(index as u32)).error)
                .max(state.upstream.through_rerouting(Some(index as u32)));
        }
        self.fed_back = self.fed_back.max(state.upstream.direct(None).error);
        state.judged
    }

    /// The inputs of one call, or its outputs. They are judged side by side: none is upstream of another.
    fn group(&mut self, state: &mut StepState<'_>, pairs: std::ops::Range<usize>) {
        let (step, first) = (state.step, &state.step.pairs[pairs.start]);
        let (index, call) = (first.call as usize, step.call_of(pairs.start));
        let mut rulings: Vec<_> = pairs.clone().map(|pair| self.assess(state, pair)).collect();
        if call.loose {
            let is_wrong = |(assessment, _): &(Assessment, _)| matches!(assessment.status, Status::Made(_));
            state.mispaired[index] |= call.parent.is_some_and(|parent| state.mispaired[parent as usize])
                || (!first.is_output && rulings.iter().any(is_wrong));
        }
        if state.mispaired[index] {
            let skipped = Assessment::plain(Status::Skipped(Skip::OtherCall));
            return state.judged.assessments.extend(pairs.map(|_| skipped));
        }
        let owner = owner_of(step, pairs.start);
        self.blame_weights(state, owner, first.is_output, &mut rulings);
        for (pair, (assessment, peers)) in pairs.zip(rulings) {
            let is_new = matches!(step.pairs[pair].found, Found::New(_));
            if let Status::Made(kind) = assessment.status {
                let is_own = kind == Kind::Weight && !step.pairs[pair].is_weight;
                let weight = self.weights_of(step, owner).differing.filter(|_| is_own).map(|(_, at)| at);
                let owner = match call.parent {
                    _ if step.pairs[pair].is_weight => Some(first.call),
                    // The fault may as well lie in what made those inputs.
                    Some(parent) if first.is_output && state.has_unseen_inputs[index] && weight.is_none() => {
                        Some(parent)
                    }
                    _ => owner,
                };
                state.judged.findings.push(Finding { kind, call: first.call, owner, pair: Some(pair), weight });
                self.diverged = true;
                self.has_met_non_finite |= kind == Kind::NonFinite;
            }
            if let Difference::Floats(metrics) = step.difference(pair) {
                state.upstream.add(pair, metrics, is_new);
                if !self.diverged {
                    self.healthy_error = state.upstream.ambient().error;
                    self.peers.extend(peers.map(|peers| (place_key(step, pair, true), peers)));
                }
                if !metrics.is_identical() && !step.pairs[pair].precision.is_quantized() {
                    self.precision = self.precision.max(step.pairs[pair].precision);
                }
            }
            if assessment.status == Status::Skipped(Skip::Saturated) {
                state.upstream.add_unmeasured(first.call);
            }
            if matches!(assessment.status, Status::Skipped(Skip::Unaligned | Skip::Unsplittable))
                && step.pairs[pair].is_float
            {
                state.has_unseen_inputs[index] |= !first.is_output;
                let holders = [call.parent, (!first.is_output).then_some(first.call)];
                holders.into_iter().flatten().for_each(|holder| state.upstream.add_unmeasured(holder));
            }
            self.all_identical &= matches!(assessment.status, Status::Identical | Status::Skipped(_));
            self.products_identical |= assessment.status == Status::Identical && first.is_output && is_product(call);
            state.judged.assessments.push(assessment);
        }
    }

    fn weights_of(&self, step: &MeasuredStep, owner: Option<u32>) -> Owned {
        let module = owner.and_then(|owner| step.module_of(owner));
        module.and_then(|module| self.weights.get(&module.name)).copied().unwrap_or_default()
    }

    /// A weight that differs is the cause of its module's error, and a divergence even where no error shows yet.
    fn blame_weights(
        &mut self,
        state: &StepState<'_>,
        owner: Option<u32>,
        is_output: bool,
        rulings: &mut [(Assessment, Option<Peers>)],
    ) {
        let Some((standing, weight)) = self.weights_of(state.step, owner).differing else { return };
        let explains =
            |status| matches!(status, Status::Made(Kind::Value | Kind::NonFinite | Kind::Shape | Kind::Checksum));
        let ends_module =
            is_output && owner.is_some_and(|owner| state.step.calls[owner as usize].kind == CallKind::Module);
        let shown = rulings.iter().position(|(assessment, _)| explains(assessment.status));
        if let Some(index) = shown.or((standing == Standing::Different && ends_module).then_some(0)) {
            rulings[index].0.status = Status::Made(Kind::Weight);
            // Once is enough for a weight whose effect does not show.
            for owned in self.weights.values_mut().filter(|owned| owned.differing == Some((standing, weight))) {
                owned.differing = Some((Standing::Suspect, weight));
            }
        }
    }

    fn assess(&self, state: &StepState<'_>, pair: usize) -> (Assessment, Option<Peers>) {
        let step = state.step;
        let earlier = state.judged.assessments.get(step.original(pair));
        let threshold =
            self.settings.thresholds.iter().rfind(|threshold| threshold.covers(step, step.pairs[pair].call));
        let (owner, difference) = (owner_of(step, pair), step.difference(pair));
        let limit = threshold.map(|threshold| threshold.limit);
        match earlier.map(|earlier| (earlier, earlier.status)) {
            Some((_, Status::Skipped(Skip::OtherCall))) | None => {}
            // The user's threshold for an op holds for its output, whoever handed over the same bytes before.
            Some((_, Status::Rounding))
                if limit.is_some() && step.pairs[pair].is_output && self.is_stricter(earlier, limit) => {}
            Some((&earlier, Status::Made(_))) => return (Assessment { status: Status::Inherited, ..earlier }, None),
            Some((&earlier, Status::Spike)) => return (Assessment { status: Status::Rounding, ..earlier }, None),
            // That an op mostly passes its input on unchanged is worth knowing when one of its kind does not.
            Some((&earlier, _)) => {
                let rounding = earlier.precision.rounding() as f32;
                let peers = difference.metrics().map(|m| self.context(state, pair, m, rounding).peers_after(m));
                return (earlier, peers.filter(|_| earlier.status == Status::Rounding));
            }
        }
        let own_kind = if owner.is_none() { Kind::Input } else { Kind::Value };
        let kind = match difference {
            Difference::Skipped(why) => return (Assessment::plain(Status::Skipped(*why)), None),
            _ if difference.is_identical() => return (Assessment::plain(Status::Identical), None),
            _ if limit == Some(f64::INFINITY) => return (Assessment::plain(Status::Skipped(Skip::Ignored)), None),
            _ if step.pairs[pair].is_weight && limit.is_none() => {
                let differs = weights::listed_weight_differs(&step.pairs[pair], difference, self.settings);
                return (Assessment::plain(if differs { Status::Made(Kind::Weight) } else { Status::Rounding }), None);
            }
            Difference::Floats(metrics) => return self.assess_floats(state, pair, metrics, limit, own_kind),
            Difference::Unmeasured if self.needs_same_bits(step, pair) => Kind::Checksum,
            Difference::Unmeasured => return (Assessment::plain(Status::Skipped(Skip::RawBytes)), None),
            Difference::Checksum if !self.all_identical && owner.is_some() => {
                return (Assessment::plain(Status::Skipped(Skip::RawBytes)), None);
            }
            Difference::Checksum if owner.is_some() => Kind::Checksum,
            Difference::Setting | Difference::Equal => return (Assessment::plain(Status::Rounding), None),
            Difference::Shape => Kind::Shape,
            Difference::Scalar => Kind::Scalar,
            Difference::Integers(_) | Difference::Mask { .. } | Difference::Checksum => own_kind,
        };
        let status = match &self.settings.noise {
            Some(noise) if noise.excuses(step, pair) => Status::Skipped(Skip::Arbitrary),
            _ if self.diverged && !step.call_of(pair).loose && !self.rank.is_replay => Status::Inherited,
            _ => Status::Made(kind),
        };
        (Assessment::plain(status), None)
    }

    /// The model's own input does, and so does all in runs that have shown themselves to be bit-identical.
    fn needs_same_bits(&self, step: &MeasuredStep, pair: usize) -> bool {
        let is_model_input = step.pairs[pair].call == 0 && !step.pairs[pair].is_output && !self.rank.filtered;
        self.all_identical && (self.products_identical || is_model_input)
    }

    fn is_stricter(&self, earlier: Option<&Assessment>, limit: Option<f64>) -> bool {
        earlier
            .zip(limit)
            .is_some_and(|(earlier, limit)| earlier.signal != Signal::Threshold || (limit as f32) < earlier.limit)
    }

    fn assess_floats(
        &self,
        state: &StepState<'_>,
        pair: usize,
        metrics: &Metrics,
        threshold: Option<f64>,
        own_kind: Kind,
    ) -> (Assessment, Option<Peers>) {
        let owner = owner_of(state.step, pair);
        let precision = self.precision_at(state.step, pair, metrics);
        let context = self.context(state, pair, metrics, precision.rounding() as f32);
        let mut ruling = match self.rank.is_replay {
            true => context.rule_alone(metrics, state.upstream.softmax_alone(owner, context.rounding)),
            false => context.rule(metrics),
        };
        if let Some(limit) = threshold {
            (ruling.signal, ruling.observed) = (Signal::Threshold, metrics.relative_l2 as f32);
            (ruling.limit, ruling.explained) = (limit as f32, limit as f32);
        }
        let is_over = ruling.observed > ruling.limit;
        let is_beyond_noise = metrics.signals.error > 1.5 * self.healthy_error.max(context.rounding);
        let status = match metrics.special_mismatches {
            1.. if self.has_met_non_finite || (self.diverged && !self.rank.is_replay) => Status::Inherited,
            1.. if owner.is_some() => Status::Made(Kind::NonFinite),
            1.. => Status::Made(own_kind),
            0 if self.rank.is_replay => {
                if is_over {
                    Status::Made(own_kind)
                } else {
                    Status::Rounding
                }
            }
            0 if is_over && self.history.is_passing_spike(state.step, pair, metrics, &ruling) => Status::Spike,
            0 if is_over && !(self.diverged && threshold.is_some()) => Status::Made(own_kind),
            0 if is_over || (self.diverged && is_beyond_noise) => Status::Inherited,
            0 if metrics.bits_differ && self.needs_same_bits(state.step, pair) => Status::Made(Kind::Checksum),
            0 => Status::Rounding,
        };
        let super::rule::Ruling { signal, observed, limit, explained } = ruling;
        let assessment =
            Assessment { status, signal, observed, limit, explained, upstream: context.direct.error, precision };
        (assessment, Some(context.peers_after(metrics)))
    }

    fn precision_at(&self, step: &MeasuredStep, pair: usize, metrics: &Metrics) -> Precision {
        let owner = owner_of(step, pair);
        let convolves = owner.is_some_and(|owner| is_convolution(&step.calls[owner as usize]));
        let inferred = self.precision.max(self.weights_of(step, owner).precision);
        let inferred = if convolves { inferred.max(self.rank.convolutions) } else { inferred };
        // Sketches are stored in float32.
        let finest = if metrics.basis == Basis::Elements { Precision::Fp64 } else { Precision::Fp32 };
        self.settings.precision.unwrap_or(inferred).max(step.pairs[pair].precision).max(finest)
    }

    fn context(&self, state: &StepState<'_>, pair: usize, metrics: &Metrics, rounding: f32) -> Context {
        let (step, upstream, owner) = (state.step, &state.upstream, owner_of(state.step, pair));
        let owner_call = owner.map(|owner| &step.calls[owner as usize]);
        let is_saved = owner_call.is_some_and(|call| call.kind == CallKind::Saved);
        let scope = if is_saved { step.call_of(pair).parent } else { owner };
        // A saved value may be anything that the program has seen, and bare modules do not say what they hand on.
        let is_untraced = is_saved
            || step.call_of(pair).is_one_sided
            || (state.has_bare_modules && owner_call.is_none_or(|call| call.kind == CallKind::Module));
        let is_unrecorded = scope.is_none() && (self.rank.filtered || !state.has_modules);
        let has_unseen_inputs = owner.is_some_and(|owner| state.has_unseen_inputs[owner as usize]);
        let allowances = [
            upstream.through_softmax(owner, rounding),
            upstream.through_rerouting(owner),
            owner_call
                .filter(|_| has_unseen_inputs)
                .map_or(0.0, |call| upstream.through_softmax(call.parent, rounding)),
            upstream.through_sum(owner, metrics.scale, rounding),
            upstream.direct(scope).error.max(rounding / 2.0) * self.history.cancellation(step, pair, metrics),
            rounding * (upstream.unseen_calls(scope) as f32).sqrt() / 2.0,
            owner_call.and_then(|call| self.cached.get(&call.name)).copied().unwrap_or(0.0),
            if scope.is_none() { self.fed_back } else { 0.0 },
            // Statistics show only a chance part of the error upstream.
            if metrics.basis == Basis::Statistics {
                upstream.ambient().error.max(STATISTICS_ROUNDINGS * rounding)
            } else {
                0.0
            },
            if is_unrecorded { (UNRECORDED_ROUNDINGS * rounding).max(UNRECORDED_ERROR) } else { 0.0 },
        ];
        // Of a replay's values, only those that could not be replaced bring error with them.
        let unreplaced = if has_unseen_inputs { rounding } else { 0.0 };
        let allowance = if self.rank.is_replay { unreplaced } else { allowances.into_iter().fold(0.0, f32::max) };
        let allowance = Signals::uniform(allowance.max(step.pairs[pair].precision.underflow_error(metrics.scale)));
        let noise = self.settings.noise.as_ref().and_then(|noise| noise.level(step, pair));
        Context {
            rounding,
            ambient: upstream.ambient(),
            is_early: upstream.is_early(),
            direct: if is_untraced { upstream.direct(scope).max(upstream.ambient()) } else { upstream.direct(scope) },
            allowance: allowance.max(noise.unwrap_or_default()),
            peers: self.peers.get(&place_key(step, pair, true)).copied().unwrap_or_default(),
        }
    }
}
