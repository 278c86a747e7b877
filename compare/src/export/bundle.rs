//! Tensors in one safetensors file.

use std::path::Path;
use std::{fs, io};

use probe_core::dtype::Dtype;
use probe_core::dump::Dump;
use probe_core::error::Error as DumpError;

use super::{Exported, Item, items, new_file};
use crate::Result;
use crate::base::select::Selection;

/// Types that safetensors lacks become uint8, with one more axis for the bytes of an element.
pub fn safetensors(dump: &Dump, selection: &Selection, out: &Path) -> Result<Exported> {
    let (items, exported) = items(dump, selection)?;
    write(&items, out)?;
    Ok(Exported { converted: items.iter().filter(|item| !item.view.layout().dtype.is_numeric()).count(), ..exported })
}

pub(super) fn write(items: &[Item<'_>], out: &Path) -> Result<()> {
    use safetensors::Dtype as Stored;
    let payloads = items.iter().map(Item::bytes).collect::<Result<Vec<_>>>()?;
    let failure = |cause: safetensors::SafeTensorError| DumpError::io(out)(io::Error::other(cause.to_string()));
    let mut views = Vec::new();
    for (item, bytes) in items.iter().zip(&payloads) {
        let mut shape = item.view.layout().shape.to_vec();
        let dtype = match &item.view.layout().dtype {
            Dtype::F64 => Stored::F64,
            Dtype::F32 => Stored::F32,
            Dtype::F16 => Stored::F16,
            Dtype::Bf16 => Stored::BF16,
            Dtype::F8E4m3 => Stored::F8_E4M3,
            Dtype::F8E5m2 => Stored::F8_E5M2,
            Dtype::I64 => Stored::I64,
            Dtype::I32 => Stored::I32,
            Dtype::I16 => Stored::I16,
            Dtype::I8 => Stored::I8,
            Dtype::U64 => Stored::U64,
            Dtype::U32 => Stored::U32,
            Dtype::U16 => Stored::U16,
            Dtype::U8 => Stored::U8,
            Dtype::Bool => Stored::BOOL,
            Dtype::Other { size, .. } => {
                shape.push(usize::from(*size));
                Stored::U8
            }
        };
        views.push((&item.name, safetensors::tensor::TensorView::new(dtype, shape, bytes).map_err(failure)?));
    }
    new_file(out)?;
    safetensors::serialize_to_file(views, None, out).map_err(failure).inspect_err(|_| _ = fs::remove_file(out))?;
    Ok(())
}
