//! The elements of tensors in other tools' files, which are read when they are asked for.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use probe_core::dump::{Bytes, Source, Step, open_regular};
use probe_core::error::{Error, Result};
use probe_core::summary;
use probe_core::value::{Blob, Content, Layout, MAX_DIMENSIONS, Reported, Slot, Tensor, content_hash};
use probe_core::view::{View, span};
use rustc_hash::FxHashMap;

use super::memory::Claim;
use crate::base::precision::Precision;

/// A view that repeats its elements may stand for this many bytes more than its file holds.
const MAX_BROADCAST_BYTES: usize = 1 << 30;
/// Deflate cannot shrink anything further.
const MAX_EXPANSION: u64 = 1100;

/// A run of bytes in a file.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Extent {
    pub start: u64,
    pub len: u64,
    /// Its length in the file, if it is deflated.
    pub deflated: Option<u64>,
    pub crc: Option<u32>,
}

impl Extent {
    pub fn plain(start: u64, len: u64) -> Self {
        Self { start, len, deflated: None, crc: None }
    }

    fn open(&self, path: &Path) -> Result<File> {
        let file = open_regular(path)?;
        let (stored, file_len) = (self.deflated.unwrap_or(self.len), file.metadata().map_err(Error::io(path))?.len());
        if self.start.saturating_add(stored) > file_len || self.len > stored.saturating_mul(MAX_EXPANSION) {
            return Err(Error::damaged(path, format!("it ends before the {} bytes that it claims", self.len)));
        }
        Ok(file)
    }

    pub fn reader(&self, path: &Path) -> Result<Box<dyn Read>> {
        let mut file = self.open(path)?;
        file.seek(SeekFrom::Start(self.start)).map_err(Error::io(path))?;
        Ok(match self.deflated {
            Some(stored) => Box::new(flate2::read::DeflateDecoder::new(file.take(stored)).take(self.len)),
            None => Box::new(file.take(self.len)),
        })
    }

    pub fn read(&self, path: &Path) -> Result<Bytes<'static>> {
        let bytes = if self.deflated.is_some() {
            let (mut reader, _claim) = (self.reader(path)?, Claim::new(path, self.len)?);
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(self.len as usize).map_err(|_| Error::out_of_memory(path, self.len))?;
            reader.read_to_end(&mut bytes).map_err(|cause| Error::damaged(path, cause))?;
            Bytes::Owned(bytes)
        } else {
            Bytes::of_finished(&self.open(path)?, path, self.start, self.len as usize)?
        };
        self.checked(path, bytes)
    }

    /// The same from a file that has been read already.
    pub fn read_in<'a>(&self, path: &Path, file: &'a [u8]) -> Result<Bytes<'a>> {
        let bytes = file.get(self.start as usize..).and_then(|rest| rest.get(..self.len as usize));
        match (bytes, self.deflated) {
            (Some(bytes), None) => self.checked(path, Bytes::Borrowed(bytes)),
            _ => self.read(path),
        }
    }

    fn checked<'a>(&self, path: &Path, bytes: Bytes<'a>) -> Result<Bytes<'a>> {
        if bytes.len() as u64 != self.len || self.crc.is_some_and(|crc| crc != crc32fast::hash(&bytes)) {
            return Err(Error::damaged(path, format!("the bytes at offset {} fail their checksum", self.start)));
        }
        Ok(bytes)
    }
}

/// A tensor in a file.
#[derive(Clone)]
pub struct Stored {
    path: Arc<Path>,
    storage: Extent,
    /// Of the first element in the storage, in bytes.
    first: usize,
    pub layout: Layout,
    /// Gives the storage, if that is no stretch of the file.
    computed: Option<Load>,
    pub rounded_to: Option<Precision>,
}

impl Stored {
    /// Checks that the layout stays within the storage.
    pub fn new(path: &Arc<Path>, storage: Extent, first: usize, layout: Layout) -> Result<Self> {
        let end = span(&layout).and_then(|span| if span == 0 { Some(0) } else { span.checked_add(first) });
        if layout.shape.len() > MAX_DIMENSIONS {
            return Err(Error::refused(path, format!("a tensor has more than {MAX_DIMENSIONS} dimensions")));
        }
        if layout.dtype.size() == 0 || end.is_none_or(|end| end as u64 > storage.len) {
            return Err(Error::damaged(path, format!("a tensor, {layout}, does not fit its {} bytes", storage.len)));
        }
        if layout.bytes().saturating_sub(storage.len as usize) > MAX_BROADCAST_BYTES {
            return Err(Error::refused(
                path,
                format!("a tensor, {layout}, repeats {} bytes to over 1 GiB", storage.len),
            ));
        }
        Ok(Self { path: path.clone(), storage, first, layout, computed: None, rounded_to: None })
    }

    pub fn in_memory(path: &Arc<Path>, bytes: Arc<[u8]>, layout: Layout) -> Result<Self> {
        let checked = Self::new(path, Extent::plain(0, bytes.len() as u64), 0, layout)?;
        Ok(Self { computed: Some(Arc::new(move || Ok(Bytes::Owned(bytes.to_vec())))), ..checked })
    }

    /// For a tensor whose elements must be worked out from what the file holds.
    pub fn computed(
        path: &Arc<Path>,
        layout: Layout,
        load: impl Fn() -> Result<Bytes<'static>> + Send + Sync + 'static,
    ) -> Self {
        let storage = Extent::plain(0, layout.bytes() as u64);
        Self { path: path.clone(), storage, first: 0, layout, computed: Some(Arc::new(load)), rounded_to: None }
    }

