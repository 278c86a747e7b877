//! A close look at one tensor, or at a pair: what a person would plot.

mod histogram;
mod map;
pub mod slice;
mod worst;

use probe_core::dump::Bytes;
use probe_core::value::Layout;
use serde::Serialize;

pub use histogram::Histogram;
pub use map::Map;
pub use worst::WorstElement;

use crate::align::{Plan, View, Views};
use crate::base::words::number;
use crate::base::{Both, Result, Run};

/// A longer row is read in parts of this many elements.
const LONGEST_RUN: usize = 1 << 16;

/// One tensor alone is shown by its size, and two by their difference.
pub struct Subject<'a> {
    /// The target's as it was recorded, or that of the only run that has one.
    whole: View<'a>,
    /// Cut down to the rows that both runs have.
    pair: Option<Views<'a>>,
    /// The same with a row for each pixel or frame, if it is a picture or a sound.
    by_pixel: Option<Views<'a>>,
}

impl<'a> Subject<'a> {
    pub fn alone(whole: View<'a>) -> Self {
        Self { whole, pair: None, by_pixel: None }
    }

    pub fn of_pair(views: Both<View<'a>>, whole: View<'a>) -> Self {
        Self { whole, pair: Some(Views::whole(views, None)), by_pixel: None }
    }

    pub fn of_entry(plan: &'a Plan, entry: usize) -> Result<Option<Self>> {
        let Some(whole) = Both::from_fn(|run: Run| plan.view(entry, run)).either() else { return Ok(None) };
        let by_pixel = if plan.is_by_pixel(entry) { plan.views_by_row(entry)? } else { None };
        Ok(Some(Self { whole, pair: plan.views(entry)?, by_pixel }))
    }

    /// The target first.
    pub fn views(&self) -> Vec<&View<'a>> {
        self.pair.as_ref().map_or(vec![&self.whole], |pair| pair.runs.as_ref().into_iter().collect())
    }

    fn is_padding(&self, row: usize) -> bool {
        self.pair.as_ref().is_some_and(|pair| pair.is_padding(row))
    }

    fn position_in_whole(&self, position: usize) -> usize {
        self.pair.as_ref().map_or(position, |pair| pair.position_in_whole(position))
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Picture {
    pub histogram: Option<Histogram>,
    pub map: Option<Map>,
    pub worst: Vec<WorstElement>,
    /// The first of the tensors has its elements, so it can be sliced.
    pub has_elements: bool,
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

fn load<'a>(view: &'a View<'_>) -> Result<Option<Loaded<'a>>> {
    Ok(view.elements()?.map(|bytes| Loaded { layout: view.layout(), bytes }))
}

pub fn picture(subject: &Subject<'_>) -> Result<Picture> {
    let views = subject.views();
    if !views.iter().all(|view| view.layout().dtype.is_numeric() && view.layout().elements() > 0) {
        return Ok(Picture::default());
    }
    let of_pixels = subject.by_pixel.as_ref().map(map::of_pixels).transpose()?.flatten();
    let (layout, whole) = (views[0].layout(), subject.whole.layout());
    let lines_up = views.iter().all(|view| view.layout().elements() == layout.elements());
    let Some(loaded) = views.iter().map(|view| load(view)).collect::<Result<Option<Vec<_>>>>()? else {
        let map = of_pixels.or(subject.pair.as_ref().map(map::of_sketches).transpose()?.flatten());
        let has_elements = subject.whole.tensor.content.has_elements();
        return Ok(Picture { map, has_elements, ..Picture::default() });
    };
    let histogram = histogram::of(&loaded);
    if !lines_up {
        return Ok(Picture { histogram, has_elements: true, ..Picture::default() });
    }
    let width = layout.width();
    let mut runs = vec![Vec::new(); loaded.len()];
    let mut grid = map::Grid::new(whole.rows(), whole.width());
    let mut worst = worst::Ranking::default();
    for row in (0..layout.rows()).filter(|&row| !subject.is_padding(row)) {
        for column in (0..width).step_by(LONGEST_RUN) {
            let start = row * width + column;
            for (side, run) in loaded.iter().zip(&mut runs) {
                side.decode(start, LONGEST_RUN.min(width - column), run);
            }
            for (offset, (absolute, relative)) in deviations(&loaded, &runs).enumerate() {
                let position = subject.position_in_whole(start + offset);
                grid.add(position / whole.width(), position % whole.width(), relative);
                worst.add(start + offset, absolute);
            }
        }
    }
    let (map, worst) = (of_pixels.or(Some(grid.finish(whole, false))), worst.finish(subject, &loaded));
    Ok(Picture { histogram, map, worst, has_elements: true })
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
