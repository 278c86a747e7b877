//! What an error looks like. Each guess is tried on the golden tensor, and is told only if it leaves little over.

mod matrix;
mod places;
mod values;

use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::value::Tensor;
use serde::Serialize;

use crate::align::padding::{Padding, left_out};
use matrix::Pair;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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

pub fn describe(ranks: [&Rank; 2], sides: [&Tensor; 2], padding: Option<&Padding>) -> Result<Option<Symptom>> {
    let are_floats = sides.iter().all(|side| side.layout.dtype.is_float());
    if !are_floats
        || sides[0].layout.elements() != sides[1].layout.elements()
        || sides[0].layout.elements() > matrix::MOST_ELEMENTS
    {
        return Ok(None);
    }
    let Some((target, golden)) = ranks[0].elements(sides[0])?.zip(ranks[1].elements(sides[1])?) else {
        return Ok(None);
    };
    let pair = Pair::new(sides.map(|side| &side.layout), [&target, &golden], left_out(sides, padding).as_deref());
    Ok(pair.and_then(|pair| GUESSES.iter().find_map(|guess| guess(&pair))))
}
