//! Pairs the requests of two runs by their tokens, and their rows by position.

use rustc_hash::FxHashMap;

use crate::base::Both;
use crate::semantics::tokens::{Request, Row, StepId, StepRows, Token, Tokens, UNKNOWN, Unit};

#[derive(Clone, Copy, Debug)]
pub struct Partner {
    pub request: u32,
    /// The first position at which the two were given or sampled other tokens.
    pub fork: Option<u32>,
    /// From this position on they have other tokens: after a fork, or where one of them was fed a wrong draft.
    pub parts_at: Option<u32>,
}

impl Partner {
    pub fn shares(self, position: u32) -> bool {
        self.parts_at.is_none_or(|parts_at| position < parts_at)
    }
}

pub struct Pairing {
    pub tokens: Both<Tokens>,
    /// For each request of the target.
    pub partners: Vec<Option<Partner>>,
    /// Both runs are the same one, and a request's partner is an earlier request.
    pub is_within_one_run: bool,
    golden_rows: FxHashMap<Token, Row>,
    /// Golden requests by their first token.
    by_start: FxHashMap<i64, Vec<u32>>,
}

/// How many known tokens two requests have in common before they differ, and where that is.
fn agreement(a: &Request, b: &Request) -> (usize, Option<usize>) {
    let known = || a.tokens.iter().zip(&b.tokens).enumerate().filter(|(_, (a, b))| **a != UNKNOWN && **b != UNKNOWN);
    let fork = known().find(|(_, (a, b))| a != b).map(|(position, _)| position);
    (known().take_while(|(position, _)| Some(*position) != fork).count(), fork)
}

pub fn rows_by_token(tokens: &Tokens) -> FxHashMap<Token, Row> {
    let steps = tokens.steps.iter().rev().map(|(&step, rows)| (step, rows.rows(Unit::Token)));
    steps
        .flat_map(|(step, rows)| {
            rows.iter().enumerate().filter_map(move |(index, token)| Some(((*token)?, Row { step, index })))
        })
        .collect()
}

impl Pairing {
    pub fn new(tokens: Both<Tokens>, is_within_one_run: bool) -> Self {
        let mut by_start = FxHashMap::<i64, Vec<u32>>::default();
        for (index, request) in tokens.golden.requests.iter().enumerate() {
            by_start.entry(request.tokens.first().copied().unwrap_or(UNKNOWN)).or_default().push(index as u32);
        }
        let mut pairing = Self {
            golden_rows: rows_by_token(&tokens.golden),
            tokens,
            partners: Vec::new(),
            is_within_one_run,
            by_start,
        };
        pairing.partners = (0..pairing.tokens.target.requests.len()).map(|index| pairing.best_partner(index)).collect();
        pairing
    }

    /// The golden requests that may be the same as this one of the target's.
    fn starting_alike(&self, index: usize) -> Vec<u32> {
        let request = &self.tokens.target.requests[index];
        let mut alike: Vec<u32> = match request.tokens.first().filter(|&&first| first != UNKNOWN) {
            Some(first) => {
                [first, &UNKNOWN].into_iter().filter_map(|start| self.by_start.get(start)).flatten().copied().collect()
            }
            None => (0..self.tokens.golden.requests.len() as u32).collect(),
        };
        if self.is_within_one_run {
            alike.retain(|&other| {
                (other as usize) < index && self.tokens.golden.requests[other as usize].adapter == request.adapter
            });
        }
        alike
    }

    /// Prompts must be the same. Only what a run generated may differ.
    fn best_partner(&self, index: usize) -> Option<Partner> {
        let ours = &self.tokens.target.requests[index];
        let score = |request: u32| {
            let theirs = &self.tokens.golden.requests[request as usize];
            let (common, parts_at) = agreement(ours, theirs);
            let is_past = |from: fn(&Request) -> Option<usize>, at: usize| {
                [ours, theirs].into_iter().filter_map(from).any(|from| from <= at)
            };
            let fork = parts_at.filter(|&at| !is_past(|request| request.drafts_from, at));
            let has_same_prompt = common > 0
                && ours.source == theirs.source
                && fork.is_none_or(|at| is_past(|request| request.generated_from, at));
            let rank = (
                ours.adapter == theirs.adapter,
                common,
                ours.tokens.len() == theirs.tokens.len(),
                request as usize == index,
            );
            let position = |at: usize| at as u32;
            let partner = Partner { request, fork: fork.map(position), parts_at: parts_at.map(position) };
            has_same_prompt.then_some((rank, partner))
        };
        self.starting_alike(index)
            .into_iter()
            .rev()
            .filter_map(score)
            .max_by_key(|(rank, _)| *rank)
            .map(|(_, partner)| partner)
    }

