//! One channel is much further off than the rest, as in a tile that a kernel never wrote.

use super::{Figure, Signal};
use crate::base::words::share;
use crate::measure::metrics::Basis;

pub const SIGNAL: Signal = Signal {
    key: "worst_channel",
    name: "worst channel",
    read: |metrics, limits| {
        let allowance = limits.allowance;
        let observed = metrics.signals.worst_channel;
        let own = allowance.channel_tail * allowance.expected();
        let inherited = allowance.tail_of_worst_input * allowance.worst_channel_of_inputs;
        let limit = allowance.factor * limits.tail * own.max(inherited);
        (metrics.basis != Basis::Statistics && !allowance.has_cancelled && !allowance.rests_on_few_scores)
            .then_some(Figure { observed, excess: observed / limit })
    },
    describe: |observed, metrics, layout| match metrics.basis {
        Basis::Elements if layout.is_some() => {
            format!("is off by {} in channel {}", share(observed), metrics.worst_channel)
        }
        _ => format!("is off by {} in a few channels", share(observed)),
    },
};
