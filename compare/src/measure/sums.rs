//! The inner loops over a row of two tensors. They are laid out in lanes, which the compiler turns into AVX-512 or
//! AVX2 as the processor allows at run time, or into NEON.

use std::ops::Add;

use num_traits::Float;
use zerocopy::{FromBytes, Immutable};

use super::vectors::{self, Vectors, prefetch};
use crate::base::Both;
use crate::base::tuning::OUTLIER_SIZE;

/// Rows are padded with zeros to a multiple of this.
pub const WIDEST_LANES: usize = 16;
/// Lanes are added up in float64 after this many elements, so that float32's error does not grow with the length.
const BLOCK: usize = 2048;

/// float32, where that is exact enough, or float64.
pub trait Real: Float + From<f32> + Into<f64> {
    /// It is as wide as the float, so that one instruction counts the results of a comparison.
    type Count: Copy + From<bool> + Into<u64> + Add<Output = Self::Count>;
    fn nearest(value: f64) -> Self;
}

impl Real for f32 {
    type Count = u32;

    fn nearest(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    type Count = u64;

    fn nearest(value: f64) -> Self {
        value
    }
}

/// An element as it lies in memory.
pub trait Stored: Copy {
    type Real: Real;
    /// Any two of its values are at least 0.1% apart.
    const IS_COARSE: bool = false;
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
    const IS_COARSE: bool = true;

