//! What a comparison found, as plain data. Its serialised form is `--json`, whose keys scripts rely on.

pub mod csv;
pub mod diagnosis;
mod faults;
mod figures;
pub mod msprobe_csv;
mod settings;
pub mod texts;

use std::collections::{BTreeMap, BTreeSet};

use probe_core::dump::Dump;
use probe_core::value::Name;
use serde::Serialize;

pub use faults::Fault;
use figures::Figures;
pub use settings::{SettingDifference, settings_sentence};

use crate::align::Alignment;
use crate::base::damaged_cache::DamagedCache;
use crate::base::next_step::Advice;
use crate::base::place::Place;
use crate::base::words::{counted, rounded, share};
use crate::base::{Both, Number, Result};
use crate::explain::symptom::Symptom;
use crate::explain::{self, Explanation, Line, Note};
use crate::judge::{
    Assessment, Cause, Coverage, Doubt, Finding, Fork, Impact, JudgedRank, Kind, PooledFault, Power, Ruling, Settings,
    Signal, StepView, Verdict, first_difference,
};
use crate::semantics::findings::Findings;
pub use crate::semantics::findings::Harm;
use crate::semantics::runs;

/// A report, and every measurement and assessment behind it.
pub struct Comparison {
    pub alignment: Alignment,
    pub ranks: Vec<JudgedRank>,
    pub report: Report,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// One sentence, which starts with the verdict's word.
    pub summary: String,
    pub first_divergence: Option<Divergence>,
    /// The first op whose bits differ from equal inputs, whether or not that is a fault.
    pub first_difference: Option<Place>,
    pub impact: Option<Impact>,
    /// The weightiest first.
    pub doubts: Vec<Doubt>,
    /// What would narrow a divergence down, and then what would settle the doubts. Each is listed once.
    pub next_steps: Vec<Advice>,
    /// Unless the runs diverge, or have no floats to judge.
    pub power: Option<Power>,
    /// Of a replay: each op at fault, the worst first.
    pub faults: Vec<Fault>,
    /// Of a replay that has weighed it: the modules whose own error moves the output, the worst first.
    pub harm: Vec<Harm>,
    pub forks: Vec<Fork>,
    /// The recipes that are more than a value's own name.
    pub mapping: BTreeMap<String, String>,
    pub gaps: u64,
    pub coverage: Coverage,
    pub notes: Vec<Note>,
    pub differing_settings: Vec<SettingDifference>,
    #[serde(skip)]
    pub is_redacted: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    #[serde(flatten)]
    pub place: Place,
    pub kind: Kind,
    /// The request and the position of the token that is furthest off, where rows are tokens.
    pub request: Option<Name>,
    pub position: Option<u32>,
    /// If no other request shows a fault, how many requests were compared.
    pub alone_among: Option<usize>,
    pub looks_like: Option<Symptom>,
    pub metrics: Option<Figures>,
    /// The key of the signal that is over its limit, if a signal decides.
    pub signal: Option<&'static str>,
    /// The largest relative error that rounding would have explained.
    pub explained: Option<Number>,
    /// How many times its limit it reaches, if it has one.
    pub excess: Option<Number>,
    #[serde(skip)]
    pub cache: Option<DamagedCache>,
    /// Labelled lines: what went in, what came out, and so on.
    #[serde(skip)]
    pub evidence: Vec<(&'static str, String)>,
    /// The values around it, in the order of execution.
    #[serde(skip)]
    pub context: Vec<Line>,
}

impl Report {
    pub(crate) fn new(
        alignment: &Alignment,
        ranks: &[JudgedRank],
        mut ruling: Ruling<'_>,
        settings: &Settings,
        redact: bool,
    ) -> Result<Self> {
        if redact {
            ruling.forks.iter_mut().for_each(|fork| fork.tokens = None);
        } else {
            add_words(&mut ruling.forks, alignment.dumps());
        }
        let (explanation, finding) = match ruling.cause {
            Some(Cause::Finding(view, finding)) => {
                let explanation = explain::explain(alignment, view, finding, redact)?;
                let layer = view.measured.calls[finding.culprit() as usize].block.as_ref().map(|block| block.number);
                let explanation = explanation.with_objections(ruling.objections, layer);
                (Some(explanation.among_requests(alignment, ranks, view, finding)), Some((view, finding)))
            }
            Some(Cause::Fork(fork)) => (Some(explain::forks::explain(&ruling.forks[fork])), None),
            Some(Cause::Sampler(ref fault)) => {
                (Some(explain::sampler::explain(alignment.dumps().target, fault, redact)), None)
            }
            Some(Cause::State(found)) => (Some(explain::state::explain(alignment, found)?), None),
            Some(Cause::Pooled(fault)) => (Some(explain::pooled::explain(alignment, fault)), None),
            Some(Cause::Impact(limit)) => {
                (ruling.impact.as_ref().and_then(|it| explain::impact::explain(it, limit)), None)
            }
            None => (None, None),
        };
        let summary = explain::summary::sentence(alignment, ranks, &ruling, explanation.as_ref());
        let notes = explain::notes(alignment, ranks, &ruling, explanation.as_ref(), settings, redact);
        let of_divergence =
            explanation.iter().filter(|_| ruling.verdict == Verdict::Diverged).flat_map(|it| &it.advice);
        let next_steps = each_once(of_divergence.chain(ruling.doubts.iter().map(|doubt| &doubt.next)));
        let (first_divergence, power) = match ruling.verdict {
            Verdict::Diverged => {
                let divergence = explanation.map(|it| Divergence::new(it, finding, redact));
                match ruling.cause {
                    Some(Cause::Pooled(fault)) => (divergence.map(|it| it.with_figures_of(fault)), None),
                    _ => (divergence, None),
                }
            }
            Verdict::Match | Verdict::Inconclusive => (None, ruling.power),
        };
        let in_steps = ruling.counts.gaps.into_iter().flat_map(|gaps| [gaps.lost, gaps.reduced]);
        let outside_steps =
            alignment.dumps().into_iter().flat_map(|dump| &dump.ranks).map(|rank| rank.gaps_outside_steps());
        let mapping = alignment.mapping().unwrap_or_default();
        Ok(Self {
            verdict: ruling.verdict,
            summary,
            first_divergence,
            first_difference: first_difference(ranks),
            impact: ruling.impact,
            next_steps,
            doubts: ruling.doubts,
            power,
            faults: faults::of_replay(alignment, ranks, redact)?,
            harm: Findings::beside(alignment.dumps().golden)?.harm,
            forks: ruling.forks,
            mapping: mapping.surprises().map(|(name, recipe)| (name.clone(), recipe.to_string())).collect(),
            gaps: in_steps.chain(outside_steps).fold(0, u64::saturating_add),
            coverage: ruling.counts.coverage,
            notes,
            differing_settings: SettingDifference::of_dumps(alignment.dumps()),
            is_redacted: redact,
        })
    }

