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

/// A step may hold one sample, which is too little work for all threads.
const STEPS_SEARCHED_TOGETHER: usize = 32;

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

/// How far a cast can move a sample.
fn cast_distance() -> f32 {
    (Precision::Bf16.rounding() * CAST_ROUNDINGS) as f32
}

/// Whether each of the target's samples is the golden one in its place. Most runs are so, and that takes the memory of one step.
fn are_in_place(ranks: Both<&Rank>, steps: &Both<Vec<u64>>, forms: &[Form]) -> Result<bool> {
    let is_in_place = |&step: &u64| {
        if steps.golden.binary_search(&step).is_err() {
            return Ok(false);
        }
        let Both { target, golden } = ranks.map(|rank| samples::of_step(rank, &rank.step(step)?, forms)).transpose()?;
        let is_same = |(own, other): (&Sample, &Sample)| own.distance(other, cast_distance()).is_some();
        Ok(target.len() == golden.len() && target.iter().zip(&golden).all(is_same))
    };
    let moved = steps.target.par_iter().map(is_in_place).find_first(|found| !matches!(found, Ok(true)));
    moved.unwrap_or(Ok(true))
}

/// The nearest golden sample. The one in the same place counts unless another is clearly nearer.
fn partner(own: &Placed, golden: &[Placed]) -> Option<usize> {
    let within = |most: f32, other: usize| Some((own.sample.distance(&golden[other].sample, most)?, other));
    let in_place = golden.binary_search_by_key(&own.place(), Placed::place).ok().and_then(|it| within(SAME_SAMPLE, it));
    let most = match in_place {
        Some((distance, other)) if distance <= cast_distance() => return Some(other),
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
    let steps = Both::from_fn(|run| ranks[run].steps.iter().copied().filter(|&step| is_wanted(run, step)).collect());
    if are_in_place(ranks, &steps, &forms)? {
        return Ok(None);
    }
    let golden = of_steps(ranks.golden, &steps.golden, &forms)?;
    let Some(of_target) = rebatched(ranks.target, &steps.target, &forms, &golden)? else { return Ok(None) };
    let of_golden = golden.iter().enumerate().map(|(index, own)| (own.step, index as i64));
    Ok(Some(Both::new(Tokens::of_samples(of_target.into_iter()), Tokens::of_samples(of_golden))))
}

/// The step and the id of each of the target's samples, if they were batched in another way than the golden ones.
fn rebatched(target: &Rank, steps: &[u64], forms: &[Form], golden: &[Placed]) -> Result<Option<Vec<(u64, i64)>>> {
    let mut ids = Vec::new();
    let (mut first_moved, mut are_all_found) = (None, true);
    for lot in steps.chunks(STEPS_SEARCHED_TOGETHER) {
        let placed = of_steps(target, lot, forms)?;
        let partners: Vec<Option<usize>> = placed.par_iter().map(|own| partner(own, golden)).collect();
        for (own, partner) in placed.iter().zip(partners) {
            match partner {
                Some(partner) if golden[partner].place() != own.place() => first_moved = first_moved.or(Some(own.step)),
                Some(_) => {}
                None => are_all_found = false,
            }
            ids.push((own.step, partner.unwrap_or(golden.len() + ids.len()) as i64));
        }
        // After a fault, a denoiser's latents may come nearer to those of another step than to their own.
        if !are_all_found && first_moved != target.steps.first().copied() {
            return Ok(None);
        }
    }
    Ok(first_moved.map(|_| ids))
}
