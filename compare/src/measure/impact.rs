//! How far a step's output moves: the distribution of each token's logits, or the direction of each embedding.

use probe_core::dump::{Bytes, Side, Source};
use probe_core::error::Result;
use probe_core::logits::{likeliest_in_row, log_softmax};
use probe_core::value::{Content, Layout, Tensor};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::forks::typical_error;
use super::metrics::Basis;
use super::rows::RowError;
use super::step::MeasuredStep;
use crate::align::{Plan, RowToken};
use crate::base::precision::Precision;
use crate::base::{Both, Run};
use crate::semantics::callee::Purpose;
use crate::semantics::kinds::Kind;
use crate::semantics::logits::{are_embeddings, are_logits};
use crate::semantics::samples;
use crate::semantics::tokens::Token;

const LIKELIEST: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepImpact {
    /// The pair that holds the logits or the embeddings.
    pub pair: usize,
    /// A run kept only a summary of them.
    pub is_estimate: bool,
    pub tokens: Vec<TokenImpact>,
    /// Each of those rows is a classifier's for a whole sample.
    pub is_of_classes: bool,
    pub cosines: Vec<f64>,
    /// Of a picture, in decibels.
    pub psnr: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TokenImpact {
    pub token: Option<Token>,
    pub row: u32,
    /// KL(golden ‖ target), in nats.
    pub kl: f64,
    pub best: Both<u32>,
    /// By how much those lead each other, in both runs together.
    pub lead: f32,
    /// Of one logit, with its rounding.
    pub typical_error: f32,
    /// Of a row that is no token's: by how much the distances between the target's logits are larger.
    pub stretch: f32,
    /// Of the token that was taken next: the target's log-probability less the golden run's.
    pub logprob_difference: Option<f32>,
    /// Each run's likeliest tokens with their log-probabilities, the best first.
    pub likeliest: Both<[(u32, f32); LIKELIEST]>,
}

/// One run's logits, as far as it kept them.
struct Stored<'a> {
    layout: &'a Layout,
    bytes: Bytes<'a>,
    is_whole: bool,
}

/// Log-probabilities.
enum Distribution {
    Whole(Vec<f64>),
    /// The likeliest tokens, in that order.
    Likeliest(Vec<(usize, f64)>),
}

impl<'a> Stored<'a> {
    fn of(source: &'a dyn Source, tensor: &'a Tensor) -> Result<Option<Self>> {
        let (blob, is_whole) = match (&tensor.content, &tensor.likeliest) {
            (Content::Elements(blob), _) => (blob, true),
            (_, Some(blob)) => (&**blob, false),
            _ => return Ok(None),
        };
        Ok(Some(Self { layout: &tensor.layout, bytes: source.bytes(blob)?, is_whole }))
    }

    /// With the rounding of the largest logit.
    fn row(&self, row: usize) -> (Distribution, f64) {
        let rounding = Precision::of_float(&self.layout.dtype).unwrap_or_default().rounding();
        if !self.is_whole {
            return (Distribution::Likeliest(likeliest_in_row(&self.bytes, self.layout, row)), rounding);
        }
        let mut values = self.layout.decoded_row(&self.bytes, row);
        let largest = values.iter().copied().fold(0.0, f64::max);
        log_softmax(&mut values);
        (Distribution::Whole(values), rounding * largest)
    }
}

impl Distribution {
    fn of_token(&self, token: usize) -> Option<f64> {
        match self {
            Self::Whole(all) => all.get(token).copied(),
            Self::Likeliest(some) => some.iter().find(|(known, _)| *known == token).map(|&(_, logprob)| logprob),
        }
    }

    /// Of those that are equal the first comes first, as `argmax` has it.
    fn likeliest(&self) -> [(u32, f32); LIKELIEST] {
        let mut best = [(0, f64::NEG_INFINITY); LIKELIEST];
        let mut offer = |token: usize, logprob: f64| {
            if logprob > best[LIKELIEST - 1].1 {
                best[LIKELIEST - 1] = (token as u32, logprob);
                best.sort_by(|a, b| b.1.total_cmp(&a.1));
            }
        };
        match self {
            Self::Whole(all) => all.iter().enumerate().for_each(|(token, &logprob)| offer(token, logprob)),
            Self::Likeliest(some) => some.iter().for_each(|&(token, logprob)| offer(token, logprob)),
        }
        best.map(|(token, logprob)| (token, logprob as f32))
    }
}

