//! A step as ops, the values that they take and give, and which value came from which.

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use probe_core::dump::{Phase, Side, Step};
use probe_core::format::record::CallKind;
use probe_core::format::stated::Axis;
use probe_core::value::{Name, Slot, Tensor};
use rustc_hash::FxHashMap;

use super::attention::{self, Site};
use super::axes::{Batch, TokenAxis};
use super::callee::{Block, Callee, Key};
use super::kinds::{self, Kind};
use super::model::Model;
use super::paths::{self, fingerprint};
use super::pixels::KnownShapes;
use super::roles::{self, Role};

pub struct Graph {
    pub step: Step,
    pub model: Arc<Model>,
    /// One for each of the step's calls.
    pub ops: Vec<Op>,
    /// One for each slot, in the order of execution.
    pub nodes: Vec<Node>,
    /// What the model was given, which says which axes hold tokens.
    pub batch: Option<Batch>,
    /// These are worked out when they are first asked for, since most golden steps need none of them.
    origins: OnceLock<Vec<usize>>,
    attention: OnceLock<Vec<Site>>,
    known_shapes: OnceLock<KnownShapes>,
}

/// One call. The code that a module runs between its children is that module's op too.
pub struct Op {
    pub callee: Arc<Callee>,
    pub role: Role,
    pub phase: Phase,
    pub parent: Option<usize>,
    /// The module that it is, or runs in.
    pub module: Option<usize>,
    /// The modules that it calls itself.
    pub children: Vec<usize>,
    /// The same in every step.
    pub place: Key,
    /// The same in every block too.
    pub kernel: Key,
    inputs: Range<usize>,
    outputs: Range<usize>,
}

/// One value that an op takes or gives.
#[derive(Clone, Copy)]
pub struct Node {
    pub op: usize,
    pub side: Side,
    /// Among that side's slots.
    pub slot: usize,
    pub kind: Kind,
}

impl Deref for Op {
    type Target = Callee;

    fn deref(&self) -> &Callee {
        &self.callee
    }
}

impl Op {
    pub fn nodes(&self, side: Side) -> Range<usize> {
        match side {
            Side::Inputs => self.inputs.clone(),
            Side::Outputs => self.outputs.clone(),
        }
    }

    pub fn is_leaf(&self) -> bool {
        self.children.is_empty()
    }
}

impl Graph {
    pub fn new(step: Step, model: Arc<Model>) -> Self {
        let mut ops = list_ops(&step, &model);
        let mut nodes = Vec::with_capacity(step.calls.iter().map(|call| call.all_slots().count()).sum());
        let mut kinds = kinds::Reader::default();
        for &(op, side) in &step.timeline {
            let first = nodes.len();
            let of_slots = kinds.of_slots(&step, op, side).enumerate();
            nodes.extend(of_slots.map(|(slot, kind)| Node { op, side, slot, kind }));
            match side {
                Side::Inputs => ops[op].inputs = first..nodes.len(),
                Side::Outputs => ops[op].outputs = first..nodes.len(),
            }
        }
        let (origins, attention, known_shapes) = Default::default();
        let mut graph = Self { step, model, ops, nodes, batch: None, origins, attention, known_shapes };
        roles::assign(&mut graph);
        graph.batch = Batch::of(&graph);
        graph
    }

    pub fn slot(&self, node: usize) -> &Slot {
        let Node { op, side, slot, .. } = self.nodes[node];
        &self.step.calls[op].slots(side)[slot]
    }

    pub fn tensor(&self, node: usize) -> Option<&Tensor> {
        self.slot(node).value.tensor()
    }