    /// The golden run's own token for one of the target's, and its row.
    pub fn golden(&self, Token { request, position }: Token) -> Option<(Token, Row)> {
        let partner = self.partners[request as usize].filter(|partner| partner.shares(position))?;
        let row = |request| {
            let token = self.tokens.golden.as_computed(Token { request, position });
            Some((token, *self.golden_rows.get(&token)?))
        };
        // What a prefix cache spared one request was computed for another.
        let cached = || {
            let ours = &self.tokens.target.requests[request as usize];
            let prefix = ours.tokens.get(..=position as usize).filter(|prefix| !prefix.contains(&UNKNOWN))?;
            let shares_it = |other: &u32| {
                let theirs = &self.tokens.golden.requests[*other as usize];
                let adapter = &self.tokens.golden.requests[partner.request as usize].adapter;
                theirs.source == ours.source && theirs.adapter == *adapter && theirs.tokens.starts_with(prefix)
            };
            self.starting_alike(request as usize).into_iter().filter(shares_it).find_map(row)
        };
        row(partner.request).or_else(cached)
    }

    /// Whether the ranks of this index were given the same tokens in this step, after the same earlier ones.
    pub fn has_same_inputs(&self, rank: usize, step: u64) -> bool {
        let is_shared =
            |token: &Token| self.partners[token.request as usize].is_some_and(|it| it.shares(token.position));
        let fingerprints = self.tokens.as_ref().map(|tokens| tokens.rows(rank, step).map(|rows| rows.fingerprint));
        fingerprints.are_equal() && self.last_tokens(rank, step).all(is_shared)
    }

    fn last_tokens(&self, rank: usize, step: u64) -> impl Iterator<Item = &Token> {
        self.tokens.target.rows(rank, step).into_iter().flat_map(|rows| rows.rows(Unit::Request)).flatten()
    }

    pub fn forks_after(&self, rank: usize, step: u64) -> bool {
        let fork_of = |token: &Token| self.partners[token.request as usize]?.fork;
        self.last_tokens(rank, step).any(|token| fork_of(token) == Some(token.position + 1))
    }

    /// The golden step that begins the very requests that this one does, in the same order.
    pub fn step_that_begins_alike(&self, step: StepId) -> Option<StepId> {
        let beginnings = |rows: &StepRows| -> Vec<Token> {
            rows.rows(Unit::Token).iter().flatten().filter(|token| token.position == 0).copied().collect()
        };
        let ours = beginnings(self.tokens.target.steps.get(&step)?);
        let partners: Vec<(Token, Row)> = ours.into_iter().map(|token| self.golden(token)).collect::<Option<_>>()?;
        let (_, first) = partners.first()?;
        let theirs = beginnings(&self.tokens.golden.steps[&first.step]);
        let prompt = |token: &Token| self.tokens.golden.requests[token.request as usize].prompt();
        partners.iter().map(|(token, _)| prompt(token)).eq(theirs.iter().map(prompt)).then_some(first.step)
    }

    /// Whether going by tokens pairs anything that going by steps and rows would not.
    pub fn is_needed(&self) -> bool {
        // A beam that the golden run has dropped goes on in the row of another.
        let has_beams = self.tokens.target.requests.iter().any(|request| request.beams.is_some());
        let is_moved = |(&step, ours): (&StepId, &StepRows)| {
            let (rows, theirs) = (ours.rows(Unit::Token), self.tokens.golden.steps.get(&step));
            let is_resized = theirs.is_none_or(|theirs| theirs.rows(Unit::Token).len() != rows.len());
            let mut paired =
                rows.iter().enumerate().filter_map(|(index, token)| Some((index, self.golden((*token)?)?.1)));
            theirs.is_none_or(|theirs| theirs.fingerprint != ours.fingerprint)
                && paired.any(|(index, row)| is_resized || has_beams || row != Row { step, index })
        };
        self.is_within_one_run
            || self.partners.iter().flatten().any(|partner| partner.parts_at.is_some())
            || self.tokens.target.steps.iter().any(is_moved)
    }
}
