//! A classifier has one row of logits for each sample, and no later op or step that could bear a fault out.
//!
//! Noise may move a row's mean, which looks like a gain. It does not also stretch the distances between the classes.

use super::Signal;
use super::allowance::Allowance;
use super::reading::Reading;
use crate::base::median;
use crate::base::tuning::{CLASS_GAIN_SHARE, ENOUGH_ROWS};
use crate::measure::step::MeasuredStep;

/// `None` unless the pair holds such logits.
pub(super) fn gain(step: &MeasuredStep, pair: usize, allowance: &Allowance) -> Option<Reading> {
    let impact = step.impact.as_ref().filter(|impact| step.original(impact.pair) == pair && !impact.is_estimate)?;
    let rows = &allowance.rows;
    if step.tokens > 0 || !allowance.is_row_wise || rows.len() >= ENOUGH_ROWS || rows.len() != impact.tokens.len() {
        return None;
    }
    let gains = rows.iter().zip(&impact.tokens).flat_map(|(row, logits)| [row.own_gain, logits.stretch]);
    let (least, most) = gains.fold((f32::MAX, f32::MIN), |(least, most), gain| (least.min(gain), most.max(gain)));
    let shared = if least <= most { 0f32.clamp(least, most) } else { 0.0 };
    let by_chance = CLASS_GAIN_SHARE * median(rows.iter().map(|row| row.expected)) / (rows.len() as f32).sqrt();
    Some(Reading::new(Signal::GAIN, shared.abs(), shared / (by_chance + allowance.constant_rounding)))
}
