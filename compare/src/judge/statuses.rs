//! Goes through a rank's pairs in the order of execution, and gives each its status.

use std::ops::Range;

use probe_core::dump::Phase;
use probe_core::format::record::CallKind;
use rustc_hash::FxHashSet;

use super::evidence::{Evidence, StepEvidence};
use super::flips::Flips;
use super::rank_judge::RankJudge;
use super::reading::{Reading, Readings};
use super::weights::{self, Owned, WeightStatus};
use super::{Assessment, Finding, ForkCause, JudgedStep, Kind, Signal, Status};
use crate::align::Skip;
use crate::base::Both;
use crate::base::tuning::{INHERITED_ERROR, ROWS_THAT_SHOW_A_ROUTER, TIE_MARGIN};
use crate::measure::metrics::Metrics;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::semantics::callee::Purpose;
use crate::semantics::roles::Role;

fn looks_up_other_ids(step: &MeasuredStep, pair: usize) -> bool {
    let inputs = || (0..pair).rev().take_while(|&earlier| step.pairs[earlier].call == step.pairs[pair].call);
    step.call_of(pair).role == Role::Lookup
        && inputs().any(|input| matches!(step.difference(input), Difference::Integers(ids) if !ids.is_identical()))
}

/// What the steps that have their statuses have shown.
#[derive(Default)]
pub(super) struct Statuses {
    /// How many those are.
    assigned: usize,
    /// The target's best token and the golden run's, wherever a near-tie has set them apart so far.
    near_ties: FxHashSet<Both<i64>>,
    /// Weights that have been named once.
    blamed_weights: FxHashSet<usize>,
    /// The largest error before the first finding.
    healthy_error: f32,
    has_diverged: bool,
    has_met_non_finite: bool,
    has_other_bits: bool,
    /// A matrix product has given the same bits, which two kinds of hardware would not.
    has_identical_product: bool,
}

/// The step that is being walked.
struct Current<'a> {
    judge: &'a RankJudge<'a>,
    index: usize,
    step: &'a MeasuredStep,
    evidence: &'a StepEvidence,
    judged: JudgedStep,
    /// The first pair with NaN in the target's padding alone.
    poisoned_padding: Option<usize>,
}

impl Statuses {
    pub fn assigned(&self) -> usize {
        self.assigned
    }

    /// For the earliest step that waits.
    pub fn assign(&mut self, judge: &RankJudge<'_>, step: &MeasuredStep, evidence: &StepEvidence) -> JudgedStep {
        let (index, judged) = (self.assigned, JudgedStep::default());
        let judged = self.step(Current { judge, index, step, evidence, judged, poisoned_padding: None });
        self.assigned += 1;
        judged
    }

    fn step(&mut self, mut current: Current<'_>) -> JudgedStep {
        let step = current.step;
        let tokens = step.impact.iter().flat_map(|impact| &impact.tokens);
        let ties = tokens.filter(|token| {
            !token.best.are_equal() && ForkCause::of_best_tokens(token.lead, token.typical_error) == ForkCause::NearTie
        });
        self.near_ties.extend(ties.map(|token| token.best.map(i64::from)));
        current.judged.assessments.reserve_exact(step.pairs.len());
        for group in step.groups() {
            self.group(&mut current, group);
        }
        // The innermost call that raised is the last to have been entered.
        if let Some(call) = step.calls.iter().rposition(|call| call.raised_alone.any(|raised| raised)) {
            let call = call as u32;
            let finding =
                Finding { kind: Kind::Raised, call, owner: Some(call), pair: None, weight: None, reaches: None };
            current.judged.findings.push(finding);
            self.has_diverged = true;
        }
        current.judged.wrong_requests = self.wrong_requests(&current);
        current.judged
    }

    /// The inputs of one call, or its outputs.
    fn group(&mut self, current: &mut Current<'_>, pairs: Range<usize>) {
        let step = current.step;
        let (first, call) = (&step.pairs[pairs.start], step.call_of(pairs.start));
        if current.evidence.is_mispaired[first.call as usize] {
            let skipped = Assessment::plain(Status::Skipped(Skip::OtherCall));
            return current.judged.assessments.extend(pairs.map(|_| skipped));
        }
        let mut assessments: Vec<_> = pairs.clone().map(|pair| self.assess(current, pair)).collect();
        let weight = self.blame_weights(current, pairs.clone(), &mut assessments);
        for (pair, assessment) in pairs.zip(assessments) {
            current.judged.assessments.push(assessment);
            if let Status::Made(kind) = assessment.status {
                let weight = weight.filter(|_| kind == Kind::Weight && !step.pairs[pair].kind.is_weight());
                let finding = self.finding(current, pair, kind, weight);
                current.judged.findings.push(finding);
                self.has_diverged = true;
                self.has_met_non_finite |= kind == Kind::NonFinite;
            }
            if let Difference::Floats(metrics) = step.difference(pair) {
                if !self.has_diverged {
                    self.healthy_error = self.healthy_error.max(metrics.signals.median);
                }
                if metrics.non_finite_in_padding.target && !metrics.non_finite_in_padding.golden {
                    current.poisoned_padding.get_or_insert(pair);
                }
            }
            self.has_other_bits |= !matches!(assessment.status, Status::Identical | Status::Skipped(_));
            self.has_identical_product |=
                assessment.status == Status::Identical && first.is_output && call.role.multiplies_matrices();
        }
    }

