//! Compares two tensors of which one side has only another tool's minimum, maximum, mean, norm or checksum.

use probe_core::dtype::Dtype;
use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::value::{Checksum, Stats, Tensor};

use super::masks::HIGHEST_MASK;
use super::metrics::{Basis, Metrics, Signals};
use super::values::{Difference, Skip};
use crate::precision::Precision;

/// A sum in float32 loses about this share for each element, once there are millions.
const LOSS_PER_ELEMENT: f64 = 1.0 / (1u64 << 32) as f64;

fn checksums_agree(ranks: [&Rank; 2], sides: [&Tensor; 2]) -> Result<Option<bool>> {
    let reported = sides.map(|side| side.reported.as_ref().and_then(|reported| reported.checksum));
    let (known, other) = match reported {
        _ if sides[0].layout.dtype != sides[1].layout.dtype => return Ok(None),
        [Some(Checksum::Crc32(_)), Some(Checksum::Crc32(_))] | [Some(Checksum::Xor(_)), Some(Checksum::Xor(_))] => {
            return Ok(Some(reported[0] == reported[1]));
        }
        [Some(known), None] => (known, 1),
        [None, Some(known)] => (known, 0),
        _ => return Ok(None),
    };
    Ok(ranks[other].elements(sides[other])?.map(|bytes| known.like(&bytes) == known))
}

pub fn is_masked(tensor: &Tensor) -> bool {
    let is_filled = |stats: Stats| stats.min <= HIGHEST_MASK && (stats.max == 0.0 || stats.max < -stats.min / 100.0);
    tensor.layout.dtype.is_float() && tensor.stats.is_some_and(|stats| stats.masked() > 0 || is_filled(stats))
}

pub fn compare(ranks: [&Rank; 2], sides: [&Tensor; 2]) -> Result<Difference> {
    let agree = checksums_agree(ranks, sides)?;
    let is_float = sides.iter().any(|side| !side.layout.dtype.is_integer() && side.layout.dtype != Dtype::Bool);
    let is_bool = sides.map(|side| side.layout.dtype == Dtype::Bool);
    let mut metrics = Metrics { basis: Basis::Statistics, bits_differ: agree == Some(false), ..Metrics::default() };
    (metrics.rows, metrics.cosine) = (sides[0].layout.rows() as u32, f64::NAN);
    let stats = match sides[0].stats.zip(sides[1].stats) {
        _ if agree == Some(true) => return Ok(Difference::Equal),
        _ if is_float && is_bool[0] != is_bool[1] => return Ok(Difference::Skipped(Skip::OtherLayout)),
        Some(both) => <[Stats; 2]>::from(both),
        None if agree.is_none() => return Ok(Difference::Skipped(Skip::NoFigures)),
        None if is_float => return Ok(Difference::Unmeasured),
        None => return Ok(Difference::Integers(Box::new(metrics))),
    };
    let [t, g] = stats;
    if t.min == t.max && [g.min, g.max] == [t.min; 2] && stats.iter().all(|s| s.non_finite() == 0 && s.lowest == 0) {
        return Ok(Difference::Equal);
    }
    // A NaN hides all else from the other tool.
    let kinds = [0, 1].map(|side| match stats[side] {
        Stats { nan: 1.., .. } => [true, false, false],
        Stats { pos_inf, .. } => [false, pos_inf > 0, is_masked(sides[side])],
    });
    metrics.non_finite = stats.map(|stats| stats.non_finite().min(1));
    metrics.special_mismatches = u64::from(kinds[0] != kinds[1]);
    metrics.shares_nan_or_inf = kinds.iter().all(|kind| kind[0] || kind[1]);
    if kinds == [[false; 3]; 2] {
        (metrics.relative_l2, metrics.scale) = least_error(sides, stats);
        metrics.signals = Signals::uniform(metrics.relative_l2 as f32);
    } else {
        // Masks hold other numbers in other runs.
        metrics.bits_differ = false;
    }
    let integers_differ = !is_float && (metrics.bits_differ || metrics.relative_l2 > 0.0);
    Ok(if integers_differ { Difference::Integers(Box::new(metrics)) } else { Difference::Floats(Box::new(metrics)) })
}

/// The relative error that the figures show, beyond their own rounding; and the size of the golden elements.
fn least_error(sides: [&Tensor; 2], [t, g]: [Stats; 2]) -> (f64, f32) {
    let count = sides[0].layout.elements() as f64;
    let rounding = |side: &Tensor| Precision::of_float(&side.layout.dtype).unwrap_or(Precision::Fp32).rounding();
    let blur = 2.0 * rounding(sides[0]).max(rounding(sides[1])) + count * LOSS_PER_ELEMENT;
    let peak = g.max.abs().max(g.min.abs()).max(t.max.abs().max(t.min.abs()) / 2.0);
    let (norm, extremes) = (g.norm.max(t.norm / 2.0), (t.max - g.max).abs().max((t.min - g.min).abs()));
    // `max` passes over NaN, which is what a missing figure gives.
    let sums = ((t.norm - g.norm).abs() / norm).max((t.mean - g.mean).abs() * count.sqrt() / norm);
    let scale = if g.norm.is_nan() { peak / 3.0 } else { g.norm / count.sqrt() };
    ((sums - blur).max(extremes / peak).max(0.0), scale as f32)
}
