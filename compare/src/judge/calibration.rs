//! What the user adds to the judge's knowledge: thresholds by name, and a second healthy run.

use std::str::FromStr;

use probe_core::value::Name;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::measure::MeasuredRank;
use crate::measure::metrics::Signals;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::pattern::Pattern;

/// A limit on the relative L2 error, which takes the place of the judge's own rule for the names that it covers.
#[derive(Clone, Debug)]
pub struct Threshold {
    pattern: Pattern,
    pub limit: f64,
}

impl Threshold {
    pub fn pattern(&self) -> &str {
        self.pattern.text()
    }

    pub fn covers_path(&self, path: &str) -> bool {
        self.pattern.covers(path)
    }

    pub fn covers(&self, step: &MeasuredStep, call: u32) -> bool {
        let module = step.module_of(call).is_some_and(|module| self.covers_path(&module.name));
        module || self.covers_path(&step.calls[call as usize].name)
    }
}

impl FromStr for Threshold {
    type Err = String;

    /// `PATTERN=LIMIT`, or a bare limit for every name.
    fn from_str(text: &str) -> Result<Self, String> {
        let (pattern, number) = text.rsplit_once('=').unwrap_or(("*", text));
        let limit = match number.trim().strip_suffix('%') {
            Some(percent) => percent.parse::<f64>().map(|percent| percent / 100.0),
            None => number.trim().parse(),
        };
        match limit {
            Ok(limit) if limit >= 0.0 && !pattern.is_empty() => Ok(Self { pattern: Pattern::new(pattern), limit }),
            _ => Err("expected a relative error such as 0.02 or 2%, alone or as PATTERN=2%".into()),
        }
    }
}

/// How two healthy runs differ at each place, at worst over their steps and ranks.
#[derive(Clone, Debug, Default)]
pub struct Noise {
    levels: FxHashMap<Place, Signals>,
    /// Integers that differ between the healthy runs while the floats that follow do not, such as addresses.
    arbitrary: FxHashSet<Place>,
}

type Place = (Option<Name>, Name, Name);

fn place(step: &MeasuredStep, pair: usize) -> Place {
    let module = step.module_of(step.pairs[pair].call).map(|module| module.name.clone());
    (module, step.call_of(pair).name.clone(), step.pairs[pair].slot.clone())
}

impl Noise {
    /// Two healthy runs do not differ by this much. If they seem to, they were fed other tokens from there on.
    const WILD: f32 = 0.5;

    pub fn new(ranks: &[MeasuredRank]) -> Self {
        let mut noise = Self::default();
        for rank in ranks {
            for step in &rank.steps {
                let pairs = || (0..step.pairs.len()).map(|pair| (pair, step.difference(pair)));
                let floats = || {
                    pairs().filter_map(|(pair, difference)| match difference {
                        Difference::Floats(metrics) => Some((pair, metrics.signals)),
                        _ => None,
                    })
                };
                let inexact: Vec<usize> = pairs()
                    .filter(|(_, d)| matches!(d, Difference::Integers(_) | Difference::Scalar) && !d.is_identical())
                    .map(|(pair, _)| pair)
                    .collect();
                if !inexact.is_empty() && floats().any(|(_, signals)| signals.worst_row > Self::WILD) {
                    break;
                }
                noise.arbitrary.extend(inexact.into_iter().map(|pair| place(step, pair)));
                for (pair, signals) in floats() {
                    let level = noise.levels.entry(place(step, pair)).or_default();
                    *level = level.max(signals);
                }
            }
        }
        noise
    }

    pub fn is_empty(&self) -> bool {
        self.levels.is_empty()
    }

    pub(super) fn level(&self, step: &MeasuredStep, pair: usize) -> Option<Signals> {
        self.levels.get(&place(step, pair)).copied()
    }

    pub(super) fn excuses(&self, step: &MeasuredStep, pair: usize) -> bool {
        self.arbitrary.contains(&place(step, pair))
    }
}
