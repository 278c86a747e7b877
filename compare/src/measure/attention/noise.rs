//! What rounding is expected to do to one head's result. It counts every rounding that an unfused kernel makes.

use std::ops::Range;

use super::kernel::Operands;
use super::lanes::{distance_square, dot, part_of_row, sum_over};
use crate::base::precision::Precision;
use crate::base::tuning::{HEAVY_KEY, KEY_ROUNDINGS, LARGEST_SHIFT, RESULT_ROUNDINGS, SCORE_ROUNDINGS};

/// `exp` of more than twice this would overflow float32.
const LARGEST_SCORE_ERROR: f32 = 40.0;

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

/// For the queries that read one head of keys and values.
pub struct Noise<'a> {
    operands: &'a Operands,
    kv_head: usize,
    /// For each channel, the mean square of the keys, times the square of the scale.
    key_squares: Vec<f32>,
    /// For each key, the squared norm of its value.
    value_squares: Vec<f32>,
    /// These two are squares of one rounding.
    of_floats: f32,
    of_cache: f32,
}

impl<'a> Noise<'a> {
    #[inline(always)]
    pub fn new(operands: &'a Operands, kv_head: usize, scale: f32, roundings: Roundings) -> Self {
        let (Operands { k, v, kv_heads, .. }, keys) = (operands, operands.k.nrows());
        let (mut key_squares, mut value_squares) = (vec![0.0; k.ncols() / kv_heads], Vec::with_capacity(keys));
        for key in 0..keys {
            key_squares.iter_mut().zip(part_of_row(k, key, kv_head, *kv_heads)).for_each(|(sum, it)| *sum += it * it);
            let value = part_of_row(v, key, kv_head, *kv_heads);
            value_squares.push(dot(value, value));
        }
        key_squares.iter_mut().for_each(|sum| *sum *= scale * scale / keys as f32);
        let (of_floats, of_cache) = (roundings.of_floats().powi(2), roundings.of_cache().powi(2));
        Self { operands, kv_head, key_squares, value_squares, of_floats, of_cache }
    }

    /// The absolute error of a query's scores, whose weighted mean square is `score_square`. `step` is that of a rough q.
    #[inline(always)]
    pub fn score_error(&self, q: &[f32], step: f32, score_square: f32) -> f32 {
        let term_squares = sum_over(q, &self.key_squares, |q, key_square| q * q * key_square);
        let of_terms = (KEY_ROUNDINGS * self.of_floats + self.of_cache) * term_squares;
        let of_step = if step > 0.0 { step * step / 12.0 * self.key_squares.iter().sum::<f32>() } else { 0.0 };
        (of_terms + of_step + SCORE_ROUNDINGS * self.of_floats * score_square).sqrt().min(LARGEST_SCORE_ERROR)
    }

    /// The squared norm of the result's error. An error in a key's score moves the result towards that key's value, by
    /// the key's weight.
    #[inline(always)]
    pub fn variance(&self, score_error: f32, weights: &[f32], visible: Range<usize>, result: &[f32]) -> f32 {
        // A large error in the scores can give a light key all the weight.
        let growth = (2.0 * score_error).exp();
        let shift_square = |weight: f32| (weight * growth * score_error).min(LARGEST_SHIFT).powi(2);
        let is_heavy = |weight: f32| weight * growth > HEAVY_KEY;
        let (result_square, first) = (dot(result, result), visible.start);
        let (weights, value_squares) = (&weights[visible.clone()], &self.value_squares[visible]);

        let of_light = |weight, value_square| {
            if is_heavy(weight) { 0.0 } else { shift_square(weight) * (value_square + result_square) }
        };
        let mut of_scores = sum_over(weights, value_squares, of_light);
        for (key, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| is_heavy(weight)) {
            let value = part_of_row(&self.operands.v, first + key, self.kv_head, self.operands.kv_heads);
            of_scores += shift_square(weight) * distance_square(value, result, 1.0);
        }
        let of_values = sum_over(weights, value_squares, |weight, value_square| weight * weight * value_square);
        of_scores + (RESULT_ROUNDINGS * self.of_floats + self.of_cache) * (of_values + result_square)
    }
}
