//! Decides where error is made, as against carried, and whether a match has been earned. It reads measurements only.
//!
//! `docs/method.md` explains the model of rounding, and `base::tuning` holds its numbers.

mod allowance;
mod archive;
mod backward;
mod bits;
mod bounded_attention;
mod cached;
mod calibration;
mod circumstances;
mod classes;
mod coverage;
mod doubts;
mod evidence;
mod flips;
mod forks;
mod heads;
mod impact;
mod layers;
mod limits;
mod lone_rows;
mod near_misses;
mod noise;
mod pool;
mod power;
mod precision;
mod rank;
mod rank_judge;
mod reading;
mod recomputed;
mod regions;
mod scope;
mod seen;
mod signals;
mod sketched;
mod softmax;
mod spikes;
mod statuses;
mod sum;
mod tally;
mod threshold;
mod verdict;
mod walk;
pub mod weights;
mod witness;
mod work;

use probe_core::value::Name;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use allowance::{Grounds, Term};
pub(crate) use archive::Archive;
pub use archive::ArchivedStep;
pub(crate) use bits::first_difference;
pub use coverage::Coverage;
pub use doubts::{Doubt, DoubtKind};
pub use forks::{Fork, ForkCause};
pub use impact::{Impact, Unit as ImpactUnit};
pub(crate) use layers::layers_at_fault;
pub(crate) use noise::Noise;
pub use pool::{Direction, PooledFault};
pub use power::Power;
pub use rank::{JudgedRank, StepView, every_step, first_finding, notable_pairs, notable_steps};
pub(crate) use rank::{Shown, last_step, lone_wrong_request};
pub(crate) use rank_judge::RankJudge;
pub use signals::Signal;
pub use threshold::Threshold;
pub use verdict::Verdict;
pub(crate) use verdict::{Cause, Ruling, rule};
pub(crate) use work::TokenCounts;

use crate::align::Skip;
use crate::base::precision::Precision;
use crate::measure::pictures::Region;
use crate::semantics::callee::Block;
use crate::semantics::fused::Part;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Replaces the precision that the dumps suggest.
    pub precision: Option<Precision>,
    /// The last that covers a name counts.
    pub thresholds: Vec<Threshold>,
    pub(crate) noise: Option<Noise>,
    /// What a replay has found healthy quantisation to cost, by module.
    pub(crate) quantisation: FxHashMap<Name, f32>,
    /// By layer: what rounding does to its attention, where a replay has shown that a mistake does the rest.
    pub(crate) attention: FxHashMap<Block, f32>,
    /// The first bit that differs is a finding.
    pub is_exact: bool,
    /// A larger mean KL is a finding.
    pub max_kl: Option<f64>,
}

/// What is wrong where a divergence starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The logits agree, and what the sampler makes of them does not.
    Sampler,
    /// The target rounds this value more coarsely than it does all else.
    Downcast,
    /// Under `--exact`: the op gives other bits from equal inputs.
    Bits,
    /// No op is at fault, and the output moves further than `--max-kl` allows.
    Impact,
    /// A cache does not hold what was written to it, by the ledger.
    State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Identical,
    /// It differs by no more than its inputs and its own rounding explain, or in a way that does no harm.
    Rounding,
    /// It is unusual for one token, and back to normal in the steps that follow.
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
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Assessment {
    pub status: Status,
    /// The signal that came nearest to its limit, or went furthest past it.
    #[serde(with = "signals::by_key")]
    pub signal: &'static Signal,
    pub observed: f32,
    pub limit: f32,
    /// The relative error that rounding and the error upstream would explain.
    pub explained: f32,
    pub precision: Precision,
    /// Among the step's tokens, the one that is furthest past its limit. `None` if that is the tensor's worst row.
    pub token: Option<u32>,
    /// Of a fused product, if only that part shows it.
    pub part: Option<Part>,
    /// Of a picture, if only that region shows it.
    pub region: Option<Region>,
    pub grounds: Option<Grounds>,
}

impl Assessment {
    fn plain(status: Status) -> Self {
        Self {
            status,
            signal: Signal::ERROR,
            observed: 0.0,
            limit: 0.0,
            explained: 0.0,
            precision: Precision::default(),
            token: None,
            part: None,
            region: None,
            grounds: None,
        }
    }

    /// How many times its limit it reaches, if it has one.
    pub fn excess(&self) -> Option<f32> {
        (self.limit > 0.0).then(|| self.observed / self.limit)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    /// The call whose values show it.
    pub call: u32,
    /// The call whose code is at fault. An input is the work of the parent, or of nothing that was recorded.
    pub owner: Option<u32>,
    pub pair: Option<usize>,
    /// An index into the rank's weights.
    pub weight: Option<usize>,
    /// It is NaN in rows of padding, which reaches real rows in this later pair.
    pub reaches: Option<usize>,
}

impl Finding {
    /// The call to blame.
    pub fn culprit(&self) -> u32 {
        self.owner.unwrap_or(self.call)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JudgedStep {
    /// One for each pair.
    pub assessments: Vec<Assessment>,
    /// In the order of execution.
    pub findings: Vec<Finding>,
    /// The requests in whose rows those show. A finding whose rows do not tell requests apart counts for all.
    pub wrong_requests: Vec<u32>,
}
