//! The inner loops over a row of two tensors. They are laid out in lanes, which the compiler turns into AVX-512 or
//! AVX2 as the processor allows at run time, or into NEON.

use multiversion::multiversion;
use multiversion::target::target_cfg_f;
use num_traits::Float;
use zerocopy::{FromBytes, Immutable};

use crate::base::Both;
use crate::base::tuning::OUTLIER_SIZE;

/// Rows are padded with zeros to a multiple of this.
pub const WIDEST_LANES: usize = 16;
/// Lanes are added up in float64 after this many elements, so that float32's error does not grow with the length.
const BLOCK: usize = 2048;

/// float32, where that is exact enough, or float64.
pub trait Real: Float + From<f32> + Into<f64> {
    fn nearest(value: f64) -> Self;
}

impl Real for f32 {
    fn nearest(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    fn nearest(value: f64) -> Self {
        value
    }
}

/// An element as it lies in memory.
pub trait Stored: Copy {
    type Real: Real;
    fn value(self) -> Self::Real;
}

impl<T: Real> Stored for T {
    type Real = T;

    #[inline(always)]
    fn value(self) -> T {
        self
    }
}

/// The bytes of a bfloat16.
#[derive(Clone, Copy, FromBytes, Immutable)]
#[repr(transparent)]
pub struct Bf16([u8; 2]);

impl Stored for Bf16 {
    type Real = f32;

    #[inline(always)]
    fn value(self) -> f32 {
        f32::from_bits(u32::from(u16::from_le_bytes(self.0)) << 16)
    }
}

#[derive(Default)]
pub struct Sums {
    /// These three are of squares.
    pub difference: f64,
    pub target: f64,
    pub golden: f64,
    pub max_absolute: f64,
    pub max_relative: f64,
    /// How many elements are 0.1% off or more, and 0.5%.
    pub beyond_1_permille: f64,
    pub beyond_5_permille: f64,
    pub differing: f64,
}

impl Sums {
    /// Whether the row is sure to hold no NaN or infinity, and no mask entry on both sides.
    pub fn is_ordinary(&self, mask_limits: Both<f64>) -> bool {
        self.difference.is_finite() && self.golden.sqrt() < -0.99 * mask_limits.golden
    }

    pub fn may_hold_huge_values(&self) -> bool {
        self.golden.sqrt() >= 0.99 * super::huge::SMALLEST_HUGE
    }

