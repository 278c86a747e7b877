//! Names for the values of a step that hold across steps, and patterns of them that hold across layers.

use std::fmt;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use probe_core::dump::{Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Slot, Tensor};
use rustc_hash::{FxBuildHasher, FxHashMap};

/// A name such as `model.layers.7.mlp:output.0`, split around its layer's number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    /// All of it, outside any layer.
    pub before: String,
    pub layer: Option<i64>,
    pub after: String,
}

/// Each part of a path that is a number, with where it stands.
fn numbers(path: &str) -> impl Iterator<Item = (Range<usize>, u32)> {
    let places = path.split('.').scan(0, |start, part| {
        let place = *start..*start + part.len();
        *start = place.end + 1;
        Some(place)
    });
    places.filter_map(|place| {
        let part = &path[place.clone()];
        let is_plain = part.bytes().all(|byte| byte.is_ascii_digit()) && (part == "0" || !part.starts_with('0'));
        Some((place, part.parse().ok().filter(|_| is_plain)?))
    })
}

/// A path up to its first number: `model.layers.7` of `model.layers.7.mlp`.
pub fn layer_of(path: &str) -> Option<&str> {
    numbers(path).next().map(|(place, _)| &path[..place.end])
}

pub(crate) fn layer_number(path: &str) -> Option<u32> {
    numbers(path).next().map(|(_, number)| number)
}

/// The same as `layer_of` for the name of a value, as in `model.layers.7:output.0`.
pub(crate) fn layer_of_value(name: &str) -> Option<&str> {
    layer_of(module_of_value(name))
}

pub(crate) fn module_of_value(name: &str) -> &str {
    name.split([':', '#']).next().unwrap_or(name)
}

pub(crate) fn is_of_output(value: &str) -> bool {
    value.contains(":output")
}

/// An input is the work of the module around the one that is handed it.
pub(crate) fn maker_of_value(name: &str) -> &str {
    let module = module_of_value(name);
    if is_of_output(name) { module } else { outwards(module).nth(1).unwrap_or(module) }
}

/// A column of the heat map: a layer, a numbered module such as `stage2`, or a module outside any.
pub fn layer_or_module(path: &str) -> &str {
    let mut end = 0;
    for part in path.split('.') {
        end += part.len() + 1;
        if part.ends_with(|last: char| last.is_ascii_digit()) {
            break;
        }
    }
    &path[..end - 1]
}

/// The same for the same module in every layer: `model.layers.*.mlp`.
pub fn in_any_layer(path: &str) -> String {
    let mut general = path.to_owned();
    for (place, _) in numbers(path).collect::<Vec<_>>().into_iter().rev() {
        general.replace_range(place, "*");
    }
    general
}

/// Quantised modules often keep their weights as buffers.
pub(crate) fn is_stored_weight(buffer: &str) -> bool {
    buffer.contains("weight")
}

/// PEFT, vLLM and SGLang all give this name to the product that they wrap with an adapter.
pub(crate) fn holder_of_base_layer(module: &str) -> Option<&str> {
    module.strip_suffix(".base_layer")
}

pub(crate) fn last_part(path: &str) -> &str {
    path.rsplit_once('.').map_or(path, |(_, last)| last)
}

/// The path, then that of the module around it, and so on out to the root's, which is empty.
pub(crate) fn outwards(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| {
        (!path.is_empty()).then(|| path.rsplit_once('.').map_or("", |(parent, _)| parent))
    })
}

/// A path without the part that it shares with a module around it.
pub fn inside<'a>(path: &'a str, outer: &str) -> &'a str {
    path.strip_prefix(outer).and_then(|rest| rest.strip_prefix('.')).unwrap_or(path)
}

/// Whether it lies in one of a list of modules inside `block`, as an expert does.
pub(crate) fn is_in_a_list(path: &str, block: &str) -> bool {
    layer_of(inside(path, block)).is_some()
}

