//! Whether the gap between two servers' answers is beyond rounding, and which requests are worth recording.

use anyhow::{Result, bail};
use probe_compare::Both;
use probe_compare::base::precision::Precision;
use probe_compare::base::words::{counted, grouped, rounded};
use probe_compare::judge::Verdict;
use serde::Serialize;

use crate::asking::{Answer, Answers};
use crate::completion::Choice;
use crate::gaps::{self, Gap};
use crate::limits::{LOOSEST_LIMIT, Limits};
use crate::prompts::Input;

/// A greedy sampler's token may fall short of its best one by no more than this, in nats.
const LARGEST_SHORTFALL: f64 = 0.5;
/// A shorter prompt is recorded in the place of the worst, if it has this share of its excess.
const NEARLY_AS_BAD: f64 = 0.5;
const PROMPTS_SHOWN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Tokenizer,
    ChatTemplate,
    NotANumber,
    Logprobs,
    Sampler,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub cause: Cause,
    pub clause: String,
    pub evidence: Vec<(&'static str, String)>,
}

/// Its serialised form is `answers` in JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// One sentence, which starts with the verdict's word.
    pub summary: String,
    pub cause: Option<Cause>,
    /// A prompt whose typical token is further off is no match. It is null if no answer was compared.
    pub limit: Option<f64>,
    /// The name of the prompt that is worth recording.
    pub chosen: Option<String>,
    /// The worst first.
    pub prompts: Vec<Gap>,
    #[serde(skip)]
    pub evidence: Vec<(&'static str, String)>,
}

impl From<Finding> for Judgement {
    fn from(Finding { cause, clause, evidence }: Finding) -> Self {
        let summary = format!(
            "diverged {}: {clause}.",
            if matches!(cause, Cause::Tokenizer | Cause::ChatTemplate) { "before the model" } else { "in the answers" }
        );
        Self {
            verdict: Verdict::Diverged,
            summary,
            cause: Some(cause),
            limit: None,
            chosen: None,
            prompts: Vec::new(),
            evidence,
        }
    }
}

impl Judgement {
    /// `precision` is the coarsest that either server uses. If it is not known, bfloat16 is assumed.
    pub fn new(answers: Both<&Answers>, precision: Option<Precision>, redact: bool) -> Result<Self> {
        let pairs = || answers.target.all().zip(answers.golden.all());
        if let Some(finding) = pairs().find_map(other_length) {
            return Ok(finding.into());
        }
        let mut gaps: Vec<Gap> = pairs().filter_map(|(target, golden)| Gap::of(target, golden)).collect();
        let is_answered = |answer: &Answer| answer.choices.iter().any(|choice| !choice.likeliest.is_empty());
        if !answers.golden.all().any(is_answered) {
            bail!("the golden server has answered no prompt with a token and its log-probabilities");
        } else if answers.golden.all().flat_map(|answer| &answer.choices).any(Choice::has_nan) {
            bail!("the golden server's log-probabilities are NaN, so nothing can be held against them");
        }
        let limits = Limits::new(answers, &gaps, precision);
        gaps.sort_by(|a, b| limits.excess(b).total_cmp(&limits.excess(a)));
        let rounding = precision
            .filter(|&it| it != Precision::Bf16)
            .map_or("16-bit rounding".into(), |it| format!("{it} rounding"));
        let unanswered = pairs().find(|(target, golden)| is_answered(golden) && !is_answered(target));
        let finding =
            not_a_number(&gaps).or_else(|| beyond_rounding(&gaps, limits, &rounding)).or_else(|| not_greedy(&gaps));
        let (verdict, summary) = match (&finding, unanswered) {
            (Some((_, cause, clause)), _) => (
                Verdict::Diverged,
                Self::from(Finding { cause: *cause, clause: clause.clone(), evidence: Vec::new() }).summary,
            ),
            (None, Some((target, _))) => (
                Verdict::Inconclusive,
                format!(
                    "inconclusive because the target gives no answer to the prompt {:?} that can be read.",
                    target.prompt.name
                ),
            ),
            (None, None) => without_a_finding(&gaps, limits, &rounding),
        };
        let chosen = match &finding {
            Some((gap, Cause::Sampler, _)) => Some(*gap),
            _ => cheapest_of_the_worst(&gaps, limits),
        };
        let (chosen, cause) = (chosen.map(|gap| gap.name.clone()), finding.map(|(_, cause, _)| cause));
        let evidence = evidence(&gaps, redact);
        if redact {
            gaps.iter_mut().for_each(|gap| gap.positions.clear());
        }
        Ok(Self { verdict, summary, cause, limit: Some(limits.of_match), chosen, prompts: gaps, evidence })
    }

    pub fn chosen_gap(&self) -> Option<&Gap> {
        self.prompts.iter().find(|gap| Some(&gap.name) == self.chosen.as_ref())
    }
}

/// A server that does not tell its tokens still counts them.
fn other_length((target, golden): (&Answer, &Answer)) -> Option<Finding> {
    let (cause, what) = match golden.requests[0].input {
        Input::Tokens(_) => return None,
        Input::Text(_) => (Cause::Tokenizer, "tokenizer"),
        Input::Chat(_) => (Cause::ChatTemplate, "chat template or its tokenizer"),
    };
    let (own, others) = (target.prompt_tokens, golden.prompt_tokens);
    let clause = format!(
        "the target's {what} makes {} of the prompt {:?}, and the golden run's {others}",
        counted(own, "token"),
        golden.prompt.name
    );
    (own != others && own.min(others) > 0).then_some(Finding { cause, clause, evidence: Vec::new() })
}

