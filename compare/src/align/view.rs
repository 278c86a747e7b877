//! Tensors as they are compared: recorded ones, or rows and columns that were gathered from recorded ones.

use std::borrow::Cow;

use probe_core::channels::ChannelSketch;
use probe_core::dtype::Dtype;
use probe_core::dump::{Bytes, Rank, StoredRows, Unverified};
use probe_core::error::Result;
use probe_core::pixels;
use probe_core::summary::{self, ACTIVATION_GROUPS, Sketch};
use probe_core::value::{Content, Layout, Stats, Tensor, content_hash};

use super::gathering::{Gathering, completed};
use crate::base::Both;

pub struct View<'a> {
    pub tensor: Cow<'a, Tensor>,
    payload: Payload<'a>,
}

enum Payload<'a> {
    Recorded(&'a Rank),
    Elements(Vec<u8>),
    Sketch(Sketch),
    Nothing,
}

pub struct Views<'a> {
    pub runs: Both<View<'a>>,
    /// The target's tensor as it was recorded.
    pub whole: Layout,
    /// Where the golden run has only some of the target's rows.
    kept: Option<Kept>,
    /// For each row of the views, whether it is padding.
    pub padding: Option<Vec<bool>>,
    /// The channels have been moved last, in the views and in `whole`, so that each row is a pixel or a frame.
    pub is_by_pixel: bool,
    /// The golden values were added up over ranks, so no rank held them.
    pub is_summed: bool,
    /// The target's rank holds one term of a sum over ranks, and the views are of that sum.
    pub is_completed: bool,
}

struct Kept {
    rows: Vec<usize>,
    /// The elements of one of these rows.
    width: usize,
}

impl<'a> View<'a> {
    pub fn recorded(rank: &'a Rank, tensor: &'a Tensor) -> Self {
        Self { tensor: Cow::Borrowed(tensor), payload: Payload::Recorded(rank) }
    }

    /// For a tensor whose step is not kept.
    pub(crate) fn recorded_copy(rank: &'a Rank, tensor: &Tensor) -> Self {
        Self { tensor: Cow::Owned(tensor.clone()), payload: Payload::Recorded(rank) }
    }

    pub(crate) fn of_elements(layout: Layout, bytes: Vec<u8>) -> Self {
        let stats = layout.dtype.is_numeric().then(|| summary::stats(&layout, &bytes));
        let tensor = Tensor { stats, hash: Some(content_hash(&bytes)), ..Tensor::of_layout(layout) };
        Self { tensor: Cow::Owned(tensor), payload: Payload::Elements(bytes) }
    }

    /// Rows of a sketch say nothing of their extremes or their mean. The bits are those of the tensors that they
    /// were taken from.
    fn of_sketch(layout: Layout, sketch: Sketch, significant_bits: Option<u8>) -> Self {
        let norm = (0..sketch.groups()).map(|group| f64::from(sketch.group(group).0).powi(2)).sum::<f64>().sqrt();
        let stats = Stats { min: f64::NAN, max: f64::NAN, mean: f64::NAN, norm, significant_bits, ..Stats::default() };
        let tensor = Tensor { stats: Some(stats), ..Tensor::of_layout(layout) };
        Self { tensor: Cow::Owned(tensor), payload: Payload::Sketch(sketch) }
    }

    pub fn layout(&self) -> &Layout {
        &self.tensor.layout
    }

