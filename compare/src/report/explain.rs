//! Puts a finding into words: one sentence, and the evidence for it.

use probe_core::dump::Dump;
use probe_core::format::record::{CallKind, Outcome};
use probe_core::suspect;
use probe_core::value::{Layout, Value};

use super::figures::{Figures, Number};
use super::recorded::Recorded;
use super::{Divergence, Line, Place, SIDES, StepView};
use crate::Result;
use crate::align::Alignment;
use crate::judge::{Assessment, Finding, Kind, Signal, Status};
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::step::MeasuredStep;
use crate::measure::values::{Difference, Skip};
use crate::measure::weights::WeightPair;
use crate::operators::CHECKPOINT_SLOT;
use crate::words::{
    counted, grouped, number, redacted_error, redacted_value, share, some_of, special_values, zoom_settings,
};

const LINES_BEFORE: usize = 4;
const LINES_AFTER: usize = 3;
const MOST_INPUTS: usize = 4;

struct Case<'a> {
    view: StepView<'a>,
    step: &'a MeasuredStep,
    finding: &'a Finding,
    recorded: Recorded,
    redact: bool,
}

/// The sentence has no full stop, and does not say the step.
pub fn explain(
    dumps: [&Dump; 2],
    alignment: &Alignment,
    view: StepView<'_>,
    finding: &Finding,
    redact: bool,
) -> Result<(String, Divergence)> {
    let step = view.measured;
    let case = Case { view, step, finding, recorded: Recorded::load(dumps, step)?, redact };
    let place = Place {
        step: step.step,
        rank: step.rank,
        module: step.module_of(finding.owner.unwrap_or(finding.call)).map(|module| module.name.clone()),
        op: step.calls[finding.call as usize].label().clone(),
        slot: finding.pair.map(|pair| step.pairs[pair].slot.clone()),
    };
    let figures = |pair| Figures::of(step.difference(pair), case.recorded.layout(step, pair), redact);
    let token = finding.pair.and_then(|pair| {
        let (layout, metrics) = (case.recorded.layout(step, pair)?, step.difference(pair).metrics()?);
        let special = metrics
            .elements
            .filter(|_| metrics.special_mismatches > 0)
            .map(|found| found.worst.position as usize / layout.width());
        alignment.tokens.steps.get(&step.step)?.token_at(layout, special.unwrap_or(metrics.worst_row as usize))
    });
    let symptom =
        finding.pair.filter(|&pair| matches!(step.difference(pair), Difference::Floats(_)) && finding.weight.is_none());
    let looks_like = symptom
        .map(|pair| case.recorded.symptom(dumps, step, pair))
        .transpose()?
        .flatten()
        .filter(|found| !(redact && found.shows_values()));
    let mut evidence = case.evidence();
    let place_for_it =
        evidence.iter().position(|(label, _)| *label == "came out").map_or(evidence.len(), |line| line + 1);
    looks_like.iter().for_each(|found| evidence.insert(place_for_it, ("looks like", found.text.clone())));
    let divergence = Divergence {
        looks_like,
        place,
        request: token.map(|token| alignment.tokens.requests[token.request as usize].name.clone()),
        position: token.map(|token| token.position),
        kind: finding.kind,
        metrics: finding.pair.and_then(figures),
        explained: case.assessment().filter(|a| a.explained > 0.0).map(|a| Number(a.explained.into())),
        evidence,
        context: finding.pair.map(|pair| case.context(pair)).unwrap_or_default(),
    };
    Ok((case.sentence(), divergence))
}

