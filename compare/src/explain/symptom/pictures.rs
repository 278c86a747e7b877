//! Errors of a picture or a sound, whose rows are its pixels or frames.

use ndarray::{Array2, ArrayView1, Axis};

use super::matrix::Pair;
use super::values::short;
use super::{Kind, Symptom};
use crate::base::words::{counted, numbered};
use crate::measure::pictures::words::{along, region};
use crate::measure::pictures::{Picture, Region};

/// With no more channels than these, they are colours.
const MOST_COLOURS: usize = 4;
/// Shifts are tried up to so many pixels, and so many samples or frames of a sound.
const FURTHEST_PIXELS: isize = 8;
const FURTHEST_FRAMES: isize = 512;
const PIXELS_TRIED: usize = 512;
/// A wrong pixel is this many times further off than the best tenth are.
const STANDS_OUT: f64 = 8.0;

/// The gain and the offset that bring `golden` nearest to `target`, and the squares that they leave over.
fn line(target: ArrayView1<'_, f64>, golden: ArrayView1<'_, f64>) -> (f64, f64, f64) {
    let means = [target, golden].map(|channel| channel.mean().unwrap_or(0.0));
    let (target, golden) = (&target - means[0], &golden - means[1]);
    let gain = Some(target.dot(&golden) / golden.dot(&golden)).filter(|gain| gain.is_finite()).unwrap_or(1.0);
    (gain, means[0] - gain * means[1], (target - gain * golden).pow2().sum())
}

/// As when a picture is normalised with another mean and deviation, or its colours come in another order.
pub fn colours(pair: &Pair<'_>) -> Option<Symptom> {
    let channels = pair.picture.as_ref().map(|_| pair.golden.ncols())?;
    let (mut guess, mut fits) = (pair.golden.clone(), Vec::new());
    for (channel, mut guessed) in guess.columns_mut().into_iter().enumerate() {
        let sources = if channels <= MOST_COLOURS { 0..channels } else { channel..channel + 1 };
        let lines = sources.map(|source| (source, line(pair.target.column(channel), pair.golden.column(source))));
        // A grey picture fits any source, and then the channel's own counts.
        let cost = |&(source, (.., left)): &(usize, (f64, f64, f64))| if source == channel { left / 2.0 } else { left };
        let (source, (gain, offset, _)) = lines.min_by(|a, b| cost(a).total_cmp(&cost(b)))?;
        guessed.assign(&(&pair.golden.column(source) * gain + offset));
        fits.push((source, gain, offset));
    }
    let size = pair.distance(guess.view(), Array2::zeros(guess.dim()).view());
    if !pair.is_little(3.0 * pair.distance(pair.target.view(), guess.view()) / size.min(1.0)) {
        return None;
    }
    let moved: Vec<u64> = (0..channels).filter(|&channel| fits[channel].0 != channel).map(|it| it as u64).collect();
    if !moved.is_empty() {
        let hint = if channels == 3 && moved == [0, 2] { ", as in BGR against RGB" } else { "" };
        return Symptom::new(Kind::Permuted, format!("{} have changed places{hint}", numbered("channel", &moved)));
    }
    let list = |of: fn(&(usize, f64, f64)) -> f64| {
        let figures: Vec<String> = fits.iter().map(|fit| short((of(fit) * 1e3).round() / 1e3)).collect();
        figures.join(", ")
    };
    let text = match channels {
        1 => format!("a gain of {} and an offset of {}", list(|fit| fit.1), list(|fit| fit.2)),
        2..=MOST_COLOURS => {
            format!("the channels have gains of {} and offsets of {}", list(|fit| fit.1), list(|fit| fit.2))
        }
        _ => "each channel has a gain and an offset of its own".into(),
    };
    Symptom::new(Kind::ChannelLine, text + ", as with another mean and deviation")
}

/// The distance over some of the pixels that have a source, if the target's pixel at each place is the golden one at
/// `source(axis, place)`.
fn distance_if(pair: &Pair<'_>, picture: &Picture, source: impl Fn(usize, isize) -> isize) -> f64 {
    let source_row = |row: usize| {
        let places = picture.coordinates(row).into_iter().zip(&picture.grid).enumerate();
        places.into_iter().try_fold(0, |row, (axis, (place, &size))| {
            Some(row * size + usize::try_from(source(axis, place as isize)).ok().filter(|&it| it < size)?)
        })
    };
    let rows = pair.golden.nrows();
    let (own, sources): (Vec<usize>, Vec<usize>) =
        (0..rows).step_by((rows / PIXELS_TRIED) | 1).filter_map(|row| Some((row, source_row(row)?))).unzip();
    let squares = (pair.target.select(Axis(0), &own) - pair.golden.select(Axis(0), &sources)).pow2().sum();
    let distance = (squares * pair.weights[0] / own.len() as f64).sqrt();
    if 2 * own.len() >= rows.min(PIXELS_TRIED) { distance } else { f64::INFINITY }
}

