//! `manifest.json`: which process of which run wrote a folder, and how.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{MANIFEST, VERSION, create_private};
use crate::error::{Error, Result};

const FORMAT: &str = "probe-dump";
/// The setting that says what ran past the hooks, in a dump that has gaps for that reason.
pub const BYPASSED: &str = "bypassed by";
/// The setting that says why tensors were lost on a device, and which option would have kept them.
pub const LOST_BECAUSE: &str = "lost because";
/// The setting of a run in which some steps, or all, hold each layer's result and nothing from inside the layers.
pub const LAYERS_ONLY: &str = "layers only";
/// The setting of a replay, which holds the id of the run that it replays.
pub const REPLAY_OF: &str = "replay of";
/// The setting of a run that takes another's tokens in the place of its own, which holds that run's id.
pub const FOLLOWS: &str = "follows";
/// The setting of a run in which a backward pass ran and was not recorded.
pub const BACKWARD_LEFT_OUT: &str = "backward pass";
/// The setting of a run whose compiler was kept from fusing kernels across the recorded values.
pub const FUSIONS_OFF: &str = "fusions off";
/// The setting of a run that left out a pass as a graph's warm-up, although that pass may have been real work.
pub const GUESSED_WARM_UP: &str = "guessed warm-up";
/// How the name begins of a request that a server has sent itself.
pub const WARM_UP_REQUEST: &str = "server-warm-up";
/// The setting of a process that knows no rank and was started by another, as the workers of a pool are.
pub const WORKER: &str = "worker";
/// The settings that list what the recorder patched in the program's libraries, and what it looked for in vain.
pub const HOOKED: &str = "hooked";
pub const NOT_HOOKED: &str = "not hooked";
/// The setting that says which state of the model the ledger does not cover.
pub const NOT_IN_LEDGER: &str = "not in the ledger";
/// The setting of a run that was compared while it ran, which says how that went for the steps that it did not keep.
pub const SCREENED: &str = "compared while it ran";
/// The setting of such a run that has diverged: the first and the last step that hold more than their tokens.
pub const KEPT_STEPS: &str = "kept steps";
const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    #[default]
    Tensor,
    Statistics,
}

/// Which rows of a long prompt are kept whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rows {
    #[default]
    All,
    Some,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// Shared by the ranks of one run that share a folder.
    pub run: String,
    /// The same for processes under one kernel, and empty if that is not known.
    pub machine: String,
    pub rank: u32,
    pub world_size: u32,
    pub pid: u32,
    pub task: Task,
    pub rows: Rows,
    pub level: String,
    /// Inclusive ranges of the steps and ranks that were asked for; empty for all.
    pub steps: Vec<(u64, u64)>,
    pub ranks: Vec<(u64, u64)>,
    /// Patterns of the modules that were asked for; empty for all.
    pub modules: Vec<String>,
    /// A flight recorder holds this many steps, and writes them only when something fails.
    pub keep_last: Option<usize>,
    /// Each alarm was said on standard error, and each request's text was judged as it came.
    pub watch: bool,
    pub command: Vec<String>,
    /// Versions, devices and what else bears on numerics.
    pub settings: BTreeMap<String, String>,
}

/// Whether a filter of inclusive ranges lets a number through.
pub fn selects(ranges: &[(u64, u64)], number: u64) -> bool {
    ranges.is_empty() || ranges.iter().any(|&(first, last)| (first..=last).contains(&number))
}

#[derive(Serialize)]
struct Versioned<'a> {
    format: &'a str,
    version: u32,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

impl Manifest {
    /// Whether some of the modules that ran were left out on purpose.
    pub fn leaves_modules_out(&self) -> bool {
        !self.modules.is_empty() || self.settings.contains_key(LAYERS_ONLY)
    }

    /// Nodes with their own disks each make up a run id, and their ranks may be copied into one folder later.
    pub fn belongs_with(&self, other: &Self) -> bool {
        let is_spread = self.machine != other.machine && self.world_size == other.world_size && self.world_size > 1;
        self.rank != other.rank && (self.run == other.run || is_spread)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        // Renamed into place, so that a reader never meets half a manifest.
        let draft = folder.join("manifest.part");
        let versioned = Versioned { format: FORMAT, version: VERSION, manifest: self };
        let text = serde_json::to_vec_pretty(&versioned).map_err(|cause| Error::io(&draft)(cause.into()))?;
        create_private(&draft)?.write_all(&text).map_err(Error::io(&draft))?;
        fs::rename(&draft, folder.join(MANIFEST)).map_err(Error::io(&draft))
    }

    /// Returns the manifest, and the version of the format that the folder is written in.
    pub fn read(folder: &Path) -> Result<(Self, u64)> {
        let path = folder.join(MANIFEST);
        let mut text = Vec::new();
        File::open(&path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut text)).map_err(Error::io(&path))?;
        let json: serde_json::Value = serde_json::from_slice(&text).map_err(|cause| Error::damaged(&path, cause))?;
        if json["format"] != FORMAT {
            return Err(Error::foreign(&path, format!("its \"format\" is not \"{FORMAT}\"")));
        }
        match json["version"].as_u64() {
            Some(found) if found > u64::from(VERSION) => Err(Error::Newer { path, found, known: VERSION }),
            Some(version @ 1..) => {
                Ok((serde_json::from_value(json).map_err(|cause| Error::damaged(&path, cause))?, version))
            }
            _ => Err(Error::damaged(&path, "it has no valid \"version\"")),
        }
    }
}
