//! The dumps and what was found in them, and the parts of the page that are made from those on demand.

use std::sync::{Arc, Mutex, PoisonError};

use probe_compare::base::place::Spot;
use probe_compare::base::words::shell_word;
use probe_compare::diagnose::check::Checkup;
use probe_compare::diagnose::trace::Trace;
use probe_compare::explain::inspect::{self, Picture, Subject};
use probe_compare::judge::{ArchivedStep, JudgedRank};
use probe_compare::semantics::vocabulary;
use probe_compare::{Comparison, Error, Result};
use probe_core::dump::{Dump, Rank};
use probe_core::value::Layout;
use serde::Serialize;

use crate::diagnosis::Diagnosis;
use crate::opened::{Opened, Recorded};
use crate::outline::{Mark, Outline};
use crate::panel;
use crate::table::Table;
use crate::weights::Weights;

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
    latest_weights: Mutex<Option<(u32, Arc<Weights>)>>,
    /// What `probe view` needs beside the dumps to give this verdict. `None` if one of them is not kept.
    view_flags: Option<Vec<String>>,
    pub(crate) diagnosis: Option<Diagnosis>,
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
        Self {
            dumps,
            study,
            is_redacted,
            latest: Mutex::default(),
            latest_weights: Mutex::default(),
            view_flags: Some(Vec::new()),
            diagnosis: None,
        }
    }

    pub fn with_view_flags(self, view_flags: Option<Vec<String>>) -> Self {
        Self { view_flags, ..self }
    }

    pub fn with_diagnosis(self, diagnosis: Diagnosis) -> Self {
        Self { diagnosis: Some(diagnosis), ..self }
    }

    pub(crate) fn view_command(&self) -> Option<String> {
        let dumps = self.dumps.iter().map(|dump| dump.path.display().to_string());
        let words = dumps.chain(self.view_flags.clone()?).chain(self.is_redacted.then(|| "--redact".into()));
        Some(words.fold("probe view".into(), |command, word| format!("{command} {}", shell_word(&word))))
    }

    /// Each rank's steps.
    pub(crate) fn steps(&self) -> Vec<(u32, Vec<u64>)> {
        match &self.study {
            Study::Comparison(comparison) => {
                let ranks = comparison.ranks.iter();
                ranks.map(|rank| (rank.rank, rank.tally.steps.clone())).collect()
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

    pub(crate) fn judged_rank(&self, rank: u32) -> Option<&JudgedRank> {
        let Study::Comparison(comparison) = &self.study else { return None };
        comparison.ranks.iter().find(|judged| judged.rank == rank)
    }

    fn judged_step(&self, rank: u32, step: u64) -> Result<Option<ArchivedStep>> {
        self.judged_rank(rank).map_or(Ok(None), |rank| rank.step(step))
    }

    pub(crate) fn weights(&self, rank: u32) -> Result<Arc<Weights>> {
        let mut latest = self.latest_weights.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, weights)) = latest.as_ref().filter(|(known, _)| *known == rank) {
            return Ok(weights.clone());
        }
        let weights = Weights::new(&self.ranks(rank)?, self.judged_rank(rank).map(|judged| &judged.weights[..]));
        Ok(latest.insert((rank, Arc::new(weights))).1.clone())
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
        match self.judged_step(rank, step)? {
            Some(judged) => Ok(Outline::of_comparison(&judged)),
            None => self.outline_of_one_dump(rank, step),
        }
    }

    fn outline_of_one_dump(&self, rank: u32, step: u64) -> Result<Outline> {
        let ranks = self.ranks(rank)?;
        if !ranks[0].has_step(step) {
            return Err(absent(format!("step {step}")));
        }
        let mut outline = Outline::of_step(&ranks[0].step(step)?, self.is_redacted);
        if matches!(self.study, Study::Comparison(_)) {
            outline.mark_as_not_compared();
        }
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
        let judged = self.judged_step(rank, step)?;
        let (outline, recorded) = match (&self.study, &judged) {
            (Study::Comparison(comparison), Some(judged)) => {
                (Outline::of_comparison(judged), Recorded::Plan(Box::new(comparison.alignment.plan(rank, step)?)))
            }
            _ => {
                let (outline, own) = (self.outline_of_one_dump(rank, step)?, self.ranks(rank)?[0]);
                (outline, Recorded::Step(Box::new(own.without_weights()), own.step(step)?))
            }
        };
        let mut values_by_call = vec![Vec::new(); outline.calls.len()];
        outline.values.iter().enumerate().for_each(|(index, value)| values_by_call[value.call as usize].push(index));
        Ok(latest().insert(Arc::new(Opened { rank, step, outline, recorded, judged, values_by_call })).clone())
    }

    /// The rank's weights are numbered on from the step's values.
    fn subject<'a>(&'a self, opened: &'a Opened, index: usize) -> Result<Option<Subject<'a>>> {
        let Some(weight) = index.checked_sub(opened.outline.values.len()) else { return opened.subject(index) };
        let weights = self.weights(opened.rank)?;
        Ok(weights.all.get(weight).ok_or_else(|| absent(format!("value {index}")))?.subject(&self.ranks(opened.rank)?))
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
        let subject = self.subject(&opened, value)?.ok_or_else(|| absent(format!("tensor {value}")))?;
        Ok(json(&inspect::slice::slice(&subject, index)?))
    }

    fn picture(&self, opened: &Opened, index: usize) -> Result<Picture> {
        let Some(subject) = self.subject(opened, index)? else { return Ok(Picture::default()) };
        if !self.is_redacted {
            return inspect::picture(&subject);
        }
        // How a healthy row rounds could give its token away, so only a fault keeps its map.
        let views = subject.views();
        let is_made = opened.outline.values.get(index).is_some_and(|value| value.mark == Mark::Made);
        let is_harmless =
            |layout: &Layout| layout.dtype.is_float() && !vocabulary::may_run_along(&self.dumps[0], layout);
        let shows_fault = is_made && views.len() == 2 && views.iter().all(|view| is_harmless(view.layout()));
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
