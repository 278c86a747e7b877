//! One finding in one sentence.

use probe_core::dump::Phase;
use probe_core::format::record::{CallKind, Outcome};
use probe_core::value::{Layout, Name, Value};

use super::Line;
use super::symptom::{self, Symptom};
use crate::align::{Alignment, Plan, Skip};
use crate::base::damaged_cache::DamagedCache;
use crate::base::next_step::Advice;
use crate::base::place::Place;
use crate::base::words::{
    counted, grouped, number, redacted_error, redacted_value, share, share_below, special_values,
};
use crate::base::{Both, Result, Run};
use crate::judge::{Assessment, Finding, JudgedRank, Kind, Signal, Status, StepView, lone_wrong_request};
use crate::measure::metrics::Basis;
use crate::measure::pictures;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::measure::weights::{Update, WeightPair};
use crate::semantics::callee::{Block, Purpose};
use crate::semantics::findings::{Cause, Findings};
use crate::semantics::roles::Role;
use crate::semantics::tokens::{Token, Unit};
use crate::semantics::vocabulary;
use crate::semantics::{kinds, paths};

/// A finding within this many times its limit is told as a narrow one, and one beyond the second as a wide one.
const NARROW_EXCESS: f32 = 1.5;
const WIDE_EXCESS: f32 = 5.0;

pub struct Explanation {
    /// It has no full stop, and does not say the step.
    pub sentence: String,
    pub place: Place,
    pub kind: Kind,
    /// The request and the position of the token that is furthest off, where rows are tokens.
    pub token: Option<(Name, u32)>,
    /// If no other request shows a fault, how many requests there are.
    pub alone_among: Option<usize>,
    /// It shows in attention that reads earlier steps' keys, and no other cause is known.
    pub may_be_of_a_cache: bool,
    pub cache: Option<DamagedCache>,
    pub looks_like: Option<Symptom>,
    /// Of the value that shows it.
    pub layout: Option<Layout>,
    pub evidence: Vec<(&'static str, String)>,
    /// Those of the lines that advise something.
    pub advice: Vec<Advice>,
    pub context: Vec<Line>,
}

impl Explanation {
    /// For the first finding. Only errors that were held against a limit are looked for again in later requests.
    pub(crate) fn among_requests(
        mut self,
        alignment: &Alignment,
        ranks: &[JudgedRank],
        view: StepView<'_>,
        finding: &Finding,
    ) -> Self {
        let is_by_limit =
            finding.kind == Kind::Value && finding.pair.is_some_and(|pair| view.judged.assessments[pair].limit > 0.0);
        if let (Some((request, count)), Some((name, _)), true) = (lone_wrong_request(ranks), &self.token, is_by_limit)
            && alignment.request_name(request) == name
        {
            self.alone_among = Some(count);
        }
        self
    }

    /// For a cause that lies in no value of a step.
    pub(super) fn plain(sentence: String, place: Place, kind: Kind, token: Option<(Name, u32)>) -> Self {
        Self {
            sentence,
            place,
            kind,
            token,
            alone_among: None,
            may_be_of_a_cache: false,
            cache: None,
            looks_like: None,
            layout: None,
            evidence: Vec::new(),
            advice: Vec::new(),
            context: Vec::new(),
        }
    }
}

/// A finding, with its step read again for shapes and scalars.
pub(super) struct Case<'a> {
    pub alignment: &'a Alignment,
    pub view: StepView<'a>,
    pub step: &'a MeasuredStep,
    pub finding: &'a Finding,
    pub plan: Plan,
    pub redact: bool,
}

