//! The data segments of one rank, with each read checked against its hash.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::Mmap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::bytes::{Bytes, read_at};
use super::unverified::Unverified;
use crate::error::{Error, Result};
use crate::format::segment_name;
use crate::value::{Blob, content_hash};

const REMEMBERED_BYTES: usize = 64 << 10;

pub(super) struct Segment {
    path: PathBuf,
    len: u64,
    map: Option<Mmap>,
    /// The offsets and hashes of large blobs that have passed their checksum, since rows may be taken from one many times.
    verified: Mutex<FxHashSet<(u64, u64)>>,
}

impl Segment {
    /// `hash` is that of the blob's bytes as they were read.
    pub(super) fn check(&self, blob: &Blob, hash: u64) -> Result<()> {
        if hash != blob.hash {
            let Blob { len, offset, .. } = blob;
            return Err(Error::damaged(&self.path, format!("the {len} bytes at offset {offset} fail their checksum")));
        }
        Ok(())
    }

    pub(super) fn remember(&self, blob: &Blob) {
        self.verified().insert((blob.offset, blob.hash));
    }

    fn verified(&self) -> MutexGuard<'_, FxHashSet<(u64, u64)>> {
        self.verified.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Segments(FxHashMap<u32, Segment>);

impl Segments {
    /// Only finished dumps are mapped: touching the map of a file that has shrunk is a SIGBUS.
    pub fn open(folder: &Path, finished: bool) -> Result<Self> {
        let mut segments = FxHashMap::default();
        for entry in std::fs::read_dir(folder).map_err(Error::io(folder))? {
            let name = entry.map_err(Error::io(folder))?.file_name();
            let number = name.to_str().and_then(|name| name.strip_prefix("data-")?.strip_suffix(".bin")?.parse().ok());
            let Some(number) = number.filter(|&number| name == *segment_name(number)) else { continue };
            let path = folder.join(name);
            let file = open_regular(&path)?;
            let len = file.metadata().map_err(Error::io(&path))?.len();
            // SAFETY: no writer touches a finished dump, and every read is checked against `len` and its hash.
            let map = if finished { unsafe { Mmap::map(&file) }.ok() } else { None };
            segments.insert(number, Segment { path, len, map, verified: Mutex::default() });
        }
        Ok(Self(segments))
    }

    pub fn has(&self, segment: u32) -> bool {
        self.0.contains_key(&segment)
    }

    /// False where a segment was cut short or lost.
    pub fn holds(&self, blob: &Blob) -> bool {
        let end = blob.offset.checked_add(blob.len);
        self.0.get(&blob.segment).zip(end).is_some_and(|(segment, end)| end <= segment.len)
    }

    pub fn read(&self, folder: &Path, blob: &Blob) -> Result<Unverified<'_>> {
        let Some(segment) = self.0.get(&blob.segment).filter(|_| self.holds(blob)) else {
            return Err(Error::damaged(&folder.join(segment_name(blob.segment)), "it ends before a tensor does"));
        };
        let (start, len) = (blob.offset as usize, blob.len as usize);
        let bytes = match segment.map.as_ref().and_then(|map| map.get(start..start + len)) {
            Some(bytes) => Bytes::Borrowed(bytes),
            None => Bytes::Owned(read_at(&open_regular(&segment.path)?, &segment.path, blob.offset, len)?),
        };
        if len < REMEMBERED_BYTES || segment.map.is_none() {
            segment.check(blob, content_hash(&bytes))?;
        } else if !segment.verified().contains(&(blob.offset, blob.hash)) {
            return Ok(Unverified::new(bytes, segment, *blob));
        }
        Ok(Unverified::passed(bytes))
    }
}

/// Opening a pipe would wait for ever.
pub fn open_regular(path: &Path) -> Result<File> {
    match std::fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => File::open(path).map_err(Error::io(path)),
        Ok(_) => Err(Error::damaged(path, "it is not a regular file")),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Err(Error::damaged(path, "it is missing")),
        Err(cause) => Err(Error::io(path)(cause)),
    }
}
