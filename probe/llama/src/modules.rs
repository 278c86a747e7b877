//! Finds the modules of a model in its graph. A graph has only nodes, but GGUF's names for weights say whose each is.

use probe_core::engine::Role;
use rustc_hash::FxHashMap;

use crate::ggml::Tensor;

/// A bias or an adapter's result is added within so many nodes of its weight.
const LONGEST_BRANCH: usize = 4;
/// So many nodes may lie between a rope and the cache.
const LONGEST_WAY_TO_THE_CACHE: usize = 8;

#[derive(Clone)]
pub struct Module<'a> {
    pub path: String,
    pub class: &'static str,
    pub role: Option<Role>,
    pub inputs: Vec<&'a Tensor>,
    pub outputs: Vec<&'a Tensor>,
    pub children: Vec<Self>,
    /// The experts that each token was sent to.
    pub choices: Option<&'a Tensor>,
    /// The weight that it is named after.
    pub weight: Option<&'a Tensor>,
    /// Its tensors have a row for each token, although the graph has them head by head.
    pub joins_heads: bool,
}

pub struct Model<'a> {
    pub root: Module<'a>,
    /// `None` where the model is given embeddings.
    pub tokens: Option<&'a Tensor>,
    pub positions: Option<&'a Tensor>,
    pub cache_dtype: Option<&'static str>,
}

/// `blk.7.attn_q` for `blk.7.attn_q.weight`, for its bias and for its adapter.
fn stem(tensor: &Tensor) -> Option<&str> {
    let name = tensor.base().name();
    let end = [".weight", ".bias"].iter().find_map(|ending| name.find(ending))?;
    (tensor.base().op() == "NONE").then(|| &name[..end])
}

fn main_weight(tensor: &Tensor) -> Option<&Tensor> {
    Some(tensor.base()).filter(|weight| stem(weight).is_some() && weight.name().ends_with(".weight"))
}

/// The layer's number and the rest, as in `7` and `attn_q`.
fn in_layer(stem: &str) -> Option<(usize, &str)> {
    let (number, rest) = stem.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// A node that only gives all of another's elements a new shape stands for that one.
fn reshaped(tensor: &Tensor) -> Option<&Tensor> {
    let is_a_new_shape = |source: &&Tensor| match tensor.op() {
        "RESHAPE" => true,
        "VIEW" => source.elements() == tensor.elements() && source.op() != "NONE",
        _ => false,
    };
    tensor.source(0).filter(is_a_new_shape)
}

pub fn origin(tensor: &Tensor) -> &Tensor {
    reshaped(tensor).map_or(tensor, origin)
}

impl<'a> Module<'a> {
    fn new(
        path: String,
        class: &'static str,
        role: Option<Role>,
        inputs: Vec<&'a Tensor>,
        outputs: Vec<&'a Tensor>,
    ) -> Self {
        Self {
            path,
            class,
            role,
            inputs,
            outputs,
            children: Vec::new(),
            choices: None,
            weight: None,
            joins_heads: false,
        }
    }

    /// It takes what its first child takes.
    fn around(path: String, class: &'static str, role: Option<Role>, children: Vec<Self>, output: &'a Tensor) -> Self {
        let inputs = children.first().map(|first| first.inputs.clone()).unwrap_or_default();
        Self { children, ..Self::new(path, class, role, inputs, vec![output]) }
    }

    fn last_part(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// Itself, and all inside it.
    pub fn all(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.children.iter().flat_map(Self::all)).collect()
    }
}

struct Graph<'a> {
    nodes: &'a [&'a Tensor],
    /// These two go by a node's address.
    places: FxHashMap<usize, usize>,
    users: FxHashMap<usize, Vec<&'a Tensor>>,
}

