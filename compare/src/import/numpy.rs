//! `.npy` and `.npz` files.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use npyz::{DType, NpyHeader, Order};
use probe_core::dtype::Dtype;
use probe_core::error::{Error, Result};
use probe_core::value::{Layout, Slot, Value};

use super::files::read_or_map;
use super::payloads::{Contents, Extent, Stored};
use super::torch::{dtype_named, members};

/// NumPy itself refuses headers over 10,000 bytes.
const MAX_HEADER_BYTES: usize = 10_000;
/// A plain array's header has one pair of braces and one of parentheses. The parser is slow on nested ones.
const MAX_BRACKETS: usize = 4;

pub fn read_npy(path: &Path) -> Result<Contents> {
    let len = path.metadata().map_err(Error::io(path))?.len();
    Ok(vec![Slot { name: Default::default(), value: array(&path.into(), Extent::plain(0, len))? }])
}

pub fn read_npz(path: &Path) -> Result<Contents> {
    let shared = path.into();
    let slot = |(name, extent): (String, Extent)| {
        Ok(Slot { name: name.trim_end_matches(".npy").into(), value: array(&shared, extent)? })
    };
    members(path, &read_or_map(path)?)?.into_iter().map(slot).collect()
}

fn array(path: &Arc<Path>, extent: Extent) -> Result<Value<Stored>> {
    let mut head = Vec::new();
    let read = extent.reader(path)?.take(MAX_HEADER_BYTES as u64).read_to_end(&mut head);
    read.map_err(|cause| Error::damaged(path, cause))?;
    let end = match head[..] {
        [0x93, _, _, _, _, _, 1, _, low, high, ..] => 10 + usize::from(u16::from_le_bytes([low, high])),
        [0x93, _, _, _, _, _, _, _, a, b, c, d, ..] => 12 + u32::from_le_bytes([a, b, c, d]) as usize,
        _ => return Err(Error::damaged(path, "it does not start as a .npy file does")),
    };
    let too_long = || Error::damaged(path, format!("its header is cut short, or over {MAX_HEADER_BYTES} bytes"));
    let head = head.get(..end).ok_or_else(too_long)?;
    let parsed = |digits: &[u8]| str::from_utf8(digits).ok().and_then(|text| text.parse::<u64>().ok());
    let numbers = head[10..].split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
    if numbers.map(parsed).try_fold(1u64, |product, number| product.checked_mul(number?.max(1))).is_none() {
        return Err(Error::damaged(path, "its shape has more elements than any file could hold"));
    }
    if head[10..].iter().filter(|byte| b"([{".contains(byte)).count() > MAX_BRACKETS {
        return Err(Error::refused(path, "it holds records, and only plain arrays are read"));
    }
    let header = NpyHeader::from_reader(head).map_err(|cause| Error::damaged(path, cause))?;
    let code = if let DType::Plain(code) = header.dtype() { code.to_string() } else { String::new() };
    let Some(dtype) = dtype_of(&code) else {
        return match code.as_bytes() {
            [_, b'U' | b'S', ..] => Ok(Value::Opaque("array of text".into())),
            [_, b'O', ..] => Err(Error::refused(path, "it holds pickled objects, and probe runs no code from a file")),
            _ => Err(Error::refused(path, format!("its dtype {code:?} is not a little-endian number"))),
        };
    };
    let mut shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let mut layout = Layout::contiguous(dtype.clone(), &shape);
    if header.order() == Order::Fortran {
        shape.reverse();
        layout.strides = Layout::contiguous(dtype, &shape).strides.into_iter().rev().collect();
    }
    Stored::new(path, extent, end, layout).map(Value::Tensor)
}

/// ml_dtypes and MindSpore save bfloat16 as two untyped bytes. Which fp8 one such byte is, the file does not say.
pub fn dtype_of(code: &str) -> Option<Dtype> {
    let (kind, size) = code.strip_prefix(['<', '|'])?.split_at_checked(1)?;
    let size: u8 = size.parse().ok()?;
    let family = match (kind, size) {
        ("b", 1) => return Some(Dtype::Bool),
        ("V", 2) => return Some(Dtype::Bf16),
        ("V" | "f", 1) => return Some(Dtype::named("void8", 1)),
        ("f", _) => "float",
        ("i", _) => "int",
        ("u", _) => "uint",
        ("c", _) => "complex",
        _ => return None,
    };
    dtype_named(&format!("{family}{}", 8 * u32::from(size)))
}
