//! Places in a picture or a sound, in words. Each is a phrase such as "at the left border".

use super::{Picture, Region};

/// What one place along an axis of the grid is called.
fn unit(picture: &Picture, axis: usize) -> &'static str {
    match (axis, picture.grid.len() - axis) {
        (0, _) => "sample",
        _ if picture.grid.len() == 2 => "frame",
        (_, 1) => "column",
        (_, 2) => "line",
        _ => "frame",
    }
}

pub fn region(picture: &Picture, region: Region) -> String {
    match region {
        Region::Sample(sample) => format!("in sample {sample}"),
        Region::Border { axis, is_last } => match (unit(picture, axis.into()), is_last) {
            ("column", false) => "at the left border",
            ("column", true) => "at the right border",
            ("line", false) => "at the top border",
            ("line", true) => "at the bottom border",
            (_, false) => "in the first frame",
            (_, true) => "in the last frame",
        }
        .into(),
    }
}

/// For the places from `first` to `last` along one axis.
pub fn along(picture: &Picture, axis: usize, first: usize, last: usize) -> String {
    let unit = unit(picture, axis);
    match () {
        () if first == last => format!("in {unit} {first}"),
        () if last + 1 == picture.grid[axis] => format!("from {unit} {first} on"),
        () => format!("in {unit}s {first}-{last}"),
    }
}

/// "frame 7 of sample 0", or "pixel [3, 7] of sample 0".
pub fn pixel(picture: &Picture, row: usize) -> String {
    match picture.coordinates(row)[..] {
        _ if picture.is_folded => "some of its pixels".into(),
        [sample, frame] => format!("frame {frame} of sample {sample}"),
        [sample, ref place @ ..] => format!("pixel {place:?} of sample {sample}"),
        [] => "its only pixel".into(),
    }
}
