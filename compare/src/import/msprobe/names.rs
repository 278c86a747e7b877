//! msprobe's names for calls and values.

use probe_core::dump::Call;
use probe_core::format::record::{CallKind, Site};
use probe_core::value::Slot;

/// What torch's function mode calls the operators that Python's syntax leads to.
const SYNTAX: [(&str, &str); 16] = [
    ("__add__", "add"),
    ("__radd__", "add"),
    ("__iadd__", "add_"),
    ("__sub__", "sub"),
    ("__isub__", "sub_"),
    ("__mul__", "mul"),
    ("__rmul__", "mul"),
    ("__imul__", "mul_"),
    ("__truediv__", "div"),
    ("__pow__", "pow"),
    ("__matmul__", "matmul"),
    ("__neg__", "neg"),
    ("__le__", "le"),
    ("__lt__", "lt"),
    ("__ge__", "ge"),
    ("__gt__", "gt"),
];

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn site_of(alias: &str) -> Site {
    let parts: Vec<&str> = alias.split('.').collect();
    let site = match parts[..] {
        ["Module", "__root__", class, "forward", call] if is_number(call) => Site::new(CallKind::Module, "", class),
        ["Module" | "Cell", ref path @ .., class, "forward" | "backward", call] if is_number(call) => {
            Site::new(CallKind::Module, &path.join("."), class)
        }
        ["Module" | "Cell", ref path @ .., _, "parameters_grad"]
        | ["Module" | "Cell", ref path @ .., _, "parameters_grad", _] => {
            Site::new(CallKind::Saved, &format!("{}.parameters_grad", path.join(".")), "")
        }
        [ref name @ .., call, "debug"] if is_number(call) => Site::new(CallKind::Saved, &name.join("."), ""),
        [ref prefix @ .., api, call, direction @ ("forward" | "backward")] if is_number(call) => {
            let api = SYNTAX.iter().find(|(theirs, _)| *theirs == api).map_or(api, |(_, ours)| ours);
            let suffix = if direction == "backward" { ".backward" } else { "" };
            Site::new(CallKind::Operator, &format!("{}.{api}{suffix}", prefix.join(".")), "")
        }
        _ => Site::new(CallKind::Operator, alias, ""),
    };
    Site { alias: alias.into(), ..site }
}

fn call_name(Site { kind, name, class, .. }: &Site, repeat: usize) -> String {
    match kind {
        CallKind::Module => format!("Module.{name}.{class}.forward.{repeat}").replace("..", "."),
        CallKind::Operator => format!("{name}.{repeat}.forward"),
        CallKind::Saved | CallKind::Note => format!("{name}.{repeat}.debug"),
    }
}

/// Every name that msprobe might have for one of our calls. It names `a * b` by Python's method.
pub fn spellings(site: &Site, repeat: usize) -> Vec<String> {
    let method = site.name.as_str().strip_prefix("Tensor.").filter(|_| site.kind == CallKind::Operator);
    let by_syntax = SYNTAX.iter().filter(|(_, ours)| method == Some(ours));
    let others = by_syntax.map(|(theirs, _)| format!("Tensor.{theirs}.{repeat}.forward"));
    std::iter::once(call_name(site, repeat)).chain(others).collect()
}

/// The name of a value's row in msprobe's own results and mapping files. Our calls get the name that it would give
/// them; `repeat` is how many calls of the same name came before in the step.
pub fn row_name(call: &Call, repeat: usize, slot: &Slot) -> String {
    let has_file = slot.value.tensor().is_some_and(|tensor| tensor.content.has_elements());
    let site = &call.site;
    let op = if site.alias.is_empty() { call_name(site, repeat) } else { site.alias.to_string() };
    match slot.name.as_str().strip_prefix("kwargs.").filter(|_| !has_file) {
        Some(keyword) => format!("{op}.input.{keyword}"),
        None => format!("{op}.{}", slot.name),
    }
}
