//! What a second healthy run adds to the judge's knowledge.

use std::path::PathBuf;

use probe_core::value::Name;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::tuning::GROSS_ERROR;
use crate::measure::metrics::Signals;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;

/// How two healthy runs differ at each place, at worst over their steps and ranks.
#[derive(Clone, Debug, Default)]
pub struct Noise {
    /// Of the second run.
    pub(super) path: PathBuf,
    levels: FxHashMap<Place, Signals>,
    /// Integers that differ between the healthy runs while the floats that follow do not, such as addresses.
    arbitrary: FxHashSet<Place>,
}

/// A module, an op and a slot.
type Place = (Option<Name>, Name, Name);

fn place(step: &MeasuredStep, pair: usize) -> Place {
    let module = step.module_of(step.pairs[pair].call).map(|module| module.name.clone());
    (module, step.call_of(pair).name.clone(), step.pairs[pair].slot.clone())
}

impl Noise {
    pub fn of_run(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    /// Returns false for a step in which the runs were fed other tokens. The later ones then say nothing either.
    pub fn add(&mut self, step: &MeasuredStep) -> bool {
        let (mut floats, mut inexact) = (Vec::new(), Vec::new());
        for pair in 0..step.pairs.len() {
            match step.difference(pair) {
                Difference::Floats(metrics) => floats.push((pair, metrics.signals)),
                Difference::Integers(metrics) if metrics.is_identical() || metrics.choice.is_some() => {}
                Difference::Integers(_) | Difference::Scalar => inexact.push(pair),
                _ => {}
            }
        }
        // Two healthy runs do not differ by this much.
        if !inexact.is_empty() && floats.iter().any(|(_, signals)| signals.worst_row > GROSS_ERROR) {
            return false;
        }
        self.arbitrary.extend(inexact.into_iter().map(|pair| place(step, pair)));
        for (pair, signals) in floats {
            let level = self.levels.entry(place(step, pair)).or_default();
            *level = level.max(signals);
        }
        true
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
