//! A payload, wherever it lies.

use std::fs::File;
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::{Mmap, MmapOptions};

use crate::error::{Error, Result};

/// Less than this is quicker to copy than to map.
const MAPPED_FROM: usize = 256 << 10;

pub enum Bytes<'a> {
    Borrowed(&'a [u8]),
    Owned(Vec<u8>),
    Mapped(Mmap),
}

impl Bytes<'_> {
    /// Part of a file that nobody is writing. The caller has checked that the file holds it.
    pub fn of_finished(file: &File, path: &Path, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: the file does not change, and the map lies within it.
        let map = || unsafe { MmapOptions::new().offset(offset).len(len).map(file) }.ok();
        match (len >= MAPPED_FROM).then(map).flatten() {
            Some(map) => Ok(Self::Mapped(map)),
            None => read_at(file, path, offset, len).map(Self::Owned),
        }
    }
}

impl Default for Bytes<'_> {
    fn default() -> Self {
        Self::Borrowed(&[])
    }
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes) => bytes,
            Self::Mapped(map) => map,
        }
    }
}

impl AsRef<[u8]> for Bytes<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

pub fn read_at(file: &File, path: &Path, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| Error::out_of_memory(path, len as u64))?;
    bytes.resize(len, 0);
    file.read_exact_at(&mut bytes, offset).map_err(Error::io(path))?;
    Ok(bytes)
}