impl Path {
    /// The parts of a pipeline, such as an encoder and its pooling, are numbered and yet no layers.
    fn of_module(path: &str, is_in_a_pipeline: bool) -> Self {
        match numbers(path).find(|(place, _)| !is_in_a_pipeline || place.start > 0) {
            Some((place, layer)) => {
                Self { before: path[..place.start].into(), layer: Some(layer.into()), after: path[place.end..].into() }
            }
            None => Self { before: path.into(), ..Self::default() },
        }
    }

    fn extended(&self, more: &str) -> Self {
        let mut path = self.clone();
        if path.layer.is_some() { &mut path.after } else { &mut path.before }.push_str(more);
        path
    }

    /// Its layer counted from `layer`, if both are in one.
    pub fn seen_from(&self, layer: Option<i64>) -> LayerPattern {
        match self.layer.zip(layer) {
            Some((own, from)) => LayerPattern(Self { layer: Some(own - from), ..self.clone() }),
            None => LayerPattern(Self { before: self.to_string(), ..Self::default() }),
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.before, self.layer.map(|layer| layer.to_string()).unwrap_or_default(), self.after)
    }
}

/// `model.layers.{i-1}.mlp:output.0`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LayerPattern(Path);

impl LayerPattern {
    pub fn at(&self, layer: Option<i64>) -> Option<String> {
        let Path { before, after, .. } = &self.0;
        Some(match self.0.layer {
            Some(offset) => format!("{before}{}{after}", layer?.checked_add(offset)?),
            None => before.clone(),
        })
    }

    /// The module of which this is the result.
    pub fn module_at(&self, layer: Option<i64>) -> Option<String> {
        Some(self.at(layer)?.strip_suffix(":output.0")?.to_owned())
    }

    pub fn in_own_layer(&self) -> Self {
        Self(Path { layer: self.0.layer.map(|_| 0), ..self.0.clone() })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let Some((before, rest)) = text.split_once("{i") else {
            return Some(Self(Path { before: text.into(), ..Path::default() }));
        };
        let (offset, after) = rest.split_once('}')?;
        let layer = Some(if offset.is_empty() { 0 } else { offset.parse().ok()? });
        Some(Self(Path { before: before.into(), layer, after: after.into() }))
    }
}

impl fmt::Display for LayerPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Path { before, layer, after } = &self.0;
        match layer {
            None => f.write_str(before),
            Some(0) => write!(f, "{before}{{i}}{after}"),
            Some(offset) => write!(f, "{before}{{i{offset:+}}}{after}"),
        }
    }
}

pub(crate) struct NamedValue {
    pub path: Path,
    pub call: usize,
    pub side: Side,
    pub slot: usize,
    /// Shared, since a step that is gathered from a thousand others holds as many of these for each value.
    pub tensor: Arc<Tensor>,
    /// For the result of a module that holds an adapter: that of its base layer.
    pub without_adapter: Option<Arc<Tensor>>,
}

/// A step whose modules and saved values can be found by name. Operators have none, unless that is asked for.
pub(crate) struct Named {
    /// An index into the dump's ranks.
    pub rank: usize,
    pub step: Step,
    /// For each call, whether it lies in a vision tower or an encoder.
    pub is_in_tower: Vec<bool>,
    pub calls: Vec<Option<Path>>,
    /// The tensors, in the order of execution.
    pub values: Vec<NamedValue>,
    by_name: FxHashMap<String, usize>,
}

