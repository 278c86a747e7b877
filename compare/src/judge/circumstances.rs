//! Works out which law a value falls under, in what precision, and what error may have come from elsewhere.

use probe_core::dump::Phase;
use probe_core::format::record::CallKind;

use super::allowance::{Circumstances, Law};
use super::cached::Cached;
use super::rank_judge::RankJudge;
use super::scope::{Level, RowsKey, Scope};
use super::walk::Walk;
use super::{backward, heads, softmax, sum};
use crate::base::precision::Precision;
use crate::base::tuning::{
    ACTIVATION_SHARE, HIDDEN_ROUNDINGS, ROW_WISE_LIMIT, SAME_TIMESTEP, STATISTICS_ROUNDINGS, UNRECORDED_ROUNDINGS,
    UNSEEN_GUIDANCE,
};
use crate::measure::Derivation;
use crate::measure::attention::Obstacle;
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::step::MeasuredStep;
use crate::semantics::callee::Purpose;
use crate::semantics::roles::Role;

impl RankJudge<'_> {
    pub(super) fn precisions_at(&self, walk: &Walk<'_>, pair: usize) -> Precisions {
        let (step, maker) = (walk.step, walk.maker_of(pair));
        let own = &step.pairs[pair];
        let module = maker.and_then(|maker| step.module_of(maker));
        let of_weights = module.and_then(|module| self.owned_weights.get(&module.address)).map(|owned| owned.precision);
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

    pub(super) fn circumstances<'w>(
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
        let role = step.role_of(maker, pair);
        let underflow = precisions.floats.underflow_error(metrics.scale);
        let rounding = (precisions.floats.rounding() as f32).max(underflow);

        // A saved value may be anything that the program has seen, and a bare module was recorded without its values.
        let is_untraced = own_call.kind == CallKind::Saved
            || own_call.is_one_sided
            || metrics.basis == Basis::Statistics
            || (walk.has_bare_modules && maker_call.is_none_or(|call| call.kind == CallKind::Module));
        let is_gradient = own_call.phase == Phase::Backward;
        let mut choices_beside = group.clone().filter_map(|other| step.difference(other).metrics()?.choice.as_ref());
        let law = if scope.has_hidden_choice && !scope.has_choice {
            Law::HiddenRouting
        } else if is_untraced || scope.has_unseen_inputs {
            Law::Mixing
        } else if let Some(law) = is_gradient.then(|| backward::law_of(walk, pair, role)).flatten() {
            law
        } else if choices_beside.any(|choice| choice.taken == metrics.by_row.width) {
            Law::RoutingWeights
        } else {
            law_of(walk, pair, metrics, role, scope)
        };
        let mixes = matches!(law, Law::Neighbours | Law::Mixing | Law::HiddenRouting);

        let mut elsewhere = Level::default();
        if mixes {
            elsewhere = Level::uniform(rounding * (scope.unseen_calls as f32).sqrt());
        }
        // Noise is drawn, and so is made from nothing that went before.
        let inherits = !self.rank.is_replay && own_call.purpose != Purpose::Noise;
        if inherits {
            let begins_late = || step.step > 0 && self.is_first_step() && step.denoises();
            let is_unrecorded = (maker.is_none() && (self.rank.starts_unseen || !walk.has_modules || begins_late()))
                || (self.rank.starts_unseen && scope.has_unseen_inputs)
                || (is_gradient && walk.forward_calls.is_empty());
            let noise = self.settings.noise.as_ref().and_then(|noise| noise.level(step, pair));
            let cached = maker_call.filter(|_| mixes).and_then(|call| self.cached.get(&call.key));
            let may_be_a_scan = step
                .attention_at(pair)
                .is_some_and(|it| it.obstacle == Some(Obstacle::UnknownForm) || heads::count(step, metrics).is_some());
            let levels = [
                // Experts that worked on other tokens do not show how far off their gradients came in.
                (is_untraced || (is_gradient && scope.has_hidden_choice)).then_some(walk.so_far),
                cached.map(if may_be_a_scan { Cached::level_in_a_scan } else { Cached::level }),
                maker.is_none().then_some(self.given_out),
                is_unrecorded.then_some(Level::uniform(UNRECORDED_ROUNDINGS * rounding)),
                // Statistics show only a chance part of the error upstream.
                (metrics.basis == Basis::Statistics).then_some(Level::uniform(STATISTICS_ROUNDINGS * rounding)),
                is_gradient.then(|| backward::error_of_the_loss(walk, pair)).flatten(),
                noise.map(Level::of_signals),
                // A sine of a timestep is off by as much as its argument is.
                (scope.timestep > 0.0).then_some(Level::uniform(SAME_TIMESTEP * scope.timestep / ROW_WISE_LIMIT)),
            ];
            elsewhere = levels.into_iter().flatten().fold(elsewhere, Level::max);
        }

        let largest_input = scope.inputs.iter().map(|input| input.size).fold(0.0, f32::max);
        let sizes_beside =
            group.filter(|&other| step.pairs[other].is_float).filter_map(|other| step.difference(other).metrics());
        let amplification = match role {
            _ if matches!(law, Law::Sum(_)) || own_call.purpose == Purpose::Noise => 1.0,
            _ if step.is_prediction(pair) => step.pairs[pair].blend.as_ref().map_or(UNSEEN_GUIDANCE, |it| it.terms),
            // It is a product of two values that were not recorded, and has the errors of both.
            _ if is_gradient && own_call.kind == CallKind::Saved => 2.0,
            _ if is_gradient => scope.forward.map_or(1.0, |forward| forward.amplification),
            _ if scope.has_unseen_inputs && (role != Role::Attention || scope.results.is_empty()) => {
                softmax::amplification_by_sizes(walk.scope(maker_call.and_then(|call| call.parent)), rounding)
            }
            Role::Attention if !metrics.by_row.is_by_token && comes_before_the_softmax(step, pair) => 1.0,
            Role::Attention => softmax::amplification_by_sizes(scope, rounding),
            Role::Softmax => largest_input,
            // An activation that lets few elements through keeps more of their error than of their size.
            Role::Elementwise if !metrics.by_row.is_by_token && metrics.scale > 0.0 => {
                (largest_input / metrics.scale).sqrt() * ACTIVATION_SHARE
            }
            Role::Convolution | Role::Norm if metrics.picture.is_some() => gain_in_roughness(scope, metrics),
            // What is left of a row without its mean has all of the row's error.
            Role::Norm if !metrics.by_row.is_by_token => {
                ((1.0 - metrics.share_of_row_mean) / (1.0 - scope.share_of_row_mean).max(rounding)).sqrt()
            }
            // A router's weights are a softmax of the scores beside them.
            Role::Product if scope.has_choice => sizes_beside.map(|beside| beside.scale).fold(0.0, f32::max),
            Role::Sum if metrics.scale > 0.0 => largest_input / metrics.scale,
            _ => 1.0,
        };
        let module = maker.and_then(|maker| step.module_of(maker));
        let of_attention = module.filter(|_| role == Role::Attention).and_then(|module| module.block.as_ref());
        let amplification = match of_attention.and_then(|layer| self.settings.attention.get(layer)) {
            Some(error) => amplification.min(error / (HIDDEN_ROUNDINGS * rounding)),
            None => amplification,
        };
        let simulated = module.and_then(|module| self.settings.quantisation.get(&module.name));
        let quantisation = precisions.quantised.map_or(0.0, |precision| precision.rounding() as f32);
        Circumstances {
            law,
            scope: (inherits || scope.has_choice).then_some(scope),
            elsewhere,
            rounding,
            quantisation: simulated.map_or(quantisation, |error| error.hypot(rounding)),
            amplification: amplification.max(1.0),
            // `weigh` fills these three in.
            usual_size: 0.0,
            growth: None,
            is_bounded_attention: false,
            is_gradient,
            role,
            follows_unseen_norm: role == Role::Attention && follows_unseen_norm(step, pair),
            has_several_rows_for_each_token: scope.has_several_rows_for_each_token(RowsKey::of(&metrics.by_row)),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Precisions {
    pub floats: Precision,
    /// Quantisation is an op's own precision, and does not loosen the ops after it.
    pub quantised: Option<Precision>,
}

impl Precisions {
    pub fn max_rounding(self) -> f32 {
        self.quantised.unwrap_or(self.floats).rounding() as f32
    }
}

/// Rounding is rough, and most of a picture is smooth. So an op that takes off a large mean, or keeps only the edges,
/// magnifies error by as much as it makes its input rougher.
fn gain_in_roughness(scope: &Scope, metrics: &Metrics) -> f32 {
    let own = metrics.picture.as_ref().and_then(|picture| picture.roughness);
    own.zip(scope.roughness).map_or(1.0, |(own, given)| own / given)
}

/// Attention over a picture reshapes that before it makes q and k.
fn comes_before_the_softmax(step: &MeasuredStep, pair: usize) -> bool {
    let next = step.attention.get(step.attention.partition_point(|result| result.pair < pair));
    next.is_some_and(|result| result.pair > pair && step.owner_of(result.pair) == step.owner_of(pair))
}

fn follows_unseen_norm(step: &MeasuredStep, pair: usize) -> bool {
    let (own, parent) = (&step.pairs[pair], step.call_of(pair).parent);
    let earlier = step.calls[..own.call as usize].last();
    !own.is_output && earlier.is_some_and(|call| call.parent == parent && call.role == Role::Norm && !call.is_paired())
}

fn law_of<'a>(walk: &Walk<'a>, pair: usize, metrics: &Metrics, role: Role, scope: &Scope) -> Law<'a> {
    let step = walk.step;
    let derivation = &step.pairs[pair].derivation;
    if let Derivation::SumOf(terms) = derivation
        && !terms.iter().any(|&term| walk.is_mispaired[step.pairs[term as usize].call as usize])
    {
        let terms: Option<Vec<_>> = terms.iter().map(|&term| step.difference(term as usize).metrics()).collect();
        if let Some(terms) = terms.filter(|terms| sum::fits_every_row(terms, metrics)) {
            return Law::Sum(terms);
        }
    }
    match role {
        Role::Lookup => Law::RowWise,
        Role::Convolution if metrics.picture.is_some() => Law::Neighbours,
        // A norm over a picture may take its figures from all pixels.
        Role::Norm if metrics.picture.is_some() => Law::Mixing,
        Role::Product | Role::Norm if !scope.has_choice && scope.inputs.len() == 1 => Law::RowWise,
        Role::Product | Role::Norm | Role::Elementwise | Role::Softmax => Law::Unknown,
        _ if *derivation == Derivation::RowByRow => Law::Unknown,
        Role::Experts if scope.has_choice => Law::Unknown,
        Role::Experts => Law::HiddenRouting,
        _ => Law::Mixing,
    }
}
