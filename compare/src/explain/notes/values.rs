//! Sentences on single values, weights and calls that are no finding.

use std::collections::BTreeMap;

use probe_core::format::record::CallKind;
use probe_core::value::Name;
use rustc_hash::FxHashSet;

use crate::align::{Alignment, Skip};
use crate::base::words::{counted, share, some_of};
use crate::judge::weights::{WeightStatus, weight_status};
use crate::judge::{JudgedRank, Settings, Status, StepView, Verdict, first_finding, notable_pairs, notable_steps};
use crate::measure::MeasuredCall;
use crate::measure::values::Difference;
use crate::semantics::kinds::Kind;
use crate::semantics::runs;

pub fn remarks(alignment: &Alignment, ranks: &[JudgedRank], settings: &Settings, verdict: Verdict) -> Vec<String> {
    let golden = alignment.dumps().golden;
    let mut notes = unused_thresholds(ranks, settings);
    if !runs::is_replay_of_operators(golden) {
        notes.extend(weights(ranks, settings, alignment.is_reshaped()));
    }
    if verdict != Verdict::Diverged {
        let sources = [
            bounded_attention,
            spikes,
            saved_tokens,
            narrowing,
            shared_non_finite,
            shared_exception,
            hidden_result,
            texts,
        ];
        notes.extend(sources.iter().filter_map(|note| note(ranks)));
    } else if !runs::is_replay(golden) {
        notes.extend(later_findings(ranks));
    }
    notes
}

fn unused_thresholds(ranks: &[JudgedRank], settings: &Settings) -> Vec<String> {
    let unused = settings.thresholds.iter().filter(|threshold| {
        !notable_steps(ranks)
            .any(|view| (0..view.measured.calls.len()).any(|call| threshold.covers(view.measured, call as u32)))
    });
    unused.map(|threshold| format!("The threshold for {:?} covers no op.", threshold.pattern())).collect()
}

pub fn not_comparable(ranks: &[JudgedRank]) -> Option<String> {
    let mut slots = BTreeMap::<&str, BTreeMap<&Name, &Name>>::new();
    for (view, pair) in notable_pairs(ranks) {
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
    let examples =
        |slots: &BTreeMap<&Name, &Name>| some_of(slots.iter().map(|(slot, op)| format!("{slot} of {op}")), 2);
    let groups: Vec<String> = slots.iter().map(|(why, slots)| format!("{why}, as in {}", examples(slots))).collect();
    (!groups.is_empty()).then(|| format!("Not comparable: {}.", groups.join("; ")))
}

/// Where modules were fused or split, most weights have no partner, and a list of them would say nothing.
/// A replay tries each weight by its product, whatever form it is stored in.
fn weights(ranks: &[JudgedRank], settings: &Settings, is_reshaped: bool) -> Vec<String> {
    let groups: [(&[WeightStatus], &str); 2] = [
        (&[WeightStatus::Different, WeightStatus::Suspect], "differ"),
        (&[WeightStatus::Unknown], "could not be compared"),
    ];
    let describe = |(wanted, what): (&[WeightStatus], &str)| {
        let all = ranks
            .iter()
            .flat_map(|rank| &rank.weights)
            .filter(|weight| !is_reshaped || weight.layouts.golden.is_some() || weight.totals.is_some())
            .filter(|weight| !ranks[0].is_replay || weight_status(weight, settings) != WeightStatus::Unknown);
        let mut seen = FxHashSet::default();
        let names = some_of(
            all.filter(|weight| wanted.contains(&weight_status(weight, settings)))
                .map(|weight| weight.path())
                .filter(|path| seen.insert(path.clone())),
            3,
        );
        (!names.is_empty()).then(|| format!("Weights or buffers that {what}: {names}."))
    };
    groups.into_iter().filter_map(describe).collect()
}

fn later_findings(ranks: &[JudgedRank]) -> Option<String> {
    let (first_view, first) = first_finding(ranks)?;
    let mut seen = FxHashSet::from_iter([first_view.measured.calls[first.culprit() as usize].label()]);
    let mut later = Vec::new();
    for view in notable_steps(ranks).filter(|view| view.measured.step == first_view.measured.step) {
        let names = view.judged.findings.iter().map(|finding| view.measured.calls[finding.culprit() as usize].label());
        later.extend(names.filter(|name| seen.insert(name)));
    }
    if later.is_empty() {
        None
    } else if first.pair.is_some_and(|pair| first_view.measured.pairs[pair].kind == Kind::StoredWeight) {
        Some(format!("These differ too: {}.", some_of(later, 5)))
    } else {
        Some(format!("The error jumps again in that step, which may follow from the first: {}.", some_of(later, 3)))
    }
}

fn bounded_attention(ranks: &[JudgedRank]) -> Option<String> {
    let in_step = |view: StepView<'_>| {
        let step = view.measured;
        step.differing_attention().find_map(|result| Some((step.place_of(result.pair), result.obstacle?)))
    };
    let (place, obstacle) = notable_steps(ranks).find_map(in_step)?;
    Some(format!(
        "Some attention was only bounded, and not computed again: first {} at step {}, since {}.",
        place.name(),
        place.step,
        obstacle.reason()
    ))
}

