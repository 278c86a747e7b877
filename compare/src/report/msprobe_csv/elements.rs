//! msprobe's figures for two tensors. Unlike our own metrics, they count masks and padding, and add an epsilon where
//! the golden value is zero.

use multiversion::multiversion;
use probe_core::dtype::Dtype;

use super::float;
use crate::align::View;
use crate::base::{Both, Result, Run};

const BLOCK: usize = 1024;
const LANES: usize = 8;

pub(super) type Cells = [String; 6];

pub(super) fn in_every_column(word: &str) -> Cells {
    std::array::from_fn(|_| word.to_owned())
}

/// Each figure is kept apart for each lane, so that the loop becomes vector instructions.
#[derive(Default)]
struct Sums {
    product: [f64; LANES],
    /// These three are of squares.
    target: [f64; LANES],
    golden: [f64; LANES],
    difference: [f64; LANES],
    max_absolute: [f64; LANES],
    max_relative: [f64; LANES],
    beyond_1_permille: [f64; LANES],
    beyond_5_permille: [f64; LANES],
}

/// `are_equal` says that the elements are known to be the same, and need not be read again.
pub(super) fn cells(views: Both<&View<'_>>, are_equal: bool) -> Result<Cells> {
    let dtypes = views.map(|view| &view.layout().dtype);
    let count = views.target.layout().elements();
    if count != views.golden.layout().elements() {
        return Ok(in_every_column("shape unmatched"));
    }
    if count == 0 || !dtypes.all(Dtype::is_numeric) {
        return Ok(in_every_column("unsupported"));
    }
    let mut sums = Sums::default();
    if are_equal && views.all(|view| view.tensor.content.has_elements()) {
        return Ok(sums.cells(count));
    }
    let Some(bytes) = views.map(View::elements).transpose()?.complete() else {
        return Ok(in_every_column("unsupported"));
    };
    let is_single = dtypes.golden.is_float() && *dtypes.golden != Dtype::F64;
    let mut blocks = Both::new([0.0; BLOCK], [0.0; BLOCK]);
    for start in (0..count).step_by(BLOCK) {
        let len = BLOCK.min(count - start);
        for run in Run::BOTH {
            dtypes[run].decode(&bytes[run][start * dtypes[run].size()..], &mut blocks[run][..len]);
            blocks[run][len..].fill(0.0);
        }
        if !zero_what_is_not_finite(&mut blocks.target, &mut blocks.golden) {
            return Ok(in_every_column("N/A"));
        }
        sums = add_block(sums, &blocks.target, &blocks.golden, is_single);
    }
    Ok(sums.cells(count))
}

/// Returns false if the runs have their NaNs or their infinities in other places.
#[multiversion(targets("x86_64+avx2"))]
fn zero_what_is_not_finite(target: &mut [f64; BLOCK], golden: &mut [f64; BLOCK]) -> bool {
    if target.iter().zip(&*golden).fold(true, |all, (t, g)| all & (t + g).is_finite()) {
        return true;
    }
    for (t, g) in target.iter_mut().zip(golden) {
        if t.is_nan() != g.is_nan() || t.is_infinite() != g.is_infinite() {
            return false;
        }
        if !t.is_finite() {
            (*t, *g) = (0.0, 0.0);
        }
    }
    true
}

/// msprobe divides in float32 if `is_single`.
#[multiversion(targets("x86_64+avx2"))]
fn add_block(mut sums: Sums, target: &[f64; BLOCK], golden: &[f64; BLOCK], is_single: bool) -> Sums {
    let mut relative = [0.0; BLOCK];
    for ((relative, &t), &g) in relative.iter_mut().zip(target).zip(golden) {
        *relative = if is_single {
            let epsilon = if g == 0.0 { f32::EPSILON } else { 0.0 };
            let (t, g) = (t as f32 + epsilon, g as f32 + epsilon);
            ((t - g) / g).abs().into()
        } else {
            ((t - g) / if g == 0.0 { f64::EPSILON } else { g }).abs()
        };
    }
    let [tight, loose] = [0.001, 0.005].map(|limit: f64| if is_single { f64::from(limit as f32) } else { limit });
    let larger = |a: f64, b: f64| if a > b { a } else { b };
    let pairs = target.as_chunks::<LANES>().0.iter().zip(golden.as_chunks::<LANES>().0);
    for ((t, g), relative) in pairs.zip(relative.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            let (t, g, relative) = (t[lane], g[lane], relative[lane]);
            sums.product[lane] += t * g;
            sums.target[lane] += t * t;
            sums.golden[lane] += g * g;
            sums.difference[lane] += (t - g) * (t - g);
            sums.max_absolute[lane] = larger((t - g).abs(), sums.max_absolute[lane]);
            sums.max_relative[lane] = larger(relative, sums.max_relative[lane]);
            sums.beyond_1_permille[lane] += if relative < tight { 0.0 } else { 1.0 };
            sums.beyond_5_permille[lane] += if relative < loose { 0.0 } else { 1.0 };
        }
    }
    sums
}

impl Sums {
    fn cells(&self, count: usize) -> Cells {
        let total = |lanes: [f64; LANES]| lanes.iter().sum::<f64>();
        let max = |lanes: [f64; LANES]| lanes.into_iter().fold(0.0, f64::max);
        let within = |beyond| (count as f64 - total(beyond)) / count as f64;
        let norms = Both::new(self.target, self.golden).map(|squares| total(squares).sqrt());
        let cosine = match (norms.target <= f64::EPSILON, norms.golden <= f64::EPSILON) {
            (true, true) => 1.0,
            (false, false) => total(self.product) / (norms.target * norms.golden),
            _ => f64::NAN,
        };
        let figures = [
            if cosine > 0.9999 { (cosine * 1e6).round() / 1e6 } else { cosine },
            total(self.difference).sqrt(),
            max(self.max_absolute),
            max(self.max_relative),
            within(self.beyond_1_permille),
            within(self.beyond_5_permille),
        ];
        let mut cells = figures.map(float);
        if count == 1 {
            for column in [0, 1, 4, 5] {
                cells[column] = "unsupported".into();
            }
        }
        cells
    }
}
