//! Finds a value's counterpart sample by sample, where one model was given its samples in other batches.
//!
//! The two runs' shapes show which axis holds the samples, and whether any does.

use std::collections::BTreeMap;
use std::sync::Arc;

use probe_core::dump::Side;
use probe_core::error::Result;
use probe_core::value::{Layout, Tensor};

use super::gather::Runs;
use super::gathering::{Gathering, Part};
use crate::base::precision::Precision;
use crate::base::tuning::CAST_ROUNDINGS;
use crate::base::{Both, Run};
use crate::semantics::named::Named;
use crate::semantics::samples::{self, Form};
use crate::semantics::tokens::{StepId, Unit};

/// A golden step that has some of a step's samples.
struct Source {
    step: StepId,
    batch_size: usize,
    tensor: Arc<Tensor>,
    /// The place of a sample in the target's batch, and in this step's.
    places: Vec<(usize, usize)>,
}

fn sources(runs: &Runs, named: &Named, name: &str) -> Result<Vec<Source>> {
    let (tokens, mut places) = (&runs.pairing.tokens, BTreeMap::<StepId, Vec<_>>::new());
    let own = tokens.target.rows(named.rank, named.step.number).map_or(&[][..], |rows| rows.rows(Unit::Request));
    for (place, (_, row)) in own.iter().enumerate().filter_map(|(place, &it)| Some((place, runs.pairing.golden(it?)?)))
    {
        let theirs = tokens.golden.steps[&row.step].row_for(Unit::Request, row.index);
        places.entry(row.step).or_default().extend(theirs.map(|theirs| (place, theirs)));
    }
    let mut sources = Vec::new();
    for (step, places) in places {
        let batch_size = tokens.golden.steps[&step].rows(Unit::Request).len();
        let holder = runs.holders(Run::Golden, step, name)?.into_iter().next();
        sources.extend(holder.map(|holder| Source { step, batch_size, tensor: holder.tensor, places }));
    }
    Ok(sources)
}

/// A sample may be cut into windows along that axis. `None` if the shapes do not tell.
fn axis_of_samples(layouts: Both<&Layout>, batch_sizes: Both<usize>) -> Option<usize> {
    let (own, batch_size) = (&layouts.target.shape, batch_sizes.target);
    if !batch_sizes.are_equal() {
        return own.iter().zip(&layouts.golden.shape).position(|(ours, theirs)| ours != theirs);
    }
    match own[..] {
        _ if batch_size == 1 => Some(0),
        [first, second, _] if (first, second) == (batch_size, batch_size) => None,
        [first, second, ..] if first != batch_size && second == batch_size => Some(1),
        _ => Some(0),
    }
}

/// Whether a value is the same whatever the samples are, as a table of positions is.
fn is_shared(runs: &Runs, named: &Named, value: usize, golden: &Tensor, batch_sizes: Both<usize>) -> Result<bool> {
    let (own, tensor) = (&named.values[value], named.tensor(value));
    let may_hold_samples =
        |it: &Tensor| it.layout.shape.iter().take(2).any(|size| size.is_multiple_of(batch_sizes.target));
    if tensor.layout.shape != golden.layout.shape {
        return Ok(false);
    }
    if !batch_sizes.are_equal() || !may_hold_samples(tensor) {
        return Ok(true);
    }
    // An op that swaps its samples must not pass for one that has none.
    let mut inputs = named.values_of(own.call, Side::Inputs).map(|input| named.tensor(input));
    if own.side == Side::Outputs && inputs.any(|it| it.layout.shape.first() == Some(&batch_sizes.target)) {
        return Ok(false);
    }
    let (tensors, form) = (Both::new(tensor, golden), Form::of(tensor).max(Form::of(golden)));
    let whole = Both::from_fn(|run| samples::of_tensor(&runs.dumps[run].ranks[0], tensors[run], form)).transpose()?;
    let precision =
        tensors.into_iter().filter_map(|it| Precision::of_float(&it.layout.dtype)).max().unwrap_or_default();
    let most = (CAST_ROUNDINGS * precision.rounding()) as f32;
    Ok(whole.complete().is_some_and(|whole| whole.target.distance(&whole.golden, most).is_some()))
}

/// From the golden value of the same name. `None` if that does not fit.
pub(super) fn gather(runs: &Runs, named: &Named, value: usize) -> Result<Option<Gathering>> {
    let (name, layout) = (named.values[value].path.to_string(), &named.tensor(value).layout);
    let sources = sources(runs, named, &name)?;
    let own_rows = runs.pairing.tokens.target.rows(named.rank, named.step.number).filter(|_| layout.elements() > 0);
    let Some((first, own_rows)) = sources.first().zip(own_rows) else { return Ok(None) };
    let batch_sizes = Both::new(own_rows.rows(Unit::Request).len(), first.batch_size);
    let part = |source: &Source, width: usize, rows: Vec<(usize, usize)>| Part {
        rows: Arc::new(rows),
        ..Part::whole(runs.dumps.golden.ranks[0].source.clone(), source.tensor.clone(), width)
    };
    let mut gathering = if is_shared(runs, named, value, &first.tensor, batch_sizes)? {
        Gathering::new(vec![part(first, layout.elements(), vec![(0, 0)])], layout.elements(), false)
    } else {
        let axis = axis_of_samples(Both::new(layout, &first.tensor.layout), batch_sizes);
        let holds_samples =
            |&axis: &usize| layout.shape.get(axis).is_some_and(|it| it.is_multiple_of(batch_sizes.target));
        let Some(axis) = axis.filter(holds_samples) else { return Ok(None) };
        // Time may come before the samples, as in a recurrent layer.
        let before: usize = layout.shape[..axis].iter().product();
        let width = layout.elements() / before / batch_sizes.target;
        if sources.iter().any(|it| it.tensor.layout.elements() != before * it.batch_size * width) {
            return Ok(None);
        }
        let of_source = |source: &Source| {
            let at = |time: usize| {
                let row = move |&(ours, theirs): &(usize, usize)| {
                    (time * batch_sizes.target + ours, time * source.batch_size + theirs)
                };
                source.places.iter().map(row)
            };
            part(source, width, (0..before).flat_map(at).collect())
        };
        Gathering::new(sources.iter().map(of_source).collect(), width, false)
    };
    gathering.origins.extend(runs.origin(first.step, &name, false)?);
    Ok(Some(gathering))
}
