//! Indexes outside their table, and integers that are the bits of a float.

use probe_core::dump::{Call, Rank, Side, Step};
use probe_core::format::record::{CallKind, Outcome, Table};
use probe_core::suspect;
use probe_core::value::{Slot, Tensor, Value};

use super::{Finding, Kind, Observations};
use crate::place::Spot;
use crate::words::{self, counted};
use crate::{Result, operators};

/// A slot of indexes, and what they must stay within.
struct Bound<'a> {
    slot: &'a Slot,
    size: u64,
    /// Python's indexing counts from the end.
    allows_negative: bool,
    /// "the 512 rows of embeddings.position_embeddings".
    what: String,
    /// The table's module, where the call is not inside it.
    module: Option<&'a Table>,
}

struct Examiner<'a> {
    rank: &'a Rank,
    step: &'a Step,
}

pub(super) fn examine(rank: &Rank, step: &Step, seen: &mut Observations) -> Result<()> {
    let examiner = Examiner { rank, step };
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

fn integers(slot: &Slot) -> Option<&Tensor> {
    slot.value.tensor().filter(|tensor| tensor.layout.dtype.is_integer() && tensor.layout.elements() > 0)
}

fn argument<'a>(call: &'a Call, position: usize, keyword: &str) -> Option<&'a Slot> {
    let names = [format!("input.{position}"), format!("kwargs.{keyword}")];
    call.inputs.iter().find(|slot| names.iter().any(|name| slot.name == *name))
}

impl<'a> Examiner<'a> {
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
            let Some((at, value, (dtype, float))) =
                found.and_then(|(at, v)| Some((at, v, suspect::as_float(v, true)?)))
            else {
                continue;
            };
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
        let bytes = self.rank.elements(tensor)?;
        Ok(bytes.and_then(|bytes| {
            suspect::find_float_bits(layout, &bytes).map(|at| (Some(at), layout.dtype.integer_at(&bytes, at)))
        }))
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
        let bounds = match (call.site.kind, side) {
            (CallKind::Operator, Side::Inputs) => operator_bounds(call),
            (CallKind::Module, Side::Inputs) => self.module_bounds(index),
            (CallKind::Saved, Side::Outputs) => self.saved_bounds(call),
            _ => Vec::new(),
        };
        for bound in bounds {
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

    fn table_named(&self, words: &[&str]) -> Option<&'a Table> {
        let last_part = |table: &Table| table.module.rsplit('.').next().unwrap_or_default().to_lowercase();
        self.rank.tables.iter().find(|table| words.iter().any(|word| last_part(table).contains(word)))
    }

