//! Every independent fault that a replay shows.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Divergence;
use crate::align::Alignment;
use crate::base::Result;
use crate::base::words::counted;
use crate::explain::explain;
use crate::judge::{Finding, JudgedRank, StepView, notable_steps};

const MOST_FAULTS: usize = 100;

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// Where it first shows.
    #[serde(flatten)]
    pub first: Divergence,
    pub summary: String,
    /// In how many steps it shows.
    pub steps: usize,
}

impl Fault {
    pub fn line(&self) -> String {
        let looks = self.first.looks_like.as_ref().map(|found| format!("; {}", found.text)).unwrap_or_default();
        format!("{} (from step {}, in {}){looks}", self.summary, self.first.place.step, counted(self.steps, "step"))
    }
}

struct Sightings<'a> {
    first: (StepView<'a>, &'a Finding),
    steps: Vec<u64>,
    /// Its largest error. What has no such figure, as NaN has not, counts as the worst.
    error: f32,
}

pub fn of_replay(alignment: &Alignment, ranks: &[JudgedRank], redact: bool) -> Result<Vec<Fault>> {
    let (mut all, mut places) = (Vec::<Sightings<'_>>::new(), FxHashMap::default());
    for view in notable_steps(ranks).filter(|view| view.rank.is_replay) {
        for finding in &view.judged.findings {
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
        let summary = explanation.sentence.clone();
        let first = Divergence::new(explanation, Some((view, finding)), redact);
        steps.sort_unstable();
        steps.dedup();
        Ok(Fault { first, summary, steps: steps.len() })
    };
    all.into_iter().take(MOST_FAULTS).map(fault).collect()
}
