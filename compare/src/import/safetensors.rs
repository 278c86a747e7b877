//! `.safetensors` files.

use std::path::Path;

use probe_core::dtype::Dtype;
use probe_core::error::{Error, Result};
use probe_core::value::{Layout, Slot, Value};
use safetensors::tensor::Metadata;

use super::payloads::{Contents, Extent, Stored};
use super::torch::dtype_named;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn read(path: &Path) -> Result<Contents> {
    let len = Extent::plain(0, 8).read(path)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    if len > MAX_HEADER_BYTES {
        return Err(Error::damaged(path, format!("it claims a header of {len} bytes")));
    }
    let metadata: Metadata =
        serde_json::from_slice(&Extent::plain(8, len).read(path)?).map_err(|cause| Error::damaged(path, cause))?;
    let shared = path.into();
    let slot = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let (start, end) = info.data_offsets;
        let extent = Extent::plain((8 + len).saturating_add(start as u64), end.saturating_sub(start) as u64);
        let layout = match dtype_of(&format!("{:?}", info.dtype)) {
            Some(dtype) => Layout::contiguous(dtype, &info.shape),
            None => Layout::contiguous(Dtype::named(&format!("{:?} bytes", info.dtype), 1), &[extent.len as usize]),
        };
        Ok(Slot { name: name.into(), value: Value::Tensor(Stored::new(&shared, extent, 0, layout)?) })
    };
    metadata.tensors().into_iter().map(slot).collect()
}

fn dtype_of(code: &str) -> Option<Dtype> {
    dtype_named(&match (code, code.split_at_checked(1)?) {
        ("BOOL", _) => "bool".into(),
        ("BF16", _) => "bfloat16".into(),
        ("F8_E4M3", _) => "float8_e4m3fn".into(),
        ("F8_E5M2", _) => "float8_e5m2".into(),
        (_, ("F", bits @ ("16" | "32" | "64"))) => format!("float{bits}"),
        (_, ("I", bits)) => format!("int{bits}"),
        (_, ("U", bits)) => format!("uint{bits}"),
        (_, ("C", bits)) => format!("complex{bits}"),
        _ => return None,
    })
}
