//! Puts what the judge found into words and pictures. Nothing here changes a verdict.

mod cache;
mod case;
mod context;
mod evidence;
pub(crate) mod forks;
pub(crate) mod impact;
pub mod inspect;
mod notes;
pub(crate) mod pooled;
pub(crate) mod sampler;
pub(crate) mod state;
pub(crate) mod summary;
pub(crate) mod symptom;
mod zoom;

pub(crate) use case::{Explanation, explain};
pub use context::Line;
pub(crate) use notes::gather as notes;
pub use notes::{Note, NoteKind};
pub use summary::coverage_sentence;
