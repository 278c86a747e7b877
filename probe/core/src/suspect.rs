//! Integers that are really the bits of a float. The flight recorder and `probe check` share this test.

use crate::dtype::Dtype;
use crate::value::{Layout, Stats};

/// Ids, positions and counts stay below this; the bits of any float of everyday size lie far above it.
const LARGEST_ORDINARY: i128 = 1 << 24;

/// Whether it is too large for an id, a position or a count.
pub fn is_large(integer: i128) -> bool {
    integer.abs() > LARGEST_ORDINARY
}

fn is_everyday(value: f64) -> bool {
    (1e-6..1e6).contains(&value.abs())
}

/// A number that a person would write, or that came from a 16-bit type.
fn is_round(value: f32) -> bool {
    value.to_bits().trailing_zeros() >= 12 || format!("{value:.2e}").parse() == Ok(value)
}

/// The float whose bits `integer` holds, if that is the likelier story. An outlier among small integers needs no
/// more than an everyday size; elsewhere, as among hashes and seeds, the float must be round too.
pub fn as_float(integer: i128, is_outlier: bool) -> Option<(Dtype, f64)> {
    // Sizes and sentinels such as 2^30 and 10^9 are meant as they stand.
    if integer.unsigned_abs().is_power_of_two() || integer % 1_000_000 == 0 {
        return None;
    }
    let (low, high) = (integer as u32, (integer >> 32) as u32);
    let single = |bits: u32| {
        let value = f32::from_bits(bits);
        (is_everyday(value.into()) && (is_outlier || is_round(value))).then_some((Dtype::F32, value.into()))
    };
    if (i128::from(i32::MIN)..=i128::from(u32::MAX)).contains(&integer) {
        return single(low);
    }
    let double = f64::from_bits(integer as u64);
    let is_round_double = is_everyday(double) && (low == 0 || format!("{double:.2e}").parse() == Ok(double));
    match single(high).filter(|_| low == high || (is_outlier && single(low).is_some())) {
        None if is_round_double => Some((Dtype::F64, double)),
        pair => pair,
    }
}

/// Whether the statistics leave room for such an element.
pub fn may_hold_float_bits(layout: &Layout, stats: &Stats) -> bool {
    layout.dtype.is_integer() && stats.min.abs().max(stats.max.abs()) > LARGEST_ORDINARY as f64
}

/// The position of the first such element.
pub fn find_float_bits(layout: &Layout, bytes: &[u8]) -> Option<usize> {
    let values = || (0..layout.elements()).map(|position| layout.dtype.integer_at(bytes, position));
    let large = values().filter(|&value| is_large(value)).count();
    let are_outliers = 2 * large <= layout.elements();
    let is_suspect = |value: i128| is_large(value) && as_float(value, are_outliers).is_some();
    // Among many large integers, a few look like floats by chance.
    if 2 * values().filter(|&value| is_suspect(value)).count() <= large {
        return None;
    }
    values().position(is_suspect)
}
