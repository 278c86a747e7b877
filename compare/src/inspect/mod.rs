//! A close look at one tensor, or at a pair: what a person would plot.

mod histogram;
mod map;
pub mod slice;
mod worst;

use probe_core::dump::{Bytes, Rank};
use probe_core::value::{Content, Layout, Tensor};
use serde::Serialize;

pub use histogram::Histogram;
pub use map::Map;
pub use worst::WorstElement;

use crate::Result;
use crate::align::padding::{Padding, left_out};
use crate::words::number;

/// A longer row is read in parts of this many elements.
const LONGEST_RUN: usize = 1 << 16;

/// The target first. One tensor alone is shown by its size, and two by their difference.
pub type Sides<'a> = [(&'a Rank, &'a Tensor)];

#[derive(Clone, Debug, Default, Serialize)]
pub struct Picture {
    pub histogram: Option<Histogram>,
    pub map: Option<Map>,
    pub worst: Vec<WorstElement>,
}

/// An element as it reads, and as it is stored.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reading {
    pub value: String,
    pub bits: String,
}

struct Loaded<'a> {
    layout: &'a Layout,
    bytes: Bytes<'a>,
}

impl Loaded<'_> {
    fn read(&self, position: usize) -> Reading {
        let (dtype, bytes) = (&self.layout.dtype, &self.bytes);
        let bits = format!("0x{:01$X}", dtype.bits_at(bytes, position), 2 * dtype.size().min(8));
        let value = match dtype {
            _ if dtype.is_float() => number(dtype.float_at(bytes, position)),
            _ if dtype.is_numeric() => dtype.integer_at(bytes, position).to_string(),
            _ => bits.clone(),
        };
        Reading { value, bits }
    }

    fn decode(&self, start: usize, len: usize, out: &mut Vec<f64>) {
        out.resize(len, 0.0);
        self.layout.dtype.decode(&self.bytes[start * self.layout.dtype.size()..], out);
    }
}

/// `None` unless every side has its elements.
fn load<'a>(sides: &Sides<'a>) -> Result<Option<Vec<Loaded<'a>>>> {
    let one = |&(rank, tensor): &(&'a Rank, &'a Tensor)| {
        Ok(rank.elements(tensor)?.map(|bytes| Loaded { layout: &tensor.layout, bytes }))
    };
    sides.iter().map(one).collect()
}

pub fn picture(sides: &Sides<'_>, padding: Option<&Padding>) -> Result<Picture> {
    let is_drawable = |(_, tensor): &(_, &Tensor)| tensor.layout.dtype.is_numeric() && tensor.layout.elements() > 0;
    let Some((_, first)) = sides.first().filter(|_| sides.iter().all(is_drawable)) else {
        return Ok(Picture::default());
    };
    let (layout, mask) = (&first.layout, left_out([first, sides[sides.len() - 1].1], padding));
    let is_padding = |row: usize| mask.as_ref().is_some_and(|mask| mask[row]);
    let lines_up = sides.iter().all(|(_, tensor)| tensor.layout.elements() == layout.elements());
    let Some(loaded) = load(sides)? else {
        let groups = sides.iter().find_map(|(_, tensor)| match tensor.content {
            Content::Sketch { groups, .. } if lines_up => Some(groups),
            _ => None,
        });
        let sketch = |&(rank, tensor): &(&Rank, &Tensor)| groups.map_or(Ok(None), |groups| rank.sketch(tensor, groups));
        let sketches = sides.iter().map(sketch).collect::<std::result::Result<Option<Vec<_>>, _>>()?;
        let map = sketches.and_then(|sketches| map::of_sketches(layout, &sketches, &is_padding));
        return Ok(Picture { map, ..Picture::default() });
    };
    let histogram = histogram::of(&loaded);
    if !lines_up {
        return Ok(Picture { histogram, ..Picture::default() });
    }
    let (width, mut runs) = (layout.width(), vec![Vec::new(); loaded.len()]);
    let (mut grid, mut worst) = (map::Grid::new(layout.rows(), width), worst::Ranking::default());
    for row in (0..layout.rows()).filter(|&row| !is_padding(row)) {
        for column in (0..width).step_by(LONGEST_RUN) {
            let start = row * width + column;
            loaded
                .iter()
                .zip(&mut runs)
                .for_each(|(side, run)| side.decode(start, LONGEST_RUN.min(width - column), run));
            for (offset, (absolute, relative)) in deviations(&loaded, &runs).enumerate() {
                grid.add(row, column + offset, relative);
                worst.add(start + offset, absolute);
            }
        }
    }
    Ok(Picture { histogram, map: Some(grid.finish(layout, false)), worst: worst.finish(&loaded) })
}

/// Each element's absolute error, and that against the larger of its own size and its row's. NaN marks a non-finite
/// value that the other side does not share. With one side, both are the element's size.
fn deviations<'a>(sides: &[Loaded<'_>], runs: &'a [Vec<f64>]) -> impl Iterator<Item = (f64, f64)> + 'a {
    let (target, golden, is_alone) = (&runs[0], &runs[runs.len() - 1], runs.len() == 1);
    let limits = [0, sides.len() - 1].map(|side| sides[side].layout.dtype.mask_limit());
    let squares: f64 = golden.iter().filter(|g| g.is_finite() && **g > limits[1]).map(|g| g * g).sum();
    let row_size = (squares / golden.len() as f64).sqrt();
    target.iter().zip(golden).map(move |(&t, &g)| match () {
        () if t <= limits[0] && g <= limits[1] => (0.0, 0.0),
        () if is_alone && t.is_finite() => (t.abs(), t.abs()),
        () if !is_alone && (t == g || (t.is_nan() && g.is_nan())) => (0.0, 0.0),
        () if !(t.is_finite() && g.is_finite()) => (f64::NAN, f64::NAN),
        () => ((t - g).abs(), ((t - g).abs() / g.abs().max(row_size)).min(1e6)),
    })
}
