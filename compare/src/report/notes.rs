//! What else the reader should know, beside the verdict.

use std::collections::BTreeMap;

use probe_core::dump::Dump;
use probe_core::format::record::CallKind;

use rustc_hash::FxHashSet;

use super::{StepView, Verdict, first_finding, steps};
use crate::judge::weights::{Standing, standing};
use crate::judge::{Settings, Status};
use crate::measure::metrics::Basis;
use crate::measure::step::MeasuredCall;
use crate::measure::values::{Difference, Skip};
use crate::words::{counted, share, some_of};
use crate::{JudgedRank, import, replay};

/// With this much error from rounding alone, a jump to several times as much is no longer possible.
pub const LOUD_NOISE: f32 = 0.35;

fn pairs(ranks: &[JudgedRank]) -> impl Iterator<Item = (StepView<'_>, usize)> {
    steps(ranks).flat_map(|view| (0..view.measured.pairs.len()).map(move |pair| (view, pair)))
}

pub fn largest_error(ranks: &[JudgedRank]) -> Option<(StepView<'_>, usize, f32)> {
    let judged = pairs(ranks).filter(|(view, pair)| view.judged.assessments[*pair].limit > 0.0);
    let errors =
        judged.filter_map(|(view, pair)| Some((view, pair, view.measured.difference(pair).metrics()?.signals.error)));
    errors.reduce(|worst, next| if next.2 > worst.2 { next } else { worst })
}

pub fn gather(dumps: [&Dump; 2], ranks: &[JudgedRank], settings: &Settings, verdict: Verdict) -> Vec<String> {
    let same_run = dumps[0].is_same_run(dumps[1]);
    let unused = settings.thresholds.iter().filter(|threshold| {
        !steps(ranks)
            .any(|view| (0..view.measured.calls.len()).any(|call| threshold.covers(view.measured, call as u32)))
    });
    let padded = steps(ranks).any(|view| view.measured.padding_left_out);
    let mut notes: Vec<String> = unused.map(|t| format!("The threshold for {:?} covers no op.", t.pattern())).collect();
    notes.extend(same_run.then(|| "Both dumps are of the very same run.".into()));
    notes.extend(padded.then(|| "Rows that the attention mask marks as padding were left out.".into()));
    notes.extend(trust(dumps, ranks));
    notes.extend(not_comparable(ranks));
    notes.extend(weights(ranks, settings).into_iter().filter(|_| !replay::is_of_operators(dumps[1])));
    match verdict {
        Verdict::Diverged => notes.extend(later_findings(ranks).filter(|_| !replay::is_replay(dumps[1]))),
        _ => notes.extend(
            [spikes, narrowing, shared_non_finite, shared_exception, hidden_result, texts]
                .iter()
                .filter_map(|note| note(ranks)),
        ),
    }
    notes
}

/// How far a verdict on another tool's dump can be trusted.
fn trust(dumps: [&Dump; 2], ranks: &[JudgedRank]) -> Vec<String> {
    let by_statistics = |(view, pair): (StepView<'_>, usize)| {
        view.measured.difference(pair).metrics().is_some_and(|metrics| metrics.basis == Basis::Statistics)
    };
    let notes = [
        (
            pairs(ranks).any(by_statistics),
            "Minimum, maximum, mean and norm show only gross faults, and may show one late. Tensors show more, and so do probe's own summaries.",
        ),
        (
            import::origin(dumps[0]) == Some(import::LOOSE_FILES),
            "Loose files do not say what ran first, so they were taken in the order of their names.",
        ),
    ];
    notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect()
}

fn not_comparable(ranks: &[JudgedRank]) -> Option<String> {
    let mut slots = BTreeMap::<&str, BTreeMap<&str, &str>>::new();
    for (view, pair) in pairs(ranks) {
        let why = match view.judged.assessments[pair].status {
            Status::Skipped(Skip::TargetOnly | Skip::GoldenOnly | Skip::NotRecorded) => continue,
            Status::Skipped(why) => why.reason(),
            _ => continue,
        };
        slots
            .entry(why)
            .or_default()
            .entry(&view.measured.pairs[pair].slot)
            .or_insert(view.measured.call_of(pair).label());
    }
    let examples = |slots: &BTreeMap<&str, &str>| some_of(slots.iter().map(|(slot, op)| format!("{slot} of {op}")), 2);
    let groups: Vec<String> = slots.iter().map(|(why, slots)| format!("{why}, as in {}", examples(slots))).collect();
    (!groups.is_empty()).then(|| format!("Not comparable: {}.", groups.join("; ")))
}

