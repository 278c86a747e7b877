//! Walks back from a sighting, through copies, views, casts and reused memory, to the op that wrote the bits.

use std::rc::Rc;

use probe_core::dtype::Dtype;
use probe_core::dump::{Call, Rank, Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Slot, Value};
use rayon::prelude::*;

use super::Evidence;
use super::search::{At, find_bytes};
use crate::Result;
use crate::diagnose::memory::{Cell, Holding, encode};
use crate::semantics::operators;

/// A value at one point of a rank's history.
#[derive(Clone)]
pub struct Link {
    pub step: Rc<Step>,
    pub at: At,
    pub cell: Cell,
    /// What ties it to the link after it in time.
    pub evidence: Option<Evidence>,
    /// Only a summary vouches for it.
    pub is_unverified: bool,
}

impl Link {
    pub fn call_index(&self) -> usize {
        self.step.timeline[self.at.position].0
    }

    pub fn call(&self) -> &Call {
        &self.step.calls[self.call_index()]
    }

    pub fn side(&self) -> Side {
        self.step.timeline[self.at.position].1
    }

    pub fn slot(&self) -> &Slot {
        &self.call().slots(self.side())[self.at.slot]
    }

    pub fn dtype(&self) -> Dtype {
        match &self.slot().value {
            Value::Tensor(tensor) => tensor.layout.dtype.clone(),
            Value::Float(_) => Dtype::F64,
            _ => Dtype::I64,
        }
    }

    /// Something made it here; an input or a saved value is only handed over.
    pub fn is_result(&self) -> bool {
        self.side() == Side::Outputs && self.call().site.kind != CallKind::Saved
    }

    /// The row-major position of its first element.
    pub fn position(&self) -> Option<usize> {
        self.cell.places(&self.slot().value.tensor()?.layout).next().map(|(_, (position, _))| position)
    }

    fn number(&self) -> Option<f64> {
        (self.cell.bytes.len() == self.dtype().size()).then(|| self.dtype().float_at(&self.cell.bytes, 0))
    }
}

/// A tensor that reaches a cell's memory, and whether it has the cell's bytes there.
struct Record {
    at: At,
    holding: Holding,
}

pub struct Walker<'a> {
    pub rank: &'a Rank,
}

