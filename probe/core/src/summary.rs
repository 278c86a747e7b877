//! Statistics and sketches. `docs/format.md` defines both; the signs and buckets are part of the format.

use multiversion::multiversion;
use zerocopy::IntoBytes;

use crate::dtype::Dtype;
use crate::value::{Layout, Stats};

pub const BUCKETS: usize = 64;
/// Up to this many rows of an activation keep a sketch of their own; more are folded together.
pub const ACTIVATION_GROUPS: usize = 1 << 16;
/// Rows of weights are never paired up again, so a few groups serve.
pub const WEIGHT_GROUPS: usize = 16;
/// What a mask entry adds to a sketch, so that masks compare by position whatever number encodes them.
pub const MASK_IN_SKETCH: f64 = -1.0;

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
}

#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    pub stats: Stats,
    pub sketch: Sketch,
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
    let mut pass = Pass::new(&layout.dtype);
    for block in bytes.chunks(BLOCK * layout.dtype.size()) {
        pass.add(block, None);
    }
    pass.finish()
}

pub fn summarize(layout: &Layout, bytes: &[u8], max_groups: usize) -> Summary {
    let (rows, buckets, size) = (layout.rows(), Sketch::buckets_for(layout), layout.dtype.size());
    let (groups, row_bytes) = (rows.min(max_groups), layout.width().saturating_mul(size));
    let mut values = Vec::with_capacity(groups * (1 + buckets));
    let mut pass = Pass::new(&layout.dtype);
    for group in 0..groups {
        let (mut sums, mut squares) = ([0.0; BUCKETS], 0.0);
        for (fold, row) in (group..rows).step_by(groups).enumerate() {
            let flip = if fold_is_negated(fold) { u64::MAX } else { 0 };
            for (index, block) in bytes[row * row_bytes..][..row_bytes].chunks(BLOCK * size).enumerate() {
                let first_word = (index * BLOCK / BUCKETS) as u64;
                squares += pass.add(block, Some(Buckets { sums: &mut sums, first_word, flip }));
            }
        }
        let narrow = |value: f64| (value as f32).clamp(f32::MIN, f32::MAX);
        values.push(narrow(squares.sqrt()));
        values.extend(sums[..buckets].iter().map(|&sum| narrow(sum)));
    }
    Summary { stats: pass.finish(), sketch: Sketch { buckets, values } }
}

struct Buckets<'a> {
    sums: &'a mut [f64; BUCKETS],
    first_word: u64,
    flip: u64,
}

struct Moments {
    min: f64,
    max: f64,
    sum: f64,
    squares: f64,
}

struct Pass<'a> {
    dtype: &'a Dtype,
    block: [f64; BLOCK],
    total: Moments,
    ordinary: u64,
    counts: Stats,
}

impl<'a> Pass<'a> {
    fn new(dtype: &'a Dtype) -> Self {
        Self { dtype, block: [0.0; BLOCK], total: moments(&[]), ordinary: 0, counts: Stats::default() }
    }

    /// Returns the block's sum of squares.
    fn add(&mut self, bytes: &[u8], buckets: Option<Buckets<'_>>) -> f64 {
        let values = &mut self.block[..bytes.len() / self.dtype.size()];
        self.dtype.decode(bytes, values);
        let (mut block, mut count) = (moments(values), values.len());
        if !(block.squares.is_finite() && block.min > self.dtype.mask_limit()) {
            let ordinary = set_special_values_aside(values, self.dtype.mask_limit(), &mut self.counts);
            (block, count) = (moments(&ordinary), ordinary.len());
        }
        if let Some(buckets) = buckets {
            add_to_buckets(values, buckets.sums, buckets.first_word, buckets.flip);
        }
        self.ordinary += count as u64;
        self.total.min = self.total.min.min(block.min);
        self.total.max = self.total.max.max(block.max);
        self.total.sum += block.sum;
        self.total.squares += block.squares;
        block.squares
    }

    fn finish(self) -> Stats {
        if self.ordinary == 0 {
            return self.counts;
        }
        let Moments { min, max, sum, squares } = self.total;
        Stats { min, max, mean: sum / self.ordinary as f64, norm: squares.sqrt(), ..self.counts }
    }
}

/// Counts NaNs, infinities and mask entries, puts in their place what they add to a sketch, and returns the rest.
fn set_special_values_aside(values: &mut [f64], mask_limit: f64, counts: &mut Stats) -> Vec<f64> {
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
fn moments(values: &[f64]) -> Moments {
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
    Moments {
        min: rest.iter().fold(min, |least, &x| smaller(x, least)),
        max: rest.iter().fold(max, |most, &x| larger(x, most)),
        sum: sum.iter().chain(rest).sum(),
        squares: squares.iter().sum::<f64>() + rest.iter().map(|x| x * x).sum::<f64>(),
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
