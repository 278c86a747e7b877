//! The labelled lines under a finding: what went in, what came out, and what to do next.

use probe_core::dump::Phase;
use probe_core::format::record::CallKind;
use probe_core::suspect;
use probe_core::value::Layout;

use super::case::Case;
use super::symptom::Symptom;
use crate::align::Skip;
use crate::base::next_step::{Advice, Comparing, NextStep, Recording, Replay, Runs};
use crate::base::precision::Precision;
use crate::base::tuning::MIXING_LIMIT;
use crate::base::words::{self, number, share, some_of};
use crate::base::{Both, Run};
use crate::judge::{Kind, Signal, layers_at_fault};
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::values::Difference;
use crate::semantics::callee::Purpose;
use crate::semantics::runs;

const MOST_INPUTS: usize = 4;

type Lines = Vec<(&'static str, String)>;

impl Case<'_> {
    /// The lines, and the next steps among them.
    pub(super) fn evidence(&self, looks_like: Option<&Symptom>) -> (Lines, Vec<Advice>) {
        let Some(pair) = self.finding.pair else { return Default::default() };
        let mut lines: Lines = self.went_in(pair).into_iter().map(|line| ("went in", line)).collect();
        lines.push((if self.finding.owner.is_some() { "came out" } else { "went in" }, self.described(pair)));
        lines.extend(looks_like.map(|found| ("looks like", found.text.clone())));
        lines.extend(self.figures(pair));
        lines.extend(self.unmatched().into_iter().map(|line| ("unmatched", line)));
        let facts = [("layers", self.in_every_layer(pair)), ("bits", self.float_bits(pair)), ("source", self.source())];
        lines.extend(facts.into_iter().filter_map(|(label, line)| Some((label, line?))));
        let next = [
            ("to settle it", self.hidden_tf32(pair)),
            ("to settle it", self.same_noise(pair)),
            ("to confirm", self.confirmation()),
            ("for the cause", self.way_to_the_cause(pair)),
        ];
        let mut next: Vec<_> = next.into_iter().filter_map(|(label, advice)| Some((label, advice?))).collect();
        next.extend(self.zoom().into_iter().map(|advice| ("to zoom in", advice)));
        lines.extend(next.iter().map(|(label, advice)| (*label, advice.text.clone())));
        (lines, next.into_iter().map(|(_, advice)| advice).collect())
    }

    fn described(&self, pair: usize) -> String {
        let shape = match (self.layout(pair), self.step.difference(pair).metrics()) {
            (Some(layout), Some(_)) => format!(" ({layout})"),
            _ => String::new(),
        };
        let call = self.step.pairs[pair].call;
        let is_own = self.finding.owner.is_none_or(|owner| owner == call);
        let holder = if is_own { String::new() } else { format!("{} ", self.child(call)) };
        format!("{holder}{}{shape} {}", self.step.pairs[pair].slot, self.briefly(pair))
    }

    /// What the owner's code had in hand: its inputs, and what its children had returned by then.
    fn went_in(&self, shown: usize) -> Vec<String> {
        let Some(owner) = self.finding.owner else { return Vec::new() };
        let is_material = |&index: &usize| {
            let pair = &self.step.pairs[index];
            let is_own_input = pair.call == owner && !pair.is_output;
            let is_result = pair.is_output && self.step.call_of(index).parent == Some(owner);
            // One back end takes a mask where another takes None, and that is no part of a fault.
            (is_own_input || is_result)
                && *self.step.difference(index) != Difference::Skipped(Skip::OtherKind)
                && !(self.view.rank.is_replay && matches!(self.step.difference(index), Difference::Skipped(_)))
                && pair.gradient_of.is_none()
                && (pair.is_tensor || !self.step.difference(index).is_identical())
        };
        let mut material: Vec<usize> = (0..shown).filter(is_material).collect();
        // The latest are shown, and before them whatever is not alike in the two runs at all.
        material.sort_by_key(|&pair| {
            let difference = self.step.difference(pair);
            (difference.metrics().is_none() && !difference.is_identical(), pair)
        });
        material.drain(..material.len().saturating_sub(MOST_INPUTS));
        material.sort_unstable();
        material.into_iter().map(|pair| self.described(pair)).collect()
    }

    fn figures(&self, pair: usize) -> Lines {
        let (Difference::Floats(metrics), Some(layout)) = (self.step.difference(pair), self.layout(pair)) else {
            return Vec::new();
        };
        let assessment = &self.view.judged.assessments[pair];
        let mut lines = Vec::new();
        let is_by_rounding = ![Signal::THRESHOLD, Signal::TIMESTEP].contains(&assessment.signal)
            && !matches!(self.finding.kind, Kind::Downcast | Kind::Bits);
        let reads_as_the_error = share(assessment.explained) == share(metrics.signals.error);
        if is_by_rounding && assessment.explained > 0.0 && metrics.special_mismatches == 0 && !reads_as_the_error {
            let so_far = if self.view.rank.is_replay { "" } else { " and the error so far" };
            let explained = share(assessment.explained);
            lines.push((
                "rounding",
                format!("{}{so_far} would explain up to {explained} overall", assessment.precision),
            ));
        }
        if !metrics.is_identical() && metrics.basis != Basis::Statistics {
            // These figures leave NaN and infinity out, and would then speak of a tensor that is all but right.
            if metrics.special_mismatches == 0 {
                lines.push(("metrics", overall_figures(metrics)));
            }
            if self.shows_places_in(layout) {
                lines.extend(worst_places(metrics, layout, self.redact).map(|text| ("worst", text)));
            }
        }
        lines
    }

    /// The calls and weights that the module at fault has in one run only.
    fn unmatched(&self) -> Vec<String> {
        let Some(owner) = self.finding.owner else { return Vec::new() };
        let mut lines = Vec::new();
        for run in Run::BOTH {
            let lone = self.step.calls.iter().filter(|call| call.parent == Some(owner) && !call.is_in[run.other()]);
            let names = some_of(lone.map(|call| &call.name), 3);
            if !names.is_empty() {
                lines.push(format!("only {run} calls {names} here"));
            }
        }
        // The weights of fused and split modules have no partners, and that says nothing.
        let has_other_weights = self.alignment.is_reshaped() || self.view.rank.is_replay;
        let (Some(module), false) = (self.step.module_of(owner), has_other_weights) else { return lines };
        for weight in self.view.rank.weights.iter().filter(|weight| weight.module == module.name) {
            let only = Run::BOTH.into_iter().find(|run| weight.layouts[run.other()].is_none());
            lines.extend(only.map(|run| format!("only {run} has {}", weight.path())));
        }
        lines
    }

    fn in_every_layer(&self, pair: usize) -> Option<String> {
        let layers = layers_at_fault(self.view, pair)?;
        let count = if layers.faulty == layers.all { "all".into() } else { format!("{} of", layers.faulty) };
        let suspects =
            if self.reads_a_cache() { "its cache, a kernel or a constant" } else { "a kernel or a constant" };
        Some(format!("the same op is at fault in {count} {} layers, which points to {suspects}", layers.all))
    }

    pub(super) fn hidden_tf32(&self, pair: usize) -> Option<Advice> {
        let Difference::Floats(metrics) = self.step.difference(pair) else { return None };
        // Statistics show a chance part of an error, and so may first show it some ops after it was made.
        let is_by_statistics = metrics.basis == Basis::Statistics;
        let rounding = Precision::Tf32.rounding() as f32;
        let least = if is_by_statistics { 0.0 } else { rounding / MIXING_LIMIT.powi(2) };
        let is_of_its_size = (least..rounding * MIXING_LIMIT.powi(2)).contains(&metrics.signals.error);
        let is_judged_as_float32 = self.finding.kind == Kind::Value && self.assessment()?.precision == Precision::Fp32;
        let owner = self.finding.owner? as usize;
        let suspects = &self.step.calls[if is_by_statistics { 0 } else { owner }..=owner];
        let multiplies = suspects.iter().any(|call| call.role.may_multiply_matrices());
        let may_hide_it = self.alignment.ranks_numbered(self.step.rank)?.any(runs::may_hide_tf32);
        (is_of_its_size && is_judged_as_float32 && multiplies && may_hide_it)
            .then(|| NextStep::Compare(Comparing::Tf32).worded(|step| format!("if TF32 or HF32 is meant, {step}")))
    }

    fn same_noise(&self, pair: usize) -> Option<Advice> {
        let with = Recording::Follow { golden: self.alignment.dumps().golden.path.clone() };
        (self.step.call_of(pair).purpose == Purpose::Noise)
            .then(|| NextStep::Record { runs: Runs::Target, with }.into())
    }

    fn float_bits(&self, pair: usize) -> Option<String> {
        let Difference::Integers(metrics) = self.step.difference(pair) else { return None };
        let found = metrics.elements?.worst;
        // Beyond this, a float64 no longer holds an integer's last bits.
        if self.redact || found.target.abs() >= 1e15 {
            return None;
        }
        let (dtype, value) = suspect::as_float(found.target as i128, found.golden.abs() < 1e6)?;
        let value = words::float(value);
        Some(format!(
            "{0} is the bits of {dtype} {value}; `probe trace TARGET {0}` finds what wrote them",
            found.target
        ))
    }

    /// An operator's own line says more than its module's.
    fn source(&self) -> Option<String> {
        let is_operator = self.step.calls[self.finding.call as usize].kind == CallKind::Operator;
        let call = if is_operator { self.finding.call } else { self.finding.culprit() };
        let source = &self.plan.call(call as usize, Run::Target)?.site.source;
        (!source.is_empty()).then(|| source.to_string())
    }

    fn confirmation(&self) -> Option<Advice> {
        self.is_narrow().then(|| {
            if self.view.rank.is_replay || self.step.calls[self.finding.call as usize].phase == Phase::Backward {
                return NextStep::by_hand("see whether another prompt shows it too").into();
            }
            self.replay().worded(|step| format!("`{step}` judges that layer without the error upstream"))
        })
    }

    /// Attention has many ways to go wrong, and a replay tries them.
    fn way_to_the_cause(&self, pair: usize) -> Option<Advice> {
        let has_elements = self.step.difference(pair).metrics().is_some_and(|it| it.basis == Basis::Elements);
        let is_forward = self.step.call_of(pair).phase == Phase::Forward;
        let can_tell = self.is_in_attention() && has_elements && is_forward && self.finding.kind == Kind::Value;
        (can_tell && !self.view.rank.is_replay && !self.is_narrow())
            .then(|| self.replay().worded(|step| format!("`{step}` tries the usual mistakes")))
    }

    fn replay(&self) -> NextStep {
        let has_other_requests = self.alignment.pairing().tokens.target.requests.len() > 1;
        NextStep::Replay(Replay {
            layer: self.block().map(|block| block.number),
            request: if has_other_requests { self.token().map(|token| self.request_name(token)) } else { None },
            ..runs::replay_of_target(self.alignment.dumps())
        })
    }
}

