//! How far the output moves over the whole run. Its serialised form is `impact` in JSON.

use std::collections::BTreeMap;

use probe_core::value::Name;
use serde::Serialize;

use super::JudgedRank;
use crate::align::Alignment;
use crate::base::Number;
use crate::base::place::Place;
use crate::measure::impact::TokenImpact;

/// Longer texts have several positions in one entry.
const MOST_POSITIONS: usize = 1024;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Impact {
    /// How many of its `unit` both runs hold.
    pub tokens: usize,
    pub unit: Unit,
    /// From summaries, which give a KL that is too low if anything.
    pub estimated: bool,
    /// These are of logits. KL(golden ‖ target) is in nats.
    pub kl_mean: Option<Number>,
    pub kl_max: Option<Number>,
    pub worst: Option<Worst>,
    pub top1_agreement: Option<f64>,
    /// Of the size of the difference, over the tokens that were taken next.
    pub logprob_difference_mean: Option<Number>,
    pub logprob_difference_max: Option<Number>,
    pub by_position: Vec<AtPosition>,
    /// These two are of embeddings.
    pub cosine_mean: Option<f64>,
    pub cosine_min: Option<f64>,
    /// Of the last picture, in decibels.
    pub psnr: Option<Number>,
}

/// What a model gives one of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    #[default]
    Token,
    Sample,
    Embedding,
    Picture,
}

/// The logits with the largest KL.
#[derive(Clone, Debug, Serialize)]
pub struct Worst {
    #[serde(flatten)]
    pub place: Place,
    pub request: Option<Name>,
    pub position: Option<u32>,
}

/// Over all requests.
#[derive(Clone, Debug, Serialize)]
pub struct AtPosition {
    /// That with the largest KL, if the entry stands for several.
    pub position: usize,
    pub first_position: usize,
    pub last_position: usize,
    pub kl_mean: Number,
    pub kl_max: Number,
    pub top1_agreement: f64,
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0, 0.0), |(count, sum), value| (count + 1, sum + value));
    (count > 0).then(|| sum / f64::from(count))
}

fn agreement<'a>(tokens: impl Iterator<Item = &'a TokenImpact>) -> Option<f64> {
    mean(tokens.map(|token| u8::from(token.best.are_equal()).into()))
}

/// Rows whose tokens are not known are numbered as they come.
fn by_position(tokens: &[&TokenImpact]) -> Vec<AtPosition> {
    let positions = || tokens.iter().enumerate().map(|(index, it)| it.token.map_or(index, |it| it.position as usize));
    let span = positions().max().unwrap_or(0) - positions().min().unwrap_or(0) + 1;
    let mut groups = BTreeMap::<usize, Vec<(usize, &TokenImpact)>>::new();
    for (position, token) in positions().zip(tokens) {
        groups.entry(position / span.div_ceil(MOST_POSITIONS)).or_default().push((position, token));
    }
    let entry = |group: Vec<(usize, &TokenImpact)>| {
        let (positions, tokens) = (|| group.iter().map(|&(position, _)| position), || group.iter().map(|&(_, it)| it));
        let &(position, worst) = group.iter().rev().max_by(|a, b| a.1.kl.total_cmp(&b.1.kl))?;
        Some(AtPosition {
            position,
            first_position: positions().min()?,
            last_position: positions().max()?,
            kl_mean: Number(mean(tokens().map(|token| token.kl))?),
            kl_max: Number(worst.kl),
            top1_agreement: agreement(tokens())?,
        })
    };
    groups.into_values().filter_map(entry).collect()
}

impl Impact {
    pub(super) fn of(alignment: &Alignment, ranks: &[JudgedRank]) -> Option<Self> {
        let measured = || ranks.iter().flat_map(|rank| &rank.tally.impacts);
        let estimated = measured().any(|(_, impact)| impact.is_estimate);
        let all = || measured().flat_map(|(place, impact)| impact.tokens.iter().map(move |token| (place, token)));
        let Some((place, worst)) = all().rev().max_by(|a, b| a.1.kl.total_cmp(&b.1.kl)) else {
            if let Some(psnr) = measured().filter_map(|(_, impact)| impact.psnr).next_back() {
                return Some(Self {
                    tokens: 1,
                    unit: Unit::Picture,
                    estimated,
                    psnr: Some(Number(psnr)),
                    ..Self::default()
                });
            }
            let cosines: Vec<f64> = measured().flat_map(|(_, impact)| &impact.cosines).copied().collect();
            return Some(Self {
                tokens: cosines.len(),
                unit: Unit::Embedding,
                estimated,
                cosine_mean: Some(mean(cosines.iter().copied())?),
                cosine_min: cosines.into_iter().reduce(f64::min),
                ..Self::default()
            });
        };
        let tokens: Vec<&TokenImpact> = all().map(|(_, token)| token).collect();
        let differences = || tokens.iter().filter_map(|token| Some(f64::from(token.logprob_difference?.abs())));
        let requests = &alignment.pairing().tokens.target.requests;
        Some(Self {
            tokens: tokens.len(),
            unit: if measured().all(|(_, impact)| impact.is_of_classes) { Unit::Sample } else { Unit::Token },
            estimated,
            kl_mean: mean(tokens.iter().map(|token| token.kl)).map(Number),
            kl_max: Some(Number(worst.kl)),
            worst: Some(Worst {
                place: place.clone(),
                request: worst.token.map(|token| requests[token.request as usize].name.clone()),
                position: worst.token.map(|token| token.position),
            }),
            top1_agreement: agreement(tokens.iter().copied()),
            logprob_difference_mean: mean(differences()).map(Number),
            logprob_difference_max: differences().reduce(f64::max).map(Number),
            by_position: by_position(&tokens),
            ..Self::default()
        })
    }
}
