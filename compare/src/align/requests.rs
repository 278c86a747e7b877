//! Pairs the requests of two runs by their tokens, and their rows by position.

use rustc_hash::FxHashMap;

use crate::base::Both;
use crate::semantics::tokens::{Request, StepRows, Token, Tokens, UNKNOWN, Unit};

#[derive(Clone, Copy, Debug)]
pub struct Partner {
    pub request: u32,
    /// The first position at which the two were given or sampled other tokens.
    pub fork: Option<u32>,
}

/// Where a token's row is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub step: u64,
    pub index: usize,
}

pub struct Pairing {
    pub tokens: Both<Tokens>,
    /// For each request of the target.
    pub partners: Vec<Option<Partner>>,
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
    pub fn new(tokens: Both<Tokens>) -> Self {
        let mut by_start = FxHashMap::<i64, Vec<u32>>::default();
        for (index, request) in tokens.golden.requests.iter().enumerate() {
            by_start.entry(request.tokens.first().copied().unwrap_or(UNKNOWN)).or_default().push(index as u32);
        }
        let mut pairing = Self { golden_rows: rows_by_token(&tokens.golden), tokens, partners: Vec::new(), by_start };
        pairing.partners = (0..pairing.tokens.target.requests.len()).map(|index| pairing.best_partner(index)).collect();
        pairing
    }

    fn starting_alike(&self, request: &Request) -> Vec<u32> {
        match request.tokens.first().filter(|&&first| first != UNKNOWN) {
            Some(first) => {
                [first, &UNKNOWN].into_iter().filter_map(|start| self.by_start.get(start)).flatten().copied().collect()
            }
            None => (0..self.tokens.golden.requests.len() as u32).collect(),
        }
    }

    /// Prompts must be the same. Only what a run generated may differ.
    fn best_partner(&self, index: usize) -> Option<Partner> {
        let ours = &self.tokens.target.requests[index];
        let score = |request: u32| {
            let theirs = &self.tokens.golden.requests[request as usize];
            let (common, fork) = agreement(ours, theirs);
            let is_generated =
                |at: usize| [ours, theirs].iter().any(|side| side.generated_from.is_some_and(|from| from <= at));
            let rank = (common, ours.tokens.len() == theirs.tokens.len(), request as usize == index);
            (common > 0 && fork.is_none_or(is_generated))
                .then_some((rank, Partner { request, fork: fork.map(|at| at as u32) }))
        };
        self.starting_alike(ours)
            .into_iter()
            .rev()
            .filter_map(score)
            .max_by_key(|(rank, _)| *rank)
            .map(|(_, partner)| partner)
    }

    /// The golden run's own token for one of the target's, and its row.
    pub fn golden(&self, Token { request, position }: Token) -> Option<(Token, Row)> {
        let partner =
            self.partners[request as usize].filter(|partner| partner.fork.is_none_or(|fork| position < fork))?;
        let row =
            |request| Some(Token { request, position }).and_then(|token| Some((token, *self.golden_rows.get(&token)?)));
        // What a prefix cache spared one request was computed for another.
        let cached = || {
            let ours = &self.tokens.target.requests[request as usize];
            let prefix = ours.tokens.get(..=position as usize).filter(|prefix| !prefix.contains(&UNKNOWN))?;
            let shares_it = |other: &u32| self.tokens.golden.requests[*other as usize].tokens.starts_with(prefix);
            self.starting_alike(ours).into_iter().filter(shares_it).find_map(row)
        };
        row(partner.request).or_else(cached)
    }

    fn is_same_step(&self, step: u64) -> bool {
        self.tokens.target.steps.get(&step).map(|rows| &rows.listed)
            == self.tokens.golden.steps.get(&step).map(|rows| &rows.listed)
    }

    fn last_tokens(&self, step: u64) -> impl Iterator<Item = &Token> {
        self.tokens.target.steps.get(&step).into_iter().flat_map(|rows| rows.rows(Unit::Request)).flatten()
    }

    /// Whether both runs were given the same tokens in this step, after the same earlier ones.
    pub fn has_same_inputs(&self, step: u64) -> bool {
        let is_before_fork = |token: &Token| {
            let partner = self.partners[token.request as usize];
            partner.is_some_and(|partner| partner.fork.is_none_or(|fork| token.position < fork))
        };
        self.is_same_step(step) && self.last_tokens(step).all(is_before_fork)
    }

    pub fn forks_after(&self, step: u64) -> bool {
        let fork_of = |token: &Token| self.partners[token.request as usize]?.fork;
        self.last_tokens(step).any(|token| fork_of(token) == Some(token.position + 1))
    }

    /// Whether going by tokens pairs anything that going by steps and rows would not.
    pub fn is_needed(&self) -> bool {
        let is_moved = |(&step, rows): (&u64, &StepRows)| {
            let rows = rows.rows(Unit::Token);
            let is_resized =
                self.tokens.golden.steps.get(&step).is_none_or(|theirs| theirs.rows(Unit::Token).len() != rows.len());
            let mut paired =
                rows.iter().enumerate().filter_map(|(index, token)| Some((index, self.golden((*token)?)?.1)));
            !self.is_same_step(step) && paired.any(|(index, row)| is_resized || row != Row { step, index })
        };
        self.partners.iter().flatten().any(|partner| partner.fork.is_some())
            || self.tokens.target.steps.iter().any(is_moved)
    }
}
