//! Compares two attention masks by the places that they block.

use probe_core::dtype::Dtype;
use probe_core::error::Result;
use probe_core::summary::{self, Sketch};
use probe_core::value::Layout;

use crate::align::View;
use crate::base::Both;
use crate::base::tuning::HIGHEST_MASK;

/// In how many places, at least, one run blocks and the other does not. Some kernels block on True and some on
/// False, so a bool may be read either way.
pub fn disagreements(masks: Both<&View<'_>>, blocked: Both<u64>) -> Result<u64> {
    let is_bool = masks.map(|mask| mask.layout().dtype == Dtype::Bool);
    let flags = masks.map(flags).transpose()?;
    let readings = if is_bool.any(|is_bool| is_bool) { &[false, true][..] } else { &[false] };
    let mut fewest = u64::MAX;
    for &inverted in readings {
        let total = masks.target.layout().elements() as u64;
        let mut count =
            blocked.target.abs_diff(if inverted { total.saturating_sub(blocked.golden) } else { blocked.golden });
        if let Some(flags) = flags.as_ref().map(Option::as_ref).complete() {
            count = flags.target.iter().zip(flags.golden).filter(|(t, g)| (t != g) != inverted).count() as u64;
        } else if let (0, Some(groups)) = (count, View::common_groups(masks)) {
            let sketch = |run| unit_sketch(masks[run], flags[run].as_deref(), inverted && is_bool[run], groups);
            count = Both::from_fn(sketch).transpose()?.complete().map_or(0, buckets_apart);
        }
        fewest = fewest.min(count);
    }
    Ok(fewest)
}

/// For each element, whether it blocks.
fn flags(mask: &View<'_>) -> Result<Option<Vec<bool>>> {
    let blocks = |bytes: &[u8], index: usize| match &mask.layout().dtype {
        Dtype::Bool => bytes[index] == 0,
        dtype => dtype.float_at(bytes, index) <= HIGHEST_MASK,
    };
    Ok(mask.elements()?.map(|bytes| (0..mask.layout().elements()).map(|index| blocks(&bytes, index)).collect()))
}

/// The sketch that the mask would have with -1 in its blocked places.
fn unit_sketch(mask: &View<'_>, flags: Option<&[bool]>, inverted: bool, groups: usize) -> Result<Option<Sketch>> {
    if let Some(flags) = flags {
        let bytes: Vec<u8> = flags.iter().map(|&blocks| if blocks != inverted { -1i8 as u8 } else { 0 }).collect();
        return Ok(Some(
            summary::summarize(&Layout::contiguous(Dtype::I8, &mask.layout().shape), &bytes, groups).sketch,
        ));
    }
    if !mask.layout().dtype.is_float() {
        return Ok(None);
    }
    let size = mask.tensor.stats.map_or(1.0, |stats| (-stats.min).max(1.0)) as f32;
    Ok(mask
        .sketch(groups)?
        .map(|sketch| Sketch { values: sketch.values.iter().map(|sum| sum / size).collect(), ..sketch }))
}

fn buckets_apart(Both { target, golden }: Both<Sketch>) -> u64 {
    if target.values.len() != golden.values.len() {
        return 0;
    }
    let pairs = (0..target.groups()).flat_map(|group| target.group(group).1.iter().zip(golden.group(group).1));
    pairs.filter(|(t, g)| (*t - *g).abs() > 0.5).count() as u64
}