    fn finding(&self, current: &mut Current<'_>, pair: usize, kind: Kind, weight: Option<usize>) -> Finding {
        let step = current.step;
        // NaN in padding does no harm until it reaches a real row, and then the fault is where it was born.
        if let Some(born) = current.poisoned_padding.take_if(|_| kind == Kind::NonFinite) {
            current.judged.assessments[born].status = Status::Made(kind);
            current.judged.assessments[pair].status = Status::Inherited;
            return Finding { reaches: Some(pair), ..self.finding(current, born, kind, None) };
        }
        let (call, is_output) = (step.pairs[pair].call, step.pairs[pair].is_output);
        let owner = match step.call_of(pair).parent {
            _ if step.pairs[pair].kind.is_weight() => Some(call),
            // The fault may as well lie in what made those inputs.
            Some(parent)
                if is_output
                    && current.evidence.has_unseen_inputs[call as usize]
                    && weight.is_none()
                    && current.judged.assessments[pair].signal != Signal::RECOMPUTED =>
            {
                Some(parent)
            }
            _ => step.owner_of(pair),
        };
        Finding { kind, call, owner, pair: Some(pair), weight, reaches: None }
    }

    /// A weight that differs is the cause of its module's error, and a divergence even where no error shows yet.
    fn blame_weights(
        &mut self,
        current: &Current<'_>,
        pairs: Range<usize>,
        assessments: &mut [Assessment],
    ) -> Option<usize> {
        let step = current.step;
        let owner = step.owner_of(pairs.start).filter(|_| step.call_of(pairs.start).phase == Phase::Forward)?;
        let owned: &Owned = current.evidence.weights.get(&step.module_of(owner)?.address)?;
        let ends_module = step.pairs[pairs.start].is_output && step.calls[owner as usize].kind == CallKind::Module;
        let flipped = |pair: usize| current.evidence.flips.get(&pair).is_some_and(|flips| flips.replaced > 0.0);
        let is_explained = |it: &Assessment| {
            matches!(it.status, Status::Made(Kind::Value | Kind::NonFinite | Kind::Shape | Kind::Checksum))
        };
        let (index, weight) = if let Some((index, weight)) = pairs.clone().position(flipped).zip(owned.flattened) {
            (index, weight)
        } else {
            let (standing, weight) = owned.differing?;
            // Once is enough for a weight whose effect does not show.
            let is_new = standing == WeightStatus::Different && ends_module && !self.blamed_weights.contains(&weight);
            (assessments.iter().position(is_explained).or(is_new.then_some(0))?, weight)
        };
        assessments[index].status = Status::Made(Kind::Weight);
        self.blamed_weights.insert(weight);
        Some(weight)
    }

