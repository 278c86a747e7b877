//! The ways in which a float tensor can be further off than it may be.

pub(super) mod adapter;
mod channel;
mod error;
mod gain;
mod offset;
mod row;

use std::fmt;

use probe_core::value::Layout;

use super::limits::Limits;
use crate::base::words::share;
use crate::measure::metrics::Metrics;

/// The first that is over its limit is the one that is named, so the plainest come first.
pub(super) const SIGNALS: &[&Signal] =
    &[Signal::ERROR, &gain::SIGNAL, &row::SIGNAL, &channel::SIGNAL, &offset::SIGNAL, Signal::ADAPTER];

pub struct Signal {
    /// As in a reproducer's `case.json`.
    pub key: &'static str,
    pub name: &'static str,
    /// `None` if it does not apply.
    pub(super) read: fn(&Metrics, &Limits<'_>) -> Option<Figure>,
    /// A predicate, such as "is off by 3% in channel 7". With no layout, it names no place.
    pub(crate) describe: fn(f32, &Metrics, Option<&Layout>) -> String,
}

/// What a signal shows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Figure {
    /// In the terms that the reader is given.
    pub observed: f32,
    /// How many times its limit it reaches. That of a gain is negative if the rows are too small.
    pub excess: f32,
}

impl Signal {
    pub const ERROR: &'static Self = &error::SIGNAL;
    pub const GAIN: &'static Self = &gain::SIGNAL;
    pub const ADAPTER: &'static Self = &adapter::SIGNAL;
    /// The relative L2 error, against the user's own limit.
    pub const THRESHOLD: &'static Self = &Self {
        key: "threshold",
        name: "relative L2",
        read: |_, _| None,
        describe: |observed, _, _| format!("is off by {}", share(observed)),
    };
    /// The typical row of one request, in a step that has several.
    pub const REQUEST_ERROR: &'static Self = &Self {
        key: "request_error",
        name: "error in one request",
        read: |_, _| None,
        describe: |observed, _, _| format!("is off by {} in that request", share(observed)),
    };
    pub const REQUEST_GAIN: &'static Self = &Self {
        key: "request_gain",
        name: "gain in one request",
        read: |_, _| None,
        describe: |observed, _, _| format!("has a scale that is off by {} in that request", share(observed)),
    };
    /// The typical pixel of a border or of one sample.
    pub const REGION_ERROR: &'static Self = &Self {
        key: "region_error",
        name: "error in one region",
        read: |_, _| None,
        describe: |observed, _, _| format!("is off by {}", share(observed)),
    };
    pub const REGION_GAIN: &'static Self = &Self {
        key: "region_gain",
        name: "gain in one region",
        read: |_, _| None,
        describe: |observed, _, _| format!("has a scale that is off by {}", share(observed)),
    };
    /// A row of attention, against the result that was computed again.
    pub const RECOMPUTED: &'static Self = &Self {
        key: "recomputed",
        name: "own q, k and v",
        read: |_, _| None,
        describe: |observed, _, _| format!("is {} from what the target's own q, k and v give", share(observed)),
    };
    /// A row of a sum, against the target's own terms added up.
    pub const SUM: &'static Self = &Self {
        key: "sum",
        name: "own terms",
        read: |_, _| None,
        describe: |observed, _, _| format!("has a row that is {} from the sum of its own terms", share(observed)),
    };
    /// A weighted sum in a denoising loop, against the target's own terms.
    pub const BLEND: &'static Self = &Self {
        key: "blend",
        name: "own terms",
        read: |_, _| None,
        describe: |observed, _, _| {
            format!("is {} from what the golden run's arithmetic makes of the target's own values", share(observed))
        },
    };
    pub const TIMESTEP: &'static Self = &Self {
        key: "timestep",
        name: "timestep",
        read: |_, _| None,
        describe: |_, _, _| "is another timestep".into(),
    };
    /// The share of a router's choices that differ.
    pub const FLIPS: &'static Self = &Self {
        key: "flips",
        name: "choices that differ",
        read: |_, _| None,
        describe: |observed, _, _| format!("makes other choices in {} of the cases", share(observed)),
    };
}

impl PartialEq for Signal {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key)
    }
}

pub(super) mod by_key {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{SIGNALS, Signal};

    pub fn serialize<S: Serializer>(signal: &Signal, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(signal.key)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<&'static Signal, D::Error> {
        let key = <&str>::deserialize(deserializer)?;
        let mut all = SIGNALS.iter().copied().chain([
            Signal::THRESHOLD,
            Signal::REQUEST_ERROR,
            Signal::REQUEST_GAIN,
            Signal::REGION_ERROR,
            Signal::REGION_GAIN,
            Signal::RECOMPUTED,
            Signal::SUM,
            Signal::BLEND,
            Signal::TIMESTEP,
            Signal::FLIPS,
        ]);
        all.find(|signal| signal.key == key).ok_or_else(|| D::Error::custom("no such signal"))
    }
}