pub fn shifted(pair: &Pair<'_>) -> Option<Symptom> {
    let picture = pair.picture.as_ref()?;
    let last = picture.grid.len() - 1;
    // Pixels that are far apart may miss a small fault, and then any guess would seem to explain it.
    let is_sure = |left: f64| pair.is_little(3.0 * left) && 9.0 * left < distance_if(pair, picture, |_, place| place);
    for (flipped, way) in [(last, "mirrored"), (last - 1, "upside down")].into_iter().filter(|_| last > 1) {
        let size = picture.grid[flipped] as isize;
        if is_sure(distance_if(pair, picture, |axis, place| if axis == flipped { size - 1 - place } else { place })) {
            return Symptom::new(Kind::Flipped, format!("the same picture, {way}"));
        }
    }
    let (reach, rows_reach) = if last == 1 { (FURTHEST_FRAMES, 0) } else { (FURTHEST_PIXELS, FURTHEST_PIXELS) };
    let shifts = (-rows_reach..=rows_reach).flat_map(|down| (-reach..=reach).map(move |right| [down, right]));
    let distance = |shift: [isize; 2]| {
        distance_if(pair, picture, |axis, place| place - (axis + 1).checked_sub(last).map_or(0, |index| shift[index]))
    };
    let (left, shift) = shifts.map(|shift| (distance(shift), shift)).min_by(|(a, _), (b, _)| a.total_cmp(b))?;
    let ways =
        if last == 1 { [["", ""], ["earlier", "later"]] } else { [["up", "down"], ["to the left", "to the right"]] };
    let unit = if last == 1 { "frame" } else { "pixel" };
    let moves = shift.into_iter().zip(ways).filter(|(by, _)| *by != 0);
    let moves: Vec<String> =
        moves.map(|(by, ways)| format!("{} {}", counted(by.abs(), unit), ways[usize::from(by > 0)])).collect();
    Symptom::new(Kind::Shifted, format!("the same values, {}", moves.join(" and "))).filter(|_| is_sure(left))
}

/// The wrong pixels fill a box, such as a border, a sample, or all frames from some frame on.
pub fn some_pixels(pair: &Pair<'_>) -> Option<Symptom> {
    let picture = pair.picture.as_ref()?;
    let squares = pair.squares(pair.target.view(), pair.golden.view()).sum_axis(Axis(1));
    let mut sorted = squares.to_vec();
    sorted.sort_by(f64::total_cmp);
    let least_wrong = (STANDS_OUT.powi(2) * sorted[sorted.len() / 10]).max(sorted[sorted.len() - 1] / 100.0);
    let wrong: Vec<usize> = (0..squares.len()).filter(|&row| squares[row] > least_wrong).collect();
    let is_at_a_border = |row: usize| picture.regions_of(row).any(|region| matches!(region, Region::Border { .. }));
    let is_only_at_borders = wrong.iter().all(|&row| is_at_a_border(row)) && 2 * wrong.len() < squares.len();
    let mut spans = vec![(usize::MAX, 0); picture.grid.len()];
    for &row in &wrong {
        for ((first, last), place) in spans.iter_mut().zip(picture.coordinates(row)) {
            (*first, *last) = (place.min(*first), place.max(*last));
        }
    }
    let is_inside =
        |&row: &usize| spans.iter().zip(picture.coordinates(row)).all(|(span, at)| (span.0..=span.1).contains(&at));
    let (inside, outside): (Vec<usize>, Vec<usize>) = (0..squares.len()).partition(is_inside);
    let left_over = (outside.iter().map(|&row| squares[row]).sum::<f64>() / squares.len() as f64).sqrt();
    // Beside a small fault, the rounding of all the other pixels may be most of the error.
    let is_alone = pair.is_little(left_over) || outside.iter().all(|&row| squares[row] < least_wrong / 2.0);
    if is_only_at_borders && 2 * wrong.len() < inside.len() && 2 * wrong.len() > picture.grid[picture.grid.len() - 1] {
        return Symptom::new(Kind::Region, "it is wrong only along its borders, as with another padding");
    }
    if wrong.is_empty() || outside.is_empty() || 2 * wrong.len() < inside.len() || !is_alone {
        return None;
    }
    let narrowed = spans.iter().enumerate().filter(|&(axis, span)| *span != (0, picture.grid[axis] - 1));
    let places: Vec<String> = narrowed.map(|(axis, &(first, last))| along(picture, axis, first, last)).collect();
    let place = picture.region_that_is(&spans).map_or(places.join(", "), |found| region(picture, found));
    match pair.target.select(Axis(0), &inside).iter().all(|&value| value == 0.0) {
        true => Symptom::new(Kind::Zeros, format!("it is all zeros {place}, and the rest is right")),
        false => Symptom::new(Kind::Region, format!("it is wrong only {place}")),
    }
}
