//! Where two generations part, and what their logits were there.

use probe_core::dump::{Dump, Phase, Side};
use probe_core::error::Result;
use probe_core::value::Name;

use crate::align::Alignment;
use crate::align::requests::rows_by_token;
use crate::base::place::{Place, Spot};
use crate::base::precision::Precision;
use crate::base::{Both, Run};
use crate::semantics::sampling::Sampler;
use crate::semantics::tokens::{StepId, Token, Tokens, Unit};

pub struct MeasuredFork {
    pub request: Name,
    /// Of the first token that differs.
    pub position: u32,
    pub tokens: Both<i64>,
    /// The target's logits, or its sampler if those are not known.
    pub place: Place,
    pub logits: ForkLogits,
    /// If the request is a beam, how many were searched side by side.
    pub beams: Option<usize>,
    /// Where the dump says. It is 0 for a greedy run.
    pub temperatures: Both<Option<f64>>,
}

pub enum ForkLogits {
    NotKept,
    /// One of the tokens is outside the vocabulary.
    NoSuchToken,
    Known {
        /// In each run's logits, by how much its own token leads the other's.
        margins: Both<f64>,
        /// How many logits of each run are better than that of its own token.
        passed_over: Both<usize>,
        /// Of one logit, with the rounding of the chosen ones.
        typical_error: f64,
    },
}

struct Logits {
    values: Vec<f64>,
    rounding: f64,
    place: Place,
    temperature: Option<f64>,
}

/// The row for a token, of the last of the widest float results in its step.
fn logits(dump: &Dump, tokens: &Tokens, token: Token, step: StepId, least_width: usize) -> Result<Option<Logits>> {
    let (rows, number) = (&tokens.steps[&step], step.number);
    for rank in tokens.ranks_of(step.replica).map(|rank| &dump.ranks[rank]).filter(|rank| rank.has_step(number)) {
        let step = rank.step(number)?;
        let ends =
            step.timeline.iter().filter(|(call, side)| *side == Side::Outputs && step.lineage(*call).count() <= 2);
        let ends = ends.filter(|(call, _)| step.calls[*call].phase() == Phase::Forward);
        let results = ends.flat_map(|&(call, _)| {
            step.calls[call].outputs.iter().filter_map(move |slot| Some((call, slot, slot.value.tensor()?)))
        });
        let wide = results.filter(|(_, _, tensor)| {
            let layout = &tensor.layout;
            layout.dtype.is_float() && layout.width() >= least_width && rows.unit_of(layout).is_some()
        });
        let Some((call, slot, tensor)) = wide.max_by_key(|(_, _, tensor)| tensor.layout.width()) else { continue };
        let layout = &tensor.layout;
        let row = (0..layout.rows()).find(|&row| rows.token_at(layout, row) == Some(token));
        let Some(values) = row.map(|row| rank.decoded_row(tensor, row)).transpose()?.flatten() else { continue };
        let place = Spot::new(rank, &step, call, Some(&slot.name)).place;
        let request = rows.rows(Unit::Request).iter().position(|&last| last == Some(token));
        let settings = Sampler::of(&step).map(|sampler| sampler.rows(rank)).transpose()?.unwrap_or_default();
        let temperature = request.and_then(|request| settings.get(request)?.1.temperature);
        let rounding = Precision::of_float(&layout.dtype).unwrap_or_default().rounding();
        return Ok(Some(Logits { values, rounding, place, temperature }));
    }
    Ok(None)
}

/// Of one logit. An error that all of them share changes no choice, so it explains none.
pub(super) fn typical_error(logits: Both<&[f64]>, rounding: f64) -> f64 {
    let errors = || logits.target.iter().zip(logits.golden).map(|(t, g)| t - g).filter(|e| e.is_finite());
    let (count, sum) = errors().fold((0.0, 0.0), |(count, sum), error| (count + 1.0, sum + error));
    let variance = errors().map(|error| (error - sum / count).powi(2)).sum::<f64>() / count;
    (variance + rounding * rounding).sqrt()
}

fn measure(logits: Both<&Logits>, tokens: Both<i64>) -> ForkLogits {
    let values = logits.map(|logits| &logits.values[..]);
    let in_vocabulary = |id: i64| usize::try_from(id).ok().filter(|&id| id < values.target.len());
    let Some(tokens) = tokens.map(in_vocabulary).complete() else { return ForkLogits::NoSuchToken };
    let rounding = logits.target.rounding.max(logits.golden.rounding) * values.golden[tokens.golden];
    ForkLogits::Known {
        margins: Both::from_fn(|run| values[run][tokens[run]] - values[run][tokens[run.other()]]),
        passed_over: Both::from_fn(|run| values[run].iter().filter(|&&other| other > values[run][tokens[run]]).count()),
        typical_error: typical_error(values, rounding),
    }
}

/// In the order of the target's steps. Only the logits are looked at here, not what led to them.
pub fn find(alignment: &Alignment) -> Result<Vec<MeasuredFork>> {
    let (dumps, pairing) = (alignment.dumps(), alignment.pairing());
    let (rows, mut forks) = (rows_by_token(&pairing.tokens.target), Vec::new());
    for (index, partner) in pairing.partners.iter().enumerate().filter(|_| alignment.is_by_token()) {
        let Some((partner, position)) = partner.and_then(|partner| Some((partner, partner.fork?))) else { continue };
        let indexes = Both::new(index, partner.request as usize);
        let requests = Both::from_fn(|run| &pairing.tokens[run].requests[indexes[run]]);
        let tokens = requests.map(|request| request.tokens[position as usize]);
        let before = pairing.tokens.target.as_computed(Token { request: index as u32, position: position - 1 });
        let step = rows.get(&before).map_or(StepId { replica: 0, number: 0 }, |row| row.step);
        let rank = &dumps.target.ranks[pairing.tokens.target.ranks_of(step.replica).next().unwrap_or(0)];
        let place = Place::of_sampler(step.number, rank.number());
        let request = requests.target.name.clone();
        let mut fork = MeasuredFork {
            request,
            position,
            tokens,
            place,
            logits: ForkLogits::NotKept,
            beams: requests.target.beams,
            temperatures: Both::default(),
        };
        if let Some((token, row)) = pairing.golden(before).filter(|_| rows.contains_key(&before)) {
            let (at, width) = (Both::new((before, step), (token, row.step)), tokens.golden.max(0) as usize + 1);
            let read = |run: Run| {
                let (token, step) = at[run];
                logits(dumps[run], &pairing.tokens[run], token, step, width)
            };
            if let Some(found) = Both::from_fn(read).transpose()?.complete()
                && found.as_ref().map(|logits| logits.values.len()).are_equal()
            {
                fork.logits = measure(found.as_ref(), tokens);
                fork.temperatures = found.as_ref().map(|logits| logits.temperature);
                fork.place = Place { golden_module: found.golden.place.module, ..found.target.place };
            }
        }
        if rank.has_step(fork.place.step) || rank.manifest.steps.is_empty() {
            forks.push(fork);
        }
    }
    forks.sort_by_key(|fork| fork.place.step);
    Ok(forks)
}