    /// Whether no square that counts can have left the range of float32, here or against the row's size.
    pub fn fits_f32(&self) -> bool {
        let fits = |sum: f64| (1e-20..1e20).contains(&sum);
        fits(self.target)
            && fits(self.golden)
            && (self.differing == 0.0 || fits(self.difference) && fits(self.difference / self.golden))
            && self.max_relative.is_finite()
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+fma"))]
pub fn sums<T: Real, A: Stored<Real = T>, B: Stored<Real = T>>(target: &[A], golden: &[B]) -> Sums {
    let mut sums = Sums::default();
    for (target, golden) in target.chunks(BLOCK).zip(golden.chunks(BLOCK)) {
        // Each of the eight sums should fill one register.
        match (target_cfg_f!(target_feature = "avx512f"), size_of::<T>()) {
            (true, 4) => add_block::<T, WIDEST_LANES>(target, golden, &mut sums),
            (true, _) | (false, 4) => add_block::<T, 8>(target, golden, &mut sums),
            (false, _) => add_block::<T, 4>(target, golden, &mut sums),
        }
    }
    sums
}

#[inline(always)]
fn larger<T: PartialOrd>(a: T, b: T) -> T {
    if a > b { a } else { b }
}

/// A loop this short is always unrolled, and then becomes one instruction.
#[inline(always)]
fn each<T: Copy, const LANES: usize>(mut a: [T; LANES], b: [T; LANES], combine: impl Fn(T, T) -> T) -> [T; LANES] {
    for lane in 0..LANES {
        a[lane] = combine(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn values<S: Stored, const LANES: usize>(stored: &[S; LANES]) -> [S::Real; LANES] {
    let mut values = [stored[0].value(); LANES];
    for lane in 1..LANES {
        values[lane] = stored[lane].value();
    }
    values
}

#[inline(always)]
fn add_block<T: Real, const LANES: usize>(
    target: &[impl Stored<Real = T>],
    golden: &[impl Stored<Real = T>],
    sums: &mut Sums,
) {
    let (zero, one_permille, five_permille) = (T::zero(), T::nearest(0.001), T::nearest(0.005));
    let count = |condition: bool| if condition { T::one() } else { zero };
    let [mut dd, mut tt, mut gg, mut abs, mut rel, mut one, mut five, mut any] = [[zero; LANES]; 8];
    for (t, g) in target.as_chunks::<LANES>().0.iter().zip(golden.as_chunks::<LANES>().0) {
        let (t, g): ([T; LANES], [T; LANES]) = (values(t), values(g));
        let d = each(t, g, |t, g| t - g);
        // NaN where both are zero, which fails each test below, as it should.
        let ratio = each(d, g, |d, g| (d / g).abs());
        dd = each(dd, d, |sum, d| sum + d * d);
        tt = each(tt, t, |sum, t| sum + t * t);
        gg = each(gg, g, |sum, g| sum + g * g);
        abs = each(abs, d, |most, d| larger(d.abs(), most));
        rel = each(each(ratio, g, |ratio, g| if g == zero { zero } else { ratio }), rel, larger);
        one = each(one, ratio, |sum, ratio| sum + count(ratio >= one_permille));
        five = each(five, ratio, |sum, ratio| sum + count(ratio >= five_permille));
        any = each(any, d, |sum, d| sum + count(d != zero));
    }
    let lanes = [dd, tt, gg, abs, rel, one, five, any];
    // Otherwise the compiler vectorises across the sums below, and the loop above suffers for it.
    let [dd, tt, gg, abs, rel, one, five, any] = std::hint::black_box(&lanes);
    let sum = |lanes: &[T; LANES]| lanes.iter().map(|&lane| lane.into()).sum::<f64>();
    let max = |lanes: &[T; LANES]| lanes.iter().copied().fold(zero, larger).into();
    *sums = Sums {
        difference: sums.difference + sum(dd),
        target: sums.target + sum(tt),
        golden: sums.golden + sum(gg),
        max_absolute: larger(sums.max_absolute, max(abs)),
        max_relative: larger(sums.max_relative, max(rel)),
        beyond_1_permille: sums.beyond_1_permille + sum(one),
        beyond_5_permille: sums.beyond_5_permille + sum(five),
        differing: sums.differing + sum(any),
    };
}

/// Sums in which no element counts for more than a few typical ones. They are around the mean of the two runs, so that
/// noise in either is no gain.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weighted {
    pub difference: f64,
    pub size: f64,
    /// Of the difference times the mean.
    pub along: f64,
}

impl Weighted {
    pub fn add(&mut self, other: Self) {
        self.difference += other.difference;
        self.size += other.size;
        self.along += other.along;
    }
}

/// `count` is the number of elements before the zeros that fill the last lanes.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+fma"))]
pub fn weighted<T: Real, A: Stored<Real = T>, B: Stored<Real = T>>(
    target: &[A],
    golden: &[B],
    count: usize,
) -> Weighted {
    let lanes = || target.as_chunks::<WIDEST_LANES>().0.iter().zip(golden.as_chunks::<WIDEST_LANES>().0);
    let total = |lanes: [T; WIDEST_LANES]| std::hint::black_box(lanes).into_iter().map(Into::into).sum::<f64>();
    let mut sizes = [T::zero(); WIDEST_LANES];
    for (t, g) in lanes() {
        sizes = each(sizes, each(values(t), values(g), |t, g| t.abs() + g.abs()), |sum, size| sum + size);
    }
    let outlier = OUTLIER_SIZE * total(sizes) / (2 * count) as f64;
    if !outlier.is_normal() {
        return Weighted::default();
    }
    let (scale, half) = (T::nearest(outlier.recip()), T::nearest(0.5 / outlier));
    let [mut difference, mut size, mut along] = [[T::zero(); WIDEST_LANES]; 3];
    for (t, g) in lanes() {
        let (t, g): ([T; WIDEST_LANES], [T; WIDEST_LANES]) = (values(t), values(g));
        let (apart, mean) = (each(t, g, |t, g| (t - g) * scale), each(t, g, |t, g| (t + g) * half));
        let weight = each(mean, mean, |a, b| (a * b + T::one()).recip());
        let weighted_apart = each(apart, weight, |apart, weight| apart * weight);
        difference = each(difference, each(weighted_apart, apart, |a, b| a * b), |sum, term| sum + term);
        along = each(along, each(weighted_apart, mean, |a, b| a * b), |sum, term| sum + term);
        size = each(size, each(mean, weight, |mean, weight| mean * mean * weight), |sum, term| sum + term);
    }
    Weighted { difference: total(difference), size: total(size), along: total(along) }
}

/// For each channel, the squared differences and the squared golden values, with each row scaled to one.
#[derive(Default)]
pub struct Channels<T> {
    pub differences: Vec<T>,
    pub sizes: Vec<T>,
}

impl<T: Real> Channels<T> {
    pub fn resize(&mut self, width: usize) {
        self.differences.resize(width, T::zero());
        self.sizes.resize(width, T::zero());
    }

    /// Leaves `other` empty.
    pub fn take_from<U: Real>(&mut self, other: &mut Channels<U>) {
        for (sums, more) in [(&mut self.differences, &mut other.differences), (&mut self.sizes, &mut other.sizes)] {
            sums.iter_mut().zip(more.drain(..)).for_each(|(sum, more)| *sum = *sum + T::nearest(more.into()));
        }
    }
}

/// Adds each channel's squared difference and squared golden value, times `weight`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+fma"))]
pub fn add_to_channels<T: Real, A: Stored<Real = T>, B: Stored<Real = T>>(
    target: &[A],
    golden: &[B],
    weight: T,
    channels: &mut Channels<T>,
) {
    let Channels { differences, sizes } = channels;
    for (((&t, &g), difference), size) in target.iter().zip(golden).zip(differences).zip(sizes) {
        let (t, g) = (t.value(), g.value());
        *difference = *difference + (t - g) * (t - g) * weight;
        *size = *size + g * g * weight;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The widest lanes run only on some processors.
    #[test]
    fn all_widths_of_lanes_agree() {
        let golden: Vec<f32> = (0..BLOCK).map(|index| (index as f32).sin()).collect();
        let target: Vec<f32> = golden.iter().map(|g| g * (1.0 + 0.01 * g)).collect();
        let [mut narrow, mut wide] = [Sums::default(), Sums::default()];
        add_block::<f32, 4>(&target, &golden, &mut narrow);
        add_block::<f32, WIDEST_LANES>(&target, &golden, &mut wide);
        assert_eq!((narrow.beyond_5_permille, narrow.max_absolute), (wide.beyond_5_permille, wide.max_absolute));
        assert!(wide.difference > 0.0 && (narrow.difference / wide.difference - 1.0).abs() < 1e-6);
    }
}
