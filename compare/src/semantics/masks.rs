//! Attention masks, which back ends encode in different ways: as bools, or as 0 and some very low number.

use probe_core::dtype::Dtype;
use probe_core::value::{Stats, Tensor};

use crate::base::Both;
use crate::base::tuning::HIGHEST_MASK;

/// The power of ten, such as -1e9, that several places of a float tensor are filled with to mask them.
pub fn fill_value(tensor: &Tensor) -> Option<f64> {
    let stats = tensor.stats.filter(|stats| tensor.layout.dtype.is_float() && stats.min <= HIGHEST_MASK)?;
    let is_round = (-stats.min / 10f64.powf((-stats.min).log10().round()) - 1.0).abs() < 0.004;
    (is_round && stats.norm >= 1.4 * -stats.min).then_some(stats.min)
}

/// How many places an additive mask blocks, or `None` if the tensor holds anything but zero and one low number.
fn additive_blocks(tensor: &Tensor) -> Option<u64> {
    let stats = tensor.stats.filter(|stats| tensor.layout.dtype.is_float() && stats.nan == 0 && stats.pos_inf == 0)?;
    if stats.min == 0.0 && stats.max == 0.0 {
        return Some(stats.masked());
    }
    let ordinary = (tensor.layout.elements() as u64).saturating_sub(stats.masked()) as f64;
    let (by_sum, by_norm) = (stats.mean * ordinary / stats.min, (stats.norm / stats.min).powi(2));
    let two_valued = stats.min <= HIGHEST_MASK && stats.max == 0.0 && (by_sum - by_norm).abs() < 1e-4 * by_sum;
    two_valued.then(|| stats.masked().saturating_add(by_sum.round() as u64))
}

fn blocks(tensor: &Tensor) -> Option<u64> {
    match tensor.layout.dtype {
        Dtype::Bool => Some(((1.0 - tensor.stats?.mean) * tensor.layout.elements() as f64).round() as u64),
        _ => additive_blocks(tensor),
    }
}

/// How many places each run blocks, if both tensors are masks and at least one is additive.
pub fn blocked_counts(tensors: Both<&Tensor>) -> Option<Both<u64>> {
    let counts = tensors.map(blocks).complete()?;
    let is_bool = tensors.map(|tensor| tensor.layout.dtype == Dtype::Bool);
    // Two float tensors of zeros are no masks, and two of bools compare as they are.
    (!is_bool.are_equal() || (!is_bool.target && counts.all(|count| count > 0))).then_some(counts)
}

/// Whether some of its places are masked, going by another tool's statistics.
pub fn is_masked(tensor: &Tensor) -> bool {
    let is_filled = |stats: Stats| stats.min <= HIGHEST_MASK && (stats.max == 0.0 || stats.max < -stats.min / 100.0);
    tensor.layout.dtype.is_float() && tensor.stats.is_some_and(|stats| stats.masked() > 0 || is_filled(stats))
}
