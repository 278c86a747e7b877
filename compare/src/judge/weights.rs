//! Which differences between weights matter, and to which module.

use std::sync::Arc;

use probe_core::format::record::CallKind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Settings;
use crate::base::Both;
use crate::base::precision::Precision;
use crate::base::tuning::{
    CAST_ROUNDINGS, DRIFTED_WEIGHTS, FLATTENED_ROUNDINGS, QUANTISED_GAIN_ROUNDINGS, QUANTISED_WEIGHT_ROUNDINGS,
    REARRANGED_WEIGHT, SAME_TOTALS, TOTALS_ROUNDINGS,
};
use crate::measure::metrics::Metrics;
use crate::measure::step::{MeasuredStep, Pair};
use crate::measure::values::Difference;
use crate::measure::weights::{Totals, WeightPair};
use crate::semantics::callee::Address;

/// Below this, float16 keeps too few bits for a relative error to mean anything.
const SMALLEST_FP16_STEP: f64 = 6e-8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightStatus {
    /// Equal, but for the rounding of a cast.
    Same,
    /// Only one side has it, or the two are stored in forms that cannot be compared.
    Unknown,
    /// It differs in a way that may be harmless, so it only serves to explain a wrong output.
    Suspect,
    /// A divergence in itself.
    Different,
}

fn precisions(weight: &WeightPair) -> Both<Option<Precision>> {
    weight.layouts.as_ref().map(|layout| layout.as_ref().and_then(Precision::of_weight))
}

fn is_beyond_a_cast(metrics: &Metrics, stored: Precision, stated: Option<Precision>) -> bool {
    let underflow = stored == Precision::Fp16 && metrics.relative_l2 * f64::from(metrics.scale) < SMALLEST_FP16_STEP;
    metrics.relative_l2 > CAST_ROUNDINGS * stated.unwrap_or(stored).rounding() && !underflow
}

/// For a weight that is listed among a call's values.
pub(super) fn listed_weight_differs(pair: &Pair, difference: &Difference, settings: &Settings) -> bool {
    let Difference::Floats(metrics) = difference else { return true };
    let stored = pair.precision().max(Precision::Fp32);
    let stated = settings.precision.filter(|&stated| stated > stored);
    let bits_differ = metrics.shows_other_bits() && !pair.dtypes_differ() && stated.is_none();
    let is_far_off = match stated {
        None if stored.is_quantized() => is_beyond_quantisation(metrics, stored),
        _ => is_beyond_a_cast(metrics, stored, stated),
    };
    // One wrong row of a large table does not show in the whole.
    let has_a_wrong_row = metrics.elements.is_some()
        && f64::from(metrics.signals.worst_row)
            > CAST_ROUNDINGS * stated.unwrap_or(stored).max(Precision::Bf16).rounding()
        && f64::from(metrics.scale) > SMALLEST_FP16_STEP / Precision::Bf16.rounding();
    metrics.special_mismatches > 0 || is_far_off || has_a_wrong_row || bits_differ
}

/// Quantisation adds noise, and shrinks a weight only by about the square of that.
fn is_beyond_quantisation(metrics: &Metrics, stored: Precision) -> bool {
    let allowed_gain = 2.0 * metrics.relative_l2.powi(2) + QUANTISED_GAIN_ROUNDINGS * stored.rounding();
    metrics.relative_l2 > QUANTISED_WEIGHT_ROUNDINGS * stored.rounding()
        || f64::from(metrics.signals.gain.abs()) > allowed_gain.min(stored.rounding())
}

pub fn weight_status(weight: &WeightPair, settings: &Settings) -> WeightStatus {
    let have_other_totals = weight.totals.is_some_and(|Totals { distance, cast }| {
        distance > SAME_TOTALS + TOTALS_ROUNDINGS * cast.max(settings.precision).map_or(0.0, Precision::rounding)
    });
    let Both { target, golden } = precisions(weight);
    if target != golden && target.max(golden).is_some_and(Precision::is_quantized) {
        return WeightStatus::Unknown;
    }
    let stored = target.max(golden).max(Some(Precision::Fp32)).unwrap_or_default();
    let stated = settings.precision.filter(|&stated| stated > stored);
    let threshold = settings.thresholds.iter().rfind(|threshold| threshold.covers_path(&weight.module));
    let differs = match (&weight.difference, threshold) {
        (_, Some(_)) if weight.is_of_parts() => return WeightStatus::Unknown,
        (_, None) if weight.is_of_parts() => have_other_totals,
        (Difference::Skipped(_), _) => return WeightStatus::Unknown,
        (Difference::Shape, _) => return WeightStatus::Suspect,
        (Difference::Floats(metrics), _) if metrics.special_mismatches > 0 => true,
        (Difference::Floats(metrics), Some(threshold)) => metrics.relative_l2 > threshold.limit,
        (Difference::Floats(metrics), None) => {
            // Each device computes its own buffers, but parameters of one dtype come from one file.
            is_beyond_a_cast(metrics, stored, stated)
                || have_other_totals
                || (weight.bits_differ && !weight.buffer && stated.is_none())
        }
        (difference, _) => !difference.is_identical(),
    };
    let rearranged =
        weight.same_statistics && weight.difference.metrics().is_some_and(|m| m.relative_l2 > REARRANGED_WEIGHT);
    match differs {
        false => WeightStatus::Same,
        true if weight.buffer || rearranged || weight.update.may_be_unseen => WeightStatus::Suspect,
        true => WeightStatus::Different,
    }
}

