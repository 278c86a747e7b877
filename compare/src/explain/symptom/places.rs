//! Errors that lie in some places only, or that move values to other places.

use ndarray::{Array1, Array2, ArrayView1, Axis};

use super::matrix::Pair;
use super::{Kind, Symptom};
use crate::base::words::{self, numbered};

/// A wrong row or channel stands out from the middle one by this factor.
const STANDS_OUT: f64 = 5.0;
/// Finding where a line came from is a search through all the others.
const MOST_SEARCHES: usize = 64;
/// Shorter lines are alike by chance.
const SHORTEST_LINE: usize = 6;

pub fn transposed(pair: &Pair<'_>) -> Option<Symptom> {
    let (rows, width) = pair.golden.dim();
    let guess = Array2::from_shape_vec((rows, width), pair.golden.t().iter().copied().collect()).ok()?;
    Symptom::new(Kind::Transposed, "the same values, transposed")
        .filter(|_| pair.error() > 0.3 && pair.is_explained_by(&guess))
}

/// For each row (axis 0) or channel of the target, the golden one that it is.
fn sources(pair: &Pair<'_>, axis: usize) -> Option<Vec<usize>> {
    let scale = pair.weights.sqrt().insert_axis(Axis(1));
    let [target, golden] = [&pair.target, &pair.golden]
        .map(|values| if axis == 0 { values.clone() } else { (values * &scale).reversed_axes() });
    let apart = |a: ArrayView1<'_, f64>, b: ArrayView1<'_, f64>| {
        a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>() / b.dot(&b)
    };
    let count = if target.ncols() >= SHORTEST_LINE { target.nrows() } else { return None };
    let (mut sources, mut searches) = (Vec::<usize>::new(), 0);
    for line in 0..count {
        let distance = |source: usize| apart(target.row(line), golden.row(source));
        let next = sources.last().map_or(line, |last| (last + 1) % count);
        sources.push(
            match [line, next]
                .into_iter()
                .min_by(|&a, &b| distance(a).total_cmp(&distance(b)))
                .filter(|&source| distance(source) < 0.04)
            {
                Some(source) => source,
                None if searches == MOST_SEARCHES => return None,
                None => {
                    searches += 1;
                    (0..count).min_by(|&a, &b| distance(a).total_cmp(&distance(b)))?
                }
            },
        );
    }
    let is_sure = sources.iter().enumerate().any(|(line, &source)| line != source)
        && pair.is_explained_by(&pair.golden.select(Axis(axis), &sources));
    is_sure.then_some(sources)
}

/// Rows go by their coordinates, as everywhere else.
fn named(pair: &Pair<'_>, axis: usize, lines: &[usize]) -> String {
    match axis {
        0 => words::rows(pair.whole, &lines.iter().map(|&line| pair.row_numbers[line]).collect::<Vec<_>>()),
        _ => numbered("channel", &lines.iter().map(|&line| line as u64).collect::<Vec<_>>()),
    }
}

fn moved(pair: &Pair<'_>, axis: usize, noun: &str) -> Option<Symptom> {
    let sources = sources(pair, axis)?;
    let count = sources.len();
    let changed: Vec<usize> = (0..count).filter(|&line| sources[line] != line).collect();
    let lines = named(pair, axis, &changed);
    let shift = (count / 2 + count - sources[count / 2]) % count;
    let strays = (0..count).filter(|&line| (sources[line] + shift) % count != line).count();
    let mut sorted = sources.clone();
    sorted.sort_unstable();
    if shift != 0 && count > 2 && strays <= 1 {
        let (by, way) = if 2 * shift <= count { (shift, "later") } else { (count - shift, "earlier") };
        Symptom::new(Kind::Shifted, format!("the same values, {} {way}", crate::base::words::counted(by, noun)))
    } else if sorted.into_iter().eq(0..count) {
        Symptom::new(Kind::Permuted, format!("the same values in another order: {lines} have changed places"))
    } else if let [line] = changed[..] {
        Symptom::new(
            Kind::Stale,
            format!("{lines} holds what belongs in {}, and the rest is right", named(pair, axis, &[sources[line]])),
        )
    } else {
        Symptom::new(Kind::Stale, format!("{lines} hold what belongs in other {noun}s"))
    }
}

pub fn moved_rows(pair: &Pair<'_>) -> Option<Symptom> {
    moved(pair, 0, "row")
}

pub fn moved_channels(pair: &Pair<'_>) -> Option<Symptom> {
    moved(pair, 1, "channel")
}

fn only_in(pair: &Pair<'_>, axis: usize, kind: Kind) -> Option<Symptom> {
    let squares: Array1<f64> = pair.squares(pair.target.view(), pair.golden.view()).sum_axis(Axis(1 - axis));
    let sizes = pair.squares(pair.golden.view(), Array2::zeros(pair.golden.dim()).view()).sum_axis(Axis(1 - axis));
    // Against its own size too: a large channel has a large error whatever the fault.
    let errors = (&squares / &sizes.mapv(|size| size.max(sizes.mean().unwrap_or(0.0)))).sqrt();
    let mut sorted = errors.to_vec();
    sorted.sort_by(f64::total_cmp);
    let middle = sorted[(sorted.len() - 1) / 2];
    // Most rows may be exact, and then any rounding in the others stands out.
    let least = (STANDS_OUT * middle).max(if axis == 0 { pair.explained } else { 0.0 });
    let wrong: Vec<usize> = (0..errors.len()).filter(|&line| errors[line] > least).collect();
    // A few wrong lines have a gap below them, where the tail of a spread has none.
    let (least_wrong, most_right) = (*sorted.get(sorted.len() - wrong.len())?, sorted[sorted.len() - wrong.len() - 1]);
    let rest: f64 = (0..errors.len()).filter(|line| wrong.binary_search(line).is_err()).map(|line| squares[line]).sum();
    if least_wrong < 2.0 * most_right || !pair.is_little((rest / pair.rows.len() as f64).sqrt()) {
        return None;
    }
    let is_tail = wrong[0] + wrong.len() == errors.len();
    let lines = named(pair, axis, &wrong) + if is_tail { ", the tail," } else { "" };
    let verb = if wrong.len() == 1 { "is" } else { "are" };
    match pair.target.select(Axis(axis), &wrong).iter().all(|&value| value == 0.0) {
        true => Symptom::new(Kind::Zeros, format!("{lines} {verb} all zeros, and the rest is right")),
        false => Symptom::new(kind, format!("only {lines} {verb} wrong")),
    }
}

pub fn some_rows(pair: &Pair<'_>) -> Option<Symptom> {
    only_in(pair, 0, Kind::Rows)
}

pub fn some_channels(pair: &Pair<'_>) -> Option<Symptom> {
    only_in(pair, 1, Kind::Channels).filter(|_| pair.rows.len() >= 4)
}
