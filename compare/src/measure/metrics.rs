//! How far apart two tensors are.

use serde::{Deserialize, Serialize};

use super::choices::Choice;
use super::derivation::Sample;
use probe_core::value::Layout;

use super::pictures::{self, Picture};
use super::rows::{RowSums, Rows};
use super::thinned::OtherRows;
use crate::base::precision::Precision;
use crate::base::tuning::SMALLEST_ROW;
use crate::base::words;
use crate::base::{Both, median};
use crate::semantics::fused::Part;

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

/// The rows' errors in a few figures. Each is relative, so 0.01 is one percent.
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
    /// The difference of the means, against the size of the elements.
    pub offset: f32,
}

impl Signals {
    pub fn uniform(error: f32) -> Self {
        Self { error, median: error, worst_row: error, worst_channel: error, gain: 0.0, offset: 0.0 }
    }

    /// The larger of each, with gains and offsets by their size.
    pub fn max(self, other: Self) -> Self {
        Self {
            error: self.error.max(other.error),
            median: self.median.max(other.median),
            worst_row: self.worst_row.max(other.worst_row),
            worst_channel: self.worst_channel.max(other.worst_channel),
            gain: self.gain.abs().max(other.gain.abs()),
            offset: self.offset.abs().max(other.offset.abs()),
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
    /// The size of their mean, against that.
    pub(crate) common_mode: f32,
    /// The largest share of a row's squares that its own mean holds.
    pub(crate) share_of_row_mean: f32,
    /// Of rows that are no tokens: the square of the usual cosine between two of them.
    pub(crate) likeness: f32,
    /// Of a sketch: the share of a row that its largest bucket holds, if that is more than chance gives. A sketch cannot weigh
    /// outlier channels down, so their error shows as a gain.
    pub(crate) concentration: f32,
    /// Of a sketch: how many channels of a row are summed into one bucket.
    pub(crate) channels_in_a_bucket: u32,
    /// Of a sketch whose buckets hold several channels each.
    pub(crate) worst_tile: Option<Tile>,
    /// NaNs and infinities, outside the padding.
    pub non_finite: Both<u64>,
    /// NaN or plus infinity in a row of padding, which does no harm until it reaches a real one.
    pub non_finite_in_padding: Both<bool>,
    /// Elements that are NaN, infinite or masked on one side and not alike on the other. From a sketch, the least
    /// number that the counts allow.
    pub special_mismatches: u64,
    /// Both sides hold NaN or plus infinity.
    pub shares_nan_or_inf: bool,
    /// Another tool's checksums say so.
    pub bits_differ: bool,
    /// In padding and in masked places too.
    pub(crate) has_same_bytes: bool,
    pub elements: Option<ElementMetrics>,
    /// The coarsest float that would hold each run's elements, if there are enough of them to tell.
    pub(crate) held_by: Option<Both<Precision>>,
    pub(crate) by_row: Rows,
    /// If only some rows were kept whole. All figures but those of the worst row are of these.
    pub other_rows: Option<OtherRows>,
    /// Only its row is known, since that was sketched.
    pub(crate) is_worst_element_unknown: bool,
    /// If its rows are pixels or frames.
    pub picture: Option<Box<Picture>>,
    pub(crate) choice: Option<Box<Choice>>,
    /// Of a product that gives q, k and v: each by itself.
    pub(crate) parts: Vec<(Part, Metrics)>,
    /// Of integers that may be chosen tokens: each pair that differs. Empty if there are very many.
    pub(crate) replacements: Vec<Both<i64>>,
    #[serde(skip)]
    pub(super) sample: Option<Box<Sample>>,
}

/// Some neighbouring buckets of a sketch, and so neighbouring channels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tile {
    /// Of the median bucket among them, against the larger of their own size and the average bucket's.
    pub error: f32,
    /// The same of the median among all buckets.
    pub error_of_all: f32,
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

/// A gain is fitted against the mean of the two runs. This is what the golden run's values are multiplied by.
fn as_factor(gain: f32) -> f32 {
    (2.0 + gain) / (2.0 - gain).max(f32::EPSILON)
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
    pub(super) fn from_rows(basis: Basis, rows: &[RowSums], width: usize) -> Self {
        let total = |of: fn(&RowSums) -> f64| rows.iter().map(of).sum::<f64>();
        let (difference, target, golden) = (total(|r| r.difference), total(|r| r.target), total(|r| r.golden));
        let live = || rows.iter().filter(|row| !row.is_empty());
        let elements: usize = rows.iter().map(|row| row.elements).sum();
        let usual_norm = median(rows.iter().filter(|row| row.golden > 0.0).map(|row| row.golden.sqrt() as f32));
        let floor = f64::from(SMALLEST_ROW * usual_norm).powi(2);
        let size = |row: &RowSums| if row.golden.max(floor) > 0.0 { row.golden.max(floor) } else { row.difference };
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
            worst_row: worst.map_or(0, |(row, _)| (row.start / width.max(1)) as u32),
            scale: (golden / elements.max(1) as f64).sqrt() as f32,
            signals: Signals {
                error: relative(errors.iter().map(|error| error * error).sum(), errors.len() as f64) as f32,
                worst_row: worst.map_or(0.0, |(_, &error)| error as f32),
                gain: as_factor(median(live().map(|row| row.gain() as f32))) - 1.0,
                median: median(errors.iter().map(|&error| error as f32)),
                ..Signals::default()
            },
            ..Self::default()
        }
    }

    /// Takes each channel's squared differences and squared golden values.
    pub(super) fn find_worst_channel(&mut self, differences: &[f64], sizes: &[f64]) {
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

    /// For a parameter's gradient. Some of its rows are sums over a few tokens only, so only the whole says much.
    pub(super) fn take_as_one_row(&mut self) {
        let error = self.relative_l2.min(f32::MAX.into()) as f32;
        self.signals = Signals { worst_channel: 0.0, ..Signals::uniform(error) };
        self.by_row = Rows::single(error, self.scale);
        self.sample = None;
    }

    /// Those of one part, or of the whole.
    pub(crate) fn of_part(&self, part: Option<Part>) -> &Self {
        self.parts.iter().find(|(own, _)| Some(*own) == part).map_or(self, |(_, metrics)| metrics)
    }

    pub fn worst_row_in_words(&self, layout: &Layout) -> String {
        let row = self.worst_row as usize;
        self.picture.as_ref().map_or_else(|| words::row(layout, row), |picture| pictures::words::pixel(picture, row))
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
