//! What a call does, as far as that bears on its error. Shapes and weights decide where they can, and names where not.

use probe_core::dump::{Call, Phase, Rank, Step};
use probe_core::format::record::CallKind;
use probe_core::value::Layout;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::operators::short_name;
use super::{paths, rope, slots};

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

/// The weights of a rank, by module.
pub struct Weights<'a> {
    by_module: FxHashMap<&'a str, Vec<&'a Layout>>,
    /// The rows of the largest embedding.
    pub vocabulary: u64,
}

impl<'a> Weights<'a> {
    pub fn of(rank: &'a Rank) -> Self {
        let mut by_module = FxHashMap::<_, Vec<_>>::default();
        for weight in &rank.weights {
            // An engine's adapter uses the weights of its base layer, and does not call that.
            for module in [&weight.module[..]].into_iter().chain(paths::holder_of_base_layer(&weight.module)) {
                by_module.entry(module).or_default().push(&weight.tensor.layout);
            }
        }
        Self { by_module, vocabulary: rank.vocabulary() }
    }

    fn of_call(&self, call: &Call) -> &[&'a Layout] {
        match self.by_module.get(&call.site.name[..]) {
            Some(layouts) if call.site.kind == CallKind::Module => layouts,
            _ => &[],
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

/// For each call of the step.
pub fn of_calls(step: &Step, weights: &Weights<'_>) -> Vec<Role> {
    let mut roles = vec![Role::Unknown; step.calls.len()];
    let outermost = step.calls.iter().find(|call| call.site.kind == CallKind::Module);
    let model_class = outermost.map_or("", |call| &call.site.class);
    let mut children = vec![Children::default(); step.calls.len()];
    for (index, call) in step.calls.iter().enumerate().rev() {
        roles[index] = match call.site.kind {
            CallKind::Saved => Role::Unknown,
            CallKind::Operator => of_operator(call),
            CallKind::Module if children[index].has_modules => {
                of_parent(call, by_class(call, model_class), children[index])
            }
            CallKind::Module => of_leaf(call, by_class(call, model_class), weights.of_call(call)),
        };
        if let Some(parent) = call.parent
            && call.site.kind == CallKind::Module
        {
            children[parent].has_modules = true;
            children[parent].has_products |= roles[index] == Role::Product;
            children[parent].has_attention |= roles[index] == Role::Attention;
            children[parent].has_attention_at_any_depth |=
                roles[index] == Role::Attention || children[index].has_attention_at_any_depth;
        }
    }
    take_roles_from_the_forward_pass(step, &mut roles);
    roles
}

fn take_roles_from_the_forward_pass(step: &Step, roles: &mut [Role]) {
    if step.calls.iter().all(|call| call.phase() == Phase::Forward) {
        return;
    }
    let mut by_path = FxHashMap::default();
    for (call, role) in step.calls.iter().zip(roles).filter(|(call, _)| call.site.kind == CallKind::Module) {
        match call.phase() {
            Phase::Forward => _ = by_path.insert(&call.site.name, *role),
            Phase::Backward => *role = by_path.get(&call.site.name).copied().unwrap_or(*role),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Children {
    has_modules: bool,
    has_products: bool,
    has_attention: bool,
    has_attention_at_any_depth: bool,
}

fn by_name(name: &str) -> Option<Role> {
    let name = name.to_ascii_lowercase();
    let last_place = |words: &[&str]| words.iter().filter_map(|word| name.rfind(word)).max();
    let found = NAMES.iter().filter_map(|&(words, role)| Some((last_place(words)?, role)));
    found.max_by_key(|&(place, _)| place).map(|(_, role)| role)
}

/// Rust engines and some other tools know no classes.
fn by_class(call: &Call, model_class: &str) -> Option<Role> {
    let site = &call.site;
    by_name(if site.class.is_empty() { paths::last_part(&site.name) } else { without_family(&site.class, model_class) })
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

fn of_operator(call: &Call) -> Role {
    match short_name(call).trim_matches('_') {
        "add" | "sub" | "rsub" | "sum" | "mean" => Role::Sum,
        "mm" => Role::Contraction,
        name => by_name(name).unwrap_or_default(),
    }
}

fn of_parent(call: &Call, named: Option<Role>, children: Children) -> Role {
    let is_given_context = call.inputs.iter().any(|slot| slots::is_hidden(slot) || slots::is_mask(slot));
    let is_layer = paths::layer_of(&call.site.name).is_some_and(|layer| layer == call.site.name);
    let is_inside_layer = paths::layer_of(&call.site.name).is_some() && !is_layer;
    match named {
        // A whole model, such as a `Qwen3MoeForCausalLM`, is named after its experts and is none of them.
        Some(Role::Experts) if !is_inside_layer && children.has_attention_at_any_depth => Role::Unknown,
        Some(role @ (Role::Attention | Role::Experts)) if !(is_layer && children.has_attention) => role,
        _ if is_inside_layer && is_given_context && children.has_products && !is_mlp(call) => Role::Attention,
        _ => Role::Unknown,
    }
}

/// SGLang hands its batch to these too, as it does to attention.
fn is_mlp(call: &Call) -> bool {
    let class = call.site.class.to_ascii_lowercase();
    ["mlp", "feedforward", "ffn"].iter().any(|ending| class.ends_with(ending))
}

fn of_leaf(call: &Call, named: Option<Role>, weights: &[&Layout]) -> Role {
    let floats = |slots: &'_ [probe_core::value::Slot]| -> Vec<Layout> {
        let tensors = slots.iter().filter_map(|slot| slot.value.tensor());
        tensors.filter(|tensor| tensor.layout.dtype.is_float()).map(|tensor| tensor.layout.clone()).collect()
    };
    let (inputs, outputs) = (floats(&call.inputs), floats(&call.outputs));
    if let ([], [output], [table]) = (&inputs[..], &outputs[..], weights)
        && matches!(table.shape[..], [_, width] if width == output.width())
    {
        return Role::Lookup;
    }
    let turns_its_inputs =
        inputs.len() > 1 && inputs.iter().zip(&outputs).all(|(input, output)| input.shape == output.shape);
    if turns_its_inputs && rope::rotates(&call.site.name, &call.site.class) {
        return Role::Elementwise;
    }
    let ([input], [output, ..]) = (&inputs[..], &outputs[..]) else { return named.unwrap_or_default() };
    let is_matrix = |weight: &&Layout| match weight.shape[..] {
        // Packed weights have other widths than the product.
        [_, _, ..] if weight.dtype.is_integer() => weight.shape.len() == 2 || named != Some(Role::Experts),
        [rows, columns] => [(rows, columns), (columns, rows)].contains(&(input.width(), output.width())),
        _ => false,
    };
    let keeps_shape = input.shape == output.shape;
    let has_weights_for_each_channel = !weights.is_empty() && weights.iter().all(|weight| weight.shape.len() == 1);
    if input.rows() == output.rows() && weights.iter().any(is_matrix) && named != Some(Role::Norm) {
        Role::Product
    } else if let Some(role) = named {
        role
    } else if keeps_shape && weights.iter().any(|weight| weight.shape.len() == 3) {
        Role::Experts
    } else if keeps_shape && has_weights_for_each_channel {
        Role::Norm
    } else if keeps_shape && weights.is_empty() && call.inputs.len() == 1 {
        Role::Elementwise
    } else {
        Role::Unknown
    }
}

/// Whether integers that this call makes or is handed may be a choice among scores, as against ids or positions.
pub fn may_choose(step: &Step, call: usize, role: Role) -> bool {
    let is_in_a_layer = step.module_of(call).is_some_and(|module| paths::layer_of(module).is_some());
    let is_top_k = matches!(short_name(&step.calls[call]), "topk" | "argmax" | "argsort" | "sort" | "max");
    is_in_a_layer || is_top_k || matches!(role, Role::Product | Role::Experts)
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
