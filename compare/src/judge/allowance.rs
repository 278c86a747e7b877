//! The model of rounding: how far off each row of a value may be, given what went into it.

use serde::Serialize;

use super::scope::{Level, RowsKey, Scope, carried_error};
use crate::base::median;
use crate::base::tuning::{
    DIRECTED_ROUNDINGS, DIRECTED_SHARE, FLIPS_PER_ERROR, HIDDEN_ROUNDINGS, MIXING_LIMIT, ROW_TAIL, ROW_WISE_LIMIT,
    SCORE_SHARE, SHORTEST_ROW, SMALLEST_ROW,
};
use crate::measure::metrics::Metrics;
use crate::measure::rows::RowError;

/// What mostly sets a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Term {
    Rounding,
    Quantisation,
    Upstream,
    Softmax,
    Routing,
}

/// How a value depends on the rows that went in.
pub enum Law<'a> {
    /// A product or a norm: each row's error is about that of its own input.
    RowWise,
    /// The same row still, through a function that is not known.
    Unknown,
    /// The errors of these terms add up, however small the result.
    Sum(Vec<&'a Metrics>),
    /// Any row may have gone into any other.
    Mixing,
    /// The same, and a token may have gone to other experts unseen.
    HiddenRouting,
}

/// All that is known before a value is looked at.
pub struct Circumstances<'a> {
    pub law: Law<'a>,
    /// `None` in a replay, where every input is the target's own.
    pub scope: Option<&'a Scope>,
    /// Error that is to be expected from elsewhere: a cache, or code that was not recorded.
    pub elsewhere: Level,
    /// Of the floats that the op computes in.
    pub rounding: f32,
    /// Of quantised weights or values, or 0.
    pub quantisation: f32,
    /// What an exponential multiplies error by, or 1.
    pub amplification: f32,
    /// The size that this value's rows usually have.
    pub usual_size: f32,
}

/// One row, with what may be expected of it.
pub struct RowAllowance {
    pub row: RowError,
    /// Its error, where neither outlier channels nor a small size make it look larger than it is.
    pub observed: f32,
    expected: f32,
    /// What a single row that is far off may pass on to this one.
    spill: f32,
    /// By how much its gain lies outside those of its inputs.
    pub own_gain: f32,
}

pub struct Allowance {
    pub rows: Vec<RowAllowance>,
    pub term: Term,
    /// Of the inputs.
    pub worst_channel: f32,
    pub offset: f32,
    factor: f32,
    rounding: f32,
    width: usize,
}

/// The most that other experts can change a row by: as much as an unrelated row differs.
const UNRELATED_ROWS: f32 = std::f32::consts::SQRT_2;

/// From the sizes of q and k, which are the largest things in hand. One operand alone is a fused projection.
pub fn amplification_in_attention(scope: &Scope) -> f32 {
    let mut sizes = if scope.result_sizes.is_empty() { &scope.input_sizes } else { &scope.result_sizes }.clone();
    sizes.sort_by(|a, b| b.total_cmp(a));
    sizes.first().map_or(1.0, |first| SCORE_SHARE * first * sizes.get(1).unwrap_or(first)).max(1.0)
}

