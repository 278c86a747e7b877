//! Statistics and sketches. `docs/format.md` defines both; the signs and buckets are part of the format.

use multiversion::multiversion;
use zerocopy::IntoBytes;

use crate::channels::{ChannelSketch, ChannelSums};
use crate::dtype::Dtype;
use crate::value::{Layout, Stats};

pub const BUCKETS: usize = 64;
/// Up to this many rows of an activation keep a sketch of their own; more are folded together.
pub const ACTIVATION_GROUPS: usize = 1 << 16;
/// Rows of weights are never paired up again, so a few groups serve.
pub const WEIGHT_GROUPS: usize = 16;
/// What a mask entry adds to a sketch, so that masks compare by position whatever number encodes them.
pub const MASK_IN_SKETCH: f64 = -1.0;

/// Fewer elements may fit a narrow type by luck.
const FEWEST_THAT_SHOW_THEIR_BITS: u64 = 32;
const BLOCK: usize = 16 * BUCKETS;
const LANES: usize = 8;

/// For each group of rows, its L2 norm and then the signed sums of its buckets.
#[derive(Clone, Debug, PartialEq)]
pub struct Sketch {
    pub buckets: usize,
    pub values: Vec<f32>,
}

impl Sketch {
    pub fn buckets_for(layout: &Layout) -> usize {
        layout.width().min(BUCKETS)
    }

    pub fn bytes_for(layout: &Layout, groups: usize) -> usize {
        groups.saturating_mul(4 * (1 + Self::buckets_for(layout)))
    }

    pub fn from_bytes(layout: &Layout, bytes: &[u8]) -> Self {
        let values = bytes.as_chunks::<4>().0.iter().map(|value| f32::from_le_bytes(*value)).collect();
        Self { buckets: Self::buckets_for(layout), values }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.values.as_bytes()
    }

    pub fn groups(&self) -> usize {
        self.values.len() / (1 + self.buckets)
    }

    /// The norm and the bucket sums of one group.
    pub fn group(&self, group: usize) -> (f32, &[f32]) {
        let values = &self.values[group * (1 + self.buckets)..][..1 + self.buckets];
        (values[0], &values[1..])
    }