    /// In row-major order, if they were kept.
    pub fn elements(&self) -> Result<Option<Bytes<'_>>> {
        match &self.payload {
            Payload::Recorded(rank) => rank.elements(&self.tensor),
            Payload::Elements(bytes) => Ok(Some(Bytes::Borrowed(bytes))),
            Payload::Sketch(_) | Payload::Nothing => Ok(None),
        }
    }

    /// The same, for a reader that will go through all of them.
    pub(crate) fn unverified_elements(&self) -> Result<Option<Unverified<'_>>> {
        match (&self.payload, &self.tensor.content) {
            (Payload::Recorded(rank), Content::Elements(blob)) => rank.source.unverified_bytes(blob).map(Some),
            _ => Ok(self.elements()?.map(Unverified::passed)),
        }
    }

    /// The groups of its sketch, if a sketch is all that there is.
    pub(crate) fn sketch_groups(&self) -> Option<usize> {
        match (&self.payload, self.tensor.content) {
            (Payload::Sketch(sketch), _) => Some(sketch.groups()),
            (Payload::Recorded(_), Content::Sketch { groups, .. }) => Some(groups),
            _ => None,
        }
    }

    /// The groups in which two views can be compared, if either is only a sketch.
    pub(crate) fn common_groups(views: Both<&Self>) -> Option<usize> {
        views.map(Self::sketch_groups).into_iter().flatten().min()
    }

    /// A sketch of at most `most_groups` groups, unless it was stored folded into more.
    pub(crate) fn sketch(&self, most_groups: usize) -> Result<Option<Sketch>> {
        let layout = self.layout();
        match &self.payload {
            Payload::Recorded(rank) => rank.sketch(&self.tensor, most_groups),
            Payload::Elements(bytes) => {
                Ok(layout.dtype.is_numeric().then(|| summary::summarize(layout, bytes, most_groups).sketch))
            }
            Payload::Sketch(sketch) => Ok(Some(sketch.clone().folded(layout, most_groups))),
            Payload::Nothing => Ok(None),
        }
    }

    /// For a view whose rows are pixels. It is empty where the recorder made none, or the pixels were gathered.
    pub(crate) fn channel_sketch(&self) -> Result<ChannelSketch> {
        match &self.payload {
            Payload::Recorded(rank) => rank.channel_sketch(&self.tensor),
            Payload::Elements(bytes) => Ok(summary::summarize_pixels(self.layout(), bytes).channels),
            Payload::Sketch(_) | Payload::Nothing => Ok(ChannelSketch::default()),
        }
    }

    /// The same tensor with its channels last. A summary must have been sketched so.
    fn by_pixel(self) -> Result<Self> {
        if let Some(tensor) = self.tensor.as_sketched() {
            return Ok(Self { tensor: Cow::Owned(tensor), payload: self.payload });
        }
        let moved = self.elements()?.map(|bytes| pixels::channels_last(self.layout(), &bytes));
        let layout = self.layout().channels_last();
        let tensor = Tensor { layout, content: Content::Absent, ..self.tensor.into_owned() };
        Ok(Self { tensor: Cow::Owned(tensor), payload: moved.map_or(Payload::Nothing, Payload::Elements) })
    }

    fn complete(&mut self, other_terms: &[f64]) -> Result<()> {
        let Layout { dtype, shape, .. } = self.layout();
        if let Some(sums) = self.elements()?.map(|term| completed(dtype, &term, other_terms)) {
            *self = Self::of_elements(Layout::contiguous(Dtype::F32, shape), sums);
        }
        Ok(())
    }

    /// `None` if it has neither elements nor a sketch with a group for each row.
    fn cut(&self, kept: &Kept, layout: Layout) -> Result<Option<Self>> {
        if let Some(bytes) = self.elements()? {
            let size = kept.width * layout.dtype.size();
            let rows = kept.rows.iter().map(|row| &bytes[row * size..][..size]);
            return Ok(Some(Self::of_elements(layout, rows.collect::<Vec<_>>().concat())));
        }
        if let Payload::Recorded(rank) = self.payload
            && let Some(stored) = StoredRows::read(&*rank.source, &self.tensor)?
        {
            return Ok(stored.copy_rows(&kept.rows, kept.width).map(|bytes| Self::of_elements(layout, bytes)));
        }
        let whole = self.layout();
        let sketch = self.sketch(ACTIVATION_GROUPS)?;
        let Some(sketch) = sketch.filter(|sketch| sketch.groups() == whole.rows() && layout.width() == whole.width())
        else {
            return Ok(None);
        };
        let size = kept.width / whole.width() * (1 + sketch.buckets);
        let values = kept.rows.iter().flat_map(|row| &sketch.values[row * size..][..size]).copied().collect();
        let significant_bits = self.tensor.stats.and_then(|stats| stats.significant_bits);
        let mut cut = Self::of_sketch(layout, Sketch { values, ..sketch }, significant_bits);
        // A sketch does not say which rows hold its NaNs, so they count against those that are left.
        if let Some((stats, of_whole)) = cut.tensor.to_mut().stats.as_mut().zip(self.tensor.stats) {
            (stats.nan, stats.pos_inf) = (of_whole.nan, of_whole.pos_inf);
        }
        Ok(Some(cut))
    }
}

