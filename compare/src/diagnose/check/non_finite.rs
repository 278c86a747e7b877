//! Where NaN or infinity is born, and values that come close to that.

use probe_core::dtype::Dtype;
use probe_core::dump::{Call, Phase, Rank, Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Slot, Stats, Tensor, Value};

use super::{Finding, Kind, Observations};
use crate::base::place::Spot;
use crate::base::words::{number, special_values, zoom_settings};
use crate::semantics::saturation::Saturation;
use crate::semantics::scratch::Scratch;
use crate::semantics::slots;

/// A value above this share of the largest that its dtype holds is close to overflowing.
const CLOSE: f64 = 0.5;

/// Which of the special values are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    Nan,
    Infinity,
    Either,
}

/// A slot that holds such a value.
#[derive(Clone, Copy)]
pub struct Sighting<'a> {
    pub position: usize,
    pub call: usize,
    pub side: Side,
    pub slot: &'a Slot,
}

fn stats_of(slot: &Slot) -> Option<Stats> {
    match slot.value {
        Value::Float(x) => {
            Some(Stats { nan: x.is_nan().into(), pos_inf: (x == f64::INFINITY).into(), ..Stats::default() })
        }
        _ => slot.value.tensor()?.stats,
    }
}

/// Minus infinity is what masks are made of. It is an overflow only beside values that came close to one.
fn overflows_downwards(tensor: &Tensor) -> bool {
    let near = |stats: Stats| stats.neg_inf > 0 && stats.lowest == 0 && stats.min.abs().max(stats.max) > 65504.0 / 16.0;
    tensor.layout.dtype == Dtype::F16 && tensor.stats.is_some_and(|stats| near(stats) && stats.max > 0.0)
}

/// Infinity that the program asks for, as in `masked_fill(mask, inf)`, is no accident.
fn asks_for_infinity(call: &Call) -> bool {
    call.inputs.iter().any(|slot| matches!(slot.value, Value::Float(x) if x.is_infinite()))
}

/// In the order of execution. Scratch memory is passed over, and so is infinity once the program has asked for some.
pub fn sightings(step: &Step, wanted: Special) -> Vec<Sighting<'_>> {
    let (mut scratch, mut found, mut is_infinity_meant) = (Scratch::default(), Vec::new(), false);
    for (position, &(index, side)) in step.timeline.iter().enumerate() {
        let call = &step.calls[index];
        scratch.advance(step, index, side);
        let makes_it = side == Side::Outputs && asks_for_infinity(call) && found.is_empty();
        is_infinity_meant |= makes_it && call.outputs.iter().filter_map(stats_of).any(|stats| stats.pos_inf > 0);
        let is_argument = |slot: &Slot| side == Side::Inputs && slot.value.tensor().is_none();
        for slot in call.slots(side).iter().filter(|slot| !scratch.holds(call, slot) && !is_argument(slot)) {
            let Some(stats) = stats_of(slot) else { continue };
            let overflows = slot.value.tensor().is_some_and(overflows_downwards) && !asks_for_infinity(call);
            let has_infinity = (stats.pos_inf > 0 && !is_infinity_meant) || overflows;
            if !slots::is_destination(call, side, slot)
                && ((wanted != Special::Infinity && stats.nan > 0) || (wanted != Special::Nan && has_infinity))
            {
                found.push(Sighting { position, call: index, side, slot });
            }
        }
    }
    found
}

