//! What a dump lacks of what was asked for, in words. Every command that reads a dump says these.

use probe_core::dump::{Dump, Ending};
use probe_core::format::manifest::BYPASSED;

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
