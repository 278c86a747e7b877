//! Compares one value of the target with one of the golden run, by the best means that both allow.

use std::hash::BuildHasher;

use probe_core::dtype::Dtype;
use probe_core::dump::Unverified;
use probe_core::error::Result;
use probe_core::format::record::CallKind;
use probe_core::summary::{ACTIVATION_GROUPS, BUCKETS, significant_bits};
use probe_core::value::{Layout, Tensor, Value};
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::derivation::Sample;
use super::elements::{self, Elements, RowFormat};
use super::metrics::{Element, ElementMetrics, Metrics};
use super::pictures::Picture;
use super::rows::Rows;
use super::{huge, masks, row_means, sketches, statistics};
use crate::align::{Skip, View, Views};
use crate::base::Both;
use crate::base::precision::Precision;
use crate::base::tuning::{QUANTISED_REACH, SHORTEST_ROW};
use crate::import;
use crate::semantics::axes::TokenAxis;
use crate::semantics::masks::{blocked_counts, fill_value, is_masked};

/// How many elements are looked at to see how many bits a tensor uses.
const SAMPLED_ELEMENTS: usize = 256;
const MOST_REPLACEMENTS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Difference {
    /// Scalars, masks or raw bytes that agree.
    Equal,
    /// Measured values, which rounding may touch.
    Floats(Box<Metrics>),
    /// Ids and indexes, which must agree exactly.
    Integers(Box<Metrics>),
    Mask {
        disagreements: u64,
    },
    Shape,
    Scalar,
    /// A module's flags and text mostly choose among ways to the same result, so they may differ at no cost.
    Setting,
    Checksum,
    /// Floats of which nothing is known but that their checksums differ, as any rounding makes them.
    Unmeasured,
    Skipped(Skip),
}

impl Difference {
    pub fn metrics(&self) -> Option<&Metrics> {
        match self {
            Self::Floats(metrics) | Self::Integers(metrics) => Some(metrics),
            _ => None,
        }
    }

    pub fn is_identical(&self) -> bool {
        *self == Self::Equal || self.metrics().is_some_and(Metrics::is_identical)
    }
}

/// For two values of which at most one is a tensor.
pub(super) fn compare_scalars(values: Both<&Value>, kind: CallKind) -> Difference {
    let equal_or = |is_equal: bool, otherwise: Difference| if is_equal { Difference::Equal } else { otherwise };
    // The user saved this very value, so no difference in it is beside the point.
    let unless_saved = |difference| if kind == CallKind::Saved { Difference::Scalar } else { difference };
    match (values.target, values.golden) {
        (Value::Tensor(_), _) | (_, Value::Tensor(_)) => unless_saved(Difference::Skipped(Skip::OtherKind)),
        (Value::Int(_), Value::Int(_)) => equal_or(values.are_equal(), Difference::Scalar),
        (Value::Bool(_), Value::Bool(_)) if kind == CallKind::Module => {
            equal_or(values.are_equal(), Difference::Setting)
        }
        _ => match values.map(number).complete() {
            Some(numbers) => equal_or(same_number(numbers.target, numbers.golden), Difference::Scalar),
            None => equal_or(values.are_equal(), unless_saved(Difference::Setting)),
        },
    }
}

/// A float that a call returned was computed, and so has its rounding.
pub(super) fn compare_results(numbers: Both<f64>) -> Result<Difference> {
    let view = |number: f64| View::of_elements(Layout::contiguous(Dtype::F64, &[]), number.to_le_bytes().into());
    compare_tensors(&Views::whole(numbers.map(view), None), None)
}

pub(super) fn precision_of(tensor: &Tensor) -> Option<Precision> {
    if let Some(precision) = import::rounded_to(tensor) {
        return Some(precision);
    }
    match tensor.layout.dtype.complex_part().unwrap_or(&tensor.layout.dtype) {
        Dtype::I8 => Some(Precision::Int8),
        dtype => Precision::of_float(dtype),
    }
}

fn number(value: &Value) -> Option<f64> {
    match *value {
        Value::Bool(flag) => Some(u8::from(flag).into()),
        Value::Int(number) => Some(number as f64),
        Value::Float(number) => Some(number),
        _ => None,
    }
}

/// A scale may have been worked out in float32, and a mask's fill value follows the run's dtype.
fn same_number(a: f64, b: f64) -> bool {
    let is_mask_fill = |x: f64| x <= Dtype::F32.mask_limit() || x == -65504.0;
    let close = (a - b).abs() <= f64::from(f32::EPSILON) * a.abs().min(b.abs());
    a == b || (a.is_nan() && b.is_nan()) || close || (is_mask_fill(a) && is_mask_fill(b))
}