impl Case<'_> {
    fn assessment(&self) -> Option<&Assessment> {
        self.finding.pair.map(|pair| &self.view.judged.assessments[pair])
    }

    fn weight(&self) -> Option<&WeightPair> {
        self.finding.weight.map(|index| &self.view.rank.measured.weights[index])
    }

    fn named(&self, call: u32) -> String {
        let call = &self.step.calls[call as usize];
        match (call.kind, call.parent.and_then(|parent| self.step.module_of(parent))) {
            (CallKind::Saved, _) => format!("the saved value {}", call.name),
            (CallKind::Operator, Some(module)) => format!("{} in {}", call.label(), module.path()),
            (CallKind::Operator, None) => call.label().to_string(),
            _ if call.name.is_empty() || call.class.is_empty() => call.path().to_string(),
            _ => format!("{} ({})", call.name, call.class),
        }
    }

    /// A call's name, without the part that it shares with the owner's.
    fn child(&self, call: u32) -> &str {
        let call = &self.step.calls[call as usize];
        let name = if call.kind == CallKind::Module { call.path() } else { call.label() };
        let owner = self.finding.owner.map_or("", |owner| &self.step.calls[owner as usize].name);
        name.strip_prefix(owner).and_then(|rest| rest.strip_prefix('.')).unwrap_or(name)
    }

    fn sentence(&self) -> String {
        let Finding { kind, call, owner, .. } = *self.finding;
        let subject = self.named(owner.unwrap_or(call));
        let Some(pair) = self.finding.pair else {
            let side = usize::from(!self.step.calls[call as usize].raised_alone[0]);
            let outcome = self.recorded.call(self.step, call, side).and_then(|call| call.outcome.as_ref());
            let message = if let Some(Outcome::Raised(message)) = outcome { message } else { "an error" };
            let message = if self.redact { redacted_error(message) } else { message };
            return format!("{subject} raised in {} only: {}", SIDES[side], message.trim_end_matches('.'));
        };
        let (slot, how) = (&self.step.pairs[pair].slot, self.how_it_differs(pair));
        if let Some(weight) = self.weight() {
            let name = format!("{}.{}", weight.module, weight.name);
            return format!(
                "{subject} has other weights: {} {}",
                name.trim_start_matches('.'),
                weight_difference(weight)
            );
        }
        match owner {
            _ if kind == Kind::Weight && slot == CHECKPOINT_SLOT => {
                format!("the weights are not the same: {} {how}", self.step.calls[call as usize].name)
            }
            _ if kind == Kind::Weight => format!("{subject} has other weights: its {slot} {how}"),
            None if kind == Kind::Scalar => format!("{subject} is given another scalar: its {slot} {how}"),
            None if self.view.rank.measured.filtered || call > 0 => {
                format!("the cause lies before what was recorded: {slot} of {subject} {how}")
            }
            None => format!("the runs were given different inputs: {slot} of {subject} {how}"),
            Some(_) if self.step.calls[call as usize].kind == CallKind::Saved => format!("{subject} {how}"),
            Some(owner) if owner != call && self.step.pairs[pair].is_output => {
                format!(
                    "{subject} makes the error, in {} or in what leads to it, which could not be lined up: its {slot} {how}",
                    self.child(call)
                )
            }
            Some(owner) if owner != call => {
                let child = self.child(call);
                let fault =
                    if kind == Kind::Scalar { "passes another scalar" } else { "makes the error in its own code" };
                format!("{subject} {fault}: what it hands to {child} as {slot} {how}")
            }
            Some(_) => format!("{subject} makes the error: its {slot} {how}"),
        }
    }

    /// A predicate: "is off by 31%, where rounding would explain 4.2%".
    fn how_it_differs(&self, pair: usize) -> String {
        let (assessment, layout) = (&self.view.judged.assessments[pair], self.recorded.layout(self.step, pair));
        let (Difference::Floats(metrics), Some(layout)) = (self.step.difference(pair), layout) else {
            return self.briefly(pair);
        };
        if metrics.special_mismatches > 0
            || assessment.limit == 0.0
            || assessment.status == Status::Made(Kind::Checksum)
        {
            return self.briefly(pair);
        }
        let (observed, limit) = (share(assessment.observed), share(assessment.limit));
        let what = match assessment.signal {
            Signal::Threshold => return format!("is off by {observed}, over the threshold of {limit}"),
            Signal::Error if metrics.basis == Basis::Statistics => format!("is off by {observed} in its statistics"),
            Signal::Error => format!("is off by {observed}"),
            Signal::WorstRow => format!("is off by {observed} in {}", worst_row(metrics, layout)),
            Signal::WorstChannel if metrics.basis == Basis::Elements => {
                format!("is off by {observed} in channel {}", metrics.worst_channel)
            }
            Signal::WorstChannel => format!("is off by {observed} in a few channels"),
            Signal::Gain => format!(
                "is too {} by {observed} throughout",
                if metrics.signals.gain > 0.0 { "large" } else { "small" }
            ),
        };
        format!("{what}, where rounding would explain {limit}")
    }

    /// A predicate, with no word on what was to be expected.
    fn briefly(&self, pair: usize) -> String {
        let values = self.recorded.values(self.step, pair);
        let describe = if self.redact { redacted_value } else { Value::to_string };
        let [target, golden] = values.map(|value| value.map_or("absent".into(), describe));
        let layout = self.recorded.layout(self.step, pair);
        match self.step.difference(pair) {
            difference if difference.is_identical() => "is identical".into(),
            Difference::Floats(metrics) if metrics.special_mismatches > 0 => {
                let [target, golden] = values.map(|value| {
                    special_values(value.and_then(Value::tensor).and_then(|t| t.stats).unwrap_or_default())
                });
                let elsewhere = if target == golden { " elsewhere" } else { "" };
                format!("holds {target}, where the golden run has {golden}{elsewhere}")
            }
            Difference::Floats(metrics) if metrics.basis == Basis::Statistics => match metrics.signals.error {
                0.0 if metrics.bits_differ => "has another checksum, and the same statistics".into(),
                0.0 => "has the same statistics".into(),
                error => format!("is off by {} in its statistics", share(error)),
            },
            Difference::Floats(metrics) => format!("is off by {}", share(metrics.signals.error)),
            Difference::Unmeasured => "has another checksum".into(),
            Difference::Integers(metrics) => match metrics.elements.zip(layout).filter(|_| !self.redact) {
                Some((elements, layout)) => format!(
                    "differs in {} of {}, first at {:?}: {} against {}",
                    grouped(elements.differing),
                    counted(layout.elements(), "element"),
                    layout.coordinates(elements.worst.position as usize),
                    number(elements.worst.target),
                    number(elements.worst.golden),
                ),
                None => "holds other integers".into(),
            },
            Difference::Mask { disagreements } => format!("masks other places, at least {}", grouped(*disagreements)),
            Difference::Checksum => "has another checksum, in runs that were bit-identical until then".into(),
            Difference::Skipped(Skip::NotRecorded) => "was not recorded".into(),
            Difference::Skipped(Skip::Unaligned) => "has no counterpart".into(),
            Difference::Skipped(
                Skip::Arbitrary | Skip::RawBytes | Skip::NoRows | Skip::Unsplittable | Skip::Rerouted | Skip::NoFigures,
            ) => "was not compared".into(),
            _ if self.redact && target == golden => "has another value".into(),
            _ => format!("is {target}, where the golden run has {golden}"),
        }
    }

    fn described(&self, pair: usize) -> String {
        let shape = self.recorded.layout(self.step, pair).filter(|_| self.step.difference(pair).metrics().is_some());
        let shape = shape.map(|layout| format!(" ({layout})")).unwrap_or_default();
        let call = self.step.pairs[pair].call;
        let holder = if self.finding.owner.is_none_or(|owner| owner == call) {
            "".into()
        } else {
            format!("{} ", self.child(call))
        };
        format!("{holder}{}{shape} {}", self.step.pairs[pair].slot, self.briefly(pair))
    }

    /// What the owner's code had in hand: its inputs, and what its children had returned by then.
    fn went_in(&self, shown: usize) -> Vec<String> {
        let Some(owner) = self.finding.owner else { return Vec::new() };
        let is_material = |&pair: &usize| {
            let is_own_input = self.step.pairs[pair].call == owner && !self.step.pairs[pair].is_output;
            let is_result = self.step.pairs[pair].is_output && self.step.call_of(pair).parent == Some(owner);
            (is_own_input || is_result)
                && (self.step.pairs[pair].is_tensor || !self.step.difference(pair).is_identical())
        };
        let mut material: Vec<usize> = (0..shown).filter(is_material).collect();
        // The latest are shown, and before them whatever is not alike on both sides at all.
        material.sort_by_key(|&pair| {
            let difference = self.step.difference(pair);
            (difference.metrics().is_none() && !difference.is_identical(), pair)
        });
        material.drain(..material.len().saturating_sub(MOST_INPUTS));
        material.sort_unstable();
        material.into_iter().map(|pair| self.described(pair)).collect()
    }

    fn evidence(&self) -> Vec<(&'static str, String)> {
        let (Some(pair), Some(assessment)) = (self.finding.pair, self.assessment()) else { return Vec::new() };
        let mut lines: Vec<_> = self.went_in(pair).into_iter().map(|line| ("went in", line)).collect();
        lines.push((if self.finding.owner.is_some() { "came out" } else { "went in" }, self.described(pair)));
        if let (Difference::Floats(metrics), Some(layout)) =
            (self.step.difference(pair), self.recorded.layout(self.step, pair))
        {
            if assessment.signal != Signal::Threshold && assessment.explained > 0.0 && metrics.special_mismatches == 0 {
                let so_far = if self.view.rank.measured.is_replay { "" } else { " and the error so far" };
                let (precision, explained) = (assessment.precision, share(assessment.explained));
                lines.push(("rounding", format!("{precision}{so_far} would explain up to {explained} overall")));
            }
            lines.extend(
                metric_lines(metrics, layout, self.redact)
                    .into_iter()
                    .filter(|_| !metrics.is_identical() && metrics.basis != Basis::Statistics),
            );
        }
        let is_lone_child = |call: &&crate::measure::step::MeasuredCall| {
            call.indexes.contains(&None) && call.parent.is_some() && call.parent == self.finding.owner
        };
        for (side, subject) in SIDES.iter().enumerate() {
            let lone = self.step.calls.iter().filter(is_lone_child).filter(|call| call.indexes[side].is_some());
            let names = some_of(lone.map(|call| &call.name), 3);
            lines.extend((!names.is_empty()).then(|| ("unmatched", format!("only {subject} calls {names} here"))));
        }
        let module = self.finding.owner.and_then(|owner| self.step.module_of(owner));
        for weight in
            self.view.rank.measured.weights.iter().filter(|w| module.is_some_and(|module| module.name == w.module))
        {
            let only = weight.layouts.iter().position(Option::is_none).map(|lacking| SIDES[1 - lacking]);
            lines.extend(only.map(|subject| ("unmatched", format!("only {subject} has the weight {}", weight.name))));
        }
        lines.extend(self.float_bits(pair).filter(|_| !self.redact).map(|text| ("bits", text)));
        let source = self.recorded.call(self.step, self.in_the_code(), 0).map(|call| &call.site.source);
        lines.extend(source.filter(|source| !source.is_empty()).map(|source| ("source", source.to_string())));
        lines.extend(self.zoom().map(|settings| ("to zoom in", settings)));
        lines
    }

    /// An operator's own line says more than its module's.
    fn in_the_code(&self) -> u32 {
        let is_operator = self.step.calls[self.finding.call as usize].kind == CallKind::Operator;
        self.finding.owner.filter(|_| !is_operator).unwrap_or(self.finding.call)
    }

    fn float_bits(&self, pair: usize) -> Option<String> {
        let Difference::Integers(metrics) = self.step.difference(pair) else { return None };
        let found = metrics.elements?.worst;
        let (dtype, value) =
            suspect::as_float(found.target as i128, found.golden.abs() < 1e6).filter(|_| found.target.abs() < 1e15)?;
        Some(format!(
            "{0} is the bits of {dtype} {1}; `probe trace TARGET {0}` finds what wrote them",
            found.target,
            crate::words::float(value)
        ))
    }

    /// The settings that record the operators of the module at fault, unless these dumps have them.
    fn zoom(&self) -> Option<String> {
        let is_module_level = self.step.calls.iter().all(|call| call.kind != CallKind::Operator);
        let owner = self
            .finding
            .owner
            .filter(|_| is_module_level && matches!(self.finding.kind, Kind::Value | Kind::NonFinite))?;
        Some(format!("record both runs with {}", zoom_settings(&self.step.module_of(owner)?.name, self.step.step)))
    }

    fn context(&self, culprit: usize) -> Vec<Line> {
        let is_news = |&pair: &usize| {
            let is_compared = !matches!(self.view.judged.assessments[pair].status, Status::Skipped(_));
            let is_recorded = self.step.call_of(pair).indexes[0].is_some();
            self.step.original(pair) == pair
                && self.step.pairs[pair].is_tensor
                && is_recorded
                && (is_compared || self.step.pairs[pair].is_output)
        };
        let before: Vec<usize> = (0..culprit).rev().filter(is_news).take(LINES_BEFORE).collect();
        let after = (culprit + 1..self.step.pairs.len()).filter(is_news).take(LINES_AFTER);
        let line = |pair: usize| {
            let assessment = &self.view.judged.assessments[pair];
            let is_judged = assessment.explained > 0.0
                && assessment.status != Status::Inherited
                && self.step.difference(pair).metrics().is_some_and(|metrics| metrics.special_mismatches == 0);
            Line {
                op: self.step.call_of(pair).label().clone(),
                slot: self.step.pairs[pair].slot.clone(),
                error: error_cell(self.step.difference(pair)),
                explained: if is_judged { share(assessment.explained) } else { String::new() },
                status: format!("{}{}", assessment.status.word(), if is_judged { where_made(assessment) } else { "" }),
                is_culprit: pair == culprit,
            }
        };
        before.into_iter().rev().chain([culprit]).chain(after).map(line).collect()
    }
}

