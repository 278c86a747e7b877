//! A part of a tensor, chosen as in NumPy: `0, 3:8, -16:`.

use std::ops::Range;

use serde::Serialize;

use super::{Reading, Subject, load};
use crate::{Error, Result};

const MOST_ROWS: usize = 64;
const MOST_COLUMNS: usize = 64;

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
    let absent = || Error::Request("this tensor's elements are not in the dump; record with task=\"tensor\"".into());
    let whole = load(&subject.whole)?.ok_or_else(absent)?;
    let layout = whole.layout;
    let pair = subject.pair.as_ref().filter(|pair| pair.runs.as_ref().map(|view| view.layout().elements()).are_equal());
    let golden = pair.map(|pair| load(&pair.runs.golden)?.ok_or_else(absent)).transpose()?;
    let of_golden = |position: usize| Some(golden.as_ref()?.read(pair?.position_in_views(position)?));
    let mut ranges = parse(index, &layout.shape).map_err(Error::Request)?;
    let columns = ranges.pop().unwrap_or(0..1);
    let rows = if layout.elements() == 0 { 0 } else { ranges.iter().map(Range::len).product() };
    let shown: Vec<usize> = columns.clone().take(MOST_COLUMNS).collect();
    let row = |mut number: usize| {
        let mut index = vec![0; ranges.len()];
        for (at, range) in index.iter_mut().zip(&ranges).rev() {
            (*at, number) = (range.start + number % range.len(), number / range.len());
        }
        let start = index.iter().zip(&layout.shape).fold(0, |row, (at, size)| row * size + at) * layout.width();
        let cell = |column: &usize| [whole.read(start + column)].into_iter().chain(of_golden(start + column)).collect();
        Row { index, cells: shown.iter().map(cell).collect() }
    };
    let is_cut = rows > MOST_ROWS || columns.len() > MOST_COLUMNS;
    Ok(Slice { rows: (0..rows.min(MOST_ROWS)).map(row).collect(), columns: shown, is_cut })
}

fn parse(index: &str, shape: &[usize]) -> std::result::Result<Vec<Range<usize>>, String> {
    let index = index.trim().trim_start_matches('[').trim_end_matches(']').trim();
    let mut parts: Vec<&str> = index.split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
    if let Some(at) = parts.iter().position(|part| *part == "...") {
        parts.splice(at..=at, vec![":"; (shape.len() + 1).saturating_sub(parts.len())]);
    }
    if parts.len() > shape.len() {
        return Err(format!("{} indexes are too many for the shape {shape:?}", parts.len()));
    }
    parts.resize(shape.len(), ":");
    let range = |(axis, (part, &size)): (usize, (&&str, &usize))| {
        let bound = |text: &str, unless_given: usize| match text.trim().parse::<i64>() {
            Ok(number) => Ok(if number < 0 { number + size as i64 } else { number }),
            Err(_) if text.trim().is_empty() => Ok(unless_given as i64),
            Err(_) => Err(format!("{part:?} is no index; write it as in 0, 3:8, -16:")),
        };
        let clamp = |number: i64| number.clamp(0, size as i64) as usize;
        match (part.split_once(':'), part) {
            (Some((start, end)), _) => Ok(clamp(bound(start, 0)?)..clamp(bound(end, size)?)),
            (None, part) => match usize::try_from(bound(part, 0)?) {
                Ok(at) if at < size => Ok(at..at + 1),
                _ => Err(format!("index {part} is outside axis {axis} of the shape {shape:?}")),
            },
        }
    };
    parts.iter().zip(shape).enumerate().map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn indexes_read_as_in_numpy() {
        assert_eq!(parse("[1, -2:]", &[2, 5, 7]), Ok(vec![1..2, 3..5, 0..7]));
        assert_eq!(parse("..., :99", &[2, 5, 7]), Ok(vec![0..2, 0..5, 0..7]));
        for wrong in ["2", "-3", "0, 0, 0, 0", "a", "::2"] {
            assert!(parse(wrong, &[2, 5, 7]).is_err(), "{wrong}");
        }
    }
}
