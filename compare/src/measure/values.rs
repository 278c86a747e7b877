//! Compares one value of the target with one of the golden run, by the best means that both sides allow.

use probe_core::dtype::Dtype;
use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::format::record::CallKind;
use probe_core::summary::ACTIVATION_GROUPS;
use probe_core::value::{Content, Layout, Tensor, Value};
use serde::{Deserialize, Serialize};

use super::elements::{self, Elements};
use super::metrics::{Element, Metrics};
use super::{giants, masks, sketches, statistics};
use crate::align::padding::{Padding, RowMask, left_out};

/// Why two values could not be compared.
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
    Drowned,
    /// A sparse tensor or the like, or more values than a call may have.
    Unread,
    /// It overflows on one side, on its way into a function that absorbs that.
    Saturated,
    /// The user asked for that.
    Ignored,
}

impl Skip {
    pub fn is_unmatched(self) -> bool {
        matches!(self, Self::TargetOnly | Self::GoldenOnly | Self::OtherCall | Self::Unaligned)
    }

    /// What stands in a rearranged step for a value that it lacks for this reason.
    pub fn as_value(self) -> Value {
        Value::Opaque(self.reason().into())
    }

    fn of_value(value: &Value) -> Option<Self> {
        let Value::Opaque(text) = value else { return None };
        [Self::Unaligned, Self::NoRows, Self::Unsplittable, Self::NotRecorded]
            .into_iter()
            .find(|why| why.reason() == text)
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
            Self::NoRows => "the golden run has no rows for these tokens",
            Self::Unsplittable => "fused or split, which summaries cannot follow",
            Self::Rerouted => "an expert was given other tokens",
            Self::NoFigures => "listed without elements, statistics or a checksum",
            Self::Arbitrary => "not expected to agree",
            Self::Drowned => "huge values drown its sketch",
            Self::Unread => "the recorder cannot read it",
            Self::Saturated => "an overflow that tanh, a clamp or the like absorbs",
            Self::Ignored => "ignored on request",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Difference {
    /// Scalars, masks or raw bytes that agree.
    Equal,
    /// Measured values, which rounding may touch.
    Floats(Box<Metrics>),
    /// Ids and indexes, which must agree exactly.
    Integers(Box<Metrics>),
    Mask {
        disagreements: u64,
    },
    Shape,
    Scalar,
    /// A module's flags and text mostly choose among ways to the same result, so they may differ at no cost.
    Setting,
    Checksum,
    /// Floats of which nothing is known but that their checksums differ, as any rounding makes them.
    Unmeasured,
    Skipped(Skip),
}

impl Difference {
    pub fn metrics(&self) -> Option<&Metrics> {
        match self {
            Self::Floats(metrics) | Self::Integers(metrics) => Some(metrics),
            _ => None,
        }
    }

    pub fn is_identical(&self) -> bool {
        *self == Self::Equal || self.metrics().is_some_and(Metrics::is_identical)
    }
}

/// `None` where there is nothing to compare, such as two caches or a weight that an operator reads.
pub fn compare(
    ranks: [&Rank; 2],
    values: [&Value; 2],
    kind: CallKind,
    padding: Option<&Padding>,
) -> Result<Option<Difference>> {
    let verdict = |equal: bool, otherwise: Difference| Some(if equal { Difference::Equal } else { otherwise });
    // The user saved this very value, so no difference in it is beside the point.
    let unless_saved = |difference| if kind == CallKind::Saved { Difference::Scalar } else { difference };
    Ok(match values {
        [Value::Tensor(target), Value::Tensor(golden)] if target.is_layout_only() || golden.is_layout_only() => {
            (target.layout.elements() != golden.layout.elements()).then_some(Difference::Shape)
        }
        [Value::Tensor(target), Value::Tensor(golden)] => Some(compare_tensors(ranks, [target, golden], padding)?),
        [Value::Tensor(_), other] | [other, Value::Tensor(_)] => {
            Some(Skip::of_value(other).map_or(unless_saved(Difference::Skipped(Skip::OtherKind)), Difference::Skipped))
        }
        [Value::None | Value::Opaque(_), Value::None | Value::Opaque(_)] => None,
        [Value::Int(target), Value::Int(golden)] => verdict(target == golden, Difference::Scalar),
        [Value::Bool(target), Value::Bool(golden)] if kind == CallKind::Module => {
            verdict(target == golden, Difference::Setting)
        }
        [target, golden] => match (number(target), number(golden)) {
            (Some(target), Some(golden)) => verdict(same_number(target, golden), Difference::Scalar),
            _ => verdict(target == golden, unless_saved(Difference::Setting)),
        },
    })
}

/// A float that a call returned was computed, and so has its rounding.
pub fn compare_results(values: [f64; 2]) -> Difference {
    let bytes = values.map(f64::to_le_bytes);
    let sides = [0, 1].map(|side| Elements { dtype: &Dtype::F64, bytes: &bytes[side] });
    Difference::Floats(Box::new(elements::measure(sides, 1, None, None)))
}

fn number(value: &Value) -> Option<f64> {
    match *value {
        Value::Bool(flag) => Some(u8::from(flag).into()),
        Value::Int(number) => Some(number as f64),
        Value::Float(number) => Some(number),
        _ => None,
    }
}

/// A scale may have been worked out in float32, and a mask's fill value follows the run's dtype.
fn same_number(a: f64, b: f64) -> bool {
    let is_mask_fill = |x: f64| x <= Dtype::F32.mask_limit() || x == -65504.0;
    let close = (a - b).abs() <= f64::from(f32::EPSILON) * a.abs().min(b.abs());
    a == b || (a.is_nan() && b.is_nan()) || close || (is_mask_fill(a) && is_mask_fill(b))
}

/// Axes of length one do not count, nor does flattening the leading axes, as in `[b, s, h]` against `[b × s, h]`.
fn same_shape(a: &Layout, b: &Layout) -> bool {
    let squeezed = |layout: &Layout| layout.shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    let flattened = a.elements() == b.elements() && a.width() == b.width() && a.shape.len() != b.shape.len();
    a.shape == b.shape || flattened || squeezed(a) == squeezed(b)
}

/// An int8 tensor that spreads over its range holds quantised activations, where rounding flips the last digit.
fn is_quantized(tensor: &Tensor) -> bool {
    tensor.layout.dtype == Dtype::I8 && tensor.stats.is_some_and(|stats| stats.min < -16.0 && stats.max > 16.0)
}

/// The type of a complex tensor's real and imaginary parts.
pub fn complex_part(tensor: &Tensor) -> Option<&'static Dtype> {
    match (tensor.layout.dtype.name(), tensor.layout.dtype.size()) {
        ("complex64", 8) => Some(&Dtype::F32),
        ("complex128", 16) => Some(&Dtype::F64),
        _ => None,
    }
}

pub fn compare_tensors(ranks: [&Rank; 2], sides: [&Tensor; 2], padding: Option<&Padding>) -> Result<Difference> {
    let [target, golden] = sides;
    if sides.iter().any(|side| side.is_reported_only()) {
        let is_mask = |side: &&Tensor| statistics::is_masked(side) || side.layout.dtype == Dtype::Bool;
        return match same_shape(&target.layout, &golden.layout) {
            true => statistics::compare(ranks, sides),
            false if sides.iter().all(is_mask) => Ok(Difference::Skipped(Skip::OtherLayout)),
            false => Ok(Difference::Shape),
        };
    }
    let blocked = masks::blocked_counts(sides);
    if !same_shape(&target.layout, &golden.layout) {
        return Ok(if blocked.is_some() { Difference::Skipped(Skip::OtherLayout) } else { Difference::Shape });
    }
    // Read even where the hashes agree: a damaged file must never pass for a match.
    let bytes = [ranks[0].elements(target)?, ranks[1].elements(golden)?];
    let both = bytes[0].as_deref().zip(bytes[1].as_deref()).map(|(t, g)| {
        [Elements { dtype: &target.layout.dtype, bytes: t }, Elements { dtype: &golden.layout.dtype, bytes: g }]
    });
    let same_dtype = target.layout.dtype == golden.layout.dtype;
    let hashes_agree = target
        .hash
        .zip(golden.hash)
        .map(|(t, g)| t == g)
        .or_else(|| both.map(|[t, g]| t.bytes == g.bytes))
        .filter(|_| same_dtype);
    if let Some(([t, g], (t_part, g_part))) = both.zip(complex_part(target).zip(complex_part(golden))) {
        let parts = [Elements { dtype: t_part, ..t }, Elements { dtype: g_part, ..g }];
        return Ok(Difference::Floats(Box::new(elements::measure(parts, 2 * target.layout.width(), None, None))));
    }
    if !(target.layout.dtype.is_numeric() && golden.layout.dtype.is_numeric()) {
        return Ok(match hashes_agree {
            Some(true) => Difference::Equal,
            Some(false) => Difference::Checksum,
            None => Difference::Skipped(if same_dtype { Skip::NotRecorded } else { Skip::RawBytes }),
        });
    }
    let mask = left_out(sides, padding);
    let mask = mask.as_deref();
    if let Some(counts) = blocked {
        let disagreements = masks::disagreements(ranks, sides, counts)?;
        return Ok(if disagreements == 0 { Difference::Equal } else { Difference::Mask { disagreements } });
    }
    let fills = masks::fill_value(target).zip(masks::fill_value(golden)).map(Into::into);
    let mut metrics = match both {
        Some(both) => elements::measure(both, target.layout.width(), mask, fills),
        None if (fills.is_some() || sides.into_iter().all(giants::drown_the_sketch)) && hashes_agree != Some(true) => {
            return Ok(Difference::Skipped(Skip::Drowned));
        }
        None => match from_sketches(ranks, sides, mask)? {
            Ok(metrics) => metrics,
            Err(skip) => return Ok(Difference::Skipped(skip)),
        },
    };
    metrics.shares_nan_or_inf = sides.iter().all(|side| side.stats.is_some_and(|s| s.nan > 0 || s.pos_inf > 0));
    if sides.iter().any(|side| side.layout.dtype.is_float()) || sides.iter().all(|side| is_quantized(side)) {
        return Ok(Difference::Floats(Box::new(metrics)));
    }
    Ok(match both {
        Some(both) => Difference::Integers(Box::new(with_exact_count(metrics, both, target.layout.width(), mask))),
        // A sketch in float32 can miss a change of one in a large id.
        None if metrics.is_identical() && mask.is_none() && hashes_agree == Some(false) => {
            Difference::Integers(Box::new(Metrics { relative_l2: f64::MIN_POSITIVE, ..metrics }))
        }
        None => Difference::Integers(Box::new(metrics)),
    })
}

fn from_sketches(
    ranks: [&Rank; 2],
    sides: [&Tensor; 2],
    mask: Option<RowMask<'_>>,
) -> Result<std::result::Result<Metrics, Skip>> {
    let stored_groups = sides.iter().find_map(|side| match side.content {
        Content::Sketch { groups, .. } => Some(groups),
        _ => None,
    });
    let groups = stored_groups.unwrap_or(ACTIVATION_GROUPS);
    let sketches = ranks[0].sketch(sides[0], groups)?.zip(ranks[1].sketch(sides[1], groups)?);
    let Some(((target, golden), stats)) = sketches.zip(sides[0].stats.zip(sides[1].stats)) else {
        return Ok(Err(Skip::NotRecorded));
    };
    if sides[0].layout.width() != sides[1].layout.width() || target.groups() != golden.groups() {
        return Ok(Err(Skip::OtherLayout));
    }
    Ok(Ok(sketches::measure([&target, &golden], stats.into(), &sides[0].layout, mask)))
}

/// Counts again in integers, since float64 cannot tell large ones apart, and points at the first that differs.
fn with_exact_count(
    mut metrics: Metrics,
    [t, g]: [Elements<'_>; 2],
    width: usize,
    mask: Option<RowMask<'_>>,
) -> Metrics {
    if t.dtype == g.dtype && t.bytes == g.bytes {
        return metrics;
    }
    let mut differing = (0..t.len())
        .filter(|&index| t.dtype.integer_at(t.bytes, index) != g.dtype.integer_at(g.bytes, index))
        .filter(|&index| !mask.is_some_and(|mask| mask[index / width]));
    if let (Some(elements), Some(first)) = (&mut metrics.elements, differing.next()) {
        let (target, golden) = (t.dtype.float_at(t.bytes, first), g.dtype.float_at(g.bytes, first));
        elements.worst = Element { position: first as u64, target, golden };
        elements.differing = 1 + differing.count() as u64;
    }
    metrics
}
