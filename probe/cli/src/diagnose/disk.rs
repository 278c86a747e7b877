//! The folder of a diagnosis, and the room in it.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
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
    let path = std::ffi::CString::new(folder.as_os_str().as_bytes())?;
    let mut found = std::mem::MaybeUninit::<libc::statvfs>::zeroed();
    // SAFETY: the path ends in a zero, and the struct is valid as zeros.
    let (status, found) = unsafe { (libc::statvfs(path.as_ptr(), found.as_mut_ptr()), found.assume_init()) };
    if status != 0 {
        return Err(std::io::Error::last_os_error()).with_context(|| folder.display().to_string());
    }
    Ok(found.f_bavail.saturating_mul(found.f_frsize))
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
