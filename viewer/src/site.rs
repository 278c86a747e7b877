//! The dumps and what was found in them, and the parts of the page that are made from those on demand.

use std::sync::{Arc, Mutex, PoisonError};

use probe_compare::base::place::Spot;
use probe_compare::diagnose::check::Checkup;
use probe_compare::diagnose::trace::Trace;
use probe_compare::explain::inspect::{self, Picture};
use probe_compare::judge::StepView;
use probe_compare::{Comparison, Error, Result};
use probe_core::dump::{Dump, Rank};
use serde::Serialize;

use crate::opened::{Opened, Recorded};
use crate::outline::{Mark, Outline};
use crate::panel;
use crate::table::Table;

#[expect(clippy::large_enum_variant, reason = "there is one in a process")]
pub enum Study {
    Comparison(Comparison),
    Check(Checkup),
    Trace(Trace),
}

/// Where the page can go: a step, a call in it, and a value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Address {
    pub rank: u32,
    pub step: u64,
    pub call: Option<u32>,
    pub value: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Table,
    /// The panels of one run of calls.
    Panels(usize),
    Picture(usize),
}

impl Part {
    pub fn key(self, rank: u32, step: u64) -> String {
        match self {
            Self::Table => format!("table/{rank}/{step}/0"),
            Self::Panels(run) => format!("panels/{rank}/{step}/{run}"),
            Self::Picture(value) => format!("picture/{rank}/{step}/{value}"),
        }
    }
}

pub struct Site {
    /// The target, and the golden run if there is one.
    pub(crate) dumps: Vec<Dump>,
    pub(crate) study: Study,
    /// Tensor values, prompts and token ids are left out.
    pub(crate) is_redacted: bool,
    /// A reader mostly stays within one step.
    latest: Mutex<Option<Arc<Opened>>>,
}

fn absent(what: String) -> Error {
    Error::Request(format!("there is no {what}"))
}

impl Site {
    pub fn of_comparison(comparison: Comparison, is_redacted: bool) -> Self {
        let dumps = comparison.alignment.dumps().into_iter().cloned().collect();
        Self::new(dumps, Study::Comparison(comparison), is_redacted)
    }

    pub fn new(dumps: Vec<Dump>, study: Study, is_redacted: bool) -> Self {
        Self { dumps, study, is_redacted, latest: Mutex::default() }
    }

    /// Each rank's steps.
    pub(crate) fn steps(&self) -> Vec<(u32, Vec<u64>)> {
        match &self.study {
            Study::Comparison(comparison) => {
                let ranks = comparison.ranks.iter();
                ranks.map(|rank| (rank.rank, rank.steps.iter().map(|step| step.step).collect())).collect()
            }
            _ => self.dumps[0].ranks.iter().map(|rank| (rank.number(), rank.steps.clone())).collect(),
        }
    }

    /// One for each dump.
    pub(crate) fn ranks(&self, number: u32) -> Result<Vec<&Rank>> {
        let found = match &self.study {
            Study::Comparison(comparison) => comparison.alignment.ranks_numbered(number).map(Vec::from_iter),
            _ => self.dumps[0].rank(number).map(|rank| vec![rank]),
        };
        found.ok_or_else(|| absent(format!("rank {number}")))
    }