/// `None` unless the graph has layers whose weights are named as GGUF names them.
pub fn find<'a>(nodes: &'a [&'a Tensor]) -> Option<Model<'a>> {
    let mut graph = Graph {
        nodes,
        places: nodes.iter().map(|node| node.address()).zip(0..).collect(),
        users: FxHashMap::default(),
    };
    for &node in nodes {
        node.sources().for_each(|source| graph.users.entry(source.address()).or_default().push(node));
    }
    let leaves: Vec<Module<'a>> = nodes.iter().filter_map(|node| graph.leaf(node)).collect();
    let layer_of = |leaf: &Module<'_>| in_layer(&leaf.path).map(|(number, _)| number);
    let groups: Vec<&[Module<'a>]> = leaves.chunk_by(|a, b| layer_of(a) == layer_of(b)).collect();
    let mut children = Vec::new();
    for (index, &group) in groups.iter().enumerate() {
        match layer_of(&group[0]) {
            // A layer ends where the next module begins.
            Some(number) => {
                children.push(graph.layer(number, group, groups.get(index + 1).map(|next| next[0].inputs[0])))
            }
            None => children.extend_from_slice(group),
        }
    }
    children.iter().find(|child| !child.children.is_empty())?;
    let looked_up = |path: &str| {
        leaves.iter().find(|leaf| leaf.path == path && leaf.role == Some(Role::Lookup)).map(|leaf| leaf.inputs[0])
    };
    let positions =
        nodes.iter().find(|node| node.op() == "ROPE").and_then(|rope| rope.source(1)).or(looked_up("position_embd"));
    let (tokens, output) = (looked_up("token_embd"), children.last()?.outputs[0]);
    let root = Module {
        inputs: tokens.into_iter().collect(),
        ..Module::around(String::new(), "LlamaCpp", None, children, output)
    };
    let cache_dtype = nodes.iter().map(|node| node.base()).filter(|base| is_a_cache(base)).map(Tensor::dtype);
    // A quantised type begins with a `q` or an `i`, and so comes after the floats.
    Some(Model {
        root,
        tokens,
        positions,
        cache_dtype: cache_dtype.max_by_key(|dtype| (!dtype.contains("float"), *dtype != "float32")),
    })
}

fn is_a_cache(tensor: &Tensor) -> bool {
    tensor.name().starts_with("cache_k") || tensor.name().starts_with("cache_v")
}

impl<'a> Graph<'a> {
    fn place(&self, tensor: &Tensor) -> usize {
        self.places.get(&tensor.address()).copied().unwrap_or(0)
    }

    /// The module whose weight this node uses.
    fn leaf(&self, node: &'a Tensor) -> Option<Module<'a>> {
        let (first, second) = node.source(0).zip(node.source(1))?;
        let (weight, class, role, input) = match node.op() {
            "MUL_MAT" => (main_weight(first)?, "Linear", Role::Product, second),
            "GET_ROWS" => (main_weight(first)?, "Embedding", Role::Lookup, second),
            "MUL" if first.op().ends_with("NORM") => (main_weight(second)?, "Norm", Role::Norm, first.source(0)?),
            _ => return None,
        };
        let own_stem = stem(weight)?;
        // A head that shares the embedding's weight is another module.
        let path = if own_stem == "token_embd" && role == Role::Product { "output" } else { own_stem };
        let module =
            Module::new(path.into(), class, Some(role), vec![input], vec![self.with_its_additions(node, own_stem)]);
        Some(Module { weight: Some(weight), ..module })
    }

    /// The node after its bias and its adapters have been added.
    fn with_its_additions(&self, node: &'a Tensor, own_stem: &str) -> &'a Tensor {
        fn uses(tensor: &Tensor, own_stem: &str, depth: usize) -> bool {
            let is_own = main_weight(tensor).is_none() && stem(tensor) == Some(own_stem);
            is_own || (depth > 0 && tensor.sources().any(|source| uses(source, own_stem, depth - 1)))
        }
        match self.users.get(&node.address()).map(Vec::as_slice) {
            Some(&[sum])
                if sum.op() == "ADD"
                    && sum.source(1).is_some_and(|term| {
                        term.address() != node.address() && uses(term, own_stem, LONGEST_BRANCH)
                    }) =>
            {
                self.with_its_additions(sum, own_stem)
            }
            _ => node,
        }
    }

    fn layer(&self, number: usize, leaves: &[Module<'a>], output: Option<&'a Tensor>) -> Module<'a> {
        let path = format!("blk.{number}");
        let output = output.unwrap_or(leaves[leaves.len() - 1].outputs[0]);
        let nodes = &self.nodes[self.place(leaves[0].outputs[0]).min(self.place(output))..=self.place(output)];
        let part_of = |leaf: &Module<'_>| {
            let name = leaf.last_part();
            let is_of_the_layer =
                name.contains("_norm") && !["q_", "k_", "kv_", "sub_"].iter().any(|inner| name.contains(inner));
            ["attn", "ffn"].into_iter().find(|part| name.starts_with(part) && !is_of_the_layer)
        };
        let parts: Vec<&[Module<'a>]> = leaves.chunk_by(|a, b| part_of(a) == part_of(b)).collect();
        let mut children = Vec::new();
        for (index, &part) in parts.iter().enumerate() {
            let Some(name) = part_of(&part[0]) else {
                children.extend_from_slice(part);
                continue;
            };
            let path = format!("{path}.{name}");
            let inside = |leaf: &Module<'a>| Module { path: format!("{path}.{}", leaf.last_part()), ..leaf.clone() };
            let inner = part.iter().map(inside).collect();
            let next_input = parts.get(index + 1).map(|next| next[0].inputs[0]);
            children.push(if name == "attn" {
                attention(path, inner, nodes)
            } else {
                self.feed_forward(path, inner, nodes, next_input, output)
            });
        }
        Module::around(path, "Layer", None, children, output)
    }

    /// `next_input` is that of the layer's next module, and `end` the layer's result.
    fn feed_forward(
        &self,
        path: String,
        children: Vec<Module<'a>>,
        nodes: &[&'a Tensor],
        next_input: Option<&'a Tensor>,
        end: &'a Tensor,
    ) -> Module<'a> {
        let last = children[children.len() - 1].outputs[0];
        let Some(experts) = nodes.iter().find(|node| node.op() == "MUL_MAT_ID") else {
            return Module::around(path, "MLP", None, children, last);
        };
        // No weight marks the end of a mixture. It is the later term of the layer's last sum, before any scale.
        let term = end.sources().filter(|_| end.op() == "ADD").max_by_key(|term| self.place(term));
        let unscaled = term.and_then(|term| if term.op() == "SCALE" { term.source(0) } else { Some(term) });
        let mixture =
            Module::around(path, "MoE", Some(Role::Experts), children, next_input.or(unscaled).unwrap_or(end));
        Module { choices: experts.source(2), weight: experts.source(0).and_then(main_weight), ..mixture }
    }
}

/// It is laid out as an engine's attention is: projections, a rope, a kernel, and the last projection.
fn attention<'a>(path: String, mut children: Vec<Module<'a>>, nodes: &[&'a Tensor]) -> Module<'a> {
    // The graph computes v before k, and every other implementation after it.
    children.sort_by_key(|child| {
        ["attn_v", "attn_sub_norm", "attn_output"].iter().position(|&name| name == child.last_part())
    });
    let last = children.len() - 1;
    if let Some([q, k, v]) = rotated_operands(nodes).filter(|_| children[last].last_part() == "attn_output") {
        let unrotated = [q, k].into_iter().filter_map(|rope| rope.source(0)).collect();
        let rope = Module::new(format!("{path}.rope"), "Rope", Some(Role::Elementwise), unrotated, vec![q, k]);
        let result =
            children[children.iter().position(|child| child.last_part() == "attn_sub_norm").unwrap_or(last)].inputs[0];
        let kernel = Module::new(
            format!("{path}.kernel"),
            "AttentionKernel",
            Some(Role::Attention),
            vec![q, k, v],
            vec![result],
        );
        let place = children.iter().position(|child| child.inputs[0].address() == result.address()).unwrap_or(last);
        children.splice(place..place, [rope, kernel].map(|module| Module { joins_heads: true, ..module }));
    }
    let output = children[children.len() - 1].outputs[0];
    Module::around(path, "Attention", Some(Role::Attention), children, output)
}

/// `None` unless q and k go from their ropes to the kernel as they are, or but scaled or rotated for a quantised cache.
fn rotated_operands<'a>(nodes: &[&'a Tensor]) -> Option<[&'a Tensor; 3]> {
    let ropes: Vec<&Tensor> = nodes.iter().copied().filter(|node| node.op() == "ROPE").collect();
    let [first, second] = ropes[..] else { return None };
    let written_to = |cache: &str| {
        let write = nodes
            .iter()
            .find(|node| ["SET_ROWS", "CPY"].contains(&node.op()) && node.base().name().starts_with(cache))?;
        let is_plain = |node: &Tensor| ["RESHAPE", "VIEW", "CONT", "TRANSPOSE", "PERMUTE"].contains(&node.op());
        let before = |node: &&'a Tensor| match node.op() {
            "MUL_MAT" if node.source(0).and_then(main_weight).is_none() => node.source(1),
            _ => node.source(0).filter(|source| is_plain(node) && source.elements() == node.elements()),
        };
        std::iter::successors(write.source(0), before).take(LONGEST_WAY_TO_THE_CACHE).last()
    };
    let (k, v) = (written_to("cache_k")?, written_to("cache_v")?);
    let q = [(first, second), (second, first)].into_iter().find(|(rope, _)| rope.address() == k.address())?.1;
    Some([q, k, v])
}
