//! The paths of modules and values, and patterns of them that hold across layers.

use std::fmt;
use std::hash::BuildHasher;
use std::ops::Range;

use probe_core::value::{Name, Tensor};
use rustc_hash::FxBuildHasher;

use super::callee::{Address, Callee, Key};

/// A name such as `model.layers.7.mlp:output.0`, split around its layer's number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    /// All of it, outside any layer.
    pub(super) before: String,
    pub layer: Option<i64>,
    pub(super) after: String,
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
pub(super) fn layer_of(path: &str) -> Option<&str> {
    numbers(path).next().map(|(place, _)| &path[..place.end])
}

pub fn layer_around(module: &Name) -> Option<Name> {
    layer_of(module.as_str()).map(Name::from)
}

/// Whether `module` is `outer`, or lies inside it.
pub fn is_within(module: &Name, outer: &Name) -> bool {
    outwards(module.as_str()).any(|path| path == outer.as_str())
}

/// The same path in the layer that `caller` lies in, if that is another layer of the same stack.
pub(super) fn in_the_layer_of(path: &str, caller: &str) -> Option<String> {
    let ((own, own_number), (other, other_number)) = (numbers(path).next()?, numbers(caller).next()?);
    let is_shared = own_number != other_number && path[..own.start] == caller[..other.start] && own.end < path.len();
    is_shared.then(|| format!("{}{}", &caller[..other.end], &path[own.end..]))
}

pub(super) fn layer_number(path: &str) -> Option<u32> {
    numbers(path).next().map(|(_, number)| number)
}

pub(crate) fn is_of_output(value: &str) -> bool {
    value.contains(":output")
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
pub(super) fn in_any_layer(path: &str) -> String {
    let mut general = path.to_owned();
    for (place, _) in numbers(path).collect::<Vec<_>>().into_iter().rev() {
        general.replace_range(place, "*");
    }
    general
}

/// PEFT, vLLM and SGLang all give this name to the product that they wrap with an adapter.
pub(super) fn holder_of_base_layer(module: &str) -> Option<&str> {
    module.strip_suffix(".base_layer")
}

pub(super) fn last_part(path: &str) -> &str {
    path.rsplit_once('.').map_or(path, |(_, last)| last)
}

/// The path, then that of the module around it, and so on out to the root's, which is empty.
pub(super) fn outwards(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| {
        (!path.is_empty()).then(|| path.rsplit_once('.').map_or("", |(parent, _)| parent))
    })
}

/// A path without the part that it shares with a module around it.
pub(super) fn inside<'a>(path: &'a str, outer: &str) -> &'a str {
    path.strip_prefix(outer).and_then(|rest| rest.strip_prefix('.')).unwrap_or(path)
}

/// How a call is named where the module around it has just been named.
pub fn relative(name: &Name, outer: &Name) -> Name {
    inside(name.as_str(), outer.as_str()).into()
}

/// The same for the same module in every layer.
pub(crate) fn kernel_of(module: &Name) -> Key {
    Key::of(in_any_layer(module.as_str()))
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

    pub(super) fn of_address(callee: &Callee, is_in_a_pipeline: bool) -> Self {
        Self::of_module(callee.address.0.as_str(), is_in_a_pipeline)
    }

    /// A block that has borrowed its number may have that in its own name too, as `block_3` does.
    pub(super) fn of_own_name(callee: &Callee, is_in_a_pipeline: bool) -> Self {
        let numbered = callee.block.as_ref().filter(|_| callee.name != callee.address.0).and_then(|block| {
            let before = block.name.as_str().strip_suffix(&block.number.to_string())?;
            let after = callee.name.as_str().strip_prefix(block.name.as_str())?;
            Some(Self { before: before.into(), layer: Some(block.number.into()), after: after.into() })
        });
        numbered.unwrap_or_else(|| Self::of_module(callee.name.as_str(), is_in_a_pipeline))
    }

    pub(super) fn extended(&self, more: &str) -> Self {
        let mut path = self.clone();
        if path.layer.is_some() { &mut path.after } else { &mut path.before }.push_str(more);
        path
    }

    /// The same for all that lies in one stack of layers.
    pub fn stack(&self) -> Option<Key> {
        self.layer.map(|_| Key::of(&self.before))
    }

    /// The same for paths that differ only in their prefix: the name of their stack, or all but their last part.
    pub fn without_prefix(&self) -> Key {
        match self.layer {
            Some(layer) => Key::of((layer, &self.after)),
            None => Key::of(last_part(&self.before)),
        }
    }

    /// Whether it is the path of a layer itself.
    pub fn is_layer(&self) -> bool {
        self.layer.is_some() && self.after.is_empty()
    }

    /// The module whose code made the value of this path. An input is the work of the module around its own.
    pub fn maker(&self) -> Name {
        let value = self.to_string();
        let module = value.split([':', '#']).next().unwrap_or_default();
        if is_of_output(&value) { module } else { outwards(module).nth(1).unwrap_or(module) }.into()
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
    pub fn module_at(&self, layer: Option<i64>) -> Option<Address> {
        Some(Address(self.at(layer)?.strip_suffix(":output.0")?.into()))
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

/// The same for tensors that hold the same elements. Other tools and devices give no hash, only statistics.
pub(crate) fn fingerprint(tensor: &Tensor) -> Option<u64> {
    let figures = tensor.stats.map(|stats| [stats.min, stats.max, stats.mean, stats.norm].map(f64::to_bits));
    let contents = tensor.hash.map(|hash| [hash; 4]).or(figures)?;
    Some(FxBuildHasher.hash_one((contents, &tensor.layout.dtype, tensor.layout.elements())))
}
