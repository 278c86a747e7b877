//! One channel is much further off than the rest, as in a tile that a kernel never wrote.

use super::{Figure, Signal};
use crate::base::tuning::{TILE_LEAD, TILE_LIMIT};
use crate::base::words::share;
use crate::judge::allowance::Allowance;
use crate::measure::metrics::{Basis, Metrics};

pub const SIGNAL: Signal = Signal {
    key: "worst_channel",
    name: "worst channel",
    read: |metrics, limits| {
        let allowance = limits.allowance;
        let observed = metrics.signals.worst_channel;
        let own = allowance.channel_tail * allowance.expected();
        let inherited = allowance.tail_of_worst_input * allowance.worst_channel_of_inputs;
        let limit = allowance.factor * limits.tail * own.max(inherited);
        let excess = (observed / limit).max(excess_of_a_tile(metrics, allowance));
        (metrics.basis != Basis::Statistics && !allowance.has_cancelled && !allowance.rests_on_few_scores)
            .then_some(Figure { observed, excess })
    },
    describe: |observed, metrics, layout| match metrics.basis {
        Basis::Elements if layout.is_some() => {
            format!("is off by {} in channel {}", share(observed), metrics.worst_channel)
        }
        _ => format!("is off by {} in a few channels", share(observed)),
    },
};

/// In a sketch, a wrong channel shares its bucket with sound ones, and may look like one that trained weights magnify.
/// But those lie scattered, and the channels of a tile lie side by side.
fn excess_of_a_tile(metrics: &Metrics, allowance: &Allowance) -> f32 {
    match metrics.worst_tile {
        Some(tile) if allowance.is_row_wise && metrics.picture.is_none() => {
            tile.error / (TILE_LEAD * tile.error_of_all).max(TILE_LIMIT * allowance.expected())
        }
        _ => 0.0,
    }
}
