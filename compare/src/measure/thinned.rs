//! Adds the rows that were only sketched to the measurements of those that were kept whole.

use probe_core::error::Result;
use serde::{Deserialize, Serialize};

use super::metrics::{Basis, Metrics, relative};
use super::rows::{RowError, RowSums};
use super::sketches;
use crate::align::{Plan, SketchedRows};
use crate::base::tuning::SKETCHED_ROW_LUCK;
use crate::base::{Both, Run};
use crate::semantics::axes::TokenAxis;
use crate::semantics::runs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OtherRows {
    Sketched,
    /// Sketches cannot follow its recipe, and the values after it show those rows.
    SeenLater,
    /// The other run has no sketch of this kind, or is a replay that could not be given them.
    Unseen,
}

pub(super) fn measure(plan: &Plan, entry: usize, axis: Option<TokenAxis>, metrics: &mut Metrics) -> Result<()> {
    let Some(layout) = plan.layout(entry).filter(|_| plan.has_sketched_rows(entry)) else { return Ok(()) };
    let hashes = Both::from_fn(|run| plan.tensor(entry, run)?.hash).complete();
    if hashes.is_some_and(|hashes| hashes.are_equal()) && metrics.is_identical() {
        return Ok(());
    }
    metrics.has_same_bytes = false;
    let (Some(axis), Basis::Elements, false) = (axis, metrics.basis, runs::is_rank_of_a_replay(&plan.ranks.golden))
    else {
        metrics.other_rows = Some(OtherRows::Unseen);
        return Ok(());
    };
    let Some(sketched) = plan.sketched_rows(entry)? else {
        metrics.other_rows = Some(OtherRows::SeenLater);
        return Ok(());
    };
    metrics.other_rows = Some(OtherRows::Sketched);
    if !metrics.by_row.is_by_token {
        metrics.by_row.errors = vec![None; axis.tokens()];
        metrics.by_row.is_by_token = true;
    }
    let (mut total, worst_whole_row) = (RowSums::default(), metrics.signals.worst_row);
    for (token, TokenSums { start, elements, sums }) in by_token(sketched, axis) {
        let row = (start / layout.width()) as u32;
        let are_finite = sums.as_ref().map(|sums| sums.iter().all(|sum| sum.is_finite()));
        if !are_finite.all(|is_finite| is_finite) {
            note_non_finite(plan, entry, start, are_finite, metrics);
            continue;
        }
        let own = RowSums { start, elements, ..sketches::sums_of_buckets(sums.as_ref().map(Vec::as_slice)) };
        if own.is_empty() {
            continue;
        }
        total.add(&own);
        let error = RowError { is_sketched: true, ..own.as_error(row) };
        if error.error > metrics.signals.worst_row {
            metrics.is_worst_element_unknown |= error.error > SKETCHED_ROW_LUCK * worst_whole_row;
            (metrics.signals.worst_row, metrics.worst_row) = (error.error, row);
        }
        metrics.by_row.errors[token] = Some(error);
    }
    metrics.relative_l2 = metrics.relative_l2.max(relative(total.difference, total.golden.max(total.difference)));
    Ok(())
}

#[derive(Clone, Default)]
struct TokenSums {
    start: usize,
    elements: usize,
    sums: Both<Vec<f32>>,
}

/// A token may have a row for each head.
fn by_token(SketchedRows { width, rows }: SketchedRows, axis: TokenAxis) -> impl Iterator<Item = (usize, TokenSums)> {
    let mut tokens = vec![TokenSums::default(); axis.tokens()];
    for (row, sums) in rows {
        let token = &mut tokens[axis.token_at(row * width)];
        if token.elements == 0 {
            *token = TokenSums { start: row * width, elements: width, sums };
        } else {
            token.elements += width;
            Run::BOTH.into_iter().for_each(|run| token.sums[run].extend(&sums[run]));
        }
    }
    tokens.into_iter().enumerate().filter(|(_, token)| token.elements > 0)
}

/// A tensor that holds NaN or infinity is never thinned, so the other run's row has none.
fn note_non_finite(plan: &Plan, entry: usize, start: usize, are_finite: Both<bool>, metrics: &mut Metrics) {
    if let Some(elements) = metrics.elements.as_mut().filter(|_| metrics.special_mismatches == 0) {
        elements.worst.position = start as u64;
        metrics.is_worst_element_unknown = true;
    }
    metrics.special_mismatches += 1;
    for run in Run::BOTH.into_iter().filter(|&run| !are_finite[run]) {
        let counted = plan.tensor(entry, run).and_then(|tensor| tensor.stats).map(|stats| stats.non_finite());
        metrics.non_finite[run] = counted.unwrap_or(metrics.non_finite[run] + 1);
    }
}
