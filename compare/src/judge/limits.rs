//! How far off the median of some number of rows may be. The fewer they are, the more room luck needs.

use super::allowance::{Allowance, RowAllowance};
use super::scope::OPPOSITE_ROWS;
use crate::base::tuning::{
    ENOUGH_ROWS, LARGE_ROW_ERROR, MIXING_DIRECTED_SHARE, ROW_TAIL, ROW_WISE_DIRECTED_SHARE, SHORTEST_ROW,
};
use crate::base::{median, together};

#[derive(Clone, Copy)]
pub struct Limits<'a> {
    pub allowance: &'a Allowance,
    /// The number of rows to judge by, which may be more than the tensor has.
    pub count: usize,
    /// What the limit is multiplied by, since the median of only `count` rows has its luck.
    pub tail: f32,
    calibrated_tail: f32,
    /// The share of a row's noise that is left in the median.
    among_rows: f32,
}

/// What a limit is multiplied by for the median of `count` rows, if it is multiplied by `tail` for one row.
pub fn tail_of_median(tail: f32, count: usize) -> f32 {
    if count <= 1 { tail } else { tail.powf((count as f32).sqrt().recip()) }
}

impl<'a> Limits<'a> {
    pub fn new(allowance: &'a Allowance, count: usize) -> Self {
        let [tail, calibrated_tail] =
            [allowance.tail, allowance.calibrated_tail].map(|tail| tail_of_median(tail, count));
        Self { allowance, count, tail, calibrated_tail, among_rows: (count.max(1) as f32).sqrt().recip() }
    }

    /// For the error of rows like this one.
    pub fn error(&self, row: &RowAllowance) -> f32 {
        self.error_with(self.calibrated_tail, row)
    }

    fn error_with(&self, tail: f32, row: &RowAllowance) -> f32 {
        let mut of_rounding = self.allowance.factor * tail * row.expected;
        // An error that is large already cannot grow as a small one does.
        if self.allowance.is_row_wise && self.count >= ENOUGH_ROWS {
            of_rounding /= together(of_rounding / OPPOSITE_ROWS, 1.0);
        }
        // Luck multiplies a small error many times, but does not turn one token's row into another.
        if self.allowance.keeps_tokens_apart && self.count <= 1 {
            of_rounding = of_rounding.min(LARGE_ROW_ERROR.max(ROW_TAIL * self.allowance.factor * row.expected));
        }
        of_rounding + row.mixed_in + row.rerouted + row.spill / self.count.max(1) as f32
    }

    /// The same for a gain or an offset. Noise shows as one by chance, the less the more numbers there are. A trained
    /// model's row counts for a few numbers however wide it is. The `common_share`, which all its channels share,
    /// counts for one number.
    pub fn directed(&self, row: &RowAllowance, common_share: f32) -> f32 {
        self.directed_if(self.allowance.is_row_wise, row, common_share)
    }

    fn directed_if(&self, is_row_wise: bool, row: &RowAllowance, common_share: f32) -> f32 {
        let Self { allowance, count, among_rows, .. } = *self;
        let by_chance = among_rows * together((allowance.width.min(SHORTEST_ROW) as f32).sqrt().recip(), common_share);
        // One row in many has nearly all of its error in one direction, and a median of a few may fall on it.
        let by_chance = together(by_chance, MIXING_DIRECTED_SHARE * allowance.likeness.max(1.0 / count.max(1) as f32));
        let share = if is_row_wise {
            // A large error is no longer rounding, and the larger it is, the more of it has a direction.
            together(ROW_WISE_DIRECTED_SHARE, row.expected / ROW_TAIL)
        } else {
            allowance.directed_share
        };
        // Each row goes to other experts by itself, so those changes cancel among rows.
        let cancelled = row.rerouted * (1.0 - among_rows);
        (self.error_with(self.tail, row) - cancelled) * (share + by_chance) + allowance.constant_rounding
    }

    pub fn gain(&self, row: &RowAllowance) -> f32 {
        self.directed(row, self.common_share())
    }

    /// A module that holds an adapter is a product, whatever its children make it look like.
    pub fn along_adapter(&self, row: &RowAllowance) -> f32 {
        self.directed_if(true, row, self.common_share()) + row.adapter_slack
    }

    fn common_share(&self) -> f32 {
        self.allowance.common_mode.powi(2).max(self.allowance.concentration)
    }

    /// The smallest error in every row that would be over the limit.
    pub fn typical(&self) -> f32 {
        median(self.allowance.rows.iter().map(|row| self.error(row)))
    }

    /// The same in terms of each row's own size, however small that is.
    pub fn catches(&self) -> f32 {
        median(self.allowance.rows.iter().map(|row| self.error(row) / row.size_weight))
    }
}
