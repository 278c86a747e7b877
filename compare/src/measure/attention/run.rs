//! Computes attention again for some rows of one run.

use std::collections::{BTreeMap, BTreeSet};

use probe_core::error::Result;

use super::fit::{self, Misfit};
use super::kernel::Query;
use super::lanes::{distance_square, dot};
use super::learn::Kernel;
use super::noise::Roundings;
use super::sketched;
use super::stored::{Reader, Stored};
use crate::base::tuning::USUAL_MISFIT;
use crate::semantics::context::{Contexts, PrefixCopy};
use crate::semantics::tokens::{Row, StepId, Token, Tokens, Unit};

/// The scores of this many queries are held at once.
const QUERIES_AT_ONCE: usize = 64;

pub struct RunAttention {
    pub contexts: Contexts,
    pub stored: Stored,
}

/// How much the dumps hold of a row of the result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Detail {
    Whole,
    Sketched,
}

/// Queries of one request that read the same keys, as far as each reads.
struct Group {
    context: Vec<Row>,
    /// Each with its place among the rows that were asked for.
    queries: Vec<(usize, Query)>,
}

/// A row's misfit, and the result that was computed for it.
type Computed = (Misfit, Vec<f32>);

fn token_of(tokens: &Tokens, row: Row) -> Option<Token> {
    *tokens.steps.get(&row.step)?.rows(Unit::Token).get(row.index)?
}

impl RunAttention {
    /// The steps that made the keys for these rows.
    pub fn steps_behind(&self, tokens: &Tokens, rows: impl Iterator<Item = Row>) -> BTreeSet<StepId> {
        let (rows, mut steps) = (rows.collect::<Vec<_>>(), BTreeSet::new());
        for Group { context, .. } in self.copies().flat_map(|copy| self.groups(tokens, &rows, copy)) {
            steps.extend(context.chunk_by(|a, b| a.step == b.step).map(|rows| rows[0].step));
        }
        steps
    }

    fn copies(&self) -> impl Iterator<Item = PrefixCopy> {
        [PrefixCopy::Earliest].into_iter().chain(self.contexts.has_copies().then_some(PrefixCopy::Latest))
    }

    /// For each of the rows, whose steps must have been loaded. `None` where the dump lacks a key or a value.
    pub fn misfits(
        &self,
        tokens: &Tokens,
        kernel: &Kernel,
        roundings: Roundings,
        detail: Detail,
        rows: &[Row],
    ) -> Result<Vec<Option<Misfit>>> {
        let mut reader = self.stored.reader(kernel.site);
        let mut with = |copy, rows: &[Row]| {
            compute(&mut reader, kernel, roundings, detail, self.groups(tokens, rows, copy), rows.len())
        };
        let earliest = with(PrefixCopy::Earliest, rows)?;
        let mut misfits: Vec<_> = earliest.iter().map(|row| Some(row.as_ref()?.0)).collect();

        // Where a prefix was computed more than once, the cache may hold any copy, or a mixture of them.
        let has_other_copy = |row: Row| {
            let context = |copy| self.contexts.rows(tokens, token_of(tokens, row)?.request, row.step, copy);
            self.contexts.has_copies() && context(PrefixCopy::Earliest) != context(PrefixCopy::Latest)
        };
        let is_unsure =
            |&index: &usize| misfits[index].is_some_and(|it| it.ratio > USUAL_MISFIT) && has_other_copy(rows[index]);
        let unsure: Vec<usize> = (0..rows.len()).filter(is_unsure).collect();
        let again = with(PrefixCopy::Latest, &unsure.iter().map(|&index| rows[index]).collect::<Vec<_>>())?;
        for (index, latest) in unsure.into_iter().zip(again) {
            misfits[index] = earliest[index].as_ref().zip(latest).map(|((misfit, result), (other, other_result))| {
                let spread = distance_square(result, &other_result, 1.0) / dot(result, result);
                misfit.or_between(other, spread.sqrt())
            });
        }
        Ok(misfits)
    }

    fn groups(&self, tokens: &Tokens, rows: &[Row], copy: PrefixCopy) -> impl Iterator<Item = Group> {
        let mut by_request = BTreeMap::<u32, BTreeMap<StepId, Vec<(usize, usize)>>>::new();
        for (index, &row) in rows.iter().enumerate() {
            if let Some(Token { request, position }) = token_of(tokens, row) {
                by_request.entry(request).or_default().entry(row.step).or_default().push((index, position as usize));
            }
        }
        by_request.into_iter().flat_map(move |(request, steps)| {
            let mut groups = Vec::<Group>::new();
            for (step, positions) in steps.into_iter().rev() {
                let Some(context) = self.contexts.rows(tokens, request, step, copy) else { continue };
                let keys = context.len();
                if !groups.last().is_some_and(|later| later.context.starts_with(&context)) {
                    groups.push(Group { context, queries: Vec::new() });
                }
                let queries = positions.into_iter().map(|(index, position)| (index, Query { position, keys }));
                groups.last_mut().expect("one was just added").queries.extend(queries);
            }
            groups
        })
    }
}

/// For each of `count` rows.
fn compute(
    reader: &mut Reader<'_>,
    kernel: &Kernel,
    roundings: Roundings,
    detail: Detail,
    groups: impl Iterator<Item = Group>,
    count: usize,
) -> Result<Vec<Option<Computed>>> {
    let mut misfits = vec![None; count];
    for group in groups {
        for lot in group.queries.chunks(QUERIES_AT_ONCE) {
            let (places, queries): (Vec<usize>, Vec<Query>) = lot.iter().copied().unzip();
            let keys = queries.iter().map(|query| query.keys).max().unwrap_or(0);
            let (wiring, context) = (&kernel.wiring, &group.context[..keys]);
            let read = match detail {
                Detail::Whole => wiring.read(reader, context, &queries)?.map(|operands| (operands, None)),
                Detail::Sketched => {
                    sketched::read(wiring, reader, context, &queries)?.map(|(operands, sums)| (operands, Some(sums)))
                }
            };
            let Some((operands, sums)) = read else { continue };
            let recomputed = operands.attend(&kernel.form, Some(roundings));
            let of_lot = match sums {
                Some(sums) => sums.misfits(&recomputed, roundings),
                None => fit::misfits(&operands, &recomputed, roundings),
            };
            for (query, misfit) in of_lot.into_iter().enumerate() {
                misfits[places[query]] = misfit.map(|misfit| (misfit, recomputed.result.row(query).to_vec()));
            }
        }
    }
    Ok(misfits)
}
