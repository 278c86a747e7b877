//! The pages of a cache that one note lists.

use std::ops::Range;

use super::note::Note;
use crate::format::alarm::{Origin, StateKind};

/// The columns of a note's `pages`: the access, the request, the first position, the one after the last, and the key.
const COLUMNS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Written,
    Read,
    /// Read for the first time by this request, in an engine that may have fetched it from elsewhere.
    Loaded,
}

/// What a page held when it was noted.
#[derive(Debug)]
pub(super) struct Page {
    /// Stands for what it should hold: a hash of the tokens up to its end, or a number that one write alone has.
    pub key: u64,
    pub origin: Origin,
    pub positions: Range<u64>,
    /// These two have an entry for each layer. A checksum is exact, and a sum moves little with rounding.
    pub checksums: Box<[u32]>,
    pub sums: Box<[f32]>,
}

pub(super) struct Use {
    pub access: Access,
    /// Where the engine keeps the page. `None` if the key stands for one write.
    pub place: Option<u64>,
    pub page: Page,
}

pub(super) struct Pages {
    /// One more than that of the note before, unless the cache may have changed unseen in between.
    pub serial: i64,
    pub kind: StateKind,
    pub layers: Vec<u64>,
    pub uses: Vec<Use>,
}

impl Page {
    /// With its entries in the ledger's maps.
    pub fn bytes(&self) -> usize {
        2 * size_of::<Self>() + size_of_val(&*self.checksums) + size_of_val(&*self.sums)
    }

    /// The upper half of a key also depends on the request's adapter and pictures.
    pub fn has_tokens_of(&self, other: &Self) -> bool {
        self.key as u32 == other.key as u32
    }

    pub fn content(&self) -> u64 {
        std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, &self.checksums)
    }

    /// The indexes of the layers in which it differs from `other`.
    pub fn differences(&self, other: &Self) -> Vec<usize> {
        (0..self.checksums.len()).filter(|&layer| other.checksums.get(layer) != Some(&self.checksums[layer])).collect()
    }
}

impl Pages {
    /// `None` if a part of the note was lost, or its parts do not fit together.
    pub fn read(note: &Note<'_>, rank: u32, step: u64) -> Option<Self> {
        let (requests, rows) = (note.names("requests")?, note.integers("pages")?);
        let (checksums, sums) = (note.integers("checksums")?, note.floats("sums")?);
        let layers: Vec<u64> = note.integers("layers")?.into_iter().map(|layer| u64::from(layer as u32)).collect();
        let places = if note.integer("has_places")? == 1 { Some(note.integers("places")?) } else { None };
        let width = layers.len().max(1);
        let read_use = |(index, row): (usize, &[i64])| {
            let &[access, request, first, end, key] = row else { return None };
            let access = *[Access::Written, Access::Read, Access::Loaded].get(usize::try_from(access).ok()?)?;
            let request = requests.get(usize::try_from(request).ok()?)?.clone();
            let own = index * width..(index + 1) * width;
            let page = Page {
                key: key as u64,
                origin: Origin { rank, step, request, was_received: access != Access::Written },
                positions: first.try_into().ok()?..end.try_into().ok()?,
                checksums: checksums.get(own.clone())?.iter().map(|&checksum| checksum as u32).collect(),
                sums: sums.get(own)?.iter().map(|&sum| sum as f32).collect(),
            };
            let place = if let Some(places) = &places { Some(*places.get(index)? as u64) } else { None };
            (!layers.is_empty()).then_some(Use { access, place, page })
        };
        let uses = rows.chunks(COLUMNS).enumerate().map(read_use).collect::<Option<_>>()?;
        let kind = if note.has("is_recurrent") { StateKind::Recurrent } else { StateKind::KvCache };
        Some(Self { serial: note.integer("serial")?, kind, layers, uses })
    }
}
