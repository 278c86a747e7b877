//! Looks for the wiring and the form that give a run's result from its own q, k and v.

use std::collections::hash_map::Entry;

use probe_core::error::Result;
use probe_core::thinned::{LONG_PROMPT, PERIOD};
use rustc_hash::FxHashMap;

use super::fit;
use super::kernel::{Form, Operands, Query};
use super::lanes::{distance_square, dot};
use super::noise::Roundings;
use super::proposals::{self, Sources};
use super::stored::Reader;
use super::wiring::Wiring;
use crate::base::tuning::{FORM_FITS, LEAST_IMPROVEMENT, SCALE_SLIP, UNRELATED_ERROR};
use crate::semantics::tokens::Row;

/// Wirings are tried on these positions, which cost little. The first lie within any window.
const EARLY_POSITIONS: [usize; 5] = [2, 4, 7, 15, 31];
/// These many of the last positions show a window, if any does.
const LAST_POSITIONS: usize = 2;
/// This many wirings are tried on all heads.
const FINALISTS: usize = 12;
/// Scales are tried from this many times less than the usual one, to this many times more.
const SCALE_RANGE: f32 = 24.0;
const CAPPED_SCALE_RANGE: f32 = 4.0;
const CAPS: [f32; 2] = [0.2, 200.0];
/// If none of these caps helps, no other is tried.
const TELLING_CAPS: [f32; 3] = [2.0, 10.0, 50.0];
const SINKS: [f32; 2] = [-30.0, 30.0];

/// Some tokens of one request.
pub struct Sample {
    context: Vec<Row>,
    early: Vec<Query>,
    /// The early ones too.
    all: Vec<Query>,
}

pub struct Search<'a> {
    pub reader: Reader<'a>,
    pub sample: &'a Sample,
    pub roundings: Roundings,
}

impl Sample {
    /// `context` has the row for each position of the request.
    pub fn of(context: Vec<Row>) -> Self {
        let query = |position: usize| {
            let step = context[position].step;
            Query { position, keys: context.iter().rposition(|row| row.step == step).map_or(0, |last| last + 1) }
        };
        let length = context.len();
        let mut positions: Vec<usize> = EARLY_POSITIONS.iter().map(|&position| position.min(length - 1)).collect();
        positions.dedup();
        let early: Vec<Query> = positions.iter().copied().map(query).collect();
        let middle = if length > LONG_PROMPT { length / 2 / PERIOD * PERIOD } else { length / 2 };
        let late = [middle].into_iter().chain(length.saturating_sub(LAST_POSITIONS)..length);
        let late = late.filter(|position| !positions.contains(position)).map(query);
        Self { all: early.iter().copied().chain(late).collect(), early, context }
    }

    pub fn context(&self) -> &[Row] {
        &self.context
    }

    /// Without the rows that only a window needs.
    pub fn shortened(mut self) -> Self {
        self.context.truncate(self.early.iter().map(|query| query.keys).max().unwrap_or(0));
        Self { all: self.early.clone(), ..self }
    }
}

/// The first of those whose cost is least, with that cost.
fn least_by<T>(options: impl IntoIterator<Item = T>, mut cost: impl FnMut(&T) -> f32) -> Option<(T, f32)> {
    let costed = options.into_iter().map(|option| (cost(&option), option));
    costed.min_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(cost, option)| (option, cost))
}

