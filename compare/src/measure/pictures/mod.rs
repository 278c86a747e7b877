//! What is measured of a tensor whose rows are pixels or frames.

pub mod words;

use probe_core::error::Result;
use probe_core::summary::ACTIVATION_GROUPS;
use probe_core::value::{Layout, Shape};
use serde::{Deserialize, Serialize};

use super::metrics::relative;
use crate::align::{View, Views};
use crate::base::Both;

const NEIGHBOURS_SAMPLED: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Picture {
    /// The samples, and then each axis of space or time.
    pub grid: Shape,
    /// A summary has added several pixels up in each row.
    pub is_folded: bool,
    /// How far a golden pixel is from the next, against their size. It is 1 for noise, and `None` for a lone pixel.
    pub roughness: Option<f32>,
}

/// A part of a picture, in which a kernel's fault may lie alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Region {
    Sample(u32),
    /// The first or the last pixels along an axis of the grid.
    Border {
        axis: u8,
        is_last: bool,
    },
}

impl Picture {
    /// The views have their channels last.
    pub(super) fn of(views: &Views<'_>, golden_elements: Option<&[u8]>) -> Result<Self> {
        let groups = View::common_groups(views.runs.as_ref());
        let golden = &views.runs.golden;
        let layout = golden.layout();
        let roughness = match golden_elements {
            Some(bytes) => roughness(layout, layout.rows(), |row| layout.decoded_row(bytes, row)),
            None => golden.sketch(ACTIVATION_GROUPS)?.and_then(|sketch| {
                roughness(layout, sketch.groups(), |row| sketch.group(row).1.iter().map(|&sum| sum.into()).collect())
            }),
        };
        let is_folded = groups.is_some_and(|groups| groups < layout.rows());
        Ok(Self { is_folded, roughness, ..Self::of_layout(&views.whole) })
    }

    /// For a layout with its channels last.
    pub fn of_layout(layout: &Layout) -> Self {
        Self { grid: Shape::from_slice(&layout.shape[..layout.shape.len() - 1]), is_folded: false, roughness: None }
    }

    /// The region that a box is, if any. The box has a first and a last place along each axis.
    pub fn region_that_is(&self, spans: &[(usize, usize)]) -> Option<Region> {
        let mut narrowed = spans.iter().enumerate().filter(|&(axis, span)| *span != (0, self.grid[axis] - 1));
        let (axis, &(first, last)) = narrowed.next().filter(|_| narrowed.next().is_none())?;
        let is_border = axis > 0 && first == last && (first == 0 || first + 1 == self.grid[axis]);
        is_border.then_some(Region::Border { axis: axis as u8, is_last: first > 0 })
    }

    /// The sample and the place of the pixel in this row.
    pub fn coordinates(&self, mut row: usize) -> Shape {
        let mut coordinates = self.grid.clone();
        for size in coordinates.iter_mut().rev() {
            (*size, row) = (row % *size, row / *size);
        }
        coordinates
    }

    /// Those that the pixel in this row lies in, and that are not the whole picture.
    pub fn regions_of(&self, row: usize) -> impl Iterator<Item = Region> + '_ {
        let places = self.coordinates(row).into_iter().zip(&self.grid).enumerate();
        places.filter(|(_, (_, size))| **size > 1).filter_map(|(axis, (place, &size))| match axis {
            0 => Some(Region::Sample(place as u32)),
            _ => (place == 0 || place + 1 == size).then_some(Region::Border { axis: axis as u8, is_last: place > 0 }),
        })
    }

    /// Where an element of the tensor with its channels last lies in the tensor as it was recorded.
    pub fn recorded_position(&self, position: usize, channels: usize) -> usize {
        let (row, pixels) = (position / channels, self.grid[1..].iter().product::<usize>());
        (row / pixels * channels + position % channels) * pixels + row % pixels
    }
}

fn roughness(layout: &Layout, rows: usize, read_row: impl Fn(usize) -> Vec<f64>) -> Option<f32> {
    let line = layout.shape[layout.shape.len() - 2];
    // The stride is odd, so that it does not keep to one column.
    let with_a_neighbour = (1..rows).step_by((rows / NEIGHBOURS_SAMPLED) | 1).filter(|row| row % line != 0);
    let (mut apart, mut sizes) = (0.0, 0.0);
    for row in with_a_neighbour {
        for (before, own) in read_row(row - 1).into_iter().zip(read_row(row)) {
            apart += (own - before).powi(2);
            sizes += own * own + before * before;
        }
    }
    Some((apart / sizes).sqrt() as f32).filter(|roughness| roughness.is_normal())
}

/// Each pixel's error, against the larger of its own size and the average pixel's. It is NaN where a number is not finite.
/// `None` if a summary cannot tell the pixels apart.
pub fn errors_by_pixel(views: &Views<'_>) -> Result<Option<Vec<f64>>> {
    let runs = views.runs.as_ref();
    let rows = runs.target.layout().rows();
    let squares = |Both { target, golden }: Both<Vec<f64>>| {
        let apart = target.iter().zip(&golden).map(|(t, g)| if t == g { 0.0 } else { (t - g).powi(2) });
        (apart.sum::<f64>(), golden.iter().map(|g| g * g).filter(|square| square.is_finite()).sum::<f64>())
    };
    let sums: Vec<(f64, f64)> = if let Some(bytes) = views.elements()? {
        (0..rows).map(|row| squares(Both::from_fn(|run| runs[run].layout().decoded_row(&bytes[run], row)))).collect()
    } else {
        let sketches = runs.map(|view| view.sketch(ACTIVATION_GROUPS)).transpose()?.complete();
        let Some(sketches) = sketches.filter(|both| both.as_ref().all(|it| it.groups() == rows)) else {
            return Ok(None);
        };
        let buckets = |row| sketches.as_ref().map(|it| it.group(row).1.iter().map(|&sum| sum.into()).collect());
        (0..rows).map(|row| squares(buckets(row))).collect()
    };
    let average = sums.iter().map(|(_, size)| size).sum::<f64>() / rows as f64;
    let error = |(apart, size): (f64, f64)| {
        if apart.is_finite() { relative(apart, size.max(average)).min(1e6) } else { f64::NAN }
    };
    Ok(Some(sums.into_iter().map(error).collect()))
}
