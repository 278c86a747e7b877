//! Measures the q, the k and the v of a fused product apart, since a large q hides a wrong v.

use probe_core::dump::{Bytes, Side, Unverified};
use probe_core::error::Result;

use super::elements::{self, Elements, Reading};
use super::metrics::{Basis, Metrics};
use super::rows::Rows;
use super::step::{Found, MeasuredStep};
use super::values::Difference;
use crate::align::{Plan, View, Views};
use crate::base::Both;
use crate::base::tuning::{OUTLIER_SIZE, SHORTEST_ROW};
use crate::semantics::axes::Batch;
use crate::semantics::fused::{self, FusedProduct, Part, Sections};
use crate::semantics::roles::Role;

pub(super) fn measure(plan: &Plan, step: &mut MeasuredStep, roles: &[Role], batch: Option<Batch>) -> Result<()> {
    for product in fused::products(&plan.steps.target, roles) {
        let result = plan.entries.iter().position(|entry| (entry.call, entry.side) == (product.call, Side::Outputs));
        let Some(pair) = result.map(|pair| step.original(pair)) else { continue };
        if let Found::New(Difference::Floats(metrics)) = &mut step.pairs[pair].found
            && metrics.basis == Basis::Elements
            && !metrics.is_identical()
            && let Some(views) = plan.views(pair)?
        {
            metrics.parts = of_views(&views, &product, batch, metrics.common_mode)?;
        }
    }
    Ok(())
}

fn of_views(
    views: &Views<'_>,
    product: &FusedProduct,
    batch: Option<Batch>,
    common_mode: f32,
) -> Result<Vec<(Part, Metrics)>> {
    let Some(bytes) = views.runs.as_ref().map(View::elements).transpose()?.complete() else { return Ok(Vec::new()) };
    let layouts = views.runs.as_ref().map(View::layout);
    let (width, axis) = (layouts.target.width(), batch.and_then(|batch| batch.axis_of(&views.whole)));
    if width != views.whole.width() || width != layouts.golden.width() {
        return Ok(Vec::new());
    }
    let sections =
        clearest(product.possible_sections(), &layouts.golden.decoded_row(&bytes.golden, layouts.golden.rows() - 1));
    let of_part = |(part, channels): (Part, Vec<std::ops::Range<usize>>)| {
        let own_width: usize = channels.iter().map(|range| range.len()).sum();
        let copies = Both::from_fn(|run| {
            let size = layouts[run].dtype.size();
            let rows = bytes[run].chunks_exact(width * size);
            let pieces =
                rows.flat_map(|row| channels.iter().map(move |range| &row[range.start * size..range.end * size]));
            Unverified::passed(Bytes::Owned(pieces.collect::<Vec<_>>().concat()))
        });
        let sides = Both::from_fn(|run| Elements::of(&layouts[run].dtype, &copies[run]));
        let (mut metrics, mut sums) = elements::measure(
            sides,
            Reading { width: own_width, padding: views.padding.as_deref(), ..Reading::default() },
        );
        sums.iter_mut().for_each(|row| row.start = row.start / own_width * width);
        metrics.by_row = Rows::of(&sums, views, axis, usize::MAX);
        metrics.worst_row = views.row_in_whole(metrics.worst_row as usize) as u32;
        metrics.worst_channel = channels.into_iter().flatten().nth(metrics.worst_channel as usize).unwrap_or(0) as u32;
        (part, Metrics { common_mode, ..metrics })
    };
    let is_wide = |(_, channels): &(Part, Vec<std::ops::Range<usize>>)| {
        channels.iter().map(|range| range.len()).sum::<usize>() >= SHORTEST_ROW
    };
    Ok(Part::ALL.into_iter().zip(sections).filter(is_wide).map(of_part).collect())
}

/// The sections whose sizes in a golden row are furthest apart. The first stands unless another is clearly better.
fn clearest(mut possible: Vec<Sections>, row: &[f64]) -> Sections {
    let contrast = |sections: &Sections| {
        let sizes = sections.each_ref().map(|channels| {
            let values = || channels.iter().flat_map(|range| &row[range.clone()]);
            values().map(|value| value.abs()).sum::<f64>() / values().count() as f64
        });
        sizes.into_iter().fold(0.0, f64::max) / sizes.into_iter().fold(f64::MAX, f64::min)
    };
    let contrasts: Vec<f64> = possible.iter().map(contrast).collect();
    let best = (0..possible.len()).max_by(|&a, &b| contrasts[a].total_cmp(&contrasts[b])).unwrap_or(0);
    possible.swap_remove(if contrasts[best] > OUTLIER_SIZE * contrasts[0] { best } else { 0 })
}
