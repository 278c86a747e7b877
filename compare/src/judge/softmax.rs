//! How much the softmax in attention magnifies error.

use rustc_hash::{FxHashMap, FxHashSet};

use super::scope::Scope;
use crate::base::median;
use crate::base::tuning::{HIDDEN_ROUNDINGS, MIXING_LIMIT, SCORE_SHARE};

/// A median needs this many layers, and gains nothing from more than the second number.
const FEWEST_LAYERS: usize = 3;
const MOST_LAYERS: usize = 128;

/// A softmax magnifies the error of q and k, which are the largest things in hand, and not that of v. One operand
/// alone is a fused projection.
pub fn amplification_by_sizes(scope: &Scope, rounding: f32) -> f32 {
    let mut operands = if scope.results.is_empty() { &scope.inputs } else { &scope.results }.clone();
    operands.sort_by(|a, b| b.size.total_cmp(&a.size));
    let Some(first) = operands.first() else { return 1.0 };
    let second = operands.get(1).unwrap_or(first);
    let own_error = HIDDEN_ROUNDINGS * rounding;
    let share_of_error = first.error.max(second.error).hypot(own_error) / scope.level().median.hypot(own_error);
    (SCORE_SHARE * first.size * second.size * share_of_error).max(1.0)
}

/// No dump shows what a model scales its scores by. Its earlier layers show whether the sizes overstate them.
#[derive(Default)]
pub struct Calibration {
    /// By kernel: what share of the error that was expected came about.
    shares: FxHashMap<u64, Vec<f32>>,
    /// Each layer counts once, so that a fault which begins later cannot raise its own limit.
    places: FxHashSet<u64>,
}

impl Calibration {
    /// It is never more than `by_sizes`, so a fault in every layer cannot excuse itself.
    pub fn amplification(&self, kernel: u64, by_sizes: f32) -> f32 {
        match self.shares.get(&kernel) {
            Some(shares) if shares.len() >= FEWEST_LAYERS => {
                (by_sizes * MIXING_LIMIT * median(shares.iter().copied())).clamp(1.0, by_sizes)
            }
            _ => by_sizes,
        }
    }

    /// `growth` is the error of a result against what was expected without any amplification.
    pub fn learn(&mut self, kernel: u64, place: u64, by_sizes: f32, growth: f32) {
        let shares = self.shares.entry(kernel).or_default();
        if shares.len() < MOST_LAYERS && self.places.insert(place) {
            shares.push(growth / by_sizes);
        }
    }
}
