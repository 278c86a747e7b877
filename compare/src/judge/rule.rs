//! The limit for a float tensor: a few times what rounding and the error upstream would explain.

use serde::Serialize;

use crate::measure::metrics::{Basis, Metrics, Signals};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Error,
    WorstRow,
    WorstChannel,
    Gain,
    /// The relative L2 error, against the user's own threshold.
    Threshold,
}

impl Signal {
    pub fn of(self, metrics: &Metrics) -> f32 {
        match self {
            Self::Error => metrics.signals.error,
            Self::WorstRow => metrics.signals.worst_row,
            Self::WorstChannel => metrics.signals.worst_channel,
            Self::Gain => metrics.signals.gain.abs(),
            Self::Threshold => metrics.relative_l2 as f32,
        }
    }
}

/// How many times its expected value each signal may be. A maximum over rows or channels has the longer tail.
const ERROR_MARGIN: f32 = 4.0;
const ROW_MARGIN: f32 = 10.0;
const CHANNEL_MARGIN: f32 = 12.0;
const GAIN_MARGIN: f32 = 5.0;
/// For an op on its own: its error and its gain in roundings, and its worst row and channel against that error.
const ALONE_MARGIN: f32 = 3.0;
const ALONE_GAIN_MARGIN: f32 = 1.75;
const ALONE_ROW_MARGIN: f32 = 5.0;
const ALONE_CHANNEL_MARGIN: f32 = 10.0;
/// In float32, a sum of tens of thousands of terms may be this far off by its order alone.
const LONG_SUM_ERROR: f32 = 4e-6;
/// A channel may be off by this many roundings, up to this share of its size. Less than that is left to the error.
const CHANNEL_ROUNDINGS: f32 = 128.0;
const CHANNEL_SHARE: f32 = 0.3;
/// What an op may multiply the error of its inputs by, while little is known of the run and of the op's kind.
const FIRST_AMPLIFICATION: f32 = 3.5;
const FEWEST_PEERS: u32 = 3;
/// Over fewer rows than this, one token's luck does not average out.
const ENOUGH_ROWS: u32 = 8;

pub fn has_few_rows(metrics: &Metrics) -> bool {
    metrics.rows < ENOUGH_ROWS
}

fn is_mostly_gain(metrics: &Metrics) -> bool {
    2.0 * metrics.signals.gain.powi(2) > metrics.signals.median.powi(2)
}

/// What earlier calls of the same op, in other layers and steps, did to the error that they were given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peers {
    count: u32,
    amplification: [f32; 3],
    gain_count: u32,
    gain: f32,
}

/// All that is known about the error before a tensor was made.
pub struct Context {
    pub rounding: f32,
    pub ambient: Signals,
    pub is_early: bool,
    pub direct: Signals,
    /// Error that is to be expected for some other reason.
    pub allowance: Signals,
    pub peers: Peers,
}

pub struct Ruling {
    pub signal: Signal,
    pub observed: f32,
    pub limit: f32,
    pub explained: f32,
}

fn levels(signals: Signals) -> [f32; 3] {
    [signals.error, signals.worst_row, signals.worst_channel]
}

impl Context {
    fn direct(&self) -> [f32; 3] {
        levels(self.direct.max(self.allowance)).map(|level| level.max(self.rounding))
    }

    /// For the error, the worst row and the worst channel.
    fn expected(&self, metrics: &Metrics) -> [f32; 3] {
        let (mut ambient, direct) = (levels(self.ambient), self.direct());
        if self.is_early {
            ambient = levels(self.direct).map(|level| FIRST_AMPLIFICATION * level);
        }
        // The level of noise is the safe guide. Where the op's own inputs are cleaner than that, they sharpen it.
        let usual = if self.peers.count < FEWEST_PEERS { FIRST_AMPLIFICATION } else { 1.0 };
        let mut expected: [f32; 3] = std::array::from_fn(|index| {
            ambient[index].clamp(direct[index], direct[index] * self.peers.amplification[index].max(usual))
        });
        if has_few_rows(metrics) {
            // If the op makes much of one channel, that channel's error becomes the token's.
            expected[0] = expected[0].max(self.direct.worst_channel / 3.0);
        }
        expected
    }

