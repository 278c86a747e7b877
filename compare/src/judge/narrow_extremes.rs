//! A value that has passed through a narrow type may be no further off than the noise around it. Its elements show the
//! type, but a summary keeps only two of them, the least and the greatest. Over several steps those are enough.

use rustc_hash::FxHashMap;

use crate::base::place::Place;
use crate::base::precision::Precision;
use crate::base::tuning::{MOST_EXTREMES_KEPT, NARROW_EXTREMES_EVIDENCE};
use crate::measure::metrics::Extreme;
use crate::measure::step::MeasuredStep;
use crate::semantics::callee::Key;

/// Extremes of one value, one after the other, that all fit a narrower type than the target computes in.
#[derive(Clone, Debug)]
pub struct Streak {
    /// Where it began.
    pub place: Place,
    pair: usize,
    pub held_by: Precision,
    usual: Precision,
    /// An extreme that comes again, such as that of a clamp, counts once.
    sizes: Vec<f32>,
    /// How many of the golden run's were as narrow.
    narrow_in_golden: usize,
}

impl Streak {
    pub fn extremes(&self) -> usize {
        self.sizes.len()
    }

    /// Luck would give it once in two to this power. A type that both runs narrow to is the model's design.
    fn evidence(&self) -> f32 {
        let zero_bits = self.usual.significant_bits().saturating_sub(self.held_by.significant_bits());
        if 2 * self.narrow_in_golden < self.extremes() { (zero_bits as usize * self.extremes()) as f32 } else { 0.0 }
    }
}

#[derive(Default)]
pub(super) struct NarrowExtremes {
    /// These two are by place.
    current: FxHashMap<Key, Streak>,
    strongest: FxHashMap<Key, Streak>,
    /// Each of these was a chance for luck.
    seen: usize,
}

impl NarrowExtremes {
    /// `usual` is the precision that the value should have.
    pub fn see(&mut self, step: &MeasuredStep, pair: usize, extreme: Extreme, usual: Precision) {
        self.seen += 1;
        let key = step.place_key(pair);
        if extreme.in_target <= usual {
            self.current.remove(&key);
            return;
        }
        let streak = self.current.entry(key).or_insert_with(|| Streak {
            place: step.place_of(pair),
            pair,
            held_by: extreme.in_target,
            usual,
            sizes: Vec::new(),
            narrow_in_golden: 0,
        });
        if streak.extremes() == MOST_EXTREMES_KEPT || streak.sizes.contains(&extreme.size) {
            return;
        }
        streak.sizes.push(extreme.size);
        streak.held_by = streak.held_by.min(extreme.in_target);
        streak.narrow_in_golden += usize::from(extreme.in_golden.is_some_and(|held_by| held_by > usual));
        if streak.evidence() > self.strongest.get(&key).map_or(NARROW_EXTREMES_EVIDENCE, Streak::evidence) {
            self.strongest.insert(key, streak.clone());
        }
    }

    /// The first streak that is beyond luck.
    pub fn first(self) -> Option<Streak> {
        let needed = (self.seen as f32).log2() + NARROW_EXTREMES_EVIDENCE;
        let beyond_luck = self.strongest.into_values().filter(|streak| streak.evidence() > needed);
        beyond_luck.min_by_key(|streak| (streak.place.step, streak.pair))
    }
}
