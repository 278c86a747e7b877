//! The error lies along what the golden run's adapter adds. Like a gain, that shows well below the noise.

use super::{Figure, Signal};
use crate::base::median;
use crate::base::words::share;
use crate::judge::allowance::RowAllowance;
use crate::judge::limits::Limits;

pub const SIGNAL: Signal = Signal {
    key: "adapter",
    name: "lack of an adapter",
    read: |metrics, limits| (!metrics.by_row.adapter.is_empty()).then(|| figure(&limits.allowance.rows, limits)),
    describe: |observed, _, _| format!("lacks its adapter or scales it wrongly, by {}", share(observed)),
};

pub(in crate::judge) fn figure(rows: &[RowAllowance], limits: &Limits<'_>) -> Figure {
    Figure {
        observed: median(rows.iter().map(|row| row.along_adapter)).abs(),
        excess: median(rows.iter().map(|row| row.along_adapter / limits.along_adapter(row))).abs(),
    }
}
