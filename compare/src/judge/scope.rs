//! The error in what one call's code has had in hand: its inputs, and all that went into and out of its children.

use super::backward::Forward;
use crate::base::median;
use crate::base::precision::Precision;
use crate::base::tuning::SHORTEST_ROW;
use crate::measure::choices::Choice;
use crate::measure::metrics::{Metrics, Signals};
use crate::measure::rows::{RowError, Rows};

/// How far apart two unrelated rows of the same size are.
pub const UNRELATED_ROWS: f32 = std::f32::consts::SQRT_2;
pub const OPPOSITE_ROWS: f32 = 2.0;

/// The errors of many rows, for code that may use any of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub median: f32,
    /// Their root mean square, which a few rows that are far off can raise.
    pub overall: f32,
    pub worst: f32,
}

impl Level {
    pub fn uniform(error: f32) -> Self {
        Self { median: error, overall: error, worst: error }
    }

    pub fn of(errors: impl Iterator<Item = f32>) -> Self {
        let errors: Vec<f32> = errors.collect();
        let squares: f32 = errors.iter().map(|error| error * error).sum();
        Self {
            overall: (squares / errors.len().max(1) as f32).sqrt(),
            worst: errors.iter().copied().fold(0.0, f32::max),
            median: median(errors),
        }
    }

    pub fn of_signals(signals: Signals) -> Self {
        Self { median: signals.median, overall: signals.error, worst: signals.worst_row }
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            median: self.median.max(other.median),
            overall: self.overall.max(other.overall),
            worst: self.worst.max(other.worst),
        }
    }
}

/// Tensors with the same key have corresponding rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowsKey {
    is_by_token: bool,
    count: usize,
}

impl RowsKey {
    pub fn of(rows: &Rows) -> Self {
        Self { is_by_token: rows.is_by_token, count: rows.errors.len() }
    }

    pub fn of_choice(choice: &Choice) -> Self {
        Self { is_by_token: true, count: choice.replaced.len() }
    }
}

/// What went into one row.
#[derive(Clone, Copy, Default)]
pub struct RowInput {
    pub error: f32,
    /// What the row passes on to code that mixes it with others.
    error_among_rows: f32,
    /// The range of the inputs' gains, and zero.
    pub least_gain: f32,
    pub most_gain: f32,
    /// The latest input's gain without its outlier channels, and with them. `None` if those hide its error.
    pub gains: Option<[f32; 2]>,
}

#[derive(Clone)]
struct RowInputs {
    key: RowsKey,
    rows: Vec<RowInput>,
    level: Level,
}

/// A float tensor that code has in hand.
#[derive(Clone, Copy)]
pub struct Operand {
    /// Of its elements.
    pub size: f32,
    /// What its errors are held against.
    pub usual_size: f32,
    /// Of its typical row.
    pub error: f32,
    pub rows: u32,
}

impl Operand {
    pub fn of(metrics: &Metrics, usual_size: f32) -> Self {
        let errors = metrics.by_row.present().map(|row| carried_error(row, &metrics.by_row, 0.0));
        Self { size: metrics.scale, usual_size, error: median(errors), rows: metrics.rows }
    }
}

#[derive(Clone, Default)]
pub struct Scope {
    by_rows: Vec<RowInputs>,
    /// The error of values that could not be measured, each of which may be as far off as anything before it.
    pub rough: Level,
    /// Of all that was in it before the result of attention, or of a scan.
    pub before_mixing: Option<Level>,
    pub worst_channel: f32,
    pub offset: f32,
    pub common_mode: f32,
    /// The size of the timesteps that it was handed, if it was handed nothing else. Otherwise 0.
    pub timestep: f32,
    /// The least of any picture in it.
    pub roughness: Option<f32>,
    /// The largest share that a row's mean holds, of any tensor in it.
    pub share_of_row_mean: f32,
    /// The coarsest float in it.
    pub precision: Precision,
    pub inputs: Vec<Operand>,
    /// Those of its children's results that no other child was handed.
    pub results: Vec<Operand>,
    pub has_choice: bool,
    /// Tokens chose otherwise in it, and there is no telling which.
    pub has_hidden_choice: bool,
    /// Some of its inputs could not be lined up.
    pub has_unseen_inputs: bool,
    /// Calls inside it that only one run made, whose rounding went unseen.
    pub unseen_calls: u32,
    /// Of a backward call whose forward call was recorded.
    pub forward: Option<Forward>,
}

/// What a row may pass on. What comes next may keep its outlier channels or drop them, so the larger error counts.
/// A few elements may be near zero by chance, so those are held against their tensor's `usual_size`.
pub fn carried_error(row: &RowError, rows: &Rows, usual_size: f32) -> f32 {
    if rows.width < SHORTEST_ROW && row.size < usual_size {
        row.error * row.size / usual_size
    } else {
        // A larger figure only says that the golden row is small.
        row.error.max(row.bulk_error).min(UNRELATED_ROWS)
    }
}