/// Axes of length one do not count, nor does flattening the leading axes, as in `[b, s, h]` against `[b × s, h]`.
fn same_shape(a: &Layout, b: &Layout) -> bool {
    let squeezed = |layout: &Layout| layout.shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    let flattened = a.elements() == b.elements() && a.width() == b.width() && a.shape.len() != b.shape.len();
    a.shape == b.shape || flattened || squeezed(a) == squeezed(b)
}

/// An int8 tensor that spreads over its range holds quantised activations, where rounding flips the last digit.
fn is_quantized(tensor: &Tensor) -> bool {
    tensor.layout.dtype == Dtype::I8
        && tensor.stats.is_some_and(|stats| stats.min < -QUANTISED_REACH && stats.max > QUANTISED_REACH)
}

pub(super) fn compare_tensors(views: &Views<'_>, axis: Option<TokenAxis>) -> Result<Difference> {
    let runs = views.runs.as_ref();
    let tensors = runs.map(|view| &*view.tensor);
    let is_reported = tensors.any(Tensor::is_reported_only);
    let blocked = if is_reported { None } else { blocked_counts(tensors) };
    if !same_shape(&tensors.target.layout, &tensors.golden.layout) {
        let is_mask = |tensor: &Tensor| is_masked(tensor) || tensor.layout.dtype == Dtype::Bool;
        let are_masks = blocked.is_some() || (is_reported && tensors.all(is_mask));
        return Ok(if are_masks { Difference::Skipped(Skip::OtherLayout) } else { Difference::Shape });
    }
    if is_reported {
        return statistics::compare(runs);
    }
    let payloads = runs.map(View::unverified_elements).transpose()?;
    let difference = compare_payloads(views, payloads.as_ref().map(Option::as_ref).complete(), blocked, axis);
    // They are read even where the hashes agree: a damaged file must never pass for a match.
    for payload in payloads.into_iter().flatten() {
        payload.verify()?;
    }
    difference
}

/// For tensors of the same shape. `blocked` counts the blocked places, if they are masks.
fn compare_payloads(
    views: &Views<'_>,
    payloads: Option<Both<&Unverified<'_>>>,
    blocked: Option<Both<u64>>,
    axis: Option<TokenAxis>,
) -> Result<Difference> {
    let runs = views.runs.as_ref();
    let tensors = runs.map(|view| &*view.tensor);
    let elements =
        payloads.map(|payloads| Both::from_fn(|run| Elements::of(&tensors[run].layout.dtype, payloads[run])));
    let has_same_dtype = tensors.map(|tensor| &tensor.layout.dtype).are_equal();
    let hashes = tensors.map(|tensor| tensor.hash).complete().map(|hashes| hashes.are_equal());
    let same_bytes =
        hashes.or_else(|| elements.map(|it| it.target.bytes == it.golden.bytes)).filter(|_| has_same_dtype);
    if let Some((elements, parts)) = elements.zip(tensors.map(|tensor| tensor.layout.dtype.complex_part()).complete()) {
        return Ok(Difference::Floats(Box::new(of_complex(elements, parts, views.whole.width()))));
    }
    if !tensors.all(|tensor| tensor.layout.dtype.is_numeric()) {
        return Ok(match same_bytes {
            Some(true) => Difference::Equal,
            Some(false) => Difference::Checksum,
            None => Difference::Skipped(if has_same_dtype { Skip::NotRecorded } else { Skip::RawBytes }),
        });
    }
    if let Some(counts) = blocked {
        let disagreements = masks::disagreements(runs, counts)?;
        return Ok(if disagreements == 0 { Difference::Equal } else { Difference::Mask { disagreements } });
    }
    if views.padding.as_ref().is_some_and(|padding| !padding.contains(&false)) {
        return Ok(Difference::Skipped(Skip::NoRows));
    }
    let fills = tensors.map(fill_value).complete();
    let mut metrics = match elements {
        Some(elements) => of_elements(views, elements, axis, fills),
        None if (fills.is_some() || tensors.all(huge::drown_the_sketch)) && same_bytes != Some(true) => {
            return Ok(Difference::Skipped(Skip::HugeValues));
        }
        None => match of_sketches(views, axis)? {
            Ok(metrics) => metrics,
            Err(why) => return Ok(Difference::Skipped(why)),
        },
    };
    metrics.has_same_bytes = same_bytes == Some(true);
    let stats = tensors.map(|tensor| tensor.stats.unwrap_or_default());
    metrics.shares_nan_or_inf =
        stats.all(|it| it.nan > 0 || it.pos_inf > 0) && metrics.non_finite.all(|count| count > 0);
    if metrics.shares_nan_or_inf
        && metrics.special_mismatches == 0
        && metrics.rows == 0
        && views.whole.elements() > SHORTEST_ROW
    {
        return Ok(Difference::Skipped(Skip::NothingFinite));
    }
    let offset = ((stats.target.mean - stats.golden.mean) / f64::from(metrics.scale)) as f32;
    if views.padding.is_none() && fills.is_none() && offset.is_finite() && views.whole.width() >= SHORTEST_ROW {
        metrics.signals.offset = offset;
        metrics.common_mode = (stats.golden.mean.abs() as f32 / metrics.scale).min(1.0);
    }
    if fills.is_none() && !metrics.is_identical() {
        metrics.share_of_row_mean = row_means::largest_share(runs.golden, elements.map(|it| it.golden.bytes))?;
        if axis.is_none() && !views.is_by_pixel {
            metrics.likeness = row_means::likeness(runs.golden, elements.map(|it| it.golden.bytes))?;
        }
    }
    // Most channels are zero after a ReLU, and the few others are no outliers.
    if axis.is_none() && stats.golden.min == 0.0 {
        metrics.by_row.count_outliers_in_full();
    }
    let is_float = tensors.any(|tensor| tensor.layout.dtype.is_float()) || tensors.all(is_quantized);
    match elements {
        Some(elements) if !is_float => count_exactly(&mut metrics, elements, views),
        // A sketch in float32 can miss a change of one in a large id.
        None if !is_float && metrics.is_identical() && views.padding.is_none() && same_bytes == Some(false) => {
            metrics.relative_l2 = f64::MIN_POSITIVE;
        }
        _ => {}
    }
    point_into_the_whole(&mut metrics, views);
    if views.is_by_pixel {
        let picture = Picture::of(views, elements.map(|it| it.golden.bytes))?;
        if let Some(ElementMetrics { worst, .. }) = &mut metrics.elements {
            worst.position = picture.recorded_position(worst.position as usize, views.whole.width()) as u64;
        }
        metrics.picture = Some(Box::new(picture));
    }
    Ok(if is_float { Difference::Floats(Box::new(metrics)) } else { Difference::Integers(Box::new(metrics)) })
}

