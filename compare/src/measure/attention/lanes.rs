//! The small loops of attention. They add up in fixed lanes, which the compiler turns into vector instructions, so
//! every processor gives the same sums.

use ndarray::Array2;

const LANES: usize = 8;

/// One of `count` equal parts of a matrix's row.
#[inline(always)]
pub fn part_of_row(matrix: &Array2<f32>, row: usize, part: usize, count: usize) -> &[f32] {
    let width = matrix.ncols() / count;
    let elements = matrix.as_slice().expect("our matrices are in the standard layout");
    &elements[row * matrix.ncols() + part * width..][..width]
}

/// The sum of a term for each place of two slices.
#[inline(always)]
pub fn sum_over(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a_lanes, a_rest), (b_lanes, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_lanes.iter().zip(b_lanes) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b)).sum();
    let halves: [f32; LANES / 2] = std::array::from_fn(|lane| sums[lane] + sums[lane + LANES / 2]);
    (halves[0] + halves[2]) + (halves[1] + halves[3]) + rest
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_over(a, b, |a, b| a * b)
}

/// The squared norm of `a - gain_of_b × b`.
#[inline(always)]
pub fn distance_square(a: &[f32], b: &[f32], gain_of_b: f32) -> f32 {
    sum_over(a, b, |a, b| (a - gain_of_b * b).powi(2))
}

#[inline(always)]
pub fn largest(numbers: &[f32]) -> f32 {
    let (chunks, rest) = numbers.as_chunks::<LANES>();
    let mut largest = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            largest[lane] = if chunk[lane] > largest[lane] { chunk[lane] } else { largest[lane] };
        }
    }
    largest.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// `exp` of a number that is not positive, to float32's last digit or two. The library's own is not vectorised, and
/// would take longer than both products of attention.
#[inline(always)]
pub fn exp_of_negative(number: f32) -> f32 {
    /// Adding this leaves the nearest integer in a float's lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// Products with the first part of ln 2 are exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const SMALLEST: f32 = -87.0;
    let clamped = if number < SMALLEST { SMALLEST } else { number };
    let rounded = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let rest = LN_2_PARTS.iter().fold(clamped, |rest, part| rest - (rounded - ROUNDER) * part);
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 5040.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_as_exact_as_float32() {
        for step in 0..87_000 {
            let number = step as f32 / -1000.0;
            let ratio = f64::from(exp_of_negative(number)) / f64::from(number).exp();
            assert!((ratio - 1.0).abs() < 3e-7, "{number}: {ratio}");
        }
        assert!(exp_of_negative(f32::NEG_INFINITY) < 1e-37 && exp_of_negative(f32::NAN).is_nan());
    }
}
