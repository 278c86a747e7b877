//! What an op's panel says of its inputs, weights and outputs.

use probe_compare::base::words::{counted, number, redacted_error, redacted_value, share, some_of, special_values};
use probe_compare::explain::inspect::compared_statistics;
use probe_compare::judge::weights::{WeightStatus, weight_status};
use probe_compare::judge::{Settings, Status, StepView};
use probe_compare::measure::metrics::{Basis, Metrics};
use probe_compare::measure::values::Difference;
use probe_compare::measure::weights::WeightPair;
use probe_compare::semantics::paths;
use probe_compare::{Result, Run};
use probe_core::dump::{Rank, Side};
use probe_core::format::record::{CallKind, Outcome};
use probe_core::value::{Name, Tensor, Value};
use serde::Serialize;

use crate::opened::Opened;
use crate::outline::Mark;
use crate::site::Site;
use crate::table::short_level;
use crate::weights::Weights;

/// How many calls' panels are made and sent together. The page knows this number too.
pub const CALLS_IN_A_RUN: usize = 64;
const MOST_LAYOUTS: usize = 3;

#[derive(Default, Serialize)]
pub struct Panel {
    source: Name,
    /// How the call ended in each dump, if it did not return.
    endings: Vec<Option<String>>,
    inputs: Vec<Card>,
    weights: Vec<Card>,
    outputs: Vec<Card>,
}

#[derive(Serialize)]
struct Card {
    label: String,
    /// The value in the step's table, and the first with the same bytes, whose picture it shares.
    value: Option<usize>,
    picture: Option<u32>,
    mark: u8,
    level: f32,
    /// One for each dump.
    sides: Vec<Option<Described>>,
    facts: Vec<(&'static str, String)>,
    /// Which rows the statistics cover, unless they cover all.
    statistics_of: &'static str,
}

#[derive(Serialize)]
struct Described {
    text: String,
    /// Minimum, maximum, mean, norm and special values.
    stats: Option<[String; 5]>,
}

pub fn panels(site: &Site, opened: &Opened, run: usize) -> Result<Vec<Panel>> {
    let (outline, ranks) = (&opened.outline, site.ranks(opened.rank)?);
    let judged_rank = site.judged_rank(opened.rank);
    let view = opened.judged.as_ref().zip(judged_rank).map(|(step, rank)| step.view(rank));
    let pairs = judged_rank.map_or(&[][..], |rank| &rank.weights);
    let writer =
        Writer { opened, view, ranks, weights: &*site.weights(opened.rank)?, pairs, is_redacted: site.is_redacted };
    let first = run.saturating_mul(CALLS_IN_A_RUN).min(outline.calls.len());
    let calls = first..(first + CALLS_IN_A_RUN).min(outline.calls.len());
    let mut panels: Vec<Panel> = calls.clone().map(|call| writer.panel(call as u32)).collect();
    for &index in opened.values_by_call[calls.clone()].iter().flatten() {
        let value = &outline.values[index];
        let panel = &mut panels[value.call as usize - first];
        let cards = if value.side == Side::Inputs { &mut panel.inputs } else { &mut panel.outputs };
        cards.push(writer.card(index, value.slot.to_string())?);
    }
    // What a module's own code gets wrong shows in what it hands to a child.
    for finding in writer.view.iter().flat_map(|view| &view.judged.findings) {
        let owner = finding.owner.filter(|&owner| owner != finding.call && calls.contains(&(owner as usize)));
        let Some((owner, pair)) = owner.zip(finding.pair) else { continue };
        let child = paths::relative(&outline.calls[finding.call as usize].label, &outline.calls[owner as usize].name);
        let card = writer.card(pair, format!("to {child} as {}", outline.values[pair].slot))?;
        panels[owner as usize - first].outputs.insert(0, card);
    }
    Ok(panels)
}

struct Writer<'a> {
    opened: &'a Opened,
    view: Option<StepView<'a>>,
    ranks: Vec<&'a Rank>,
    weights: &'a Weights,
    /// One for each of those, in a comparison.
    pairs: &'a [WeightPair],
    is_redacted: bool,
}

