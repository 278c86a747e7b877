//! A sum, such as a residual connection, is never further off than its terms together.

use super::Signal;
use super::reading::{Reading, Readings};
use super::scope::RowsKey;
use crate::base::together;
use crate::base::tuning::{FAR_OFF_ROW, HIDDEN_ROUNDINGS, ROOM_ABOVE_BOUND, ROW_TAIL, ROW_WISE_LIMIT, SUM_RESIDUAL};
use crate::measure::blends::Blend;
use crate::measure::metrics::Metrics;
use crate::measure::residuals::Residual;
use crate::measure::rows::RowError;
use crate::semantics::denoising::Blended;

/// A sum is recognised by one row. Others may come from elsewhere, as an image's do among a prompt's embeddings.
pub fn fits_every_row(terms: &[&Metrics], sum: &Metrics) -> bool {
    if terms.iter().any(|term| RowsKey::of(&term.by_row) != RowsKey::of(&sum.by_row)) {
        return false;
    }
    sum.by_row.errors.iter().enumerate().all(|(index, row)| {
        let is_sketched = |metrics: &&Metrics| metrics.by_row.errors[index].is_some_and(|row| row.is_sketched);
        let (Some(row), false) = (row, terms.iter().chain([&sum]).any(is_sketched)) else { return true };
        let sizes = terms.iter().map(|term| term.by_row.errors[index].map_or(0.0, |row| row.size));
        let most: f32 = sizes.clone().sum();
        let least = 2.0 * sizes.fold(0.0, f32::max) - most;
        (least - SUM_RESIDUAL * most..=most + SUM_RESIDUAL * most).contains(&row.size)
    })
}

/// Against one row of the sum: the error that may have been magnified, and that which can only have been added.
pub fn errors(terms: &[&Metrics], index: usize, row: &RowError, rounding: f32, terms_have_errors: bool) -> (f32, f32) {
    let (mut magnified, mut added) = (0.0f32, 0.0);
    for term in terms.iter().filter_map(|term| term.by_row.errors[index]) {
        let weight = if term.size > 0.0 && row.size > 0.0 { term.size / row.size } else { 1.0 };
        // Each term may have been rounded once more on its way.
        magnified = together(magnified, weight * rounding);
        if terms_have_errors {
            added += weight * term.error;
            // The bound is for a whole row, and says little of what lies beside outlier channels.
            if row.outliers_hide_error {
                magnified = magnified.max(term.error.max(term.bulk_error));
            }
        }
    }
    // A row may come right up to the bound, and must not seem to be near its limit then.
    (magnified, added * ROOM_ABOVE_BOUND)
}

/// Holds a row against the sum of the target's own terms. A term too small to be recognised may be part of it.
pub(super) fn readings(residual: Residual, rounding: f32) -> Readings {
    let limit = FAR_OFF_ROW + ROW_TAIL * ROW_WISE_LIMIT * rounding * residual.terms;
    let reading = Reading::new(Signal::SUM, residual.error, residual.error / limit);
    Readings { alone: Reading { token: Some(residual.token), ..reading }, if_repeated: None }
}

/// The golden run's own error shows what the factors leave out, such as a rescaling.
pub(super) fn limit_of_blend(blend: &Blend, rounding: f32) -> f32 {
    // Guidance magnifies rounding, but no other guidance scale would explain rounding.
    let has_other_scale = blend.of == Blended::Prediction && blend.other_factors.is_some();
    let roundings = if has_other_scale { 1.0 } else { blend.terms.max(1.0) };
    ROW_WISE_LIMIT * together(blend.errors.golden, HIDDEN_ROUNDINGS * roundings * rounding)
}

/// Holds a value against what the golden run's factors make of the target's own terms.
pub(super) fn of_blend(blend: &Blend, rounding: f32) -> Readings {
    let error = blend.errors.target;
    Readings { alone: Reading::new(Signal::BLEND, error, error / limit_of_blend(blend, rounding)), if_repeated: None }
}
