//! Tensors whose channels come before their pixels or frames, as a convolution's do: `[samples, channels, …]`.
//!
//! A row of such a tensor is the channels of one pixel, whatever its memory format.

use rustc_hash::FxHashSet;

use crate::value::Layout;

/// Samples, channels, and one axis of space or time.
pub const FEWEST_DIMENSIONS: usize = 3;
/// So many pixels are moved together, so that what is read and what is written both stay in the cache.
const PIXELS_AT_ONCE: usize = 64;

impl Layout {
    /// The same elements with the second axis moved to the end.
    pub fn channels_last(&self) -> Self {
        let mut moved = self.clone();
        if self.shape.len() >= FEWEST_DIMENSIONS {
            moved.shape[1..].rotate_left(1);
            moved.strides[1..].rotate_left(1);
        }
        moved
    }
}

/// Takes the row-major elements of a tensor, and gives those of [`Layout::channels_last`].
pub fn channels_last(layout: &Layout, bytes: &[u8]) -> Vec<u8> {
    let mut moved = bytes.to_vec();
    if layout.shape.len() >= FEWEST_DIMENSIONS && !bytes.is_empty() {
        let (channels, size) = (layout.shape[1], layout.dtype.size());
        let sample_bytes = bytes.len() / layout.shape[0];
        for (from, to) in bytes.chunks_exact(sample_bytes).zip(moved.chunks_exact_mut(sample_bytes)) {
            // A size that is known at compile time turns each copy into one move.
            match size {
                2 => transpose(from, to, channels, 2),
                4 => transpose(from, to, channels, 4),
                _ => transpose(from, to, channels, size),
            }
        }
    }
    moved
}

#[inline(always)]
fn transpose(from: &[u8], to: &mut [u8], channels: usize, size: usize) {
    let pixels = from.len() / size / channels;
    for first in (0..pixels).step_by(PIXELS_AT_ONCE) {
        for channel in 0..channels {
            for pixel in first..pixels.min(first + PIXELS_AT_ONCE) {
                let element = &from[(channel * pixels + pixel) * size..][..size];
                to[(pixel * channels + channel) * size..][..size].copy_from_slice(element);
            }
        }
    }
}

/// What a model's layers take and give. From that a recorder tells by a tensor's shape where its channels are.
#[derive(Debug, Default)]
pub struct LayerWidths {
    /// Of convolutions: the dimensions of a tensor, and its channels.
    convolutions: FxHashSet<(usize, usize)>,
    /// Of products and convolutions.
    widths: FxHashSet<usize>,
    /// The number of convolutions less the number of products.
    lead_of_convolutions: isize,
}

impl LayerWidths {
    /// Takes the shape of a layer's weight. That of a convolution has as many dimensions as its tensors have.
    pub fn add_weight(&mut self, shape: &[usize]) {
        if let [first, second, ref kernel @ ..] = *shape {
            self.widths.extend([first, second]);
            self.lead_of_convolutions += if kernel.is_empty() { -1 } else { 1 };
            if !kernel.is_empty() {
                self.convolutions.extend([(shape.len(), first), (shape.len(), second)]);
            }
        }
    }

    /// Whether it has one row for each sample of a convolutional net, as the tensors after its pooling do.
    pub fn is_pooled(&self, layout: &Layout) -> bool {
        let has_one_pixel = layout.shape.len() >= 2 && layout.shape[2..].iter().all(|&size| size == 1);
        self.lead_of_convolutions > 0 && has_one_pixel && self.widths.contains(&layout.shape[1])
    }

    pub fn has_channels_first(&self, layout: &Layout) -> bool {
        let dimensions = layout.shape.len();
        // A text may have as many tokens as a convolution has channels.
        let may_be_tokens = dimensions == FEWEST_DIMENSIONS && self.widths.contains(&layout.width());
        dimensions >= FEWEST_DIMENSIONS
            && layout.dtype.is_float()
            && !may_be_tokens
            && self.convolutions.contains(&(dimensions, layout.shape[1]))
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::dtype::Dtype;
    use crate::view::View;

    #[test]
    fn moved_elements_are_those_of_the_moved_layout() {
        let layout = Layout::contiguous(Dtype::F32, &[2, 5, 9, 11]);
        let numbers: Vec<f32> = (0..layout.elements()).map(|index| index as f32).collect();
        let moved = View::new(layout.channels_last(), numbers.as_bytes()).unwrap();
        assert_eq!(moved.layout().shape[..], [2, 9, 11, 5]);
        assert_eq!(channels_last(&layout, numbers.as_bytes()), *moved.row_major());
    }
}
