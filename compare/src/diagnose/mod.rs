//! Questions that one dump can answer, with no golden run.

pub mod check;
mod memory;
pub mod trace;
