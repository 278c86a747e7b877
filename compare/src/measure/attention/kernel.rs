//! Attention in float32, with an estimate of what rounding does to each head's result.

use std::ops::Range;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, Zip, s};

use crate::base::precision::Precision;
use crate::base::tuning::{HEAVY_KEY, KEY_ROUNDINGS, RESULT_ROUNDINGS, SCORE_ROUNDINGS};

/// `exp` of more than twice this would overflow float32.
const LARGEST_SCORE_ERROR: f32 = 40.0;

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

#[derive(Clone, Copy)]
pub struct Roundings {
    pub floats: Precision,
    /// Of a KV cache that is quantised.
    pub cache: Option<Precision>,
}

impl Roundings {
    pub fn of_floats(self) -> f32 {
        self.floats.rounding() as f32
    }

    fn of_cache(self) -> f32 {
        self.cache.map_or(0.0, |cache| cache.rounding() as f32)
    }
}

/// Each matrix has a row for each query or key, in which the heads stand side by side. The rope has been applied.
pub struct Operands {
    pub q: Array2<f32>,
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

    /// Turns the products of q and k into weights. Returns the logarithm of the denominator, and the weighted mean
    /// square of the scores.
    fn softmax(&self, products: &mut [f32], head: usize) -> (f32, f32) {
        products.iter_mut().for_each(|product| *product *= self.scale);
        if let Some(cap) = self.cap {
            products.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
        let sink = self.sinks.get(head).copied().unwrap_or(f32::NEG_INFINITY);
        let largest = products.iter().copied().fold(sink, f32::max);
        let (mut sum, mut squares) = (f64::from((sink - largest).exp()), 0.0);
        for score in products.iter_mut() {
            let weight = (*score - largest).exp();
            sum += f64::from(weight);
            squares += weight * *score * *score;
            *score = weight;
        }
        let share = sum.recip() as f32;
        products.iter_mut().for_each(|weight| *weight *= share);
        (largest + sum.ln() as f32, squares * share)
    }
}

fn of_head(matrix: &Array2<f32>, head: usize, heads: usize) -> ArrayView2<'_, f32> {
    let width = matrix.ncols() / heads;
    matrix.slice(s![.., head * width..(head + 1) * width])
}

impl Operands {
    /// Without `roundings`, the variances are left at zero.
    pub fn attend(&self, form: &Form, roundings: Option<Roundings>) -> Recomputed {
        let (count, group) = (self.queries.len(), self.heads / self.kv_heads);
        let by_head = || Array2::zeros((count, self.heads));
        let mut recomputed =
            Recomputed { result: Array2::zeros(self.result.raw_dim()), variances: by_head(), log_sums: by_head() };
        for kv_head in 0..self.kv_heads {
            let (k, v) = (of_head(&self.k, kv_head, self.kv_heads), of_head(&self.v, kv_head, self.kv_heads));
            // One row for each query and each head of the group.
            let q = of_head(&self.q, kv_head, self.kv_heads);
            let q = q.to_shape((count * group, k.ncols())).expect("a group's heads are as wide as their key");
            let place = |row: usize| (row / group, kv_head * group + row % group);

            let mut weights = Array2::zeros((count * group, k.nrows()));
            ndarray::linalg::general_mat_mul(1.0, &q, &k.t(), 0.0, &mut weights);
            let mut score_squares = Vec::with_capacity(count * group);
            for (row, mut all) in weights.rows_mut().into_iter().enumerate() {
                let all = all.as_slice_mut().expect("a row of a standard array is contiguous");
                let visible = form.visible(self.queries[place(row).0]);
                all[..visible.start].fill(0.0);
                all[visible.end..].fill(0.0);
                let (log_sum, squares) = form.softmax(&mut all[visible], place(row).1);
                recomputed.log_sums[place(row)] = log_sum;
                score_squares.push(squares);
            }
            let results = weights.dot(&v);

            let noise = roundings.map(|roundings| Noise::new(k, v, form.scale, roundings));
            for (row, result) in results.rows().into_iter().enumerate() {
                let (query, head) = place(row);
                let visible = form.visible(self.queries[query]);
                if let Some(noise) = &noise {
                    recomputed.variances[place(row)] =
                        noise.variance(q.row(row), weights.row(row), visible, score_squares[row], result);
                }
                recomputed.result.slice_mut(s![query, head * v.ncols()..(head + 1) * v.ncols()]).assign(&result);
            }
        }
        if let Some(gates) = &self.gates {
            recomputed.apply_gates(gates);
        }
        recomputed
    }
}

impl Recomputed {
    fn apply_gates(&mut self, gates: &Array2<f32>) {
        let (heads, spread) = (self.variances.ncols(), self.result.ncols() / gates.ncols());
        self.result.indexed_iter_mut().for_each(|((query, channel), it)| *it *= gates[(query, channel / spread)]);
        for ((query, head), variance) in self.variances.indexed_iter_mut() {
            let own = of_head(gates, head, heads).index_axis_move(Axis(0), query);
            *variance *= own.dot(&own) / own.len() as f32;
        }
    }
}

/// What rounding does to attention over one head's keys. It counts every rounding that an unfused kernel makes.
struct Noise<'a> {
    v: ArrayView2<'a, f32>,
    /// For each channel, the mean square of the keys, times that of the scale.
    key_squares: Array1<f32>,
    /// For each key, the squared norm of its value.
    value_squares: Vec<f32>,
    roundings: Roundings,
}

impl<'a> Noise<'a> {
    fn new(k: ArrayView2<'_, f32>, v: ArrayView2<'a, f32>, scale: f32, roundings: Roundings) -> Self {
        let mut key_squares = Array1::zeros(k.ncols());
        k.rows().into_iter().for_each(|key| key_squares.zip_mut_with(&key, |sum, it| *sum += it * it));
        key_squares *= scale * scale / k.nrows() as f32;
        Self { v, key_squares, value_squares: v.rows().into_iter().map(|value| value.dot(&value)).collect(), roundings }
    }

    /// An error in a key's score moves the result towards that key's value, by the key's weight.
    fn variance(
        &self,
        q: ArrayView1<'_, f32>,
        weights: ArrayView1<'_, f32>,
        visible: Range<usize>,
        score_square: f32,
        result: ArrayView1<'_, f32>,
    ) -> f32 {
        let (of_floats, of_cache) = (self.roundings.of_floats().powi(2), self.roundings.of_cache().powi(2));
        let term_squares = Zip::from(q).and(&self.key_squares).fold(0.0, |sum, q, k| sum + q * q * k);
        let score_variance =
            (KEY_ROUNDINGS * of_floats + of_cache) * term_squares + SCORE_ROUNDINGS * of_floats * score_square;
        let score_error = score_variance.sqrt().min(LARGEST_SCORE_ERROR);
        // A large error in the scores can give a light key all the weight.
        let growth = (2.0 * score_error).exp();
        let result_square = result.dot(&result);
        let (mut of_scores, mut of_values) = (0.0, 0.0);
        for key in visible {
            let (weight, value_square) = (weights[key], self.value_squares[key]);
            let distance = if weight * growth > HEAVY_KEY {
                Zip::from(self.v.row(key)).and(result).fold(0.0, |sum, v, result| sum + (v - result).powi(2))
            } else {
                value_square + result_square
            };
            of_scores += (weight * growth * score_error).min(0.5).powi(2) * distance;
            of_values += weight * weight * value_square;
        }
        of_scores + (RESULT_ROUNDINGS * of_floats + of_cache) * (of_values + result_square)
    }
}
