//! Questions that one dump can answer, with no golden run.

pub mod check;
pub mod trace;
