//! Two tensors as rows of numbers, and how much of their difference a guess leaves over.

use ndarray::{Array1, Array2, ArrayView2, Axis};
use probe_core::value::Layout;

/// Both tensors are held as float64.
pub const MOST_ELEMENTS: usize = 1 << 25;
/// A guess must take away all but this share of the error.
const LEFT_OVER: f64 = 1.0 / 3.0;

pub struct Pair<'a> {
    pub layouts: [&'a Layout; 2],
    pub target_bytes: &'a [u8],
    /// The rows of the tensors that these matrices have.
    pub rows: Vec<usize>,
    pub target: Array2<f64>,
    pub golden: Array2<f64>,
    /// One over each golden row's squared norm, so that one huge token cannot decide everything.
    pub weights: Array1<f64>,
    error: f64,
}

impl<'a> Pair<'a> {
    /// `None` if there is too little to go by, or a value is not finite.
    pub fn new(layouts: [&'a Layout; 2], bytes: [&'a [u8]; 2], left_out: Option<&[bool]>) -> Option<Self> {
        let (count, width) = (layouts[0].rows(), layouts[0].width());
        let rows: Vec<usize> = (0..count).filter(|&row| !left_out.is_some_and(|left_out| left_out[row])).collect();
        let [target, golden] = [0, 1].map(|side| {
            let mut values = vec![0.0; count * width];
            layouts[side].dtype.decode(bytes[side], &mut values);
            Array2::from_shape_vec((count, width), values).map(|all| all.select(Axis(0), &rows)).ok()
        });
        let (target, golden) =
            target.zip(golden).filter(|(_, golden)| golden.len() >= 32 && golden.iter().all(|x| x.abs() < 1e30))?;
        let squares = golden.map_axis(Axis(1), |row| row.dot(&row));
        let weights = squares.mapv(|square| if square > 0.0 { square.recip() } else { 0.0 });
        let mut pair = Self { layouts, target_bytes: bytes[0], rows, target, golden, weights, error: 0.0 };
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
