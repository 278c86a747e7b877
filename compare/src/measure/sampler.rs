//! Tokens that a sampler's own settings rule out, and logits that two samplers process differently.

use probe_core::dump::{Rank, Step};
use probe_core::error::Result;
use probe_core::logits::log_softmax;
use probe_core::value::{Name, Tensor};
use rayon::prelude::*;

use crate::align::Alignment;
use crate::base::place::Place;
use crate::base::precision::Precision;
use crate::base::tuning::{LIKELY_TOKEN, PENALTY_GAIN, TOP_P_SLACK};
use crate::base::{Both, Run};
use crate::semantics::logits::are_logits;
use crate::semantics::sampling::{Sampler, Settings};
use crate::semantics::tokens::{StepId, StepRows, Token, Unit};

#[derive(Clone, Copy, Debug)]
pub enum Breach {
    Masked,
    /// These two say how many tokens have a better logit.
    NotBest {
        better: usize,
    },
    OutsideTopK {
        better: usize,
        top_k: usize,
    },
    /// With the probability that the better tokens hold.
    OutsideTopP {
        mass: f64,
        top_p: f64,
    },
    /// Only this run masks a token that is likely in the other.
    MaskedAlone(Run),
    /// By how much the processed logits differ, with the temperatures undone, and by how much the model's own do.
    Processed {
        after: f64,
        before: f64,
    },
}

pub struct SamplerFault {
    pub place: Place,
    /// The request, and the position for which a token was chosen.
    pub position: Option<(Name, u32)>,
    pub token: usize,
    pub breach: Breach,
    pub is_draft: bool,
}

/// `logits` are divided by the temperature. Ties are no breach, whichever way an engine breaks them.
fn breach(mut logits: Vec<f64>, token: usize, settings: Settings) -> Option<Breach> {
    let own = logits[token];
    let better = logits.iter().filter(|&&other| other > own).count();
    if own == f64::NEG_INFINITY && better > 0 {
        return Some(Breach::Masked);
    }
    if settings.temperature == Some(0.0) && better > 0 {
        return Some(Breach::NotBest { better });
    }
    if let Some(top_k) = settings.top_k.filter(|&top_k| better >= top_k) {
        return Some(Breach::OutsideTopK { better, top_k });
    }
    let top_p = settings.top_p?;
    log_softmax(&mut logits);
    let mass: f64 = logits.iter().filter(|&&other| other > logits[token]).map(|logprob| logprob.exp()).sum();
    (mass > top_p + TOP_P_SLACK).then_some(Breach::OutsideTopP { mass, top_p })
}

/// The first row of a step whose token is ruled out, with that token.
pub fn first_breach(rank: &Rank, sampler: &Sampler<'_>) -> Result<Option<(usize, usize, Breach)>> {
    let layout = &sampler.logits.layout;
    let Some(bytes) = rank.elements(sampler.logits)? else { return Ok(None) };
    for (row, (token, settings)) in sampler.rows(rank)?.into_iter().enumerate() {
        let Some(token) = usize::try_from(token).ok().filter(|&token| token < layout.width()) else { continue };
        let mut logits = layout.decoded_row(&bytes, row);
        if !sampler.are_processed {
            logits.iter_mut().for_each(|logit| *logit /= settings.divisor());
        }
        let mask = sampler.mask.map(|mask| rank.decoded_row(mask, row)).transpose()?.flatten().unwrap_or_default();
        let blocked = logits.iter_mut().zip(mask).filter(|(_, is_blocked)| *is_blocked != 0.0);
        blocked.for_each(|(logit, _)| *logit = f64::NEG_INFINITY);
        if let Some(breach) = breach(logits, token, settings) {
            return Ok(Some((row, token, breach)));
        }
    }
    Ok(None)
}

/// One token's logits in one run, as the model gave them and as the sampler had processed them.
struct Processing {
    before: Vec<f64>,
    /// With the temperature undone.
    after: Vec<f64>,
    rounding: f64,
}

impl Processing {
    fn of(rank: &Rank, step: &Step, rows: &StepRows, token: Token) -> Result<Option<Self>> {
        let Some(sampler) = Sampler::of(step).filter(|sampler| sampler.are_processed) else { return Ok(None) };
        if !sampler.draft_rows(rank)?.is_empty() {
            return Ok(None);
        }
        let results =
            step.calls.iter().enumerate().flat_map(|(call, own)| own.outputs.iter().map(move |it| (call, it)));
        let mut logits = results.filter(|&(call, slot)| are_logits(step, call, slot, rank.vocabulary()));
        let Some(raw) = logits.next().and_then(|(_, slot)| slot.value.tensor()) else { return Ok(None) };
        let row_in =
            |tensor: &Tensor| (0..tensor.layout.rows()).find(|&row| rows.token_at(&tensor.layout, row) == Some(token));
        let Some((raw_row, row)) = row_in(raw).zip(row_in(sampler.logits)) else { return Ok(None) };
        let Some(&(_, settings)) = sampler.rows(rank)?.get(row) else { return Ok(None) };
        let rounding = Precision::of_float(&sampler.logits.layout.dtype).unwrap_or_default().rounding();
        let read = rank.decoded_row(raw, raw_row)?.zip(rank.decoded_row(sampler.logits, row)?);
        Ok(read.filter(|(before, after)| before.len() == after.len()).map(|(before, mut after)| {
            after.iter_mut().for_each(|logit| *logit *= settings.divisor());
            Self { before, after, rounding }
        }))
    }

