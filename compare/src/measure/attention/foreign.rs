//! Whose keys and values a request's cache holds in the place of its own, if the dump has them.

use std::cmp::Reverse;

use probe_core::error::Result;
use rayon::prelude::*;

use super::AttentionResult;
use super::fit;
use super::kernel::{Operands, Query};
use super::learn::Kernel;
use super::overwrites::{Overwrite, Ranking};
use super::recomputer::Sites;
use crate::base::tuning::{FORM_FAILS, LEAD_OF_A_SOURCE};
use crate::measure::step::MeasuredStep;
use crate::semantics::context::PrefixCopy;
use crate::semantics::tokens::{Row, StepId, Token, Tokens};

/// These bound the time and the memory of one search.
const MOST_QUERIES: usize = 4;
const MOST_POSITIONS: usize = 16 << 10;
const MOST_GUESSES: usize = 1 << 20;

pub struct ForeignKeys {
    pub overwrite: Overwrite,
    /// The request that wrote them.
    pub source: u32,
    /// In how many layers of the step that explains a wrong result, and how many were computed again.
    pub layers: usize,
    pub layers_checked: usize,
}

/// A request, with the row that made each of its keys.
struct Context {
    request: u32,
    rows: Vec<Row>,
}

struct Guess<'a> {
    cost: f64,
    overwrite: Overwrite,
    source: &'a Context,
}

struct Search<'a> {
    sites: &'a Sites,
    tokens: &'a Tokens,
    step: StepId,
    own: &'a Context,
    queries: Vec<Query>,
}

impl Sites {
    /// For a token whose `result` is wrong. `None` unless one source explains it clearly better than any other.
    pub fn foreign_keys(
        &mut self,
        tokens: &Tokens,
        step: &MeasuredStep,
        result: &AttentionResult,
        Token { request, position }: Token,
    ) -> Result<Option<ForeignKeys>> {
        let id = tokens.step_id(self.rank, step.step);
        let sources = self.recent_contexts(tokens, id, request);
        let Some(own) = sources.first().filter(|first| first.request == request) else { return Ok(None) };
        self.runs.target.stored.load(tokens, &sources.iter().flat_map(|it| &it.rows).map(|row| row.step).collect())?;
        let (keys, wrong) = (own.rows.len(), position as usize);
        let others = (0..keys).rev().take_while(|&at| own.rows[at].step == id).filter(|&at| at != wrong);
        let queries = [wrong].into_iter().chain(others).take(MOST_QUERIES).map(|position| Query { position, keys });
        let search = Search { sites: self, tokens, step: id, own, queries: queries.collect() };
        let Some(guess) = search.best_guess(result, &sources)? else { return Ok(None) };
        if !search.explains(result, &guess)? {
            return Ok(None);
        }
        let checked = step.attention.iter().filter(|other| self.kernels.contains_key(&other.site));
        let explained = checked.map(|other| search.explains(other, &guess)).collect::<Result<Vec<_>>>()?;
        Ok(Some(ForeignKeys {
            overwrite: guess.overwrite,
            source: guess.source.request,
            layers: explained.iter().filter(|&&it| it).count(),
            layers_checked: explained.len(),
        }))
    }

    /// The request's own comes first, and then those that were served last.
    fn recent_contexts(&self, tokens: &Tokens, step: StepId, request: u32) -> Vec<Context> {
        let contexts = &self.runs.target.contexts;
        let last_step = |other: u32| {
            let last = contexts.last_step(other)?;
            if last.replica == step.replica { Some(last.min(step)) } else { tokens.may_be_handed_over.then_some(last) }
        };
        let mut requests: Vec<u32> = (0..tokens.requests.len() as u32).filter(|&it| last_step(it).is_some()).collect();
        requests.sort_by_key(|&other| (other != request, Reverse(last_step(other))));
        let context = |request| {
            Some(Context { request, rows: contexts.rows(tokens, request, last_step(request)?, PrefixCopy::Earliest)? })
        };
        let mut positions = 0;
        let fits = |context: &Context| {
            positions += context.rows.len();
            positions <= MOST_POSITIONS
        };
        requests.into_iter().filter_map(context).take_while(fits).collect()
    }
}

