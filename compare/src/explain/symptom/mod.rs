//! What an error looks like. Each guess is tried on the golden tensor, and is told only if it leaves little over.

mod matrix;
mod places;
mod values;

use probe_core::error::Result;
use probe_core::value::Layout;
use serde::Serialize;

use crate::align::{View, Views};
use crate::semantics::findings::Cause;
use matrix::Pair;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Gain,
    RowGain,
    ChannelGain,
    Offset,
    ChannelOffset,
    Rows,
    Channels,
    Zeros,
    Stale,
    Permuted,
    Transposed,
    Shifted,
    Clipped,
    Coarser,
    Reinterpreted,
    /// A mistake that a replay has tried, by the name that it gives.
    #[serde(untagged)]
    Cause(String),
}

#[derive(Clone, Debug, Serialize)]
pub struct Symptom {
    pub kind: Kind,
    pub text: String,
}

impl Symptom {
    fn new(kind: Kind, text: impl Into<String>) -> Option<Self> {
        Some(Self { kind, text: text.into() })
    }

    pub(super) fn of_cause(Cause { kind, text, .. }: Cause) -> Self {
        Self { kind: Kind::Cause(kind), text }
    }

    pub fn is_cause(&self) -> bool {
        matches!(self.kind, Kind::Cause(_))
    }

    /// Whether its text names rows or channels.
    pub fn shows_places(&self) -> bool {
        matches!(self.kind, Kind::Rows | Kind::Channels | Kind::Zeros | Kind::Stale | Kind::Permuted)
    }

    /// Whether its text gives away values of the tensor.
    pub fn shows_values(&self) -> bool {
        matches!(self.kind, Kind::Offset | Kind::Clipped)
    }
}

/// The plainest and most specific come first.
const GUESSES: [fn(&Pair<'_>) -> Option<Symptom>; 11] = [
    values::reinterpreted,
    values::coarser,
    values::clipped,
    places::transposed,
    places::moved_rows,
    places::moved_channels,
    places::some_rows,
    places::some_channels,
    values::gain,
    values::offset,
    values::uneven_gain,
];

/// `ranks` is how many the target ran on.
pub fn describe(views: &Views<'_>, ranks: u32) -> Result<Option<Symptom>> {
    let layouts = views.runs.as_ref().map(View::layout);
    let is_in_reach = layouts.all(|layout| layout.dtype.is_float() && layout.elements() <= matrix::MOST_ELEMENTS);
    if !is_in_reach || !layouts.map(Layout::elements).are_equal() {
        return Ok(None);
    }
    let Some(bytes) = views.runs.as_ref().map(View::elements).transpose()?.complete() else { return Ok(None) };
    let pair = Pair::new(views, bytes.as_ref().map(|bytes| &bytes[..]), ranks);
    Ok(pair.and_then(|pair| GUESSES.iter().find_map(|guess| guess(&pair))))
}
