//! A dump as readers see it: ranks, their steps, and the calls in each step.

mod bytes;
mod log;
mod rows;
mod segments;
mod statements;
mod step;
mod unverified;
mod updates;
mod version1;

use std::any::Any;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use bytes::{Bytes, read_at};
pub use rows::StoredRows;
pub use segments::open_regular;
pub use step::{Call, Phase, Side, Step};
pub use unverified::Unverified;
pub use updates::WeightUpdate;

pub use crate::format::stated::{Access, Axis, Coordinate, Edge, Mesh, State, Stated, StatedAxes, StatedRole};

use crate::channels::ChannelSketch;
use crate::error::{Error, Result};
use crate::format::MANIFEST;
use crate::format::alarm::{Alarm, Tally};
use crate::format::breadcrumb::Trail;
use crate::format::manifest::{Manifest, selects};
use crate::format::record::{Gap, Table, Weight};
use crate::summary::{self, Sketch};
use crate::value::{Blob, Content, Name, Slot, Tensor};
use crate::watch::note::Note;

/// Where a rank's steps and payloads come from. Steps are read on demand, so a dump may be larger than memory.
pub trait Source: Any + Send + Sync {
    fn step(&self, number: u64) -> Result<Step>;
    /// Bytes that have passed their checksum.
    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>>;
    /// The same for a reader that will go through all of them, and verifies them afterwards.
    fn unverified_bytes(&self, blob: &Blob) -> Result<Unverified<'_>> {
        self.bytes(blob).map(Unverified::passed)
    }
    /// Files that have turned out, in the steps read so far, to be missing or cut short.
    fn short_files(&self) -> Vec<PathBuf>;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Closed,
    /// The recorder gave up, and said why.
    Failed(Name),
    /// Killed, cut short or still being written. The trails are the calls that were running.
    Torn(Vec<Trail>),
}

/// What the watch found while the engine ran.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watch {
    pub alarms: Vec<Alarm>,
    pub tally: Tally,
}

/// What one process recorded.
#[derive(Clone)]
pub struct Rank {
    pub folder: PathBuf,
    pub manifest: Manifest,
    /// In ascending order.
    pub steps: Vec<u64>,
    /// As they were first read.
    pub weights: Vec<Weight>,
    /// In ascending order of their steps.
    pub updates: Vec<WeightUpdate>,
    pub watch: Watch,
    pub tables: Vec<Table>,
    /// The roles that the recorder states for every call of a class, by the name of the class.
    pub class_roles: BTreeMap<Name, StatedRole>,
    pub mesh: Option<Mesh>,
    pub gaps: Vec<Gap>,
    pub ending: Ending,
    pub source: Arc<dyn Source>,
}

impl Rank {
    pub fn number(&self) -> u32 {
        self.manifest.rank
    }

    /// Whether the run that writes this folder is still going.
    pub fn is_being_written(&self) -> bool {
        self.folder.parent().is_some_and(crate::format::folder::is_in_use)
    }

    /// A handle on its payloads that is cheap to make. It lists no weights or tables, and only its last step.
    pub fn without_weights(&self) -> Self {
        Self {
            folder: self.folder.clone(),
            manifest: self.manifest.clone(),
            steps: self.steps.last().copied().into_iter().collect(),
            weights: Vec::new(),
            updates: Vec::new(),
            watch: Watch::default(),
            tables: Vec::new(),
            class_roles: self.class_roles.clone(),
            mesh: self.mesh,
            gaps: self.gaps.clone(),
            ending: self.ending.clone(),
            source: self.source.clone(),
        }
    }

    /// The rows of its largest embedding, or 0.
    pub fn vocabulary(&self) -> u64 {
        self.tables.iter().map(|table| table.rows).max().unwrap_or(0)
    }

    /// The role that is stated for the call itself, or else for its class.
    pub fn stated_role(&self, call: &Call) -> Option<StatedRole> {
        let own = call.stated.as_ref().and_then(|stated| stated.role);
        own.or_else(|| self.class_roles.get(&call.site.class).copied())
    }

    pub fn has_step(&self, number: u64) -> bool {
        self.steps.binary_search(&number).is_ok()
    }

    pub fn step(&self, number: u64) -> Result<Step> {
        self.source.step(number)
    }

    pub fn dropped_records(&self) -> u64 {
        self.gaps.iter().fold(0, |sum, gap| sum.saturating_add(gap.records))
    }

    /// Dropped records and lost weights. The other gaps show in the steps.
    pub fn gaps_outside_steps(&self) -> u64 {
        self.dropped_records().saturating_add(self.weights.iter().filter(|weight| weight.tensor.gap).count() as u64)
    }

    /// Whether calls may be missing from the end of this step.
    pub fn is_cut_short(&self, step: u64) -> bool {
        self.gaps.iter().any(|gap| (gap.first_step..=gap.last_step).contains(&step))
            || (self.ending != Ending::Closed && self.steps.last().is_none_or(|&last| step >= last))
    }

