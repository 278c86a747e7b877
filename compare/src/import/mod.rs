//! Opens any dump or tensor file. Every format is read into the same model as our own.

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

pub use msprobe::row_name;

/// The setting that names the tool or the kind of file that a dump came from.
pub const ORIGIN: &str = "dump format";

pub const CHECKPOINT: &str = "checkpoint";
pub const LOOSE_FILES: &str = "tensor files";

pub fn origin(dump: &Dump) -> Option<&str> {
    dump.ranks[0].manifest.settings.get(ORIGIN).map(String::as_str)
}

type Reader = fn(&Path) -> Result<Option<Vec<Rank>>>;

pub fn open(path: &Path) -> Result<Dump> {
    let reason = match Dump::open(path) {
        Err(Error::Foreign { path: at, reason }) if at == path => reason,
        ours => return ours,
    };
    // A folder of several of our runs also holds no rank, and is not to be read as loose files.
    if reason.contains("did you mean") {
        return Err(Error::foreign(path, reason));
    }
    for reader in [msprobe::open as Reader, atb::open, sglang::open, plain::open] {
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