impl Walker<'_> {
    /// From the sighting back to the earliest link. Each link is earlier than the last, so the walk ends.
    pub fn chain(&self, start: Link) -> Result<Vec<Link>> {
        let mut chain = vec![start];
        while let Some(previous) = chain.last().map(|link| self.previous(link)).transpose()?.flatten() {
            chain.push(previous);
        }
        Ok(chain)
    }

    fn previous(&self, link: &Link) -> Result<Option<Link>> {
        let (index, call) = (link.call_index(), link.call());
        if !link.is_result() {
            return match self.in_memory_before(link)? {
                Some(found) => Ok(Some(found)),
                None => self.in_hand(link, call.parent, false),
            };
        }
        if operators::is_uninitialised(call) {
            return self.in_memory_before(link);
        }
        if call.site.kind == CallKind::Module {
            let entered = link.step.timeline.iter().position(|&entry| entry == (index, Side::Inputs));
            // Memory that held these bytes before the call began was not written by it, or was written the same again.
            if let Some(found) = self.in_memory_before(link)? {
                let is_inside = found.at.step == link.at.step && Some(found.at.position) >= entered;
                if is_inside || found.dtype() != link.dtype() {
                    return Ok(Some(found));
                }
            }
        }
        self.in_hand(link, Some(index), true)
    }

    /// The latest earlier record of the cell's memory, if it has the cell's bytes there.
    fn in_memory_before(&self, link: &Link) -> Result<Option<Link>> {
        if link.cell.address == 0 {
            return Ok(None);
        }
        let cell = &link.cell;
        let latest = match self.latest_record(&link.step, link.at.position, cell)? {
            Some(record) => Some((link.step.clone(), record)),
            None => self.latest_record_before(link.at.step, cell)?.map(|(step, record)| (Rc::new(step), record)),
        };
        let Some((step, Record { at, holding: holding @ (Holding::Yes | Holding::Maybe) })) = latest else {
            return Ok(None);
        };
        let is_unverified = holding == Holding::Maybe;
        Ok(Some(Link { step, at, cell: cell.clone(), evidence: Some(Evidence::SameMemory), is_unverified }))
    }

    /// Memory that nothing recorded has touched takes the search through the whole dump, so it runs on all cores.
    fn latest_record_before(&self, number: u64, cell: &Cell) -> Result<Option<(Step, Record)>> {
        let in_step = |&earlier: &u64| {
            let step = self.rank.step(earlier)?;
            Ok(self.latest_record(&step, step.timeline.len(), cell)?.map(|record| (step, record)))
        };
        let earlier = &self.rank.steps[..self.rank.steps.partition_point(|&earlier| earlier < number)];
        // The blocks grow, since the record is most often in the step just before.
        earlier.par_iter().rev().by_exponential_blocks().find_map_first(|it| in_step(it).transpose()).transpose()
    }

    /// The last tensor before a position of the step's timeline that reaches the cell's memory.
    fn latest_record(&self, step: &Step, end: usize, cell: &Cell) -> Result<Option<Record>> {
        for (position, &(index, side)) in step.timeline[..end].iter().enumerate().rev() {
            for (slot, value) in step.calls[index].slots(side).iter().enumerate() {
                let Some(tensor) = value.value.tensor().filter(|tensor| !tensor.is_layout_only()) else { continue };
                let holding = cell.held_by(self.rank, tensor)?;
                if holding != Holding::Apart {
                    return Ok(Some(Record { at: At { step: step.number, position, slot }, holding }));
                }
            }
        }
        Ok(None)
    }

    /// Looks among what the code of `owner` had in hand: its children's results, the latest first, then its inputs.
    fn in_hand(&self, link: &Link, owner: Option<usize>, is_own_result: bool) -> Result<Option<Link>> {
        let step = &link.step;
        let is_operator = is_own_result && link.call().site.kind == CallKind::Operator;
        // With operators recorded, nothing moves a tensor unseen; only Python's own numbers have no address.
        let has_operators = step.calls.iter().any(|call| call.site.kind == CallKind::Operator);
        if has_operators && !is_own_result && link.cell.address != 0 {
            return Ok(None);
        }
        let is_in_hand = |&(_, &(index, side)): &(usize, &(usize, Side))| match side {
            Side::Inputs => Some(index) == owner,
            Side::Outputs => step.calls[index].parent == owner && step.calls[index].site.kind != CallKind::Saved,
        };
        for (position, &(index, side)) in step.timeline[..link.at.position].iter().enumerate().rev().filter(is_in_hand)
        {
            let slots = step.calls[index].slots(side);
            let found = |slot, cell, evidence, is_unverified| {
                Ok(Some(Link {
                    step: step.clone(),
                    at: At { step: step.number, position, slot },
                    cell,
                    evidence: Some(evidence),
                    is_unverified,
                }))
            };
            let mut destinations = Vec::new();
            for (slot, tensor) in slots
                .iter()
                .enumerate()
                .filter(|_| is_operator)
                .filter_map(|(at, slot)| Some((at, slot.value.tensor()?)))
            {
                let holding = link.cell.held_by(self.rank, tensor)?;
                destinations.extend((holding != Holding::Apart).then_some(slot));
                let is_untouched = link.slot().value.tensor().is_some_and(|made| made.hash == tensor.hash)
                    || !operators::writes_in_place(link.call());
                let is_kept = holding == Holding::Yes || (holding == Holding::Maybe && is_untouched);
                if is_kept && !operators::overwrites(link.call()) && !self.assigns(link) {
                    return found(slot, link.cell.clone(), Evidence::SameMemory, holding == Holding::Maybe);
                }
            }
            for (number, slot) in slots.iter().enumerate().filter(|(number, _)| !destinations.contains(number)) {
                if let Some(cell) = self.copied_from(link, slot, is_operator, side)? {
                    return found(
                        number,
                        cell,
                        if is_operator { Evidence::DataFlow } else { Evidence::EqualBits },
                        false,
                    );
                }
            }
        }
        Ok(None)
    }

    /// The op sets elements to this very number, so it is the writer even if they held it before.
    fn assigns(&self, link: &Link) -> bool {
        let last = link.call().inputs.last().map(|slot| &slot.value);
        let is_value =
            |number: f64| matches!(last, Some(&Value::Float(x)) if x == number || f64::from(x as f32) == number);
        operators::writes_in_place(link.call()) && link.number().is_some_and(is_value)
    }

    /// The cell of `source` that the link's value may be a copy or a cast of.
    fn copied_from(&self, link: &Link, source: &Slot, is_operator: bool, side: Side) -> Result<Option<Cell>> {
        let number = link.number();
        let tensor = match &source.value {
            Value::Tensor(tensor) if !is_operator || operators::moves(link.call(), source) => tensor,
            // A number among the arguments makes the op the writer. One that an op returned has a past.
            &Value::Int(value) if side == Side::Outputs && number == Some(value as f64) => {
                return Ok(Some(Cell {
                    bytes: value.to_le_bytes().into(),
                    address: 0,
                    device: link.cell.device.clone(),
                }));
            }
            _ => return Ok(None),
        };
        let (layout, made) = (&tensor.layout, link.slot().value.tensor());
        let same_place =
            link.position().filter(|_| made.is_some_and(|made| made.layout.elements() == layout.elements()));
        let bytes = match number {
            _ if layout.dtype == link.dtype() => Some(link.cell.bytes.clone()),
            Some(number) => encode(&layout.dtype, number),
            None => None,
        };
        let mut cell = bytes.map(|bytes| find_bytes(self.rank, tensor, &bytes, same_place)).transpose()?.flatten();
        if cell.is_none() && !is_operator && layout.dtype != link.dtype() {
            cell = find_bytes(self.rank, tensor, &link.cell.bytes, None)?;
        }
        // A cast rounds, so its source is known by its place alone.
        if let (None, Some(position), true) = (&cell, same_place, is_operator && operators::casts(link.call())) {
            let element = self
                .rank
                .elements(tensor)?
                .map(|all| all[position * layout.dtype.size()..][..layout.dtype.size()].to_vec());
            cell = element.filter(|_| number.is_some()).map(|bytes| Cell::at(layout, position, bytes));
        }
        Ok(cell)
    }
}