    /// What the tensor's sketch would be with this many groups. One that is folded already stays as it is.
    pub fn folded(self, layout: &Layout, groups: usize) -> Self {
        if self.groups() != layout.rows() || !(1..self.groups()).contains(&groups) {
            return self;
        }
        let mut sums = vec![0.0; groups * (1 + self.buckets)];
        for row in 0..self.groups() {
            let (norm, buckets) = self.group(row);
            let sign = if fold_is_negated(row / groups) { -1.0 } else { 1.0 };
            let group = &mut sums[row % groups * (1 + self.buckets)..];
            group[0] = f64::hypot(group[0], norm.into());
            group[1..].iter_mut().zip(buckets).for_each(|(sum, &bucket)| *sum += sign * f64::from(bucket));
        }
        Self { values: sums.into_iter().map(narrow).collect(), ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    pub stats: Stats,
    pub sketch: Sketch,
    /// Empty unless the rows are pixels.
    pub channels: ChannelSketch,
}

pub(crate) fn narrow(value: f64) -> f32 {
    (value as f32).clamp(f32::MIN, f32::MAX)
}

/// SplitMix64's output for the state `seed`.
pub fn mix(seed: u64) -> u64 {
    let mut z = seed.wrapping_add(0x9E37_79B9_7F4A_7C15);
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

pub fn column_is_negated(column: usize) -> bool {
    mix((column / BUCKETS) as u64) >> (column % BUCKETS) & 1 == 1
}

/// `fold` is how many rows the group had before this one. The first is never negated.
pub fn fold_is_negated(fold: usize) -> bool {
    fold > 0 && mix(!(fold as u64)) & 1 == 1
}

/// `bytes` are the row-major elements of a numeric tensor.
pub fn stats(layout: &Layout, bytes: &[u8]) -> Stats {
    let mut scratch = [0.0; BLOCK];
    let mut tally = Tally::default();
    for block in bytes.chunks(BLOCK * layout.dtype.size()) {
        tally.merge(&tally_block(&layout.dtype, block, &mut scratch).0);
    }
    tally.stats()
}

/// As in [`Stats`], of these finite numbers.
pub fn significant_bits(numbers: &[f64]) -> Option<u8> {
    moments(numbers).significant_bits()
}

pub fn summarize(layout: &Layout, bytes: &[u8], max_groups: usize) -> Summary {
    let mut summarizer = Summarizer::new(layout, max_groups);
    summarizer.add_rows(bytes);
    summarizer.finish().into_summary()
}

/// The summary of a tensor with its [channels last](Layout::channels_last).
pub fn summarize_by_pixel(layout: &Layout, bytes: &[u8]) -> Summary {
    summarize_pixels(&layout.channels_last(), &crate::pixels::channels_last(layout, bytes))
}

/// For a tensor whose channels are last already.
pub fn summarize_pixels(layout: &Layout, bytes: &[u8]) -> Summary {
    let mut summarizer = Summarizer::of_pixels(layout);
    summarizer.add_rows(bytes);
    summarizer.finish().into_summary()
}

/// What statistics are made from. Unlike statistics, two of these can be merged.
#[derive(Clone, Copy, Debug)]
pub struct Tally {
    /// These six cover the ordinary elements.
    pub min: f64,
    pub max: f64,
    pub sum: f64,
    pub squares: f64,
    /// The bits that are set in any of them, as float64.
    pub set_bits: u64,
    pub nonzero: u64,
    pub ordinary: u64,
    pub nan: u64,
    pub pos_inf: u64,
    pub neg_inf: u64,
    pub lowest: u64,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            sum: 0.0,
            squares: 0.0,
            set_bits: 0,
            nonzero: 0,
            ordinary: 0,
            nan: 0,
            pos_inf: 0,
            neg_inf: 0,
            lowest: 0,
        }
    }
}

impl Tally {
    fn merge(&mut self, other: &Self) {
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.sum += other.sum;
        self.squares += other.squares;
        self.set_bits |= other.set_bits;
        self.nonzero += other.nonzero;
        self.ordinary += other.ordinary;
        self.nan += other.nan;
        self.pos_inf += other.pos_inf;
        self.neg_inf += other.neg_inf;
        self.lowest += other.lowest;
    }

    fn stats(&self) -> Stats {
        let Self { min, max, sum, squares, ordinary, nan, pos_inf, neg_inf, lowest, .. } = *self;
        let counts = Stats { nan, pos_inf, neg_inf, lowest, ..Stats::default() };
        if ordinary == 0 {
            return counts;
        }
        let (mean, norm) = (sum / ordinary as f64, squares.sqrt());
        Stats { min, max, mean, norm, significant_bits: self.significant_bits(), ..counts }
    }

    fn significant_bits(&self) -> Option<u8> {
        let unused = self.set_bits.trailing_zeros().min(f64::MANTISSA_DIGITS - 1);
        (self.nonzero >= FEWEST_THAT_SHOW_THEIR_BITS).then_some((f64::MANTISSA_DIGITS - unused) as u8)
    }
}

/// A summary whose statistics are still apart for each group of rows, so that rows can be left out of it.
#[derive(Clone, Debug)]
pub struct GroupedSummary {
    pub tallies: Vec<Tally>,
    pub sketch: Sketch,
    /// Empty unless the rows are pixels.
    pub channels: ChannelSketch,
}

impl GroupedSummary {
    pub fn truncate(&mut self, groups: usize) {
        self.tallies.truncate(groups);
        self.sketch.values.truncate(groups * (1 + self.sketch.buckets));
    }

    pub fn stats(&self) -> Stats {
        let mut total = Tally::default();
        self.tallies.iter().for_each(|tally| total.merge(tally));
        total.stats()
    }

