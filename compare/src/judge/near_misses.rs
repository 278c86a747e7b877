//! One token's row may come near to its limit by luck, and one token's logits may stand out by luck. Both in the same
//! token are a doubt: a fault just under the limit hides its own repeats in later layers, and only the output shows them.

use super::allowance::Allowance;
use super::evidence::StepEvidence;
use super::limits::Limits;
use crate::base::place::Place;
use crate::base::tuning::{NEAR_MISS_ERROR, NEAR_MISS_SHARE, OUTPUT_STANDS_OUT};
use crate::measure::step::MeasuredStep;
use crate::semantics::tokens::Token;

/// The requests whose last row, from which the logits come, is near its limit in a product or a norm; with its error.
pub(super) fn in_last_rows(step: &MeasuredStep, allowance: &Allowance, limits: &Limits<'_>) -> Vec<(u32, f32)> {
    let last_rows =
        step.by_request(&allowance.rows, |row| row.index).filter_map(|(request, rows)| Some((request, rows.last()?)));
    last_rows
        .filter(|(_, row)| row.observed > NEAR_MISS_ERROR && row.observed > NEAR_MISS_SHARE * limits.error(row))
        .map(|(request, row)| (request, row.observed))
        .collect()
}

#[derive(Clone, Debug)]
pub struct NearMiss {
    pub place: Place,
    pub token: Token,
    pub error: f32,
    /// How many times further off the token's logits are than those of the usual token.
    pub lead: f32,
}

#[derive(Default)]
pub(super) struct NearMisses {
    /// Over the tokens without a near miss: the sum of the logarithms of their logits' errors, and their number.
    logarithms: f64,
    tokens: usize,
    /// The one whose logits are furthest off, with their error. Its `lead` is known only at the end.
    furthest: Option<(NearMiss, f32)>,
}

impl NearMisses {
    pub fn see(&mut self, step: &MeasuredStep, evidence: &StepEvidence) {
        let Some(impact) = &step.impact else { return };
        let mut suspects: Vec<(usize, u32, f32)> = Vec::new();
        // A token that has gone to other experts stands out for that reason.
        if !evidence.has_flips {
            for (&pair, evidence) in &evidence.floats {
                suspects.extend(evidence.near_misses.iter().map(|&(request, error)| (pair, request, error)));
            }
            suspects.sort_unstable_by_key(|&(pair, ..)| pair);
        }
        for (index, logits) in impact.tokens.iter().enumerate() {
            let (Some(token), moved) = (logits.token, logits.typical_error) else { continue };
            let next = impact.tokens.get(index + 1).and_then(|next| next.token);
            let is_last = next.is_none_or(|next| next.request != token.request);
            match suspects.iter().find(|&&(_, request, _)| is_last && request == token.request) {
                Some(&(pair, _, error)) if self.furthest.as_ref().is_none_or(|&(_, furthest)| moved > furthest) => {
                    self.furthest = Some((NearMiss { place: step.place_of(pair), token, error, lead: 0.0 }, moved));
                }
                None if moved.is_normal() => {
                    self.logarithms += f64::from(moved).ln();
                    self.tokens += 1;
                }
                _ => {}
            }
        }
    }

    pub fn confirmed_by_the_output(self) -> Option<NearMiss> {
        let (near_miss, moved) = self.furthest?;
        let lead = moved / (self.logarithms / self.tokens as f64).exp() as f32;
        (lead > OUTPUT_STANDS_OUT).then_some(NearMiss { lead, ..near_miss })
    }
}
