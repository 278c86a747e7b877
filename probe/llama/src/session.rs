//! The recording of one process.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use probe_core::engine::{Pass, Probe, Role};
use probe_core::recorder::say;
use rustc_hash::FxHashMap;

use crate::ggml;
use crate::llama::{self, Pointer};
use crate::modules::Model;
use crate::requests::{Row, Sequences};

static SESSION: OnceLock<Option<Session>> = OnceLock::new();

pub struct Session {
    pub probe: Probe,
    /// The address of the first model that ran. Any other drafts for it, or serves beside it.
    pub model: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the address of a context's memory.
    sequences: FxHashMap<usize, Sequences>,
    requests: u64,
    has_weights: bool,
}

extern "C" fn close() {
    Session::get().iter().for_each(|session| _ = session.probe.close());
}

impl Session {
    pub fn get() -> Option<&'static Self> {
        SESSION.get()?.as_ref()
    }

    /// `None` for a build that cannot be recorded.
    ///
    /// # Safety
    /// `model` is a `llama_model`.
    pub unsafe fn open(model: Pointer) -> Option<&'static Self> {
        let open = || {
            if (ggml::has_known_layout(), llama::has_known_layout()) != (Some(true), Some(true)) {
                say(
                    "nothing is recorded, and the model runs on: this build of llama.cpp has structs or functions that probe does not know",
                );
                return None;
            }
            let probe = Probe::from_env_for_all_modules();
            // SAFETY: the caller promises it.
            unsafe { llama::settings(model) }.iter().flatten().for_each(|(name, value)| probe.setting(name, value));
            // SAFETY: the function takes no arguments, and a library that was preloaded is never unloaded.
            unsafe { libc::atexit(close) };
            Some(Self { probe, model: model.addr(), state: Mutex::default() })
        };
        SESSION.get_or_init(open).as_ref()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change_sequences(&self, memory: Pointer, change: impl FnOnce(&mut Sequences)) {
        change(self.state().sequences.entry(memory.addr()).or_default());
    }

    pub fn list(&self, memory: Pointer, rows: &[Row], pass: &mut Pass) {
        let State { sequences, requests, .. } = &mut *self.state();
        sequences.entry(memory.addr()).or_default().list(rows, pass, requests);
        let with_logits = (0..).zip(rows).filter(|(_, row)| row.has_logits).map(|(index, _)| index);
        pass.rows_with_logits(&with_logits.collect::<Vec<_>>());
    }

    /// Of a weight, only the type and the shape are kept: a back end may hold it in a layout that it cannot give back.
    pub fn describe_once(&self, model: &Model<'_>) {
        if std::mem::replace(&mut self.state().has_weights, true) {
            return;
        }
        // Products in float32 are exact, and the type of each other product is that of its weight.
        self.probe.setting("fp32_matmul", "fp32");
        model.cache_dtype.iter().for_each(|dtype| self.probe.setting("kv_cache_dtype", dtype));
        for module in model.root.all() {
            let Some(weight) = module.weight else { continue };
            let dimensions = weight.sizes.iter().rposition(|&size| size > 1).map_or(1, |last| last + 1);
            let shape: Vec<usize> = weight.sizes[..dimensions].iter().rev().map(|&size| size as usize).collect();
            self.probe.weight_layout(&module.path, "weight", weight.dtype(), &shape);
            if module.role == Some(Role::Lookup) {
                self.probe.table(&module.path, shape[0] as u64);
            }
        }
    }
}
