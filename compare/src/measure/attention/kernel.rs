//! Attention in float32.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, s};

use super::lanes::{dot, exp_of_negative, largest, part_of_row, sum_over};
use super::noise::{Noise, Roundings};
use crate::measure::vectors::with_widest;

/// Longer sums go on in float64, so that their error does not grow with the text.
const SUMMED_IN_F32: usize = 256;

/// What a model makes of q, k and v. It is the same in both runs, however they store those.
#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    pub scale: f32,
    pub is_causal: bool,
    /// A query sees the keys that are fewer than this many positions away.
    pub window: Option<usize>,
    /// Scores pass through `cap × tanh(score / cap)`.
    pub cap: Option<f32>,
    /// For each head, a score that has no value. Empty if there is none.
    pub sinks: Vec<f32>,
}

/// Each matrix has a row for each query or key, in which the heads stand side by side. The rope has been applied.
pub struct Operands {
    pub q: Array2<f32>,
    /// Where q is a rough copy: for each head, the step to which it was rounded.
    pub q_steps: Option<Array2<f32>>,
    pub k: Array2<f32>,
    pub v: Array2<f32>,
    pub gates: Option<Array2<f32>>,
    /// What the run itself made of them.
    pub result: Array2<f32>,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: Vec<Query>,
}

#[derive(Clone, Copy)]
pub struct Query {
    pub position: usize,
    /// How many keys its request had by the end of its step.
    pub keys: usize,
}

/// Each matrix has a row for each query.
pub struct Recomputed {
    pub result: Array2<f32>,
    /// For each head: the squared norm that rounding is expected to change its result by.
    pub variances: Array2<f32>,
    /// For each head: the logarithm of the softmax's denominator.
    pub log_sums: Array2<f32>,
}

impl Form {
    pub fn standard(key_width: usize, is_causal: bool) -> Self {
        Self { scale: (key_width as f32).sqrt().recip(), is_causal, window: None, cap: None, sinks: Vec::new() }
    }

    fn visible(&self, Query { position, keys }: Query) -> Range<usize> {
        let reach = self.window.unwrap_or(keys);
        let end = if self.is_causal { position + 1 } else { keys.min(position + reach) };
        (position + 1).saturating_sub(reach)..end
    }

    /// Turns the products of q and k into `scores`, and leaves their weights in `products`. Returns the logarithm of the
    /// denominator.
    #[inline(always)]
    fn softmax(&self, products: &mut [f32], scores: &mut Vec<f32>, head: usize) -> f32 {
        scores.clear();
        scores.extend(products.iter().map(|product| product * self.scale));
        if let Some(cap) = self.cap {
            scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
        let sink = self.sinks.get(head).copied().unwrap_or(f32::NEG_INFINITY);
        let largest = largest(scores).max(sink);
        products.iter_mut().zip(&*scores).for_each(|(weight, score)| *weight = exp_of_negative(score - largest));
        let sums =
            products.chunks(SUMMED_IN_F32).map(|weights| f64::from(sum_over(weights, weights, |weight, _| weight)));
        let sum = (sums.sum::<f64>() + f64::from((sink - largest).exp())) as f32;
        products.iter_mut().for_each(|weight| *weight /= sum);
        largest + sum.ln()
    }
}

fn of_head(matrix: &Array2<f32>, head: usize, heads: usize) -> ArrayView2<'_, f32> {
    let width = matrix.ncols() / heads;
    matrix.slice(s![.., head * width..(head + 1) * width])
}

/// In the standard layout, whatever those of the factors are.
fn product(a: ArrayView2<'_, f32>, b: ArrayView2<'_, f32>) -> Array2<f32> {
    let mut product = Array2::zeros((a.nrows(), b.ncols()));
    ndarray::linalg::general_mat_mul(1.0, &a, &b, 0.0, &mut product);
    product
}

impl Operands {
    /// Without `roundings`, the variances are left at zero.
    pub fn attend(&self, form: &Form, roundings: Option<Roundings>) -> Recomputed {
        let by_head = || Array2::zeros((self.queries.len(), self.heads));
        let mut recomputed =
            Recomputed { result: Array2::zeros(self.result.raw_dim()), variances: by_head(), log_sums: by_head() };
        for kv_head in 0..self.kv_heads {
            with_widest(
                #[inline(always)]
                |_| self.attend_in_group(kv_head, form, roundings, &mut recomputed),
            );
        }
        if let Some(gates) = &self.gates {
            recomputed.apply_gates(gates);
        }
        recomputed
    }

    /// For the heads that share one key and value. Its matrices have a row for each of those heads of each query.
    #[inline(always)]
    fn attend_in_group(&self, kv_head: usize, form: &Form, roundings: Option<Roundings>, recomputed: &mut Recomputed) {
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|matrix| of_head(matrix, kv_head, self.kv_heads));
        let group = self.heads / self.kv_heads;
        let rows = self.queries.len() * group;
        let query_and_head = |row: usize| (row / group, kv_head * group + row % group);
        let q = q.to_shape((rows, k.ncols())).expect("a group's heads are as wide as their key");

        let mut weights = product(q.view(), k.t());
        let (mut scores, mut score_squares) = (Vec::new(), Vec::with_capacity(rows));
        let all_weights = weights.as_slice_mut().expect("a product is in the standard layout");
        for (row, own) in all_weights.chunks_exact_mut(k.nrows()).enumerate() {
            let (query, head) = query_and_head(row);
            let visible = form.visible(self.queries[query]);
            own[..visible.start].fill(0.0);
            own[visible.end..].fill(0.0);
            recomputed.log_sums[(query, head)] = form.softmax(&mut own[visible.clone()], &mut scores, head);
            score_squares.push(sum_over(&own[visible], &scores, |weight, score| weight * score * score));
        }

        let results = product(weights.view(), v);
        let noise = roundings.map(|roundings| Noise::new(self, kv_head, form.scale, roundings));
        let all_results = recomputed.result.as_slice_mut().expect("a new matrix is in the standard layout");
        for (row, score_square) in score_squares.into_iter().enumerate() {
            let ((query, head), result) = (query_and_head(row), part_of_row(&results, row, 0, 1));
            all_results[(query * self.heads + head) * result.len()..][..result.len()].copy_from_slice(result);
            if let Some(noise) = &noise {
                let step = self.q_steps.as_ref().map_or(0.0, |steps| steps[(query, head)]);
                let score_error = noise.score_error(part_of_row(&self.q, query, head, self.heads), step, score_square);
                let visible = form.visible(self.queries[query]);
                recomputed.variances[(query, head)] =
                    noise.variance(score_error, part_of_row(&weights, row, 0, 1), visible, result);
            }
        }
    }
}

impl Recomputed {
    fn apply_gates(&mut self, gates: &Array2<f32>) {
        let (heads, spread) = (self.variances.ncols(), self.result.ncols() / gates.ncols());
        self.result.indexed_iter_mut().for_each(|((query, channel), it)| *it *= gates[(query, channel / spread)]);
        for ((query, head), variance) in self.variances.indexed_iter_mut() {
            let own = part_of_row(gates, query, head, heads);
            *variance *= dot(own, own) / own.len() as f32;
        }
    }
}
