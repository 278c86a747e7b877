//! The precision that a run computes in, and values that are rounded more coarsely than that.

use probe_core::dump::Rank;
use probe_core::format::record::CallKind;

use crate::base::precision::Precision;
use crate::base::tuning::NARROWED_SHARE;
use crate::base::{Both, Run};
use crate::measure::metrics::Metrics;
use crate::measure::step::MeasuredStep;
use crate::measure::weights::WeightPair;
use crate::semantics::runs;

pub struct RunPrecision {
    /// By each run's switches and weights, and by the values that it was given. `None` while nothing is known.
    floats: Both<Option<Precision>>,
    pub convolutions: Precision,
    stated: Option<Precision>,
    /// The target says whether it runs under autocast, and has no quantised weights, so nothing else explains a cast.
    casts_stand_out: bool,
}

impl RunPrecision {
    pub fn new(ranks: Both<&Rank>, weights: &[WeightPair], stated: Option<Precision>) -> Self {
        let of_weights = |run: Run| {
            let parameters = weights.iter().filter(|weight| !weight.buffer);
            parameters.filter_map(move |weight| Precision::of_weight(weight.layouts[run].as_ref()?))
        };
        let floats = Both::from_fn(|run| {
            let coarsest_weight = of_weights(run).filter(|precision| !precision.is_quantized()).max();
            coarsest_weight.max(runs::product_precision(ranks[run]))
        });
        Self {
            floats,
            convolutions: ranks.into_iter().filter_map(runs::convolution_precision).max().unwrap_or_default(),
            stated,
            casts_stand_out: runs::states_autocast(ranks.target)
                && !of_weights(Run::Target).any(Precision::is_quantized),
        }
    }

    /// The coarser of the two runs', or what the user has stated.
    pub fn of_floats(&self) -> Precision {
        self.stated.or(self.floats.target.max(self.floats.golden)).unwrap_or_default()
    }

    /// Takes in a float value. Returns what the target has rounded it to, if that is a stray cast.
    pub fn meet(&mut self, step: &MeasuredStep, pair: usize, metrics: &Metrics) -> Option<Precision> {
        let mut stored = step.pairs[pair].precisions.complete()?;
        let is_off_as_by = |cast: Precision| f64::from(metrics.signals.median) > NARROWED_SHARE * cast.rounding();
        // A value may have passed through a narrow type on its way into a wide one.
        if let Some(held_by) = metrics.held_by
            && held_by.target > held_by.golden
            && is_off_as_by(held_by.target)
        {
            stored.target = stored.target.max(held_by.target);
        }
        let is_computed = step.owner_of(pair).is_some_and(|owner| step.calls[owner as usize].kind != CallKind::Saved);
        let mut is_stray = false;
        if let Some(usual) = self.floats.target
            && self.casts_stand_out
            && is_computed
        {
            let usual = self.stated.map_or(usual, |stated| stated.max(usual));
            is_stray = stored.target > stored.golden.max(usual) && !metrics.is_identical();
        }
        for run in Run::BOTH {
            // A type that both runs narrow to is the model's design, and holds for that op alone.
            let is_of_the_run = !is_computed || self.floats[run].is_none() || stored[run] > stored[run.other()];
            if is_of_the_run && !stored[run].is_quantized() && !(is_stray && run == Run::Target) {
                self.floats[run] = self.floats[run].max(Some(stored[run]));
            }
        }
        is_stray.then_some(stored.target)
    }
}
