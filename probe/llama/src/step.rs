//! Records one graph while it is computed: each module as soon as its values are there.

use std::collections::VecDeque;
use std::rc::Rc;

use probe_core::engine::{self, Op, Outputs, Pass};
use rustc_hash::FxHashMap;

use crate::ggml::Tensor;
use crate::modules::{Module, origin};

struct Value {
    /// The address of the node that makes it.
    node: usize,
    dtype: &'static str,
    shape: Vec<usize>,
}

enum Event {
    Enter(Op),
    Exit,
    Save(String),
}

/// A node that is wanted, until the last event that needs it has been recorded.
#[derive(Default)]
struct Slot {
    uses: usize,
    /// Empty for a node that could not be read, which makes a gap.
    bytes: Option<Rc<[u8]>>,
    /// The call that gave it, and which output that was.
    source: Option<(Outputs, usize)>,
}

pub struct Step {
    pass: Pass,
    events: VecDeque<(Event, Vec<Value>)>,
    slots: FxHashMap<usize, Slot>,
    tokens: usize,
}

impl Step {
    pub fn new(pass: Pass, root: &Module<'_>, tokens: usize) -> Self {
        let mut step = Self { pass, events: VecDeque::new(), slots: FxHashMap::default(), tokens };
        step.plan(root);
        step.record_what_is_ready();
        step
    }

    fn plan(&mut self, module: &Module<'_>) {
        // In the last layer, only the rows whose logits are wanted go on, and a chunk of a prompt has none.
        let has_rows = module.outputs.iter().all(|output| output.elements() > 0);
        let is_recorded = has_rows && self.pass.wants(&module.path);
        if is_recorded {
            let op = Op::module(&module.path).class(module.class);
            self.add(Event::Enter(module.role.into_iter().fold(op, Op::role)), &module.inputs, module.joins_heads);
        }
        module.children.iter().for_each(|child| self.plan(child));
        if is_recorded {
            if let Some(choices) = module.choices {
                self.add(Event::Save(format!("{}.topk_ids", module.path)), &[choices], false);
            }
            self.add(Event::Exit, &module.outputs, module.joins_heads);
        }
    }

    fn add(&mut self, event: Event, tensors: &[&Tensor], joins_heads: bool) {
        let value = |tensor: &&Tensor| {
            let node = origin(tensor);
            let slot = self.slots.entry(node.address()).or_default();
            slot.uses += 1;
            // The graph's inputs are no nodes, and their memory is used again once it runs.
            if node.op() == "NONE" {
                slot.bytes.get_or_insert_with(|| node.read().unwrap_or_default().into());
            }
            Value { node: node.address(), dtype: tensor.dtype(), shape: shape_of(tensor, self.tokens, joins_heads) }
        };
        let values = tensors.iter().map(value).collect();
        self.events.push_back((event, values));
    }

    pub fn wants(&self, node: &Tensor) -> bool {
        self.slots.get(&node.address()).is_some_and(|slot| slot.bytes.is_none())
    }

    pub fn take(&mut self, node: &Tensor) {
        if let Some(slot) = self.slots.get_mut(&node.address()).filter(|slot| slot.bytes.is_none()) {
            slot.bytes = Some(node.read().unwrap_or_default().into());
            self.record_what_is_ready();
        }
    }

    /// A node that never came is a gap.
    pub fn finish(mut self, failure: Option<String>) {
        if let Some(failure) = failure {
            return self.pass.fail(failure);
        }
        self.slots.values_mut().for_each(|slot| _ = slot.bytes.get_or_insert_default());
        self.record_what_is_ready();
    }

    fn record_what_is_ready(&mut self) {
        loop {
            let bytes_of = |value: &Value| self.slots.get(&value.node)?.bytes.clone();
            let Some(bytes) =
                self.events.front().and_then(|(_, values)| values.iter().map(bytes_of).collect::<Option<Vec<_>>>())
            else {
                return;
            };
            let Some((event, values)) = self.events.pop_front() else { return };
            let tensors: Vec<_> = values
                .iter()
                .zip(&bytes)
                .map(|(it, bytes)| engine::Tensor::new(it.dtype, &it.shape, &bytes[..]))
                .collect();
            self.record(event, &values, &tensors);
            for value in values {
                if let Some(slot) = self.slots.get_mut(&value.node) {
                    slot.uses -= 1;
                    if slot.uses == 0 {
                        self.slots.remove(&value.node);
                    }
                }
            }
        }
    }

    fn record(&mut self, event: Event, values: &[Value], tensors: &[engine::Tensor<'_>]) {
        match event {
            Event::Enter(op) => {
                let sources = values
                    .iter()
                    .enumerate()
                    .filter_map(|(input, it)| Some((input, self.slots.get(&it.node)?.source.as_ref()?)));
                let op = sources.fold(op, |op, (input, (call, output))| op.source(input, call, *output));
                self.pass.enter(|| op, tensors);
            }
            Event::Exit => {
                let call = self.pass.exit::<&str>(Ok(tensors));
                for (output, value) in values.iter().enumerate() {
                    self.slots
                        .entry(value.node)
                        .and_modify(|slot| _ = slot.source.get_or_insert((call.clone(), output)));
                }
            }
            Event::Save(name) => self.pass.save(&name, tensors),
        }
    }
}

/// ggml lists the innermost dimension first, and always four. This is the shape that torch would have.
fn shape_of(tensor: &Tensor, tokens: usize, joins_heads: bool) -> Vec<usize> {
    match tensor.sizes.map(|size| size as usize) {
        [ids, 1, 1, 1] if tensor.dtype() == "int32" && tensor.op() == "NONE" => vec![ids],
        _ if joins_heads && tensor.elements().is_multiple_of(tokens) => vec![tokens, tensor.elements() / tokens],
        [width, heads, rows, 1] if rows == tokens && (rows > 1 || heads > 1) => vec![rows, heads, width],
        [width, ..] => vec![tensor.elements() / width.max(1), width],
    }
}