/// What the weights say about one module that ran.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Owned {
    pub precision: Precision,
    /// The weight that differs most surely.
    pub differing: Option<(WeightStatus, usize)>,
    /// A weight whose elements the target's cast has made all but equal. That does no harm in a norm, but a router's
    /// biases matter only by how they differ.
    pub flattened: Option<usize>,
}

#[derive(Default)]
pub(super) struct OwnedWeights {
    ran: FxHashSet<Address>,
    /// A step's statuses are assigned later, and need it as it was in that step.
    pub by_module: Arc<FxHashMap<Address, Owned>>,
    /// For each weight, the index of its pair for the current step.
    current: Vec<usize>,
    /// How many pairs have been taken into that.
    taken: usize,
}

impl OwnedWeights {
    pub fn get(&self, module: &Address) -> Option<&Owned> {
        self.by_module.get(module)
    }

    /// A module that never runs may still lend its weights to the code around it, so they go to the nearest that does.
    pub fn meet(&mut self, step: &MeasuredStep, weights: &[WeightPair], settings: &Settings) {
        let known = self.ran.len();
        self.ran
            .extend(step.calls.iter().filter(|call| call.kind == CallKind::Module).map(|call| call.address.clone()));
        let taken = self.taken;
        while let Some(weight) = weights.get(self.taken) {
            match weight.update.replaces {
                None => self.current.push(self.taken),
                Some((first, from)) if from <= step.step => self.current[first] = self.taken,
                Some(_) => break,
            }
            self.taken += 1;
        }
        if self.ran.len() == known && self.taken == taken {
            return;
        }
        let mut by_module = FxHashMap::<Address, Owned>::default();
        let have_drifted = have_drifted(self.current.iter().map(|&index| &weights[index]), settings);
        for (index, weight) in self.current.iter().map(|&index| (index, &weights[index])) {
            let Some(owner) = weight.address.outwards().find(|address| self.ran.contains(address)) else { continue };
            let is_own = owner == weight.address;
            let owned = by_module.entry(owner).or_default();
            if is_own && weight.is_from_checkpoint {
                owned.precision = precisions(weight).into_iter().flatten().fold(owned.precision, Precision::max);
            }
            if is_own && is_flattened(weight) {
                owned.flattened = Some(index);
            }
            let weight_status =
                weight_status(weight, settings).min(if is_own && !(have_drifted && is_updated(weight)) {
                    WeightStatus::Different
                } else {
                    WeightStatus::Suspect
                });
            if weight_status >= WeightStatus::Suspect && owned.differing.is_none_or(|(worst, _)| weight_status > worst)
            {
                owned.differing = Some((weight_status, index));
            }
        }
        self.by_module = Arc::new(by_module);
    }
}

fn is_updated(weight: &WeightPair) -> bool {
    weight.update.since.any(|since| since.is_some())
}

/// Two trainers take slightly other steps, so that most of their weights differ. A sync gives both runs the same.
fn have_drifted<'a>(weights: impl Iterator<Item = &'a WeightPair>, settings: &Settings) -> bool {
    let (mut updated, mut drifted) = (0, 0);
    for weight in weights.filter(|weight| is_updated(weight)) {
        let has_two_dtypes = precisions(weight).complete().is_some_and(|both| !both.are_equal());
        let is_cast = has_two_dtypes || weight.totals.is_some_and(|it| it.cast.is_some());
        let differs = weight_status(weight, settings) >= WeightStatus::Suspect || is_cast;
        updated += 1;
        drifted += usize::from(differs && weight.update.stale.is_none());
    }
    drifted * DRIFTED_WEIGHTS > updated
}

/// Against the spread of its elements, its cast is more error than a router's choices may bear.
fn is_flattened(weight: &WeightPair) -> bool {
    let Some(stored) = precisions(weight).complete().filter(|it| it.target > it.golden && !it.target.is_quantized())
    else {
        return false;
    };
    let allowed = FLATTENED_ROUNDINGS * stored.target.rounding();
    weight.difference.metrics().is_some_and(|metrics| metrics.relative_l2 > allowed * weight.spread)
}
