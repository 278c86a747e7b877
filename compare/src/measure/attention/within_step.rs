//! Computes attention again whose rows are no tokens, as in a picture or a sound. All its keys lie in its own step.

use std::collections::BTreeMap;
use std::ops::Range;

use ndarray::Array2;
use probe_core::dump::Bytes;
use probe_core::error::Result;
use probe_core::value::Layout;

use super::fit::{self, Misfit};
use super::kernel::{Form, Operands, Query};
use super::noise::Roundings;
use super::{AttentionResult, RecomputedRow};
use crate::align::{Plan, Views};
use crate::base::precision::Precision;
use crate::base::tuning::{FORM_FAILS, FORM_FITS, MOST_ROWS_RECOMPUTED};
use crate::base::{Both, Run};
use crate::measure::metrics::Metrics;
use crate::semantics::fused::HEAD_WIDTHS;

const NARROWEST_HEAD: usize = 4;
/// Which of three values are q, k and v. The usual order comes first.
const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [1, 2, 0], [2, 0, 1], [0, 2, 1], [1, 0, 2], [2, 1, 0]];

/// Some columns of a tensor of `[samples, length, width]`, in both runs.
#[derive(Clone)]
struct Columns<'a> {
    layouts: Both<&'a Layout>,
    bytes: Both<&'a Bytes<'a>>,
    columns: Range<usize>,
}

impl Columns<'_> {
    fn length(&self) -> usize {
        self.layouts.target.shape[1]
    }

    fn read(&self, run: Run, rows: impl ExactSizeIterator<Item = usize>) -> Array2<f32> {
        let Layout { dtype, shape, .. } = self.layouts[run];
        let mut matrix = Array2::zeros((rows.len(), self.columns.len()));
        for (row, mut numbers) in rows.zip(matrix.rows_mut()) {
            let from = &self.bytes[run][(row * shape[2] + self.columns.start) * dtype.size()..];
            dtype.decode_f32(from, numbers.as_slice_mut().expect("a new matrix is in the standard layout"));
        }
        matrix
    }
}

/// For some rows of one sample, with a single head.
fn operands([q, k, v]: [&Columns<'_>; 3], result: &Columns<'_>, run: Run, rows: &[usize]) -> Operands {
    let (sample, keys) = (rows[0] / result.length(), k.length());
    let [k, v] = [k, v].map(|it| it.read(run, sample * keys..(sample + 1) * keys));
    // Without a mask, a query's position does not matter.
    let queries = vec![Query { position: 0, keys }; rows.len()];
    let [q, result] = [q, result].map(|it| it.read(run, rows.iter().copied()));
    Operands { q, q_steps: None, k, v, gates: None, result, heads: 1, kv_heads: 1, queries }
}

fn misfits(operands: &mut Operands, heads: usize, roundings: Roundings) -> Vec<Option<Misfit>> {
    (operands.heads, operands.kv_heads) = (heads, heads);
    let form = Form::standard(operands.q.ncols() / heads, false);
    fit::misfits(operands, &operands.attend(&form, Some(roundings)), roundings)
}

/// The q, k and v, and the number of heads, that give the golden result most closely.
fn learn<'a, 'b>(
    values: &'a [Columns<'b>; 3],
    result: &Columns<'_>,
    roundings: Roundings,
) -> Option<([&'a Columns<'b>; 3], usize)> {
    let width = result.columns.len();
    let head_widths = HEAD_WIDTHS.into_iter().chain((NARROWEST_HEAD..=width).filter(|it| !HEAD_WIDTHS.contains(it)));
    let head_counts: Vec<usize> = head_widths.filter(|&it| width.is_multiple_of(it)).map(|it| width / it).collect();
    let orders = ORDERS.into_iter().map(|order| order.map(|index| &values[index]));
    orders.filter(|[q, k, v]| q.length() == result.length() && k.length() == v.length()).find_map(|qkv| {
        let mut operands = operands(qkv, result, Run::Golden, &[0, result.length() / 2]);
        let worst_ratio = |&heads: &usize| {
            let ratios =
                misfits(&mut operands, heads, roundings).into_iter().map(|it| it.map_or(f32::MAX, |it| it.ratio));
            (ratios.fold(0.0, f32::max), heads)
        };
        // Where the scores are small, any number of heads fits within rounding.
        let (ratio, heads) = head_counts.iter().map(worst_ratio).min_by(|(a, _), (b, _)| a.total_cmp(b))?;
        (ratio <= FORM_FITS).then_some((qkv, heads))
    })
}

