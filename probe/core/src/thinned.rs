//! A tensor of a long prompt, of which only some rows are kept whole. `docs/format.md` has the layout.
//!
//! Every row also has a sketch: the signed sum of each block of channels. So the sketch of a fused, split or summed
//! tensor can be made from those of its parts.

use zerocopy::IntoBytes;

use crate::dtype::Dtype;
use crate::value::{Layout, Stats};

pub const BLOCK: usize = 32;
/// The channels of a block that are negated. They are 13, so that an offset shows at about its own size.
const NEGATED: u32 = 0x9A31_4C4C;

/// Shorter prompts keep all their rows.
pub const LONG_PROMPT: usize = 1024;
/// The form of attention is learnt on the first positions.
const FIRST_POSITIONS: usize = 32;
/// It is a prime, so that the rows fall on every place of a page or a tile.
pub const PERIOD: usize = 127;
/// These rows of a prompt, or of one chunk of it, are kept too.
pub const LAST_ROWS: usize = 8;

/// Whether every run keeps this position of a long prompt whole.
pub fn is_kept(position: usize) -> bool {
    position < FIRST_POSITIONS || position.is_multiple_of(PERIOD)
}

/// A sum cannot say where NaN, infinity or a mask's value lies.
pub fn can_be_sketched(stats: Stats) -> bool {
    stats.non_finite() == 0 && stats.lowest == 0 && stats.norm * (BLOCK as f64) < f64::from(f32::MAX)
}

pub fn blocks_in(width: usize) -> usize {
    width.div_ceil(BLOCK)
}

/// A sum is stored as an integer, which is finer than the tensor's own type.
fn sum_size(dtype: &Dtype) -> usize {
    if dtype.size() <= 2 { 2 } else { 4 }
}

fn sketch_bytes(layout: &Layout) -> usize {
    size_of::<f32>() + blocks_in(layout.width()) * sum_size(&layout.dtype)
}

pub fn bytes_for(layout: &Layout, whole_rows: usize) -> usize {
    let of_whole_row = layout.width().saturating_mul(layout.dtype.size()).saturating_add(size_of::<u32>());
    layout.rows().saturating_mul(sketch_bytes(layout)).saturating_add(whole_rows.saturating_mul(of_whole_row))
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

    /// Appends the row's unit, and each of its sums as a multiple of that.
    fn append(&mut self, elements: &[u8], row: usize, stored: &mut Vec<u8>) {
        let (dtype, width) = (&self.layout.dtype, self.layout.width());
        dtype.decode_f32(&elements[row * width * dtype.size()..], &mut self.row[..width]);
        self.sums.clear();
        self.sums.extend(self.row.as_chunks().0.iter().map(signed_sum));
        let largest = self.sums.iter().map(|sum| sum.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        let size = sum_size(dtype);
        let unit = largest / (1u32 << (8 * size - 2)) as f32;
        stored.extend(unit.to_le_bytes());
        for sum in &self.sums {
            stored.extend(&((sum / unit).round() as i32).to_le_bytes()[..size]);
        }
    }

    /// The sums as they would be read from a thinned tensor, so that equal rows have equal sketches.
    pub fn sums(&mut self, elements: &[u8], row: usize) -> Vec<f32> {
        let mut stored = Vec::with_capacity(sketch_bytes(self.layout));
        self.append(elements, row, &mut stored);
        decoded_sums(&self.layout.dtype, &stored)
    }
}

/// It adds halves, which a compiler can do in lanes without changing the result.
fn signed_sum(block: &[f32; BLOCK]) -> f32 {
    let mut terms: [f32; BLOCK] = std::array::from_fn(|at| f32::from_bits(block[at].to_bits() ^ (NEGATED >> at << 31)));
    for half in [16, 8, 4, 2, 1] {
        for at in 0..half {
            terms[at] += terms[at + half];
        }
    }
    terms[0]
}

fn decoded_sums(dtype: &Dtype, stored: &[u8]) -> Vec<f32> {
    let unit = Dtype::F32.float_at(stored, 0) as f32;
    let multiples = &stored[size_of::<f32>()..];
    match sum_size(dtype) {
        2 => multiples.as_chunks().0.iter().map(|&it| f32::from(i16::from_le_bytes(it)) * unit).collect(),
        _ => multiples.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it) as f32 * unit).collect(),
    }
}

/// `whole_rows` ascend.
pub fn encode(layout: &Layout, elements: &[u8], whole_rows: &[u32]) -> Vec<u8> {
    let mut stored = Vec::with_capacity(bytes_for(layout, whole_rows.len()));
    stored.extend(whole_rows.as_bytes());
    let mut sketcher = RowSketcher::new(layout);
    (0..layout.rows()).for_each(|row| sketcher.append(elements, row, &mut stored));
    let row_bytes = layout.width() * layout.dtype.size();
    whole_rows.iter().for_each(|&row| stored.extend(&elements[row as usize * row_bytes..][..row_bytes]));
    stored
}

/// Reads what [`encode`] wrote.
#[derive(Clone, Copy)]
pub struct Thinned<'a> {
    layout: &'a Layout,
    numbers: &'a [[u8; 4]],
    sketches: &'a [u8],
    elements: &'a [u8],
}

impl<'a> Thinned<'a> {
    /// `stored` has the size that [`bytes_for`] gives.
    pub fn new(layout: &'a Layout, whole_rows: usize, stored: &'a [u8]) -> Self {
        let (numbers, rest) = stored.split_at(whole_rows * size_of::<u32>());
        let (sketches, elements) = rest.split_at(layout.rows() * sketch_bytes(layout));
        Self { layout, numbers: numbers.as_chunks().0, sketches, elements }
    }

    /// `None` unless the row was kept whole.
    pub fn row(self, row: usize) -> Option<&'a [u8]> {
        let place = self.numbers.binary_search_by_key(&row, |&number| u32::from_le_bytes(number) as usize).ok()?;
        let row_bytes = self.layout.width() * self.layout.dtype.size();
        Some(&self.elements[place * row_bytes..][..row_bytes])
    }

    pub fn sums(self, row: usize) -> Vec<f32> {
        let size = sketch_bytes(self.layout);
        decoded_sums(&self.layout.dtype, &self.sketches[row * size..][..size])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sketch_of_a_fused_row_is_those_of_its_parts() {
        let values: Vec<f32> = (0..3 * 96).map(|index| (index as f32).sin()).collect();
        let fused = Layout::contiguous(Dtype::F32, &[3, 96]);
        let stored = encode(&fused, values.as_bytes(), &[2]);
        assert_eq!(stored.len(), bytes_for(&fused, 1));
        let thinned = Thinned::new(&fused, 1, &stored);
        assert_eq!((thinned.row(1), thinned.row(2)), (None, Some(values[192..].as_bytes())));

        let part = Layout::contiguous(Dtype::F32, &[1, 64]);
        let of_part = RowSketcher::new(&part).sums(values[128..192].as_bytes(), 0);
        assert!(of_part.iter().zip(&thinned.sums(1)[1..]).all(|(a, b)| (a - b).abs() < 1e-6 && *a != 0.0));
    }

    #[test]
    fn a_row_that_holds_nan_has_no_finite_sum() {
        let (layout, mut values) = (Layout::contiguous(Dtype::F32, &[1, 64]), [1.0f32; 64]);
        values[40] = f32::NAN;
        assert!(RowSketcher::new(&layout).sums(values.as_bytes(), 0).iter().all(|sum| sum.is_nan()));
    }
}
