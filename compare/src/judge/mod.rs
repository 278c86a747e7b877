//! Decides where error is made, as against carried. It reads measurements only. `docs/method.md` gives the reasons.

mod calibration;
mod history;
mod rule;
mod upstream;
mod walk;
pub mod weights;

use serde::Serialize;

pub use calibration::{Noise, Threshold};
pub use rule::Signal;

use crate::measure::MeasuredRank;
use crate::measure::values::Skip;
use crate::precision::Precision;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Replaces the precision that the dumps suggest.
    pub precision: Option<Precision>,
    /// The last that covers a name counts.
    pub thresholds: Vec<Threshold>,
    pub noise: Option<Noise>,
}

/// What is wrong where a divergence starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The op's result is wrong for its inputs.
    Value,
    NonFinite,
    Weight,
    Shape,
    Scalar,
    /// What was handed to the recorded code differs already.
    Input,
    Checksum,
    Raised,
    /// The logits agree, and the token that was drawn from them is not the best.
    Sampler,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Identical,
    /// It differs by no more than the rounding gathered so far, or in a way that does no harm.
    Rounding,
    /// Over its limit for one token, and back to normal in the steps that follow.
    Spike,
    /// It is wrong because something before it is.
    Inherited,
    Made(Kind),
    Skipped(Skip),
}

impl Status {
    pub fn word(self) -> &'static str {
        match self {
            Self::Identical => "identical",
            Self::Rounding => "rounding",
            Self::Spike => "spike",
            Self::Inherited => "inherited",
            Self::Made(_) => "made",
            Self::Skipped(why) if why.is_unmatched() => "unmatched",
            Self::Skipped(why) if why.is_lost() => "not recorded",
            Self::Skipped(_) => "not compared",
        }
    }
}

/// The judge's word on one pair.
#[derive(Clone, Copy, Debug)]
pub struct Assessment {
    pub status: Status,
    /// The signal that came nearest to its limit, or went furthest past it.
    pub signal: Signal,
    pub observed: f32,
    pub limit: f32,
    /// The relative error that rounding and the error upstream would explain.
    pub explained: f32,
    /// The largest error in what this value was made from.
    pub upstream: f32,
    pub precision: Precision,
}

impl Assessment {
    fn plain(status: Status) -> Self {
        let (signal, precision) = (Signal::Error, Precision::default());
        Self { status, signal, observed: 0.0, limit: 0.0, explained: 0.0, upstream: 0.0, precision }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Finding {
    pub kind: Kind,
    /// The call whose values show it.
    pub call: u32,
    /// The call whose code is at fault. An input is the work of the parent, or of nothing that was recorded.
    pub owner: Option<u32>,
    pub pair: Option<usize>,
    /// An index into the rank's weights.
    pub weight: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct JudgedStep {
    /// One for each pair.
    pub assessments: Vec<Assessment>,
    /// In the order of execution.
    pub findings: Vec<Finding>,
}

pub fn judge(rank: &MeasuredRank, settings: &Settings) -> Vec<JudgedStep> {
    let mut walk = walk::Walk::new(rank, settings);
    rank.steps.iter().map(|step| walk.step(step)).collect()
}

/// Whether the steps measured so far hold a finding, and enough steps after it to rule out a passing spike.
pub fn has_sure_finding(rank: &MeasuredRank, settings: &Settings) -> bool {
    let mut walk = walk::Walk::new(rank, settings);
    let settled = &rank.steps[..rank.steps.len().saturating_sub(history::STEPS_AHEAD)];
    settled.iter().any(|step| !walk.step(step).findings.is_empty())
}