pub fn explain(alignment: &Alignment, view: StepView<'_>, finding: &Finding, redact: bool) -> Result<Explanation> {
    let step = view.measured;
    let case = Case { alignment, view, step, finding, plan: alignment.plan(step.rank, step.step)?, redact };
    let mut looks_like = case.symptom()?;
    let of_tf32 = match finding.pair.and_then(|pair| case.hidden_tf32(pair)) {
        Some(_) => "; but TF32 or HF32 would explain that, and the dumps do not rule them out",
        None => "",
    };
    let may_be_of_a_cache = case.reads_a_cache() && !looks_like.as_ref().is_some_and(Symptom::is_cause);
    let is_recomputed = case.assessment().is_some_and(|it| it.signal == Signal::RECOMPUTED);
    let (mut of_cache, mut cache) = (String::new(), None);
    if may_be_of_a_cache && is_recomputed {
        // A replay explains each of its faults, and has causes of its own for a cache.
        let (foreign, pages) = if view.rank.is_replay { None } else { case.foreign_keys()? }.unzip();
        cache = pages;
        of_cache = format!("; {}", foreign.as_ref().map_or(super::state::KERNEL_OR_CACHE, |found| &found.text));
        looks_like = foreign.or(looks_like);
    }
    // No op is to blame for an input, so what it looks like is the answer.
    let of_input = looks_like.as_ref().filter(|_| finding.owner.is_none()).map(|found| format!("; {}", found.clause()));
    let (evidence, advice) = case.evidence(looks_like.as_ref());
    Ok(Explanation {
        sentence: case.sentence() + of_tf32 + &of_cache + &of_input.unwrap_or_default(),
        place: Place {
            step: step.step,
            rank: step.rank,
            module: step.module_of(finding.culprit()).map(|module| module.name.clone()),
            golden_module: case.golden_module(),
            op: step.calls[finding.call as usize].label().clone(),
            slot: finding.pair.map(|pair| step.pairs[pair].slot.clone()),
            phase: step.calls[finding.call as usize].phase,
        },
        kind: finding.kind,
        token: case.named_token(),
        may_be_of_a_cache,
        cache,
        alone_among: None,
        layout: finding.pair.and_then(|pair| case.layout(pair)).cloned(),
        evidence,
        advice,
        context: finding.pair.map(|pair| case.context(pair)).unwrap_or_default(),
        looks_like,
    })
}

