//! What went wrong with whole requests: their caches, their texts and their drafts.

use probe_core::dump::Dump;
use probe_core::format::alarm::{Alarm, Cause, StateKind, Story, Tally};
use probe_core::format::record::CallKind;
use probe_core::watch::MOST_ALARMS;

use super::{Finding, Kind, texts};
use crate::Result;
use crate::base::damaged_cache::DamagedCache;
use crate::base::place::{Place, Spot};
use crate::base::words::{counted, grouped};
use crate::import::tokenizer::Tokenizer;
use crate::semantics::alarms::{self, RankAlarm};
use crate::semantics::listing::Here;
use crate::semantics::{engines, history, runs};

const TOKENS_SHOWN: usize = 16;
const CACHE_ADVICE: &str = "Look at what else writes to the cache: offloading, a transfer between engines, or the \
    reuse of a prefix. Turn those off one at a time.";
const GARBAGE_ADVICE: &str =
    "Record this prompt with tensors, and run `probe replay` on that dump, or `probe compare` against a golden run.";
const DRAFTS_ADVICE: &str = "Unless the requests have changed, the drafter or its cache is damaged. \
    Record a request with tensors, and compare it with a run that does not speculate.";

pub(super) struct Watched {
    /// One for each request.
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
}

pub(super) fn examine(dump: &Dump) -> Result<Watched> {
    let mut by_engine = dump.clone();
    engines::split_twins(&mut by_engine, None)?;
    let tokens = history::tokens_of(&by_engine, &Here)?;
    let mut alarms = alarms::of_dump(&by_engine, &tokens)?;
    if !dump.ranks[0].manifest.watch {
        let of_the_process = |it: RankAlarm| match dump.rank(it.rank) {
            Some(_) => it,
            None => RankAlarm { rank: dump.ranks[0].number(), ..it },
        };
        alarms.extend(texts::garbage(&by_engine, &tokens)?.into_iter().map(of_the_process));
    }
    // A cache is checked when its request ends, and is the cause of what the text did before that.
    alarms.sort_by_key(|it| (!alarms::is_of_state(&it.alarm), it.alarm.step));
    let mut findings = Vec::<Finding>::new();
    for finding in alarms.into_iter().map(finding) {
        match findings.iter_mut().find(|root| root.request.is_some() && root.request == finding.request) {
            Some(root) => {
                root.story =
                    root.story.take().into_iter().chain(finding.story.clone()).max_by_key(|it| it.generated.len());
                root.consequences.push(Finding { story: None, advice: None, ..finding });
                root.consequence_count += 1;
            }
            None => findings.push(finding),
        }
    }
    if let Some(tokenizer) = findings.first().and_then(|_| runs::tokenizer(dump)) {
        findings.iter_mut().for_each(|it| it.last_words = it.story.as_ref().map(|story| last_words(story, &tokenizer)));
    }
    Ok(Watched { findings, notes: notes(dump) })
}

fn finding(RankAlarm { rank, alarm }: RankAlarm) -> Finding {
    let (message, cache) = (alarm.clause(rank), DamagedCache::of_alarm(&alarm));
    let Alarm { step, request, cause, story } = alarm;
    let (kind, what, advice) = match cause {
        Cause::State(objection) if objection.kind == StateKind::Recurrent => {
            (Kind::Cache, "recurrent state", CACHE_ADVICE)
        }
        Cause::State(_) => (Kind::Cache, "KV cache", CACHE_ADVICE),
        Cause::DraftsRejected { .. } => (Kind::Drafts, "drafts", DRAFTS_ADVICE),
        Cause::Nonsense { .. } | Cause::Loop { .. } | Cause::NanLogits { .. } | Cause::UnlikelyPrompt { .. } => {
            (Kind::Garbage, "text", GARBAGE_ADVICE)
        }
    };
    let place = Place::outside_the_model(step, rank, what);
    let spot = Spot { place, kind: CallKind::Note, call: None, source: Default::default() };
    Finding {
        request: request.map(|name| name.to_string()),
        advice: Some(advice.into()),
        cache,
        story: story.filter(|story| !story.prompt.is_empty()),
        ..Finding::new(spot, kind, usize::MAX, message)
    }
}

/// The end of its text, as words.
fn last_words(story: &Story, tokenizer: &Tokenizer) -> String {
    tokenizer.text(last_tokens(story))
}

fn last_tokens(story: &Story) -> &[i64] {
    &story.generated[story.generated.len().saturating_sub(TOKENS_SHOWN)..]
}

pub(super) fn story_lines(story: &Story, words: Option<&str>) -> Vec<(&'static str, String)> {
    let mut clauses = vec![format!("began at step {} with {}", story.first_step, counted(story.prompt.len(), "token"))];
    if story.reused > 0 {
        clauses.push(format!("had {} of them from a cache or another engine", grouped(story.reused)));
    }
    clauses.extend(story.adapter.as_ref().map(|adapter| format!("used the adapter {adapter}")));
    if !story.generated.is_empty() {
        clauses.push(format!("had generated {}", grouped(story.generated.len() as u64)));
    }
    if story.drafts > 0 {
        clauses.push(format!("accepted {} of {}", grouped(story.accepted_drafts), counted(story.drafts, "draft")));
    }
    let mut lines = vec![("request", clauses.join("; "))];
    let last = last_tokens(story);
    if !last.is_empty() {
        let ids: Vec<String> = last.iter().map(i64::to_string).collect();
        let shown = words.map_or(ids.join(" "), |words| format!("{words:?}"));
        lines.push(("last tokens", format!("{shown} (--json has the prompt and the whole text)")));
    }
    lines
}

/// The ranks of one replica see the same requests, so the busiest stands for all.
fn most(dump: &Dump, count: fn(&Tally) -> u64) -> u64 {
    dump.ranks.iter().map(|rank| count(&rank.watch.tally)).max().unwrap_or(0)
}

pub(super) fn clean_sentence(dump: &Dump) -> String {
    format!(
        "Nothing wrong: the watch has seen {} and {}, and checked {} of the cache{}.",
        counted(most(dump, |tally| tally.requests), "request"),
        counted(most(dump, |tally| tally.tokens), "generated token"),
        counted(most(dump, |tally| tally.checked_pages), "page"),
        if dump.ranks.len() > 1 { " on its busiest rank" } else { "" }
    )
}

fn notes(dump: &Dump) -> Vec<String> {
    let mut notes = Vec::from_iter(runs::not_in_ledger(dump).map(|what| format!("The ledger does not cover {what}.")));
    if let alarms @ 1.. = most(dump, |tally| tally.alarms).saturating_sub(MOST_ALARMS) {
        notes.push(format!("The watch has raised {}, which it only counted.", counted(alarms, "further alarm")));
    }
    if let pages @ 1.. = most(dump, |tally| tally.unknown_pages) {
        let pages = counted(pages, "page");
        notes.push(format!(
            "An engine read {pages} that it was not seen to write, as after a transfer. It checked those from then on."
        ));
    }
    if let lost @ 1.. = most(dump, |tally| tally.lost_notes) {
        notes.push(format!("The watch lost {}, so it may have missed something.", counted(lost, "note")));
    }
    notes
}
