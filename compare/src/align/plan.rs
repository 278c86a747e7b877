//! For one step of one rank: each value of the target, with what it is compared with or why with nothing.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::Arc;

use probe_core::dump::{Call, Rank, Side, Source, Step};
use probe_core::error::Result;
use probe_core::format::record::CallKind;
use probe_core::value::{Content, Layout, Name, Slot, Tensor, Value};
use rustc_hash::FxBuildHasher;
use smallvec::{SmallVec, smallvec};

use super::gathering::{Gathering, Origin};
use super::view::{View, Views};
use super::{Skip, StepTokens, ops, rules, slots};
use crate::base::{Both, Run};
use crate::semantics::callee::Purpose;
use crate::semantics::graph::{Graph, Op};
use crate::semantics::kinds::Kind;
use crate::semantics::model::Model;
use crate::semantics::padding::Paddings;
use crate::semantics::paths::fingerprint;

pub struct Plan {
    pub(crate) ranks: Both<Arc<Rank>>,
    /// The golden one is empty where its values are gathered from other steps, ranks or names.
    pub graphs: Both<Arc<Graph>>,
    /// The target's calls in their order, then those that only the golden run made.
    pub(crate) calls: Vec<PairedCall>,
    /// In the target's order of execution, then those of calls that only the golden run made.
    pub(crate) entries: Vec<Entry>,
    pub(crate) paddings: Paddings,
    pub(crate) tokens: StepTokens,
}

#[derive(Clone, Copy)]
pub(crate) struct PairedCall {
    /// Into each run's step.
    pub indexes: Both<Option<usize>>,
    /// Into the plan's calls.
    pub parent: Option<usize>,
    /// The run that alone does this work.
    pub only_in: Option<Run>,
    /// The runs make this call a different number of times, or among other operators.
    pub is_guess: bool,
}

pub(crate) struct Entry {
    pub call: usize,
    pub side: Side,
    /// The target's name for it, if the target has it.
    pub slot: Name,
    /// Into each run's call.
    pub indexes: Both<Option<usize>>,
    pub counterpart: Counterpart,
}

#[derive(Clone)]
pub(crate) enum Counterpart {
    /// The golden call's own value.
    Recorded,
    Gathered(Arc<Gathering>),
    /// Both runs saved this variable, and only one of them has this part of it.
    Absent,
    None(Skip),
}

pub(crate) struct GoldenRows<'a> {
    pub source: &'a dyn Source,
    pub tensor: &'a Tensor,
    /// A row of the target's, and this tensor's row for it.
    pub rows: Vec<(usize, usize)>,
}

impl Plan {
    /// For a step that both runs have, with the same inputs.
    pub(crate) fn as_recorded(
        ranks: Both<&Rank>,
        models: &Both<Arc<Model>>,
        number: u64,
        tokens: StepTokens,
    ) -> Result<Self> {
        let read = |run: Run| ranks[run].step(number).map(|step| Arc::new(Graph::new(step, models[run].clone())));
        let graphs = Both::from_fn(read).transpose()?;
        let mut plan = Self {
            calls: pair_calls(graphs.as_ref().map(Arc::as_ref)),
            entries: Vec::new(),
            paddings: Paddings::of(ranks.target, &graphs.target.step)?,
            ranks: ranks.map(|rank| Arc::new(rank.without_weights())),
            graphs,
            tokens,
        };
        let golden_only = plan.steps().target.calls.len()..plan.calls.len();
        let of_golden = golden_only.flat_map(|call| [(call, Side::Inputs), (call, Side::Outputs)]);
        let points = plan.steps().target.timeline.iter().copied().chain(of_golden);
        plan.entries = points.flat_map(|(call, side)| plan.entries_of(call, side)).collect();
        plan.leave_out_bookkeeping();
        rules::apply(&mut plan);
        plan.gather_whole_rows()?;
        Ok(plan)
    }

    pub(super) fn leave_out_bookkeeping(&mut self) {
        let calls: Vec<usize> =
            (0..self.calls.len()).filter(|&call| self.either_op(call).purpose == Purpose::SamplerNotes).collect();
        self.entries.retain(|entry| !calls.contains(&entry.call));
        calls.into_iter().for_each(|call| self.calls[call].only_in = None);
    }

