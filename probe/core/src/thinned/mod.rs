//! A tensor of a long prompt, of which only some rows are kept whole. Every row has a sketch. `docs/format.md` has the
//! layout.

mod rough;
mod sums;

use zerocopy::IntoBytes;

pub use rough::RoughElement;
pub use sums::{RowSketcher, signed_sum, variance_of_storing};

use crate::value::{Layout, Stats};

pub const BLOCK: usize = 32;

/// Shorter prompts keep all their rows.
pub const LONG_PROMPT: usize = 1024;
/// The form of attention is learnt on the first positions.
const FIRST_POSITIONS: usize = 32;
/// It is a prime, so that the rows fall on every place of a page or a tile.
pub const PERIOD: usize = 509;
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

pub fn bytes_for(layout: &Layout, whole_rows: usize, has_rough_copy: bool) -> usize {
    let of_whole_row = layout.width().saturating_mul(layout.dtype.size()).saturating_add(size_of::<u32>());
    let of_any_row =
        sums::bytes_of_row(layout).saturating_add(if has_rough_copy { rough::bytes_of_row(layout) } else { 0 });
    layout.rows().saturating_mul(of_any_row).saturating_add(whole_rows.saturating_mul(of_whole_row))
}

/// `whole_rows` ascend.
pub fn encode(layout: &Layout, elements: &[u8], whole_rows: &[u32], has_rough_copy: bool) -> Vec<u8> {
    let mut stored = Vec::with_capacity(bytes_for(layout, whole_rows.len(), has_rough_copy));
    stored.extend(whole_rows.as_bytes());
    let mut sketcher = RowSketcher::new(layout);
    (0..layout.rows()).for_each(|row| sketcher.append(elements, row, &mut stored));
    let row_bytes = layout.width() * layout.dtype.size();
    whole_rows.iter().for_each(|&row| stored.extend(&elements[row as usize * row_bytes..][..row_bytes]));
    if has_rough_copy {
        rough::append(layout, elements, &mut stored);
    }
    stored
}

/// Reads what [`encode`] wrote.
#[derive(Clone, Copy)]
pub struct Thinned<'a> {
    layout: &'a Layout,
    numbers: &'a [[u8; 4]],
    sketches: &'a [u8],
    elements: &'a [u8],
    /// Empty if it has none.
    rough_copy: &'a [u8],
}

impl<'a> Thinned<'a> {
    /// `stored` has a size that [`bytes_for`] gives.
    pub fn new(layout: &'a Layout, whole_rows: usize, stored: &'a [u8]) -> Self {
        let (numbers, rest) = stored.split_at(whole_rows * size_of::<u32>());
        let (sketches, rest) = rest.split_at(layout.rows() * sums::bytes_of_row(layout));
        let (elements, rough_copy) = rest.split_at(whole_rows * layout.width() * layout.dtype.size());
        Self { layout, numbers: numbers.as_chunks().0, sketches, elements, rough_copy }
    }

    /// `None` unless the row was kept whole.
    pub fn row(self, row: usize) -> Option<&'a [u8]> {
        let place = self.numbers.binary_search_by_key(&row, |&number| u32::from_le_bytes(number) as usize).ok()?;
        let row_bytes = self.layout.width() * self.layout.dtype.size();
        Some(&self.elements[place * row_bytes..][..row_bytes])
    }

    pub fn sums(self, row: usize) -> Vec<f32> {
        let size = sums::bytes_of_row(self.layout);
        sums::decoded(self.layout, &self.sketches[row * size..][..size])
    }

    /// `None` unless the tensor has a rough copy. `position` is row-major.
    pub fn rough_element(self, position: usize) -> Option<RoughElement> {
        let (width, size) = (self.layout.width(), rough::bytes_of_row(self.layout));
        let start = position / width * size;
        Some(rough::element(self.rough_copy.get(start..start + size)?, position % width))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::Dtype;

    fn waves(count: usize) -> Vec<f32> {
        (0..count).map(|index| (index as f32).sin()).collect()
    }

    #[test]
    fn the_sketch_of_a_fused_row_is_those_of_its_parts() {
        let (values, fused) = (waves(3 * 96), Layout::contiguous(Dtype::F32, &[3, 96]));
        let stored = encode(&fused, values.as_bytes(), &[2], false);
        assert_eq!(stored.len(), bytes_for(&fused, 1, false));
        let thinned = Thinned::new(&fused, 1, &stored);
        assert_eq!((thinned.row(1), thinned.row(2)), (None, Some(values[192..].as_bytes())));
        assert!(thinned.rough_element(0).is_none());

        let part = Layout::contiguous(Dtype::F32, &[1, 64]);
        let of_part = RowSketcher::new(&part).sums(values[128..192].as_bytes(), 0);
        assert!(of_part.iter().zip(&thinned.sums(1)[1..]).all(|(a, b)| (a - b).abs() < 1e-6 && *a != 0.0));
    }

    #[test]
    fn a_rough_copy_is_within_half_a_step() {
        let (mut values, layout) = (waves(3 * 80), Layout::contiguous(Dtype::F32, &[3, 80]));
        values[80..112].fill(0.0);
        let stored = encode(&layout, values.as_bytes(), &[0], true);
        assert_eq!(stored.len(), bytes_for(&layout, 1, true));
        for (position, exact) in values.into_iter().enumerate() {
            let RoughElement { value, step } = Thinned::new(&layout, 1, &stored).rough_element(position).unwrap();
            assert!((value - exact).abs() <= 0.501 * step && step < 0.008, "{position}");
        }
    }
}