fn prompt_of(gap: &Gap) -> String {
    format!("the prompt {:?} ({})", gap.name, counted(gap.prompt_tokens, "token"))
}

type Found<'a> = Option<(&'a Gap, Cause, String)>;

fn not_a_number(gaps: &[Gap]) -> Found<'_> {
    let gap = gaps.iter().find(|gap| gap.worst.is_infinite())?;
    Some((gap, Cause::NotANumber, format!("after {}, the target's log-probabilities are NaN", prompt_of(gap))))
}

fn beyond_rounding<'a>(gaps: &'a [Gap], limits: Limits, rounding: &str) -> Found<'a> {
    let gap = gaps.iter().find(|gap| limits.diverges(gap))?;
    let off = gaps.iter().filter(|gap| limits.excess(gap) > 1.0).count();
    let others = match off {
        _ if gaps.len() == 1 => String::new(),
        1 => format!("; of {}, that one alone is off", counted(gaps.len(), "prompt")),
        _ => format!("; {off} of {} are off", counted(gaps.len(), "prompt")),
    };
    let (error, limit) = (rounded(gap.typical), rounded(limits.of_divergence));
    let clause = format!(
        "after {}, the target's log-probabilities are off by {error}, where {rounding} would explain {limit} at most{others}",
        prompt_of(gap)
    );
    Some((gap, Cause::Logprobs, clause))
}

fn not_greedy(gaps: &[Gap]) -> Found<'_> {
    let positions = || gaps.iter().flat_map(|gap| gap.positions.iter().map(move |position| (gap, position)));
    if positions().any(|(_, at)| gaps::shortfall(&at.golden) > LARGEST_SHORTFALL) {
        return None;
    }
    let (gap, at) = positions().find(|(_, at)| gaps::shortfall(&at.target) > LARGEST_SHORTFALL)?;
    let clause = format!(
        "after {}, at position {}, the target passes over its own best token, although it was asked to be greedy",
        prompt_of(gap),
        at.position
    );
    Some((gap, Cause::Sampler, clause))
}

/// There is at least one gap.
fn without_a_finding(gaps: &[Gap], limits: Limits, rounding: &str) -> (Verdict, String) {
    let (worst, limit) = (&gaps[0], rounded(limits.of_match));
    if limits.excess(worst) > 1.0 {
        let how = match worst.typical > limits.of_match {
            true => format!("are off by {}, which is more than the {limit} that is expected", rounded(worst.typical)),
            false => format!(
                "are off by {} at position {}, which is far more than in the rest",
                rounded(worst.worst),
                worst.worst_position().position
            ),
        };
        let summary = format!(
            "inconclusive because after {}, the target's log-probabilities {how}, but does not rule {rounding} out.",
            prompt_of(worst)
        );
        return (Verdict::Inconclusive, summary);
    } else if limits.of_match > LOOSEST_LIMIT {
        let summary = format!(
            "inconclusive because {rounding} may move these log-probabilities by {limit}, so a wholly wrong model could pass."
        );
        return (Verdict::Inconclusive, summary);
    }
    let tokens = counted(gaps.iter().map(Gap::compared).sum::<usize>(), "token");
    let longest = grouped(gaps.iter().map(|gap| gap.prompt_tokens as u64).max().unwrap_or(0));
    let largest = rounded(gaps.iter().map(|gap| gap.typical).fold(0.0, f64::max));
    let summary = format!(
        "match as far as the answers show: over {tokens} after {} of up to {longest} tokens, the log-probabilities of the worst prompt are off by {largest}; a fault that moves them by less than {limit} would pass.",
        counted(gaps.len(), "prompt")
    );
    (Verdict::Match, summary)
}

/// A long prompt is costly to record.
fn cheapest_of_the_worst(gaps: &[Gap], limits: Limits) -> Option<&Gap> {
    let worst = limits.excess(gaps.first()?);
    let enough = if worst > 1.0 { (NEARLY_AS_BAD * worst).max(1.0) } else { NEARLY_AS_BAD * worst };
    gaps.iter().filter(|gap| limits.excess(gap) >= enough).min_by_key(|gap| gap.prompt_tokens)
}

fn evidence(gaps: &[Gap], redact: bool) -> Vec<(&'static str, String)> {
    let of_prompt = |gap: &Gap| {
        let fork = gap.first_fork().map(|at| match redact {
            true => format!("; the runs fork at position {}", at.position),
            false => format!(
                "; at position {} the target takes {:?} and the golden run {:?}",
                at.position, at.target.taken.word, at.golden.taken.word
            ),
        });
        format!(
            "{:?} ({}) is off by {}{}",
            gap.name,
            counted(gap.prompt_tokens, "token"),
            rounded(gap.typical),
            fork.unwrap_or_default()
        )
    };
    let mut lines: Vec<_> = gaps.iter().take(PROMPTS_SHOWN).map(|gap| ("worst prompts", of_prompt(gap))).collect();
    lines.extend(gaps.last().filter(|_| gaps.len() > PROMPTS_SHOWN).map(|gap| ("best prompt", of_prompt(gap))));
    lines
}
