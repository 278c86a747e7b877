//! The parts of recorded tensors that make up one golden value. It has only the rows that the golden run computed.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use probe_core::dtype::Dtype;
use probe_core::dump::{Source, StoredRows};
use probe_core::error::Result;
use probe_core::summary::{self, ACTIVATION_GROUPS, BUCKETS, Sketch};
use probe_core::value::{Content, Layout, Name, Tensor};
use rustc_hash::FxHasher;

use super::recipe::Reordered;
use super::rotation::Rotation;
use crate::semantics::callee::Block;
use crate::semantics::kinds::Kind;
use crate::semantics::paths::Path;

/// Columns of one tensor that go into the result.
#[derive(Clone)]
pub(super) struct Part {
    pub source: Arc<dyn Source>,
    pub tensor: Arc<Tensor>,
    /// If an adapter has added to the tensor: the result of its base layer.
    pub without_adapter: Option<Arc<Tensor>>,
    pub width: usize,
    pub columns: Range<usize>,
    /// The result's column where they start.
    pub at: usize,
    /// Which of the recipe's terms it is from, and which of the things that the result is fused from it belongs to.
    pub term: usize,
    pub section: usize,
    pub sign: f64,
    /// A row of the target's, and this tensor's row for it.
    pub rows: Arc<Vec<(usize, usize)>>,
}

impl Part {
    /// All columns, and no row yet.
    pub fn whole(source: Arc<dyn Source>, tensor: Arc<Tensor>, width: usize) -> Self {
        let (columns, rows) = (0..width, Arc::default());
        Self { source, tensor, without_adapter: None, width, columns, at: 0, term: 0, section: 0, sign: 1.0, rows }
    }
}

/// A golden value that a gathering takes from.
#[derive(Clone)]
pub(crate) struct Origin {
    pub path: Path,
    pub kind: Kind,
    /// The module whose code made it, as its own run calls that, and the block that this lies in.
    pub maker: Name,
    pub block: Option<Block>,
}

#[derive(Clone)]
pub(crate) struct Gathering {
    pub(super) parts: Vec<Part>,
    /// The elements of a row.
    pub width: usize,
    /// The target's rows that there is something for, in ascending order.
    pub rows: Vec<usize>,
    /// It is worked out in float32, and not only copied.
    pub is_sum: bool,
    /// One for each of the recipe's terms.
    pub(super) origins: Vec<Origin>,
    pub(super) reordered: Option<Reordered>,
    pub(super) rotation: Option<Box<Rotation>>,
    /// Where a run has only sketched some of the rows, and this has the others: the gathering of all.
    pub(super) of_all_rows: Option<Box<Self>>,
}

impl Gathering {
    pub(super) fn new(parts: Vec<Part>, width: usize, is_sum: bool) -> Self {
        let mut rows: Vec<usize> = parts.iter().flat_map(|part| part.rows.iter().map(|&(row, _)| row)).collect();
        rows.sort_unstable();
        rows.dedup();
        Self { parts, width, rows, is_sum, origins: Vec::new(), reordered: None, rotation: None, of_all_rows: None }
    }

    pub fn origin_at(&self, column: usize) -> Option<&Origin> {
        let part = self.parts.iter().find(|part| (part.at..part.at + part.columns.len()).contains(&column));
        self.origins.get(part.map_or(0, |part| part.term))
    }

    /// The same rows and columns of the base layers' results. `None` if no adapter has added to any part.
    pub(super) fn without_adapters(&self) -> Option<Self> {
        if self.rotation.is_some() || self.parts.iter().all(|part| part.without_adapter.is_none()) {
            return None;
        }
        let of_base = |part: &Part| {
            let tensor = part.without_adapter.as_ref().unwrap_or(&part.tensor).clone();
            Part { tensor, ..part.clone() }
        };
        let parts = self.parts.iter().map(of_base).collect();
        Some(Self { reordered: self.reordered, ..Self::new(parts, self.width, self.is_sum) })
    }