    fn into_summary(self) -> Summary {
        Summary { stats: self.stats(), sketch: self.sketch, channels: self.channels }
    }
}

/// Summarises a numeric tensor a few rows at a time, so that no copy of the whole is needed.
pub struct Summarizer {
    dtype: Dtype,
    row_bytes: usize,
    rows: usize,
    groups: usize,
    next_row: usize,
    /// Each group's sums while more rows are to come. With one row to a group, one entry serves all.
    sums: Vec<[f64; BUCKETS]>,
    channels: Option<ChannelSums>,
    summary: GroupedSummary,
}

impl Summarizer {
    pub fn new(layout: &Layout, max_groups: usize) -> Self {
        let rows = layout.rows();
        let groups = rows.min(max_groups);
        let buckets = Sketch::buckets_for(layout);
        Self {
            dtype: layout.dtype.clone(),
            row_bytes: layout.width().saturating_mul(layout.dtype.size()),
            rows,
            groups,
            next_row: 0,
            sums: vec![[0.0; BUCKETS]; if rows > groups { groups } else { 1 }],
            channels: None,
            summary: GroupedSummary {
                channels: ChannelSketch::default(),
                tallies: vec![Tally::default(); groups],
                sketch: Sketch { buckets, values: vec![0.0; groups * (1 + buckets)] },
            },
        }
    }

    /// It also sketches each channel, where channels have to share buckets.
    pub fn of_pixels(layout: &Layout) -> Self {
        let channels = (layout.width() > BUCKETS).then(|| ChannelSums::new(layout.width()));
        Self { channels, ..Self::new(layout, ACTIVATION_GROUPS) }
    }

    /// `bytes` are the next whole rows.
    pub fn add_rows(&mut self, bytes: &[u8]) {
        let mut scratch = [0.0; BLOCK];
        for row in bytes.chunks_exact(self.row_bytes.max(1)).take(self.rows - self.next_row) {
            let (fold, group) = (self.next_row / self.groups, self.next_row % self.groups);
            let sums = if self.rows > self.groups { &mut self.sums[group] } else { &mut self.sums[0] };
            let tally = &mut self.summary.tallies[group];
            let flip = if fold_is_negated(fold) { u64::MAX } else { 0 };
            for (index, block) in row.chunks(BLOCK * self.dtype.size()).enumerate() {
                let (of_block, values) = tally_block(&self.dtype, block, &mut scratch);
                add_to_buckets(values, sums, (index * BLOCK / BUCKETS) as u64, flip);
                if let Some(channels) = &mut self.channels {
                    channels.add(self.next_row, index * BLOCK, values);
                }
                tally.merge(&of_block);
            }
            let is_last_of_group = self.next_row + self.groups >= self.rows;
            if is_last_of_group {
                let stride = 1 + self.summary.sketch.buckets;
                let entry = &mut self.summary.sketch.values[group * stride..][..stride];
                entry[0] = narrow(tally.squares.sqrt());
                entry[1..].iter_mut().zip(*sums).for_each(|(bucket, sum)| *bucket = narrow(sum));
                *sums = [0.0; BUCKETS];
            }
            self.next_row += 1;
        }
    }

    pub fn finish(self) -> GroupedSummary {
        GroupedSummary { channels: self.channels.map(ChannelSums::finish).unwrap_or_default(), ..self.summary }
    }
}

/// Also returns what each element adds to a sketch.
fn tally_block<'a>(dtype: &Dtype, bytes: &[u8], scratch: &'a mut [f64; BLOCK]) -> (Tally, &'a [f64]) {
    let values = &mut scratch[..bytes.len() / dtype.size()];
    dtype.decode(bytes, values);
    let mut tally = moments(values);
    if !(tally.squares.is_finite() && tally.min > dtype.mask_limit()) {
        tally = Tally::default();
        let ordinary = set_special_values_aside(values, dtype.mask_limit(), &mut tally);
        tally.merge(&moments(&ordinary));
    }
    (tally, values)
}

