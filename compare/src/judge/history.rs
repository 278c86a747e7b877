//! What the same place showed in other steps. One token's error has a long tail, which only its neighbours reveal.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};

use super::rule::{Ruling, Signal, has_few_rows};
use crate::measure::MeasuredRank;
use crate::measure::metrics::Metrics;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;

/// A fault in a kernel shows again within this many steps.
pub const STEPS_AHEAD: usize = 3;

pub struct History<'a> {
    steps: &'a [MeasuredStep],
    step_count: usize,
    /// The golden run's median size at each place. No fault of the target's can move it.
    usual_scales: FxHashMap<u64, f32>,
}

/// The same for the same op in every step; with `any_layer`, in every layer too.
pub fn place_key(step: &MeasuredStep, pair: usize, any_layer: bool) -> u64 {
    let (mut hasher, call) = (FxHasher::default(), step.call_of(pair));
    let module = step.module_of(step.pairs[pair].call).map_or("", |module| &module.name);
    for part in module.split('.').filter(|part| !(any_layer && part.bytes().all(|byte| byte.is_ascii_digit()))) {
        part.hash(&mut hasher);
    }
    (&call.class, (call.name != module).then_some(&call.name), &step.pairs[pair].slot).hash(&mut hasher);
    hasher.finish()
}

fn floats(step: &MeasuredStep) -> impl Iterator<Item = (usize, &Metrics)> {
    (0..step.pairs.len()).filter_map(|pair| match step.difference(pair) {
        Difference::Floats(metrics) => Some((pair, &**metrics)),
        _ => None,
    })
}

impl<'a> History<'a> {
    pub fn new(&MeasuredRank { ref steps, step_count, .. }: &'a MeasuredRank) -> Self {
        let mut scales = FxHashMap::<u64, Vec<f32>>::default();
        for step in steps {
            for (pair, metrics) in floats(step).filter(|&(pair, m)| step.original(pair) == pair && has_few_rows(m)) {
                scales.entry(place_key(step, pair, false)).or_default().push(metrics.scale);
            }
        }
        let median = |mut values: Vec<f32>| {
            let middle = values.len() / 2;
            *values.select_nth_unstable_by(middle, f32::total_cmp).1
        };
        Self {
            steps,
            step_count,
            usual_scales: scales.into_iter().map(|(place, values)| (place, median(values))).collect(),
        }
    }

    /// How many times smaller than usual the golden tensor is. Where terms cancel, their error does not.
    pub fn cancellation(&self, step: &MeasuredStep, pair: usize, metrics: &Metrics) -> f32 {
        let usual = (has_few_rows(metrics) && metrics.scale > 0.0)
            .then(|| self.usual_scales.get(&place_key(step, pair, false)));
        usual.flatten().map_or(1.0, |usual| (usual / metrics.scale).max(1.0))
    }

    /// Whether this is one token's modest excess that the following steps do not repeat. A longer run meets rarer
    /// tokens, so it may go further over its limit.
    pub fn is_passing_spike(&self, step: &MeasuredStep, pair: usize, metrics: &Metrics, ruling: &Ruling) -> bool {
        let modest = 2.0 + (self.step_count as f32 / 4.0).log2().max(0.0) / 2.0;
        if !has_few_rows(metrics) || ruling.signal == Signal::Threshold || ruling.observed > modest * ruling.limit {
            return false;
        }
        let place = place_key(step, pair, false);
        let later = self.steps[self.steps.partition_point(|other| other.step <= step.step)..].iter().take(STEPS_AHEAD);
        let at_place =
            |later: &'a MeasuredStep| floats(later).filter(move |&(pair, _)| place_key(later, pair, false) == place);
        let levels: Vec<f32> = later.flat_map(at_place).map(|(_, metrics)| ruling.signal.of(metrics)).collect();
        let repeats = levels.iter().filter(|&&level| level > ruling.observed / 2.0).count();
        2 * repeats < levels.len()
    }
}