    /// It must have a row. Its dtype is that of the golden values, which says how coarsely they were rounded.
    pub fn layout(&self, target: &Layout) -> Layout {
        let (dtype, elements) = (self.parts[0].tensor.layout.dtype.clone(), self.rows.len() * self.width);
        if elements == target.elements() {
            Layout::contiguous(dtype, &target.shape)
        } else if self.takes_whole_samples(target) {
            let mut shape = target.shape.clone();
            shape[0] = elements / (target.elements() / shape[0]);
            Layout::contiguous(dtype, &shape)
        } else if self.width.is_multiple_of(target.width()) {
            Layout::contiguous(dtype, &[elements / target.width(), target.width()])
        } else {
            Layout::contiguous(dtype, &[elements])
        }
    }

    /// Whether its rows are whole entries along the first axis of the target's tensor.
    pub fn takes_whole_samples(&self, target: &Layout) -> bool {
        target.shape.len() > 2 && self.width.is_multiple_of(target.elements() / target.shape[0])
    }

    pub fn contents(&self) -> impl Iterator<Item = Content> {
        self.parts.iter().map(|part| part.tensor.content)
    }

    pub(super) fn significant_bits(&self) -> Option<u8> {
        self.parts.iter().filter_map(|part| part.tensor.stats?.significant_bits).max()
    }

    pub fn has_gap(&self) -> bool {
        self.parts.iter().any(|part| part.tensor.gap)
    }

    pub fn has_elements(&self) -> bool {
        let is_kept = |part: &Part| part.tensor.content.has_whole_rows();
        let is_alike = |part: &Part| part.tensor.layout.dtype == self.parts[0].tensor.layout.dtype;
        !self.parts.is_empty() && self.parts.iter().all(|part| is_kept(part) && (self.is_sum || is_alike(part)))
    }

    /// For rows of `last` elements. A sketch cannot be split or joined, nor say which rows hold its NaNs.
    pub fn has_sketch(&self, last: usize, by_pixel: bool) -> bool {
        let is_usable = |Part { tensor, width, columns, .. }: &Part| {
            let is_plain = tensor.stats.is_some_and(|stats| stats.non_finite() == 0 && stats.lowest == 0);
            let layout = if by_pixel { &tensor.layout.channels_last() } else { &tensor.layout };
            let has_rows = match tensor.content {
                Content::Sketch { groups, .. } => !by_pixel && groups == layout.rows(),
                Content::PixelSketch { groups, .. } => by_pixel && groups == layout.rows(),
                Content::Elements(_) => layout.rows() <= ACTIVATION_GROUPS,
                Content::Absent | Content::Thinned { .. } => false,
            };
            is_plain && has_rows && (*width, columns.len(), layout.width()) == (self.width, self.width, last)
        };
        !self.is_sum
            && self.reordered.is_none()
            && !self.parts.is_empty()
            && self.width.is_multiple_of(last)
            && self.parts.iter().all(is_usable)
            && self.rows.len() * (self.width / last) <= ACTIVATION_GROUPS
    }

    /// The same for gatherings of the same stored bytes.
    pub fn identity(&self) -> Option<u64> {
        let mut hasher = FxHasher::default();
        for part in &self.parts {
            (part.tensor.content.blob()?.hash, &part.columns, part.at, &part.rows).hash(&mut hasher);
        }
        (self.reordered, self.rotation.as_ref().map(|rotation| rotation.head_width)).hash(&mut hasher);
        Some(hasher.finish())
    }

    pub(super) fn place_of(&self, row: usize) -> usize {
        self.rows.partition_point(|&other| other < row)
    }

    /// A sum comes as float32.
    pub fn dtype_of_elements(&self) -> Dtype {
        if self.is_sum { Dtype::F32 } else { self.parts[0].tensor.layout.dtype.clone() }
    }

