//! Opens any dump or tensor file. Every format is read into the same model as our own.

pub(crate) mod allocators;
mod atb;
mod atb_statistics;
mod files;
mod gguf;
pub mod hub;
mod memory;
mod msprobe;
mod numpy;
mod payloads;
mod pickle;
mod pickled_arrays;
mod plain;
mod renames;
mod safetensors;
mod sglang;
pub mod tokenizer;
mod torch;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use probe_core::dump::{Dump, Ending, Rank, Source};
use probe_core::error::{Error, Result};
use probe_core::format::folder::RUN_FILE;
use probe_core::format::manifest::Manifest;
use probe_core::value::Tensor;

use crate::base::precision::Precision;
pub(crate) use gguf::meet_checkpoint;
pub(crate) use msprobe::row_name;
pub use msprobe::spellings;
pub use renames::Renames;

/// The setting that names the tool or the kind of file that a dump came from.
pub const ORIGIN: &str = "dump format";

pub const CHECKPOINT: &str = "checkpoint";
pub const LOOSE_FILES: &str = "tensor files";
/// The slot that a checkpoint's tensors are listed under.
pub(crate) const CHECKPOINT_SLOT: &str = "weight";

/// What msprobe writes in a mapping file for a row that has no partner.
pub(crate) const NO_ROW: &str = "N/A";

pub fn origin(dump: &Dump) -> Option<&str> {
    dump.ranks[0].manifest.settings.get(ORIGIN).map(String::as_str)
}

/// Gives `None` for a path that is not of its format.
type Reader = fn(&Path) -> Result<Option<Vec<Rank>>>;

/// They are tried in this order. Loose files come after all of them, since other formats hold such files too.
const READERS: &[Reader] = &[msprobe::open, atb::open, sglang::open];

fn open_with(path: &Path, readers: &[Reader]) -> Result<Option<Dump>> {
    for reader in readers {
        if let Some(mut ranks) = reader(path)?.filter(|ranks| !ranks.is_empty()) {
            ranks.sort_by_key(Rank::number);
            return Ok(Some(Dump { path: path.to_owned(), ranks }));
        }
    }
    Ok(None)
}

/// A folder that holds one run is that run, unless it has tensor files of its own.
fn open_the_run_inside(folder: &Path) -> Result<Option<Dump>> {
    let inside = files::entries(folder)?;
    if inside.iter().any(|entry| plain::is_tensor_file(entry)) {
        return Ok(None);
    }
    let mut runs = Vec::new();
    for entry in inside.iter().filter(|entry| entry.is_dir()) {
        let is_ours = entry.join(RUN_FILE).is_file();
        runs.extend(if is_ours { Some(Dump::open(entry)?) } else { open_with(entry, READERS)? });
        if let [first, _] = &runs[..] {
            return Err(Error::FolderOfRuns { path: folder.to_owned(), first: first.path.clone() });
        }
    }
    Ok(runs.pop())
}

pub fn open(path: &Path) -> Result<Dump> {
    let reason = match Dump::open(path) {
        Err(Error::Foreign { path: at, reason }) if at == path => reason,
        Err(error @ Error::FolderOfRuns { .. }) => return open_the_run_inside(path)?.ok_or(error),
        ours => return ours,
    };
    if let Some(dump) = open_with(path, READERS)? {
        return Ok(dump);
    }
    if let Some(dump) = open_the_run_inside(path)? {
        return Ok(dump);
    }
    let others = "nor is it a dump of msprobe, ATB or SGLang, or .npy, .npz, .pt, .safetensors or .gguf files";
    open_with(path, &[plain::open])?.ok_or_else(|| Error::foreign(path, format!("{reason}; {others}")))
}

fn new_rank(origin: &str, folder: PathBuf, number: u32, steps: Vec<u64>, source: Arc<dyn Source>) -> Rank {
    let settings = [(ORIGIN.to_owned(), origin.to_owned())].into();
    let manifest = Manifest { rank: number, level: "debug".into(), settings, ..Manifest::default() };
    Rank {
        folder,
        manifest,
        steps,
        weights: vec![],
        tables: vec![],
        updates: Vec::new(),
        watch: Default::default(),
        class_roles: Default::default(),
        mesh: None,
        gaps: vec![],
        ending: Ending::Closed,
        source,
    }
}

/// For a tensor whose elements were worked out from what its file holds.
pub(crate) fn rounded_to(tensor: &Tensor) -> Option<Precision> {
    tensor.reported.as_ref()?.rounded_to.as_ref()?.as_str().parse().ok()
}
