//! Why two generations part.

use probe_core::dump::{Dump, Side};
use probe_core::error::Result;
use probe_core::value::Name;
use serde::Serialize;

use super::requests::{Pairing, Row, rows_by_token};
use super::tokens::{Token, Tokens};
use crate::place::Place;
use crate::precision::Precision;

/// The two logits may together be off by this many times the typical error in their row.
const TIE_MARGIN: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Each run took its own best token, and rounding explains why those differ.
    NearTie,
    Divergence,
    /// The golden run took its best token, and the target did not.
    Sampler,
    /// The golden run did not take its best token, so it samples at random or was fed its tokens.
    NotGreedy,
    /// The logits were not kept.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fork {
    pub request: Name,
    /// Of the first token that differs.
    pub position: u32,
    pub cause: Cause,
    /// The target's and the golden run's.
    pub tokens: Option<[i64; 2]>,
    /// In each run's logits, by how much its own token leads the other's.
    pub margins: Option<[f64; 2]>,
    /// The target's logits.
    #[serde(flatten)]
    pub place: Place,
}

struct Logits {
    values: Vec<f64>,
    rounding: f64,
    place: Place,
}

/// The row for a token, of the last of the widest float results in its step.
fn logits(dump: &Dump, tokens: &Tokens, token: Token, number: u64, least_width: usize) -> Result<Option<Logits>> {
    let rows = &tokens.steps[&number];
    for rank in dump.ranks.iter().filter(|rank| rank.has_step(number)) {
        let step = rank.step(number)?;
        let ends = step.timeline.iter().filter(|(_, side)| *side == Side::Outputs);
        let results = ends.flat_map(|&(call, _)| {
            step.calls[call].outputs.iter().filter_map(move |slot| Some((call, slot, slot.value.tensor()?)))
        });
        let in_no_layer = |call: usize| step.lineage(call).count() <= 2;
        let wide = results.filter(|(call, _, t)| {
            t.layout.dtype.is_float()
                && t.layout.width() >= least_width
                && in_no_layer(*call)
                && rows.unit_of(&t.layout).is_some()
        });
        let Some((call, slot, tensor)) = wide.max_by_key(|(_, _, tensor)| tensor.layout.width()) else { continue };
        let (layout, site) = (&tensor.layout, &step.calls[call].site);
        let row = (0..layout.rows()).find(|&row| rows.token_at(layout, row) == Some(token));
        let Some((row, bytes)) = row.zip(rank.elements(tensor)?) else { continue };
        let mut values = vec![0.0; layout.width()];
        layout.dtype.decode(&bytes[row * layout.width() * layout.dtype.size()..], &mut values);
        let place = Place {
            step: number,
            rank: rank.number(),
            module: step.module_of(call).cloned(),
            op: site.label().clone(),
            slot: Some(slot.name.clone()),
        };
        return Ok(Some(Logits {
            values,
            rounding: Precision::of_float(&layout.dtype).unwrap_or_default().rounding(),
            place,
        }));
    }
    Ok(None)
}

fn judge(ours: &Logits, theirs: &Logits, [a, b]: [usize; 2]) -> (Cause, [f64; 2]) {
    let (t, g) = (&ours.values, &theirs.values);
    let margins = [t[a] - t[b], g[b] - g[a]];
    let is_best = |logits: &[f64], token: usize| !logits.iter().any(|&other| other > logits[token]);
    let errors: Vec<f64> = t.iter().zip(g).map(|(t, g)| t - g).filter(|error| error.is_finite()).collect();
    let typical = (errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64).sqrt();
    let allowed = TIE_MARGIN * typical + 4.0 * ours.rounding.max(theirs.rounding) * g[b].abs();
    let cause = match (is_best(t, a), is_best(g, b)) {
        (_, false) => Cause::NotGreedy,
        (false, true) => Cause::Sampler,
        (true, true) if margins[0] + margins[1] <= allowed => Cause::NearTie,
        (true, true) => Cause::Divergence,
    };
    (cause, margins)
}

/// In the order of the target's steps. Only the logits are looked at here, not what led to them.
pub fn find(dumps: &[Dump; 2], pairing: &Pairing) -> Result<Vec<Fork>> {
    let (rows, mut forks) = (rows_by_token(&pairing.tokens[0]), Vec::new());
    for (index, partner) in pairing.partners.iter().enumerate() {
        let Some((partner, position)) = partner.and_then(|partner| Some((partner, partner.fork?))) else { continue };
        let requests = [&pairing.tokens[0].requests[index], &pairing.tokens[1].requests[partner.request as usize]];
        let (ids, before) = (
            requests.map(|request| request.tokens[position as usize]),
            Token { request: index as u32, position: position - 1 },
        );
        let step = rows.get(&before).map_or(0, |row| row.step);
        let place = Place { step, rank: dumps[0].ranks[0].number(), module: None, op: "sampler".into(), slot: None };
        let mut fork = Fork {
            request: requests[0].name.clone(),
            position,
            cause: Cause::Unknown,
            tokens: Some(ids),
            margins: None,
            place,
        };
        if let Some((token, Row { step: source, .. })) = pairing.golden(before).filter(|_| rows.contains_key(&before)) {
            let width = ids[1].max(0) as usize + 1;
            let ours = logits(&dumps[0], &pairing.tokens[0], before, step, width)?;
            let both = ours.zip(logits(&dumps[1], &pairing.tokens[1], token, source, width)?);
            if let Some((ours, theirs)) = both.filter(|(ours, theirs)| ours.values.len() == theirs.values.len()) {
                match ids.map(|id| usize::try_from(id).ok().filter(|&id| id < ours.values.len())) {
                    [Some(a), Some(b)] => {
                        let (cause, margins) = judge(&ours, &theirs, [a, b]);
                        (fork.cause, fork.margins) = (cause, Some(margins));
                    }
                    _ => fork.cause = Cause::Sampler,
                }
                fork.place = ours.place;
            }
        }
        forks.push(fork);
    }
    forks.sort_by_key(|fork| fork.place.step);
    Ok(forks)
}
