//! ATB's `statistic.csv`: a line for each tensor of one run, in the order of execution.

use std::path::Path;
use std::sync::Arc;

use probe_core::dump::Call;
use probe_core::error::{Error, Result};
use probe_core::format::record::{CallKind, Site};
use probe_core::value::{Layout, MAX_DIMENSIONS, Reported, Slot, Tensor, Unread, Value};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::files::read_whole;
use super::msprobe::stats_of;
use super::torch::dtype_named;

pub const FILE: &str = "statistic.csv";
const MAX_BYTES: u64 = 1 << 30;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Line {
    /// The classes of the op and of those around it, as in `Layer/Linear`; and their numbers, as in `0_10`.
    #[serde(rename = "Op Name")]
    classes: String,
    #[serde(rename = "Op Id")]
    numbers: String,
    #[serde(rename = "Input/Output")]
    side: String,
    index: u32,
    dtype: String,
    shape: String,
    max: String,
    min: String,
    mean: String,
    norm: String,
}

impl Line {
    fn value(&self) -> Value {
        let dtype = dtype_named(match &self.dtype[..] {
            "bf16" => "bfloat16",
            "float" => "float32",
            "double" => "float64",
            other => other,
        });
        let sizes = self.shape.split('x').filter(|size| !size.is_empty());
        let shape: Option<Vec<usize>> = sizes.map(|size| size.parse().ok()).collect();
        let layout = dtype.zip(shape).map(|(dtype, shape)| Layout::contiguous(dtype, &shape));
        let is_possible =
            |layout: &Layout| layout.shape.len() <= MAX_DIMENSIONS && layout.bytes() <= isize::MAX as usize;
        let Some(layout) = layout.filter(is_possible) else { return Value::Unread(Unread::Kind("unknown".into())) };
        let [max, min, mean, norm] = [&self.max, &self.min, &self.mean, &self.norm].map(|text| text.parse().ok());
        let reported = Reported { max, min, mean, norm, ..Reported::default() };
        let stats = stats_of(&reported, &layout);
        Value::Tensor(Tensor { stats, reported: Some(Arc::new(reported)), ..Tensor::of_layout(layout) })
    }
}

/// Named as the folders of a dump of tensors are.
pub fn calls(path: &Path) -> Result<Vec<Call>> {
    let bytes = read_whole(path, MAX_BYTES)?;
    let (mut calls, mut places) = (Vec::<Call>::new(), FxHashMap::default());
    for line in csv::Reader::from_reader(&bytes[..]).deserialize() {
        let line: Line = line.map_err(|cause| Error::damaged(path, cause))?;
        let (mut name, mut call) = (String::new(), None);
        for (number, class) in line.numbers.split('_').zip(line.classes.split('/')).take(super::atb::MAX_DEPTH) {
            name = format!("{name}{}{number}_{class}", if name.is_empty() { "" } else { "." });
            let place = *places.entry(name.clone()).or_insert(calls.len());
            if place == calls.len() {
                calls.push(Call::returned(Site::new(CallKind::Module, &name, class), call, vec![], vec![]));
            }
            call = Some(place);
        }
        let Some(call) = call.map(|call| &mut calls[call]) else { continue };
        let (stem, slots) =
            if line.side == "output" { ("output", &mut call.outputs) } else { ("input", &mut call.inputs) };
        let name = format!("{stem}.{}", line.index);
        // An input is listed again after its op has run.
        if slots.iter().all(|slot| slot.name.as_str() != name) {
            slots.push(Slot { name: name.into(), value: line.value() });
        }
    }
    let mut children = vec![Vec::new(); calls.len() + 1];
    for (index, call) in calls.iter().enumerate() {
        children[call.parent.map_or(0, |parent| parent + 1)].push(index);
    }
    Ok(super::msprobe::in_order_of_entry(calls, &children))
}