fn weights(ranks: &[JudgedRank], settings: &Settings) -> Vec<String> {
    let named = |wanted: &[Standing]| {
        let all = ranks.iter().flat_map(|rank| &rank.measured.weights);
        let mut names: Vec<String> = Vec::new();
        for weight in all.filter(|weight| wanted.contains(&standing(weight, settings))) {
            names.push(format!("{}.{}", weight.module, weight.name).trim_start_matches('.').into());
        }
        names
    };
    let groups = [
        (named(&[Standing::Different, Standing::Suspect]), "differ"),
        (named(&[Standing::Unknown]), "could not be compared"),
    ];
    let describe =
        |(names, what): (Vec<String>, &str)| format!("Weights or buffers that {what}: {}.", some_of(names, 3));
    groups.into_iter().filter(|(names, _)| !names.is_empty()).map(describe).collect()
}

fn later_findings(ranks: &[JudgedRank]) -> Option<String> {
    let (first_view, first) = first_finding(ranks)?;
    let name = |view: StepView<'_>, call: u32| view.measured.calls[call as usize].label().clone();
    let mut names = vec![name(first_view, first.owner.unwrap_or(first.call))];
    let mut seen = FxHashSet::from_iter(names.clone());
    for view in steps(ranks).filter(|view| view.measured.step == first_view.measured.step) {
        for name in view.judged.findings.iter().map(|finding| name(view, finding.owner.unwrap_or(finding.call))) {
            if seen.insert(name.clone()) {
                names.push(name);
            }
        }
    }
    let later = names.get(1..).filter(|later| !later.is_empty())?;
    if first.pair.is_some_and(|pair| first_view.measured.pairs[pair].slot == crate::operators::CHECKPOINT_SLOT) {
        return Some(format!("These differ too: {}.", some_of(later, 5)));
    }
    Some(format!("The error jumps again in that step, which may follow from the first: {}.", some_of(later, 3)))
}

fn spikes(ranks: &[JudgedRank]) -> Option<String> {
    let mut spikes = pairs(ranks).filter(|(view, pair)| view.judged.assessments[*pair].status == Status::Spike);
    let (view, pair) = spikes.next()?;
    let (op, observed) = (view.measured.call_of(pair).label(), share(view.judged.assessments[pair].observed));
    Some(format!(
        "{} went over the limit for one token and not in the steps after, as rounding now and then does; the first is {op} at step {} ({observed}).",
        counted(1 + spikes.count(), "tensor"),
        view.measured.step,
    ))
}

/// Minus infinity is left out, since masks are made of it.
fn shared_non_finite(ranks: &[JudgedRank]) -> Option<String> {
    let is_shared = |(view, pair): &(StepView<'_>, usize)| {
        view.measured.difference(*pair).metrics().is_some_and(|m| m.shares_nan_or_inf)
    };
    let (view, pair) = pairs(ranks).find(is_shared)?;
    let (op, step) = (view.measured.call_of(pair).label(), view.measured.step);
    Some(format!("Both runs hold NaN or infinity, first at {op} in step {step}: agreeing does not make them right."))
}

fn texts(ranks: &[JudgedRank]) -> Option<String> {
    let (view, pair) = pairs(ranks).find(|(view, pair)| *view.measured.difference(*pair) == Difference::Setting)?;
    let (op, slot) = (view.measured.call_of(pair).label(), &view.measured.pairs[pair].slot);
    Some(format!("Flags or text differ, and were not judged; the first is {slot} of {op}."))
}

fn calls(ranks: &[JudgedRank]) -> impl Iterator<Item = (u64, &MeasuredCall)> {
    steps(ranks).flat_map(|view| view.measured.calls.iter().map(move |call| (view.measured.step, call)))
}

fn shared_exception(ranks: &[JudgedRank]) -> Option<String> {
    let (step, call) = calls(ranks).find(|(_, call)| call.raised_in_both)?;
    Some(format!("Both runs raised in {} at step {step}; `probe check` says more.", call.label()))
}

fn hidden_result(ranks: &[JudgedRank]) -> Option<String> {
    let (_, call) = calls(ranks)
        .find(|(_, call)| call.has_hidden_output && call.parent.is_none() && call.kind != CallKind::Operator)?;
    Some(format!("{} gives an object that could not be looked into, so its last work went unchecked.", call.label()))
}

/// A cast that only one run makes brings its own rounding with it, and so passes.
fn narrowing(ranks: &[JudgedRank]) -> Option<String> {
    let is_float =
        |(view, pair): &(StepView<'_>, usize)| matches!(view.measured.difference(*pair), Difference::Floats(_));
    let mut floats = pairs(ranks).filter(is_float);
    floats.next().filter(|(view, pair)| !view.measured.pairs[*pair].dtypes_differ)?;
    let (view, pair) = floats.find(|(view, pair)| view.measured.pairs[*pair].dtypes_differ)?;
    let (op, pair) = (view.measured.call_of(pair).label(), &view.measured.pairs[pair]);
    Some(format!(
        "The dtypes agree until {} of {op}, which one run has in {}; if that is not meant, it is the fault.",
        pair.slot, pair.precision
    ))
}
