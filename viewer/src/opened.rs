//! One step of one rank, read from its dumps.

use std::borrow::Cow;

use probe_compare::align::{Plan, View, Views};
use probe_compare::explain::inspect::Subject;
use probe_compare::judge::ArchivedStep;
use probe_compare::{Result, Run};
use probe_core::dump::{Call, Rank, Step};
use probe_core::value::{Layout, Value};

use crate::outline::Outline;

pub struct Opened {
    pub rank: u32,
    pub step: u64,
    pub outline: Outline,
    pub recorded: Recorded,
    /// In a comparison, unless the golden run has nothing for this step.
    pub judged: Option<ArchivedStep>,
    /// For each call, its values in the outline.
    pub values_by_call: Vec<Vec<usize>>,
}

pub enum Recorded {
    /// Its entries are the outline's values.
    Plan(Box<Plan>),
    Step(Box<Rank>, Step),
}

impl Opened {
    /// One for each dump.
    pub fn calls(&self, call: u32) -> Vec<Option<&Call>> {
        match &self.recorded {
            Recorded::Plan(plan) => Run::BOTH.map(|run| plan.call(call as usize, run)).into(),
            Recorded::Step(_, step) => vec![step.calls.get(call as usize)],
        }
    }

    /// One for each dump.
    pub fn values(&self, index: usize) -> Vec<Option<Cow<'_, Value>>> {
        match &self.recorded {
            Recorded::Plan(plan) => Run::BOTH.map(|run| plan.value(index, run)).into(),
            Recorded::Step(_, step) => vec![value_of_step(step, &self.outline, index).map(Cow::Borrowed)],
        }
    }

    /// The two tensors as they were compared.
    pub fn views(&self, index: usize) -> Result<Option<Views<'_>>> {
        match &self.recorded {
            Recorded::Plan(plan) => Ok(plan.views(index)?),
            Recorded::Step(..) => Ok(None),
        }
    }

    pub fn recorded_layouts(&self, index: usize, run: Run) -> Vec<&Layout> {
        match &self.recorded {
            Recorded::Plan(plan) => plan.recorded_layouts(index, run),
            Recorded::Step(..) => Vec::new(),
        }
    }

    pub fn subject(&self, index: usize) -> Result<Option<Subject<'_>>> {
        match &self.recorded {
            Recorded::Plan(plan) => Subject::of_entry(plan, index),
            Recorded::Step(rank, step) => {
                let tensor = value_of_step(step, &self.outline, index).and_then(Value::tensor);
                Ok(tensor.map(|tensor| Subject::alone(View::recorded(rank, tensor))))
            }
        }
    }

    /// About how much a picture of this value reads.
    pub fn bytes_of(&self, index: usize) -> usize {
        let values = self.values(index);
        let stored = values.iter().flatten().filter_map(|value| Some(value.tensor()?.content.blob()?.len as usize));
        values.len() * stored.max().unwrap_or(0)
    }
}

fn value_of_step<'a>(step: &'a Step, outline: &Outline, index: usize) -> Option<&'a Value> {
    let value = outline.values.get(index)?;
    Some(&step.calls[value.call as usize].slots(value.side)[value.place_in_call?].value)
}
