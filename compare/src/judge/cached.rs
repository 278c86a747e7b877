//! The error of what a module may have left in its cache: that of all rows that it was given, over the steps so far.
//!
//! What its own code made of them is left out, or a fault under the limit would raise the limit for the next step.

use super::scope::Level;

#[derive(Clone, Copy, Default)]
pub(super) struct Cached {
    rows: f32,
    /// These two are sums over the rows: of their step's median, and of the square of its root mean square.
    medians: f32,
    squares: f32,
    worst: f32,
}

impl Cached {
    pub fn add(&mut self, level: Level, rows: usize) {
        let rows = rows as f32;
        self.rows += rows;
        self.medians += rows * level.median;
        self.squares += rows * level.overall.powi(2);
        self.worst = self.worst.max(level.worst);
    }

    pub fn level(&self) -> Level {
        let rows = self.rows.max(1.0);
        Level { median: self.medians / rows, overall: (self.squares / rows).sqrt(), worst: self.worst }
    }
}
