//! Two tensors as rows of numbers, and how much of their difference a guess leaves over.

use ndarray::{Array1, Array2, ArrayView2, Axis};
use probe_core::dtype::Dtype;
use probe_core::value::Layout;

use crate::align::Views;
use crate::base::Both;
use crate::measure::pictures::Picture;

/// Both tensors are held as float64.
pub const MOST_ELEMENTS: usize = 1 << 25;
/// A guess must take away all but this share of the error.
const LEFT_OVER: f64 = 1.0 / 3.0;

pub struct Pair<'a> {
    pub target_dtype: &'a Dtype,
    pub target_bytes: &'a [u8],
    /// The rows of the views that these matrices have, and their numbers in the target's whole tensor.
    pub rows: Vec<usize>,
    pub row_numbers: Vec<usize>,
    pub target: Array2<f64>,
    pub golden: Array2<f64>,
    /// One over each golden row's squared norm, so that one huge token cannot decide everything.
    pub weights: Array1<f64>,
    /// If the rows are pixels. They then all have one weight, since a dark pixel says no more than a bright one.
    pub picture: Option<Picture>,
    /// That the target ran on.
    pub ranks: u32,
    /// The error of a row that rounding would explain.
    pub explained: f64,
    /// Of the target's whole tensor.
    pub whole: &'a Layout,
    error: f64,
}

impl<'a> Pair<'a> {
    /// `None` if there is too little to go by, or a value is not finite.
    pub fn new(
        views: &'a Views<'_>,
        bytes: Both<&'a [u8]>,
        picture: Option<Picture>,
        ranks: u32,
        explained: f64,
    ) -> Option<Self> {
        let layout = views.runs.target.layout();
        let count = picture.as_ref().map_or(layout.rows(), |picture| picture.grid.iter().product());
        let width = layout.elements().checked_div(count)?;
        let rows: Vec<usize> = (0..count).filter(|&row| picture.is_some() || !views.is_padding(row)).collect();
        let matrices = Both::from_fn(|run| {
            let mut values = vec![0.0; count * width];
            views.runs[run].layout().dtype.decode(bytes[run], &mut values);
            Array2::from_shape_vec((count, width), values).map(|all| all.select(Axis(0), &rows)).ok()
        });
        let Both { target, golden } =
            matrices.complete().filter(|it| it.golden.len() >= 32 && it.golden.iter().all(|x| x.abs() < 1e30))?;
        let row_numbers = rows.iter().map(|&row| views.row_in_whole(row)).collect();
        let mut squares = golden.map_axis(Axis(1), |row| row.dot(&row));
        if picture.is_some() {
            squares = Array1::from_elem(squares.len(), squares.mean()?);
        }
        let weights = squares.mapv(|square| if square > 0.0 { square.recip() } else { 0.0 });
        let mut pair = Self {
            target_dtype: &layout.dtype,
            target_bytes: bytes.target,
            rows,
            row_numbers,
            target,
            golden,
            weights,
            picture,
            ranks,
            explained,
            whole: &views.whole,
            error: 0.0,
        };
        pair.error = pair.distance(pair.target.view(), pair.golden.view());
        (pair.error > 0.0 && pair.error.is_finite()).then_some(pair)
    }

    /// The squared differences, each row against its size.
    pub fn squares(&self, a: ArrayView2<'_, f64>, b: ArrayView2<'_, f64>) -> Array2<f64> {
        (&a - &b).pow2() * self.weights.view().insert_axis(Axis(1))
    }

    pub fn distance(&self, a: ArrayView2<'_, f64>, b: ArrayView2<'_, f64>) -> f64 {
        (self.squares(a, b).sum() / self.rows.len() as f64).sqrt()
    }

    pub fn is_explained_by(&self, guess: &Array2<f64>) -> bool {
        self.is_little(self.distance(self.target.view(), guess.view()))
    }

    pub fn is_little(&self, left_over: f64) -> bool {
        left_over <= LEFT_OVER * self.error.min(1.0)
    }

    pub fn error(&self) -> f64 {
        self.error
    }
}
