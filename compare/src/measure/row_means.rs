//! How much of a row is its mean, or is shared with the other rows. An error in that one number shows as a gain of the whole row.
//!
//! The tensor's own mean does not tell, since the means of rows of logits have either sign, and cancel.

use probe_core::summary::{ACTIVATION_GROUPS, BUCKETS, column_is_negated};
use probe_core::value::Layout;

use crate::align::View;
use crate::base::median;

const SAMPLED_ROWS: usize = 8;

/// The largest share of a row's squares that its mean holds, among a few rows. `bytes` are the elements, if kept.
pub(super) fn largest_share(view: &View<'_>, bytes: Option<&[u8]>) -> probe_core::error::Result<f32> {
    let ones = if bytes.is_some() { [1.0; BUCKETS] } else { sketch_of_ones(view.layout().width()) };
    // `max` passes over the NaN of a row of zeros.
    Ok(sampled_rows(view, bytes)?.iter().map(|row| share_along(row, &ones)).fold(0.0, f64::max) as f32)
}

/// The share that a row has in common with another that lies far from it, as the frames of a silence have.
pub(super) fn likeness(view: &View<'_>, bytes: Option<&[u8]>) -> probe_core::error::Result<f32> {
    let rows = sampled_rows(view, bytes)?;
    let shares = rows.windows(2).map(|pair| share_along(&pair[0], &pair[1]) as f32).filter(|share| share.is_finite());
    Ok(median(shares).max(0.0))
}

fn sampled_rows(view: &View<'_>, bytes: Option<&[u8]>) -> probe_core::error::Result<Vec<[f64; BUCKETS]>> {
    let layout = view.layout();
    if layout.rows() < 2 || layout.width() < BUCKETS {
        return Ok(Vec::new());
    }
    let rows = (0..layout.rows()).rev().step_by(layout.rows().div_ceil(SAMPLED_ROWS));
    Ok(if let Some(bytes) = bytes {
        rows.map(|row| sample(layout, bytes, row)).collect()
    } else if let Some(sketch) = view.sketch(ACTIVATION_GROUPS)?.filter(|sketch| sketch.groups() == layout.rows()) {
        rows.map(|row| std::array::from_fn(|bucket| sketch.group(row).1[bucket].into())).collect()
    } else {
        Vec::new()
    })
}

fn sample(layout: &Layout, bytes: &[u8], row: usize) -> [f64; BUCKETS] {
    let width = layout.width();
    std::array::from_fn(|index| layout.dtype.float_at(bytes, row * width + index * (width / BUCKETS)))
}

pub(super) fn sketch_of_ones(width: usize) -> [f64; BUCKETS] {
    let mut sums = [0.0; BUCKETS];
    (0..width).for_each(|column| sums[column % BUCKETS] += if column_is_negated(column) { -1.0 } else { 1.0 });
    sums
}

/// Less the share that any direction has by chance.
fn share_along(values: &[f64; BUCKETS], direction: &[f64; BUCKETS]) -> f64 {
    let dot = |a: &[f64; BUCKETS], b: &[f64; BUCKETS]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(values, direction).powi(2) / (dot(values, values) * dot(direction, direction)) - 1.0 / BUCKETS as f64
}