    fn position_table(&self) -> Option<&'a Table> {
        self.table_named(&["pos", "wpe"]).filter(|table| !table.module.contains("rel"))
    }

    fn vocabulary(&self) -> Option<&'a Table> {
        let is_other = |table: &&Table| [self.position_table(), self.table_named(&["type"])].contains(&Some(*table));
        self.rank.tables.iter().filter(|table| !is_other(table)).max_by_key(|table| table.rows)
    }

    fn has_run(&self, table: &Table) -> bool {
        self.step.calls.iter().any(|call| call.site.kind == CallKind::Module && call.site.name == table.module)
    }

    /// An embedding's own input; or the model's inputs, for each table whose lookup was not seen.
    fn module_bounds(&self, index: usize) -> Vec<Bound<'a>> {
        let call = &self.step.calls[index];
        if let Some(table) = self.rank.tables.iter().find(|table| table.module == call.site.name) {
            return argument(call, 0, "input").map(|slot| table_bound(slot, table)).into_iter().collect();
        }
        let keyword = |names: &[&str]| {
            call.inputs.iter().find(|slot| names.iter().any(|name| slot.name.strip_prefix("kwargs.") == Some(name)))
        };
        let roles = [
            (argument(call, 0, "input_ids"), self.vocabulary()),
            (keyword(&["position_ids", "positions"]), self.position_table()),
            (keyword(&["token_type_ids"]), self.table_named(&["type"])),
        ];
        let unseen =
            roles.into_iter().filter_map(|(slot, table)| slot.zip(table)).filter(|(_, table)| !self.has_run(table));
        let is_whole_model = call.parent.is_none() && self.rank.manifest.modules.is_empty();
        unseen.filter(|_| is_whole_model).map(|(slot, table)| table_bound(slot, table)).collect()
    }

    /// Engines pad sampled ids with -1, and labels with -100.
    fn saved_bounds(&self, call: &'a Call) -> Vec<Bound<'a>> {
        let name = call.site.name.to_lowercase();
        let is_token_ids = name.ends_with("tokens")
            || name.ends_with("token")
            || (name.contains("id") && (name.contains("token") || name.contains("input")));
        let table = self.vocabulary().filter(|_| is_token_ids && !name.contains("num") && !name.contains("max"));
        let bound = |(slot, table)| Bound { allows_negative: true, module: None, ..table_bound(slot, table) };
        call.outputs.iter().filter_map(|slot| Some((slot, table?))).map(bound).collect()
    }

    /// Positions that the model works out for itself, where their lookup was not seen.
    fn too_long(&self, position: usize, index: usize) -> Result<Option<Finding>> {
        let call = &self.step.calls[index];
        let has_positions =
            call.inputs.iter().any(|slot| slot.name.starts_with("kwargs.position") && integers(slot).is_some());
        let table = self
            .position_table()
            .filter(|table| !has_positions && !self.has_run(table) && self.rank.manifest.modules.is_empty());
        let ids = argument(call, 0, "input_ids").and_then(|slot| Some((slot, integers(slot)?)));
        let Some((table, (slot, ids))) = table.zip(ids) else { return Ok(None) };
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

fn table_bound<'a>(slot: &'a Slot, table: &'a Table) -> Bound<'a> {
    let what =
        format!("the {} rows of {}", table.rows, if table.module.is_empty() { "its table" } else { &table.module });
    Bound { slot, size: table.rows, allows_negative: false, what, module: Some(table) }
}

fn operator_bounds(call: &Call) -> Vec<Bound<'_>> {
    let shape_of = |slot: Option<&Slot>| Some(slot?.value.tensor()?.layout.shape.clone());
    let along = |slot, shape: &[usize], axis: usize, allows_negative| {
        let size = *shape.get(axis)? as u64;
        Some(Bound {
            slot,
            size,
            allows_negative,
            what: format!("the {size} entries of axis {axis} of a {shape:?} tensor"),
            module: None,
        })
    };
    let (source, name) = (shape_of(argument(call, 0, "input")).unwrap_or_default(), operators::short_name(call));
    let bound = match name.trim_end_matches('_') {
        "embedding" => {
            // `F.embedding` takes the indexes first, and `torch.embedding` the table.
            let indexes = call.inputs.iter().find(|slot| integers(slot).is_some());
            let table = shape_of(
                call.inputs.iter().find(|slot| slot.value.tensor().is_some_and(|t| t.layout.dtype.is_float())),
            );
            indexes.zip(table).and_then(|(slot, shape)| {
                Some(Bound {
                    what: format!("the {} rows of its table", shape.first()?),
                    ..along(slot, &shape, 0, false)?
                })
            })
        }
        "gather" | "index_select" | "scatter" | "scatter_add" | "scatter_reduce" | "index_add" | "index_copy"
        | "index_fill" => {
            let axis = argument(call, 1, "dim").and_then(|slot| match slot.value {
                Value::Int(axis) => usize::try_from(if axis < 0 { axis + source.len() as i64 } else { axis }).ok(),
                _ => None,
            });
            argument(call, 2, "index")
                .zip(axis)
                .and_then(|(slot, axis)| along(slot, &source, axis, name.starts_with("index_fill")))
        }
        "__getitem" | "__setitem" | "index" | "index_put" => {
            // Up to the first None, ellipsis or mask, each index stands for one axis.
            let indexes = call.inputs.iter().filter(|slot| slot.name == "input.1" || slot.name.starts_with("input.1."));
            let is_one_axis = |slot: &&Slot| {
                matches!(slot.value, Value::Int(_) | Value::Text(_))
                    || integers(slot).is_some_and(|t| t.layout.dtype.size() > 1)
            };
            return indexes
                .take_while(is_one_axis)
                .enumerate()
                .filter_map(|(axis, slot)| along(slot, &source, axis, true))
                .collect();
        }
        _ => None,
    };
    bound.into_iter().collect()
}