    pub(crate) fn view(&self, rank: u32, step: u64) -> Option<StepView<'_>> {
        let Study::Comparison(comparison) = &self.study else { return None };
        let rank = comparison.ranks.iter().find(|judged| judged.rank == rank)?;
        let index = rank.steps.binary_search_by_key(&step, |measured| measured.step).ok()?;
        Some(StepView { rank, measured: &rank.steps[index], judged: &rank.judged[index] })
    }

    /// The places that a check or a trace names, in its order.
    pub(crate) fn spots(&self) -> Vec<&Spot> {
        match &self.study {
            Study::Comparison(_) => Vec::new(),
            Study::Check(checkup) => checkup.findings.iter().map(|finding| &finding.spot).collect(),
            Study::Trace(trace) => trace.path.iter().map(|hop| &hop.spot).collect(),
        }
    }

    pub(crate) fn outline(&self, rank: u32, step: u64) -> Result<Outline> {
        let ranks = self.ranks(rank)?;
        if let Some(view) = self.view(rank, step) {
            return Ok(Outline::of_comparison(view));
        }
        if matches!(self.study, Study::Comparison(_)) || !ranks[0].has_step(step) {
            return Err(absent(format!("step {step}")));
        }
        let mut outline = Outline::of_step(&ranks[0].step(step)?, self.is_redacted);
        let mark = if matches!(self.study, Study::Trace(_)) { Mark::OnPath } else { Mark::Finding };
        for spot in self.spots().into_iter().filter(|spot| (spot.place.rank, spot.place.step) == (rank, step)) {
            let Address { call, value, .. } = locate(&outline, spot);
            call.into_iter().for_each(|call| outline.calls[call as usize].mark = mark);
            value.into_iter().for_each(|value| outline.values[value as usize].mark = mark);
        }
        Ok(outline)
    }

    pub(crate) fn open(&self, rank: u32, step: u64) -> Result<Arc<Opened>> {
        let latest = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(opened) = latest().clone().filter(|opened| (opened.rank, opened.step) == (rank, step)) {
            return Ok(opened);
        }
        let outline = self.outline(rank, step)?;
        let recorded = match &self.study {
            Study::Comparison(comparison) => Recorded::Plan(Box::new(comparison.alignment.plan(rank, step)?)),
            _ => {
                let own = self.ranks(rank)?[0];
                Recorded::Step(Box::new(own.without_weights()), own.step(step)?)
            }
        };
        Ok(latest().insert(Arc::new(Opened { rank, step, outline, recorded })).clone())
    }

    /// As JSON.
    pub(crate) fn part(&self, part: Part, rank: u32, step: u64) -> Result<Vec<u8>> {
        Ok(match part {
            Part::Table => json(&Table::new(&self.outline(rank, step)?)),
            Part::Panels(run) => json(&panel::panels(self, &*self.open(rank, step)?, run)?),
            Part::Picture(value) => json(&self.picture(&*self.open(rank, step)?, value)?),
        })
    }

    pub(crate) fn slice(&self, rank: u32, step: u64, value: usize, index: &str) -> Result<Vec<u8>> {
        if self.is_redacted {
            return Err(Error::Request("values are left out, as --redact asks".into()));
        }
        let opened = self.open(rank, step)?;
        let subject = opened.subject(value)?.ok_or_else(|| absent(format!("tensor {value}")))?;
        Ok(json(&inspect::slice::slice(&subject, index)?))
    }

    fn picture(&self, opened: &Opened, index: usize) -> Result<Picture> {
        let value = opened.outline.values.get(index).ok_or_else(|| absent(format!("value {index}")))?;
        let Some(subject) = opened.subject(index)? else { return Ok(Picture::default()) };
        if !self.is_redacted {
            return inspect::picture(&subject);
        }
        // How a healthy row rounds could give its token away, so only a fault keeps its map.
        let views = subject.views();
        let shows_fault =
            value.mark == Mark::Made && views.len() == 2 && views.iter().all(|view| view.layout().dtype.is_float());
        let map = if shows_fault { inspect::picture(&subject)?.map } else { None };
        Ok(Picture { map, ..Picture::default() })
    }
}

pub fn locate(outline: &Outline, spot: &Spot) -> Address {
    let call = spot.call.filter(|&call| call < outline.calls.len()).map(|call| call as u32);
    let mut values = outline.values.iter();
    let value = values.position(|value| Some(value.call) == call && Some(&value.slot) == spot.place.slot.as_ref());
    Address { rank: spot.place.rank, step: spot.place.step, call, value: value.map(|value| value as u32) }
}

pub fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the page's data has no map with keys that JSON refuses")
}
