//! A median over a picture takes no notice of a border or of one sample, so each of those is also judged by itself.

use rustc_hash::FxHashMap;

use super::Signal;
use super::allowance::{Allowance, RowAllowance};
use super::limits::Limits;
use super::reading::Reading;
use crate::measure::metrics::Metrics;
use crate::measure::pictures::Region;

/// A region tells more than one pixel of it does, and less than a fault that all samples share.
pub(super) fn or_of_the_whole(metrics: &Metrics, allowance: &Allowance, of_whole: Reading) -> Reading {
    let readings = of_each(metrics, allowance).unwrap_or_default();
    let Some(&worst) = readings.iter().max_by(|a, b| a.excess.total_cmp(&b.excess)) else { return of_whole };
    let spares_a_sample = readings.iter().any(|it| matches!(it.region, Some(Region::Sample(_))) && !it.is_over());
    let is_shared = of_whole.is_over() && [Signal::ERROR, Signal::GAIN].contains(&of_whole.signal) && !spares_a_sample;
    if worst.is_over() && !is_shared { worst } else { of_whole.or(worst) }
}

fn of_each(metrics: &Metrics, allowance: &Allowance) -> Option<Vec<Reading>> {
    let picture = metrics.picture.as_ref().filter(|picture| !picture.is_folded)?;
    let mut regions = FxHashMap::<Region, Vec<&RowAllowance>>::default();
    for row in &allowance.rows {
        let pixel = metrics.by_row.errors[row.index]?.row as usize;
        picture.regions_of(pixel).for_each(|region| regions.entry(region).or_default().push(row));
    }
    let read = |(region, rows): (Region, Vec<&RowAllowance>)| {
        let limits = Limits::new(allowance, rows.len());
        let signals = [Signal::REGION_ERROR, Signal::REGION_GAIN];
        Reading { region: Some(region), ..Reading::of_typical_row(rows.into_iter(), &limits, signals) }
    };
    Some(regions.into_iter().map(read).collect())
}
