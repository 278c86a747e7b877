//! Rotated q and k. Transformers rotates them between two modules, so they are worked out from its cosines and sines.

use probe_core::error::Result;

use super::gathering::Gathering;

#[derive(Clone)]
pub(super) struct Rotation {
    /// These two have the same rows as what is rotated, and may cover only the start of each head.
    pub cosines: Gathering,
    pub sines: Gathering,
    pub head_width: usize,
}

impl Rotation {
    pub fn fits(&self, rotated: &Gathering) -> bool {
        let has_its_rows = |table: &Gathering| table.rows == rotated.rows && table.has_elements();
        let width = self.cosines.width;
        [&self.cosines, &self.sines].into_iter().all(has_its_rows)
            && (self.sines.width == width && width.is_multiple_of(2) && width <= self.head_width)
            && rotated.width.is_multiple_of(self.head_width)
    }

    /// Each element of the first half turns with its like in the second. `bytes` are rows of float32.
    pub fn apply(&self, bytes: &mut [u8], width: usize) -> Result<()> {
        let Some((cosines, sines)) = self.cosines.floats()?.zip(self.sines.floats()?) else { return Ok(()) };
        let half = self.cosines.width / 2;
        let tables = cosines.chunks(2 * half).zip(sines.chunks(2 * half));
        for (row, (cosines, sines)) in bytes.as_chunks_mut::<4>().0.chunks_mut(width).zip(tables) {
            for head in row.chunks_mut(self.head_width) {
                for (low, high) in (0..half).zip(half..) {
                    let [x, y] = [low, high].map(|at| f64::from(f32::from_le_bytes(head[at])));
                    head[low] = ((x * cosines[low] - y * sines[low]) as f32).to_le_bytes();
                    head[high] = ((y * cosines[high] + x * sines[high]) as f32).to_le_bytes();
                }
            }
        }
        Ok(())
    }
}
