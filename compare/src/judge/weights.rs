//! Which differences between weights matter, and to which module.

use probe_core::format::record::CallKind;
use probe_core::value::Name;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Settings;
use crate::measure::MeasuredRank;
use crate::measure::metrics::Metrics;
use crate::measure::step::Pair;
use crate::measure::values::Difference;
use crate::measure::weights::WeightPair;
use crate::precision::Precision;

/// Below this, float16 keeps too few bits for a relative error to mean anything.
const SMALLEST_FP16_STEP: f64 = 6e-8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// Equal, but for the rounding of a cast.
    Same,
    /// Only one side has it, or the two are stored in forms that cannot be compared.
    Unknown,
    /// It differs in a way that may be harmless, so it only serves to explain a wrong output.
    Suspect,
    /// A divergence in itself.
    Different,
}

fn precisions(weight: &WeightPair) -> [Option<Precision>; 2] {
    weight.layouts.each_ref().map(|layout| layout.as_ref().and_then(Precision::of_weight))
}

fn is_beyond_a_cast(metrics: &Metrics, stored: Precision, stated: Option<Precision>) -> bool {
    let underflow = stored == Precision::Fp16 && metrics.relative_l2 * f64::from(metrics.scale) < SMALLEST_FP16_STEP;
    metrics.relative_l2 > 2.0 * stated.unwrap_or(stored).rounding() && !underflow
}

/// For a weight that is listed among a call's values.
pub fn listed_weight_differs(pair: &Pair, difference: &Difference, settings: &Settings) -> bool {
    let Difference::Floats(metrics) = difference else { return true };
    let stored = pair.precision.max(Precision::Fp32);
    let stated = settings.precision.filter(|&stated| stated > stored);
    let bits_differ = metrics.shows_other_bits() && !pair.dtypes_differ && stated.is_none();
    metrics.special_mismatches > 0 || is_beyond_a_cast(metrics, stored, stated) || bits_differ
}

pub fn standing(weight: &WeightPair, settings: &Settings) -> Standing {
    let [target, golden] = precisions(weight);
    if target != golden && target.max(golden).is_some_and(Precision::is_quantized) {
        return Standing::Unknown;
    }
    let stored = target.max(golden).max(Some(Precision::Fp32)).unwrap_or_default();
    let stated = settings.precision.filter(|&stated| stated > stored);
    let threshold = settings.thresholds.iter().rfind(|threshold| threshold.covers_path(&weight.module));
    let differs = match (&weight.difference, threshold) {
        (Difference::Skipped(_), _) => return Standing::Unknown,
        (Difference::Shape, _) => return Standing::Suspect,
        (Difference::Floats(metrics), _) if metrics.special_mismatches > 0 => true,
        (Difference::Floats(metrics), Some(threshold)) => metrics.relative_l2 > threshold.limit,
        (Difference::Floats(metrics), None) => {
            // Each device computes its own buffers, but parameters of one dtype come from one file.
            is_beyond_a_cast(metrics, stored, stated) || (weight.bits_differ && !weight.buffer && stated.is_none())
        }
        (difference, _) => !difference.is_identical(),
    };
    let rearranged = weight.same_statistics && weight.difference.metrics().is_some_and(|m| m.relative_l2 > 0.5);
    match differs {
        false => Standing::Same,
        true if weight.buffer || rearranged => Standing::Suspect,
        true => Standing::Different,
    }
}

/// What the weights say about one module that ran.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owned {
    pub precision: Precision,
    /// The weight that differs most surely.
    pub differing: Option<(Standing, usize)>,
}

/// A module that never runs may still lend its weights to the code around it, so they go to the nearest that does.
pub fn by_module(rank: &MeasuredRank, settings: &Settings) -> FxHashMap<Name, Owned> {
    let calls = rank.steps.iter().flat_map(|step| &step.calls);
    let ran: FxHashSet<&str> =
        calls.filter(|call| call.kind == CallKind::Module).map(|call| call.name.as_str()).collect();
    let mut owners = FxHashMap::<Name, Owned>::default();
    for (index, weight) in rank.weights.iter().enumerate() {
        let mut outwards = std::iter::successors(Some(weight.module.as_str()), |path| {
            (!path.is_empty()).then(|| path.rsplit_once('.').map_or("", |(parent, _)| parent))
        });
        let Some(owner) = outwards.find(|path| ran.contains(path)) else { continue };
        let (owned, is_own) = (owners.entry(owner.into()).or_default(), owner == weight.module);
        if is_own && (!weight.buffer || weight.name.contains("weight")) {
            owned.precision = precisions(weight).into_iter().flatten().fold(owned.precision, Precision::max);
        }
        let standing = standing(weight, settings).min(if is_own { Standing::Different } else { Standing::Suspect });
        if standing >= Standing::Suspect && owned.differing.is_none_or(|(worst, _)| standing > worst) {
            owned.differing = Some((standing, index));
        }
    }
    owners
}
