//! `precision_probe._native`: the hooks' hot path, and the way from Python to the rest of the workspace.

mod device;
mod dlpack;
mod gradients;
mod intercept;
mod names;
mod operators;
mod read;
mod replay;
mod stable_abi;
mod statements;
mod tap;
mod tensor;
mod text;
mod unread;
mod walk;
mod watch;
mod weights;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("DEFAULT_QUEUE_BYTES", probe_core::recorder::DEFAULT_QUEUE_BYTES)?;
    module.add("REPLAY_OF", probe_core::format::manifest::REPLAY_OF)?;
    module.add("LAYERS_ONLY", probe_core::format::manifest::LAYERS_ONLY)?;
    module.add("FUSIONS_OFF", probe_core::format::manifest::FUSIONS_OFF)?;
    module.add("WARM_UP_REQUEST", probe_core::format::manifest::WARM_UP_REQUEST)?;
    module.add("GUESSED_WARM_UP", probe_core::format::manifest::GUESSED_WARM_UP)?;
    module.add("WORKER", probe_core::format::manifest::WORKER)?;
    module.add("FOLLOWS", probe_core::format::manifest::FOLLOWS)?;
    module.add("BACKWARD_LEFT_OUT", probe_core::format::manifest::BACKWARD_LEFT_OUT)?;
    module.add_class::<statements::Output>()?;
    module.add("HOOKED", probe_core::format::manifest::HOOKED)?;
    module.add("NOISE", probe_core::format::record::NOISE)?;
    module.add("NOT_IN_LEDGER", probe_core::format::manifest::NOT_IN_LEDGER)?;
    module.add("NOT_HOOKED", probe_core::format::manifest::NOT_HOOKED)?;
    module.add_class::<unread::Unread>()?;
    module.add_class::<tap::Tap>()?;
    module.add_class::<watch::WatchedClass>()?;
    module.add_class::<gradients::GradientTrack>()?;
    module.add_class::<device::delivery::Delivery>()?;
    module.add_class::<device::graphs::GraphTape>()?;
    module.add_class::<device::graphs::OpenCapture>()?;
    module.add_function(wrap_pyfunction!(device::graphs::begin_capture, module)?)?;
    module.add_function(wrap_pyfunction!(device::graphs::join_capture, module)?)?;
    module.add_function(wrap_pyfunction!(device::graphs::leave_capture, module)?)?;
    module.add_function(wrap_pyfunction!(device::graphs::end_capture, module)?)?;
    module.add_function(wrap_pyfunction!(device::graphs::replay_graph, module)?)?;
    module.add_function(wrap_pyfunction!(weights::record_weight, module)?)?;
    module.add_function(wrap_pyfunction!(weights::record_small_weights, module)?)?;
    module.add_function(wrap_pyfunction!(intercept::enter_module, module)?)?;
    module.add_function(wrap_pyfunction!(intercept::leave_module, module)?)?;
    module.add_function(wrap_pyfunction!(intercept::call_module, module)?)?;
    module.add_function(wrap_pyfunction!(operators::call_operator, module)?)?;
    module.add_function(wrap_pyfunction!(device::delivery::negated_columns, module)?)?;
    module.add_function(wrap_pyfunction!(device::delivery::negated_folds, module)?)?;
    module.add_function(wrap_pyfunction!(names::pattern_covers, module)?)?;
    module.add_function(wrap_pyfunction!(names::msprobe_spellings, module)?)?;
    module.add("DumpError", module.py().get_type::<read::DumpError>())?;
    module.add_class::<read::OpenDump>()?;
    module.add_class::<read::StoredTensor>()?;
    module.add_function(wrap_pyfunction!(read::ask, module)?)?;
    module.add_function(wrap_pyfunction!(read::check_free, module)?)?;
    module.add_function(wrap_pyfunction!(read::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(read::answer, module)?)?;
    module.add("CHOSEN_REQUESTS", probe_compare::replay::CHOSEN_REQUESTS)?;
    module.add("NOT_REPLAYED", probe_compare::replay::NOT_REPLAYED)?;
    module.add_function(wrap_pyfunction!(replay::sequences, module)?)?;
    module.add_class::<replay::Feed>()?;
    module.add_class::<replay::FedTensor>()?;
    module.add_function(wrap_pyfunction!(replay::keep_beside_replay, module)?)?;
    module.add_function(wrap_pyfunction!(replay::keep_quantisation, module)?)?;
    Ok(())
}
