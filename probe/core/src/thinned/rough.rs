//! A copy of every row at a byte for each element. Queries have one, so that any row of attention can be computed again.

use half::bf16;

use super::{BLOCK, blocks_in};
use crate::value::Layout;

/// A block's step, and each of its elements as a multiple of that.
const BYTES_OF_BLOCK: usize = size_of::<bf16>() + BLOCK;

#[derive(Clone, Copy)]
pub struct RoughElement {
    pub value: f32,
    /// The true value is within half of this.
    pub step: f32,
}

pub(super) fn bytes_of_row(layout: &Layout) -> usize {
    blocks_in(layout.width()) * BYTES_OF_BLOCK
}

pub(super) fn append(layout: &Layout, elements: &[u8], stored: &mut Vec<u8>) {
    let (dtype, width) = (&layout.dtype, layout.width());
    let mut row = vec![0.0; blocks_in(width) * BLOCK];
    for bytes in elements.chunks_exact(width * dtype.size()) {
        dtype.decode_f32(bytes, &mut row[..width]);
        for block in row.chunks_exact(BLOCK) {
            let largest = block.iter().fold(0.0, |largest, it| it.abs().max(largest));
            let step = bf16::from_f32(largest / f32::from(i8::MAX));
            stored.extend(step.to_le_bytes());
            stored.extend(block.iter().map(|it| ((it / step.to_f32()).round() as i8).cast_unsigned()));
        }
    }
}

pub(super) fn element(row: &[u8], channel: usize) -> RoughElement {
    let block = &row[channel / BLOCK * BYTES_OF_BLOCK..];
    let step = bf16::from_le_bytes([block[0], block[1]]).to_f32();
    RoughElement { value: f32::from(block[size_of::<bf16>() + channel % BLOCK].cast_signed()) * step, step }
}
