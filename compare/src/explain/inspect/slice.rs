//! A part of a tensor, chosen as in NumPy: `0, 3:8, -16:`.

use serde::Serialize;

use super::{Reading, Subject, load};
use crate::{Both, Error, Result, Run};

const MOST_ROWS: usize = 64;
const MOST_COLUMNS: usize = 64;

/// The places that are chosen along one axis.
#[derive(Debug, PartialEq)]
struct Places {
    first: i64,
    stride: i64,
    count: usize,
}

impl Places {
    fn at(&self, number: usize) -> usize {
        (self.first + self.stride * number as i64) as usize
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Slice {
    pub columns: Vec<usize>,
    pub rows: Vec<Row>,
    /// More was asked for than is shown.
    pub is_cut: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// On all axes but the last.
    pub index: Vec<usize>,
    /// For each column, each side's element.
    pub cells: Vec<Vec<Reading>>,
}

/// The index is for the target's shape. A cell has no golden element where that run has none for it.
pub fn slice(subject: &Subject<'_>, index: &str) -> Result<Slice> {
    let (whole, layout) = (load(&subject.whole)?, subject.whole.layout());
    let pair = subject.pair.as_ref().filter(|pair| pair.runs.as_ref().map(|view| view.layout().elements()).are_equal());
    let compared = Both::from_fn(|run| pair.map_or(Ok(None), |pair| load(&pair.runs[run]))).transpose()?;
    if whole.is_none() && compared.as_ref().all(Option::is_none) {
        return Err(Error::Request(
            "this tensor's elements are not in the dump; record with `--task tensor --rows all`".into(),
        ));
    }
    let of_run = |run: Run, position: usize| Some(compared[run].as_ref()?.read(pair?.position_in_views(position)?));
    let of_target = |position: usize| match &whole {
        Some(whole) => whole.read(position),
        None => of_run(Run::Target, position).unwrap_or_else(|| Reading { value: "–".into(), bits: String::new() }),
    };
    let mut ranges = parse(index, &layout.shape).map_err(Error::Request)?;
    let columns = ranges.pop().unwrap_or(Places { first: 0, stride: 1, count: 1 });
    let rows = if layout.elements() == 0 { 0 } else { ranges.iter().map(|places| places.count).product() };
    let shown: Vec<usize> = (0..columns.count.min(MOST_COLUMNS)).map(|number| columns.at(number)).collect();
    let row = |mut number: usize| {
        let mut index = vec![0; ranges.len()];
        for (at, range) in index.iter_mut().zip(&ranges).rev() {
            (*at, number) = (range.at(number % range.count), number / range.count);
        }
        let start = index.iter().zip(&layout.shape).fold(0, |row, (at, size)| row * size + at) * layout.width();
        let cell = |column: &usize| {
            [of_target(start + column)].into_iter().chain(of_run(Run::Golden, start + column)).collect()
        };
        Row { index, cells: shown.iter().map(cell).collect() }
    };
    let is_cut = rows > MOST_ROWS || columns.count > MOST_COLUMNS;
    Ok(Slice { rows: (0..rows.min(MOST_ROWS)).map(row).collect(), columns: shown, is_cut })
}

fn parse(index: &str, shape: &[usize]) -> std::result::Result<Vec<Places>, String> {
    let index = index.trim().trim_start_matches('[').trim_end_matches(']').trim();
    let mut parts: Vec<&str> = index.split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
    if let Some(at) = parts.iter().position(|part| *part == "...") {
        parts.splice(at..=at, vec![":"; (shape.len() + 1).saturating_sub(parts.len())]);
    }
    if parts.len() > shape.len() {
        return Err(format!("{} indexes are too many for the shape {shape:?}", parts.len()));
    }
    parts.resize(shape.len(), ":");
    let places = |(axis, (part, &size)): (usize, (&&str, &usize))| {
        let wrong = || format!("{part:?} is no index; write it as in 0, 3:8, -16:, ::2");
        let number = |text: &str| Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse::<i32>).transpose();
        let numbers = part.split(':').map(number).collect::<std::result::Result<Vec<_>, _>>().map_err(|_| wrong())?;
        let size = size as i64;
        let counted = |number: i32| if number < 0 { i64::from(number) + size } else { number.into() };
        let (start, end, stride) = match numbers[..] {
            [Some(at)] if (0..size).contains(&counted(at)) => {
                return Ok(Places { first: counted(at), stride: 1, count: 1 });
            }
            [_] => return Err(format!("index {part} is outside axis {axis} of the shape {shape:?}")),
            [start, end] | [start, end, None] => (start, end, 1),
            [start, end, Some(stride)] if stride != 0 => (start, end, i64::from(stride)),
            _ => return Err(wrong()),
        };
        let (low, high) = if stride > 0 { (0, size) } else { (-1, size - 1) };
        let bound = |given: Option<i32>, otherwise| given.map_or(otherwise, |number| counted(number).clamp(low, high));
        let (first, end) =
            if stride > 0 { (bound(start, low), bound(end, high)) } else { (bound(start, high), bound(end, low)) };
        let count = ((end - first) * stride.signum()).max(0).unsigned_abs().div_ceil(stride.unsigned_abs());
        Ok(Places { first, stride, count: count as usize })
    };
    parts.iter().zip(shape).enumerate().map(places).collect()
}

#[cfg(test)]
mod tests {
    use super::parse;

    fn chosen(index: &str) -> Vec<Vec<usize>> {
        let axes = parse(index, &[2, 5, 3]).unwrap();
        axes.iter().map(|places| (0..places.count).map(|number| places.at(number)).collect()).collect()
    }

    #[test]
    fn indexes_read_as_in_numpy() {
        assert_eq!(chosen("[1, -2:]"), [vec![1], vec![3, 4], vec![0, 1, 2]]);
        assert_eq!(chosen("..., ::2, :99"), [vec![0, 1], vec![0, 2, 4], vec![0, 1, 2]]);
        assert_eq!(chosen("::-1, 3:0:-2, 2:1"), [vec![1, 0], vec![3, 1], vec![]]);
        for wrong in ["2", "-3", "0, 0, 0, 0", "a", "::0", ":::"] {
            assert!(parse(wrong, &[2, 5, 3]).is_err(), "{wrong}");
        }
    }
}
