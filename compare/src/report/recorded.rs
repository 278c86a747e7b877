//! The recorded values behind a measured step, read again for their shapes and scalars.

use probe_core::dump::{Call, Dump, Step};
use probe_core::value::{Layout, Value};

use crate::Result;
use crate::align::padding::Padding;
use crate::measure::rank_pairs;
use crate::measure::step::MeasuredStep;
use crate::symptom::{self, Symptom};

pub struct Recorded(pub [Step; 2]);

impl Recorded {
    pub fn load(dumps: [&Dump; 2], measured: &MeasuredStep) -> Result<Self> {
        let pairs = rank_pairs(dumps[0], dumps[1]);
        Ok(Self(match pairs.iter().find(|pair| pair[0].number() == measured.rank) {
            Some([target, golden]) => [target.step(measured.step)?, golden.step(measured.step)?],
            None => Default::default(),
        }))
    }

    pub fn call(&self, measured: &MeasuredStep, call: u32, side: usize) -> Option<&Call> {
        self.0[side].calls.get(measured.calls[call as usize].indexes[side]? as usize)
    }

    pub fn values(&self, measured: &MeasuredStep, pair: usize) -> [Option<&Value>; 2] {
        let pair = &measured.pairs[pair];
        [0, 1].map(|side| {
            let call = self.call(measured, pair.call, side)?;
            let slots = if pair.is_output { &call.outputs } else { &call.inputs };
            Some(&slots.get(usize::from(pair.indexes[side]?))?.value)
        })
    }

    pub fn symptom(&self, dumps: [&Dump; 2], measured: &MeasuredStep, pair: usize) -> Result<Option<Symptom>> {
        let ranks = rank_pairs(dumps[0], dumps[1]).into_iter().find(|pair| pair[0].number() == measured.rank);
        let [target, golden] = self.values(measured, pair).map(|value| value?.tensor());
        let Some((ranks, sides)) = ranks.zip(target.zip(golden)) else { return Ok(None) };
        let (paddings, chosen) = Padding::of_calls(ranks[0], &self.0[0])?;
        let padding = chosen[measured.pairs[pair].call as usize].map(|index| &paddings[index]);
        Ok(symptom::describe(ranks, sides.into(), padding)?)
    }

    pub fn layout(&self, measured: &MeasuredStep, pair: usize) -> Option<&Layout> {
        self.values(measured, pair).into_iter().find_map(|value| Some(&value?.tensor()?.layout))
    }
}