    /// Where the golden run has the rows of an entry. Empty if they are made of several tensors' columns.
    pub(crate) fn golden_rows(&self, entry: usize) -> Vec<GoldenRows<'_>> {
        let Some(own) = self.tensor(entry, Run::Target).map(|tensor| &tensor.layout) else { return Vec::new() };
        match (&self.entries[entry].counterpart, self.tensor(entry, Run::Golden)) {
            (Counterpart::Recorded, Some(tensor))
                if (tensor.layout.rows(), tensor.layout.width()) == (own.rows(), own.width()) =>
            {
                let rows = (0..own.rows()).map(|row| (row, row)).collect();
                vec![GoldenRows { source: &*self.ranks.golden.source, tensor, rows }]
            }
            (Counterpart::Gathered(gathering), _) if !gathering.is_sum && gathering.width == own.width() => {
                let whole = (gathering.of_all_rows.as_deref().unwrap_or(gathering))
                    .parts
                    .iter()
                    .filter(|part| [part.columns.len(), part.width, part.tensor.layout.width()] == [own.width(); 3]);
                whole
                    .map(|part| GoldenRows { source: &*part.source, tensor: &part.tensor, rows: part.rows.to_vec() })
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    fn entries_of(&self, call: usize, side: Side) -> Vec<Entry> {
        let calls = Both::from_fn(|run| self.call(call, run));
        let lists = calls.map(|call| call.map_or(&[][..], |call| call.slots(side)));
        let entry = |indexes: Both<Option<usize>>| {
            let found = Both::from_fn(|run| indexes[run].map(|index| &lists[run][index]));
            let kind = |run: Run| Some(self.graphs[run].nodes[self.node_at(call, side, indexes[run]?, run)?].kind);
            let are_unread = || Both::from_fn(kind).all(|kind| kind == Some(Kind::Unread));
            let counterpart = match found.complete() {
                Some(both) if are_worth_listing(both.map(|slot| &slot.value)) || are_unread() => Counterpart::Recorded,
                Some(_) => return None,
                None => self.counterpart_of_lone(calls, side, found)?,
            };
            Some(Entry { call, side, slot: found.either()?.name.clone(), indexes, counterpart })
        };
        slots::pair(lists).into_iter().filter_map(entry).collect()
    }

    /// `None` for a scalar, since calls are free to leave those to their defaults.
    fn counterpart_of_lone(
        &self,
        calls: Both<Option<&Call>>,
        side: Side,
        found: Both<Option<&Slot>>,
    ) -> Option<Counterpart> {
        let lacking = if found.target.is_some() { Run::Golden } else { Run::Target };
        let is_lost = match calls[lacking] {
            Some(call) => side == Side::Outputs && (call.outcome.is_none() || call.dropped > 0),
            None => self.ranks[lacking].is_cut_short(self.steps().target.number),
        };
        let is_tensor = found.either()?.value.tensor().is_some_and(|tensor| !tensor.is_layout_only());
        let is_mapped = calls.golden.is_some_and(|call| call.stands_for.is_some());
        let are_saved = calls.all(|call| call.is_some_and(|call| call.site.kind == CallKind::Saved));
        if are_saved && !is_lost && (is_tensor || !is_mapped) {
            return Some(Counterpart::Absent);
        }
        let why = if is_lost { Skip::NotRecorded } else { Skip::only_in(lacking.other()) };
        is_tensor.then_some(Counterpart::None(why))
    }

    pub(crate) fn is_rearranged(&self) -> bool {
        self.graphs.golden.ops.is_empty()
    }

    pub fn steps(&self) -> Both<&Step> {
        self.graphs.as_ref().map(|graph| &graph.step)
    }

    /// The golden value that an entry is gathered from at this channel.
    pub(crate) fn origin(&self, entry: usize, channel: usize) -> Option<&Origin> {
        match &self.entries[entry].counterpart {
            Counterpart::Gathered(gathering) => gathering.origin_at(channel),
            _ => None,
        }
    }

    /// The golden module whose code made an entry's counterpart, at this channel if that is fused from several.
    pub(crate) fn golden_maker(&self, entry: usize, channel: usize) -> Option<Name> {
        let Some(node) = self.node(entry, Run::Golden) else { return Some(self.origin(entry, channel)?.maker.clone()) };
        let graph = &self.graphs.golden;
        Some(graph.name_as_called(graph.ops[graph.maker_of(node).unwrap_or(graph.nodes[node].op)].module?))
    }

    /// The golden block that holds an entry's counterpart, or outside any block the module that made it.
    pub(crate) fn golden_block(&self, entry: usize) -> Option<Name> {
        let block = match self.node(entry, Run::Golden) {
            Some(node) => {
                let graph = &self.graphs.golden;
                graph.lineage(graph.nodes[node].op).filter_map(|op| graph.block_of(op)).last()
            }
            None => self.origin(entry, 0)?.block.as_ref(),
        };
        block.map(|block| block.name.clone()).or_else(|| self.golden_maker(entry, 0))
    }

    /// The golden module that stands for the one that this call is, or runs in.
    pub(crate) fn golden_module(&self, call: usize) -> Option<Name> {
        let mut lineage = std::iter::successors(Some(call), |&call| self.calls[call].parent);
        let module = lineage.find(|&call| self.either_op(call).is_module())?;
        let by_its_results = || {
            let is_result =
                |&entry: &usize| (self.entries[entry].call, self.entries[entry].side) == (module, Side::Outputs);
            (0..self.entries.len()).filter(is_result).find_map(|entry| self.golden_maker(entry, 0))
        };
        self.calls[module].indexes.golden.map(|op| self.graphs.golden.name_as_called(op)).or_else(by_its_results)
    }

    pub(crate) fn op(&self, call: usize, run: Run) -> Option<&Op> {
        self.graphs[run].ops.get(self.calls.get(call)?.indexes[run]?)
    }

    /// The target's, or else the golden run's.
    pub(crate) fn either_op(&self, call: usize) -> &Op {
        Both::from_fn(|run| self.op(call, run)).either().expect("one of the runs made each call")
    }

    fn node_at(&self, call: usize, side: Side, slot: usize, run: Run) -> Option<usize> {
        self.op(call, run)?.nodes(side).nth(slot)
    }

    pub(crate) fn node(&self, entry: usize, run: Run) -> Option<usize> {
        let entry = &self.entries[entry];
        self.node_at(entry.call, entry.side, entry.indexes[run]?, run)
    }

    pub(crate) fn kind(&self, entry: usize, run: Run) -> Option<Kind> {
        Some(self.graphs[run].nodes[self.node(entry, run)?].kind)
    }

    /// One run's own record of one of the plan's calls.
    pub fn call(&self, call: usize, run: Run) -> Option<&Call> {
        self.graphs[run].step.calls.get(self.calls.get(call)?.indexes[run]?)
    }

    /// The target's record of the call, or else the golden run's.
    pub(crate) fn either_call(&self, call: usize) -> &Call {
        Both::from_fn(|run| self.call(call, run)).either().expect("one of the runs made each call")
    }

    pub(crate) fn slot(&self, entry: usize, run: Run) -> Option<&Slot> {
        let entry = self.entries.get(entry)?;
        self.call(entry.call, run)?.slots(entry.side).get(entry.indexes[run]?)
    }

    /// As it was recorded. A value that is gathered has only its layout here: `views` gives the rest.
    pub fn value(&self, entry: usize, run: Run) -> Option<Cow<'_, Value>> {
        match (&self.entries.get(entry)?.counterpart, run) {
            (Counterpart::Gathered(gathering), Run::Golden) => {
                let like = &self.tensor(entry, Run::Target)?.layout;
                Some(Cow::Owned(Value::Tensor(Tensor::of_layout(gathering.layout(like)))))
            }
            _ => self.slot(entry, run).map(|slot| Cow::Borrowed(&slot.value)),
        }
    }

    pub(crate) fn tensor(&self, entry: usize, run: Run) -> Option<&Tensor> {
        self.slot(entry, run)?.value.tensor()
    }

    /// Of the target's tensor, or else of the golden run's.
    pub(crate) fn layout(&self, entry: usize) -> Option<&Layout> {
        Both::from_fn(|run| self.tensor(entry, run)).either().map(|tensor| &tensor.layout)
    }

    /// If they were kept. The second part lists the target's rows that they are for, unless they are for all.
    pub(crate) fn layout_of_golden_elements(&self, entry: usize) -> Option<(Layout, Option<Vec<usize>>)> {
        let Counterpart::Gathered(gathering) = &self.entries[entry].counterpart else {
            let tensor = self.tensor(entry, Run::Golden)?;
            return tensor.content.has_elements().then(|| (tensor.layout.clone(), None));
        };
        let whole = self.layout(entry)?;
        let layout = Layout::contiguous(gathering.dtype_of_elements(), &gathering.layout(whole).shape);
        let rows = (layout.elements() < whole.elements()).then(|| gathering.rows.clone());
        gathering.has_elements().then_some((layout, rows))
    }

    pub(crate) fn golden_elements(&self, entry: usize) -> Result<Option<Vec<u8>>> {
        match (&self.entries[entry].counterpart, self.tensor(entry, Run::Golden)) {
            (Counterpart::Gathered(gathering), _) => Ok(gathering.elements()?.map(|(_, bytes)| bytes)),
            (_, Some(tensor)) => Ok(self.ranks.golden.elements(tensor)?.map(|bytes| bytes.to_vec())),
            (_, None) => Ok(None),
        }
    }

    /// For each row of the target's tensor, whether it is padding.
    pub fn padding(&self, entry: usize) -> Option<Vec<bool>> {
        self.paddings.rows(self.entries[entry].call, &self.tensor(entry, Run::Target)?.layout)
    }

    /// Of the tensors that one run has recorded for an entry, each once. A gathered value may come from several.
    pub fn recorded_layouts(&self, entry: usize, run: Run) -> Vec<&Layout> {
        let mut layouts: Vec<&Layout> = Vec::from_iter(self.tensor(entry, run).map(|tensor| &tensor.layout));
        let Counterpart::Gathered(gathering) = &self.entries[entry].counterpart else { return layouts };
        for part in gathering.parts.iter().filter(|part| run == Run::Golden && part.sign > 0.0) {
            if layouts.iter().all(|known| known.shape != part.tensor.layout.shape) {
                layouts.push(&part.tensor.layout);
            }
        }
        layouts
    }

    /// One run's tensor by itself, whole.
    pub fn view(&self, entry: usize, run: Run) -> Option<View<'_>> {
        self.tensor(entry, run).map(|tensor| View::recorded(&self.ranks[run], tensor))
    }