impl Allowance {
    pub fn new(metrics: &Metrics, circumstances: &Circumstances<'_>) -> Self {
        let Circumstances { ref law, scope, elsewhere, rounding, quantisation, amplification, usual_size } =
            *circumstances;
        let key = RowsKey::of(&metrics.by_row);
        let is_well_seen = matches!(law, Law::RowWise | Law::Sum(_));
        let own_error = if is_well_seen { rounding } else { HIDDEN_ROUNDINGS * rounding }.max(quantisation);
        let others = match law {
            Law::Sum(_) => Level::default(),
            Law::RowWise | Law::Unknown => scope.map(|scope| scope.level_beside(key)).unwrap_or_default(),
            Law::Mixing | Law::HiddenRouting => scope.map(Scope::level).unwrap_or_default(),
        };
        let others = others.max(elsewhere);
        let smallest_size = if metrics.by_row.width < SHORTEST_ROW { usual_size } else { SMALLEST_ROW * usual_size };
        let allow = |index: usize, row: RowError| {
            let input = scope.map(|scope| scope.row(key, index)).unwrap_or_default();
            let carried = match law {
                Law::Sum(terms) => error_of_sum(terms, index, &row, rounding, scope.is_some()),
                _ => input.error,
            };
            let mut expected = amplification * carried.max(others.typical).hypot(own_error);
            let mut spill = amplification * others.worst;
            if matches!(law, Law::HiddenRouting) {
                // A share `s` of other experts is an error of `√(2s)`, and the share goes with the error going in.
                expected = expected.max((2.0 * FLIPS_PER_ERROR * expected).sqrt() / MIXING_LIMIT);
                spill = spill.max(UNRELATED_ROWS);
            }
            // A small row is what is left of larger terms, and has their error.
            let smallness = if row.size < smallest_size { (row.size / smallest_size).max(f32::EPSILON) } else { 1.0 };
            let (least, most) = (row.error.min(row.bulk_error), row.error.max(row.bulk_error));
            let observed = if row.size > 0.0 { smallness * least.max(most / ROW_TAIL) } else { most };
            let own_gain = smallness * (row.gain - row.gain.clamp(input.least_gain, input.most_gain));
            RowAllowance { row, observed, expected, spill, own_gain }
        };
        let errors = metrics.by_row.errors.iter().enumerate();
        let rows: Vec<_> = errors.filter_map(|(index, row)| Some(allow(index, (*row)?))).collect();
        let typical = median(rows.iter().map(|row| row.expected)) / amplification;
        Self {
            term: leading_term(circumstances, typical, own_error),
            rows,
            worst_channel: scope.map_or(0.0, |scope| scope.worst_channel),
            offset: scope.map_or(0.0, |scope| scope.offset),
            factor: if is_well_seen { ROW_WISE_LIMIT } else { MIXING_LIMIT },
            rounding,
            width: metrics.by_row.width,
        }
    }

    /// For the median of `count` rows like this one.
    pub fn limit(&self, row: &RowAllowance, count: usize) -> f32 {
        let count = count.max(1) as f32;
        self.factor * ROW_TAIL.powf(count.sqrt().recip()) * row.expected + row.spill / count
    }

    /// The same for a gain or an offset. Noise shows as one by chance, the less the more numbers there are.
    pub fn directed_limit(&self, row: &RowAllowance, count: usize) -> f32 {
        let by_chance = (self.width as f32 * count.max(1) as f32).sqrt().recip();
        self.limit(row, count) * (DIRECTED_SHARE + by_chance) + DIRECTED_ROUNDINGS * self.rounding
    }

    /// The smallest error in every row that would be over the limit.
    pub fn typical_limit(&self, count: usize) -> f32 {
        median(self.rows.iter().map(|row| self.limit(row, count)))
    }

    /// The root mean square of what is expected.
    pub fn expected(&self) -> f32 {
        Level::of(self.rows.iter().map(|row| row.expected)).typical
    }
}

fn leading_term(circumstances: &Circumstances<'_>, typical: f32, own_error: f32) -> Term {
    match circumstances.law {
        Law::HiddenRouting => Term::Routing,
        _ if circumstances.amplification > 2.0 => Term::Softmax,
        _ if typical > 2.0 * own_error => Term::Upstream,
        _ if circumstances.quantisation > 0.0 => Term::Quantisation,
        _ => Term::Rounding,
    }
}

/// Each term brings its own error, unless the inputs are exact, and may have been rounded once more.
fn error_of_sum(terms: &[&Metrics], index: usize, row: &RowError, rounding: f32, terms_have_errors: bool) -> f32 {
    let absolute = |term: &&Metrics| {
        let Some(term_row) = &term.by_row.errors[index] else { return 0.0 };
        let error = if terms_have_errors { carried_error(term_row, &term.by_row, 0.0) } else { 0.0 };
        error.hypot(rounding) * if term_row.size > 0.0 && row.size > 0.0 { term_row.size / row.size } else { 1.0 }
    };
    terms.iter().map(absolute).fold(0.0, f32::hypot)
}
