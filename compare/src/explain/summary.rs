//! The verdict's sentence, and those on how much it rests on.

use super::Explanation;
use crate::align::Alignment;
use crate::base::words::{counted, grouped, share, some_of};
use crate::judge::{Coverage, JudgedRank, Power, Ruling, Term, Verdict};
use crate::semantics::runs;

/// `cause` is the explanation of the ruling's.
pub fn sentence(
    alignment: &Alignment,
    ranks: &[JudgedRank],
    ruling: &Ruling<'_>,
    cause: Option<&Explanation>,
) -> String {
    match (ruling.verdict, cause, ruling.doubts.first()) {
        (Verdict::Diverged, Some(cause), _) => of_divergence(alignment, cause),
        (_, _, Some(doubt)) => {
            let agrees =
                ruling.counts.coverage.compared > 0 && cause.is_none() && doubt.kind.leaves_the_rest_standing();
            format!("inconclusive because {}{}.", doubt.message, if agrees { "; what was compared agrees" } else { "" })
        }
        (_, _, None) => {
            let sentence = of_match(alignment, ranks, &ruling.counts.coverage, ruling.power.as_ref());
            let golden = alignment.dumps().golden;
            if runs::is_replay_of_some_layers(golden) {
                let layers = some_of(&golden.ranks[0].manifest.modules, 2);
                return sentence.replacen("match", &format!("match in {layers} alone,"), 1);
            }
            if alignment.dumps().any(runs::left_backward_out) {
                let rest = sentence.trim_end_matches('.').replacen("match", "match in the forward pass,", 1);
                return format!("{rest}; the backward pass was not recorded, so no gradient was compared.");
            }
            sentence
        }
    }
}

fn of_divergence(
    alignment: &Alignment,
    Explanation { sentence, place, token, alone_among, looks_like, .. }: &Explanation,
) -> String {
    let mut when = place.when(alignment.dumps().target.ranks.len() > 1 || place.rank > 0);
    if let Some((request, position)) = token {
        when += &format!(" (request {request}, position {position})");
    }
    let cause = looks_like.as_ref().filter(|it| it.is_cause()).map(|cause| format!("; {}", cause.text));
    let alone = alone_among.map(|count| format!("; of {}, that one alone shows a fault", counted(count, "request")));
    let when = if alignment.dumps().all(runs::is_checkpoint) { String::new() } else { format!(" at {when}") };
    format!("diverged{when}: {sentence}{}{}.", cause.unwrap_or_default(), alone.unwrap_or_default())
}

fn of_match(alignment: &Alignment, ranks: &[JudgedRank], coverage: &Coverage, power: Option<&Power>) -> String {
    let scope = format!("{} in {}", counted(coverage.compared, "tensor"), counted(coverage.steps, "step"));
    if 2 * coverage.from_statistics > coverage.compared - coverage.identical {
        return format!(
            "match as far as statistics show, over {scope}: they miss moved values and faults in a few elements."
        );
    }
    let peaks = ranks.iter().filter_map(|rank| rank.tally.peak.as_ref());
    let Some(peak) = peaks.reduce(|worst, next| if next.error > worst.error { next } else { worst }) else {
        let how = if coverage.identical == coverage.compared { "exactly" } else { "where it counts" };
        return format!("match {how}: no difference in {scope}.");
    };
    let mut bound = match ranks.iter().filter_map(|rank| rank.tally.precision).max() {
        Some(precision) if !peak.is_by_threshold => format!("{precision} rounding"),
        _ => "the thresholds".into(),
    };
    if alignment.dumps().all(runs::is_checkpoint) {
        let (all, largest) = (counted(coverage.compared, "tensor"), share(peak.error));
        return format!(
            "match within {bound}: all {all} agree, and the largest difference is {largest}, in {}.",
            peak.op
        );
    }
    if ranks[0].is_replay {
        bound += ", each op on its own";
    }
    // In a replay, the typical op of a quantised model is one of those that are not quantised.
    let caught = power.map(|power| match power.limited_by {
        Term::Quantisation if ranks[0].is_replay => {
            format!("; no op could hide a fault of more than {}", share(power.weakest))
        }
        _ => format!(
            "; each op is judged by what it adds, and a typical one could hide no more than {}",
            share(power.typical)
        ),
    });
    let bounded = power.and_then(|power| power.bounded_attention).map(|error| {
        format!("; attention was only bounded, so a fault under {} could pass there in a single step", share(error))
    });
    let bounded = bounded.or(power.and_then(|power| power.sketched_attention).map(|error| {
        format!("; a long prompt was mostly sketched, so attention could be {} off in a single row of it", share(error))
    }));
    let op = &peak.op;
    format!(
        "match within {bound}: over {scope}, the error {} {} in {op}{}{}.",
        if power.is_some() && !ranks[0].is_replay { "builds up to" } else { "is at most" },
        share(peak.error),
        caught.unwrap_or_default(),
        bounded.unwrap_or_default()
    )
}

/// Where a match says least, and why.
pub(super) fn weakest_place(power: &Power) -> String {
    let because = match power.limited_by {
        Term::Rounding => "of its rounding",
        Term::Quantisation => "of its quantisation",
        Term::Upstream => "of the error in what it is given",
        Term::Softmax => "a softmax magnifies error",
        Term::Routing => "it does not show which experts it chose",
    };
    let (place, error) = (power.weakest_at.name(), share(power.weakest));
    format!("The check is weakest at {place}, where a fault under {error} could pass, because {because}.")
}

pub fn coverage_sentence(coverage: &Coverage) -> String {
    let listed = |counts: &[(u64, &str)]| {
        let parts =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{} {what}", grouped(*count)));
        Some(parts.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
    };
    let within = listed(&[
        (coverage.identical, "identical"),
        (coverage.from_summaries, "by their sketches"),
        (coverage.from_some_rows, "by some whole rows and sketches of the others"),
        (coverage.from_statistics, "by their statistics"),
    ]);
    let beside = listed(&[
        (coverage.target_only, "only in the target"),
        (coverage.golden_only, "only in the golden run"),
        (coverage.not_recorded, "not recorded"),
        (coverage.not_comparable, "not comparable"),
    ]);
    format!(
        "Compared {}{} in {}{}{}.",
        counted(coverage.compared, "tensor"),
        within.map(|list| format!(" ({list})")).unwrap_or_default(),
        counted(coverage.steps, "step"),
        if coverage.ranks > 1 { format!(" of {} ranks", coverage.ranks) } else { String::new() },
        beside.map(|list| format!("; left out {list}")).unwrap_or_default(),
    )
}
