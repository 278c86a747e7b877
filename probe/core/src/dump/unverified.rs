//! A large payload whose checksum is worked out while it is used, so that it comes from memory only once.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use twox_hash::XxHash3_64;

use super::bytes::Bytes;
use super::segments::Segment;
use crate::error::Result;
use crate::value::Blob;

/// Nothing that is found in these bytes counts until [`Self::verify`] has passed them.
#[must_use]
pub struct Unverified<'a> {
    bytes: Bytes<'a>,
    /// `None` if they have passed already.
    pending: Option<Pending<'a>>,
}

struct Pending<'a> {
    segment: &'a Segment,
    blob: Blob,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    hasher: XxHash3_64,
    hashed: usize,
}

impl<'a> Unverified<'a> {
    pub(super) fn new(bytes: Bytes<'a>, segment: &'a Segment, blob: Blob) -> Self {
        Self { bytes, pending: Some(Pending { segment, blob, progress: Mutex::default() }) }
    }

    /// For bytes that need no further check.
    pub fn passed(bytes: Bytes<'a>) -> Self {
        Self { bytes, pending: None }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Says that these bytes are in the cache. The checksum can take them only in order, and leaves any others for later.
    pub fn note_use(&self, range: Range<usize>) {
        if let Some(pending) = &self.pending
            && let Ok(mut progress) = pending.progress.try_lock()
            && range.contains(&progress.hashed)
        {
            let start = std::mem::replace(&mut progress.hashed, range.end);
            progress.hasher.write(&self.bytes[start..range.end]);
        }
    }

    pub fn verify(self) -> Result<Bytes<'a>> {
        if let Some(Pending { segment, blob, progress }) = self.pending {
            let Progress { mut hasher, hashed } = progress.into_inner().unwrap_or_else(PoisonError::into_inner);
            hasher.write(&self.bytes[hashed..]);
            segment.check(&blob, hasher.finish())?;
            segment.remember(&blob);
        }
        Ok(self.bytes)
    }
}
