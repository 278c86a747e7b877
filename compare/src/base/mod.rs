//! What every stage uses, and that knows nothing of any.

mod both;
pub mod damaged_cache;
mod error;
pub mod losses;
pub mod next_step;
mod number;
pub mod place;
pub mod precision;
pub mod ranks;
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
    // Most are of a decode step's one row, and need no memory.
    let mut values = values.into_iter();
    let Some(first) = values.next() else { return 0.0 };
    let Some(second) = values.next() else { return first };
    let mut values: Vec<f32> = [first, second].into_iter().chain(values).collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f32::total_cmp).1
}

/// Two independent errors together. It is `hypot`, which is slow as a call into the C library.
pub(crate) fn together(a: f32, b: f32) -> f32 {
    (f64::from(a).powi(2) + f64::from(b).powi(2)).sqrt() as f32
}
