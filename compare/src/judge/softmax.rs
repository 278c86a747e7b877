//! How much the softmax in attention may magnify error, where it is not computed again.

use super::scope::Scope;
use crate::base::tuning::{HIDDEN_ROUNDINGS, SCORE_SHARE};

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
