//! Modules that wrap a product, and add an adapter's result to that product's.

use probe_core::dump::{Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::Tensor;

use super::paths::fingerprint;

fn first_tensor(step: &Step, call: usize, side: Side) -> Option<&Tensor> {
    step.calls[call].slots(side).first()?.value.tensor()
}

/// The call of the product that this module wraps, if it looks like a holder of an adapter.
///
/// The product is the first child and has the wrapper's widths. No other child is handed its result, or gives the
/// wrapper's.
pub fn base_layer(step: &Step, call: usize) -> Option<usize> {
    let is_module = |call: usize| step.calls[call].site.kind == CallKind::Module;
    if !is_module(call) || step.calls[call].inputs.len() != 1 {
        return None;
    }
    let inside = (call + 1..step.calls.len()).take_while(|&later| step.lineage(later).any(|outer| outer == call));
    let mut modules = inside.filter(|&inner| is_module(inner));
    let base = modules.next()?;
    let width = |call: usize, side: Side| first_tensor(step, call, side).map(|tensor| tensor.layout.width());
    let contents = |call: usize, side: Side| first_tensor(step, call, side).and_then(fingerprint);
    let stands_beside_the_base = |other: usize| {
        step.calls[other].parent != Some(base)
            && contents(other, Side::Inputs) != contents(base, Side::Outputs)
            && contents(other, Side::Outputs) != contents(call, Side::Outputs)
    };
    let has_same_widths = [Side::Inputs, Side::Outputs].into_iter().all(|side| width(base, side) == width(call, side));
    (has_same_widths && modules.all(stands_beside_the_base)).then_some(base)
}

/// What the module would have returned without its adapter. `None` if it has none, or if that has added nothing.
pub fn result_of_base_layer(step: &Step, call: usize) -> Option<&Tensor> {
    let base = first_tensor(step, base_layer(step, call)?, Side::Outputs)?;
    let whole = first_tensor(step, call, Side::Outputs)?;
    (base.layout.shape == whole.layout.shape && fingerprint(base) != fingerprint(whole)).then_some(base)
}
