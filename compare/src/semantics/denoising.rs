//! The parts of a denoising loop: its timesteps, its noise and its scheduler.

use probe_core::dump::{Call, Rank, Side, Step};
use probe_core::error::Result;
use probe_core::format::record::{CallKind, NOISE, Site};
use probe_core::value::{Slot, Tensor};
use serde::{Deserialize, Serialize};

use super::callee::Purpose;
use super::graph::Graph;
use super::paths;

const SCHEDULER: &str = "scheduler";
/// A solver of the third order also uses what it was handed in so many earlier steps.
const EARLIER_UPDATES: usize = 2;
/// A denoiser that is called once for each prompt begins a step each time.
const MOST_STEPS_BACK: usize = 6;

pub(super) fn is_scheduler(site: &Site) -> bool {
    site.kind == CallKind::Module && site.name.as_str() == SCHEDULER
}

pub(super) fn is_noise(site: &Site) -> bool {
    site.kind == CallKind::Saved && site.name.as_str() == NOISE
}

pub fn has_noise(rank: &Rank) -> Result<bool> {
    for &number in &rank.steps {
        if rank.step(number)?.calls.iter().any(|call| is_noise(&call.site)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// By its name, or as what a scheduler or an embedding of timesteps takes. A denoiser takes it after its latents.
pub(super) fn is_timestep(call: &Call, side: Side, slot: &Slot) -> bool {
    let is_list = slot.value.tensor().is_some_and(|it| it.layout.shape.len() <= 1 && it.layout.dtype.is_float());
    if !is_list || side == Side::Outputs || call.site.kind != CallKind::Module {
        return false;
    }
    let takes_latents = || call.inputs[0].value.tensor().is_some_and(may_be_latents);
    matches!(paths::last_part(slot.name.as_str()), "timestep" | "timesteps")
        || call.site.class.as_str() == "Timesteps"
        || (slot.name.as_str() == "input.1" && call.parent.is_none() && takes_latents())
}

/// A value that the code of a denoising loop makes as a weighted sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blended {
    /// What guidance hands to the scheduler.
    Prediction,
    /// The scheduler's result.
    Update,
    /// What the next model or the next update is handed of that.
    Latents,
}

/// Each with its node.
pub fn blended(graph: &Graph) -> Vec<(usize, Blended)> {
    let (mut found, mut follows_a_scheduler) = (Vec::new(), false);
    for op in graph.ops.iter().filter(|op| op.parent.is_none() && op.is_module()) {
        let latents = |side| op.nodes(side).filter(|&node| graph.tensor(node).is_some_and(may_be_latents));
        if op.purpose == Purpose::Scheduler {
            found.extend(latents(Side::Inputs).zip([Blended::Prediction, Blended::Latents]));
            found.extend(latents(Side::Outputs).zip([Blended::Update]));
        } else if follows_a_scheduler {
            found.extend(latents(Side::Inputs).zip([Blended::Latents]));
        }
        follows_a_scheduler = op.purpose == Purpose::Scheduler;
    }
    found
}

/// The tensors that may have gone into such a value of this call. They may lie in earlier steps.
pub fn terms(rank: &Rank, step: &Step, call: usize, of: Blended) -> Result<Vec<Tensor>> {
    let is_outermost = |call: &&Call| call.parent.is_none() && call.site.kind == CallKind::Module;
    let mut before: Vec<Call> = step.calls[..call].iter().rev().filter(is_outermost).cloned().collect();
    let schedulers_wanted = if of == Blended::Update { EARLIER_UPDATES } else { 1 };
    for number in (0..step.number).rev().take(MOST_STEPS_BACK) {
        if before.iter().filter(|call| is_scheduler(&call.site)).count() >= schedulers_wanted {
            break;
        }
        // A filter may have left that step out.
        let calls = rank.step(number)?.calls;
        if calls.is_empty() {
            break;
        }
        before.extend(calls.iter().rev().filter(is_outermost).cloned());
    }
    let result = |call: &Call| latents_in(&call.outputs).next();
    Ok(match of {
        Blended::Prediction => {
            let models = before.iter().take_while(|call| !is_scheduler(&call.site));
            // A text encoder takes integers only.
            models.filter(|call| latents_in(&call.inputs).next().is_some()).filter_map(result).collect()
        }
        Blended::Update => {
            let earlier = before.iter().filter(|call| is_scheduler(&call.site)).take(EARLIER_UPDATES);
            let drawn = step.calls.iter().filter(|inner| inner.parent == Some(call) && is_noise(&inner.site));
            let handed = [&step.calls[call]].into_iter().chain(earlier).flat_map(|call| latents_in(&call.inputs));
            drawn.filter_map(result).chain(handed).collect()
        }
        Blended::Latents => before.iter().find(|call| is_scheduler(&call.site)).and_then(result).into_iter().collect(),
    })
}

fn may_be_latents(tensor: &Tensor) -> bool {
    tensor.layout.dtype.is_float() && tensor.layout.shape.len() >= 3
}

fn latents_in(slots: &[Slot]) -> impl Iterator<Item = Tensor> {
    slots.iter().filter_map(|slot| slot.value.tensor()).filter(|tensor| may_be_latents(tensor)).cloned()
}
