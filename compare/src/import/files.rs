//! Finding the files of a foreign dump.

use std::fs;
use std::path::{Path, PathBuf};

use probe_core::dump::{Bytes, open_regular, read_at};
use probe_core::error::{Error, Result};

use super::memory::Claim;

pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn extension_of(path: &Path) -> &str {
    path.extension().and_then(|extension| extension.to_str()).unwrap_or_default()
}

/// The N of `<prefix>N`.
pub fn number_after<N: std::str::FromStr>(prefix: &str, name: &str) -> Option<N> {
    name.strip_prefix(prefix).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

/// Sorts `layers.2` before `layers.10`.
pub fn natural_key(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run.to_vec())).collect()
}

/// In natural order. What is not a folder has none.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(Error::io(folder))?;
    entries.sort_by_cached_key(|path| natural_key(name_of(path)));
    Ok(entries)
}

/// A file that a dump names, or `None` if it is not there. A name or link that leads out of the dump is refused.
pub fn inside(root: &Path, folder: &Path, name: &str) -> Result<Option<PathBuf>> {
    let path = folder.join(name);
    if Path::new(name).file_name() == Some(name.as_ref()) {
        match fs::symlink_metadata(&path) {
            Err(_) => return Ok(None),
            Ok(metadata) if !metadata.is_symlink() => return Ok(Some(path)),
            Ok(_) => {}
        }
    }
    match (path.canonicalize(), root.canonicalize()) {
        (Ok(path), Ok(root)) if path.starts_with(&root) => Ok(Some(path)),
        _ => Err(Error::refused(folder, format!("it names the tensor file {name:?}, which is not inside the dump"))),
    }
}

pub fn read_or_map(path: &Path) -> Result<Bytes<'static>> {
    let file = open_regular(path)?;
    Bytes::of_finished(&file, path, 0, file.metadata().map_err(Error::io(path))?.len() as usize)
}

pub fn read_whole(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let file = open_regular(path)?;
    let len = file.metadata().map_err(Error::io(path))?.len();
    if len > limit {
        return Err(Error::refused(path, format!("it has {len} bytes, and the limit for such a file is {limit}")));
    }
    let _claim = Claim::new(path, len)?;
    read_at(&file, path, 0, len as usize)
}