/// The rows that are furthest from the golden run's, and as many that are spread evenly. Each has its distance.
/// With them comes the largest distance of the others.
fn chosen_rows(metrics: &Metrics) -> (BTreeMap<usize, f32>, f32) {
    let mut rows: Vec<(usize, f32)> = metrics.by_row.present().map(|row| (row.row as usize, row.error)).collect();
    let stride = rows.len().div_ceil(MOST_ROWS_RECOMPUTED / 2).max(1);
    let mut chosen: BTreeMap<usize, f32> = rows.iter().copied().step_by(stride).collect();
    rows.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    chosen.extend(rows.iter().copied().take(MOST_ROWS_RECOMPUTED / 2));
    let left_out = rows.iter().find(|(row, _)| !chosen.contains_key(row)).map_or(0.0, |&(_, distance)| distance);
    (chosen, left_out)
}

/// Leaves the result as it is unless the plain form of attention gives the golden run's. `operands` are entries of the plan.
pub(super) fn recompute(
    plan: &Plan,
    operands_at: &[usize],
    metrics: &Metrics,
    found: &mut AttentionResult,
) -> Result<()> {
    let entries = operands_at[operands_at.len().saturating_sub(3)..].iter().chain([&found.pair]);
    let views = entries.map(|&entry| plan.views(entry)).collect::<Result<Option<Vec<Views<'_>>>>>()?;
    let is_usable = |views: &Views<'_>| {
        let layouts = views.runs.as_ref().map(|view| view.layout());
        views.is_whole()
            && layouts.all(|it| it.shape.len() == 3 && it.dtype.fits_f32() && it.shape == views.whole.shape)
    };
    let Some(views) = views.filter(|views| views.iter().all(is_usable)) else { return Ok(()) };
    let Some(bytes) = views.iter().map(Views::elements).collect::<Result<Option<Vec<_>>>>()? else { return Ok(()) };
    let mut values: Vec<Columns<'_>> = (views.iter().zip(&bytes))
        .map(|(views, bytes)| Columns {
            layouts: views.runs.as_ref().map(|view| view.layout()),
            bytes: bytes.as_ref(),
            columns: 0..views.whole.width(),
        })
        .collect();
    let layouts = values.iter().flat_map(|value| value.layouts);
    let floats = layouts.filter_map(|it| Precision::of_float(&it.dtype)).fold(Precision::Fp32, Precision::max);
    let roundings = Roundings { floats, cache: None };
    let result = values.pop().expect("the result comes last");
    let width = result.columns.len();
    if let Some(fused) = values.pop_if(|last| last.columns.len() == 3 * width) {
        values = (0..3).map(|part| Columns { columns: part * width..(part + 1) * width, ..fused.clone() }).collect();
    }
    let fits =
        |it: &Columns<'_>| it.columns.len() == width && it.layouts.target.shape[0] == result.layouts.target.shape[0];
    let values = <[Columns<'_>; 3]>::try_from(values).ok().filter(|values| values.iter().all(fits));
    let Some((qkv, heads)) = values.as_ref().and_then(|values| learn(values, &result, roundings)) else {
        return Ok(());
    };

    let (distances, left_out) = chosen_rows(metrics);
    let (chosen, mut rows) = (Vec::from_iter(distances.keys().copied()), Vec::new());
    for of_sample in chosen.chunk_by(|a, b| a / result.length() == b / result.length()) {
        let Both { target, golden } =
            Both::from_fn(|run| misfits(&mut operands(qkv, &result, run, of_sample), heads, roundings));
        for ((&index, target), golden) in of_sample.iter().zip(target).zip(golden) {
            // Another sample may have a mask.
            let Some((target, golden)) = target.zip(golden).filter(|(_, golden)| golden.ratio <= FORM_FAILS) else {
                return Ok(());
            };
            rows.push(RecomputedRow { index, misfit: target.at_most(distances[&index]).beyond(golden) });
        }
    }
    *found = AttentionResult {
        rows,
        obstacle: None,
        left_out,
        heads,
        precision: floats,
        is_within_step: true,
        ..found.clone()
    };
    Ok(())
}
