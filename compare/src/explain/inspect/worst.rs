//! The elements that are furthest off: non-finite ones first, then by absolute error.

use serde::Serialize;

use super::{Loaded, Reading, Subject};

const MOST: usize = 8;

#[derive(Clone, Debug, Serialize)]
pub struct WorstElement {
    pub index: Vec<usize>,
    pub sides: Vec<Reading>,
}

/// Deviations with their positions, the largest first.
#[derive(Default)]
pub(super) struct Ranking(Vec<(f64, usize)>);

impl Ranking {
    pub fn add(&mut self, position: usize, deviation: f64) {
        let deviation = if deviation.is_nan() { f64::INFINITY } else { deviation };
        if deviation > self.0.get(MOST - 1).map_or(0.0, |least| least.0) {
            self.0.insert(self.0.partition_point(|other| other.0 >= deviation), (deviation, position));
            self.0.truncate(MOST);
        }
    }

    pub fn finish(self, subject: &Subject<'_>, sides: &[Loaded<'_>]) -> Vec<WorstElement> {
        let describe = |(_, position)| WorstElement {
            index: subject.whole.layout().coordinates(subject.position_in_whole(position)).to_vec(),
            sides: sides.iter().map(|side| side.read(position)).collect(),
        };
        self.0.into_iter().map(describe).collect()
    }
}