    /// The same as [`Self::row_major`], from a file that has been read already.
    pub fn row_major_in(&self, file: &[u8]) -> Result<Bytes<'static>> {
        if self.computed.is_some() || self.layout.elements() == 0 {
            return self.row_major();
        }
        let storage = self.storage.read_in(&self.path, file)?;
        Ok(Bytes::Owned(self.view(&storage[self.first..])?.row_major().into_owned()))
    }

    fn view<'a>(&self, bytes: &'a [u8]) -> Result<View<'a>> {
        View::new(self.layout.clone(), bytes).ok_or_else(|| Error::damaged(&self.path, "it shrank"))
    }

    pub fn row_major(&self) -> Result<Bytes<'static>> {
        let Some(len) = span(&self.layout).filter(|&len| len > 0) else { return Ok(Bytes::default()) };
        let (bytes, first) = if let Some(load) = &self.computed {
            (load()?, 0)
        } else if self.storage.deflated.is_none() && (len as u64) < self.storage.len / 2 {
            // A small view of a large storage is not worth the storage's checksum.
            let file = self.storage.open(&self.path)?;
            (Bytes::of_finished(&file, &self.path, self.storage.start + self.first as u64, len)?, 0)
        } else {
            (self.storage.read(&self.path)?, self.first)
        };
        let view = self.view(&bytes[first..])?;
        let is_whole = view.is_contiguous() && len == bytes.len();
        Ok(if is_whole { bytes } else { Bytes::Owned(view.row_major().into_owned()) })
    }
}

/// What a file holds: each value under its keys, joined by dots. A lone value has the empty name.
pub type Contents = Vec<Slot<Stored>>;

type Load = Arc<dyn Fn() -> Result<Bytes<'static>> + Send + Sync>;

/// Hands out a blob for each tensor of a rank, and finds the bytes again.
#[derive(Default)]
pub struct Payloads {
    loads: Mutex<FxHashMap<u64, Load>>,
    missing: Mutex<BTreeSet<PathBuf>>,
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Payloads {
    /// Equal `identity` must mean equal bytes.
    pub fn defer(
        &self,
        identity: &[u8],
        len: usize,
        load: impl Fn() -> Result<Bytes<'static>> + Send + Sync + 'static,
    ) -> Content {
        let hash = content_hash(identity);
        locked(&self.loads).entry(hash).or_insert_with(|| Arc::new(load));
        Content::Elements(Blob { segment: 0, offset: 0, len: len as u64, hash })
    }

    /// Reads the tensor once, for its statistics and its hash.
    pub fn summarize(&self, stored: Stored) -> Result<Tensor> {
        let (bytes, layout) = (stored.row_major()?, stored.layout.clone());
        let (hash, stats) = (content_hash(&bytes), layout.dtype.is_numeric().then(|| summary::stats(&layout, &bytes)));
        let identity = [hash, bytes.len() as u64].map(u64::to_le_bytes);
        let reported = stored
            .rounded_to
            .map(|it| Arc::new(Reported { rounded_to: Some(it.to_string().into()), ..Reported::default() }));
        let content = self.defer(identity.as_flattened(), bytes.len(), move || stored.row_major());
        Ok(Tensor { stats, hash: Some(hash), content, reported, ..Tensor::of_layout(layout) })
    }

    /// The contents of a file as slots, named from `stem`. A lone value is `<stem>.0` if `stem` has no dot.
    pub fn slots(&self, stem: &str, contents: Contents) -> Result<Vec<Slot>> {
        let slot = |Slot { name, value }: Slot<Stored>| {
            let name = match name.as_str() {
                "" if stem.contains('.') => stem.into(),
                "" => format!("{stem}.0").into(),
                _ => format!("{stem}.{name}").into(),
            };
            Ok(Slot { name, value: value.try_map(|stored| self.summarize(stored))? })
        };
        contents.into_iter().map(slot).collect()
    }

    pub fn note_missing(&self, path: PathBuf) {
        locked(&self.missing).insert(path);
    }

    pub fn missing(&self) -> Vec<PathBuf> {
        locked(&self.missing).iter().cloned().collect()
    }

    pub fn read(&self, blob: &Blob) -> Result<Bytes<'_>> {
        let load = locked(&self.loads).get(&blob.hash).cloned();
        load.ok_or_else(|| Error::Remote("a tensor was asked for before its step was read".into()))?()
    }
}

/// A rank whose files carry no statistics. Building a step reads all its tensors, so each is built once.
pub struct Unsummarized<F> {
    build: F,
    payloads: Payloads,
    built: Mutex<FxHashMap<u64, Step>>,
}

impl<F: Fn(u64, &Payloads) -> Result<Step> + Send + Sync + 'static> Unsummarized<F> {
    pub fn source(build: F) -> Arc<dyn Source> {
        Arc::new(Self { build, payloads: Payloads::default(), built: Mutex::default() })
    }
}

impl<F: Fn(u64, &Payloads) -> Result<Step> + Send + Sync + 'static> Source for Unsummarized<F> {
    fn step(&self, number: u64) -> Result<Step> {
        if let Some(step) = locked(&self.built).get(&number) {
            return Ok(step.clone());
        }
        let step = (self.build)(number, &self.payloads)?;
        locked(&self.built).insert(number, step.clone());
        Ok(step)
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>> {
        self.payloads.read(blob)
    }

    fn short_files(&self) -> Vec<PathBuf> {
        self.payloads.missing()
    }
}