impl<'a> Views<'a> {
    pub(crate) fn whole(runs: Both<View<'a>>, padding: Option<Vec<bool>>) -> Self {
        Self {
            whole: runs.target.layout().clone(),
            runs,
            kept: None,
            padding,
            is_by_pixel: false,
            is_summed: false,
            is_completed: false,
        }
    }

    pub(super) fn by_pixel(runs: Both<View<'a>>) -> Result<Self> {
        Ok(Self { is_by_pixel: true, ..Self::whole(runs.map(View::by_pixel).transpose()?, None) })
    }

    /// `by_pixel` is only for a gathering of whole samples.
    pub(super) fn gathered(
        target: View<'a>,
        gathering: &Gathering,
        padding: Option<Vec<bool>>,
        by_pixel: bool,
    ) -> Result<Option<Self>> {
        let oriented = |view: View<'a>| if by_pixel { view.by_pixel() } else { Ok(view) };
        let as_recorded = gathering.layout(target.layout());
        let layout = if by_pixel { as_recorded.channels_last() } else { as_recorded.clone() };
        let target = oriented(target)?;
        let whole = target.layout().clone();
        let golden = match gathering.elements()? {
            Some((dtype, bytes)) => oriented(View::of_elements(Layout::contiguous(dtype, &as_recorded.shape), bytes))?,
            None => match gathering.sketch(whole.width(), by_pixel)? {
                Some(sketch) => View::of_sketch(layout.clone(), sketch, gathering.significant_bits()),
                None => return Ok(None),
            },
        };
        let is_summed = gathering.is_sum;
        let mut views = if layout.elements() == whole.elements() && !target.tensor.content.is_thinned() {
            Self { is_summed, ..Self::whole(Both::new(target, golden), padding) }
        } else {
            let kept = Kept { rows: gathering.rows.clone(), width: gathering.width };
            let Some(target) = target.cut(&kept, Layout::contiguous(whole.dtype.clone(), &layout.shape))? else {
                return Ok(None);
            };
            Self { whole, kept: Some(kept), is_summed, ..Self::whole(Both::new(target, golden), None) }
        };
        views.is_by_pixel = by_pixel;
        if let Some(other_terms) = gathering.other_terms()? {
            views.runs.target.complete(&other_terms)?;
            views.runs.golden.complete(&other_terms)?;
            views.is_completed = true;
        }
        Ok(Some(views))
    }

    /// `None` unless both runs kept them.
    pub fn elements(&self) -> Result<Option<Both<Bytes<'_>>>> {
        Ok(self.runs.as_ref().map(View::elements).transpose()?.complete())
    }

    pub fn is_whole(&self) -> bool {
        self.kept.is_none()
    }

    /// Where an element of the views lies in the target's whole tensor.
    pub(crate) fn position_in_whole(&self, position: usize) -> usize {
        self.kept
            .as_ref()
            .map_or(position, |kept| kept.rows[position / kept.width] * kept.width + position % kept.width)
    }

    pub(crate) fn row_in_whole(&self, row: usize) -> usize {
        self.position_in_whole(row * self.runs.target.layout().width()) / self.whole.width()
    }

    /// Where an element of the whole tensor lies in the views; `None` where the golden run has nothing.
    pub(crate) fn position_in_views(&self, position: usize) -> Option<usize> {
        let Some(kept) = &self.kept else { return Some(position) };
        Some(kept.rows.binary_search(&(position / kept.width)).ok()? * kept.width + position % kept.width)
    }

    pub(crate) fn is_padding(&self, row: usize) -> bool {
        self.padding.as_ref().is_some_and(|padding| padding[row])
    }
}
