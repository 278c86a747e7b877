//! Which rows of a step are computed again. Each costs as much as its text is long, so a long text is sampled.

use probe_core::thinned::LONG_PROMPT;

use crate::base::tuning::{FIRST_STEPS_RECOMPUTED, KEYS_PER_TOKEN, MOST_ROWS_RECOMPUTED, MOST_SKETCHES_RECOMPUTED};
use crate::semantics::tokens::Request;

/// Neighbouring decode steps are chosen together, since their keys are then read once.
const STEPS_TOGETHER: usize = 8;

/// A row of the result that differs from the golden run's.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub index: usize,
    pub position: usize,
    /// Its relative error against the golden run.
    pub distance: f32,
}

/// `rows` are one request's, in their order. Layers take turns by their `layer` number. The row that is furthest off is
/// never left out if it is beyond `usual_distance`.
pub fn choose(rows: &[Candidate], request: &Request, layer: usize, usual_distance: f32) -> Vec<Candidate> {
    let Some(last) = rows.last() else { return Vec::new() };
    let tokens = last.position + 1;
    // Rows that were only sketched lie between those of a long prompt, and have paid for their share.
    let stretch = rows.len().max(tokens.saturating_sub(rows[0].position) * usize::from(tokens > LONG_PROMPT));
    let affordable = (stretch * KEYS_PER_TOKEN / tokens).min(MOST_ROWS_RECOMPUTED);
    if rows.len() <= affordable {
        return rows.to_vec();
    }
    let mut by_distance = rows.to_vec();
    by_distance.sort_by(|a, b| b.distance.total_cmp(&a.distance));
    if affordable < 2 {
        let is_early =
            request.generated_from.is_some_and(|from| (from..from + FIRST_STEPS_RECOMPUTED).contains(&last.position));
        let has_its_turn =
            (last.position / STEPS_TOGETHER + layer).is_multiple_of(tokens.div_ceil(rows.len() * KEYS_PER_TOKEN));
        // What was overwritten in a cache stays so, and the last token reads all of it.
        let is_last = tokens == request.fed;
        let is_chosen = is_early || has_its_turn || is_last || by_distance[0].distance > usual_distance;
        return if is_chosen { vec![by_distance[0]] } else { Vec::new() };
    }
    // Half of the rows are spread evenly from the last one back, and the others are those that are furthest off.
    let mut chosen: Vec<Candidate> = rows.iter().rev().step_by(rows.len().div_ceil(affordable / 2)).copied().collect();
    by_distance.retain(|row| chosen.iter().all(|other| other.index != row.index));
    chosen.extend(by_distance.into_iter().take(affordable - chosen.len()));
    chosen
}

/// Of the rows that were only sketched, those that are furthest off. A sketch may understate an error, so they are many.
pub fn choose_sketched(rows: &[Candidate]) -> Vec<Candidate> {
    let Some(last) = rows.last() else { return Vec::new() };
    let mut chosen = rows.to_vec();
    chosen.sort_by(|a, b| b.distance.total_cmp(&a.distance));
    chosen.truncate((rows.len() * KEYS_PER_TOKEN).div_ceil(last.position + 1).min(MOST_SKETCHES_RECOMPUTED));
    chosen
}