impl Writer<'_> {
    fn panel(&self, call: u32) -> Panel {
        let sides = self.opened.calls(call);
        let endings = sides.iter().map(|call| match &(*call)?.outcome {
            Some(Outcome::Returned) => None,
            Some(Outcome::Raised(error)) if self.is_redacted => Some(format!("raised {}", redacted_error(error))),
            Some(Outcome::Raised(error)) => Some(format!("raised {error}")),
            None => Some("its end is not in the dump".into()),
        });
        let source = sides.iter().flatten().map(|call| &call.site.source).find(|source| !source.is_empty());
        let call = &self.opened.outline.calls[call as usize];
        let weights = if call.kind == CallKind::Module { self.weights(&call.name) } else { Vec::new() };
        Panel { source: source.cloned().unwrap_or_default(), endings: endings.collect(), weights, ..Panel::default() }
    }

    fn weights(&self, module: &Name) -> Vec<Card> {
        let card = |&index: &usize| {
            let (listed, pair) = (&self.weights.all[index], self.pairs.get(index));
            let mark = pair.map_or(Mark::Plain, |pair| match weight_status(pair, &Settings::default()) {
                WeightStatus::Same if pair.difference.is_identical() => Mark::Identical,
                WeightStatus::Same => Mark::Rounding,
                WeightStatus::Unknown => Mark::NotCompared,
                WeightStatus::Suspect | WeightStatus::Different => Mark::Finding,
            });
            // The distance between integers and the floats that they stand for means nothing.
            let is_compared = mark != Mark::NotCompared;
            let (difference, tensors) =
                (pair.filter(|_| is_compared).map(|pair| &pair.difference), listed.tensors(&self.ranks));
            let has_elements = tensors.iter().flatten().any(|tensor| tensor.content.has_elements());
            let value = self.opened.outline.values.len() + index;
            Card {
                label: listed.name.to_string(),
                value: Some(value),
                picture: (has_elements && (is_compared || tensors.contains(&None))).then_some(value as u32),
                mark: mark as u8,
                level: short_level(difference.and_then(Difference::metrics).map(|metrics| metrics.relative_l2 as f32)),
                sides: tensors.into_iter().map(|tensor| Some(self.described_tensor(tensor?))).collect(),
                facts: self.facts(difference),
                statistics_of: "",
            }
        };
        self.weights.by_module.get(module).into_iter().flatten().map(card).collect()
    }

    fn card(&self, index: usize, label: String) -> Result<Card> {
        let value = &self.opened.outline.values[index];
        let mut facts = Vec::new();
        if let Some(view) = self.view {
            let assessment = &view.judged.assessments[index];
            let signal = assessment.signal.name;
            let (observed, limit) = (share(assessment.observed), share(assessment.limit));
            match assessment.status {
                Status::Skipped(why) => facts.push(("not compared", why.reason().into())),
                Status::Inherited => {}
                _ if assessment.limit > 0.0 && value.level.is_some_and(f32::is_finite) => {
                    facts.push(("judged by", format!("{signal} {observed}, against a limit of {limit}")));
                }
                _ => {}
            }
            facts.extend(self.facts(Some(view.measured.difference(index))));
        }
        let mut statistics_of = "";
        let sides = match self.opened.views(index)? {
            Some(views) => {
                if !views.is_whole() {
                    facts.push(("rows", "only those that both runs have kept".into()));
                }
                if views.is_completed {
                    facts.push(("target", "the sum over its ranks, of which this one holds a term".into()));
                } else if views.is_summed {
                    facts.push(("golden run", "worked out from recorded values".into()));
                }
                let stats;
                (stats, statistics_of) = compared_statistics(&views)?;
                let described = |run: Run| {
                    let text = some_of(self.opened.recorded_layouts(index, run), MOST_LAYOUTS);
                    Some(Described {
                        text,
                        ..self.described_tensor(&Tensor {
                            stats: stats[run],
                            ..Tensor::of_layout(views.runs[run].layout().clone())
                        })
                    })
                };
                Run::BOTH.map(described).into()
            }
            None => self.opened.values(index).into_iter().map(|value| Some(self.described(&*value?))).collect(),
        };
        let (picture, level) = (value.is_tensor.then_some(value.original), short_level(value.level));
        Ok(Card { label, value: Some(index), picture, mark: value.mark as u8, level, sides, facts, statistics_of })
    }

    fn facts(&self, difference: Option<&Difference>) -> Vec<(&'static str, String)> {
        match difference.filter(|difference| !difference.is_identical()) {
            Some(Difference::Floats(metrics)) => float_facts(metrics, self.is_redacted),
            Some(Difference::Integers(metrics)) => {
                metrics.elements.iter().map(|elements| ("differing", counted(elements.differing, "element"))).collect()
            }
            Some(Difference::Mask { disagreements }) => vec![("masks differ in", counted(*disagreements, "place"))],
            _ => Vec::new(),
        }
    }

    fn described(&self, value: &Value) -> Described {
        match value {
            Value::Tensor(tensor) => self.described_tensor(tensor),
            _ if self.is_redacted => Described { text: redacted_value(value), stats: None },
            _ => Described { text: value.to_string(), stats: None },
        }
    }

    fn described_tensor(&self, tensor: &Tensor) -> Described {
        let stats = tensor.stats.filter(|_| !self.is_redacted).map(|stats| {
            let [min, max, mean, norm] = probe_compare::base::words::statistics(stats, tensor.layout.elements());
            let special =
                if stats.non_finite() > 0 || stats.lowest > 0 { special_values(stats) } else { "none".into() };
            [min, max, mean, norm, special]
        });
        Described { text: tensor.layout.to_string(), stats }
    }
}

fn float_facts(metrics: &Metrics, is_redacted: bool) -> Vec<(&'static str, String)> {
    if metrics.special_mismatches > 0 {
        return vec![("NaN or infinite in one run", counted(metrics.special_mismatches, "element"))];
    }
    let mut facts = vec![("relative L2", share(metrics.relative_l2)), ("cosine", number(metrics.cosine))];
    facts.extend((metrics.rows > 1).then(|| ("worst row", share(metrics.signals.worst_row))));
    if let Some(elements) = metrics.elements {
        let [tight, loose] = [elements.within_1_permille, elements.within_5_permille].map(|part| part * 100.0);
        // Where one run has zero, the largest error is an element of the other.
        if !is_redacted {
            facts.push(("max absolute error", number(elements.max_absolute)));
            facts.push(("max relative error", share(elements.max_relative)));
        }
        facts.push(("within 0.1%, 0.5%", format!("{tight:.1}%, {loose:.1}% of elements")));
    }
    facts.extend(
        metrics
            .other_rows
            .map(|_| ("basis", "the rows that were kept whole; the worst row may be a sketched one".into())),
    );
    facts.extend((metrics.basis == Basis::Sketch).then(|| ("basis", "estimated from sketches".into())));
    facts
}
