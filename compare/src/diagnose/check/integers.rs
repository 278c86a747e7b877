//! Indexes outside their table, and integers that are the bits of a float.

use probe_core::dtype::Dtype;
use probe_core::dump::{Call, Rank, Side, Step};
use probe_core::format::record::{CallKind, Outcome};
use probe_core::suspect;
use probe_core::value::{Slot, Tensor, Value};
use rustc_hash::FxHashMap;

use super::{Finding, Kind, Observations, views};
use crate::Result;
use crate::base::place::Spot;
use crate::base::words::{self, counted};
use crate::semantics::indexes::{Indexes, integers, table_bound};
use crate::semantics::operators;

struct Examiner<'a> {
    rank: &'a Rank,
    step: &'a Step,
    viewed_floats: FxHashMap<i128, (Dtype, f64)>,
}

pub(super) fn examine(rank: &Rank, step: &Step, seen: &mut Observations) -> Result<()> {
    let examiner = Examiner { rank, step, viewed_floats: views::floats_read_as_integers(rank, step)? };
    let (mut bits, mut range) = (None, None);
    for (position, &(index, side)) in step.timeline.iter().enumerate() {
        if bits.is_none() {
            bits = examiner.float_bits(position, index, side)?;
        }
        if range.is_none() {
            range = examiner.out_of_range(position, index, side)?;
        }
    }
    // The bits explain the range, wherever each was noticed.
    if let Some((bits, range)) = bits.as_mut().zip(range.as_ref()) {
        bits.position = bits.position.min(range.position);
    }
    seen.findings.extend(bits.into_iter().chain(range));
    Ok(())
}