/// Counts NaNs, infinities and mask entries, puts in their place what they add to a sketch, and returns the rest.
fn set_special_values_aside(values: &mut [f64], mask_limit: f64, counts: &mut Tally) -> Vec<f64> {
    let mut ordinary = Vec::with_capacity(values.len());
    for value in values {
        let (count, stand_in) = match *value {
            f64::INFINITY => (&mut counts.pos_inf, 0.0),
            f64::NEG_INFINITY => (&mut counts.neg_inf, MASK_IN_SKETCH),
            x if x.is_nan() => (&mut counts.nan, 0.0),
            x if x <= mask_limit => (&mut counts.lowest, MASK_IN_SKETCH),
            x => {
                ordinary.push(x);
                continue;
            }
        };
        *count += 1;
        *value = stand_in;
    }
    ordinary
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+fma"))]
fn moments(values: &[f64]) -> Tally {
    let (mut min, mut max) = ([f64::INFINITY; LANES], [f64::NEG_INFINITY; LANES]);
    let (mut sum, mut squares) = ([0.0; LANES], [0.0; LANES]);
    let (whole, rest) = values.as_chunks::<LANES>();
    let (smaller, larger) = (|a: f64, b: f64| if a < b { a } else { b }, |a: f64, b: f64| if a > b { a } else { b });
    for chunk in whole {
        for lane in 0..LANES {
            let x = chunk[lane];
            min[lane] = smaller(x, min[lane]);
            max[lane] = larger(x, max[lane]);
            sum[lane] += x;
            squares[lane] += x * x;
        }
    }
    // Otherwise the compiler vectorises across the four below, and the loop above suffers for it.
    let [min, max, sum, squares] = std::hint::black_box([min, max, sum, squares]);
    let [min, max] = [min.into_iter().fold(f64::INFINITY, smaller), max.into_iter().fold(f64::NEG_INFINITY, larger)];
    let count_bits = |(set_bits, nonzero), x: &f64| (set_bits | x.to_bits(), nonzero + u64::from(*x != 0.0));
    let (set_bits, nonzero) = values.iter().fold((0, 0), count_bits);
    Tally {
        set_bits,
        nonzero,
        min: rest.iter().fold(min, |least, &x| smaller(x, least)),
        max: rest.iter().fold(max, |most, &x| larger(x, most)),
        sum: sum.iter().chain(rest).sum(),
        squares: squares.iter().sum::<f64>() + rest.iter().map(|x| x * x).sum::<f64>(),
        ordinary: values.len() as u64,
        ..Tally::default()
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+fma"))]
fn add_to_buckets(values: &[f64], sums: &mut [f64; BUCKETS], first_word: u64, flip: u64) {
    for (word, chunk) in (first_word..).zip(values.chunks(BUCKETS)) {
        let signs = mix(word) ^ flip;
        for (bucket, (sum, x)) in sums.iter_mut().zip(chunk).enumerate() {
            *sum += f64::from_bits(x.to_bits() ^ (signs >> bucket << 63));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics_say_how_many_bits_the_ordinary_elements_need() {
        let bits_of = |values: &[f32]| {
            stats(&Layout::contiguous(Dtype::F32, &[values.len()]), values.as_bytes()).significant_bits
        };
        let mut values = [-1.125; 2000];
        values[..3].copy_from_slice(&[f32::NAN, f32::MIN, 0.0]);
        assert_eq!(bits_of(&values), Some(4));
        assert_eq!(bits_of(&values[..34]), None);
        values[1999] = 1.0 + f32::EPSILON;
        assert_eq!(bits_of(&values), Some(24));
    }

    #[test]
    fn a_sketch_that_is_folded_later_is_the_one_that_was_folded_at_once() {
        let layout = Layout::contiguous(Dtype::F32, &[3, 23, 80]);
        let values: Vec<f32> = (0..layout.elements()).map(|index| (index as f32).sin()).collect();
        let later = summarize(&layout, values.as_bytes(), ACTIVATION_GROUPS).sketch.folded(&layout, 4);
        let at_once = summarize(&layout, values.as_bytes(), 4).sketch;
        assert_eq!(later.groups(), 4);
        assert!(later.values.iter().zip(&at_once.values).all(|(later, at_once)| (later - at_once).abs() < 1e-5));
    }
}
