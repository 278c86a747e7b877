//! The model of rounding: how far off each row of a value may be, given what went into it.

use serde::{Deserialize, Serialize};

use super::scope::{Level, RowsKey, Scope, UNRELATED_ROWS};
use super::sum;
use crate::base::tuning::{
    ADAPTER_SHARE, BOUNDED_ATTENTION_LIMIT, CALIBRATED_TAIL, CANCELLED_GRADIENT, CANCELLING_HEAD_TAIL, CHANNEL_TAIL,
    CONVOLUTION_TAIL, ENOUGH_ROWS, FLIPS_PER_ERROR, HIDDEN_ROUNDINGS, LEAST_BUCKET_TAIL, MIXING_DIRECTED_SHARE,
    MIXING_LIMIT, PICTURE_NORM_DIRECTED_SHARE, ROW_TAIL, ROW_WISE_LIMIT, SHORTEST_ROW, SKETCHED_ROW_LUCK, SMALLEST_ROW,
};
use crate::base::{median, together};
use crate::measure::metrics::Metrics;
use crate::measure::rows::RowError;
use crate::semantics::roles::Role;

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
#[derive(Clone)]
pub enum Law<'a> {
    /// A product or a norm: each row's error is about that of its own input.
    RowWise,
    /// The same row still, through a function that is not known.
    Unknown,
    /// A router's weights. They may jump at a threshold of their own, while the choice stays the same.
    RoutingWeights,
    /// The errors of these terms add up, however small the result.
    Sum(Vec<&'a Metrics>),
    /// A convolution: each pixel is a sum over its neighbours.
    Neighbours,
    /// Any row may have gone into any other.
    Mixing,
    /// As `Mixing`, and a token may have gone to other experts unseen.
    HiddenRouting,
}

