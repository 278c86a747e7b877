//! The only reader of names: what ops and slots are for, which layer they lie in, and which rows are tokens.

pub(crate) mod adapters;
pub(crate) mod attention;
pub(crate) mod axes;
pub(crate) mod context;
pub(crate) mod findings;
pub mod fused;
pub(crate) mod gradients;
pub(crate) mod history;
pub(crate) mod indexes;
pub mod keys;
pub(crate) mod listing;
pub(crate) mod logits;
pub(crate) mod masks;
pub(crate) mod operators;
pub(crate) mod padding;
pub mod paths;
mod replicas;
pub(crate) mod roles;
pub(crate) mod rope;
pub(crate) mod runs;
pub(crate) mod sampling;
pub(crate) mod saturation;
pub(crate) mod scratch;
pub(crate) mod slots;
pub(crate) mod tokens;
mod towers;
pub mod vocabulary;
