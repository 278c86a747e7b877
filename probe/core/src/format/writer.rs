//! Appends payloads and records to one process's folder. It blocks, so the recorder keeps it on its own thread.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::manifest::Manifest;
use super::record::{RunRecord, StepRecord};
use super::sink::Sink;
use super::wire;
use super::{INDEX, create_private, frame, segment_name};
use crate::error::{Error, Result};
use crate::value::Blob;

const ALIGNMENT: u64 = 64;
const SEGMENT_BYTES: u64 = 1 << 30;
const FRAME_BYTES: usize = 1 << 20;
const REMEMBERED: usize = 1 << 14;

/// A map that forgets its oldest half, so that a long recording has flat memory.
pub(crate) struct Recent<K, V> {
    young: FxHashMap<K, V>,
    old: FxHashMap<K, V>,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { young: FxHashMap::default(), old: FxHashMap::default() }
    }
}

impl<K: std::hash::Hash + Eq, V: Copy> Recent<K, V> {
    pub fn get(&self, key: &K) -> Option<V> {
        self.young.get(key).or_else(|| self.old.get(key)).copied()
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.young.len() == REMEMBERED {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(key, value);
    }
}

/// After an error the files end in a torn tail, and the writer must not be used again.
pub struct Writer {
    folder: PathBuf,
    index: File,
    data: BufWriter<File>,
    segment: u32,
    segment_len: u64,
    stored: Recent<(u64, usize), Blob>,
    frame_step: Option<u64>,
    records: Vec<u8>,
    written: u64,
}

impl Writer {
    pub fn create(folder: &Path, manifest: &Manifest) -> Result<Self> {
        let (index, data) = (create_private(&folder.join(INDEX))?, open_segment(folder, 0)?);
        manifest.write(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            index,
            data,
            segment: 0,
            segment_len: 0,
            stored: Recent::default(),
            frame_step: None,
            records: Vec::new(),
            written: 0,
        })
    }

    pub fn bytes_written(&self) -> u64 {
        self.written
    }

    /// Data goes first, so that the index never names bytes that were not written.
    pub fn flush(&mut self) -> Result<()> {
        if self.records.is_empty() {
            return Ok(());
        }
        // Writes to a removed file succeed, and fill the disk with what nobody can read.
        if self.index.metadata().is_ok_and(|index| index.nlink() == 0) && !self.folder.join(INDEX).exists() {
            return Err(self.index_error(io::Error::other("it was removed")));
        }
        self.data.flush().map_err(|cause| self.data_error(cause))?;
        if self.records.len() > frame::MAX_BODY_BYTES {
            return Err(self.index_error(io::Error::other("a single record is larger than a frame may be")));
        }
        let mut bytes = Vec::new();
        frame::encode(self.frame_step, &self.records, &mut bytes);
        self.records.clear();
        self.written += bytes.len() as u64;
        self.index.write_all(&bytes).map_err(|cause| self.index_error(cause))
    }

    fn append(&mut self, step: Option<u64>, record: &impl Serialize) -> Result<()> {
        if step != self.frame_step || self.records.len() >= FRAME_BYTES {
            self.flush()?;
            self.frame_step = step;
        }
        let encoded = postcard::to_io(record, &mut self.records).map(drop);
        encoded.map_err(|cause| self.index_error(io::Error::other(cause)))
    }

    fn data_error(&self, cause: io::Error) -> Error {
        Error::Io { path: self.folder.join(segment_name(self.segment)), cause }
    }

    fn index_error(&self, cause: io::Error) -> Error {
        Error::Io { path: self.folder.join(INDEX), cause }
    }
}

impl Sink for Writer {
    fn store(&mut self, bytes: &[u8], hash: u64) -> Result<Blob> {
        if let Some(blob) = self.stored.get(&(hash, bytes.len())) {
            return Ok(blob);
        }
        if self.segment_len >= SEGMENT_BYTES {
            self.data.flush().map_err(|cause| self.data_error(cause))?;
            self.data = open_segment(&self.folder, self.segment + 1)?;
            (self.segment, self.segment_len) = (self.segment + 1, 0);
        }
        let offset = self.segment_len.next_multiple_of(ALIGNMENT);
        let padding = &[0; ALIGNMENT as usize][..(offset - self.segment_len) as usize];
        let written = self.data.write_all(padding).and_then(|()| self.data.write_all(bytes));
        written.map_err(|cause| self.data_error(cause))?;
        let blob = Blob { segment: self.segment, offset, len: bytes.len() as u64, hash };
        self.written += offset + blob.len - self.segment_len;
        self.segment_len = offset + blob.len;
        self.stored.insert((hash, bytes.len()), blob);
        Ok(blob)
    }

    fn step_record(&mut self, step: u64, record: StepRecord) -> Result<()> {
        self.append(Some(step), &wire::StepRecord::from(record))
    }

    fn run_record(&mut self, record: RunRecord) -> Result<()> {
        self.append(None, &wire::RunRecord::from(record))
    }
}

fn open_segment(folder: &Path, segment: u32) -> Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(256 << 10, create_private(&folder.join(segment_name(segment)))?))
}
