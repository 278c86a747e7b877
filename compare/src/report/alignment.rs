//! What lining the runs up found, in words: forks, routing flips, and the mapping.

use std::collections::BTreeMap;

use super::coverage::Survey;
use super::{Divergence, steps};
use crate::JudgedRank;
use crate::align::Alignment;
use crate::align::forks::{Cause, Fork};
use crate::align::tokens::Unit;
use crate::judge::{Kind, Status};
use crate::words::{counted, number, some_of};

const MOST_FORKS_TOLD: usize = 3;

/// A fork that comes at or after a divergence follows from it.
pub fn forks(alignment: &Alignment, diverged_at: Option<u64>, redact: bool) -> Vec<Fork> {
    let settle = |fork: &Fork| Fork {
        cause: if diverged_at.is_some_and(|step| step <= fork.place.step) { Cause::Divergence } else { fork.cause },
        tokens: fork.tokens.filter(|_| !redact),
        ..fork.clone()
    };
    alignment.forks.iter().map(settle).collect()
}

fn choices(fork: &Fork) -> String {
    let tokens = fork.tokens.map(|[ours, theirs]| format!("the target takes token {ours} and the golden run {theirs}"));
    let margins = fork
        .margins
        .map(|[ours, theirs]| format!(", which lead by {} and {} in their own logits", number(ours), number(theirs)));
    tokens.unwrap_or("the runs take other tokens".into()) + &margins.unwrap_or_default()
}

/// The first fault: the divergence, or a fork before it that nothing explains.
pub fn faulty_fork(forks: &[Fork], explained: Option<(String, Divergence)>) -> Option<(String, Divergence)> {
    let is_earlier =
        |fork: &&Fork| explained.as_ref().is_none_or(|(_, divergence)| fork.place.step < divergence.place.step);
    let Some(fork) =
        forks.iter().filter(is_earlier).find(|fork| matches!(fork.cause, Cause::Sampler | Cause::Divergence))
    else {
        return explained;
    };
    let (mut place, choices) = (fork.place.clone(), choices(fork));
    let (kind, sentence) = match fork.cause {
        Cause::Sampler => {
            (place.module, place.op, place.slot) = (None, "sampler".into(), None);
            (Kind::Sampler, format!("the logits agree and the sampler's choice does not: {choices}"))
        }
        _ => (Kind::Value, format!("two logits of {} are much further off than the rest: {choices}", place.op)),
    };
    let (request, position) = (Some(fork.request.clone()), Some(fork.position));
    Some((
        sentence,
        Divergence {
            place,
            kind,
            request,
            position,
            looks_like: None,
            metrics: None,
            explained: None,
            evidence: vec![],
            context: vec![],
        },
    ))
}

pub fn add_to_survey(survey: &mut Survey, alignment: &Alignment, forks: &[Fork], ranks: &[JudgedRank], redact: bool) {
    survey.gaps = survey.gaps.saturating_add(alignment.gaps);
    survey.doubts.extend(alignment.doubts.iter().cloned());
    survey.remarks.extend(alignment.remarks.iter().cloned());
    let mut told = BTreeMap::<u8, usize>::new();
    for fork in forks {
        let start = format!("request {} forks at position {}", fork.request, fork.position);
        let (clauses, text) = match fork.cause {
            Cause::NearTie => {
                (&mut survey.remarks, format!("{start} on a near-tie, which is no fault: {}", choices(fork)))
            }
            Cause::Divergence => (&mut survey.remarks, format!("{start}, after the divergence")),
            Cause::Sampler => (&mut survey.remarks, format!("{start} in the sampler")),
            Cause::NotGreedy => (
                &mut survey.doubts,
                format!(
                    "{start}, where the golden run did not take its best token; decode greedily, or feed both runs the same tokens"
                ),
            ),
            Cause::Unknown => (
                &mut survey.doubts,
                format!(
                    "{start}, and without the elements of the logits a near-tie cannot be told from a wrong choice"
                ),
            ),
        };
        let count = told.entry(fork.cause as u8).or_default();
        *count += 1;
        clauses.extend((*count <= MOST_FORKS_TOLD).then_some(text));
    }
    if told.values().any(|&count| count > MOST_FORKS_TOLD) {
        survey.remarks.push(format!("--json lists all {}", counted(forks.len(), "fork")));
    }
    add_flips(survey, alignment, ranks, redact);
    let Some(mapping) = &alignment.mapping else { return };
    let mut surprises: Vec<_> = mapping.surprises().collect();
    surprises.sort_by_key(|(name, recipe)| {
        (std::cmp::Reverse((recipe.terms.len(), recipe.sections.len())), !name.contains(":output"))
    });
    if !surprises.is_empty() {
        let examples = some_of(surprises.iter().map(|(name, recipe)| format!("{name} = {recipe}")), 1);
        survey.remarks.push(format!("names were mapped, as in {examples}; --write-mapping FILE gives all"));
    }
    survey.doubts.extend(unseen_layer(ranks));
}

fn unseen_layer(ranks: &[JudgedRank]) -> Option<String> {
    let mut layers = BTreeMap::<&str, bool>::new();
    for view in steps(ranks) {
        for (pair, assessment) in
            view.measured.pairs.iter().zip(&view.judged.assessments).filter(|(pair, _)| pair.is_output)
        {
            let name = &view.measured.calls[pair.call as usize].name;
            let parts = name.split('.').position(|part| part.parse::<u32>().is_ok());
            let Some(end) =
                parts.map(|number| name.split('.').take(number + 1).map(|part| part.len() + 1).sum::<usize>() - 1)
            else {
                continue;
            };
            *layers.entry(&name[..end]).or_default() |= !matches!(assessment.status, Status::Skipped(_));
        }
    }
    let unseen = some_of(layers.into_iter().filter(|(_, is_seen)| !is_seen).map(|(layer, _)| layer), 3);
    (!unseen.is_empty()).then(|| format!("nothing in {unseen} could be lined up"))
}

fn add_flips(survey: &mut Survey, alignment: &Alignment, ranks: &[JudgedRank], redact: bool) {
    let flips = || {
        steps(ranks.get(..1).unwrap_or_default())
            .flat_map(|view| view.measured.flips.iter().map(move |flip| (view.measured, flip)))
    };
    let Some((step, first)) = flips().next() else { return };
    let rows = alignment
        .tokens
        .steps
        .get(&step.step)
        .map(|rows| rows.rows(Unit::Token))
        .filter(|rows| rows.len() == first.tokens as usize);
    let place = match rows.and_then(|rows| rows[first.rows[0] as usize]).filter(|_| !redact) {
        Some(token) => {
            format!("position {} of request {}", token.position, alignment.tokens.requests[token.request as usize].name)
        }
        None => format!("row {}", first.rows[0]),
    };
    let flipped: usize = flips().map(|(_, flip)| flip.rows.len()).sum();
    survey.remarks.push(format!(
        "routing flips at a near-tie for {}, whose later differences are put down to that; the first is {place} in {} at step {}, by a margin of {}",
        counted(flipped, "token"),
        step.calls[first.call as usize].label(),
        step.step,
        number(first.margin.into()),
    ));
    let in_all: usize = alignment.tokens.steps.values().map(|rows| rows.rows(Unit::Token).len()).sum();
    if 2 * flipped > in_all.max(first.tokens as usize) {
        survey.doubts.push("most tokens went to other experts at a near-tie, and were not followed from there".into());
    }
}