    pub fn rule(&self, metrics: &Metrics) -> Ruling {
        let [error, row, channel] = self.expected(metrics);
        let explained = ERROR_MARGIN * error;
        let limits = [
            (Signal::WorstRow, ROW_MARGIN * row.max(error)),
            (Signal::WorstChannel, self.channel_limit(metrics, channel.max(error))),
            (Signal::Gain, self.gain_limit(metrics)),
        ];
        nearest(metrics, explained, limits)
    }

    /// In a replay, where an op's inputs are exact. `softmax` is what large scores may add to its rounding.
    pub fn rule_alone(&self, metrics: &Metrics, softmax: f32) -> Ruling {
        let expected = self.rounding.max(self.allowance.error).max(LONG_SUM_ERROR);
        let explained = (ALONE_MARGIN * expected).max(softmax);
        // Where most attention goes to one token, the rounding of that token's score scales every row alike.
        let shows_gain = is_mostly_gain(metrics) && !has_few_rows(metrics) && softmax == 0.0;
        let limits = [
            (Signal::WorstRow, ALONE_ROW_MARGIN * explained),
            (Signal::WorstChannel, ALONE_CHANNEL_MARGIN * explained * if has_few_rows(metrics) { 4.0 } else { 1.0 }),
            (Signal::Gain, if shows_gain { ALONE_GAIN_MARGIN * expected } else { f32::INFINITY }),
        ];
        nearest(metrics, if has_few_rows(metrics) { 2.0 * explained } else { explained }, limits)
    }

    fn channel_limit(&self, metrics: &Metrics, expected: f32) -> f32 {
        let least = (CHANNEL_ROUNDINGS * self.rounding).min(CHANNEL_SHARE);
        match (has_few_rows(metrics), metrics.basis) {
            (true, _) => (2.0 * CHANNEL_MARGIN * expected).max(least),
            (false, Basis::Elements) => (CHANNEL_MARGIN * expected).max(least),
            // A bucket averages over many channels, which shortens the tail and thins out a fault alike.
            (false, _) => (CHANNEL_MARGIN * 2.0 / 3.0 * expected).max(least / 3.0),
        }
    }

    /// Noise that is alike in all rows, as that of rounded weights is, can pass for a gain up to its own size.
    fn gain_limit(&self, metrics: &Metrics) -> f32 {
        if has_few_rows(metrics) || self.peers.gain_count < FEWEST_PEERS || !is_mostly_gain(metrics) {
            return f32::INFINITY;
        }
        let noise = self.direct.error.max(2.0 * self.allowance.error).max(2.5 * self.rounding);
        (GAIN_MARGIN * self.peers.gain.max(self.direct.gain)).max(noise)
    }

    /// The peers, with this healthy call among them.
    pub fn peers_after(&self, metrics: &Metrics) -> Peers {
        let (direct, observed, mut peers) = (self.direct(), levels(metrics.signals), self.peers);
        peers.count += 1;
        for (index, amplification) in peers.amplification.iter_mut().enumerate() {
            *amplification = amplification.max(observed[index] / direct[index]);
        }
        if !has_few_rows(metrics) {
            (peers.gain_count, peers.gain) = (peers.gain_count + 1, peers.gain.max(metrics.signals.gain.abs()));
        }
        peers
    }
}

/// The overall error makes the plainest sentence, so it is named if it is over at all.
fn nearest(metrics: &Metrics, explained: f32, limits: [(Signal, f32); 3]) -> Ruling {
    let ruling = |(signal, limit): (Signal, f32)| Ruling { signal, observed: signal.of(metrics), limit, explained };
    let is_nearer = |next: &Ruling, best: &Ruling| {
        best.observed <= best.limit && next.observed / next.limit > best.observed / best.limit
    };
    let nearer = |best, next| if is_nearer(&next, &best) { next } else { best };
    limits.map(ruling).into_iter().fold(ruling((Signal::Error, explained)), nearer)
}