    pub fn elements(&self) -> Result<Option<(Dtype, Vec<u8>)>> {
        if !self.has_elements() {
            return Ok(None);
        }
        let dtype = self.dtype_of_elements();
        let size = dtype.size();
        let mut result = vec![0; self.rows.len() * self.width * size];
        for part in &self.parts {
            let Some(stored) = StoredRows::read(&*part.source, &part.tensor)? else { return Ok(None) };
            let own = &part.tensor.layout.dtype;
            let mut bytes = vec![0; if self.is_sum { part.columns.len() * own.size() } else { 0 }];
            let mut terms = vec![0.0; if self.is_sum { part.columns.len() } else { 0 }];
            for &(row, own_row) in part.rows.iter() {
                let to = &mut result[(self.place_of(row) * self.width + part.at) * size..][..part.columns.len() * size];
                if !stored.copy(own_row * part.width + part.columns.start, if self.is_sum { &mut bytes } else { to }) {
                    return Ok(None);
                } else if !self.is_sum {
                    continue;
                }
                own.decode(&bytes, &mut terms);
                for (sum, term) in to.as_chunks_mut::<4>().0.iter_mut().zip(&terms) {
                    *sum = (f32::from_le_bytes(*sum) + (part.sign * term) as f32).to_le_bytes();
                }
            }
        }
        if let Some(rotation) = &self.rotation {
            rotation.apply(&mut result, self.width)?;
        }
        if let Some(reordered) = self.reordered {
            // No rope turns v, which is the third section of a fused product.
            let of_v = self.parts.iter().filter(|part| part.section == 2).map(|part| part.at);
            let turned = of_v.min().unwrap_or(self.width);
            result.chunks_mut(self.width * size).for_each(|row| reordered.apply(&mut row[..turned * size], size));
        }
        Ok(Some((dtype, result)))
    }

    /// What the target's other ranks add to this rank's term of a sum. `None` for a value that is no such term.
    pub(super) fn other_terms(&self) -> Result<Option<Vec<f64>>> {
        let others = self.parts.iter().filter(|part| part.sign < 0.0).map(|part| Part { sign: 1.0, ..part.clone() });
        Self::new(others.collect(), self.width, true).floats()
    }

    pub(super) fn floats(&self) -> Result<Option<Vec<f64>>> {
        Ok(self.elements()?.map(|(dtype, bytes)| dtype.decoded(&bytes)))
    }

    pub fn sketch(&self, last: usize, by_pixel: bool) -> Result<Option<Sketch>> {
        if !self.has_sketch(last, by_pixel) {
            return Ok(None);
        }
        let buckets = last.min(BUCKETS);
        let stride = self.width / last * (1 + buckets);
        let mut values = vec![0.0; self.rows.len() * stride];
        for Part { source, tensor, rows, .. } in &self.parts {
            let Some(blob) = tensor.content.blob() else { return Ok(None) };
            let (bytes, layout) = (source.bytes(blob)?, &tensor.layout);
            let sketch = match (tensor.content.has_elements(), by_pixel) {
                (false, _) => Sketch::from_bytes(layout, &bytes),
                (true, false) => summary::summarize(layout, &bytes, ACTIVATION_GROUPS).sketch,
                (true, true) => summary::summarize_by_pixel(layout, &bytes).sketch,
            };
            for &(row, own_row) in rows.iter() {
                let own = &sketch.values[own_row * stride..][..stride];
                values[self.place_of(row) * stride..][..stride].copy_from_slice(own);
            }
        }
        Ok(Some(Sketch { buckets, values }))
    }
}

/// As float32. A term is compared as part of its sum, since it may be far smaller than the rounding of the other
/// terms: a rank that holds none of a token's experts gives zeros.
pub(super) fn completed(dtype: &Dtype, term: &[u8], other_terms: &[f64]) -> Vec<u8> {
    let sums = dtype.decoded(term).into_iter().zip(other_terms).map(|(own, others)| (own + others) as f32);
    sums.flat_map(f32::to_le_bytes).collect()
}
