//! Error by row and channel. A cell shows its worst element, so that one bad row survives downsampling.

use probe_core::value::Layout;
use serde::Serialize;

use crate::align::{View, Views};
use crate::base::{Both, Result};
use crate::measure::pictures;

const MOST_ROWS: usize = 96;
const MOST_COLUMNS: usize = 128;

/// The cells that are not tenths of a decade. The page knows these numbers too.
const NON_FINITE: i16 = 999;
const ZERO: i16 = -998;
const PADDING: i16 = -999;
const NOT_COMPARED: i16 = -997;

#[derive(Clone, Debug, Serialize)]
pub struct Map {
    pub shape: Vec<usize>,
    /// The rows and columns that were measured, and how many of each a cell covers.
    pub size: [usize; 2],
    pub cell: [usize; 2],
    /// Row-major; ten times the base-10 logarithm.
    pub cells: Vec<i16>,
    /// The columns are a sketch's buckets.
    pub is_sketch: bool,
    /// Each cell is a pixel or a frame with all its channels, and `shape` is without them.
    pub is_by_pixel: bool,
}

impl Map {
    /// Takes a flag for each row of the whole tensor. A cell that has any other row is none of padding.
    pub(super) fn mark_padding(&mut self, is_padding: &[bool]) {
        let across = self.size[1].div_ceil(self.cell[1]);
        for (rows, cells) in is_padding.chunks(self.cell[0]).zip(self.cells.chunks_mut(across)) {
            if !rows.contains(&false) {
                cells.fill(PADDING);
            }
        }
    }
}

pub(super) struct Grid {
    size: [usize; 2],
    cell: [usize; 2],
    /// Negative where nothing was added.
    peaks: Vec<f64>,
}

impl Grid {
    pub fn new(rows: usize, columns: usize) -> Self {
        let cell = [rows.div_ceil(MOST_ROWS), columns.div_ceil(MOST_COLUMNS)];
        Self { size: [rows, columns], cell, peaks: vec![-1.0; rows.div_ceil(cell[0]) * columns.div_ceil(cell[1])] }
    }

    pub fn add(&mut self, row: usize, column: usize, level: f64) {
        let peak = &mut self.peaks[row / self.cell[0] * self.size[1].div_ceil(self.cell[1]) + column / self.cell[1]];
        if level > *peak || level.is_nan() {
            *peak = level;
        }
    }

    pub fn finish(self, layout: &Layout, is_sketch: bool) -> Map {
        let code = |&peak: &f64| match peak {
            0.0 => ZERO,
            ..0.0 => NOT_COMPARED,
            _ if peak.is_nan() => NON_FINITE,
            _ => (10.0 * peak.log10()).round().clamp(-900.0, 900.0) as i16,
        };
        let cells = self.peaks.iter().map(code).collect();
        Map { shape: layout.shape.to_vec(), size: self.size, cell: self.cell, cells, is_sketch, is_by_pixel: false }
    }
}

/// The views have their channels last. The samples of a batch stand one below the other.
pub(super) fn of_pixels(views: &Views<'_>) -> Result<Option<Map>> {
    let Some(errors) = pictures::errors_by_pixel(views)? else { return Ok(None) };
    let shape = &views.whole.shape[..views.whole.shape.len() - 1];
    let layout = Layout::contiguous(views.whole.dtype.clone(), shape);
    let mut grid = Grid::new(layout.rows(), layout.width());
    for (row, error) in errors.into_iter().enumerate() {
        let pixel = views.row_in_whole(row);
        grid.add(pixel / layout.width(), pixel % layout.width(), error);
    }
    Ok(Some(Map { is_by_pixel: true, ..grid.finish(&layout, View::common_groups(views.runs.as_ref()).is_some()) }))
}

/// One sketch alone has no picture: its buckets are sums with random signs.
pub(super) fn of_sketches(views: &Views<'_>) -> Result<Option<Map>> {
    let runs = views.runs.as_ref();
    let Some(groups) = View::common_groups(runs) else { return Ok(None) };
    let Some(Both { target, golden }) = runs.map(|view| view.sketch(groups)).transpose()?.complete() else {
        return Ok(None);
    };
    if (target.buckets, target.groups()) != (golden.buckets, golden.groups())
        || golden.groups() != runs.target.layout().rows()
    {
        return Ok(None);
    }
    let mut grid = Grid::new(views.whole.rows(), golden.buckets);
    for row in (0..golden.groups()).filter(|&row| !views.is_padding(row)) {
        let ((_, t), (norm, g)) = (target.group(row), golden.group(row));
        let usual = norm / (golden.buckets as f32).sqrt();
        for (bucket, (t, g)) in t.iter().zip(g).enumerate() {
            grid.add(
                views.row_in_whole(row),
                bucket,
                if t == g { 0.0 } else { ((t - g).abs() / g.abs().max(usual)).min(1e6).into() },
            );
        }
    }
    Ok(Some(grid.finish(&views.whole, true)))
}

#[cfg(test)]
mod tests {
    use probe_core::dtype::Dtype;

    use super::*;

    #[test]
    fn one_bad_element_survives_downsampling() {
        let mut grid = Grid::new(5000, 1000);
        for (row, column) in (0..5000).flat_map(|row| (0..1000).map(move |column| (row, column))) {
            grid.add(row, column, if (row, column) == (4999, 999) { 1.0 } else { 0.001 });
        }
        let map = grid.finish(&Layout::contiguous(Dtype::F32, &[5000, 1000]), false);
        assert!(map.cells.len() <= MOST_ROWS * MOST_COLUMNS);
        assert_eq!(map.cells.split_last().map(|(last, rest)| (*last, rest.iter().max())), Some((0, Some(&-30))));
    }
}
