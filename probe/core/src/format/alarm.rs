//! What the watch has found wrong with a request, and how that is said.
//!
//! These types are written as they stand, so the order of their fields and variants is the format.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::value::Name;

const MOST_RANGES_SAID: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alarm {
    pub step: u64,
    /// `None` for an alarm about the whole engine.
    pub request: Option<Name>,
    pub cause: Cause,
    pub story: Option<Story>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    State(Objection),
    /// From this position on, the model was unsure of nearly every token.
    Nonsense {
        from: u64,
        tokens: u64,
    },
    /// From this position on, the text is one stretch of `period` tokens over and over.
    Loop {
        from: u64,
        tokens: u64,
        period: u64,
    },
    NanLogits {
        position: u64,
    },
    /// Both are in nats a token. `chance` is the surprise of a model that guesses.
    UnlikelyPrompt {
        surprise: f64,
        chance: f64,
    },
    /// The shares of drafts that were accepted, lately and before that.
    DraftsRejected {
        lately: f64,
        before: f64,
    },
}

/// A request's cache does not hold what was written to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Objection {
    pub kind: StateKind,
    pub positions: Vec<Range<u64>>,
    /// The layers that are wrong, and how many were checked.
    pub layers: Vec<Range<u64>>,
    pub checked_layers: u64,
    /// Of the first page that is wrong, if the ledger knows what it should hold.
    pub expected: Option<Origin>,
    pub found: Found,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StateKind {
    KvCache,
    Recurrent,
}

/// Where the contents of a page come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub rank: u32,
    pub step: u64,
    pub request: Name,
    /// The step did not compute them, and was only the first to be seen with them.
    pub was_received: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Found {
    Unknown,
    Zeros,
    /// `is_all` is false if some of the wrong pages hold something else.
    Foreign {
        origin: Origin,
        positions: Range<u64>,
        is_all: bool,
    },
}

/// What a request had been through when the alarm was raised.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Story {
    pub first_step: u64,
    /// How many tokens it did not compute, since a cache or another engine had them.
    pub reused: u64,
    pub adapter: Option<Name>,
    /// -1 stands for a token that is not known.
    pub prompt: Vec<i64>,
    pub generated: Vec<i64>,
    pub drafts: u64,
    pub accepted_drafts: u64,
}

/// How much the watch has looked at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub requests: u64,
    pub tokens: u64,
    pub checked_pages: u64,
    /// Pages that were read, and whose writing was not seen.
    pub unknown_pages: u64,
    /// Notes of which a part was lost.
    pub lost_notes: u64,
    pub alarms: u64,
}

/// As in "positions 16-31 and 48".
fn listed(noun: &str, ranges: &[Range<u64>]) -> String {
    let one = |range: &Range<u64>| match range.end.saturating_sub(range.start) {
        0 | 1 => range.start.to_string(),
        _ => format!("{}-{}", range.start, range.end - 1),
    };
    let mut parts: Vec<String> = ranges.iter().take(MOST_RANGES_SAID).map(one).collect();
    let last = if ranges.len() > MOST_RANGES_SAID { "more".into() } else { parts.pop().unwrap_or_default() };
    match (parts.is_empty(), last.contains('-')) {
        (true, false) => format!("{noun} {last}"),
        (true, true) => format!("{noun}s {last}"),
        (false, _) => format!("{noun}s {} and {last}", parts.join(", ")),
    }
}

impl Objection {
    fn in_layers(&self) -> String {
        let count = self.layers.iter().fold(0u64, |sum, it| sum.saturating_add(it.end.saturating_sub(it.start)));
        if count == self.checked_layers && count > 2 {
            format!("in all {count} layers")
        } else {
            format!("in {}", listed("layer", &self.layers))
        }
    }

    /// `rank` is that of the request, whose own steps need no rank.
    pub fn clause(&self, request: &Name, rank: u32) -> String {
        let step_of = |origin: &Origin| match origin.rank == rank {
            true => format!("step {}", origin.step),
            false => format!("step {} of rank {}", origin.step, origin.rank),
        };
        let verb = |origin: &Origin| if origin.was_received { "received" } else { "wrote" };
        let expected = match &self.expected {
            Some(origin) => format!("what {} {}", step_of(origin), verb(origin)),
            None => "its own".into(),
        };
        let subject = match self.kind {
            StateKind::KvCache => format!("its KV cache at {}", listed("position", &self.positions)),
            StateKind::Recurrent => "its recurrent state".into(),
        };
        let found = match &self.found {
            Found::Unknown => String::new(),
            Found::Zeros => ": it holds zeros".into(),
            Found::Foreign { origin, positions, is_all } => {
                let whose =
                    if origin.request == *request { "itself".into() } else { format!("request {}", origin.request) };
                let place = match self.kind {
                    StateKind::KvCache => format!(" at {}", listed("position", std::slice::from_ref(positions))),
                    StateKind::Recurrent => String::new(),
                };
                let part = if *is_all { "it" } else { "a part of it" };
                format!(": {part} holds what {} {} for {whose}{place}", step_of(origin), verb(origin))
            }
        };
        format!("{subject} is not {expected}, {}{found}", self.in_layers())
    }
}

impl Alarm {
    /// It says neither the step nor the request, and shows no token.
    pub fn clause(&self, rank: u32) -> String {
        match &self.cause {
            Cause::State(objection) => objection.clause(&self.request.clone().unwrap_or_default(), rank),
            Cause::Nonsense { from, tokens } => format!(
                "its text looks like garbage from position {from} on: the model was unsure of nearly all of those {tokens} tokens"
            ),
            Cause::Loop { from, tokens, period: 1 } => {
                format!("its text repeats from position {from} on: one token comes {tokens} times in a row")
            }
            Cause::Loop { from, tokens, period } => format!(
                "its text repeats from position {from} on: the same {period} tokens come {} times in a row",
                tokens / period.max(&1)
            ),
            Cause::NanLogits { position } => format!("its logits for position {position} are NaN"),
            Cause::UnlikelyPrompt { surprise, chance } => format!(
                "its text is bound to be garbage: the model predicts its own prompt worse than chance, by {surprise:.1} nats a token against {chance:.1}"
            ),
            Cause::DraftsRejected { lately, before } => {
                format!("the acceptance of drafts has collapsed, from {:.0}% to {:.0}%", 100.0 * before, 100.0 * lately)
            }
        }
    }
}
