//! Tokens that a mixture of experts routes differently, because two experts' scores are all but tied.
//!
//! Where each run takes the best of its own scores, the choice can differ only as far as the scores do, and those are
//! judged like any other value. A choice that does not follow the scores is left to show as a fault.

use probe_core::dump::{Rank, Side, Step};
use probe_core::error::Result;
use probe_core::summary::{self, BUCKETS};
use probe_core::value::{Content, Tensor};
use serde::{Deserialize, Serialize};

use super::step::MeasuredCall;
use crate::align::padding::{Padding, left_out};
use crate::align::slots;

/// The scores are among the results of this many calls, up to the one that shows the choice.
const LOOK_BACK: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flip {
    pub call: u32,
    /// Of the step's tokens.
    pub rows: Vec<u32>,
    /// At most, between the expert that the golden run took and the target's, in the golden run's scores.
    pub margin: f32,
    pub tokens: u32,
}

/// A choice of experts that differs.
pub struct Routing {
    /// The module that holds the router and the experts.
    pub block: usize,
    pub chosen: usize,
    /// Tokens that went to other experts, and those that at least list theirs in another order.
    pub flipped: Vec<bool>,
    pub reordered: Vec<bool>,
    pub margin: f64,
}

/// A sketch of a narrow tensor holds each element in a bucket of its own.
fn values(rank: &Rank, tensor: &Tensor) -> Result<Option<Vec<f64>>> {
    let layout = &tensor.layout;
    if let Some(bytes) = rank.elements(tensor)? {
        let mut values = vec![0.0; layout.elements()];
        layout.dtype.decode(&bytes, &mut values);
        return Ok(Some(values));
    }
    let is_exact = layout.width() <= BUCKETS
        && matches!(tensor.content, Content::Sketch { groups, .. } if groups == layout.rows());
    let signed = |(column, &sum): (usize, &f32)| f64::from(if summary::column_is_negated(column) { -sum } else { sum });
    let sketch = rank.sketch(tensor, layout.rows())?.filter(|_| is_exact);
    Ok(sketch.map(|sketch| {
        (0..sketch.groups()).flat_map(|row| sketch.group(row).1.iter().enumerate().map(signed)).collect()
    }))
}

fn pairs<'a>(steps: &'a [Step; 2], call: &MeasuredCall, side: Side) -> Vec<[&'a Tensor; 2]> {
    let [Some(t), Some(g)] = [0, 1].map(|run| Some(steps[run].calls[call.indexes[run]? as usize].slots(side))) else {
        return Vec::new();
    };
    let both = slots::pair(t, g).into_iter().filter_map(|(a, b)| Some([t[a?].value.tensor()?, g[b?].value.tensor()?]));
    both.filter(|[t, g]| t.layout.elements() == g.layout.elements() && t.layout.width() == g.layout.width()).collect()
}

fn follows(choice: &[f64], scores: &[f64]) -> bool {
    let is_chosen = |expert: usize| choice.contains(&(expert as f64));
    let worst = (0..scores.len())
        .filter(|&expert| is_chosen(expert))
        .map(|expert| scores[expert])
        .fold(f64::INFINITY, f64::min);
    (0..scores.len()).filter(|&expert| is_chosen(expert)).count() == choice.len()
        && (0..scores.len()).all(|expert| is_chosen(expert) || scores[expert] <= worst)
}

/// For the values at this point of the target's timeline.
pub fn find(
    ranks: [&Rank; 2],
    steps: &[Step; 2],
    calls: &[MeasuredCall],
    position: usize,
    padding: Option<&Padding>,
) -> Result<Option<Routing>> {
    let (call, side) = steps[0].timeline[position];
    let is_choice = |t: &Tensor| t.layout.dtype.is_integer() && t.layout.shape.len() >= 2 && t.layout.elements() > 0;
    let Some(block) = steps[0].calls[call]
        .parent
        .filter(|_| steps[0].calls[call].slots(side).iter().any(|slot| slot.value.tensor().is_some_and(is_choice)))
    else {
        return Ok(None);
    };
    for choice in pairs(steps, &calls[call], side)
        .into_iter()
        .filter(|[t, g]| is_choice(t) && (t.hash != g.hash || t.hash.is_none()))
    {
        let (tokens, chosen) = (choice[0].layout.rows(), choice[0].layout.width());
        let results =
            steps[0].timeline[..=position].iter().rev().filter(|(_, side)| *side == Side::Outputs).take(LOOK_BACK);
        let is_scores =
            |[t, _]: &[&Tensor; 2]| t.layout.dtype.is_float() && t.layout.rows() == tokens && t.layout.width() > chosen;
        for scores in results.flat_map(|&(call, side)| pairs(steps, &calls[call], side)).filter(is_scores) {
            let read = |sides: [&Tensor; 2]| {
                Ok::<_, probe_core::error::Error>(values(ranks[0], sides[0])?.zip(values(ranks[1], sides[1])?))
            };
            let Some(((ours, theirs), (our_scores, their_scores))) = read(choice)?.zip(read(scores)?) else { continue };
            let (ignored, experts) = (left_out(choice, padding), scores[0].layout.width());
            let mut routing =
                Routing { block, chosen, flipped: vec![false; tokens], reordered: vec![false; tokens], margin: 0.0 };
            let explains = |token: usize| {
                let [ours, theirs] = [&ours, &theirs].map(|all| &all[token * chosen..][..chosen]);
                let [our_scores, their_scores] =
                    [&our_scores, &their_scores].map(|all| &all[token * experts..][..experts]);
                if !follows(ours, our_scores) || !follows(theirs, their_scores) {
                    return false;
                }
                let worst = |choice: &[f64]| {
                    choice.iter().map(|&expert| their_scores[expert as usize]).fold(f64::INFINITY, f64::min)
                };
                (routing.reordered[token], routing.flipped[token]) =
                    (ours != theirs, ours.iter().any(|expert| !theirs.contains(expert)));
                routing.margin = routing.margin.max(worst(theirs) - worst(ours));
                true
            };
            let is_counted = |token: &usize| !ignored.as_ref().is_some_and(|ignored| ignored[*token]);
            // Positions may follow some tensor by chance in a row or two, but a router serves the left-out rows too.
            let serves_every_row = || ours.chunks(chosen).zip(our_scores.chunks(experts)).all(|(c, s)| follows(c, s));
            if (0..tokens).filter(is_counted).all(explains) && (routing.reordered.contains(&true) || serves_every_row())
            {
                return Ok(Some(routing));
            }
        }
    }
    Ok(None)
}