    fn assess(&self, current: &Current<'_>, pair: usize) -> Assessment {
        let (step, settings) = (current.step, current.judge.settings);
        let threshold = settings.thresholds.iter().rfind(|threshold| threshold.covers(step, step.pairs[pair].call));
        let limit = threshold.map(|threshold| threshold.limit as f32);
        if let Some(&earlier) = current.judged.assessments.get(step.original(pair)) {
            // An operator's result is judged again as that of attention, unless a fault inside has explained it.
            let is_inside =
                |finding: &Finding| step.lineage(finding.call).any(|call| Some(call) == step.owner_of(pair));
            let is_judged_again =
                current.evidence.floats.contains_key(&pair) && !current.judged.findings.iter().any(is_inside);
            // The user's threshold for an op holds for its output, whoever handed over the same bytes before.
            let is_stricter = |limit: f32| earlier.signal != Signal::THRESHOLD || limit < earlier.limit;
            match earlier.status {
                Status::Skipped(Skip::OtherCall) => {}
                Status::Rounding if step.pairs[pair].is_output && limit.is_some_and(is_stricter) => {}
                Status::Rounding | Status::Spike if is_judged_again => {}
                Status::Made(_) => return Assessment { status: Status::Inherited, ..earlier },
                Status::Spike => return Assessment { status: Status::Rounding, ..earlier },
                _ => return earlier,
            }
        }
        let (owner, difference) = (step.owner_of(pair), step.difference(pair));
        let own_kind =
            if owner.is_none() || step.call_of(pair).purpose == Purpose::Noise { Kind::Input } else { Kind::Value };
        let plain = Assessment::plain;
        let of_choice = self.assess_choice(current, pair);
        let kind = match difference {
            Difference::Skipped(why) => return plain(Status::Skipped(*why)),
            _ if difference.is_identical() => return plain(Status::Identical),
            _ if limit == Some(f32::INFINITY) => return plain(Status::Skipped(Skip::Ignored)),
            _ if step.pairs[pair].kind.is_weight() && limit.is_none() => {
                let differs = weights::listed_weight_differs(&step.pairs[pair], difference, settings);
                let assessment = plain(if differs { Status::Made(Kind::Weight) } else { Status::Rounding });
                return Assessment { precision: step.pairs[pair].precision(), ..assessment };
            }
            Difference::Floats(metrics) => {
                let is_made = |choice: &Assessment| matches!(choice.status, Status::Made(_));
                return of_choice
                    .filter(is_made)
                    .unwrap_or_else(|| self.assess_floats(current, pair, metrics, limit, own_kind));
            }
            Difference::Integers(_) if of_choice.is_some() => return of_choice.unwrap_or(plain(Status::Rounding)),
            Difference::Integers(metrics) if self.are_near_ties(&metrics.replacements) => {
                return plain(Status::Rounding);
            }
            Difference::Unmeasured if self.needs_same_bits(current, pair) => Kind::Checksum,
            Difference::Unmeasured => return plain(Status::Skipped(Skip::RawBytes)),
            Difference::Checksum if self.has_other_bits && owner.is_some() => {
                return plain(Status::Skipped(Skip::RawBytes));
            }
            Difference::Checksum if owner.is_some() => Kind::Checksum,
            Difference::Setting | Difference::Equal => return plain(Status::Rounding),
            Difference::Shape => Kind::Shape,
            Difference::Scalar => Kind::Scalar,
            Difference::Integers(_) | Difference::Mask { .. } | Difference::Checksum => own_kind,
        };
        plain(match &settings.noise {
            Some(noise) if noise.excuses(step, pair) => Status::Skipped(Skip::Arbitrary),
            _ if self.has_diverged && !current.judge.rank.is_replay => Status::Inherited,
            _ => Status::Made(kind),
        })
    }

    fn are_near_ties(&self, replacements: &[Both<i64>]) -> bool {
        !replacements.is_empty() && replacements.iter().all(|tokens| self.near_ties.contains(tokens))
    }

    /// Whether any other bit is a fault: in the model's own input, and in runs that have been bit-identical so far.
    fn needs_same_bits(&self, current: &Current<'_>, pair: usize) -> bool {
        let step = current.step;
        let is_model_input =
            step.pairs[pair].call == 0 && !step.pairs[pair].is_output && !current.judge.rank.starts_unseen;
        !self.has_other_bits && (self.has_identical_product || is_model_input)
    }

    fn assess_choice(&self, current: &Current<'_>, pair: usize) -> Option<Assessment> {
        let step = current.step;
        let flips = *current.evidence.flips.get(&step.original(pair))?;
        let (pool, original) = (&current.judge.pool, step.original(pair));
        let of_kernel = pool.flips_of_kernel(step.kernel_key(original));
        let lasting = pool.lasting_flips(step.place_key(original), current.index);
        let is_above = flips.share() > flips.expected_share();
        let are_too_many = is_above && [flips, lasting, of_kernel].into_iter().any(Flips::are_too_many);
        // Groups and biases make a router pass over its best scores by design, and then the golden run does so too.
        let takes_its_best = of_kernel.golden_takes_best == of_kernel.rows && of_kernel.rows >= ROWS_THAT_SHOW_A_ROUTER;
        let is_no_tie = takes_its_best && flips.passed_over > TIE_MARGIN;
        let status = if are_too_many || is_no_tie { Status::Made(Kind::Value) } else { Status::Rounding };
        // More flips than expected are no finding by themselves, so only a finding has this for its limit.
        let limit = if are_too_many { flips.expected_share() } else { 0.0 };
        Some(Assessment { signal: Signal::FLIPS, observed: flips.share(), limit, ..Assessment::plain(status) })
    }

