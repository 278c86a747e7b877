//! Attention masks, which back ends encode in different ways: as bools, or as 0 and some very low number.

use probe_core::dtype::Dtype;
use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::summary::{self, Sketch};
use probe_core::value::{Content, Layout, Tensor};

/// The highest number that is used for "never attend".
pub const HIGHEST_MASK: f64 = -9_900.0;

/// The power of ten, such as -1e9, that several places of a float tensor are filled with to mask them.
pub fn fill_value(tensor: &Tensor) -> Option<f64> {
    let stats = tensor.stats.filter(|stats| tensor.layout.dtype.is_float() && stats.min <= HIGHEST_MASK)?;
    let is_round = (-stats.min / 10f64.powf((-stats.min).log10().round()) - 1.0).abs() < 0.004;
    (is_round && stats.norm >= 1.4 * -stats.min).then_some(stats.min)
}

/// How many places an additive mask blocks, or `None` if the tensor holds anything but zero and one low number.
fn additive_blocks(tensor: &Tensor) -> Option<u64> {
    let stats = tensor.stats.filter(|stats| tensor.layout.dtype.is_float() && stats.nan == 0 && stats.pos_inf == 0)?;
    if stats.min == 0.0 && stats.max == 0.0 {
        return Some(stats.masked());
    }
    let ordinary = (tensor.layout.elements() as u64).saturating_sub(stats.masked()) as f64;
    let (by_sum, by_norm) = (stats.mean * ordinary / stats.min, (stats.norm / stats.min).powi(2));
    let two_valued = stats.min <= HIGHEST_MASK && stats.max == 0.0 && (by_sum - by_norm).abs() < 1e-4 * by_sum;
    two_valued.then(|| stats.masked().saturating_add(by_sum.round() as u64))
}

fn blocks(tensor: &Tensor) -> Option<u64> {
    match tensor.layout.dtype {
        Dtype::Bool => Some(((1.0 - tensor.stats?.mean) * tensor.layout.elements() as f64).round() as u64),
        _ => additive_blocks(tensor),
    }
}

/// How many places each side blocks, if both are masks and at least one is additive.
pub fn blocked_counts(sides: [&Tensor; 2]) -> Option<[u64; 2]> {
    let counts = [blocks(sides[0])?, blocks(sides[1])?];
    match sides.map(|side| side.layout.dtype == Dtype::Bool) {
        [true, true] => None,
        [false, false] => counts.iter().all(|&count| count > 0).then_some(counts),
        _ => Some(counts),
    }
}

/// In how many places, at least, one side blocks and the other does not. Some kernels block on True and some on
/// False, so a bool may be read either way.
pub fn disagreements(ranks: [&Rank; 2], sides: [&Tensor; 2], blocked: [u64; 2]) -> Result<u64> {
    let is_bool = sides.map(|side| side.layout.dtype == Dtype::Bool);
    let flags = [flags(ranks[0], sides[0])?, flags(ranks[1], sides[1])?];
    let groups = sides.iter().find_map(|side| match side.content {
        Content::Sketch { groups, .. } => Some(groups),
        _ => None,
    });
    let mut fewest = u64::MAX;
    for inverted in [false, true].into_iter().filter(|&inverted| !inverted || is_bool.contains(&true)) {
        let total = sides[0].layout.elements() as u64;
        let mut count = blocked[0].abs_diff(if inverted { total.saturating_sub(blocked[1]) } else { blocked[1] });
        if let [Some(target), Some(golden)] = &flags {
            count = target.iter().zip(golden).filter(|(t, g)| (t != g) != inverted).count() as u64;
        } else if let (0, Some(groups)) = (count, groups) {
            let sketch = |side: usize| {
                unit_sketch(ranks[side], sides[side], flags[side].as_deref(), inverted && is_bool[side], groups)
            };
            count = sketch(0)?.zip(sketch(1)?).map_or(0, |(target, golden)| buckets_apart(&target, &golden));
        }
        fewest = fewest.min(count);
    }
    Ok(fewest)
}

/// For each element, whether it blocks.
fn flags(rank: &Rank, mask: &Tensor) -> Result<Option<Vec<bool>>> {
    let blocks = |bytes: &[u8], index: usize| match &mask.layout.dtype {
        Dtype::Bool => bytes[index] == 0,
        dtype => dtype.float_at(bytes, index) <= HIGHEST_MASK,
    };
    Ok(rank.elements(mask)?.map(|bytes| (0..mask.layout.elements()).map(|index| blocks(&bytes, index)).collect()))
}

/// The sketch that the mask would have with -1 in its blocked places.
fn unit_sketch(
    rank: &Rank,
    mask: &Tensor,
    flags: Option<&[bool]>,
    inverted: bool,
    groups: usize,
) -> Result<Option<Sketch>> {
    if let Some(flags) = flags {
        let bytes: Vec<u8> = flags.iter().map(|&blocks| if blocks != inverted { -1i8 as u8 } else { 0 }).collect();
        return Ok(Some(summary::summarize(&Layout::contiguous(Dtype::I8, &mask.layout.shape), &bytes, groups).sketch));
    }
    let size = mask.stats.map_or(1.0, |stats| (-stats.min).max(1.0)) as f32;
    let sketch = rank.sketch(mask, groups)?.filter(|_| mask.layout.dtype.is_float());
    Ok(sketch.map(|sketch| Sketch { values: sketch.values.iter().map(|sum| sum / size).collect(), ..sketch }))
}

fn buckets_apart(target: &Sketch, golden: &Sketch) -> u64 {
    let groups = (0..target.groups()).filter(|_| target.values.len() == golden.values.len());
    let pairs = groups.flat_map(|group| target.group(group).1.iter().zip(golden.group(group).1));
    pairs.filter(|(t, g)| (*t - *g).abs() > 0.5).count() as u64
}