/// The log-probabilities that both runs know. All other tokens count as one, so the KL can only come out too low.
fn in_common(rows: Both<Distribution>) -> Both<Vec<f64>> {
    let (Both { target: Distribution::Likeliest(some), .. } | Both { golden: Distribution::Likeliest(some), .. }) =
        &rows
    else {
        return rows.map(|row| if let Distribution::Whole(all) = row { all } else { Vec::new() });
    };
    let known: Vec<_> =
        some.iter().filter_map(|&(token, _)| rows.as_ref().map(|it| it.of_token(token)).complete()).collect();
    Both::from_fn(|run| {
        let rest = 1.0 - known.iter().map(|both| both[run].exp()).sum::<f64>();
        known.iter().map(|both| both[run]).chain([rest.max(f32::EPSILON.into()).ln()]).collect()
    })
}

fn kl(Both { target, golden }: &Both<Vec<f64>>) -> f64 {
    let possible = golden.iter().zip(target).filter(|(golden, _)| **golden != f64::NEG_INFINITY);
    let sum: f64 = possible.map(|(golden, target)| golden.exp() * (golden - target)).sum();
    if sum.is_nan() { f64::INFINITY } else { sum.max(0.0) }
}

fn stretch(Both { target, golden }: &Both<Vec<f64>>) -> f32 {
    let mean = golden.iter().sum::<f64>() / golden.len() as f64;
    let along = |values: &[f64]| values.iter().zip(golden).map(|(value, golden)| value * (golden - mean)).sum::<f64>();
    Some((along(target) / along(golden) - 1.0) as f32).filter(|stretch| stretch.is_finite()).unwrap_or(0.0)
}

fn of_row(stored: Both<&Stored<'_>>, rows: Both<usize>, token: Option<Token>, next_id: Option<usize>) -> TokenImpact {
    let read = Both::from_fn(|run| stored[run].row(rows[run]));
    let rounding = read.target.1.max(read.golden.1);
    let distributions = read.map(|(distribution, _)| distribution);
    let likeliest = distributions.as_ref().map(Distribution::likeliest);
    let best = likeliest.map(|likeliest| likeliest[0].0 as usize);
    let difference = |id: usize| Some(distributions.target.of_token(id)? - distributions.golden.of_token(id)?);
    let lead =
        difference(best.target).zip(difference(best.golden)).map_or(f64::INFINITY, |(ours, theirs)| ours - theirs);
    let logprob_difference = next_id.and_then(difference).map(|difference| difference as f32);
    let common = in_common(distributions);
    let typical_error = typical_error(common.as_ref().map(Vec::as_slice), rounding) as f32;
    let stretch = if token.is_none() { stretch(&common) } else { 0.0 };
    let (row, best) = (rows.target as u32, best.map(|best| best as u32));
    TokenImpact {
        token,
        row,
        kl: kl(&common),
        best,
        lead: lead as f32,
        typical_error,
        stretch,
        logprob_difference,
        likeliest,
    }
}

fn of_logits(plan: &Plan, pair: usize) -> Result<Option<StepImpact>> {
    let Some(tensor) = plan.tensor(pair, Run::Target) else { return Ok(None) };
    let Some(target) = Stored::of(&*plan.ranks.target.source, tensor)? else { return Ok(None) };
    let padding = plan.paddings.rows(plan.entries[pair].call, &tensor.layout);
    let model = &plan.graphs.target.model;
    let has_known_input = model.vocabulary > 0 || !samples::forms(plan.steps().target).is_empty();
    let is_of_classes =
        has_known_input && tensor.layout.shape.len() == 2 && !model.may_be_vocabulary(tensor.layout.width());
    let mut impact = StepImpact { pair, is_of_classes, ..StepImpact::default() };
    for part in plan.golden_rows(pair) {
        let Some(golden) = Stored::of(part.source, part.tensor)? else { continue };
        let stored = Both::new(&target, &golden);
        let measure = |&(row, golden_row): &(usize, usize)| {
            let rows = Both::new(row, golden_row);
            match plan.tokens.of_row(&tensor.layout, row) {
                _ if padding.as_ref().is_some_and(|padding| padding[row]) => None,
                RowToken::Shared { token, next_id } => Some(of_row(stored, rows, Some(token), next_id)),
                RowToken::Unknown => Some(of_row(stored, rows, None, None)),
                RowToken::Unshared => None,
            }
        };
        impact.tokens.par_extend(part.rows.par_iter().filter_map(measure));
        impact.is_estimate |= !stored.all(|stored| stored.is_whole);
    }
    Ok((!impact.tokens.is_empty()).then_some(impact))
}

