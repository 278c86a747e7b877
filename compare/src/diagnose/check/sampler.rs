//! A token that the sampler's own settings rule out.

use probe_core::dump::{Rank, Step};

use super::{Finding, Kind, Observations};
use crate::Result;
use crate::base::place::{Place, Spot};
use crate::explain::sampler::{clause, named_token};
use crate::measure::sampler::first_breach;
use crate::semantics::sampling::{self, Sampler};

pub(super) fn examine(rank: &Rank, step: &Step, seen: &mut Observations) -> Result<()> {
    let sampler = Sampler::of(step).filter(|sampler| sampler.logits.content.has_elements());
    let Some(sampler) = sampler else {
        if let Some(call) = step.calls.iter().position(sampling::is_bookkeeping) {
            seen.note("The sampler's choice could not be checked", || {
                (Spot::new(rank, step, call, None), "the dump lacks its logits; task=\"tensor\" keeps them".into())
            });
        }
        return Ok(());
    };
    if let Some((row, token, breach)) = first_breach(rank, &sampler)? {
        let spot =
            Spot { place: Place::of_sampler(step.number, rank.number()), ..Spot::new(rank, step, sampler.call, None) };
        let draft_row = sampler.draft_rows(rank)?.get(row).copied();
        let request = match draft_row {
            Some(row) => step.rows.iter().flat_map(|run| (0..run.rows).map(move |_| run)).nth(row),
            None => step.rows.iter().filter(|run| run.request.is_some()).nth(row),
        };
        let request = request.and_then(|run| run.request.as_ref()).map(ToString::to_string);
        let advice = (!sampler.are_processed)
            .then(|| "Rule out a logit bias or the like, which this dump does not show.".into());
        let finding = Finding::new(
            spot,
            Kind::Sampler,
            step.timeline.len(),
            clause(&named_token(rank, token), breach, draft_row.is_some()),
        );
        seen.findings.push(Finding { request, advice, ..finding });
    }
    Ok(())
}
