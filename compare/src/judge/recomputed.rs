//! Holds attention against the result that was computed again from the target's own q, k and v.

use super::Signal;
use super::limits::tail_of_median;
use super::reading::{Reading, Readings, RequestReadings};
use super::scope::UNRELATED_ROWS;
use crate::base::median;
use crate::base::tuning::{ATTENTION_LIMIT, ENOUGH_ROWS, EXACT_ATTENTION, HEAD_TAIL, SKETCHED_ROW_LUCK, STEPS_POOLED};
use crate::measure::attention::{AttentionResult, RecomputedRow, SketchedAttention};
use crate::measure::step::MeasuredStep;

pub(super) struct Recomputed<'a> {
    result: &'a AttentionResult,
    /// How many times coarser a rounding is than the dumps let on, as under `--precision`.
    coarsening: f32,
}

impl<'a> Recomputed<'a> {
    pub fn new(result: &'a AttentionResult, rounding: f32) -> Self {
        Self { result, coarsening: (rounding / result.precision.rounding() as f32).max(1.0) }
    }

    /// How many times its expected error the median of `count` rows may be off.
    fn limit(&self, count: usize) -> f32 {
        let tail = 1.0 + HEAD_TAIL / (self.result.heads.max(1) as f32).sqrt();
        self.coarsening * ATTENTION_LIMIT * tail_of_median(tail, count)
    }

    /// By the worst row, or by the typical one as the median of `count`.
    fn reading(&self, rows: &[RecomputedRow], count: usize) -> Option<Reading> {
        let worst = rows.iter().max_by(|a, b| a.misfit.ratio.total_cmp(&b.misfit.ratio))?;
        // Of an even number the lower median counts, so that one of two rows cannot pass for both.
        let typical = -median(rows.iter().map(|row| -row.misfit.ratio));
        let excess = (worst.misfit.ratio / self.limit(1)).max(typical / self.limit(count));
        Some(Reading {
            token: (!self.result.is_within_step).then_some(worst.index as u32),
            ..Reading::new(Signal::RECOMPUTED, worst.misfit.error, excess)
        })
    }

    fn readings_of(&self, rows: &[RecomputedRow]) -> Option<Readings> {
        let if_repeated = if rows.len() < ENOUGH_ROWS { self.reading(rows, STEPS_POOLED * rows.len()) } else { None };
        Some(Readings { alone: self.reading(rows, rows.len())?, if_repeated })
    }

    /// The sketched rows that were computed again are those that were furthest off, so only the worst of them counts.
    fn readings_of_sketched(&self, rows: &[RecomputedRow]) -> Option<Readings> {
        let worst = rows.iter().max_by(|a, b| a.misfit.ratio.total_cmp(&b.misfit.ratio))?;
        let reading =
            Reading::new(Signal::RECOMPUTED, worst.misfit.error, worst.misfit.ratio / self.limit_of_sketched());
        Some(Readings { alone: Reading { token: Some(worst.index as u32), ..reading }, if_repeated: None })
    }

    fn limit_of_sketched(&self) -> f32 {
        SKETCHED_ROW_LUCK * self.limit(1)
    }

    /// `None` if no row was computed again.
    pub fn readings(&self) -> Option<Readings> {
        let readings = [self.readings_of(&self.result.rows), self.readings_of_sketched(&self.result.sketched.rows)];
        readings.into_iter().flatten().reduce(Readings::or)
    }

    pub fn unusual_requests(&self, step: &MeasuredStep) -> Vec<RequestReadings> {
        let of_whole = step
            .by_request(&self.result.rows, |row| row.index)
            .filter_map(|(request, rows)| Some((request, self.readings_of(rows)?)));
        let of_sketched = step
            .by_request(&self.result.sketched.rows, |row| row.index)
            .filter_map(|(request, rows)| Some((request, self.readings_of_sketched(rows)?)));
        of_whole
            .chain(of_sketched)
            .filter(|(_, readings)| readings.are_unusual())
            .map(|(request, readings)| RequestReadings { request, readings })
            .collect()
    }

    /// Each row, with how many times the limit for a single row it reaches.
    pub fn excesses(&self) -> impl Iterator<Item = (usize, f32)> {
        let of_whole = self.result.rows.iter().map(|row| (row.index, row.misfit.ratio / self.limit(1)));
        let sketched = self.result.sketched.rows.iter();
        of_whole.chain(sketched.map(|row| (row.index, row.misfit.ratio / self.limit_of_sketched())))
    }

    /// The smallest error in one sketched row that would be over the limit. `None` unless they were computed again.
    pub fn catches_in_a_sketched_row(&self) -> Option<f32> {
        let SketchedAttention { rows, left_out, unchecked } = &self.result.sketched;
        let catches = self.limit_of_sketched() * median(rows.iter().map(|row| row.misfit.expected));
        (!rows.is_empty()).then_some(catches.max(*left_out).max(*unchecked))
    }

    /// What rounding is expected to do to the row that it does most to.
    pub fn own_error(&self) -> f32 {
        self.coarsening * self.result.rows.iter().map(|row| row.misfit.expected).fold(0.0, f32::max)
    }

    /// The smallest error in every row of this step that would be over the limit. Where no row was computed again, it
    /// is what the rows are off by at most.
    pub fn catches(&self) -> f32 {
        let rows = &self.result.rows;
        if rows.is_empty() {
            return self.result.left_out;
        }
        let catches = self.limit(rows.len()) * median(rows.iter().map(|row| row.misfit.expected));
        // An unfused kernel might be wholly off by rounding. This one is not, and a larger error would be a doubt.
        let is_seen_to_be_right = rows.iter().all(|row| row.misfit.error <= EXACT_ATTENTION);
        if catches >= UNRELATED_ROWS && is_seen_to_be_right { EXACT_ATTENTION } else { catches }
    }
}