    /// The two tensors of an entry, cut down to the rows that both runs have.
    pub fn views(&self, entry: usize) -> Result<Option<Views<'_>>> {
        match &self.entries[entry].counterpart {
            Counterpart::Gathered(gathering) => self.views_against_gathering(entry, gathering),
            _ => Ok(self.tensor(entry, Run::Golden).and_then(|golden| self.views_against(entry, golden))),
        }
    }

    /// The same as they are judged: a picture or a sound has a row for each pixel or frame.
    pub(crate) fn views_by_row(&self, entry: usize) -> Result<Option<Views<'_>>> {
        let Some(target) = self.view(entry, Run::Target).filter(|_| self.is_by_pixel(entry)) else {
            return self.views(entry);
        };
        match &self.entries[entry].counterpart {
            Counterpart::Gathered(gathering) => Views::gathered(target, gathering, None, true),
            _ => self.view(entry, Run::Golden).map(|golden| Views::by_pixel(Both::new(target, golden))).transpose(),
        }
    }

    /// A summary can only be compared along the axis that it was made along.
    pub(crate) fn is_by_pixel(&self, entry: usize) -> bool {
        let Some((node, own)) = self.node(entry, Run::Target).zip(self.tensor(entry, Run::Target)) else {
            return false;
        };
        let mut contents: SmallVec<[Content; 2]> = smallvec![own.content];
        match (&self.entries[entry].counterpart, self.tensor(entry, Run::Golden)) {
            (Counterpart::Gathered(it), _) if it.takes_whole_samples(&own.layout) => contents.extend(it.contents()),
            (Counterpart::Recorded, Some(golden)) if golden.layout.shape == own.layout.shape => {
                contents.push(golden.content)
            }
            _ => return false,
        }
        if contents.iter().any(|content| matches!(content, Content::PixelSketch { .. })) {
            return true;
        }
        contents.iter().all(Content::has_elements)
            && self.graphs.target.has_channels_first(node)
            && self.paddings.rows(self.entries[entry].call, &own.layout).is_none()
    }

    /// The same with the golden run's adapters left out. `None` if none has added to this value.
    pub(crate) fn views_against_base_layer(&self, entry: usize) -> Result<Option<Views<'_>>> {
        let Entry { call, side, indexes, counterpart, .. } = &self.entries[entry];
        match (counterpart, self.calls[*call].indexes.golden) {
            (Counterpart::Gathered(gathering), _) => {
                gathering.without_adapters().map_or(Ok(None), |base| self.views_against_gathering(entry, &base))
            }
            (_, Some(call)) if (*side, indexes.golden) == (Side::Outputs, Some(0)) => {
                let base = self.graphs.golden.result_of_base_layer(call);
                Ok(base.and_then(|base| self.views_against(entry, base)))
            }
            _ => Ok(None),
        }
    }

    fn views_against<'a>(&'a self, entry: usize, golden: &'a Tensor) -> Option<Views<'a>> {
        let target = self.view(entry, Run::Target)?;
        let padding = self.paddings.rows(self.entries[entry].call, target.layout());
        Some(Views::whole(Both::new(target, View::recorded(&self.ranks.golden, golden)), padding))
    }

    fn views_against_gathering(&self, entry: usize, gathering: &Gathering) -> Result<Option<Views<'_>>> {
        let Some(target) = self.view(entry, Run::Target) else { return Ok(None) };
        let padding = self.paddings.rows(self.entries[entry].call, target.layout());
        Views::gathered(target, gathering, padding, false)
    }

    /// The same for entries whose tensors are stored as the same bytes, and read the same way.
    pub(crate) fn identity(&self, entry: usize) -> Option<u64> {
        let stored = |run| {
            let tensor = self.tensor(entry, run)?;
            Some((*tensor.content.blob()?, tensor.hash, &tensor.layout.dtype, &tensor.layout.shape))
        };
        let golden = match &self.entries[entry].counterpart {
            Counterpart::Gathered(gathering) => gathering.identity()?,
            _ => FxBuildHasher.hash_one(stored(Run::Golden)?),
        };
        Some(FxBuildHasher.hash_one((stored(Run::Target)?, golden, self.paddings.key(self.entries[entry].call))))
    }

    /// The same for entries whose golden elements are the same, in whatever shape.
    pub(crate) fn golden_fingerprint(&self, entry: usize) -> Option<u64> {
        match &self.entries[entry].counterpart {
            Counterpart::Gathered(gathering) => gathering.identity(),
            _ => fingerprint(self.tensor(entry, Run::Golden)?),
        }
    }
}

