//! One step of one rank: its calls as a tree, in the order of entry.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::format::record::{CallKind, Outcome, RowRun, Site, StepRecord};
use crate::format::stated::{Axis, Edge, State, Stated};
use crate::value::{Name, Slot, Tensor, Unread, Value};

/// Python's own limit on recursion keeps real calls well within this.
const MAX_DEPTH: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Side {
    Inputs,
    Outputs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Forward,
    /// The call takes the gradients of a module's results, and gives those of its arguments and parameters.
    Backward,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub site: Site,
    /// An index into the step's calls, always below this call's own.
    pub parent: Option<usize>,
    pub thread: u32,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    /// `None` if the call's end is not in the dump.
    pub outcome: Option<Outcome>,
    /// Outputs that were asked for and are not listed.
    pub dropped: u64,
    /// The call of the other run that the user's mapping pairs this one with.
    pub stands_for: Option<usize>,
    pub stated: Option<Box<Stated>>,
}

impl Call {
    pub fn returned(site: Site, parent: Option<usize>, inputs: Vec<Slot>, outputs: Vec<Slot>) -> Self {
        Self {
            site,
            parent,
            thread: 0,
            inputs,
            outputs,
            outcome: Some(Outcome::Returned),
            dropped: 0,
            stands_for: None,
            stated: None,
        }
    }

    /// Ours shows in the names of its slots, and msprobe's in that of the call.
    pub fn phase(&self) -> Phase {
        let is_ours = self.all_slots().next().is_some_and(|slot| slot.name.as_str().starts_with("grad_"));
        let is_msprobes =
            self.site.alias.as_str().rsplit('.').take(2).any(|part| matches!(part, "backward" | "parameters_grad"));
        if is_ours || is_msprobes { Phase::Backward } else { Phase::Forward }
    }

    pub fn slots_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.inputs.iter_mut().chain(&mut self.outputs)
    }

    pub fn slots(&self, side: Side) -> &[Slot] {
        match side {
            Side::Inputs => &self.inputs,
            Side::Outputs => &self.outputs,
        }
    }

    /// The output that this input is stated to be.
    pub fn source_of(&self, input: usize) -> Option<Edge> {
        self.stated.as_ref()?.sources.iter().find(|edge| edge.input == input).copied()
    }

    /// What the dimensions of the tensor in this slot are stated to stand for.
    pub fn axes_of(&self, side: Side, slot: usize) -> Option<&[Axis]> {
        let stated = self.stated.as_ref()?.axes.iter().find(|axes| (axes.side, axes.slot) == (side, slot))?;
        Some(&stated.axes)
    }

    pub fn all_slots(&self) -> impl Iterator<Item = &Slot> {
        self.inputs.iter().chain(&self.outputs)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub number: u64,
    pub calls: Vec<Call>,
    /// Entries to and exits from calls, in the order in which they happened.
    pub timeline: Vec<(usize, Side)>,
    pub rows: Vec<RowRun>,
    /// What tells it from the other steps of its run, such as a diffusion model's timestep. It is finite.
    pub key: Option<f64>,
    /// In the order in which they were read and written.
    pub states: Vec<State>,
    /// What the recorder has noted for the watch, in that order.
    pub notes: Vec<Call>,
}