fn of_complex(elements: Both<Elements<'_>>, parts: Both<&Dtype>, width: usize) -> Metrics {
    let parts = Both::from_fn(|run| elements[run].with_dtype(parts[run]));
    let (metrics, _) = elements::measure(parts, RowFormat { width: 2 * width, ..RowFormat::default() });
    Metrics { by_row: Rows::single(metrics.signals.error, metrics.scale), ..metrics }
}

fn of_elements(
    views: &Views<'_>,
    elements: Both<Elements<'_>>,
    axis: Option<TokenAxis>,
    fills: Option<Both<f64>>,
) -> Metrics {
    let width = views.runs.target.layout().width();
    let token_run = if views.is_by_pixel { Some(width) } else { axis.map(|axis| axis.run) };
    let reading = RowFormat { width, token_run, padding: views.padding.as_deref(), fills };
    let (mut metrics, sums) = elements::measure(elements, reading);
    metrics.by_row = Rows::of(&sums, views, axis, usize::MAX);
    if metrics.by_row.present().next().is_none() && metrics.relative_l2 > 0.0 {
        metrics.by_row = Rows::single(metrics.signals.error, metrics.scale);
    }
    if elements.all(|side| side.dtype.is_float()) {
        let golden = elements.golden;
        metrics.held_by = elements.map(held_by).complete();
        metrics.sample = sample(views, false, |row| {
            (0..width.min(BUCKETS))
                .map(|column| golden.dtype.float_at(golden.bytes, row * width + column) as f32)
                .collect()
        });
    }
    metrics
}

