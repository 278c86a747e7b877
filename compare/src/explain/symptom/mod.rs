//! What an error looks like. Each guess is tried on the golden tensor, and is told only if it leaves little over.

mod matrix;
mod pictures;
mod places;
mod prompts;
mod values;

use probe_core::error::Result;
use probe_core::pixels;
use probe_core::value::{Layout, Shape};
use serde::Serialize;

use crate::align::{View, Views};
use crate::base::Both;
use crate::base::words::rounded;
use crate::measure::blends::Blend;
use crate::measure::pictures::Picture;
use crate::semantics::denoising::Blended;
use crate::semantics::findings::Cause;
use matrix::Pair;
pub(super) use prompts::describe as of_prompts;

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
    /// A gain and an offset for each channel.
    ChannelLine,
    Flipped,
    Region,
    Length,
    GuidanceScale,
    ForeignKeys,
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

    /// The factors show more than the difference does, in which they are lost among the errors of the terms.
    pub(super) fn of_blend(blend: &Blend) -> Option<Self> {
        let Both { target, golden } = blend.other_factors?;
        let short = |factor: f32| format!("{}", (f64::from(factor) * 100.0).round() / 100.0);
        let (gain, offset) = (target.largest / golden.largest, target.constant - golden.constant);
        match blend.of {
            Blended::Prediction if short(gain) != "1" => {
                let [target, golden] = [target.largest, golden.largest].map(short);
                Self::new(
                    Kind::GuidanceScale,
                    format!("a guidance scale of {target}, where the golden run has {golden}"),
                )
            }
            Blended::Latents if short(gain) == "1" => {
                Self::new(Kind::Offset, format!("a constant offset of {}", rounded(offset.into())))
            }
            Blended::Latents if short(offset.abs()) == "0" => {
                Self::new(Kind::Gain, format!("a constant gain of {}", short(gain)))
            }
            _ => None,
        }
    }

    /// Some texts are sentences, and the others only name a thing.
    pub(super) fn clause(&self) -> String {
        let names_a_thing = ["a ", "the same "].iter().any(|start| self.text.starts_with(start));
        if names_a_thing { format!("it looks like {}", self.text) } else { self.text.clone() }
    }

    pub fn is_cause(&self) -> bool {
        matches!(self.kind, Kind::Cause(_))
    }

    /// Whether its text names rows or channels.
    pub fn shows_places(&self) -> bool {
        matches!(self.kind, Kind::Rows | Kind::Channels | Kind::Zeros | Kind::Stale | Kind::Permuted)
    }

    pub(super) fn shows_rows(&self) -> bool {
        (self.shows_places() && self.kind != Kind::Channels) || self.kind == Kind::Shifted
    }

    /// Whether its text gives away values of the tensor.
    pub fn shows_values(&self) -> bool {
        matches!(self.kind, Kind::Offset | Kind::Clipped | Kind::ChannelLine)
    }
}

/// The plainest and most specific come first.
const GUESSES: [fn(&Pair<'_>) -> Option<Symptom>; 12] = [
    values::reinterpreted,
    values::coarser,
    values::clipped,
    places::transposed,
    places::moved_rows,
    places::moved_channels,
    places::some_rows,
    places::some_channels,
    values::gain,
    values::constant_offset,
    values::channel_offset,
    values::uneven_gain,
];

const GUESSES_FOR_PICTURES: [fn(&Pair<'_>) -> Option<Symptom>; 10] = [
    values::reinterpreted,
    values::coarser,
    values::clipped,
    pictures::shifted,
    places::moved_channels,
    places::some_channels,
    pictures::some_pixels,
    values::gain,
    values::constant_offset,
    pictures::colours,
];

/// `ranks` is how many the target ran on. `picture` is the shape of the tensors with their channels first, if they have one.
/// A row is healthy if its error is `explained`.
pub fn describe(views: &Views<'_>, picture: Option<Shape>, ranks: u32, explained: f64) -> Result<Option<Symptom>> {
    let layouts = views.runs.as_ref().map(View::layout);
    let is_in_reach = layouts.all(|layout| layout.dtype.is_float() && layout.elements() <= matrix::MOST_ELEMENTS);
    if !is_in_reach || !layouts.map(Layout::elements).are_equal() {
        return Ok(None);
    }
    let Some(bytes) = views.elements()? else { return Ok(None) };
    let Some(shape) = picture else {
        let pair = Pair::new(views, bytes.as_ref().map(|bytes| &bytes[..]), None, ranks, explained);
        return Ok(pair.and_then(|pair| GUESSES.iter().find_map(|guess| guess(&pair))));
    };
    let layouts = layouts.map(|layout| Layout::contiguous(layout.dtype.clone(), &shape));
    let by_pixel = Both::from_fn(|run| pixels::channels_last(&layouts[run], &bytes[run]));
    let picture = Picture::of_layout(&layouts.target.channels_last());
    let pair = Pair::new(views, by_pixel.as_ref().map(Vec::as_slice), Some(picture), ranks, explained);
    Ok(pair.and_then(|pair| GUESSES_FOR_PICTURES.iter().find_map(|guess| guess(&pair))))
}
