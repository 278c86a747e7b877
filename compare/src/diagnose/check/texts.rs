//! Looks for garbage in the texts of a dump that was not watched, by their tokens and their logits.

use probe_core::dump::{Dump, Rank, Step};
use probe_core::format::alarm::{Alarm, Cause, Story};
use probe_core::logits::{likeliest_in_row, log_softmax};
use probe_core::watch::text::Text;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::semantics::alarms::RankAlarm;
use crate::semantics::logits::are_logits;
use crate::semantics::tokens::{StepId, StepRows, Token, Tokens, UNKNOWN};

/// The token that the model would go on with, and its probability.
#[derive(Clone, Copy)]
struct Best {
    token: i64,
    confidence: f64,
}

/// For each token of a step that has logits and a generated successor.
fn best_tokens(rank: &Rank, step: &Step, rows: &StepRows, tokens: &Tokens) -> Result<Vec<(Token, Best)>> {
    let results = step.calls.iter().enumerate().flat_map(|(call, own)| own.outputs.iter().map(move |it| (call, it)));
    let logits = results.filter(|&(call, slot)| are_logits(step, call, slot, rank.vocabulary()));
    let Some(tensor) = logits.filter_map(|(_, slot)| slot.value.tensor()).max_by_key(|it| it.layout.width()) else {
        return Ok(Vec::new());
    };
    let (layout, elements) = (&tensor.layout, rank.elements(tensor)?);
    let likeliest = tensor.likeliest.as_ref().map(|blob| rank.source.bytes(blob)).transpose()?;
    let of_row = |row: usize| {
        let token = rows.token_at(layout, row)?;
        if tokens.requests[token.request as usize].generated_from? > token.position as usize + 1 {
            return None;
        }
        let (best, logprob) = match (&elements, &likeliest) {
            (Some(bytes), _) => {
                let mut logits = layout.decoded_row(bytes, row);
                log_softmax(&mut logits);
                logits.into_iter().enumerate().max_by(|a, b| a.1.total_cmp(&b.1))?
            }
            (None, Some(bytes)) => *likeliest_in_row(bytes, layout, row).first()?,
            (None, None) => return None,
        };
        // Other checks find where NaN comes from.
        logprob.is_finite().then(|| (token, Best { token: best as i64, confidence: logprob.exp() }))
    };
    Ok((0..layout.rows()).filter_map(of_row).collect())
}

pub(super) fn garbage(dump: &Dump, tokens: &Tokens) -> Result<Vec<RankAlarm>> {
    // Only the last stage of a pipeline has logits.
    let last_rank = |replica| tokens.ranks_of(replica).last().map(|rank| &dump.ranks[rank]);
    let of_step = |(id, rows): (&StepId, _)| match last_rank(id.replica) {
        Some(rank) if rank.has_step(id.number) => best_tokens(rank, &rank.step(id.number)?, rows, tokens),
        _ => Ok(Vec::new()),
    };
    let by_step = tokens.steps.par_iter().map(of_step).collect::<Result<Vec<_>>>()?;
    let best_after: FxHashMap<Token, Best> = by_step.into_iter().flatten().collect();
    let mut steps = vec![None; tokens.requests.len()];
    for (id, rows) in &tokens.steps {
        for (request, _) in rows.by_request() {
            steps[request as usize].get_or_insert((*id, id.number)).1 = id.number;
        }
    }
    let alarm = |index: usize| {
        let (request, (first_step, last_step)) = (&tokens.requests[index], steps[index]?);
        let best_for = |position: usize| {
            best_after.get(&Token { request: index as u32, position: position.checked_sub(1)? as u32 }).copied()
        };
        let (prompt, rest) = request.tokens.split_at_checked(request.generated_from?)?;
        // A program may feed tokens of its own, such as padding. With no sampler in sight, only greedy ones are the model's.
        let is_generated = |&(&token, position): &(&i64, usize)| match request.sampled_to {
            Some(end) => position < end && token != UNKNOWN,
            None => best_for(position).is_some_and(|best| best.token == token),
        };
        let generated = &rest[..rest.iter().zip(prompt.len()..).take_while(is_generated).count()];
        let mut text = Text::default();
        let cause: Cause = generated.iter().zip(prompt.len()..).find_map(|(&token, position)| {
            text.add(prompt.len() as u64, token, best_for(position).map(|best| best.confidence))
        })?;
        let (prompt, generated) = (prompt.to_vec(), generated.to_vec());
        let story = Story { first_step: first_step.number, prompt, generated, ..Story::default() };
        let alarm = Alarm { step: last_step, request: Some(request.name.clone()), cause, story: Some(story) };
        Some(RankAlarm { rank: last_rank(first_step.replica)?.number(), alarm })
    };
    Ok((0..tokens.requests.len()).filter_map(alarm).collect())
}