    /// The readings that are over their limit, now or with the steps that follow. That of all rows comes first.
    fn over_their_limit<'a>(
        &'a self,
        current: &'a Current<'_>,
        pair: usize,
    ) -> impl Iterator<Item = (Option<u32>, Reading)> + 'a {
        let unusual =
            current.evidence.of(current.step, pair).into_iter().flat_map(|evidence| evidence.unusual(current.step));
        unusual.filter_map(move |(request, Readings { alone, if_repeated })| match if_repeated {
            _ if alone.is_over() => Some((request, alone)),
            Some(repeated)
                if current.judge.pool.lasts((current.step.place_key(pair), request), current.index, &repeated) =>
            {
                Some((request, repeated))
            }
            _ => None,
        })
    }

    /// Among many requests, one is unusual in one step by luck, so a request counts only from two steps in a row.
    fn is_spike(&self, current: &Current<'_>, pair: usize, evidence: &Evidence) -> bool {
        evidence.unusual(current.step).any(|(request, _)| {
            let neighbours = [current.index.wrapping_sub(1), current.index + 1];
            request.is_none()
                || neighbours
                    .iter()
                    .any(|&index| current.judge.pool.is_unusual((current.step.place_key(pair), request), index))
        })
    }

    fn wrong_requests(&self, current: &Current<'_>) -> Vec<u32> {
        let mut wrong = Vec::new();
        // After a divergence, NaN is no finding of its own.
        let has_other_specials =
            |pair: usize| current.step.difference(pair).metrics().is_some_and(|it| it.special_mismatches > 0);
        if self.has_diverged && (0..current.step.pairs.len()).any(has_other_specials) {
            wrong.extend(current.step.requests.iter().map(|(request, _)| request));
        }
        for finding in &current.judged.findings {
            let pair = finding.pair.filter(|_| matches!(finding.kind, Kind::Value | Kind::Input));
            let evidence = pair.and_then(|pair| current.evidence.of(current.step, pair));
            match evidence.map(|evidence| &evidence.far_off[..]) {
                Some(requests @ [_, ..]) => wrong.extend(requests),
                _ => wrong.extend(current.step.requests.iter().map(|(request, _)| request)),
            }
        }
        wrong.sort_unstable();
        wrong.dedup();
        wrong
    }

    fn assess_floats(
        &self,
        current: &Current<'_>,
        pair: usize,
        metrics: &Metrics,
        threshold: Option<f32>,
        own_kind: Kind,
    ) -> Assessment {
        let (step, is_replay) = (current.step, current.judge.rank.is_replay);
        let evidence = current.evidence.of(step, pair).expect("each float value was weighed");
        let Reading { signal, observed, excess, token, part, region, .. } = match threshold {
            Some(limit) => {
                Reading::new(Signal::THRESHOLD, metrics.relative_l2 as f32, metrics.relative_l2 as f32 / limit)
            }
            None => {
                // Where one request stands out, the figures of its own rows say more than those of all rows.
                let is_lone = |request: Option<u32>| request.is_some_and(|request| evidence.far_off == [request]);
                let over = self.over_their_limit(current, pair).min_by_key(|&(request, _)| !is_lone(request));
                over.map_or(evidence.readings.alone, |(_, reading)| reading)
            }
        };
        let is_over = excess > 1.0;
        let is_downcast = evidence.downcast_to.is_some() && threshold.is_none() && step.original(pair) == pair;
        let follows_a_finding = self.has_diverged && !is_replay;
        // The v that is cut from a fused product lacks the adapter that the product lacks.
        let hands_on_a_lack = signal == Signal::ADAPTER && !step.pairs[pair].is_output;
        let is_inherited =
            follows_a_finding && (threshold.is_some() || hands_on_a_lack || looks_up_other_ids(step, pair));
        let status = if metrics.special_mismatches > 0 {
            match own_kind {
                _ if self.has_met_non_finite || follows_a_finding => Status::Inherited,
                Kind::Input => Status::Made(Kind::Input),
                _ => Status::Made(Kind::NonFinite),
            }
        } else if is_over && !is_inherited {
            Status::Made(own_kind)
        } else if is_downcast && !follows_a_finding {
            Status::Made(Kind::Downcast)
        } else if is_over || (follows_a_finding && metrics.signals.error > INHERITED_ERROR * self.healthy_error) {
            Status::Inherited
        } else if metrics.bits_differ && self.needs_same_bits(current, pair) {
            Status::Made(Kind::Checksum)
        } else if threshold.is_none() && self.is_spike(current, pair, evidence) {
            Status::Spike
        } else {
            Status::Rounding
        };
        let limit = threshold.unwrap_or(if excess > 0.0 && excess.is_finite() {
            observed / excess
        } else {
            evidence.explained
        });
        // This stands beside the distance from the golden run, which healthy attention may well have beyond its limit.
        let explained = if threshold.is_some() || signal == Signal::ERROR || (signal == Signal::RECOMPUTED && is_over) {
            limit
        } else {
            evidence.explained
        };
        let precision =
            evidence.downcast_to.filter(|_| status == Status::Made(Kind::Downcast)).unwrap_or(evidence.precision);
        Assessment {
            status,
            signal,
            observed,
            limit,
            explained,
            precision,
            token,
            part,
            region,
            grounds: evidence.grounds,
        }
    }
}
