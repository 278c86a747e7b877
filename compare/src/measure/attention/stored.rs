//! Finds and reads the values of attention in any step of a rank, as the rank's own KV cache would.
//!
//! It keeps where tensors lie, and not their elements, and only for the steps that are still needed.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use ndarray::Array2;
use probe_core::dtype::Dtype;
use probe_core::dump::{Bytes, Rank};
use probe_core::error::Result;
use probe_core::thinned::{BLOCK, RoughElement, Thinned, signed_sum};
use probe_core::value::{Blob, Content, Layout, Tensor};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::sketched::BlockSum;
use super::wiring::{Piece, Source, Span};
use crate::semantics::axes::{Arrangement, Batch, TokenRows};
use crate::semantics::callee::Key;
use crate::semantics::graph::Graph;
use crate::semantics::model::Model;
use crate::semantics::tokens::{Row, StepId, Tokens, Unit};

/// What is known of one value. Most steps have the same for every value, and share it.
#[derive(PartialEq)]
struct Listed {
    /// An index into the step's blobs.
    blob: usize,
    dtype: Dtype,
    arrangement: Arrangement,
    /// Of a thinned tensor: its layout, and how many of its rows are whole.
    thinning: Option<(Layout, usize)>,
}

type Directory = FxHashMap<(Key, Key), Listed>;

struct StoredStep {
    batch: Batch,
    /// How many tokens its longest request has had by its end.
    context: usize,
    directory: Arc<Directory>,
    blobs: Box<[Blob]>,
}

pub struct Stored {
    /// By replica, the rank that is read.
    ranks: FxHashMap<usize, Rank>,
    model: Arc<Model>,
    /// `None` for a step whose tensors have no row for each token.
    steps: FxHashMap<StepId, Option<StoredStep>>,
    latest_directory: Arc<Directory>,
}

/// A complex number is read as its two parts.
pub fn dtype_of_parts(tensor: &Tensor) -> Dtype {
    if tensor.layout.dtype.is_float() { tensor.layout.dtype.clone() } else { Dtype::F32 }
}

/// `None` unless it has a row for each token of the step.
pub fn batch_of(graph: &Graph, tokens: &Tokens, id: StepId) -> Option<Batch> {
    graph.batch.filter(|batch| tokens.steps.get(&id).is_some_and(|it| it.rows(Unit::Token).len() == batch.tokens()))
}

impl Stored {
    pub fn new(ranks: FxHashMap<usize, Rank>, model: Arc<Model>) -> Self {
        Self { ranks, model, steps: FxHashMap::default(), latest_directory: Arc::default() }
    }

    pub fn load(&mut self, tokens: &Tokens, wanted: &BTreeSet<StepId>) -> Result<()> {
        let lacking: Vec<StepId> = wanted.iter().copied().filter(|step| !self.steps.contains_key(step)).collect();
        for lot in lacking.chunks(4 * rayon::current_num_threads()) {
            let read = lot.par_iter().map(|&id| self.read_step(tokens, id)).collect::<Result<Vec<_>>>()?;
            for (&id, mut step) in lot.iter().zip(read) {
                if let Some(step) = &mut step {
                    if step.directory != self.latest_directory {
                        self.latest_directory = step.directory.clone();
                    }
                    step.directory = self.latest_directory.clone();
                }
                self.steps.insert(id, step);
            }
        }
        Ok(())
    }

    pub fn keep_only(&mut self, wanted: &BTreeSet<StepId>) {
        self.steps.retain(|step, _| wanted.contains(step));
    }

    fn read_step(&self, tokens: &Tokens, id: StepId) -> Result<Option<StoredStep>> {
        let Some(rank) = self.ranks.get(&id.replica) else { return Ok(None) };
        let graph = Graph::new(rank.step(id.number)?, self.model.clone());
        let Some(batch) = batch_of(&graph, tokens, id) else { return Ok(None) };
        let (mut directory, mut places) = (Directory::default(), FxHashMap::<Blob, usize>::default());
        let mut blobs = Vec::new();
        for site in graph.attention() {
            for value in &site.values {
                let Some(tensor) = graph.tensor(value.node) else { continue };
                let (blob, thinning) = match &tensor.content {
                    Content::Elements(blob) => (blob, None),
                    Content::Thinned { whole_rows, blob } => (blob, Some((tensor.layout.clone(), *whole_rows))),
                    _ => continue,
                };
                let blob = *places.entry(*blob).or_insert_with(|| {
                    blobs.push(*blob);
                    blobs.len() - 1
                });
                let listed = Listed {
                    blob,
                    dtype: dtype_of_parts(tensor),
                    arrangement: batch.arrangement_of(&tensor.layout),
                    thinning,
                };
                directory.insert((site.id, value.id), listed);
            }
        }
        let positions = tokens.steps[&id].rows(Unit::Token).iter().flatten().map(|token| token.position as usize);
        let context = positions.max().map_or(0, |last| last + 1);
        Ok(Some(StoredStep { batch, context, directory: Arc::new(directory), blobs: blobs.into() }))
    }

    pub fn reader(&self, site: Key) -> Reader<'_> {
        Reader { stored: self, site, opened: FxHashMap::default() }
    }
}

/// Reads one site. A tensor's checksum is verified once, however many requests have rows in it.
pub struct Reader<'a> {
    stored: &'a Stored,
    site: Key,
    opened: FxHashMap<(StepId, Source), Option<Opened<'a>>>,
}

struct Opened<'a> {
    bytes: Bytes<'a>,
    dtype: &'a Dtype,
    rows: TokenRows,
    thinning: Option<&'a (Layout, usize)>,
}

