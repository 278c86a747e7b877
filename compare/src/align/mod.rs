//! Which call, slot and row of the target goes with which of the golden run.

pub mod calls;
pub mod padding;
pub mod scratch;
pub mod slots;
