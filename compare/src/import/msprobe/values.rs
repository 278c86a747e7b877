//! The values in msprobe's JSON, as slots.

use std::path::Path;
use std::sync::Arc;

use jiter::JsonValue;
use probe_core::dtype::Dtype;
use probe_core::dump::Bytes;
use probe_core::error::{Error, Result};
use probe_core::summary;
use probe_core::value::{Checksum, Layout, MAX_DIMENSIONS, Reported, Slot, Stats, Tensor, Value};

use crate::base::tuning::HIGHEST_MASK;
use crate::import::files::{extension_of, inside, read_or_map};
use crate::import::payloads::{Contents, Payloads, Stored};
use crate::import::{plain, torch};

pub const TENSOR_FOLDER: &str = "dump_tensor_data";

pub fn field<'a, 'j>(object: &'a JsonValue<'j>, key: &str) -> Option<&'a JsonValue<'j>> {
    fields(object).find(|(name, _)| *name == key).map(|(_, value)| value)
}

pub fn fields<'a, 'j>(object: &'a JsonValue<'j>) -> impl Iterator<Item = (&'a str, &'a JsonValue<'j>)> {
    let fields = if let JsonValue::Object(fields) = object { &fields[..] } else { &[] };
    fields.iter().map(|(name, value)| (&name[..], value))
}

pub fn items<'a, 'j>(array: &'a JsonValue<'j>) -> &'a [JsonValue<'j>] {
    if let JsonValue::Array(items) = array { items } else { &[] }
}

pub fn text<'a>(value: &'a JsonValue<'_>) -> Option<&'a str> {
    if let JsonValue::Str(text) = value { Some(text) } else { None }
}

fn number(value: &JsonValue<'_>) -> Option<f64> {
    match value {
        JsonValue::Bool(flag) => Some(u8::from(*flag).into()),
        JsonValue::Int(number) => Some(*number as f64),
        JsonValue::Float(number) => Some(*number),
        JsonValue::Str(text) => text.parse().ok(),
        _ => None,
    }
}

pub struct Reader<'a> {
    /// The JSON file, in the process's folder.
    pub index: &'a Path,
    pub payloads: &'a Payloads,
}

impl Reader<'_> {
    /// The parser has bounded the nesting.
    pub fn flatten(&self, name: String, value: &JsonValue<'_>, slots: &mut Vec<Slot>) -> Result<()> {
        let value = match (value, field(value, "type").and_then(text)) {
            (_, Some(kind)) if field(value, "shape").is_some() => self.tensor(&name, kind, value)?,
            (_, Some(kind)) => scalar(kind, value),
            (JsonValue::Array(items), _) => {
                let mut items = items.iter().enumerate();
                return items.try_for_each(|(index, item)| self.flatten(format!("{name}.{index}"), item, slots));
            }
            (JsonValue::Object(_), _) => {
                return fields(value).try_for_each(|(key, item)| self.flatten(format!("{name}.{key}"), item, slots));
            }
            // None, or an object that msprobe does not know, such as a cache.
            (JsonValue::Null, _) => Value::Opaque("None or an object".into()),
            _ => return Ok(()),
        };
        slots.push(Slot { name: if name == "output" { "output.0".into() } else { name.into() }, value });
        Ok(())
    }

    fn tensor(&self, name: &str, kind: &str, entry: &JsonValue<'_>) -> Result<Value> {
        let size =
            |size: &JsonValue<'_>| if let JsonValue::Int(size) = size { usize::try_from(*size).ok() } else { None };
        let shape: Option<Vec<usize>> = field(entry, "shape").and_then(|shape| items(shape).iter().map(size).collect());
        let dtype = field(entry, "dtype").and_then(text).map(|name| name.trim_start_matches("torch.").to_lowercase());
        let dtype = dtype.and_then(|name| torch::dtype_named(name.trim_end_matches('_')));
        let Some((shape, dtype)) = shape.zip(dtype) else { return Ok(Value::Opaque(kind.into())) };
        let layout = Layout { device: Default::default(), ..Layout::contiguous(dtype, &shape) };
        if shape.len() > MAX_DIMENSIONS || layout.bytes() > isize::MAX as usize {
            return Err(Error::damaged(self.index, format!("{name} has a shape that no tensor could have")));
        }
        let reported = Arc::new(reported(entry));
        let mut tensor = Tensor { stats: stats_of(&reported, &layout), ..Tensor::of_layout(layout.clone()) };
        let folder = self.index.parent().unwrap_or(self.index);
        if layout.elements() == 0 {
            (tensor.stats, tensor.content) =
                (Some(Stats::default()), self.payloads.defer(&[], 0, || Ok(Bytes::default())));
        } else if reported.file.is_empty() {
            // Its statistics are all there is.
        } else if let Some(file) = inside(folder, &folder.join(TENSOR_FOLDER), reported.file.as_str())? {
            // Only masks, NaN and integers need more than what msprobe says, so most files stay shut until compared.
            let is_ordinary =
                |stats: Stats| stats.non_finite() == 0 && stats.min > HIGHEST_MASK && stats.norm.is_finite();
            if !tensor.stats.is_some_and(is_ordinary) && layout.dtype.is_numeric() {
                tensor.stats = Some(summary::stats(&layout, &elements(&file, &layout)?));
            }
            let (identity, len) = (format!("{layout} {}", file.display()), layout.bytes());
            tensor.content = self.payloads.defer(identity.as_bytes(), len, move || elements(&file, &layout));
        } else {
            self.payloads.note_missing(folder.join(TENSOR_FOLDER).join(reported.file.as_str()));
            tensor.gap = true;
        }
        Ok(Value::Tensor(Tensor { reported: Some(reported), ..tensor }))
    }
}