impl Search<'_> {
    fn early(&mut self, wiring: &Wiring, is_causal: bool) -> Result<Option<Operands>> {
        let reach = |query: &Query| if is_causal { query.position + 1 } else { query.keys };
        let keys = self.sample.early.iter().map(reach).max().unwrap_or(0);
        wiring.read(&mut self.reader, &self.sample.context[..keys], &self.sample.early)
    }

    fn all(&mut self, wiring: &Wiring) -> Result<Option<Operands>> {
        wiring.read(&mut self.reader, &self.sample.context, &self.sample.all)
    }

    /// The argument between two bounds at which the cost is least, as closely as rounding shows it. It is the best of a
    /// grid, narrowed down by golden sections.
    fn minimise(&self, [low, high]: [f32; 2], mut cost: impl FnMut(f32) -> f32) -> f32 {
        const GRID: usize = 8;
        const MOST_SECTIONS: usize = 40;
        const GOLDEN_SECTION: f32 = 0.382;
        let spacing = (high - low) / GRID as f32;
        let grid = (0..=GRID).map(|index| low + index as f32 * spacing);
        let (mut best, mut least) = least_by(grid, |&point| cost(point)).unwrap_or((low, 0.0));
        let (mut left, mut right) = ((best - spacing).max(low), (best + spacing).min(high));
        for _ in 0..MOST_SECTIONS {
            if right - left < self.roundings.of_floats() / 4.0 {
                break;
            }
            let far = if right - best > best - left { right } else { left };
            let tried = best + GOLDEN_SECTION * (far - best);
            let own = cost(tried);
            let bound = if own < least { std::mem::replace(&mut best, tried) } else { tried };
            least = least.min(own);
            if bound < best { left = bound } else { right = bound }
        }
        best
    }

    fn cost(&self, operands: &Operands, form: &Form) -> f32 {
        fit::cost(operands, &operands.attend(form, None))
    }

    /// The root mean square of the rows' ratios.
    fn misfit(&self, operands: &Operands, form: &Form) -> f32 {
        let misfits = fit::misfits(operands, &operands.attend(form, Some(self.roundings)), self.roundings);
        let squares = misfits.iter().map(|misfit| misfit.map_or(f32::INFINITY, |it| it.ratio.powi(2)));
        (squares.sum::<f32>() / misfits.len() as f32).sqrt()
    }

    /// Another layer's form, with sinks of its own, if that fits.
    pub fn form_like(&mut self, wiring: &Wiring, form: &Form) -> Result<Option<Form>> {
        let Some(operands) = self.all(wiring)? else { return Ok(None) };
        let form = if form.sinks.is_empty() { form.clone() } else { self.with_sinks(&operands, form) };
        Ok((self.misfit(&operands, &form) <= FORM_FITS).then_some(form))
    }

    /// Tries the usual scale first. A request that was fed in several steps is causal.
    pub fn anew(&mut self, sources: &Sources) -> Result<Option<(Wiring, Form)>> {
        let context = &self.sample.context;
        let may_look_ahead = context.iter().all(|row| row.step == context[0].step);
        let other_scales = [-3, -2, -1, 1, 2, 3].map(|power| SCALE_RANGE.powf(power as f32 / 3.0));
        for is_causal in [true].into_iter().chain(may_look_ahead.then_some(false)) {
            let (wirings, mut failed) = (self.plausible(proposals::wirings(sources), is_causal)?, Vec::new());
            for factors in [&[1.0][..], &other_scales] {
                let forms = |wiring: &Wiring| {
                    let standard = Form::standard(wiring.q.width, is_causal);
                    factors.iter().map(|factor| Form { scale: factor * standard.scale, ..standard.clone() }).collect()
                };
                let Some(wiring) = self.best(&wirings, forms)?.filter(|wiring| !failed.contains(wiring)) else {
                    continue;
                };
                if let Some(form) = self.form_for(wiring, is_causal)? {
                    return Ok(Some((wiring.clone(), form)));
                }
                failed.push(wiring);
            }
        }
        Ok(None)
    }

    /// A first token attends to itself alone, so its result shows v and the gate whatever q and k are.
    fn plausible(&mut self, mut wirings: Vec<Wiring>, is_causal: bool) -> Result<Vec<Wiring>> {
        let mut known = FxHashMap::default();
        let of_values = |wiring: &Wiring| (wiring.v.clone(), wiring.gate.clone(), wiring.heads());
        for wiring in wirings.iter().filter(|_| is_causal) {
            if let Entry::Vacant(place) = known.entry(of_values(wiring)) {
                let first =
                    wiring.read(&mut self.reader, &self.sample.context[..1], &[Query { position: 0, keys: 1 }])?;
                let form = Form::standard(wiring.q.width, is_causal);
                place.insert(first.is_some_and(|operands| self.cost(&operands, &form) < UNRELATED_ERROR.ln()));
            }
        }
        wirings.retain(|wiring| known.get(&of_values(wiring)) != Some(&false));
        Ok(wirings)
    }

    /// The wiring that fits best under any of its `forms`. One head picks a few, and then all heads decide.
    fn best<'w>(&mut self, wirings: &'w [Wiring], forms: impl Fn(&Wiring) -> Vec<Form>) -> Result<Option<&'w Wiring>> {
        let mut left: Vec<&Wiring> = wirings.iter().collect();
        for (narrow, most) in [(Wiring::last_head as fn(&Wiring) -> Wiring, FINALISTS), (Wiring::clone, 1)] {
            let mut costed = Vec::new();
            for wiring in left {
                let forms = forms(wiring);
                if let Some(operands) = self.early(&narrow(wiring), forms[0].is_causal)? {
                    costed.push((forms.iter().map(|form| self.cost(&operands, form)).fold(f32::MAX, f32::min), wiring));
                }
            }
            costed.sort_by(|(a, _), (b, _)| a.total_cmp(b));
            left = costed.into_iter().take(most).map(|(_, wiring)| wiring).collect();
        }
        Ok(left.pop())
    }

    fn form_for(&mut self, wiring: &Wiring, is_causal: bool) -> Result<Option<Form>> {
        let (Some(early), Some(all)) = (self.early(wiring, is_causal)?, self.all(wiring)?) else { return Ok(None) };
        let standard = Form::standard(wiring.q.width, is_causal);
        let refinements: [&dyn Fn(&Form) -> Form; 3] =
            [&Form::clone, &|form| self.with_scale(&early, form, SCALE_RANGE), &|form| self.with_cap(&early, form)];
        let mut best = standard;
        for refine in refinements {
            best = self.better(&early, best.clone(), refine(&best));
            if self.cost(&early, &best) > UNRELATED_ERROR.ln() {
                continue;
            }
            if self.misfit(&all, &best) <= FORM_FITS {
                return Ok(Some(self.better_scaled(&early, &all, best)));
            }
            let form = self.better(&all, best.clone(), self.with_window(&all, &best));
            let with_sinks = self.with_sinks(&all, &form);
            if let Some(form) = [form, with_sinks].into_iter().find(|form| self.misfit(&all, form) <= FORM_FITS) {
                return Ok(Some(self.better_scaled(&early, &all, form)));
            }
        }
        Ok(None)
    }

    /// A scale that is a little off may fit within rounding, and would take up the room for rounding.
    fn better_scaled(&self, early: &Operands, all: &Operands, form: Form) -> Form {
        let scaled = self.with_scale(early, &form, SCALE_SLIP);
        if 2.0 * self.misfit(all, &scaled) < self.misfit(all, &form) { scaled } else { form }
    }

    fn better(&self, operands: &Operands, plain: Form, refined: Form) -> Form {
        if self.cost(operands, &refined) < self.cost(operands, &plain) - LEAST_IMPROVEMENT { refined } else { plain }
    }

    fn with_scale(&self, operands: &Operands, form: &Form, range: f32) -> Form {
        let scaled = |logarithm: f32| Form { scale: form.scale * logarithm.exp(), ..form.clone() };
        scaled(self.minimise([-range.ln(), range.ln()], |logarithm| self.cost(operands, &scaled(logarithm))))
    }

    /// A cap makes scores smaller, as a smaller scale does, so the two are fitted together.
    fn with_cap(&self, operands: &Operands, form: &Form) -> Form {
        let capped = |cap: f32| self.with_scale(operands, &Form { cap: Some(cap), ..form.clone() }, CAPPED_SCALE_RANGE);
        let uncapped = self.cost(operands, form);
        if TELLING_CAPS.iter().all(|&cap| self.cost(operands, &capped(cap)) > uncapped - LEAST_IMPROVEMENT) {
            return form.clone();
        }
        capped(self.minimise(CAPS.map(f32::ln), |logarithm| self.cost(operands, &capped(logarithm.exp()))).exp())
    }

    fn with_window(&self, operands: &Operands, form: &Form) -> Form {
        let windowed = |window: usize| Form { window: Some(window.max(1)), ..form.clone() };
        let cost = |window: usize| self.misfit_in_any_gain(operands, &windowed(window));
        let longest = operands.k.nrows() as f32;
        let found = self.minimise([0.0, longest.ln()], |logarithm| cost(logarithm.exp().round() as usize)).exp().round()
            as usize;
        // The key at the edge may weigh too little to show, and then the roundest number is the likeliest.
        let mut near: Vec<usize> = (found.saturating_sub(4).max(1)..=found + 4).collect();
        near.sort_by_key(|window| std::cmp::Reverse(window.trailing_zeros()));
        let least = near.iter().map(|&window| cost(window)).fold(f32::MAX, f32::min);
        windowed(near.into_iter().find(|&window| cost(window) <= least * (1.0 + LEAST_IMPROVEMENT)).unwrap_or(found))
    }

    /// Unlike the cost, it grows steadily as a window gets further from the right one.
    fn misfit_in_any_gain(&self, operands: &Operands, form: &Form) -> f32 {
        fit::left_over(operands, &operands.attend(form, None)).sum()
    }

    /// A sink takes its share of the softmax from every value alike.
    fn with_sinks(&self, operands: &Operands, form: &Form) -> Form {
        let without = Form { sinks: Vec::new(), ..form.clone() };
        let recomputed = operands.attend(&without, None);
        let sink = |head: usize| {
            let of_query = |query: usize, sink: f32| {
                let share = 1.0 / (1.0 + (sink - recomputed.log_sums[(query, head)]).exp());
                let [theirs, ours] = fit::head(operands, &recomputed, query, head);
                distance_square(theirs, ours, share) / dot(theirs, theirs).max(f32::MIN_POSITIVE)
            };
            self.minimise(SINKS, |sink| (0..operands.queries.len()).map(|query| of_query(query, sink)).sum())
        };
        Form { sinks: (0..operands.heads).map(sink).collect(), ..without }
    }

    /// For a target that is built otherwise: the wiring with which it has the golden run's form.
    pub fn wiring_like(&mut self, sources: &Sources, golden: &Wiring, form: &Form) -> Result<Option<Wiring>> {
        let form = Form { sinks: Vec::new(), ..form.clone() };
        let mut wirings = proposals::wirings(sources);
        wirings.retain(|wiring| (wiring.q.width, wiring.v.width) == (golden.q.width, golden.v.width));
        let Some(wiring) = self.best(&wirings, |_| vec![form.clone()])?.cloned() else { return Ok(None) };
        let Some(operands) = self.early(&wiring, form.is_causal)? else { return Ok(None) };
        let scaled = self.with_scale(&operands, &form, SCALE_SLIP);
        let fits =
            [self.with_sinks(&operands, &scaled), scaled].iter().any(|it| self.misfit(&operands, it) <= FORM_FITS);
        Ok(fits.then_some(wiring))
    }

    /// The golden run's form, with the sinks of the heads that this shard has.
    pub fn shard_of(&mut self, wiring: &Wiring, form: &Form) -> Result<Option<Form>> {
        if form.sinks.is_empty() {
            return Ok(Some(form.clone()));
        }
        let Some(operands) = self.early(wiring, form.is_causal)? else { return Ok(None) };
        let shards =
            form.sinks.chunks_exact(wiring.heads()).map(|sinks| Form { sinks: sinks.to_vec(), ..form.clone() });
        Ok(least_by(shards, |shard| self.misfit(&operands, shard)).map(|(shard, _)| shard))
    }
}
