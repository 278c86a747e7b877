//! How far apart two tensors are.

use serde::{Deserialize, Serialize};

/// What the figures were computed from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    #[default]
    Elements,
    Sketch,
    /// Minimum, maximum, mean and norm, which show only a part of the error.
    Statistics,
}

/// The figures that the judge compares with those upstream. Each is relative, so 0.01 is one percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signals {
    /// The root mean square of the rows' relative errors. Unlike the whole tensor's, no huge token can drown it.
    pub error: f32,
    /// The median of the rows' relative errors.
    pub median: f32,
    pub worst_row: f32,
    /// The worst channel's error, against the larger of its own size and the average channel's.
    pub worst_channel: f32,
    /// The median over rows of the fitted gain, less one.
    pub gain: f32,
}

impl Signals {
    pub fn uniform(error: f32) -> Self {
        Self { error, median: error, worst_row: error, worst_channel: error, gain: 0.0 }
    }

    /// The larger of each, with gains by their size.
    pub fn max(self, other: Self) -> Self {
        Self {
            error: self.error.max(other.error),
            median: self.median.max(other.median),
            worst_row: self.worst_row.max(other.worst_row),
            worst_channel: self.worst_channel.max(other.worst_channel),
            gain: self.gain.abs().max(other.gain.abs()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    pub basis: Basis,
    pub relative_l2: f64,
    pub cosine: f64,
    pub signals: Signals,
    pub rows: u32,
    pub worst_row: u32,
    pub worst_channel: u32,
    /// The root mean square of the golden elements.
    pub scale: f32,
    /// NaNs and infinities, in the target and the golden tensor.
    pub non_finite: [u64; 2],
    /// Elements that are NaN, infinite or masked on one side and not alike on the other. From a sketch, the least
    /// number that the counts allow.
    pub special_mismatches: u64,
    /// Both sides hold NaN or plus infinity.
    pub shares_nan_or_inf: bool,
    /// The error with the tokens counted that were routed to other experts.
    pub with_rerouted: f32,
    /// Another tool's checksums say so.
    pub bits_differ: bool,
    pub elements: Option<ElementMetrics>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ElementMetrics {
    pub max_absolute: f64,
    /// Over the elements whose golden value is not zero.
    pub max_relative: f64,
    pub within_1_permille: f64,
    pub within_5_permille: f64,
    pub differing: u64,
    /// The first special mismatch, or else the element with the largest absolute error.
    pub worst: Element,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Element {
    /// Row-major.
    pub position: u64,
    pub target: f64,
    pub golden: f64,
}

/// Sums over one row, or over a few where rows are short.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowSums {
    pub row: usize,
    /// Of the squared differences.
    pub difference: f64,
    pub target: f64,
    pub golden: f64,
    /// The least-squares gain from golden to target, less one.
    pub gain: f64,
    /// The relative error without the row's giants, if it has any.
    pub error_of_the_rest: f64,
}

/// Rows are grouped until they have this many elements: a few elements near zero say nothing about a row.
pub const SHORTEST_ROW: usize = 32;
/// A row is measured against at least this share of the median row's norm, for the same reason.
const SMALLEST_ROW: f64 = 0.5;

fn median(mut values: Vec<f64>) -> f64 {
    match values.len() {
        0 => 0.0,
        len => *values.select_nth_unstable_by(len / 2, f64::total_cmp).1,
    }
}

/// The size of `part` against `whole`. Overflowed sums give infinity, never a NaN that would pass every test.
pub fn relative(part: f64, whole: f64) -> f64 {
    match (part / whole).sqrt() {
        _ if part == 0.0 => 0.0,
        ratio if ratio.is_nan() || whole.is_infinite() => f64::INFINITY,
        ratio => ratio,
    }
}

impl Metrics {
    pub fn from_rows(basis: Basis, rows: &[RowSums], elements: usize) -> Self {
        let total = |of: fn(&RowSums) -> f64| rows.iter().map(of).sum::<f64>();
        let (difference, target, golden) = (total(|r| r.difference), total(|r| r.target), total(|r| r.golden));
        let live = || rows.iter().filter(|row| row.golden > 0.0 || row.difference > 0.0);
        let floor = SMALLEST_ROW.powi(2) * median(rows.iter().map(|row| row.golden).filter(|&g| g > 0.0).collect());
        let size = |row: &RowSums| if floor > 0.0 { row.golden.max(floor) } else { row.difference };
        let errors: Vec<f64> =
            live().map(|row| relative(row.difference, size(row)).max(row.error_of_the_rest)).collect();
        let worst = live().zip(&errors).reduce(|worst, next| if next.1 > worst.1 { next } else { worst });
        let cosine = match (target > 0.0, golden > 0.0) {
            // Written around the difference, which keeps its digits when the cosine is all but one.
            (true, true) => {
                1.0 - (difference - (target.sqrt() - golden.sqrt()).powi(2)) / (2.0 * target.sqrt() * golden.sqrt())
            }
            (false, false) => 1.0,
            _ => 0.0,
        };
        Self {
            basis,
            relative_l2: relative(difference, golden),
            cosine: cosine.clamp(-1.0, 1.0),
            rows: errors.len() as u32,
            worst_row: worst.map_or(0, |(row, _)| row.row as u32),
            scale: (golden / elements.max(1) as f64).sqrt() as f32,
            signals: Signals {
                error: relative(errors.iter().map(|error| error * error).sum(), errors.len() as f64) as f32,
                worst_row: worst.map_or(0.0, |(_, &error)| error as f32),
                gain: median(live().map(|row| row.gain).collect()) as f32,
                median: median(errors) as f32,
                worst_channel: 0.0,
            },
            ..Self::default()
        }
    }

    /// Takes each channel's squared differences and squared golden values.
    pub fn find_worst_channel(&mut self, differences: &[f64], sizes: &[f64]) {
        let average = sizes.iter().sum::<f64>() / sizes.len() as f64;
        let mut worst = 0.0;
        for (channel, (&difference, &size)) in differences.iter().zip(sizes).enumerate() {
            // Most channels are far from the worst, and a product tells that sooner than a root of a quotient.
            if difference <= worst * size.max(average) && average.is_finite() {
                continue;
            }
            let error = relative(difference, size.max(average));
            if error as f32 > self.signals.worst_channel {
                (self.signals.worst_channel, self.worst_channel, worst) = (error as f32, channel as u32, error * error);
            }
        }
    }

    pub fn shows_other_bits(&self) -> bool {
        self.bits_differ || self.elements.is_some_and(|elements| elements.differing > 0)
    }

    pub fn is_identical(&self) -> bool {
        self.basis != Basis::Statistics
            && self.relative_l2 == 0.0
            && self.special_mismatches == 0
            && self.elements.is_none_or(|e| e.differing == 0)
    }
}