impl Step {
    /// The slots that statements name are not checked here: see `statements`.
    pub(crate) fn from_records(number: u64, records: impl IntoIterator<Item = StepRecord>) -> Result<Self, String> {
        let mut step = Self { number, ..Self::default() };
        let (mut indexes, mut depths) = (FxHashMap::default(), Vec::new());
        let mut open_notes = FxHashMap::default();
        for record in records {
            match record {
                StepRecord::Enter { call, site, .. } if site.kind == CallKind::Note => {
                    open_notes.insert(call, site);
                }
                StepRecord::Exit { call, outputs, .. } if open_notes.contains_key(&call) => {
                    step.notes.extend(open_notes.remove(&call).map(|site| Call::returned(site, None, vec![], outputs)));
                }
                StepRecord::Enter { call, parent, thread, site, inputs } => {
                    // A parent that was entered in an earlier step is not in this tree.
                    let parent = parent.and_then(|parent| indexes.get(&parent).copied());
                    if indexes.insert(call, step.calls.len()).is_some() {
                        return Err(format!("call {call} of step {number} starts twice"));
                    }
                    depths.push(parent.map_or(0, |parent: usize| depths[parent] + 1));
                    if depths[step.calls.len()] > MAX_DEPTH {
                        return Err(format!("the calls of step {number} are nested more than {MAX_DEPTH} deep"));
                    }
                    step.timeline.push((step.calls.len(), Side::Inputs));
                    step.calls.push(Call { thread, outcome: None, ..Call::returned(site, parent, inputs, vec![]) });
                }
                StepRecord::Exit { call, outcome, outputs, dropped } => {
                    let open = indexes.get(&call).copied().filter(|&index| step.calls[index].outcome.is_none());
                    let index = open.ok_or_else(|| format!("call {call} of step {number} ends without a start"))?;
                    let call = &mut step.calls[index];
                    (call.outcome, call.outputs, call.dropped) = (Some(outcome), outputs, dropped);
                    step.timeline.push((index, Side::Outputs));
                }
                StepRecord::Rows(runs) => step.rows.extend(runs),
                StepRecord::Stated { call, stated } => {
                    let index = indexes.get(&call).copied();
                    let index =
                        index.ok_or_else(|| format!("call {call} of step {number} is described without a start"))?;
                    if step.calls[index].stated.replace(stated).is_some() {
                        return Err(format!("call {call} of step {number} is described twice"));
                    }
                }
                StepRecord::Key(key) if key.is_finite() => step.key = Some(key),
                StepRecord::Key(key) => return Err(format!("the key of step {number} is {key}")),
                StepRecord::State(state) => {
                    state.check().map_err(|reason| format!("in step {number}, {reason}"))?;
                    step.states.push(state);
                }
            }
        }
        for stated in step.calls.iter_mut().filter_map(|call| call.stated.as_mut()) {
            // A source in another step is not in this graph.
            stated.sources.retain(|edge| indexes.contains_key(&(edge.call as u64)));
            stated.sources.iter_mut().for_each(|edge| edge.call = indexes[&(edge.call as u64)]);
        }
        Ok(step)
    }

    /// From calls in the order of entry, each of which ends before the next that is not inside it.
    pub fn from_calls(number: u64, calls: Vec<Call>) -> Self {
        let (mut timeline, mut open) = (Vec::with_capacity(2 * calls.len()), Vec::new());
        for (index, call) in calls.iter().enumerate() {
            while let Some(ended) = open.pop_if(|open| Some(*open) != call.parent) {
                timeline.push((ended, Side::Outputs));
            }
            timeline.push((index, Side::Inputs));
            open.push(index);
        }
        timeline.extend(open.into_iter().rev().map(|ended| (ended, Side::Outputs)));
        timeline.retain(|&(call, side)| side == Side::Inputs || calls[call].outcome.is_some());
        Self { number, calls, timeline, ..Self::default() }
    }

    /// The call itself, then its parent, and so on outwards.
    pub fn lineage(&self, call: usize) -> impl Iterator<Item = usize> + '_ {
        std::iter::successors(Some(call), |&call| self.calls[call].parent)
    }

    /// The path of the module that this call is, or runs in.
    pub fn module_of(&self, call: usize) -> Option<&Name> {
        let mut sites = self.lineage(call).map(|call| &self.calls[call].site);
        sites.find(|site| site.kind == CallKind::Module).map(|site| &site.name)
    }

    /// Records in this step that were reduced or left out.
    pub fn gaps(&self) -> u64 {
        let is_gap = |slot: &&Slot| match &slot.value {
            Value::Tensor(tensor) => tensor.gap,
            Value::Unread(cause) => *cause == Unread::Failed,
            _ => false,
        };
        let of_call = |call: &Call| call.dropped.saturating_add(call.all_slots().filter(is_gap).count() as u64);
        self.calls.iter().map(of_call).fold(0, u64::saturating_add)
    }

    /// The gaps that still hold a summary.
    pub fn reduced(&self) -> impl Iterator<Item = &Tensor> {
        let tensors = self.calls.iter().flat_map(Call::all_slots).filter_map(|slot| slot.value.tensor());
        tensors.filter(|tensor| tensor.is_reduced())
    }
}
