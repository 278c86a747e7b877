//! What every stage uses, and that knows nothing of any.

mod both;
mod error;
pub mod losses;
mod number;
pub mod pattern;
pub mod place;
pub mod precision;
pub mod select;
pub mod text_file;
pub(crate) mod tuning;
pub mod words;

pub use both::{Both, Run};
pub use error::{Error, Result};
pub use number::Number;

/// Told how many steps are done, and of how many.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The upper median, or 0 of nothing.
pub(crate) fn median(values: impl IntoIterator<Item = f32>) -> f32 {
    let mut values: Vec<f32> = values.into_iter().collect();
    match values.len() {
        0 => 0.0,
        count => *values.select_nth_unstable_by(count / 2, f32::total_cmp).1,
    }
}
