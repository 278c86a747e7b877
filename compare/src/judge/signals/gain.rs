//! The rows are all too large, or all too small. Rounding has no direction, so this shows well below the noise.

use super::{Figure, Signal};
use crate::base::median;
use crate::base::words::share;

pub const SIGNAL: Signal = Signal {
    key: "gain",
    name: "gain",
    read: |metrics, limits| {
        let allowance = limits.allowance;
        let excess = median(allowance.rows.iter().map(|row| row.own_gain / limits.gain(row)));
        (!allowance.rests_on_few_scores).then_some(Figure { observed: metrics.signals.gain.abs(), excess })
    },
    describe: |observed, metrics, _| {
        let direction = if metrics.signals.gain > 0.0 { "large" } else { "small" };
        format!("is too {direction} by {} throughout", share(observed))
    },
};
