//! Errors that change each value by a rule.

use ndarray::{Array1, Array2, Axis};
use probe_core::dtype::Dtype;

use super::matrix::Pair;
use super::{Kind, Symptom};
use crate::base::words::{counted, number};

/// A factor for each row or channel is a finding only where each rests on this many values.
const ENOUGH_VALUES: usize = 8;

pub fn short(value: f64) -> String {
    number(format!("{value:.3e}").parse().unwrap_or(value))
}

fn range(values: &Array1<f64>) -> String {
    format!("{} to {}", short(values.fold(f64::MAX, |a, &b| a.min(b))), short(values.fold(f64::MIN, |a, &b| a.max(b))))
}

/// The least-squares factors from golden to target, with this axis summed over.
fn gains(pair: &Pair<'_>, axis: usize) -> (Array1<f64>, Array1<f64>) {
    let weighted = &pair.golden * &pair.weights.view().insert_axis(Axis(1));
    ((&weighted * &pair.target).sum_axis(Axis(axis)), (&weighted * &pair.golden).sum_axis(Axis(axis)))
}

/// Where the rows are all alike, any error at all is the same in each.
fn has_unlike_rows(pair: &Pair<'_>) -> bool {
    let mean = pair.golden.mean_axis(Axis(0));
    mean.as_ref()
        .and_then(|mean| mean.broadcast(pair.golden.dim()))
        .is_some_and(|mean| pair.distance(pair.golden.view(), mean) > 0.2)
}

/// A factor for each row (axis 1) or channel, and the golden tensor times those.
fn fitted(pair: &Pair<'_>, axis: usize) -> Option<(Array1<f64>, Array2<f64>)> {
    let (along, squares) = gains(pair, axis);
    let gains = (along / squares).mapv(|gain| if gain.is_finite() { gain } else { 1.0 });
    let guess = &pair.golden * &gains.view().insert_axis(Axis(axis));
    (pair.golden.len_of(Axis(axis)) >= ENOUGH_VALUES && (axis == 1 || has_unlike_rows(pair))).then_some((gains, guess))
}

pub fn gain(pair: &Pair<'_>) -> Option<Symptom> {
    if pair.target.iter().all(|&value| value == 0.0) {
        return Symptom::new(Kind::Zeros, "it is all zeros");
    }
    let (along, squares) = gains(pair, 1);
    let gain = along.sum() / squares.sum();
    // What is unrelated to the golden tensor is also near to a small multiple of it.
    let left_over = pair.distance(pair.target.view(), (&pair.golden * gain).view());
    let is_uneven = |axis: usize| {
        fitted(pair, axis).is_some_and(|(_, guess)| 2.0 * pair.distance(pair.target.view(), guess.view()) < left_over)
    };
    let has_an_offset = || {
        let rest = &pair.target - &pair.golden * gain;
        pair.picture.is_some()
            && rest
                .mean_axis(Axis(0))
                .is_some_and(|means| 2.0 * pair.distance(rest.view(), (&rest * 0.0 + &means).view()) < left_over)
    };
    if !pair.is_little(left_over / gain.abs().min(1.0)) || is_uneven(0) || is_uneven(1) || has_an_offset() {
        return None;
    }
    let is_near =
        |whole: f64| (2.0..=pair.ranks.into()).contains(&whole.round()) && (whole / whole.round() - 1.0).abs() < 0.02;
    let hint = match () {
        () if is_near(gain) => format!(", as if a sum over {} ranks were taken twice", gain.round()),
        () if is_near(1.0 / gain) => format!(", as if an all-reduce over {} ranks took the mean", (1.0 / gain).round()),
        () => String::new(),
    };
    Symptom::new(Kind::Gain, format!("a constant gain of {}{hint}", short(gain)))
}

pub fn uneven_gain(pair: &Pair<'_>) -> Option<Symptom> {
    [(1, Kind::RowGain, "row"), (0, Kind::ChannelGain, "channel")].into_iter().find_map(|(axis, kind, noun)| {
        let (gains, guess) = fitted(pair, axis)?;
        let size = pair.distance(guess.view(), Array2::zeros(guess.dim()).view());
        let is_sure = pair.is_little(pair.distance(pair.target.view(), guess.view()) / size.min(1.0));
        Symptom::new(kind, format!("each {noun} has a gain of its own, from {}", range(&gains))).filter(|_| is_sure)
    })
}