impl Named {
    pub fn new(rank: usize, step: Step, names_operators: bool) -> Self {
        let (mut calls, mut repeats) = (Vec::<Option<Path>>::new(), FxHashMap::<Path, usize>::default());
        let mut results = step.calls.first().into_iter().flat_map(|model| &model.outputs);
        let is_a_pipeline = results.any(|slot| super::slots::names_embeddings(&slot.name));
        for (index, call) in step.calls.iter().enumerate() {
            if super::sampling::is_bookkeeping(call) {
                calls.push(None);
                continue;
            }
            let own = Path::of_module(&call.site.name, is_a_pipeline);
            // A module that layers share has its first layer's path, and belongs to whichever calls it.
            let around = step
                .lineage(index)
                .skip(1)
                .find_map(|outer| calls[outer].as_ref())
                .filter(|around| around.layer.is_some());
            let is_operator = call.site.kind == CallKind::Operator;
            let module = step.lineage(index).skip(1).find_map(|outer| calls[outer].as_ref());
            let path = match around {
                _ if is_operator => match module {
                    Some(module) if names_operators => module.extended(&format!(".({})", call.site.name)),
                    _ => {
                        calls.push(None);
                        continue;
                    }
                },
                Some(around) if own.layer.is_some() && own.before == around.before => {
                    Path { layer: around.layer, ..own }
                }
                Some(around) => Path { after: format!(".{own}"), ..around.clone() },
                None => own,
            };
            let repeat = *repeats.entry(path.clone()).and_modify(|count| *count += 1).or_default();
            let path = if repeat > 0 { path.extended(&format!("#{repeat}")) } else { path };
            calls.push(Some(path));
        }
        let mut values = Vec::new();
        for &(call, side) in &step.timeline {
            let Some(path) = &calls[call] else { continue };
            let slots = step.calls[call].slots(side).iter().enumerate();
            let tensors = slots.filter_map(|(slot, Slot { name, value })| Some((slot, name, value.tensor()?)));
            let base = if side == Side::Outputs { super::adapters::result_of_base_layer(&step, call) } else { None };
            values.extend(tensors.map(|(slot, name, tensor)| NamedValue {
                path: path.extended(&format!(":{name}")),
                call,
                side,
                slot,
                tensor: Arc::new(tensor.clone()),
                without_adapter: if slot == 0 { base.cloned().map(Arc::new) } else { None },
            }));
        }
        let by_name = values.iter().enumerate().map(|(index, value)| (value.path.to_string(), index)).collect();
        Self { rank, is_in_tower: super::towers::of_calls(&step), step, calls, values, by_name }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn slot(&self, value: usize) -> &Slot {
        let NamedValue { call, side, slot, .. } = self.values[value];
        &self.step.calls[call].slots(side)[slot]
    }

    pub fn tensor(&self, value: usize) -> &Tensor {
        &self.values[value].tensor
    }

    pub fn values_of(&self, call: usize, side: Side) -> impl Iterator<Item = usize> + '_ {
        let names = self.calls[call].iter().flat_map(move |path| {
            self.step.calls[call].slots(side).iter().map(move |slot| format!("{path}:{}", slot.name))
        });
        names.filter_map(|name| self.find(&name))
    }

    /// Whether it is the first tensor that its call returns.
    pub fn is_result(&self, value: usize) -> bool {
        self.values_of(self.values[value].call, Side::Outputs).next() == Some(value)
    }

    /// Whether no module runs inside it.
    pub fn is_leaf(&self, call: usize) -> bool {
        let mut inside =
            (call + 1..self.calls.len()).take_while(|&later| self.step.lineage(later).any(|outer| outer == call));
        inside.all(|inner| self.step.calls[inner].site.kind != CallKind::Module)
    }

    /// For each value, the first that holds the same elements.
    pub fn originals(&self) -> Vec<usize> {
        let mut seen = FxHashMap::default();
        let original = |value: usize| {
            let tensor = self.tensor(value);
            fingerprint(tensor).map_or(value, |fingerprint| *seen.entry(fingerprint).or_insert(value))
        };
        (0..self.values.len()).map(original).collect()
    }
}

/// The same for tensors that hold the same elements. Other tools and devices give no hash, only statistics.
pub(crate) fn fingerprint(tensor: &Tensor) -> Option<u64> {
    let figures = tensor.stats.map(|stats| [stats.min, stats.max, stats.mean, stats.norm].map(f64::to_bits));
    let contents = tensor.hash.map(|hash| [hash; 4]).or(figures)?;
    Some(FxBuildHasher.hash_one((contents, &tensor.layout.dtype, tensor.layout.elements())))
}