/// There is nothing to compare in two caches, or in a weight that an operator reads.
fn are_worth_listing(values: Both<&Value>) -> bool {
    match values.map(Value::tensor).complete() {
        Some(tensors) if tensors.any(Tensor::is_layout_only) => !tensors.map(|t| t.layout.elements()).are_equal(),
        _ => !values.all(|value| matches!(value, Value::None | Value::Opaque(_) | Value::Unread(_))),
    }
}

fn pair_calls(graphs: Both<&Graph>) -> Vec<PairedCall> {
    let steps = graphs.map(|graph| &graph.step);
    let mut paired = Vec::with_capacity(steps.target.calls.len());
    let mut listed_as = vec![None; steps.golden.calls.len()];
    for (index, (call, partner)) in steps.target.calls.iter().zip(ops::by_name(graphs)).enumerate() {
        if let Some(partner) = partner {
            listed_as[partner.call] = Some(index);
        }
        paired.push(PairedCall {
            indexes: Both::new(Some(index), partner.map(|partner| partner.call)),
            parent: call.parent,
            only_in: partner.is_none().then_some(Run::Target),
            is_guess: partner.is_some_and(|partner| partner.is_guess),
        });
    }
    for (index, call) in steps.golden.calls.iter().enumerate() {
        if listed_as[index].is_none() {
            listed_as[index] = Some(paired.len());
            paired.push(PairedCall {
                indexes: Both::new(None, Some(index)),
                parent: call.parent.and_then(|parent| listed_as[parent]),
                only_in: Some(Run::Golden),
                is_guess: false,
            });
        }
    }
    paired
}
