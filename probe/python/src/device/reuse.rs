//! Spares a tensor a second copy where nothing can have written to it since the first.
//!
//! torch's version counters cannot show that: inference mode has none, and collectives and custom kernels pass them by.
//! So a copy is used again only within one call's arguments or results, or where the caller's code runs straight from
//! one module's return to the next one's call, as in `down(act(x))`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use probe_core::recorder::{Keep, Place};
use probe_core::value::Layout;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::FxHashMap;

use crate::tap::{Tap, locked};

/// The search is linear, so only the first few tensors of a call are remembered.
const MOST_COPIES: usize = 8;
const MOST_STRETCHES: usize = 1 << 15;

struct Copied {
    layout: Layout,
    keep: Keep,
    place: Place,
    generation: u64,
}

/// The copies that were made of a module's results, and the instruction that had called the module.
pub struct Results {
    copies: Vec<Copied>,
    code: Py<PyAny>,
    instruction: isize,
    is_followed_by_code: IsFollowedByCode,
}

/// Set once other code has been seen between a module's return and the next call. Looking at frames takes about as long
/// as all else that is done for a tensor, so it is then given up for that module.
pub type IsFollowedByCode = Arc<AtomicBool>;

#[derive(Default)]
pub struct Copies {
    own: Vec<Copied>,
    previous: Option<Results>,
}

/// For a code object and two of its instructions, whether nothing runs between them. It holds on to the code objects,
/// so that their addresses stay theirs.
#[derive(Default)]
pub(super) struct QuietCode(Mutex<FxHashMap<Stretch, (Py<PyAny>, bool)>>);

type Stretch = (usize, isize, isize);

/// The code that is calling the current module, and its instruction. The innermost frame is the interceptor's.
fn call_site(py: Python<'_>) -> PyResult<Option<(Bound<'_, PyAny>, isize)>> {
    static GET_FRAME: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Ok(frame) = GET_FRAME.import(py, "sys", "_getframe")?.call1((1,)) else { return Ok(None) };
    Ok(Some((frame.getattr(intern!(py, "f_code"))?, frame.getattr(intern!(py, "f_lasti"))?.extract()?)))
}

impl Copies {
    /// For the arguments of a module that is called after these results were returned.
    pub fn after(previous: Option<Results>) -> Self {
        Self { own: Vec::new(), previous }
    }

    pub fn into_results(self, py: Python<'_>, is_followed_by_code: &IsFollowedByCode) -> PyResult<Option<Results>> {
        if self.own.is_empty() || is_followed_by_code.load(Ordering::Relaxed) {
            return Ok(None);
        }
        Ok(call_site(py)?.map(|(code, instruction)| Results {
            copies: self.own,
            code: code.unbind(),
            instruction,
            is_followed_by_code: is_followed_by_code.clone(),
        }))
    }

    pub(super) fn note(&mut self, layout: &Layout, keep: Keep, place: Place, generation: u64) {
        if self.own.len() < MOST_COPIES {
            self.own.push(Copied { layout: layout.clone(), keep, place, generation });
        }
    }

    pub(super) fn find(
        &self,
        py: Python<'_>,
        tap: &Tap,
        layout: &Layout,
        keep: Keep,
        generation: u64,
    ) -> PyResult<Option<Place>> {
        let among = |copies: &[Copied]| {
            let is_same = |copy: &&Copied| copy.generation == generation && copy.keep == keep && copy.layout == *layout;
            copies.iter().find(is_same).map(|copy| copy.place)
        };
        if let Some(previous) = &self.previous
            && let Some(place) = among(&previous.copies)
        {
            if previous.is_untouched(py, tap)? {
                return Ok(Some(place));
            }
            previous.is_followed_by_code.store(true, Ordering::Relaxed);
        }
        Ok(among(&self.own))
    }
}

impl Results {
    fn is_untouched(&self, py: Python<'_>, tap: &Tap) -> PyResult<bool> {
        let Some((code, instruction)) = call_site(py)?.filter(|(code, _)| code.is(&self.code)) else {
            return Ok(false);
        };
        let key = (code.as_ptr() as usize, self.instruction, instruction);
        if let Some((_, is_quiet)) = locked(&tap.devices.quiet_code.0).get(&key) {
            return Ok(*is_quiet);
        }
        let question = (&code, self.instruction, instruction);
        let is_quiet = tap.adapter.bind(py).call_method1("runs_nothing_between", question)?.is_truthy()?;
        let mut known = locked(&tap.devices.quiet_code.0);
        if known.len() < MOST_STRETCHES {
            known.insert(key, (code.unbind(), is_quiet));
        }
        Ok(is_quiet)
    }
}
