//! What a call does, as far as that bears on its error. Shapes and weights decide where they can, and names where not.

use probe_core::dump::{Phase, Side};
use probe_core::format::record::CallKind;
use probe_core::format::stated::StatedRole;
use probe_core::value::Layout;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::callee::Spelling;
use super::graph::Graph;
use super::kinds::Kind;
use super::model::WeightShape;
use super::operators::short_name;
use super::paths;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Each row times a matrix of weights.
    Product,
    /// Rows of a table, as in an embedding.
    Lookup,
    Norm,
    /// An activation, or any other function of each element by itself.
    Elementwise,
    /// A sum of terms that may cancel.
    Sum,
    /// A product of two activations.
    Contraction,
    Convolution,
    Softmax,
    /// Attention, linear attention or a scan: it mixes tokens, and may read a cache.
    Attention,
    /// A mixture of experts, or the kernel that runs them.
    Experts,
    #[default]
    Unknown,
}

/// Parts of the names of classes and operators, in lower case. The one that comes last in a name counts.
const NAMES: &[(&[&str], Role)] = &[
    (&["attention", "attn", "mixer", "mamba", "deltanet"], Role::Attention),
    (&["moe", "expert"], Role::Experts),
    (&["softmax"], Role::Softmax),
    (&["norm"], Role::Norm),
    (&["linear", "addmm"], Role::Product),
    (&["matmul", "bmm", "einsum"], Role::Contraction),
    (&["conv"], Role::Convolution),
];

impl From<StatedRole> for Role {
    fn from(role: StatedRole) -> Self {
        match role {
            StatedRole::Product => Self::Product,
            StatedRole::Lookup => Self::Lookup,
            StatedRole::Norm => Self::Norm,
            StatedRole::Elementwise => Self::Elementwise,
            StatedRole::Sum => Self::Sum,
            StatedRole::Contraction => Self::Contraction,
            StatedRole::Convolution => Self::Convolution,
            StatedRole::Softmax => Self::Softmax,
            StatedRole::Attention => Self::Attention,
            StatedRole::Experts => Self::Experts,
        }
    }
}

impl Role {
    /// Two kinds of hardware would not give the same bits for it.
    pub fn multiplies_matrices(self) -> bool {
        matches!(self, Self::Product | Self::Contraction | Self::Convolution)
    }

    pub fn may_multiply_matrices(self) -> bool {
        self.multiplies_matrices() || matches!(self, Self::Attention | Self::Experts)
    }
}

/// Children get their roles first, since a parent's depends on them.
pub(super) fn assign(graph: &mut Graph) {
    let mut holds_attention = vec![false; graph.ops.len()];
    for index in (0..graph.ops.len()).rev() {
        let op = &graph.ops[index];
        holds_attention[index] =
            op.children.iter().any(|&child| holds_attention[child] || graph.ops[child].role == Role::Attention);
        let stated = graph.step.calls[index].stated.as_ref().and_then(|stated| stated.role);
        graph.ops[index].role = stated.map(Role::from).unwrap_or_else(|| match op.kind {
            CallKind::Saved | CallKind::Note => Role::Unknown,
            CallKind::Operator => op.suggested_role.unwrap_or_default(),
            CallKind::Module if op.is_leaf() => of_leaf(graph, index),
            CallKind::Module => of_parent(graph, index, holds_attention[index]),
        });
    }
    if graph.ops.iter().any(|op| op.phase == Phase::Backward) {
        take_roles_from_the_forward_pass(graph);
    }
}

fn take_roles_from_the_forward_pass(graph: &mut Graph) {
    let mut forward_roles = FxHashMap::default();
    for op in graph.ops.iter_mut().filter(|op| op.is_module()) {
        match op.phase {
            Phase::Forward => _ = forward_roles.insert(op.key, op.role),
            Phase::Backward => op.role = forward_roles.get(&op.key).copied().unwrap_or(op.role),
        }
    }
}

fn by_name(name: &str) -> Option<Role> {
    let name = name.to_ascii_lowercase();
    let last_place = |words: &[&str]| words.iter().filter_map(|word| name.rfind(word)).max();
    let found = NAMES.iter().filter_map(|&(words, role)| Some((last_place(words)?, role)));
    found.max_by_key(|&(place, _)| place).map(|(_, role)| role)
}

pub(super) fn suggested(kind: CallKind, Spelling { path, class, model_class }: Spelling<'_>) -> Option<Role> {
    match kind {
        CallKind::Saved | CallKind::Note => None,
        CallKind::Operator => match paths::last_part(path).trim_matches('_') {
            "add" | "sub" | "rsub" | "sum" | "mean" => Some(Role::Sum),
            "mm" => Some(Role::Contraction),
            name => by_name(name),
        },
        // Rust engines and some other tools know no classes.
        CallKind::Module if class.is_empty() => by_name(paths::last_part(path)),
        CallKind::Module => by_name(without_family(class, model_class)),
    }
}