    /// The row-major elements, if they were kept.
    pub fn elements(&self, tensor: &Tensor) -> Result<Option<Bytes<'_>>> {
        match &tensor.content {
            Content::Elements(blob) => self.source.bytes(blob).map(Some),
            _ => Ok(None),
        }
    }

    /// One row along the last dimension, if it was kept whole.
    pub fn decoded_row(&self, tensor: &Tensor, row: usize) -> Result<Option<Vec<f64>>> {
        Ok(StoredRows::read(&*self.source, tensor)?.and_then(|rows| rows.decoded_row(row)))
    }

    /// Shows `reader` one of a step's notes.
    pub fn read_note<T>(&self, note: &Call, reader: impl FnOnce(&Note<'_>) -> T) -> Result<T> {
        let load = |slot: &Slot| slot.value.tensor().map_or(Ok(None), |tensor| self.elements(tensor));
        let loaded = note.outputs.iter().map(load).collect::<Result<Vec<_>>>()?;
        let slots = note.outputs.iter().zip(&loaded).filter_map(|(slot, bytes)| {
            let value = slot.value.as_ref().try_map(|it| bytes.as_deref().map(|bytes| (&it.layout, bytes)).ok_or(()));
            Some((&slot.name, value.ok()?))
        });
        Ok(reader(&Note { name: &note.site.name, slots: slots.collect() }))
    }

    /// A sketch of at most `max_groups` groups, unless it was stored folded into more.
    pub fn sketch(&self, tensor: &Tensor, max_groups: usize) -> Result<Option<Sketch>> {
        Ok(match &tensor.content {
            Content::Sketch { groups, blob } => {
                let of_rows = &self.source.bytes(blob)?[..Sketch::bytes_for(&tensor.layout, *groups)];
                Some(Sketch::from_bytes(&tensor.layout, of_rows).folded(&tensor.layout, max_groups))
            }
            Content::Elements(blob) if tensor.layout.dtype.is_numeric() => {
                Some(summary::summarize(&tensor.layout, &self.source.bytes(blob)?, max_groups).sketch)
            }
            _ => None,
        })
    }

    /// What follows the sketch of the pixels, in a tensor [as it was sketched](Tensor::as_sketched). It may be empty.
    pub fn channel_sketch(&self, tensor: &Tensor) -> Result<ChannelSketch> {
        let Content::Sketch { groups, blob } = &tensor.content else { return Ok(ChannelSketch::default()) };
        Ok(ChannelSketch::from_bytes(&self.source.bytes(blob)?[Sketch::bytes_for(&tensor.layout, *groups)..]))
    }
}

#[derive(Clone)]
pub struct Dump {
    pub path: PathBuf,
    /// In ascending order, and never empty.
    pub ranks: Vec<Rank>,
}

impl Dump {
    /// Opens a run's folder, or the folder of one of its ranks.
    pub fn open(path: &Path) -> Result<Self> {
        let dump = Self::open_even_if_empty(path)?;
        let is_bare = |rank: &Rank| rank.steps.is_empty() && rank.gaps.is_empty() && rank.ending == Ending::Closed;
        // A flight recorder that wrote nothing has good news.
        if dump.ranks.iter().all(|rank| is_bare(rank) && rank.manifest.keep_last.is_none()) {
            let reason = "no call was recorded; check the step and module filters, and that the model ran".into();
            return Err(Error::Empty { path: path.to_owned(), reason });
        }
        Ok(dump)
    }

    /// A run that has recorded no step still tells its settings and its weights.
    pub fn open_even_if_empty(path: &Path) -> Result<Self> {
        let mut ranks = rank_folders(path)?.iter().map(|folder| log::open(folder)).collect::<Result<Vec<_>>>()?;
        ranks.sort_by_key(Rank::number);
        for pair in ranks.windows(2) {
            let (a, b) = (pair[0].folder.display(), pair[1].folder.display());
            if !pair[0].manifest.belongs_with(&pair[1].manifest) {
                let reason = format!("{a} and {b} do not belong together; name one of them");
                return Err(Error::MixedRuns { path: path.to_owned(), reason });
            }
        }
        Ok(Self { path: path.to_owned(), ranks })
    }

    pub fn rank(&self, number: u32) -> Option<&Rank> {
        self.ranks.iter().find(|rank| rank.number() == number)
    }

    pub fn is_same_run(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.ranks[0].manifest, &other.ranks[0].manifest);
        !ours.run.is_empty() && (&ours.run, ours.rank) == (&theirs.run, theirs.rank)
    }

    /// Ranks that were asked to record and are not here.
    pub fn missing_ranks(&self) -> Vec<u32> {
        const MOST_RANKS: u32 = 1 << 16;
        let Manifest { world_size, ranks, .. } = &self.ranks[0].manifest;
        if self.ranks[0].folder == self.path {
            return Vec::new();
        }
        let asked = (0..(*world_size).min(MOST_RANKS)).filter(|&rank| selects(ranks, rank.into()));
        asked.filter(|&rank| self.rank(rank).is_none()).collect()
    }
}

fn rank_folders(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.try_exists().map_err(Error::io(path))? {
        return Err(Error::Missing { path: path.to_owned() });
    }
    if !path.is_dir() {
        return Err(Error::foreign(path, "it is a file, and a dump is a folder"));
    }
    if path.join(MANIFEST).is_file() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(Error::io(path))?;
    entries.sort();
    if entries.is_empty() {
        return Err(Error::Empty { path: path.to_owned(), reason: "the folder holds nothing".into() });
    }
    let is_rank = |entry: &PathBuf| {
        let number = entry.file_name().and_then(|name| name.to_str()?.strip_prefix("rank")?.parse::<u32>().ok());
        number.is_some() && entry.is_dir()
    };
    let mut folders = Vec::new();
    for folder in entries.iter().filter(|entry| is_rank(entry)) {
        let manifest = folder.join(MANIFEST);
        if manifest.try_exists().map_err(Error::io(&manifest))? {
            folders.push(folder.clone());
        } else if fs::metadata(folder.join(crate::format::INDEX)).is_ok_and(|index| index.len() > 0) {
            return Err(Error::damaged(&manifest, "it is missing"));
        }
    }
    if folders.is_empty() {
        return Err(match entries.into_iter().find(|entry| entry.join("run.json").is_file()) {
            Some(first) => Error::FolderOfRuns { path: path.to_owned(), first },
            None => Error::foreign(path, format!("it has no rank<N>/{MANIFEST}")),
        });
    }
    Ok(folders)
}
