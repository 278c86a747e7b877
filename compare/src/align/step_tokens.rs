//! What a plan knows of its step's tokens. It is small, and goes along to the node that measures the step.

use probe_core::value::Layout;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::requests::Pairing;
use crate::semantics::tokens::{StepRows, Token, UNKNOWN, Unit};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct StepTokens {
    /// The runs' samplers may choose other tokens at the end of this step.
    pub choose_apart: bool,
    /// `None` unless both runs say which tokens they computed.
    rows: Option<StepRows>,
    /// Each token that both runs computed, with the id of the target's next one.
    next_ids: FxHashMap<Token, i64>,
}

pub(crate) enum RowToken {
    /// The dumps do not say.
    Unknown,
    /// Padding, or a token that the golden run did not compute.
    Unshared,
    Shared {
        token: Token,
        next_id: Option<usize>,
    },
}

impl StepTokens {
    pub(super) fn new(pairing: &Pairing, rank: usize, step: u64, choose_apart: bool) -> Self {
        let rows = pairing
            .tokens
            .target
            .rows(rank, step)
            .filter(|rows| !rows.is_of_samples && !pairing.tokens.golden.steps.is_empty());
        let tokens = rows.into_iter().flat_map(|rows| rows.rows(Unit::Token)).flatten().copied();
        let with_next_id = |token: Token| {
            let ids = &pairing.tokens.target.requests[token.request as usize].tokens;
            (token, ids.get(token.position as usize + 1).copied().unwrap_or(UNKNOWN))
        };
        let next_ids = tokens.filter(|&token| pairing.golden(token).is_some()).map(with_next_id).collect();
        Self { choose_apart, rows: rows.cloned(), next_ids }
    }

    /// With the padding.
    pub fn count(&self) -> usize {
        self.rows.as_ref().map_or(0, |rows| rows.rows(Unit::Token).len())
    }

    /// Each request that has rows in the step, and which of its tokens those are.
    pub fn by_request(&self) -> Vec<(u32, std::ops::Range<usize>)> {
        self.rows.as_ref().map(StepRows::by_request).unwrap_or_default()
    }

    /// For a row along the last dimension of one of the target's tensors.
    pub fn of_row(&self, layout: &Layout, row: usize) -> RowToken {
        let Some(rows) = self.rows.as_ref().filter(|rows| rows.unit_of(layout).is_some()) else {
            return RowToken::Unknown;
        };
        match rows.token_at(layout, row).and_then(|token| Some((token, *self.next_ids.get(&token)?))) {
            Some((token, next_id)) => RowToken::Shared { token, next_id: next_id.try_into().ok() },
            None => RowToken::Unshared,
        }
    }
}