impl Sighting<'_> {
    pub fn spot(&self, rank: &Rank, step: &Step) -> Spot {
        let spot = Spot::new(rank, step, self.call, Some(&self.slot.name));
        if self.side == Side::Inputs { spot.around(step, self.call) } else { spot }
    }

    /// It came out of a collective, so another rank may have made it.
    pub fn is_received(&self, step: &Step) -> bool {
        self.side == Side::Outputs && step.calls[self.call].site.collective.is_some()
    }

    pub fn contents(&self) -> String {
        special_values(Stats { lowest: 0, ..stats_of(self.slot).unwrap_or_default() })
    }

    /// A clause on how the first sighting of a step came about.
    pub fn birth(&self, rank: &Rank, step: &Step, redact: bool) -> String {
        let (call, spot, contents) = (&step.calls[self.call], self.spot(rank, step), self.contents());
        let slot = &self.slot.name;
        if self.side == Side::Inputs {
            let op = call.site.label();
            return match call.parent.map(|parent| step.calls[parent].site.label()) {
                Some(parent) => format!("{parent}'s own code makes {contents}, which it hands to {op} as {slot}"),
                None => format!("{contents} came from outside what was recorded, in {slot} of {op}"),
            };
        }
        if call.site.kind == CallKind::Saved {
            return format!("{spot} holds {contents}, which nothing recorded before it in this step does");
        }
        if self.is_received(step) {
            return format!("{spot} brings {contents} from another rank, or overflows in its sum");
        }
        let module = step.module_of(self.call);
        let is_bad = |stats: Stats| stats.nan > 0 || stats.pos_inf > 0 || stats.neg_inf > 0;
        let weight = rank.weights.iter().find(|w| Some(&w.module) == module && w.tensor.stats.is_some_and(is_bad));
        match weight {
            Some(weight) => format!("{spot} gives {contents}, because its {} is not finite", weight.name),
            None if redact => format!("{spot} makes {contents} in its {slot}"),
            None => format!("{spot} makes {contents} in its {slot}{}", inputs_clause(call)),
        }
    }
}

fn inputs_clause(call: &Call) -> String {
    let describe = |slot: &Slot| match (&slot.value, slot.value.tensor().and_then(|tensor| tensor.stats)) {
        (_, Some(stats)) if stats.non_finite() > 0 => Some(format!("{} with {}", slot.name, special_values(stats))),
        (_, Some(stats)) if stats.min.is_nan() => None,
        (_, Some(stats)) if stats.min == stats.max => Some(format!("{} all {}", slot.name, number(stats.min))),
        (_, Some(stats)) => Some(format!("{} between {} and {}", slot.name, number(stats.min), number(stats.max))),
        (Value::Float(_) | Value::Int(_), _) => Some(format!("{} = {}", slot.name, slot.value)),
        _ => None,
    };
    let inputs: Vec<String> = call.inputs.iter().filter_map(describe).take(3).collect();
    if inputs.is_empty() { String::new() } else { format!(", from {}", inputs.join(" and ")) }
}

pub(super) fn examine(rank: &Rank, step: &Step, seen: &mut Observations) {
    let saturation = Saturation::of(step);
    let (absorbed, found): (Vec<_>, Vec<_>) =
        sightings(step, Special::Either).into_iter().partition(|sighting| saturation.absorbs(sighting.slot));
    if let Some(first) = absorbed.first() {
        seen.note("An overflow that tanh, a clamp or the like absorbs", || {
            (first.spot(rank, step), first.birth(rank, step, false))
        });
    }
    if let Some(first) = found.first() {
        let spot = first.spot(rank, step);
        let is_module_level =
            step.calls.iter().all(|call| call.site.kind != CallKind::Operator) && spot.place.phase == Phase::Forward;
        let zoom =
            spot.place.module.as_ref().filter(|_| is_module_level).map(|module| zoom_settings(module, step.number));
        seen.findings.push(Finding {
            is_received: first.is_received(step),
            advice: zoom.map(|settings| format!("To see the operator, record with {settings}.")),
            ..Finding::new(spot, Kind::NonFinite, first.position, first.birth(rank, step, false))
        });
    }
    let mut scratch = Scratch::default();
    for &(index, side) in &step.timeline {
        scratch.advance(step, index, side);
        let call = &step.calls[index];
        for slot in call.slots(side).iter().filter(|slot| !scratch.holds(call, slot)) {
            let Some((dtype, stats)) = slot.value.tensor().and_then(|t| Some((&t.layout.dtype, t.stats?))) else {
                continue;
            };
            // fp8 is scaled to fill its range, and masks lie at the lower end of theirs.
            let peak = if stats.masked() > 0 { stats.max } else { stats.max.max(-stats.min) };
            if let Some(largest) = dtype.largest().filter(|&largest| dtype.size() > 1 && peak > CLOSE * largest) {
                seen.note("Close to overflowing", || {
                    let spot = Spot::new(rank, step, index, Some(&slot.name));
                    let detail = format!(
                        "{} of {spot} reaches {}, and {dtype} ends at {}",
                        slot.name,
                        number(peak),
                        number(largest)
                    );
                    (spot, detail)
                });
            }
        }
    }
}