    pub fn kinds(&self, op: usize, side: Side) -> impl Iterator<Item = Kind> + '_ {
        self.nodes[self.ops[op].nodes(side)].iter().map(|node| node.kind)
    }

    /// The op itself, then its parent, and so on outwards.
    pub fn lineage(&self, op: usize) -> impl Iterator<Item = usize> + '_ {
        self.step.lineage(op)
    }

    pub fn module_of(&self, op: usize) -> Option<&Op> {
        Some(&self.ops[self.ops[op].module?])
    }

    pub fn block_of(&self, op: usize) -> Option<&Block> {
        self.module_of(op)?.block.as_ref()
    }

    /// A module that layers share is recorded under the first layer's path. This is its path in the layer that calls it.
    pub fn name_as_called(&self, op: usize) -> Name {
        let own = &self.ops[op];
        let callers = self.lineage(op).skip(1).map(|op| &self.ops[op]);
        let caller = callers.filter(|caller| own.is_module() && own.block.is_some() && caller.block.is_some()).last();
        let moved = caller.and_then(|caller| paths::in_the_layer_of(own.name.as_str(), caller.name.as_str()));
        moved.map_or_else(|| own.name.clone(), Name::from)
    }

    /// The module that reads a layer's cache: its attention, or else the layer as a whole.
    pub fn reader_of_state(&self, layer: u64) -> Option<&Name> {
        let site = self.attention().iter().find(|site| site.layer.map(u64::from) == Some(layer));
        let mut blocks = self.ops.iter().filter_map(|op| op.block.as_ref());
        let of_site = site.and_then(|site| Some(&self.module_of(site.op)?.name));
        of_site.or_else(|| Some(&blocks.find(|block| u64::from(block.number) == layer)?.name))
    }

    /// The op whose code made a value. An input is the work of the parent, or of nothing that was recorded.
    pub fn maker_of(&self, node: usize) -> Option<usize> {
        let Node { op, side, .. } = self.nodes[node];
        if side == Side::Outputs { Some(op) } else { self.ops[op].parent }
    }

    /// The first node that held this node's elements. That is the node itself where a value is new.
    pub fn origin(&self, node: usize) -> usize {
        self.origins.get_or_init(|| self.find_origins())[node]
    }

    /// Whether an input goes on unchanged to one of the modules that its op calls.
    pub fn is_handed_on(&self, node: usize) -> bool {
        let Node { op, side, .. } = self.nodes[node];
        let mut of_children = self.ops[op].children.iter().flat_map(|&child| self.ops[child].nodes(Side::Inputs));
        side == Side::Inputs && of_children.any(|other| self.origin(other) == self.origin(node))
    }

    /// By the edges that the recorder states, and otherwise by the elements.
    fn find_origins(&self) -> Vec<usize> {
        let (mut origins, mut first_with) = (Vec::<usize>::with_capacity(self.nodes.len()), FxHashMap::default());
        for node in 0..self.nodes.len() {
            let by_elements = self.tensor(node).and_then(fingerprint).map(|it| *first_with.entry(it).or_insert(node));
            let by_edge = self.stated_source(node).and_then(|source| origins.get(source).copied());
            origins.push(by_edge.or(by_elements).unwrap_or(node));
        }
        origins
    }

    fn stated_source(&self, node: usize) -> Option<usize> {
        let Node { op, side, slot, .. } = self.nodes[node];
        let mut edges = self.step.calls[op].stated.as_ref()?.sources.iter();
        let edge = edges.find(|edge| (Side::Inputs, edge.input) == (side, slot))?;
        self.ops[edge.call].nodes(Side::Outputs).nth(edge.output)
    }

    /// How a tensor's elements go by token: by the axes that the recorder states, and otherwise by its shape.
    pub fn token_axis(&self, node: usize) -> Option<TokenAxis> {
        let layout = &self.tensor(node)?.layout;
        match self.stated_axes(node) {
            Some(axes) => self.batch?.stated_axis(layout, axes),
            None => self.batch?.axis_of(layout),
        }
    }

    pub(super) fn stated_axes(&self, node: usize) -> Option<&[Axis]> {
        let Node { op, side, slot, .. } = self.nodes[node];
        let mut stated = self.step.calls[op].stated.iter().flat_map(|stated| &stated.axes);
        stated.find(|stated| (stated.side, stated.slot) == (side, slot)).map(|stated| &stated.axes[..])
    }

    pub(super) fn known_shapes(&self) -> &KnownShapes {
        self.known_shapes.get_or_init(|| KnownShapes::of(self))
    }

    /// Where the step computes attention.
    pub fn attention(&self) -> &[Site] {
        self.attention.get_or_init(|| attention::sites(self))
    }
}

fn list_ops(step: &Step, model: &Model) -> Vec<Op> {
    let mut ops = Vec::<Op>::with_capacity(step.calls.len());
    for (index, call) in step.calls.iter().enumerate() {
        let (callee, phase) = (model.callee(&call.site), call.phase());
        let around = call.parent.and_then(|parent| ops[parent].module);
        if let (Some(parent), CallKind::Module) = (call.parent, callee.kind) {
            ops[parent].children.push(index);
        }
        // An operator's name says nothing of where it runs, so its module is part of its keys.
        let holder = if callee.is_module() { None } else { around.map(|module| &*ops[module].callee) };
        ops.push(Op {
            role: Role::Unknown,
            phase,
            parent: call.parent,
            module: if callee.is_module() { Some(index) } else { around },
            children: Vec::new(),
            place: callee.key.with((holder.map(|module| module.key), phase)),
            kernel: callee.kernel.with(holder.map(|module| module.kernel)),
            inputs: 0..0,
            outputs: 0..0,
            callee,
        });
    }
    ops
}
