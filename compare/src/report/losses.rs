//! What a dump lacks of what was asked for, in words. Every command that reads a dump says these.

use probe_core::dump::{Dump, Ending};
use probe_core::format::manifest::{BYPASSED, LAYERS_ONLY, LOST_BECAUSE};

use crate::words::{counted, numbered};

/// Clauses about `subject`, such as "the target". Gaps inside steps are known only once the steps are read.
pub fn of(dump: &Dump, subject: &str) -> Vec<String> {
    let mut clauses = Vec::new();
    let missing: Vec<u64> = dump.missing_ranks().into_iter().map(u64::from).collect();
    if !missing.is_empty() {
        clauses.push(format!("{subject} lacks {}", numbered("rank", &missing)));
    }
    for rank in &dump.ranks {
        let subject =
            if dump.ranks.len() > 1 { format!("rank {} of {subject}", rank.number()) } else { subject.into() };
        let when = rank.steps.last().map_or("before its first step".into(), |step| format!("in or after step {step}"));
        match &rank.ending {
            Ending::Closed => {}
            Ending::Failed(reason) => clauses.push(format!("{subject} stopped recording {when} ({reason})")),
            Ending::Torn(_) => {
                clauses.push(format!("{subject} breaks off {when}: it was killed, cut short or is still being written"))
            }
        }
        clauses.extend(
            rank.source.short_files().iter().map(|file| format!("the file {} is missing or cut short", file.display())),
        );
        if let Some(first) = rank.gaps.iter().map(|gap| gap.first_step).min() {
            let dropped = counted(rank.dropped_records(), "record");
            clauses.push(match rank.manifest.settings.get(BYPASSED) {
                Some(by) => format!("{subject} did not record all of step {first} and perhaps later ones, which ran in {by}"),
                None => format!("{subject} dropped {dropped} from step {first} on, with its queue full (on_full=\"block\" loses nothing)"),
            });
        }
    }
    clauses
}

/// Why tensors were not kept whole, with the option that would have kept them.
pub fn cause(dump: &Dump) -> &str {
    if let Some(cause) = dump.ranks.iter().find_map(|rank| rank.manifest.settings.get(LOST_BECAUSE)) {
        cause
    } else if dump.ranks.iter().any(|rank| !rank.source.short_files().is_empty()) {
        "a file is missing or cut short"
    } else {
        "its queue was full (on_full=\"block\" loses nothing)"
    }
}

pub fn lost(dump: &Dump, subject: &str, tensors: u64) -> Option<String> {
    (tensors > 0).then(|| format!("{subject} lost {}, as {}", counted(tensors, "tensor"), cause(dump)))
}

pub fn reduced(dump: &Dump, subject: &str, tensors: u64) -> Option<String> {
    (tensors > 0)
        .then(|| format!("{subject} kept only summaries of {}, as {}", counted(tensors, "tensor"), cause(dump)))
}

pub fn layers_only(dump: &Dump, subject: &str) -> Option<String> {
    let scope = dump.ranks.iter().find_map(|rank| rank.manifest.settings.get(LAYERS_ONLY))?;
    Some(format!("{subject} holds only each layer's result {scope}, so a fault there is placed by its layer"))
}
