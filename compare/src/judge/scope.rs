//! The error in what one call's code has had in hand: its inputs, and all that went into and out of its children.

use crate::base::precision::Precision;
use crate::base::tuning::SHORTEST_ROW;
use crate::measure::choices::Choice;
use crate::measure::metrics::Metrics;
use crate::measure::rows::{RowError, Rows};

/// The errors of many rows, for code that may use any of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    /// Their root mean square.
    pub typical: f32,
    pub worst: f32,
}

impl Level {
    pub fn uniform(error: f32) -> Self {
        Self { typical: error, worst: error }
    }

    pub fn of(errors: impl Iterator<Item = f32>) -> Self {
        let (mut squares, mut count, mut worst) = (0.0, 0, 0f32);
        for error in errors {
            (squares, count, worst) = (squares + error * error, count + 1, worst.max(error));
        }
        Self { typical: (squares / count.max(1) as f32).sqrt(), worst }
    }

    pub fn max(self, other: Self) -> Self {
        Self { typical: self.typical.max(other.typical), worst: self.worst.max(other.worst) }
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
    /// The range of the inputs' gains, and zero.
    pub least_gain: f32,
    pub most_gain: f32,
}

#[derive(Clone)]
struct RowInputs {
    key: RowsKey,
    rows: Vec<RowInput>,
    level: Level,
}

#[derive(Clone, Default)]
pub struct Scope {
    by_rows: Vec<RowInputs>,
    /// Of what is known only roughly.
    pub rough: Level,
    pub worst_channel: f32,
    pub offset: f32,
    /// The coarsest float in it.
    pub precision: Precision,
    /// The sizes of its inputs' elements, and of those of its children's results that no other child was handed.
    pub input_sizes: Vec<f32>,
    pub result_sizes: Vec<f32>,
    pub has_choice: bool,
    /// Some of its inputs could not be lined up.
    pub has_unseen_inputs: bool,
    /// Calls inside it that only one run made, whose rounding went unseen.
    pub unseen_calls: u32,
}

/// What a row may pass on. What comes next may keep its outlier channels or drop them, so the larger error counts.
/// A few elements may be near zero by chance, so those are held against their tensor's `usual_size`.
pub fn carried_error(row: &RowError, rows: &Rows, usual_size: f32) -> f32 {
    if rows.width < SHORTEST_ROW && row.size < usual_size {
        row.error * row.size / usual_size
    } else {
        // Two unrelated rows are 141% apart, so a larger figure only says that the golden row is small.
        row.error.max(row.bulk_error).min(2.0)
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
            Some(input.error)
        });
        known.level = known.level.max(Level::of(merged));
    }

    pub fn add_floats(&mut self, metrics: &Metrics, usual_size: f32) {
        let rows = &metrics.by_row;
        let input = |row: RowError| RowInput {
            error: carried_error(&row, rows, usual_size),
            least_gain: row.gain,
            most_gain: row.gain,
        };
        self.add_rows(RowsKey::of(rows), rows.errors.iter().map(|row| row.map(input)));
        self.worst_channel = self.worst_channel.max(metrics.signals.worst_channel);
        self.offset = self.offset.max(metrics.signals.offset.abs());
    }

    /// A token that replaces a share of its experts has a result that is off by up to the root of twice that share.
    /// The limits are a few times what is expected, so half the root of the share covers it.
    pub fn add_choice(&mut self, choice: &Choice) {
        let input = |replaced: f32| RowInput { error: replaced.sqrt() / 2.0, ..RowInput::default() };
        self.add_rows(RowsKey::of_choice(choice), choice.replaced.iter().map(|replaced| replaced.map(input)));
        self.has_choice = true;
    }

    pub fn row(&self, key: RowsKey, index: usize) -> RowInput {
        self.by_rows.iter().find(|known| known.key == key).map_or(RowInput::default(), |known| known.rows[index])
    }

    /// Of all in it.
    pub fn level(&self) -> Level {
        self.by_rows.iter().map(|known| known.level).fold(self.rough, Level::max)
    }

    /// Of all in it whose rows do not correspond to these.
    pub fn level_beside(&self, key: RowsKey) -> Level {
        self.by_rows.iter().filter(|known| known.key != key).map(|known| known.level).fold(self.rough, Level::max)
    }
}
