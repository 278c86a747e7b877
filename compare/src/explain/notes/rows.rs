//! Clauses on how rows and names were paired, and on rows that went their own way.

use std::cmp::Reverse;

use crate::align::Alignment;
use crate::base::words::{counted, grouped, share, some_of};
use crate::judge::{self, JudgedRank, Status, TokenCounts};
use crate::semantics::tokens::Unit;

pub fn remarks(alignment: &Alignment, ranks: &[JudgedRank], redact: bool) -> Vec<String> {
    let has_padding = judge::notable_steps(ranks).any(|view| view.measured.padding_left_out);
    let clauses = [
        alignment.is_by_token().then(|| by_token(alignment)),
        flips(alignment, ranks, redact),
        has_padding.then(|| "rows that the attention mask marks as padding were left out".into()),
    ];
    clauses.into_iter().flatten().collect()
}

fn by_token(alignment: &Alignment) -> String {
    let counts = TokenCounts::of(alignment);
    if alignment.pairing().tokens.target.are_samples() {
        return format!(
            "{} lined up by content, since the runs batch them in other ways",
            counted(counts.paired, "sample")
        );
    }
    let left_out = [(counts.after_a_fork, "after a fork"), (counts.unpaired, "that the golden run did not compute")];
    let left_out: Vec<_> = left_out
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, why)| format!("{} {why}", grouped(count)))
        .collect();
    let left_out = if left_out.is_empty() { String::new() } else { format!("; left out {}", left_out.join(" and ")) };
    let (tokens, requests) = (counted(counts.paired, "token"), counted(counts.requests, "request"));
    format!("rows were paired by token: {tokens} of {requests}{left_out}")
}

pub fn mapped_names(alignment: &Alignment) -> Option<String> {
    let mapping = alignment.mapping()?;
    let mut surprises: Vec<_> = mapping.surprises().collect();
    surprises.sort_by_key(|(name, recipe)| {
        (Reverse((recipe.terms.len(), recipe.sections.len())), !crate::semantics::paths::is_of_output(name))
    });
    let example = some_of(surprises.iter().map(|(name, recipe)| format!("{name} = {recipe}")), 1);
    (!surprises.is_empty()).then(|| format!("names were mapped, as in {example}; --write-mapping FILE gives all"))
}

/// Ranks make the same choices, so the first speaks for all.
fn flips(alignment: &Alignment, ranks: &[JudgedRank], redact: bool) -> Option<String> {
    let (flipped, made) = ranks.first().map(|rank| (rank.tally.flips, rank.tally.choices)).filter(|it| it.0 > 0)?;
    let (view, pair, row, row_count) = judge::notable_pairs(&ranks[..1]).find_map(|(view, pair)| {
        let choice = view.measured.difference(pair).metrics()?.choice.as_ref()?;
        let row = choice.replaced.iter().position(|replaced| replaced.is_some_and(|share| share > 0.0))?;
        (view.judged.assessments[pair].status == Status::Rounding).then_some((view, pair, row, choice.replaced.len()))
    })?;
    let tokens = &alignment.pairing().tokens.target;
    let rows = alignment.rows(view.measured.rank, view.measured.step).map(|rows| rows.rows(Unit::Token));
    let place = match rows.filter(|rows| rows.len() == row_count).and_then(|rows| rows[row]) {
        Some(token) if !redact => {
            format!("position {} of request {}", token.position, tokens.requests[token.request as usize].name)
        }
        _ => format!("row {row}"),
    };
    Some(format!(
        "routing flips at a near-tie in {} of {} ({}), and those tokens' error there is put down to that; the first is {place} in {} at step {}",
        grouped(flipped as u64),
        counted(made, "choice"),
        share(flipped as f64 / made as f64),
        view.measured.call_of(pair).label(),
        view.measured.step,
    ))
}