    #[inline(always)]
    fn value(self) -> f32 {
        f32::from_bits(u32::from(u16::from_le_bytes(self.0)) << 16)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Sums {
    /// These three are of squares.
    pub difference: f64,
    pub target: f64,
    pub golden: f64,
    /// Of the absolute values of both runs.
    pub magnitude: f64,
    pub max_absolute: f64,
    pub max_relative: f64,
    /// How many elements are 0.1% off or more, and 0.5%.
    pub beyond_1_permille: u64,
    pub beyond_5_permille: u64,
    pub differing: u64,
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
            && (self.differing == 0 || fits(self.difference) && fits(self.difference / self.golden))
            && self.max_relative.is_finite()
    }
}

pub fn sums<T: Real>(target: &[impl Stored<Real = T>], golden: &[impl Stored<Real = T>]) -> Sums {
    vectors::with_widest(
        #[inline(always)]
        |vectors| sums_with(vectors, target, golden),
    )
}

#[inline(always)]
fn sums_with<T: Real>(vectors: Vectors, target: &[impl Stored<Real = T>], golden: &[impl Stored<Real = T>]) -> Sums {
    let fuses = vectors.fuse_multiply_add;
    let mut sums = Sums::default();
    for (target, golden) in target.chunks(BLOCK).zip(golden.chunks(BLOCK)) {
        // Each of the sums should fill one register.
        match (vectors.are_512_bits_wide, size_of::<T>()) {
            (true, 4) => add_block::<T, WIDEST_LANES>(target, golden, fuses, &mut sums),
            (true, _) | (false, 4) => add_block::<T, 8>(target, golden, fuses, &mut sums),
            (false, _) => add_block::<T, 4>(target, golden, fuses, &mut sums),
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
fn each<T: Copy, U: Copy, const LANES: usize>(
    mut a: [T; LANES],
    b: [U; LANES],
    combine: impl Fn(T, U) -> T,
) -> [T; LANES] {
    for lane in 0..LANES {
        a[lane] = combine(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn add_products<T: Real, const LANES: usize>(
    mut sums: [T; LANES],
    a: [T; LANES],
    b: [T; LANES],
    fuses: bool,
) -> [T; LANES] {
    for lane in 0..LANES {
        sums[lane] = if fuses { a[lane].mul_add(b[lane], sums[lane]) } else { a[lane] * b[lane] + sums[lane] };
    }
    sums
}

#[inline(always)]
fn add_lanes<T: Real, const LANES: usize>(sum: f64, lanes: &[T; LANES]) -> f64 {
    lanes.iter().fold(sum, |sum, &lane| sum + lane.into())
}

#[inline(always)]
fn values<S: Stored, const LANES: usize>(stored: &[S; LANES]) -> [S::Real; LANES] {
    let mut values = [stored[0].value(); LANES];
    for lane in 1..LANES {
        values[lane] = stored[lane].value();
    }
    values
}

/// Narrow vectors take the lanes in several passes, so that every processor rounds alike and gives the same report.
#[inline(always)]
fn add_block<T: Real, const LANES: usize>(
    target: &[impl Stored<Real = T>],
    golden: &[impl Stored<Real = T>],
    fuses: bool,
    sums: &mut Sums,
) {
    for pass in 0..WIDEST_LANES / LANES {
        add_pass::<T, _, _, LANES>(target, golden, pass, fuses, sums);
    }
}

#[inline(always)]
fn add_pass<T: Real, A: Stored<Real = T>, B: Stored<Real = T>, const LANES: usize>(
    target: &[A],
    golden: &[B],
    pass: usize,
    fuses: bool,
    sums: &mut Sums,
) {
    let (zero, one_permille, five_permille) = (T::zero(), T::nearest(0.001), T::nearest(0.005));
    let [mut dd, mut tt, mut gg, mut magnitude, mut abs, mut rel] = [[zero; LANES]; 6];
    let [mut one, mut five, mut any] = [[T::Count::from(false); LANES]; 3];
    for (t, g) in target.as_chunks::<WIDEST_LANES>().0.iter().zip(golden.as_chunks::<WIDEST_LANES>().0) {
        let t: [T; LANES] = values(&t.as_chunks().0[pass]);
        let g: [T; LANES] = values(&g.as_chunks().0[pass]);
        let d = each(t, g, |t, g| (t - g).abs());
        // NaN where both are zero, which fails each test below, as it should.
        let ratio = each(d, g, |d, g| d / g.abs());
        dd = add_products(dd, d, d, fuses);
        tt = add_products(tt, t, t, fuses);
        gg = add_products(gg, g, g, fuses);
        magnitude = each(magnitude, each(t, g, |t, g| t.abs() + g.abs()), T::add);
        abs = each(d, abs, larger);
        rel = each(each(ratio, g, |ratio, g| if g == zero { zero } else { ratio }), rel, larger);
        one = each(one, ratio, |count, ratio| count + (ratio >= one_permille).into());
        five = each(five, ratio, |count, ratio| count + (ratio >= five_permille).into());
        any = if A::IS_COARSE && B::IS_COARSE { one } else { each(any, d, |count, d| count + (d != zero).into()) };
    }
    let lanes = ([dd, tt, gg, magnitude, abs, rel], [one, five, any]);
    // Otherwise the compiler vectorises across the sums below, and the loop above suffers for it.
    let ([dd, tt, gg, magnitude, abs, rel], [one, five, any]) = std::hint::black_box(&lanes);
    let count = |lanes: &[T::Count; LANES]| lanes.iter().map(|&lane| lane.into()).sum::<u64>();
    let max = |lanes: &[T; LANES]| lanes.iter().copied().fold(zero, larger).into();
    *sums = Sums {
        difference: add_lanes(sums.difference, dd),
        target: add_lanes(sums.target, tt),
        golden: add_lanes(sums.golden, gg),
        magnitude: add_lanes(sums.magnitude, magnitude),
        max_absolute: larger(sums.max_absolute, max(abs)),
        max_relative: larger(sums.max_relative, max(rel)),
        beyond_1_permille: sums.beyond_1_permille + count(one),
        beyond_5_permille: sums.beyond_5_permille + count(five),
        differing: sums.differing + count(any),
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

/// For each channel, the squared differences and the squared golden values, with each row scaled to one.
#[derive(Default)]
pub struct Channels<T> {
    pub differences: Vec<T>,
    pub sizes: Vec<T>,
}

impl<T: Real> Channels<T> {
    /// Like the rows, they are padded with zeros.
    pub fn resize(&mut self, width: usize) {
        self.differences.resize(width.next_multiple_of(WIDEST_LANES), T::zero());
        self.sizes.resize(width.next_multiple_of(WIDEST_LANES), T::zero());
    }

    /// Leaves `other` empty.
    pub fn take_from<U: Real>(&mut self, other: &mut Channels<U>) {
        for (sums, more) in [(&mut self.differences, &mut other.differences), (&mut self.sizes, &mut other.sizes)] {
            sums.iter_mut().zip(more.drain(..)).for_each(|(sum, more)| *sum = *sum + T::nearest(more.into()));
        }
    }
}

/// `typical` is the mean absolute value of the elements. The same pass adds the row to `channels`, times its weight.
pub fn weighted<T: Real>(
    target: &[impl Stored<Real = T>],
    golden: &[impl Stored<Real = T>],
    typical: f64,
    channels: Option<(&mut Channels<T>, T)>,
) -> Weighted {
    vectors::with_widest(
        #[inline(always)]
        |vectors| weighted_with(vectors, target, golden, typical, channels),
    )
}

#[inline(always)]
fn weighted_with<T: Real>(
    vectors: Vectors,
    target: &[impl Stored<Real = T>],
    golden: &[impl Stored<Real = T>],
    typical: f64,
    channels: Option<(&mut Channels<T>, T)>,
) -> Weighted {
    let fuses = vectors.fuse_multiply_add;
    // The loop goes by the sum of the two runs, which is twice their mean.
    let outlier = (2.0 * OUTLIER_SIZE * typical).powi(2);
    let squared_outlier = [T::nearest(outlier); WIDEST_LANES];
    let mut sums = [[T::zero(); WIDEST_LANES]; 3];
    let lanes = target.as_chunks().0.iter().zip(golden.as_chunks().0);
    if let Some((channels, weight)) = channels {
        let weight = [weight; WIDEST_LANES];
        let totals = channels.differences.as_chunks_mut().0.iter_mut().zip(channels.sizes.as_chunks_mut().0);
        for ((t, g), (differences, sizes)) in lanes.zip(totals) {
            // This row is in the cache by now, so memory is free to bring the next.
            prefetch(t, size_of_val(target));
            prefetch(g, size_of_val(golden));
            let (t, g) = (values(t), values(g));
            let apart = each(t, g, T::sub);
            sums = add_weighted(sums, t, g, squared_outlier, fuses);
            *differences = add_products(*differences, each(apart, weight, T::mul), apart, fuses);
            *sizes = add_products(*sizes, each(g, weight, T::mul), g, fuses);
        }
    } else {
        for (t, g) in lanes {
            sums = add_weighted(sums, values(t), values(g), squared_outlier, fuses);
        }
    }
    if !outlier.is_normal() {
        return Weighted::default();
    }
    let [difference, size, along] = std::hint::black_box(sums).map(|lanes| add_lanes(0.0, &lanes));
    Weighted { difference: 4.0 * difference, size, along: 2.0 * along }
}

#[inline(always)]
fn add_weighted<T: Real, const LANES: usize>(
    [difference, size, along]: [[T; LANES]; 3],
    target: [T; LANES],
    golden: [T; LANES],
    squared_outlier: [T; LANES],
    fuses: bool,
) -> [[T; LANES]; 3] {
    let (apart, sum) = (each(target, golden, T::sub), each(target, golden, T::add));
    let weight = each([T::one(); LANES], add_products(squared_outlier, sum, sum, fuses), T::div);
    let weighted_apart = each(apart, weight, T::mul);
    [
        add_products(difference, weighted_apart, apart, fuses),
        add_products(size, each(sum, weight, T::mul), sum, fuses),
        add_products(along, weighted_apart, sum, fuses),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row() -> (Vec<f32>, Vec<f32>) {
        let golden: Vec<f32> = (0..BLOCK).map(|index| (index as f32).sin()).collect();
        (golden.iter().map(|g| g * (1.0 + 0.01 * g)).collect(), golden)
    }

    /// The widest lanes run only on some processors.
    #[test]
    fn all_widths_of_lanes_agree_to_the_bit() {
        let (target, golden) = row();
        let [mut narrow, mut middle, mut wide] = std::array::from_fn(|_| Sums::default());
        add_block::<f32, 4>(&target, &golden, true, &mut narrow);
        add_block::<f32, 8>(&target, &golden, true, &mut middle);
        add_block::<f32, WIDEST_LANES>(&target, &golden, true, &mut wide);
        assert!(wide.difference > 0.0);
        assert_eq!((&narrow, &middle), (&wide, &wide));
    }

    #[test]
    fn a_processor_without_a_fused_multiply_add_nearly_agrees() {
        let (target, golden) = row();
        let [mut narrow, mut wide] = [Sums::default(), Sums::default()];
        add_block::<f32, 4>(&target, &golden, false, &mut narrow);
        add_block::<f32, WIDEST_LANES>(&target, &golden, true, &mut wide);
        assert_eq!((narrow.beyond_5_permille, narrow.max_absolute), (wide.beyond_5_permille, wide.max_absolute));
        assert!(wide.difference > 0.0 && (narrow.difference / wide.difference - 1.0).abs() < 1e-6);
    }

    #[test]
    fn bfloat16_gives_the_sums_of_its_float32_values() {
        let shorten = |row: Vec<f32>| row.iter().map(|x| Bf16(((x.to_bits() >> 16) as u16).to_le_bytes())).collect();
        let widen = |row: &[Bf16]| row.iter().map(|x| x.value()).collect::<Vec<_>>();
        let (target, golden) = row();
        let (target, golden): (Vec<_>, Vec<_>) = (shorten(target), shorten(golden));
        let found = sums(&target, &golden);
        assert!((1..BLOCK as u64).contains(&found.differing));
        assert_eq!(found, sums(&widen(&target), &widen(&golden)));
    }
}
