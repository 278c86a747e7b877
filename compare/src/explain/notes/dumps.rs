//! Notes on the dumps as wholes.

use crate::align::Alignment;
use crate::base::words::{counted, some_of};
use crate::base::{Run, losses};
use crate::import;
use crate::judge::Ruling;
use crate::semantics::{denoising, runs};

/// The first step that lacks a record.
pub fn first_loss(alignment: &Alignment, ruling: &Ruling<'_>) -> Option<u64> {
    let gaps = alignment.dumps().into_iter().flat_map(|dump| &dump.ranks).flat_map(|rank| &rank.gaps);
    gaps.map(|gap| gap.first_step).chain(ruling.counts.first_loss).min()
}

/// Clauses.
pub fn remarks(alignment: &Alignment, ruling: &Ruling<'_>) -> Vec<String> {
    let mut clauses = Vec::new();
    for run in Run::BOTH {
        let dump = alignment.dumps()[run];
        clauses.extend(losses::reduced(dump, run, ruling.counts.gaps[run].reduced));
        clauses.extend(losses::layers_only(dump, run));
        for (rank, model) in dump.ranks.iter().filter_map(|rank| Some((rank.number(), runs::second_engine(rank)?))) {
            clauses
                .push(format!("in {run}, {model} is a second engine with the same weights, and counts as rank {rank}"));
        }
        if runs::follows(dump) && denoising::has_noise(&dump.ranks[0]).is_ok_and(|has_noise| has_noise) {
            clauses.push(format!("{run} was given another run's noise"));
        } else if runs::follows(dump) {
            let overruled: usize = alignment.pairing().tokens[run].steps.values().map(|rows| rows.overruled).sum();
            let overruled = counted(overruled, "token");
            clauses.push(format!(
                "{run} was made to follow another run's tokens, and had itself chosen otherwise for {overruled}"
            ));
        }
    }
    if alignment.dumps().any(runs::left_backward_out) {
        clauses.push("to compare gradients, record both runs with backward=True, or with `--backward`".into());
    }
    clauses.extend(ruling.filtered.iter().cloned());
    clauses
}

/// Clauses.
pub fn lone_calls(ruling: &Ruling<'_>) -> Vec<String> {
    let runs = Run::BOTH.into_iter().filter(|&run| !ruling.counts.only_in[run].is_empty());
    runs.map(|run| format!("only {run} has {}", some_of(&ruling.counts.only_in[run], 3))).collect()
}

/// Sentences on how far a verdict on these dumps can be trusted.
pub fn trust(alignment: &Alignment, ruling: &Ruling<'_>) -> Vec<String> {
    let dumps = alignment.dumps();
    let is_within_one_run = alignment.pairing().is_within_one_run;
    let notes = [
        (is_within_one_run, "Each request was held against the first that has the same prompt."),
        (dumps.target.is_same_run(dumps.golden) && !is_within_one_run, "Both dumps are of the very same run."),
        (
            ruling.counts.coverage.from_statistics > 0,
            "Minimum, maximum, mean and norm show only gross faults, and may show one late. Tensors show more, and so do probe's own summaries.",
        ),
        (
            import::origin(dumps.target) == Some(import::LOOSE_FILES),
            "Loose files do not say what ran first, so they were taken in the order of their names.",
        ),
    ];
    notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect()
}
