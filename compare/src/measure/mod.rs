//! How the two views of each entry of a plan differ, row by row, with no opinion on whether that is bad.

mod adapters;
pub(crate) mod attention;
pub(crate) mod blends;
mod buffers;
mod calls;
pub(crate) mod choices;
mod derivation;
mod elements;
pub(crate) mod forks;
mod huge;
pub(crate) mod impact;
mod masks;
pub mod metrics;
mod parts;
pub mod pictures;
pub(crate) mod residuals;
mod row_means;
pub(crate) mod rows;
pub(crate) mod sampler;
mod sketches;
mod statistics;
pub mod step;
mod sums;
pub mod thinned;
mod unused_noise;
pub mod values;
mod vectors;
pub mod weights;

pub use calls::MeasuredCall;
pub(crate) use derivation::Derivation;
