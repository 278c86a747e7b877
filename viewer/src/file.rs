//! One self-contained file. Each kind of part has a budget, which goes first to what lies nearest the findings.

use std::collections::BTreeMap;

use probe_compare::Result;
use probe_compare::base::words::{counted, grouped};
use rustc_hash::FxHashSet;

use crate::overview::Overview;
use crate::page::{assemble, pack};
use crate::panel::CALLS_IN_A_RUN;
use crate::site::{Address, Part, Site};

const TABLE_BYTES: usize = 7_000_000;
const PANEL_BYTES: usize = 2_500_000;
const PICTURE_BYTES: usize = 2_000_000;
/// Pictures stop once this much has been read for them.
const TENSOR_BYTES: usize = 512 << 20;
/// The findings whose own pictures come before those of the first finding's neighbours.
const MOST_ILLUSTRATED: usize = 20;

struct Packer<'a> {
    site: &'a Site,
    parts: BTreeMap<String, String>,
    room: usize,
}

impl Packer<'_> {
    /// False once the room is used up.
    fn add(&mut self, part: Part, rank: u32, step: u64) -> Result<bool> {
        let key = part.key(rank, step);
        if self.room > 0 && !self.parts.contains_key(&key) {
            let packed = pack(&self.site.part(part, rank, step)?);
            self.room = self.room.saturating_sub(key.len() + packed.len());
            if self.room > 0 {
                self.parts.insert(key.clone(), packed);
            }
        }
        Ok(self.parts.contains_key(&key))
    }

    /// Returns how many steps have their table.
    fn add_tables(&mut self, steps: &[(u32, u64)]) -> Result<usize> {
        self.room = TABLE_BYTES;
        steps.iter().map(|&(rank, step)| self.add(Part::Table, rank, step).map(usize::from)).sum()
    }

    /// Returns how many steps have all their panels.
    fn add_panels(&mut self, spots: &[Address], steps: &[(u32, u64)]) -> Result<usize> {
        self.room = PANEL_BYTES;
        for at in spots {
            self.add(Part::Panels(at.call.unwrap_or(0) as usize / CALLS_IN_A_RUN), at.rank, at.step)?;
        }
        for (done, &(rank, step)) in steps.iter().enumerate() {
            let call = spots.iter().find(|at| (at.rank, at.step) == (rank, step)).and_then(|at| at.call).unwrap_or(0);
            let runs = self.site.open(rank, step)?.outline.calls.len().div_ceil(CALLS_IN_A_RUN);
            for run in outwards(call as usize / CALLS_IN_A_RUN, runs) {
                if !self.add(Part::Panels(run), rank, step)? {
                    return Ok(done);
                }
            }
        }
        Ok(steps.len())
    }

    /// Returns whether every tensor has its picture.
    fn add_pictures(&mut self, spots: &[Address], steps: &[(u32, u64)]) -> Result<bool> {
        self.room = PICTURE_BYTES;
        let whole_steps = steps.iter().map(|&(rank, step)| {
            let spot = spots.iter().find(|at| (at.rank, at.step) == (rank, step));
            Address { rank, step, call: None, value: spot.and_then(|at| at.value) }
        });
        let mut read = 0;
        for at in spots.iter().copied().filter(|at| at.call.is_some()).chain(whole_steps) {
            let opened = self.site.open(at.rank, at.step)?;
            let values = &opened.outline.values;
            for index in outwards(at.value.unwrap_or(0) as usize, values.len()).filter(|&index| values[index].is_tensor)
            {
                let part = Part::Picture(values[index].original as usize);
                let is_wanted = at.call.is_none_or(|call| call == values[index].call) || at.value == Some(index as u32);
                if !is_wanted || self.parts.contains_key(&part.key(at.rank, at.step)) {
                    continue;
                }
                if read > TENSOR_BYTES || !self.add(part, at.rank, at.step)? {
                    return Ok(false);
                }
                read += opened.bytes_of(index);
            }
        }
        Ok(true)
    }
}

/// The numbers below `count`, the nearest to `middle` first.
fn outwards(middle: usize, count: usize) -> impl Iterator<Item = usize> {
    let mut numbers: Vec<usize> = (0..count).collect();
    numbers.sort_by_key(|number| number.abs_diff(middle));
    numbers.into_iter()
}

pub fn html(site: &Site) -> Result<String> {
    let mut overview = Overview::new(site)?;
    let ranks = overview.heat.iter();
    let mut steps: Vec<(u32, u64)> = ranks.flat_map(|heat| heat.steps.iter().map(|&step| (heat.rank, step))).collect();
    let recorded: FxHashSet<(u32, u64)> = steps.iter().copied().collect();
    let spots = overview.start.into_iter().chain(overview.findings.iter().map(|link| link.at).take(MOST_ILLUSTRATED));
    let spots: Vec<Address> =
        spots.chain(overview.harmful_modules()).filter(|at| recorded.contains(&(at.rank, at.step))).collect();
    steps.sort_by_key(|&(rank, step)| {
        let importance = spots.iter().position(|at| (at.rank, at.step) == (rank, step)).unwrap_or(usize::MAX);
        (importance, spots.first().map_or(step, |first| first.step.abs_diff(step)), rank)
    });

    let mut packer = Packer { site, parts: BTreeMap::new(), room: 0 };
    let with_tables = packer.add_tables(&steps)?;
    let with_panels = packer.add_panels(&spots, &steps[..with_tables])?;
    let has_all_pictures = packer.add_pictures(&spots, &steps[..with_panels])? && with_panels == steps.len();

    let pictures = packer.parts.keys().filter(|key| key.starts_with("picture")).count();
    let of_steps = |count: usize| format!("{} of {}", grouped(count as u64), counted(steps.len(), "step"));
    let limits = [
        (with_tables < steps.len()).then(|| format!("the chart and tree of {}", of_steps(with_tables))),
        (with_panels < steps.len()).then(|| format!("every op's metrics in {}", of_steps(with_panels))),
        (!has_all_pictures).then(|| format!("the pictures of {}", counted(pictures, "tensor"))),
    ];
    let limits: Vec<String> = limits.into_iter().flatten().collect();
    overview.left_out = (!limits.is_empty())
        .then(|| format!("To stay small, this file holds only {}, nearest to the findings.", limits.join(", and ")));
    Ok(assemble(&overview, Some(&packer.parts)))
}