fn overall_figures(metrics: &Metrics) -> String {
    let ratio = metrics.relative_l2 / f64::from(metrics.signals.error);
    let weighting = if (0.67..1.5).contains(&ratio) { "" } else { " (in which large rows count for more)" };
    let of_elements = metrics.elements.map_or("estimated from sketches".into(), |elements| {
        let [tight, loose] = [elements.within_1_permille, elements.within_5_permille].map(|part| part * 100.0);
        format!("{tight:.1}% of elements within 0.1%, {loose:.1}% within 0.5%")
    });
    let of_rows = if metrics.other_rows.is_some() { ", in the rows that were kept whole" } else { "" };
    format!(
        "relative L2 {}{weighting}, cosine {}, {of_elements}{of_rows}",
        share(metrics.relative_l2),
        number(metrics.cosine)
    )
}

fn worst_places(metrics: &Metrics, layout: &Layout, redact: bool) -> Option<String> {
    let mut worst = Vec::new();
    if let Some(elements) = metrics.elements.filter(|_| !metrics.is_worst_element_unknown) {
        let index = layout.coordinates(elements.worst.position as usize);
        let Both { target, golden } = words::told_apart(Both::new(elements.worst.target, elements.worst.golden));
        let values = format!("is {target} and should be {golden}");
        worst.push(format!("element {index:?} {}", if redact { "is furthest off" } else { &values }));
    }
    if metrics.rows > 1 && metrics.special_mismatches == 0 {
        let row = metrics.worst_row_in_words(layout);
        worst.push(format!("{row} is off by {}", share(metrics.signals.worst_row)));
    }
    (!worst.is_empty()).then(|| worst.join("; "))
}
