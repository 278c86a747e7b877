//! The folder of a diagnosis, and the room in it.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use probe_core::dump::{Dump, Ending};
use probe_core::recorder::QUOTA_IS_WRITTEN;

/// `wanted`, `wanted-2`, `wanted-3` and so on.
pub fn numbered(wanted: &Path) -> impl Iterator<Item = PathBuf> {
    let wanted: PathBuf = wanted.components().collect();
    (1..).map(move |number| match number {
        1 => wanted.clone(),
        _ => PathBuf::from_iter([[wanted.as_os_str(), format!("-{number}").as_ref()].join("".as_ref())]),
    })
}

/// A folder that holds anything is left alone, and one beside it is made.
pub fn new_folder(wanted: &Path) -> Result<PathBuf> {
    let is_free = |path: &PathBuf| match fs::read_dir(path) {
        Ok(mut entries) => entries.next().is_none(),
        Err(cause) => cause.kind() != ErrorKind::NotADirectory || !path.exists(),
    };
    let folder = numbered(wanted).find(is_free).unwrap_or_default();
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_context(|| folder.display().to_string())?;
    Ok(folder)
}

pub fn free_bytes(folder: &Path) -> Result<u64> {
    probe_core::disk::free_bytes(folder).with_context(|| folder.display().to_string())
}

/// Of a file, or of all in a folder.
pub fn size_of(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => {
            fs::read_dir(path).into_iter().flatten().flatten().map(|it| size_of(&it.path())).sum()
        }
        found => found.map_or(0, |found| found.len()),
    }
}

pub fn has_overflowed(dump: &Path) -> bool {
    let is_of_the_quota =
        |ending: &Ending| matches!(ending, Ending::Failed(why) if why.to_string().contains(QUOTA_IS_WRITTEN));
    Dump::open(dump).is_ok_and(|dump| dump.ranks.iter().any(|rank| is_of_the_quota(&rank.ending)))
}

/// Only for a dump that this diagnosis has made.
pub fn remove(dump: &Path) {
    // What stays only takes room.
    let _ = fs::remove_dir_all(dump);
}