    /// Whether it masks this token, and keeps a far worse one. A cut such as min-p may fall on either side of a tie.
    fn has_hole_at(&self, token: usize) -> bool {
        let is_kept_and_worse =
            |other: usize| self.after[other].is_finite() && self.before[other] < self.before[token] - 1.0;
        self.after[token] == f64::NEG_INFINITY && (0..self.after.len()).any(is_kept_and_worse)
    }
}

/// Only likely tokens count, since nothing that is done to the others shows in the text.
fn processed_apart(runs: Both<&Processing>) -> Option<(usize, Breach)> {
    if !runs.map(|run| run.after.len()).are_equal() {
        return None;
    }
    let logprobs = runs.map(|run| {
        let mut logprobs = run.after.clone();
        log_softmax(&mut logprobs);
        logprobs
    });
    let mut likely =
        (0..runs.target.after.len()).filter(|&token| logprobs.as_ref().any(|it| it[token] > LIKELY_TOKEN.ln()));
    likely.find_map(|token| {
        if let Some(run) = Run::BOTH.into_iter().find(|&run| runs[run].after[token] == f64::NEG_INFINITY) {
            return runs[run].has_hole_at(token).then_some((token, Breach::MaskedAlone(run)));
        }
        let before = (runs.target.before[token] - runs.golden.before[token]).abs();
        let after = (runs.target.after[token] - runs.golden.after[token]).abs();
        let rounding = runs.target.rounding.max(runs.golden.rounding) * runs.golden.after[token].abs().max(1.0);
        (after > PENALTY_GAIN * (before + rounding)).then_some((token, Breach::Processed { after, before }))
    })
}

/// The first of a replica's ranks that shows the sampler in this step, and that step.
fn sampling_step(alignment: &Alignment, run: Run, id: StepId) -> Result<Option<(&Rank, Step)>> {
    let ranks = alignment.pairing().tokens[run].ranks_of(id.replica).map(|rank| &alignment.dumps()[run].ranks[rank]);
    let Some(rank) = ranks.into_iter().find(|rank| rank.has_step(id.number)) else { return Ok(None) };
    Ok(Some((rank, rank.step(id.number)?)))
}

fn fault_in(alignment: &Alignment, id: StepId, rows: &StepRows) -> Result<Option<SamplerFault>> {
    let pairing = alignment.pairing();
    let Some((rank, step)) = sampling_step(alignment, Run::Target, id)? else { return Ok(None) };
    let Some(sampler) = Sampler::of(&step) else { return Ok(None) };
    let draft_rows = sampler.draft_rows(rank)?;
    let fault = |before: Option<Token>, token, breach| SamplerFault {
        place: Place::of_sampler(id.number, rank.number()),
        position: before.map(|it| (pairing.tokens.target.requests[it.request as usize].name.clone(), it.position + 1)),
        token,
        breach,
        is_draft: !draft_rows.is_empty(),
    };
    if let Some((row, token, breach)) = first_breach(rank, &sampler)? {
        let before = match draft_rows.get(row) {
            Some(&row) => rows.rows(Unit::Token).get(row).copied().flatten(),
            None => rows.token_at(&sampler.logits.layout, row),
        };
        return Ok(Some(fault(before, token, breach)));
    }
    for &before in rows.rows(Unit::Request).iter().flatten() {
        let Some((theirs, row)) = pairing.golden(before) else { continue };
        let golden_rows = &pairing.tokens.golden.steps[&row.step];
        if !golden_rows.shows_sampler {
            continue;
        }
        let Some((golden_rank, golden_step)) = sampling_step(alignment, Run::Golden, row.step)? else { continue };
        let target = Processing::of(rank, &step, rows, before)?;
        let golden = Processing::of(golden_rank, &golden_step, golden_rows, theirs)?;
        if let Some((token, breach)) = Both::new(target.as_ref(), golden.as_ref()).complete().and_then(processed_apart)
        {
            return Ok(Some(fault(Some(before), token, breach)));
        }
    }
    Ok(None)
}

/// The first in the target's steps up to `last_step`.
pub fn first_fault(alignment: &Alignment, last_step: u64) -> Result<Option<SamplerFault>> {
    let steps = alignment.pairing().tokens.target.steps.iter();
    let mut steps: Vec<_> = steps.filter(|(id, rows)| rows.shows_sampler && id.number <= last_step).collect();
    steps.sort_by_key(|(id, _)| id.number);
    steps.into_par_iter().find_map_first(|(&id, rows)| fault_in(alignment, id, rows).transpose()).transpose()
}
