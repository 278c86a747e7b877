//! Opens any dump or tensor file. Every format is read into the same model as our own.

pub(crate) mod allocators;
mod atb;
mod files;
mod msprobe;
mod numpy;
mod payloads;
mod pickle;
mod plain;
mod safetensors;
mod sglang;
mod torch;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use probe_core::dump::{Dump, Ending, Rank, Source};
use probe_core::error::{Error, Result};
use probe_core::format::manifest::Manifest;

pub(crate) use msprobe::row_name;
pub use msprobe::spellings;

/// The setting that names the tool or the kind of file that a dump came from.
pub const ORIGIN: &str = "dump format";

pub const CHECKPOINT: &str = "checkpoint";
pub const LOOSE_FILES: &str = "tensor files";
/// The slot that a checkpoint's tensors are listed under.
pub(crate) const CHECKPOINT_SLOT: &str = "weight";

pub fn origin(dump: &Dump) -> Option<&str> {
    dump.ranks[0].manifest.settings.get(ORIGIN).map(String::as_str)
}

/// Gives `None` for a path that is not of its format.
type Reader = fn(&Path) -> Result<Option<Vec<Rank>>>;

/// They are tried in this order. Loose files come last, since other formats hold such files too.
const READERS: &[Reader] = &[msprobe::open, atb::open, sglang::open, plain::open];

pub fn open(path: &Path) -> Result<Dump> {
    let reason = match Dump::open(path) {
        Err(Error::Foreign { path: at, reason }) if at == path => reason,
        ours => return ours,
    };
    for reader in READERS {
        if let Some(mut ranks) = reader(path)?.filter(|ranks| !ranks.is_empty()) {
            ranks.sort_by_key(Rank::number);
            return Ok(Dump { path: path.to_owned(), ranks });
        }
    }
    let others = "nor is it a dump of msprobe, ATB or SGLang, or .npy, .npz, .pt or .safetensors files";
    Err(Error::foreign(path, format!("{reason}; {others}")))
}

fn new_rank(origin: &str, folder: PathBuf, number: u32, steps: Vec<u64>, source: Arc<dyn Source>) -> Rank {
    let settings = [(ORIGIN.to_owned(), origin.to_owned())].into();
    let manifest = Manifest { rank: number, level: "debug".into(), settings, ..Manifest::default() };
    Rank { folder, manifest, steps, weights: vec![], tables: vec![], gaps: vec![], ending: Ending::Closed, source }
}
