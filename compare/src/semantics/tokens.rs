//! Which token of which request each row of a run's steps holds.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

use probe_core::format::manifest::WARM_UP_REQUEST;
use probe_core::value::{Layout, Name};
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

pub use super::listing::UNKNOWN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Token {
    pub request: u32,
    pub position: u32,
}

/// Data-parallel replicas count their steps apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepId {
    pub replica: usize,
    pub number: u64,
}

/// Where a token's row is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub step: StepId,
    pub index: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub name: Name,
    pub tokens: Vec<i64>,
    /// Stands for what an encoder was given for it, or is 0.
    pub source: u64,
    /// Where the tokens begin that were fed one at a time, or sampled.
    pub generated_from: Option<usize>,
    /// Up to where the sampler is seen to have chosen its tokens. Any further ones may be padding.
    pub sampled_to: Option<usize>,
    /// The LoRA adapter that it has asked an engine for.
    pub adapter: Option<Name>,
    /// How many have been fed.
    pub fed: usize,
    /// Where drafts begin of which the dump does not show whether they were accepted.
    pub drafts_from: Option<usize>,
    /// It was fed drafts.
    pub speculates: bool,
    /// If it is a beam, how many were searched side by side.
    pub beams: Option<usize>,
    /// The first token that is a beam's own, as one of the request from which it branched.
    pub branch: Option<Token>,
}

impl Request {
    /// How many tokens it has been fed, without drafts that may have been rejected.
    pub fn surely_fed(&self) -> usize {
        self.drafts_from.map_or(self.fed, |from| from.min(self.fed))
    }

    /// No other run needs to have served it.
    pub fn is_warm_up(&self) -> bool {
        self.name.as_str().starts_with(WARM_UP_REQUEST)
    }

    pub fn prompt(&self) -> (u64, &[i64]) {
        (self.source, &self.tokens[..self.generated_from.unwrap_or(usize::MAX).min(self.tokens.len())])
    }
}

/// What a tensor has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Token,
    /// Each request's last token, or those for which the engine says that it made logits.
    Request,
    /// The last column of a padded batch, as in logits that are kept for one position.
    LastColumn,
    /// The last few tokens of each sequence, as in logits that are kept to verify drafts.
    Tail,
    /// Each column of a padded batch, as in a rope's table that all sequences share.
    Column,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepRows {
    /// `None` for padding, and for drafts that were rejected.
    pub(super) tokens: Vec<Option<Token>>,
    pub(super) requests: Vec<Option<Token>>,
    pub(super) last_column: Vec<Option<Token>>,
    pub(super) tails: Vec<Option<Token>>,
    /// For each column, a token of it. `None` unless its tokens have one position. Empty for a lone sequence.
    pub(super) columns: Vec<Option<Token>>,
    /// The same for another run's step that was given the same.
    pub fingerprint: u64,
    /// These two are the listing's.
    pub shows_sampler: bool,
    pub overruled: usize,
    /// Each of its tokens stands for a whole sample, such as a picture.
    pub is_of_samples: bool,
}

impl StepRows {
    pub fn rows(&self, unit: Unit) -> &[Option<Token>] {
        match unit {
            Unit::Token => &self.tokens,
            Unit::Request => &self.requests,
            Unit::LastColumn => &self.last_column,
            Unit::Tail => &self.tails,
            Unit::Column => &self.columns,
        }
    }

    /// Where the row for one of the step's tokens is, in a tensor that has a row for each of this unit.
    pub fn row_for(&self, unit: Unit, index: usize) -> Option<usize> {
        let token = self.tokens[index]?;
        match unit {
            Unit::Token => Some(index),
            Unit::Column => {
                let column = index % self.columns.len();
                self.columns[column].is_some_and(|shared| shared.position == token.position).then_some(column)
            }
            _ => self.rows(unit).iter().position(|&other| other == Some(token)),
        }
    }

    /// For a step whose sequences are of this `length`, and whose logits are `kept` for so many of the last tokens.
    pub(super) fn list_tails_and_columns(&mut self, length: usize, kept: usize) {
        let sequences = || self.tokens.chunks(length);
        self.tails = sequences().flat_map(|row| &row[row.len().saturating_sub(kept)..]).copied().collect();
        let of_column = |column: usize| {
            let mut tokens = sequences().filter_map(|row| *row.get(column)?);
            tokens.next().filter(|first| tokens.all(|other| other.position == first.position))
        };
        self.columns = if length < self.tokens.len() { (0..length).map(of_column).collect() } else { Vec::new() };
    }

    /// Each request that has rows, and which of the step's tokens those are.
    pub fn by_request(&self) -> Vec<(u32, Range<usize>)> {
        let mut requests = Vec::<(u32, Range<usize>)>::new();
        for (index, token) in self.tokens.iter().enumerate() {
            match (token, requests.last_mut()) {
                (Some(token), Some((request, rows))) if token.request == *request => rows.end = index + 1,
                (Some(token), _) => requests.push((token.request, index..index + 1)),
                (None, _) => {}
            }
        }
        requests
    }