impl Law<'_> {
    fn name(&self) -> LawName {
        match self {
            Self::RowWise => LawName::RowWise,
            Self::Unknown => LawName::Unknown,
            Self::RoutingWeights => LawName::RoutingWeights,
            Self::Sum(_) => LawName::Sum,
            Self::Neighbours => LawName::Neighbours,
            Self::Mixing => LawName::Mixing,
            Self::HiddenRouting => LawName::HiddenRouting,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum LawName {
    RowWise,
    Unknown,
    RoutingWeights,
    Sum,
    Neighbours,
    Mixing,
    HiddenRouting,
}

/// What a limit was made of, for whoever looks into a wrong verdict. The errors are those of the typical row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grounds {
    role: Role,
    law: LawName,
    in_scope: f32,
    from_elsewhere: f32,
    amplification: f32,
    expected: f32,
}

impl Grounds {
    pub(super) fn of(circumstances: &Circumstances<'_>, allowance: &Allowance) -> Self {
        Self {
            role: circumstances.role,
            law: circumstances.law.name(),
            in_scope: circumstances.scope.map_or(0.0, |scope| scope.level().median),
            from_elsewhere: circumstances.elsewhere.median,
            amplification: circumstances.amplification,
            expected: allowance.typical_expected,
        }
    }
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
    /// What the op multiplies a relative error by, as a softmax does. It is at least 1.
    pub amplification: f32,
    /// The size that this value's rows usually have.
    pub usual_size: f32,
    /// How many times its expected error the typical row had at this place in the first step, if that is known.
    pub growth: Option<f32>,
    /// It is the result of attention or of a scan, and was not computed again.
    pub is_bounded_attention: bool,
    /// It comes from a norm that could not be compared.
    pub follows_unseen_norm: bool,
    /// It is known in a replay too, where there is no `scope`.
    pub has_several_rows_for_each_token: bool,
    pub is_gradient: bool,
    pub role: Role,
}

/// One row, with what may be expected of it.
pub struct RowAllowance {
    /// Among the tensor's rows.
    pub index: usize,
    /// Its error, where neither outlier channels nor a small size make it look larger than it is.
    pub observed: f32,
    pub expected: f32,
    /// What the terms of a sum, or other rows that are far off, pass on to it; and what other experts change it by.
    /// No op multiplies these two as it does rounding.
    pub mixed_in: f32,
    pub rerouted: f32,
    /// What a single row that is far off may pass on to this one.
    pub spill: f32,
    /// By how much its gain lies outside those of its inputs.
    pub own_gain: f32,
    /// For a product: its gain as it stands, and less either gain of its input. For any other op, all are `own_gain`.
    pub gains: [f32; 3],
    /// Its error along what the golden run's adapter adds, and how much of that the inputs and the adapter may explain.
    pub along_adapter: f32,
    pub adapter_slack: f32,
    /// The share of its error that counts, which is less than all for a small row.
    pub size_weight: f32,
}

pub struct Allowance {
    pub rows: Vec<RowAllowance>,
    /// The rows of a long prompt that were only sketched. Each counts by itself, and none for the typical row.
    pub sketched_rows: Vec<RowAllowance>,
    pub term: Term,
    typical_expected: f32,
    /// What the op is expected to add to the error that it is given.
    pub own_error: f32,
    pub worst_channel_of_inputs: f32,
    pub offset_of_inputs: f32,
    /// Of the value, or of its inputs if the op may shift with them, as an activation's threshold does.
    pub common_mode: f32,
    /// How many times its expected error the typical row may be off.
    pub factor: f32,
    /// All that is left of the value is the rounding of its terms, so no pattern in it means anything.
    pub has_cancelled: bool,
    /// There are several rows for each token.
    pub rows_are_heads: bool,
    /// The rows are a few heads, each of them one score times a vector. A score that cancels looks like a gain, and
    /// takes the vector's largest channel with it.
    pub rests_on_few_scores: bool,
    /// How many times further than the typical row a single row may be off.
    pub tail: f32,
    /// The tail for the size of an error, which is less where the first step has shown how little the op magnifies.
    pub calibrated_tail: f32,
    /// How many times further than its tensor one channel may be off.
    pub channel_tail: f32,
    /// The same against the worst channel of its inputs.
    pub tail_of_worst_input: f32,
    /// The share of their error that the rows have in common, which no number of them averages out.
    pub likeness: f32,
    /// The share of its limit that may have a direction, unless the op is row-wise.
    pub directed_share: f32,
    pub is_row_wise: bool,
    /// Each row is a token's, and was made from that token's rows alone.
    pub keeps_tokens_apart: bool,
    /// The share of a row that one number may hold: its mean, or one bucket of its sketch.
    pub concentration: f32,
    /// The gain that comes of rounding a constant, such as a scale.
    pub constant_rounding: f32,
    pub width: usize,
}

impl Allowance {
    pub fn new(metrics: &Metrics, circumstances: &Circumstances<'_>) -> Self {
        let Circumstances { ref law, scope, elsewhere, rounding, quantisation, amplification, usual_size, .. } =
            *circumstances;
        let key = RowsKey::of(&metrics.by_row);
        // A product of a few columns has no average: all of them may come out small, with the error of larger terms.
        let is_row_wise = matches!(law, Law::RowWise) && metrics.by_row.width >= SHORTEST_ROW;
        let is_well_seen = is_row_wise || matches!(law, Law::Sum(_));
        let own_error = if is_well_seen { rounding } else { HIDDEN_ROUNDINGS * rounding }.max(quantisation);
        let convolves = matches!(law, Law::Neighbours);
        let growth = circumstances.growth.map_or(f32::INFINITY, |growth| growth.max(1.0));
        let factor = match circumstances.is_bounded_attention {
            true => MIXING_LIMIT.min(BOUNDED_ATTENTION_LIMIT * growth),
            false if is_well_seen || convolves => ROW_WISE_LIMIT,
            false => MIXING_LIMIT,
        };
        // A row for each head of a token is little more than one score times a vector, and that score may cancel.
        let has_parts_of_tokens = matches!(law, Law::Mixing) && circumstances.has_several_rows_for_each_token;
        // A norm of such a head scales its error up to full size.
        let may_cancel = has_parts_of_tokens || (matches!(law, Law::Mixing) && circumstances.follows_unseen_norm);
        let tail = match () {
            () if convolves => CONVOLUTION_TAIL,
            () if may_cancel => ROW_TAIL * factor * CANCELLING_HEAD_TAIL,
            () => ROW_TAIL * factor,
        };
        let keeps_rows_apart = is_row_wise || (matches!(law, Law::Unknown) && metrics.by_row.width >= SHORTEST_ROW);
        let calibrated_tail = if keeps_rows_apart { tail.min(CALIBRATED_TAIL * factor * growth) } else { tail };
        let others = match law {
            Law::Sum(_) => Level::default(),
            Law::RowWise | Law::Unknown | Law::RoutingWeights => {
                scope.map(|scope| scope.level_beside(key)).unwrap_or_default()
            }
            Law::Neighbours | Law::Mixing | Law::HiddenRouting => scope.map(Scope::level).unwrap_or_default(),
        };
        let others = others.max(elsewhere);
        let smallest_size = if metrics.by_row.width < SHORTEST_ROW { usual_size } else { SMALLEST_ROW * usual_size };
        let is_linear = is_row_wise && circumstances.role == Role::Product;
        let allow = |index: usize, row: RowError| {
            let input = scope.map(|scope| scope.row(key, index)).unwrap_or_default();
            let (carried, added) = match law {
                Law::Sum(terms) => sum::errors(terms, index, &row, rounding, scope.is_some()),
                _ => (input.error, 0.0),
            };
            let expected = amplification * together(carried.max(others.median), own_error);
            let mixed_in = added + amplification * (others.overall - others.median).max(0.0);
            let mut spill = amplification * others.worst;
            let mut rerouted = 0.0;
            if matches!(law, Law::HiddenRouting) {
                // A share `s` of other experts is an error of `√(2s)`, and the share goes with the error going in.
                rerouted = (2.0 * FLIPS_PER_ERROR * expected).sqrt();
            }
            if matches!(law, Law::HiddenRouting | Law::RoutingWeights) {
                spill = spill.max(UNRELATED_ROWS);
            }
            // A small row is what is left of larger terms, and has their error.
            let size_weight = if row.size < smallest_size { (row.size / smallest_size).max(f32::EPSILON) } else { 1.0 };
            // A row that has lost its large values is never more than 100% off, unless it is held against what is left.
            let shrinkage = (row.size / row.size_in_target.max(smallest_size).max(f32::MIN_POSITIVE)).max(1.0);
            let least = row.error.min(row.bulk_error);
            let most = (shrinkage * row.error).max(row.bulk_error);
            let observed = if row.size > 0.0 { size_weight * least.max(most / tail) } else { most };
            let observed = if row.is_sketched { observed / SKETCHED_ROW_LUCK } else { observed };
            let own_gain = size_weight * (row.gain - row.gain.clamp(input.least_gain, input.most_gain));
            let gains = match input.gains {
                Some([bulk, whole]) if is_linear => [0.0, bulk, whole].map(|given| size_weight * (row.gain - given)),
                _ => [own_gain; 3],
            };
            let adapter = metrics.by_row.adapter.get(index).copied().unwrap_or_default();
            let along_adapter = size_weight * adapter.along;
            let adapter_slack = ADAPTER_SHARE * adapter.effect + input.least_gain.abs().max(input.most_gain.abs());
            RowAllowance {
                index,
                observed,
                expected,
                mixed_in,
                rerouted,
                spill,
                own_gain,
                gains,
                along_adapter,
                adapter_slack,
                size_weight,
            }
        };
        let [rows, sketched_rows] = [false, true].map(|is_sketched| -> Vec<_> {
            let errors = metrics.by_row.errors.iter().enumerate();
            errors
                .filter_map(|(index, row)| Some(allow(index, row.filter(|it| it.is_sketched == is_sketched)?)))
                .collect()
        });
        let typical = median(rows.iter().map(|row| row.expected + row.mixed_in)) / amplification;
        Self {
            term: leading_term(circumstances, typical, own_error),
            typical_expected: amplification * typical,
            own_error: amplification * own_error,
            rows_are_heads: has_parts_of_tokens,
            rests_on_few_scores: has_parts_of_tokens && rows.len() < ENOUGH_ROWS,
            rows,
            sketched_rows,
            worst_channel_of_inputs: scope.map_or(0.0, |scope| scope.worst_channel),
            offset_of_inputs: scope.map_or(0.0, |scope| scope.offset),
            factor,
            has_cancelled: metrics.scale > 0.0 && metrics.scale < CANCELLED_GRADIENT * usual_size,
            tail,
            calibrated_tail,
            channel_tail: match metrics.channels_in_a_bucket {
                _ if convolves => CONVOLUTION_TAIL,
                // A channel that trained weights magnify shares its bucket with ordinary ones.
                channels @ 2.. if is_row_wise && metrics.picture.is_none() => {
                    (CHANNEL_TAIL / (channels as f32).sqrt()).max(LEAST_BUCKET_TAIL)
                }
                _ => CHANNEL_TAIL,
            },
            tail_of_worst_input: if convolves { ROW_TAIL * CONVOLUTION_TAIL / CHANNEL_TAIL } else { ROW_TAIL },
            directed_share: match circumstances.role {
                Role::Norm if metrics.picture.is_some() => PICTURE_NORM_DIRECTED_SHARE,
                _ => MIXING_DIRECTED_SHARE,
            },
            likeness: metrics.likeness,
            is_row_wise,
            keeps_tokens_apart: keeps_rows_apart && metrics.by_row.is_by_token && !circumstances.is_gradient,
            common_mode: match (law, scope) {
                (Law::Unknown, Some(scope)) => scope.common_mode.max(metrics.common_mode),
                _ => metrics.common_mode,
            },
            concentration: metrics.concentration.max(metrics.share_of_row_mean),
            constant_rounding: if is_row_wise { rounding } else { HIDDEN_ROUNDINGS * rounding },
            width: metrics.by_row.width,
        }
    }

    /// The largest error of a row that may have gone into these.
    pub fn worst_given(&self) -> f32 {
        self.rows.iter().map(|row| row.expected.max(row.spill)).fold(0.0, f32::max)
    }

    /// The typical row's error, against what was expected of it.
    pub fn share_of_expected(&self) -> f32 {
        median(self.rows.iter().map(|row| row.observed / row.expected))
    }

    /// The root mean square of what is expected, with what other rows and other experts may add.
    pub fn expected(&self) -> f32 {
        Level::of(self.rows.iter().map(|row| row.expected + row.mixed_in + row.rerouted / self.factor)).overall
    }
}

fn leading_term(circumstances: &Circumstances<'_>, typical: f32, own_error: f32) -> Term {
    let has_a_softmax = !matches!(circumstances.role, Role::Convolution | Role::Norm | Role::Elementwise | Role::Sum);
    match circumstances.law {
        Law::HiddenRouting => Term::Routing,
        _ if circumstances.amplification > 2.0 && has_a_softmax => Term::Softmax,
        _ if typical > 2.0 * own_error => Term::Upstream,
        _ if circumstances.quantisation > 0.0 => Term::Quantisation,
        _ => Term::Rounding,
    }
}