impl<'a> Examiner<'a> {
    fn indexes(&self) -> Indexes<'a> {
        Indexes { rank: self.rank, step: self.step }
    }

    /// Only values that something reads count: a buffer may hold old floats until it is filled.
    fn float_bits(&self, position: usize, index: usize, side: Side) -> Result<Option<Finding>> {
        let call = &self.step.calls[index];
        for slot in call.slots(side) {
            let found = match (&slot.value, call.site.kind) {
                (Value::Int(value), CallKind::Saved) => {
                    suspect::as_float((*value).into(), false).map(|_| (None, (*value).into()))
                }
                (Value::Tensor(tensor), kind)
                    if kind != CallKind::Operator || (side == Side::Inputs && operators::reads(call, tensor)) =>
                {
                    self.find_bits(call, tensor)?
                }
                _ => None,
            };
            let Some((at, value)) = found else { continue };
            let reading = suspect::as_float(value, true).or_else(|| self.viewed_floats.get(&value).cloned());
            let Some((dtype, float)) = reading else { continue };
            let spot = Spot::new(self.rank, self.step, index, Some(&slot.name));
            let holder =
                if call.site.kind == CallKind::Saved { spot.to_string() } else { format!("{} of {spot}", slot.name) };
            let at_text = self.coordinates(slot, at);
            let message =
                format!("{holder} holds {value}{at_text}, which is the bits of {dtype} {}", words::float(float));
            return Ok(Some(Finding {
                request: at.and_then(|at| self.request_of(slot, at)),
                advice: Some(format!("`probe trace DUMP {value}` finds what wrote those bits.")),
                ..Finding::new(spot, Kind::ReinterpretedBits, position, message)
            }));
        }
        Ok(None)
    }

    fn find_bits(&self, call: &Call, tensor: &Tensor) -> Result<Option<(Option<usize>, i128)>> {
        let layout = &tensor.layout;
        let is_candidate = tensor.stats.is_some_and(|stats| suspect::may_hold_float_bits(layout, &stats));
        // Bit operations on a float's bits are how rounding and packing are written.
        if !is_candidate || operators::works_on_bits(call) {
            return Ok(None);
        }
        if let Some(stats) = tensor.stats.filter(|_| tensor.is_reported_only()) {
            let mut extremes = [stats.min, stats.max].into_iter().map(|value| value as i128);
            return Ok(extremes.find(|&value| suspect::as_float(value, false).is_some()).map(|value| (None, value)));
        }
        let Some(bytes) = self.rank.elements(tensor)? else { return Ok(None) };
        let position =
            suspect::find_float_bits(layout, &bytes).or_else(|| self.find_viewed_float(call, tensor, &bytes));
        Ok(position.map(|at| (Some(at), layout.dtype.integer_at(&bytes, at))))
    }

    /// Where the dump shows the view, any float counts. But arithmetic on a tensor of nothing but bits is meant.
    fn find_viewed_float(&self, call: &Call, tensor: &Tensor, bytes: &[u8]) -> Option<usize> {
        let layout = &tensor.layout;
        let mut values = (0..layout.elements()).map(|position| layout.dtype.integer_at(bytes, position));
        if call.site.kind == CallKind::Operator && values.clone().all(suspect::is_large) {
            return None;
        }
        values.position(|value| self.viewed_floats.contains_key(&value))
    }

    fn coordinates(&self, slot: &Slot, position: Option<usize>) -> String {
        let layout = slot.value.tensor().map(|tensor| &tensor.layout).filter(|layout| !layout.shape.is_empty());
        layout.zip(position).map(|(layout, at)| format!(" at {:?}", layout.coordinates(at))).unwrap_or_default()
    }

    /// The tensor has an element for each token row, or for each request.
    fn request_of(&self, slot: &Slot, position: usize) -> Option<String> {
        let (layout, all) = (&slot.value.tensor()?.layout, &self.step.rows);
        let is_padded = all.iter().fold(0u64, |sum, run| sum.saturating_add(run.rows)) == layout.elements() as u64;
        let runs: Vec<_> = all.iter().filter(|run| is_padded || run.request.is_some()).collect();
        let mut ends = runs.iter().scan(0u64, |end, run| {
            *end = end.saturating_add(run.rows);
            Some(*end)
        });
        let run = match layout.shape.first() {
            _ if ends.clone().last() == Some(layout.elements() as u64) => ends.position(|end| end > position as u64)?,
            Some(&batch) if batch == runs.len() => layout.coordinates(position)[0],
            _ => return None,
        };
        Some(runs[run].request.as_ref()?.to_string())
    }

    fn out_of_range(&self, position: usize, index: usize, side: Side) -> Result<Option<Finding>> {
        let call = &self.step.calls[index];
        for bound in self.indexes().bounds(index, side) {
            let Some((tensor, stats)) = integers(bound.slot).and_then(|tensor| Some((tensor, tensor.stats?))) else {
                continue;
            };
            let lowest = if bound.allows_negative { -i128::from(bound.size) } else { 0 };
            let is_outside = |value: i128| value < lowest || value >= bound.size.into();
            let Some(extreme) = [stats.max as i128, stats.min as i128].into_iter().find(|&value| is_outside(value))
            else {
                continue;
            };
            let first = self.rank.elements(tensor)?.and_then(|bytes| {
                let values = (0..tensor.layout.elements()).map(|at| (at, tensor.layout.dtype.integer_at(&bytes, at)));
                values.into_iter().find(|&(_, value)| is_outside(value))
            });
            let (at, value) = (first.map(|(at, _)| at), first.map_or(extreme, |(_, value)| value));
            let mut spot = Spot::new(self.rank, self.step, index, Some(&bound.slot.name));
            let verb = if side == Side::Inputs { "is given" } else { "holds" };
            let message =
                format!("{spot} {verb} index {value}{}, outside {}", self.coordinates(bound.slot, at), bound.what);
            spot.place.module = bound.module.map(|table| table.module.clone()).or(spot.place.module);
            let request = at.and_then(|at| self.request_of(bound.slot, at));
            return Ok(Some(Finding { request, ..Finding::new(spot, Kind::IndexOutOfRange, position, message) }));
        }
        let is_outermost_module = call.site.kind == CallKind::Module && call.parent.is_none() && side == Side::Inputs;
        if is_outermost_module { self.too_long(position, index) } else { Ok(None) }
    }

    /// Positions that the model works out for itself, where their lookup was not seen.
    fn too_long(&self, position: usize, index: usize) -> Result<Option<Finding>> {
        let call = &self.step.calls[index];
        let Some((table, slot, ids)) = self.indexes().implied_positions(call) else { return Ok(None) };
        let (width, bytes) = (ids.layout.width(), self.rank.elements(ids)?);
        // A position table with a padding index counts real tokens only, from one past that index, as RoBERTa's does.
        let first = table.padding_index.map_or(0, |padding| padding.saturating_add(1));
        let length = |row: usize| match table.padding_index.zip(bytes.as_ref()) {
            Some((padding, bytes)) => (row * width..(row + 1) * width)
                .filter(|&at| ids.layout.dtype.integer_at(bytes, at) != padding.into())
                .count(),
            None => width,
        };
        let rows = if bytes.is_some() { ids.layout.rows() } else { 1 };
        let Some(row) = (0..rows).find(|&row| first.saturating_add(length(row) as u64) > table.rows) else {
            return Ok(None);
        };
        // A flat batch holds many sequences, so its length proves nothing unless the call failed.
        if ids.layout.shape.len() < 2 && call.outcome == Some(Outcome::Returned) {
            return Ok(None);
        }
        let mut spot = Spot::new(self.rank, self.step, index, Some(&slot.name));
        let (tokens, last) = (counted(length(row), "token"), first.saturating_add(length(row) as u64) - 1);
        let counting = if first > 0 { format!(", counted from {first},") } else { String::new() };
        let what = table_bound(slot, table).what;
        let message = format!(
            "sequence {row} of {spot}'s batch has {tokens}, whose positions{counting} reach index {last}, outside {what}"
        );
        spot.place.module = Some(table.module.clone());
        let request = self.request_of(slot, row * width);
        Ok(Some(Finding { request, ..Finding::new(spot, Kind::IndexOutOfRange, position, message) }))
    }
}