    /// For a verdict that rests on something else, such as two servers' answers.
    pub fn without_tensors(verdict: Verdict, summary: String) -> Self {
        Self {
            verdict,
            summary,
            first_divergence: None,
            first_difference: None,
            impact: None,
            doubts: Vec::new(),
            next_steps: Vec::new(),
            power: None,
            faults: Vec::new(),
            harm: Vec::new(),
            forks: Vec::new(),
            mapping: BTreeMap::new(),
            gaps: 0,
            coverage: Coverage::default(),
            notes: Vec::new(),
            differing_settings: Vec::new(),
            is_redacted: false,
        }
    }

    /// Introduces the most harmful modules, of which `shown` follow.
    pub fn harm_sentence(&self, shown: usize) -> Option<String> {
        let total = |harm: &[Harm]| harm.iter().map(|module| module.kl).sum::<f64>();
        let (worst, all) = (&self.harm[..shown.min(self.harm.len())], total(&self.harm));
        (all > 0.0).then(|| {
            let (count, modules, part) = (worst.len(), counted(self.harm.len(), "module"), share(total(worst) / all));
            format!(
                "The errors of {modules} add up to a KL of about {}, and these {count} cause {part} of it. \
                 Keep the first in higher precision.",
                rounded(all)
            )
        })
    }

    /// What would settle the doubts, with each thing said once.
    pub fn ways_to_settle_doubts(&self) -> Vec<Advice> {
        each_once(self.doubts.iter().map(|doubt| &doubt.next))
    }
}

fn add_words(forks: &mut [Fork], dumps: Both<&Dump>) {
    if !forks.is_empty()
        && let Some(tokenizer) = dumps.into_iter().find_map(runs::tokenizer)
    {
        forks.iter_mut().for_each(|fork| fork.words = fork.tokens.map(|ids| ids.map(|id| tokenizer.text(&[id]))));
    }
}

fn each_once<'a>(advice: impl Iterator<Item = &'a Advice>) -> Vec<Advice> {
    let mut seen = BTreeSet::new();
    advice.filter(|advice| seen.insert(&advice.text)).cloned().collect()
}

impl Divergence {
    /// A fork has no `finding`.
    fn new(explanation: Explanation, finding: Option<(StepView<'_>, &Finding)>, redact: bool) -> Self {
        let Explanation { place, kind, token, alone_among, cache, looks_like, layout, evidence, context, .. } =
            explanation;
        let pair = finding.and_then(|(view, finding)| Some((view, finding.pair?)));
        let assessment = pair.map(|(view, pair)| view.judged.assessments[pair]);
        let (request, position) = token.unzip();
        Self {
            place,
            kind,
            request,
            position,
            alone_among,
            looks_like,
            metrics: pair.and_then(|(view, pair)| Figures::of(view.measured.difference(pair), layout.as_ref(), redact)),
            signal: assessment.filter(|it| is_decided_by_signal(kind, it)).map(|it| it.signal.key),
            explained: assessment.filter(|it| it.explained > 0.0).map(|it| Number(it.explained.into())),
            excess: assessment
                .and_then(|it| it.excess())
                .filter(|&excess| excess > 1.0)
                .map(|excess| Number(excess.into())),
            cache,
            evidence,
            context,
        }
    }

    fn with_figures_of(self, fault: &PooledFault) -> Self {
        let excess = fault.size.abs() / fault.limit;
        Self {
            signal: Some("pooled"),
            explained: Some(Number(fault.limit.into())),
            excess: Some(Number(excess.into())),
            ..self
        }
    }
}

/// Integers that differ have no limit, and no signal. Choices have their signal also where no flip is allowed.
fn is_decided_by_signal(kind: Kind, assessment: &Assessment) -> bool {
    matches!(kind, Kind::Value | Kind::Input) && (assessment.limit > 0.0 || assessment.signal == Signal::FLIPS)
}