fn spikes(ranks: &[JudgedRank]) -> Option<String> {
    let (view, pair) =
        notable_pairs(ranks).find(|(view, pair)| view.judged.assessments[*pair].status == Status::Spike)?;
    Some(format!(
        "{} came near the limit for a token or two, as rounding now and then does; the first is {} at step {} ({}).",
        counted(ranks.iter().map(|rank| rank.tally.spikes.count).sum::<usize>(), "tensor"),
        view.measured.call_of(pair).label(),
        view.measured.step,
        share(view.judged.assessments[pair].observed),
    ))
}

fn saved_tokens(ranks: &[JudgedRank]) -> Option<String> {
    notable_pairs(ranks).find_map(|(view, pair)| {
        let count = view.measured.difference(pair).metrics()?.replacements.len();
        (count > 0 && view.judged.assessments[pair].status == Status::Rounding).then(|| {
            let (name, tokens) = (view.measured.call_of(pair).label(), counted(count, "token"));
            format!("The saved value {name} differs in {tokens}, where the logits have a near-tie, which is no fault.")
        })
    })
}

/// Minus infinity is left out, since masks are made of it.
fn shared_non_finite(ranks: &[JudgedRank]) -> Option<String> {
    let is_shared = |(view, pair): &(StepView<'_>, usize)| {
        view.measured.difference(*pair).metrics().is_some_and(|metrics| metrics.shares_nan_or_inf)
    };
    let (view, pair) = notable_pairs(ranks).find(is_shared)?;
    let (op, step) = (view.measured.call_of(pair).label(), view.measured.step);
    Some(format!("Both runs hold NaN or infinity, first at {op} in step {step}: agreeing does not make them right."))
}

fn texts(ranks: &[JudgedRank]) -> Option<String> {
    let (view, pair) =
        notable_pairs(ranks).find(|(view, pair)| *view.measured.difference(*pair) == Difference::Setting)?;
    let (op, slot) = (view.measured.call_of(pair).label(), &view.measured.pairs[pair].slot);
    Some(format!("Flags or text differ, and were not judged; the first is {slot} of {op}."))
}

fn calls(ranks: &[JudgedRank]) -> impl Iterator<Item = (u64, &MeasuredCall)> {
    notable_steps(ranks).flat_map(|view| view.measured.calls.iter().map(move |call| (view.measured.step, call)))
}

fn shared_exception(ranks: &[JudgedRank]) -> Option<String> {
    let (step, call) = calls(ranks).find(|(_, call)| call.raised_in_both)?;
    Some(format!("Both runs raised in {} at step {step}; `probe check` says more.", call.label()))
}

/// That of a module is a doubt.
fn hidden_result(ranks: &[JudgedRank]) -> Option<String> {
    let (_, call) = calls(ranks).find(|(_, call)| call.has_hidden_output && call.kind == CallKind::Saved)?;
    Some(format!("The saved value {} is an object that could not be looked into.", call.label()))
}

/// For a cast that is no finding: the golden run's, or one that autocast or quantisation may have made.
fn narrowing(ranks: &[JudgedRank]) -> Option<String> {
    let mut floats =
        notable_pairs(ranks).filter(|(view, pair)| matches!(view.measured.difference(*pair), Difference::Floats(_)));
    floats.next().filter(|(view, pair)| !view.measured.pairs[*pair].dtypes_differ())?;
    let (view, pair) = floats.find(|(view, pair)| view.measured.pairs[*pair].dtypes_differ())?;
    let (op, pair) = (view.measured.call_of(pair).label(), &view.measured.pairs[pair]);
    Some(format!(
        "The dtypes agree until {} of {op}, which one run has in {}; if that is not meant, it is the fault.",
        pair.slot,
        pair.precision()
    ))
}
