//! The bound on attention that cannot be computed again has room for luck, and for other tokens' keys. A fault could
//! use that room as well, so a large error that needs it is a doubt.

use super::allowance::{Allowance, RowAllowance};
use super::reading::Readings;
use crate::base::median;
use crate::base::tuning::{GROSS_ROW_GROWTH, GROSS_ROW_OF_ATTENTION, NEAR_MISS, SKETCH_UNDERSTATES, SKETCHED_ROW_LUCK};
use crate::measure::step::MeasuredStep;

/// The least that sketches may give for the median of so many rows, if each has this error.
pub(super) fn as_sketched(error: f32, rows: usize) -> f32 {
    error * (1.0 - SKETCH_UNDERSTATES / (rows as f32).sqrt())
}

/// The largest error that the rows' own inputs do not explain: a request's typical one, or a gross one in any row.
pub(super) fn beyond_own_inputs(step: &MeasuredStep, allowance: &Allowance) -> Option<f32> {
    let growth = |row: &RowAllowance| row.observed / row.expected;
    let of_request = |(_, rows): (u32, &[RowAllowance])| {
        let error = median(rows.iter().map(|row| row.observed));
        (error >= as_sketched(NEAR_MISS, rows.len()) && median(rows.iter().map(growth)) > 1.0).then_some(error)
    };
    let of_row = |row: &RowAllowance| {
        let is_gross = row.observed >= as_sketched(GROSS_ROW_OF_ATTENTION, 1) && growth(row) > GROSS_ROW_GROWTH;
        is_gross.then_some(row.observed)
    };
    let of_requests = step.by_request(&allowance.rows, |row| row.index).filter_map(of_request);
    of_requests.chain(allowance.rows.iter().filter_map(of_row)).reduce(f32::max)
}

/// The same for a scan, whose state may pass one earlier token's error on in full. That token excuses a gross row, but
/// not most of a request's rows.
pub(super) fn beyond_a_scans_inputs(step: &MeasuredStep, allowance: &Allowance) -> Option<f32> {
    let of_request = |(_, rows): (u32, &[RowAllowance])| {
        let error = median(rows.iter().map(|row| row.observed));
        let growth = median(rows.iter().map(|row| row.observed / row.expected));
        (error >= NEAR_MISS && growth > GROSS_ROW_GROWTH).then_some(error)
    };
    let of_row = |row: &RowAllowance| {
        let least = GROSS_ROW_OF_ATTENTION.max(GROSS_ROW_GROWTH * (row.expected + row.spill));
        (row.observed > least).then_some(row.observed)
    };
    let of_requests = step.by_request(&allowance.rows, |row| row.index).filter_map(of_request);
    of_requests.chain(allowance.rows.iter().filter_map(of_row)).reduce(f32::max)
}

/// Healthy attention has gross rows, and summaries show nothing of why. So a few such rows that are only just over
/// their bound are left to the next steps, and are a doubt if those do not show them again.
pub(super) fn leave_room_for_luck(readings: &mut Readings) {
    let alone = &mut readings.alone;
    let stays_unusual = readings.if_repeated.is_some_and(|reading| reading.is_over());
    if stays_unusual && alone.observed >= GROSS_ROW_OF_ATTENTION && alone.excess < SKETCHED_ROW_LUCK {
        alone.excess /= SKETCHED_ROW_LUCK;
    }
}
