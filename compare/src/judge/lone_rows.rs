//! The limit for one row leaves room for weights that magnify a few rows greatly, so a token that is some way off
//! already can hide a gross fault. An op's other rows show whether it has such weights. The bound on attention that
//! cannot be computed again leaves such room too.

use rustc_hash::FxHashMap;

use super::allowance::{Allowance, RowAllowance};
use super::evidence::StepEvidence;
use crate::base::place::Place;
use crate::base::tuning::{LONE_ROW_ERROR, LONE_ROW_LEAD, ROW_WISE_LIMIT, ROWS_THAT_SHOW_A_TAIL};
use crate::measure::attention::Obstacle;
use crate::measure::step::MeasuredStep;
use crate::semantics::callee::Key;

#[derive(Clone, Copy, Debug)]
pub struct Suspect {
    /// Among the step's tokens.
    pub row: usize,
    pub error: f32,
    /// Its error against what was expected of it.
    pub growth: f32,
    /// For attention: why it could not be computed again.
    pub obstacle: Option<Obstacle>,
}

/// The rows that are taken to be sound. One fault may reach many rows, so suspects never excuse each other.
#[derive(Clone, Copy, Debug, Default)]
pub struct SoundRows {
    count: usize,
    pub largest_growth: f32,
}

impl SoundRows {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.largest_growth = self.largest_growth.max(other.largest_growth);
    }
}

/// The rows of one op in one step.
#[derive(Clone, Copy, Default)]
pub(super) struct Growths {
    /// The one whose error has grown most.
    suspect: Option<Suspect>,
    sound: SoundRows,
}

impl Growths {
    pub fn of_product_or_norm(allowance: &Allowance) -> Self {
        Self::of(allowance, None, |row| row.mixed_in + row.spill)
    }

    /// The worst key could excuse any row, though few rows attend to it. So here it excuses none.
    pub fn of_attention(allowance: &Allowance, obstacle: Obstacle) -> Self {
        Self::of(allowance, Some(obstacle), |_| 0.0)
    }

    fn of(allowance: &Allowance, obstacle: Option<Obstacle>, excused: fn(&RowAllowance) -> f32) -> Self {
        let mut growths = Self::default();
        for row in &allowance.rows {
            let growth = (row.observed - excused(row)) / row.expected;
            if row.observed <= LONE_ROW_ERROR || LONE_ROW_LEAD * growth <= ROW_WISE_LIMIT {
                growths.sound.add(SoundRows { count: 1, largest_growth: growth });
            } else if growths.suspect.is_none_or(|known| growth > known.growth) {
                growths.suspect = Some(Suspect { row: row.index, error: row.observed, growth, obstacle });
            }
        }
        // A fault in a small batch may leave one request just over the threshold, and another just under it.
        if growths.suspect.is_some() && allowance.rows.len() < ROWS_THAT_SHOW_A_TAIL {
            growths.sound = SoundRows::default();
        }
        growths
    }
}

#[derive(Clone, Debug)]
pub struct LoneRow {
    pub place: Place,
    pub suspect: Suspect,
    /// Of the op, in all steps.
    pub sound: SoundRows,
}

impl LoneRow {
    fn stands_out(&self) -> bool {
        self.sound.count >= ROWS_THAT_SHOW_A_TAIL
            && self.suspect.growth > ROW_WISE_LIMIT.max(LONE_ROW_LEAD * self.sound.largest_growth)
    }
}

struct PlacedSuspect {
    suspect: Suspect,
    place: Place,
    pair: usize,
}

/// One op over the steps so far.
#[derive(Default)]
struct AtPlace {
    worst: Option<PlacedSuspect>,
    sound: SoundRows,
}

#[derive(Default)]
pub(super) struct LoneRows(FxHashMap<Key, AtPlace>);

impl LoneRows {
    pub fn see(&mut self, step: &MeasuredStep, evidence: &StepEvidence) {
        for (&pair, evidence) in &evidence.floats {
            let Some(Growths { suspect, sound }) = evidence.growths else { continue };
            let known = self.0.entry(step.place_key(pair)).or_default();
            known.sound.add(sound);
            if let Some(suspect) = suspect
                && known.worst.as_ref().is_none_or(|worst| suspect.growth > worst.suspect.growth)
            {
                known.worst = Some(PlacedSuspect { suspect, place: step.place_of(pair), pair });
            }
        }
    }

    pub fn first(self) -> Option<LoneRow> {
        let of_op = |AtPlace { worst, sound }| {
            worst.map(|PlacedSuspect { suspect, place, pair }| (LoneRow { place, suspect, sound }, pair))
        };
        let standing_out = self.0.into_values().filter_map(of_op).filter(|(row, _)| row.stands_out());
        standing_out.min_by_key(|(row, pair)| (row.place.step, *pair)).map(|(row, _)| row)
    }
}
