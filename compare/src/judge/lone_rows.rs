//! The limit for one row leaves room for weights that magnify a few rows greatly, so a token that is some way off
//! already can hide a gross fault. An op's other rows show whether it has such weights.

use rustc_hash::FxHashMap;

use super::allowance::Allowance;
use super::evidence::StepEvidence;
use crate::base::place::Place;
use crate::base::tuning::{ENOUGH_ROWS, LONE_ROW_ERROR, LONE_ROW_LEAD, ROW_WISE_LIMIT, ROWS_THAT_SHOW_A_TAIL};
use crate::measure::step::MeasuredStep;
use crate::semantics::callee::Key;

/// In one step of a product or a norm. A row's growth is its error against what was expected of it.
#[derive(Clone, Copy, Default)]
pub(super) struct LargestGrowth {
    growth: f32,
    /// These two are of that row.
    error: f32,
    row: usize,
    /// These two are of the step's other rows. A few are left out, since one fault may have reached them all.
    others: usize,
    growth_of_others: f32,
}

impl LargestGrowth {
    pub fn of(allowance: &Allowance) -> Self {
        let mut largest = Self::default();
        for row in &allowance.rows {
            let growth = (row.observed - row.mixed_in - row.spill) / row.expected;
            if growth > largest.growth {
                let growth_of_others = largest.growth;
                largest = Self { growth, error: row.observed, row: row.index, others: 0, growth_of_others };
            } else {
                largest.growth_of_others = largest.growth_of_others.max(growth);
            }
        }
        match allowance.rows.len() {
            rows if rows < ENOUGH_ROWS => Self { growth_of_others: 0.0, ..largest },
            rows => Self { others: rows - 1, ..largest },
        }
    }
}

#[derive(Clone, Debug)]
pub struct LoneRow {
    pub place: Place,
    /// Among the step's tokens.
    pub row: usize,
    pub error: f32,
    pub growth: f32,
    /// These two are of the op's other rows, in all steps.
    pub others: usize,
    pub growth_of_others: f32,
}

impl LoneRow {
    fn stands_out(&self) -> bool {
        self.others >= ROWS_THAT_SHOW_A_TAIL
            && self.error > LONE_ROW_ERROR
            && self.growth > ROW_WISE_LIMIT.max(LONE_ROW_LEAD * self.growth_of_others)
    }
}

/// One op over the steps so far.
struct AtPlace {
    largest: LoneRow,
    pair: usize,
    rows: usize,
}

#[derive(Default)]
pub(super) struct LoneRows(FxHashMap<Key, AtPlace>);

impl LoneRows {
    pub fn see(&mut self, step: &MeasuredStep, evidence: &StepEvidence) {
        for (&pair, evidence) in &evidence.floats {
            let Some(LargestGrowth { growth, error, row, others, growth_of_others }) = evidence.largest_growth else {
                continue;
            };
            let own = || LoneRow { place: step.place_of(pair), row, error, growth, others, growth_of_others };
            let rows = step.difference(pair).metrics().map_or(0, |metrics| metrics.rows as usize);
            let Some(known) = self.0.get_mut(&step.place_key(pair)) else {
                self.0.insert(step.place_key(pair), AtPlace { largest: own(), pair, rows });
                continue;
            };
            if growth > known.largest.growth {
                let growth_of_others = growth_of_others.max(known.largest.growth);
                (known.largest, known.pair) =
                    (LoneRow { others: known.rows + others, growth_of_others, ..own() }, pair);
            } else {
                known.largest.others += rows;
                known.largest.growth_of_others = known.largest.growth_of_others.max(growth);
            }
            known.rows += rows;
        }
    }

    pub fn first(self) -> Option<LoneRow> {
        let standing_out = self.0.into_values().filter(|it| it.largest.stands_out());
        standing_out.min_by_key(|it| (it.largest.place.step, it.pair)).map(|it| it.largest)
    }
}
