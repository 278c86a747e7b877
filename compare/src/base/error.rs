//! Why there is no answer.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Dump(#[from] probe_core::error::Error),
    /// The dumps are sound, but cannot answer what was asked.
    #[error("{0}")]
    Request(String),
}

pub type Result<T> = std::result::Result<T, Error>;
