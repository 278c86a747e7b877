//! What a step's sampler was given, what it was told to do, and what it chose.

use probe_core::dump::{Call, Rank, Step};
use probe_core::error::Result;
use probe_core::format::record::CallKind;
use probe_core::value::{Slot, Tensor, Value};

use super::paths::last_part;

/// The recorder saves these three itself. The first holds the settings, and the tokens that were chosen and taken.
const SAMPLING: &str = "probe.sampling";
/// After penalties, masks and the temperature, and before top-k and top-p.
const PROCESSED_LOGITS: &str = "probe.processed_logits";
/// Under `follow`, what an engine's sampler chose before it was given the golden run's tokens.
const OWN_TOKENS: &str = "probe.own_token_ids";
/// Engines take a lower temperature to mean the best token.
const LOWEST_TEMPERATURE: f64 = 1e-5;

/// The settings of one row, as far as the dump has them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// 0 for a greedy row.
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
}

impl Settings {
    /// What the logits are divided by.
    pub fn divisor(self) -> f64 {
        self.temperature.filter(|&temperature| temperature > 0.0).unwrap_or(1.0)
    }
}

pub struct Sampler<'a> {
    /// The call that holds the settings.
    pub call: usize,
    pub logits: &'a Tensor,
    /// They have been divided by the temperature, and all else has been done to them.
    pub are_processed: bool,
    /// True for the tokens that are not allowed.
    pub mask: Option<&'a Tensor>,
    own: &'a Call,
    chosen: &'a Value,
}

fn is_saved_as(call: &Call, name: &str) -> bool {
    call.site.kind == CallKind::Saved && call.site.name.as_str() == name
}

/// The recorder's own notes on the sampler. They are judged apart, and are no values of the model.
pub fn is_bookkeeping(call: &Call) -> bool {
    call.site.kind == CallKind::Saved && names_notes(call.site.name.as_str())
}

pub(super) fn names_notes(saved: &str) -> bool {
    [SAMPLING, PROCESSED_LOGITS, OWN_TOKENS].contains(&saved)
}

pub fn is_of_the_sampler(call: &Call) -> bool {
    is_bookkeeping(call) || call.site.name.as_str().contains("sampler")
}

/// vLLM's list of the likeliest tokens, for a request that asks for log-probabilities. Rounding changes its order.
pub fn is_ranking(slot: &Slot) -> bool {
    slot.name.as_str().contains(".logprobs_tensors.")
        && slot.value.tensor().is_some_and(|it| it.layout.dtype.is_integer())
}

fn named<'a>(call: &'a Call, name: &str) -> Option<&'a Value> {
    call.all_slots().find(|slot| last_part(slot.name.as_str()) == name).map(|slot| &slot.value)
}

fn saved<'a>(step: &'a Step, name: &str) -> Option<&'a Value> {
    Some(&step.calls.iter().rfind(|call| is_saved_as(call, name))?.outputs.first()?.value)
}

/// The tokens that the requests go on with.
pub fn taken(step: &Step) -> Option<&Tensor> {
    let of_generate = || named(step.calls.iter().rfind(|call| is_saved_as(call, SAMPLING))?, "taken");
    saved(step, "sampled_token_ids").or_else(of_generate)?.tensor()
}

/// Only where the run follows another.
pub fn own_choices(step: &Step) -> Option<&Tensor> {
    let of_generate = || named(step.calls.iter().rfind(|call| is_saved_as(call, SAMPLING))?, "chosen");
    saved(step, OWN_TOKENS).or_else(of_generate)?.tensor()
}

/// A number, or one for each row. Empty if the dump lacks them.
fn numbers(rank: &Rank, value: Option<&Value>) -> Result<Vec<f64>> {
    Ok(match value {
        Some(&Value::Bool(flag)) => vec![u8::from(flag).into()],
        Some(&Value::Int(number)) => vec![number as f64],
        Some(&Value::Float(number)) => vec![number],
        Some(Value::Tensor(tensor)) if tensor.layout.dtype.is_numeric() => {
            let Some(bytes) = rank.elements(tensor)? else { return Ok(Vec::new()) };
            (0..tensor.layout.elements()).map(|index| tensor.layout.dtype.float_at(&bytes, index)).collect()
        }
        _ => Vec::new(),
    })
}

