//! What a module's own code did to make a value, as far as the golden run's numbers show it.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::step::{Found, MeasuredStep};
use super::values::Difference;
use crate::align::Plan;
use crate::base::tuning::{MOST_TERMS, SHORTEST_ROW, SUM_RESIDUAL};
use crate::semantics::roles::Role;

/// A value is looked for among this many of the latest that its code had in hand.
const MOST_CANDIDATES: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Derivation {
    Unknown,
    /// It is the sum of these earlier pairs; or that pair itself, if there is only one.
    SumOf(Vec<u32>),
    /// Each row is a weighted sum of the same row of earlier values, so no token was mixed with another.
    RowByRow,
}

/// Some golden elements of a tensor's last row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// Samples compare only if they are from the same place of equal shapes, and of the same kind.
    pub place: u64,
    pub values: Vec<f32>,
}

pub(super) fn trace(plan: &Plan, step: &mut MeasuredStep) {
    let samples: Vec<Option<Box<Sample>>> = (step.pairs.iter_mut())
        .map(|pair| match &mut pair.found {
            Found::New(Difference::Floats(metrics)) => metrics.sample.take(),
            _ => None,
        })
        .collect();
    let mut first_with_elements = FxHashMap::default();
    let mut in_hand = FxHashMap::<Option<u32>, Vec<usize>>::default();
    for group in step.groups().collect::<Vec<_>>() {
        let floats = || group.clone().filter(|&pair| matches!(step.difference(pair), Difference::Floats(_)));
        let mut derived = Vec::new();
        for pair in floats().filter(|&pair| step.original(pair) == pair) {
            let first =
                plan.golden_fingerprint(pair).map(|elements| *first_with_elements.entry(elements).or_insert(pair));
            let candidates = in_hand.get(&step.owner_of(pair)).map_or(&[][..], Vec::as_slice);
            // A few numbers may equal others by chance, as the gates of two layers do in bfloat16.
            let is_long = plan.layout(pair).is_some_and(|layout| layout.elements() >= SHORTEST_ROW);
            derived.push(match first.filter(|first| is_long || candidates.contains(first)) {
                Some(first) if first < group.start => (pair, Derivation::SumOf(vec![first as u32])),
                _ if is_normalised(step, pair, group.start) => (pair, Derivation::Unknown),
                _ => (pair, from_samples(&samples, pair, candidates)),
            });
        }
        for pair in floats() {
            let call = step.pairs[pair].call;
            let holders = [step.calls[call as usize].parent, Some(call)];
            for holder in holders.into_iter().take(if step.pairs[pair].is_output { 1 } else { 2 }) {
                let held = in_hand.entry(holder).or_default();
                held.retain(|&other| other != step.original(pair));
                held.push(step.original(pair));
                held.drain(..held.len().saturating_sub(4 * MOST_CANDIDATES));
            }
        }
        for (pair, derivation) in derived {
            step.pairs[pair].derivation = derivation;
        }
    }
}

/// A row that has the right size already passes a norm unchanged, and so looks like a sum. A fused norm's true sum comes
/// after its first output.
fn is_normalised(step: &MeasuredStep, pair: usize, first_of_group: usize) -> bool {
    pair == first_of_group && step.pairs[pair].is_output && step.call_of(pair).role == Role::Norm
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn from_samples(samples: &[Option<Box<Sample>>], pair: usize, in_hand: &[usize]) -> Derivation {
    let Some(own) = &samples[pair] else { return Derivation::Unknown };
    let alike = |&other: &usize| Some((other, &samples[other].as_ref().filter(|it| it.place == own.place)?.values[..]));
    let candidates: Vec<(usize, &[f32])> = in_hand.iter().rev().filter_map(alike).take(MOST_CANDIDATES).collect();
    let allowed = SUM_RESIDUAL.powi(2) * dot(&own.values, &own.values);
    if !allowed.is_normal() || outside_span(&own.values, &candidates) > allowed {
        return Derivation::Unknown;
    }
    let terms =
        |subset: u32| candidates.iter().enumerate().filter(move |(bit, _)| subset >> bit & 1 == 1).map(|(_, it)| it);
    let left_over = |subset: u32| -> f32 {
        let rest = |(column, value): (usize, &f32)| value - terms(subset).map(|(_, term)| term[column]).sum::<f32>();
        own.values.iter().enumerate().map(|element| rest(element).powi(2)).sum()
    };
    let subsets = (1..1u32 << candidates.len()).filter(|subset| subset.count_ones() <= MOST_TERMS);
    match subsets.map(|subset| (subset, left_over(subset))).min_by(|(_, a), (_, b)| a.total_cmp(b)) {
        Some((subset, rest)) if rest <= allowed => {
            Derivation::SumOf(terms(subset).map(|(pair, _)| *pair as u32).collect())
        }
        _ => Derivation::RowByRow,
    }
}

/// The squared norm of what is left of `values` after a least-squares fit.
fn outside_span(values: &[f32], candidates: &[(usize, &[f32])]) -> f32 {
    let mut basis = Vec::<Vec<f32>>::new();
    let project_out = |mut rest: Vec<f32>, basis: &[Vec<f32>]| {
        for direction in basis {
            let along = dot(&rest, direction);
            rest.iter_mut().zip(direction).for_each(|(value, unit)| *value -= along * unit);
        }
        rest
    };
    for (_, candidate) in candidates {
        let rest = project_out(candidate.to_vec(), &basis);
        let norm = dot(&rest, &rest).sqrt();
        if norm.is_normal() {
            basis.push(rest.iter().map(|value| value / norm).collect());
        }
    }
    let rest = project_out(values.to_vec(), &basis);
    dot(&rest, &rest)
}
