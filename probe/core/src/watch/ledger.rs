//! Remembers what was written to each page of a cache, and objects when a request is given something else.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::pages::{Access, Page, Pages, Use};
use super::recent::Recent;
use crate::format::alarm::{Found, Objection, StateKind};
use crate::value::Name;

/// Each of the ledger's maps holds up to twice this. They mostly share their pages.
const GENERATION_BYTES: usize = 48 << 20;
/// Two computations of one page have sums a few hundredths of the usual distance apart, and two texts all of it.
const FAR_APART: f32 = 0.4;
/// The usual distance is a mean over about this many pages, and counts once there is half as many.
const PAGES_FOR_A_DISTANCE: u32 = 16;

/// For each layer, how far apart the sums of two pages are that hold other tokens.
#[derive(Clone, Default)]
struct Distances {
    latest: Box<[f32]>,
    means: Vec<f32>,
    count: u32,
}

/// A page that is not what it should be.
pub(super) struct WrongPage {
    page: Page,
    expected: Option<Arc<Page>>,
    /// Indexes into the note's layers.
    layers: Vec<usize>,
}

pub(super) struct Ledger {
    by_place: Recent<u64, Arc<Page>>,
    by_key: Recent<u64, Arc<Page>>,
    by_content: Recent<u64, Arc<Page>>,
    /// By the first layer of a cache, since an engine may have several.
    distances: FxHashMap<u64, Distances>,
    serial: i64,
    pub checked: u64,
    /// Pages that were read, and whose writing was not seen.
    pub unknown: u64,
}

impl Distances {
    fn add(&mut self, sums: &[f32]) {
        if sums.iter().all(|sum| sum.is_finite()) && *self.latest != *sums {
            self.means.resize(sums.len(), 0.0);
            self.count = (self.count + u32::from(!self.latest.is_empty())).min(PAGES_FOR_A_DISTANCE);
            for ((mean, sum), latest) in self.means.iter_mut().zip(sums).zip(&self.latest) {
                *mean += ((sum - latest).abs() - *mean) / self.count as f32;
            }
            self.latest = sums.into();
        }
    }

    /// Whether rounding cannot explain how two pages differ in these layers.
    fn are_far_apart(&self, one: &Page, other: &Page, layers: &[usize]) -> bool {
        let distance = |&layer: &usize| Some((one.sums[layer] - other.sums.get(layer)?).abs() / self.means.get(layer)?);
        // `min` takes NaN for the full distance.
        let total: f32 = layers.iter().filter_map(distance).map(|distance| distance.min(1.0)).sum();
        2 * self.count >= PAGES_FOR_A_DISTANCE && total > FAR_APART * layers.len() as f32
    }
}

impl Ledger {
    pub fn new() -> Self {
        let map = || Recent::new(GENERATION_BYTES);
        let distances = FxHashMap::default();
        Self { by_place: map(), by_key: map(), by_content: map(), distances, serial: 0, checked: 0, unknown: 0 }
    }

    /// Takes in what another engine has written, which may be sent to this one.
    pub fn learn_from(&mut self, other: &Self) {
        for page in other.by_key.values().filter(|page| !page.origin.was_received) {
            self.remember(None, page.clone());
        }
        self.distances.extend(other.distances.clone());
    }

    /// Returns the pages that are wrong, for each request that has some.
    pub fn enter(&mut self, pages: &mut Pages) -> Vec<(Name, Vec<WrongPage>)> {
        if Some(pages.serial) != self.serial.checked_add(1) {
            self.by_place.clear();
        }
        self.serial = pages.serial;
        let cache = pages.layers.first().copied().unwrap_or(0);
        // A request may be given a page that another computes in the same step.
        pages.uses.sort_by_key(|it| it.access != Access::Written);
        let mut wrong = Vec::<WrongPage>::new();
        for it in pages.uses.drain(..) {
            if it.access == Access::Written {
                self.distances.entry(cache).or_default().add(&it.page.sums);
                self.remember(it.place, Arc::new(it.page));
            } else {
                wrong.extend(self.check(it, cache));
            }
        }
        let mut by_request = Vec::<(Name, Vec<WrongPage>)>::new();
        for page in wrong {
            match by_request.last_mut() {
                Some((request, pages)) if *request == page.page.origin.request => pages.push(page),
                _ => by_request.push((page.page.origin.request.clone(), vec![page])),
            }
        }
        by_request
    }

    fn remember(&mut self, place: Option<u64>, page: Arc<Page>) {
        if let Some(place) = place {
            self.by_place.insert(place, page.clone(), page.bytes());
        }
        self.by_content.insert(page.content(), page.clone(), page.bytes());
        self.by_key.insert(page.key, page.clone(), page.bytes());
    }

