//! Measures two tensors whose elements were both kept.

use multiversion::multiversion;
use probe_core::dtype::Dtype;
use rayon::prelude::*;

use super::metrics::{Basis, Element, ElementMetrics, Metrics, RowSums, SHORTEST_ROW};
use crate::align::padding::RowMask;

const LANES: usize = 4;
/// Longer rows are cut, so that the buffers stay small.
const LONGEST_ROW: usize = 1 << 18;
/// The parts depend on the tensor alone, so the result does not depend on the number of threads.
const PART_ELEMENTS: usize = 1 << 20;
const MOST_PARTS: usize = 64;

#[derive(Clone, Copy)]
pub struct Elements<'a> {
    pub dtype: &'a Dtype,
    pub bytes: &'a [u8],
}

impl Elements<'_> {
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

impl Pass<'_> {
    fn over(&self, first: usize, end: usize) -> Totals {
        let mut totals = Totals::default();
        if self.unit == self.width && first < end {
            totals.channels = [vec![0.0; self.unit], vec![0.0; self.unit]];
        }
        let mut buffers = [0, 1].map(|_| vec![0.0; self.unit.min(end - first).next_multiple_of(LANES)]);
        let limits = self.limits;
        for start in (first..end).step_by(self.unit) {
            let len = self.unit.min(end - start);
            for (side, buffer) in self.sides.iter().zip(&mut buffers) {
                side.dtype.decode(&side.bytes[start * side.dtype.size()..], &mut buffer[..len]);
                buffer[len..].fill(0.0);
            }
            let [target, golden] = &mut buffers;
            totals.counted += (len - self.clear_padding(start, &mut target[..len], &mut golden[..len])) as u64;
            let mut sums = sums(target, golden);
            if !(sums.difference.is_finite() && sums.least > limits[0].max(limits[1])) {
                totals.set_special_values_aside(start, target, golden, limits);
                sums = self::sums(target, golden);
            }
            totals.add(start, start / self.width, &sums, &target[..len], &golden[..len]);
        }
        totals
    }

    /// Returns how many elements were padding.
    fn clear_padding(&self, start: usize, target: &mut [f64], golden: &mut [f64]) -> usize {
        let (Some(mask), mut cleared) = (self.mask, 0) else { return 0 };
        for row in (start / self.width..(start + target.len()).div_ceil(self.width)).filter(|&row| mask[row]) {
            let range = (row * self.width).saturating_sub(start)..((row + 1) * self.width - start).min(target.len());
            cleared += range.len();
            target[range.clone()].fill(0.0);
            golden[range].fill(0.0);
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

    fn add(&mut self, start: usize, row: usize, sums: &Sums, target: &[f64], golden: &[f64]) {
        let gain = if sums.golden > 0.0 { sums.along / sums.golden } else { 0.0 };
        self.rows.push(RowSums { row, difference: sums.difference, target: sums.target, golden: sums.golden, gain });
        self.beyond = [0, 1].map(|index| self.beyond[index] + sums.beyond[index] as u64);
        self.differing += sums.differing as u64;
        self.max_relative = self.max_relative.max(sums.max_relative);
        if self.worst.is_none() || sums.max_absolute > self.max_absolute {
            let offset = target.iter().zip(golden).position(|(t, g)| (t - g).abs() == sums.max_absolute).unwrap_or(0);
            self.worst =
                Some(Element { position: (start + offset) as u64, target: target[offset], golden: golden[offset] });
            self.max_absolute = sums.max_absolute;
        }
        let [differences, sizes] = &mut self.channels;
        if sums.golden.is_normal() {
            add_to_channels(target, golden, sums.golden.recip(), differences, sizes);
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

struct Sums {
    difference: f64,
    target: f64,
    golden: f64,
    /// The dot product of the difference and the golden values.
    along: f64,
    least: f64,
    max_absolute: f64,
    max_relative: f64,
    beyond: [f64; 2],
    differing: f64,
}

/// The lengths are a multiple of the lanes.
#[multiversion(targets("x86_64+avx2+fma"))]
fn sums(target: &[f64], golden: &[f64]) -> Sums {
    let larger = |a: f64, b: f64| if a > b { a } else { b };
    let count = |condition: bool| if condition { 1.0 } else { 0.0 };
    let [mut dd, mut tt, mut gg, mut dg, mut lowest, mut abs, mut rel, mut one, mut five, mut any] = [[0.0; LANES]; 10];
    for (t, g) in target.as_chunks::<LANES>().0.iter().zip(golden.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            let (t, g) = (t[lane], g[lane]);
            let d = t - g;
            // NaN where both are zero, which fails each test below, as it should.
            let ratio = (d / g).abs();
            dd[lane] += d * d;
            tt[lane] += t * t;
            gg[lane] += g * g;
            dg[lane] += d * g;
            lowest[lane] = larger(-g, lowest[lane]);
            abs[lane] = larger(d.abs(), abs[lane]);
            rel[lane] = larger(if g == 0.0 { 0.0 } else { ratio }, rel[lane]);
            one[lane] += count(ratio >= 0.001);
            five[lane] += count(ratio >= 0.005);
            any[lane] += count(d != 0.0);
        }
    }
    let (sum, max) =
        (|lanes: [f64; LANES]| lanes.iter().sum(), |lanes: [f64; LANES]| lanes.into_iter().fold(0.0, larger));
    Sums {
        difference: sum(dd),
        target: sum(tt),
        golden: sum(gg),
        along: sum(dg),
        least: -max(lowest),
        max_absolute: max(abs),
        max_relative: max(rel),
        beyond: [sum(one), sum(five)],
        differing: sum(any),
    }
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn add_to_channels(target: &[f64], golden: &[f64], weight: f64, differences: &mut [f64], sizes: &mut [f64]) {
    for (((t, g), difference), size) in target.iter().zip(golden).zip(differences).zip(sizes) {
        *difference += (t - g) * (t - g) * weight;
        *size += g * g * weight;
    }
}