    /// Knows `[tokens, …]`, `[1, tokens, …]`, `[batch, length, …]`, `[requests, …]` and `[requests, 1, …]`.
    pub fn unit_of(&self, layout: &Layout) -> Option<Unit> {
        let (tokens, requests) = (self.tokens.len(), self.requests.len());
        match layout.shape[..] {
            // A sample may be cut into windows. With the samples along the second axis, the first is time.
            [first, ref rest @ ..] if self.is_of_samples && layout.elements() > 0 => {
                let has_windows = first.is_multiple_of(tokens) && (tokens == 1 || rest.first() != Some(&tokens));
                (first == tokens || has_windows).then_some(Unit::Token)
            }
            _ if layout.elements() == 0 || layout.shape.len() > 4 => None,
            // With as many heads as tokens, the strides show that the heads were moved to the front.
            [_, heads, length, _] if heads == length && heads > 1 && layout.strides[1] < layout.strides[2] => None,
            [batch, length, ..] if batch * length == tokens && (batch == 1 || batch == self.last_column.len()) => {
                Some(Unit::Token)
            }
            [_, _, _, _] => None,
            [rows, ..] if rows == tokens && (rows > 1 || layout.shape.len() < 3) => Some(Unit::Token),
            [rows, 1, _] if rows == self.last_column.len() => Some(Unit::LastColumn),
            [1, rows, _] if rows == self.columns.len() => Some(Unit::Column),
            [batch, rows, _] if batch * rows == self.tails.len() && (batch == 1 || batch == self.last_column.len()) => {
                Some(Unit::Tail)
            }
            [rows] | [rows, _] if rows == requests => Some(Unit::Request),
            _ => None,
        }
    }

    pub fn begins_a_request(&self) -> bool {
        self.tokens.iter().flatten().any(|token| token.position == 0)
    }

    /// The token of a row along a tensor's last dimension.
    pub fn token_at(&self, layout: &Layout, row: usize) -> Option<Token> {
        let rows = self.rows(self.unit_of(layout)?);
        *rows.get(row * layout.width() / (layout.elements() / rows.len()))?
    }
}

/// Empty for a model that takes no token ids.
#[derive(Clone, Debug, Default)]
pub struct Tokens {
    pub requests: Vec<Request>,
    pub steps: BTreeMap<StepId, StepRows>,
    /// For each rank, by its index. The ranks of one replica serve the same tokens.
    pub(super) replicas: Vec<usize>,
    /// A request may go on from keys and values that another replica has computed.
    pub may_be_handed_over: bool,
}

impl Tokens {
    /// For a run of one rank. Takes each sample's step, and an id for its content.
    pub fn of_samples(samples: impl Iterator<Item = (u64, i64)>) -> Self {
        let mut all = Self { replicas: vec![0], ..Self::default() };
        for (index, (number, id)) in samples.enumerate() {
            let name = index.to_string().into();
            all.requests.push(Request { name, tokens: vec![id], fed: 1, ..Request::default() });
            let rows = all.steps.entry(StepId { replica: 0, number }).or_default();
            let token = Some(Token { request: index as u32, position: 0 });
            rows.tokens.push(token);
            rows.requests.push(token);
            (rows.fingerprint, rows.is_of_samples) =
                (FxBuildHasher.hash_one((rows.fingerprint, id, rows.tokens.len())), true);
        }
        all
    }

    /// Whether they are a decoder's, whose encoder was given something for each request.
    pub fn have_sources(&self) -> bool {
        self.requests.first().is_some_and(|request| request.source != 0)
    }

    pub fn are_samples(&self) -> bool {
        self.steps.values().next().is_some_and(|rows| rows.is_of_samples)
    }

    /// `rank` is an index into the dump's ranks.
    pub fn step_id(&self, rank: usize, number: u64) -> StepId {
        StepId { replica: self.replicas.get(rank).copied().unwrap_or(usize::MAX), number }
    }

    pub fn rows(&self, rank: usize, number: u64) -> Option<&StepRows> {
        self.steps.get(&self.step_id(rank, number))
    }

    pub fn ranks_of(&self, replica: usize) -> impl Iterator<Item = usize> + '_ {
        (0..self.replicas.len()).filter(move |&rank| self.replicas[rank] == replica)
    }

    /// For each replica, its rank that stands where this one does in its own.
    pub fn alike_in_each_replica(&self, rank: usize) -> impl Iterator<Item = (usize, usize)> + '_ {
        let place = self.ranks_of(self.step_id(rank, 0).replica).position(|other| other == rank).unwrap_or(0);
        let replicas = 0..=self.replicas.iter().copied().max().unwrap_or(0);
        replicas.filter_map(move |replica| Some((replica, self.ranks_of(replica).nth(place)?)))
    }

    /// The last row of each request in a step.
    pub fn last_rows(&self, step: StepId) -> impl Iterator<Item = Row> + use<> {
        let requests = self.steps.get(&step).map(StepRows::by_request).unwrap_or_default();
        requests.into_iter().map(move |(_, rows)| Row { step, index: rows.end - 1 })
    }

    /// A beam's earlier tokens were computed for the request from which it branched.
    pub fn as_computed(&self, mut token: Token) -> Token {
        while let Some(branch) = self.requests[token.request as usize].branch
            && token.position < branch.position
        {
            token.request = branch.request;
        }
        token
    }
}
