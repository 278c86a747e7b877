//! The rows of a tensor, whether all of them were kept or only some.

use super::{Bytes, Source};
use crate::error::Result;
use crate::thinned::{RowSketcher, Thinned};
use crate::value::{Content, Layout, Tensor};

pub struct StoredRows<'a> {
    layout: Layout,
    bytes: Bytes<'a>,
    /// Of a thinned tensor.
    whole_rows: Option<usize>,
}

impl<'a> StoredRows<'a> {
    /// `None` if the dump holds no element of it.
    pub fn read(source: &'a dyn Source, tensor: &Tensor) -> Result<Option<Self>> {
        let (blob, whole_rows) = match &tensor.content {
            Content::Elements(blob) => (blob, None),
            Content::Thinned { whole_rows, blob } => (blob, Some(*whole_rows)),
            _ => return Ok(None),
        };
        Ok(Some(Self { layout: tensor.layout.clone(), bytes: source.bytes(blob)?, whole_rows }))
    }

    fn thinned(&self) -> Option<Thinned<'_>> {
        self.whole_rows.map(|count| Thinned::new(&self.layout, count, &self.bytes))
    }

    /// The bytes from the element at this row-major position on, to the end of its row at least. `None` if that row was
    /// only sketched.
    pub fn from(&self, position: usize) -> Option<&[u8]> {
        let (width, size) = (self.layout.width(), self.layout.dtype.size());
        match self.thinned() {
            Some(thinned) => Some(&thinned.row(position / width)?[position % width * size..]),
            None => Some(&self.bytes[position * size..]),
        }
    }

    /// Whether these elements, which may lie in several rows, were all kept.
    pub fn holds(&self, position: usize, count: usize) -> bool {
        let rows = || position / self.layout.width()..(position + count).div_ceil(self.layout.width());
        self.thinned().is_none_or(|thinned| rows().all(|row| thinned.row(row).is_some()))
    }

    /// Fills `out` with the elements from `position` on. Returns false unless all of them were kept.
    pub fn copy(&self, position: usize, out: &mut [u8]) -> bool {
        let mut done = 0;
        while done < out.len() {
            let Some(bytes) = self.from(position + done / self.layout.dtype.size()) else { return false };
            let count = bytes.len().min(out.len() - done);
            out[done..][..count].copy_from_slice(&bytes[..count]);
            done += count;
        }
        true
    }

    /// The elements of these rows, each `width` long. `None` unless all of them were kept.
    pub fn copy_rows(&self, rows: &[usize], width: usize) -> Option<Vec<u8>> {
        let size = width * self.layout.dtype.size();
        let mut bytes = vec![0; rows.len() * size];
        let is_read = rows.iter().enumerate().all(|(at, row)| self.copy(row * width, &mut bytes[at * size..][..size]));
        is_read.then_some(bytes)
    }

    pub fn decoded_row(&self, row: usize) -> Option<Vec<f64>> {
        let bytes = if row < self.layout.rows() { self.from(row * self.layout.width()) } else { None };
        bytes.map(|bytes| self.layout.decoded_row(bytes, 0))
    }

    /// The [sums](crate::thinned) of these rows, one after another. The type must fit in float32.
    pub fn sums(&self, rows: std::ops::Range<usize>) -> Vec<f32> {
        match self.thinned() {
            Some(thinned) => rows.flat_map(|row| thinned.sums(row)).collect(),
            None => {
                let mut sketcher = RowSketcher::new(&self.layout);
                rows.flat_map(|row| sketcher.sums(&self.bytes, row)).collect()
            }
        }
    }
}