impl Scope {
    fn add_rows(&mut self, key: RowsKey, inputs: impl Iterator<Item = Option<RowInput>>) {
        let index = self.by_rows.iter().position(|known| known.key == key).unwrap_or_else(|| {
            self.by_rows.push(RowInputs { key, rows: vec![RowInput::default(); key.count], level: Level::default() });
            self.by_rows.len() - 1
        });
        let known = &mut self.by_rows[index];
        let merged = known.rows.iter_mut().zip(inputs).filter_map(|(row, input)| {
            let input = input?;
            row.error = row.error.max(input.error);
            row.least_gain = row.least_gain.min(input.least_gain);
            row.most_gain = row.most_gain.max(input.most_gain);
            row.gains = input.gains;
            row.error_among_rows = row.error_among_rows.max(input.error_among_rows);
            Some(input.error_among_rows)
        });
        known.level = known.level.max(Level::of(merged));
    }

    pub fn add_floats(&mut self, metrics: &Metrics, usual_size: f32) {
        let rows = &metrics.by_row;
        let of_whole_rows =
            || rows.present().filter(|row| !row.is_sketched).map(|row| carried_error(row, rows, usual_size));
        let least_if_sketched = if metrics.other_rows.is_some() { median(of_whole_rows()) } else { 0.0 };
        let input = |row: RowError| {
            // A norm divides by the outlier channels' size, and so hands their error to all the others as a gain.
            let of_outliers = if row.outliers_hide_error { row.error } else { 0.0 };
            // A product spreads an outlier channel over its whole result, where that channel's gain counts in full.
            let whole_gain = row.gain_with_outliers();
            let error = carried_error(&row, rows, usual_size);
            // A few sums may miss most of a row's error.
            let error = if row.is_sketched { error.max(least_if_sketched) } else { error };
            // A dark pixel adds little to its neighbours, however far off it is.
            let is_dark = metrics.picture.is_some() && row.size < usual_size;
            RowInput {
                error,
                error_among_rows: if is_dark { error.min(row.error * row.size / usual_size) } else { error },
                least_gain: (row.gain - of_outliers).min(whole_gain),
                most_gain: (row.gain + of_outliers).max(whole_gain),
                gains: (!row.outliers_hide_error).then_some([row.gain, whole_gain]),
            }
        };
        self.add_rows(RowsKey::of(rows), rows.errors.iter().map(|row| row.map(input)));
        self.worst_channel = self.worst_channel.max(metrics.signals.worst_channel);
        let roughness = metrics.picture.as_ref().and_then(|picture| picture.roughness);
        self.roughness = self.roughness.into_iter().chain(roughness).reduce(f32::min);
        self.share_of_row_mean = self.share_of_row_mean.max(metrics.share_of_row_mean);
        self.common_mode = self.common_mode.max(metrics.common_mode);
        self.offset = self.offset.max(metrics.signals.offset.abs());
    }

    /// A token that replaces a share of its experts has a result that is off by up to the root of twice that share.
    /// The limits are a few times what is expected, so half the root of the share covers it.
    pub fn add_choice(&mut self, choice: &Choice) {
        let input = |replaced: f32| {
            let error = replaced.sqrt() / 2.0;
            RowInput { error, error_among_rows: error, ..RowInput::default() }
        };
        self.add_rows(RowsKey::of_choice(choice), choice.replaced.iter().map(|replaced| replaced.map(input)));
        self.has_choice = true;
    }

    /// Takes in all that the forward call had in hand.
    pub fn add_forward(&mut self, other: &Self, forward: Forward) {
        for known in &other.by_rows {
            self.add_rows(known.key, known.rows.iter().copied().map(Some));
        }
        self.rough = self.rough.max(other.rough);
        self.worst_channel = self.worst_channel.max(other.worst_channel);
        self.precision = self.precision.max(other.precision);
        self.has_choice |= other.has_choice;
        self.has_hidden_choice |= other.has_hidden_choice;
        self.forward = Some(forward);
    }

    /// Its levels stay.
    pub fn forget_rows(&mut self) {
        self.by_rows.iter_mut().for_each(|known| known.rows = Vec::new());
    }

    pub fn row(&self, key: RowsKey, index: usize) -> RowInput {
        self.by_rows.iter().find(|known| known.key == key).map_or(RowInput::default(), |known| known.rows[index])
    }

    /// Whether these rows are parts of tokens, such as heads.
    pub fn has_several_rows_for_each_token(&self, key: RowsKey) -> bool {
        let mut of_tokens = self.by_rows.iter().map(|known| known.key).filter(|known| known.is_by_token);
        !key.is_by_token && of_tokens.any(|tokens| key.count > tokens.count && key.count.is_multiple_of(tokens.count))
    }

    /// The largest level of any tensor in it.
    pub fn level(&self) -> Level {
        self.by_rows.iter().map(|known| known.level).fold(self.rough, Level::max)
    }

    /// The largest level of the tensors whose rows do not correspond to these.
    pub fn level_beside(&self, key: RowsKey) -> Level {
        self.by_rows.iter().filter(|known| known.key != key).map(|known| known.level).fold(self.rough, Level::max)
    }
}