fn of_embeddings(step: &MeasuredStep, pair: usize) -> Option<StepImpact> {
    let metrics = step.difference(pair).metrics().filter(|metrics| metrics.basis != Basis::Statistics)?;
    // Written around the difference, which keeps its digits when the cosine is all but one.
    let cosine = |row: &RowError| {
        let (target, golden) = (f64::from(row.size_in_target), f64::from(row.size));
        let across = (f64::from(row.error) * golden).powi(2) - (target - golden).powi(2);
        if target * golden > 0.0 { (1.0 - across / (2.0 * target * golden)).clamp(-1.0, 1.0) } else { 0.0 }
    };
    let cosines: Vec<f64> = metrics.by_row.present().map(cosine).collect();
    let is_estimate = metrics.basis == Basis::Sketch;
    (!cosines.is_empty()).then_some(StepImpact { pair, is_estimate, cosines, ..StepImpact::default() })
}

/// The peak is the range of the golden picture.
fn of_picture(plan: &Plan, step: &MeasuredStep, pair: usize) -> Option<StepImpact> {
    let golden = plan.tensor(pair, Run::Golden).or(plan.tensor(pair, Run::Target))?;
    let metrics = step.difference(pair).metrics().filter(|metrics| metrics.basis != Basis::Statistics)?;
    let (stats, error) = (golden.stats?, metrics.relative_l2 * f64::from(metrics.scale));
    let psnr = if metrics.special_mismatches > 0 { f64::NAN } else { 20.0 * ((stats.max - stats.min) / error).log10() };
    let is_picture = matches!(golden.layout.shape[..], [_, 1 | 3, _, _, ..]) && metrics.picture.is_some();
    is_picture.then(|| StepImpact {
        pair,
        is_estimate: metrics.basis == Basis::Sketch,
        psnr: Some(psnr),
        ..StepImpact::default()
    })
}

/// By the last logits of the step that both runs have, or else by its last picture, or else by its last embeddings.
pub(super) fn measure(plan: &Plan, step: &MeasuredStep) -> Result<Option<StepImpact>> {
    let vocabulary = plan.graphs.target.model.vocabulary;
    let results = || {
        let outputs = (0..plan.entries.len()).rev().filter(|&pair| plan.entries[pair].side == Side::Outputs);
        outputs.filter_map(|pair| Some((pair, plan.entries[pair].call, plan.slot(pair, Run::Target)?)))
    };
    // An exported graph names its outputs after their nodes, and then the golden run's name tells.
    let in_golden = |pair: usize, call: usize, kind: Kind| {
        plan.graphs.target.ops[call].parent.is_none() && plan.origin(pair, 0).is_some_and(|origin| origin.kind == kind)
    };
    let logits = results().filter(|&(pair, call, slot)| {
        are_logits(plan.steps().target, call, slot, vocabulary) || in_golden(pair, call, Kind::Logits)
    });
    for (pair, ..) in logits {
        if let Some(impact) = of_logits(plan, pair)? {
            return Ok(Some(impact));
        }
    }
    let mut outermost = results()
        .filter(|&(_, call, _)| plan.calls[call].parent.is_none() && plan.either_op(call).purpose != Purpose::Noise);
    if let Some(impact) = outermost.find_map(|(pair, ..)| of_picture(plan, step, pair)) {
        return Ok(Some(impact));
    }
    let mut embeddings = results().filter(|&(pair, call, slot)| {
        are_embeddings(plan.steps().target, call, slot) || in_golden(pair, call, Kind::Embeddings)
    });
    Ok(embeddings.find_map(|(pair, ..)| of_embeddings(step, pair)))
}
