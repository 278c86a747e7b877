//! A tensor's error, token by token where its rows are tokens.

use serde::{Deserialize, Serialize};

use super::metrics::relative;
use super::sums::Weighted;
use crate::align::Views;
use crate::base::median;
use crate::base::tuning::OUTLIER_SIZE;
use crate::semantics::axes::TokenAxis;

/// Sums over one row of both runs, or over a few where rows are short.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowSums {
    /// The position of its first element in the views.
    pub start: usize,
    pub elements: usize,
    /// These three are of squares.
    pub difference: f64,
    pub target: f64,
    pub golden: f64,
    pub weighted: Weighted,
    /// The relative error without the row's huge values, if it has any.
    pub error_of_the_rest: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowError {
    /// Where it starts in the target's tensor, counted along the last dimension.
    pub row: u32,
    /// Relative, in the L2 norm.
    pub error: f32,
    /// The same with outlier channels weighted down.
    pub bulk_error: f32,
    /// By how much the target's row is larger, against the mean of the two. Outlier channels are weighted down.
    pub gain: f32,
    /// The root mean square of the golden elements.
    pub size: f32,
    pub size_in_target: f32,
    /// A few channels hold so much of it that they hide the error of the rest.
    pub outliers_hide_error: bool,
    /// It is estimated from a few sums, where other rows of its tensor were kept whole.
    pub is_sketched: bool,
}

/// Both figures are relative to the golden row's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AdapterRow {
    /// How far the golden run's adapter moves the row.
    pub effect: f32,
    /// The target's error in that direction. It is minus the effect if the target has no adapter.
    pub along: f32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rows {
    /// Then there is one for each token of the step, in every such tensor.
    pub is_by_token: bool,
    /// How many numbers each was measured on.
    pub width: usize,
    /// `None` for padding, for a row that the golden run lacks, and for one that is zero in both runs.
    pub errors: Vec<Option<RowError>>,
    /// One for each of those, or none if the golden run has no adapter here.
    pub adapter: Vec<AdapterRow>,
}

impl RowError {
    /// By how much the target's row is larger, where every channel counts in full.
    pub fn gain_with_outliers(&self) -> f32 {
        if self.size > 0.0 { 2.0 * (self.size_in_target - self.size) / (self.size_in_target + self.size) } else { 0.0 }
    }
}

impl RowSums {
    pub(super) fn add(&mut self, other: &Self) {
        self.elements += other.elements;
        self.difference += other.difference;
        self.target += other.target;
        self.golden += other.golden;
        self.weighted.add(other.weighted);
        self.error_of_the_rest = self.error_of_the_rest.max(other.error_of_the_rest);
    }

    pub fn is_empty(&self) -> bool {
        self.golden == 0.0 && self.difference == 0.0
    }

    pub fn gain(&self) -> f64 {
        let gain = self.weighted.along / self.weighted.size;
        if gain.is_finite() { gain } else { 0.0 }
    }

    pub(super) fn as_error(&self, row: u32) -> RowError {
        let whole = if self.golden > 0.0 { self.golden } else { self.difference };
        let error = relative(self.difference, whole).max(self.error_of_the_rest);
        let bulk_error = relative(self.weighted.difference, self.weighted.size).max(self.error_of_the_rest);
        RowError {
            row,
            is_sketched: false,
            error: error.min(f32::MAX.into()) as f32,
            bulk_error: if bulk_error.is_finite() && bulk_error > 0.0 { bulk_error } else { error }.min(2.0) as f32,
            // Rows of opposite sign have a mean near zero, against which any gain is huge.
            gain: self.gain().clamp(-2.0, 2.0) as f32,
            size: (self.golden / self.elements.max(1) as f64).sqrt() as f32,
            size_in_target: (self.target / self.elements.max(1) as f64).sqrt() as f32,
            outliers_hide_error: bulk_error > OUTLIER_SIZE * relative(self.difference, whole),
        }
    }
}

impl Rows {
    /// A sum must not reach over two tokens if there is an `axis`. `most_numbers` is how many a row was measured on.
    pub(super) fn of(sums: &[RowSums], views: &Views<'_>, axis: Option<TokenAxis>, most_numbers: usize) -> Self {
        let by_token = axis.map(|axis| {
            let mut tokens = vec![RowSums::default(); axis.tokens()];
            for row in sums {
                let token = &mut tokens[axis.token_at(views.position_in_whole(row.start))];
                if token.elements == 0 {
                    token.start = row.start;
                }
                token.add(row);
            }
            tokens
        });
        let rows = by_token.as_deref().unwrap_or(sums);
        let elements = rows.iter().map(|row| row.elements).max().unwrap_or(0);
        let width = views.whole.width().max(1);
        Self {
            is_by_token: axis.is_some(),
            width: if width > most_numbers { elements / width * most_numbers } else { elements },
            errors: rows
                .iter()
                .map(|row| (!row.is_empty()).then(|| row.as_error((views.position_in_whole(row.start) / width) as u32)))
                .collect(),
            adapter: Vec::new(),
        }
    }

    /// For a tensor of which only one figure is known.
    pub(super) fn single(error: f32, size: f32) -> Self {
        let row = RowError {
            row: 0,
            error,
            bulk_error: error,
            gain: 0.0,
            size,
            size_in_target: size,
            outliers_hide_error: false,
            is_sketched: false,
        };
        Self { is_by_token: false, width: usize::MAX, errors: vec![Some(row)], adapter: Vec::new() }
    }

    /// For a gradient. Many of its rows are what is left of terms that cancel, or are zero in one run alone, so none
    /// is held against less than the usual row.
    pub(super) fn measure_against_the_usual_row(&mut self) {
        let usual = median(self.present().map(|row| row.size).filter(|&size| size > 0.0));
        for row in self.errors.iter_mut().flatten().filter(|row| row.size < usual) {
            let share = if row.size > 0.0 { row.size } else { row.size_in_target } / usual;
            *row = RowError {
                error: row.error * share,
                bulk_error: row.bulk_error * share,
                gain: row.gain * share,
                size: usual,
                size_in_target: row.size_in_target.max(usual),
                ..*row
            };
        }
    }

    pub(super) fn count_outliers_in_full(&mut self) {
        for row in self.errors.iter_mut().flatten() {
            let gain = row.gain_with_outliers();
            *row = RowError { bulk_error: row.error.min(2.0), gain, outliers_hide_error: false, ..*row };
        }
    }

    pub(super) fn forget(&mut self) {
        (self.errors, self.adapter) = Default::default();
    }

    pub fn present(&self) -> impl Iterator<Item = &RowError> {
        self.errors.iter().flatten()
    }
}
