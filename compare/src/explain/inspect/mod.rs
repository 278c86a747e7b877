//! A close look at one tensor, or at a pair: what a person would plot.

mod histogram;
mod map;
pub mod slice;
mod statistics;
mod worst;

use probe_core::dump::Bytes;
use probe_core::value::{Content, Layout};
use serde::Serialize;

pub use histogram::Histogram;
pub use map::Map;
pub use statistics::compared_statistics;
pub use worst::WorstElement;

use crate::align::{Plan, View, Views};
use crate::base::words;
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
    /// For each row of `whole`.
    padding: Option<Vec<bool>>,
}

impl<'a> Subject<'a> {
    pub fn alone(whole: View<'a>) -> Self {
        Self { whole, pair: None, by_pixel: None, padding: None }
    }

    pub fn of_pair(views: Both<View<'a>>, whole: View<'a>) -> Self {
        Self { whole, pair: Some(Views::whole(views, None)), by_pixel: None, padding: None }
    }

    pub fn of_entry(plan: &'a Plan, entry: usize) -> Result<Option<Self>> {
        let Some(whole) = Both::from_fn(|run: Run| plan.view(entry, run)).either() else { return Ok(None) };
        let by_pixel = if plan.is_by_pixel(entry) { plan.views_by_row(entry)? } else { None };
        Ok(Some(Self { whole, pair: plan.views(entry)?, by_pixel, padding: plan.padding(entry) }))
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
    /// One of the tensors has elements, so it can be sliced.
    pub has_elements: bool,
    /// A sentence on the elements that are not there.
    pub lack: Option<String>,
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
        let value = match dtype.complex_part() {
            Some(part) => {
                let [real, imaginary] =
                    [0, 1].map(|half| words::in_full(part, part.float_at(bytes, 2 * position + half)));
                format!("{real}{}{imaginary}j", if imaginary.starts_with('-') { "" } else { "+" })
            }
            None if dtype.is_float() => words::in_full(dtype, dtype.float_at(bytes, position)),
            None if dtype.is_numeric() => dtype.integer_at(bytes, position).to_string(),
            None => bits.clone(),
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
    let mut picture = drawn(subject)?;
    if let Some((map, padding)) = picture.map.as_mut().filter(|map| !map.is_by_pixel).zip(subject.padding.as_ref()) {
        map.mark_padding(padding);
    }
    let have_elements =
        subject.views().into_iter().map(|view| Ok(view.elements()?.is_some())).collect::<Result<Vec<_>>>()?;
    let is_lost = |(view, &has_elements): (&View<'_>, &bool)| {
        !has_elements && (view.tensor.gap || view.tensor.content.has_elements())
    };
    let are_lost = subject.views().into_iter().zip(&have_elements).any(is_lost);
    let lacking = match have_elements[..] {
        [false, true] => Some("The target has only a summary of this tensor"),
        [true, false] => Some("The golden run has only a summary of this tensor"),
        [false] | [false, false] => Some("This tensor's elements are not in the dump"),
        _ => None,
    };
    picture.has_elements = have_elements.contains(&true);
    picture.lack = match subject.whole.tensor.content {
        Content::Thinned { .. } => {
            Some("Only some rows of this long prompt were kept whole. `--rows all` keeps every one.".into())
        }
        _ if are_lost => Some("This tensor's elements were asked for, and have been lost.".into()),
        _ => lacking.map(|lack| format!("{lack}. Record with task=\"tensor\" for histograms and the worst elements.")),
    };
    Ok(picture)
}

fn drawn(subject: &Subject<'_>) -> Result<Picture> {
    let views = subject.views();
    if !views.iter().all(|view| view.layout().dtype.is_numeric() && view.layout().elements() > 0) {
        return Ok(Picture::default());
    }
    let of_pixels = subject.by_pixel.as_ref().map(map::of_pixels).transpose()?.flatten();
    let (layout, whole) = (views[0].layout(), subject.whole.layout());
    let lines_up = views.iter().all(|view| view.layout().elements() == layout.elements());
    let Some(loaded) = views.iter().map(|view| load(view)).collect::<Result<Option<Vec<_>>>>()? else {
        let map = of_pixels.or(subject.pair.as_ref().map(map::of_sketches).transpose()?.flatten());
        return Ok(Picture { map, ..Picture::default() });
    };
    let histogram = histogram::of(&loaded);
    if !lines_up {
        return Ok(Picture { histogram, ..Picture::default() });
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
    Ok(Picture { histogram, map, worst, ..Picture::default() })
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