/// Why a value was flagged although its overall error was within bounds.
fn where_made(assessment: &Assessment) -> &'static str {
    match assessment.signal {
        _ if assessment.observed <= assessment.limit => "",
        Signal::WorstRow => ", in a row",
        Signal::WorstChannel => ", in a channel",
        Signal::Gain => ", as a gain",
        Signal::Error | Signal::Threshold => "",
    }
}

pub fn error_cell(difference: &Difference) -> String {
    match difference {
        _ if difference.is_identical() => "0".into(),
        Difference::Floats(metrics) if metrics.special_mismatches > 0 => "non-finite".into(),
        Difference::Floats(metrics) if metrics.bits_differ && metrics.signals.error == 0.0 => "checksum".into(),
        Difference::Floats(metrics) => share(metrics.signals.error),
        Difference::Skipped(_) => String::new(),
        Difference::Shape => "shape".into(),
        _ => "differs".into(),
    }
}

fn worst_row(metrics: &Metrics, layout: &Layout) -> String {
    let mut coordinates = layout.coordinates(metrics.worst_row as usize * layout.width());
    coordinates.pop();
    format!("row {coordinates:?}")
}

fn metric_lines(metrics: &Metrics, layout: &Layout, redact: bool) -> Vec<(&'static str, String)> {
    let mut overall = format!("relative L2 {}, cosine {}", share(metrics.relative_l2), number(metrics.cosine));
    let mut worst = Vec::new();
    match metrics.elements {
        Some(elements) => {
            let [tight, loose] = [elements.within_1_permille, elements.within_5_permille].map(|part| part * 100.0);
            overall += &format!(", {tight:.1}% of elements within 0.1%, {loose:.1}% within 0.5%");
            let (index, found) = (layout.coordinates(elements.worst.position as usize), elements.worst);
            let values = format!("is {} and should be {}", number(found.target), number(found.golden));
            worst.push(format!("element {index:?} {}", if redact { "is furthest off" } else { &values }));
        }
        None => overall += ", estimated from sketches",
    }
    if metrics.rows > 1 && metrics.special_mismatches == 0 {
        worst.push(format!("{} is off by {}", worst_row(metrics, layout), share(metrics.signals.worst_row)));
    }
    let lines = [("metrics", overall), ("worst", worst.join("; "))];
    lines.into_iter().filter(|(_, text)| !text.is_empty()).collect()
}

fn weight_difference(weight: &WeightPair) -> String {
    match (&weight.difference, &weight.layouts) {
        (Difference::Shape, [Some(target), Some(golden)]) => format!("is {target}, where the golden run has {golden}"),
        (Difference::Floats(metrics), _) if metrics.special_mismatches > 0 => {
            "holds NaN or infinity in one run only".into()
        }
        (Difference::Floats(metrics), _) if metrics.relative_l2 > 0.0 => {
            format!("is off by {}", share(metrics.relative_l2))
        }
        _ => "has another checksum".into(),
    }
}