pub fn lone_tensor(file: &Path) -> Result<Stored> {
    only_tensor(file, plain::read_file(file)?)
}

fn only_tensor(file: &Path, mut contents: Contents) -> Result<Stored> {
    match contents.pop().filter(|slot| slot.name.is_empty()).map(|slot| slot.value) {
        Some(Value::Tensor(stored)) => Ok(stored),
        _ => Err(Error::damaged(file, "it holds something other than one tensor")),
    }
}

/// A dump has thousands of small files, so each is opened only once for this.
fn read_tensor(file: &Path) -> Result<(Layout, Bytes<'static>)> {
    let stored = if extension_of(file) == "pt" {
        let bytes = read_or_map(file)?;
        let stored = only_tensor(file, torch::parse(file, &bytes)?)?;
        if let Bytes::Owned(bytes) = bytes {
            return Ok((stored.layout.clone(), stored.row_major_in(&bytes)?));
        }
        stored
    } else {
        lone_tensor(file)?
    };
    Ok((stored.layout.clone(), stored.row_major()?))
}

fn elements(file: &Path, listed: &Layout) -> Result<Bytes<'static>> {
    let (saved, bytes) = read_tensor(file)?;
    match (&saved.dtype, &listed.dtype) {
        _ if saved.elements() != listed.elements() => {}
        (saved, listed) if saved == listed => return Ok(bytes),
        // MindSpore widens bfloat16 to save it.
        (Dtype::F32, Dtype::Bf16) => {
            return Ok(Bytes::Owned(
                bytes.as_chunks::<4>().0.iter().flat_map(|&[_, _, low, high]| [low, high]).collect(),
            ));
        }
        _ => {}
    }
    Err(Error::damaged(file, format!("it holds {saved}, where msprobe's list has {listed}")))
}

fn reported(entry: &JsonValue<'_>) -> Reported {
    let [mut max, mut min, mean, norm] = ["Max", "Min", "Mean", "Norm"].map(|key| number(field(entry, key)?));
    let checksum = field(entry, "md5").and_then(text).and_then(|digits| match digits.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok().map(Checksum::Xor),
        None => u32::from_str_radix(digits, 16).ok().map(Checksum::Crc32),
    });
    // Under xor, a lone float stands in its checksum's place.
    if let Some(JsonValue::Float(value)) = field(entry, "md5") {
        (max, min) = (Some(*value), Some(*value));
    }
    let requires_grad = field(entry, "requires_grad").and_then(number).map(|flag| flag != 0.0);
    let file = field(entry, "data_name").and_then(text).filter(|name| *name != "-1").unwrap_or_default().into();
    Reported { max, min, mean, norm, checksum, requires_grad, file, rounded_to: None }
}

/// As much of our statistics as follows from theirs.
pub fn stats_of(reported: &Reported, layout: &Layout) -> Option<Stats> {
    let (max, min) = reported.max.zip(reported.min).filter(|_| layout.dtype.is_numeric())?;
    let some = |present: bool| if present { Stats::UNCOUNTED } else { 0 };
    let ordinary =
        |value: Option<f64>| value.filter(|v| v.is_finite() && *v > layout.dtype.mask_limit()).unwrap_or(f64::NAN);
    let is_whole = !ordinary(Some(min)).is_nan() && max.is_finite();
    Some(Stats {
        min: ordinary(Some(min)),
        max: ordinary(Some(max)),
        mean: ordinary(reported.mean.filter(|_| is_whole)),
        norm: ordinary(reported.norm.filter(|_| is_whole)).abs(),
        nan: some(max.is_nan() || min.is_nan()),
        pos_inf: some(max == f64::INFINITY),
        neg_inf: some(min == f64::NEG_INFINITY),
        lowest: some(min.is_finite() && min <= layout.dtype.mask_limit()),
        significant_bits: None,
    })
}

fn scalar(kind: &str, entry: &JsonValue<'_>) -> Value {
    match (kind, field(entry, "value").or_else(|| field(entry, "format"))) {
        // Which card a run was given says nothing about its numbers.
        ("torch.device", _) | (_, None) => Value::Opaque(kind.into()),
        (_, Some(JsonValue::Bool(flag))) => Value::Bool(*flag),
        (_, Some(JsonValue::Int(number))) => Value::Int(*number),
        (_, Some(JsonValue::Float(number))) => Value::Float(*number),
        (_, Some(JsonValue::Str(text))) => Value::Text(text[..].into()),
        (_, Some(other)) => {
            let bounds: Vec<_> =
                items(other).iter().map(|item| number(item).map_or(String::new(), |n| n.to_string())).collect();
            match &bounds[..] {
                [start, stop, step] if kind == "slice" && step.is_empty() => {
                    Value::Text(format!("{start}:{stop}").into())
                }
                _ => Value::Text(bounds.join(if kind == "slice" { ":" } else { ", " }).into()),
            }
        }
    }
}
