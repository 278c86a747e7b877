//! Why a value is not compared.

use serde::{Deserialize, Serialize};

use crate::base::Run;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Skip {
    TargetOnly,
    GoldenOnly,
    /// No golden value was found to hold the same thing.
    Unaligned,
    /// The golden run has it only for other tokens.
    NoRows,
    /// It would have to be cut from a sketch, or joined from several.
    Unsplittable,
    /// The runs have kept no row of it whole in common.
    Thinned,
    /// An expert's share of the tokens, which is not the same on both sides.
    Rerouted,
    /// The recorder had no room for it, or its bytes are lost.
    NotRecorded,
    /// A tensor on one side, and None or an object on the other.
    OtherKind,
    /// Two masks of different shapes, or sketches of different rows.
    OtherLayout,
    /// The calls were paired on a guess, and their inputs say that it was wrong.
    OtherCall,
    /// Raw bytes that differ, which cannot be measured.
    RawBytes,
    /// Another tool listed it with neither statistics nor a checksum.
    NoFigures,
    /// Not expected to agree: cache slot numbers, and memory that is yet to be written.
    Arbitrary,
    /// Sketches of a tensor whose few huge values drown the rest.
    #[serde(rename = "drowned")]
    HugeValues,
    /// A sparse tensor or the like, or more values than a call may have.
    Unread,
    /// It overflows on one side, on its way into a function that absorbs that.
    Saturated,
    /// One run recorded it after the call had overwritten it.
    Overwritten,
    /// The tokens with which the runs fork.
    Sampled,
    /// Every element is NaN or infinite, in both runs.
    NothingFinite,
    /// The user asked for that.
    Ignored,
}

impl Skip {
    pub fn is_unmatched(self) -> bool {
        matches!(self, Self::TargetOnly | Self::GoldenOnly | Self::OtherCall | Self::Unaligned)
    }

    pub(crate) fn only_in(run: Run) -> Self {
        match run {
            Run::Target => Self::TargetOnly,
            Run::Golden => Self::GoldenOnly,
        }
    }

    /// Whether a look at the two values' types and shapes tells why.
    pub(crate) fn shows_in_the_values(self) -> bool {
        matches!(self, Self::TargetOnly | Self::GoldenOnly | Self::OtherKind | Self::OtherLayout | Self::Unread)
    }

    pub fn is_lost(self) -> bool {
        self == Self::NotRecorded
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::TargetOnly => "only in the target",
            Self::GoldenOnly => "only in the golden run",
            Self::NotRecorded => "not recorded: it fell in a gap",
            Self::OtherKind => "a tensor on one side only",
            Self::OtherLayout => "laid out in other shapes",
            Self::OtherCall => "called another number of times, or with other inputs",
            Self::RawBytes => "checksums that differ, with no way to tell by how much",
            Self::Unaligned => "nothing in the golden run holds the same thing",
            Self::NoRows => "the runs have no row of it in common",
            Self::Unsplittable => "fused or split, which summaries cannot follow",
            Self::Thinned => "the runs kept other rows of it whole",
            Self::Rerouted => "an expert was given other tokens",
            Self::NoFigures => "listed without elements, statistics or a checksum",
            Self::Arbitrary => "not expected to agree",
            Self::HugeValues => "huge values drown its sketch",
            Self::Unread => "the recorder cannot read it",
            Self::Saturated => "an overflow that tanh, a clamp or the like absorbs",
            Self::Overwritten => "recorded after it was changed in place",
            Self::Sampled => "the runs sampled other tokens",
            Self::NothingFinite => "nothing but NaN or infinity in both runs",
            Self::Ignored => "ignored on request",
        }
    }
}