impl Case<'_> {
    pub fn layout(&self, pair: usize) -> Option<&Layout> {
        self.plan.layout(pair)
    }

    pub fn assessment(&self) -> Option<&Assessment> {
        self.finding.pair.map(|pair| &self.view.judged.assessments[pair])
    }

    /// Whether the finding is so near its limit that unusual rounding is not ruled out.
    pub fn is_narrow(&self) -> bool {
        let of_rounding =
            self.assessment().filter(|it| it.signal != Signal::THRESHOLD && self.finding.kind == Kind::Value);
        of_rounding.and_then(Assessment::excess).is_some_and(|excess| excess < NARROW_EXCESS)
    }

    fn named_token(&self) -> Option<(Name, u32)> {
        let token = self.token()?;
        Some((self.request_name(token), token.position))
    }

    pub fn request_name(&self, token: Token) -> Name {
        self.alignment.request_name(token.request).clone()
    }

    /// Whether the finding is in the result of attention, for a token whose request began in an earlier step.
    pub(super) fn reads_a_cache(&self) -> bool {
        let is_attention = self.finding.pair.is_some_and(|pair| self.step.attention_at(pair).is_some());
        let rows = self.alignment.rows(self.step.rank, self.step.step).map_or(&[][..], |rows| rows.rows(Unit::Token));
        let begins_here = |token: Token| rows.contains(&Some(Token { position: 0, ..token }));
        is_attention && self.token().is_some_and(|token| !begins_here(token))
    }

    /// The one that is furthest off.
    pub fn token(&self) -> Option<Token> {
        let pair = self.finding.pair?;
        let (layout, metrics) = (self.layout(pair)?, self.step.difference(pair).metrics()?);
        let (assessment, rows) = (self.assessment()?, self.alignment.rows(self.step.rank, self.step.step)?);
        if rows.is_of_samples {
            return None;
        }
        let is_exact = metrics.special_mismatches > 0 || matches!(self.step.difference(pair), Difference::Integers(_));
        match (metrics.elements, assessment.token) {
            (Some(elements), _) if is_exact => rows.token_at(layout, elements.worst.position as usize / layout.width()),
            _ if metrics.picture.is_some() => None,
            (_, Some(index)) => *rows.rows(Unit::Token).get(index as usize)?,
            _ => rows.token_at(layout, metrics.of_part(assessment.part).worst_row as usize),
        }
    }

    /// By the outermost call that lies in one, since a module that layers share has the first layer's path.
    pub fn block(&self) -> Option<&Block> {
        let lineage = self.step.lineage(self.finding.culprit());
        lineage.filter_map(|call| self.step.calls[call as usize].block.as_ref()).last()
    }

    pub fn is_in_attention(&self) -> bool {
        let is_result = self.finding.pair.is_some_and(|pair| self.step.attention_at(pair).is_some());
        let module = self.step.module_of(self.finding.culprit());
        is_result || module.is_some_and(|module| module.role == Role::Attention || module.rotates)
    }

    /// One module of the target may do the work of several golden ones, and then the value that shows the fault tells.
    pub fn golden_module(&self) -> Option<Name> {
        let shown = self.finding.pair.filter(|&pair| self.step.owner_of(pair) == self.finding.owner);
        let of_value = shown.filter(|_| self.plan.is_rearranged() || self.finding.owner != Some(self.finding.call));
        let of_value = of_value.and_then(|pair| self.step.pairs[pair].golden_maker.clone());
        of_value.or_else(|| self.plan.golden_module(self.finding.culprit() as usize))
    }

    /// The mistake that the reference of a replay has found here.
    fn cause(&self) -> Result<Option<Symptom>> {
        let module = self.step.module_of(self.finding.culprit()).map(|module| &module.recorded_name);
        let is_here = |cause: &Cause| match cause.in_attention {
            true => self.is_in_attention() && self.block() == cause.block().as_ref(),
            false => module.is_some_and(|module| *module == cause.module),
        };
        let causes = Findings::beside(self.alignment.dumps().golden)?.causes;
        Ok(causes.into_iter().find(is_here).map(Symptom::of_cause))
    }

    fn symptom(&self) -> Result<Option<Symptom>> {
        let (Some(pair), None) = (self.finding.pair, self.finding.weight) else { return Ok(None) };
        match self.step.difference(pair) {
            Difference::Shape if self.finding.owner.is_none() => {
                return Ok(self.plan.views(pair)?.as_ref().map(symptom::of_prompts).transpose()?.flatten());
            }
            Difference::Floats(_) if self.step.call_of(pair).purpose != Purpose::Noise => {}
            _ => return Ok(None),
        }
        if let Some(found) = self.step.pairs[pair].blend.as_deref().and_then(Symptom::of_blend) {
            return Ok(Some(found).filter(|found| !(self.redact && found.shows_values())));
        }
        if let Some(cause) = self.cause()? {
            return Ok(Some(cause));
        }
        let metrics = self.step.difference(pair).metrics();
        let (Some(views), false) = (self.plan.views(pair)?, metrics.is_some_and(|it| it.is_worst_element_unknown))
        else {
            return Ok(None);
        };
        let lacks_rows = metrics.is_some_and(|it| it.other_rows.is_some());
        let ranks = &self.alignment.dumps().target.ranks;
        let ranks = ranks[0].manifest.world_size.max(ranks.len() as u32);
        let is_secret = |found: &Symptom| {
            (self.redact && found.shows_values()) || (found.shows_places() && !self.shows_places_in(&views.whole))
        };
        let picture = self.plan.node(pair, Run::Target).and_then(|node| self.plan.graphs.target.as_a_picture(node));
        let explained = self.assessment().map_or(0.0, |it| it.explained);
        let found = symptom::describe(&views, picture.filter(|_| views.is_whole()), ranks, explained.into())?;
        // A list of the wrong rows would leave out those that were only sketched.
        Ok(found.filter(|found| !(is_secret(found) || (lacks_rows && found.shows_rows()))))
    }

    pub(super) fn shows_places_in(&self, layout: &Layout) -> bool {
        !(self.redact && vocabulary::may_run_along(self.alignment.dumps().target, layout))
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
    pub fn child(&self, call: u32) -> Name {
        let call = &self.step.calls[call as usize];
        let name = if call.kind == CallKind::Module { call.path() } else { call.label() };
        self.finding.owner.map_or(name.clone(), |owner| paths::relative(name, &self.step.calls[owner as usize].name))
    }

    fn sentence(&self) -> String {
        let Finding { kind, call, owner, .. } = *self.finding;
        let subject = self.named(self.finding.culprit());
        let Some(pair) = self.finding.pair else { return self.of_exception(&subject) };
        if let Some(weight) = self.finding.weight.map(|index| &self.view.rank.weights[index]) {
            return format!("{subject} has other weights: {} {}", weight.path(), weight_difference(weight))
                + &weight_history(weight);
        }
        let slot = &self.step.pairs[pair].slot;
        let how = self.how_it_differs(pair);
        match owner {
            _ if kind == Kind::Weight && self.step.pairs[pair].kind == kinds::Kind::StoredWeight => {
                let name = &self.step.calls[call as usize].name;
                let is_one_number = self.layout(pair).is_some_and(|layout| layout.elements() == 1) && !self.redact;
                match self.step.difference(pair).metrics().and_then(|metrics| metrics.elements) {
                    Some(elements) if is_one_number => {
                        let [target, golden] = [elements.worst.target, elements.worst.golden].map(number);
                        format!("the models are not the same: {name} is {target}, and should be {golden}")
                    }
                    _ => format!("the weights are not the same: {name} {how}"),
                }
            }
            _ if kind == Kind::Weight => format!("{subject} has other weights: its {slot} {how}"),
            Some(owner) if kind == Kind::Bits => {
                let value = if owner == call {
                    format!("its {slot}")
                } else {
                    format!("what it hands to {} as {slot}", self.child(call))
                };
                format!(
                    "{subject} is the first to give other bits from equal inputs: {value} {}",
                    self.other_bits(pair)
                )
            }
            None if self.step.calls[call as usize].phase == Phase::Backward && !self.view.rank.starts_unseen => {
                format!("the loss gives another gradient: {slot} of {subject} {how}")
            }
            None if kind == Kind::Scalar => format!("{subject} is given another scalar: its {slot} {how}"),
            _ if self.step.calls[call as usize].purpose == Purpose::Noise => {
                "the runs drew other noise, so nothing after that can be compared".into()
            }
            None if !self.view.rank.starts_unseen && self.step.denoises() && (call > 0 || self.step.step > 0) => {
                let code = match self.step.step.checked_sub(1).filter(|_| call == 0) {
                    Some(before) => format!("between steps {before} and {}", self.step.step),
                    None => "around the models".into(),
                };
                format!("the code {code} makes the error: what it hands to {subject} as {slot} {how}")
            }
            None if self.view.rank.starts_unseen || call > 0 => {
                format!("the cause lies before what was recorded: {slot} of {subject} {how}")
            }
            None => format!("the runs were given different inputs: {slot} of {subject} {how}"),
            Some(_) if self.step.calls[call as usize].kind == CallKind::Saved => format!("{subject} {how}"),
            Some(owner) if owner != call && self.step.pairs[pair].is_output => format!(
                "{subject} makes the error, in {} or in what leads to it, which could not be lined up: its {slot} {how}",
                self.child(call)
            ),
            Some(owner) if owner != call => {
                let fault =
                    if kind == Kind::Scalar { "passes another scalar" } else { "makes the error in its own code" };
                format!("{subject} {fault}: what it hands to {} as {slot} {how}", self.child(call))
            }
            Some(_) => format!("{subject} makes the error: its {slot} {how}"),
        }
    }

    fn other_bits(&self, pair: usize) -> String {
        let (Difference::Floats(metrics), Some(layout)) = (self.step.difference(pair), self.layout(pair)) else {
            return self.briefly(pair);
        };
        match metrics.elements {
            Some(elements) => {
                let (differing, all) = (grouped(elements.differing), counted(layout.elements(), "element"));
                format!("differs in {differing} of {all}, by {} overall", share(metrics.signals.error))
            }
            None => "has another checksum".into(),
        }
    }

    fn of_exception(&self, subject: &str) -> String {
        let call = self.finding.call as usize;
        let run = if self.step.calls[call].raised_alone.target { Run::Target } else { Run::Golden };
        let message = match self.plan.call(call, run).and_then(|call| call.outcome.as_ref()) {
            Some(Outcome::Raised(message)) if self.redact => redacted_error(message),
            Some(Outcome::Raised(message)) => message.to_string(),
            _ => "an error".into(),
        };
        format!("{subject} raised in {run} only: {}", message.trim_end_matches('.'))
    }

    /// A predicate: "is off by 31%, where rounding would explain 4.2%".
    fn how_it_differs(&self, pair: usize) -> String {
        let assessment = &self.view.judged.assessments[pair];
        let (Some(metrics), Some(layout)) = (self.step.difference(pair).metrics(), self.layout(pair)) else {
            return self.briefly(pair);
        };
        if let Some(later) = self.finding.reaches {
            return format!(
                "holds NaN in rows of padding, which reaches real rows in {}",
                self.step.call_of(later).label()
            );
        }
        if assessment.status == Status::Made(Kind::Downcast) {
            return format!("is rounded to {}, which nothing before it is", assessment.precision);
        }
        if let Some(elements) = metrics.elements.filter(|_| assessment.signal == Signal::TIMESTEP) {
            let [target, golden] = [elements.worst.target, elements.worst.golden].map(number);
            return format!("is the timestep {target}, and should be {golden}");
        }
        if assessment.signal == Signal::FLIPS && assessment.limit == 0.0 {
            return "passes over a score that is better by more than rounding would explain".into();
        }
        let is_by_limit = metrics.special_mismatches == 0 && assessment.status != Status::Made(Kind::Checksum);
        let (true, Some(excess)) = (is_by_limit, assessment.excess()) else { return self.briefly(pair) };
        let metrics = metrics.of_part(assessment.part);
        let mut what =
            (assessment.signal.describe)(assessment.observed, metrics, self.shows_places_in(layout).then_some(layout));
        if let Some((picture, region)) = metrics.picture.as_ref().zip(assessment.region) {
            what = format!("{what} {}", pictures::words::region(picture, region));
        }
        if assessment.signal == Signal::THRESHOLD {
            return format!("{what}, over the threshold of {}", share(assessment.limit));
        }
        let mut limit = share_below(assessment.limit, assessment.observed);
        // A gain or an offset may be the smaller part of the error, and yet the part that rounding cannot make.
        if ![Signal::FLIPS, Signal::RECOMPUTED, Signal::SUM, Signal::BLEND].contains(&assessment.signal)
            && metrics.signals.error > 1.5 * assessment.observed
        {
            what = format!("is off by {} overall, and {what}", share(metrics.signals.error));
            limit += " in that respect";
        }
        if let Some(part) = assessment.part {
            what = format!("has a {} that {what}", part.letter());
        }
        let rounding = if assessment.precision.is_quantized() {
            format!("{} rounding", assessment.precision)
        } else {
            "rounding".into()
        };
        let margin = if self.is_narrow() {
            ", so it is only just over the limit".into()
        } else if excess >= WIDE_EXCESS && excess.is_finite() {
            format!(", so it is {} times the limit", grouped(two_digits(excess)))
        } else {
            String::new()
        };
        format!("{what}, where {rounding} would explain {limit}{margin}")
    }

    /// A predicate, with no word on what was to be expected.
    pub fn briefly(&self, pair: usize) -> String {
        let values = Both::from_fn(|run| self.plan.value(pair, run));
        let describe = if self.redact { redacted_value } else { Value::to_string };
        let Both { target, golden } = values.as_ref().map(|value| value.as_deref().map_or("absent".into(), describe));
        match self.step.difference(pair) {
            difference if difference.is_identical() => "is identical".into(),
            Difference::Floats(metrics) if metrics.special_mismatches > 0 => self.of_special_values(pair),
            Difference::Floats(metrics) if metrics.basis == Basis::Statistics => match metrics.signals.error {
                0.0 if metrics.bits_differ => "has another checksum, and the same statistics".into(),
                0.0 => "has the same statistics".into(),
                error => format!("is off by {} in its statistics", share(error)),
            },
            Difference::Floats(metrics) => format!("is off by {}", share(metrics.signals.error)),
            Difference::Unmeasured => "has another checksum".into(),
            Difference::Integers(metrics) => match metrics.elements.zip(self.layout(pair)) {
                Some((elements, layout)) if !self.redact => format!(
                    "differs in {} of {}, first at {:?}: {} against {}",
                    grouped(elements.differing),
                    counted(layout.elements(), "element"),
                    layout.coordinates(elements.worst.position as usize),
                    number(elements.worst.target),
                    number(elements.worst.golden),
                ),
                _ => "holds other integers".into(),
            },
            Difference::Mask { disagreements } => format!("masks other places, at least {}", grouped(*disagreements)),
            Difference::Checksum => "has another checksum, in runs that were bit-identical until then".into(),
            Difference::Skipped(Skip::NotRecorded) => "was not recorded".into(),
            Difference::Skipped(Skip::Unaligned) => "has no counterpart".into(),
            Difference::Skipped(why) if !why.shows_in_the_values() => "was not compared".into(),
            _ if self.redact && target == golden => "has another value".into(),
            _ => format!("is {target}, where the golden run has {golden}"),
        }
    }

    fn of_special_values(&self, pair: usize) -> String {
        let Ok(Some(views)) = self.plan.views(pair) else { return "holds NaN or infinity in one run only".into() };
        let Both { target, golden } = views.runs.map(|view| special_values(view.tensor.stats.unwrap_or_default()));
        let elsewhere = if target == golden { " elsewhere" } else { "" };
        format!("holds {target}, where the golden run has {golden}{elsewhere}")
    }
}

