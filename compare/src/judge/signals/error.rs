//! The typical row is too far off. Most faults show here, and a few rows that are off for a good reason cannot hide one.

use super::{Figure, Signal};
use crate::base::median;
use crate::base::words::share;
use crate::measure::metrics::Basis;

pub const SIGNAL: Signal = Signal {
    key: "error",
    name: "error",
    read: |metrics, limits| {
        let allowance = limits.allowance;
        let excess = median(allowance.rows.iter().map(|row| row.observed / limits.error(row)));
        Some(Figure { observed: metrics.signals.error, excess })
    },
    describe: |observed, metrics, _| {
        let basis = if metrics.basis == Basis::Statistics { " in its statistics" } else { "" };
        format!("is off by {}{basis}", share(observed))
    },
};
