//! Computes attention again for rows that were only sketched. Their queries come from a rough copy, and their results
//! are known by the sum of each block of channels.

use std::ops::Range;

use ndarray::Array2;
use probe_core::error::Result;
use probe_core::thinned::{BLOCK, signed_sum, variance_of_storing};

use super::fit::Misfit;
use super::kernel::{Operands, Query, Recomputed};
use super::lanes::{dot, part_of_row};
use super::noise::Roundings;
use super::stored::Reader;
use super::wiring::{Piece, Wiring};
use crate::semantics::tokens::Row;

pub struct BlockSum {
    channels: Range<usize>,
    sum: f32,
}

impl BlockSum {
    pub fn of_channels(channels: Range<usize>, sums: impl IntoIterator<Item = f32>) -> impl Iterator<Item = Self> {
        let starts = channels.clone().step_by(BLOCK);
        starts.zip(sums).map(move |(start, sum)| Self { channels: start..channels.end.min(start + BLOCK), sum })
    }
}

/// For each query, the sketch of what the run itself made.
pub struct SketchedResults(Vec<Vec<BlockSum>>);

/// `context` has the row for each position. `None` if the dump lacks a tensor, or a rough copy of q.
pub fn read(
    wiring: &Wiring,
    reader: &mut Reader<'_>,
    context: &[Row],
    queries: &[Query],
) -> Result<Option<(Operands, SketchedResults)>> {
    let (heads, source) = (wiring.heads(), wiring.result.source);
    if wiring.result != Piece::whole(source, heads) {
        return Ok(None);
    }
    let (mut elements, mut results) = (Vec::new(), Vec::new());
    for row in queries.iter().map(|query| context[query.position]) {
        let (Some(q), Some(sums)) = (reader.rough_heads(&wiring.q, row)?, reader.block_sums(source, row)?) else {
            return Ok(None);
        };
        elements.extend(q);
        results.push(sums);
    }
    let width = heads * wiring.q.width;
    let q = Array2::from_shape_fn((queries.len(), width), |(query, channel)| elements[query * width + channel].value);
    // The rope mixes a head's blocks, so the coarsest counts for all of them.
    let steps = elements.chunks(wiring.q.width).map(|head| head.iter().map(|it| it.step).fold(0.0, f32::max)).collect();
    let q_steps = Array2::from_shape_vec((queries.len(), heads), steps).expect("each query has every head");
    let operands = wiring.complete(reader, context, queries, q, Array2::zeros((queries.len(), source.width)))?;
    Ok(operands.map(|operands| (Operands { q_steps: Some(q_steps), ..operands }, SketchedResults(results))))
}

impl SketchedResults {
    /// For each query. The square of a signed sum is on average the sum of the squares, so a block stands for its channels.
    pub fn misfits(&self, recomputed: &Recomputed, roundings: Roundings) -> Vec<Option<Misfit>> {
        let head_width = recomputed.result.ncols() / recomputed.variances.ncols();
        let misfit = |(query, blocks): (usize, &Vec<BlockSum>)| {
            let ours = part_of_row(&recomputed.result, query, 0, 1);
            let size = dot(ours, ours).max(f32::MIN_POSITIVE);
            let underflow = roundings.floats.underflow_error((size / ours.len() as f32).sqrt());
            let largest = blocks.iter().map(|block| block.sum.abs()).fold(0.0, f32::max);
            let (mut errors, mut variances, mut ratios) = (0.0, 0.0, 0.0);
            for BlockSum { channels, sum } in blocks {
                let own = &ours[channels.clone()];
                let error = (sum - signed_sum(own)).powi(2);
                let of_heads = channels.clone().map(|channel| recomputed.variances[(query, channel / head_width)]);
                let variance = of_heads.sum::<f32>() / head_width as f32
                    + variance_of_storing(*sum, largest)
                    + underflow * underflow * dot(own, own);
                errors += error;
                variances += variance;
                ratios += f64::from(error) / f64::from(variance.max(f32::MIN_POSITIVE));
            }
            let ratio = (ratios / blocks.len() as f64).sqrt() as f32;
            let [error, expected] = [errors, variances].map(|squares| squares.sqrt() / size.sqrt());
            (errors + variances).is_finite().then_some(Misfit { error, expected, ratio })
        };
        self.0.iter().enumerate().map(misfit).collect()
    }
}
