//! Why two generations part.

use probe_core::value::Name;
use serde::Serialize;

use crate::base::place::Place;
use crate::base::tuning::{TIE_MARGIN, WIDE_MARGIN};
use crate::measure::forks::{ForkLogits, MeasuredFork};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ForkCause {
    /// Each run took its own best token, and rounding explains why those differ.
    NearTie,
    /// Each run took its own best token, and they lead by too much for a near-tie.
    WideMargin,
    Divergence,
    /// The golden run took its best token, and the target did not.
    Sampler,
    /// A run samples at random, or the golden run did not take its best token.
    NotGreedy,
    /// The logits were not kept.
    Unknown,
    /// A beam search kept another of its candidates.
    Beam,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fork {
    pub request: Name,
    /// Of the first token that differs.
    pub position: u32,
    pub cause: ForkCause,
    /// These three are the target's and then the golden run's, as JSON has them.
    pub tokens: Option<[i64; 2]>,
    /// The report adds them, if the tokenizer is at hand.
    pub words: Option<[String; 2]>,
    /// In each run's logits, by how much its own token leads the other's.
    pub margins: Option<[f64; 2]>,
    /// Where the dumps say. 0 stands for a greedy run.
    pub temperatures: [Option<f64>; 2],
    /// The target's logits.
    #[serde(flatten)]
    pub place: Place,
}

impl ForkCause {
    /// For runs that each take their best token. `lead` is the sum of their margins.
    pub(super) fn of_best_tokens(lead: f32, typical_error: f32) -> Self {
        if lead > TIE_MARGIN * typical_error {
            Self::Divergence
        } else if lead > WIDE_MARGIN {
            Self::WideMargin
        } else {
            Self::NearTie
        }
    }
}

impl Fork {
    /// A fork at or after the step of a divergence follows from it.
    pub(super) fn judged(fork: MeasuredFork, diverged_at: Option<u64>) -> Self {
        let (cause, margins) = match fork.logits {
            ForkLogits::NotKept => (ForkCause::Unknown, None),
            ForkLogits::NoSuchToken => (ForkCause::Sampler, None),
            // A search keeps twice as many candidates as it has beams, and a beam's token must be among its own best.
            ForkLogits::Known { passed_over, .. } if fork.beams.is_some() => {
                let is_a_candidate = fork.beams.is_some_and(|beams| passed_over.target < 2 * beams);
                (if is_a_candidate { ForkCause::Beam } else { ForkCause::Sampler }, None)
            }
            ForkLogits::Known { margins, passed_over, typical_error } => {
                let is_greedy = fork.temperatures.target == Some(0.0);
                let cause = if is_greedy && passed_over.target > 0 {
                    ForkCause::Sampler
                } else if passed_over.golden > 0 || fork.temperatures.any(|it| it > Some(0.0)) {
                    ForkCause::NotGreedy
                } else if passed_over.target > 0 {
                    ForkCause::Sampler
                } else {
                    ForkCause::of_best_tokens((margins.target + margins.golden) as f32, typical_error as f32)
                };
                (cause, Some([margins.target, margins.golden]))
            }
        };
        let follows = diverged_at.is_some_and(|step| step <= fork.place.step);
        Self {
            request: fork.request,
            position: fork.position,
            cause: if follows { ForkCause::Divergence } else { cause },
            tokens: Some([fork.tokens.target, fork.tokens.golden]),
            words: None,
            margins,
            temperatures: [fork.temperatures.target, fork.temperatures.golden],
            place: fork.place,
        }
    }

    pub(crate) fn beginning(&self) -> String {
        format!("request {} forks at position {}", self.request, self.position)
    }
}
