//! llama.cpp's GGUF files. One opens as the checkpoint that it should have been converted from.

mod config;
mod families;

use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anamnesis::{F32Out, GgufFrontMatter, GgufMetadataValue, GgufTensorInfo, GgufType};
use probe_core::dtype::Dtype;
use probe_core::dump::{Bytes, Dump, open_regular};
use probe_core::error::{Error, Result};
use probe_core::value::{Layout, Slot, Value};

use super::files::{extension_of, name_of};
use super::payloads::{Contents, Extent, Stored};
use super::plain;
use crate::base::precision::Precision;
use crate::base::{Both, Run};
use families::{Change, Family};

/// A tensor is widened to float32 when it is read. The largest embeddings have half as many.
const MAX_ELEMENTS: usize = 1 << 32;
const MAX_PARTS: usize = 1000;
const MAX_EXPERTS: usize = 4096;
/// What a formula gives may differ in its last bits. No file is stored in this precision, so bits are not compared.
const OF_A_FORMULA: Precision = Precision::Tf32;

pub fn is_gguf(path: &Path) -> bool {
    extension_of(path) == "gguf" && !path.is_dir()
}

struct Header(GgufFrontMatter);

impl Header {
    fn read(path: &Path) -> Result<Self> {
        let header = anamnesis::parse_gguf_front_matter_from_reader(BufReader::new(open_regular(path)?));
        header.map(Self).map_err(|cause| Error::damaged(path, cause))
    }

    fn architecture(&self) -> &str {
        self.0.metadata.get("general.architecture").and_then(GgufMetadataValue::as_string).unwrap_or_default()
    }

    fn number(&self, key: &str) -> Option<f64> {
        Some(match *self.0.metadata.get(key)? {
            GgufMetadataValue::U16(number) => number.into(),
            GgufMetadataValue::U32(number) => number.into(),
            GgufMetadataValue::I32(number) => number.into(),
            GgufMetadataValue::F32(number) => number.into(),
            GgufMetadataValue::U64(number) => number as f64,
            GgufMetadataValue::F64(number) => number,
            _ => return None,
        })
    }

    /// The keys that steer a model's arithmetic begin with its architecture.
    fn own_number(&self, key: &str) -> Option<f64> {
        self.number(&format!("{}.{key}", self.architecture()))
    }

    /// A split model is opened by its first file, `NAME-00001-of-00003.gguf`.
    fn further_parts(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let count = self.number("split.count").unwrap_or(0.0) as usize;
        let part = |number: usize| format!("-{number:05}-of-{count:05}.gguf");
        match name_of(path).strip_suffix(&part(1)) {
            _ if count <= 1 => Ok(Vec::new()),
            Some(stem) if count <= MAX_PARTS => {
                Ok((2..=count).map(|number| path.with_file_name(format!("{stem}{}", part(number)))).collect())
            }
            _ => {
                Err(Error::refused(path, format!("it is one of {count} parts; give the one that ends in {}", part(1))))
            }
        }
    }
}

pub fn read(path: &Path) -> Result<Contents> {
    let header = Header::read(path)?;
    let family = Family::of(&header);
    let mut contents = config::of_gguf(path, &header)?;
    let mut add = |path: &Path, part: &Header| {
        for info in &part.0.tensor_infos {
            contents.extend(tensors(&path.into(), info, family.as_ref())?);
        }
        Ok::<_, Error>(())
    };
    add(path, &header)?;
    for part in header.further_parts(path)? {
        add(&part, &Header::read(&part)?)?;
    }
    Ok(contents)
}

/// A stack of experts gives one tensor for each, as a checkpoint has them.
fn tensors(path: &Arc<Path>, info: &GgufTensorInfo, family: Option<&Family>) -> Result<Contents> {
    let (name, change) =
        family.and_then(|family| family.origin_of(&info.name)).unwrap_or((info.name.clone(), Change::None));
    let len = info.byte_len.ok_or_else(|| Error::refused(path, format!("{} has an unknown type", info.name)))?;
    let mut shape: Vec<usize> = info.shape.iter().rev().copied().collect();
    let count = if change == Change::StacksExperts && shape.len() == 3 { shape.remove(0) } else { 1 };
    if count > MAX_EXPERTS {
        return Err(Error::refused(path, format!("{} has more than {MAX_EXPERTS} experts", info.name)));
    }
    let slot = |expert: usize| {
        let len = len / count as u64;
        let extent = Extent::plain(info.data_offset + expert as u64 * len, len);
        let stored = stored(path, extent, info.dtype, &shape, change)?;
        let name = if change == Change::StacksExperts { name.replace('#', &expert.to_string()) } else { name.clone() };
        Ok(Slot { name: name.into(), value: Value::Tensor(stored) })
    };
    (0..count).map(slot).collect()
}

fn stored(path: &Arc<Path>, extent: Extent, kind: GgufType, shape: &[usize], change: Change) -> Result<Stored> {
    let dtype = match kind {
        GgufType::F16 => Dtype::F16,
        GgufType::BF16 => Dtype::Bf16,
        GgufType::F64 => Dtype::F64,
        GgufType::I8 => Dtype::I8,
        GgufType::I16 => Dtype::I16,
        GgufType::I32 => Dtype::I32,
        GgufType::I64 => Dtype::I64,
        _ => Dtype::F32,
    };
    let layout = Layout::contiguous(dtype, shape);
    if layout.elements() > MAX_ELEMENTS {
        return Err(Error::refused(path, format!("a tensor, {layout}, has more than 2^32 elements")));
    }
    let (file, own_layout) = (path.clone(), layout.clone());
    let read = move || {
        let mut bytes = extent.read(&file)?;
        if kind.is_quantized() {
            let widened = anamnesis::dequantize_gguf::<F32Out>(&bytes, kind, own_layout.elements());
            bytes = Bytes::Owned(widened.map_err(|cause| Error::damaged(&file, cause))?);
        }
        Ok(change.undo(bytes, &own_layout))
    };
    let mut stored = Stored::computed(path, layout, read);
    let quantised_to = Precision::of_ggml(&kind.to_string().to_lowercase());
    stored.rounded_to = quantised_to.or((change == Change::AddsOne).then_some(OF_A_FORMULA));
    Ok(stored)
}

/// Against a GGUF file, a checkpoint is opened again with all that its conversion takes from `config.json`.
pub fn meet_checkpoint(dumps: &mut Both<Dump>) -> Result<()> {
    for run in Run::BOTH {
        let (converted, other) = (dumps[run].path.clone(), &dumps[run.other()]);
        if !is_gguf(&converted) || is_gguf(&other.path) || super::origin(other) != Some(super::CHECKPOINT) {
            continue;
        }
        let header = Header::read(&converted)?;
        if Family::of(&header).is_none() {
            let advice = "record llama.cpp and Transformers with `probe run`, and compare those dumps";
            let reason =
                format!("probe does not know how a model of the kind {:?} is converted", header.architecture());
            return Err(Error::refused(&converted, format!("{reason}; {advice}")));
        }
        let (checkpoint, mut contents) = (other.path.clone(), plain::named_contents(&other.path)?);
        config::add_to_checkpoint(&checkpoint, &mut contents, &read(&converted)?)?;
        dumps[run.other()].ranks = vec![plain::rank_of(&checkpoint, contents, super::CHECKPOINT)];
    }
    Ok(())
}
