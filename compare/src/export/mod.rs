//! Writes tensors out as .npy or safetensors, and a dump as its summaries. Nothing is ever overwritten.

mod bundle;
mod numpy;
mod reproducer;
mod summaries;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use probe_core::dump::{Bytes, Dump};
use probe_core::error::Error as DumpError;
use probe_core::value::Content;

pub use bundle::safetensors;
pub use numpy::{for_numpy, npy};
pub use reproducer::reproducer;
pub use summaries::summaries;

use crate::align::View;
use crate::base::select::Selection;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default)]
pub struct Exported {
    pub tensors: usize,
    /// Selected, but their elements are not in the dump.
    pub without_elements: usize,
    /// Stored as another type, since the format lacks theirs.
    pub converted: usize,
}

struct Item<'a> {
    name: String,
    view: View<'a>,
}

impl Item<'_> {
    fn bytes(&self) -> Result<Bytes<'_>> {
        Ok(self.view.elements()?.unwrap_or_default())
    }
}

fn items<'a>(dump: &'a Dump, selection: &Selection) -> Result<(Vec<Item<'a>>, Exported)> {
    let (mut items, mut without_elements) = (Vec::new(), 0);
    selection.visit(dump, |rank, step, picked| {
        let Some(rank) = dump.rank(rank.number()) else { return Ok(true) };
        for picked in picked {
            let call = &step.calls[picked.call];
            let repeat = if picked.repeat > 0 { format!("#{}", picked.repeat) } else { String::new() };
            for (slot, tensor) in call.all_slots().filter_map(|slot| Some((&slot.name, slot.value.tensor()?))) {
                let name = format!("step{}.rank{}.{}{repeat}.{slot}", step.number, rank.number(), call.site.label());
                match tensor.content {
                    Content::Elements(_) => items.push(Item { name, view: View::recorded_copy(rank, tensor) }),
                    _ => without_elements += 1,
                }
            }
        }
        Ok(true)
    })?;
    if items.is_empty() {
        let why = if without_elements > 0 {
            "only summaries or some rows; record with `--task tensor --rows all`"
        } else {
            "no tensor"
        };
        return Err(Error::Request(format!("{}: what was selected holds {why}", dump.path.display())));
    }
    let exported = Exported { tensors: items.len(), without_elements, converted: 0 };
    Ok((items, exported))
}

fn refusal(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| match cause.kind() {
        ErrorKind::AlreadyExists => Error::Request(format!("{}: it exists already; choose a new name", path.display())),
        _ => DumpError::io(path)(cause).into(),
    }
}

fn new_file(path: &Path) -> Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path).map_err(refusal(path))
}

/// Makes a folder for `fill`, and takes it away again if that fails, so that half an export cannot pass for a whole.
fn in_new_folder<T>(folder: &Path, fill: impl FnOnce() -> Result<T>) -> Result<T> {
    let was_empty = fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none());
    if !was_empty {
        DirBuilder::new().mode(0o700).create(folder).map_err(refusal(folder))?;
    }
    fill().inspect_err(|_| {
        let _ = fs::remove_dir_all(folder).and_then(|()| if was_empty { fs::create_dir(folder) } else { Ok(()) });
    })
}
