//! Measures two tensors whose elements were both kept.

use std::ops::Range;

use probe_core::dtype::Dtype;
use rayon::prelude::*;
use zerocopy::FromBytes;

use super::giants;
use super::metrics::{Basis, Element, ElementMetrics, Metrics, RowSums, SHORTEST_ROW};
use super::sums::{Bf16, Real, Stored, Sums, WIDEST_LANES, add_to_channels, sums};
use crate::align::padding::RowMask;

/// Longer rows are cut, so that the buffers stay small.
const LONGEST_ROW: usize = 1 << 18;
/// The parts depend on the tensor alone, so the result does not depend on the number of threads.
const PART_ELEMENTS: usize = 1 << 20;
const MOST_PARTS: usize = 64;
/// The channels' sums move from float32 to float64 after this many rows.
const ROWS_IN_F32: usize = 128;

#[derive(Clone, Copy)]
pub struct Elements<'a> {
    pub dtype: &'a Dtype,
    pub bytes: &'a [u8],
}

enum InPlace<'a> {
    Bf16(&'a [Bf16]),
    F32(&'a [f32]),
}

impl<'a> Elements<'a> {
    fn in_place(&self, elements: &Range<usize>) -> Option<InPlace<'a>> {
        let bytes = &self.bytes[elements.start * self.dtype.size()..elements.end * self.dtype.size()];
        match self.dtype {
            Dtype::Bf16 => FromBytes::ref_from_bytes(bytes).ok().map(InPlace::Bf16),
            Dtype::F32 => FromBytes::ref_from_bytes(bytes).ok().map(InPlace::F32),
            _ => None,
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }
}

/// Both sides have the same number of elements, in rows of `width`. `fills` are numbers that mask places.
pub fn measure(sides: [Elements<'_>; 2], width: usize, mask: Option<RowMask<'_>>, fills: Option<[f64; 2]>) -> Metrics {
    let limits = fills.map_or(sides.map(|side| side.dtype.mask_limit()), |fills| fills.map(|fill| 0.99 * fill));
    let width = width.max(1);
    let unit = if width < SHORTEST_ROW { SHORTEST_ROW.next_multiple_of(width) } else { width.min(LONGEST_ROW) };
    let (count, pass) = (sides[0].len(), Pass { sides, width, unit, mask, limits });
    let part = PART_ELEMENTS.max(count / MOST_PARTS).next_multiple_of(unit);
    let total = if count <= part {
        pass.over(0, count)
    } else {
        let parts = (0..count.div_ceil(part)).into_par_iter();
        let parts: Vec<Totals> = parts.map(|index| pass.over(index * part, count.min((index + 1) * part))).collect();
        parts.into_iter().reduce(Totals::merge).unwrap_or_default()
    };
    total.finish()
}

struct Pass<'a> {
    sides: [Elements<'a>; 2],
    width: usize,
    /// How many elements are measured together as a row.
    unit: usize,
    mask: Option<RowMask<'a>>,
    /// At or below these, an element is a mask entry.
    limits: [f64; 2],
}

#[derive(Default)]
struct Totals {
    rows: Vec<RowSums>,
    /// For each channel, the squared differences and the squared golden values, with each row scaled to one.
    channels: [Vec<f64>; 2],
    counted: u64,
    beyond: [u64; 2],
    differing: u64,
    non_finite: [u64; 2],
    special_mismatches: u64,
    first_special: Option<Element>,
    max_absolute: f64,
    max_relative: f64,
    worst: Option<Element>,
}

/// One row of both sides, converted.
#[derive(Default)]
struct Row<T> {
    sides: [Vec<T>; 2],
}

impl<T> Row<T> {
    fn sides(&self) -> (&[T], &[T]) {
        (&self.sides[0], &self.sides[1])
    }
}

/// Where a row lies, and how many of its elements are no padding.
struct Span {
    elements: Range<usize>,
    row: usize,
    counted: usize,
}

impl Pass<'_> {
    /// A row is measured in float32 where that loses nothing that counts, which is twice as quick.
    fn over(&self, first: usize, end: usize) -> Totals {
        let mut totals = Totals::default();
        if self.unit == self.width && first < end {
            totals.channels = [vec![0.0; self.unit], vec![0.0; self.unit]];
        }
        let (mut narrow, mut wide) = (Row::<f32>::default(), Row::<f64>::default());
        let (mut narrow_channels, mut wide_channels) = Default::default();
        for (index, start) in (first..end).step_by(self.unit).enumerate() {
            let elements = start..end.min(start + self.unit);
            let mut span = Span { row: start / self.width, counted: elements.len(), elements };
            if index % ROWS_IN_F32 == 0 {
                totals.take_channels(&mut narrow_channels);
            }
            if self.add_in_f32(&mut span, &mut narrow, &mut narrow_channels, &mut totals) {
                continue;
            }
            self.read(&mut span, &mut wide, Dtype::decode);
            let mut found = sums(&wide.sides[0], &wide.sides[1]);
            if !found.is_ordinary(self.limits) {
                let [target, golden] = &mut wide.sides;
                totals.set_special_values_aside(start, target, golden, self.limits);
                found = sums(target, golden);
            }
            totals.add(&span, &found, wide.sides(), &mut wide_channels);
            if let Some(row) = totals.rows.last_mut().filter(|_| found.may_hold_giants()) {
                row.error_of_the_rest = giants::error_of_the_rest(&wide.sides[0], &wide.sides[1]);
            }
        }
        totals.take_channels(&mut narrow_channels);
        totals.take_channels(&mut wide_channels);
        totals
    }

    /// Returns false, having added nothing, for a row that needs float64.
    fn add_in_f32(
        &self,
        span: &mut Span,
        row: &mut Row<f32>,
        channels: &mut [Vec<f32>; 2],
        totals: &mut Totals,
    ) -> bool {
        // The commonest types are read where they lie, so that waiting for memory and computing overlap.
        let is_plain = self.mask.is_none() && span.elements.len().is_multiple_of(WIDEST_LANES);
        let [target, golden] = self.sides.map(|side| is_plain.then(|| side.in_place(&span.elements)).flatten());
        match target.zip(golden) {
            Some((InPlace::Bf16(t), InPlace::Bf16(g))) => totals.add_if_exact(span, (t, g), self.limits, channels),
            Some((InPlace::Bf16(t), InPlace::F32(g))) => totals.add_if_exact(span, (t, g), self.limits, channels),
            Some((InPlace::F32(t), InPlace::F32(g))) => totals.add_if_exact(span, (t, g), self.limits, channels),
            _ if self.sides.iter().all(|side| side.dtype.fits_f32()) => {
                self.read(span, row, Dtype::decode_f32);
                totals.add_if_exact(span, row.sides(), self.limits, channels)
            }
            _ => false,
        }
    }

    fn read<T: Real>(&self, span: &mut Span, row: &mut Row<T>, decode: fn(&Dtype, &[u8], &mut [T])) {
        let (start, len) = (span.elements.start, span.elements.len());
        for (side, values) in self.sides.iter().zip(&mut row.sides) {
            values.resize(len.next_multiple_of(WIDEST_LANES), T::zero());
            decode(side.dtype, &side.bytes[start * side.dtype.size()..], &mut values[..len]);
            values[len..].fill(T::zero());
        }
        let [target, golden] = &mut row.sides;
        span.counted = len - self.clear_padding(start, &mut target[..len], &mut golden[..len]);
    }

    /// Returns how many elements were padding.
    fn clear_padding<T: Real>(&self, start: usize, target: &mut [T], golden: &mut [T]) -> usize {
        let (Some(mask), mut cleared) = (self.mask, 0) else { return 0 };
        for row in (start / self.width..(start + target.len()).div_ceil(self.width)).filter(|&row| mask[row]) {
            let range = (row * self.width).saturating_sub(start)..((row + 1) * self.width - start).min(target.len());
            cleared += range.len();
            target[range.clone()].fill(T::zero());
            golden[range].fill(T::zero());
        }
        cleared
    }
}

impl Totals {
    /// Zeroes the places where either side is NaN or infinite, or both are masked, and counts those that disagree.
    fn set_special_values_aside(&mut self, start: usize, target: &mut [f64], golden: &mut [f64], limits: [f64; 2]) {
        for (offset, (t, g)) in target.iter_mut().zip(golden).enumerate() {
            let both_masked = *t <= limits[0] && *g <= limits[1];
            if t.is_finite() && g.is_finite() && !both_masked {
                continue;
            }
            self.non_finite[0] += u64::from(!t.is_finite());
            self.non_finite[1] += u64::from(!g.is_finite());
            if !(both_masked || t == g || (t.is_nan() && g.is_nan())) {
                self.special_mismatches += 1;
                self.first_special.get_or_insert(Element { position: (start + offset) as u64, target: *t, golden: *g });
            }
            (*t, *g) = (0.0, 0.0);
        }
    }

    fn add_if_exact(
        &mut self,
        span: &Span,
        sides: (&[impl Stored<Real = f32>], &[impl Stored<Real = f32>]),
        limits: [f64; 2],
        channels: &mut [Vec<f32>; 2],
    ) -> bool {
        let sums = sums(sides.0, sides.1);
        let is_exact = sums.is_ordinary(limits) && sums.fits_f32() && !sums.may_hold_giants();
        if is_exact {
            self.add(span, &sums, sides, channels);
        }
        is_exact
    }

    fn take_channels<T: Real>(&mut self, latest: &mut [Vec<T>; 2]) {
        for (latest, all) in latest.iter_mut().zip(&mut self.channels) {
            latest.drain(..).zip(all).for_each(|(latest, all)| *all += latest.into());
        }
    }

    fn add<T: Real>(
        &mut self,
        span: &Span,
        sums: &Sums,
        (target, golden): (&[impl Stored<Real = T>], &[impl Stored<Real = T>]),
        channels: &mut [Vec<T>; 2],
    ) {
        let (start, row) = (span.elements.start, span.row);
        self.counted += span.counted as u64;
        let gain = if sums.golden > 0.0 { sums.along / sums.golden } else { 0.0 };
        self.rows.push(RowSums {
            row,
            difference: sums.difference,
            target: sums.target,
            golden: sums.golden,
            gain,
            error_of_the_rest: 0.0,
        });
        self.beyond = [0, 1].map(|index| self.beyond[index] + sums.beyond[index] as u64);
        self.differing += sums.differing as u64;
        self.max_relative = self.max_relative.max(sums.max_relative);
        if self.worst.is_none() || sums.max_absolute > self.max_absolute {
            let largest = T::nearest(sums.max_absolute);
            let offset =
                target.iter().zip(golden).position(|(t, g)| (t.value() - g.value()).abs() == largest).unwrap_or(0);
            let (target, golden) = (target[offset].value().into(), golden[offset].value().into());
            self.worst = Some(Element { position: (start + offset) as u64, target, golden });
            self.max_absolute = sums.max_absolute;
        }
        if sums.golden.is_normal() {
            channels.iter_mut().for_each(|sums| sums.resize(self.channels[0].len(), T::zero()));
            add_to_channels(target, golden, T::nearest(sums.golden.recip()), channels);
        }
    }

    fn merge(mut self, other: Self) -> Self {
        self.rows.extend(other.rows);
        for side in 0..2 {
            self.channels[side].iter_mut().zip(&other.channels[side]).for_each(|(sum, more)| *sum += more);
            self.beyond[side] += other.beyond[side];
            self.non_finite[side] += other.non_finite[side];
        }
        self.counted += other.counted;
        self.differing += other.differing;
        self.special_mismatches += other.special_mismatches;
        self.first_special = self.first_special.or(other.first_special);
        self.max_relative = self.max_relative.max(other.max_relative);
        if other.max_absolute > self.max_absolute {
            (self.max_absolute, self.worst) = (other.max_absolute, other.worst);
        }
        self
    }

    fn finish(self) -> Metrics {
        let mut metrics = Metrics::from_rows(Basis::Elements, &self.rows, self.counted as usize);
        metrics.find_worst_channel(&self.channels[0], &self.channels[1]);
        // Values so small that their squares are zero even in float64.
        if metrics.relative_l2 == 0.0 && metrics.scale == 0.0 {
            (metrics.relative_l2, metrics.signals.error) = (self.max_relative, self.max_relative as f32);
        }
        let within = |beyond: u64| 1.0 - (beyond + self.special_mismatches) as f64 / self.counted.max(1) as f64;
        let elements = ElementMetrics {
            max_absolute: self.max_absolute,
            max_relative: self.max_relative,
            within_1_permille: within(self.beyond[0]),
            within_5_permille: within(self.beyond[1]),
            differing: self.differing + self.special_mismatches,
            worst: self.first_special.or(self.worst).unwrap_or_default(),
        };
        Metrics {
            non_finite: self.non_finite,
            special_mismatches: self.special_mismatches,
            elements: Some(elements),
            ..metrics
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(target: &[f32], golden: &[f32], width: usize) -> Metrics {
        let bytes = [target, golden].map(|side| side.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>());
        measure([0, 1].map(|side| Elements { dtype: &Dtype::F32, bytes: &bytes[side] }), width, None, None)
    }

    #[test]
    fn the_result_does_not_depend_on_the_number_of_threads() {
        let golden: Vec<f32> = (0..5 * PART_ELEMENTS).map(|index| (index % 1013) as f32 - 500.3).collect();
        let target: Vec<f32> = golden.iter().enumerate().map(|(index, g)| g + (index % 7) as f32 * 0.01).collect();
        let [one, three] = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| measured(&target, &golden, 4096))
        });
        assert!(one.relative_l2 > 0.0);
        assert_eq!(one, three);
    }

    /// Equal terms are the worst case for a running sum: float32 alone would be off by percents here.
    #[test]
    fn sums_stay_accurate_over_one_long_row_and_over_many_rows() {
        let (target, golden) = (vec![1.1f32; 1 << 22], vec![0.7f32; 1 << 22]);
        let exact = f64::from(1.1f32) / f64::from(0.7f32) - 1.0;
        assert!((measured(&target, &golden, 1 << 22).relative_l2 / exact - 1.0).abs() < 5e-6);
        assert!((f64::from(measured(&target, &golden, 32).signals.worst_channel) / exact - 1.0).abs() < 5e-6);
    }

    #[test]
    fn values_whose_squares_leave_float32_are_measured_all_the_same() {
        for scale in [1e-40, 1e-30, 1e-18, 1e18, 1e30] {
            let metrics = measured(&[2.0 * scale; 64], &[scale; 64], 64);
            assert!((metrics.relative_l2 - 1.0).abs() < 1e-6, "{scale}: {metrics:?}");
        }
        let (mut target, mut golden) = ([1.0; 64], [1.0; 64]);
        (target[5], golden[5]) = (2e-30, 1e-30);
        assert!(measured(&target, &golden, 64).relative_l2 > 0.0);
    }
}