impl<'a> Reader<'a> {
    /// A row for each of `rows`, in which the pieces of each head stand side by side. `None` if the dump lacks one.
    pub fn heads(&mut self, pieces: &[Piece], rows: &[Row]) -> Result<Option<Array2<f32>>> {
        let head_width: usize = pieces.iter().map(|piece| piece.width).sum();
        let mut heads = Array2::zeros((rows.len(), pieces[0].starts.len() * head_width));
        let (width, mut offset) = (heads.ncols(), 0);
        for piece in pieces {
            let spans = piece.spans(offset, head_width);
            let mut matrix_rows =
                heads.as_slice_mut().expect("a new matrix is in the standard layout").chunks_exact_mut(width);
            for of_step in rows.chunk_by(|a, b| a.step == b.step) {
                let Some(opened) = self.open(of_step[0].step, piece.source)? else { return Ok(None) };
                for (row, numbers) in of_step.iter().zip(&mut matrix_rows) {
                    if opened.decode(row.index, &spans, numbers).is_none() {
                        return Ok(None);
                    }
                }
            }
            offset += piece.width;
        }
        Ok(Some(heads))
    }

    /// The piece's channels in one row, which may have only a rough copy. `None` if it has not even that.
    pub fn rough_heads(&mut self, piece: &Piece, row: Row) -> Result<Option<Vec<RoughElement>>> {
        let Some(opened) = self.open(row.step, piece.source)? else { return Ok(None) };
        let channels = piece.starts.iter().flat_map(|&start| start..start + piece.width);
        Ok(channels.map(|channel| opened.rough_element(row.index, channel)).collect())
    }

    /// The sketch of one row of a value.
    pub fn block_sums(&mut self, source: Source, row: Row) -> Result<Option<Vec<BlockSum>>> {
        Ok(self.open(row.step, source)?.and_then(|opened| opened.block_sums(row.index, source.width)))
    }

    fn open(&mut self, id: StepId, source: Source) -> Result<Option<&Opened<'a>>> {
        let (stored, site) = (self.stored, self.site);
        let find = || {
            let step = stored.steps.get(&id)?.as_ref()?;
            let Listed { blob, dtype, arrangement, thinning } = step.directory.get(&(site, source.value))?;
            let elements = thinning
                .as_ref()
                .map_or(step.blobs[*blob].len as usize / dtype.size(), |(layout, _)| layout.elements());
            let rows = step.batch.rows_in(*arrangement, elements, source.width, step.context)?;
            Some((&step.blobs[*blob], dtype, rows, thinning.as_ref()))
        };
        Ok(match self.opened.entry((id, source)) {
            Entry::Occupied(known) => known.into_mut().as_ref(),
            Entry::Vacant(place) => {
                let open = |(blob, dtype, rows, thinning)| {
                    Ok(Opened { bytes: stored.ranks[&id.replica].source.bytes(blob)?, dtype, rows, thinning })
                };
                place.insert(find().map(open).transpose()?).as_ref()
            }
        })
    }
}

impl Opened<'_> {
    /// `None` if the token's row was only sketched.
    fn decode(&self, token: usize, spans: &[Span], numbers: &mut [f32]) -> Option<()> {
        for Span { channels, column } in spans {
            let mut done = 0;
            while done < channels.len() {
                let (position, side_by_side) = self.rows.find(token, channels.start + done);
                let bytes = self.bytes_from(position)?;
                let count = side_by_side.min(channels.len() - done).min(bytes.len() / self.dtype.size());
                self.decode_bytes(bytes, &mut numbers[column + done..][..count]);
                done += count;
            }
        }
        Some(())
    }

    fn rough_element(&self, token: usize, channel: usize) -> Option<RoughElement> {
        let (position, _) = self.rows.find(token, channel);
        if let Some(bytes) = self.bytes_from(position) {
            return Some(RoughElement { value: self.dtype.float_at(bytes, 0) as f32, step: 0.0 });
        }
        let (layout, whole_rows) = self.thinning?;
        Thinned::new(layout, *whole_rows, &self.bytes).rough_element(position)
    }

    /// A token has `width` channels, which may lie in several of the tensor's rows.
    fn block_sums(&self, token: usize, width: usize) -> Option<Vec<BlockSum>> {
        let Some((layout, whole_rows)) = self.thinning else {
            let mut numbers = vec![0.0; width];
            self.decode(token, &[Span { channels: 0..width, column: 0 }], &mut numbers)?;
            return Some(BlockSum::of_channels(0..width, numbers.chunks(BLOCK).map(signed_sum)).collect());
        };
        let (thinned, of_row) = (Thinned::new(layout, *whole_rows, &self.bytes), layout.width());
        let mut blocks = Vec::new();
        for first in (0..width).step_by(of_row) {
            let (position, side_by_side) = self.rows.find(token, first);
            if !position.is_multiple_of(of_row) || side_by_side < of_row {
                return None;
            }
            blocks.extend(BlockSum::of_channels(first..first + of_row, thinned.sums(position / of_row)));
        }
        Some(blocks)
    }

    fn bytes_from(&self, position: usize) -> Option<&[u8]> {
        let Some((layout, whole_rows)) = self.thinning else {
            return Some(&self.bytes[position * self.dtype.size()..]);
        };
        let row = Thinned::new(layout, *whole_rows, &self.bytes).row(position / layout.width())?;
        Some(&row[position % layout.width() * self.dtype.size()..])
    }

    fn decode_bytes(&self, bytes: &[u8], numbers: &mut [f32]) {
        if self.dtype.fits_f32() {
            return self.dtype.decode_f32(bytes, numbers);
        }
        for (index, number) in numbers.iter_mut().enumerate() {
            *number = self.dtype.float_at(bytes, index) as f32;
        }
    }
}
