//! Every independent fault that a replay shows.

use probe_core::value::Name;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Divergence;
use crate::align::Alignment;
use crate::base::Result;
use crate::base::words::counted;
use crate::explain::explain;
use crate::judge::{Finding, JudgedRank, StepView, notable_steps};

const MOST_FAULTS: usize = 100;
/// Fewer layers than this may well be wrong each for a reason of its own.
const FEWEST_LAYERS_OF_A_CACHE: usize = 4;

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// Where it first shows.
    #[serde(flatten)]
    pub first: Divergence,
    pub summary: String,
    /// In how many steps it shows.
    pub steps: usize,
    /// The attention of other layers that goes wrong with it: in the same request, where it reads a cache, and for no
    /// known cause.
    pub also_in: Vec<Name>,
}

impl Fault {
    pub fn line(&self) -> String {
        let looks = self.first.looks_like.as_ref().map(|found| format!("; {}", found.text)).unwrap_or_default();
        let also = self.other_layers().map(|clause| format!("; {clause}")).unwrap_or_default();
        format!(
            "{} (from step {}, in {}){looks}{also}",
            self.summary,
            self.first.place.step,
            counted(self.steps, "step")
        )
    }

    fn other_layers(&self) -> Option<String> {
        let layers = counted(self.also_in.len(), "other layer");
        (!self.also_in.is_empty()).then(|| format!("attention goes wrong for that request in {layers} too"))
    }
}

struct Sightings<'a> {
    first: (StepView<'a>, &'a Finding),
    steps: Vec<u64>,
    /// Its largest error. What has no such figure, as NaN has not, counts as the worst.
    error: f32,
}

/// An engine hands on a part of a fused product, which the reference has made by itself. If that product is at fault,
/// the part is wrong too.
fn hands_on_a_fault(view: StepView<'_>, finding: &Finding) -> bool {
    let pair_of = |finding: &Finding| finding.pair.map(|pair| &view.measured.pairs[pair]);
    let Some(handed) = pair_of(finding).filter(|pair| !pair.is_output && pair.golden_maker.is_some()) else {
        return false;
    };
    let mut earlier = view.judged.findings.iter().filter(|other| other.pair < finding.pair).filter_map(pair_of);
    earlier.any(|result| result.is_output && result.golden_maker == handed.golden_maker)
}

pub fn of_replay(alignment: &Alignment, ranks: &[JudgedRank], redact: bool) -> Result<Vec<Fault>> {
    let (mut all, mut places) = (Vec::<Sightings<'_>>::new(), FxHashMap::default());
    for view in notable_steps(ranks).filter(|view| view.rank.is_replay) {
        for finding in view.judged.findings.iter().filter(|finding| !hands_on_a_fault(view, finding)) {
            let call = finding.culprit();
            let culprit =
                (view.measured.module_of(call).map(|module| &module.name), &view.measured.calls[call as usize].name);
            let place = *places.entry(culprit).or_insert(all.len());
            all.extend((place == all.len()).then(|| Sightings {
                first: (view, finding),
                steps: Vec::new(),
                error: 0.0,
            }));
            let assessment = finding.pair.map(|pair| view.judged.assessments[pair]).filter(|it| it.observed > it.limit);
            all[place].error = all[place].error.max(assessment.map_or(f32::INFINITY, |it| it.observed));
            all[place].steps.push(view.measured.step);
        }
    }
    all.sort_by(|a, b| b.error.total_cmp(&a.error));
    let fault = |Sightings { first: (view, finding), mut steps, .. }: Sightings<'_>| {
        let explanation = explain(alignment, view, finding, redact)?;
        let (summary, may_be_of_a_cache) = (explanation.sentence.clone(), explanation.may_be_of_a_cache);
        let first = Divergence::new(explanation, Some((view, finding)), redact);
        steps.sort_unstable();
        steps.dedup();
        Ok((Fault { first, summary, steps: steps.len(), also_in: Vec::new() }, may_be_of_a_cache))
    };
    Ok(with_shared_caches_once(all.into_iter().take(MOST_FAULTS).map(fault).collect::<Result<_>>()?))
}

/// A page of a cache has keys of every layer, so one that is overwritten is one fault. Takes each fault with whether
/// a cache may be behind it.
fn with_shared_caches_once(all: Vec<(Fault, bool)>) -> Vec<Fault> {
    let mut layers = FxHashMap::<_, usize>::default();
    for (fault, _) in all.iter().filter(|(_, may_be_of_a_cache)| *may_be_of_a_cache) {
        *layers.entry(fault.first.request.clone()).or_default() += 1;
    }
    let (mut faults, mut places) = (Vec::<Fault>::new(), FxHashMap::default());
    for (fault, may_be_of_a_cache) in all {
        let is_shared = may_be_of_a_cache && layers[&fault.first.request] >= FEWEST_LAYERS_OF_A_CACHE;
        let place = is_shared.then(|| *places.entry(fault.first.request.clone()).or_insert(faults.len()));
        match place.and_then(|place| faults.get_mut(place)) {
            Some(worst) => worst.also_in.push(fault.first.place.name().clone()),
            None => faults.push(fault),
        }
    }
    faults
}
