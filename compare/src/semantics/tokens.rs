//! Which token of which request each row of a run's steps holds.

use std::collections::BTreeMap;

use probe_core::dump::Dump;
use probe_core::error::Result;
use probe_core::value::{Layout, Name};
use rustc_hash::FxHashMap;

pub use super::listing::UNKNOWN;
use super::listing::{Lister, Listing};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token {
    pub request: u32,
    pub position: u32,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub name: Name,
    pub tokens: Vec<i64>,
    /// Where the tokens begin that were fed one at a time, or sampled.
    pub generated_from: Option<usize>,
    /// How many have been fed.
    pub fed: usize,
}

/// What a tensor has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Token,
    /// Each request's last token.
    Request,
    /// The last column of a padded batch, as in logits that are kept for one position.
    LastColumn,
}

#[derive(Clone, Debug, Default)]
pub struct StepRows {
    /// `None` for padding.
    tokens: Vec<Option<Token>>,
    requests: Vec<Option<Token>>,
    last_column: Vec<Option<Token>>,
    /// As the step lists them, to see whether another run's step was given the same.
    pub listed: Vec<(Option<u64>, Vec<i64>)>,
}

impl StepRows {
    pub fn rows(&self, unit: Unit) -> &[Option<Token>] {
        match unit {
            Unit::Token => &self.tokens,
            Unit::Request => &self.requests,
            Unit::LastColumn => &self.last_column,
        }
    }

    /// Knows `[tokens, …]`, `[1, tokens, …]`, `[batch, length, …]`, `[requests, …]` and `[requests, 1, …]`.
    pub fn unit_of(&self, layout: &Layout) -> Option<Unit> {
        let (tokens, requests) = (self.tokens.len(), self.requests.len());
        match layout.shape[..] {
            _ if layout.elements() == 0 || layout.shape.len() > 3 => None,
            [batch, length, ..] if batch * length == tokens && (batch == 1 || batch == requests) => Some(Unit::Token),
            [rows, ..] if rows == tokens && (rows > 1 || layout.shape.len() < 3) => Some(Unit::Token),
            [rows, 1, _] if rows == requests => Some(Unit::LastColumn),
            [rows] | [rows, _] if rows == requests => Some(Unit::Request),
            _ => None,
        }
    }

    /// The token of a row along a tensor's last dimension.
    pub fn token_at(&self, layout: &Layout, row: usize) -> Option<Token> {
        let rows = self.rows(self.unit_of(layout)?);
        *rows.get(row * layout.width() / (layout.elements() / rows.len()))?
    }
}

/// Ranks serve the same tokens, so one table does for a run.
#[derive(Clone, Debug, Default)]
pub struct Tokens {
    pub requests: Vec<Request>,
    pub steps: BTreeMap<u64, StepRows>,
}

impl Tokens {
    /// Empty for a model that takes no token ids.
    pub fn of(dump: &Dump, lister: &dyn Lister) -> Result<Self> {
        let (first, last) = (&dump.ranks[0], &dump.ranks[dump.ranks.len() - 1]);
        let mut listings = lister.listings(first)?;
        // In a pipeline, the last stage samples.
        let is_unsampled = |(number, listing): &&mut (u64, Listing)| {
            listing.sampled.is_empty() && listing.is_the_engines && dump.ranks.len() > 1 && last.has_step(*number)
        };
        let unsampled: Vec<_> = listings.iter_mut().filter(is_unsampled).collect();
        let sampled = lister.samples(last, unsampled.iter().map(|(number, _)| *number).collect())?;
        unsampled.into_iter().zip(sampled).for_each(|((_, listing), sampled)| listing.sampled = sampled);
        let (mut tokens, mut by_name) = (Self::default(), FxHashMap::default());
        for (number, listing) in listings {
            tokens.add_step(number, listing, &mut by_name);
        }
        Ok(tokens)
    }

    /// `latest` has the request that last went by each name, or without one, that last had each place in the batch.
    fn add_step(
        &mut self,
        number: u64,
        Listing { runs, length, sampled, goes_on, .. }: Listing,
        latest: &mut FxHashMap<Name, usize>,
    ) {
        let mut rows = StepRows::default();
        for mut run in runs {
            let key = |name: &Name| {
                if name.is_empty() { format!("place {}", rows.requests.len()).into() } else { name.clone() }
            };
            if let (true, Some(&before)) = (goes_on, run.request.as_ref().and_then(|name| latest.get(&key(name)))) {
                run.first_position = Some(self.requests[before].fed as u64);
            }
            rows.listed.push((run.first_position, run.tokens.clone()));
            let (Some(name), Some(first)) = (&run.request, run.first_position) else {
                rows.tokens.extend((0..run.rows).map(|_| None));
                continue;
            };
            let (place, first) = (rows.requests.len(), first as usize);
            let key = key(name);
            let is_continued = |&index: &usize| first > 0 && (!name.is_empty() || self.requests[index].fed == first);
            let index = latest.get(&key).copied().filter(is_continued).unwrap_or(self.requests.len());
            if index == self.requests.len() {
                let name = if name.is_empty() { index.to_string().into() } else { name.clone() };
                self.requests.push(Request { name, tokens: Vec::new(), generated_from: None, fed: 0 });
            }
            latest.insert(key, index);
            let (request, end) = (&mut self.requests[index], first + run.rows as usize);
            let drawn = sampled.get(place).map_or(&[][..], Vec::as_slice);
            request.note(0, &run.earlier_tokens);
            request.note(first, &run.tokens);
            request.note(end, drawn);
            request.fed = end;
            if run.rows == 1 && first > 0 {
                request.generated_from.get_or_insert(first);
            } else {
                request.generated_from = (!drawn.is_empty()).then_some(end);
            }
            rows.tokens.extend((first..end).map(|at| Some(Token { request: index as u32, position: at as u32 })));
            rows.requests.push(rows.tokens.last().copied().flatten());
        }
        rows.last_column = match length {
            Some(length) => rows.tokens.chunks(length).map(|row| row[row.len() - 1]).collect(),
            None => rows.requests.clone(),
        };
        self.steps.insert(number, rows);
    }
}

impl Request {
    fn note(&mut self, first: usize, tokens: &[i64]) {
        if !tokens.is_empty() {
            self.tokens.resize(self.tokens.len().max(first + tokens.len()), UNKNOWN);
            self.tokens[first..][..tokens.len()].copy_from_slice(tokens);
        }
    }
}