impl Search<'_> {
    fn read(&self, kernel: &Kernel, context: &Context, queries: &[Query]) -> Result<Option<Operands>> {
        kernel.wiring.read(&mut self.sites.runs.target.stored.reader(kernel.site), &context.rows, queries)
    }

    fn read_source(&self, kernel: &Kernel, source: &Context) -> Result<Option<Operands>> {
        self.read(kernel, source, &[Query { position: 0, keys: source.rows.len() }])
    }

    fn best_guess<'s>(&self, result: &AttentionResult, sources: &'s [Context]) -> Result<Option<Guess<'s>>> {
        let Some((kernels, _)) = self.sites.kernels.get(&result.site) else { return Ok(None) };
        let Some(operands) = self.read(&kernels.target, self.own, &self.queries)? else { return Ok(None) };
        let ranking = Ranking::new(&operands, &kernels.target.form);
        let cached = self.own.rows.iter().take_while(|row| row.step != self.step).count();
        let (mut guesses, mut room) = (Vec::new(), MOST_GUESSES);
        for source in sources {
            let overwrites: Vec<Overwrite> = Overwrite::all(cached, source.rows.len()).take(room).collect();
            room -= overwrites.len();
            let Some(keys) = self.read_source(&kernels.target, source)? else { continue };
            let sums = ranking.sums_of(&keys);
            let tried = overwrites.into_par_iter().map(|it| Guess {
                cost: ranking.cost(&it, Some(&sums)),
                overwrite: it,
                source,
            });
            guesses.extend(tried.min_by(|a, b| a.cost.total_cmp(&b.cost)));
        }
        guesses.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        let mut guesses = guesses.into_iter();
        let Some(best) = guesses.next() else { return Ok(None) };
        // Requests that begin alike have the same keys, so they are no rivals.
        let rivals = guesses.filter(|other| self.text_of(other) != self.text_of(&best)).map(|other| other.cost);
        // A mask that hides those positions is much like foreign keys that no query heeds.
        let unread = ranking.cost(&best.overwrite, None);
        // If no query heeds the true keys, the foreign ones might stand anywhere.
        let sums = self.read_source(&kernels.target, best.source)?.map(|keys| ranking.sums_of(&keys));
        let moved = best.overwrite.elsewhere(cached).map(|other| ranking.cost(&other, sums.as_ref()));
        let is_clear = rivals.chain([unread]).chain(moved).all(|cost| cost > LEAD_OF_A_SOURCE * best.cost);
        Ok(is_clear.then_some(best))
    }

    fn text_of(&self, guess: &Guess<'_>) -> Option<&[i64]> {
        self.tokens.requests[guess.source.request as usize].tokens.get(..guess.overwrite.of_source().end)
    }

    /// Whether the result is wrong with the request's own keys, and right with those of the guess.
    fn explains(&self, result: &AttentionResult, guess: &Guess<'_>) -> Result<bool> {
        let Some((kernels, roundings)) = self.sites.kernels.get(&result.site) else { return Ok(false) };
        let kernel = &kernels.target;
        let read = self.read(kernel, self.own, &self.queries)?.zip(self.read_source(kernel, guess.source)?);
        let Some((mut operands, source)) = read else { return Ok(false) };
        let fits = |operands: &Operands| {
            let misfits = fit::misfits(operands, &operands.attend(&kernel.form, Some(*roundings)), *roundings);
            misfits.iter().all(|misfit| misfit.is_some_and(|it| it.ratio <= FORM_FAILS))
        };
        let was_wrong = !fits(&operands);
        guess.overwrite.apply(&mut operands, &source);
        Ok(was_wrong && fits(&operands))
    }
}
