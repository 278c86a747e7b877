//! Tokens that choose other experts or keys. A few are flips at near-ties; too many, or one that is no tie, are a fault.

use super::scope::{RowsKey, Scope};
use crate::base::tuning::{FLIP_EVIDENCE, FLIPS_PER_ERROR};
use crate::measure::choices::Choice;

/// Sums over rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flips {
    pub rows: usize,
    /// Of the shares of choices that differ, and of the most that the error going in would explain.
    pub replaced: f32,
    pub expected: f32,
    /// These two are `Scores`' figures, or 0.
    pub golden_takes_best: usize,
    pub passed_over: f32,
}

impl Flips {
    /// `own_error` is what the op adds to the error of its inputs, which are exact if there is no `scope`.
    pub fn of(choice: &Choice, scope: Option<&Scope>, own_error: f32) -> Self {
        let key = RowsKey::of_choice(choice);
        let beside = scope.map_or(0.0, |scope| scope.level_beside(key).overall);
        let scores = choice.scores.unwrap_or_default();
        let mut flips =
            Self { golden_takes_best: scores.golden_takes_best, passed_over: scores.passed_over, ..Self::default() };
        for (token, replaced) in choice.replaced.iter().enumerate() {
            let Some(replaced) = replaced else { continue };
            let error = scope.map_or(0.0, |scope| scope.row(key, token).error).max(beside).hypot(own_error);
            flips.rows += 1;
            flips.replaced += replaced;
            flips.expected += (FLIPS_PER_ERROR * error).min(1.0);
        }
        flips
    }

    pub fn add(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            replaced: self.replaced + other.replaced,
            expected: self.expected + other.expected,
            golden_takes_best: self.golden_takes_best + other.golden_takes_best,
            passed_over: self.passed_over.max(other.passed_over),
        }
    }

    pub fn share(self) -> f32 {
        self.replaced / self.rows.max(1) as f32
    }

    pub fn expected_share(self) -> f32 {
        self.expected / self.rows.max(1) as f32
    }

    /// By Hoeffding's bound, which holds for any shares between 0 and 1.
    pub fn are_too_many(self) -> bool {
        let (seen, expected) = (self.share(), self.expected_share());
        let term = |seen: f32, expected: f32| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
        seen > expected && self.rows as f32 * (term(seen, expected) + term(1.0 - seen, 1.0 - expected)) > FLIP_EVIDENCE
    }
}
