//! One row is far off, as a stale or unwritten token is.

use super::{Figure, Signal};
use crate::base::tuning::CANCELLED_HEAD;
use crate::base::words::share;
use crate::judge::limits::Limits;
use crate::judge::scope::UNRELATED_ROWS;

pub const SIGNAL: Signal = Signal {
    key: "worst_row",
    name: "worst row",
    read: |metrics, limits| {
        let allowance = limits.allowance;
        if allowance.rows.len() <= 1 {
            return None;
        }
        let of_one = Limits::new(allowance, 1);
        let unrelated = if allowance.rows_are_heads { CANCELLED_HEAD } else { UNRELATED_ROWS };
        let figures = allowance.rows.iter().chain(&allowance.sketched_rows).map(|row| Figure {
            observed: Some(metrics.signals.worst_row).filter(|&worst| worst > 0.0).unwrap_or(row.observed),
            excess: row.observed / stretched(of_one.error(row), unrelated),
        });
        figures.max_by(|a, b| a.excess.total_cmp(&b.excess))
    },
    describe: |observed, metrics, layout| {
        let row = layout.map_or("one row".into(), |layout| metrics.worst_row_in_words(layout));
        format!("is off by {} in {row}", share(observed))
    },
};

/// Once a row may be wholly another, a larger error says only that the sizes differ, and unrelated rows' sizes do.
fn stretched(limit: f32, unrelated: f32) -> f32 {
    limit * (limit / unrelated).max(1.0)
}
