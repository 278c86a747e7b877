//! Attention masks, which back ends encode in different ways: as bools, or as 0 and some very low number.

use probe_core::dtype::Dtype;
use probe_core::value::Tensor;

use super::elements::Elements;

/// The highest number that is used for "never attend".
const HIGHEST_MASK: f64 = -9_900.0;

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

/// How many places each side blocks, if both are masks and at least one is additive.
pub fn blocked_counts(sides: [&Tensor; 2]) -> Option<[u64; 2]> {
    let counts = [blocks(sides[0])?, blocks(sides[1])?];
    match sides.map(|side| side.layout.dtype == Dtype::Bool) {
        [true, true] => None,
        [false, false] => counts.iter().all(|&count| count > 0).then_some(counts),
        _ => Some(counts),
    }
}

/// True where a bool meets an additive mask. Some kernels block on True and some on False, so either is accepted.
pub fn polarity_is_open(sides: [&Tensor; 2]) -> bool {
    sides.iter().any(|side| side.layout.dtype == Dtype::Bool)
}

/// In how many places one side blocks and the other does not.
pub fn disagreements(sides: [Elements<'_>; 2]) -> u64 {
    let is_blocked = |side: Elements<'_>, index: usize| match side.dtype {
        Dtype::Bool => side.bytes[index] == 0,
        dtype => dtype.float_at(side.bytes, index) <= HIGHEST_MASK,
    };
    (0..sides[0].len()).filter(|&index| is_blocked(sides[0], index) != is_blocked(sides[1], index)).count() as u64
}