fn of_sketches(views: &Views<'_>, axis: Option<TokenAxis>) -> Result<std::result::Result<Metrics, Skip>> {
    let runs = views.runs.as_ref();
    let groups = View::common_groups(runs).unwrap_or(ACTIVATION_GROUPS);
    let sketches = runs.map(|view| view.sketch(groups)).transpose()?.complete();
    let Some((sketches, stats)) = sketches.zip(runs.map(|view| view.tensor.stats).complete()) else {
        return Ok(Err(Skip::NotRecorded));
    };
    if !runs.map(|view| view.layout().width()).are_equal() || sketches.target.groups() != sketches.golden.groups() {
        return Ok(Err(Skip::OtherLayout));
    }
    let layout = runs.target.layout();
    let has_every_row = sketches.golden.groups() == layout.rows();
    let axis = axis.filter(|axis| (has_every_row || axis.tokens() == 1) && axis.run >= layout.width());
    let at_once =
        if axis.is_some() || views.is_by_pixel { 1 } else { SHORTEST_ROW.div_ceil(sketches.golden.buckets.max(1)) };
    let (mut metrics, sums) = sketches::measure(sketches.as_ref(), stats, layout, views.padding.as_deref(), at_once);
    metrics.by_row = Rows::of(&sums, views, axis, BUCKETS);
    if views.is_by_pixel && views.padding.is_none() {
        sketches::measure_channels(&mut metrics, runs.map(View::channel_sketch).transpose()?.as_ref());
    }
    if runs.all(|view| view.layout().dtype.is_float()) {
        metrics.held_by = runs.map(view_held_by).transpose()?.complete();
    }
    if has_every_row {
        metrics.sample = sample(views, true, |row| sketches.golden.group(row).1.to_vec());
    }
    Ok(Ok(metrics))
}

/// Of the last real row, since the first token attends to nothing but itself.
fn sample(views: &Views<'_>, is_sketch: bool, read_row: impl Fn(usize) -> Vec<f32>) -> Option<Box<Sample>> {
    let layout = views.runs.target.layout();
    let row = (0..layout.rows()).rfind(|&row| !views.is_padding(row)).filter(|_| layout.width() >= SHORTEST_ROW)?;
    let place = (views.whole.elements(), layout.width(), views.position_in_whole(row * layout.width()), is_sketch);
    Some(Box::new(Sample { place: FxBuildHasher.hash_one(place), values: read_row(row) }))
}

/// `None` unless most of the sampled elements are distinct enough to show it.
fn held_by(elements: Elements<'_>) -> Option<Precision> {
    // The stride is odd, so that it does not keep to one channel.
    let positions = (0..elements.len()).step_by((elements.len() / SAMPLED_ELEMENTS) | 1);
    let numbers = positions.map(|position| elements.dtype.float_at(elements.bytes, position));
    significant_bits(&numbers.filter(|number| number.is_normal()).collect::<Vec<_>>()).map(Precision::holding)
}

/// The same for a view that may be a summary.
fn view_held_by(view: &View<'_>) -> Result<Option<Precision>> {
    let of_summary = view.tensor.stats.and_then(|stats| stats.significant_bits).map(Precision::holding);
    let elements = view.unverified_elements()?;
    Ok(elements.map_or(of_summary, |payload| held_by(Elements::of(&view.layout().dtype, &payload))))
}

/// Counts again in integers, since float64 cannot tell large ones apart, and points at the first that differs.
fn count_exactly(metrics: &mut Metrics, Both { target: t, golden: g }: Both<Elements<'_>>, views: &Views<'_>) {
    if t.dtype == g.dtype && t.bytes == g.bytes {
        return;
    }
    let width = views.runs.target.layout().width();
    let mut differing = (0..t.len())
        .filter(|&index| t.dtype.integer_at(t.bytes, index) != g.dtype.integer_at(g.bytes, index))
        .filter(|&index| !views.is_padding(index / width));
    if let (Some(elements), Some(first)) = (&mut metrics.elements, differing.next()) {
        let (target, golden) = (t.dtype.float_at(t.bytes, first), g.dtype.float_at(g.bytes, first));
        elements.worst = Element { position: first as u64, target, golden };
        elements.differing = 1 + differing.count() as u64;
    }
}

/// For [`Metrics::replacements`].
pub(super) fn replacements(views: &Views<'_>) -> Result<Vec<Both<i64>>> {
    let runs = views.runs.as_ref();
    let Some(bytes) = runs.map(View::elements).transpose()?.complete() else { return Ok(Vec::new()) };
    let read = |index| Both::from_fn(|run| runs[run].layout().dtype.integer_at(&bytes[run], index) as i64);
    let differing = (0..runs.target.layout().elements()).map(read).filter(|pair| !pair.are_equal());
    let found: Vec<_> = differing.take(MOST_REPLACEMENTS + 1).collect();
    Ok(if found.len() > MOST_REPLACEMENTS { Vec::new() } else { found })
}

/// The report speaks of the target's tensor as it was recorded.
fn point_into_the_whole(metrics: &mut Metrics, views: &Views<'_>) {
    if views.is_whole() {
        return;
    }
    metrics.worst_row = views.row_in_whole(metrics.worst_row as usize) as u32;
    if let Some(elements) = &mut metrics.elements {
        elements.worst.position = views.position_in_whole(elements.worst.position as usize) as u64;
    }
}