/// Limits are not known more closely than that.
fn two_digits(value: f32) -> u64 {
    format!("{value:.1e}").parse::<f64>().map_or(0, |rounded| rounded.round() as u64)
}

fn weight_history(weight: &WeightPair) -> String {
    let Update { since, stale, may_be_unseen, .. } = weight.update;
    match (stale, since.target, since.golden) {
        (Some(run), ..) => {
            let kept = since[run].map_or("that it began with".into(), |step| format!("of its step {step}"));
            let changed = since[run.other()].map(|step| format!(" before its step {step}")).unwrap_or_default();
            let keeps = if may_be_unseen { "was not seen to change" } else { "still has" };
            format!("; {} changed them{changed}, and {run} {keeps} those {kept}", run.other())
        }
        (None, Some(step), Some(_)) => format!("; both runs changed them, the target before step {step}"),
        (None, ..) => String::new(),
    }
}

fn weight_difference(weight: &WeightPair) -> String {
    if weight.is_of_parts() {
        return "has another sum or norm than the golden weights that it is made of".into();
    }
    if let Some((totals, metrics)) = weight.totals.zip(weight.difference.metrics())
        && totals.distance > 2.0 * metrics.relative_l2
    {
        return "has another sum or norm".into();
    }
    match (&weight.difference, weight.layouts.as_ref().map(Option::as_ref).complete()) {
        (Difference::Shape, Some(Both { target, golden })) => format!("is {target}, where the golden run has {golden}"),
        (Difference::Floats(metrics), _) if metrics.special_mismatches > 0 => {
            "holds NaN or infinity in one run only".into()
        }
        (Difference::Floats(metrics), _) if metrics.relative_l2 > 0.0 => {
            format!("is off by {}", share(metrics.relative_l2))
        }
        _ => "has another checksum".into(),
    }
}
