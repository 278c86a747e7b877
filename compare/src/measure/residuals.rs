//! Adds a sum up again from the target's own terms.
//!
//! A token that is far off already, as after a routing flip, would pass any bound from its terms' errors with a wholly
//! wrong row. But a sum has no weights, so the dump holds all that it takes to compute it.

use probe_core::error::Result;
use serde::{Deserialize, Serialize};

use super::derivation::Derivation;
use super::metrics::{Basis, Metrics};
use super::step::MeasuredStep;
use crate::align::{Plan, View, Views};
use crate::base::tuning::{FAR_OFF_ROW, MOST_ROWS_RECOMPUTED, SUM_RESIDUAL};
use crate::base::{Both, Run};

/// The row of a sum that is furthest from the sum of the target's own terms.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Residual {
    /// Among the step's tokens.
    pub token: u32,
    /// These two are relative to the row's size: how far it is, and how large the terms are together.
    pub error: f32,
    pub terms: f32,
}

/// Some rows of one value, in both runs.
type Rows = Vec<Both<Vec<f64>>>;

pub(super) fn measure(plan: &Plan, step: &mut MeasuredStep) -> Result<()> {
    for pair in 0..step.pairs.len() {
        if let Derivation::SumOf(terms) = &step.pairs[pair].derivation {
            step.pairs[pair].residual = of_sum(plan, step, pair, terms)?;
        }
    }
    Ok(())
}

fn of_sum(plan: &Plan, step: &MeasuredStep, sum: usize, terms: &[u32]) -> Result<Option<Residual>> {
    let Some(metrics) = step.difference(sum).metrics().filter(|it| it.by_row.is_by_token) else { return Ok(None) };
    let far_off = furthest_rows(metrics);
    let has_same_rows = |&term: &u32| {
        let of_term = step.difference(term as usize).metrics();
        let shapes = [sum, term as usize].map(|pair| plan.layout(pair).map(|layout| (layout.rows(), layout.width())));
        shapes[0] == shapes[1] && of_term.is_some_and(|it| it.basis == metrics.basis && it.by_row.is_by_token)
    };
    // A tensor with a row for each head may have had its axes moved.
    let has_one_row_for_each_token = plan.layout(sum).is_some_and(|it| it.rows() == metrics.by_row.errors.len());
    if far_off.is_empty() || !has_one_row_for_each_token || !terms.iter().all(has_same_rows) {
        return Ok(None);
    }
    let pairs = [sum].into_iter().chain(terms.iter().map(|&term| term as usize));
    let values =
        pairs.map(|pair| read_rows(plan, pair, &far_off, metrics.basis)).collect::<Result<Option<Vec<_>>>>()?;
    let Some((sums, terms)) = values.as_ref().and_then(|values| values.split_first()) else { return Ok(None) };
    let of_row = |(index, &token): (usize, &usize)| {
        let norm = |row: &[f64]| row.iter().map(|value| value * value).sum::<f64>().sqrt();
        let left_over = Both::from_fn(|run| {
            let rest = |(column, sum): (usize, &f64)| sum - terms.iter().map(|it| it[index][run][column]).sum::<f64>();
            norm(&sums[index][run].iter().enumerate().map(rest).collect::<Vec<_>>())
        });
        let size = norm(&sums[index].golden);
        let terms: f64 = terms.iter().map(|term| norm(&term[index].target)).sum();
        let residual =
            Residual { token: token as u32, error: (left_over.target / size) as f32, terms: (terms / size) as f32 };
        // Some rows may come from elsewhere, as an image's do among a prompt's embeddings.
        (left_over.golden <= f64::from(SUM_RESIDUAL) * size && residual.error.is_finite()).then_some(residual)
    };
    Ok(far_off.iter().enumerate().filter_map(of_row).max_by(|a, b| a.error.total_cmp(&b.error)))
}

/// For the other rows, the bound from the terms' errors is sharp enough.
fn furthest_rows(metrics: &Metrics) -> Vec<usize> {
    let errors = metrics.by_row.errors.iter().enumerate();
    let errors = errors.filter_map(|(token, row)| Some((token, row.filter(|row| !row.is_sketched)?.error)));
    let mut far_off: Vec<(usize, f32)> = errors.filter(|&(_, error)| error > FAR_OFF_ROW).collect();
    far_off.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    far_off.into_iter().take(MOST_ROWS_RECOMPUTED).map(|(token, _)| token).collect()
}

/// A sketch of a sum is the sum of the sketches, so summaries serve as well as elements do.
fn read_rows(plan: &Plan, pair: usize, rows: &[usize], basis: Basis) -> Result<Option<Rows>> {
    let Some(views) = plan.views(pair)? else { return Ok(None) };
    let Some(rows) = rows_in_views(&views, rows) else { return Ok(None) };
    let read = |run: Run| {
        if basis == Basis::Elements { elements(&views.runs[run], &rows) } else { buckets(&views.runs[run], &rows) }
    };
    let both = Both::from_fn(read).transpose()?.complete();
    Ok(both
        .map(|both| both.target.into_iter().zip(both.golden).map(|(target, golden)| Both { target, golden }).collect()))
}

fn rows_in_views(views: &Views<'_>, rows: &[usize]) -> Option<Vec<usize>> {
    let width = views.whole.width();
    if views.runs.as_ref().any(|view| view.layout().width() != width) {
        return None;
    }
    rows.iter().map(|row| Some(views.position_in_views(row * width)? / width)).collect()
}

fn elements(view: &View<'_>, rows: &[usize]) -> Result<Option<Vec<Vec<f64>>>> {
    Ok(view.elements()?.map(|bytes| rows.iter().map(|&row| view.layout().decoded_row(&bytes, row)).collect()))
}

fn buckets(view: &View<'_>, rows: &[usize]) -> Result<Option<Vec<Vec<f64>>>> {
    let sketch = view.sketch(view.layout().rows())?.filter(|sketch| sketch.groups() == view.layout().rows());
    Ok(sketch
        .map(|sketch| rows.iter().map(|&row| sketch.group(row).1.iter().map(|&sum| sum.into()).collect()).collect()))
}