/// A model's classes start with its family's name, which says nothing of them: a `Qwen3MoeMLP` has no experts.
fn without_family<'a>(class: &'a str, model_class: &str) -> &'a str {
    let is_end_of_family = |&(start, letter): &(usize, char)| {
        let rest_of_model = model_class.strip_prefix(&class[..start]);
        letter.is_uppercase() && rest_of_model.is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    match class.char_indices().rfind(is_end_of_family) {
        Some((start, _)) if class != model_class => &class[start..],
        _ => class,
    }
}

/// SGLang hands its batch to an MLP too, as it does to attention.
pub(super) fn names_an_mlp(class: &str) -> bool {
    let class = class.to_ascii_lowercase();
    ["mlp", "feedforward", "ffn"].iter().any(|ending| class.ends_with(ending))
}

/// `holds_attention` counts modules at any depth.
fn of_parent(graph: &Graph, index: usize, holds_attention: bool) -> Role {
    let op = &graph.ops[index];
    let has_child = |role: Role| op.children.iter().any(|&child| graph.ops[child].role == role);
    let is_given_context = graph.kinds(index, Side::Inputs).any(|kind| kind.is_hidden() || kind == Kind::Mask);
    let is_inside_block = op.block.is_some() && !op.is_block;
    match op.suggested_role.or(op.class_role) {
        // A whole model, such as a `Qwen3MoeForCausalLM`, is named after its experts and is none of them.
        Some(Role::Experts) if !is_inside_block && holds_attention => Role::Unknown,
        // A stage of a U-Net is named after the attention that lies deep inside it.
        Some(Role::Attention) if holds_attention && !has_child(Role::Attention) => Role::Unknown,
        Some(role @ (Role::Attention | Role::Experts)) if !(op.is_block && has_child(Role::Attention)) => role,
        _ if is_inside_block && is_given_context && has_child(Role::Product) && !op.is_mlp => Role::Attention,
        _ => Role::Unknown,
    }
}

fn of_leaf(graph: &Graph, index: usize) -> Role {
    let op = &graph.ops[index];
    // A subclass may do more than its base, so the role of a class counts for no more than a name does.
    let (suggested, weights) = (op.class_role.or(op.suggested_role), graph.model.weights_of(op));
    let floats = |side: Side| -> SmallVec<[&Layout; 4]> {
        let layouts = op.nodes(side).filter_map(|node| Some(&graph.tensor(node)?.layout));
        layouts.filter(|layout| layout.dtype.is_float()).collect()
    };
    let (inputs, outputs) = (floats(Side::Inputs), floats(Side::Outputs));
    if let ([], [output], [table, ..]) = (&inputs[..], &outputs[..], weights)
        && weights.iter().all(|weight| weight.name == table.name)
        && matches!(table.shape[..], [_, width] if width == output.width())
    {
        return Role::Lookup;
    }
    let keeps_shapes = inputs.iter().zip(&outputs).all(|(input, output)| input.shape == output.shape);
    if op.rotates && inputs.len() > 1 && keeps_shapes {
        return Role::Elementwise;
    }
    let ([input], [output, ..]) = (&inputs[..], &outputs[..]) else { return suggested.unwrap_or_default() };
    let is_matrix = |weight: &WeightShape| match weight.shape[..] {
        // Packed weights have other widths than the product.
        [_, _, ..] if weight.is_integer => weight.shape.len() == 2 || suggested != Some(Role::Experts),
        [rows, columns] => [(rows, columns), (columns, rows)].contains(&(input.width(), output.width())),
        _ => false,
    };
    let has_weights_for_each_channel = !weights.is_empty() && weights.iter().all(|weight| weight.shape.len() == 1);
    if input.rows() == output.rows() && weights.iter().any(is_matrix) && suggested != Some(Role::Norm) {
        Role::Product
    } else if let Some(role) = suggested {
        role
    } else if keeps_shapes && weights.iter().any(|weight| weight.shape.len() == 3) {
        Role::Experts
    } else if keeps_shapes && has_weights_for_each_channel {
        Role::Norm
    } else if keeps_shapes && weights.is_empty() && op.nodes(Side::Inputs).len() == 1 {
        Role::Elementwise
    } else {
        Role::Unknown
    }
}

impl Graph {
    /// Whether integers that this op makes or is handed may be a choice among scores, as against ids or positions.
    pub fn may_choose(&self, op: usize) -> bool {
        let is_top_k = matches!(short_name(&self.step.calls[op]), "topk" | "argmax" | "argsort" | "sort" | "max");
        self.block_of(op).is_some() || is_top_k || matches!(self.ops[op].role, Role::Product | Role::Experts)
    }

    /// How many of the step's modules have names that say what they are.
    pub fn telling_names(&self) -> usize {
        self.ops.iter().filter(|op| op.is_module() && op.suggested_role.is_some()).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_name_gives_no_role() {
        let role = |class: &str| by_name(without_family(class, "Qwen3MoeForCausalLM"));
        assert_eq!(role("Qwen3MoeRMSNorm"), Some(Role::Norm));
        assert_eq!(role("Qwen3MoeMLP"), None);
        assert_eq!(role("Qwen3MoeSparseMoeBlock"), Some(Role::Experts));
        assert_eq!(role("LinearAttention"), Some(Role::Attention));
        assert_eq!(role("ExpertLinear"), Some(Role::Product));
    }
}