fn offsets(pair: &Pair<'_>) -> Array1<f64> {
    pair.weights.dot(&(&pair.target - &pair.golden)) / pair.weights.sum()
}

pub fn constant_offset(pair: &Pair<'_>) -> Option<Symptom> {
    let (offsets, is_picture) = (offsets(pair), pair.picture.is_some());
    let common = offsets.mean()?;
    let left_over = pair.distance(pair.target.view(), (&pair.golden + common).view());
    // The colours of a picture may each have an offset of their own, with little between them.
    let is_uneven = is_picture && 2.0 * pair.distance(pair.target.view(), (&pair.golden + &offsets).view()) < left_over;
    Symptom::new(Kind::Offset, format!("a constant offset of {}", short(common)))
        .filter(|_| pair.is_little(left_over) && !is_uneven)
}

pub fn channel_offset(pair: &Pair<'_>) -> Option<Symptom> {
    let offsets = offsets(pair);
    let is_sure =
        pair.rows.len() >= ENOUGH_VALUES && has_unlike_rows(pair) && pair.is_explained_by(&(&pair.golden + &offsets));
    Symptom::new(Kind::ChannelOffset, "each channel is off by the same amount in every row, as with a wrong bias")
        .filter(|_| is_sure)
}

pub fn clipped(pair: &Pair<'_>) -> Option<Symptom> {
    let (low, high) = pair.target.fold((f64::MAX, f64::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let cut = |limit: f64, sign: f64| {
        let beyond = pair.golden.iter().zip(&pair.target).filter(|(g, _)| sign * (**g - limit) > 0.1 * limit.abs());
        // A function that only levels off does not give the very same number each time.
        if beyond.clone().all(|(_, t)| *t == limit) { beyond.count() } else { 0 }
    };
    let counts = [cut(low, -1.0), cut(high, 1.0)];
    let limits: Vec<String> =
        [low, high].into_iter().zip(counts).filter(|(_, count)| *count > 0).map(|(limit, _)| number(limit)).collect();
    // One element at the extreme is what any tensor has.
    let is_sure = counts[0] + counts[1] > limits.len().max(1) - usize::from(low == -high) && low < high;
    let text = format!("{} clipped at {}", counted(counts[0] + counts[1], "element") + " are", limits.join(" and "));
    Symptom::new(Kind::Clipped, text).filter(|_| is_sure && pair.is_explained_by(&pair.golden.clamp(low, high)))
}

/// The target has no more significant bits than a coarser type, and is about as far off as rounding to that is.
pub fn coarser(pair: &Pair<'_>) -> Option<Symptom> {
    let bits = |values: &Array2<f64>| 53 - values.fold(1 << 52, |all, value| all | value.to_bits()).trailing_zeros();
    let (ours, own_type) = (bits(&pair.target), crate::base::precision::Precision::of_float(pair.target_dtype)?);
    let (name, kept) = [("float8_e5m2", 3), ("float8_e4m3", 4), ("bfloat16", 8), ("float16 or TF32", 11)]
        .into_iter()
        .find(|(_, kept)| ours <= *kept)?;
    let step = 0.5f64.powi(kept as i32);
    let is_sure = step > 2.0 * own_type.rounding()
        && bits(&pair.golden) > kept
        && (step / 8.0..2.0 * step).contains(&pair.error());
    Symptom::new(Kind::Coarser, format!("its values are rounded to {name}: none has more than {kept} significant bits"))
        .filter(|_| is_sure)
}

pub fn reinterpreted(pair: &Pair<'_>) -> Option<Symptom> {
    let (own, width) = (pair.target_dtype, pair.golden.ncols());
    let others = [Dtype::F16, Dtype::Bf16, Dtype::F8E4m3, Dtype::F8E5m2, Dtype::I32, Dtype::I64];
    others.into_iter().filter(|other| other != own && other.size() == own.size()).find_map(|other| {
        let read = Array2::from_shape_fn(pair.golden.dim(), |(row, column)| {
            other.float_at(pair.target_bytes, pair.rows[row] * width + column)
        });
        let is_sure = pair.is_little(3.0 * pair.distance(read.view(), pair.golden.view()));
        Symptom::new(Kind::Reinterpreted, format!("its bits are those of the right values in {other}, read as {own}"))
            .filter(|_| is_sure)
    })
}
