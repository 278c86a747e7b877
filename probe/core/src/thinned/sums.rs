//! The sketch of one row: the signed sum of each block of channels. So the sketch of a fused, split or summed tensor can
//! be made from those of its parts.

use super::{BLOCK, blocks_in};
use crate::dtype::Dtype;
use crate::value::Layout;

/// The channels of a block that are negated. They are 13, so that an offset shows at about its own size.
const NEGATED: u32 = 0x9A31_4C4C;
/// The largest signed number of 12 bits.
const LARGEST_ROOT: f32 = 2047.0;

/// How a sum is stored. Each way is finer than the types that use it.
#[derive(Clone, Copy)]
enum Code {
    /// The signed square root of a multiple of the unit, in 12 bits. So a small sum stays exact beside a huge one.
    Root,
    /// A multiple of the unit, in so many bytes.
    Multiple(usize),
}

impl Code {
    fn of(dtype: &Dtype) -> Self {
        match dtype {
            Dtype::Bf16 => Self::Root,
            _ if dtype.size() <= 2 => Self::Multiple(2),
            _ => Self::Multiple(4),
        }
    }
}

pub(super) fn bytes_of_row(layout: &Layout) -> usize {
    let blocks = blocks_in(layout.width());
    let of_sums = match Code::of(&layout.dtype) {
        Code::Root => blocks.div_ceil(2) * 3,
        Code::Multiple(size) => blocks * size,
    };
    size_of::<f32>() + of_sums
}

/// The most that storing adds to the variance of a sum, in a row whose largest sum is given.
pub fn variance_of_storing(sum: f32, largest: f32) -> f32 {
    let step = largest / (LARGEST_ROOT * LARGEST_ROOT);
    step * (4.0 * sum.abs() + step) / 12.0
}

/// Sketches one row at a time.
pub struct RowSketcher<'a> {
    layout: &'a Layout,
    row: Vec<f32>,
    sums: Vec<f32>,
}

impl<'a> RowSketcher<'a> {
    /// The tensor's type must fit in float32.
    pub fn new(layout: &'a Layout) -> Self {
        Self { layout, row: vec![0.0; blocks_in(layout.width()) * BLOCK], sums: Vec::new() }
    }

    /// Appends the row's unit, and then its sums.
    pub(super) fn append(&mut self, elements: &[u8], row: usize, stored: &mut Vec<u8>) {
        let (dtype, width) = (&self.layout.dtype, self.layout.width());
        dtype.decode_f32(&elements[row * width * dtype.size()..], &mut self.row[..width]);
        self.sums.clear();
        self.sums.extend(self.row.as_chunks().0.iter().map(sum_of_whole_block));
        let largest = self.sums.iter().map(|sum| sum.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        match Code::of(dtype) {
            Code::Root => {
                let unit = largest / (LARGEST_ROOT * LARGEST_ROOT);
                stored.extend(unit.to_le_bytes());
                let root =
                    |sum: &f32| (sum.abs() / unit).sqrt().round().min(LARGEST_ROOT).copysign(*sum) as i32 & 0xFFF;
                for pair in self.sums.chunks(2) {
                    stored.extend(&(root(&pair[0]) | pair.get(1).map_or(0, root) << 12).to_le_bytes()[..3]);
                }
            }
            Code::Multiple(size) => {
                let unit = largest / (1u32 << (8 * size - 2)) as f32;
                stored.extend(unit.to_le_bytes());
                for sum in &self.sums {
                    stored.extend(&((sum / unit).round() as i32).to_le_bytes()[..size]);
                }
            }
        }
    }

    /// The sums as they would be read from a thinned tensor, so that equal rows have equal sketches.
    pub fn sums(&mut self, elements: &[u8], row: usize) -> Vec<f32> {
        let mut stored = Vec::with_capacity(bytes_of_row(self.layout));
        self.append(elements, row, &mut stored);
        decoded(self.layout, &stored)
    }
}

/// `block` has at most [`BLOCK`] channels.
pub fn signed_sum(block: &[f32]) -> f32 {
    sum_of_whole_block(&std::array::from_fn(|at| block.get(at).copied().unwrap_or(0.0)))
}

/// It adds halves, which a compiler can do in lanes without changing the result.
fn sum_of_whole_block(block: &[f32; BLOCK]) -> f32 {
    let mut terms: [f32; BLOCK] = std::array::from_fn(|at| f32::from_bits(block[at].to_bits() ^ (NEGATED >> at << 31)));
    for half in [16, 8, 4, 2, 1] {
        for at in 0..half {
            terms[at] += terms[at + half];
        }
    }
    terms[0]
}

pub(super) fn decoded(layout: &Layout, stored: &[u8]) -> Vec<f32> {
    let unit = Dtype::F32.float_at(stored, 0) as f32;
    let codes = &stored[size_of::<f32>()..];
    match Code::of(&layout.dtype) {
        Code::Root => {
            let pairs =
                codes.as_chunks().0.iter().map(|&[low, middle, high]| i32::from_le_bytes([0, low, middle, high]));
            let roots = pairs.flat_map(|pair| [pair << 12 >> 20, pair >> 20]).take(blocks_in(layout.width()));
            roots.map(|root| (root * root.abs()) as f32 * unit).collect()
        }
        Code::Multiple(2) => codes.as_chunks().0.iter().map(|&it| f32::from(i16::from_le_bytes(it)) * unit).collect(),
        Code::Multiple(_) => codes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it) as f32 * unit).collect(),
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_row_that_holds_nan_has_no_finite_sum() {
        let mut values = [1.0f32; 64];
        values[40] = f32::NAN;
        let halves = values.map(|it| bf16::from_f32(it).to_bits());
        for (dtype, bytes) in [(Dtype::F32, values.as_bytes()), (Dtype::Bf16, halves.as_bytes())] {
            let layout = Layout::contiguous(dtype, &[1, 64]);
            assert!(RowSketcher::new(&layout).sums(bytes, 0).iter().all(|sum| sum.is_nan()));
        }
    }

    #[test]
    fn small_sums_of_bfloat16_outlast_a_huge_one() {
        let mut values: Vec<bf16> = (0..150).map(|index| bf16::from_f32((index as f32).sin())).collect();
        values[0] = bf16::from_f32(-300.0);
        let bits: Vec<u16> = values.iter().map(|it| it.to_bits()).collect();
        let values: Vec<f32> = values.into_iter().map(f32::from).collect();
        let layout = Layout::contiguous(Dtype::Bf16, &[1, 150]);
        let sums = RowSketcher::new(&layout).sums(bits.as_bytes(), 0);
        assert_eq!(sums.len(), 5);
        for (stored, exact) in sums.iter().zip(values.chunks(BLOCK).map(signed_sum)) {
            assert!((stored - exact).powi(2) <= 3.0 * variance_of_storing(exact, sums[0].abs()), "{stored} {exact}");
        }
    }
}
