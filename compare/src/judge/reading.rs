//! How near a value comes to its limits: as a whole, and in the rows of each request.

use std::ops::Range;

use super::allowance::{Allowance, RowAllowance};
use super::signals::{SIGNALS, Signal};
use super::statuses::STEPS_POOLED;
use crate::base::median;
use crate::base::tuning::{ENOUGH_ROWS, LONE_REQUEST_LEAD};
use crate::measure::metrics::Metrics;
use crate::measure::step::MeasuredStep;
use crate::semantics::fused::Part;

#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub signal: &'static Signal,
    pub observed: f32,
    /// How many times its limit it reaches.
    pub excess: f32,
    /// Among the step's tokens, the one that is furthest off. `None` if that is the tensor's worst row.
    pub token: Option<u32>,
    pub part: Option<Part>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Readings {
    /// By the limit for this step alone.
    pub alone: Reading,
    /// For few rows: by the limit that would hold if the next steps showed the same.
    pub if_repeated: Option<Reading>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RequestReadings {
    pub request: u32,
    pub readings: Readings,
}

impl Reading {
    pub fn is_over(&self) -> bool {
        self.excess > 1.0
    }

    /// The first that is over its limit, or else the one that comes nearest.
    pub fn or(self, other: Self) -> Self {
        if self.is_over() || self.excess >= other.excess { self } else { other }
    }
}

impl Readings {
    /// `count` is the number of rows to judge by.
    fn by(count: usize, read: impl Fn(usize) -> Reading) -> Self {
        Self { alone: read(count), if_repeated: (count < ENOUGH_ROWS).then(|| read(STEPS_POOLED * count)) }
    }

    pub fn of_value(metrics: &Metrics, allowance: &Allowance, count: usize) -> Self {
        Self::by(count, |count| {
            let figures =
                SIGNALS.iter().filter_map(|&signal| Some((signal, (signal.read)(metrics, allowance, count)?)));
            let readings = figures.map(|(signal, it)| Reading {
                signal,
                observed: it.observed,
                excess: it.excess,
                token: None,
                part: None,
            });
            readings.fold(
                Reading { signal: Signal::ERROR, observed: 0.0, excess: 0.0, token: None, part: None },
                Reading::or,
            )
        })
    }

    pub fn in_part(self, part: Part) -> Self {
        let in_part = |reading: Reading| Reading { part: Some(part), ..reading };
        Self { alone: in_part(self.alone), if_repeated: self.if_repeated.map(in_part) }
    }

    pub fn are_unusual(&self) -> bool {
        self.alone.is_over() || self.if_repeated.is_some_and(|reading| reading.is_over())
    }

    pub fn or(self, other: Self) -> Self {
        let if_repeated = self.if_repeated.into_iter().chain(other.if_repeated).reduce(Reading::or);
        Self { alone: self.alone.or(other.alone), if_repeated }
    }
}

/// Judges each request's rows as if it had run alone, since a median over a batch takes no notice of one request.
/// No request counts for more than `most_rows`.
pub(super) fn unusual_requests(step: &MeasuredStep, allowance: &Allowance, most_rows: usize) -> Vec<RequestReadings> {
    let from = |token: usize| allowance.rows.partition_point(|row| row.index < token);
    let of_request = |(request, tokens): &(u32, Range<usize>)| {
        let rows = &allowance.rows[from(tokens.start)..from(tokens.end)];
        let worst = rows.iter().max_by(|a, b| a.observed.total_cmp(&b.observed))?;
        let read = |count: usize| {
            let figures = |of: &dyn Fn(&RowAllowance) -> f32| match rows {
                [row] => of(row),
                _ => median(rows.iter().map(of)),
            };
            let reading = |signal, observed: f32, excess: f32| Reading {
                signal,
                observed: observed.abs(),
                excess: excess.abs(),
                token: Some(worst.index as u32),
                part: None,
            };
            let error = reading(
                Signal::REQUEST_ERROR,
                figures(&|row| row.observed),
                figures(&|row| row.observed / allowance.limit(row, count)),
            );
            error.or(reading(
                Signal::REQUEST_GAIN,
                figures(&|row| row.own_gain),
                figures(&|row| row.own_gain / allowance.gain_limit(row, count)),
            ))
        };
        let readings = Readings::by(rows.len().min(most_rows), read);
        readings.are_unusual().then_some(RequestReadings { request: *request, readings })
    };
    step.requests.iter().filter_map(of_request).collect()
}

/// The requests that have a row over its limit, or one that comes near to the worst. Takes each token's row with its
/// excess, in their order.
pub(super) fn standing_out(step: &MeasuredStep, excesses: impl Iterator<Item = (usize, f32)>) -> Vec<u32> {
    let excesses: Vec<_> = excesses.collect();
    let least = (excesses.iter().map(|&(_, excess)| excess).fold(0.0, f32::max) / LONE_REQUEST_LEAD).min(1.0);
    let from = |token: usize| excesses.partition_point(|&(index, _)| index < token);
    let stands_out =
        |rows: &Range<usize>| excesses[from(rows.start)..from(rows.end)].iter().any(|&(_, excess)| excess >= least);
    step.requests.iter().filter(|(_, rows)| stands_out(rows)).map(|&(request, _)| request).collect()
}