impl<'a> Sampler<'a> {
    pub fn of(step: &'a Step) -> Option<Self> {
        if step.calls.iter().any(is_bookkeeping) { Self::as_noted(step) } else { Self::as_module(step) }
    }

    fn as_noted(step: &'a Step) -> Option<Self> {
        let call = step.calls.iter().rposition(|call| is_saved_as(call, SAMPLING))?;
        let own = &step.calls[call];
        let chosen = [
            named(own, "verified"),
            saved(step, OWN_TOKENS),
            named(own, "chosen"),
            saved(step, "sampled_token_ids"),
            named(own, "taken"),
        ];
        let logits = saved(step, PROCESSED_LOGITS)?.tensor()?;
        Some(Self { call, logits, are_processed: true, mask: None, own, chosen: chosen.into_iter().flatten().next()? })
    }

    /// Any module that is given scores and settings, and gives integers. Penalties would change the scores unseen.
    fn as_module(step: &'a Step) -> Option<Self> {
        let is_integer = |slot: &&Slot| slot.value.tensor().is_some_and(|tensor| tensor.layout.dtype.is_integer());
        let outer = step.calls.iter().enumerate().filter(|(call, _)| step.lineage(*call).nth(2).is_none());
        outer.filter(|(_, own)| own.site.kind == CallKind::Module).find_map(|(call, own)| {
            let chosen = &own.outputs.iter().find(is_integer)?.value;
            let mut tensors = own.inputs.iter().filter_map(|slot| slot.value.tensor());
            let logits = tensors.find(|it| it.layout.dtype.is_float() && it.layout.shape.len() > 1)?;
            let has_settings =
                ["temperature", "top_k", "top_p", "all_greedy"].iter().any(|it| named(own, it).is_some());
            let has_penalties = named(own, "no_penalties") == Some(&Value::Bool(false));
            let mask = named(own, "allowed_token_ids_mask").and_then(Value::tensor);
            (has_settings && !has_penalties && last_part(own.site.name.as_str()).contains("sampl")).then_some(Self {
                call,
                logits,
                are_processed: false,
                mask,
                own,
                chosen,
            })
        })
    }

    /// Where the logits decide on drafts: for each of their rows, the row of the step that gave it. Otherwise empty.
    pub fn draft_rows(&self, rank: &Rank) -> Result<Vec<usize>> {
        Ok(numbers(rank, named(self.own, "draft_rows"))?.into_iter().map(|row| row as usize).collect())
    }

    /// For each row of the logits, its token and its settings. Empty if there are not as many tokens.
    pub fn rows(&self, rank: &Rank) -> Result<Vec<(i64, Settings)>> {
        let chosen = numbers(rank, Some(self.chosen))?;
        if chosen.len() != self.logits.layout.rows() {
            return Ok(Vec::new());
        }
        let read = |name: &str| numbers(rank, named(self.own, name));
        let (temperatures, top_ks, top_ps) = (read("temperature")?, read("top_k")?, read("top_p")?);
        let is_greedy = read("all_greedy")? == [1.0];
        let row = |(row, &token): (usize, &f64)| {
            let of_row = |values: &[f64]| values.get(if values.len() == 1 { 0 } else { row }).copied();
            let temperature = of_row(&temperatures).map(|it| if it < LOWEST_TEMPERATURE { 0.0 } else { it });
            let settings = Settings {
                temperature: if is_greedy { Some(0.0) } else { temperature },
                top_k: of_row(&top_ks).filter(|&k| k >= 1.0).map(|k| k as usize),
                top_p: of_row(&top_ps).filter(|&p| 0.0 < p && p < 1.0),
            };
            (token as i64, settings)
        };
        Ok(chosen.iter().enumerate().map(row).collect())
    }
}
