//! Pairs the samples of two runs by their content, where a model takes no token ids.
//!
//! Each sample becomes a request of one token, whose id is the same in both runs. Its rows then pair as a token's do.

use std::hash::BuildHasher;

use probe_core::dump::{Dump, Rank};
use probe_core::error::Result;
use rayon::prelude::*;
use rustc_hash::FxBuildHasher;

use crate::base::precision::Precision;
use crate::base::tuning::{AS_GOOD_A_FIT, CAST_ROUNDINGS, SAME_SAMPLE};
use crate::base::{Both, Run};
use crate::semantics::samples::{self, Form, Sample};
use crate::semantics::tokens::{StepRows, Tokens, Unit};

struct Placed {
    step: u64,
    index: usize,
    batch_size: usize,
    sample: Sample,
}

impl Placed {
    fn place(&self) -> (u64, usize, usize) {
        (self.step, self.index, self.batch_size)
    }
}

fn of_steps(rank: &Rank, steps: &[u64], forms: &[Form]) -> Result<Vec<Placed>> {
    let of_step = |&step: &u64| {
        let samples = samples::of_step(rank, &rank.step(step)?, forms)?;
        let batch_size = samples.len();
        Ok(samples.into_iter().enumerate().map(|(index, sample)| Placed { step, index, batch_size, sample }).collect())
    };
    Ok(steps.par_iter().map(of_step).collect::<Result<Vec<Vec<_>>>>()?.into_iter().flatten().collect())
}

/// The nearest golden sample. The one in the same place counts unless another is clearly nearer.
fn partner(own: &Placed, golden: &[Placed]) -> Option<usize> {
    let within = |most: f32, other: usize| Some((own.sample.distance(&golden[other].sample, most)?, other));
    let in_place = golden.binary_search_by_key(&own.place(), Placed::place).ok().and_then(|it| within(SAME_SAMPLE, it));
    let most = match in_place {
        Some((distance, other)) if f64::from(distance) <= Precision::Bf16.rounding() * CAST_ROUNDINGS => {
            return Some(other);
        }
        Some((distance, _)) => distance / AS_GOOD_A_FIT,
        None => SAME_SAMPLE,
    };
    let nearer = (0..golden.len()).filter_map(|other| within(most, other));
    nearer.min_by(|(a, _), (b, _)| a.total_cmp(b)).or(in_place).map(|(_, other)| other)
}

/// An encoder-decoder's requests may all have one prompt. Then only the sound or picture that each was given tells them apart.
pub fn tell_sources_apart(dumps: Both<&Dump>, tokens: &mut Both<Tokens>) -> Result<()> {
    let Some(samples) =
        as_tokens(dumps, &|run, step| tokens[run].rows(0, step).is_some_and(StepRows::begins_a_request))?
    else {
        return Ok(());
    };
    for run in Run::BOTH {
        let Tokens { steps, requests, .. } = &mut tokens[run];
        for (id, given) in &samples[run].steps {
            let (served, given) = (steps[id].rows(Unit::Request), given.rows(Unit::Token));
            // Beams share their sample.
            for (place, token) in served.iter().enumerate().filter_map(|(place, token)| Some((place, (*token)?))) {
                let sample = given[place * given.len() / served.len()].expect("every sample is a token");
                requests[token.request as usize].source =
                    1 + samples[run].requests[sample.request as usize].tokens[0] as u64;
            }
        }
        // A step's fingerprint was made before its sources were known.
        for rows in steps.values_mut() {
            let served = rows.rows(Unit::Request).iter().flatten();
            let sources: Vec<u64> = served.map(|token| requests[token.request as usize].source).collect();
            rows.fingerprint = FxBuildHasher.hash_one((rows.fingerprint, sources));
        }
    }
    Ok(())
}

/// Of the steps that `is_wanted` chooses. `None` where the steps are best compared as they were recorded.
pub fn as_tokens(dumps: Both<&Dump>, is_wanted: &dyn Fn(Run, u64) -> bool) -> Result<Option<Both<Tokens>>> {
    let ranks = dumps.map(|dump| &dump.ranks[0]);
    let Some(first_steps) = ranks.map(|rank| rank.steps.first().copied()).complete() else { return Ok(None) };
    if dumps.any(|dump| dump.ranks.len() > 1) {
        return Ok(None);
    }
    let forms = Both::from_fn(|run| ranks[run].step(first_steps[run]).map(|step| samples::forms(&step))).transpose()?;
    let forms: Vec<Form> = forms.target.into_iter().zip(forms.golden).map(|(ours, theirs)| ours.max(theirs)).collect();
    if forms.is_empty() {
        return Ok(None);
    }
    let wanted = |run: Run| ranks[run].steps.iter().copied().filter(|&step| is_wanted(run, step)).collect::<Vec<_>>();
    let placed = Both::from_fn(|run| of_steps(ranks[run], &wanted(run), &forms)).transpose()?;
    let partners: Vec<Option<usize>> = placed.target.par_iter().map(|own| partner(own, &placed.golden)).collect();
    let has_moved = |(own, partner): &(&Placed, &Option<usize>)| {
        partner.is_some_and(|partner| placed.golden[partner].place() != own.place())
    };
    let first_moved = placed.target.iter().zip(&partners).find(has_moved).map(|(own, _)| own.step);
    // After a fault, a denoiser's latents may come nearer to those of another step than to their own.
    let is_rebatched = first_moved.is_some_and(|step| step == first_steps.target || !partners.contains(&None));
    let id = |run: Run, index: usize| match run {
        Run::Target => partners[index].unwrap_or(placed.golden.len() + index),
        Run::Golden => index,
    };
    let tokens = |run: Run| {
        Tokens::of_samples(placed[run].iter().enumerate().map(|(index, own)| (own.step, id(run, index) as i64)))
    };
    Ok(is_rebatched.then(|| Both::from_fn(tokens)))
}
