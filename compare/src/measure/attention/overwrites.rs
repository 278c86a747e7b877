//! Finds the stretch of a cache that would give a wrong result of attention if it held some other keys and values.
//!
//! A softmax is a quotient of two sums over the positions. With running sums, each guess costs as much as one position does.

use std::ops::Range;

use ndarray::{Array1, Array2, ArrayView1, Axis, s};

use super::fit;
use super::kernel::{Form, Operands};
use super::lanes::{distance_square, dot, part_of_row};

/// The heads that are furthest off rank the guesses.
const HEADS_WATCHED: usize = 8;
/// Every engine's page is a multiple of the first of these.
const PAGE_SIZES: [usize; 5] = [16, 32, 64, 128, 256];
/// A foreign key counts as no heavier than `e` to this power times all true keys, so that running sums keep their digits.
const LARGEST_LOG_WEIGHT: f32 = 15.0;

/// These positions hold what the source has from its position `from` on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overwrite {
    pub positions: Range<usize>,
    pub from: usize,
}

/// One head of one query.
struct WatchedHead {
    q: Vec<f32>,
    kv_head: usize,
    log_sum: f32,
    /// The result that the true keys give, and the one that the run has, before any gate.
    expected: Array1<f64>,
    observed: Array1<f64>,
}

/// For each watched head, a row for each position and one more. A row has the sum of the weights before that position,
/// and then the sum of the weighted values.
pub struct RunningSums(Vec<Array2<f64>>);

pub struct Ranking<'a> {
    form: &'a Form,
    heads: Vec<WatchedHead>,
    own: RunningSums,
}

impl Overwrite {
    pub fn of_source(&self) -> Range<usize> {
        self.from..self.from + self.positions.len()
    }

    /// The guesses for a cache of `length` positions, and a source of `of_source`.
    pub fn all(length: usize, of_source: usize) -> impl Iterator<Item = Self> {
        let pages = PAGE_SIZES.into_iter().flat_map(move |size| {
            (0..length).step_by(size).flat_map(move |start| {
                let end = move |from: usize| length.min(start + size.min(of_source - from));
                (0..of_source).step_by(size).map(move |from| Self { positions: start..end(from), from })
            })
        });
        // A transfer that lands on the wrong request keeps its positions, and may have any number of pages.
        let (page, of_transfers) = (PAGE_SIZES[0], length.min(of_source));
        let transfers = (0..of_transfers).step_by(page).flat_map(move |from| {
            let lasts = (from + page..of_transfers).step_by(page);
            lasts.map(move |last| Self { positions: from..of_transfers.min(last + page), from })
        });
        pages.chain(transfers)
    }

    /// The same keys and values in wholly other places of the cache.
    pub fn elsewhere(&self, length: usize) -> impl Iterator<Item = Self> {
        let places = (0..length).step_by(PAGE_SIZES[0]).map(|start| start..start + self.positions.len());
        let is_apart = |it: &Range<usize>| it.end <= self.positions.start || self.positions.end <= it.start;
        places.filter(move |it| it.end <= length).filter(is_apart).map(|positions| Self { positions, from: self.from })
    }

    pub fn apply(&self, operands: &mut Operands, source: &Operands) {
        for (own, other) in [(&mut operands.k, &source.k), (&mut operands.v, &source.v)] {
            own.slice_mut(s![self.positions.clone(), ..]).assign(&other.slice(s![self.of_source(), ..]));
        }
    }
}

impl WatchedHead {
    fn running_sums(&self, form: &Form, operands: &Operands) -> Array2<f64> {
        let mut sums = Array2::zeros((operands.k.nrows() + 1, 1 + self.expected.len()));
        for position in 0..operands.k.nrows() {
            let [key, value] =
                [&operands.k, &operands.v].map(|it| part_of_row(it, position, self.kv_head, operands.kv_heads));
            let score = form.scale * dot(&self.q, key);
            let score = form.cap.map_or(score, |cap| cap * (score / cap).tanh());
            let weight = f64::from((score - self.log_sum).min(LARGEST_LOG_WEIGHT)).exp();
            for (sum, &term) in sums.row_mut(position + 1).iter_mut().zip([1.0].iter().chain(value)) {
                *sum = weight * f64::from(term);
            }
        }
        sums.accumulate_axis_inplace(Axis(0), |before, sum| *sum += before);
        sums
    }
}

impl<'a> Ranking<'a> {
    pub fn new(operands: &Operands, form: &'a Form) -> Self {
        let recomputed = operands.attend(form, None);
        let error = |&(query, head): &(usize, usize)| {
            let [observed, expected] = fit::head(operands, &recomputed, query, head);
            distance_square(observed, expected, 1.0) / dot(expected, expected).max(f32::MIN_POSITIVE)
        };
        let mut places: Vec<_> = ndarray::indices((operands.queries.len(), operands.heads)).into_iter().collect();
        places.sort_by(|a, b| error(b).total_cmp(&error(a)));
        let watch = |(query, head): (usize, usize)| {
            let gates = operands.gates.as_ref().map_or(&[1.0][..], |it| part_of_row(it, query, head, operands.heads));
            let ungated = |row: &[f32]| row.iter().zip(gates.iter().cycle()).map(|(x, y)| f64::from(x / y)).collect();
            let [observed, expected] = fit::head(operands, &recomputed, query, head).map(ungated);
            WatchedHead {
                q: part_of_row(&operands.q, query, head, operands.heads).to_vec(),
                kv_head: head / (operands.heads / operands.kv_heads),
                log_sum: recomputed.log_sums[(query, head)],
                expected,
                observed,
            }
        };
        let heads: Vec<WatchedHead> = places.into_iter().take(HEADS_WATCHED).map(watch).collect();
        let own = RunningSums(heads.iter().map(|head| head.running_sums(form, operands)).collect());
        Self { form, heads, own }
    }

    pub fn sums_of(&self, source: &Operands) -> RunningSums {
        RunningSums(self.heads.iter().map(|head| head.running_sums(self.form, source)).collect())
    }

    /// The squared error that a guess leaves in the watched heads. Without a source, its positions are not read at all.
    pub fn cost(&self, guess: &Overwrite, source: Option<&RunningSums>) -> f64 {
        let (source, added) = source.map_or((&self.own, 0..0), |source| (source, guess.of_source()));
        let of_head = |((head, own), other): ((&WatchedHead, &Array2<f64>), &Array2<f64>)| {
            let ends: [ArrayView1<'_, f64>; 4] = [
                other.row(added.end),
                other.row(added.start),
                own.row(guess.positions.end),
                own.row(guess.positions.start),
            ];
            let change = |at: usize| (ends[0][at] - ends[1][at]) - (ends[2][at] - ends[3][at]);
            let weights = 1.0 + change(0);
            let error =
                |channel: usize| (head.expected[channel] + change(1 + channel)) / weights - head.observed[channel];
            (0..head.expected.len()).map(|channel| error(channel).powi(2)).sum::<f64>()
        };
        let cost: f64 = self.heads.iter().zip(&self.own.0).zip(&source.0).map(of_head).sum();
        if cost.is_finite() { cost } else { f64::MAX }
    }
}
