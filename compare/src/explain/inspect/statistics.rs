//! The statistics of a pair, over the rows that were compared.

use probe_core::summary;
use probe_core::value::Stats;

use crate::align::{View, Views};
use crate::base::{Both, Result};

/// With words for the rows that they cover, unless those are all. Both runs' figures cover the same rows.
pub fn compared_statistics(views: &Views<'_>) -> Result<(Both<Option<Stats>>, &'static str)> {
    let as_stored = views.runs.as_ref().map(|view| view.tensor.stats);
    let Some(padding) = &views.padding else {
        return Ok((as_stored, if views.is_whole() { "" } else { "of the rows that were compared" }));
    };
    let layouts = views.runs.as_ref().map(View::layout);
    let have_these_rows = layouts.all(|layout| layout.rows() == padding.len() && layout.dtype.is_numeric());
    let (Some(bytes), true) = (views.elements()?, have_these_rows) else { return Ok((as_stored, "with the padding")) };
    let without_padding = Both::from_fn(|run| {
        let rows = bytes[run].chunks(layouts[run].width() * layouts[run].dtype.size()).zip(padding);
        let real: Vec<&[u8]> = rows.filter(|(_, is_padding)| !**is_padding).map(|(row, _)| row).collect();
        Some(summary::stats(layouts[run], &real.concat()))
    });
    Ok((without_padding, "of the rows that were compared"))
}
