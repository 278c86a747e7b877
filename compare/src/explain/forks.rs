//! Forks, in words.

use std::collections::BTreeMap;

use super::Explanation;
use crate::base::place::Place;
use crate::base::words::{counted, rounded, token};
use crate::judge::{Fork, ForkCause, Kind};

/// Of each cause.
const MOST_FORKS_TOLD: usize = 3;

fn choices(fork: &Fork) -> String {
    let tokens = fork.tokens.map(|ids| {
        let [target, golden] = [0, 1].map(|run| token(ids[run], fork.words.as_ref().map(|words| &words[run][..])));
        format!("the target takes {target} and the golden run {}", golden.trim_start_matches("token "))
    });
    let margins = fork.margins.map(|margins| {
        let [target, golden] = margins.map(|lead| match lead {
            0.0 => "level".into(),
            _ => format!("{} {}", rounded(lead.abs()), if lead > 0.0 { "ahead" } else { "behind" }),
        });
        format!("; by its own logits, the target's token is {target}, and the golden run's is {golden}")
    });
    tokens.unwrap_or("the runs take other tokens".into()) + &margins.unwrap_or_default()
}

/// For a fork that is the first thing to be wrong.
pub fn explain(fork: &Fork) -> Explanation {
    let mut place = fork.place.clone();
    let (kind, sentence) = if fork.cause == ForkCause::Sampler {
        place = Place::of_sampler(place.step, place.rank);
        (Kind::Sampler, format!("the logits agree and the sampler's choice does not: {}", choices(fork)))
    } else {
        (Kind::Value, format!("two logits of {} are much further off than the rest: {}", place.op, choices(fork)))
    };
    Explanation::plain(sentence, place, kind, Some((fork.request.clone(), fork.position)))
}

/// Clauses. Forks whose cause is not known are among the doubts.
pub(super) fn remarks(forks: &[Fork]) -> Vec<String> {
    let mut counts = BTreeMap::<ForkCause, usize>::new();
    let mut clauses = Vec::new();
    for fork in forks {
        let count = counts.entry(fork.cause).or_default();
        *count += 1;
        let ending = match fork.cause {
            _ if *count > MOST_FORKS_TOLD => continue,
            ForkCause::NearTie => format!(" on a near-tie, which is no fault: {}", choices(fork)),
            ForkCause::Divergence => ", after the divergence".into(),
            ForkCause::Beam => ", where the search keeps another of its best candidates".into(),
            ForkCause::Sampler => " in the sampler".into(),
            ForkCause::WideMargin | ForkCause::NotGreedy | ForkCause::Unknown => continue,
        };
        clauses.push(fork.beginning() + &ending);
    }
    if counts.values().any(|&count| count > MOST_FORKS_TOLD) {
        clauses.push(format!("--json lists all {}", counted(forks.len(), "fork")));
    }
    clauses
}