    fn check(&mut self, Use { access, place, page }: Use, cache: u64) -> Option<WrongPage> {
        let is_alike = |known: &&Arc<Page>| known.key == page.key && known.checksums.len() == page.checksums.len();
        let by_key = self.by_key.get(&page.key).filter(is_alike).cloned();
        let very_page = match place {
            Some(place) if access == Access::Read => self.by_place.get(&place).filter(is_alike).cloned(),
            Some(_) => None,
            None => by_key.clone(),
        };
        let must_be_exact = very_page.is_some();
        let expected = very_page.or(by_key);
        *(if expected.is_some() { &mut self.checked } else { &mut self.unknown }) += 1;
        let blank = || (0..page.checksums.len()).filter(|&layer| page.checksums[layer] == 0).collect();
        let twin = self.by_content.get(&page.content()).cloned();
        // An adapter need not change the cache, so a twin with the same tokens is foreign only if this one is known.
        let is_other = |twin: &Arc<Page>| twin.key != page.key && (expected.is_some() || !twin.has_tokens_of(&page));
        let is_foreign = twin.as_ref().is_some_and(is_other);
        let layers: Vec<usize> = match &expected {
            Some(expected) => page.differences(expected),
            None if place.is_none() => return None,
            None if is_foreign => (0..page.checksums.len()).collect(),
            None => blank(),
        };
        // The same tokens may have been computed twice, here or in another engine, and rounded otherwise.
        let is_other_rounding = |expected: &Arc<Page>| {
            let distances = self.distances.get(&cache);
            let is_far = distances.is_some_and(|it| it.are_far_apart(&page, expected, &layers));
            let is_blank = layers.iter().any(|&layer| page.checksums[layer] == 0);
            !must_be_exact && !is_foreign && !is_blank && (twin.is_some() || !is_far)
        };
        if layers.is_empty() || expected.as_ref().is_some_and(is_other_rounding) {
            let known = expected.filter(|_| layers.is_empty()).or(twin.filter(|twin| twin.key == page.key));
            self.remember(place, known.unwrap_or_else(|| Arc::new(page)));
            return None;
        }
        Some(WrongPage { page, expected, layers })
    }

    /// For each wrong page, a known one that agrees with it in all its wrong layers. It goes through the whole ledger.
    fn sources(&self, wrong: &[WrongPage]) -> Vec<Option<&Arc<Page>>> {
        let last_layer = |it: &WrongPage| it.layers[it.layers.len() - 1];
        let layers: BTreeSet<usize> = wrong.iter().map(last_layer).collect();
        let wanted: FxHashSet<_> = wrong.iter().map(|it| (last_layer(it), it.page.checksums[last_layer(it)])).collect();
        let mut candidates = FxHashMap::default();
        for known in self.by_content.values() {
            let entries = layers.iter().filter_map(|&layer| Some((layer, *known.checksums.get(layer)?)));
            candidates.extend(entries.filter(|entry| wanted.contains(entry)).map(|entry| (entry, known)));
        }
        let source = |it: &WrongPage| {
            let known = *candidates.get(&(last_layer(it), it.page.checksums[last_layer(it)]))?;
            let agrees = |&layer: &usize| known.checksums.get(layer) == Some(&it.page.checksums[layer]);
            (it.layers.iter().all(agrees) && known.key != it.page.key).then_some(known)
        };
        wrong.iter().map(source).collect()
    }

    /// For the wrong pages of one request. `layers` are the numbers of the note's.
    pub fn objection(&self, wrong: &[WrongPage], kind: StateKind, layers: &[u64]) -> Objection {
        let sources = if wrong.is_empty() { Vec::new() } else { self.sources(wrong) };
        let is_blank = |it: &WrongPage| it.layers.iter().all(|&layer| it.page.checksums[layer] == 0);
        let found = match sources.iter().flatten().next() {
            _ if wrong.iter().all(is_blank) => Found::Zeros,
            Some(first) => {
                let mut positions = first.positions.clone();
                let mut covered = 0;
                for source in sources.iter().flatten().filter(|it| it.origin.request == first.origin.request) {
                    if source.positions.start == positions.end || covered == 0 {
                        (positions.end, covered) = (source.positions.end, covered + 1);
                    }
                }
                Found::Foreign { origin: first.origin.clone(), positions, is_all: covered == wrong.len() }
            }
            None => Found::Unknown,
        };
        let wrong_layers: BTreeSet<u64> = wrong.iter().flat_map(|it| &it.layers).map(|&index| layers[index]).collect();
        Objection {
            kind,
            positions: merged(wrong.iter().map(|it| it.page.positions.clone())),
            layers: merged(wrong_layers.into_iter().map(|layer| layer..layer + 1)),
            checked_layers: layers.len() as u64,
            expected: wrong.first().and_then(|it| it.expected.as_ref()).map(|expected| expected.origin.clone()),
            found,
        }
    }
}

/// The ranges are in ascending order.
fn merged(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut merged = Vec::<Range<u64>>::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => merged.push(range),
        }
    }
    merged
}
