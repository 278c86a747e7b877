//! A row of attention that was only sketched is computed again roughly or not at all, and its bound is loose. So it is
//! also held against the other rows of its tensor, and one that stands out is a doubt.

use super::allowance::{Allowance, RowAllowance};
use crate::base::median;
use crate::base::tuning::{NEAR_MISS, ROWS_IN_A_STRETCH, SKETCHED_ROW_LEAD, SKETCHED_ROW_LUCK, SKETCHED_STRETCH_LEAD};

#[derive(Clone, Copy)]
pub(super) struct SketchedRows {
    /// The smallest error of one row that would stand out.
    pub catches: f32,
    /// The largest error that does.
    pub stands_out: Option<f32>,
}

impl SketchedRows {
    pub fn of(allowance: &Allowance) -> Option<Self> {
        let rows = &allowance.sketched_rows;
        let error = |rows: &[RowAllowance]| SKETCHED_ROW_LUCK * median(rows.iter().map(|row| row.observed));
        // A token that has gone to other experts is far off already.
        let growth = |rows: &[RowAllowance]| median(rows.iter().map(|row| row.observed / row.expected));
        let (usual_error, usual_growth) = (error(rows), growth(rows));
        let standing_out = |(length, lead): (usize, f32)| {
            let least = NEAR_MISS.max(lead * usual_error);
            rows.chunks_exact(length).filter(move |it| error(it) > least && growth(it) > lead * usual_growth).map(error)
        };
        let tests = [(1, SKETCHED_ROW_LEAD), (ROWS_IN_A_STRETCH, SKETCHED_STRETCH_LEAD)];
        (!rows.is_empty()).then(|| Self {
            catches: NEAR_MISS.max(SKETCHED_ROW_LEAD * usual_error),
            stands_out: tests.into_iter().flat_map(standing_out).reduce(f32::max),
        })
    }

    /// For attention whose whole rows were computed again. `unchecked` is the error of the worst sketched row that could
    /// not be, which keeping every row would settle.
    pub fn sharpen(&mut self, catches: Option<f32>, unchecked: f32) {
        self.catches = self.catches.min(catches.unwrap_or(f32::INFINITY));
        self.stands_out = self.stands_out.or((unchecked > NEAR_MISS).then_some(unchecked));
    }
}
