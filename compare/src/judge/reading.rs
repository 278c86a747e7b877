//! How near a value comes to its limits: as a whole, and in the rows of each request.

use super::allowance::{Allowance, RowAllowance};
use super::limits::Limits;
use super::signals::{Figure, SIGNALS, Signal, adapter};
use crate::base::median;
use crate::base::tuning::{ALONG_AN_ADAPTER, ENOUGH_ROWS, LONE_REQUEST_LEAD, STEPS_POOLED};
use crate::measure::metrics::Metrics;
use crate::measure::pictures::Region;
use crate::measure::step::MeasuredStep;
use crate::semantics::fused::Part;

#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub signal: &'static Signal,
    pub observed: f32,
    /// How many times its limit it reaches.
    pub excess: f32,
    /// It is a gain, and the rows are too small.
    pub is_too_small: bool,
    /// Among the step's tokens, the one that is furthest off. `None` if that is the tensor's worst row.
    pub token: Option<u32>,
    pub part: Option<Part>,
    pub region: Option<Region>,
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

/// The limits for `Readings`.
#[derive(Clone, Copy)]
pub(super) struct StepLimits<'a> {
    pub alone: Limits<'a>,
    pub if_repeated: Option<Limits<'a>>,
}

impl<'a> StepLimits<'a> {
    pub fn new(allowance: &'a Allowance, count: usize) -> Self {
        let if_repeated = (count < ENOUGH_ROWS).then(|| Limits::new(allowance, STEPS_POOLED * count));
        Self { alone: Limits::new(allowance, count), if_repeated }
    }

    /// For few rows: the smallest error in every row that would be over the limit if the next steps showed it too.
    pub fn lasting(&self) -> Option<f32> {
        self.if_repeated.map(|limits| limits.typical())
    }
}

impl Reading {
    pub fn new(signal: &'static Signal, observed: f32, excess: f32) -> Self {
        Self {
            signal,
            observed,
            excess: excess.abs(),
            is_too_small: excess < 0.0,
            token: None,
            part: None,
            region: None,
        }
    }

    /// The median error of some rows or their median gain, under the signal that is given for each.
    pub fn of_typical_row<'a>(
        rows: impl Iterator<Item = &'a RowAllowance> + Clone,
        limits: &Limits<'_>,
        [of_error, of_gain]: [&'static Signal; 2],
    ) -> Self {
        let typical = |of: &dyn Fn(&RowAllowance) -> f32| median(rows.clone().map(of));
        let error = Self::new(of_error, typical(&|row| row.observed), typical(&|row| row.observed / limits.error(row)));
        if limits.allowance.rests_on_few_scores {
            return error;
        }
        let gain =
            Self::new(of_gain, typical(&|row| row.own_gain).abs(), typical(&|row| row.own_gain / limits.gain(row)));
        error.or(gain)
    }

    pub fn is_over(&self) -> bool {
        self.excess > 1.0
    }

    pub fn opposes(&self, other: &Self) -> bool {
        self.signal == other.signal && self.is_too_small != other.is_too_small
    }

    /// The first that is over its limit, or else the one that comes nearest.
    pub fn or(self, other: Self) -> Self {
        if self.is_over() || self.excess >= other.excess { self } else { other }
    }

    /// An error that lies mostly along the golden run's adapter is better named as the lack of that.
    fn or_its_cause(self, of_adapter: Self) -> Self {
        let is_error = [Signal::ERROR, Signal::REQUEST_ERROR].contains(&self.signal);
        let is_explained = of_adapter.is_over() && of_adapter.observed >= ALONG_AN_ADAPTER * self.observed;
        if is_error && self.is_over() && is_explained { Self { signal: Signal::ADAPTER, ..self } } else { self }
    }
}

impl Readings {
    pub fn by(limits: StepLimits<'_>, read: impl Fn(&Limits<'_>) -> Reading) -> Self {
        Self { alone: read(&limits.alone), if_repeated: limits.if_repeated.as_ref().map(read) }
    }

    pub fn of_value(metrics: &Metrics, limits: StepLimits<'_>) -> Self {
        Self::by(limits, |limits| {
            let read = |&signal: &&'static Signal| {
                (signal.read)(metrics, limits).map(|it| Reading::new(signal, it.observed, it.excess))
            };
            let first = SIGNALS.iter().filter_map(read).fold(Reading::new(Signal::ERROR, 0.0, 0.0), Reading::or);
            read(&Signal::ADAPTER).map_or(first, |of_adapter| first.or_its_cause(of_adapter))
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
    let of_one_row = StepLimits::new(allowance, 1);
    let of_request = |(request, rows): (u32, &[RowAllowance])| {
        let worst = rows.iter().max_by(|a, b| a.observed.total_cmp(&b.observed))?;
        let read = |limits: &Limits<'_>| {
            let typical = Reading::of_typical_row(rows.iter(), limits, [Signal::REQUEST_ERROR, Signal::REQUEST_GAIN]);
            let Figure { observed, excess } = adapter::figure(rows, limits);
            let of_adapter = Reading::new(Signal::ADAPTER, observed, excess);
            Reading { token: Some(worst.index as u32), ..typical.or(of_adapter).or_its_cause(of_adapter) }
        };
        let limits = if rows.len() == 1 { of_one_row } else { StepLimits::new(allowance, rows.len().min(most_rows)) };
        let readings = Readings::by(limits, read);
        readings.are_unusual().then_some(RequestReadings { request, readings })
    };
    step.by_request(&allowance.rows, |row| row.index).filter_map(of_request).collect()
}

/// The requests that have a row over its limit, or one that comes near to the worst. Takes each token's row with its
/// excess, in their order.
pub(super) fn standing_out(step: &MeasuredStep, excesses: impl Iterator<Item = (usize, f32)>) -> Vec<u32> {
    let excesses: Vec<_> = excesses.collect();
    let least = (excesses.iter().map(|&(_, excess)| excess).fold(0.0, f32::max) / LONE_REQUEST_LEAD).min(1.0);
    let requests = step.by_request(&excesses, |&(index, _)| index);
    requests.filter(|(_, rows)| rows.iter().any(|&(_, excess)| excess >= least)).map(|(request, _)| request).collect()
}
